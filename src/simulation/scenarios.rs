//! Short, fixed scenarios without random faults. Each tests one property of copying a table again, of setting it
//! aside, or of rewriting it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::actors::{definition, run_command, run_pipeline, unstorable_column_options};
use super::audit::{self, rows_in_lake, rows_in_source};
use super::database::{DisconnectPoint, KEYED_TABLE, KEYLESS_TABLE, Statement};
use super::store::{Files, Store};
use super::world::{Effect, Event, World};
use super::{Process, REWRITE_TIME, block_on};
use crate::changelog::TableId;
use crate::cli::Lake;
use crate::connector::TableState;
use crate::error::{Kind, Result};
use crate::pipeline::journal::{Journal, SnapshotSet};
use crate::settings::Block;
use crate::storage::Folder;

/// A second table without a key.
const JOURNAL_TABLE: &str = "journal";
/// Long enough for all copies to end, and for a checkpoint after them.
const CATCH_UP_TIME: Duration = Duration::from_secs(10);

fn id(table: &str) -> TableId {
    TableId::new("shop", table)
}

fn world_with(tables: &[&str]) -> Arc<World> {
    let world = World::new(1);
    for table in tables {
        world.database.execute(&world, &[(*table, Statement::Create), (*table, Statement::ChangeRow)]);
    }
    world
}

/// Routes both tables without a key into `shop.merged`.
fn merging_routes() -> Vec<Block> {
    let route = |table| {
        let mut block = Block::new("route");
        block.set("source-table", format!("shop.{table}"));
        block.set("sink-table", "shop.merged");
        block
    };
    vec![route(KEYLESS_TABLE), route(JOURNAL_TABLE)]
}

async fn run(world: &Arc<World>, routes: Vec<Block>, once: bool, stop: &CancellationToken) -> Result<()> {
    let process = Process::new(world, "pipeline".into());
    let options = [&unstorable_column_options()[..], &["inlet.background-rewrite-size=1B".into()]].concat();
    let definition = definition(&process, &options, routes, once);
    timeout(Duration::from_secs(900), Box::pin(run_pipeline(&process, definition, stop))).await.expect("it never ends")
}

/// Runs a pipeline, and commits one transaction after its first copies have finished.
async fn follow_transaction(world: &Arc<World>, routes: Vec<Block>, statements: &[(&str, Statement)]) {
    let stop = CancellationToken::new();
    let application = async {
        sleep(CATCH_UP_TIME).await;
        world.database.execute(world, statements);
        sleep(CATCH_UP_TIME).await;
        stop.cancel();
    };
    futures::join!(run(world, routes, false, &stop), application).0.unwrap();
}

fn connection_count(history: &[Event]) -> usize {
    history.iter().filter(|event| matches!(event.effect, Effect::Connected)).count()
}

fn chunk_starts(history: &[Event]) -> Vec<Option<i64>> {
    let starts = history.iter().filter_map(|event| match event.effect {
        Effect::ChunkRead { after } => Some(after),
        _ => None,
    });
    starts.collect()
}

fn requested_copies(history: &[Event]) -> Vec<&str> {
    let tables = history.iter().filter_map(|event| match &event.effect {
        Effect::CopyRequested { table, .. } => Some(table.table.as_str()),
        _ => None,
    });
    tables.collect()
}

/// The snapshot sets that the pipeline has written, in order. Each names the snapshots that show all tables at one
/// position of the source, and is stored in a file `cut-N`.
async fn snapshot_sets(history: &[Event]) -> Vec<SnapshotSet> {
    let (files, mut sets) = (Files::default(), Vec::new());
    let journal = Journal::new(&Folder::from_store(Store::faultless(&files)), "shop");
    for event in history {
        if let Effect::Wrote(path, bytes) = &event.effect
            && path.filename().unwrap().starts_with("cut-")
        {
            files.write(path.clone(), bytes.clone(), event.time);
            sets.extend(journal.newest_snapshot_set().await.unwrap());
        }
    }
    sets
}

fn state_in(set: &SnapshotSet, table: &str) -> TableState {
    set.tables.iter().find(|snapshot| snapshot.id == id(table)).unwrap().state
}

/// Asserts that the lake's table is current, and has the rows that these source tables have now.
async fn assert_matches_sources(world: &Arc<World>, table: &str, sources: &[&str]) {
    assert_eq!(state_of(world, table).await, Some(TableState::Current));
    assert_has_rows_of(world, table, sources).await;
}

async fn assert_has_rows_of(world: &Arc<World>, table: &str, sources: &[&str]) {
    let process = Process::new(world, "reader".into());
    let lake = Lake::open(&process.warehouse(), &process.env).await.unwrap();
    let (layout, version) = lake.catalog.open(&id(table)).await.unwrap().unwrap();
    let rows_of = |source: &&str| rows_in_source(world, &id(source), world.database.end_position()).unwrap();
    let mut expected = Vec::from_iter(sources.iter().flat_map(rows_of));
    expected.sort();
    assert_eq!(rows_in_lake(&layout, &version).await.unwrap(), expected);
}

#[test]
fn a_new_copy_of_a_diverged_table_leaves_the_connection_and_the_pending_changes_of_another_table_alone() {
    for (diverging, other) in [(KEYED_TABLE, KEYLESS_TABLE), (KEYLESS_TABLE, KEYED_TABLE)] {
        block_on(async {
            let world = world_with(&[KEYED_TABLE, KEYLESS_TABLE]);
            let statements =
                [(other, Statement::ChangeRow), (diverging, Statement::ChangeRow), (diverging, Statement::Phantom)];
            follow_transaction(&world, Vec::new(), &statements).await;

            let history = world.take_history();
            assert_eq!((connection_count(&history), requested_copies(&history)), (1, vec![diverging]));
            // The checkpoint that finds the divergence commits the other table's part of the same transaction.
            let (sets, end) = (snapshot_sets(&history).await, world.database.end_position().to_string());
            let found =
                sets.iter().find(|set| set.position.as_ref().is_some_and(|position| position.0 == end)).unwrap();
            let before = sets.iter().rfind(|set| set.id < found.id).unwrap();
            assert_eq!([state_in(before, diverging), state_in(before, other)], [TableState::Current; 2]);
            assert_eq!(
                [state_in(found, diverging), state_in(found, other)],
                [TableState::Recopying, TableState::Current]
            );
            audit::check(&world, &history).await.unwrap();
            assert_matches_sources(&world, diverging, &[diverging]).await;
            assert_matches_sources(&world, other, &[other]).await;
        });
    }
}

#[test]
fn the_copies_that_routing_needs_start_on_the_same_connection() {
    block_on(async {
        let world = world_with(&[KEYED_TABLE, KEYLESS_TABLE, JOURNAL_TABLE]);
        let statements = [(KEYED_TABLE, Statement::ChangeRow), (KEYLESS_TABLE, Statement::Truncate)];
        follow_transaction(&world, merging_routes(), &statements).await;
        let history = world.take_history();
        assert_eq!((connection_count(&history), requested_copies(&history)), (1, vec![JOURNAL_TABLE, KEYLESS_TABLE]));
        assert_matches_sources(&world, "merged", &[KEYLESS_TABLE, JOURNAL_TABLE]).await;
        assert_matches_sources(&world, KEYED_TABLE, &[KEYED_TABLE]).await;
    });
}

#[test]
fn a_run_with_once_makes_the_copies_that_its_last_checkpoint_finds_needed() {
    block_on(async {
        let (world, never) = (world_with(&[KEYLESS_TABLE, JOURNAL_TABLE]), CancellationToken::new());
        run(&world, merging_routes(), true, &never).await.unwrap();
        world.take_history();
        world.database.execute(&world, &[(JOURNAL_TABLE, Statement::Truncate)]);
        run(&world, merging_routes(), true, &never).await.unwrap();
        let history = world.take_history();
        assert_eq!((connection_count(&history), requested_copies(&history)), (1, vec![JOURNAL_TABLE, KEYLESS_TABLE]));
        assert_matches_sources(&world, "merged", &[KEYLESS_TABLE, JOURNAL_TABLE]).await;
    });
}

#[test]
fn a_command_does_not_report_a_table_as_current_while_it_waits_for_its_copy() {
    block_on(async {
        let world = world_with(&[KEYLESS_TABLE, JOURNAL_TABLE]);
        run(&world, merging_routes(), true, &CancellationToken::new()).await.unwrap();
        world.database.execute(&world, &[(JOURNAL_TABLE, Statement::Truncate)]);
        world.database.break_connections(DisconnectPoint::AtStartOfCopy);
        let error = run(&world, merging_routes(), true, &CancellationToken::new()).await.unwrap_err();
        assert_eq!(error.kind(), Kind::Unreachable);
        world.take_history();

        let process = Process::new(&world, "command".into());
        run_command(&process, "recopy lake shop.merged").await.unwrap();
        let states =
            Vec::from_iter(snapshot_sets(&world.take_history()).await.iter().map(|set| state_in(set, "merged")));
        assert_eq!(states, [TableState::Recopying; 2]);
    });
}

#[test]
fn a_run_with_once_gives_up_on_a_copy_that_always_fails_although_the_log_goes_on() {
    for table in [KEYED_TABLE, KEYLESS_TABLE] {
        block_on(async {
            let (world, never) = (world_with(&[table]), CancellationToken::new());
            world.database.break_connections(DisconnectPoint::DuringCopy);
            let application = async {
                loop {
                    world.database.execute(&world, &[(table, Statement::ChangeRow)]);
                    sleep(Duration::from_millis(300)).await;
                }
            };
            let error = tokio::select! {
                biased;
                outcome = run(&world, Vec::new(), true, &never) => outcome.unwrap_err(),
                () = application => unreachable!(),
            };
            let history = world.take_history();
            // The six connections are the first attempt and five retries.
            assert_eq!((error.kind(), connection_count(&history)), (Kind::Unreachable, 6));
            // Each connection attempt has stored a checkpoint, which alone must not count as progress.
            assert!(snapshot_sets(&history).await.len() > 6);
        });
    }
}

async fn state_of(world: &Arc<World>, table: &str) -> Option<TableState> {
    let process = Process::new(world, "reader".into());
    Lake::open(&process.warehouse(), &process.env).await.unwrap().state(&id(table))
}

/// Long enough for the longest pause before a try, and for the copy after it.
const RECOVERY_TIME: Duration = Duration::from_secs(90);

#[test]
fn a_failed_table_keeps_its_rows_while_the_other_goes_on_and_is_copied_once_the_cause_is_gone() {
    use Statement::*;
    let pairs = [(KEYED_TABLE, KEYLESS_TABLE), (KEYLESS_TABLE, KEYED_TABLE)];
    let faults = [(Revoke, Grant), (AddUnstorableColumn, DropUnstorableColumn)];
    for ((failing, other), (fault, remedy)) in pairs.into_iter().flat_map(|pair| faults.map(|fault| (pair, fault))) {
        block_on(async {
            let (world, stop) = (world_with(&[KEYED_TABLE, KEYLESS_TABLE]), CancellationToken::new());
            let application = async {
                sleep(CATCH_UP_TIME).await;
                let rows = [(failing, ChangeRow); 12];
                world.database.execute(&world, &[&rows[..], &[(failing, fault), (other, ChangeRow)], &rows].concat());
                sleep(RECOVERY_TIME).await;
                world.database.execute(&world, &[(other, ChangeRow)]);
                sleep(Duration::from_secs(3)).await;
                assert_eq!(state_of(&world, failing).await, Some(TableState::Failed));
                assert_matches_sources(&world, other, &[other]).await;
                world.database.execute(&world, &[(failing, remedy)]);
                sleep(RECOVERY_TIME).await;
                stop.cancel();
            };
            futures::join!(run(&world, Vec::new(), false, &stop), application).0.unwrap();
            let history = world.take_history();
            assert_eq!(connection_count(&history), 1);
            audit::check(&world, &history).await.unwrap();
            assert_matches_sources(&world, failing, &[failing]).await;
        });
    }
}

#[test]
fn a_merged_table_follows_its_other_sources_while_one_has_failed() {
    block_on(async {
        let (world, never) = (world_with(&[KEYLESS_TABLE, JOURNAL_TABLE]), CancellationToken::new());
        world.database.execute(&world, &[(JOURNAL_TABLE, Statement::Revoke)]);
        assert_eq!(run(&world, merging_routes(), true, &never).await.unwrap_err().kind(), Kind::Data);
        for _ in 0..2 {
            world.database.execute(&world, &[(JOURNAL_TABLE, Statement::Grant)]);
            run(&world, merging_routes(), true, &never).await.unwrap();
            assert_matches_sources(&world, "merged", &[KEYLESS_TABLE, JOURNAL_TABLE]).await;

            let process = Process::new(&world, "reader".into());
            let last_good = rows_in_source(&world, &id(JOURNAL_TABLE), world.database.end_position()).unwrap();
            let statements = [Statement::Revoke, Statement::ChangeRow].map(|statement| (JOURNAL_TABLE, statement));
            world.database.execute(&world, &statements);
            world.database.execute(&world, &[(KEYLESS_TABLE, Statement::ChangeRow)]);
            assert_eq!(run(&world, merging_routes(), true, &never).await.unwrap_err().kind(), Kind::Data);
            let lake = Lake::open(&process.warehouse(), &process.env).await.unwrap();
            assert_eq!(lake.state(&id("merged")), Some(TableState::Failed));
            let (layout, version) = lake.catalog.open(&id("merged")).await.unwrap().unwrap();
            let mut expected = rows_in_source(&world, &id(KEYLESS_TABLE), world.database.end_position()).unwrap();
            expected.extend(last_good);
            expected.sort();
            assert_eq!(rows_in_lake(&layout, &version).await.unwrap(), expected);
        }
    });
}

#[test]
fn a_copy_whose_own_connection_always_breaks_fails_its_table_and_leaves_the_log_connected() {
    for table in [KEYED_TABLE, KEYLESS_TABLE] {
        block_on(async {
            let world = world_with(&[table]);
            world.database.break_connections(DisconnectPoint::CopyConnection);
            let error = run(&world, Vec::new(), true, &CancellationToken::new()).await.unwrap_err();
            let history = world.take_history();
            assert_eq!((error.kind(), connection_count(&history)), (Kind::Data, 1));
            assert_eq!(snapshot_sets(&history).await.pop().unwrap().unmirrored[0].source, id(table));
        });
    }
}

#[test]
fn rewrites_hold_up_no_other_table_and_outlast_a_restart_without_a_copy() {
    use Statement::*;
    for (altered, other) in [(KEYED_TABLE, KEYLESS_TABLE), (KEYLESS_TABLE, KEYED_TABLE)] {
        block_on(async {
            let (world, stop) = (world_with(&[KEYED_TABLE, KEYLESS_TABLE]), CancellationToken::new());
            let application = async {
                sleep(CATCH_UP_TIME).await;
                for _ in 0..2 {
                    world.database.execute(&world, &[(altered, AddColumnWithDefault)]);
                    world.database.execute(&world, &[(altered, ChangeRow), (altered, ChangeRow), (other, ChangeRow)]);
                }
                sleep(REWRITE_TIME / 2).await;
                assert_eq!(state_of(&world, altered).await, Some(TableState::Rewriting));
                assert_matches_sources(&world, other, &[other]).await;
                stop.cancel();
            };
            futures::join!(run(&world, Vec::new(), false, &stop), application).0.unwrap();
            assert_eq!(state_of(&world, altered).await, Some(TableState::Rewriting));
            world.database.execute(&world, &[(altered, ChangeRow)]);
            run(&world, Vec::new(), true, &CancellationToken::new()).await.unwrap();

            let history = world.take_history();
            assert!(requested_copies(&history).is_empty());
            audit::check(&world, &history).await.unwrap();
            assert_matches_sources(&world, altered, &[altered]).await;
        });
    }
}

#[test]
fn a_try_that_fails_in_its_copy_does_not_hold_up_the_other_sources_of_a_merged_table() {
    block_on(async {
        let (world, never) = (world_with(&[KEYLESS_TABLE, JOURNAL_TABLE]), CancellationToken::new());
        run(&world, merging_routes(), true, &never).await.unwrap();
        world.database.execute(&world, &[(JOURNAL_TABLE, Statement::Revoke)]);
        run(&world, merging_routes(), true, &never).await.unwrap_err();
        world.database.execute(&world, &[(JOURNAL_TABLE, Statement::Grant), (KEYLESS_TABLE, Statement::ChangeRow)]);
        world.database.break_connections(DisconnectPoint::CopyConnection);
        run(&world, merging_routes(), true, &never).await.unwrap_err();

        assert!(requested_copies(&world.take_history()).is_empty());
        assert_eq!(state_of(&world, "merged").await, Some(TableState::Failed));
        assert_has_rows_of(&world, "merged", &[KEYLESS_TABLE, JOURNAL_TABLE]).await;
    });
}

#[test]
fn chunks_that_are_read_out_of_order_outlast_a_stop_at_any_moment() {
    let mut was_out_of_order = false;
    for stop_after in (0..1500).step_by(100).map(Duration::from_millis) {
        block_on(async {
            let (world, stop) = (world_with(&[KEYED_TABLE]), CancellationToken::new());
            world.database.execute(&world, &[(KEYED_TABLE, Statement::ChangeRow); 40]);
            let application = async {
                sleep(stop_after).await;
                stop.cancel();
            };
            futures::join!(run(&world, Vec::new(), false, &stop), application).0.unwrap();
            run(&world, Vec::new(), true, &CancellationToken::new()).await.unwrap();

            let history = world.take_history();
            was_out_of_order |= !chunk_starts(&history).is_sorted();
            audit::check(&world, &history).await.unwrap();
            assert_matches_sources(&world, KEYED_TABLE, &[KEYED_TABLE]).await;
        });
    }
    assert!(was_out_of_order);
}

#[test]
fn a_copy_without_a_key_resumes_unless_its_rows_have_changed() {
    let mut outcomes = std::collections::BTreeSet::new();
    for seed in 0..30 {
        block_on(async {
            let (world, stop) = (World::new(seed), CancellationToken::new());
            world.database.execute(&world, &[(KEYLESS_TABLE, Statement::Create)]);
            world.database.execute(&world, &[(KEYLESS_TABLE, Statement::ChangeRow); 20]);
            let application = async {
                sleep(Duration::from_millis(500 + 10 * seed)).await;
                world.database.execute(&world, &[(KEYLESS_TABLE, Statement::ChangeRow)]);
                sleep(Duration::from_millis(50)).await;
                stop.cancel();
            };
            futures::join!(run(&world, Vec::new(), false, &stop), application).0.unwrap();
            world.database.execute(&world, &[(KEYLESS_TABLE, Statement::ChangeRow)]);
            run(&world, Vec::new(), true, &CancellationToken::new()).await.unwrap();

            let history = world.take_history();
            outcomes.extend(chunk_starts(&history).get(1).map(Option::is_some));
            assert!(requested_copies(&history).is_empty());
            audit::check(&world, &history).await.unwrap();
            assert_matches_sources(&world, KEYLESS_TABLE, &[KEYLESS_TABLE]).await;
        });
    }
    assert_eq!(outcomes.len(), 2, "some copies must resume, and some must start over");
}
