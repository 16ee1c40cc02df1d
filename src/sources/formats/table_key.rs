//! Which key a table takes from its messages, and which changes of that key are refused.

use super::event::{Action, Event, Name};
use super::message_key::KEY_COLUMN;
use super::plain;
use crate::changelog::{DataType, TableId};
use crate::error::{Error, Result};
use crate::sources::columns::Columns;

/// Fails if the event tells another key than the table has. Returns the key that a table without columns is to take.
/// `key_is_given` says that the user has named the key, which then overrides what the messages tell.
pub fn check_key(id: &TableId, columns: &Columns, key_is_given: bool, event: &Event) -> Result<Option<Vec<String>>> {
    let (own, fresh) = (&columns.key, columns.columns.is_empty());
    let same = |told: &[Name]| {
        told.len() == own.len() && told.iter().all(|name| own.iter().any(|own| event.is_same_name(own, name)))
    };
    let needs_key = || match &event.action {
        Action::Plain(row) => row.as_ref().is_some_and(plain::is_flattened),
        action => !matches!(action, Action::Create),
    };
    match &event.key {
        _ if key_is_given || matches!(event.action, Action::Alter(_) | Action::Warn(_)) => Ok(None),
        Some(told) if fresh => Ok(Some(told.iter().map(ToString::to_string).collect())),
        // The keys of plain rows that are only appended do no more than choose the partition.
        Some(told) if same(told) || (event.is_plain && (own.is_empty() || *own == [KEY_COLUMN])) => Ok(None),
        Some(told) => Err(Error::data(format!("the key of {id} is ({}), not ({})", own.join(", "), told.join(", ")))
            .help("name the key with --primary-key; a new key needs another warehouse")),
        None if fresh && own.is_empty() && needs_key() => {
            Err(Error::setup(format!("the messages do not tell the key of {id}")).help(format!(
                "name it with --primary-key id, or --primary-key {id}:id; `--primary-key {id}:` says that it has none"
            )))
        }
        None => Ok(None),
    }
}

/// Refuses new types that a key cannot have. A key that is a date or bytes would be spelled anew as text, and later
/// messages might spell it otherwise.
pub fn check_key_types(before: &Columns, grown: &Columns) -> Result<()> {
    for name in grown.key.iter().filter(|_| grown.plain_ids.is_none()) {
        match [before, grown].map(|columns| columns.columns.get(name)?.data_type.as_ref()) {
            [_, Some(array @ DataType::Array(_))] => {
                return Err(Error::data(format!("the key column {name} is {array}, which no key can be")));
            }
            [Some(old), Some(new @ DataType::String)] if old != new && !old.is_number() => {
                return Err(Error::data(format!("the key column {name} is {old}, and this value needs {new}")));
            }
            _ => {}
        }
    }
    Ok(())
}
