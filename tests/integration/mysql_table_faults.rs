//! A table of MySQL or MariaDB that is locked, or that cannot be mirrored, holds up no other table.

use serde_json::Value;

use crate::support::{Database, Engine, Lake, MySqlSession, Reader, Server, assert_mirrors, wait_until};

const GOOD: &str = "CREATE TABLE good (id INT AUTO_INCREMENT PRIMARY KEY); INSERT INTO good VALUES ();";

/// Writes to the table `good`, and waits until the lake has the row.
#[track_caller]
fn assert_others_go_on(database: &Database, lake: &Lake) {
    let count = database.execute("INSERT INTO good VALUES (); SELECT count(*) FROM good");
    lake.wait_for(&format!("SELECT count(*) FROM {}.good", database.name), &count);
}

/// The statement in a failed table's `help`, which reads "run `…`".
pub fn statement_in(failed: &Value) -> &str {
    let help = failed["help"].as_str().unwrap().strip_prefix("run `").unwrap();
    &help[..help.rfind('`').unwrap()]
}

/// A database whose user may see which sessions hold locks.
fn with_visible_locks(engine: Engine) -> Database {
    let database = Database::new(engine.start_node());
    if engine == Engine::MySql {
        let grant = |table| format!("GRANT SELECT ON performance_schema.{table} TO {};", database.name);
        database.execute(&["metadata_locks", "threads"].map(grant).concat());
    }
    database
}

#[track_caller]
fn wait_until_blocked_by(database: &Database, lake: &Lake, table: &str, session: &MySqlSession) {
    let status = database.wait_for_status(lake, table, "waiting_for", "a lock on the table");
    let blockers = status["blocked_by"].as_str().unwrap();
    assert!(blockers.split([' ', ',']).any(|word| word == session.id), "{status}");
}

#[test]
fn locked_new_tables_wait_and_take_no_connection_from_other_copies() {
    for engine in [Engine::MySql, Engine::MariaDb] {
        let (database, lake) = (with_visible_locks(engine), Lake::new());
        database.execute(GOOD);
        let running = lake.start_sync(&database.url(), &["--copy-connections", "1"]);
        assert_others_go_on(&database, &lake);
        running.signal("STOP");
        let locker = MySqlSession::after(
            &database,
            "CREATE TABLE keyed (id INT PRIMARY KEY); CREATE TABLE bare (n INT); LOCK TABLES keyed WRITE, bare WRITE;
             INSERT INTO keyed VALUES (1); INSERT INTO bare VALUES (1);",
        );
        running.signal("CONT");
        for table in ["keyed", "bare"] {
            wait_until_blocked_by(&database, &lake, table, &locker);
        }
        assert_others_go_on(&database, &lake);
        database.execute("CREATE TABLE later LIKE good; INSERT INTO later VALUES (7);");
        lake.wait_for(&format!("SELECT id FROM {}.later", database.name), "7");
        drop(locker);
        for table in ["keyed", "bare"] {
            database.wait_for_status(&lake, table, "state", "current");
            wait_until("the wait is over", || database.status_in(&lake, table)["blocked_by"].is_null());
        }
        assert!(!running.stop().retried());
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
    }
}

#[test]
fn an_exclusive_lock_holds_up_neither_the_start_nor_the_log() {
    for engine in [Engine::MySql, Engine::MariaDb] {
        let (database, lake) = (with_visible_locks(engine), Lake::new());
        database.execute(&format!(
            "{GOOD} CREATE TABLE altered (id INT PRIMARY KEY); INSERT INTO altered VALUES (1); CREATE TABLE z (n INT);"
        ));
        lake.sync(&database.url(), &[]);
        database.execute(
            "ALTER TABLE altered ADD n INT AS (id + 1); INSERT INTO altered (id) VALUES (2);
             CREATE TABLE fresh LIKE good; INSERT INTO fresh VALUES (3);",
        );
        // The rename locks its tables in the order of their names, and holds those locks while it waits for the last.
        let (reader, renamer) =
            (MySqlSession::after(&database, "BEGIN; SELECT * FROM z;"), MySqlSession::after(&database, ""));
        renamer.start("RENAME TABLE altered TO x, fresh TO y, z TO zz;");
        let state = format!("SELECT state FROM information_schema.processlist WHERE id = {}", renamer.id);
        wait_until("the rename waits", || database.execute(&state).contains("metadata lock"));

        let running = lake.start_sync(&database.url(), &[]);
        for table in ["altered", "fresh"] {
            wait_until_blocked_by(&database, &lake, table, &renamer);
        }
        assert_others_go_on(&database, &lake);
        database.wait_for_status(&lake, "altered", "state", "stale");
        database.execute(&format!("KILL QUERY {}", renamer.id));
        drop((renamer, reader));
        lake.wait_for(&format!("SELECT n FROM {}.altered ORDER BY n", database.name), "2 3");
        database.wait_for_status(&lake, "fresh", "state", "current");
        assert!(!running.stop().retried());
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
    }
}

#[test]
fn a_table_that_may_not_be_read_fails_until_its_help_is_followed() {
    for server in [Server::mysql(&[]), Server::mariadb(&[])] {
        let (database, lake) = (Database::new(server), Lake::new());
        let user = &database.name;
        database.execute(&format!(
            "{GOOD} CREATE TABLE revoked (id INT PRIMARY KEY); CREATE TABLE unreadable LIKE good; CREATE TABLE unseen LIKE good;
             INSERT INTO unreadable VALUES (1);
             GRANT SELECT ON good TO {user}; GRANT SELECT ON revoked TO {user}; GRANT INSERT ON unreadable TO {user};
             REVOKE SELECT ON {user}.* FROM {user};"
        ));
        let running = lake.start_sync(&database.url(), &[]);
        database.wait_for_status(&lake, "revoked", "state", "current");
        database.execute(&format!(
            "REVOKE SELECT ON revoked FROM {user}; ALTER TABLE revoked ADD n INT AS (id); INSERT INTO revoked (id) VALUES (1);"
        ));
        let failures = ["revoked", "unreadable"].map(|table| database.wait_for_status(&lake, table, "state", "failed"));
        assert_others_go_on(&database, &lake);
        for failed in &failures {
            database.execute(statement_in(failed));
        }
        database.execute(&format!("GRANT SELECT ON unseen TO {user}"));
        for table in ["revoked", "unreadable", "unseen"] {
            database.wait_for_status(&lake, table, "state", "current");
        }
        assert!(!running.stop().retried());
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
    }
}

#[test]
fn cascades_pass_through_a_table_that_has_failed() {
    let (database, lake) = (Database::mariadb(), Lake::new());
    database.execute(&format!(
        "{GOOD} CREATE TABLE top (id INT PRIMARY KEY); INSERT INTO top VALUES (1), (2), (3);
         CREATE TABLE middle (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES top (id) ON DELETE CASCADE) SELECT * FROM top;
         CREATE TABLE bottom (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES middle (id) ON DELETE CASCADE) SELECT * FROM top;
         CREATE TABLE dropped (id INT) WITH SYSTEM VERSIONING;"
    ));
    let (running, bottom) =
        (lake.start_sync(&database.url(), &[]), format!("SELECT id FROM {}.bottom ORDER BY id", database.name));
    lake.wait_for(&bottom, "1 2 3");
    database.execute("ALTER TABLE middle ADD SYSTEM VERSIONING");
    for table in ["middle", "dropped"] {
        let failed = database.wait_for_status(&lake, table, "state", "failed");
        assert!(failed["help"].as_str().unwrap().contains("drop its versioning"), "{failed}");
    }
    database.execute("DELETE FROM top WHERE id = 1");
    lake.wait_for(&bottom, "2 3");
    assert_others_go_on(&database, &lake);
    database.execute("ALTER TABLE middle DROP SYSTEM VERSIONING; DROP TABLE dropped;");
    database.wait_for_status(&lake, "middle", "state", "current");
    database.execute("DELETE FROM top WHERE id = 2");
    lake.wait_for(&bottom, "3");
    running.stop();
    lake.sync(&database.url(), &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}
