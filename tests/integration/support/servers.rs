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
const MYSQL_SETTINGS: &str = "--bind-address=127.0.0.1 --socket=socket --sync-binlog=0 --innodb-flush-log-at-trx-commit=0 \
    --default-time-zone=+05:45 --max-allowed-packet=1G --ssl-cert=server.crt --ssl-key=server.key --ssl-ca=../ca.pem \
    --character-set-server=utf8mb4";

#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    Postgres,
    MySql,
    MariaDb,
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

/// With `INLET_TEST_OLDEST` set, the servers are of the oldest versions that inlet claims.
fn server_program(engine: &str, name: &str) -> PathBuf {
    tool(&format!(
        "{engine}{}/bin/{name}",
        if std::env::var_os("INLET_TEST_OLDEST").is_some() { "-oldest" } else { "" }
    ))
}

/// Makes certificates for `localhost` and for a client, under the authority in `ca.pem`.
fn certify(folder: &Path) {
    for files in [
        "-subj /CN=authority -keyout ca.key -out ca.pem",
        "-subj /CN=localhost -keyout data/server.key -out data/server.crt -CA ca.pem -CAkey ca.key \
             -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE",
        "-subj /CN=client -keyout client.key -out client.crt -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE",
    ] {
        let request = "req -x509 -newkey rsa:2048 -nodes -days 2".split(' ').chain(files.split_whitespace());
        output_of(as_owner(folder, tool("postgres/bin/openssl")).args(request), "");
    }
}

fn supervise(
    folder: PathBuf,
    signal: &str,
    program: PathBuf,
    configure: impl FnOnce(&mut Command) -> &mut Command,
) -> Process {
    let mut command = as_owner(&folder, "sh");
    command.args(["-c", SUPERVISOR, "sh", signal]).arg(program).stdin(Stdio::piped());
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

    pub fn shared_mariadb() -> Arc<Server> {
        static SERVER: LazyLock<Arc<Server>> = LazyLock::new(|| Server::mariadb(&[]));
        SERVER.clone()
    }

    pub fn postgres(options: &[&str]) -> Arc<Server> {
        let (folder, port) = (new_folder(), free_port());
        let initdb = "-D data -U admin -A trust -E UTF8 --locale=C --no-sync".split(' ');
        output_of(as_owner(&folder, server_program("postgres", "initdb")).args(initdb), "");
        let access = "host all admin 127.0.0.1/32 trust\nhostssl all +certified 127.0.0.1/32 scram-sha-256 clientcert=verify-ca\n\
                      host all all 127.0.0.1/32 scram-sha-256\n";
        std::fs::write(folder.join("data/pg_hba.conf"), access).unwrap();
        certify(&folder);
        // The odd defaults are there to show that inlet depends on none.
        let settings = "-D data -h 127.0.0.1 --unix_socket_directories= --ssl=on --ssl_ca_file=../ca.pem --fsync=off --max_replication_slots=200 \
                        --max_wal_senders=30 --timezone=Asia/Kathmandu --datestyle=SQL,DMY --bytea_output=escape";
        let process = supervise(folder, "QUIT", server_program("postgres", "postgres"), |command| {
            command.args(settings.split_whitespace()).args(["-p", &port.to_string()]).args(options)
        });
        let server = Self::ready(Engine::Postgres, port, process);
        server.execute("CREATE ROLE certified");
        server
    }

    pub fn mysql(options: &[&str]) -> Arc<Server> {
        let (folder, port) = (new_folder(), free_port());
        let first = ["--no-defaults".to_owned(), format!("--datadir={}/data", folder.display())];
        output_of(as_owner(&folder, server_program("mysql", "mysqld")).args(&first).arg("--initialize-insecure"), "");
        certify(&folder);

        let process = supervise(folder, "KILL", server_program("mysql", "mysqld"), |command| {
            command
                .args(first)
                .args(MYSQL_SETTINGS.split_whitespace())
                .args(["--mysqlx=OFF", "--secure-file-priv=NULL"]);
            command.arg(format!("--port={port}")).args(options)
        });
        Self::ready(Engine::MySql, port, process)
    }

    pub fn mariadb(options: &[&str]) -> Arc<Server> {
        let (folder, port, program) = (new_folder(), free_port(), tool("mariadb/usr/sbin/mariadbd"));
        let (base, data) = (tool("mariadb/usr"), folder.join("data"));
        let first = [
            "--no-defaults".to_owned(),
            format!("--basedir={}", base.display()),
            format!("--datadir={}", data.display()),
        ];
        let libraries = [("LD_LIBRARY_PATH", tool("mariadb/libraries"))];
        // What mariadb-install-db does, which itself needs more packages. Debian has moved and renamed these scripts.
        let script = |name: &str| {
            let read =
                |brand| std::fs::read_to_string(base.join(format!("share/{brand}/{brand}_system_tables{name}.sql")));
            read("mysql").or_else(|_| read("mariadb")).unwrap()
        };
        let setup = format!(
            "CREATE DATABASE mysql;\nUSE mysql;\nSET @auth_root_socket = NULL;\n{}{}",
            script(""),
            script("_data")
        );
        output_of(as_owner(&folder, "mkdir").arg("data"), "");
        output_of(as_owner(&folder, &program).args(&first).arg("--bootstrap").envs(libraries.clone()), &setup);
        certify(&folder);
        let process = supervise(folder, "KILL", program, |command| {
            command
                .args(first)
                .args(MYSQL_SETTINGS.split_whitespace())
                .args(["--log-bin=binlog", "--binlog-format=ROW"]);
            command.envs(libraries).arg(format!("--port={port}")).args(options)
        });
        Self::ready(Engine::MariaDb, port, process)
    }

    /// As an administrator, in no test's database.
    pub fn execute(&self, sql: &str) -> String {
        output_of(&mut self.client(None), sql)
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
            Engine::MySql | Engine::MariaDb => {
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
    let process = supervise(folder, "KILL", tool("minio/bin/minio"), |command| {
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
