//! Changes the entries of inlet's own publications without holding up the log.
//!
//! A change that can be made at once is made on the log reader's connection. A background task with its own connection
//! makes the changes that have to wait for a lock. If the pipeline reads a standby, that task makes all changes, on the
//! primary. A later read of the catalog picks up the results.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::{Mutex, OnceCell};
use tokio_util::task::AbortOnDropHandle;

use super::blocking::{BlockingCanceller, BlockingMonitor};
use super::connection::Connection;
use super::guard;
use super::hosts::{self, Host, Instance};
use super::locks::is_lock_timeout;
use super::publication::{EntryChange, Publication};
use super::session::Session;
use crate::changelog::TableId;
use crate::error::{Error, Kind, Result};
use crate::sources::database::ServerConfig;

const FOREGROUND_LOCK_TIMEOUT: &str = "100ms";
/// This is longer than the default `deadlock_timeout`, after which the server cancels an autovacuum that is in the way.
const BACKGROUND_LOCK_TIMEOUT: &str = "2s";

/// Why the server has refused to change a table's entry.
pub type Refusals = BTreeMap<TableId, Error>;

pub struct Publisher {
    pub publication: Publication,
    /// The settings with all of their hosts. They are needed to find the primary if the pipeline reads a standby.
    all_hosts: Arc<ServerConfig>,
    /// Set once the run has installed the guard, or has found that installing it is unnecessary or not allowed.
    guard_installed: OnceCell<()>,
    background: Mutex<Option<AbortOnDropHandle<Result<Refusals>>>>,
}

impl Publisher {
    pub fn new(publication: Publication, all_hosts: Arc<ServerConfig>) -> Self {
        Self { publication, all_hosts, guard_installed: OnceCell::new(), background: Mutex::default() }
    }

    /// Installs the guard, unless this run has tried that already.
    pub async fn install_guard(&self, primary: &Connection) -> Result<()> {
        self.guard_installed.get_or_try_init(|| guard::install(primary)).await.map(drop)
    }

    /// Makes the changes, or starts them in the background. Returns whether this call has altered the publications, and
    /// the changes that the server has refused since the last call.
    pub async fn apply(&self, session: &Session, changes: Vec<EntryChange>) -> Result<(bool, Refusals)> {
        let mut background = self.background.lock().await;
        let mut refusals = match background.take_if(|task| task.is_finished()) {
            Some(task) => task.await.map_err(Error::internal)??,
            None => Refusals::new(),
        };
        let (mut has_changed, mut deferred) = (false, Vec::new());
        for change in changes {
            if refusals.contains_key(&change.table) {
                continue;
            } else if change.is_blocked || session.instance.is_standby {
                deferred.push(change);
                continue;
            }
            let Session { connection, canceller, .. } = session;
            match attempt(&self.publication, (connection, canceller), &change, FOREGROUND_LOCK_TIMEOUT).await? {
                Attempt::Done => has_changed = true,
                Attempt::Blocked => deferred.push(change),
                Attempt::Refused(error) => drop(refusals.insert(change.table, error)),
            }
        }
        if background.is_none() && !deferred.is_empty() {
            deferred.sort_by_key(|change| change.is_blocked);
            let server = if session.instance.is_standby { &self.all_hosts } else { &session.server };
            let task =
                apply_in_background(self.publication.clone(), server.clone(), session.instance.clone(), deferred);
            *background = Some(AbortOnDropHandle::new(tokio::spawn(task)));
        }
        Ok((has_changed, refusals))
    }

    /// Waits until the background task has tried each of its changes. Refusals are discarded here, because the next
    /// reconciliation tries those changes again.
    pub async fn finish_background_changes(&self) -> Result<()> {
        let task = self.background.lock().await.take();
        match task {
            Some(task) => task.await.map_err(Error::internal)?.map(drop),
            None => Ok(()),
        }
    }
}

enum Attempt {
    Done,
    Blocked,
    Refused(Error),
}

async fn attempt(
    publication: &Publication,
    (connection, canceller): (&Connection, &BlockingCanceller),
    change: &EntryChange,
    lock_timeout: &str,
) -> Result<Attempt> {
    match publication.alter(connection, canceller, change, lock_timeout).await {
        Ok(()) => Ok(Attempt::Done),
        Err(error) if is_lock_timeout(&error) => Ok(Attempt::Blocked),
        Err(error) if error.kind() == Kind::Unreachable => Err(error),
        Err(error) => Ok(Attempt::Refused(error)),
    }
}

/// Makes the changes on a new connection to the primary. `instance` is the server that the pipeline reads.
async fn apply_in_background(
    publication: Publication,
    server: Arc<ServerConfig>,
    instance: Instance,
    changes: Vec<EntryChange>,
) -> Result<Refusals> {
    let primary = match instance.is_standby {
        true => hosts::primary_of(&instance, &server).await?,
        false => Host::reconnect(server, &instance).await?,
    };
    let (canceller, mut refusals) = (BlockingMonitor::new(primary.server.clone()).canceller(), Refusals::new());
    for change in changes {
        let outcome =
            attempt(&publication, (&primary.connection, &canceller), &change, BACKGROUND_LOCK_TIMEOUT).await?;
        if let Attempt::Refused(error) = outcome {
            refusals.insert(change.table, error);
        }
    }
    Ok(refusals)
}
