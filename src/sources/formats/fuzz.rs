//! A fuzz target for messages in every JSON format.

use futures::FutureExt;

pub use super::protobuf::fuzz::PROTOBUF;
use super::*;
use crate::connector::{Link, SourceContext};
use crate::error::Kind;
use crate::fuzz::{Target, owned_samples};
use crate::settings::Block;

const SAMPLES: [&str; 7] = [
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
];

/// No message may cause a panic or an internal error.
pub const MESSAGES: Target = Target { samples: || owned_samples(&SAMPLES), parse: decode };

fn decode(value: &[u8]) -> Option<()> {
    let mut block = Block::new("source");
    block.set("primary-key", "id");
    let config = FormatConfig::parse(&mut block).ok()?;
    let (link, mut control) = Link::new(SourceContext::for_test(None));
    let mut decoder = Decoder::new(config, SavedDecoder::default(), "test");
    // The input is treated as the first line of a file. So it has no other partitions to read again, and no
    // `generation`, which only messages from inlet's own sink carry.
    let message = Message {
        origin: "file",
        default_table: "t",
        position: MessagePosition::Line(1),
        time: None,
        key: None,
        value: Some(value),
        is_totally_ordered: true,
        is_compacted: false,
        other_partitions: OtherPartitions::ReadOnce,
        generation: None,
    };
    let mut work = Box::pin(async {
        decoder.decode(&message, &link).await?;
        decoder.flush_and_save(&link.output).await
    });
    loop {
        if let Some(outcome) = work.as_mut().now_or_never() {
            return outcome.inspect_err(|error| assert_ne!(error.kind(), Kind::Internal, "{error}")).ok().map(drop);
        }
        control.next().now_or_never();
    }
}
