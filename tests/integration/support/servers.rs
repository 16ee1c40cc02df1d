//! Real servers on free loopback ports. Each ends, and its files go, when its handle or the test process does.

use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, LazyLock};

use super::{PASSWORD, output_of, run_with_input, tool, wait_until};

/// Runs a server until stdin closes, which even a killed test process brings about.
const SUPERVISOR: &str = r#"signal=$1; shift; "$@" >log 2>&1 & read -r _; kill "-$signal" $!; wait; rm -rf "$PWD""#;
const NOBODY: u32 = 65534;

#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    Postgres,
    MySql,
}

pub struct Server {
    pub engine: Engine,
    pub port: u16,
    process: Process,
}

pub struct Process {
    pub folder: PathBuf,
    supervisor: Child,
}

impl Drop for Process {
    fn drop(&mut self) {
        self.supervisor.wait().unwrap();
    }
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn new_folder() -> PathBuf {
    let folder = tempfile::Builder::new().prefix("inlet-server-").tempdir().unwrap().keep();
    // Postgres refuses to run as root.
    if folder.metadata().unwrap().uid() == 0 {
        chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
    }
    folder
}

fn as_owner(folder: &Path, program: impl AsRef<std::ffi::OsStr>) -> Command {
    let (mut command, owner) = (Command::new(program), folder.metadata().unwrap());
    command.current_dir(folder).env("HOME", folder).uid(owner.uid()).gid(owner.gid());
    command
}

/// Makes a certificate for `localhost`, under the authority in `ca.pem`.
fn certify(folder: &Path) {
    for files in [
        "-subj /CN=authority -keyout ca.key -out ca.pem",
        "-subj /CN=localhost -keyout data/server.key -out data/server.crt -CA ca.pem -CAkey ca.key \
             -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE",
    ] {
        let request = "req -x509 -newkey rsa:2048 -nodes -days 2".split(' ').chain(files.split_whitespace());
        output_of(as_owner(folder, tool("postgres/bin/openssl")).args(request), "");
    }
}

fn supervise(
    folder: PathBuf,
    signal: &str,
    program: &str,
    configure: impl FnOnce(&mut Command) -> &mut Command,
) -> Process {
    let mut command = as_owner(&folder, "sh");
    command.args(["-c", SUPERVISOR, "sh", signal]).arg(tool(program)).stdin(Stdio::piped());
    Process { supervisor: configure(&mut command).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(), folder }
}

impl Server {
    pub fn shared_postgres() -> Arc<Server> {
        static SERVER: LazyLock<Arc<Server>> = LazyLock::new(|| Server::postgres(&["--wal_level=logical"]));
        SERVER.clone()
    }

    /// With MySQL's default settings, which have no GTIDs.
    pub fn shared_mysql() -> Arc<Server> {
        static SERVER: LazyLock<Arc<Server>> = LazyLock::new(|| Server::mysql(&[]));
        SERVER.clone()
    }

    pub fn shared_mysql_with_gtids() -> Arc<Server> {
        static SERVER: LazyLock<Arc<Server>> =
            LazyLock::new(|| Server::mysql(&["--gtid-mode=ON", "--enforce-gtid-consistency"]));
        SERVER.clone()
    }

    pub fn postgres(options: &[&str]) -> Arc<Server> {
        let (folder, port) = (new_folder(), free_port());
        let initdb = "-D data -U admin -A trust -E UTF8 --locale=C --no-sync".split(' ');
        output_of(as_owner(&folder, tool("postgres/bin/initdb")).args(initdb), "");
        let access = "host all admin 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n";
        std::fs::write(folder.join("data/pg_hba.conf"), access).unwrap();
        certify(&folder);
        // The odd defaults are there to show that inlet depends on none.
        let settings = "-D data -h 127.0.0.1 --unix_socket_directories= --ssl=on --fsync=off --max_replication_slots=200 \
                        --max_wal_senders=30 --timezone=Asia/Kathmandu --datestyle=SQL,DMY --bytea_output=escape";
        let process = supervise(folder, "QUIT", "postgres/bin/postgres", |command| {
            command.args(settings.split_whitespace()).args(["-p", &port.to_string()]).args(options)
        });
        Self::ready(Engine::Postgres, port, process)
    }

    pub fn mysql(options: &[&str]) -> Arc<Server> {
        let (folder, port) = (new_folder(), free_port());
        let first = ["--no-defaults".to_owned(), format!("--datadir={}/data", folder.display())];
        output_of(as_owner(&folder, tool("mysql/bin/mysqld")).args(&first).arg("--initialize-insecure"), "");
        certify(&folder);
        let settings = "--bind-address=127.0.0.1 --socket=socket --mysqlx=OFF --secure-file-priv=NULL --sync-binlog=0 \
                        --innodb-flush-log-at-trx-commit=0 --default-time-zone=+05:45 --max-allowed-packet=1G \
                        --ssl-cert=server.crt --ssl-key=server.key --character-set-server=utf8mb4";
        let process = supervise(folder, "KILL", "mysql/bin/mysqld", |command| {
            command.args(first).args(settings.split_whitespace()).arg(format!("--port={port}")).args(options)
        });
        Self::ready(Engine::MySql, port, process)
    }

    fn ready(engine: Engine, port: u16, process: Process) -> Arc<Server> {
        let server = Server { engine, port, process };
        wait_until("the server is up", || run_with_input(&mut server.client(None), "SELECT 1;").status.success());
        Arc::new(server)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.process.folder.join(name)
    }

    /// The server's own client, as an administrator. It prints bare rows, and stops at the first error.
    pub fn client(&self, database: Option<&str>) -> Command {
        let (program, arguments, default) = match self.engine {
            Engine::Postgres => ("postgres/bin/psql", "-XAtq -v ON_ERROR_STOP=1 -U admin -h 127.0.0.1", "postgres"),
            Engine::MySql => {
                ("mysql/bin/mysql", "--no-defaults -BNrn --default-character-set=utf8mb4 -u root -h 127.0.0.1", "mysql")
            }
        };
        let mut client = Command::new(tool(program));
        client.args(arguments.split(' ')).arg(format!("--port={}", self.port)).arg(database.unwrap_or(default));
        client.env("PGCLIENTENCODING", "UTF8");
        client
    }
}

/// Returns the process, and the environment that reaches its bucket `lake`.
pub fn start_minio() -> (Process, Vec<(&'static str, String)>) {
    let (folder, address) = (new_folder(), format!("127.0.0.1:{}", free_port()));
    output_of(as_owner(&folder, "mkdir").args(["-p", "data/lake"]), "");
    let process = supervise(folder, "KILL", "minio/bin/minio", |command| {
        command.args(["server", "data", "--address", &address]).env("MINIO_ROOT_USER", "tester");
        command.env("MINIO_ROOT_PASSWORD", PASSWORD).env("MINIO_UPDATE", "off").env("MINIO_BROWSER", "off")
    });
    wait_until("MinIO is up", || TcpStream::connect(&address).is_ok());
    let environment = vec![
        ("AWS_ENDPOINT_URL", format!("http://{address}")),
        ("AWS_ACCESS_KEY_ID", "tester".into()),
        ("AWS_SECRET_ACCESS_KEY", PASSWORD.into()),
        ("AWS_REGION", "us-east-1".into()),
    ];
    (process, environment)
}
