//! The `schema/schema-N` file, and how one schema follows another.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::SchemaId;
use crate::changelog::{Column, DataType, Origin, TableSchema, is_reserved_name};
use crate::error::{Error, Result};
use crate::host::Millis;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Schema {
    #[serde(default)]
    version: i32,
    pub id: SchemaId,
    pub fields: Vec<Field>,
    highest_field_id: i32,
    pub partition_keys: Vec<String>,
    pub primary_keys: Vec<String>,
    pub options: BTreeMap<String, String>,
    #[serde(default)]
    time_millis: Millis,
}

/// Stored values belong to the id, not to the name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "StoredField", try_from = "StoredField")]
pub struct Field {
    pub id: i32,
    pub name: String,
    pub data_type: DataType,
    pub nullable: bool,
}

impl Schema {
    /// The schema after `previous` that has the given columns and options. A column takes the id of its origin
    /// if readers can convert the stored values.
    pub fn after(
        previous: Option<&Schema>,
        wanted: &TableSchema,
        origins: &[Origin],
        options: BTreeMap<String, String>,
        now: Millis,
    ) -> Result<Schema> {
        let mut highest_field_id = previous.map_or(-1, |schema| schema.highest_field_id);
        let mut fields = Vec::new();
        for (index, column) in wanted.columns.iter().enumerate() {
            let name = &column.name;
            if is_reserved_name(name) {
                return Err(Error::data(format!("Paimon reserves the column name {name}"))
                    .help("rename the column, or leave the table out with --exclude"));
            }
            let kept = previous.and_then(|schema| schema.field(origins.get(index)?.column()?));
            let id = kept.filter(|field| field.data_type.widens_to(&column.data_type)).map(|field| field.id);
            highest_field_id += i32::from(id.is_none());
            let (data_type, nullable) = (column.data_type.clone(), !wanted.key.contains(&index));
            fields.push(Field { id: id.unwrap_or(highest_field_id), name: name.clone(), data_type, nullable });
        }
        Ok(Schema {
            version: 3,
            id: SchemaId(previous.map_or(0, |schema| schema.id.0 + 1)),
            fields,
            highest_field_id,
            partition_keys: Vec::new(),
            primary_keys: wanted.key_names(),
            options,
            time_millis: now,
        })
    }

    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name == name)
    }

    pub fn shape(&self) -> TableSchema {
        let columns = self.fields.iter().map(|it| Column { name: it.name.clone(), data_type: it.data_type.clone() });
        let key = self.primary_keys.iter().filter_map(|name| self.fields.iter().position(|it| it.name == *name));
        TableSchema { columns: columns.collect(), key: key.collect() }
    }

    /// Whether the two differ in nothing but their number and time.
    pub fn describes_same(&self, other: &Schema) -> bool {
        (&self.fields, &self.primary_keys, &self.options) == (&other.fields, &other.primary_keys, &other.options)
    }
}

#[derive(Serialize, Deserialize)]
struct StoredField {
    id: i32,
    name: String,
    r#type: Value,
}

impl From<Field> for StoredField {
    fn from(field: Field) -> Self {
        Self { id: field.id, name: field.name, r#type: type_to_json(&field.data_type, field.nullable) }
    }
}

impl TryFrom<StoredField> for Field {
    type Error = String;

    fn try_from(stored: StoredField) -> Result<Self, String> {
        let (data_type, nullable) =
            type_from_json(&stored.r#type).map_err(|cause| format!("column {}: {cause}", stored.name))?;
        Ok(Self { id: stored.id, name: stored.name, data_type, nullable })
    }
}

fn type_to_json(data_type: &DataType, nullable: bool) -> Value {
    let suffix = if nullable { "" } else { " NOT NULL" };
    match data_type {
        DataType::Array(element) => json!({"type": format!("ARRAY{suffix}"), "element": type_to_json(element, true)}),
        plain => format!("{plain}{suffix}").into(),
    }
}

fn type_from_json(json: &Value) -> Result<(DataType, bool), String> {
    let text = json.as_str().or(json["type"].as_str()).ok_or("it has no type")?;
    let (name, nullable) = text.strip_suffix(" NOT NULL").map_or((text, true), |name| (name, false));
    match name {
        "ARRAY" => Ok((DataType::Array(Box::new(type_from_json(&json["element"])?.0)), nullable)),
        plain => Ok((plain.parse()?, nullable)),
    }
}
