//! The keys that a pipeline file may have. The parser accepts only these keys, and takes their defaults from here. The
//! reference page and the JSON Schema are generated from the same lists.

use std::collections::BTreeMap;

use super::{Block, one_of};
use crate::error::{Error, Result};
use crate::units::parse_flag;

pub const TRANSFORM_KEYS: KeySet = KeySet(include_str!("transform_keys.txt"));
pub const CHECK_KEYS: KeySet = KeySet(include_str!("check_keys.txt"));
pub const ROUTE_KEYS: KeySet = KeySet(include_str!("route_keys.txt"));
pub const PIPELINE_KEYS: KeySet = KeySet(include_str!("pipeline_keys.txt"));

/// A set of keys, with a line `key | default | meaning | words` for each.
///
/// The default may be replaced by `required`, `ignored` or `refused`. `words` lists the key's possible values, if there
/// are only a few. A key that ends in `*` stands for all keys with that prefix.
#[derive(Clone, Copy, PartialEq)]
pub struct KeySet(pub &'static str);

impl KeySet {
    pub(super) fn iter(self) -> impl Iterator<Item = Key> {
        self.0.lines().filter(|line| !line.is_empty()).map(Key::parse)
    }

    /// Takes a key out of the block and parses its value. If the block lacks the key, its default is parsed.
    pub fn read<T>(self, block: &mut Block, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<T> {
        match block.optional(key, &parse)? {
            Some(value) => Ok(value),
            None => parse(self.default_of(key)).map_err(|cause| bad_default(key, &cause)),
        }
    }

    /// Takes a key out of the block and returns its text. If the key is missing or empty, this returns its default.
    pub fn text(self, block: &mut Block, key: &str) -> String {
        block.text(key).unwrap_or_else(|| self.default_of(key).to_owned())
    }

    pub fn contains(self, name: &str) -> bool {
        self.iter().any(|key| key.name == name)
    }

    /// Takes all keys of this set out of the block, and checks each value against the key's allowed values. The result
    /// maps each key's name, without the prefix up to its first dot, to its value. Ignored keys are left out.
    pub fn read_all(self, block: &mut Block) -> Result<BTreeMap<String, String>> {
        let mut values = BTreeMap::new();
        for key in self.iter() {
            let value = match key.status {
                KeyStatus::Refused => block.reject_key(key.name, key.description).map(|()| None)?,
                _ if key.allowed_values.is_empty() => block.text(key.name),
                _ => block.optional(key.name, one_of(&key.allowed_values))?.map(String::from),
            };
            let name = key.name.split_once('.').map_or(key.name, |(_, name)| name);
            values.extend(value.filter(|_| key.status != KeyStatus::Ignored).map(|value| (name.to_owned(), value)));
        }
        Ok(values)
    }

    /// Parses a default that is written like `true; false in mirror mode`.
    pub fn default_flag(self, key: &str, mirror: bool) -> Result<bool> {
        let both = self.default_of(key).strip_suffix(" in mirror mode").and_then(|both| both.split_once("; "));
        let (usual, in_mirror_mode) = both.ok_or_else(|| bad_default(key, "it does not depend on the mode"))?;
        parse_flag(if mirror { in_mirror_mode } else { usual }).map_err(|cause| bad_default(key, &cause))
    }

    /// The default as the key's line has it, without backticks. It is empty if the key has none.
    pub fn default_of(self, name: &str) -> &'static str {
        self.iter().find(|key| key.name == name).map_or("", |key| key.default.trim_matches('`'))
    }
}

fn bad_default(key: &str, cause: &str) -> Error {
    Error::internal(format!("the default of `{key}` is wrong: {cause}"))
}

#[derive(Clone, Copy, PartialEq)]
pub enum KeyStatus {
    Required,
    Optional,
    /// The key is accepted with a notice.
    Ignored,
    Refused,
}

pub struct Key {
    pub name: &'static str,
    pub status: KeyStatus,
    pub default: &'static str,
    pub description: &'static str,
    /// The key's possible values, if there are only a few.
    pub allowed_values: Vec<&'static str>,
}

impl Key {
    fn parse(line: &'static str) -> Self {
        let mut fields = line.split('|').map(str::trim);
        let [name, default, description, words] = std::array::from_fn(|_| fields.next().unwrap_or_default());
        let (status, default) = match default {
            "required" => (KeyStatus::Required, ""),
            "ignored" => (KeyStatus::Ignored, ""),
            "refused" => (KeyStatus::Refused, ""),
            default => (KeyStatus::Optional, default),
        };
        Self { name, status, default, description, allowed_values: words.split_whitespace().collect() }
    }

    pub fn prefix(&self) -> Option<&'static str> {
        self.name.strip_suffix('*')
    }

    /// Whether a YAML list may stand for the key's comma-separated values.
    pub fn takes_list(name: &str) -> bool {
        name.ends_with(".schema.changes")
            || [
                "primary-keys",
                "partition-keys",
                "views",
                "catalogs",
                "columns.exclude",
                "columns.hash",
                "columns.reveal",
            ]
            .contains(&name)
    }
}

/// The keys of one block, or of one `type` of a source or sink block.
pub struct BlockKeys {
    pub block: &'static str,
    /// The value of `type`. It is empty for a block that has no types.
    pub type_name: &'static str,
    pub key_sets: Vec<KeySet>,
}

/// The keys of all blocks.
pub struct KeyCatalog(Vec<BlockKeys>);

impl KeyCatalog {
    /// Builds the catalog from the keys of each source and sink type, plus the keys of the blocks that have no type.
    pub fn new(connectors: impl IntoIterator<Item = BlockKeys>) -> Self {
        let untyped =
            [("transform", TRANSFORM_KEYS), ("check", CHECK_KEYS), ("route", ROUTE_KEYS), ("pipeline", PIPELINE_KEYS)];
        let untyped = untyped.map(|(block, keys)| BlockKeys { block, type_name: "", key_sets: vec![keys] });
        Self(connectors.into_iter().chain(untyped).collect())
    }

    /// One entry for each type of the block, or a single one if the block has no types.
    pub(super) fn variants_of(&self, block: &str) -> impl Iterator<Item = &BlockKeys> {
        self.0.iter().filter(move |variant| variant.block == block)
    }

    pub(super) fn types_of(&self, block: &str) -> Vec<&'static str> {
        self.variants_of(block).map(|variant| variant.type_name).filter(|kind| !kind.is_empty()).collect()
    }

    /// The keys of one block. `kind` is the block's `type`, or empty if the block has no types.
    pub(super) fn keys_of(&self, block: &str, kind: &str) -> impl Iterator<Item = Key> {
        let variant = self.variants_of(block).find(|variant| variant.type_name == kind);
        variant.into_iter().flat_map(|variant| &variant.key_sets).flat_map(|set| set.iter())
    }

    /// Finds the key with exactly this name, or else the wildcard key with the longest prefix that matches the name.
    pub(super) fn find(&self, block: &str, kind: &str, name: &str) -> Option<Key> {
        let has_prefix = |key: &Key| key.prefix().is_some_and(|prefix| name.starts_with(prefix));
        let by_prefix = || self.keys_of(block, kind).filter(has_prefix).max_by_key(|key| key.name.len());
        self.keys_of(block, kind).find(|key| key.name == name).or_else(by_prefix)
    }

    /// Whether any block has a key of this name.
    pub(super) fn has_key(&self, name: &str) -> bool {
        self.0.iter().flat_map(|variant| &variant.key_sets).flat_map(|set| set.iter()).any(|key| key.name == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_is_not_set_gets_the_default_of_its_line() {
        let keys = KeySet("on | true | A flag\nmark | `,` | A text\nstrict | true; false in mirror mode | A flag");
        let mut block = Block::new("source");
        assert!(keys.read(&mut block, "on", parse_flag).unwrap());
        block.set("on", "false");
        assert!(!keys.read(&mut block, "on", parse_flag).unwrap());
        assert_eq!(keys.text(&mut block, "mark"), ",");
        assert_eq!([false, true].map(|mirror| keys.default_flag("strict", mirror).unwrap()), [true, false]);
    }
}
