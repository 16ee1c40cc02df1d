//! `inlet schema`.

use super::output::print;
use crate::error::Result;
use crate::registry::REGISTRY;
use crate::settings::{json_schema, reference_page};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the keys as tables for people
    #[arg(long)]
    markdown: bool,
}

pub fn execute(arguments: Arguments) -> Result<()> {
    let catalog = REGISTRY.key_catalog();
    print(&if arguments.markdown { reference_page(&catalog) } else { format!("{:#}\n", json_schema(&catalog)) })
        .map(drop)
}
