//! Real database servers, and MinIO, on free loopback ports.

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock, OnceLock};

use super::processes::{Process, command_as_owner, create_certificates, new_folder, server_program, supervise};
use super::{PASSWORD, free_port, output_of, run_with_input, tool_path, wait_until};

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
    pub process: Process,
}

impl Server {
    pub fn shared_postgres() -> Arc<Server> {
        static SERVER: LazyLock<Arc<Server>> = LazyLock::new(|| Server::postgres(&["--wal_level=logical"]));
        SERVER.clone()
    }

    /// A server with MySQL's default settings, so GTIDs are off.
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
        let program = server_program("postgres", "postgres");
        let server = Self::start_postgres(new_postgres_folder(&program, &[]), program, options);
        server.execute("CREATE ROLE certified");
        server
    }

    /// Starts the server whose data is in the subfolder `data` of `folder`.
    pub(super) fn start_postgres(folder: PathBuf, program: PathBuf, options: &[&str]) -> Arc<Server> {
        create_certificates(&folder);
        // The unusual time zone and output formats show that inlet does not depend on the server's defaults.
        let settings = "-D data -h 127.0.0.1 --unix_socket_directories= --ssl=on --ssl_ca_file=../ca.pem --fsync=off --max_replication_slots=1000 \
                        --max_wal_senders=30 --timezone=Asia/Kathmandu --datestyle=SQL,DMY --bytea_output=escape";
        let port = free_port();
        let process = supervise(folder, "QUIT", program, |command| {
            command.args(settings.split_whitespace()).args(["-p", &port.to_string()]).args(options)
        });
        Self::ready(Engine::Postgres, port, process)
    }

    pub fn mysql(options: &[&str]) -> Arc<Server> {
        let base_options = |folder: &Path| {
            ["--no-defaults".to_owned(), format!("--datadir={}/data", folder.display()), tmpdir_option(folder)]
        };
        // The data folder is initialized once and then copied, which is much faster. The process exists only so that
        // the folder is removed at the end.
        static INITIALIZED: OnceLock<Process> = OnceLock::new();
        let initialized = INITIALIZED.get_or_init(|| {
            let folder = new_folder();
            let mut mysqld = command_as_owner(&folder, server_program("mysql", "mysqld"));
            output_of(mysqld.args(base_options(&folder)).arg("--initialize-insecure"), "");
            // This file holds the server's UUID, which the copies must not share.
            std::fs::remove_file(folder.join("data/auto.cnf")).unwrap();
            supervise(folder, "KILL", "sleep".into(), |command| command.arg("infinity"))
        });
        let (folder, port) = (new_folder(), free_port());
        output_of(command_as_owner(&folder, "cp").arg("-a").arg(initialized.folder.join("data")).arg("."), "");
        create_certificates(&folder);

        let base_options = base_options(&folder);
        let process = supervise(folder, "KILL", server_program("mysql", "mysqld"), |command| {
            command
                .args(base_options)
                .args(MYSQL_SETTINGS.split_whitespace())
                .args(["--mysqlx=OFF", "--secure-file-priv=NULL"]);
            command.arg(format!("--port={port}")).args(options)
        });
        Self::ready(Engine::MySql, port, process)
    }

    pub fn mariadb(options: &[&str]) -> Arc<Server> {
        let (folder, port, program) = (new_folder(), free_port(), tool_path("mariadb/usr/sbin/mariadbd"));
        let (base, data) = (tool_path("mariadb/usr"), folder.join("data"));
        let base_options = [
            "--no-defaults".to_owned(),
            format!("--basedir={}", base.display()),
            format!("--datadir={}", data.display()),
            tmpdir_option(&folder),
        ];
        let libraries = [("LD_LIBRARY_PATH", tool_path("mariadb/libraries"))];
        // This does the work of mariadb-install-db, which would need more packages. Debian has moved and renamed these
        // scripts.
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
        output_of(command_as_owner(&folder, "mkdir").arg("data"), "");
        output_of(
            command_as_owner(&folder, &program).args(&base_options).arg("--bootstrap").envs(libraries.clone()),
            &setup,
        );
        create_certificates(&folder);
        let process = supervise(folder, "KILL", program, |command| {
            command
                .args(base_options)
                .args(MYSQL_SETTINGS.split_whitespace())
                .args(["--log-bin=binlog", "--binlog-format=ROW"]);
            command.envs(libraries).arg(format!("--port={port}")).args(options)
        });
        Self::ready(Engine::MariaDb, port, process)
    }

    /// Runs SQL as an administrator, outside any test's database.
    pub fn execute(&self, sql: &str) -> String {
        output_of(&mut self.client(None), sql)
    }

    /// Runs the real pt-online-schema-change to its end, as an administrator. Only the slow tier has the tool.
    #[track_caller]
    pub fn alter_online(&self, database: &str, table: &str, alteration: &str, options: &[&str]) {
        // Debian names these folders after the architecture, and after Perl's version.
        let folders =
            |parent: PathBuf| std::fs::read_dir(parent).into_iter().flatten().map(|entry| entry.unwrap().path());
        let native = folders(tool_path("percona/usr/lib")).find(|folder| folder.join("perl5").exists());
        let native = native.expect("run scripts/fetch-tools --slow");
        let modules = folders(native.join("perl5")).chain([tool_path("percona/usr/share/perl5")]);
        let mut perl = Command::new("perl");
        perl.env("PERL5LIB", std::env::join_paths(modules).unwrap())
            .env("LD_LIBRARY_PATH", tool_path("percona/libraries"))
            .env("MARIADB_PLUGIN_DIR", native.join("libmariadb3/plugin"))
            .arg(tool_path("percona/usr/bin/pt-online-schema-change"))
            // With these two options, the tool connects only to this server.
            .args(["--no-version-check", "--recursion-method=none"])
            .args(["--execute", "--alter", alteration])
            .args(options)
            .arg(format!("h=127.0.0.1,P={},u=root,D={database},t={table}", self.port));
        output_of(&mut perl, "");
    }

    fn ready(engine: Engine, port: u16, process: Process) -> Arc<Server> {
        let server = Server { engine, port, process };
        server.await_ready();
        Arc::new(server)
    }

    pub fn await_ready(&self) {
        wait_until("the server is up", || run_with_input(&mut self.client(None), "SELECT 1;").status.success());
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.process.folder.join(name)
    }

    /// The server's own client, as an administrator. It prints bare rows, and stops at the first error.
    pub fn client(&self, database: Option<&str>) -> Command {
        let (program, arguments, default) = match self.engine {
            Engine::Postgres => ("postgres/bin/psql", "-XAtq -v ON_ERROR_STOP=1 -U admin -h 127.0.0.1", "postgres"),
            Engine::MySql | Engine::MariaDb => (
                "mysql/bin/mysql",
                "--no-defaults -BNrn --default-character-set=utf8mb4 --ssl-mode=DISABLED -u root -h 127.0.0.1",
                "mysql",
            ),
        };
        let mut client = Command::new(tool_path(program));
        client.args(arguments.split(' ')).arg(format!("--port={}", self.port)).arg(database.unwrap_or(default));
        client.env("PGCLIENTENCODING", "UTF8").env("PGSSLMODE", "disable").env("PGGSSENCMODE", "disable");
        client
    }
}

/// Returns a new folder with an empty cluster in `data`. `program` is the path of the server that is to run it.
pub(super) fn new_postgres_folder(program: &Path, initdb_options: &[&str]) -> PathBuf {
    let (folder, initdb) = (new_folder(), "-D data -U admin -A trust -E UTF8 --locale=C --no-sync".split(' '));
    output_of(command_as_owner(&folder, program.with_file_name("initdb")).args(initdb).args(initdb_options), "");
    let access = "local all admin trust\nhost all,replication admin 127.0.0.1/32 trust\n\
                  hostssl all +certified 127.0.0.1/32 scram-sha-256 clientcert=verify-ca\n\
                  host all all 127.0.0.1/32 scram-sha-256\n";
    std::fs::write(folder.join("data/pg_hba.conf"), access).unwrap();
    folder
}

/// A MySQL or MariaDB server that starts deletes the temporary tables in its `tmpdir`, also those of other servers.
fn tmpdir_option(folder: &Path) -> String {
    format!("--tmpdir={}", folder.display())
}

/// Starts MinIO. Returns the process, and the environment variables that give access to its bucket `lake`.
pub fn start_minio() -> (Process, Vec<(&'static str, String)>) {
    let (folder, address) = (new_folder(), format!("127.0.0.1:{}", free_port()));
    output_of(command_as_owner(&folder, "mkdir").args(["-p", "data/lake"]), "");
    let process = supervise(folder, "KILL", tool_path("minio/bin/minio"), |command| {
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
