//! The view's columns, as an Avro schema. Readers find a column in a file by its name.

use serde_json::{Value, json};

use super::PARTITION_COLUMN;
use crate::changelog::{Column, DataType};
use crate::table::format::{Field, Schema};

pub fn avro_schema(schema: &Schema) -> Value {
    let mut columns =
        Vec::from_iter(schema.fields.iter().map(|field| Column::new(&field.name, field.data_type.clone())));
    columns.push(Column::new(PARTITION_COLUMN, DataType::String));
    avro_type(&DataType::Row(columns), &mut 0)
}

/// `records` counts the records so far, since each needs a name of its own.
fn avro_type(data_type: &DataType, records: &mut usize) -> Value {
    let logical = |base: &str, name: &str| json!({"type": base, "logicalType": name});
    match data_type {
        DataType::Boolean => json!("boolean"),
        DataType::TinyInt | DataType::SmallInt | DataType::Int => json!("int"),
        DataType::BigInt => json!("long"),
        DataType::Float => json!("float"),
        DataType::Double => json!("double"),
        DataType::Decimal { precision, scale } => {
            json!({"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale})
        }
        DataType::String => json!("string"),
        DataType::Bytes => json!("bytes"),
        DataType::Date => logical("int", "date"),
        // Avro has a type for a timestamp without a time zone, but hudi-rs 0.5 crashes on it.
        DataType::Timestamp | DataType::TimestampTz => logical("long", "timestamp-micros"),
        DataType::CoarseTimestamp { .. } => logical("long", "timestamp-millis"),
        DataType::Time => logical("int", "time-millis"),
        DataType::Array(element) => json!({"type": "array", "items": ["null", avro_type(element, records)]}),
        // The keys of an Avro map are always text.
        DataType::Map(parts) => json!({"type": "map", "values": ["null", avro_type(&parts[1], records)]}),
        DataType::Row(members) => {
            let name = format!("row{records}");
            *records += 1;
            let fields = Vec::from_iter(members.iter().map(|member| {
                json!({"name": member.name, "type": ["null", avro_type(&member.data_type, records)], "default": null})
            }));
            json!({"type": "record", "name": name, "fields": fields})
        }
    }
}

/// Whether readers find the values of the `current` columns in a file that was written under `stored`.
pub fn can_read(current: &Schema, stored: &Schema) -> bool {
    stored.fields.iter().all(|old| match current.fields.iter().find(|field| field.id == old.id) {
        Some(field) => (&field.name, &field.declared) == (&old.name, &old.declared) || is_only_longer(field, old),
        // Some readers ignore the case of a name.
        None => current.fields.iter().all(|field| field.name.to_lowercase() != old.name.to_lowercase()),
    })
}

/// Whether only a declared length has changed. A nested type is not compared, since its members have ids of their own.
fn is_only_longer(field: &Field, old: &Field) -> bool {
    field.name == old.name && field.data_type == old.data_type && !field.data_type.is_nested()
}

/// Why the readers that take the columns from the view refuse this schema, if they do.
pub fn unreadable_column_reason(schema: &Schema) -> Option<String> {
    let column = schema.fields.iter().find(|field| {
        field.name == PARTITION_COLUMN || !is_avro_name(&field.name) || !has_avro_names(&field.data_type)
    })?;
    Some(format!(
        "Spark and hudi-rs refuse the column `{}`, since a name may have only ASCII letters, digits and underscores, \
         and must not be {PARTITION_COLUMN}; rename the column with a transform",
        column.name
    ))
}

fn is_avro_name(name: &str) -> bool {
    name.starts_with(|letter: char| !letter.is_ascii_digit())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
}

fn has_avro_names(data_type: &DataType) -> bool {
    match data_type {
        DataType::Array(element) => has_avro_names(element),
        DataType::Map(parts) => has_avro_names(&parts[1]),
        DataType::Row(members) => {
            members.iter().all(|member| is_avro_name(&member.name) && has_avro_names(&member.data_type))
        }
        _ => true,
    }
}
