//! Parses the files of a Protobuf schema, adds the imports that registries leave out, and resolves their types.

use std::collections::HashSet;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost_reflect::DescriptorPool;
use prost_reflect::prost::Message;
use prost_reflect::prost_types::{
    DescriptorProto, EnumDescriptorProto, EnumOptions, FileDescriptorProto, MessageOptions, UninterpretedOption,
};

/// The files that Confluent's serializers do not register, other than Protobuf's own. Each starts with its name.
const COMMON_FILES: &str = include_str!("common_types.txt");

/// Parses a file from a registry. That is `.proto` text, or else a descriptor in base64, as some serializers send it.
pub fn parse_file(name: &str, text: &str) -> Result<FileDescriptorProto, String> {
    let Some(bytes) = decode_base64(text) else {
        return protox_parse::parse(name, text).map_err(|error| format!("{error}, in {name}"));
    };
    let file = FileDescriptorProto::decode(&bytes[..]).map_err(|error| format!("{error}, in {name}"))?;
    Ok(FileDescriptorProto { name: Some(name.to_owned()), ..file })
}

pub fn decode_base64(text: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(text.trim()).ok()
}

/// Resolves the types of the files, which may come in any order.
pub fn link(mut files: Vec<FileDescriptorProto>) -> Result<DescriptorPool, String> {
    if let Some(file) = files.iter().find(|file| file.syntax() == "editions") {
        return Err(format!("{} uses an edition, and only proto2 and proto3 are read", file.name()));
    }
    let mut names: HashSet<String> = files.iter().map(|file| file.name().to_owned()).collect();
    let mut checked = 0;
    while let Some(imports) = files.get(checked).map(|file| file.dependency.clone()) {
        for import in imports {
            if !names.contains(&import)
                && let Some(file) = common_file(&import)
            {
                names.insert(import);
                files.push(file);
            }
        }
        checked += 1;
    }
    files.iter_mut().for_each(|file| keep_only_types(file, &names));

    let mut pool = DescriptorPool::new();
    while !files.is_empty() {
        let is_ready =
            |file: &FileDescriptorProto| file.dependency.iter().all(|name| pool.get_file_by_name(name).is_some());
        let index = files.iter().position(is_ready).ok_or("its files import each other")?;
        pool.add_file_descriptor_proto(files.remove(index)).map_err(|error| error.to_string())?;
    }
    Ok(pool)
}

fn common_file(name: &str) -> Option<FileDescriptorProto> {
    if let Some(file) = DescriptorPool::global().get_file_by_name(name) {
        return Some(file.file_descriptor_proto().clone());
    }
    let body = COMMON_FILES.split("\n\n").find_map(|file| file.strip_prefix(name)?.strip_prefix('\n'))?;
    protox_parse::parse(name, &format!("syntax = \"proto3\"; {body}")).ok()
}

/// Removes the options, services and extensions, and the imports of files that are not among `names`. Decoding needs
/// none of them, and a registry accepts options whose definitions it does not have. If a field's type is in a missing
/// file, resolving that type still fails.
fn keep_only_types(file: &mut FileDescriptorProto, names: &HashSet<String>) {
    let (imports, public) = (std::mem::take(&mut file.dependency), std::mem::take(&mut file.public_dependency));
    for (index, import) in (0..).zip(imports).filter(|(_, import)| names.contains(import)) {
        if public.contains(&index) {
            file.public_dependency.push(file.dependency.len() as i32);
        }
        file.dependency.push(import);
    }
    file.weak_dependency.clear();
    file.service.clear();
    file.extension.clear();
    file.options = None;
    file.source_code_info = None;
    file.message_type.iter_mut().for_each(remove_message_options);
    file.enum_type.iter_mut().for_each(remove_enum_options);
}

fn remove_message_options(message: &mut DescriptorProto) {
    // A registry that was given a descriptor writes out the entry type of each map, with this option.
    let marks_entry = |option: &UninterpretedOption| {
        matches!(&option.name[..], [name] if name.name_part == "map_entry") && option.identifier_value() == "true"
    };
    let is_entry =
        |options: &MessageOptions| options.map_entry() || options.uninterpreted_option.iter().any(marks_entry);
    let entry_options = |_| MessageOptions { map_entry: Some(true), ..MessageOptions::default() };
    message.options = message.options.take().filter(is_entry).map(entry_options);
    message.extension.clear();
    message.extension_range.clear();
    message.field.iter_mut().for_each(|field| field.options = None);
    message.oneof_decl.iter_mut().for_each(|oneof| oneof.options = None);
    message.nested_type.iter_mut().for_each(remove_message_options);
    message.enum_type.iter_mut().for_each(remove_enum_options);
}

fn remove_enum_options(described: &mut EnumDescriptorProto) {
    described.options = Some(EnumOptions { allow_alias: Some(true), ..EnumOptions::default() });
    described.value.iter_mut().for_each(|value| value.options = None);
}
