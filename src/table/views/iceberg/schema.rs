//! Converts a table's columns, partition spec and single values to Iceberg's representation.

use serde_json::{Value, json};

use crate::changelog::{DataType, Datum, twos_complement_width};
use crate::table::Layout;
use crate::table::format::{Field, Schema, TypeNode};

pub const FIRST_PARTITION_ID: i32 = 1000;

pub fn schema(layout: &Layout) -> Value {
    let fields = &layout.schema.fields;
    let column = |(index, field): (usize, &Field)| {
        field_json(&field.name, &field.data_type, &field.type_node(), layout.primary_key.contains(&index))
    };
    let key = || layout.primary_key.iter().map(|index| &fields[*index]);
    // Iceberg does not allow a floating-point column as an identifier field.
    let identifies = key().all(|field| !matches!(field.data_type, DataType::Float | DataType::Double));
    json!({
        "type": "struct",
        "schema-id": layout.schema.id,
        "identifier-field-ids": Vec::from_iter(key().filter(|_| identifies).map(|field| field.id)),
        "fields": Vec::from_iter(fields.iter().enumerate().map(column)),
    })
}

fn field_json(name: &str, data_type: &DataType, node: &TypeNode, required: bool) -> Value {
    json!({"id": node.id, "name": name, "required": required, "type": iceberg_type(data_type, node)})
}

fn iceberg_type(data_type: &DataType, node: &TypeNode) -> Value {
    match (data_type, &node.children()[..]) {
        (DataType::Array(element), [inner]) => {
            json!({"type": "list", "element-id": inner.id, "element-required": false, "element": iceberg_type(element, inner)})
        }
        (DataType::Map(types), [key, value]) => json!({
            "type": "map",
            "key-id": key.id,
            "key": iceberg_type(&types[0], key),
            "value-id": value.id,
            "value-required": false,
            "value": iceberg_type(&types[1], value),
        }),
        (DataType::Row(members), inner) => {
            let members = members
                .iter()
                .zip(inner)
                .map(|(column, node)| field_json(&column.name, &column.data_type, node, false));
            json!({"type": "struct", "fields": Vec::from_iter(members)})
        }
        (DataType::Decimal { precision, scale }, _) => format!("decimal({precision}, {scale})").into(),
        (DataType::Boolean, _) => "boolean".into(),
        (DataType::TinyInt | DataType::SmallInt | DataType::Int, _) => "int".into(),
        (DataType::BigInt, _) => "long".into(),
        (DataType::Float, _) => "float".into(),
        (DataType::Double, _) => "double".into(),
        (DataType::Bytes, _) => "binary".into(),
        (DataType::Date, _) => "date".into(),
        (DataType::Timestamp, _) => "timestamp".into(),
        (DataType::TimestampTz, _) => "timestamptz".into(),
        _ => "string".into(),
    }
}

/// Each partition column with the id of its partition field.
pub fn partition_fields(layout: &Layout) -> impl Iterator<Item = (i32, &Field)> {
    (FIRST_PARTITION_ID..).zip(layout.partitioning.columns.iter().map(|index| &layout.schema.fields[*index]))
}

pub fn partition_spec(layout: &Layout) -> Value {
    let identity = |(id, field): (i32, &Field)| json!({"name": field.name, "transform": "identity", "source-id": field.id, "field-id": id});
    json!({"spec-id": 0, "fields": Vec::from_iter(partition_fields(layout).map(identity))})
}

/// A value in Iceberg's binary form for single values, or `None` for NULL.
pub fn encode_single_value(value: &Datum, data_type: &DataType) -> Option<Vec<u8>> {
    Some(match (value, data_type) {
        (Datum::Null | Datum::List(_), _) => return None,
        (Datum::Boolean(value), _) => vec![(*value).into()],
        (Datum::Integer(value), DataType::BigInt | DataType::Timestamp | DataType::TimestampTz) => {
            value.to_le_bytes().into()
        }
        (Datum::Integer(value), _) => (*value as i32).to_le_bytes().into(),
        (Datum::Float(value), DataType::Float) => (value.0 as f32).to_le_bytes().into(),
        (Datum::Float(value), _) => value.0.to_le_bytes().into(),
        (Datum::Decimal(value), _) => value.to_be_bytes()[16 - twos_complement_width(*value)..].into(),
        (Datum::Text(text), _) => text.as_bytes().into(),
        (Datum::Bytes(bytes), _) => bytes.to_vec(),
    })
}

/// Returns the first column of `schema` that Iceberg's readers would misread in a file written under `stored`. These
/// readers find a column by its id, and widen the same types as Paimon's readers do.
pub fn first_misread_column(schema: &Schema, stored: &Schema) -> Option<usize> {
    schema.fields.iter().position(|field| {
        stored.fields.iter().any(|old| old.id == field.id && !old.data_type.widens_to(&field.data_type))
    })
}
