//! The configuration keys and the URL forms of the `file` source.

use std::sync::Arc;

use super::FileSource;
use crate::connector::{SourceDescriptor, UrlForm};
use crate::error::Result;
use crate::schema_registry::REGISTRY_KEYS;
use crate::settings::{Block, KeySet};
use crate::sources::formats::FORMAT_KEYS;
use crate::sources::url::decode;

pub const KEYS: KeySet = KeySet(include_str!("keys.txt"));

pub static DESCRIPTOR: SourceDescriptor = SourceDescriptor {
    kind: "file",
    title: "files",
    url: UrlForm {
        schemes: &["", "file"],
        example: "a file or folder of JSON lines, or - for standard input",
        set_keys,
    },
    keys: &[KEYS, FORMAT_KEYS, REGISTRY_KEYS],
    selection_keys: &[],
    can_copy_again: false,
    build: |block, _| Ok(Arc::new(FileSource::parse(block)?)),
};
inventory::submit!(&DESCRIPTOR);

fn set_keys(block: &mut Block, scheme: &str, rest: &str) -> Result<()> {
    block.set("path", if scheme.is_empty() { rest.to_owned() } else { decode(rest) });
    Ok(())
}
