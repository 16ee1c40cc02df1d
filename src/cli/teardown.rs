//! `inlet teardown`.

use super::definition::PipelineArguments;
use super::output::print;
use super::run::Flags;
use crate::changelog::escape_control_chars;
use crate::environment::Environment;
use crate::error::Result;
use crate::pipeline::tear_down;
use crate::storage::Folder;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pipeline: PipelineArguments,
    /// Leave the warehouse's pipelines alone, and remove only the slots and publications of those that were deleted
    /// from it
    #[arg(long)]
    orphans: bool,
    /// Also remove the slot or the subscription that the source's settings name, although the pipeline did not create
    /// it
    #[arg(long)]
    take_over: bool,
}

pub async fn execute(Arguments { pipeline, orphans, take_over }: Arguments, env: &Environment) -> Result<()> {
    let mut flags = Flags::default();
    flags.take_over = take_over;
    let definition = pipeline.definition(None, flags)?;
    let mut lines = tear_down(&definition, &Folder::open(&definition.warehouse_location)?, orphans, env).await?;
    if lines.is_empty() {
        lines.push(match orphans {
            true => "nothing was removed".into(),
            false => format!("the source keeps nothing for the pipeline `{}`", definition.name),
        });
    }
    lines.extend(definition.sink.is_lake().then(|| "the tables stay as they are".into()));
    print(&String::from_iter(lines.iter().map(|line| escape_control_chars(line) + "\n"))).map(drop)
}
