//! A Postgres table that cannot be read, published or locked holds up no other table, and recovers by itself.

use serde_json::Value;

use crate::support::{Database, Lake, Reader, Server, Session, assert_mirrors, wait_until};

/// The statements in a `help:` line.
pub fn statements_in(help: &Value) -> &str {
    help.as_str().unwrap().split_once("run `").unwrap().1.split_once('`').unwrap().0
}

/// Asserts that a new row of the table `t` reaches the lake.
#[track_caller]
fn assert_flows(database: &Database, lake: &Lake) {
    let id = database.execute("INSERT INTO t SELECT max(id) + 1 FROM t RETURNING id");
    lake.wait_for("SELECT max(id) FROM public.t", &id);
}

#[track_caller]
fn wait_for_blocked(lake: &Lake, table: &str) {
    wait_until(&format!("{table} waits for a session"), || {
        let table = lake.public_table(table);
        table["waiting_for"].to_string().contains("lock") && table["blocked_by"].to_string().contains("process")
    });
}

#[test]
fn tables_that_the_user_may_not_read_fail_until_their_help_is_followed() {
    let (database, lake) = (Database::postgres().with_one_row(), Lake::new());
    let running = lake.start_sync(&database.url(), &[]);
    lake.wait_for("SELECT * FROM public.t", "1");
    database.execute_as_admin("CREATE TABLE private (id INT PRIMARY KEY); INSERT INTO private VALUES (1)");
    database.execute(
        "BEGIN; CREATE TABLE rationed (id INT PRIMARY KEY); INSERT INTO rationed VALUES (1);
         ALTER TABLE rationed ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; COMMIT",
    );
    let failed = ["private", "rationed"].map(|table| lake.wait_for_public_table(table, "failed"));
    assert_flows(&database, &lake);
    for table in &failed {
        database.execute_as_admin(statements_in(&table["help"]));
    }
    lake.wait_for("SELECT * FROM public.private", "1");
    lake.wait_for("SELECT * FROM public.rationed", "1");
    assert!(!running.stop().retried());
}

#[test]
fn a_table_of_another_role_is_polled_until_the_user_may_publish_it() {
    let (database, lake) = (Database::postgres().with_one_row(), Lake::new());
    let owner = format!("{}_app", database.name);
    database.execute_as_admin(&format!(
        "CREATE ROLE {owner}; CREATE TABLE theirs (id INT PRIMARY KEY); INSERT INTO theirs VALUES (1), (2);
         ALTER TABLE theirs OWNER TO {owner}; GRANT SELECT ON theirs TO PUBLIC"
    ));
    let sync = |sql: &str| {
        database.execute_as_admin(sql);
        let log = lake.sync(&database.url(), &[]);
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
        log.copies_of("theirs")
    };
    assert_eq!([sync(""), sync("DELETE FROM theirs WHERE id = 1"), sync("")], [1, 1, 0]);
    assert_eq!(sync(lake.public_table("theirs")["remedy"].as_str().unwrap()), 1);
    assert_eq!(sync("UPDATE theirs SET id = 3"), 0);
    // A table that is published already stays so under another owner.
    assert_eq!(sync("ALTER TABLE theirs OWNER TO admin; UPDATE theirs SET id = 4"), 0);
}

#[test]
fn a_table_that_a_given_publication_filters_fails_alone() {
    let (database, lake) = (Database::postgres().with_one_row(), Lake::new());
    database.execute(
        "CREATE TABLE part (id INT PRIMARY KEY); INSERT INTO part VALUES (1), (2);
         CREATE PUBLICATION p FOR TABLE t, part WHERE (id > 1)",
    );
    let url = format!("{}?publication=p", database.url());
    assert_eq!(lake.try_sync(&url, &[]).code, Some(1));
    assert_eq!(lake.sql("SELECT * FROM public.t"), "1");
    database.execute(statements_in(&lake.public_table("part")["help"]));
    lake.sync(&url, &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn a_new_table_that_is_locked_waits_alone_and_names_the_session() {
    // A server of its own, because the open transaction would hold up the creation of other tests' slots.
    let (database, lake) = (Database::new(Server::postgres_17()).with_one_row(), Lake::new());
    database.execute(
        "CREATE TABLE shut (id INT PRIMARY KEY, g INT GENERATED ALWAYS AS (id + 1) STORED); INSERT INTO shut VALUES (1);
         CREATE TABLE shared (id INT PRIMARY KEY); INSERT INTO shared VALUES (1)",
    );
    lake.sync(&database.url(), &["--tables", "t"]);
    let migration = Session::open(&database);
    migration.execute("BEGIN; LOCK shut; LOCK shared IN SHARE UPDATE EXCLUSIVE MODE");
    let mut once = lake.start_sync(&database.url(), &["--once"]);
    wait_for_blocked(&lake, "shut");
    wait_for_blocked(&lake, "shared");
    assert_flows(&database, &lake);
    once.assert_running();
    migration.execute("INSERT INTO shut VALUES (2); COMMIT");
    assert!(!once.finish().repeated_work());
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn a_lock_on_a_table_with_generated_columns_holds_up_nothing() {
    let (database, lake) = (Database::new(Server::postgres_17()).with_one_row(), Lake::new());
    database.execute(
        "CREATE FUNCTION twice(INT) RETURNS INT IMMUTABLE LANGUAGE sql AS 'SELECT $1 * 2';
         CREATE TABLE computed (id INT PRIMARY KEY, g INT GENERATED ALWAYS AS (id + 1) STORED);
         CREATE TABLE stored (id INT PRIMARY KEY, g INT GENERATED ALWAYS AS (twice(id)) STORED)",
    );
    lake.sync(&database.url(), &[]);
    database.execute("INSERT INTO computed VALUES (1); INSERT INTO stored VALUES (1)");
    let migration = Session::open(&database);
    migration.execute("BEGIN; LOCK computed, stored");
    let running = lake.start_sync(&database.url(), &[]);
    lake.wait_for("SELECT * FROM public.computed", "1,2");
    // The stored values have to be read from the table, so it is copied once the lock is gone.
    wait_for_blocked(&lake, "stored");
    assert_flows(&database, &lake);
    migration.execute("COMMIT");
    lake.wait_for("SELECT * FROM public.stored", "1,2");
    let log = running.stop();
    assert!(!log.retried() && log.recopies_of("computed") == 0, "{log}");
}

#[test]
fn a_copy_that_runs_into_a_lock_names_the_session() {
    let (database, lake) = (Database::new(Server::postgres_17()).with_one_row(), Lake::new());
    database.execute("CREATE TABLE big (id INT PRIMARY KEY); INSERT INTO big SELECT generate_series(1, 600)");
    let running = lake.start_sync(&database.url(), &["--copy-rate", "100"]);
    lake.wait_for("SELECT * FROM public.t", "1");
    let migration = Session::open(&database);
    migration.execute("BEGIN; LOCK big");
    wait_for_blocked(&lake, "big");
    assert_flows(&database, &lake);
    migration.execute("COMMIT");
    lake.wait_for("SELECT count(*) FROM public.big", "600");
    assert!(!running.stop().repeated_work());
}
