//! An application's connection to Postgres, which can keep a transaction open.

use tokio_postgres::{Client, Config, NoTls};

use super::{Database, block_on, wait_until};

/// inlet releases a lock within a second when another session waits for it. A debug build, on a machine that runs many
/// tests at once, is allowed more time.
const LOCK_TIMEOUT: &str = if cfg!(debug_assertions) { "8s" } else { "1s" };

pub struct Session(Client);

impl Session {
    /// Logs in as the owner of the database. A statement fails if it waits long for a lock.
    pub fn open(database: &Database) -> Self {
        let mut config = Config::new();
        config.host("127.0.0.1").port(database.server.port).user("admin").dbname(&database.name);
        let session = Self(block_on(async {
            let (client, driver) = config.connect(NoTls).await.unwrap();
            tokio::spawn(driver);
            client
        }));
        session.execute(&format!("SET lock_timeout = '{LOCK_TIMEOUT}'; SET SESSION AUTHORIZATION {}", database.name));
        session
    }

    #[track_caller]
    pub fn execute(&self, sql: &str) {
        if let Err(error) = block_on(self.0.batch_execute(sql)) {
            panic!("{sql}: {error:?}");
        }
    }

    /// Waits until a statement of inlet's that contains the text `statement` is blocked by one of this session's locks.
    #[track_caller]
    pub fn wait_until_it_blocks(&self, database: &Database, statement: &str) {
        let pid: i32 = block_on(self.0.query_one("SELECT pg_backend_pid()", &[])).unwrap().get(0);
        let blocked = format!(
            "SELECT count(*) FROM pg_stat_activity
             WHERE application_name = 'inlet' AND {pid} = ANY (pg_blocking_pids(pid)) AND query LIKE '%{statement}%'"
        );
        wait_until(&format!("inlet waits in `{statement}`"), || database.execute_as_admin(&blocked) != "0");
    }
}
