//! Fixed scenarios without random faults, in which a pipeline is at rest while other databases are written.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::actors::{definition, run_command, run_pipeline};
use super::database::{KEYED_TABLE, KEYLESS_TABLE, Statement};
use super::world::{Effect, World};
use super::{Process, audit, block_on};
use crate::error::{Kind, Result};
use crate::pipeline::journal::Journal;
use crate::status::{Pipeline, State};

/// Long enough for the first copies to end, and for the pipeline to come to rest.
const TIME_TO_REST: Duration = Duration::from_secs(40);

async fn sleep_seconds(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

/// Runs `scenario` beside a pipeline that has come to rest, and audits the history. The source's position moves every
/// five seconds. Returns how the pipeline has ended.
fn beside_resting_pipeline(scenario: impl AsyncFnOnce(&Arc<World>, &Process)) -> Result<()> {
    block_on(async {
        let (world, stop) = (World::new(1), CancellationToken::new());
        for table in [KEYED_TABLE, KEYLESS_TABLE] {
            world.database.execute(&world, &[(table, Statement::Create), (table, Statement::ChangeRow)]);
        }
        let process = Process::new(&world, "pipeline".into());
        let pipeline = Box::pin(run_pipeline(&process, definition(&process, &[], Vec::new(), false), &stop));
        let other_databases = async {
            while stop.run_until_cancelled(sleep_seconds(5)).await.is_some() {
                world.database.execute(&world, &[]);
            }
        };
        let user = Box::pin(async {
            sleep(TIME_TO_REST).await;
            scenario(&world, &process).await;
            stop.cancel();
        });
        let (outcome, (), ()) = futures::join!(pipeline, other_databases, user);
        audit::check(&world, &world.take_history()).await.unwrap();
        outcome
    })
}

fn journal_of(process: &Process) -> Journal {
    Journal::new(&process.warehouse(), "shop")
}

async fn status(world: &Arc<World>) -> Pipeline {
    let reader = Process::new(world, "reader".into());
    Pipeline::read(&journal_of(&reader), &reader.env).await.unwrap().unwrap()
}

async fn stored_position(world: &Arc<World>) -> usize {
    status(world).await.position.unwrap().parse().unwrap()
}

#[test]
fn a_pipeline_at_rest_makes_at_most_500_requests_an_hour_and_releases_the_log() {
    let scenario = async |world: &Arc<World>, pipeline: &Process| {
        for hour in 0..3 {
            let before = pipeline.store_requests();
            sleep_seconds(3600).await;
            let requests = pipeline.store_requests() - before;
            assert!(requests <= 500, "{requests} requests in hour {hour}");
        }
        let end = world.database.end_position();
        sleep_seconds(185).await;
        assert!(!world.database.has_log_after(end - 1), "the source still has to keep its log");
    };
    beside_resting_pipeline(scenario).unwrap();
}

#[test]
fn a_pipeline_at_rest_is_shown_as_running_without_lag_and_commits_a_change_at_once() {
    let scenario = async |world: &Arc<World>, _: &Process| {
        for _ in 0..100 {
            sleep_seconds(3).await;
            let status = status(world).await;
            assert!(status.state == State::Running && status.lag_ms.unwrap() < 3000, "{:?}", status.lag_ms);
        }
        world.database.execute(world, &[(KEYED_TABLE, Statement::ChangeRow)]);
        let changed_at = world.database.end_position();
        sleep_seconds(2).await;
        assert!(stored_position(world).await >= changed_at);
    };
    beside_resting_pipeline(scenario).unwrap();
}

#[test]
fn a_pipeline_at_rest_takes_a_requested_checkpoint_and_resumes_after_a_lease() {
    let scenario = async |world: &Arc<World>, _: &Process| {
        let (command, end) = (Process::new(world, "command".into()), world.database.end_position());
        assert!(stored_position(world).await < end);
        journal_of(&command).request_checkpoint().await.unwrap();
        sleep_seconds(25).await;
        assert!(stored_position(world).await >= end);

        sleep_seconds(90).await;
        run_command(&command, &format!("recopy lake shop.{KEYED_TABLE}")).await.unwrap();
        sleep_seconds(25).await;
        assert!(world.has_event(|effect| matches!(effect, Effect::CopyRequested { .. })));
        assert!(status(world).await.state == State::Running);
    };
    beside_resting_pipeline(scenario).unwrap();
}

#[test]
fn a_pipeline_at_rest_is_fenced() {
    let scenario = async |world: &Arc<World>, _: &Process| {
        let (successor, stop) = (Process::new(world, "successor".into()), CancellationToken::new());
        Box::pin(run_pipeline(&successor, definition(&successor, &[], Vec::new(), true), &stop)).await.unwrap();
        assert!(status(world).await.state == State::Stopped);
        sleep_seconds(25).await;
    };
    assert_eq!(beside_resting_pipeline(scenario).unwrap_err().kind(), Kind::Fenced);
}
