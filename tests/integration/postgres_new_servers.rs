//! A Postgres database that is restored from a dump, upgraded, or moved to another server.

use crate::support::{Database, Lake, PASSWORD, Reader, Server, assert_mirrors, assert_no_secrets};

#[track_caller]
fn restore(database: &Database, archive: &std::path::Path, options: &[&str]) {
    let output = database.restore(archive, options);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn pg_restore_with_clean_succeeds_under_a_running_pipeline_which_goes_on() {
    let (database, lake) = (Database::new(Server::postgres_17()).with_one_row(), Lake::new());
    // The check slows the restore down, so that inlet notices the missing publication in the middle of it.
    database.execute(
        "CREATE TABLE slow (id INT PRIMARY KEY CHECK (pg_sleep(1) IS NOT NULL)); INSERT INTO slow VALUES (1), (2)",
    );
    let running = lake.start_sync(&database.url(), &[]);
    lake.wait_for("SELECT * FROM public.t", "1");
    let archive = database.dump();
    database.execute("INSERT INTO t VALUES (2)");
    lake.wait_for("SELECT count(*) FROM public.t", "2");
    restore(&database, &archive, &["--clean"]);
    database.execute("INSERT INTO t VALUES (3)");
    lake.wait_for("SELECT * FROM public.t ORDER BY id", "1 3");
    running.stop();

    restore(&database, &archive, &["--clean"]);
    lake.sync(&database.url(), &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn a_checkpoint_of_the_first_release_survives_a_replaced_publication() {
    let (database, lake) = (Database::postgres().with_one_row(), Lake::new());
    lake.sync(&database.url(), &[]);
    let journal = std::path::Path::new(&lake.warehouse).join("_inlet").join(&database.name);
    for path in std::fs::read_dir(journal).unwrap().map(|entry| entry.unwrap().path()) {
        if path.file_name().unwrap().to_string_lossy().starts_with("checkpoint-") {
            let record = std::fs::read_to_string(&path).unwrap();
            std::fs::write(path, record.replace("\"publication_version\"", "\"unknown\"")).unwrap();
        }
    }
    let name = database.execute("SELECT min(pubname) FROM pg_publication");
    database.execute(&format!(
        "DROP PUBLICATION {name}; INSERT INTO t VALUES (2);
         CREATE PUBLICATION {name} FOR TABLE t WITH (publish_via_partition_root = true)"
    ));
    assert!(lake.sync(&database.url(), &[]).retried());
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn after_pg_upgrade_the_new_server_is_accepted_and_the_history_stays() {
    let (old, lake) = (Database::new(Server::postgres_17()).with_one_row(), Lake::new());
    lake.sync(&old.url(), &[]);
    lake.table_command("tag public.t before");
    // The slot has nothing left to send, so pg_upgrade takes it along.
    old.server.shut_down("fast");
    let new = old.on(&old.server.upgraded_to("postgres"));
    new.execute("INSERT INTO t VALUES (2)");
    lake.try_sync(&new.url(), &[]).assert_failure(1, "another Postgres server", "--accept-new-server");
    assert_eq!(lake.sync(&new.url(), &["--accept-new-server"]).recopies_of("t"), 1);
    new.execute("INSERT INTO t VALUES (3)");
    assert!(!lake.sync(&new.url(), &[]).copied_any());
    assert_mirrors(&lake, &new, &[Reader::Inlet]);
    assert_eq!(lake.sql("SELECT * FROM public.t VERSION AS OF 'before'"), "1");
    assert_eq!(new.replication_object_counts()[..2], [1, 2]);
}

/// The restored table has the same oid as before, but its columns have other numbers.
#[test]
fn after_a_move_columns_and_their_masks_are_matched_by_name() {
    const SECRET: &str = "078-05-1120";
    let (old, lake) = (Database::new(Server::postgres_17()), Lake::new());
    old.execute(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, gone INT, ssn TEXT, city TEXT); ALTER TABLE t DROP gone;
         INSERT INTO t VALUES (1, '{SECRET}', 'Oslo')"
    ));
    let hide = ["--exclude-columns", "ssn"];
    lake.sync(&old.url(), &hide);
    let fields = lake.metadata("public.t", "schema").pop().unwrap()["fields"].clone();

    let new = old.on(&Server::postgres_17());
    new.server.execute(&format!(
        "CREATE ROLE {0} LOGIN REPLICATION PASSWORD '{PASSWORD}';\nCREATE DATABASE {0} OWNER {0}",
        new.name
    ));
    restore(&new, &old.dump(), &[]);
    let oid = "SELECT 't'::regclass::oid";
    assert_eq!(new.execute(oid), old.execute(oid));
    new.execute(&format!("INSERT INTO t VALUES (2, '{SECRET}', 'Bergen')"));
    lake.sync(&new.url(), &[&hide[..], &["--accept-new-server"]].concat());
    assert_eq!(lake.sql("SELECT * FROM public.t ORDER BY id"), "1,Oslo 2,Bergen");
    assert_eq!(lake.metadata("public.t", "schema").pop().unwrap()["fields"], fields);
    assert_no_secrets(&lake.warehouse, &[SECRET]);
}
