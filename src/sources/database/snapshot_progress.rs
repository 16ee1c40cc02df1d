//! Lets the copy of a table without a key go on after a restart, although its snapshot of the source is gone.
//!
//! A checkpoint stores how many rows the copy has sent, and their checksum. The next run takes a new snapshot, and has
//! the server compute the checksum of as many rows from the start of the table. If the checksums are equal, the sink has
//! exactly what a new copy would have sent by then. So the copy skips those rows, and the sink discards the table's
//! logged changes, because the new snapshot includes them. If the checksums differ, the copy starts over.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The rows that a copy in one snapshot has sent. Checkpoints store this.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SnapshotProgress {
    pub rows: u64,
    /// The source decides what this covers. It must tell these rows from any others.
    pub checksum: u64,
    /// The source's ids of the files that hold the table, if the checksum is valid only for these files.
    pub files: Arc<[u32]>,
}

/// The reason for a new copy if the checksums differ.
pub const COPIED_ROWS_CHANGED_REASON: &str =
    "its copy was interrupted, and the rows that it had read have changed since";
