//! Identifies the server that a pipeline reads. A pipeline leaves nothing behind on a MySQL server.

use async_trait::async_trait;
use serde::Deserialize;

use super::connection::Connection;
use super::position::ExecutedSet;
use super::{MySqlSource, server_log};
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
        let name = server_log::server_name(&mut connection).await?;
        // Unrelated MariaDB servers often have the same name, because it is made from their `server_id`.
        let installation: String =
            connection.query_one("SELECT CONCAT_WS(':', @@hostname, @@port, @@datadir)", ()).await?;
        connection.close().await.map(|()| format!("{name} {installation}"))
    }

    async fn recognizes_checkpoint(&self, state: &SourceState) -> Result<bool> {
        let (saved, mut connection) =
            (saved_log_state::<SavedPosition>(state)?, Connection::open(&self.0.server).await?);
        let has_same_name = saved.server == server_log::server_name(&mut connection).await?;
        server_log::can_resume_from(&mut connection, &saved.executed, has_same_name).await?;
        let position = saved.executed.to_string();
        let is_recognized = match (connection.is_mariadb, has_same_name) {
            (false, true) => true,
            // An empty GTID set is a subset of every server's set, so it identifies no server.
            (_, false) if position.is_empty() => false,
            // This server has all of the checkpoint's transactions, or `can_resume_from` above would have failed.
            (false, false) => true,
            // Most MariaDB servers have the id 1, and two that were started together have logs that look alike.
            (true, true) => false,
            (true, false) => has_replicated(&mut connection, &position).await?,
        };
        connection.close().await.map(|()| is_recognized)
    }
}

/// Whether this MariaDB server has transactions from every server that `position` names. Sequence numbers alone prove
/// nothing, because every server counts from 1.
async fn has_replicated(connection: &mut Connection, position: &str) -> Result<bool> {
    let sql = "SELECT CONCAT(@@global.gtid_binlog_state, ',', @@global.gtid_slave_pos)";
    let known: String = connection.query_one(sql, ()).await?;
    let origin = |gtid: &str| gtid.trim().rsplit_once('-').map(|(domain_and_server, _)| domain_and_server.to_owned());
    Ok(position.split(',').all(|gtid| known.split(',').any(|own| origin(own) == origin(gtid))))
}
