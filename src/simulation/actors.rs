//! The random workload. An application writes to the database, a supervisor keeps a pipeline running, an operator runs
//! commands, and a reader queries the lake. At the end the faults stop, and one last run of the pipeline has to catch
//! up.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::audit::{rows_in_lake, rows_in_source};
use super::database::{KEYED_TABLE, KEYLESS_TABLE, Statement, UNSTORABLE_COLUMN};
use super::process::Process;
use super::world::{Effect, World};
use crate::changelog::TableId;
use crate::cli::{Lake, execute_on};
use crate::connector::TableState;
use crate::error::{Error, Kind, Result};
use crate::pipeline::journal::Journal;
use crate::pipeline::{self, Definition, Progress};
use crate::registry::REGISTRY;
use crate::settings::Block;
use crate::sinks::lake::{PROPERTIES_PREFIX, WAREHOUSE_KEY};
use crate::sources::ModelSource;

const TRANSACTIONS: usize = 16;
/// A workload that takes longer than this on the simulated clock is reported as a hang.
const TIME_LIMIT: Duration = Duration::from_secs(900);
const LAYOUTS: [&str; 9] = [
    "bucket=1",
    "bucket=2",
    "bucket=-1",
    "partition=part",
    "deletion-vectors.enabled=true",
    "changelog-producer=input",
    "changelog-producer=lookup",
    "changelog-producer=full-compaction",
    "write-only=true",
];
const COMMANDS: [&str; 10] = [
    "table compact lake",
    "table compact lake --minor",
    "table expire lake --keep 1",
    "table clean lake --older-than 0s",
    "table tag lake first",
    "table tag lake second --retain 5s",
    "table tag lake first --delete",
    "table rescale lake shop.orders 3",
    "recopy lake shop.orders",
    "recopy lake shop.*",
];

/// The table options of one simulation.
type Options = Arc<[String]>;

/// What the application does besides its ordinary work.
#[derive(Clone, Copy, PartialEq)]
pub enum Trouble {
    None,
    /// The log has changes of rows that never existed, so that a table diverges.
    Phantoms,
    /// Tables get faults that the source or the sink finds, and lose them again.
    TableFaults,
}

/// The options under which the sink cannot store the [`UNSTORABLE_COLUMN`].
pub fn unstorable_column_options() -> [String; 2] {
    [KEYED_TABLE, KEYLESS_TABLE].map(|table| format!("shop.{table}:inlet.type.{UNSTORABLE_COLUMN}=INT"))
}

/// Gives a table a fault or removes one, in the middle of a transaction that changes both tables.
fn change_a_fault(world: &World) {
    use Statement::*;
    let statement = world.random_choice(&[Revoke, Grant, Grant, AddUnstorableColumn, DropUnstorableColumn]);
    let rows = [(KEYED_TABLE, ChangeRow), (KEYLESS_TABLE, ChangeRow)];
    let fault = [(world.random_choice(&[KEYED_TABLE, KEYLESS_TABLE]), statement)];
    world.database.execute(world, &[&rows[..], &fault[..], &rows[..]].concat());
}

pub async fn run_workload(world: &Arc<World>, trouble: Trouble, has_hudi_view: bool) {
    let both = &[KEYED_TABLE, KEYLESS_TABLE][..];
    let names = if trouble != Trouble::None {
        both
    } else {
        world.random_choice(&[&[KEYED_TABLE][..], &[KEYED_TABLE], &[KEYLESS_TABLE], both])
    };
    let mut options = vec![
        format!("shop.{KEYED_TABLE}:{}", world.random_choice(&LAYOUTS)),
        format!("inlet.views={}", world.random_choice(&["none", "none", "iceberg", "delta"])),
        format!("snapshot.num-retained.max={}", world.random_choice(&[1, 2, 4])),
        "snapshot.num-retained.min=1".into(),
        "num-sorted-run.compaction-trigger=2".into(),
        "manifest.merge-min-count=4".into(),
        format!("inlet.background-rewrite-size={}", world.random_choice(&["1B", "1B", "4MiB"])),
    ];
    if trouble == Trouble::TableFaults {
        options.extend(unstorable_column_options());
    }
    if has_hudi_view {
        // The view cannot be combined with `write-only`.
        options.retain(|option| !option.contains("write-only"));
        for option in options.iter_mut().filter(|option| option.starts_with("inlet.views=")) {
            *option = format!("{option},hudi").replace("none,", "");
        }
        options.push("inlet.hudi.interval=2s".into());
    }
    let options = Options::from(options);
    let fault_rate = world.random_choice(&[10, 30, 60, 120]);
    world.record("story", Effect::Note(format!("{}; {fault_rate} faults in 10,000 calls", options.join(" "))));
    world.set_fault_rate(fault_rate);

    let is_over = CancellationToken::new();
    let application = async {
        for _ in 0..TRANSACTIONS {
            world.database.execute_at_random(world, names);
            if trouble == Trouble::Phantoms && world.random_below(3) == 0 {
                world
                    .database
                    .execute(world, &[(KEYED_TABLE, Statement::ChangeRow), (KEYLESS_TABLE, Statement::Phantom)]);
            }
            if world.random_below(12) == 0 {
                let table = world.random_choice(names);
                world
                    .database
                    .execute(world, &[(table, Statement::ChangeRow), (table, Statement::AddColumnWithDefault)]);
            }
            if trouble == Trouble::TableFaults && world.random_below(3) > 0 {
                change_a_fault(world);
            }
            let longest = world.random_choice(&[300, 2000, 5000]);
            sleep(world.random_millis(0..longest)).await;
        }
        world.set_fault_rate(0);
        is_over.cancel();
    };
    let workload = async {
        futures::join!(
            application,
            supervise(world, &options, &is_over),
            run_random_commands(world, &is_over),
            run_random_queries(world, &is_over)
        );
        // A request that its caller has abandoned may still take effect, so wait for all such requests.
        sleep(Duration::from_secs(5)).await;
        if trouble == Trouble::TableFaults {
            remove_faults(world, &options).await?;
        }
        catch_up_and_verify(world, &options).await
    };
    match timeout(TIME_LIMIT, Box::pin(workload)).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => world.record("story", Effect::Violation(format!("without faults: {error}"))),
        Err(_) => world.record("story", Effect::Violation("it hangs".into())),
    }
}

/// Defines a pipeline from the model database into the lake, with these table options.
pub fn definition(process: &Process, options: &[String], routes: Vec<Block>, once: bool) -> Definition {
    let [mut source, mut sink, mut block] = ["source", "sink", "pipeline"].map(Block::new);
    // The blocks are parsed with a MySQL source, so that the rules are those for a database. The model source replaces
    // it afterwards.
    for (key, value) in [("type", "mysql"), ("hostname", "unused.invalid"), ("username", "unused")] {
        source.set(key, value);
    }
    [("type", "paimon"), (WAREHOUSE_KEY, "lake")].into_iter().for_each(|(key, value)| sink.set(key, value));
    for (key, value) in options.iter().filter_map(|option| option.split_once('=')) {
        sink.set(format!("{PROPERTIES_PREFIX}{key}"), value);
    }
    for (key, value) in [("name", "shop"), ("mode", "mirror"), ("checkpoint-interval", "1s"), ("memory", "64MiB")] {
        block.set(key, value);
    }
    let mut definition = Definition::parse([vec![source, sink, block], routes].concat(), "", &REGISTRY).unwrap();
    definition.source = Arc::new(ModelSource(process.clone()));
    definition.once = once;
    definition
}

pub async fn run_pipeline(process: &Process, definition: Definition, stop: &CancellationToken) -> Result<()> {
    pipeline::run(&definition, &process.warehouse(), &process.env, &Progress::default(), stop).await
}

/// Starts a new pipeline process whenever the last one ends, and usually also when it freezes. The frozen process then
/// wakes up later as a zombie, which runs beside its replacement.
async fn supervise(world: &Arc<World>, options: &Options, is_over: &CancellationToken) {
    let mut started = Vec::new();
    while !is_over.is_cancelled() {
        let process = Process::new(world, format!("pipeline {}", started.len()));
        let (stop, has_ended, has_frozen) =
            (is_over.child_token(), CancellationToken::new(), process.has_frozen.clone());
        let (options, stopped, ended) = (options.clone(), stop.clone(), has_ended.clone().drop_guard());
        started.push(spawn_local(async move {
            let definition = definition(&process, &options, Vec::new(), false);
            let outcome = process.run(run_pipeline(&process, definition, &stopped)).await;
            // A process does not retry an error before its first checkpoint record, so it may stop as `Unreachable`. A
            // zombie may find the lake in any state, so it may stop with any error.
            if let Some(Err(error)) = outcome
                && ![Kind::Fenced, Kind::Unreachable].contains(&error.kind())
                && !process.has_frozen.is_cancelled()
            {
                process.report_violation(format!("it has stopped: {error}"));
            }
            drop(ended);
        }));
        let (replaces_frozen, deployment) = (world.random_below(4) > 0, sleep(world.random_millis(1000..90_000)));
        tokio::select! {
            biased;
            () = has_ended.cancelled() => {}
            () = has_frozen.cancelled(), if replaces_frozen => {}
            () = deployment => stop.cancel(),
        }
        sleep(world.random_millis(0..1000)).await;
    }
    for process in started {
        process.await.unwrap();
    }
}

pub async fn run_command(process: &Process, line: &str) -> Result<()> {
    process.record(Effect::Note(line.into()));
    execute_on(Lake::open(&process.warehouse(), &process.env).await?, &format!("inlet {line}")).await
}

/// Runs random commands, possibly several at once. A command may fail with any error except an internal one.
async fn run_random_commands(world: &Arc<World>, is_over: &CancellationToken) {
    let mut started = Vec::new();
    while is_over.run_until_cancelled(sleep(world.random_millis(0..10_000))).await.is_some() {
        let (process, line) =
            (Process::new(world, format!("command {}", started.len())), world.random_choice(&COMMANDS));
        started.push(spawn_local(async move {
            if let Some(Err(error)) = process.run(run_command(&process, line)).await
                && error.kind() == Kind::Internal
            {
                process.report_violation(error.to_string());
            }
        }));
    }
    for process in started {
        process.await.unwrap();
    }
}

/// Queries the lake at random times. A query may fail, for example when its snapshot expires. If it succeeds, all of
/// its tables must match the source at the same log position.
async fn run_random_queries(world: &Arc<World>, is_over: &CancellationToken) {
    while is_over.run_until_cancelled(sleep(world.random_millis(0..15_000))).await.is_some() {
        let process = Process::new(world, "reader".into());
        let query = async {
            let (lake, mut found) = (Lake::open(&process.warehouse(), &process.env).await?, Vec::new());
            for id in lake.owners.keys().filter(|id| lake.state(id) == Some(TableState::Current)) {
                let Some((layout, version)) = lake.catalog.open(id).await? else { continue };
                found.push((id, rows_in_lake(&layout, &version).await?));
            }
            let is_at =
                |position| found.iter().all(|(id, rows)| rows_in_source(world, id, position).as_ref() == Some(rows));
            if !(0..=world.database.end_position()).any(is_at) {
                process.report_violation(format!("the source never had {found:?}"));
            }
            Ok(())
        };
        process.run(query).await;
    }
}

/// Reads the rest of the log while the tables still have their faults, and then removes the faults. That run must end with
/// an error exactly if it leaves a table failed.
async fn remove_faults(world: &Arc<World>, options: &Options) -> Result<()> {
    let process = Process::new(world, "pipeline with faults".into());
    let definition = definition(&process, options, Vec::new(), true);
    let outcome = run_pipeline(&process, definition, &CancellationToken::new()).await;
    let record = Journal::new(&process.warehouse(), "shop").newest_record().await?;
    let failed = record.map(|record| record.report.set_aside).unwrap_or_default();
    let source = world.database.transaction_at(world.database.end_position());
    let is_failed = |id: &TableId| failed.iter().any(|table| table.source == *id);
    match outcome {
        Err(error) if failed.is_empty() || error.kind() != Kind::Data => return Err(error),
        Ok(()) if !failed.is_empty() => return Err(Error::data("the run has succeeded although a table has failed")),
        _ if source.state.iter().any(|(id, table)| !table.is_readable && !is_failed(id)) => {
            return Err(Error::data("a table that cannot be read has not failed"));
        }
        _ => {}
    }
    for table in [KEYED_TABLE, KEYLESS_TABLE] {
        world.database.execute(world, &[(table, Statement::Grant), (table, Statement::DropUnstorableColumn)]);
    }
    Ok(())
}

async fn catch_up_and_verify(world: &Arc<World>, options: &Options) -> Result<()> {
    let process = Process::new(world, "last pipeline".into());
    run_pipeline(&process, definition(&process, options, Vec::new(), true), &CancellationToken::new()).await?;
    let (source, lake) = (
        world.database.transaction_at(world.database.end_position()),
        Lake::open(&process.warehouse(), &process.env).await?,
    );
    let current = lake.owners.keys().filter(|id| lake.state(id) != Some(TableState::Dropped));
    if !current.eq(source.state.keys()) || source.state.keys().any(|id| lake.state(id) != Some(TableState::Current)) {
        return Err(Error::data(format!("the tables end as {:?}", lake.owners)));
    }
    for line in ["table expire lake --keep 1", "table clean lake --older-than 0s", "table fsck lake"] {
        run_command(&process, line).await?;
    }
    for id in source.state.keys() {
        let Some((layout, version)) = lake.open_for_write(id).await? else {
            return Err(Error::data(format!("no {id}")));
        };
        let (rows, kept) = (rows_in_lake(&layout, &version).await?, layout.folder.snapshots.ids().await?);
        // More than one snapshot may remain, because the search for orphan files commits a marker snapshot.
        if Some(&rows) != rows_in_source(world, id, world.database.end_position()).as_ref() || kept.len() > 4 {
            return Err(Error::data(format!("{id} ends with the snapshots {kept:?}, and {rows:?}")));
        }
    }
    Ok(())
}
