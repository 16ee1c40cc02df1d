//! When a session logs a write as a statement, inlet copies again only the tables that the statement can have changed.

use crate::support::{Database, Engine, Lake, Reader, Server, assert_mirrors};

/// These options enable the server's general log, which shows which tables were read.
const LOGS_QUERIES: [&str; 3] = ["--general-log", "--log-output=TABLE", "--log-bin-trust-function-creators"];

const TABLES: &str = "
    CREATE TABLE t (id INT PRIMARY KEY, n INT); CREATE TABLE big LIKE t; CREATE TABLE audit LIKE t; CREATE TABLE counts LIKE t;
    CREATE TABLE child (id INT PRIMARY KEY, t INT, FOREIGN KEY (t) REFERENCES t (id) ON DELETE CASCADE);
    INSERT INTO t VALUES (1, 0), (2, 0), (3, 0); INSERT INTO child VALUES (1, 1), (2, 2), (3, 3); INSERT INTO big VALUES (7, 0);
    INSERT INTO audit VALUES (0, 0); INSERT INTO counts VALUES (1, 0); CREATE VIEW seen AS SELECT id, n FROM t;
    CREATE PROCEDURE bump() UPDATE counts SET n = n + LENGTH('it''s');
    DELIMITER //
    CREATE FUNCTION tally() RETURNS INT BEGIN CALL bump(); RETURN 1; END //
    DELIMITER ;
    CREATE TRIGGER noted AFTER UPDATE ON t FOR EACH ROW UPDATE audit SET n = n + 1;";

/// Logs `sql` as statements, syncs and compares. Returns the tables that were copied.
fn copied_after(lake: &Lake, database: &Database, sql: &str) -> String {
    database.execute(&format!("TRUNCATE mysql.general_log; SET binlog_format = STATEMENT; {sql}"));
    println!("{}", lake.sync(&database.url(), &[]));
    let queries = database
        .execute("SELECT CONVERT(argument USING utf8mb4) FROM mysql.general_log WHERE command_type = 'Execute'");
    assert_mirrors(lake, database, &[Reader::Inlet]);
    let copied = database.tables().into_iter().filter(|table| queries.contains(&format!("`{table}` t FORCE")));
    Vec::from_iter(copied).join(" ")
}

#[test]
fn the_catalog_determines_which_tables_a_statement_can_change() {
    for server in [Server::mysql(&LOGS_QUERIES), Server::mariadb(&LOGS_QUERIES)] {
        let (database, lake) = (Database::new(server), Lake::new());
        let user = &database.name;
        database.execute(&format!(
            "{}\nGRANT SELECT ON *.* TO {user}; GRANT TRIGGER, SHOW VIEW ON {user}.* TO {user};",
            TABLES.replace("\n    ", "\n")
        ));
        lake.sync(&database.url(), &[]);
        for (sql, expected) in [
            ("INSERT INTO t SELECT id, ASCII('a') FROM big", "t"),
            ("UPDATE seen SET n = 1", "audit t"),
            ("DELETE FROM t WHERE id = 1", "child t"),
            ("INSERT INTO big VALUES (8, tally())", "big counts"),
            // The catalog no longer has the trigger when the statement is read.
            ("UPDATE t SET n = 2; DROP TRIGGER noted", "audit big child counts t"),
            ("UPDATE t SET n = 3", "t"),
        ] {
            assert_eq!(copied_after(&lake, &database, sql), expected, "{sql}");
        }
    }
}

#[test]
fn a_user_who_sees_no_triggers_misses_nothing() {
    for server in [Server::mysql(&LOGS_QUERIES), Server::mariadb(&LOGS_QUERIES)] {
        let (database, lake) = (Database::new(server), Lake::new());
        let (name, is_mysql) = (&database.name, database.server.engine == Engine::MySql);
        database.execute(&format!(
            "{}\nCREATE DATABASE other; CREATE TABLE other.t (id INT); CREATE TABLE other.plain (id INT);
             CREATE TRIGGER other.crosses AFTER INSERT ON other.t FOR EACH ROW UPDATE {name}.counts SET n = n + 1;",
            TABLES.replace("\n    ", "\n")
        ));
        lake.sync(&database.url(), &[]);
        // MySQL records the time of a table's last write only to the second.
        let copied = |sql: &str| copied_after(&lake, &database, &format!("DO SLEEP(1.2); {sql}"));
        assert_eq!(copied("UPDATE t SET n = 1"), if is_mysql { "audit t" } else { "audit big child counts t" });
        assert_eq!(copied("USE other; INSERT INTO plain VALUES (1)"), "");
        if is_mysql {
            assert_eq!(copied("USE other; INSERT INTO t VALUES (1)"), "counts");
        }
    }
}

#[test]
fn a_logged_load_copies_only_its_table() {
    let (database, lake) = (Database::new(Server::mariadb(&LOGS_QUERIES)), Lake::new());
    let user = &database.name;
    database.execute(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE big LIKE t; GRANT TRIGGER ON {user}.* TO {user};
         SELECT 1 INTO OUTFILE 'rows.txt';"
    ));
    lake.sync(&database.url(), &[]);
    assert_eq!(copied_after(&lake, &database, "LOAD DATA INFILE 'rows.txt' INTO TABLE t"), "t");
}
