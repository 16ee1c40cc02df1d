//! Pipelines that read the log of a Postgres standby, or that copy and verify from one.

use crate::support::{
    Database, Lake, PASSWORD, Reader, Server, Session, assert_mirrors, assert_never_diverged, wait_until,
};

const TABLES: &str = "
    CREATE TABLE keyed (id SERIAL PRIMARY KEY, n INT); INSERT INTO keyed (n) SELECT generate_series(1, 1000);
    CREATE TABLE bag (n INT); ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO bag SELECT generate_series(1, 1000);";

fn primary_and_standby() -> (Database, Database) {
    let primary = Database::new(Server::postgres_17());
    primary.execute(TABLES);
    let standby = primary.on(&primary.server.standby());
    (primary, standby)
}

fn inserts(round: u32) -> String {
    format!("INSERT INTO keyed (n) VALUES ({round}); INSERT INTO bag VALUES ({round}); SELECT pg_sleep(0.005);")
}

#[track_caller]
fn wait_until_equal(lake: &Lake, database: &Database, tables: &[&str]) {
    for table in tables {
        let count = database.execute(&format!("SELECT count(*) FROM {table}"));
        lake.wait_for(&format!("SELECT count(*) FROM public.{table}"), &count);
    }
}

#[test]
fn a_standby_is_followed_with_a_given_publication_and_through_its_promotion() {
    let ((primary, standby), lake) = (primary_and_standby(), Lake::new());
    lake.try_sync(&standby.url(), &[]).assert_failure(1, "is a standby", "?publication=NAME");
    primary.execute("CREATE PUBLICATION p FOR TABLE keyed, bag");
    standby.server.catch_up_with(&primary.server);
    let url = format!("{}?publication=p", standby.url());
    let load = primary.start_workload(|round| inserts(round) + "SELECT pg_log_standby_snapshot();");
    let running = lake.start_sync(&url, &[]);
    lake.wait_for_public_table("bag", "current");
    drop(load);
    wait_until_equal(&lake, &primary, &["keyed", "bag"]);
    assert_eq!([primary.slots().len(), standby.slots().len()], [0, 1]);
    lake.verify(&url, &[]).assert_success();

    primary.server.shut_down("fast");
    standby.server.promote();
    standby.execute("DELETE FROM bag WHERE n < 10");
    wait_until_equal(&lake, &standby, &["bag"]);
    wait_until("the slot fails over", || standby.execute("SELECT failover FROM pg_replication_slots") == "t");
    assert!(!running.stop().recopied_any());
    assert_mirrors(&lake, &standby, &[Reader::Inlet]);
}

#[test]
fn a_standby_is_followed_with_publications_that_inlet_keeps_on_the_primary() {
    let ((primary, standby), lake) = (primary_and_standby(), Lake::new());
    let hosts = primary.url_with_ports(&[primary.server.port, standby.server.port]);
    let url = format!("{hosts}?target_session_attrs=standby");
    let load = primary.start_workload(|round| inserts(round) + "SELECT pg_log_standby_snapshot();");
    let running = lake.start_sync(&url, &[]);
    lake.wait_for_public_table("bag", "current");
    drop(load);
    primary.execute(
        "CREATE TABLE late (id INT PRIMARY KEY); INSERT INTO late VALUES (1);
         CREATE TABLE polled (n INT); INSERT INTO polled VALUES (1), (2); ALTER TABLE keyed ADD more INT DEFAULT 5",
    );
    wait_until_equal(&lake, &primary, &["late", "polled"]);
    primary.execute("INSERT INTO late VALUES (2); DELETE FROM polled WHERE n = 1");
    wait_until_equal(&lake, &primary, &["keyed", "bag", "late", "polled"]);
    assert_eq!([primary.slots().len(), standby.slots().len()], [0, 1]);
    assert_never_diverged(&running.stop());
    assert_mirrors(&lake, &primary, &[Reader::Inlet]);
    lake.tear_down(&url, &[]).assert_success();
    assert_eq!((primary.replication_object_counts(), standby.slots().len()), ([0, 0, 0], 0));
}

/// A standby's snapshot does not list the running transactions. One that is older than a visible transaction must still
/// reach the lake, through the log.
#[test]
fn a_transaction_that_is_open_during_the_snapshot_of_a_replica_is_not_lost() {
    let ((primary, standby), lake) = (primary_and_standby(), Lake::new());
    let replica = standby.url();
    let running = lake.start_sync(&primary.url(), &["--copy-from", &replica]);
    lake.wait_for_public_table("bag", "current");
    let open = Session::open(&primary);
    open.execute("BEGIN; INSERT INTO keyed (n) VALUES (0)");
    primary.execute("CREATE TABLE late (n INT); ALTER TABLE late REPLICA IDENTITY FULL; INSERT INTO late VALUES (1)");
    lake.wait_for("SELECT count(*) FROM public.late", "1");
    open.execute("INSERT INTO late VALUES (2); COMMIT");
    lake.wait_for("SELECT count(*) FROM public.late", "2");
    assert!(!running.stop().repeated_work());
}

#[test]
fn copies_and_verify_read_a_replica_once_it_has_caught_up() {
    let ((primary, standby), lake) = (primary_and_standby(), Lake::new());
    primary.execute("CREATE UNLOGGED TABLE quick (id INT PRIMARY KEY); INSERT INTO quick VALUES (1)");
    standby.server.execute("SELECT pg_wal_replay_pause()");
    primary.execute("INSERT INTO keyed (n) VALUES (-1); INSERT INTO bag VALUES (-1)");
    let replica = standby.url();
    let flags = ["--copy-from", &replica];
    let load = primary.start_workload(inserts);
    let running = lake.start_sync(&primary.url(), &flags);
    wait_until("the copy waits", || lake.public_table("bag")["waiting_for"].to_string().contains("replica"));
    standby.server.execute("SELECT pg_wal_replay_resume()");
    for table in ["keyed", "bag", "quick"] {
        lake.wait_for_public_table(table, "current");
    }
    lake.verify(&primary.url(), &flags).assert_success();
    drop(load);
    assert_never_diverged(&running.stop());
    lake.sync(&primary.url(), &flags);
    let rows_read =
        "SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_user_tables WHERE relname <> 'quick'";
    assert_eq!(primary.execute(rows_read), "0");
    assert_mirrors(&lake, &primary, &[Reader::Inlet]);
}

#[test]
fn a_long_copy_waits_again_for_a_replica_whose_user_may_only_read() {
    let ((primary, standby), lake) = (primary_and_standby(), Lake::new());
    primary.execute_as_admin(&format!(
        "CREATE ROLE reader LOGIN PASSWORD '{PASSWORD}' IN ROLE pg_read_all_data; DROP TABLE bag"
    ));
    standby.server.catch_up_with(&primary.server);
    let replica = format!("postgres://reader:{PASSWORD}@127.0.0.1:{}", standby.server.port);
    let running = lake.start_sync(&primary.url(), &["--copy-from", &replica, "--copy-rate", "10"]);
    let has_read = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'reader' AND query LIKE 'COPY%'";
    wait_until("the copy has begun", || standby.execute_as_admin(has_read) != "0");
    standby.server.execute("SELECT pg_wal_replay_pause()");
    primary.execute("DELETE FROM keyed WHERE id > 900");
    wait_until("the copy waits", || lake.public_table("keyed")["waiting_for"].to_string().contains("replica"));
    running.stop();
    standby.server.execute("SELECT pg_wal_replay_resume()");
    lake.sync(&primary.url(), &["--copy-from", &replica]);
    assert_mirrors(&lake, &primary, &[Reader::Inlet]);
}

#[test]
fn a_server_that_is_no_standby_of_the_source_is_not_copied_from() {
    let ((primary, standby), lake) = (primary_and_standby(), Lake::new());
    let replica = standby.url();
    let flags = ["--copy-from", &replica];
    assert!(lake.check(&primary.url(), &flags).assert_success().stdout.contains("has the source's log"));
    standby.server.promote();
    assert_eq!(lake.check(&primary.url(), &flags).code, Some(1));
    assert_eq!(lake.try_sync(&primary.url(), &flags).code, Some(1));
    let table = lake.public_table("keyed");
    assert!(table["error"].to_string().contains("is not a standby"), "{table}");
    assert!(table["help"].to_string().contains("leave the option out"), "{table}");
    lake.sync(&primary.url(), &[]);
    assert_mirrors(&lake, &primary, &[Reader::Inlet]);
}

#[test]
fn the_lag_grows_while_the_followed_standby_is_behind_its_primary() {
    let ((primary, standby), lake) = (primary_and_standby(), Lake::new());
    primary.execute("CREATE PUBLICATION p FOR TABLE keyed, bag");
    standby.server.catch_up_with(&primary.server);
    let load = primary.start_workload(|round| inserts(round) + "SELECT pg_log_standby_snapshot();");
    let _running = lake.start_sync(&format!("{}?publication=p", standby.url()), &[]);
    lake.wait_for_public_table("bag", "current");
    drop(load);
    let has_lag = || lake.status()["lag_ms"].as_u64().unwrap() > 5000;

    standby.server.execute("SELECT pg_wal_replay_pause()");
    primary.execute(&inserts(0));
    wait_until("the paused replay shows as lag", has_lag);
    standby.server.execute("SELECT pg_wal_replay_resume()");
    wait_until("the lag is over", || !has_lag());
    standby.server.stop_receiving();
    wait_until("the lost connection shows as lag", has_lag);
}
