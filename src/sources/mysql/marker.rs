//! Detects a server that was restored from an older backup. Such a server reuses the binlog file names and GTIDs that
//! it has lost. But every server start opens a new file, so a reused file name has a different creation time than the
//! lost file had.

use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::position::FilePosition;
use super::server_log;
use crate::error::Result;
use crate::sources::database::ServerConfig;

/// The position up to which the binlog has been read, with the creation time of that position's file.
#[derive(Clone, Serialize, Deserialize)]
pub struct LastCommitMarker {
    #[serde(rename = "place")]
    pub position: FilePosition,
    /// When the server opened that file, in seconds.
    #[serde(rename = "opened")]
    pub file_opened_at: i64,
}

impl LastCommitMarker {
    /// Whether the server's binlog no longer contains the marked position in the file that was read. Returns false if
    /// the file has merely been purged.
    pub async fn is_missing_from_log(
        &self,
        connection: &mut Connection,
        server: &ServerConfig,
        server_id: u32,
    ) -> Result<bool> {
        let ends = server_log::file_ends(connection).await?;
        Ok(match ends.iter().find(|end| end.file == self.position.file) {
            Some(end) => {
                *end < self.position
                    || server_log::file_open_time(server, server_id, &end.file).await? != self.file_opened_at
            }
            None => ends.iter().all(|end| *end < self.position),
        })
    }
}
