//! Reads plain rows, which are messages that hold a row and not a change event. A row replaces the row with the same
//! key, and a tombstone deletes that row. Debezium's flattened rows are plain rows too, and may have members that name
//! their operation.

use super::connect;
use super::declared::{SchemaCache, SharedDeclarations};
use super::event::{Action, Event, Name, RowChange};
use super::message::Message;
use super::message_key::{KEY_COLUMN, KeyForm, MessageKey};
use super::object::JsonObject;
use super::state::TableState;
use crate::changelog::TableId;
use crate::error::{Error, Result};

/// The members that Debezium's flattening adds.
pub const OPERATION_MEMBER: &str = "__op";
const DELETED_MEMBER: &str = "__deleted";

pub fn read<'a>(json: &'a str, key: Option<&JsonObject<'a>>, schemas: &mut SchemaCache) -> Result<Event<'a>> {
    let row = JsonObject::parse(json)?;
    if row.0.len() == 2
        && let Some(schema) = row.get("schema").filter(|schema| row.has("payload") && schema.starts_with('{'))
        && let Some(declared) = connect::read_schema(schema, schemas)?.filter(|declared| declared.is_plain_row)
    {
        return Ok(row_event(row.object("payload"), key, Some(declared)));
    }
    Ok(row_event(Some(row), key, None))
}

/// Creates the event for a plain message. If `row` is `None`, the message is a tombstone.
pub fn row_event<'a>(
    row: Option<JsonObject<'a>>,
    key: Option<&JsonObject<'a>>,
    declarations: SharedDeclarations,
) -> Event<'a> {
    Event {
        key: key.map(JsonObject::names),
        declarations,
        is_plain_row: true,
        ..Event::new(None, Action::PlainRow(row))
    }
}

pub fn is_flattened(row: &JsonObject) -> bool {
    matches!(row.get(DELETED_MEMBER), Some("true" | "false" | "\"true\"" | "\"false\""))
        || matches!(row.get(OPERATION_MEMBER), Some("\"c\"" | "\"r\"" | "\"u\"" | "\"d\""))
}

/// Works out what a plain message means for one table.
pub struct PlainRowReader<'t> {
    pub id: &'t TableId,
    pub state: &'t TableState,
    /// The table's primary key. For a new table, this is the key that it is about to get.
    pub key_columns: &'t [String],
    pub is_key_configured: bool,
    pub message_key: Option<&'t MessageKey<'t>>,
}

/// Returns the primary key for a new table if neither the user nor the members of a message key name one.
pub fn default_primary_key(key: Option<&MessageKey>, message: &Message) -> Option<Vec<Name<'static>>> {
    // Compaction keeps the last message of each key, so in a compacted topic the message key identifies a row.
    key.filter(|_| message.is_compacted).map(|_| vec![KEY_COLUMN.into()])
}

impl<'t> PlainRowReader<'t> {
    /// Returns the key column and the message key, if the table has exactly one key column and the message key does not
    /// name columns itself. The whole message key may then be that column's value.
    fn single_value_key(&self) -> Option<(&'t str, &'t MessageKey<'t>)> {
        let ([column], Some(key)) = (self.key_columns, self.message_key) else { return None };
        let is_named = key.members.as_ref().is_some_and(|members| column != KEY_COLUMN || members.has(KEY_COLUMN));
        (!is_named).then_some((column, key))
    }

    /// Returns the table's [`KeyForm`], updated for this message.
    pub fn key_form(&self, row: Option<&JsonObject>) -> Option<KeyForm> {
        let key_and_value = self.single_value_key().and_then(|(column, key)| Some((key, row?.get(column)?)));
        key_and_value.map(|(key, json)| key.infer_form(json, self.state.key_form)).or(self.state.key_form)
    }

    /// Returns the key column's name and its value as JSON, if the row lacks that column and the message key provides
    /// it.
    pub fn missing_key_member(&self, row: Option<&JsonObject>) -> Option<(Name<'static>, String)> {
        let (column, key) = self.single_value_key().filter(|(column, _)| row.is_none_or(|row| !row.has(column)))?;
        let json = match self.state.key_form {
            None if column == KEY_COLUMN => key.to_raw_key_json(),
            None if row.is_some() => return None,
            form => key.decode_for_column(self.state.columns.columns.get(column)?, form)?,
        };
        Some((column.to_owned().into(), json))
    }

    /// Returns `None` for a tombstone that changes nothing.
    pub fn row_change<'a>(
        &self,
        row: Option<JsonObject<'a>>,
        key: Option<(Name<'a>, &'a str)>,
    ) -> Result<Option<RowChange<'a>>> {
        let Some(mut row) = row else { return self.tombstone_change(key) };
        row.0.extend(key);
        // A table without a key stores every message as a row.
        if self.key_columns.is_empty() || !row.0.iter().any(|(name, _)| name.starts_with("__")) {
            return Ok(Some(RowChange::insert(row)));
        }
        Ok(Some(match (row.get(DELETED_MEMBER), row.get(OPERATION_MEMBER)) {
            (Some("true" | "\"true\""), _) | (_, Some("\"d\"")) => RowChange::delete(row),
            (_, Some("\"u\"")) => RowChange::update(None, row),
            _ => RowChange::insert(row),
        }))
    }

    fn tombstone_change<'a>(&self, key: Option<(Name<'a>, &'a str)>) -> Result<Option<RowChange<'a>>> {
        let (id, columns) = (self.id, &self.state.columns.columns);
        let remedy = format!(
            "sync into a new warehouse with `--primary-key {id}:{KEY_COLUMN}`, which makes the message key the table's"
        );
        match (self.message_key, self.key_columns) {
            _ if columns.is_empty() => Ok(None),
            (None, []) => Ok(None),
            (_, []) if self.is_key_configured => Ok(None),
            (_, []) => Err(Error::data(format!("it is a tombstone, and {id} has no key by which to delete a row"))
                .help(format!("{remedy}; `--primary-key {id}:` keeps all rows and passes over tombstones"))),
            // The tombstone follows a row that was marked as deleted.
            (None, _) if columns.contains_key(DELETED_MEMBER) => Ok(None),
            (None, _) => Err(Error::data("it is empty, and has no key that names a row to delete")),
            (Some(message_key), _) if key.is_some() || message_key.members.is_some() => {
                Ok(Some(RowChange::delete(JsonObject(Vec::from_iter(key)))))
            }
            (Some(_), names) => Err(Error::data(format!(
                "it is a tombstone, and the message keys are not the values of ({}), which is the key of {id}",
                names.join(", ")
            ))
            .help(remedy)),
        }
    }
}
