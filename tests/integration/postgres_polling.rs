//! Postgres tables whose changes are not all in the log: tables without a replica identity, unlogged tables, and tables
//! with children.

use crate::support::{Database, Lake, PipelineFixture, Reader, Server, assert_mirrors, causes_recopy, wait_until};

fn key_of(lake: &Lake, table: &str) -> String {
    lake.metadata(table, "schema").pop().unwrap()["primaryKeys"].to_string()
}

#[test]
fn a_table_without_a_replica_identity_ends_equal_and_the_remedy_ends_its_polling() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
    let each = |sql: &str| String::from_iter(["bare", "late", "lost", "mute"].map(|table| sql.replace('#', table)));
    database.execute(
        "CREATE TABLE bare (id INT); CREATE TABLE late (id INT PRIMARY KEY DEFERRABLE);
         CREATE TABLE lost (id INT PRIMARY KEY); CREATE TABLE mute (id INT PRIMARY KEY);",
    );
    assert!(lake.sync(&database.url(), &[]).warned_about("public.bare has no replica identity"));
    recopies("ALTER TABLE lost DROP CONSTRAINT lost_pkey; ALTER TABLE mute REPLICA IDENTITY NOTHING;");
    assert!(!recopies(&each("INSERT INTO # VALUES (9); TRUNCATE #; INSERT INTO # VALUES (1), (2); VACUUM FULL #;")));
    assert!(recopies(&each("UPDATE # SET id = 3 WHERE id = 1;")));
    assert!(recopies(&each("DELETE FROM # WHERE id = 2;")));
    assert!(recopies(&each("BEGIN; INSERT INTO # VALUES (5); UPDATE # SET id = 6 WHERE id = 5; COMMIT;")));
    assert!(!recopies(""));
    assert_eq!(key_of(&lake, "public.mute"), r#"["id"]"#);
    lake.verify(&database.url(), &[]).assert_success();

    assert!(lake.run(&["status", &lake.warehouse]).stdout.contains("current, polled"));
    for table in lake.status()["tables"].as_array().unwrap() {
        assert_eq!(table["inserts_only"], true);
        database.execute(table["remedy"].as_str().unwrap());
    }
    assert!(recopies(""));
    assert!(!recopies(&each("UPDATE # SET id = id + 10; DELETE FROM # WHERE id = 13;")));
    assert!(!lake.run(&["status", &lake.warehouse]).stdout.contains("polled"));
}

#[test]
fn a_table_that_loses_its_identity_can_be_updated_long_before_the_next_checkpoint() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);");
    let running = lake.start(&["sync", &database.url(), &lake.warehouse, "--checkpoint-interval", "1h"]);
    lake.wait_for("SELECT * FROM public.t", "1");
    database.execute("ALTER TABLE t DROP CONSTRAINT t_pkey");
    wait_until("the update is accepted", || {
        database.execute_ignoring_errors("UPDATE t SET id = 2;");
        database.execute("SELECT id FROM t") == "2"
    });
    database.execute("ALTER TABLE t ADD PRIMARY KEY (id)");
    running.stop();
    causes_recopy(&lake, &database, "");
}

#[test]
fn inserts_of_any_text_cost_no_copy() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
    recopies(
        "CREATE TYPE pair AS (a INT, b TEXT);
         CREATE TABLE t (word TEXT, flag BOOL, at TIMESTAMPTZ, raw BYTEA, list TEXT[], pair pair, x FLOAT8, pad CHAR(3),
           doc JSONB, size INT GENERATED ALWAYS AS (length(word)) STORED);
         CREATE TABLE one (word TEXT);",
    );
    assert!(!recopies(
        r#"INSERT INTO one SELECT unnest(ARRAY[NULL, '', ' ', 'a,b', '(', ')', '"', '\', E'\n', E'\t', E'\x0b', E'\f', E'\r', 'é à', 'à', repeat('x', 90000)]);
           INSERT INTO t SELECT word, true, now(), '\x00ff', ARRAY[word, NULL], ROW(1, word)::pair, 0.1, 'a', to_jsonb(word) FROM one;
           INSERT INTO t DEFAULT VALUES;"#
    ));
    // The checksum is the same if the values move to another column.
    assert!(recopies("ALTER TABLE one ADD other TEXT; UPDATE one SET other = word; ALTER TABLE one DROP word;"));
}

#[test]
fn a_running_pipeline_finds_changes_without_statistics() {
    let (database, lake) =
        (Database::new(Server::postgres(&["--wal_level=logical", "--track_counts=off"])), Lake::new());
    database.execute(
        "CREATE TABLE t (n INT); CREATE UNLOGGED TABLE quick (id INT PRIMARY KEY);
         INSERT INTO t VALUES (1), (2); INSERT INTO quick VALUES (1);",
    );
    let running = lake.start_sync(&database.url(), &[]);
    lake.wait_for("SELECT sum(n) FROM public.t", "3");
    for (sql, table, rows) in [
        ("UPDATE t SET n = 5 WHERE n = 1", "t", "2 5"),
        ("DELETE FROM t WHERE n = 2", "t", "5"),
        ("INSERT INTO quick VALUES (2)", "quick", "1 2"),
        ("TRUNCATE quick; INSERT INTO quick VALUES (3)", "quick", "3"),
    ] {
        database.execute(sql);
        lake.wait_for(&format!("SELECT * FROM public.{table} ORDER BY 1"), rows);
    }
    running.stop();
    assert!(causes_recopy(&lake, &database, "ALTER TABLE quick SET LOGGED"));
    assert!(!causes_recopy(&lake, &database, "UPDATE quick SET id = 4"));
}

#[test]
fn steady_inserts_cost_no_copy_and_steady_updates_do_not_keep_a_run_from_ending() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE events (n INT); CREATE TABLE counter (n INT); INSERT INTO counter VALUES (0);");
    let load =
        database.start_workload(|round| format!("INSERT INTO events VALUES ({round}); UPDATE counter SET n = n + 1;"));
    let running = lake.start_sync(&database.url(), &[]);
    wait_until("three rounds of checks", || running.log().recopies_of("counter") >= 3);
    let log = running.stop();
    assert_eq!(log.recopies_of("events"), 0, "{log}");
    for _ in 0..2 {
        let before: u32 = database.execute("SELECT n FROM counter").parse().unwrap();
        let log = lake.sync(&database.url(), &[]);
        assert!(lake.sql("SELECT n FROM public.counter").parse::<u32>().unwrap() >= before);
        assert!(log.copies_of("counter") <= 1 && log.copies_of("events") == 0, "{log}");
    }
    drop(load);
    causes_recopy(&lake, &database, "");
}

#[test]
fn a_table_that_keeps_changing_waits_between_copies_and_is_reported_as_stale() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE child (PRIMARY KEY (id)) INHERITS (t);
         INSERT INTO child VALUES (1), (2);",
    );
    let running = lake.start_sync(&database.url(), &[]);
    lake.wait_for("SELECT count(*) FROM public.t", "2");
    let load = database.start_workload(|_| "UPDATE child SET id = -id; SELECT pg_sleep(0.01);".into());
    wait_until("the parent is stale", || lake.status()["tables"][1]["state"] == "stale");
    drop(load);
    database.execute("DELETE FROM child WHERE abs(id) = 1");
    lake.wait_for("SELECT abs(id) FROM public.t", "2");
    wait_until("the parent is current", || lake.status()["tables"][1]["state"] == "current");
    running.stop();
}

#[test]
fn tables_that_routes_merge_become_whole_under_steady_updates() {
    let each = |sql: &str| String::from_iter(["a1", "a2", "b1", "b2"].map(|table| sql.replace('#', table)));
    let tables = each("CREATE TABLE # (n INT); INSERT INTO # VALUES (0);");
    let fixture = PipelineFixture::new(
        Database::postgres(),
        &(tables + "INSERT INTO a2 SELECT 0 FROM generate_series(1, 30000);"),
    );
    fixture.write_pipeline(
        r"route: [{source-table: 'DB.a\d', sink-table: m.a}, {source-table: 'DB.b\d', sink-table: m.b}]",
    );
    let load = fixture
        .database
        .start_workload(|_| "UPDATE a1 SET n = n + 1; UPDATE b1 SET n = n + 1; SELECT pg_sleep(0.01);".into());
    let count = |table: &str| fixture.database.execute(&format!("SELECT n FROM {table}")).parse::<u32>().unwrap();
    for _ in 0..2 {
        let before = count("b1");
        fixture.execute_and_run("");
        assert!(fixture.lake.sql("SELECT sum(n) FROM m.b").parse::<u32>().unwrap() >= before);
    }
    let running = fixture.lake.start(&["run", "p.yaml", "--checkpoint-interval", "200ms"]);
    fixture.lake.wait_for(&format!("SELECT count(*), sum(n) > {} FROM m.a", count("a1")), "30002,true");
    drop(load);
    fixture.lake.wait_for("SELECT sum(n) FROM m.b", &count("b1").to_string());
    running.stop();
}

#[test]
fn a_partition_without_an_identity_never_fails_the_applications_writes() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
    let partition = |day: u32| format!("CREATE TABLE t{day} PARTITION OF t FOR VALUES IN ({day});");
    let identity = |day: u32| format!("ALTER TABLE t{day} REPLICA IDENTITY FULL;");
    recopies("CREATE TABLE t (day INT, n INT) PARTITION BY LIST (day);");
    assert!(!recopies(&(partition(1) + &identity(1) + &partition(2) + &identity(2))));
    assert!(!recopies(
        "INSERT INTO t VALUES (1, 1), (1, 2); UPDATE t SET n = n + 1; UPDATE t SET day = 2 WHERE n = 2;"
    ));
    assert!(recopies(&(partition(3) + "INSERT INTO t VALUES (3, 1), (3, 2); UPDATE t SET n = n + 1;")));
    assert!(recopies("DELETE FROM t WHERE day = 3 AND n = 2"));
    assert!(recopies("TRUNCATE t1"));
    assert!(recopies(&identity(3)));
    assert!(!recopies("UPDATE t SET n = 0; DELETE FROM t WHERE day = 3;"));
}

#[test]
fn a_partition_that_had_another_identity_for_a_while_leaves_no_old_key() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
    recopies(
        "CREATE TABLE t (id INT PRIMARY KEY, code INT NOT NULL) PARTITION BY RANGE (id);
         CREATE TABLE t1 PARTITION OF t DEFAULT; CREATE UNIQUE INDEX by_code ON t1 (code); INSERT INTO t VALUES (1, 1);
         CREATE TABLE guest (LIKE t INCLUDING ALL);",
    );
    recopies(
        "ALTER TABLE t1 REPLICA IDENTITY USING INDEX by_code; UPDATE t SET id = 2; ALTER TABLE t1 REPLICA IDENTITY DEFAULT;",
    );
    recopies(
        "ALTER TABLE t ATTACH PARTITION guest FOR VALUES FROM (10) TO (20); INSERT INTO t VALUES (10, 1);
         ALTER TABLE t DETACH PARTITION guest;",
    );
}

#[test]
fn a_parent_has_the_rows_of_its_children() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
    recopies("CREATE TABLE parent (id INT PRIMARY KEY, word TEXT); INSERT INTO parent VALUES (1, 'own');");
    recopies(
        "CREATE TABLE child (more INT, word TEXT, id INT PRIMARY KEY); INSERT INTO child VALUES (0, 'same key', 1);
         ALTER TABLE child INHERIT parent; CREATE TABLE grandchild () INHERITS (child);",
    );
    assert_eq!(lake.sql("SELECT * FROM public.parent ORDER BY word"), "1,own 1,same key");
    assert!(!recopies("INSERT INTO grandchild VALUES (1, 'deep', 1); INSERT INTO parent VALUES (2, 'own');"));
    assert!(recopies("UPDATE parent SET word = upper(word); DELETE FROM ONLY child;"));
    lake.verify(&database.url(), &[]).assert_success();

    let status = lake.status();
    database.execute(status["tables"][2]["remedy"].as_str().unwrap());
    recopies("");
    assert!(!recopies("UPDATE parent SET id = id + 10; DELETE FROM parent WHERE word = 'DEEP';"));
    assert!(!recopies(
        "TRUNCATE parent; INSERT INTO grandchild VALUES (1, 'a', 1); INSERT INTO child VALUES (1, 'a', 1);"
    ));
    assert!(recopies("TRUNCATE ONLY child"));
    assert!(recopies("ALTER TABLE grandchild NO INHERIT child"));
    assert!(recopies("ALTER TABLE grandchild INHERIT parent"));
    assert!(recopies("DROP TABLE child, grandchild; INSERT INTO parent VALUES (1, 'alone');"));
    assert_eq!(key_of(&lake, "public.parent"), r#"["id"]"#);
    assert_mirrors(&lake, &database, &Reader::ALL);

    database.execute("CREATE TABLE late () INHERITS (parent); INSERT INTO late VALUES (2, 'unseen');");
    lake.verify(&database.url(), &[]).assert_failure(1, "differs from the source", "--repair");
}

#[test]
fn children_that_are_left_out_still_reach_their_parent() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE t (n INT); CREATE TABLE t_1 () INHERITS (t); INSERT INTO t_1 VALUES (1);");
    let sync = |sql: &str| {
        database.execute(sql);
        lake.sync(&database.url(), &["--exclude", "t_*"]).repeated_work()
    };
    sync("");
    assert!(!sync("CREATE TABLE t_2 () INHERITS (t)"));
    assert!(!sync("INSERT INTO t_1 VALUES (2); INSERT INTO t_2 VALUES (3);"));
    assert_eq!(lake.sql("SELECT n FROM public.t ORDER BY n"), "1 2 3");
    assert!(sync("DELETE FROM t WHERE n = 2"));
    assert_eq!(lake.sql("SELECT n FROM public.t ORDER BY n"), "1 3");
}

#[test]
fn a_foreign_partition_is_mirrored() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let name = &database.name;
    let rows = |rows: &str| format!("ALTER FOREIGN TABLE far OPTIONS (SET program 'echo {rows}')");
    database
        .execute("CREATE TABLE t (n INT) PARTITION BY LIST (n); CREATE TABLE near PARTITION OF t FOR VALUES IN (1);");
    database.execute_as_admin(&format!(
        "CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
         CREATE FOREIGN TABLE far PARTITION OF t DEFAULT SERVER files OPTIONS (program 'echo 2'); GRANT SELECT ON far TO {name};"
    ));
    causes_recopy(&lake, &database, "INSERT INTO near VALUES (1)");
    database.execute_as_admin(&rows("3"));
    causes_recopy(&lake, &database, "");
    assert_eq!(lake.sql("SELECT n FROM public.t ORDER BY n"), "1 3");
}
