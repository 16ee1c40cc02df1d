//! Large values stay within the memory budget: when they are copied, rewritten or queried, and when the log omits them
//! from an update that does not change them.

use crate::support::{Database, Lake};

/// Runs the pipeline until it has caught up. Returns its peak resident memory in MiB.
fn catch_up(lake: &Lake, database: &Database, flags: &[&str]) -> u64 {
    lake.run_for_peak_memory(&[&["sync", &database.url(), &lake.warehouse, "--once"], flags].concat()).1
}

/// Creates the table `docs`. `body` is the SQL for the value of row `i`. The rows are not inserted in key order.
fn documents(rows: u32, body: &str) -> Database {
    let database = Database::postgres();
    database.execute(&format!(
        "CREATE TABLE docs (id int PRIMARY KEY, n int, body text); ALTER TABLE docs ALTER body SET STORAGE EXTERNAL;
         INSERT INTO docs SELECT i * 7919 % {rows}, 0, {body} FROM generate_series(1, {rows}) i;"
    ));
    database
}

fn stays_within(budget: u64, slack: u64, rows: u32, body: &str) {
    let (database, lake, memory) = (documents(rows, body), Lake::new(), format!("--memory={budget}MiB"));
    catch_up(&lake, &database, &[&memory]);
    let many_times =
        format!("DO $$ BEGIN FOR i IN 1..{rows} LOOP UPDATE docs SET n = n + 1 WHERE id = 1; END LOOP; END $$;");
    for sql in ["UPDATE docs SET n = n + 1;", &many_times] {
        database.execute(sql);
        let peak = catch_up(&lake, &database, &[&memory]);
        println!("{peak} MiB for {sql}");
        assert!(peak <= budget + slack, "{peak} MiB for {sql}");
    }
    lake.table_command("compact");
    assert_eq!(
        lake.sql("SELECT sum(n), sum(length(body)) FROM public.docs"),
        format!("{},{}", 2 * rows, u64::from(rows) * 100_000)
    );
    lake.verify(&database.url(), &[]).assert_success();
}

const REPETITIVE: &str = "repeat(md5(i::text), 3125)";

#[test]
fn an_update_of_more_untouched_values_than_fit_in_memory() {
    // The slack is for the code of a debug build.
    stays_within(128, 64, 2500, REPETITIVE);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn an_update_of_25_000_untouched_values_of_100_kb() {
    stays_within(256, 0, 25_000, REPETITIVE);
    stays_within(256, 0, 25_000, "(SELECT string_agg(md5(i || '.' || j), '') FROM generate_series(1, 3125) j)");
}

#[test]
fn rows_that_change_their_keys_keep_their_values_in_every_layout() {
    for layout in ["bucket=3", "bucket=-1", "changelog-producer=lookup", "changelog-producer=input"] {
        let (database, lake) = (documents(300, REPETITIVE), Lake::new());
        let flags = ["--memory=64MiB", &format!("--set={layout}")];
        catch_up(&lake, &database, &flags);
        database.execute(
            "BEGIN; UPDATE docs SET n = 1; UPDATE docs SET id = -1 - id; UPDATE docs SET id = 300 + id, n = 2;
             DELETE FROM docs WHERE id % 10 = 0; UPDATE docs SET body = 'short' WHERE id % 10 = 1;
             INSERT INTO docs VALUES (0, 0, repeat('new', 9000)); UPDATE docs SET n = 3 WHERE id % 2 = 0; COMMIT;",
        );
        catch_up(&lake, &database, &flags);
        lake.verify(&database.url(), &[]).assert_success();
        lake.table_command("fsck");
    }
}

/// Copies, rewrites and queries 50,000 rows, of which `is_large` selects 200. `large` is the SQL for their value, which
/// has `bytes` bytes.
fn large_rows_stay_within(budget: u64, slack: u64, key: &str, is_large: &str, large: &str, bytes: u64) {
    let (database, lake, memory) = (Database::postgres(), Lake::new(), format!("--memory={budget}MiB"));
    let run = |arguments: &[&str]| {
        let (output, peak) = lake.run_for_peak_memory(&[arguments, &[&memory]].concat());
        println!("{peak} MiB for {} {}", arguments[0], arguments[2]);
        assert!(peak <= budget + slack, "{peak} MiB for {arguments:?}");
        output
    };
    database.execute(&format!(
        "CREATE TABLE docs (id int {key}, body text); ALTER TABLE docs REPLICA IDENTITY FULL;
         INSERT INTO docs SELECT i, CASE WHEN {is_large} THEN {large} ELSE 'x' END FROM generate_series(1, 50000) i;"
    ));
    for sql in ["", "ALTER TABLE docs ADD one int DEFAULT 1;"] {
        database.execute(sql);
        run(&["sync", &database.url(), &lake.warehouse, "--once"]);
    }
    let query = |sql: &str| run(&["sql", &lake.warehouse, sql, "--format=csv"]);
    assert_eq!(
        query("SELECT sum(one) AS a, sum(octet_length(body)) AS b FROM public.docs"),
        format!("a,b\n50000,{}\n", 200 * bytes + 49_800)
    );
    assert_eq!(query("SELECT * FROM public.docs WHERE octet_length(body) > 1").lines().count(), 201);
    let sorted = query("SELECT body FROM public.docs ORDER BY octet_length(body) DESC");
    assert!(sorted.lines().skip(1).map(|line| line.len() as u64).eq([vec![bytes; 200], vec![1; 49_800]].concat()));
}

const ADJACENT: &str = "i BETWEEN 20001 AND 20200";

#[test]
fn large_rows_among_small_ones() {
    // The slack is for the code of a debug build.
    large_rows_stay_within(128, 64, "PRIMARY KEY", ADJACENT, "repeat(md5(i::text), 31250)", 1_000_000);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn two_hundred_rows_of_5_mb_among_small_ones() {
    let repetitive = "repeat(md5(i::text), 156250)";
    let random = "(SELECT string_agg(md5(i || '.' || j), '') FROM generate_series(1, 156250) j)";
    for (key, is_large, large) in
        [("PRIMARY KEY", ADJACENT, repetitive), ("", "i % 250 = 0", repetitive), ("PRIMARY KEY", "i % 250 = 0", random)]
    {
        large_rows_stay_within(512, 0, key, is_large, large, 5_000_000);
    }
}
