//! Servers, lakes and readers for the tests.

mod browser;
mod catalogs;
mod database;
mod disk;
mod engines;
pub mod freshness;
mod kafka;
mod lake;
mod log;
mod mongo;
mod mysql_cluster;
mod pipeline_fixture;
mod postgres_cluster;
mod processes;
mod proxy;
mod pulsar;
mod query_servers;
mod reader_pool;
mod readers;
mod recorder;
mod schema_registry;
mod secrets;
mod servers;
mod session;
mod slots;
mod stores;

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use browser::{Browser, fetch, metric, render};
pub use catalogs::CatalogServer;
pub use database::Database;
pub use disk::SmallDisk;
pub use engines::{ViewReader, as_readers, catalog_url, engine_command};
pub use kafka::{KAFKA_TIMEOUT, Kafka, Sender};
pub use lake::{Lake, Outcome, RunningInlet};
pub use log::{Event, Log, assert_never_diverged};
pub use mongo::{Mongo, MongoCluster, MongoDatabase};
pub use mysql_cluster::MySqlSession;
pub use pipeline_fixture::PipelineFixture;
pub use processes::free_port;
pub use proxy::Proxy;
pub use pulsar::{Pulsar, token_signed_with};
pub use query_servers::QueryServer;
pub use readers::{
    CatalogClient, Reader, assert_filtered_equal, assert_mirrors, assert_rows, causes_recopy, java_paimon,
};
pub use recorder::Recorder;
pub use schema_registry::{SchemaRegistry, Serialized};
pub use secrets::{assert_no_secrets, file_checksums, find_secrets};
pub use servers::{Engine, Server, start_minio};
pub use session::Session;
pub use stores::TestStore;

pub const PASSWORD: &str = "hunter2-Zq";

pub fn tool_path(path: &str) -> PathBuf {
    let tools = std::env::var("INLET_TEST_TOOLS").expect("run the tests with scripts/test, which fetches their tools");
    PathBuf::from(tools).join(path)
}

/// Returns a path in the project's root, which is where Cargo runs tests. A path that was compiled in could belong to
/// another checkout that shares this target folder.
pub fn project_path(path: &str) -> PathBuf {
    std::env::current_dir().unwrap().join(path)
}

/// Returns a random seed and prints it. Set `INLET_TEST_SEED` to repeat the random choices of a failed run.
pub fn seed() -> u64 {
    let seed = std::env::var("INLET_TEST_SEED").map_or_else(|_| rand::random(), |seed| seed.parse().unwrap());
    println!("INLET_TEST_SEED={seed}");
    seed
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(180), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(40));
    }
}

/// Runs a future on a shared runtime. The MongoDB, Kafka and Pulsar clients have background tasks that outlive a call.
pub fn block_on<T>(work: impl IntoFuture<Output = T>) -> T {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
        rustls::crypto::aws_lc_rs::default_provider().install_default().unwrap();
        tokio::runtime::Runtime::new().unwrap()
    });
    RUNTIME.block_on(async { work.await })
}

/// Builds the command for a Java program in `tests/producers`, with the jars of one tool on its class path.
pub fn java_producer(name: &str, jars: &str) -> Command {
    let mut java = Command::new("java");
    java.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp"]).arg(tool_path(jars).join("*"));
    java.arg(project_path(&format!("tests/producers/{name}.java")));
    java
}

pub fn run_with_input(command: &mut Command, input: &str) -> Output {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        // A failed write is ignored: a program that fails stops reading, and its exit code reports the failure.
        scope.spawn(move || stdin.write_all(input.as_bytes()).is_ok());
        child.wait_with_output().unwrap()
    })
}

#[track_caller]
pub fn output_of(command: &mut Command, input: &str) -> String {
    let output = run_with_input(command, input);
    assert!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
