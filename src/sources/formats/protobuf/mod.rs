//! Reads Protobuf, with schemas from a registry or from a descriptor set.

mod config;
mod decoder;
mod descriptors;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod json;
mod layout;
mod message_indexes;
mod scalars;
#[cfg(test)]
mod tests;
mod well_known;
mod wire;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use prost_reflect::prost::Message;
use prost_reflect::prost_types::FileDescriptorSet;

pub use self::config::ProtobufConfig;
use self::decoder::ProtobufDecoder;
use self::layout::Layouts;
use self::message_indexes::MessageTree;
use super::config::FormatConfig;
use super::format::Format;
use super::framing::SchemaSelector;
use super::message_schema::MessageSchema;
use crate::error::{Error, Result};
use crate::schema_registry::RegisteredSchema;

/// The message types of one schema in the registry. Each message says which of them it has.
struct RegisteredTypes {
    id: u32,
    layouts: Arc<Layouts>,
    tree: MessageTree,
    /// The types that messages have had so far, by their index in `layouts`.
    schemas: BTreeMap<usize, Arc<MessageSchema>>,
}

impl SchemaSelector for RegisteredTypes {
    fn select<'a>(&mut self, payload: &'a [u8]) -> Result<(Arc<MessageSchema>, &'a [u8])> {
        let (root, rest) = self.tree.find(payload)?;
        let schema = match self.schemas.entry(root) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(Arc::new(message_schema(self.layouts.clone(), root, self.id.into()))),
        };
        Ok((schema.clone(), rest))
    }
}

pub fn from_registry(registered: &RegisteredSchema, config: &ProtobufConfig) -> Result<Box<dyn SchemaSelector>> {
    let (layouts, tree) = compile_registered(registered, config).map_err(|cause| {
        Error::setup(format!("it is not a valid Protobuf schema: {cause:.300}"))
            .help("have the producer use a valid schema")
    })?;
    Ok(Box::new(RegisteredTypes { id: registered.id, layouts: Arc::new(layouts), tree, schemas: BTreeMap::new() }))
}

fn compile_registered(
    registered: &RegisteredSchema,
    config: &ProtobufConfig,
) -> Result<(Layouts, MessageTree), String> {
    let main = descriptors::parse_file(&format!("schema-{}.proto", registered.id), &registered.text)?;
    let references = registered.references.iter().map(|file| descriptors::parse_file(&file.name, &file.text));
    let files = references.chain([Ok(main.clone())]).collect::<Result<_, _>>()?;
    let layouts = Layouts::new(&descriptors::link(files)?, config.nanoseconds);
    let tree = MessageTree::new(&main, descriptors::decode_base64(&registered.text).is_none(), &layouts);
    Ok((layouts, tree))
}

/// Returns the schema of one message type in a `FileDescriptorSet`. A higher `version` stands for a newer schema.
pub fn protobuf_schema(set: &[u8], message: &str, version: u64, config: &FormatConfig) -> Result<MessageSchema> {
    from_descriptor_set(set, message, version, &config.protobuf)
}

fn from_descriptor_set(set: &[u8], message: &str, version: u64, config: &ProtobufConfig) -> Result<MessageSchema> {
    let unusable = |cause: String| {
        Error::setup(format!("the descriptor set cannot be used: {cause:.300}"))
            .help("write it with `protoc --include_imports --descriptor_set_out=FILE`")
    };
    let files = FileDescriptorSet::decode(set).map_err(|error| unusable(error.to_string()))?.file;
    let layouts = Layouts::new(&descriptors::link(files).map_err(unusable)?, config.nanoseconds);
    let root =
        layouts.index_of(message.trim_start_matches('.')).ok_or_else(|| unknown_message_error(&layouts, message))?;
    Ok(message_schema(Arc::new(layouts), root, version))
}

fn unknown_message_error(layouts: &Layouts, message: &str) -> Error {
    const MAX_NAMES_SHOWN: usize = 10;
    let names = layouts.0.iter().rev().map(|layout| layout.full_name.as_str());
    let own_names = Vec::from_iter(names.filter(|name| !name.starts_with("google.")).take(MAX_NAMES_SHOWN));
    Error::setup(format!("the descriptor set has no message type {message}"))
        .help(format!("give the type's name with its package, such as {}", own_names.join(", ")))
}

fn message_schema(layouts: Arc<Layouts>, root: usize, version: u64) -> MessageSchema {
    let decoder = ProtobufDecoder::new(layouts, root);
    MessageSchema::binary(Format::Protobuf, decoder.value_type.clone(), Box::new(decoder), version)
}
