//! `inlet bench` runs the table writer and reader without a source, so that `benches/upserts.py` can compare their
//! speed with Java Paimon's. It exists only in a build with the feature `bench`.

mod orders;

use std::sync::Arc;
use std::time::Instant;

use futures::{FutureExt, TryStreamExt};

use super::output::print;
use crate::changelog::{Change, CheckpointId, TableId};
use crate::connector::{CatchUp, Maintenance, Role, Sink, SinkContext};
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::settings::Block;
use crate::sinks::lake::{LakeConfig, LakeSink, PROPERTIES_PREFIX, WAREHOUSE_KEY};
use crate::storage::Folder;
use crate::table::read::Scan;
use crate::table::{Layout, TableFolder, Version};
use crate::units::parse_size;

const COMMITS: u64 = 10;
const VERSIONS_PER_KEY: u64 = 5;
const ROWS_PER_BATCH: u64 = 8192;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write orders under random keys in ten commits, and print the seconds that each tenth took
    Write(Write),
    /// Read all columns of all orders, and print their number
    Read { warehouse: String },
}

#[derive(clap::Args)]
pub struct Write {
    warehouse: String,
    #[arg(value_parser = clap::value_parser!(u64).range(COMMITS..))]
    rows: u64,
    /// Table options. With bucket=-1 the table has no key
    #[arg(value_name = "KEY=VALUE")]
    options: Vec<String>,
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "512MiB")]
    memory: usize,
}

pub async fn execute(command: Command, env: &Environment) -> Result<()> {
    let table = TableId::new("bench", "orders");
    match command {
        Command::Write(arguments) => arguments.write(table, env).await,
        Command::Read { warehouse } => read(TableFolder::new(&Folder::open(&warehouse)?, &table, env)).await,
    }
}

impl Write {
    async fn write(self, table: TableId, env: &Environment) -> Result<()> {
        crate::allocator::tune_for_budget(self.memory);
        let mut sink = self.open(env)?;
        let has_key = !self.options.iter().any(|option| option == "bucket=-1");
        sink.recover(None).await?;
        sink.apply(table.clone(), Change::Schema(Arc::new(orders::schema(has_key)))).await?;
        for commit in 1..=COMMITS {
            let (began, end) = (Instant::now(), self.rows * commit / COMMITS);
            for start in (self.rows * (commit - 1) / COMMITS..end).step_by(ROWS_PER_BATCH as usize) {
                let batch = orders::batch(start..end.min(start + ROWS_PER_BATCH), self.rows / VERSIONS_PER_KEY)?;
                sink.apply(table.clone(), Change::Rows(batch)).await?;
                if sink.wait_for_maintenance().now_or_never().is_some() {
                    sink.maintain().await?;
                }
            }
            sink.prepare(CheckpointId(commit as i64)).await?;
            sink.commit().await?;
            sink.catch_up(if commit == COMMITS { CatchUp::UntilIdle } else { CatchUp::UntilWritable }).await?;
            print(&format!("{}\n", began.elapsed().as_secs_f64()))?;
        }
        Ok(())
    }

    fn open(&self, env: &Environment) -> Result<LakeSink> {
        let mut block = Block::new("sink");
        block.set(WAREHOUSE_KEY, &self.warehouse);
        for option in &self.options {
            let (key, value) =
                option.split_once('=').ok_or_else(|| Error::usage(format!("`{option}` is not KEY=VALUE")))?;
            block.set(format!("{PROPERTIES_PREFIX}{key}"), value);
        }
        let context = SinkContext {
            warehouse: &Folder::open(&self.warehouse)?,
            env,
            pipeline: "bench",
            identity: "000000000000",
            memory: self.memory,
            source_can_copy_again: false,
            role: Role::Alone,
            maintenance_share: Default::default(),
        };
        Ok(LakeSink::new(Some(LakeConfig::parse(&mut block)?), &context))
    }
}

async fn read(folder: TableFolder) -> Result<()> {
    let layout = Layout::latest(&folder).await?.ok_or_else(|| Error::setup(format!("{folder} has no table")))?;
    let batches = Scan::full(&layout, &Version::latest(&folder).await?.tree)?.rows();
    let rows = batches.try_fold(0, async |rows, batch| Ok(rows + batch.num_rows())).await?;
    print(&format!("{rows}\n")).map(drop)
}
