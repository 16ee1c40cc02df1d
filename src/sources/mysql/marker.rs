//! Detects a server that was restored from an older backup. Such a server gives out the file names and GTIDs that it
//! lost a second time. But every start opens a new file, which then has another age than the lost file of that name.

use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::position::FilePosition;
use super::server_log;
use crate::error::Result;
use crate::sources::database::Server;

/// How far the log has been read, with the age of that file.
#[derive(Clone, Serialize, Deserialize)]
pub struct LastCommitMarker {
    pub place: FilePosition,
    /// When the server opened that file, in seconds.
    pub opened: i64,
}

impl LastCommitMarker {
    /// Whether the server's log no longer holds the marked place as it was read. A file that has been purged is no sign
    /// of that.
    pub async fn is_gone(&self, connection: &mut Connection, server: &Server, server_id: u32) -> Result<bool> {
        let ends = server_log::file_ends(connection).await?;
        Ok(match ends.iter().find(|end| end.file == self.place.file) {
            Some(end) => {
                *end < self.place || server_log::file_open_time(server, server_id, &end.file).await? != self.opened
            }
            None => ends.iter().all(|end| *end < self.place),
        })
    }
}
