//! Large inputs stay within the memory budget.

use std::process::Command;

use crate::support::{Database, Lake, output_of, tool_path};

const MEASURE: &str = "import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)";

/// Syncs once with a budget, and returns the peak resident memory. Both are in MiB.
fn peak_of_sync(lake: &Lake, database: &Database, budget: u32) -> u32 {
    let mut python = Command::new(tool_path("python/bin/python"));
    python.args(["-c", MEASURE, env!("CARGO_BIN_EXE_inlet"), "sync", &database.url(), &lake.warehouse, "--once"]);
    let peak = output_of(python.arg(format!("--memory={budget}MiB")), "").trim().parse().unwrap();
    println!("{peak} MiB at the peak, of {budget}");
    peak
}

fn all_servers() -> [Database; 3] {
    [Database::postgres(), Database::mysql(), Database::mariadb()]
}

/// Inserts five million rows with a text and a number. The rows are not sorted by the text.
fn insert_five_million(database: &Database) {
    database.execute(
        "CREATE VIEW s AS WITH RECURSIVE r (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM r WHERE i < 999) SELECT i FROM r;
         INSERT INTO t SELECT MD5(CONCAT(n)), n FROM (SELECT a.i * 1000000 + b.i * 1000 + c.i + 1 AS n FROM s a, s b, s c WHERE a.i < 5) numbers;",
    );
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn a_huge_transaction_spills_and_appears_all_at_once() {
    for database in all_servers() {
        let (lake, table) = (Lake::new(), database.lake_table("t"));
        // Scattered keys make the spilled files overlap, but InnoDB would take many minutes to insert them.
        let key = if database.is_postgres() { "id" } else { "n" };
        database.execute(&format!("CREATE TABLE t (id CHAR(32), n INT, PRIMARY KEY ({key}));"));
        lake.sync(&database.url(), &[]);
        insert_five_million(&database);
        assert!(peak_of_sync(&lake, &database, 256) < 256);
        let snapshots = lake.metadata(&table, "snapshot");
        assert!(snapshots[1..].iter().all(|snapshot| snapshot["totalRecordCount"] == 5_000_000));
        assert_eq!(lake.sql(&format!("SELECT count(*), sum(n) FROM {table}")), "5000000,12500002500000");
    }
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn a_huge_table_without_a_key_is_changed_and_rewritten_within_the_budget() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE t (id TEXT, n INT); ALTER TABLE t REPLICA IDENTITY FULL;");
    insert_five_million(&database);
    for sql in ["", "UPDATE t SET n = -n WHERE n % 2 = 0;", "ALTER TABLE t ADD one INT DEFAULT 1;"] {
        database.execute(sql);
        assert!(peak_of_sync(&lake, &database, 256) < 256);
    }
    assert_eq!(lake.sql("SELECT count(*), sum(n), sum(one) FROM public.t"), "5000000,-2500000,5000000");
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn a_huge_row_costs_a_small_multiple_of_its_size() {
    for database in all_servers() {
        let (lake, text) = (Lake::new(), if database.is_postgres() { "TEXT" } else { "LONGTEXT" });
        let insert = |id| database.execute(&format!("INSERT INTO t VALUES ({id}, REPEAT('0123456789', 10000000));"));
        database.execute(&format!("CREATE TABLE t (id INT PRIMARY KEY, body {text});"));
        for id in 1..=2 {
            insert(id);
            assert!(peak_of_sync(&lake, &database, 512) < 512 + 5 * 100);
        }
        assert_eq!(lake.sql(&format!("SELECT sum(octet_length(body)) FROM {}.t", database.lake_name())), "200000000");
    }
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn five_hundred_tables_share_one_budget() {
    for database in all_servers() {
        let lake = Lake::new();
        let for_each =
            |sql: &str| database.execute(&String::from_iter((0..500).map(|n| sql.replace('#', &n.to_string()))));
        for_each(
            "CREATE TABLE t# (id INT PRIMARY KEY, body TEXT); INSERT INTO t# WITH RECURSIVE s (i) AS
             (SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < 500) SELECT i, REPEAT('x', 1000) FROM s;",
        );
        assert!(peak_of_sync(&lake, &database, 512) < 512);
        for_each("UPDATE t# SET id = id + 1000;");
        assert!(peak_of_sync(&lake, &database, 512) < 512);
        assert_eq!(lake.status()["tables"].as_array().unwrap().len(), 500);
        assert_eq!(lake.sql(&format!("SELECT count(*), min(id) FROM {}.t499", database.lake_name())), "500,1001");
    }
}
