//! Decodes messages that no well-behaved serializer writes, and schemas in the forms that registries return.

use super::well_known::Nanoseconds;
use super::*;
use crate::changelog::value_to_text;
use crate::connector::Limits;
use crate::error::Kind;
use crate::settings::Block;
use crate::sources::formats::record::{MAX_TYPE_FIELDS, MAX_VALUE_DEPTH, ValueBudget, ValueDecoder};

const CONFIG: ProtobufConfig = ProtobufConfig { nanoseconds: Nanoseconds::KeepAsText };

fn compile(text: &str) -> Result<(Layouts, MessageTree), String> {
    let registered = RegisteredSchema { id: 1, kind: "PROTOBUF".into(), text: text.into(), references: Vec::new() };
    compile_registered(&registered, &CONFIG)
}

/// Returns a decoder for the type `M`.
fn decoder(text: &str) -> ProtobufDecoder {
    let (layouts, _) = compile(text).unwrap();
    let root = layouts.index_of("M").unwrap();
    ProtobufDecoder::new(Arc::new(layouts), root)
}

fn proto3(types: &str) -> ProtobufDecoder {
    decoder(&format!("syntax = \"proto3\"; {types}"))
}

fn read(decoder: &ProtobufDecoder, bytes: &[u8]) -> Result<String> {
    let value = decoder.decode(bytes, &mut ValueBudget::new(Limits::default()))?;
    Ok(value_to_text(&value, &decoder.value_type.data_type()))
}

/// Encodes a field that holds a message, a string or a packed array.
fn delimited(number: u8, bytes: &[u8]) -> Vec<u8> {
    let mut field = vec![number << 3 | 2];
    prost_reflect::prost::encode_length_delimiter(bytes.len(), &mut field).unwrap();
    [&field[..], bytes].concat()
}

#[test]
fn an_absent_field_is_null_only_if_it_has_presence_and_no_default() {
    let newer = proto3(
        "enum E { A = 0; } message N { int32 n = 1; }
         message M { int32 a = 1; optional int32 b = 2; string c = 3; E d = 4; N e = 5; repeated int32 f = 6;
                     map<int32, N> g = 7; oneof o { int32 h = 8; } }",
    );
    let expected = r#"{"a":0,"b":null,"c":"","d":"A","e":null,"f":[],"g":{},"h":null}"#;
    assert_eq!(read(&newer, b"").unwrap(), expected);
    assert!(read(&newer, b"\x3a\x00").unwrap().contains(r#""g":{"0":{"n":0}}"#));
    let older = decoder(
        r#"enum E { A = 1; B = 2; }
           message M { optional int32 a = 1; optional int32 b = 2 [default = -4]; optional E c = 3 [default = B];
                       optional string d = 4 [default = "x"]; optional group G = 5 { optional int32 n = 1; } }"#,
    );
    assert_eq!(read(&older, b"\x2b\x08\x01\x2c").unwrap(), r#"{"a":null,"b":-4,"c":"B","d":"x","g":{"n":1}}"#);
}

#[test]
fn fields_that_come_again_are_merged_by_protobufs_rules() {
    let decoder = proto3(
        "message N { int32 a = 1; repeated int32 b = 2; }
         message M { int32 last = 1; N merged = 2; map<string, int32> map = 3; oneof o { N x = 4; int32 y = 5; } }",
    );
    let entry = |key: u8, value| delimited(3, &[0x0a, 1, key, 0x10, value]);
    let parts = [
        delimited(4, b"\x08\x01"),
        delimited(2, b"\x08\x01\x10\x01"),
        entry(b'b', 1),
        b"\x08\x01\x28\x01\x08\x02\x78\x01".to_vec(),
        entry(b'a', 2),
        delimited(2, b"\x12\x02\x02\x03"),
        entry(b'b', 3),
        delimited(4, b"\x10\x09"),
    ];
    assert_eq!(
        read(&decoder, &parts.concat()).unwrap(),
        r#"{"last":2,"merged":{"a":1,"b":[1,2,3]},"map":{"a":2,"b":3},"x":{"a":0,"b":[9]},"y":null}"#
    );
}

#[test]
fn bytes_that_do_not_fit_the_schema_are_a_bad_message() {
    let decoder = proto3("message M { int32 n = 1; string secret = 2; }");
    let too_large = b"\x08\x80\x80\x80\x80\x10";
    for bytes in
        [&b"\x08"[..], b"\x0a\x00", b"\x12\x05a", b"\x12\x01\xff", b"\x00\x00", b"\x1b", b"\x1c", b"\x1e", too_large]
    {
        assert_eq!(read(&decoder, bytes).unwrap_err().kind(), Kind::Data, "{bytes:?}");
    }
}

#[test]
fn nesting_and_size_are_limited() {
    let decoder = proto3("message M { repeated M inner = 1; }");
    let nested = |levels| (0..levels).fold(Vec::new(), |inner, _| delimited(1, &inner));
    assert_eq!(read(&decoder, &nested(2)).unwrap(), r#"{"inner":["{\"inner\":[{\"inner\":[]}]}"]}"#);
    assert!(read(&decoder, &nested(MAX_VALUE_DEPTH)).is_ok());
    assert!(read(&decoder, &nested(MAX_VALUE_DEPTH + 1)).unwrap_err().to_string().contains("levels deep"));
    assert_eq!(read(&decoder, &[0x13; 100_000]).unwrap_err().kind(), Kind::Data);

    // Two bytes stand for a hundred values.
    let fields = String::from_iter((1..=100).map(|number| format!("int32 f{number} = {number};")));
    let wide = proto3(&format!("message N {{ {fields} }} message M {{ repeated N items = 1; }}"));
    let mut block = Block::new("pipeline");
    block.set("limit.message-size", "64KiB");
    let mut budget = ValueBudget::new(Limits::parse(&mut block).unwrap());
    assert!(wide.decode(&b"\x0a\x00".repeat(1000), &mut budget).unwrap_err().to_string().contains("longer than"));
}

#[test]
fn a_schema_that_doubles_at_every_level_gets_a_type_of_limited_size() {
    let level = |n: usize| format!("message T{n} {{ T{0} a = 1; T{0} b = 2; T{0} c = 3; }}", n + 1);
    let types = String::from_iter((0..60).map(level));
    let decoder = proto3(&format!("{types} message T60 {{}} message M {{ T0 t = 1; }}"));
    assert!(decoder.value_type.data_type().to_string().matches("ROW<").count() < MAX_TYPE_FIELDS);
}

#[test]
fn well_known_values_that_their_types_cannot_hold_become_text() {
    let decoder = proto3(
        r#"import "google/protobuf/timestamp.proto"; import "google/type/date.proto"; import "confluent/types/decimal.proto";
           message M { google.protobuf.Timestamp at = 1; google.type.Date day = 2; confluent.type.Decimal price = 3; }"#,
    );
    let parts =
        [delimited(1, b"\x08\x01\x10\x01"), delimited(2, b"\x10\x02\x18\x1d"), delimited(3, b"\x0a\x01\xff\x18\x0a")];
    assert_eq!(
        read(&decoder, &parts.concat()).unwrap(),
        r#"{"at":"1970-01-01T00:00:01.000000001Z","day":"0000-02-29","price":"-0.0000000001"}"#
    );
}

#[test]
fn message_indexes_count_the_types_that_the_text_declares() {
    let name = |map: &str, payload: &[u8]| {
        let text = format!("syntax = \"proto3\"; package p; message A {{}} message B {{ {map} message C {{}} }}");
        let (layouts, tree) = compile(&text).unwrap();
        tree.find(payload).ok().map(|(index, rest)| (layouts.0[index].full_name.clone(), rest.len()))
    };
    let short = "map<string, int32> m = 1;";
    let spelled_out =
        "repeated MEntry m = 1; message MEntry { option map_entry = true; string key = 1; int32 value = 2; }";
    assert_eq!(name(short, &[0, 8, 1]), Some(("p.A".into(), 2)));
    assert_eq!(name(short, &[4, 2, 0]), Some(("p.B.C".into(), 0)));
    assert_eq!(name(spelled_out, &[4, 2, 2]), Some(("p.B.C".into(), 0)));
    for unknown in [&[][..], &[1], &[2, 4], &[4, 2, 2], &[6, 2, 0, 0]] {
        assert_eq!(name(short, unknown), None);
    }
}

#[test]
fn a_registrys_text_may_use_options_that_it_does_not_define() {
    let decoder = proto3(
        r#"import "confluent/meta.proto"; import "validate/validate.proto";
           message M {
             option (validate.disabled) = true;
             repeated TagsEntry tags = 1 [(confluent.field_meta) = { params: [{ key: "a", value: "b" }] }];
             message TagsEntry { option map_entry = true; string key = 1; int64 value = 2; }
           }"#,
    );
    assert_eq!(decoder.value_type.data_type().to_string(), "ROW<tags MAP<STRING, BIGINT>>");
    let missing = compile(r#"import "gone.proto"; message M { optional Gone gone = 1; }"#);
    assert!(missing.err().unwrap().contains("Gone"));
}

#[test]
fn every_file_that_serializers_leave_out_of_the_registry_is_valid() {
    let names = include_str!("common_types.txt").lines().filter(|line| line.ends_with(".proto"));
    let imports = Vec::from_iter(names.map(|name| format!("import \"{name}\";")));
    let main = descriptors::parse_file("main.proto", &imports.concat()).unwrap();
    let pool = descriptors::link(vec![main]).unwrap();
    assert_eq!(pool.get_file_by_name("main.proto").unwrap().dependencies().len(), imports.len());
}
