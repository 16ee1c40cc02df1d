//! A descriptor holds what the rest of inlet has to know about a type of source or sink before an instance is built.

use std::sync::Arc;

use super::{ReopenedSink, SinkConfig, SinkContext, Source};
use crate::error::Result;
use crate::settings::{Block, KeySet};

pub struct SourceDescriptor {
    /// The value of `type` in the source's block. Checkpoints store this value.
    pub kind: &'static str,
    /// The source's name for use in messages, such as "MySQL".
    pub title: &'static str,
    pub url: UrlForm,
    /// The keys of the source's block, besides those that every source has.
    pub keys: &'static [KeySet],
    /// The names of those keys that select tables or topics. A pipeline notices when their values change.
    pub selection_keys: &'static [&'static str],
    /// Whether the source is a database, and so can copy any of its tables again when the pipeline asks.
    pub can_copy_again: bool,
    /// Builds the source, and removes the keys that it reads from the block. It does not connect to anything.
    pub build: fn(&mut Block, ConnectorDefaults) -> Result<Arc<dyn Source>>,
}

impl SourceDescriptor {
    /// The environment variable that can hold the password or token. It is empty if the source has neither.
    pub fn password_variable(&self) -> &'static str {
        let mut defaults = self.keys.iter().flat_map(|keys| ["password", "token"].map(|key| keys.default_of(key)));
        defaults.find(|variable| !variable.is_empty()).unwrap_or_default()
    }
}

/// The form of the URL by which `inlet sync` names a source.
pub struct UrlForm {
    /// The URL schemes, in lower case. The empty scheme stands for a location without `://`.
    pub schemes: &'static [&'static str],
    pub example: &'static str,
    /// Takes the scheme and what follows `://`, and sets the keys that they stand for. No error may repeat a password.
    pub set_keys: fn(&mut Block, &str, &str) -> Result<()>,
}

pub struct SinkDescriptor {
    /// The value of `type` in the sink's block.
    pub kind: &'static str,
    /// The keys of the sink's block, besides those that every sink has.
    pub keys: &'static [KeySet],
    /// Builds the sink's configuration, and removes the keys that it reads from the block. It does not connect to
    /// anything.
    pub build: fn(&mut Block, ConnectorDefaults) -> Result<Box<dyn SinkConfig>>,
    /// Opens the sink from a checkpoint alone. It is set if commands can work on the sink without the pipeline's
    /// settings.
    pub reopen: Option<Reopen>,
}

type Reopen = fn(&SinkContext) -> Box<dyn ReopenedSink>;

/// The settings of the `pipeline` block that also apply to the source and the sink.
#[derive(Clone, Copy)]
pub struct ConnectorDefaults {
    /// Whether to map types as `inlet sync` does, and not as Flink CDC does.
    pub is_mirror_mode: bool,
    /// Whether to stop once the tables are copied, whatever `scan.startup.mode` says.
    pub is_batch_mode: bool,
    pub copy_connections: usize,
    /// The limit on rows read per second, for all copies together.
    pub copy_rate: Option<u32>,
    /// Whether the pipeline may write tables that it did not create.
    pub take_over: bool,
}
