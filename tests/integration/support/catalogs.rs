//! The outside catalogs that `--catalog` registers tables in, on free loopback ports.

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::processes::{Process, supervise};
use super::reader_pool::ReaderPool;
use super::{free_port, project_path, tool_path, wait_until};

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Hive,
    Glue,
    IcebergRest,
}

pub struct CatalogServer {
    pub port: u16,
    protocol: Protocol,
    process: Process,
}

impl CatalogServer {
    pub fn metastore() -> Self {
        Self::start(Protocol::Hive, "bash".into(), |command, port| {
            command.arg(project_path("tests/servers/metastore")).arg(port);
        })
    }

    /// Iceberg's reference implementation of the REST protocol.
    pub fn iceberg_rest() -> Self {
        Self::start(Protocol::IcebergRest, "java".into(), |command, port| {
            command.args(["-Xmx300m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp"]);
            command.arg(tool_path("iceberg-rest/*")).arg(project_path("tests/servers/IcebergRest.java"));
            let folder = command.get_current_dir().unwrap().to_owned();
            command.arg(port).arg(folder);
        })
    }

    /// A mock of AWS Glue. It accepts any credentials.
    pub fn glue() -> Self {
        Self::start(Protocol::Glue, tool_path("catalogs/bin/python"), |command, port| {
            command.args(["-m", "moto.server", "--host", "127.0.0.1", "--port", port]);
        })
    }

    /// The server runs as the user of the tests, because it reads and writes in their lakes.
    fn start(protocol: Protocol, program: PathBuf, configure: impl FnOnce(&mut Command, &str)) -> Self {
        let folder = tempfile::Builder::new().prefix("inlet-server-").tempdir().unwrap().keep();
        let port = free_port();
        let process = supervise(folder, "KILL", program, |command| {
            configure(command, &port.to_string());
            command
        });
        wait_until("the catalog is up", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { port, protocol, process }
    }

    pub fn folder(&self) -> &Path {
        &self.process.folder
    }

    /// Sends a request, in the format that `use_catalog.py` describes.
    pub fn ask(&self, request: &Value) -> Value {
        static POOL: ReaderPool = ReaderPool::new();
        let command = || {
            let mut command = Command::new(tool_path("catalogs/bin/python"));
            command.arg(project_path("tests/readers/use_catalog.py"));
            command.env("NO_PROXY", "127.0.0.1").env("AWS_EC2_METADATA_DISABLED", "true");
            command
        };
        POOL.run_requests(command, &self.url(), &request.to_string()).parse().unwrap()
    }

    /// The URL for `--catalog`.
    pub fn url(&self) -> String {
        self.url_through(self.port)
    }

    /// The URL by which the catalog is reached through a proxy on this port.
    pub fn url_through(&self, port: u16) -> String {
        match self.protocol {
            Protocol::Hive => format!("thrift://127.0.0.1:{port}"),
            Protocol::Glue => format!("glue://?region=us-east-1&endpoint=http://127.0.0.1:{port}"),
            Protocol::IcebergRest => format!("http://127.0.0.1:{port}"),
        }
    }
}
