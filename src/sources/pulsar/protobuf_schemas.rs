//! Turns Pulsar's two kinds of Protobuf schemas into descriptors.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost_reflect::prost::Message;
use prost_reflect::prost_types::field_descriptor_proto::{Label, Type};
use prost_reflect::prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet, OneofDescriptorProto,
};
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::sources::formats::{FormatConfig, MessageSchema, protobuf_schema};

/// The property in which Java's client lists the fields of a schema of the type `PROTOBUF`.
pub const PARSING_INFO_PROPERTY: &str = "__PARSING_INFO__";
/// The list of fields does not name its message.
const MESSAGE_NAME: &str = "PulsarMessage";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NativeSchema {
    /// It is in Base64.
    file_descriptor_set: String,
    root_message_type_name: String,
}

#[derive(Deserialize)]
struct ListedField {
    number: i32,
    name: String,
    #[serde(rename = "type")]
    kind: String,
    label: String,
}

fn missing_descriptor_error() -> Error {
    Error::setup("it does not describe the Protobuf message's fields")
        .help("set protobuf.descriptor-file and protobuf.message, or have the producer use the type PROTOBUF_NATIVE")
}

/// Reads a schema of the type `PROTOBUF_NATIVE`, which has the whole descriptor.
pub fn from_native(json: &[u8], version: u64, config: &FormatConfig) -> Result<MessageSchema> {
    let schema: NativeSchema = serde_json::from_slice(json).map_err(|_| missing_descriptor_error())?;
    let descriptors = BASE64_STANDARD.decode(&schema.file_descriptor_set).map_err(|_| missing_descriptor_error())?;
    protobuf_schema(&descriptors, &schema.root_message_type_name, version, config)
}

/// Reads a schema of the type `PROTOBUF`, which has the numbers of only the outermost fields. So a nested message stays
/// bytes, and an enum stays a number.
pub fn from_field_list(json: &str, version: u64, config: &FormatConfig) -> Result<MessageSchema> {
    let fields: Vec<ListedField> = serde_json::from_str(json).map_err(|_| missing_descriptor_error())?;
    let mut message = DescriptorProto { name: Some(MESSAGE_NAME.into()), ..Default::default() };
    for ListedField { number, name, kind, label } in fields {
        let listed_type = Type::from_str_name(&format!("TYPE_{kind}")).filter(|listed| *listed != Type::Group);
        let listed_type = listed_type.ok_or_else(missing_descriptor_error)?;
        let is_repeated = label == Label::Repeated.as_str_name();
        let mut field = FieldDescriptorProto { name: Some(name), number: Some(number), ..Default::default() };
        field.set_label(if is_repeated { Label::Repeated } else { Label::Optional });
        field.set_type(match listed_type {
            Type::Message => Type::Bytes,
            Type::Enum => Type::Int32,
            other => other,
        });
        // An absent message is NULL, and not empty. Only an `optional` field shows that, and it needs a `oneof`.
        if listed_type == Type::Message && !is_repeated {
            field.proto3_optional = Some(true);
            field.oneof_index = Some(message.oneof_decl.len() as i32);
            message.oneof_decl.push(OneofDescriptorProto { name: Some(format!("_{}", field.name())), options: None });
        }
        message.field.push(field);
    }
    let file = FileDescriptorProto {
        name: Some("pulsar.proto".into()),
        syntax: Some("proto3".into()),
        message_type: vec![message],
        ..Default::default()
    };
    protobuf_schema(&FileDescriptorSet { file: vec![file] }.encode_to_vec(), MESSAGE_NAME, version, config)
}
