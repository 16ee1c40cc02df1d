//! Shares the connections that `--copy-connections` allows among the tables that are being read.
//!
//! A table's first connection takes precedence over the additional connections of other tables.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Error, Result};

/// All clones share one limit.
#[derive(Clone)]
pub struct CopyConnections {
    limit: usize,
    free: Arc<Semaphore>,
    waiters: Arc<AtomicUsize>,
}

/// Exists while a table waits for its first connection.
pub struct ConnectionWaiter(Arc<AtomicUsize>);

impl Drop for ConnectionWaiter {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl CopyConnections {
    pub fn new(limit: usize) -> Self {
        Self { limit, free: Arc::new(Semaphore::new(limit)), waiters: Arc::default() }
    }

    /// Waits until a table may open its first connection.
    pub async fn acquire(&self) -> Result<OwnedSemaphorePermit> {
        let _waiter = self.add_waiter();
        self.free.clone().acquire_owned().await.map_err(Error::internal)
    }

    /// Allows an additional connection, if one is free and no table waits. The holder must give it up once
    /// [`Self::has_waiters`] is true.
    pub fn try_acquire_spare(&self) -> Option<OwnedSemaphorePermit> {
        if self.has_waiters() { None } else { self.free.clone().try_acquire_owned().ok() }
    }

    /// How many connections there are for each one that is in use now.
    pub fn even_share(&self) -> usize {
        self.limit / (self.limit - self.free.available_permits()).max(1)
    }

    pub fn add_waiter(&self) -> ConnectionWaiter {
        self.waiters.fetch_add(1, Relaxed);
        ConnectionWaiter(self.waiters.clone())
    }

    pub fn has_waiters(&self) -> bool {
        self.waiters.load(Relaxed) > 0
    }
}
