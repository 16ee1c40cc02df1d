//! Stores other than S3, on loopback: a real HDFS cluster, Microsoft's emulator Azurite, and our stand-in for OSS.

use std::net::TcpStream;
use std::process::Command;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use object_store::ClientOptions;
use object_store::azure::{AzureAccessKey, AzureAuthorizer, AzureCredential, MicrosoftAzureBuilder};
use object_store::client::{HttpConnector, HttpRequest, HttpRequestBody, ReqwestConnector};

use super::processes::{Process, launch, new_folder, supervise};
use super::{Lake, PASSWORD, block_on, free_port, output_of, project_path, tool_path, wait_until};

/// The path of the warehouse in each store.
const PREFIX: &str = "some/prefix";

#[derive(Clone, Copy)]
enum Kind {
    Hdfs,
    Azure,
    Oss,
}

pub struct TestStore {
    kind: Kind,
    pub port: u16,
    process: Process,
}

impl TestStore {
    pub fn hdfs() -> Self {
        let port = free_port();
        let store = Self { kind: Kind::Hdfs, port, process: launch("hdfs", &[port.to_string()]) };
        store.await_hdfs();
        store
    }

    fn await_hdfs(&self) {
        wait_until("HDFS is up", || std::fs::remove_file(self.process.folder.join("ready")).is_ok());
    }

    /// Kills the whole cluster, and starts it again with its files.
    pub fn restart_hdfs(&self) {
        self.process.restart("true");
        self.await_hdfs();
    }

    /// Runs `hadoop fs` as the cluster's superuser.
    #[track_caller]
    pub fn hadoop_fs(&self, arguments: &[&str]) -> String {
        let mut java = Command::new("java");
        let classes = format!("{}:{}", self.process.folder.display(), tool_path("hdfs/*").display());
        java.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", &classes, "org.apache.hadoop.fs.FsShell"]);
        output_of(java.args(arguments).env("HADOOP_USER_NAME", "hdfs").env("LC_ALL", "C.UTF-8"), "")
    }

    /// Azurite, with the account `tester` and its container `lake`.
    pub fn azure() -> Self {
        let (port, key) = (free_port(), BASE64_STANDARD.encode(PASSWORD));
        let process = supervise(new_folder(), "KILL", tool_path("azurite/node_modules/.bin/azurite-blob"), |command| {
            command.args(["--blobHost", "127.0.0.1", "--blobPort", &port.to_string(), "--inMemoryPersistence"]);
            command.args(["--disableTelemetry", "--skipApiVersionCheck", "--silent"]);
            command.env("AZURITE_ACCOUNTS", format!("tester:{key}"))
        });
        let store = Self::listening(Kind::Azure, port, process);
        let mut request = HttpRequest::new(HttpRequestBody::empty());
        *request.method_mut() = reqwest::Method::PUT;
        *request.uri_mut() = format!("{}/lake?restype=container", store.azure_endpoint()).parse().unwrap();
        let credential = AzureCredential::AccessKey(AzureAccessKey::try_new(&key).unwrap());
        AzureAuthorizer::new(&credential, "tester").try_authorize(&mut request).unwrap();
        let response = block_on(async {
            let client = ReqwestConnector::default().connect(&ClientOptions::new().with_allow_http(true)).unwrap();
            client.execute(request).await.unwrap()
        });
        assert_eq!(response.status(), 201);
        store
    }

    fn azure_endpoint(&self) -> String {
        format!("http://127.0.0.1:{}/tester", self.port)
    }

    /// `options` are those of `tests/servers/oss.py`.
    pub fn oss(options: &[&str]) -> Self {
        // The server runs as the user of the tests, because Python may be installed in that user's home folder.
        let (folder, port) = (tempfile::Builder::new().prefix("inlet-server-").tempdir().unwrap().keep(), free_port());
        let process = supervise(folder, "KILL", tool_path("oss/bin/python"), |command| {
            command
                .arg(project_path("tests/servers/oss.py"))
                .args([&*port.to_string(), PASSWORD])
                .args(options)
                .env("LC_ALL", "C.UTF-8")
        });
        Self::listening(Kind::Oss, port, process)
    }

    fn listening(kind: Kind, port: u16, process: Process) -> Self {
        wait_until("the store listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { kind, port, process }
    }

    /// A warehouse in this store. Its endpoint is always the loopback port, whatever host its URL names.
    pub fn lake(&self) -> Lake {
        let (origin, environment) = match self.kind {
            Kind::Hdfs => (format!("hdfs://127.0.0.1:{}", self.port), vec![("HADOOP_USER_NAME", "hdfs".into())]),
            Kind::Azure => (
                "abfss://lake@tester.dfs.core.windows.net".into(),
                vec![
                    ("AZURE_STORAGE_ENDPOINT", self.azure_endpoint()),
                    ("AZURE_STORAGE_ACCOUNT_KEY", BASE64_STANDARD.encode(PASSWORD)),
                ],
            ),
            Kind::Oss => (
                "oss://lake".into(),
                vec![
                    ("OSS_ENDPOINT", format!("http://127.0.0.1:{}", self.port)),
                    ("OSS_REGION", "cn-test".into()),
                    ("OSS_ACCESS_KEY_ID", "tester".into()),
                    ("OSS_ACCESS_KEY_SECRET", PASSWORD.into()),
                    ("OSS_SESSION_TOKEN", format!("{PASSWORD}-token")),
                ],
            ),
        };
        Lake { warehouse: format!("{origin}/{PREFIX}"), environment, ..Lake::new() }
    }

    /// Copies the warehouse into a local folder, without inlet's help.
    pub fn download(&self) -> Lake {
        let local = Lake::new();
        match self.kind {
            Kind::Hdfs => drop(self.hadoop_fs(&["-get", &format!("/{PREFIX}"), &local.warehouse])),
            Kind::Azure => {
                let builder = MicrosoftAzureBuilder::new().with_endpoint(self.azure_endpoint()).with_allow_http(true);
                let builder = builder.with_account("tester").with_access_key(BASE64_STANDARD.encode(PASSWORD));
                local.fill_from(block_on(async { builder.with_container_name("lake").build().unwrap() }), PREFIX);
            }
            Kind::Oss => {
                let stored = self.process.folder.join("data/lake").join(PREFIX);
                output_of(Command::new("cp").arg("-r").arg(stored).arg(&local.warehouse), "");
            }
        }
        local
    }
}
