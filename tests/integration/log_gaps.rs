//! After a gap in the log, a table is read again, but only the rows that differ are written.

use serde_json::Value;

use crate::support::{
    Database, Lake, Reader, Server, ViewReader, as_readers, assert_mirrors, assert_never_diverged, wait_until,
};

const ROWS: usize = 3000;

fn create_table(database: &Database) {
    let rows = Vec::from_iter((1..=ROWS).map(|id| format!("({id}, 'row {id}', {id}.5)")));
    database.execute(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, word TEXT, x DOUBLE PRECISION); INSERT INTO t VALUES {};",
        rows.join(", ")
    ));
}

/// Makes five rows differ, and then makes the source lose the log of those changes.
fn change_during_gap(database: &Database) {
    database.execute(
        "UPDATE t SET word = NULL WHERE id = 2000; UPDATE t SET x = 0 WHERE id = 7; DELETE FROM t WHERE id IN (1, 3000);
         INSERT INTO t VALUES (4000, NULL, NULL);",
    );
    if !database.is_postgres() {
        return database.purge_log();
    }
    let slots = "FROM pg_replication_slots WHERE database = current_database()";
    wait_until("the slot is free", || database.execute(&format!("SELECT count(*) {slots} AND active")).trim() == "0");
    database.execute_as_admin(&format!("SELECT pg_drop_replication_slot(slot_name) {slots}"));
}

/// The table's snapshots apart from its compactions.
fn commits(lake: &Lake, database: &Database) -> Vec<Value> {
    let mut snapshots = lake.metadata(&database.lake_table("t"), "snapshot");
    snapshots.retain(|snapshot| snapshot["commitKind"] != "COMPACT");
    snapshots
}

#[track_caller]
fn assert_last_commit_has(lake: &Lake, database: &Database, rows: i64) {
    let last = commits(lake, database).pop().unwrap();
    assert_eq!((&last["commitKind"], &last["deltaRecordCount"]), (&"APPEND".into(), &rows.into()));
}

fn writes_only_differences(database: Database, flags: &[&str], readers: &[Reader]) {
    let lake = Lake::new();
    create_table(&database);
    lake.sync(&database.url(), flags);
    change_during_gap(&database);
    let log = lake.sync(&database.url(), flags);
    assert_never_diverged(&log);
    assert_eq!(log.recopies_of("t"), 1, "{log}");
    assert_last_commit_has(&lake, &database, 5);
    assert_mirrors(&lake, &database, readers);
    let tags = lake.metadata(&database.lake_table("t"), "tag");
    assert!(matches!(&tags[..], [rescued] if rescued["tagTimeRetained"].is_null()), "{tags:?}");
}

#[test]
fn postgres() {
    writes_only_differences(Database::postgres(), &["--set", "bucket=3"], &Reader::ALL);
}

#[test]
fn mariadb() {
    writes_only_differences(
        Database::new(Server::mariadb(&[])),
        &["--set", "changelog-producer=lookup"],
        &[Reader::Inlet],
    );
}

#[test]
fn postgres_with_a_view() {
    writes_only_differences(Database::postgres(), &["--views=iceberg"], &as_readers(&[ViewReader::PyIceberg]));
}

#[test]
fn a_comparison_resumes_after_a_kill_and_the_log_overrides_it() {
    let (database, lake) = (Database::postgres(), Lake::new());
    create_table(&database);
    lake.sync(&database.url(), &[]);
    change_during_gap(&database);
    let running = lake.start_sync(&database.url(), &["--copy-rate", "200"]);
    wait_until("a checkpoint has some rows", || lake.status()["tables"][0]["copied_rows"].as_u64() >= Some(400));
    database.execute(
        "UPDATE t SET word = 'logged' WHERE id = 2; DELETE FROM t WHERE id = 3; INSERT INTO t VALUES (1, 'back', 1);",
    );
    running.signal("KILL");
    running.wait();
    assert!(!lake.sync(&database.url(), &[]).began_any_copy());
    assert_last_commit_has(&lake, &database, 7);
    assert_mirrors(&lake, &database, &Reader::ALL);
}

#[test]
fn a_new_mask_replaces_all_files() {
    let (database, mut lake) = (Database::postgres(), Lake::new());
    create_table(&database);
    lake.sync(&database.url(), &[]);
    change_during_gap(&database);
    lake.environment.extend([("INLET_HASH_KEY", "0123456789abcdef0123456789abcdef".into())]);
    lake.sync(&database.url(), &["--hash-columns", "word", "--on-edit", "recopy"]);
    assert_eq!(commits(&lake, &database).pop().unwrap()["commitKind"], "OVERWRITE");
}
