//! Trino and Presto, each as one node on a free loopback port. Only the slow tier has them.

use super::processes::{Process, supervise};
use super::{CatalogServer, Lake, free_port, project_path, wait_until};

pub struct QueryServer {
    _process: Process,
}

impl QueryServer {
    /// Starts a Trino that knows only the metastore, and points the lake's Trino readers at it.
    pub fn trino(lake: &mut Lake, metastore: &CatalogServer) -> Self {
        Self::start(lake, "trino", &metastore.url())
    }

    /// Starts a Presto with a Hadoop catalog over the lake, and points the lake's Presto reader at it.
    pub fn presto(lake: &mut Lake) -> Self {
        let warehouse = lake.warehouse.clone();
        Self::start(lake, "presto", &warehouse)
    }

    /// The server runs as the user of the tests, because it reads their lakes.
    fn start(lake: &mut Lake, script: &str, catalog: &str) -> Self {
        let folder = tempfile::Builder::new().prefix("inlet-server-").tempdir().unwrap().keep();
        let port = free_port().to_string();
        let process = supervise(folder, "KILL", "bash".into(), |command| {
            command.arg(project_path("tests/servers").join(script)).args([&port, catalog])
        });
        wait_until(&format!("{script} is up"), || {
            std::fs::read_to_string(process.folder.join("log")).is_ok_and(|log| log.contains("SERVER STARTED"))
        });
        lake.environment.push(("ENGINE_URL", format!("http://127.0.0.1:{port}")));
        Self { _process: process }
    }
}
