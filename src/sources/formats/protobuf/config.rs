//! The `protobuf.` keys of a source.

use std::sync::Arc;

use super::from_descriptor_set;
use super::well_known::Nanoseconds;
use crate::error::{Error, Result};
use crate::settings::{Block, choice};
use crate::sources::formats::FORMAT_KEYS;
use crate::sources::formats::message_schema::MessageSchemas;

const FILE_KEY: &str = "protobuf.descriptor-file";
const MESSAGE_KEY: &str = "protobuf.message";
const KEY_MESSAGE_KEY: &str = "protobuf.key-message";

#[derive(Clone, Copy)]
pub struct ProtobufConfig {
    pub(super) nanoseconds: Nanoseconds,
}

impl ProtobufConfig {
    pub fn parse(block: &mut Block) -> Result<Self> {
        let choices = [("keep-as-text", Nanoseconds::KeepAsText), ("truncate", Nanoseconds::Truncate)];
        Ok(Self { nanoseconds: FORMAT_KEYS.read(block, "protobuf.nanoseconds", choice(&choices))? })
    }

    /// Reads the schemas of values and keys from the descriptor file, if the block names one.
    pub fn read_descriptor_file(&self, block: &mut Block) -> Result<MessageSchemas> {
        let Some(path) = block.text(FILE_KEY) else {
            for key in [MESSAGE_KEY, KEY_MESSAGE_KEY] {
                block.reject_key(key, &format!("it needs `{FILE_KEY}`"))?;
            }
            return Ok(MessageSchemas::default());
        };
        let (value, key) = (block.required_text(MESSAGE_KEY)?, block.text(KEY_MESSAGE_KEY));
        let set = std::fs::read(&path).map_err(|error| {
            Error::setup(format!("cannot read {path}: {error}")).help(format!("correct {FILE_KEY}"))
        })?;
        let schema = |message: String| {
            from_descriptor_set(&set, &message, 0, self).map(Arc::new).map_err(|error| error.with_context(&path))
        };
        Ok(MessageSchemas { value: Some(schema(value)?), key: key.map(schema).transpose()? })
    }
}
