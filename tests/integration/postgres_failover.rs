//! Failovers of Postgres to a real standby, with and without lost transactions.

use crate::support::{
    Database, Event, Lake, Log, Proxy, Reader, RunningInlet, Server, assert_mirrors, output_of, wait_until,
};

/// A pipeline whose URL lists a primary and its standby. The standby has the slot.
struct Cluster {
    running: RunningInlet,
    lake: Lake,
    url: String,
    primary: Database,
    standby: Database,
}

impl Cluster {
    fn start(flags: &[&str]) -> Self {
        let (primary, lake) = (Database::new(Server::postgres_17()), Lake::new());
        primary.execute("CREATE TABLE t (id INT PRIMARY KEY, word TEXT); INSERT INTO t VALUES (1, 'one')");
        let standby = primary.on(&primary.server.standby());
        let url = primary.url_with_ports(&[standby.server.port, primary.server.port]);
        let running = lake.start_sync(&url, flags);
        lake.wait_for("SELECT id FROM public.t", "1");
        standby.server.wait_for_synchronized_slot(&primary.server);
        standby.server.catch_up_with(&primary.server);
        Self { running, lake, url, primary, standby }
    }

    fn fail_over(&self) {
        self.primary.server.shut_down("immediate");
        self.standby.server.promote();
    }

    /// Waits until the lake has a new row from the promoted standby, and compares the two. Returns the log of the run.
    fn finish(self) -> Log {
        self.standby.execute("INSERT INTO t (id) VALUES (99)");
        self.lake.wait_for("SELECT max(id) FROM public.t", "99");
        let log = self.running.stop();
        self.lake.sync(&self.url, &[]);
        assert_mirrors(&self.lake, &self.standby, &[Reader::Inlet]);
        log
    }
}

#[test]
fn an_address_that_leads_to_the_standby_before_its_promotion_costs_no_copy() {
    let (primary, lake) = (Database::new(Server::postgres_17()).with_one_row(), Lake::new());
    primary.execute("CREATE TABLE bag (n INT); ALTER TABLE bag REPLICA IDENTITY FULL");
    let (standby, address) = (primary.on(&primary.server.standby()), Proxy::to(primary.server.port));
    primary.server.configure("synchronized_standby_slots", "standby");
    let url = primary.url_with_ports(&[address.port]);
    let mut running = lake.start_sync(&url, &[]);
    lake.wait_for("SELECT * FROM public.t", "1");
    lake.wait_for_public_table("bag", "current");
    standby.server.wait_for_synchronized_slot(&primary.server);
    primary.execute(&"INSERT INTO bag VALUES (1);".repeat(200));

    address.lead_to(standby.server.port);
    primary.server.shut_down("immediate");
    let met_standby = |event: &Event| matches!(event, Event::Retrying { error, .. } if error.contains("is a standby"));
    wait_until("inlet meets the standby", || {
        running.assert_running();
        running.log().has(met_standby)
    });
    standby.server.promote();
    standby.server.configure("synchronized_standby_slots", "");
    standby.execute("INSERT INTO bag VALUES (2); INSERT INTO t VALUES (2)");
    lake.wait_for("SELECT count(*) FROM public.t", "2");
    assert!(!running.stop().recopied_any());
    assert_mirrors(&lake, &standby, &[Reader::Inlet]);
}

#[test]
fn a_failover_that_loses_only_the_log_of_other_databases_costs_no_copy() {
    let cluster = Cluster::start(&[]);
    cluster.standby.server.stop_receiving();
    let end = cluster
        .primary
        .server
        .execute("CREATE TABLE elsewhere AS SELECT generate_series(1, 100000);\nSELECT pg_current_wal_flush_lsn()");
    let has_passed = format!("SELECT confirmed_flush_lsn >= '{}' FROM pg_replication_slots WHERE failover", end.trim());
    wait_until("the lake is ahead of the standby", || cluster.primary.execute(&has_passed) == "t");
    cluster.fail_over();
    assert!(!cluster.finish().recopied_any());
}

#[test]
fn lost_transactions_leave_the_tables_and_stay_in_a_tag() {
    let cluster = Cluster::start(&[]);
    cluster.standby.server.stop_receiving();
    cluster.primary.execute("INSERT INTO t VALUES (2, 'lost')");
    cluster.lake.wait_for("SELECT count(*) FROM public.t", "2");
    cluster.fail_over();
    cluster.lake.wait_for("SELECT count(*) FROM public.t", "1");
    let table = cluster.lake.public_table("t");
    let tag = table["rescue_tags"][0].as_str().unwrap();
    assert_eq!(cluster.lake.sql(&format!("SELECT word FROM public.t VERSION AS OF '{tag}' WHERE id = 2")), "lost");
    cluster.finish();
}

/// The log waits for the standby here, so only the copy and the catalog show the transactions that are lost.
#[test]
fn what_queries_have_seen_of_lost_transactions_is_read_again() {
    let cluster = Cluster::start(&["--copy-rate", "200"]);
    let Cluster { lake, primary, standby, .. } = &cluster;
    primary.server.configure("synchronized_standby_slots", "standby");
    primary.execute("CREATE TABLE big (id INT PRIMARY KEY, n INT); INSERT INTO big SELECT generate_series(1, 2000), 0");
    wait_until("the table is published", || primary.execute("SELECT count(*) FROM pg_publication_rel") == "2");
    standby.server.catch_up_with(&primary.server);
    standby.server.stop_receiving();
    primary.execute("UPDATE big SET n = 1; ALTER TABLE t DROP word");
    wait_until("the lake loses the column", || lake.columns("public.t").len() == 1);
    primary.execute("SELECT pg_sleep(3)");
    assert_eq!(lake.public_table("big")["state"], "copying");
    cluster.fail_over();
    let log = cluster.finish();
    assert_eq!([log.recopies_of("big"), log.recopies_of("t")], [1, 1]);
}

#[test]
fn of_two_primaries_the_promoted_one_is_read() {
    let Cluster { running, lake, primary, standby, .. } = Cluster::start(&[]);
    running.stop();
    standby.server.catch_up_with(&primary.server);
    standby.server.promote();
    primary.execute("INSERT INTO t VALUES (2, 'old primary')");
    standby.execute("INSERT INTO t VALUES (3, 'new primary')");
    let url = primary.url_with_ports(&[primary.server.port, standby.server.port]);
    assert!(!lake.sync(&url, &[]).copied_any());
    assert_mirrors(&lake, &standby, &[Reader::Inlet]);

    // While the new primary restarts, the pipeline does not return to the old one.
    standby.server.shut_down("fast");
    let running = lake.start_sync(&url, &[]);
    wait_until("inlet waits for the new primary", || running.log().retried());
    standby.server.process.restart("true");
    standby.server.await_ready();
    standby.execute("INSERT INTO t VALUES (4)");
    lake.wait_for("SELECT id FROM public.t ORDER BY id", "1 3 4");
    assert!(!running.stop().copied_any());
}

#[test]
fn a_primary_that_returns_as_a_standby_loses_its_old_slot() {
    let cluster = Cluster::start(&[]);
    let (old, new) = (&cluster.primary.server, &cluster.standby.server);
    cluster.running.signal("STOP");
    old.execute("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE failover");
    old.shut_down("fast");
    new.promote();
    old.return_as_standby_of(new);
    assert_eq!(cluster.primary.slots().len(), 1);
    cluster.running.signal("CONT");
    wait_until("the old slot is gone", || cluster.primary.slots().is_empty());
    assert!(!cluster.finish().recopied_any());
}

#[test]
fn an_existing_slot_becomes_a_failover_slot() {
    let (database, lake) = (Database::new(Server::postgres_17()).with_one_row(), Lake::new());
    lake.sync(&database.url(), &[]);
    let mut client = database.server.client(Some(&format!("dbname={} replication=database", database.name)));
    output_of(&mut client, &format!("ALTER_REPLICATION_SLOT {} (FAILOVER false)", database.slot_names()[0]));
    assert_eq!(database.execute("SELECT failover FROM pg_replication_slots"), "f");
    assert!(!lake.sync(&database.url(), &[]).copied_any());
    assert_eq!(database.execute("SELECT failover FROM pg_replication_slots"), "t");
}
