//! Input that exceeds a limit is refused with an error that names the setting, and is accepted once the limit is
//! raised.

use std::process::Command;

use serde_json::{Map, Value, json};

use crate::support::{Database, Lake, Outcome};

/// Runs the pipeline under a memory limit, so that it crashes if it buffers input without a bound.
fn run_capped(lake: &Lake, limits: &str) -> Outcome {
    let yaml = format!(
        "source: {{type: file, path: in.jsonl}}
sink: {{type: paimon, catalog.properties.warehouse: lake}}
pipeline: {{mode: mirror, once: true, {limits}}}"
    );
    lake.write("p.yaml", &yaml);
    let script = ["-c", "ulimit -d 2000000 && exec \"$0\" run p.yaml", env!("CARGO_BIN_EXE_inlet")];
    Outcome::from_command(Command::new("sh").args(script).current_dir(&lake.folder), "")
}

fn wide(columns: usize) -> Value {
    Map::from_iter((0..columns).map(|nth| (format!("c{nth}"), json!(1)))).into()
}

#[test]
fn limits_on_messages() {
    let event = |table: usize| json!({"type": "INSERT", "database": "default", "table": format!("t{table}"), "pkNames": ["id"], "isDdl": false, "data": [{"id": 1}]});
    for (lines, key, [low, high], cause, table) in [
        (vec![json!({"text": "x".repeat(3 << 20)})], "limit.message-size", ["1MiB", "4MiB"], "longer than", "in"),
        (vec![json!({"text": "x".repeat(2000)})], "limit.message-size", ["1KiB", "2KiB"], "longer than", "in"),
        (vec![wide(5)], "limit.columns", ["4", "5"], "more than 4 columns", "in"),
        (Vec::from_iter((0..3).map(event)), "limit.tables", ["2", "3"], "more than 2 tables", "t2"),
    ] {
        let lake = Lake::new();
        lake.append("in.jsonl", lines);
        let refused = run_capped(&lake, &format!("{key}: {low}"));
        assert!(
            refused.code == Some(1) && [cause, key, "line"].iter().all(|text| refused.stderr.contains(text)),
            "{}",
            refused.stderr
        );
        run_capped(&lake, &format!("{key}: {high}")).assert_success();
        assert_eq!(lake.sql(&format!("SELECT count(*) FROM default.\"{table}\"")), "1");
    }
}

#[test]
fn a_message_of_endless_columns_is_refused_and_one_of_endless_depth_is_text() {
    let lake = Lake::new();
    lake.append("in.jsonl", [wide(200_000)]);
    run_capped(&lake, "name: wide").assert_failure(1, "more than 10000 columns", "limit.columns");
    let (lake, depth) = (Lake::new(), 1_000_000);
    lake.write("in.jsonl", &format!("{{\"deep\": {}{}}}\n", "[".repeat(depth), "]".repeat(depth)));
    run_capped(&lake, "name: deep").assert_success();
    assert_eq!(lake.sql("SELECT length(deep) FROM default.\"in\""), (2 * depth).to_string());
}

#[test]
fn limits_on_a_database_and_on_partitions() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 1), (2, 2), (3, 3);");
    let printed = lake.run(&["sync", &database.url(), "lake", "--once", "--print-pipeline"]).assert_success().stdout;
    let yaml = printed
        .replace("${PGPASSWORD}", crate::support::PASSWORD)
        .replace("pipeline:\n", "pipeline:\n  limit.columns: 1\n");
    lake.write("p.yaml", &yaml);
    lake.run(&["run", "p.yaml"]).assert_failure(1, "public.t would have more than 1 columns", "limit.columns");
    let most = |count: &'static str| ["--set", "partition=n", "--set", count];
    lake.try_sync(&database.url(), &most("inlet.max-partitions-per-write=2")).assert_failure(
        1,
        "more than 2 partitions",
        "raise",
    );
    lake.sync(&database.url(), &most("inlet.max-partitions-per-write=3"));
    assert_eq!(lake.sql("SELECT sum(n) FROM public.t"), "6");
}
