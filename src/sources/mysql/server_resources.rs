//! Identifies the server that a pipeline reads. A pipeline leaves nothing behind on a MySQL server.

use async_trait::async_trait;
use serde::Deserialize;

use super::connection::Connection;
use super::failover::{self, Succession};
use super::position::ExecutedSet;
use super::{MySqlSource, replication, server_log};
use crate::changelog::SourceState;
use crate::connector::ServerResources;
use crate::error::Result;
use crate::sources::database::saved_log_state;

/// The part of a checkpoint that identifies the server and the position in its binlog.
#[derive(Deserialize)]
struct SavedPosition {
    server: String,
    executed: ExecutedSet,
}

#[async_trait]
impl ServerResources for MySqlSource {
    fn kind_of_server(&self) -> &'static str {
        "MySQL server"
    }

    async fn server_id(&self) -> Result<String> {
        let mut connection = Connection::open(&self.0.server).await?;
        let installation = server_log::installation(&mut connection).await?;
        connection.close().await.map(|()| installation)
    }

    async fn recognizes_checkpoint(&self, state: &SourceState) -> Result<bool> {
        let (saved, mut connection) =
            (saved_log_state::<SavedPosition>(state)?, Connection::open(&self.0.server).await?);
        let is_recognized = if saved.server == server_log::server_name(&mut connection).await? {
            // Most MariaDB servers have the id 1, and two that were started together have logs that look alike.
            !connection.is_mariadb
        } else {
            match failover::examine(&mut connection, &saved.executed).await? {
                Succession::Unrelated => return Err(failover::other_server_error()),
                // An empty GTID set is a subset of every server's set, so it identifies no server.
                Succession::Complete => !saved.executed.to_string().is_empty(),
                // A clone made from an older backup also lacks transactions, and must not replace the lake's tables by
                // mistake. So the server is accepted only if it is or was a replica.
                Succession::Behind | Succession::Diverged => replication::has_been_replica(&mut connection).await?,
            }
        };
        connection.close().await.map(|()| is_recognized)
    }
}
