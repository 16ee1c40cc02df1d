//! Foreign keys whose actions MySQL and MariaDB leave out of the log.

use crate::support::{Database, Lake, Reader, assert_mirrors, assert_never_diverged, causes_recopy, wait_until};

const BOTH: &str = "ON DELETE CASCADE ON UPDATE CASCADE";

fn are_derived(database: Database) {
    let lake = Lake::new();
    let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
    recopies(&format!(
        "CREATE TABLE a (id INT PRIMARY KEY, n INT);
         CREATE TABLE b (a INT, k INT, note TEXT, PRIMARY KEY (a, k), FOREIGN KEY (a) REFERENCES a (id) {BOTH});
         CREATE TABLE c (id INT PRIMARY KEY, a INT, k INT, note TEXT, FOREIGN KEY (a, k) REFERENCES b (a, k) ON DELETE SET NULL ON UPDATE CASCADE);
         CREATE TABLE link (a INT, other INT, FOREIGN KEY (a) REFERENCES a (id) {BOTH}, FOREIGN KEY (other) REFERENCES a (id) ON DELETE SET NULL);
         CREATE TABLE tree (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES tree (id) ON DELETE CASCADE);
         INSERT INTO a VALUES (1, 0), (2, 0), (3, 0), (4, 0), (5, 0), (6, 0); INSERT INTO b SELECT x.id, y.id, 'b' FROM a x, a y;
         INSERT INTO c SELECT a * 10 + k, a, k, 'c' FROM b; INSERT INTO link SELECT a, 6 FROM b;
         INSERT INTO tree VALUES (1, NULL), (2, 1), (3, 2), (4, 3), (5, NULL), (6, 5), (7, 7);"
    ));
    for sql in [
        "UPDATE a SET n = 1; SET foreign_key_checks = 0; DELETE FROM a WHERE id = 3;",
        "UPDATE a SET id = 9 WHERE id = 2;",
        "INSERT INTO b VALUES (1, 7, 'late'); UPDATE c SET a = 4 WHERE id = 11; DELETE FROM a WHERE id = 1;
         INSERT INTO a VALUES (1, 0); INSERT INTO b VALUES (1, 1, 'again'); INSERT INTO link VALUES (1, 1);",
        "BEGIN; UPDATE a SET id = 0 WHERE id = 4; UPDATE a SET id = 4 WHERE id = 5; UPDATE a SET id = 5 WHERE id = 0; COMMIT;",
        "SET binlog_row_image = MINIMAL; UPDATE c SET k = 2 WHERE id = 41; UPDATE b SET note = 'x'; DELETE FROM b WHERE k = 2; REPLACE INTO a VALUES (6, 6);",
        "UPDATE tree SET up = 4 WHERE id = 6; DELETE FROM tree WHERE id IN (2, 7);",
        "ALTER TABLE b ADD first INT FIRST; ALTER TABLE c RENAME COLUMN k TO kk; XA START 'cascade'; DELETE FROM a WHERE id = 9;
         XA END 'cascade'; XA PREPARE 'cascade'; XA COMMIT 'cascade';",
        "ALTER TABLE c DROP FOREIGN KEY c_ibfk_1; DELETE FROM a WHERE id = 4;
         SET foreign_key_checks = 0; ALTER TABLE c ADD FOREIGN KEY (a) REFERENCES a (id) ON DELETE CASCADE; SET foreign_key_checks = 1; DELETE FROM a WHERE id = 5;",
    ] {
        assert!(!recopies(sql), "{sql}");
    }
    assert_mirrors(&lake, &database, &Reader::ALL);
    recopies("ALTER TABLE a RENAME COLUMN id TO code; RENAME TABLE a TO z;");
    assert!(!recopies("DELETE FROM z;"));
}

#[test]
fn mysql_cascades_are_derived() {
    are_derived(Database::mysql());
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn mariadb_cascades_are_derived() {
    are_derived(Database::mariadb());
}

#[test]
fn two_keys_that_compete_for_a_column_have_the_table_copied_again() {
    let (database, lake) = (Database::mariadb(), Lake::new());
    let tables = format!(
        "CREATE TABLE a (id INT PRIMARY KEY); CREATE TABLE b (a INT PRIMARY KEY, FOREIGN KEY (a) REFERENCES a (id) {BOTH});
         CREATE TABLE c (id INT PRIMARY KEY, a INT, FOREIGN KEY (a) REFERENCES b (a) ON DELETE SET NULL, FOREIGN KEY (a) REFERENCES a (id) {BOTH});
         INSERT INTO a VALUES (1), (2); INSERT INTO b SELECT id FROM a; INSERT INTO c SELECT id, id FROM a;"
    );
    causes_recopy(&lake, &database, &tables);
    assert!(!causes_recopy(&lake, &database, "DELETE FROM b WHERE a = 1;"));
    assert!(causes_recopy(&lake, &database, "DELETE FROM a;"));
}

#[test]
fn text_keys_match_under_their_collation() {
    let mysql = ["utf8mb4_0900_ai_ci", "utf8mb4_general_ci", "utf8mb4_bin", "latin1_swedish_ci", "utf8mb4_0900_as_ci"];
    for (database, collations) in
        [(Database::mysql_with_gtids(), &mysql[..]), (Database::mariadb(), &["utf8mb4_unicode_ci"])]
    {
        let lake = Lake::new();
        for (n, collation) in collations.iter().enumerate() {
            database.execute(&format!(
                "CREATE TABLE p{n} (code VARCHAR(9) COLLATE {collation} PRIMARY KEY); INSERT INTO p{n} VALUES ('strasse'), ('cafe');
                 CREATE TABLE c{n} (id SERIAL, code VARCHAR(20) COLLATE {collation}, FOREIGN KEY (code) REFERENCES p{n} (code) {BOTH});
                 SET foreign_key_checks = 0; INSERT INTO c{n} (code) VALUES ('strasse'), ('Straße'), ('STRASSE  '), ('cafe'), ('CAFÉ'), ('cafe '), ('caf');"
            ));
        }
        causes_recopy(&lake, &database, "");
        let logs_cascades = database.execute("SHOW VARIABLES LIKE 'innodb_native_foreign_keys'").ends_with("OFF");
        for (n, collation) in collations.iter().enumerate() {
            let sql = format!("DELETE FROM p{n} WHERE code = 'strasse'; UPDATE p{n} SET code = 'Cafe';");
            assert_eq!(
                causes_recopy(&lake, &database, &sql),
                collation.contains("_as_") && !logs_cascades,
                "{collation}"
            );
        }
    }
}

#[test]
fn a_cascade_through_a_table_that_is_left_out_copies_its_children_again() {
    let (database, lake) = (Database::mariadb(), Lake::new());
    database.execute(&format!(
        "CREATE TABLE a (id INT PRIMARY KEY); CREATE TABLE b (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES a (id) {BOTH});
         CREATE TABLE c (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES b (id) {BOTH});
         INSERT INTO a VALUES (1), (2); INSERT INTO b SELECT * FROM a; INSERT INTO c SELECT * FROM a;"));
    lake.sync(&database.url(), &["--tables", "c"]);
    database.execute("DELETE FROM a WHERE id = 1");
    assert!(lake.sync(&database.url(), &["--tables", "c"]).recopies_of("c") > 0);
    assert_eq!(lake.sql(&format!("SELECT * FROM {}.c", database.name)), "2");
}

#[test]
fn a_copy_ends_although_cascades_never_do() {
    let (database, lake) = (Database::mysql_with_gtids(), Lake::new());
    database.execute(&format!(
        "CREATE TABLE a (id INT PRIMARY KEY); CREATE TABLE b (id INT PRIMARY KEY, a INT, FOREIGN KEY (a) REFERENCES a (id) {BOTH});
         CREATE TABLE c (id INT PRIMARY KEY, b INT, FOREIGN KEY (b) REFERENCES b (id) {BOTH});
         CREATE TABLE d (id INT PRIMARY KEY, a INT, note TEXT, FOREIGN KEY (a) REFERENCES a (id) ON DELETE SET NULL);
         SET cte_max_recursion_depth = 9000; INSERT INTO a WITH RECURSIVE s (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM s WHERE i < 2999) TABLE s;
         INSERT INTO b SELECT id, id * 7 % 3000 FROM a; INSERT INTO c SELECT id, id * 11 % 3000 FROM a; INSERT INTO d SELECT id, id * 13 % 3000, 'd' FROM a;"
    ));
    let load = database.start_workload(|round| {
        let (id, fresh) = (round * 17 % 3000, 3000 + round);
        format!(
            "DELETE FROM a WHERE id = {id}; INSERT INTO a VALUES ({id}); INSERT INTO b VALUES ({fresh}, {id});
             INSERT INTO c VALUES ({fresh}, {fresh}); UPDATE d SET a = {id} WHERE id = {round} % 3000; DO SLEEP(0.01);"
        )
    });
    let running = lake.start_sync(&database.url(), &["--copy-rate", "2000"]);
    wait_until("all copies end", || {
        lake.status()["tables"]
            .as_array()
            .is_some_and(|all| all.len() == 4 && all.iter().all(|table| table["state"] == "current"))
    });
    drop(load);
    let log = running.stop();
    assert_never_diverged(&log);
    assert_eq!((log.recopies_of("b"), log.recopies_of("d")), (0, 0), "{log}");
    assert!(!causes_recopy(&lake, &database, ""));
}

#[test]
fn a_copy_that_meets_both_cascades_and_partial_rows_starts_over() {
    let (database, lake) = (Database::mariadb(), Lake::new());
    database.execute(&format!(
        "CREATE TABLE a (id INT PRIMARY KEY); CREATE TABLE b (id INT PRIMARY KEY, a INT, n INT, FOREIGN KEY (a) REFERENCES a (id) {BOTH});
         INSERT INTO a VALUES (1), (2), (3); INSERT INTO b SELECT seq, 1 + seq % 3, 0 FROM seq_1_to_9000;"
    ));
    let running = lake.start_sync(&database.url(), &["--copy-rate", "10"]);
    wait_until("the copy starts", || running.log().copies_of("b") > 0);
    // The copy must start over whichever comes first, the cascade or the partial row.
    for sql in [
        "DELETE FROM a WHERE id = 1; UPDATE b SET n = 1 WHERE id = 1;",
        "UPDATE b SET n = 2 WHERE id = 1; DELETE FROM a WHERE id = 3;",
    ] {
        let before = running.log().needed_recopies_of("b");
        database.execute(&format!("SET binlog_row_image = MINIMAL; {sql}"));
        wait_until("the copy starts over", || running.log().needed_recopies_of("b") > before);
    }
    running.stop();
    causes_recopy(&lake, &database, "");
}

#[test]
fn a_cascade_too_large_for_memory_copies_the_children_again() {
    let (database, lake) = (Database::mariadb(), Lake::new());
    database.execute(&format!(
        "CREATE TABLE a (id INT PRIMARY KEY); CREATE TABLE b (id INT PRIMARY KEY, a INT, FOREIGN KEY (a) REFERENCES a (id) {BOTH});
         INSERT INTO a VALUES (0), (1), (2), (3); INSERT INTO b SELECT seq, LEAST(seq DIV 10000, 2) FROM seq_0_to_45000;"
    ));
    let sync = |sql: &str| {
        database.execute(sql);
        let log = lake.sync(&database.url(), &["--memory", "32MiB"]);
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
        log
    };
    sync("");
    assert!(!sync("DELETE FROM a WHERE id = 0; DELETE FROM a WHERE id = 1;").repeated_work());
    let log = sync("DELETE FROM a WHERE id = 2;");
    assert!(log.has_diverged("b") && log.recopies_of("b") > 0, "{log}");
}
