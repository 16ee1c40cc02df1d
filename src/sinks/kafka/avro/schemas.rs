//! The Avro schemas of a table's message keys and values. Names and types follow those that Debezium gives them through
//! Confluent's converter.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::changelog::{Column, DataType, MAX_PRECISION, TableId, TableSchema};
use crate::kafka_client::{AVRO_MESSAGE_ID_FIELD, COLUMN_NAME_PROPERTY};

/// A record schema, and the full name of its record.
pub struct RecordSchema {
    pub full_name: String,
    pub json: Value,
}

/// The schema of a change envelope: `before`, `after`, `op` and `source`.
pub fn envelope(id: &TableId, schema: &TableSchema) -> RecordSchema {
    let source = [json!({"name": "db", "type": "string"}), json!({"name": "table", "type": "string"})];
    let fields = vec![
        optional_field("before", record("Value", column_fields(&schema.columns, "Value", &[]))),
        optional_field("after", "Value".into()),
        json!({"name": "op", "type": "string"}),
        json!({"name": "source", "type": record("Source", source.into())}),
    ];
    top_level_record(id, "Envelope", fields)
}

/// The schema of a message key: `TableId`, and then the key columns or the id of the message.
///
/// Compaction compares the bytes of keys, which include the schema's id. So each column is declared with the widest
/// type of its kind, and the schema stays the same when the column widens.
pub fn key(id: &TableId, schema: &TableSchema) -> RecordSchema {
    let mut fields = vec![json!({"name": "TableId", "type": "string"})];
    fields.extend(column_fields(&key_columns(schema), "Key", &["TableId"]));
    if schema.key.is_empty() {
        fields.push(optional_field(AVRO_MESSAGE_ID_FIELD, "string".into()));
    }
    top_level_record(id, "Key", fields)
}

/// The key columns, with the types that [`key`] declares for them.
pub fn key_columns(schema: &TableSchema) -> Vec<Column> {
    let widest = |data_type: &DataType| match data_type {
        DataType::TinyInt | DataType::SmallInt | DataType::Int => DataType::BigInt,
        DataType::Float => DataType::Double,
        DataType::Decimal { scale, .. } => DataType::Decimal { precision: MAX_PRECISION as u8, scale: *scale },
        other => other.clone(),
    };
    let columns = schema.key.iter().map(|index| &schema.columns[*index]);
    columns.map(|column| Column::new(&column.name, widest(&column.data_type))).collect()
}

fn top_level_record(id: &TableId, name: &str, fields: Vec<Value>) -> RecordSchema {
    let namespace = format!("{}.{}", avro_name(&id.database), avro_name(&id.table));
    RecordSchema {
        full_name: format!("{namespace}.{name}"),
        json: json!({"type": "record", "name": name, "namespace": namespace, "fields": fields}),
    }
}

fn record(name: &str, fields: Vec<Value>) -> Value {
    json!({"type": "record", "name": name, "fields": fields})
}

/// Every column is optional and has a default, so that adding or dropping one is compatible in both directions.
fn optional_field(name: &str, schema: Value) -> Value {
    json!({"name": name, "type": ["null", schema], "default": null})
}

/// Returns a field for each column. A column whose name Avro does not allow gets a similar name that no other field
/// has, and its own name goes into a property.
fn column_fields(columns: &[Column], record_name: &str, reserved: &[&str]) -> Vec<Value> {
    let names = columns.iter().map(|column| column.name.as_str());
    let mut taken: HashSet<String> = names.chain(reserved.iter().copied()).map(String::from).collect();
    let field = |column: &Column| {
        let mut name = avro_name(&column.name);
        let is_renamed = name != column.name || reserved.contains(&name.as_str());
        while is_renamed && !taken.insert(name.clone()) {
            name.push('_');
        }
        // The length keeps the records of `a.b_c` and `a_b.c` apart.
        let nested_record_name = format!("{record_name}_{}{name}", name.len());
        let mut field = optional_field(&name, avro_type(&column.data_type, &nested_record_name));
        if is_renamed {
            field[COLUMN_NAME_PROPERTY] = column.name.as_str().into();
        }
        field
    };
    columns.iter().map(field).collect()
}

/// An Avro name has only ASCII letters, digits and underscores, and does not start with a digit.
fn avro_name(name: &str) -> String {
    let name = name.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
    if name.chars().next().is_none_or(|first| first.is_ascii_digit()) { format!("_{name}") } else { name }
}

/// `record_name` is the name for the outermost record inside the type, if it has one.
fn avro_type(data_type: &DataType, record_name: &str) -> Value {
    let logical =
        |kind: &str, logical: &str, name: &str| json!({"type": kind, "logicalType": logical, "connect.name": name});
    match data_type {
        DataType::Boolean => "boolean".into(),
        DataType::TinyInt => json!({"type": "int", "connect.type": "int8"}),
        DataType::SmallInt => json!({"type": "int", "connect.type": "int16"}),
        DataType::Int => "int".into(),
        DataType::BigInt => "long".into(),
        DataType::Float => "float".into(),
        DataType::Double => "double".into(),
        DataType::String => "string".into(),
        DataType::Bytes => "bytes".into(),
        DataType::Date => logical("int", "date", "io.debezium.time.Date"),
        DataType::Time => logical("int", "time-millis", "io.debezium.time.Time"),
        DataType::Timestamp | DataType::CoarseTimestamp { zoned: false } => {
            logical("long", "local-timestamp-micros", "io.debezium.time.MicroTimestamp")
        }
        DataType::TimestampTz | DataType::CoarseTimestamp { zoned: true } => {
            json!({"type": "string", "connect.name": "io.debezium.time.ZonedTimestamp"})
        }
        DataType::Decimal { precision, scale } => {
            let mut decimal = logical("bytes", "decimal", "org.apache.kafka.connect.data.Decimal");
            decimal["precision"] = (*precision).into();
            decimal["scale"] = (*scale).into();
            decimal["connect.parameters"] =
                json!({"scale": scale.to_string(), "connect.decimal.precision": precision.to_string()});
            decimal
        }
        DataType::Array(element) => json!({"type": "array", "items": ["null", avro_type(element, record_name)]}),
        DataType::Map(parts) => json!({"type": "map", "values": ["null", avro_type(&parts[1], record_name)]}),
        DataType::Row(members) => record(record_name, column_fields(members, record_name, &[])),
    }
}
