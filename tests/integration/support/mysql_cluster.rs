//! Replicas of MySQL and MariaDB, failovers, and sessions that hold locks.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;

use super::{Database, Engine, Lake, PASSWORD, Server, wait_until};

impl Engine {
    /// Starts a server with GTIDs and an id of its own, which logs what it replicates.
    pub fn start_node(self) -> Arc<Server> {
        static LAST_ID: AtomicU32 = AtomicU32::new(10);
        let id = format!("--server-id={}", LAST_ID.fetch_add(1, Ordering::Relaxed));
        match self {
            Engine::MariaDb => Server::mariadb(&[&id, "--log-slave-updates", "--plugin-load-add=metadata_lock_info"]),
            _ => Server::mysql(&[&id, "--gtid-mode=ON", "--enforce-gtid-consistency"]),
        }
    }
}

impl Database {
    /// This database on a new replica of its server, once the replica has caught up.
    pub fn start_replica(&self) -> Database {
        let (replica, port) = (self.on(&self.server.engine.start_node()), self.server.port);
        replica.server.execute(&match self.server.engine {
            Engine::MariaDb => format!(
                "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {port}, MASTER_USER = 'root',
                 MASTER_USE_GTID = slave_pos; START REPLICA;"
            ),
            _ => format!(
                "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {port}, SOURCE_USER = 'root',
                 SOURCE_SSL = 1, SOURCE_AUTO_POSITION = 1; START REPLICA;"
            ),
        });
        replica.wait_for_all_of(self);
        replica
    }

    /// Waits until this replica has applied all that `source` has now.
    pub fn wait_for_all_of(&self, source: &Database) {
        let (position, wait) = match self.server.engine {
            Engine::MariaDb => ("gtid_binlog_pos", "MASTER_GTID_WAIT"),
            _ => ("gtid_executed", "WAIT_FOR_EXECUTED_GTID_SET"),
        };
        let position = source.server.execute(&format!("SELECT @@global.{position}"));
        assert_eq!(self.server.execute(&format!("SELECT {wait}('{}', 170)", position.trim())).trim(), "0");
    }

    pub fn promote_replica(&self) {
        self.server.execute("STOP REPLICA; RESET REPLICA ALL; SET GLOBAL read_only = OFF;");
    }

    /// The URL of this MySQL database at another port of loopback, such as that of a proxy.
    pub fn mysql_url_at(&self, port: u16) -> String {
        format!("mysql://{0}:{PASSWORD}@127.0.0.1:{port}/{0}", self.name)
    }

    /// What `status` says of one of this database's tables, or null.
    pub fn status_in(&self, lake: &Lake, table: &str) -> Value {
        let tables = lake.status()["tables"].as_array().cloned().unwrap_or_default();
        tables.into_iter().find(|entry| entry["name"] == self.lake_table(table)).unwrap_or_default()
    }

    /// Waits until what `status` says of the table has this `value` as its `member`, and returns all that it says.
    #[track_caller]
    pub fn wait_for_status(&self, lake: &Lake, table: &str, member: &str, value: &str) -> Value {
        let mut status = Value::Null;
        wait_until(&format!("the {member} of {table} is {value}"), || {
            status = self.status_in(lake, table);
            status[member] == value
        });
        status
    }
}

/// An administrator's session, which keeps its locks and its transaction until it is dropped.
pub struct MySqlSession {
    client: Child,
    pub id: String,
}

impl MySqlSession {
    /// Returns once the statements have run.
    pub fn after(database: &Database, sql: &str) -> Self {
        let mut command = database.server.client(Some(&database.name));
        let mut client = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        writeln!(client.stdin.as_ref().unwrap(), "{sql} SELECT CONCAT('session ', CONNECTION_ID());").unwrap();
        let mut lines = BufReader::new(client.stdout.as_mut().unwrap()).lines();
        let id = lines.find_map(|line| line.unwrap().strip_prefix("session ").map(String::from)).unwrap();
        Self { client, id }
    }

    /// Starts a statement, and does not wait for it.
    pub fn start(&self, sql: &str) {
        writeln!(self.client.stdin.as_ref().unwrap(), "{sql}").unwrap();
    }
}

impl Drop for MySqlSession {
    fn drop(&mut self) {
        self.client.kill().unwrap();
        self.client.wait().unwrap();
    }
}
