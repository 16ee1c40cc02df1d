//! One process follows MySQL or MariaDB under writes through what a year brings, in a random order: tables that cannot
//! be mirrored, locks, rewrites, cascades during a copy, failovers and a move.

use std::process::Command;
use std::sync::Mutex;
use std::thread::sleep;
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use crate::mysql_busy_copies::{change_forest, create_forest};
use crate::mysql_table_faults::statement_in;
use crate::support::freshness::{Freshness, HEARTBEAT_TABLE, MAX_HEARTBEAT_AGE, REWRITE_IN_BACKGROUND, now_ms};
use crate::support::{
    Database, Engine, Event, Lake, MySqlSession, Proxy, Reader, RunningInlet, assert_mirrors, assert_never_diverged,
    output_of, seed, tool_path, wait_until,
};

const TABLES: &str = "
    CREATE TABLE orders (id INT AUTO_INCREMENT PRIMARY KEY, n INT); INSERT INTO orders (n) SELECT n FROM tree;
    CREATE TABLE bag (n INT); CREATE TABLE outside (id INT PRIMARY KEY);";
/// The user has a grant on each table, so that a new table can lack one.
const GRANTED: [&str; 7] = ["heartbeat", "orders", "bag", "tree", "outside", "locked", "reserved"];

/// What the background threads share with the test.
struct Shared {
    lake: Lake,
    name: String,
    /// The database that the application writes to. Holding the lock pauses the application.
    target: Mutex<Database>,
    freshness: Freshness,
}

impl Shared {
    fn keep_writing(&self) {
        for round in (0..).take_while(|_| !self.freshness.has_ended()) {
            self.target.lock().unwrap().execute(&format!(
                "UPDATE heartbeat SET at = {}; INSERT INTO orders (n) VALUES (0); UPDATE orders SET n = n + 1 WHERE id = {round};
                 INSERT INTO bag VALUES ({round} % 20); DELETE FROM bag WHERE n = {round} % 50 LIMIT 1; {}",
                now_ms(),
                change_forest(round)
            ));
            sleep(Duration::from_millis(50));
        }
    }
}

struct Year<'a> {
    shared: &'a Shared,
    running: RunningInlet,
    primary: Database,
    replica: Database,
    /// The address in the pipeline's URL, and the one in `--copy-from`.
    addresses: [Proxy; 2],
}

type Incident = fn(&mut Year);

/// Replaces the user's grant on the database with one on each table, whether or not the table exists yet.
fn grant_each_table(database: &Database) {
    let user = &database.name;
    let tables = GRANTED.map(String::from).into_iter().chain(database.tables());
    // MySQL takes a grant on a table that does not exist only together with CREATE.
    let grants = String::from_iter(tables.map(|table| format!("GRANT CREATE, SELECT ON {table} TO {user};")));
    database.execute(&format!("{grants} REVOKE SELECT ON {user}.* FROM {user};"));
}

impl Year<'_> {
    /// Waits until the lake has a heartbeat from after this call, and all tables are current.
    fn wait_until_current(&mut self) {
        let now = now_ms();
        wait_until("the lake is current", || {
            self.running.assert_running();
            let is_current = |table: &serde_json::Value| table["state"] == "current";
            self.shared.freshness.has_heartbeat_after(now)
                && self.shared.lake.status()["tables"].as_array().unwrap().iter().all(is_current)
        });
    }

    fn copies(&self) -> usize {
        let is_copy = |event: &&Event| matches!(event, Event::CopyStarted { .. } | Event::RecopyStarted { .. });
        self.running.log().events().filter(is_copy).count()
    }

    fn rescues(&self) -> usize {
        self.running.log().events().filter(|event| matches!(event, Event::RowsRescued { .. })).count()
    }

    fn move_address(&self, address: usize, database: &Database) {
        self.addresses[address].cut();
        self.addresses[address].lead_to(database.server.port);
        self.addresses[address].restore();
    }

    /// Pauses the application, and makes the database that `succeed` returns the primary, with a new replica.
    fn fail_over(&mut self, succeed: impl FnOnce(&Self) -> Database) {
        let shared = self.shared;
        shared.freshness.set_measuring(false);
        let mut target = shared.target.lock().unwrap();
        self.primary = succeed(self);
        *target = self.primary.on(&self.primary.server);
        drop(target);
        self.replica = self.primary.start_replica();
        self.move_address(1, &self.replica);
        self.move_address(0, &self.primary);
        self.wait_until_current();
        shared.freshness.set_measuring(true);
    }

    fn promote_the_replica(&self) -> Database {
        self.replica.promote_replica();
        self.replica.on(&self.replica.server)
    }

    /// Gives the lake a row that the replica lacks.
    fn write_past_the_replica(&self, id: u32) {
        self.replica.execute("STOP REPLICA IO_THREAD");
        self.primary.execute(&format!("INSERT INTO outside VALUES ({id})"));
        self.shared
            .lake
            .wait_for(&format!("SELECT id FROM {}.outside WHERE id = {id}", self.shared.name), &id.to_string());
    }

    fn a_replica_that_is_behind_catches_up_and_is_promoted(&mut self) {
        let copies = self.copies();
        self.fail_over(|year| {
            year.write_past_the_replica(1);
            year.move_address(0, &year.replica);
            wait_until("inlet waits", || year.shared.lake.status()["trouble"].to_string().contains("not reached"));
            year.replica.execute("START REPLICA");
            year.replica.wait_for_all_of(&year.primary);
            year.promote_the_replica()
        });
        assert_eq!(self.copies(), copies);
    }

    fn a_failover_loses_a_transaction(&mut self) {
        let rescues = self.rescues();
        self.fail_over(|year| {
            year.replica.wait_for_all_of(&year.primary);
            year.write_past_the_replica(2);
            year.promote_the_replica()
        });
        assert!(self.rescues() > rescues);
        let (lake, name) = (&self.shared.lake, &self.shared.name);
        let tags: Vec<String> =
            serde_json::from_value(self.primary.status_in(lake, "outside")["rescue_tags"].clone()).unwrap();
        let lost_row = |table: String| lake.sql(&format!("SELECT id FROM {table} WHERE id = 2"));
        assert!(tags.iter().any(|tag| lost_row(format!("{name}.outside VERSION AS OF '{tag}'")) == "2"));
        assert_eq!(lost_row(format!("{name}.outside")), "");
    }

    fn the_database_moves_to_a_new_server(&mut self) {
        self.fail_over(|year| {
            let mut mysqldump = Command::new(tool_path("mysql/bin/mysqldump"));
            mysqldump.args("--no-defaults --ssl-mode=DISABLED -u root -h 127.0.0.1 --set-gtid-purged=OFF".split(' '));
            mysqldump.args([
                "--skip-column-statistics",
                &format!("--port={}", year.primary.server.port),
                &year.shared.name,
            ]);
            let moved = year.primary.create_on(&year.primary.server.engine.start_node());
            moved.execute(&output_of(&mut mysqldump, ""));
            grant_each_table(&moved);
            moved
        });
    }

    fn new_tables_cannot_be_mirrored_as_they_are(&mut self) {
        let (lake, user) = (&self.shared.lake, &self.shared.name);
        self.primary.execute(&format!(
            "CREATE TABLE reserved (id INT PRIMARY KEY, _VALUE_KIND INT); INSERT INTO reserved VALUES (1, 1);
             GRANT CREATE, INSERT ON unreadable TO {user}; CREATE TABLE unreadable (id INT PRIMARY KEY);
             INSERT INTO unreadable VALUES (1);"
        ));
        let failed = self.primary.wait_for_status(lake, "unreadable", "state", "failed");
        sleep(MAX_HEARTBEAT_AGE + Duration::from_secs(3));
        self.primary.execute(statement_in(&failed));
    }

    fn a_new_table_is_locked(&mut self) {
        self.running.signal("STOP");
        self.primary.execute("CREATE TABLE locked (id INT PRIMARY KEY); INSERT INTO locked VALUES (1);");
        self.replica.wait_for_all_of(&self.primary);
        let lockers =
            [&self.primary, &self.replica].map(|database| MySqlSession::after(database, "LOCK TABLES locked WRITE;"));
        self.running.signal("CONT");
        self.primary.wait_for_status(&self.shared.lake, "locked", "waiting_for", "a lock on the table");
        sleep(MAX_HEARTBEAT_AGE + Duration::from_secs(3));
        drop(lockers);
    }

    fn tables_are_rewritten_and_copied_under_cascades(&mut self) {
        let copies = self.copies();
        self.primary.execute("ALTER TABLE orders ADD kind INT NOT NULL DEFAULT 7; ALTER TABLE tree MODIFY n DOUBLE;");
        wait_until("a copy starts", || self.copies() > copies);
    }
}

fn lives_through_a_year(engine: Engine) {
    let primary = Database::new(engine.start_node());
    create_forest(&primary);
    primary.execute(&format!("{HEARTBEAT_TABLE} {TABLES}"));
    grant_each_table(&primary);
    let replica = primary.start_replica();
    let addresses = [&primary, &replica].map(|database| Proxy::to(database.server.port));
    let [url, replica_url] = addresses.each_ref().map(|address| primary.mysql_url_at(address.port));
    let shared = &Shared {
        lake: Lake::new(),
        name: primary.name.clone(),
        target: Mutex::new(primary.on(&primary.server)),
        freshness: Freshness::default(),
    };
    let flags = ["--copy-from", &replica_url, "--accept-new-server", "--copy-rate", "2000", REWRITE_IN_BACKGROUND];
    let mut year = Year { shared, running: shared.lake.start_sync(&url, &flags), primary, replica, addresses };
    let mut events: [(&str, Incident); 6] = [
        ("a clean failover", |year| year.a_replica_that_is_behind_catches_up_and_is_promoted()),
        ("a lossy failover", |year| year.a_failover_loses_a_transaction()),
        ("a move", |year| year.the_database_moves_to_a_new_server()),
        ("faulty tables", |year| year.new_tables_cannot_be_mirrored_as_they_are()),
        ("a lock", |year| year.a_new_table_is_locked()),
        ("a rewrite and a copy", |year| year.tables_are_rewritten_and_copied_under_cascades()),
    ];
    events.shuffle(&mut StdRng::seed_from_u64(seed()));
    std::thread::scope(|scope| {
        let _end = shared.freshness.end_on_drop();
        scope.spawn(|| shared.keep_writing());
        scope.spawn(|| shared.freshness.keep_watching(&shared.lake, &shared.name));
        year.wait_until_current();
        shared.freshness.set_measuring(true);
        for (name, event) in events {
            event(&mut year);
            year.wait_until_current();
            shared.freshness.assert_stayed_fresh(name);
        }
        shared.lake.verify(&url, &["--copy-from", &replica_url]).assert_success();
    });
    assert_never_diverged(&year.running.stop());
    // The lake has another name for this table's reserved column. `verify` has compared it.
    year.primary.execute("DROP TABLE reserved");
    shared.lake.sync(&url, &[]);
    assert_mirrors(&shared.lake, &year.primary, &[Reader::Inlet]);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn mysql() {
    lives_through_a_year(Engine::MySql);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn mariadb() {
    lives_through_a_year(Engine::MariaDb);
}
