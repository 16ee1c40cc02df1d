//! Finds a connector by its `type` or by a URL's scheme.

use super::{SinkDescriptor, SourceDescriptor};
use crate::error::{Error, Result};
use crate::settings::{Block, BlockKeys, KeyCatalog, KeySet, choice};

const KEYS_OF_EVERY_SOURCE: KeySet = KeySet(include_str!("source_keys.txt"));
const KEYS_OF_EVERY_SINK: KeySet = KeySet(include_str!("sink_keys.txt"));

/// The types of sources and sinks that a pipeline can have.
pub struct Registry {
    pub sources: Vec<&'static SourceDescriptor>,
    pub sinks: Vec<&'static SinkDescriptor>,
}

inventory::collect!(&'static SourceDescriptor);
inventory::collect!(&'static SinkDescriptor);

impl Registry {
    /// Collects the descriptors that the connectors have registered with `inventory::submit!`. Help texts and the
    /// reference page list them in this order: databases and lakes first, and otherwise by name.
    pub fn collect() -> Self {
        let mut sources = Vec::from_iter(inventory::iter::<&SourceDescriptor>.into_iter().copied());
        let mut sinks = Vec::from_iter(inventory::iter::<&SinkDescriptor>.into_iter().copied());
        sources.sort_by_key(|source| (!source.can_copy_again, source.kind));
        sinks.sort_by_key(|sink| (sink.reopen.is_none(), sink.kind));
        Self { sources, sinks }
    }

    /// Takes `type` out of a source block, and returns the descriptor that it names.
    pub fn take_source_type(&self, block: &mut Block) -> Result<&'static SourceDescriptor> {
        block.required("type", choice(&Vec::from_iter(self.sources.iter().map(|source| (source.kind, *source)))))
    }

    /// Takes `type` out of a sink block, and returns the descriptor that it names.
    pub fn take_sink_type(&self, block: &mut Block) -> Result<&'static SinkDescriptor> {
        block.required("type", choice(&Vec::from_iter(self.sinks.iter().map(|sink| (sink.kind, *sink)))))
    }

    pub fn sink(&self, kind: &str) -> Option<&'static SinkDescriptor> {
        self.sinks.iter().copied().find(|sink| sink.kind == kind)
    }

    /// Whether the source of this `type` is a database, whose tables can be read again.
    pub fn can_copy_again(&self, kind: &str) -> bool {
        self.sources.iter().any(|source| source.kind == kind && source.can_copy_again)
    }

    pub fn key_catalog(&self) -> KeyCatalog {
        let keys = |block, type_name, common: KeySet, own: &[KeySet]| BlockKeys {
            block,
            type_name,
            key_sets: [&[common], own].concat(),
        };
        let sources = self.sources.iter().map(|source| keys("source", source.kind, KEYS_OF_EVERY_SOURCE, source.keys));
        let sinks = self.sinks.iter().map(|sink| keys("sink", sink.kind, KEYS_OF_EVERY_SINK, sink.keys));
        KeyCatalog::new(sources.chain(sinks))
    }

    /// Returns the source block that a URL or a path stands for, and the variable that can hold its password.
    pub fn parse_source_url(&self, location: &str) -> Result<(Block, &'static str)> {
        let (scheme, rest) = location.split_once("://").unwrap_or(("", location));
        let scheme = scheme.to_ascii_lowercase();
        let with_examples = |error: Error| error.or_help(format!("a source is {}", self.url_examples()));
        let Some(source) = self.sources.iter().find(|source| source.url.schemes.contains(&scheme.as_str())) else {
            return Err(with_examples(Error::usage(format!("{scheme}:// sources are not supported"))));
        };
        let mut block = Block::new("source");
        block.set("type", source.kind);
        (source.url.set_keys)(&mut block, &scheme, rest).map_err(with_examples)?;
        Ok((block, source.password_variable()))
    }

    pub fn url_examples(&self) -> String {
        Vec::from_iter(self.sources.iter().map(|source| source.url.example)).join(", ")
    }
}
