//! What is particular to MySQL.

use crate::support::{Database, Lake, Reader, Server, assert_mirrors, recopies, wait_until};

#[test]
fn an_empty_database_is_a_fine_start() {
    for database in [Database::mysql(), Database::mysql_with_gtids()] {
        let lake = Lake::new();
        let running = lake.follow(&database.url(), &[]);
        wait_until("the first checkpoint", || lake.status()["position"].is_string());
        database.execute(
            "CREATE TABLE `a``b; --` (`the ``key``` VARCHAR(9) PRIMARY KEY); INSERT INTO `a``b; --` VALUES ('x');
             CREATE TABLE Filled (id INT PRIMARY KEY) SELECT 1 AS id; CREATE TABLE vacant (id INT PRIMARY KEY);",
        );
        lake.wait_for(&format!("SELECT * FROM {}.\"a`b; --\"", database.name), "x");
        database.execute("DROP TABLE `a``b; --`; INSERT INTO Filled VALUES (2);");
        lake.wait_for(&format!("SELECT count(*) FROM {}.Filled", database.name), "2");
        running.stop();
        lake.sync(&database.url(), &[]);
        assert_mirrors(&lake, &database, &[Reader::Inlet, Reader::Python, Reader::Rust]);
    }
}

#[test]
fn a_change_is_derived_where_that_is_certain_and_copied_otherwise() {
    for database in [Database::mysql(), Database::mysql_with_gtids()] {
        let lake = Lake::new();
        let recopies = |sql| recopies(&lake, &database, sql);
        recopies("CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(5)); INSERT INTO t VALUES (1, 'a');");
        assert!(!recopies(
            "INSERT INTO t VALUES (2, 'b'); ALTER TABLE t ADD n INT UNSIGNED FIRST, ADD e ENUM('x', 'y''s') NULL;
             INSERT INTO t VALUES (4294967295, 3, 'c', 'y''s'); ALTER TABLE t ADD l TEXT CHARACTER SET latin1 AFTER id; UPDATE t SET l = 'é' WHERE id = 1;"
        ));
        assert!(!recopies(
            "CREATE INDEX i ON t (n); ALTER TABLE t DROP INDEX i; OPTIMIZE TABLE t; FLUSH BINARY LOGS; CREATE TABLE IF NOT EXISTS t (a INT);"
        ));
        assert!(!recopies(
            "SET binlog_transaction_compression = ON; UPDATE t SET l = REPEAT('z', 9000); DELETE FROM t WHERE id = 2;"
        ));
        assert_mirrors(&lake, &database, &Reader::ALL);
        assert!(!recopies("TRUNCATE t; INSERT INTO t (id, name) VALUES (4, 'd'), (5, 'e');"));

        assert!(recopies("ALTER TABLE t ADD grade INT NOT NULL;"));
        assert!(recopies("SET binlog_row_image = MINIMAL; UPDATE t SET n = 8;"));
        assert!(recopies("SET binlog_format = STATEMENT; UPDATE t SET n = 9;"));
        assert!(!recopies("CREATE INDEX f ON t ((n + 1)); UPDATE t SET n = 10;"));

        assert!(recopies("ALTER TABLE t ADD twice INT AS (n * 2), DROP PRIMARY KEY, ADD PRIMARY KEY (name);"));
        assert!(!recopies("UPDATE t SET n = 12;"));
        assert_mirrors(&lake, &database, &[Reader::Python, Reader::Rust]);
    }
}

#[test]
fn only_a_change_that_can_cascade_copies_the_children_again() {
    let (database, lake) = (Database::mysql_with_gtids(), Lake::new());
    let recopies = |sql| recopies(&lake, &database, sql);
    recopies(
        "CREATE TABLE a (id INT PRIMARY KEY, n INT); INSERT INTO a VALUES (1, 0), (2, 0), (3, 0);
         CREATE TABLE b (id INT PRIMARY KEY, a INT, FOREIGN KEY (a) REFERENCES a (id) ON DELETE CASCADE ON UPDATE CASCADE);
         CREATE TABLE c (id INT PRIMARY KEY, b INT, FOREIGN KEY (b) REFERENCES b (id) ON DELETE SET NULL);
         INSERT INTO b VALUES (1, 1), (2, 2), (3, 3); INSERT INTO c VALUES (1, 1), (2, 2);",
    );
    assert!(!recopies("UPDATE a SET n = 1; SET foreign_key_checks = 0; DELETE FROM a WHERE id = 3;"));
    assert!(recopies("UPDATE a SET id = 9 WHERE id = 2;"));
    assert!(recopies("DELETE FROM a WHERE id = 1;"));
}

#[test]
fn a_purged_log_is_closed_by_a_new_copy_and_another_server_is_refused() {
    for options in [&[][..], &["--gtid-mode=ON", "--enforce-gtid-consistency"]] {
        let (database, lake) = (Database::new(Server::mysql(options)), Lake::new());
        recopies(&lake, &database, "CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE gone (id INT PRIMARY KEY);");
        database.execute("INSERT INTO t VALUES (1); DROP TABLE gone; FLUSH BINARY LOGS;");
        let newest = database.execute("SHOW BINARY LOG STATUS").split('\t').next().unwrap().to_owned();
        wait_until("the log is purged", || {
            database.execute(&format!("PURGE BINARY LOGS TO '{newest}'; SHOW BINARY LOGS")).lines().count() == 1
        });
        assert!(recopies(&lake, &database, "INSERT INTO t VALUES (2);"));

        let other = Database::mysql_with_gtids();
        lake.try_sync(&other.url(), &["--name", &database.name]).failed(1, "another MySQL server", "another warehouse");
        database.execute("SET GLOBAL binlog_format = MIXED");
        lake.try_sync(&database.url(), &[]).failed(1, "binlog_format is MIXED", "binlog_format = 'ROW'");
    }
}

#[test]
fn tables_that_cannot_be_exact_are_refused() {
    for (columns, cause) in [
        ("id INT", "no primary key"),
        ("id INT PRIMARY KEY, place POINT", "the type point of place"),
        ("id INT PRIMARY KEY, word TEXT CHARSET ujis", "character set ujis"),
        ("id INT PRIMARY KEY, icon ENUM('📦')", "a label of icon"),
    ] {
        let database = Database::mysql();
        database.execute(&format!("CREATE TABLE t ({columns})"));
        Lake::new().try_sync(&database.url(), &[]).failed(1, cause, "--exclude");
    }
}

#[test]
fn tagged_gtids_resume() {
    let (database, lake) = (Database::mysql_with_gtids(), Lake::new());
    recopies(&lake, &database, "CREATE TABLE t (id INT PRIMARY KEY);");
    for id in 1..3 {
        assert!(!recopies(
            &lake,
            &database,
            &format!("SET gtid_next = 'AUTOMATIC:nightly'; INSERT INTO t VALUES ({id});")
        ));
    }
    assert_eq!(lake.status()["changes"], 2);
}

#[test]
fn a_cut_connection_is_opened_again() {
    let (database, lake) = (Database::mysql(), Lake::new());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);");
    let (running, count) = (lake.follow(&database.url(), &[]), format!("SELECT count(*) FROM {}.t", database.name));
    lake.wait_for(&count, "1");
    let reader = format!(
        "SELECT id FROM information_schema.processlist WHERE user = '{}' AND command LIKE 'Binlog%'",
        database.name
    );
    database.execute(&format!("KILL {}; INSERT INTO t VALUES (2);", database.execute(&reader)));
    lake.wait_for(&count, "2");
    assert!(running.stop().contains("trying again"));
}

#[test]
fn tls_is_verified_as_far_as_the_url_asks() {
    let (database, lake) = (Database::mysql(), Lake::new());
    let (url, authority) = (database.url(), database.server.file("ca.pem"));
    let checked = |url: &str| format!("{url}?ssl-mode=VERIFY_IDENTITY&ssl-ca={}", authority.display());
    lake.sync(&format!("{url}?ssl-mode=DISABLED"), &[]);
    lake.sync(&checked(&url.replace("127.0.0.1", "localhost")), &[]);
    lake.try_sync(&checked(&url), &[]).failed(1, "not valid for name", "ssl-mode");
    lake.try_sync(&format!("{url}?ssl-mode=VERIFY_CA"), &[]).failed(1, "UnknownIssuer", "ssl-ca");
}
