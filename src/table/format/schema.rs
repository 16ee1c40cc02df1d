//! The `schema/schema-N` file, and how one schema follows another.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Field, SchemaId};
use crate::changelog::{Column, ColumnOrigin, TableSchema, is_reserved_name};
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::units::parse_flag;

const VERSION: i32 = 3;
/// The option that has a table with the field id 0 rewritten once, with a new id for that column. Java Paimon and
/// earlier releases of inlet create such tables, and some readers of Iceberg views refuse that id or those files.
const UPGRADE_OPTION: &str = "inlet.upgrade-files";

/// Table options as text.
pub type Settings = BTreeMap<String, String>;

/// `F` is a column. It is plain JSON for a schema that is only passed on, and may have types that inlet does not know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Schema<F = Field> {
    #[serde(default)]
    version: i32,
    pub id: SchemaId,
    pub fields: Vec<F>,
    highest_field_id: i32,
    pub partition_keys: Vec<String>,
    pub primary_keys: Vec<String>,
    #[serde(default)]
    pub options: Settings,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub comment: Option<String>,
    #[serde(default)]
    pub time_millis: Millis,
}

impl<F> Schema<F> {
    /// Adds the defaults that applied in this file's format version, for the options whose defaults have changed since.
    pub fn with_legacy_defaults(mut self) -> Self {
        for (last_version, key, value) in [(1, "bucket", "1"), (2, "file.format", "orc")] {
            if self.version <= last_version {
                self.options.entry(key.into()).or_insert(value.into());
            }
        }
        self
    }
}

impl Schema {
    /// The schema after `previous` that has the given columns and options. `origins` names the old column that each
    /// column's values come from. A column takes the id of that old column if readers can convert the stored values.
    pub fn evolve(
        previous: Option<&Schema>,
        wanted: &TableSchema,
        origins: &[ColumnOrigin],
        partition_keys: Vec<String>,
        options: Settings,
        now: Millis,
    ) -> Result<Schema> {
        // Java Paimon starts field ids at 0. Iceberg starts them at 1, and Snowflake refuses 0.
        let mut highest_field_id = previous.map_or(0, |schema| schema.highest_field_id);
        let upgrades = options.get(UPGRADE_OPTION).is_some_and(|value| parse_flag(value) == Ok(true));
        let mut fields = Vec::new();
        for (index, column) in wanted.columns.iter().enumerate() {
            if is_reserved_name(&column.name) {
                return Err(Error::data(format!("Paimon reserves the column name {}", column.name))
                    .help("rename the column, or leave the table out with --exclude"));
            }
            // A column that stays under its own name keeps its id, even if a new column starts with a copy of its
            // values.
            let is_copy_of = |origin: &Field| {
                let keeps_its_name = |(wanted_column, from): (&Column, &ColumnOrigin)| {
                    wanted_column.name == origin.name && from.column() == Some(&wanted_column.name)
                };
                origin.name != column.name && wanted.columns.iter().zip(origins).any(keeps_its_name)
            };
            let mut field = match previous.and_then(|schema| schema.field(origins.get(index)?.column()?)) {
                Some(kept) if kept.data_type.widens_to(&column.data_type) && !is_copy_of(kept) => {
                    kept.changed_to(column)
                }
                _ => Field::new(column, &mut highest_field_id),
            };
            if upgrades && field.id == 0 {
                highest_field_id += 1;
                field.id = highest_field_id;
            }
            fields.push(field.with_nullable(!wanted.key.contains(&index)));
        }
        Ok(Schema {
            version: VERSION,
            id: SchemaId(previous.map_or(0, |schema| schema.id.0 + 1)),
            fields,
            highest_field_id,
            partition_keys,
            primary_keys: wanted.key_names(),
            options,
            comment: previous.and_then(|schema| schema.comment.clone()),
            time_millis: now,
        })
    }

    /// Returns a copy of this schema, with the id that follows that of `newest`.
    pub fn copy_as_next(&self, newest: &Schema, now: Millis) -> Schema {
        let (id, highest_field_id) = (SchemaId(newest.id.0 + 1), newest.highest_field_id);
        Schema { version: VERSION, id, highest_field_id, time_millis: now, ..self.clone() }
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.fields.iter().position(|field| field.name == name)
    }

    pub fn field(&self, name: &str) -> Option<&Field> {
        self.position(name).map(|index| &self.fields[index])
    }

    /// The ids of all columns, and of the members, elements, keys and values inside them.
    pub fn field_ids(&self) -> impl Iterator<Item = i32> {
        self.fields.iter().flat_map(|field| field.nested_ids().into_iter().chain([field.id]))
    }

    pub fn has_field_id_zero(&self) -> bool {
        self.fields.iter().any(|field| field.id == 0)
    }

    /// Returns the columns and the key as a `TableSchema`, the type that sources and sinks use.
    pub fn table_schema(&self) -> TableSchema {
        let columns = self.fields.iter().map(Field::column);
        TableSchema {
            columns: columns.collect(),
            key: self.primary_keys.iter().filter_map(|name| self.position(name)).collect(),
        }
    }

    /// Whether the two schemas have the same fields, keys and options.
    pub fn has_same_definition(&self, other: &Schema) -> bool {
        (&self.fields, &self.primary_keys, &self.partition_keys, &self.options)
            == (&other.fields, &other.primary_keys, &other.partition_keys, &other.options)
    }
}
