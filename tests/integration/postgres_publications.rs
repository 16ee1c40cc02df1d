//! Publications that are altered while a pipeline uses them.

use crate::support::{Database, Lake, Reader, assert_mirrors, wait_until};

/// Returns the URL that names the publication `p`, which is created with this clause.
fn given(database: &Database, lake: &Lake, clause: &str) -> String {
    database.execute("CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 0), (2, 0), (3, 0);");
    database.execute_as_admin(&format!("CREATE PUBLICATION p {clause}"));
    let url = format!("{}?publication=p", database.url());
    lake.sync(&url, &[]);
    url
}

/// Runs `sql`, syncs, and compares the lake with the source. Returns whether the run had to repeat work, such as a
/// copy.
#[track_caller]
fn ends_equal(database: &Database, lake: &Lake, url: &str, sql: &str) -> bool {
    database.execute_as_admin(sql);
    let log = lake.sync(url, &[]);
    println!("{sql}\n{log}");
    assert_mirrors(lake, database, &[Reader::Inlet]);
    log.repeated_work()
}

const NARROWINGS: [(&str, &str); 4] = [
    ("ALTER PUBLICATION p DROP TABLE t;", "ALTER PUBLICATION p ADD TABLE t;"),
    (
        "ALTER PUBLICATION p SET (publish = 'insert');",
        "ALTER PUBLICATION p SET (publish = 'insert, update, delete, truncate');",
    ),
    ("ALTER PUBLICATION p SET TABLE t WHERE (id > 1);", "ALTER PUBLICATION p SET TABLE t;"),
    ("ALTER PUBLICATION p SET TABLE t (id);", "ALTER PUBLICATION p SET TABLE t;"),
];
const UPDATE: &str = "UPDATE t SET n = n + 1;";

#[test]
fn a_publication_that_was_narrowed_for_a_while_leaves_no_gap() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let url = given(&database, &lake, "FOR TABLE t");
    let replaced = ("DROP PUBLICATION p;", "CREATE PUBLICATION p FOR TABLE t;");
    for (narrow, widen) in NARROWINGS.into_iter().chain([replaced]) {
        ends_equal(&database, &lake, &url, &format!("{narrow} {UPDATE} {widen}"));
    }
    assert!(!ends_equal(&database, &lake, &url, UPDATE));

    let running = lake.start_sync(&url, &[]);
    for (narrow, widen) in NARROWINGS.into_iter().chain([replaced]) {
        database.execute_as_admin(&format!("BEGIN; {narrow} {UPDATE} {widen} COMMIT;"));
        lake.wait_for("SELECT sum(n) FROM public.t", &database.execute("SELECT sum(n) FROM t"));
    }
    running.stop();
}

#[test]
fn a_table_stays_equal_while_its_publication_is_narrowed() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let url = given(&database, &lake, "FOR TABLE t");
    for (nth, (narrow, _)) in NARROWINGS.into_iter().enumerate() {
        ends_equal(&database, &lake, &url, &format!("{narrow} {UPDATE}"));
        ends_equal(&database, &lake, &url, &format!("INSERT INTO t VALUES (10 + {nth}, 1);"));
        assert!(lake.verify(&url, &[]).assert_success().stdout.contains("public.t: equal"));
        ends_equal(&database, &lake, &url, lake.status()["tables"][0]["remedy"].as_str().unwrap());
        assert!(!ends_equal(&database, &lake, &url, UPDATE));
    }
    database.execute_as_admin(&format!("ALTER PUBLICATION p DROP TABLE t; ALTER TABLE t OWNER TO admin; {UPDATE}"));
    lake.try_sync(&url, &[]).assert_failure(1, "may not read public.t", "--exclude");
}

#[test]
fn a_table_that_is_published_with_its_schema_leaves_no_gap() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let url = given(&database, &lake, "FOR TABLES IN SCHEMA public");
    let ends_equal = |sql: &str| ends_equal(&database, &lake, &url, sql);
    ends_equal(&format!(
        "ALTER PUBLICATION p DROP TABLES IN SCHEMA public; {UPDATE} ALTER PUBLICATION p ADD TABLES IN SCHEMA public;"
    ));
    ends_equal(
        "CREATE SCHEMA away; ALTER TABLE t SET SCHEMA away; UPDATE away.t SET n = 7; ALTER TABLE away.t SET SCHEMA public;",
    );
    ends_equal("TRUNCATE t; ALTER TABLE t SET UNLOGGED; INSERT INTO t VALUES (4, 4); ALTER TABLE t SET LOGGED;");
    assert!(!ends_equal("TRUNCATE t; INSERT INTO t VALUES (5, 5);"));
    assert!(!ends_equal(UPDATE));
    ends_equal(&format!("ALTER TABLE t SET UNLOGGED; {UPDATE}"));
}

#[test]
fn inlets_own_publication_is_repaired() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 0);");
    lake.sync(&database.url(), &[]);
    let name = database.execute("SELECT min(pubname) FROM pg_publication");
    let ends_equal =
        |sql: String| ends_equal(&database, &lake, &database.url(), &sql.replace(" p ", &format!(" {name} ")));
    for (narrow, widen) in NARROWINGS {
        ends_equal(format!("{narrow} {UPDATE} {widen}"));
        ends_equal(format!("{narrow} {UPDATE}"));
        assert!(!ends_equal(UPDATE.into()));
    }
}

#[test]
fn a_table_that_is_renamed_under_load_leaves_no_rows_under_its_old_names() {
    for is_given in [true, false] {
        let (database, lake) = (Database::postgres(), Lake::new());
        database.execute(
            "CREATE TABLE t0 (id INT PRIMARY KEY); INSERT INTO t0 VALUES (1); CREATE PUBLICATION p FOR TABLE t0;",
        );
        let url = database.url() + if is_given { "?publication=p" } else { "" };
        let mut running = lake.start(&["sync", &url, &lake.warehouse, "--checkpoint-interval", "10ms"]);
        lake.wait_for("SELECT * FROM public.t0", "1");
        for nth in 0..60 {
            database.execute(&format!("ALTER TABLE t{nth} RENAME TO t{}; SELECT pg_sleep(0.0{});", nth + 1, nth % 10));
        }
        wait_until("the last name is copied", || {
            running.assert_running();
            lake.try_sql("SELECT * FROM public.t60", "csv").code == Some(0)
        });
        running.stop();
        lake.sync(&url, &[]);
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
        for nth in (0..60).filter(|nth| lake.table_folder(&format!("public.t{nth}")).exists()) {
            assert_ne!(lake.try_sql(&format!("SELECT * FROM public.t{nth}"), "csv").code, Some(0), "t{nth}");
        }
    }
}
