//! Finds a table's columns for the fields of a binary schema, once for each schema.

use std::sync::Arc;

use indexmap::IndexMap;

use super::declared::{Declarations, DeclaredType};
use super::known_fields::Following;
use super::message_key::MessageKey;
use super::message_schema::{MessageSchema, Record};
use super::state::TableState;
use crate::changelog::{ColumnOrigin, Datum, TableId, is_reserved_name, write_json};
use crate::connector::masks::Masks;
use crate::error::{Error, Result};
use crate::sources::columns::InferredSchema;

/// How many pairs of schemas a table remembers. A topic rarely has more than a few at a time.
const MAX_CACHED_SCHEMAS: usize = 64;

/// The columns for the schemas of recent messages. They start with one column for each field of the value, in the order
/// of the fields. The key columns that only the message key has follow.
#[derive(Default)]
pub struct RecordColumns(Vec<CachedColumns>);

struct CachedColumns {
    schema: Arc<MessageSchema>,
    key_schema: Option<Arc<MessageSchema>>,
    columns: Arc<Declarations>,
}

/// A table's columns after some were renamed, each with its origin.
pub type RenamedColumns = (InferredSchema, Vec<ColumnOrigin>);

impl RecordColumns {
    #[inline]
    pub fn get(&self, record: &Record) -> Option<&Arc<Declarations>> {
        let is_same = |cached: &&CachedColumns| {
            Arc::ptr_eq(&cached.schema, record.schema)
                && cached.key_schema.as_ref().map(Arc::as_ptr) == record.key_schema.map(Arc::as_ptr)
        };
        self.0.iter().rev().find(is_same).map(|cached| &cached.columns)
    }

    /// Learns the fields of a new schema. If it renames columns, the caller has to alter the table before any other row.
    pub fn add(
        &mut self,
        record: &Record,
        state: &mut TableState,
        is_key_configured: bool,
        id: &TableId,
        masks: &Masks,
    ) -> Result<(Arc<Declarations>, Option<RenamedColumns>)> {
        let schema = record.schema.record_schema().ok_or_else(|| Error::internal("a record has a JSON schema"))?;
        let (before, table, mut renames) = (state.fields.clone(), &state.columns, IndexMap::new());
        let takes_message_key = table.columns.is_empty() && !is_key_configured;
        let key_fields = record.key_schema.and_then(|key| key.record_schema()).map_or(&[][..], |key| key.key_fields());
        // A key column keeps its name, because the user or older message keys may name it.
        let mut may_rename = |old: &str, new: &str| {
            let is_key = table.key.iter().any(|key| key == old)
                || (takes_message_key && key_fields.iter().any(|field| field.name == old));
            let is_allowed = !is_key && !table.columns.contains_key(new) && !is_reserved_name(new);
            if is_allowed && table.columns.contains_key(old) {
                renames.insert(old.to_owned(), new.to_owned());
            }
            is_allowed
        };
        let (mask, rules_prefer) = (masks.field_mask(id), |old: &str, new: &str| masks.prefers_name(id, old, new));
        let following = Following { version: schema.version, mask: mask.as_deref(), rules_prefer: &rules_prefer };
        let fields = state.fields.follow(&schema.record, &following, &mut may_rename);
        let mut columns =
            IndexMap::from_iter(fields.into_iter().map(|field| (field.name, DeclaredType::written(field.data_type))));
        for field in key_fields {
            let name = state.fields.column_of(&field.name).unwrap_or(&field.name);
            if takes_message_key || table.key.iter().any(|key| key == name) {
                columns.entry(name.to_owned()).or_insert_with(|| DeclaredType::written(field.field_type.data_type()));
            }
        }
        if state.fields != before || self.0.len() >= MAX_CACHED_SCHEMAS {
            self.0.clear();
        }
        let columns = Arc::new(Declarations { columns, is_plain_row: true });
        let (schema, key_schema) = (record.schema.clone(), record.key_schema.cloned());
        self.0.push(CachedColumns { schema, key_schema, columns: columns.clone() });
        Ok((columns, (!renames.is_empty()).then(|| renamed_columns(table, &renames))))
    }
}

/// Says which field each of a table's columns takes its values from, if none of them has to be converted.
pub struct FieldsByColumn {
    pub declarations: Arc<Declarations>,
    /// For each column, the index of its field, and whether it is in the key. It is empty if a value must be converted.
    fields: Vec<(Option<usize>, bool)>,
}

impl FieldsByColumn {
    pub fn new(declarations: &Arc<Declarations>, table: &InferredSchema) -> Self {
        let is_unconverted = declarations.columns.iter().all(|(name, declared)| {
            table.columns.get(name).is_some_and(|column| column.stores_unconverted(&declared.lake_type))
        });
        let field_of = |name: &String| (declarations.columns.get_index_of(name), table.key.contains(name));
        let fields = if is_unconverted { table.columns.keys().map(field_of).collect() } else { Vec::new() };
        Self { declarations: declarations.clone(), fields }
    }

    /// Returns the value of each column, if the table can store them all as they are.
    #[inline]
    pub fn row<'v, 'a>(
        &self,
        values: &'v [Datum<'a>],
        table: &InferredSchema,
    ) -> Option<impl Iterator<Item = &'v Datum<'a>>> {
        let value_of = |field: &Option<usize>| field.and_then(|field| values.get(field)).unwrap_or(&Datum::Null);
        let fits = self.fields.iter().zip(table.columns.values()).all(|((field, is_key), column)| {
            let value = value_of(field);
            column.fits(value) && !(*is_key && value.is_null())
        });
        (fits && !self.fields.is_empty()).then(|| self.fields.iter().map(move |(field, _)| value_of(field)))
    }
}

fn renamed_columns(before: &InferredSchema, renames: &IndexMap<String, String>) -> RenamedColumns {
    let columns =
        before.columns.iter().map(|(name, column)| (renames.get(name).unwrap_or(name).clone(), column.clone()));
    let origins = before.columns.keys().cloned().map(ColumnOrigin::Column).collect();
    (InferredSchema { columns: columns.collect(), ..before.clone() }, origins)
}

/// Declares the key columns with the types that they have, for the key of a tombstone.
pub fn key_declarations(table: &InferredSchema) -> Arc<Declarations> {
    let declare =
        |name: &String| Some((name.clone(), DeclaredType::written(table.columns.get(name)?.data_type.clone()?)));
    Arc::new(Declarations { columns: table.key.iter().filter_map(declare).collect(), is_plain_row: true })
}

/// Returns the name of the only key column, and its value as JSON, if the record has this value.
#[inline]
pub fn key_value_of(record: &Record, declarations: &Declarations, key_columns: &[String]) -> Option<(String, String)> {
    let [name] = key_columns else { return None };
    let (index, _, declared) = declarations.columns.get_full(name)?;
    let mut json = String::new();
    write_json(&mut json, record.values.get(index)?, &declared.lake_type);
    Some((name.clone(), json))
}

/// Returns the message key with the names of the table's key columns, if a schema has renamed one of their fields.
pub fn key_with_column_names<'a>(key: &MessageKey<'a>, state: &TableState) -> Option<MessageKey<'a>> {
    let (members, columns) = (key.members.as_ref()?, &state.columns.key);
    let is_missing = |column: &String| !members.has(column) && state.fields.was_renamed(column);
    let mut key = columns.iter().any(is_missing).then(|| key.clone())?;
    for (name, _) in &mut key.members.as_mut()?.0 {
        if let Some(column) = state.fields.column_of(name) {
            *name = column.to_owned().into();
        }
    }
    Some(key)
}
