//! Standbys of Postgres, failovers, dumps and upgrades, all made with the server's own programs.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::Arc;

use super::processes::{command_as_owner, new_folder};
use super::servers::new_postgres_folder;
use super::{Database, Lake, PASSWORD, Server, output_of, run_with_input, tool_path, wait_until};

const LOGICAL: &str = "--wal_level=logical";

impl Server {
    /// A server of its own for one test, of Postgres 17 whatever `INLET_TEST_SERVERS` says.
    pub fn postgres_17() -> Arc<Server> {
        let program = tool_path("postgres/bin/postgres");
        let server = Self::start_postgres(new_postgres_folder(&program, &[]), program, &[LOGICAL]);
        server.execute("CREATE ROLE certified");
        server
    }

    /// The path of one of the programs of this server's version.
    fn program(&self, name: &str) -> PathBuf {
        let is_17 = std::fs::read_to_string(self.file("data/PG_VERSION")).unwrap().trim() == "17";
        tool_path(if is_17 { "postgres/bin" } else { "postgres-newest/bin" }).join(name)
    }

    fn client_program(&self, name: &str, folder: &Path) -> Command {
        let mut command = command_as_owner(folder, self.program(name));
        command.args(["-h", "127.0.0.1", "-U", "admin", "-p", &self.port.to_string()]);
        command.env("PGSSLMODE", "disable").env("PGGSSENCMODE", "disable");
        command
    }

    /// Changes a setting, and waits until new sessions have it.
    pub fn configure(&self, name: &str, value: &str) {
        self.execute(&format!("ALTER SYSTEM SET {name} = '{value}';\nSELECT pg_reload_conf()"));
        wait_until("the setting holds", || self.execute(&format!("SHOW {name}")).trim() == value);
    }

    /// Starts a standby, which streams through the slot `standby` and synchronizes the failover slots.
    pub fn standby(&self) -> Arc<Server> {
        let folder = new_folder();
        let options = "-D data -R -C -S standby --checkpoint=fast --no-sync -d dbname=postgres".split(' ');
        output_of(self.client_program("pg_basebackup", &folder).args(options), "");
        let settings = [LOGICAL, "--hot_standby_feedback=on", "--sync_replication_slots=on"];
        Self::start_postgres(folder, self.program("postgres"), &settings)
    }

    /// Waits until this standby shows everything that `primary` has committed.
    pub fn catch_up_with(&self, primary: &Server) {
        let end = primary.execute("SELECT pg_logical_emit_message(true, 'test', '')");
        let has_replayed = format!("SELECT pg_last_wal_replay_lsn() >= '{}'", end.trim());
        wait_until("the standby catches up", || self.execute(&has_replayed).trim() == "t");
    }

    /// Waits until this standby would keep the pipeline's slot in a promotion. The slot has to advance a few times for
    /// that, so the pipeline must be running.
    pub fn wait_for_synchronized_slot(&self, primary: &Server) {
        wait_until("the standby keeps the slot", || {
            primary.execute("SELECT pg_current_xact_id();\nSELECT pg_log_standby_snapshot()");
            self.execute("SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary").trim() == "1"
        });
    }

    /// Makes this standby miss everything that its primary writes from now on.
    pub fn stop_receiving(&self) {
        self.configure("primary_conninfo", "");
        wait_until("the standby is cut off", || {
            self.execute("SELECT count(*) FROM pg_stat_wal_receiver").trim() == "0"
        });
    }

    pub fn promote(&self) {
        assert_eq!(self.execute("SELECT pg_promote()").trim(), "t");
    }

    /// Stops the server in one of `pg_ctl`'s modes. `immediate` is like a crash.
    pub fn shut_down(&self, mode: &str) {
        let mut pg_ctl = command_as_owner(&self.process.folder, self.program("pg_ctl"));
        output_of(pg_ctl.args(["stop", "-D", "data", "-m", mode]), "");
    }

    /// Starts this former primary, which was shut down cleanly, as a standby of `primary`.
    pub fn return_as_standby_of(&self, primary: &Server) {
        let address = format!("primary_conninfo = 'host=127.0.0.1 port={} user=admin'", primary.port);
        self.process.restart(&format!("touch data/standby.signal && echo \"{address}\" >> data/postgresql.auto.conf"));
        self.await_ready();
    }

    /// Runs `pg_upgrade` on this server, which must be shut down, and starts the new one. `tools` names the folder of
    /// the new version, which may be the same as the old.
    pub fn upgraded_to(&self, tools: &str) -> Arc<Server> {
        let program = tool_path(tools).join("bin/postgres");
        // The clusters must agree on checksums, which version 18 turns on by default.
        let folder = new_postgres_folder(&program, if tools == "postgres" { &[] } else { &["--no-data-checksums"] });
        let mut upgrade = command_as_owner(&folder, program.with_file_name("pg_upgrade"));
        upgrade.args(["-U", "admin", "--no-sync", "-D", "data", "-o", LOGICAL, "-O", LOGICAL]);
        upgrade.arg("-d").arg(self.file("data")).arg("-b").arg(self.program(""));
        let output = run_with_input(&mut upgrade, "");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        Self::start_postgres(folder, program, &[LOGICAL])
    }
}

impl Database {
    /// This database on a standby or a successor of its server.
    pub fn on(&self, server: &Arc<Server>) -> Self {
        Self { server: server.clone(), name: self.name.clone() }
    }

    /// The database's URL with these ports of loopback as its hosts.
    pub fn url_with_ports(&self, ports: &[u16]) -> String {
        let hosts = Vec::from_iter(ports.iter().map(|port| format!("127.0.0.1:{port}"))).join(",");
        format!("postgres://{0}:{PASSWORD}@{hosts}/{0}", self.name)
    }

    /// Runs `pg_dump`, and returns the path of its archive.
    pub fn dump(&self) -> PathBuf {
        let archive = self.server.file("dump");
        let mut pg_dump = self.server.client_program("pg_dump", &self.server.process.folder);
        output_of(pg_dump.args(["--format=custom", &self.name, "-f"]).arg(&archive), "");
        archive
    }

    /// Runs `pg_restore` into this database.
    pub fn restore(&self, archive: &Path, options: &[&str]) -> Output {
        let mut pg_restore = self.server.client_program("pg_restore", &self.server.process.folder);
        run_with_input(pg_restore.args(["-d", &self.name]).args(options).arg(archive), "")
    }
}

impl Lake {
    /// What `status` says of a table in the schema `public`, or null.
    pub fn public_table(&self, name: &str) -> serde_json::Value {
        let (status, name) = (self.status(), format!("public.{name}"));
        status["tables"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|table| table["name"] == name)
            .cloned()
            .unwrap_or_default()
    }

    /// Waits until `status` gives a table in the schema `public` this state, and returns what it says of the table.
    #[track_caller]
    pub fn wait_for_public_table(&self, name: &str, state: &str) -> serde_json::Value {
        let mut table = serde_json::Value::Null;
        wait_until(&format!("{name} is {state}"), || {
            table = self.public_table(name);
            table["state"] == state
        });
        table
    }
}
