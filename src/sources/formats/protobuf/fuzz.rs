//! A fuzz target for Protobuf's message indexes and wire format.

use std::sync::{Arc, LazyLock};

use super::decoder::ProtobufDecoder;
use super::layout::Layouts;
use super::message_indexes::MessageTree;
use super::well_known::Nanoseconds;
use super::{ProtobufConfig, compile_registered};
use crate::changelog::{ColumnBuilder, Datum};
use crate::connector::Limits;
use crate::error::Kind;
use crate::fuzz::{Target, owned_samples};
use crate::schema_registry::RegisteredSchema;
use crate::sources::formats::record::{ValueBudget, ValueDecoder};

const SCHEMA: &str = r#"
    import "google/protobuf/struct.proto"; import "google/protobuf/timestamp.proto"; import "google/type/date.proto";
    import "google/protobuf/wrappers.proto"; import "google/protobuf/duration.proto"; import "confluent/type/decimal.proto";
    message Node {
      enum Kind { LEAF = 0; BRANCH = 1; }
      message Leaf { optional sint32 a = 1; optional uint64 b = 2; repeated float c = 3; optional bytes d = 4; }
      optional int32 id = 1 [default = 7]; optional string text = 2; repeated Kind kinds = 3; repeated Node children = 4;
      map<string, Leaf> leaves = 5; optional group Part = 6 { optional fixed64 size = 1; }
      oneof choice { Leaf leaf = 7; bool flag = 8; google.protobuf.Int64Value count = 9; }
      optional google.protobuf.Struct attributes = 10; optional google.protobuf.Duration wait = 11;
    }
    message Times {
      optional google.protobuf.Timestamp at = 1; optional google.type.Date day = 2; optional confluent.type.Decimal price = 3;
    }"#;

const SAMPLES: [&[u8]; 5] = [
    b"\x00\x08\x96\x01\x12\x02hi\x1a\x03\x00\x01\x09\x18\x01\x22\x06\x08\x01\x22\x02\x40\x01",
    b"\x00\x2a\x07\x0a\x01k\x12\x02\x08\x03\x33\x09\x01\x00\x00\x00\x00\x00\x00\x00\x34\x3a\x02\x10\x05\x3a\x03\x22\x01x",
    b"\x00\x4a\x02\x08\x01\x52\x0a\x0a\x08\x0a\x01k\x12\x03\x1a\x01v\x5a\x04\x08\x01\x10\x02",
    b"\x04\x00\x00\x1a\x04\x00\x00\x80\x3f",
    b"\x02\x02\x0a\x04\x08\x01\x10\x01\x12\x07\x08\xe8\x0f\x10\x02\x18\x1d\x1a\x05\x0a\x01\x7b\x18\x02",
];

/// No message may cause a panic or an internal error, and each decoded value must fit its declared type.
pub const PROTOBUF: Target = Target { samples: || owned_samples(&SAMPLES), parse: decode };

fn decode(payload: &[u8]) -> Option<()> {
    static COMPILED: LazyLock<Option<(Arc<Layouts>, MessageTree)>> = LazyLock::new(|| {
        let registered =
            RegisteredSchema { id: 1, kind: "PROTOBUF".into(), text: SCHEMA.into(), references: Vec::new() };
        let config = ProtobufConfig { nanoseconds: Nanoseconds::KeepAsText };
        compile_registered(&registered, &config).ok().map(|(layouts, tree)| (Arc::new(layouts), tree))
    });
    let (layouts, tree) = COMPILED.as_ref()?;
    let (root, bytes) = tree.find(payload).ok()?;
    let decoder = ProtobufDecoder::new(layouts.clone(), root);
    let decoded = decoder.decode(bytes, &mut ValueBudget::new(Limits::default()));
    let value: Datum = decoded.inspect_err(|error| assert_eq!(error.kind(), Kind::Data, "{error}")).ok()?;
    // The values of `Times` may be text instead, which widens their columns.
    if layouts.0[root].full_name.starts_with("Node") {
        let mut builder = ColumnBuilder::new(&decoder.value_type.data_type(), 1, 0);
        assert!(builder.push(&value).and_then(|_| builder.finish()).is_ok());
    }
    Some(())
}
