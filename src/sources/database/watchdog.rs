//! The connection watchdog, which notices a server or a network that has gone silent.
//!
//! A query cannot have a time limit, since it may wait for a lock or a long transaction. TCP's keep-alive probes do not
//! help either, since any proxy on the way answers them. So the watchdog pings the server on a connection of its own.

use std::convert::Infallible;
use std::time::Duration;

use crate::error::{Error, Result};

const PING_EVERY: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(60);

pub trait Ping: Send {
    fn ping(&mut self) -> impl Future<Output = Result<()>> + Send;
}

/// Runs `work` for as long as the server answers on `connection`.
pub async fn with_watchdog(connection: &mut impl Ping, work: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::select! {
        biased;
        outcome = work => outcome,
        Err(error) = keep_pinging(connection) => Err(error),
    }
}

async fn keep_pinging(connection: &mut impl Ping) -> Result<Infallible> {
    let silent = |_| Error::unreachable("the server has gone silent").help("check the server and the network");
    loop {
        tokio::time::sleep(PING_EVERY).await;
        tokio::time::timeout(PING_TIMEOUT, connection.ping()).await.map_err(silent)??;
    }
}
