//! A batch of changes to the rows of one table. The changes are in log order, and are stored by column.

use arrow::array::{Array, ArrayRef};
use serde::{Deserialize, Serialize};

/// The kind of a change. The discriminants are the numbers that Paimon stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum RowKind {
    Insert = 0,
    /// The old row of the `Update` that follows. It is sent only to a sink that asks for old rows.
    Before = 1,
    Update = 2,
    Delete = 3,
}

impl RowKind {
    pub const ALL: [Self; 4] = [Self::Insert, Self::Before, Self::Update, Self::Delete];

    pub fn from_stored(stored: i8) -> Self {
        Self::ALL[(stored & 3) as usize]
    }

    /// Returns the abbreviation that Flink and Paimon use, such as `+I`.
    pub fn short_name(self) -> &'static str {
        ["+I", "-U", "+U", "-D"][self as usize]
    }

    /// Whether a stored kind is a delete or the old row of an update. Other Paimon writers may store old rows.
    pub fn is_retraction(stored: i8) -> bool {
        stored % 2 == 1
    }
}

/// A value that the log left out because it did not change. The array holds NULL in its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnchangedValue {
    pub row: usize,
    pub column: usize,
    /// The index of the row that holds this row's key from before the update. That is `row` itself, or the delete just
    /// before it if the key changed.
    pub old_key_row: usize,
}

/// Changed rows of one table.
///
/// An update that changes the key is sent as a delete of the old key followed by an insert, both in one batch. In a
/// table without a key, every update is sent that way, and a delete carries its whole row.
#[derive(Clone, Debug)]
pub struct ChangeBatch {
    /// One array for each column of the table's current schema.
    pub columns: Vec<ArrayRef>,
    pub kinds: Vec<RowKind>,
    /// The values that the log left out, in row order.
    pub unchanged_values: Vec<UnchangedValue>,
    pub log_metadata: LogMetadata,
}

/// The metadata that the source's log provides for a batch.
#[derive(Clone, Debug, Default)]
pub struct LogMetadata {
    /// The commit time of each row's transaction. It is empty for copied rows, and when `metadata.list` does not ask
    /// for it.
    pub commit_millis: Vec<i64>,
    pub old_rows: OldRowCompleteness,
}

/// Whether every delete carries its whole row, and every update follows its whole old row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OldRowCompleteness {
    Whole,
    /// Some deletes or updates have only the old key, or no old row at all.
    Partial,
    /// The source cannot tell a NULL from a value that was left out.
    #[default]
    Unknown,
}

impl ChangeBatch {
    /// Creates a batch in which the log has left out no value.
    pub fn new(columns: Vec<ArrayRef>, kinds: Vec<RowKind>) -> Self {
        Self { columns, kinds, unchanged_values: Vec::new(), log_metadata: LogMetadata::default() }
    }

    pub fn rows(&self) -> usize {
        self.kinds.len()
    }

    pub fn memory_bytes(&self) -> usize {
        let arrays: usize = self.columns.iter().map(|column| column.get_array_memory_size()).sum();
        arrays + self.kinds.len() + size_of_val(self.unchanged_values.as_slice())
    }
}
