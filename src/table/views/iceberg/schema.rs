//! Converts a table's columns, partition spec and single values to Iceberg's representation.

use serde_json::{Value, json};

use crate::changelog::{DataType, Datum, twos_complement_width};
use crate::table::Layout;
use crate::table::format::{Field, Schema, TypeNode};
use crate::table::views::highest_field_id;
use crate::table::write::KEY_FIELD_ID_BASE;

pub const FIRST_PARTITION_ID: i32 = 1000;
/// The id of the partition spec of the table.
pub const TABLE_SPEC_ID: i32 = 0;
/// The id of the partition spec of [tags](super::tags), which has no fields.
pub const TAG_SPEC_ID: i32 = 1;

/// A partition column with the id of its partition field.
pub type PartitionField<'a> = (i32, &'a Field);

/// The highest field id in the table's data files. ClickHouse refuses a file with a column whose id is higher than the
/// view's `last-column-id`, so Paimon's system columns count too.
pub fn last_column_id(layout: &Layout) -> i32 {
    let key_ids = layout.primary_key.iter().map(|index| KEY_FIELD_ID_BASE + layout.schema.fields[*index].id);
    key_ids.fold(highest_field_id(layout), i32::max)
}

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

pub fn partition_fields(layout: &Layout) -> Vec<PartitionField<'_>> {
    (FIRST_PARTITION_ID..).zip(layout.partitioning.columns.iter().map(|index| &layout.schema.fields[*index])).collect()
}

pub fn partition_spec(spec_id: i32, fields: &[PartitionField]) -> Value {
    let identity = |(id, field): &PartitionField| json!({"name": field.name, "transform": "identity", "source-id": field.id, "field-id": id});
    json!({"spec-id": spec_id, "fields": Vec::from_iter(fields.iter().map(identity))})
}

pub fn table_spec(layout: &Layout) -> Value {
    partition_spec(TABLE_SPEC_ID, &partition_fields(layout))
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
/// readers find a column by its id, and widen the same types as Paimon's readers do. But ClickHouse applies a filter to
/// the file's column of the same name, so it loses rows if that name was another column's.
pub fn first_misread_column(schema: &Schema, stored: &Schema) -> Option<usize> {
    schema.fields.iter().position(|field| {
        stored.fields.iter().any(|old| match old.id == field.id {
            true => !old.data_type.widens_to(&field.data_type),
            false => old.name == field.name,
        })
    })
}
