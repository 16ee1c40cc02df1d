//! One process follows Postgres under writes through what a year brings, in a random order: tables that cannot be
//! mirrored, locks, failovers, a restore and an upgrade.

use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use crate::postgres_table_faults::statements_in;
use crate::support::freshness::{Freshness, HEARTBEAT_TABLE, MAX_HEARTBEAT_AGE, REWRITE_IN_BACKGROUND, now_ms};
use crate::support::{
    Database, Event, Lake, Proxy, Reader, RunningInlet, Server, Session, assert_mirrors, assert_never_diverged,
    run_with_input, seed, wait_until,
};

const TABLES: &str = "
    CREATE TABLE orders (id SERIAL PRIMARY KEY, n INT); INSERT INTO orders (n) SELECT generate_series(1, 20000);
    CREATE TABLE bag (n INT); ALTER TABLE bag REPLICA IDENTITY FULL;";
const WRITES: &str = "
    UPDATE heartbeat SET at = extract(epoch FROM clock_timestamp()) * 1000;
    INSERT INTO orders (n) VALUES (0); UPDATE orders SET n = n + 1 WHERE id = (SELECT (random() * 20000)::int);
    INSERT INTO bag SELECT random() * 20; DELETE FROM bag WHERE n = (SELECT (random() * 200)::int);
    SELECT pg_sleep(0.02);";

/// What the background threads share with the test.
struct Shared {
    lake: Lake,
    /// The database that the application writes to. Holding the lock pauses the application.
    target: Mutex<Database>,
    freshness: Freshness,
}

impl Shared {
    fn keep_writing(&self) {
        while !self.freshness.has_ended() {
            let target = self.target.lock().unwrap();
            // The writes fail while the server is down or is a standby.
            run_with_input(&mut target.server.client(Some(&target.name)), &WRITES.repeat(5));
            drop(target);
            sleep(Duration::from_millis(20));
        }
    }
}

struct Year<'a> {
    shared: &'a Shared,
    running: RunningInlet,
    primary: Database,
    standby: Arc<Server>,
    /// The address in the pipeline's URL, and the one in `--copy-from`.
    addresses: [Proxy; 2],
}

type Incident = fn(&mut Year);

impl Year<'_> {
    fn wait_for_new_heartbeat(&mut self) {
        let now = now_ms();
        wait_until("the lake has a new heartbeat", || {
            self.running.assert_running();
            self.shared.freshness.has_heartbeat_after(now)
        });
    }

    fn wait_until_all_tables_are_copied(&self) {
        wait_until("no table is being copied", || {
            let status = self.shared.lake.status();
            let is_copied = |table: &serde_json::Value| !table["state"].to_string().contains("copying");
            status["tables"].as_array().unwrap().iter().all(is_copied)
        });
    }

    /// How many copies have begun, apart from those of polled tables.
    fn copies(&self) -> usize {
        let is_copy =
            |event: &&Event| matches!(event, Event::CopyStarted { .. } | Event::RecopyStarted { routine: false, .. });
        self.running.log().events().filter(is_copy).count()
    }

    /// Makes `server` the primary that the application writes to, and gives it a standby.
    fn move_to(&mut self, server: &Arc<Server>) {
        self.standby = server.standby();
        server.configure("synchronized_standby_slots", "standby");
        self.primary = self.primary.on(server);
        self.addresses[1].lead_to(self.standby.port);
        self.addresses[0].lead_to(server.port);
        *self.shared.target.lock().unwrap() = self.primary.on(server);
        self.wait_for_new_heartbeat();
        self.shared.freshness.set_measuring(true);
    }

    fn crash_and_promote(&mut self) {
        self.shared.freshness.set_measuring(false);
        self.addresses[0].lead_to(self.standby.port);
        self.primary.server.shut_down("immediate");
        sleep(Duration::from_secs(3));
        self.standby.promote();
        self.move_to(&self.standby.clone());
    }

    fn fail_over(&mut self) {
        self.standby.wait_for_synchronized_slot(&self.primary.server);
        let copies = self.copies();
        self.crash_and_promote();
        assert_eq!(self.copies(), copies, "a failover with a synchronized slot has cost a copy");
    }

    fn fail_over_with_lost_transactions(&mut self) {
        self.standby.wait_for_synchronized_slot(&self.primary.server);
        self.primary.server.configure("synchronized_standby_slots", "");
        self.standby.stop_receiving();
        self.primary.execute("INSERT INTO orders VALUES (-1, 0)");
        self.shared.lake.wait_for("SELECT count(*) FROM public.orders WHERE id = -1", "1");
        self.crash_and_promote();
        self.shared.lake.wait_for("SELECT count(*) FROM public.orders WHERE id = -1", "0");
    }

    fn restore_a_dump(&mut self) {
        let archive = self.primary.dump();
        self.wait_for_new_heartbeat();
        let _application_is_paused = self.shared.target.lock().unwrap();
        let output = self.primary.restore(&archive, &["--clean"]);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    fn upgrade(&mut self) {
        self.shared.freshness.set_measuring(false);
        self.addresses[0].cut();
        // pg_upgrade refuses a slot that has changes left to send.
        let drop_slot =
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE failover AND NOT active";
        wait_until("the slot is dropped", || {
            self.primary.execute_as_admin(drop_slot);
            self.primary.slots().is_empty()
        });
        self.primary.server.shut_down("fast");
        let upgraded = self.primary.server.upgraded_to("postgres-newest");
        self.addresses[0].restore();
        self.move_to(&upgraded);
    }

    fn create_unusual_tables(&mut self) {
        let lake = &self.shared.lake;
        self.primary.execute(
            r#"CREATE UNLOGGED TABLE quick (id INT PRIMARY KEY); INSERT INTO quick VALUES (1); CREATE TABLE hollow ();
               CREATE TABLE reserved (id INT PRIMARY KEY, "_VALUE_KIND" INT); INSERT INTO reserved VALUES (1, 1)"#,
        );
        lake.wait_for_public_table("hollow", "skipped");
        lake.wait_for("SELECT count(*) FROM public.reserved", "1");
        lake.wait_for("SELECT count(*) FROM public.quick", "1");
        self.primary.execute("ALTER TABLE hollow ADD id INT PRIMARY KEY; INSERT INTO hollow VALUES (1)");
        lake.wait_for("SELECT count(*) FROM public.hollow", "1");
    }

    /// The table stays failed until the end of the test.
    fn create_a_table_of_another_role(&mut self) {
        self.primary.execute_as_admin("CREATE TABLE private (id INT PRIMARY KEY); INSERT INTO private VALUES (1)");
        self.shared.lake.wait_for_public_table("private", "failed");
    }

    fn lock_a_new_table(&mut self) {
        let migration = Session::open(&self.primary);
        // Both statements are in one message, so that inlet is unlikely to get between them.
        migration.execute(
            "BEGIN; CREATE TABLE locked (id INT PRIMARY KEY); COMMIT; BEGIN; LOCK locked; INSERT INTO locked VALUES (1)",
        );
        sleep(MAX_HEARTBEAT_AGE + Duration::from_secs(3));
        migration.execute("COMMIT");
        self.shared.lake.wait_for("SELECT count(*) FROM public.locked", "1");
    }

    fn cause_a_rewrite(&mut self) {
        self.primary.execute("ALTER TABLE orders ADD more INT DEFAULT 7");
        self.shared.lake.wait_for("SELECT min(more) FROM public.orders", "7");
    }
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn one_process_keeps_the_lake_fresh_through_all_of_it() {
    let primary = Database::new(Server::postgres_17());
    primary.execute(&format!("{HEARTBEAT_TABLE} {TABLES}"));
    let standby = primary.server.standby();
    primary.server.configure("synchronized_standby_slots", "standby");
    let addresses = [Proxy::to(primary.server.port), Proxy::to(standby.port)];
    let [url, replica] = addresses.each_ref().map(|address| primary.url_with_ports(&[address.port]));
    let shared =
        Shared { lake: Lake::new(), target: Mutex::new(primary.on(&primary.server)), freshness: Freshness::default() };
    let lake = &shared.lake;
    let flags = ["--checkpoint-interval=1s", "--accept-new-server", "--copy-from", &replica, REWRITE_IN_BACKGROUND];
    let running = lake.start(&[&["sync", &url, &lake.warehouse], &flags[..]].concat());
    let mut year = Year { shared: &shared, running, primary, standby, addresses };
    let mut events: [(&str, Incident); 9] = [
        ("a failover", |year| year.fail_over()),
        ("another failover", |year| year.fail_over()),
        ("a failover that loses transactions", |year| year.fail_over_with_lost_transactions()),
        ("pg_restore --clean", |year| year.restore_a_dump()),
        ("pg_upgrade", |year| year.upgrade()),
        ("unusual tables", |year| year.create_unusual_tables()),
        ("a table of another role", |year| year.create_a_table_of_another_role()),
        ("a locked table", |year| year.lock_a_new_table()),
        ("a rewrite", |year| year.cause_a_rewrite()),
    ];
    events.shuffle(&mut StdRng::seed_from_u64(seed()));

    std::thread::scope(|scope| {
        let _end = shared.freshness.end_on_drop();
        scope.spawn(|| shared.keep_writing());
        scope.spawn(|| shared.freshness.keep_watching(&shared.lake, "public"));
        year.wait_for_new_heartbeat();
        year.wait_until_all_tables_are_copied();
        shared.freshness.set_measuring(true);
        for (name, event) in events {
            event(&mut year);
            year.wait_for_new_heartbeat();
            year.wait_until_all_tables_are_copied();
            shared.freshness.assert_stayed_fresh(name);
        }
        year.primary.execute_as_admin(statements_in(&lake.public_table("private")["help"]));
        lake.wait_for("SELECT * FROM public.private", "1");
        lake.verify(&url, &["--copy-from", &replica]).assert_success();
    });
    year.running.assert_running();
    assert_never_diverged(&year.running.stop());
    lake.sync(&url, &[]);
    lake.verify(&url, &[]).assert_success();
    // The other comparison would look for the reserved column under its name in the source.
    year.primary.execute("DROP TABLE reserved");
    lake.sync(&url, &[]);
    assert_mirrors(lake, &year.primary, &[Reader::Inlet]);
}
