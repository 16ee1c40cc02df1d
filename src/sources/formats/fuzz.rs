//! Fuzz targets for messages in every JSON format, and for messages together with their Avro schema or JSON Schema.

use futures::FutureExt;

pub use super::protobuf::fuzz::PROTOBUF;
use super::*;
use crate::connector::{Link, SourceContext};
use crate::environment::Millis;
use crate::error::Kind;
use crate::fuzz::{Target, owned_samples};
use crate::settings::Block;
use crate::units::MIB;

const SAMPLES: &[&str] = &[
    r#"{"id": 1, "n": -1.5e3, "text": "a\"\u00e9\ud83d\ude00", "list": [1, {"b": null}], "yes": true}"#,
    r#"{"op": "u", "before": {"id": 1}, "after": {"id": 2, "n": 3}, "source": {"db": "d", "table": "t", "ts_ms": 1}}"#,
    r#"{"schema": {"type": "struct", "fields": [{"field": "after", "type": "struct", "fields": [{"field": "id", "type": "int32"},
        {"field": "price", "type": "bytes", "name": "Decimal", "parameters": {"scale": "2", "connect.decimal.precision": "9"}},
        {"field": "bits", "type": "bytes", "name": "Bits", "parameters": {"length": "9"}}, {"field": "day", "type": "int32", "name": "Date"},
        {"field": "at", "type": "int64", "name": "Timestamp"}, {"field": "time", "type": "int64", "name": "MicroTime"}]}]},
        "payload": {"op": "c", "after": {"id": 1, "price": "AQI=", "bits": "AQE=", "day": 1, "at": 2, "time": 3}, "source": {"table": "t"}}}"#,
    r#"{"type": "UPDATE", "database": "d", "table": "t", "pkNames": ["id"], "isDdl": false, "old": [{"id": "2"}],
        "mysqlType": {"id": "int(11)", "p": "decimal(6,2)", "at": "timestamp(3)", "b": "bit(9)", "r": "binary(2)", "s": "set('a','b')"},
        "data": [{"id": "1", "p": "-0.5", "at": "1969-12-31 23:59:59.999", "b": "257", "r": "x", "s": "3"}]}"#,
    r#"{"database": "d", "table": "t", "type": "update", "ts": 1, "data": {"id": 1, "n": 2}, "old": {"n": 1}}"#,
    r#"{"table": "D.T", "op_type": "U", "op_ts": "2024-01-01 00:00:00.000000", "primary_keys": ["id"], "before": {"id": 1}, "after": {"id": 1, "n": 2}}"#,
    r#"{"data": {"id": 1}, "metadata": {"record-type": "data", "operation": "insert", "schema-name": "d", "table-name": "t"}}"#,
    r#"{"id": 1, "a": NaN, "b": [-Infinity, {"c": Infinity}], "d": "\" NaN"}"#,
    r#"{"_id": {"_data": "82"}, "operationType": "update", "ns": {"db": "d", "coll": "c"}, "documentKey": {"_id": 1},
        "updateDescription": {"updatedFields": {"id": 1, "n": NaN, "at": {"$date": 1}}, "removedFields": ["x"], "truncatedArrays": []}}"#,
    r#"{"schema": {"type": "string"}, "payload": "{\"_id\": {}, \"operationType\": \"insert\", \"ns\": {\"db\": \"d\", \"coll\": \"c\"}, \"fullDocument\": {\"_id\": 1, \"id\": 1}}"}"#,
];

/// No message may cause a panic or an internal error.
pub const MESSAGES: Target = Target { samples: || owned_samples(SAMPLES), parse: decode };

/// Each line is a message, and the messages go to two partitions in turn. The third is older than the second, so that
/// its rows are late for a statement.
pub const MESSAGE_SEQUENCES: Target = Target {
    samples: || owned_samples(&[SEQUENCE.join("\n")]),
    parse: |lines| decode_all(lines.split(|byte| *byte == b'\n'), true, &MessageSchemas::default()),
};

const SEQUENCE: [&str; 4] = [
    r#"{"type": "INSERT", "database": "d", "table": "t", "mysqlType": {"id": "int", "a": "text", "b": "int"}, "data": [{"id": "1", "a": "x", "b": "2"}]}"#,
    r#"{"type": "ALTER", "database": "d", "table": "t", "sql": "ALTER TABLE t CHANGE a c TEXT, DROP b, ADD p DECIMAL(4, 1) DEFAULT 1.5, ADD day DATE DEFAULT '2020-01-01'"}"#,
    r#"{"type": "UPDATE", "database": "d", "table": "t", "mysqlType": {"id": "int", "a": "text", "b": "int"}, "data": [{"id": "1", "a": "y", "b": "2"}], "old": [{"a": "x"}]}"#,
    r#"{"type": "TRUNCATE", "database": "d", "table": "t"}"#,
];

const AVRO_SCHEMA: &str = r#"{"type": "record", "name": "a.Order", "fields": [{"name": "id", "type": "long"},
    {"name": "note", "aliases": ["text"], "type": ["null", "string", "int"]},
    {"name": "price", "type": {"type": "bytes", "logicalType": "decimal", "precision": 4, "scale": 2}},
    {"name": "tags", "type": {"type": "map", "values": {"type": "array", "items": {"type": "long", "logicalType": "timestamp-millis"}}}},
    {"name": "state", "type": {"type": "enum", "name": "State", "symbols": ["NEW", "PAID"]}},
    {"name": "next", "type": ["null", "Order"]}]}"#;
const AVRO_VALUE: &[u8] = b"\x02\x02\x02x\x04\x01\x02\x02\x02k\x04\x02\x04\x00\x00\x02\x02\x04\x00\x02\x07\x00\x00\x00";
const CONNECT_AVRO_SCHEMA: &str = r#"{"type": "record", "name": "Value", "connect.name": "Value", "fields": [{"name": "id", "type": "int"},
    {"name": "at", "type": {"type": "record", "name": "At", "fields": [{"name": "day", "type": {"type": "int", "logicalType": "date"}}]}},
    {"name": "sums", "type": {"type": "map", "values": {"type": "fixed", "name": "Two", "size": 2}}}]}"#;
const JSON_SCHEMA: &str = r##"{"type": "object", "properties": {"id": {"type": "integer"}, "next": {"$ref": "#"},
    "at": {"oneOf": [{"type": "null"}, {"type": "string", "format": "date-time"}]}, "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}},
    "sums": {"type": "object", "additionalProperties": {"type": ["number", "null"]}}},
    "$defs": {"line": {"allOf": [{"properties": {"n": {"type": "integer"}}}, {"properties": {"day": {"type": "string", "format": "date"}}}]}}}"##;
const JSON_VALUE: &[u8] =
    br#"{"id": 1, "next": {"id": 2}, "at": "2024-01-01T00:00:00Z", "lines": [{"n": 1, "day": "2024-02-29"}], "sums": {"a": 0.5}}"#;

/// The input is a schema, a zero byte and a message.
pub const AVRO_MESSAGES: Target = Target {
    samples: || {
        vec![with_schema(AVRO_SCHEMA, AVRO_VALUE), with_schema(CONNECT_AVRO_SCHEMA, b"\x02\x04\x02\x02kab\x00")]
    },
    parse: |input| decode_with_schema(input, |text| MessageSchema::avro(text, &[], 1).ok()),
};

/// The input is a schema, a zero byte and a message.
pub const JSON_SCHEMA_MESSAGES: Target = Target {
    samples: || vec![with_schema(JSON_SCHEMA, JSON_VALUE)],
    parse: |input| decode_with_schema(input, |text| MessageSchema::json(text, &[]).ok()),
};

fn with_schema(schema: &str, value: &[u8]) -> Vec<u8> {
    [schema.as_bytes(), b"\0", value].concat()
}

fn decode_with_schema(input: &[u8], parse: fn(&str) -> Option<MessageSchema>) -> Option<()> {
    let (schema, value) = input.split_at(input.iter().position(|byte| *byte == 0)?);
    let schema = parse(str::from_utf8(schema).ok()?)?;
    decode_all([&value[1..]].into_iter(), false, &MessageSchemas { key: None, value: Some(schema.into()) })
}

fn decode(value: &[u8]) -> Option<()> {
    decode_all([value].into_iter(), false, &MessageSchemas::default())
}

fn decode_all<'a>(values: impl Iterator<Item = &'a [u8]>, is_topic: bool, schemas: &MessageSchemas) -> Option<()> {
    let mut block = Block::new("source");
    block.set("primary-key", "id");
    let config = FormatConfig::parse(&mut block).ok()?;
    let mut context = SourceContext::for_test(None);
    // A few bytes can decode to as much as this limit allows.
    context.limits.max_message_bytes = MIB;
    let (link, mut control) = Link::new(context);
    let mut decoder = Decoder::new(config, SavedDecoder::default(), "test");
    let messages = (0..).zip(values).map(|(nth, value): (i64, _)| Message {
        origin: "origin",
        default_table: "t",
        position: match is_topic {
            true => MessagePosition::Offset { partition: i32::from(nth % 2 == 1), offset: nth },
            false => MessagePosition::Line(1),
        },
        time: is_topic.then_some(Millis(if nth == 2 { 0 } else { 400 * nth })),
        key: None,
        value: Some(value),
        is_totally_ordered: !is_topic,
        is_compacted: false,
        other_partitions: OtherPartitions::ReadOnce,
        generation: None,
    });
    let mut work = Box::pin(async {
        for message in messages {
            decoder.decode_described(&message, schemas, &link).await?;
        }
        decoder.flush_and_save(&link.output).await
    });
    loop {
        if let Some(outcome) = work.as_mut().now_or_never() {
            return outcome.inspect_err(|error| assert_ne!(error.kind(), Kind::Internal, "{error}")).ok().map(drop);
        }
        control.next().now_or_never();
    }
}
