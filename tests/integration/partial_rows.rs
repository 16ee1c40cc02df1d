//! Rows that the log describes only in part, or before it is known whether their transaction commits.

use crate::support::{
    Database, Engine, Lake, Reader, Server, assert_mirrors, assert_never_diverged, causes_recopy, wait_until,
};

#[test]
fn minimal_and_noblob_images_are_completed() {
    for database in [Database::mysql(), Database::mariadb()] {
        let lake = Lake::new();
        let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
        recopies(
            "CREATE TABLE t (id INT PRIMARY KEY AUTO_INCREMENT, n INT DEFAULT 3, word VARCHAR(9) NOT NULL DEFAULT 'é''s', body TEXT, day DATE DEFAULT '2020-02-29',
               price DECIMAL(5,2) DEFAULT 1.5, e ENUM('a', 'b') NOT NULL, at TIMESTAMP(6) DEFAULT CURRENT_TIMESTAMP(6) ON UPDATE CURRENT_TIMESTAMP(6),
               size INT AS (LENGTH(body)) STORED);
             CREATE TABLE bag (n INT DEFAULT 4, body TEXT); INSERT INTO bag VALUES (1, 'x'), (1, 'x'), (1, 'y');
             INSERT INTO t (body) VALUES ('one'), ('two'), ('three');",
        );
        for (image, n) in [("MINIMAL", 10), ("NOBLOB", 20)] {
            assert!(!recopies(&format!(
                "SET binlog_row_image = {image}; INSERT INTO t () VALUES (); UPDATE t SET n = {n} WHERE id = 1; UPDATE t SET id = id + 100 WHERE id > 1;
                 ALTER TABLE t ALTER n SET DEFAULT {n}; INSERT INTO t (body) VALUES ('new'); UPDATE t SET body = NULL WHERE id = 1;
                 DELETE FROM t WHERE id > 1 LIMIT 1; UPDATE bag SET n = {n} LIMIT 1; INSERT INTO bag (body) VALUES ('z'); DELETE FROM bag WHERE n = 1 LIMIT 1;"
            )), "{image}");
        }
        assert_mirrors(&lake, &database, &[Reader::Python, Reader::Rust]);
        recopies("ALTER TABLE t ADD twice INT AS (n * 2);");
        let leaves_virtual_columns_out = database.server.engine == Engine::MariaDb;
        for sql in ["UPDATE t SET n = n + 1", "INSERT INTO t () VALUES ()"] {
            assert_eq!(recopies(&format!("SET binlog_row_image = MINIMAL; {sql};")), leaves_virtual_columns_out);
        }
        recopies("ALTER TABLE t DROP twice, ADD f FLOAT DEFAULT 1.2345678;");
        recopies("ALTER TABLE t RENAME TO u, COMMENT 'a second clause makes inlet read the definition again';");
        assert!(
            recopies("SET binlog_row_image = MINIMAL; INSERT INTO u () VALUES ();"),
            "the catalog rounds that default"
        );
    }
}

#[test]
fn partial_json_is_applied() {
    let (database, lake) = (Database::mysql(), Lake::new());
    let recopies =
        |sql: &str| causes_recopy(&lake, &database, &format!("SET binlog_row_value_options = PARTIAL_JSON; {sql}"));
    recopies(
        r#"CREATE TABLE t (id INT PRIMARY KEY, other JSON, doc JSON);
           INSERT INTO t VALUES (1, '[1]', JSON_OBJECT('pad', REPEAT('x', 900), 'list', JSON_ARRAY(1, 2.5, 'three', JSON_OBJECT('a b', 'long text')), 'zz', 1));"#,
    );
    for change in [
        "JSON_SET(doc, '$.zz', 7)",
        r#"JSON_REPLACE(doc, '$.list[last]."a b"', 'short', '$.list[0]', TRUE)"#,
        "JSON_SET(JSON_REMOVE(doc, '$.list[1]'), '$.b', DATE '2024-02-29', '$.list[9]', JSON_ARRAY())",
        r#"JSON_SET(doc, '$."é\\"long"', 1.50, '$.list[last-1]', NULL)"#,
        "JSON_REMOVE(doc, '$.zz', '$.missing')",
    ] {
        assert!(
            !recopies(&format!("UPDATE t SET doc = {change}, other = JSON_SET(other, '$[0]', id + RAND());")),
            "{change}"
        );
    }
    assert!(recopies("SET binlog_row_image = MINIMAL; UPDATE t SET doc = JSON_SET(doc, '$.pad', 'y');"));
}

#[test]
fn partial_rows_during_a_copy_are_completed() {
    for database in [Database::postgres(), Database::mysql(), Database::mariadb()] {
        let lake = Lake::new();
        let (storage, session) = match database.is_postgres() {
            true => ("ALTER TABLE t ALTER body SET STORAGE EXTERNAL;", ""),
            false => ("", "SET binlog_row_image = MINIMAL;"),
        };
        database.execute(&format!(
            "CREATE TABLE t (id INT, code VARCHAR(5), n INT, body TEXT, PRIMARY KEY (id, code)); {storage}
             INSERT INTO t WITH RECURSIVE s (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < 900) SELECT i, 'é', 0, REPEAT(CONCAT(i + 1000), 640) FROM s;"
        ));
        let load = database.start_workload(move |round| {
            let [a, b, c] = [7, 11, 13].map(|step| round * step % 900);
            let pause = if session.is_empty() { "SELECT pg_sleep(0.01)" } else { "DO SLEEP(0.01)" };
            let rare = if round % 9 == 0 {
                format!("UPDATE t SET id = -id WHERE id IN ({b}, -{b}); DELETE FROM t WHERE id = {c} AND n > 0;")
            } else {
                String::new()
            };
            format!("{session} UPDATE t SET n = n + 1 WHERE id IN ({a}, {c}, -{a}); {rare} {pause};")
        });
        let running = lake.start_sync(&database.url(), &["--copy-rate", "400"]);
        wait_until("the copy ends", || lake.status()["tables"][0]["state"] == "current");
        drop(load);
        assert!(lake.status()["changes"].as_u64() > Some(20), "too little was changed during the copy");
        assert_never_diverged(&running.stop());
        assert!(!causes_recopy(&lake, &database, ""));
    }
}

#[test]
fn a_prepared_xa_transaction_waits_for_its_commit_or_rollback_across_restarts() {
    // On a shared server, another test's pipeline that starts before the commit or rollback would have to copy its
    // tables again.
    for server in [Server::mysql(&["--gtid-mode=ON", "--enforce-gtid-consistency"]), Server::mariadb(&[])] {
        let database = Database::new(server);
        let (lake, name) = (Lake::new(), &database.name);
        let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
        let prepare = |xid: &str, sql: &str| {
            format!("XA START '{name}', '{xid}'; {sql} XA END '{name}', '{xid}'; XA PREPARE '{name}', '{xid}';")
        };
        recopies("CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 0), (2, 0);");
        assert!(!recopies(&prepare("kept", "UPDATE t SET n = 1 WHERE id = 1; INSERT INTO t VALUES (3, 1);")));
        assert!(!recopies(&prepare("undone", "DELETE FROM t WHERE id = 2;")));
        let late = Lake::new();
        late.sync(&database.url(), &[]);
        assert!(!recopies(&format!("XA ROLLBACK '{name}', 'undone'; XA COMMIT '{name}', 'kept';")));
        assert!(crate::support::causes_recopy(&late, &database, ""));
        assert!(!recopies(&format!(
            "XA START '{name}'; UPDATE t SET n = 5; XA END '{name}'; XA COMMIT '{name}' ONE PHASE;"
        )));
    }
}

#[test]
fn postgres_generated_columns_are_computed() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
    // Not every build has ICU.
    let collation = database.execute("SELECT max(collname) FROM pg_collation WHERE collname IN ('C', 'und-x-icu')");
    recopies(&format!(
        r#"CREATE TABLE t (id INT PRIMARY KEY, title TEXT COLLATE "{collation}", body TEXT, price NUMERIC(6,2), n INT,
             loud TEXT GENERATED ALWAYS AS (upper(title)) STORED, third NUMERIC(5,1) GENERATED ALWAYS AS (price / 3) STORED,
             size INT GENERATED ALWAYS AS (length(body)) STORED, one INT[] GENERATED ALWAYS AS (ARRAY[1]) STORED,
             words TSVECTOR GENERATED ALWAYS AS (to_tsvector('simple', title || ' ' || left(body, 20))) STORED);
           ALTER TABLE t ALTER body SET STORAGE EXTERNAL; INSERT INTO t VALUES (1, 'é', repeat('a b ', 2000), 10, 0);
           CREATE TABLE bag (n INT, twice INT GENERATED ALWAYS AS (n * 2) STORED); ALTER TABLE bag REPLICA IDENTITY FULL;
           CREATE TABLE odd (n INT, id INT GENERATED ALWAYS AS (n + 1) STORED PRIMARY KEY); ALTER TABLE odd REPLICA IDENTITY FULL;
           INSERT INTO bag VALUES (1), (1); INSERT INTO odd VALUES (1), (5);"#,
    ));
    assert!(!recopies(
        "INSERT INTO t SELECT i, 'ü' || i, repeat('c ', 2000 + i), i FROM generate_series(2, 900) i; UPDATE t SET n = 1 WHERE id < 4;
         UPDATE t SET title = 'new' WHERE id = 1; UPDATE t SET id = -1 WHERE id = 1; UPDATE t SET price = NULL WHERE id = 2; DELETE FROM t WHERE id = 3;
         UPDATE bag SET n = 2; INSERT INTO bag VALUES (3); DELETE FROM bag WHERE n = 3; UPDATE odd SET n = 2 WHERE n = 1; DELETE FROM odd WHERE n = 5;"
    ));
    assert_mirrors(&lake, &database, &[Reader::Rust]);
}

#[test]
fn untouched_large_values_need_no_lookup_on_the_source() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute_as_admin(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT, body TEXT); ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
         INSERT INTO t VALUES (1, 0, repeat('x', 9000)); GRANT SELECT ON t TO {}; CREATE PUBLICATION p FOR TABLE t;",
        database.name
    ));
    let url = format!("{}?publication=p", database.url());
    lake.sync(&url, &[]);
    database.execute_as_admin(&format!(
        "REVOKE SELECT ON t FROM {}; UPDATE t SET n = 1; UPDATE t SET id = 2;",
        database.name
    ));
    lake.sync(&url, &[]);
    assert_eq!(lake.sql("SELECT id, n, length(body) FROM public.t"), "2,1,9000");
}
