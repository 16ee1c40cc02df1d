//! Finds a message's type from the indexes that Confluent's serializers write after the schema's id. The first index
//! chooses one of the file's message types, and each further one chooses a type that is declared inside the previous.

use std::collections::HashMap;

use prost_reflect::prost_types::{DescriptorProto, FileDescriptorProto};

use super::layout::Layouts;
use super::wire::{WireReader, decode_zigzag};
use crate::error::{Error, Result};

/// The message types that a file or a message type declares, in their order.
pub struct MessageTree(Vec<DeclaredType>);

struct DeclaredType {
    /// An index into [`Layouts`].
    layout: Option<usize>,
    nested: MessageTree,
}

impl MessageTree {
    /// The indexes count the types that the registered schema spells out. In `.proto` text, those do not include the
    /// entry types that the parser derives from `map<K, V>`.
    pub fn new(file: &FileDescriptorProto, is_from_text: bool, layouts: &Layouts) -> Self {
        let by_name = layouts.0.iter().enumerate().map(|(index, layout)| (layout.full_name.as_str(), index)).collect();
        Self::of_scope(file.package(), &file.message_type, is_from_text, &by_name)
    }

    fn of_scope(scope: &str, types: &[DescriptorProto], is_from_text: bool, by_name: &HashMap<&str, usize>) -> Self {
        let is_derived = |message: &DescriptorProto| {
            is_from_text && message.options.as_ref().is_some_and(|options| options.map_entry())
        };
        let declared = types.iter().filter(|message| !is_derived(message)).map(|message| {
            let name = if scope.is_empty() { message.name().to_owned() } else { format!("{scope}.{}", message.name()) };
            let nested = Self::of_scope(&name, &message.nested_type, is_from_text, by_name);
            DeclaredType { layout: by_name.get(name.as_str()).copied(), nested }
        });
        Self(declared.collect())
    }

    /// Returns the type that the indexes at the start of `payload` choose, and the bytes after them.
    pub fn find<'a>(&self, payload: &'a [u8]) -> Result<(usize, &'a [u8])> {
        let unknown = || Error::data("its message indexes name no message type of its schema");
        let mut reader = WireReader(payload);
        let mut next_number = || usize::try_from(decode_zigzag(reader.varint()?)).map_err(|_| unknown());
        let count = next_number()?;
        // A count of zero is short for the first type of the file.
        let mut found = self.0.get(if count == 0 { 0 } else { next_number()? }).ok_or_else(unknown)?;
        for _ in 1..count {
            found = found.nested.0.get(next_number()?).ok_or_else(unknown)?;
        }
        Ok((found.layout.ok_or_else(unknown)?, reader.0))
    }
}
