//! The state that a stream sink keeps for one table.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::cascades::ChildRows;
use super::changes_during_copy::ChangesDuringCopy;
use super::partitioning::Partitioning;
use crate::changelog::{Alteration, Column, ColumnOrigin, TableId, TableSchema};
use crate::connector::{SinkPhase, TableSnapshot};

/// How a table's message keys are written. Compaction compares their bytes, so a row's keys in two encodings count as
/// different keys.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum KeyEncoding {
    Json,
    Csv,
    Avro { schema_id: u32 },
}

#[derive(Serialize, Deserialize)]
pub struct StreamTable {
    #[serde(flatten)]
    pub id: TableId,
    pub schema: Arc<TableSchema>,
    pub destination: String,
    /// `None` until the destination exists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partitioning: Option<Partitioning>,
    /// The encoding of the last message's key. It is `None` if the output has no keys, or if it is not known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_encoding: Option<KeyEncoding>,
    /// The end offset of the table's partition at the checkpoint. It is kept only for a table that has no key and is
    /// known to exist in the source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end_offset: Option<i64>,
    /// Rises whenever the table is emptied. It is taken from the clock, so it also rises past a value that an earlier
    /// run used after its last checkpoint.
    pub generation: i64,
    pub is_copying: bool,
    /// Whether the table was dropped or has left the pipeline. The source would not send such a table again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_ended: bool,
    /// Why the table has to be sent again.
    #[serde(rename = "stale")]
    pub needs_copy: Option<String>,
    /// Whether a copy has begun, but the truncate that precedes its rows has not been sent yet. The truncate is delayed
    /// so that readers keep the earlier rows while the copy waits.
    #[serde(rename = "owes_truncate", default, skip_serializing_if = "std::ops::Not::not")]
    pub has_pending_truncate: bool,
    /// Whether an update has been sent without some of its values, which only an earlier message has.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_partial_rows: bool,
    /// The files that hold `child_rows` as of the checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub child_files: Option<Vec<String>>,
    /// The table's rows, if a foreign key's action can change the table and the rows fit in memory. The sink derives
    /// the changes of such an action from them.
    #[serde(skip)]
    pub child_rows: Option<ChildRows>,
    /// Whether it is certain that no row has been sent since the table was last emptied.
    #[serde(skip)]
    pub is_empty: bool,
    /// The changes that the log has delivered during the copy. This is `Some` while more copied rows are expected.
    #[serde(skip)]
    pub changes_during_copy: Option<ChangesDuringCopy>,
}

impl StreamTable {
    pub fn new(id: TableId, schema: Arc<TableSchema>, destination: String) -> Self {
        Self {
            id,
            schema,
            destination,
            partitioning: None,
            key_encoding: None,
            end_offset: None,
            generation: 0,
            is_copying: false,
            has_ended: false,
            needs_copy: None,
            has_pending_truncate: false,
            has_partial_rows: false,
            child_files: None,
            child_rows: None,
            is_empty: true,
            changes_during_copy: None,
        }
    }

    /// Records that the source has sent the table's schema or rows. The next checkpoint looks up the real `end_offset`.
    pub fn note_activity(&mut self) {
        self.has_ended = false;
        self.end_offset = self.schema.key.is_empty().then(|| self.end_offset.unwrap_or(0));
    }

    pub fn mark_ended(&mut self) {
        self.end_copy();
        self.has_ended = true;
        self.end_offset = None;
        self.needs_copy = None;
        self.has_pending_truncate = false;
        self.child_rows = None;
    }

    pub fn end_copy(&mut self) {
        (self.is_copying, self.changes_during_copy) = (false, None);
        if let Some(rows) = &mut self.child_rows {
            rows.may_be_incomplete = false;
        }
    }

    /// Whether the rows that were already sent are still correct after the alteration. They are if the key stays the
    /// same, and columns are only widened or added without a default.
    pub fn sent_rows_stay_valid(&self, Alteration { schema: new, origins }: &Alteration) -> bool {
        let old = &self.schema;
        let has = |schema: &TableSchema, name: &str| schema.columns.iter().any(|column| column.name == name);
        let same = |old: &Column, new: &Column| old.name == new.name && old.data_type.widens_to(&new.data_type);
        let keeps_key = old.key.len() == new.key.len()
            && old.key.iter().zip(&new.key).all(|(from, to)| same(&old.columns[*from], &new.columns[*to]));
        let keeps_columns = old.columns.iter().all(|column| has(new, &column.name));
        self.is_empty || (keeps_key && keeps_columns && *origins == ColumnOrigin::by_name(new, |name| has(old, name)))
    }

    pub fn snapshot(&self) -> TableSnapshot<SinkPhase> {
        let state = match (self.is_copying, &self.needs_copy) {
            (true, _) => SinkPhase::Copying,
            (false, Some(_)) => SinkPhase::NeedsCopy,
            (false, None) => SinkPhase::Live,
        };
        TableSnapshot::new(self.id.clone(), state)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_checkpoint_of_version_1_opens() {
        let tables = Vec::<StreamTable>::deserialize(&crate::stored_record("1/kafka-sink.json")["sink"]).unwrap();
        assert_eq!((tables[0].destination.as_str(), tables[0].schema.columns.len()), ("shop2", 7));
    }
}
