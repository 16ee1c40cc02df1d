//! Runs the readers of the views, the query engines, and the REST catalog that some of them connect to.

use std::process::Command;
use std::sync::LazyLock;

use super::lake::RunningInlet;
use super::{Event, Lake, PASSWORD, Reader, output_of, project_path, tool_path, wait_until};

/// A way to read a table with another engine. The programs in `tests/readers` and `tests/engines` receive the variant's
/// name as an argument.
#[derive(Clone, Copy, Debug)]
pub enum ViewReader {
    DuckIceberg,
    DuckCatalog,
    DuckDelta,
    PyIceberg,
    PyIcebergHadoop,
    PyIcebergCatalog,
    DeltaLake,
    HudiRs,
    ClickHouseIceberg,
    ClickHouseDelta,
    PolarsIceberg,
    PolarsDelta,
    OlderPolarsIceberg,
    OlderPolarsDelta,
    DaftIceberg,
    /// The readers of Trino and Presto need a [`QueryServer`](super::QueryServer).
    TrinoIceberg,
    TrinoDelta,
    TrinoHudi,
    PrestoIceberg,
    HivePaimon,
    /// Returns the row count of each snapshot of the Iceberg view and of each version of the Delta view.
    History,
    /// Returns the number of files that remain in each view after pruning with a filter.
    Planned,
    /// Returns the rows of the files that Iceberg's `append` snapshots have added.
    IcebergAppends,
    /// Returns the rows of the files that the Delta log has added with `dataChange`.
    DeltaAppends,
    SparkPaimon,
    SparkIceberg,
    SparkCatalog,
    SparkHadoop,
    SparkDelta,
    SparkHudi,
    /// Returns the rows that are new since the previous run of Spark's stream over this format.
    SparkIcebergStream,
    /// Like `SparkIcebergStream`, but skips an `overwrite` snapshot instead of failing.
    SparkIcebergStreamOfAppends,
    SparkDeltaStream,
}

use ViewReader::*;

pub fn as_readers(of_views: &[ViewReader]) -> Vec<Reader> {
    of_views.iter().copied().map(Reader::View).collect()
}

impl ViewReader {
    pub const WITHOUT_JVM: [Self; 6] = [DuckIceberg, DuckCatalog, DuckDelta, PyIceberg, PyIcebergCatalog, DeltaLake];
    pub const SPARK: [Self; 4] = [SparkPaimon, SparkIceberg, SparkCatalog, SparkDelta];
    /// The fastest reader for each format.
    pub const DUCKDB: [Self; 2] = [DuckIceberg, DuckDelta];

    fn command(self) -> Command {
        let (tool, script) = match self {
            SparkHudi => return engine_command("ReadWithSpark", &["spark", "spark-hudi"]),
            _ if format!("{self:?}").starts_with("Spark") => return engine_command("ReadWithSpark", &["spark"]),
            HivePaimon => return hive_command(),
            HudiRs => ("hudi", "read_views"),
            ClickHouseIceberg | ClickHouseDelta | PolarsIceberg | PolarsDelta | DaftIceberg => {
                ("engines", "read_with_engines")
            }
            OlderPolarsIceberg | OlderPolarsDelta => ("engines-older", "read_with_engines"),
            TrinoIceberg | TrinoDelta | TrinoHudi | PrestoIceberg => ("views", "read_with_trino"),
            _ => ("views", "read_views"),
        };
        let mut python = Command::new(tool_path(tool).join("bin/python"));
        python.arg(project_path(&format!("tests/readers/{script}.py")));
        python
    }

    pub(super) fn run_requests(self, lake: &Lake, requests: &str) -> String {
        let name = format!("{self:?}");
        let catalog = name
            .ends_with("Catalog")
            .then(|| lake.start(&["serve", &lake.warehouse, "--listen", "0", "--token", PASSWORD]));
        let mut command = self.command();
        command.arg(name).arg(catalog.as_ref().map_or(lake.warehouse.clone(), catalog_url)).current_dir(&lake.folder);
        command.envs(lake.environment.clone()).env("INLET_TOKEN", PASSWORD).env("NO_PROXY", "127.0.0.1");
        output_of(command.env("SPARK_LOCAL_IP", "127.0.0.1").env("AWS_EC2_METADATA_DISABLED", "true"), requests)
    }
}

/// Hive 3 runs on Java 8, which cannot run a source file. So its program is compiled first, once.
fn hive_command() -> Command {
    static CLASS_PATH: LazyLock<String> = LazyLock::new(|| {
        let (folder, jars) = (concat!(env!("CARGO_TARGET_TMPDIR"), "/hive"), tool_path("hive/*"));
        let mut javac = Command::new("javac");
        javac.args(["--release", "8", "-proc:none", "-d", folder, "-cp"]).arg(&jars);
        output_of(javac.arg(project_path("tests/engines/ReadWithHive.java")), "");
        format!("{folder}:{}", jars.display())
    });
    let mut java = Command::new(tool_path("jdk8/bin/java"));
    java.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Duser.timezone=UTC", "-cp", &CLASS_PATH]);
    java.arg("ReadWithHive").env("LC_ALL", "C.UTF-8");
    java
}

/// Waits until the process listens, and returns the URL of its catalog or status page.
pub fn catalog_url(process: &RunningInlet) -> String {
    let url = || {
        process.log().events().find_map(|event| match event {
            Event::CatalogListening { url, .. } | Event::StatusPageListening { url } => Some(url.clone()),
            _ => None,
        })
    };
    wait_until("the catalog listens", || url().is_some());
    url().unwrap()
}

/// Builds the command for a Java program in `tests/engines`, with the jars of `tools` on its class path.
pub fn engine_command(program: &str, tools: &[&str]) -> Command {
    let opened = [
        "java.lang",
        "java.lang.invoke",
        "java.net",
        "java.nio",
        "java.time",
        "java.util",
        "sun.nio.ch",
        "sun.util.calendar",
    ];
    let jars = Vec::from_iter(tools.iter().map(|name| tool_path(name).join("*").display().to_string())).join(":");
    let mut java = Command::new("java");
    java.args(opened.map(|package| format!("--add-opens=java.base/{package}=ALL-UNNAMED")));
    java.args([
        "-XX:TieredStopAtLevel=1",
        "-XX:+UseSerialGC",
        "-Duser.timezone=UTC",
        "-Dsun.jnu.encoding=UTF-8",
        "-cp",
        &jars,
    ]);
    java.arg("-Dorg.slf4j.simpleLogger.defaultLogLevel=error");
    java.env("LC_ALL", "C.UTF-8").arg(project_path(&format!("tests/engines/{program}.java")));
    java
}
