//! Large inputs stay within the memory budget.

use std::process::Command;

use crate::support::{Database, Lake, output_of, tool};

const MEASURE: &str = "import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)";

/// Syncs once with a budget, and returns the peak resident memory. Both are in MiB.
fn peak_of_sync(lake: &Lake, database: &Database, budget: u32) -> u32 {
    let mut python = Command::new(tool("python/bin/python"));
    python.args(["-c", MEASURE, env!("CARGO_BIN_EXE_inlet"), "sync", &database.url(), &lake.warehouse, "--once"]);
    let peak = output_of(python.arg(format!("--memory={budget}MiB")), "").trim().parse().unwrap();
    println!("{peak} MiB at the peak, of {budget}");
    peak
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn a_huge_transaction_spills_and_appears_all_at_once() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE t (id UUID PRIMARY KEY, n INT);");
    lake.sync(&database.url(), &[]);
    database.execute("INSERT INTO t SELECT md5(i::text)::uuid, i FROM generate_series(1, 5000000) i;");
    assert!(peak_of_sync(&lake, &database, 256) < 256);
    let snapshots = lake.metadata("public.t", "snapshot");
    assert!(snapshots.len() > 2, "the spilled files were not compacted");
    assert!(snapshots[1..].iter().all(|snapshot| snapshot["totalRecordCount"] == 5_000_000));
    assert_eq!(lake.sql("SELECT count(*), sum(n) FROM public.t"), "5000000,12500002500000");
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn a_huge_row_costs_a_small_multiple_of_its_size() {
    for database in [Database::postgres(), Database::mysql()] {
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
    for database in [Database::postgres(), Database::mysql()] {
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
