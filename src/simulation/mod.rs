//! Runs the real pipeline, commands, tables and views against a model database and an object store that injects faults.
//! Everything runs on one thread with a paused clock, and a seed decides every random choice, so a failure can be
//! replayed.
//!
//! The [`actors`] run a random workload, and the [`World`] records each effect in order. The [`audit`] then replays
//! that history, and checks the guarantees of `docs/guarantees.md` at each step. The [`scenarios`] are fixed workloads.

mod actors;
mod audit;
pub mod database;
mod process;
mod rest;
mod scenarios;
mod store;
mod world;

use std::cell::Cell;
use std::ops::Range;
use std::panic::catch_unwind;
use std::time::Duration;

use actors::Trouble;
pub use process::Process;
use world::World;

/// How long a background rewrite of a table takes, on top of its calls to the store.
pub const REWRITE_TIME: Duration = Duration::from_secs(4);
const DEFAULT_SEED_COUNT: u64 = 200;
const SLOW_TIER_SEED_COUNT: u64 = 10_000;
/// The tables have a Hudi view in this seed and all higher ones.
const FIRST_HUDI_SEED: u64 = 1_000_000_000;
/// A thread stops after this many seeds have failed.
const MAX_FAILURES: usize = 3;

thread_local! {
    static IS_RUNNING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is running a simulation. Code on such a thread must not start another thread.
pub fn is_running() -> bool {
    IS_RUNNING.get()
}

/// Runs a future on this thread alone, with a paused clock.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    IS_RUNNING.set(true);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, future);
    IS_RUNNING.set(false);
    outcome
}

/// Runs one seed. Returns the history as one line for each event, and the first violated guarantee as an error.
fn simulate(seed: u64) -> (Vec<String>, Result<(), String>) {
    // In a debug build, a pipeline and a command need more stack than a test's own thread has.
    let thread = std::thread::Builder::new().stack_size(32 << 20);
    thread.spawn(move || simulate_on_this_thread(seed)).unwrap().join().unwrap()
}

fn simulate_on_this_thread(seed: u64) -> (Vec<String>, Result<(), String>) {
    block_on(async {
        let world = World::new(seed);
        // A new copy would hide any damage that a fault has done to the lake, so only one seed in ten makes a table
        // diverge, and two in ten make tables fail.
        let trouble = match seed % 10 {
            9 => Trouble::Phantoms,
            3 | 8 => Trouble::TableFaults,
            _ => Trouble::None,
        };
        actors::run_workload(&world, trouble, seed >= FIRST_HUDI_SEED).await;
        let history = world.take_history();
        let verdict = audit::check(&world, &history).await;
        (history.iter().map(ToString::to_string).collect(), verdict)
    })
}

fn failure_of(seed: u64) -> Option<String> {
    let verdict = catch_unwind(|| simulate(seed).1).unwrap_or(Err("it panicked".into()));
    verdict.err().map(|fault| format!("INLET_TEST_SEED={seed}: {fault}"))
}

fn check_seeds(seeds: Range<u64>) {
    let threads = std::thread::available_parallelism().unwrap().get();
    let failures: Vec<String> = std::thread::scope(|scope| {
        let share = |nth| seeds.clone().skip(nth).step_by(threads);
        let running = Vec::from_iter(
            (0..threads)
                .map(share)
                .map(|seeds| scope.spawn(move || Vec::from_iter(seeds.filter_map(failure_of).take(MAX_FAILURES)))),
        );
        running.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn number_from_env(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|number| number.parse().unwrap())
}

#[test]
fn every_promise_holds() {
    let Some(seed) = number_from_env("INLET_TEST_SEED") else { return check_seeds(0..DEFAULT_SEED_COUNT) };
    let (history, verdict) = simulate(seed);
    println!("{}", history.join("\n"));
    verdict.unwrap();
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn every_promise_holds_for_many_seeds() {
    check_seeds(DEFAULT_SEED_COUNT..number_from_env("INLET_TEST_SIMULATIONS").unwrap_or(SLOW_TIER_SEED_COUNT));
}

#[test]
fn a_hudi_view_is_whole_after_every_write_and_delete() {
    check_seeds(FIRST_HUDI_SEED..FIRST_HUDI_SEED + DEFAULT_SEED_COUNT / 5);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn a_hudi_view_is_whole_for_many_seeds() {
    let count = number_from_env("INLET_TEST_SIMULATIONS").unwrap_or(SLOW_TIER_SEED_COUNT);
    check_seeds(FIRST_HUDI_SEED + DEFAULT_SEED_COUNT / 5..FIRST_HUDI_SEED + count / 5);
}

#[test]
fn seeds_that_have_found_bugs_pass() {
    assert_eq!(
        [
            236, 248, 291, 332, 351, 373, 482, 641, 700, 1403, 2045, 2633, 3292, 4423, 5309, 5383, 5731, 6398, 7039,
            7561, 7588, 8138, 8177, 8256, 8484, 8927, 9642
        ]
        .into_iter()
        .find_map(failure_of),
        None
    );
}

#[test]
fn a_seed_replays_its_history() {
    for seed in 0..8 {
        let (first, second) = (simulate(seed).0, simulate(seed).0);
        assert_eq!(first.iter().zip(&second).find(|(first, second)| first != second), None, "seed {seed}");
        assert_eq!(first.len(), second.len());
    }
}
