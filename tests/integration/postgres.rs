//! What is particular to Postgres.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use crate::support::{Database, Lake, Reader, assert_mirrors, recopies, wait_until};

#[test]
fn an_empty_database_is_a_fine_start() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let running = lake.follow(&database.url(), &[]);
    wait_until("the first checkpoint", || lake.status()["position"].is_string());
    database.execute(
        r#"CREATE SCHEMA "Odd 'schema'"; CREATE TABLE "Odd 'schema'"."a""b; --" ("the ""key""" TEXT PRIMARY KEY);
           INSERT INTO "Odd 'schema'"."a""b; --" VALUES ('x'); CREATE TABLE empty (id INT PRIMARY KEY);"#,
    );
    lake.wait_for(r#"SELECT * FROM "Odd 'schema'"."a""b; --""#, "x");
    database.execute(r#"DROP SCHEMA "Odd 'schema'" CASCADE"#);
    running.stop();
    lake.sync(&database.url(), &[]);
    assert_mirrors(&lake, &database, &Reader::ALL);
    lake.try_sql(r#"SELECT * FROM "Odd 'schema'"."a""b; --""#, "csv").failed(1, "was dropped", "tag");
}

#[test]
fn a_gap_in_the_log_is_closed_by_a_new_copy() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let recopies = |sql: &str| recopies(&lake, &database, sql);
    recopies("CREATE TABLE t (id INT PRIMARY KEY);");
    let name = database.execute("SELECT min(pubname) FROM pg_publication");
    assert!(recopies(&format!(
        "INSERT INTO t VALUES (1); SELECT pg_replication_slot_advance('{name}', pg_current_wal_lsn());"
    )));
    assert!(recopies(&format!("INSERT INTO t VALUES (2); SELECT pg_drop_replication_slot('{name}');")));
    assert!(recopies(&format!(
        "ALTER PUBLICATION {name} DROP TABLE t; INSERT INTO t VALUES (3); ALTER PUBLICATION {name} ADD TABLE t;"
    )));
    assert!(recopies(&format!("DROP PUBLICATION {name}; INSERT INTO t VALUES (4);")));

    let other = Database::postgres();
    lake.try_sync(&other.url(), &["--name", &database.name]).failed(
        1,
        "another Postgres server or database",
        "another warehouse",
    );
}

#[test]
fn a_given_publication_needs_no_ownership() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.as_administrator(&format!(
        "ALTER DATABASE {0} OWNER TO admin; CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE private (id INT);
         INSERT INTO t VALUES (1); GRANT SELECT ON t TO {0}; CREATE PUBLICATION \"Their's\" FOR TABLE t;
         CREATE PUBLICATION partial FOR TABLE t WHERE (id > 1); CREATE PUBLICATION inserts FOR TABLE t WITH (publish = 'insert');",
        database.name
    ));
    let with = |publication| format!("{}?publication={publication}", database.url());
    lake.try_sync(&with("none"), &[]).failed(1, "does not exist", "CREATE PUBLICATION");
    lake.try_sync(&with("inserts"), &[]).failed(1, "leaves out", "ALTER PUBLICATION");
    lake.try_sync(&with("partial"), &[]).failed(1, "filters the rows", "whole table");
    lake.sync(&with("Their's"), &[]);
    database.as_administrator("INSERT INTO t VALUES (2);");
    lake.sync(&with("Their's"), &[]);
    assert_eq!(lake.sql("SELECT * FROM public.t ORDER BY id"), "1 2");
}

#[test]
fn a_table_that_cannot_be_mirrored_is_refused_and_leaves_no_slot() {
    for (table, cause) in
        [("CREATE TABLE t ()", "no columns"), ("CREATE UNLOGGED TABLE t (id INT PRIMARY KEY)", "unlogged")]
    {
        let (database, lake) = (Database::postgres(), Lake::new());
        database.execute(table);
        lake.try_sync(&database.url(), &[]).failed(1, cause, "--exclude 'public.t'");
        let slots = "SELECT count(*) FROM pg_replication_slots WHERE database = current_database()";
        assert_eq!(database.execute(slots), "0");
    }
}

#[test]
fn a_new_table_waits_for_a_transaction_from_before_it_was_published() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE late (id INT PRIMARY KEY);");
    lake.sync(&database.url(), &["--exclude", "late"]);
    let mut session =
        database.server.client(Some(&database.name)).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    writeln!(session.stdin.as_ref().unwrap(), "BEGIN; INSERT INTO late VALUES (1) RETURNING id;").unwrap();
    BufReader::new(session.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();

    let _running = lake.follow(&database.url(), &[]);
    database.execute("INSERT INTO t VALUES (1);");
    lake.wait_for("SELECT * FROM public.t", "1");
    lake.try_sql("SELECT * FROM public.late", "csv").failed(1, "first copy of public.late is unfinished", "status");
    writeln!(session.stdin.as_ref().unwrap(), "COMMIT;").unwrap();
    assert!(session.wait().unwrap().success());
    lake.wait_for("SELECT * FROM public.late", "1");
}

#[test]
fn a_cut_connection_is_opened_again() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);");
    let running = lake.follow(&database.url(), &[]);
    lake.wait_for("SELECT count(*) FROM public.t", "1");
    database.as_administrator(&format!(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{}'; INSERT INTO t VALUES (2);",
        database.name
    ));
    lake.wait_for("SELECT count(*) FROM public.t", "2");
    assert!(running.stop().contains("trying again"));
}

#[test]
fn tls_is_verified_as_far_as_the_url_asks() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let (url, authority) = (database.url(), database.server.file("ca.pem"));
    let checked = |url: &str, mode| format!("{url}?sslmode={mode}&sslrootcert={}", authority.display());
    lake.sync(&format!("{url}?sslmode=disable"), &[]);
    lake.sync(&checked(&url, "verify-ca"), &[]);
    lake.sync(&checked(&url.replace("127.0.0.1", "localhost"), "verify-full"), &[]);
    lake.try_sync(&checked(&url, "verify-full"), &[]).failed(1, "not valid for name", "sslmode");
    lake.try_sync(&format!("{url}?sslmode=verify-ca"), &[]).failed(1, "UnknownIssuer", "sslrootcert");
}
