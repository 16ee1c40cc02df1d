//! A descriptor says all that the rest of inlet has to know of one type of source or sink before it has one.

use std::sync::Arc;

use super::{ReopenedSink, SinkConfig, SinkContext, Source};
use crate::error::Result;
use crate::settings::{Block, Keys};

pub struct SourceDescriptor {
    /// The `type` of its block. Checkpoints store this.
    pub kind: &'static str,
    /// Its name in a sentence, such as "MySQL".
    pub title: &'static str,
    pub url: UrlForm,
    /// The keys of its block, besides those that every source has.
    pub keys: &'static [Keys],
    /// Those of its own keys that choose tables or topics. A pipeline notices when their values change.
    pub selection_keys: &'static [&'static str],
    /// Whether it is a database, which can copy any of its tables again when the pipeline asks for that.
    pub can_copy_again: bool,
    /// Takes its keys out of the block, and connects to nothing.
    pub build: fn(&mut Block, Defaults) -> Result<Arc<dyn Source>>,
}

/// How `inlet sync` names a source.
pub struct UrlForm {
    /// In lower case. The empty scheme stands for a location without `://`.
    pub schemes: &'static [&'static str],
    pub example: &'static str,
    /// The environment variable that can hold the password. It is empty if the source has no password.
    pub password_variable: &'static str,
    /// Takes the scheme and what follows `://`, and sets the keys that they stand for. No error may repeat a password.
    pub set_keys: fn(&mut Block, &str, &str) -> Result<()>,
}

pub struct SinkDescriptor {
    /// The `type` of its block.
    pub kind: &'static str,
    /// The keys of its block, besides those that every sink has.
    pub keys: &'static [Keys],
    /// Takes its keys out of the block, and connects to nothing.
    pub build: fn(&mut Block, Defaults) -> Result<Box<dyn SinkConfig>>,
    /// For a sink that commands can work on without its pipeline's settings.
    pub reopen: Option<Reopen>,
}

type Reopen = fn(&SinkContext) -> Box<dyn ReopenedSink>;

/// What the `pipeline` block decides for the source and the sink.
#[derive(Clone, Copy)]
pub struct Defaults {
    /// Whether to map types as `inlet sync` does, and not as Flink CDC does.
    pub mirror: bool,
    /// Whether to copy the tables and end, whatever the start-up mode.
    pub batch: bool,
    pub copy_connections: usize,
    /// Rows a second, for all copies together.
    pub copy_rate: Option<u32>,
    /// Whether the pipeline may write tables that it did not create.
    pub take_over: bool,
}
