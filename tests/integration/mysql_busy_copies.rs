//! Copies of MySQL and MariaDB tables end although changes that they cannot apply never do.

use crate::support::{Database, Lake, Log, Server, assert_never_diverged, causes_recopy, wait_until};

const BOTH: &str = "ON DELETE CASCADE ON UPDATE CASCADE";
/// The table `numbers` has the ids 0 to 2,999. At [`RATE`], copying as many rows takes two seconds.
const NUMBERS: &str = "
    CREATE TEMPORARY TABLE numbers AS WITH RECURSIVE s (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM s WHERE i < 99)
    SELECT a.i * 100 + b.i AS id FROM s a, s b WHERE a.i < 30;";
const RATE: [&str; 2] = ["--copy-rate", "1500"];

/// Runs a pipeline under the workload until all tables are current at once, and asserts that their rows are exact.
#[track_caller]
fn becomes_current(database: &Database, workload: impl Fn(u32) -> String + Send + 'static) -> Log {
    let (lake, count) = (Lake::new(), database.tables().len());
    let load = database.start_workload(workload);
    let running = lake.start_sync(&database.url(), &RATE);
    wait_until("all copies end", || {
        let tables = lake.status()["tables"].as_array().cloned().unwrap_or_default();
        tables.len() == count && tables.iter().all(|table| table["state"] == "current")
    });
    drop(load);
    let log = running.stop();
    assert_never_diverged(&log);
    assert!(!causes_recopy(&lake, database, ""));
    log
}

/// A forest whose rows have their parents far away in the order of the key.
pub fn create_forest(database: &Database) {
    database.execute(&format!(
        "{NUMBERS} CREATE TABLE tree (id INT PRIMARY KEY, up INT, n INT, FOREIGN KEY (up) REFERENCES tree (id) ON DELETE CASCADE);
         SET foreign_key_checks = 0; INSERT INTO tree SELECT id, IF(id < 2400, id + 600, NULL), 0 FROM numbers;"
    ));
}

/// Moves a subtree out of one tree, deletes that tree, and uses two of its ids again.
pub fn change_forest(round: u32) -> String {
    let id = round * 7 % 600;
    format!(
        "UPDATE tree SET n = n + 1 WHERE id = ({round} * 31) % 3000; UPDATE tree SET up = NULL WHERE id = {id} + 600 AND {round} % 2;
         DELETE FROM tree WHERE id = {id} + 2400; INSERT IGNORE INTO tree VALUES ({id} + 2400, NULL, 7), ({id} + 1200, {id} + 2400, 7);
         DO SLEEP(0.1);"
    )
}

#[test]
fn a_table_whose_deletes_cascade_to_itself_becomes_current() {
    for (database, image) in [(Database::mysql_with_gtids(), "FULL"), (Database::mariadb(), "MINIMAL")] {
        create_forest(&database);
        let log = becomes_current(&database, move |round| {
            format!("SET binlog_row_image = {image}; {}", change_forest(round))
        });
        assert!(log.recopies_of("tree") >= 2, "{log}");
    }
}

#[test]
fn updates_and_deletes_cascade_through_other_tables_into_copies_with_and_without_a_key() {
    let database = Database::mariadb();
    database.execute(&format!(
        "{NUMBERS} CREATE TABLE users (id INT PRIMARY KEY) SELECT id FROM numbers WHERE id < 300;
         CREATE TABLE posts (user INT, k INT, PRIMARY KEY (user, k), FOREIGN KEY (user) REFERENCES users (id) {BOTH})
           SELECT id AS user, 0 AS k FROM users;
         CREATE TABLE comments (id INT PRIMARY KEY, user INT, k INT, up INT, FOREIGN KEY (user, k) REFERENCES posts (user, k) {BOTH},
           FOREIGN KEY (up) REFERENCES comments (id) ON DELETE CASCADE);
         CREATE TABLE views (user INT, k INT, FOREIGN KEY (user, k) REFERENCES posts (user, k) {BOTH});
         SET foreign_key_checks = 0; INSERT INTO views SELECT id % 300, 0 FROM numbers WHERE id < 1500;
         INSERT INTO comments SELECT id, id % 299, 0, IF(id < 1000, id + 500, NULL) FROM numbers WHERE id < 1500;"
    ));
    let log = becomes_current(&database, |round| {
        let (moved, deleted) = (round * 2 % 300, (round * 14 + 1) % 300);
        format!(
            "UPDATE users SET id = 1000 + {round} WHERE id = {moved}; DELETE FROM users WHERE id = {deleted};
             INSERT INTO users VALUES ({deleted}); INSERT INTO posts VALUES ({deleted}, 0); INSERT INTO views VALUES ({deleted}, 0);
             INSERT INTO comments VALUES (5000 + {round}, {deleted}, 0, NULL); DO SLEEP(0.1);"
        )
    });
    assert!(log.recopies_of("comments") >= 2 && log.recopies_of("views") >= 2, "{log}");
}

#[test]
fn a_copy_that_cannot_follow_its_changes_ends_with_the_rows_of_one_moment() {
    let transfer = "UPDATE t SET n = n + IF(id = 0, 1, -1) WHERE id IN (0, 2999);";
    let incomparable = "id INT PRIMARY KEY, n INT, code VARCHAR(9) COLLATE utf8mb4_czech_ci, FOREIGN KEY (code) REFERENCES p (code) ON UPDATE CASCADE";
    for (columns, engine, change) in [
        ("id INT PRIMARY KEY, n INT, code TEXT", "InnoDB", format!("SET binlog_format = STATEMENT; {transfer}")),
        (incomparable, "InnoDB", format!("{transfer} UPDATE p SET code = IF(code = 'a', 'b', 'a');")),
        ("id INT, n INT, code TEXT", "MyISAM", transfer.to_owned()),
    ] {
        let (database, lake) = (Database::mariadb(), Lake::new());
        database.execute(&format!(
            "{NUMBERS} CREATE TABLE p (code VARCHAR(9) COLLATE utf8mb4_czech_ci PRIMARY KEY); INSERT INTO p VALUES ('a');
             CREATE TABLE t ({columns}) ENGINE = {engine}; INSERT INTO t SELECT id, 0, 'a' FROM numbers;"
        ));
        let load = database.start_workload(move |_| format!("{change} DO SLEEP(0.05);"));
        let running = lake.start_sync(&database.url(), &[&RATE[..], &["--tables", "t"]].concat());
        lake.wait_for(&format!("SELECT count(*), sum(n), count(DISTINCT code) FROM {}.t", database.name), "3000,0,1");
        assert_ne!(database.status_in(&lake, "t")["state"], "current");
        drop(load);
        assert_never_diverged(&running.stop());
        causes_recopy(&lake, &database, "");
    }
}

#[test]
fn a_table_without_a_key_is_copied_under_constant_writes_without_the_right_to_lock_it() {
    let (database, lake) = (Database::new(Server::mysql(&["--binlog-group-commit-sync-delay=20000"])), Lake::new());
    database.execute("CREATE TABLE bare (n INT); INSERT INTO bare VALUES (0);");
    let loads = [(); 3].map(|()| database.start_workload(|_| "INSERT INTO bare VALUES (1), (-1);".repeat(10)));
    let running = lake.start_sync(&database.url(), &[]);
    lake.wait_for(&format!("SELECT count(*) % 2, sum(n) FROM {}.bare", database.name), "1,0");
    drop(loads);
    assert_never_diverged(&running.stop());
    causes_recopy(&lake, &database, "");
}

#[test]
fn a_backlog_that_outgrows_its_memory_is_given_up() {
    let (database, lake) = (Database::mariadb(), Lake::new());
    create_forest(&database);
    database.execute("ALTER TABLE tree ADD body MEDIUMTEXT");
    let load = database.start_workload(|round| {
        format!(
            "UPDATE tree SET body = REPEAT({round} % 10, 1000000) WHERE id = 2999;
             DELETE FROM tree WHERE id = {round} % 500 + 2400; DO SLEEP(0.05);"
        )
    });
    let running = lake.start_sync(&database.url(), &[&RATE[..], &["--memory", "32MiB"]].concat());
    // Each tree has five rows, and is deleted as a whole.
    lake.wait_for(&format!("SELECT count(*) % 5 FROM {}.tree", database.name), "0");
    assert_ne!(database.status_in(&lake, "tree")["state"], "current");
    drop(load);
    assert_never_diverged(&running.stop());
    causes_recopy(&lake, &database, "");
}
