//! The two ways to name a pipeline: its file, or a source and a warehouse.

use std::path::Path;

use super::run::{ColumnFlags, ConnectionFlags, Flags};
use crate::error::{Error, Result};
use crate::pipeline::Definition;
use crate::registry::REGISTRY;
use crate::settings::{Block, parse_yaml};
use crate::sinks::lake::{LAKE_KIND, WAREHOUSE_KEY};

/// The arguments of the commands that work on a pipeline but do not run it.
#[derive(clap::Args)]
pub struct PipelineArguments {
    /// A source's URL, as for sync, or a pipeline file
    #[arg(value_name = "SOURCE-URL|PIPELINE.yaml")]
    pub source: String,
    /// With a URL: a path, or a file://, s3://, gs://, abfss://, az://, oss:// or hdfs:// URL
    pub warehouse: Option<String>,
    /// The pipeline's name in the warehouse [default: the source's database, topics or file]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    columns: ColumnFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

impl PipelineArguments {
    pub fn is_file(&self) -> bool {
        let holds_rows = [".jsonl", ".json", ".ndjson", ".gz"].iter().any(|end| self.source.ends_with(end));
        let is_yaml = [".yaml", ".yml"].iter().any(|end| self.source.to_lowercase().ends_with(end));
        !self.source.contains("://")
            && (is_yaml || (self.warehouse.is_none() && !holds_rows && Path::new(&self.source).is_file()))
    }

    /// Builds the pipeline's definition. `warehouse` is the default for a source URL that is given without a warehouse.
    pub fn definition(&self, warehouse: Option<&str>, mut flags: Flags) -> Result<Definition> {
        flags.name.clone_from(&self.name);
        flags.columns = self.columns.clone();
        flags.connection = self.connection.clone();
        match (self.is_file(), self.warehouse.as_deref()) {
            (true, None) => load_pipeline_file(Path::new(&self.source), flags),
            (true, Some(_)) => {
                Err(Error::usage("a pipeline file names its own warehouse").help("leave the second argument out"))
            }
            (false, given) => {
                let no_warehouse =
                    || Error::usage("a source's URL needs a warehouse").help("name it as the second argument");
                Definition::parse(
                    flags.apply(sync_settings(&self.source, given.or(warehouse).ok_or_else(no_warehouse)?)?.0)?,
                    "",
                    &REGISTRY,
                )
            }
        }
    }
}

pub fn load_pipeline_file(path: &Path, flags: Flags) -> Result<Definition> {
    let file = path.display().to_string();
    let unreadable = |cause: &dyn std::fmt::Display| {
        Error::usage(format!("cannot read {file}: {cause}")).help("name a pipeline file, saved as UTF-8")
    };
    let bytes = std::fs::read(path).map_err(|error| unreadable(&error))?;
    // A byte-order mark, which Windows editors write, may choose UTF-16.
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if text.contains('\0') {
        return Err(unreadable(&"it holds NUL bytes, as UTF-16 without a byte-order mark does"));
    } else if let Some((before, _)) = text.split_once(char::REPLACEMENT_CHARACTER).filter(|_| malformed) {
        return Err(unreadable(&format!("it is not UTF-8 in line {}", before.matches('\n').count() + 1)));
    }
    let blocks = parse_yaml(&file, &text, &REGISTRY.key_catalog(), &|name| std::env::var(name).ok())?;
    Definition::parse(flags.apply(blocks)?, &format!("{file}.state"), &REGISTRY)
}

/// Returns the settings that an `inlet sync` command line stands for. Also returns the environment variable in which
/// the source's own tools look for a password.
pub fn sync_settings(source: &str, warehouse: &str) -> Result<(Vec<Block>, &'static str)> {
    let (source, password_variable) = REGISTRY.parse_source_url(source)?;
    let (mut sink, mut pipeline) = (Block::new("sink"), Block::new("pipeline"));
    sink.set("type", LAKE_KIND);
    sink.set(WAREHOUSE_KEY, warehouse);
    pipeline.set("mode", "mirror");
    Ok((vec![source, sink, pipeline], password_variable))
}
