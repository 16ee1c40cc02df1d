//! Decides during a [replay](super::replay) whether a dead letter may still be applied. It may not if a later message
//! has changed one of its rows.

use std::collections::HashMap;

use super::event::{Action, Event};
use super::message::Message;
use super::removal_order::Removal;
use super::row_converter::{ColumnValue, Row, RowConverter};
use super::table::MessageTable;
use crate::changelog::{DataType, RowKind, TableId, value_to_text};
use crate::error::{Error, Result};
use crate::sources::columns::InferredSchema;

/// Numbers the messages in the order in which the source delivers them again, from 1.
pub type Sequence = u64;

/// What is to be done with the message that is being decoded.
#[derive(Clone, Copy)]
pub enum Step {
    /// The message is a dead letter, whose keys are noted.
    NoteLetter,
    /// The message has been applied before. It is noted if it changes a row of an earlier dead letter.
    NoteApplied(Sequence),
    /// The message is a dead letter, and is applied if that is safe.
    Apply {
        /// `None` if the source has not delivered the message again, so that the later messages are not known.
        sequence: Option<Sequence>,
        /// Whether a later tombstone has the same message key. It has had no effect if the table had no rows yet.
        has_tombstone: bool,
    },
}

#[derive(Default)]
struct TableChanges {
    /// The last applied message with any row of the table.
    last: Sequence,
    /// The last applied message for each key that a dead letter has.
    by_key: HashMap<Vec<String>, Sequence>,
}

pub struct ReplayOrder {
    pub step: Step,
    /// The last applied message whose rows are not known.
    pub last_gap: Sequence,
    tables: HashMap<TableId, TableChanges>,
    /// The last statement in a file, by the name of its table. `None` stands for any table.
    statements: HashMap<Option<String>, Sequence>,
}

impl ReplayOrder {
    pub fn new() -> Self {
        Self { step: Step::NoteLetter, last_gap: 0, tables: HashMap::new(), statements: HashMap::new() }
    }

    /// Handles a truncate, a drop, a rename or an `ALTER TABLE`. A table itself remembers those that came from a queue.
    pub fn note_statement(&mut self, event: &Event, message: &Message) -> Result<()> {
        match self.step {
            Step::Apply { .. } => return Err(Error::data("it is a statement, and only rows can be replayed")),
            Step::NoteApplied(sequence) if message.position.partition().is_none() => {
                let table = event.table.as_deref().filter(|_| !matches!(event.action, Action::DropDatabase));
                self.statements.insert(table.map(String::from), sequence);
            }
            Step::NoteApplied(_) | Step::NoteLetter => {}
        }
        Ok(())
    }

    /// Keeps a dead letter that its table does not accept.
    pub fn check_skipped(&self, table: &MessageTable) -> Result<()> {
        match self.step {
            Step::Apply { .. } if table.is_selected => Err(removed_error(&table.id)),
            Step::Apply { .. } => Err(Error::data(format!("{} is not selected", table.id))),
            Step::NoteApplied(_) | Step::NoteLetter => Ok(()),
        }
    }

    /// Notes the rows of one message, and returns whether to apply them. Fails for a dead letter that has to stay one.
    pub fn should_apply(&mut self, source: &RowConverter, rows: &[Row], removal: Option<&Removal>) -> Result<bool> {
        let (id, message) = (source.id, source.message);
        let table = self.tables.entry(id.clone()).or_default();
        let mut keys = rows.iter().map(|row| key_of(row, &source.columns));
        let (sequence, has_tombstone) = match self.step {
            Step::NoteLetter => {
                for key in keys {
                    table.by_key.entry(key).or_default();
                }
                return Ok(false);
            }
            Step::NoteApplied(sequence) => {
                table.last = sequence;
                for key in keys {
                    table.by_key.entry(key).and_modify(|last| *last = sequence);
                }
                return Ok(false);
            }
            Step::Apply { sequence, has_tombstone } => (sequence, has_tombstone),
        };
        let last_statement =
            [None, Some(id.table.clone())].iter().filter_map(|name| self.statements.get(name)).max().copied();
        if last_statement > sequence || removal.is_some_and(|removal| Some(removal.time) >= message.time) {
            return Err(removed_error(id));
        }
        if source.columns.key.is_empty() {
            return Ok(true);
        }
        // The later messages of a row's new key may be in a partition that has not been read again.
        let changes_partition = !message.is_totally_ordered && rows.iter().any(|row| row.key_changed);
        let Some(sequence) = sequence.filter(|sequence| *sequence > self.last_gap && !changes_partition) else {
            return Err(Error::data(format!("it is not known whether later messages have changed its row in {id}")));
        };
        let is_deleted =
            has_tombstone && source.event.is_plain_row && rows.iter().any(|row| row.kind != RowKind::Delete);
        if is_deleted || keys.any(|key| *table.by_key.get(&key).unwrap_or(&table.last) > sequence) {
            return Err(Error::data(format!("a later message has changed its row in {id}")));
        }
        Ok(true)
    }
}

fn removed_error(id: &TableId) -> Error {
    Error::data(format!("{id} has been truncated, dropped or altered since"))
}

/// The key's values are compared as text, which stays the same when an integer column widens.
fn key_of(row: &Row, columns: &InferredSchema) -> Vec<String> {
    let text = |name: &String| {
        let (index, _, column) = columns.columns.get_full(name)?;
        let ColumnValue::Value(value) = row.values.get(index)? else { return None };
        Some(value_to_text(value, column.data_type.as_ref().unwrap_or(&DataType::String)))
    };
    columns.key.iter().filter_map(text).collect()
}
