//! inlet applies a schema change directly if its effect on existing rows is certain, and copies the table again
//! otherwise.

use crate::support::{
    Database, Lake, PipelineFixture, Reader, assert_filtered_equal, assert_mirrors, causes_recopy, wait_until,
};

fn field_id(lake: &Lake, database: &Database, column: &str) -> i64 {
    let schema = lake.metadata(&database.lake_table("t"), "schema").pop().unwrap();
    schema["fields"].as_array().unwrap().iter().find(|field| field["name"] == column).unwrap()["id"].as_i64().unwrap()
}

fn follows_mysql(database: Database) {
    let lake = Lake::new();
    let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
    recopies(
        "CREATE TABLE t (id INT PRIMARY KEY AUTO_INCREMENT, name VARCHAR(5), a INT, b INT); INSERT INTO t VALUES (1, 'a', 1, 2);",
    );
    let name = field_id(&lake, &database, "name");
    for sql in [
        "INSERT INTO t (id) VALUES (2); ALTER TABLE t ADD n INT UNSIGNED FIRST, ADD e ENUM('x', 'y''s') NULL;
         INSERT INTO t (n, id, e) VALUES (4294967295, 3, 'y''s'); ALTER TABLE t ADD l TEXT CHARACTER SET latin1 AFTER id; UPDATE t SET l = 'é' WHERE id = 1;",
        "CREATE INDEX i ON t (n); ALTER TABLE t DROP INDEX i; OPTIMIZE TABLE t; FLUSH BINARY LOGS; CREATE TABLE IF NOT EXISTS t (a INT);",
        "ALTER TABLE t CHANGE name title VARCHAR(40) FIRST, MODIFY e ENUM('x', 'y''s', 'z'); UPDATE t SET e = 'z' WHERE id = 2;",
        "ALTER TABLE t CHANGE a b BIGINT, CHANGE b a INT; INSERT INTO t (id, a, b) VALUES (4, 3, 5000000000);",
        "ALTER TABLE t DROP l; ALTER TABLE t ADD l INT; INSERT INTO t (id, l) VALUES (5, 5);",
    ] {
        assert!(!recopies(sql), "{sql}");
    }
    assert_eq!(field_id(&lake, &database, "title"), name);
    assert!(lake.metadata(&database.lake_table("t"), "tag").is_empty(), "none of these rewrites a file");
    assert_mirrors(&lake, &database, &Reader::ALL);
    assert_filtered_equal(&lake, &database, &Reader::ALL, &[["t", "a", "2"], ["t", "b", "1"], ["t", "l", "5"]]);
    for sql in [
        "ALTER TABLE t ADD grade INT NOT NULL, ADD (price DECIMAL(6,2) DEFAULT -1.5, word CHAR(4) DEFAULT 'é  ', mood ENUM('up', 'down') NOT NULL),
           ADD bits BIT(9) DEFAULT b'100000001', ADD raw BINARY(3) DEFAULT 0x0A, ADD day DATETIME(3) DEFAULT '2020-02-29 01:02:03',
           ADD flag BOOL DEFAULT TRUE, ADD x FLOAT DEFAULT 0.1; INSERT INTO t (id, grade, price) VALUES (6, 1, NULL);",
        r#"SET NAMES latin1, sql_mode = 'ANSI_QUOTES,NO_BACKSLASH_ESCAPES'; ALTER TABLE "t" ADD "é" VARCHAR(9) CHARSET utf8mb4 DEFAULT 'a\';"#,
        "ALTER TABLE t DEFAULT CHARSET latin1; ALTER TABLE t ADD western TEXT; UPDATE t SET western = 'ü'; ALTER TABLE t MODIFY price DECIMAL(9,3);",
        "ALTER TABLE t MODIFY id BIGINT UNSIGNED NOT NULL AUTO_INCREMENT; UPDATE t SET id = 9 WHERE id = 2;",
        "ALTER TABLE t CHANGE id code BIGINT UNSIGNED; DELETE FROM t WHERE code = 3;",
        "UPDATE t SET grade = code; ALTER TABLE t DROP PRIMARY KEY, ADD PRIMARY KEY (mood, grade); UPDATE t SET code = 1;",
        "ALTER TABLE t DROP PRIMARY KEY; UPDATE t SET grade = 7 - grade; ALTER TABLE t ADD PRIMARY KEY (grade);",
    ] {
        assert!(!recopies(sql), "{sql}");
    }
    assert_mirrors(&lake, &database, &Reader::ALL);
    for sql in [
        "SET sql_mode = ''; ALTER TABLE t MODIFY b TINYINT, MODIFY a VARCHAR(1);",
        "SET sql_mode = ''; ALTER TABLE t MODIFY n INT UNSIGNED NOT NULL;",
        "ALTER TABLE t ADD at DATETIME DEFAULT CURRENT_TIMESTAMP;",
        "ALTER TABLE t ADD twice BIGINT AS (grade * 2);",
        "ALTER TABLE t CONVERT TO CHARACTER SET utf8mb4;",
        "SET binlog_format = STATEMENT; UPDATE t SET n = 9;",
    ] {
        assert!(recopies(sql), "{sql}");
    }
    assert!(!recopies("UPDATE t SET grade = grade + 20; TRUNCATE t; INSERT INTO t (grade, code, n) VALUES (1, 1, 1);"));
    assert_mirrors(&lake, &database, &[Reader::Python, Reader::Rust]);
}

#[test]
fn mysql() {
    follows_mysql(Database::mysql());
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn mariadb() {
    follows_mysql(Database::mariadb());
}

#[test]
fn mysql_partitions_and_online_schema_changes() {
    for database in [Database::mysql_with_gtids(), Database::mariadb()] {
        let lake = Lake::new();
        let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
        recopies(
            "CREATE TABLE t (id INT PRIMARY KEY) PARTITION BY RANGE (id) (PARTITION a VALUES LESS THAN (10), PARTITION b VALUES LESS THAN (20));
             CREATE TABLE spare (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (11); INSERT INTO spare VALUES (22);",
        );
        assert!(!recopies(
            "ALTER TABLE t ADD PARTITION (PARTITION c VALUES LESS THAN (30)); INSERT INTO t VALUES (21); UPDATE t SET id = 12 WHERE id = 1;"
        ));
        for clause in ["EXCHANGE PARTITION c WITH TABLE spare", "TRUNCATE PARTITION b", "DROP PARTITION b, c"] {
            // An exchange copies the other table.
            let is_copied = recopies(&format!("INSERT INTO t SELECT MIN(id) - 20 FROM t; ALTER TABLE t {clause};"));
            assert_eq!(is_copied, clause.starts_with("EXCHANGE"), "{clause}");
        }
        assert!(!recopies(
            "ALTER TABLE t REMOVE PARTITIONING; CREATE PROCEDURE p() DROP TABLE t; CREATE VIEW v AS SELECT * FROM t; ANALYZE TABLE t;"
        ));
        // These are the steps that pt-online-schema-change takes.
        assert!(recopies(
            "CREATE TABLE _t_new LIKE t; ALTER TABLE _t_new ADD n INT DEFAULT 4;
             CREATE TRIGGER pt_ins AFTER INSERT ON t FOR EACH ROW REPLACE INTO _t_new (id) VALUES (NEW.id); INSERT INTO t VALUES (5);
             INSERT LOW_PRIORITY IGNORE INTO _t_new (id) SELECT id FROM t LOCK IN SHARE MODE;
             RENAME TABLE t TO _t_old, _t_new TO t; DROP TABLE _t_old; INSERT INTO t VALUES (6, 6);"
        ));
    }
}

#[test]
fn postgres() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
    recopies(
        "CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(5), m mood, a INT, b INT, old DATE);
         INSERT INTO t VALUES (1, 'a', 'ok', 1, 2);",
    );
    let name = field_id(&lake, &database, "name");
    for sql in [
        "INSERT INTO t VALUES (2); ALTER TABLE t ADD n INT; INSERT INTO t (id, n) VALUES (3, 3); ALTER TABLE t ADD d NUMERIC(4,1);",
        "ALTER TABLE t ALTER name TYPE TEXT, ALTER d TYPE NUMERIC(20,1); ALTER TYPE mood ADD VALUE 'new'; UPDATE t SET m = 'new' WHERE id = 2;",
        "CREATE INDEX ON t (n); VACUUM FULL t; UPDATE t SET n = 1 WHERE id = 1;",
        "UPDATE t SET a = 5 WHERE id = 2; ALTER TABLE t RENAME a TO x; ALTER TABLE t RENAME b TO a; UPDATE t SET a = 6 WHERE id = 3;
         ALTER TABLE t RENAME x TO b; ALTER TABLE t RENAME name TO title;",
        "UPDATE t SET old = '2020-01-01'; ALTER TABLE t DROP old, ADD old INT; INSERT INTO t (id, old) VALUES (4, 4);",
    ] {
        assert!(!recopies(sql), "{sql}");
    }
    assert!(lake.metadata(&database.lake_table("t"), "tag").is_empty(), "none of these rewrites a file");
    assert_mirrors(&lake, &database, &Reader::ALL);
    for sql in [
        r#"INSERT INTO t VALUES (5); ALTER TABLE t ADD grade INT NOT NULL DEFAULT 3, ADD tags TEXT[] DEFAULT '{"a,b",NULL}', ADD word TEXT DEFAULT 'NULL',
           ADD at TIMESTAMPTZ DEFAULT now(), ADD area BOX DEFAULT '(1,1),(0,0)'; ALTER TABLE t ALTER grade SET DEFAULT 4; INSERT INTO t (id, word) VALUES (6, NULL);"#,
        "ALTER TABLE t RENAME id TO code; UPDATE t SET code = 9 WHERE code = 1;",
    ] {
        assert!(!recopies(sql), "{sql}");
    }
    assert_mirrors(&lake, &database, &Reader::ALL);
    for sql in [
        "ALTER TABLE t ADD luck FLOAT8 DEFAULT random();",
        "ALTER TABLE t ALTER n TYPE INT USING n + 1; ALTER TABLE t RENAME title TO heading;",
        "ALTER TYPE mood RENAME VALUE 'ok' TO 'fine';",
        "UPDATE t SET luck = 1; ALTER TABLE t DROP luck, ADD luck FLOAT8;",
        "ALTER TABLE t ADD brief INT; UPDATE t SET brief = 1; ALTER TABLE t DROP brief, ADD brief INT;",
        "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (grade, code);",
    ] {
        assert!(recopies(sql), "{sql}");
    }
    assert_eq!(field_id(&lake, &database, "heading"), name);
    assert_mirrors(&lake, &database, &[Reader::Python, Reader::Rust]);
    assert!(!recopies("TRUNCATE t; INSERT INTO t VALUES (4, 'd');"));
    assert!(recopies(
        "ALTER TABLE t RENAME TO u; CREATE TABLE t (k DATE PRIMARY KEY); INSERT INTO t VALUES ('2020-01-01');"
    ));
}

#[test]
fn postgres_partitions() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
    let partition = |n: i32| format!("CREATE TABLE p{n} PARTITION OF t FOR VALUES FROM ({n}0) TO ({}0);", n + 1);
    recopies(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT) PARTITION BY RANGE (id); {} INSERT INTO t VALUES (10, 0), (11, 0);",
        partition(1)
    ));
    assert!(!recopies(&partition(2)));
    assert!(!recopies(
        "UPDATE t SET id = 20 WHERE id = 10; ALTER TABLE t ADD more INT DEFAULT 1; INSERT INTO p2 VALUES (21);"
    ));
    // No read of the catalog has seen the bounds of this partition.
    assert!(recopies(&format!("{} INSERT INTO t VALUES (30); DROP TABLE p3;", partition(3))));
    for sql in [
        "ALTER TABLE t DETACH PARTITION p2; UPDATE p2 SET n = 7; ALTER TABLE t ATTACH PARTITION p2 FOR VALUES FROM (20) TO (30);",
        "CREATE TABLE p4 (more INT, n INT, id INT NOT NULL); INSERT INTO p4 VALUES (1, 2, 40); ALTER TABLE t ATTACH PARTITION p4 FOR VALUES FROM (40) TO (50);",
        "TRUNCATE p1;",
        "ALTER TABLE t DETACH PARTITION p2;",
    ] {
        assert!(!recopies(sql), "{sql}");
    }
    assert!(!recopies("UPDATE t SET n = 9; TRUNCATE p2;"));
}

/// Kills a pipeline while the table `large` is being rewritten, and an update of it waits for the rewrite.
fn crash_during_a_rewrite() -> (Database, Lake) {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TABLE small (id INT PRIMARY KEY); CREATE TABLE large (id INT PRIMARY KEY, n INT, body TEXT);
         ALTER TABLE large ALTER body SET STORAGE EXTERNAL;
         INSERT INTO large SELECT id, 0, repeat(md5(id::text), CASE id WHEN 1 THEN 1000 ELSE 1 END)
         FROM generate_series(1, 400000) id;",
    );
    let running = lake.start_sync(&database.url(), &[]);
    lake.wait_for("SELECT count(*) FROM public.large", "400000");
    database.execute(
        "BEGIN; DELETE FROM large WHERE id = 2; ALTER TABLE large ADD a INT DEFAULT 1;
         UPDATE large SET n = 5 WHERE id = 1; INSERT INTO small VALUES (1); COMMIT;",
    );
    wait_until("the small table has gone on during the rewrite", || {
        let tables = &lake.status()["tables"];
        tables[0]["state"] == "rewriting" && tables[1]["size"]["rows"] == 1
    });
    drop(running);
    (database, lake)
}

#[test]
fn a_large_table_is_rewritten_in_the_background_and_a_crash_meanwhile_costs_no_copy() {
    let (database, lake) = crash_during_a_rewrite();
    database.execute("ALTER TABLE large ADD b INT DEFAULT 2; INSERT INTO large VALUES (0, 1, '', 10, 20);");
    assert!(!lake.sync(&database.url(), &[]).copied_any());
    let totals = "SELECT count(*), sum(n), sum(a), sum(b), max(length(body)) FROM public.large";
    assert_eq!(lake.sql(totals), "400000,6,400009,800018,32000");
    assert!(lake.file_names("public.large", "index").is_empty());
}

#[test]
fn the_tag_for_a_lost_position_has_the_changes_that_waited_for_a_rewrite() {
    let (database, lake) = crash_during_a_rewrite();
    database.execute("TRUNCATE large");
    wait_until("the slot is dropped", || {
        database.execute_as_admin(
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots
             WHERE database = current_database() AND NOT active",
        );
        database.slots().is_empty()
    });
    lake.sync(&database.url(), &[]);
    let [tag]: [String; 1] = serde_json::from_value(lake.public_table("large")["rescue_tags"].take()).unwrap();
    assert_eq!(lake.sql(&format!("SELECT count(*), sum(n) FROM public.large VERSION AS OF '{tag}'")), "399999,5");
    assert_eq!(lake.sql("SELECT count(*) FROM public.large"), "0");
}

#[test]
fn a_table_that_outlives_its_source_table_gets_the_changes_that_waited_for_a_rewrite() {
    let fixture =
        PipelineFixture::new(Database::mysql(), "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);");
    fixture.write_pipeline(
        "sink: {type: paimon, catalog.properties.warehouse: lake, table.properties.inlet.background-rewrite-size: 1B}
pipeline: {schema.change.behavior: lenient}",
    );
    fixture.run(&[]);
    fixture.execute_and_run("ALTER TABLE t ADD n INT DEFAULT 7; INSERT INTO t VALUES (2, 2); DROP TABLE t;");
    assert_eq!(fixture.rows("DB.t"), "1,7 2,2");
}
