//! Determines a table's primary key from its messages, and refuses changes of that key.
//!
//! A *plain row* is a message that holds a row, and not a change event.

use super::event::{Action, Event, Name};
use super::message_key::KEY_COLUMN;
use super::plain;
use crate::changelog::{DataType, TableId};
use crate::error::{Error, Result};
use crate::sources::columns::InferredSchema;

/// Fails if the event names a different key than the table has. For a table that has no columns yet, returns the key
/// that the event names. `is_key_configured` means that the user has configured the key, which overrides the messages.
pub fn check_key(
    id: &TableId,
    columns: &InferredSchema,
    is_key_configured: bool,
    event: &Event,
) -> Result<Option<Vec<String>>> {
    let (current, is_new) = (&columns.key, columns.columns.is_empty());
    let same = |named: &[Name]| {
        named.len() == current.len() && named.iter().all(|name| current.iter().any(|key| event.is_same_name(key, name)))
    };
    // A plain row needs a key only if it is a flattened change event, which has a member that says whether the row was
    // deleted or which operation changed it.
    let needs_key = || match &event.action {
        Action::PlainRow(row) => row.as_ref().is_some_and(plain::is_flattened),
        action => !matches!(action, Action::Create),
    };
    match &event.key {
        _ if is_key_configured || matches!(event.action, Action::Alter(_) | Action::Warn(_)) => Ok(None),
        Some(named) if is_new => Ok(Some(named.iter().map(ToString::to_string).collect())),
        // Plain rows may go to a table that has no key, or whose key is the raw message key (`_key`). The columns that
        // the message key names are then not compared with the table's key.
        Some(named) if same(named) || (event.is_plain_row && (current.is_empty() || *current == [KEY_COLUMN])) => {
            Ok(None)
        }
        Some(named) => {
            Err(Error::data(format!("the key of {id} is ({}), not ({})", current.join(", "), named.join(", ")))
                .help("name the key with --primary-key; a new key needs another warehouse"))
        }
        None if is_new && current.is_empty() && needs_key() => {
            Err(Error::setup(format!("the messages do not specify the key of {id}")).help(format!(
                "name it with --primary-key id, or --primary-key {id}:id; `--primary-key {id}:` says that it has none"
            )))
        }
        None => Ok(None),
    }
}

/// Refuses column types that a key cannot have. A key cannot be nested, and only a numeric key may become text. A
/// date or bytes would be reformatted as text, and later messages might write the same key differently.
pub fn check_key_types(before: &InferredSchema, after: &InferredSchema) -> Result<()> {
    // A table of documents, which has `plain_ids`, is not checked. It has its own way to store ids of different kinds.
    for name in after.key.iter().filter(|_| after.plain_ids.is_none()) {
        match [before, after].map(|columns| columns.columns.get(name)?.data_type.as_ref()) {
            [_, Some(nested)] if nested.is_nested() => {
                return Err(Error::data(format!("the key column {name} is {nested}, which no key can be")));
            }
            [Some(old), Some(new @ DataType::String)] if old != new && !old.is_number() => {
                return Err(Error::data(format!("the key column {name} is {old}, and this value needs {new}")));
            }
            _ => {}
        }
    }
    Ok(())
}
