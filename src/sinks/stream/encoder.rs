//! Encodes one table's messages, with the same keys and reduced Debezium or Canal envelopes that Flink CDC writes.

use std::fmt::Write;

use serde_json::{Value, json};
use uuid::Uuid;

use super::records::{Record, Row};
use crate::changelog::{
    DataType, Datum, TableId, TableSchema, value_to_text, write_json, write_json_string, write_separated,
};
use crate::kafka_client::{MESSAGE_ID_FIELD, UNAVAILABLE_VALUE};

#[derive(Clone, Copy, PartialEq)]
pub enum ValueFormat {
    Debezium { with_schema: bool },
    Canal,
}

pub struct Encoder {
    format: ValueFormat,
    table_id: String,
    /// The constant text at the start and at the end of every message value.
    value_prefix: String,
    value_suffix: String,
}

impl Encoder {
    pub fn new(id: &TableId, schema: &TableSchema, format: ValueFormat) -> Self {
        Self::with_source(id, schema, format, &json!({"db": id.database, "table": id.table}))
    }

    pub fn with_source(id: &TableId, schema: &TableSchema, format: ValueFormat, source: &Value) -> Self {
        let (value_prefix, value_suffix) = match format {
            ValueFormat::Debezium { with_schema: false } => ("{".into(), format!(",\"source\":{source}}}")),
            ValueFormat::Debezium { with_schema: true } => (
                format!("{{\"schema\":{},\"payload\":{{", envelope_schema(schema)),
                format!(",\"source\":{source}}}}}"),
            ),
            ValueFormat::Canal => {
                let members = json!({"database": id.database, "table": id.table, "pkNames": schema.key_names()});
                ("{".into(), members.to_string().replacen('{', ",", 1))
            }
        };
        Self { format, table_id: id.to_string(), value_prefix, value_suffix }
    }

    pub fn write_value(&self, json: &mut String, schema: &TableSchema, record: &Record) {
        let ([before, after], debezium) = (record.images(), record.debezium_operation());
        let canal = match record {
            Record::Insert(_) => "INSERT",
            Record::Update(..) => "UPDATE",
            Record::Delete(_) => "DELETE",
            Record::Truncate => "TRUNCATE",
            Record::Drop => "ERASE",
        };
        let (members, [open, close], operation) = match self.format {
            ValueFormat::Debezium { .. } => {
                ([("\"before\":", before), (",\"after\":", after)], ["", ""], [",\"op\":\"", debezium])
            }
            ValueFormat::Canal => (
                [("\"old\":", after.and(before)), (",\"data\":", after.or(before))],
                ["[", "]"],
                [",\"type\":\"", canal],
            ),
        };
        json.push_str(&self.value_prefix);
        for (name, row) in members {
            json.push_str(name);
            match row {
                Some(row) => {
                    json.push_str(open);
                    let typed = self.format == ValueFormat::Debezium { with_schema: true };
                    let member = |json: &mut String, column| write_member(json, schema, row, column, typed);
                    write_separated(json, '{', 0..schema.columns.len(), member, '}');
                    json.push_str(close);
                }
                None => json.push_str("null"),
            }
        }
        json.extend(operation);
        json.push('"');
        if self.format == ValueFormat::Canal && record.keyed_row().is_none() {
            json.push_str(",\"isDdl\":true");
        }
        json.push_str(&self.value_suffix);
    }

    pub fn write_key(&self, key: &mut String, schema: &TableSchema, record: &Record, as_csv: bool) {
        let parts = record.keyed_row().into_iter().flat_map(|row| schema.key.iter().map(move |column| (row, *column)));
        if as_csv {
            let field = |text: String| {
                if text.contains([',', '"', '\n', '\r']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
            };
            let texts = parts.filter_map(|(row, column)| {
                Some(value_to_text(&row.value(column)?, &schema.columns[column].data_type))
            });
            key.push_str(&Vec::from_iter(std::iter::once(self.table_id.clone()).chain(texts).map(field)).join(","));
            return;
        }
        key.push_str("{\"TableId\":");
        write_json_string(key, &self.table_id);
        for (row, column) in parts {
            key.push(',');
            write_member(key, schema, row, column, false);
        }
        key.push('}');
    }
}

/// Appends a unique id to the message key of a row whose table has no primary key.
pub fn add_message_id(key: &mut String, run: Uuid, number: u64, as_csv: bool) {
    if as_csv {
        _ = write!(key, ",{run}-{number}");
    } else {
        key.pop();
        _ = write!(key, ",\"{MESSAGE_ID_FIELD}\":\"{run}-{number}\"}}");
    }
}

fn write_member(json: &mut String, schema: &TableSchema, row: Row, column: usize, typed: bool) {
    write_json_string(json, &schema.columns[column].name);
    json.push(':');
    match row.value(column) {
        Some(value) => write_value(json, &value, &schema.columns[column].data_type, typed),
        None => write_json_string(json, UNAVAILABLE_VALUE),
    }
}

/// Writes one value. If the message has a schema (`typed`), dates and timestamps without a time zone are numbers, as in
/// Kafka Connect. Otherwise a timestamp is text with a space between date and time, as in Flink SQL.
fn write_value(json: &mut String, value: &Datum, data_type: &DataType, typed: bool) {
    match (value, data_type) {
        (Datum::List(items), DataType::Array(element)) => {
            write_separated(json, '[', items, |json, item| write_value(json, item, element, typed), ']')
        }
        (Datum::List(_), _) if typed => write_json_string(json, &value_to_text(value, data_type)),
        (Datum::Integer(_), DataType::Date | DataType::Timestamp | DataType::CoarseTimestamp { zoned: false })
            if typed =>
        {
            write_json(json, value, &DataType::BigInt)
        }
        (Datum::Integer(_), _) if !typed && data_type.is_timestamp() => {
            write_json_string(json, &value_to_text(value, data_type).replace('T', " "))
        }
        _ => write_json(json, value, data_type),
    }
}

fn envelope_schema(schema: &TableSchema) -> Value {
    let field = |name: &str, mut schema: Value| {
        schema["field"] = name.into();
        schema
    };
    let columns =
        Vec::from_iter(schema.columns.iter().map(|column| field(&column.name, connect_type(&column.data_type))));
    let record = |fields: &[Value]| json!({"type": "struct", "fields": fields, "optional": true});
    let text = |name| field(name, connect_type(&DataType::String));
    record(&[
        field("before", record(&columns)),
        field("after", record(&columns)),
        text("op"),
        field("source", record(&[text("db"), text("table")])),
    ])
}

fn connect_type(data_type: &DataType) -> Value {
    let plain = |name: &str| json!({"type": name, "optional": true});
    let logical =
        |underlying: &str, name: &str| json!({"type": underlying, "optional": true, "name": name, "version": 1});
    match data_type {
        DataType::Boolean => plain("boolean"),
        DataType::TinyInt => plain("int8"),
        DataType::SmallInt => plain("int16"),
        DataType::Int => plain("int32"),
        DataType::BigInt => plain("int64"),
        DataType::Float => plain("float"),
        DataType::Double => plain("double"),
        DataType::String | DataType::Time | DataType::Map(_) | DataType::Row(_) => plain("string"),
        DataType::Bytes => plain("bytes"),
        DataType::Date => logical("int32", "io.debezium.time.Date"),
        DataType::Timestamp | DataType::CoarseTimestamp { zoned: false } => {
            logical("int64", "io.debezium.time.MicroTimestamp")
        }
        DataType::TimestampTz | DataType::CoarseTimestamp { zoned: true } => {
            logical("string", "io.debezium.time.ZonedTimestamp")
        }
        DataType::Decimal { precision, scale } => {
            let mut decimal = logical("bytes", "org.apache.kafka.connect.data.Decimal");
            decimal["parameters"] =
                json!({"scale": scale.to_string(), "connect.decimal.precision": precision.to_string()});
            decimal
        }
        DataType::Array(element) => json!({"type": "array", "items": connect_type(element), "optional": true}),
    }
}
