//! `inlet sync` builds a pipeline definition from its command line, and runs it.

use indicatif::MultiProgress;

use super::definition::sync_settings;
use super::output;
use super::run::{self, Flags};
use crate::environment::Environment;
use crate::error::Result;
use crate::registry::REGISTRY;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(help = REGISTRY.url_examples())]
    source: String,
    /// A path, or a file://, s3://, gs://, abfss://, az://, oss:// or hdfs:// URL
    warehouse: String,
    #[command(flatten)]
    flags: Flags,
    /// Print the pipeline file that this command line means, and do nothing else
    #[arg(long)]
    print_pipeline: bool,
}

pub async fn execute(arguments: Arguments, env: &Environment, bars: &MultiProgress) -> Result<()> {
    let (blocks, password_variable) = sync_settings(&arguments.source, &arguments.warehouse)?;
    let blocks = arguments.flags.apply(blocks)?;
    let definition = crate::pipeline::Definition::parse(blocks.clone(), "", &REGISTRY)?;
    if arguments.print_pipeline {
        // This only checks that the location is valid.
        definition.open_warehouse()?;
        return output::print(&crate::settings::render_yaml(&blocks, password_variable)).map(drop);
    }
    run::start(&definition, env, bars).await
}
