//! The Avro schemas of Iceberg's manifests and manifest lists, and an encoder for such files. Iceberg's readers
//! identify fields by their ids.

use std::collections::HashMap;

use apache_avro::types::Value as Avro;
use apache_avro::writer::datum::GenericDatumWriter;
use apache_avro::{Codec, Schema, Writer};
use serde_json::{Value, json};

use super::schema::PartitionField;
use crate::changelog::{DataType, Datum, twos_complement_width};
use crate::table::format::avro::{optional, optional_field, record_schema, required_field};

fn required(id: i32, name: &str, kind: impl Into<Value>) -> Value {
    with_id(id, required_field(name, kind))
}

fn nullable(id: i32, name: &str, kind: impl Into<Value>) -> Value {
    with_id(id, optional_field(name, kind))
}

fn with_id(id: i32, mut field: Value) -> Value {
    field["field-id"] = id.into();
    field
}

/// A field that maps column ids to values. The field id of its values follows that of its keys.
fn column_map_field(id: i32, name: &str, key_id: i32, kind: &str) -> Value {
    let pair = [required(key_id, "key", "int"), required(key_id + 1, "value", kind)];
    let items = record_schema(&format!("k{key_id}_v{}", key_id + 1), pair);
    nullable(id, name, json!({"type": "array", "logicalType": "map", "items": items}))
}

/// A partition field is named after its id, because Avro allows few characters in a name.
fn partition_name(id: i32) -> String {
    format!("partition_{id}")
}

fn decimal_width(precision: u8) -> usize {
    twos_complement_width(10i128.pow(precision.into()) - 1)
}

fn partition_type(id: i32, data_type: &DataType) -> Value {
    match data_type {
        DataType::Boolean => "boolean".into(),
        DataType::TinyInt | DataType::SmallInt | DataType::Int => "int".into(),
        DataType::BigInt => "long".into(),
        DataType::Date => json!({"type": "int", "logicalType": "date"}),
        DataType::Timestamp | DataType::TimestampTz => {
            let zoned = *data_type == DataType::TimestampTz;
            json!({"type": "long", "logicalType": "timestamp-micros", "adjust-to-utc": zoned})
        }
        DataType::Decimal { precision, scale } => json!({
            "type": "fixed",
            "name": format!("decimal_{id}"),
            "size": decimal_width(*precision),
            "logicalType": "decimal",
            "precision": precision,
            "scale": scale,
        }),
        _ => "string".into(),
    }
}

pub fn partition_record(fields: &[PartitionField], values: &[Datum]) -> Avro {
    let value = |value: &Datum, data_type: &DataType| match (value, data_type) {
        (Datum::Boolean(value), _) => Some(Avro::Boolean(*value)),
        (Datum::Integer(value), DataType::BigInt | DataType::Timestamp | DataType::TimestampTz) => {
            Some(Avro::Long(*value))
        }
        (Datum::Integer(value), _) => Some(Avro::Int(*value as i32)),
        (Datum::Decimal(value), DataType::Decimal { precision, .. }) => {
            let width = decimal_width(*precision);
            Some(Avro::Fixed(width, value.to_be_bytes()[16 - width..].into()))
        }
        (Datum::Text(text), _) => Some(Avro::String(text.to_string())),
        _ => None,
    };
    let fields = fields.iter().copied().zip(values);
    Avro::Record(
        fields.map(|((id, field), datum)| (partition_name(id), optional(value(datum, &field.data_type)))).collect(),
    )
}

/// The schema of a manifest. `has_row_ids` adds the fields of format version 3.
pub fn entry_schema(partition_fields: &[PartitionField], has_row_ids: bool) -> Value {
    let partition = partition_fields
        .iter()
        .map(|&(id, field)| nullable(id, &partition_name(id), partition_type(id, &field.data_type)));
    let mut file = vec![
        required(134, "content", "int"),
        required(100, "file_path", "string"),
        required(101, "file_format", "string"),
        required(102, "partition", record_schema("r102", partition)),
        required(103, "record_count", "long"),
        required(104, "file_size_in_bytes", "long"),
        column_map_field(109, "value_counts", 119, "long"),
        column_map_field(110, "null_value_counts", 121, "long"),
        column_map_field(125, "lower_bounds", 126, "bytes"),
        column_map_field(128, "upper_bounds", 129, "bytes"),
        nullable(143, "referenced_data_file", "string"),
    ];
    let of_version_3 = [(142, "first_row_id"), (144, "content_offset"), (145, "content_size_in_bytes")];
    file.extend(of_version_3.into_iter().filter(|_| has_row_ids).map(|(id, name)| nullable(id, name, "long")));
    let entry = [
        required(0, "status", "int"),
        nullable(1, "snapshot_id", "long"),
        nullable(3, "sequence_number", "long"),
        nullable(4, "file_sequence_number", "long"),
        required(2, "data_file", record_schema("r2", file)),
    ];
    record_schema("manifest_entry", entry)
}

pub fn list_schema(has_row_ids: bool) -> Value {
    let summary = [
        required(509, "contains_null", "boolean"),
        nullable(518, "contains_nan", "boolean"),
        nullable(510, "lower_bound", "bytes"),
        nullable(511, "upper_bound", "bytes"),
    ];
    let fields = [
        required(500, "manifest_path", "string"),
        required(501, "manifest_length", "long"),
        required(502, "partition_spec_id", "int"),
        required(517, "content", "int"),
        required(515, "sequence_number", "long"),
        required(516, "min_sequence_number", "long"),
        required(503, "added_snapshot_id", "long"),
        required(504, "added_files_count", "int"),
        required(505, "existing_files_count", "int"),
        required(506, "deleted_files_count", "int"),
        required(512, "added_rows_count", "long"),
        required(513, "existing_rows_count", "long"),
        required(514, "deleted_rows_count", "long"),
        nullable(
            507,
            "partitions",
            json!({"type": "array", "element-id": 508, "items": record_schema("r508", summary)}),
        ),
    ];
    record_schema("manifest_file", fields.into_iter().chain(has_row_ids.then(|| nullable(520, "first_row_id", "long"))))
}

/// Encodes records as an Avro file. The header is written directly, because the Avro library would drop the schema
/// attributes that it does not know, such as field ids.
pub fn encode(
    schema: Value,
    properties: Vec<(&str, String)>,
    records: impl IntoIterator<Item = Avro>,
    marker: [u8; 16],
) -> Result<Vec<u8>, apache_avro::Error> {
    let own = [("avro.schema", schema.to_string()), ("avro.codec", "deflate".into())];
    let header = properties.into_iter().chain(own).map(|(key, value)| (key.to_owned(), Avro::Bytes(value.into())));
    let (mut bytes, header_schema) = (b"Obj\x01".to_vec(), Schema::parse(json!({"type": "map", "values": "bytes"}))?);
    GenericDatumWriter::builder(&header_schema)
        .build()?
        .write_value(&mut bytes, Avro::Map(HashMap::from_iter(header)))?;
    bytes.extend(marker);
    let schema = Schema::parse(without_logical_types(schema))?;
    let mut writer = Writer::append_to_with_codec(&schema, bytes, Codec::Deflate(Default::default()), marker)?;
    for record in records {
        writer.append_value(record)?;
    }
    writer.into_inner()
}

/// The schema without its logical types. It encodes the same bytes, but takes plain values.
fn without_logical_types(schema: Value) -> Value {
    match schema {
        Value::Array(items) => items.into_iter().map(without_logical_types).collect(),
        Value::Object(members) => {
            let plain = members.into_iter().filter(|(key, _)| key != "logicalType");
            Value::Object(plain.map(|(key, value)| (key, without_logical_types(value))).collect())
        }
        other => other,
    }
}
