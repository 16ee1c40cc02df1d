//! Extracts the messages from one entry of a topic. An entry may be a batch of messages, and may be compressed.

use std::borrow::Cow;
use std::io::Read;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost::Message as _;
use pulsar::Payload;
use pulsar::message::proto::{CompressionType, SingleMessageMetadata};

use crate::connector::Limits;
use crate::error::{Error, Result};

pub struct SingleMessage<'a> {
    /// The message's index within its batch.
    pub index: usize,
    pub key: Option<Vec<u8>>,
    pub value: Option<&'a [u8]>,
}

pub fn decompress(Payload { metadata, data }: &Payload, limits: Limits) -> Result<Cow<'_, [u8]>> {
    if !metadata.encryption_keys.is_empty() {
        return Err(
            Error::data("it is encrypted, which is not implemented").help("produce without end-to-end encryption")
        );
    }
    let (size, max_bytes) = (metadata.uncompressed_size() as usize, limits.max_message_bytes);
    limits.check_message(size)?;
    let read = |input: &mut dyn Read| {
        let mut plain = Vec::with_capacity(size);
        input.take(max_bytes as u64 + 1).read_to_end(&mut plain).ok().filter(|read| *read <= max_bytes).map(|_| plain)
    };
    let plain = match CompressionType::try_from(metadata.compression.unwrap_or_default()) {
        Ok(CompressionType::None) => return Ok(data.into()),
        Ok(CompressionType::Lz4) => lz4_flex::block::decompress(data, size).ok(),
        Ok(CompressionType::Zlib) => {
            // Java's client ends the data with a flush, and writes no end-of-stream marker.
            let mut plain = Vec::with_capacity(size);
            let inflated =
                flate2::Decompress::new(true).decompress_vec(data, &mut plain, flate2::FlushDecompress::Sync);
            inflated.ok().map(|_| plain).filter(|plain| plain.len() == size)
        }
        Ok(CompressionType::Zstd) => zstd::Decoder::new(&data[..]).ok().and_then(|mut decoder| read(&mut decoder)),
        // Only the Rust client uses Snappy's frame format. The other clients write raw blocks.
        Ok(CompressionType::Snappy) if data.starts_with(b"\xff\x06\0\0sNaPpY") => {
            read(&mut snap::read::FrameDecoder::new(&data[..]))
        }
        Ok(CompressionType::Snappy) => {
            let fits = snap::raw::decompress_len(data).is_ok_and(|length| length <= max_bytes);
            fits.then(|| snap::raw::Decoder::new().decompress_vec(data).ok()).flatten()
        }
        Err(_) => None,
    };
    plain.map(Cow::Owned).ok_or_else(|| Error::data("it cannot be decompressed"))
}

pub fn split<'a>(payload: &Payload, mut plain: &'a [u8]) -> Result<Vec<SingleMessage<'a>>> {
    let key = |text: Option<&String>, encoded: bool| match encoded {
        true => BASE64_STANDARD.decode(text?).ok(),
        false => text.map(|text| text.clone().into_bytes()),
    };
    let entry = &payload.metadata;
    let Some(count) = entry.num_messages_in_batch else {
        let key = key(entry.partition_key.as_ref(), entry.partition_key_b64_encoded());
        return Ok(vec![SingleMessage { index: 0, key, value: Some(plain).filter(|_| !entry.null_value()) }]);
    };
    let next = |index| {
        let length = u32::from_be_bytes(plain.split_off(..4)?.try_into().ok()?);
        let metadata = SingleMessageMetadata::decode(plain.split_off(..length as usize)?).ok()?;
        let value =
            Some(plain.split_off(..usize::try_from(metadata.payload_size).ok()?)?).filter(|_| !metadata.null_value());
        Some(SingleMessage {
            index,
            key: key(metadata.partition_key.as_ref(), metadata.partition_key_b64_encoded()),
            value,
        })
    };
    (0..count.max(0) as usize).map(next).collect::<Option<_>>().ok_or_else(|| Error::data("the batch is cut short"))
}
