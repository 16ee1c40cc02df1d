//! What a checkpoint stores of one partition.

use std::fmt::{self, Display};

use pulsar::message::proto::MessageIdData;
use serde::{Deserialize, Serialize};

use crate::environment::Millis;

/// The id of an entry in a ledger, which is a segment of the partition's log. An entry is a message, a batch of
/// messages, or a chunk of one. Entry -1 stands for the start of a ledger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EntryId {
    pub ledger: i64,
    pub entry: i64,
}

impl EntryId {
    pub const BEGINNING: Self = Self { ledger: -1, entry: -1 };

    /// The entry before this one in its ledger, or the start of the ledger.
    pub fn previous(self) -> Self {
        Self { entry: self.entry.saturating_sub(1), ..self }
    }
}

impl From<&MessageIdData> for EntryId {
    fn from(id: &MessageIdData) -> Self {
        Self { ledger: id.ledger_id as i64, entry: id.entry_id as i64 }
    }
}

impl From<EntryId> for MessageIdData {
    fn from(id: EntryId) -> Self {
        Self { ledger_id: id.ledger as u64, entry_id: id.entry as u64, ..Self::default() }
    }
}

impl Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.ledger, self.entry)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Cursor {
    /// The last entry that has been read. Every message that ends there or earlier has been applied.
    #[serde(flatten)]
    pub last_read: EntryId,
    /// Whether later entries were waiting to be read. `last_read` has then not been acknowledged.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_behind: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub incomplete: Vec<IncompleteMessage>,
}

/// A chunked message of which only some chunks have been read.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct IncompleteMessage {
    pub first_chunk: EntryId,
    /// When inlet first read the newest of these chunks.
    pub read_at: Millis,
}

impl Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.last_read.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_checkpoint_of_version_1_opens() {
        let position = crate::sources::queue::restore_stored::<Cursor>("1/pulsar.json");
        assert!(
            position.starts_with("public/default/story.items/0 at 4:1062, ") && position.ends_with("later/2 at 11:-1")
        );
    }
}
