//! The readers of Iceberg and Delta, Spark and Flink, and the catalog that they attach.

use std::process::Command;

use super::lake::Running;
use super::{Event, Lake, PASSWORD, Reader, output_of, project, tool, wait_until};

/// The programs in `tests/readers` and `tests/engines` know them by these names.
#[derive(Clone, Copy, Debug)]
pub enum ViewReader {
    DuckIceberg,
    DuckCatalog,
    DuckDelta,
    PyIceberg,
    PyIcebergHadoop,
    PyIcebergCatalog,
    DeltaLake,
    /// Not the rows, but their number in each state that the two views list.
    History,
    /// The number of files that each view leaves for a filter.
    Planned,
    /// The rows of the files that each `append` has added.
    IcebergAppends,
    /// The rows of the files that the log has added with `dataChange`.
    DeltaAppends,
    SparkPaimon,
    SparkIceberg,
    SparkCatalog,
    SparkHadoop,
    SparkDelta,
    /// The rows that are new since the last run of a stream of this format.
    SparkIcebergStream,
    /// The same, but it passes over an `overwrite` in place of failing.
    SparkIcebergStreamOfAppends,
    SparkDeltaStream,
}

use ViewReader::*;

pub fn readers(of_views: &[ViewReader]) -> Vec<Reader> {
    of_views.iter().copied().map(Reader::View).collect()
}

impl ViewReader {
    pub const LIGHT: [Self; 6] = [DuckIceberg, DuckCatalog, DuckDelta, PyIceberg, PyIcebergCatalog, DeltaLake];
    pub const SPARK: [Self; 4] = [SparkPaimon, SparkIceberg, SparkCatalog, SparkDelta];
    /// The quickest for each format.
    pub const DUCKDB: [Self; 2] = [DuckIceberg, DuckDelta];

    pub(super) fn answer(self, lake: &Lake, requests: &str) -> String {
        let name = format!("{self:?}");
        let catalog = name
            .ends_with("Catalog")
            .then(|| lake.start(&["serve", &lake.warehouse, "--listen", "0", "--token", PASSWORD]));
        let mut command = Command::new(tool("views/bin/python"));
        command.arg(project("tests/readers/read_views.py"));
        if name.starts_with("Spark") {
            command = engine("ReadWithSpark", &["spark"]);
        }
        command.arg(name).arg(catalog.as_ref().map_or(lake.warehouse.clone(), catalog_url)).current_dir(&lake.folder);
        command.envs(lake.environment.clone()).env("INLET_TOKEN", PASSWORD).env("NO_PROXY", "127.0.0.1");
        output_of(command.env("SPARK_LOCAL_IP", "127.0.0.1").env("AWS_EC2_METADATA_DISABLED", "true"), requests)
    }
}

/// Waits until the process listens.
pub fn catalog_url(process: &Running) -> String {
    let url = || {
        process.log().events().find_map(|event| match event {
            Event::CatalogListening { url, .. } | Event::StatusPageListening { url } => Some(url.clone()),
            _ => None,
        })
    };
    wait_until("the catalog listens", || url().is_some());
    url().unwrap()
}

/// A program of `tests/engines`, with the jars of these tools.
pub fn engine(program: &str, tools: &[&str]) -> Command {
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
    let jars = Vec::from_iter(tools.iter().map(|name| tool(name).join("*").display().to_string())).join(":");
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
    java.env("LC_ALL", "C.UTF-8").arg(project(&format!("tests/engines/{program}.java")));
    java
}
