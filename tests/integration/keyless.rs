//! Tables without a primary key.

use crate::support::{
    Database, Lake, Reader, Server, assert_filtered_equal, assert_mirrors, assert_never_diverged, causes_recopy,
    wait_until,
};

fn keeps_duplicates(database: Database) {
    let lake = Lake::new();
    let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
    let (identity, one) = match database.is_postgres() {
        true => ("ALTER TABLE t REPLICA IDENTITY FULL;", "ctid = (SELECT min(ctid) FROM t WHERE n = 1)"),
        false => ("", "n = 1 LIMIT 1"),
    };
    recopies(&format!(
        "CREATE TABLE t (n INT, word VARCHAR(9), x FLOAT8); {identity}
         INSERT INTO t VALUES (1, 'a', 0.1), (1, 'a', 0.1), (1, 'a', 0.1), (2, 'a', 0), (2, 'A', 0), (NULL, NULL, NULL);
         INSERT INTO t WITH RECURSIVE s (i) AS (SELECT 10 UNION ALL SELECT i + 1 FROM s WHERE i < 900) SELECT i, 'many', i FROM s;"
    ));
    assert!(!recopies(&format!("DELETE FROM t WHERE {one}; UPDATE t SET word = 'b' WHERE n IS NULL OR n = 2;")));
    assert_eq!(
        lake.metadata(&database.lake_table("t"), "snapshot").pop().unwrap()["totalRecordCount"],
        900,
        "rows are masked in place"
    );
    assert!(!recopies(&format!(
        "UPDATE t SET x = 5 WHERE {one}; INSERT INTO t VALUES (3, 'c', 3), (3, 'c', 3); DELETE FROM t WHERE n = 3;"
    )));
    assert!(!recopies(
        "ALTER TABLE t RENAME COLUMN word TO label; DELETE FROM t WHERE n = 10; ALTER TABLE t ADD more INT; DELETE FROM t WHERE n = 11;"
    ));
    assert_mirrors(&lake, &database, &Reader::ALL);
    assert_filtered_equal(&lake, &database, &Reader::ALL, &[["t", "n", "1"], ["t", "n", "10"], ["t", "n", "12"]]);
    assert!(!recopies(
        "DELETE FROM t WHERE n = 12; ALTER TABLE t ADD grade INT DEFAULT 4; DELETE FROM t WHERE n = 13;"
    ));

    // Small files are merged, and files that only expired snapshots needed are deleted.
    for round in 0..12 {
        database.execute(&format!(
            "UPDATE t SET x = -1 WHERE n = 20 + {round}; DELETE FROM t WHERE n > 900 - 60 * {round};"
        ));
        lake.sync(&database.url(), &["--set", "snapshot.num-retained.max=1"]);
    }
    assert_mirrors(&lake, &database, &Reader::ALL);
    let files = |folder| lake.table_folder(&database.lake_table("t")).join(folder).read_dir().unwrap().count();
    assert!(files("bucket-0") <= 9 && files("index") <= 5, "{} and {}", files("bucket-0"), files("index"));
    assert_eq!(
        lake.sql(&format!("SELECT count(*) FROM {}", database.lake_table("t"))),
        database.execute("SELECT count(*) FROM t")
    );
    assert!(!recopies("TRUNCATE t; INSERT INTO t (n) VALUES (1), (1);"));
}

#[test]
fn postgres_keeps_duplicates() {
    keeps_duplicates(Database::postgres());
}

#[test]
fn mysql_keeps_duplicates() {
    keeps_duplicates(Database::mysql());
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn mariadb_keeps_duplicates() {
    keeps_duplicates(Database::mariadb());
}

#[test]
fn a_copy_under_load_holds_each_transaction_once() {
    for database in [Database::postgres(), Database::mysql(), Database::mysql_with_gtids(), Database::mariadb()] {
        let identity = if database.is_postgres() { "ALTER TABLE t REPLICA IDENTITY FULL;" } else { "" };
        database.execute(&format!("CREATE TABLE t (n INT); {identity} INSERT INTO t VALUES (0), (0), (1);"));
        let load = database.start_workload(|round| format!("INSERT INTO t VALUES (1); UPDATE t SET n = -n WHERE n > 1; INSERT INTO t VALUES ({round} + 2); DELETE FROM t WHERE n < 0;"));
        let lakes = [(); 3].map(|()| Lake::new());
        for lake in &lakes {
            let running = lake.start_sync(&database.url(), &[]);
            wait_until("the copy ends", || lake.status()["tables"][0]["state"] == "current");
            running.stop();
        }
        drop(load);
        for lake in &lakes {
            assert!(!causes_recopy(lake, &database, ""));
        }
    }
}

/// Kills a copy of the table that `create` defines, after it has staged rows and logged changes. Then runs `meanwhile`,
/// and returns whether the next run has resumed the copy.
fn resumes_after(create: &str, meanwhile: &str) -> bool {
    let (database, lake) = (Database::postgres(), Lake::new());
    // The rows fill their pages, so that new rows are stored after them.
    database.execute(&format!("{create}; INSERT INTO t SELECT i, i % 2 FROM generate_series(1, 30000) i;"));
    let running = lake.start_sync(&database.url(), &["--copy-rate", "3000"]);
    wait_until("some rows are staged", || lake.status()["tables"][0]["copied_rows"].as_u64() > Some(0));
    database.execute("INSERT INTO t VALUES (30001, 0), (30001, 0); DELETE FROM t WHERE n = 29000;");
    wait_until("the changes are staged", || lake.status()["changes"].as_u64() >= Some(2));
    drop(running);
    database.execute(meanwhile);
    let log = lake.sync(&database.url(), &[]);
    assert_never_diverged(&log);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
    assert!(!causes_recopy(&lake, &database, "INSERT INTO t VALUES (30003, 0);"));
    !log.began_any_copy()
}

#[test]
fn an_interrupted_copy_resumes_unless_the_rows_that_it_has_read_have_changed() {
    let polled = "CREATE TABLE t (n INT, m INT) WITH (autovacuum_enabled = false)";
    let whole_rows = &format!("{polled}; ALTER TABLE t REPLICA IDENTITY FULL");
    let partitioned = "CREATE TABLE t (n INT, m INT) PARTITION BY RANGE (n); ALTER TABLE t REPLICA IDENTITY FULL;
        CREATE TABLE a PARTITION OF t FOR VALUES FROM (0) TO (5000); ALTER TABLE a REPLICA IDENTITY FULL;
        CREATE TABLE b PARTITION OF t DEFAULT; ALTER TABLE b REPLICA IDENTITY FULL";
    for create in [polled, whole_rows, partitioned] {
        let later_rows = "INSERT INTO t VALUES (30002, 0); UPDATE t SET m = 7 WHERE n = 29500; VACUUM FREEZE t;";
        assert!(resumes_after(create, later_rows), "{create}");
        assert!(!resumes_after(create, "UPDATE t SET m = 7 WHERE n = 5;"), "{create}");
    }
    // The rewrite moves other rows of the same transaction into the places of those that were read.
    assert!(!resumes_after(whole_rows, "DELETE FROM t WHERE n = 5; VACUUM FULL t;"));
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn a_table_under_constant_writes_is_copied_under_a_lock() {
    let (database, lake) = (Database::new(Server::mysql(&[])), Lake::new());
    database.execute(&format!("CREATE TABLE t (n INT); GRANT LOCK TABLES ON {0}.* TO {0};", database.name));
    // To inlet, this session looks like a commit that never finishes.
    let stuck = |round| if round == 0 { "SET gtid_next = 'ANONYMOUS'; BEGIN;" } else { "DO SLEEP(0.1);" }.to_owned();
    let loads = [
        database.start_workload(stuck),
        database.start_workload(|_| "INSERT INTO t VALUES (1); DO SLEEP(0.01);".into()),
    ];
    let log = lake.sync(&database.url(), &[]);
    drop(loads);
    assert!(log.needed_recopies_of("t") > 0, "{log}");
    assert!(!causes_recopy(&lake, &database, ""));
}

#[test]
fn a_unique_key_without_nulls_serves_as_the_primary_key() {
    for database in [Database::postgres(), Database::mysql(), Database::mariadb()] {
        let lake = Lake::new();
        let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
        let key = || lake.metadata(&database.lake_table("t"), "schema").pop().unwrap()["primaryKeys"].to_string();
        let (identity, drop) = match database.is_postgres() {
            true => ("ALTER TABLE t REPLICA IDENTITY USING INDEX u;", "REPLICA IDENTITY FULL, DROP CONSTRAINT u"),
            false => ("", "DROP INDEX u"),
        };
        recopies(&format!(
            "CREATE TABLE t (maybe INT UNIQUE, code INT NOT NULL, CONSTRAINT u UNIQUE (code)); {identity} INSERT INTO t VALUES (NULL, 1), (NULL, 2);"
        ));
        assert!(!recopies("UPDATE t SET code = 3 WHERE code = 1; DELETE FROM t WHERE code = 2;"));
        assert_eq!(key(), r#"["code"]"#);
        recopies(&format!("ALTER TABLE t {drop}; INSERT INTO t VALUES (NULL, 3), (NULL, 4);"));
        assert_eq!(key(), "[]");
        assert_mirrors(&lake, &database, &Reader::ALL);
    }
}
