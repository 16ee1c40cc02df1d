//! The fuzz target for Pulsar's schemas, chunks and batches.

use prost::Message;
use pulsar::Payload;
use pulsar::message::proto::schema::Type;
use pulsar::message::proto::{CompressionType, KeyValue, MessageMetadata, Schema, SingleMessageMetadata};

use super::chunks::{Chunk, Chunks, is_chunk};
use super::cursor::EntryId;
use super::entries;
use super::protobuf_schemas::PARSING_INFO_PROPERTY;
use super::schemas::TopicSchema;
use crate::connector::Limits;
use crate::environment::Millis;
use crate::fuzz::Target;
use crate::settings::Block;
use crate::sources::formats::FormatConfig;

/// The input is a schema, and then each entry's metadata and data. Each of these is preceded by its length.
pub const PULSAR_ENTRIES: Target = Target { samples, parse };

const RECORD: &[u8] = br#"{"type":"record","name":"R","fields":[{"name":"id","type":"int"}]}"#;
/// It describes `message M { int32 id = 1; }`.
const NATIVE: &[u8] = br#"{"fileDescriptorSet":"ChQKAW0iDwoBTRIKCgJpZBgBIAEoBQ==","rootMessageTypeName":"M"}"#;
const FIELD_LIST: &str = r#"[{"number":1,"name":"id","type":"INT32","label":"LABEL_OPTIONAL"},
    {"number":2,"name":"inner","type":"MESSAGE","label":"LABEL_OPTIONAL"}]"#;

fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes()[..], bytes].concat()
}

fn samples() -> Vec<Vec<u8>> {
    let schema = |kind: Type, data: &[u8], properties: &[(&str, &str)]| {
        let properties = properties.iter().map(|&(key, value)| KeyValue { key: key.into(), value: value.into() });
        let (schema_data, properties) = (data.to_vec(), properties.collect());
        with_length(&Schema { name: String::new(), schema_data, r#type: kind.into(), properties }.encode_to_vec())
    };
    let entry =
        |metadata: MessageMetadata, data: &[u8]| [with_length(&metadata.encode_to_vec()), with_length(data)].concat();
    let pair = [with_length(b"\0\0\0\0\x01\x02"), with_length(br#"{"id":1}"#)].concat();
    let chunk = |number: i32, data: &[u8]| {
        let (num_chunks_from_msg, total_chunk_msg_size) = (Some(2), Some(pair.len() as i32));
        entry(
            MessageMetadata { chunk_id: Some(number), num_chunks_from_msg, total_chunk_msg_size, ..Default::default() },
            data,
        )
    };
    let single = SingleMessageMetadata { payload_size: pair.len() as i32, ..Default::default() };
    let batch = [with_length(&single.encode_to_vec()), pair.clone()].concat().repeat(2);
    let compressed = MessageMetadata {
        num_messages_in_batch: Some(2),
        compression: Some(CompressionType::Lz4.into()),
        uncompressed_size: Some(batch.len() as u32),
        ..Default::default()
    };
    let entries =
        [chunk(0, &pair[..5]), entry(compressed, &lz4_flex::block::compress(&batch)), chunk(1, &pair[5..])].concat();
    let of_pair = [
        ("key.schema.type", "AVRO"),
        ("key.schema.properties", r#"{"__AVRO_READ_OFFSET__":"5"}"#),
        ("value.schema.type", "JSON"),
    ];
    let schemas = [
        schema(Type::KeyValue, &with_length(RECORD).repeat(2), &of_pair),
        schema(Type::ProtobufNative, NATIVE, &[]),
        schema(Type::Protobuf, b"", &[(PARSING_INFO_PROPERTY, FIELD_LIST)]),
    ];
    schemas.iter().map(|schema| [&schema[..], &entries[..]].concat()).collect()
}

fn parse(mut input: &[u8]) -> Option<()> {
    let mut next = || {
        let length = u32::from_be_bytes(input.split_off(..4)?.try_into().ok()?);
        input.split_off(..length as usize)
    };
    let config = FormatConfig::parse(&mut Block::new("source")).ok()?;
    let schema = TopicSchema::parse(&Schema::decode(next()?).ok()?, 0, &config).ok()?;
    let (mut chunks, mut limits) = (Chunks::new("topic", 0, &[]), Limits::default());
    limits.max_message_bytes = 1 << 16;
    for entry in 0.. {
        let Some(metadata) = next() else { break };
        let mut payload = Payload { metadata: MessageMetadata::decode(metadata).ok()?, data: next()?.to_vec() };
        if is_chunk(&payload) {
            let chunk = Chunk { id: EntryId { ledger: 1, entry }, payload: &payload, first_read_at: Some(Millis(0)) };
            let Some(whole) = chunks.add(&chunk, usize::MAX, limits).ok()? else { continue };
            payload.data = whole;
        }
        let plain = entries::decompress(&payload, limits).ok()?;
        for message in entries::split(&payload, &plain).ok()? {
            schema.key_and_value(&message).ok()?;
        }
    }
    Some(())
}
