//! The catalog of a pipeline file's keys. The parser admits only these, and the reference page and the JSON Schema
//! are made from them.
//!
//! A line of a catalog is `key | default | meaning | words`, under a heading `[block type…]`. In place of a default
//! may stand `required`, `ignored` or `refused`. A key that ends in `*` stands for all that start alike.

use std::sync::LazyLock;

const CATALOGS: [&str; 2] = [include_str!("../sources/keys.txt"), include_str!("keys.txt")];

#[derive(Clone, Copy, PartialEq)]
pub enum Treatment {
    Required,
    Optional,
    /// Accepted with a notice.
    Ignored,
    Refused,
}

pub struct Key {
    pub block: &'static str,
    /// The values of the block's `type` that have the key. Empty for a block without types.
    pub types: Vec<&'static str>,
    pub name: &'static str,
    pub treatment: Treatment,
    pub default: &'static str,
    pub meaning: &'static str,
    /// The values that it takes, if they are few.
    pub words: Vec<&'static str>,
}

pub static KEYS: LazyLock<Vec<Key>> = LazyLock::new(|| {
    let (mut keys, mut heading) = (Vec::new(), "");
    for line in CATALOGS.iter().flat_map(|text| text.lines()).filter(|it| !it.is_empty() && !it.starts_with('#')) {
        match line.strip_prefix('[') {
            Some(rest) => heading = rest.trim_end_matches(']'),
            None => keys.push(Key::parse(heading, line)),
        }
    }
    keys
});

impl Key {
    fn parse(heading: &'static str, line: &'static str) -> Self {
        let (mut heading, mut fields) = (heading.split(' '), line.split('|').map(str::trim));
        let [name, default, meaning, words] = std::array::from_fn(|_| fields.next().unwrap_or_default());
        let (treatment, default) = match default {
            "required" => (Treatment::Required, ""),
            "ignored" => (Treatment::Ignored, ""),
            "refused" => (Treatment::Refused, ""),
            default => (Treatment::Optional, default),
        };
        let (block, words) = (heading.next().unwrap_or_default(), words.split_whitespace().collect());
        Self { block, types: heading.collect(), name, treatment, default, meaning, words }
    }

    pub fn prefix(&self) -> Option<&'static str> {
        self.name.strip_suffix('*')
    }

    /// Whether YAML's lists may stand for its comma-separated values.
    pub fn takes_list(name: &str) -> bool {
        name.ends_with(".schema.changes")
            || ["primary-keys", "partition-keys", "views", "columns.exclude", "columns.hash", "columns.reveal"]
                .contains(&name)
    }
}

/// `kind` is the block's `type`, or empty.
pub fn keys_of(block: &str, kind: &str) -> impl Iterator<Item = &'static Key> {
    KEYS.iter().filter(move |key| key.block == block && (key.types.is_empty() || key.types.contains(&kind)))
}

/// The key of that name, or else the longest prefix of it.
pub fn find(block: &str, kind: &str, name: &str) -> Option<&'static Key> {
    let by_prefix = keys_of(block, kind).filter(|key| key.prefix().is_some_and(|prefix| name.starts_with(prefix)));
    keys_of(block, kind).find(|key| key.name == name).or(by_prefix.max_by_key(|key| key.name.len()))
}

pub fn types_of(block: &str) -> Vec<&'static str> {
    let all = KEYS.iter().filter(|key| key.block == block).flat_map(|key| key.types.iter().copied());
    indexmap::IndexSet::<_>::from_iter(all).into_iter().collect()
}
