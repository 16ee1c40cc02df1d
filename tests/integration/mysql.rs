//! What is particular to MySQL.

use crate::support::{Database, Lake, Reader, Server, assert_mirrors, causes_recopy, wait_until};

#[test]
fn a_pipeline_can_start_on_an_empty_database() {
    for database in [Database::mysql(), Database::mysql_with_gtids()] {
        let lake = Lake::new();
        let running = lake.start_sync(&database.url(), &[]);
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
fn compressed_transactions_and_functional_indexes_need_no_copy() {
    let (database, lake) = (Database::mysql(), Lake::new());
    causes_recopy(
        &lake,
        &database,
        "CREATE TABLE t (id INT PRIMARY KEY, l TEXT); INSERT INTO t VALUES (1, ''), (2, '');",
    );
    let sql = "CREATE INDEX f ON t ((id + 1)); SET binlog_transaction_compression = ON; UPDATE t SET l = REPEAT('z', 9000); DELETE FROM t WHERE id = 2;";
    assert!(!causes_recopy(&lake, &database, sql));
}

#[test]
fn mariadb_has_a_log_of_its_own() {
    let server = Server::mariadb(&["--log-bin-compress", "--log-bin-compress-min-len=10", "--binlog-alter-two-phase"]);
    let (database, lake) = (Database::new(server), Lake::new());
    let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
    recopies(
        "CREATE TABLE t (id INT PRIMARY KEY, a INT, b INT, l TEXT UNIQUE); CREATE SEQUENCE s; INSERT INTO t VALUES (1, 1, 2, ''), (2, 1, 2, 'x');",
    );
    assert!(!recopies(
        "UPDATE t SET l = REPEAT(NEXTVAL(s), 9000); SET gtid_domain_id = 7; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (3, 1, 1, 'compressed too');"
    ));
    database.execute_ignoring_errors("ALTER TABLE t DROP b, ADD UNIQUE (a);");
    assert!(!recopies("SET STATEMENT lock_wait_timeout = 9 FOR ALTER TABLE t NOWAIT CHANGE a b INT, CHANGE b a INT;"));
    assert!(lake.status()["position"].as_str().unwrap().contains(",7-1-2"));
    assert!(recopies("CREATE OR REPLACE TABLE t (id INT PRIMARY KEY) SELECT 5 AS id;"));
    database.execute("INSERT INTO t VALUES (6); FLUSH BINARY LOGS;");
    wait_until("the log is purged", || {
        database.execute("PURGE BINARY LOGS TO 'binlog.000002'; SHOW BINARY LOGS").lines().count() == 1
    });
    assert!(recopies(""));
    database.execute("ALTER TABLE t ADD SYSTEM VERSIONING");
    lake.try_sync(&database.url(), &[]).assert_failure(1, "system-versioned", "--exclude");
    lake.try_sync(&Database::mysql().url(), &["--name", &database.name]).assert_failure(
        1,
        "another MySQL server",
        "another warehouse",
    );
}

#[test]
fn neither_a_slow_commit_nor_a_purged_log_nor_another_server_loses_rows() {
    for options in [&[][..], &["--gtid-mode=ON", "--enforce-gtid-consistency"]] {
        let (database, lake) = (Database::new(Server::mysql(options)), Lake::new());
        database.execute("CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE gone (id INT); SET GLOBAL binlog_group_commit_sync_delay = 1000000;");
        // The copy starts while a commit is logged and not yet visible.
        let load = database.start_workload(|round| {
            format!("BEGIN; INSERT INTO t VALUES (10 + {round}); INSERT INTO gone VALUES (1); COMMIT; DO SLEEP(0.2);")
        });
        lake.sync(&database.url(), &[]);
        drop(load);
        causes_recopy(&lake, &database, "SET GLOBAL binlog_group_commit_sync_delay = 0");

        database.execute("INSERT INTO t VALUES (1); DROP TABLE gone; FLUSH BINARY LOGS;");
        let newest = database.execute("SHOW BINARY LOG STATUS").split('\t').next().unwrap().to_owned();
        wait_until("the log is purged", || {
            database.execute(&format!("PURGE BINARY LOGS TO '{newest}'; SHOW BINARY LOGS")).lines().count() == 1
        });
        assert!(causes_recopy(&lake, &database, "INSERT INTO t VALUES (2);"));

        let other = Database::mysql_with_gtids();
        lake.try_sync(&other.url(), &["--name", &database.name]).assert_failure(
            1,
            "another MySQL server",
            "another warehouse",
        );
        database.execute("SET GLOBAL binlog_format = MIXED");
        lake.try_sync(&database.url(), &[]).assert_failure(1, "binlog_format is MIXED", "binlog_format = 'ROW'");
    }
}

#[test]
fn tagged_gtids_resume() {
    let (database, lake) = (Database::mysql_with_gtids(), Lake::new());
    causes_recopy(&lake, &database, "CREATE TABLE t (id INT PRIMARY KEY);");
    for id in 1..3 {
        assert!(!causes_recopy(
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
    let (running, count) = (lake.start_sync(&database.url(), &[]), format!("SELECT count(*) FROM {}.t", database.name));
    lake.wait_for(&count, "1");
    let reader = format!(
        "SELECT id FROM information_schema.processlist WHERE user = '{}' AND command LIKE 'Binlog%'",
        database.name
    );
    database.execute(&format!("KILL {}; INSERT INTO t VALUES (2);", database.execute(&reader)));
    lake.wait_for(&count, "2");
    assert!(running.stop().retried());
}

#[test]
fn tls_is_verified_as_far_as_the_url_asks() {
    let (database, lake) = (Database::mysql().with_one_row(), Lake::new());
    let (url, authority) = (database.url(), database.server.file("ca.pem"));
    let checked = |url: &str| format!("{url}?ssl-mode=VERIFY_IDENTITY&ssl-ca={}", authority.display());
    lake.sync(&format!("{url}?ssl-mode=DISABLED"), &[]);
    lake.sync(&checked(&url.replace("127.0.0.1", "localhost")), &[]);
    lake.try_sync(&checked(&url), &[]).assert_failure(1, "not valid for name", "ssl-mode");
    lake.try_sync(&format!("{url}?ssl-mode=VERIFY_CA"), &[]).assert_failure(1, "UnknownIssuer", "ssl-ca");
}

#[test]
fn numbers_and_bytes_can_be_kept_as_text() {
    let (database, mut lake) = (Database::mysql(), Lake::new());
    let table = database.lake_table("t");
    let run = |lake: &mut Lake, columns: &str| {
        let file = lake.pipeline_file(&database, &[&format!("columns.as-text: {columns}")]);
        lake.run_for_log(&["run", file, "--once"])
    };
    database.execute(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT, price DECIMAL(5, 2), raw BLOB); INSERT INTO t VALUES (1, -7, 1.5, 'a');",
    );
    run(&mut lake, "unused");
    // This makes the checkpoint one of an earlier release, in which `n` kept its type despite the setting.
    let records = std::fs::read_dir(format!("{}/_inlet/{}", lake.warehouse, database.name)).unwrap();
    let mut edits = 0;
    for path in records.map(|entry| entry.unwrap().path()).filter(|path| path.to_str().unwrap().contains("checkpoint-"))
    {
        let record = std::fs::read_to_string(&path).unwrap();
        edits += record.matches("unused").count();
        std::fs::write(path, record.replace("converts_text_columns", "unknown").replace("unused", "n")).unwrap();
    }
    assert!(edits > 0);

    assert_eq!(run(&mut lake, "n").recopies_of("t"), 1);
    assert_eq!(lake.column_types(&table), "id INT, n STRING, price DECIMAL(5, 2), raw BYTES");
    run(&mut lake, "n, price, raw");
    database.execute("INSERT INTO t VALUES (2, -7, 1.5, 'a')");
    assert!(!run(&mut lake, "n, price, raw").repeated_work());
    assert_eq!(lake.column_types(&table), "id INT, n STRING, price STRING, raw STRING");
    assert_eq!(lake.sql(&format!("SELECT n, price, count(*) FROM {table} GROUP BY n, price, raw")), "-7,1.50,2");
    lake.run(&["verify", "pipeline.yaml"]).assert_success();
}
