//! Every later version can open what a released version has stored.

use std::process::Command;

use serde_json::json;

use crate::changes::upsert;
use crate::support::{Lake, Reader, ViewReader, as_readers, assert_rows, output_of, project_path};

/// The stored lake was left by a process that died just after a commit point, having read six of the events.
#[test]
fn a_lake_of_format_version_1_is_rolled_forward_and_resumed() {
    let lake = Lake::new();
    output_of(Command::new("cp").arg("-R").arg(project_path("tests/stored/1/lake")).arg(&lake.warehouse), "");
    lake.sync(project_path("tests/stored/1/events.jsonl").to_str().unwrap(), &[]);
    assert_eq!(lake.status()["changes"], 11);
    assert_eq!(
        lake.sql("SELECT id, status, carrier FROM shop.orders ORDER BY id"),
        "101,shipped,post 102,new, 104,new,"
    );
    assert_eq!(Reader::Rust.read(&lake, "shop", &[("products", None)])[0].len(), 3);
}

/// The newest record and the newest snapshot set are patches.
#[test]
fn a_lake_of_format_version_2_is_read_and_resumed() {
    let lake = Lake::new();
    output_of(Command::new("cp").arg("-R").arg(project_path("tests/stored/2/.")).arg(lake.folder.path()), "");
    assert_eq!(lake.sql("SELECT id FROM default.wide"), "1");
    lake.append("wide.jsonl", [json!({"id": 2})]);
    lake.sync("wide.jsonl", &["--primary-key", "id"]);
    assert_eq!(lake.status()["changes"], 2);
    assert_eq!(lake.sql("SELECT id FROM default.wide ORDER BY id"), "1 2");
}

#[test]
fn a_table_of_an_earlier_release_keeps_records_as_json_text() {
    let lake = Lake::new();
    output_of(Command::new("cp").arg("-R").arg(project_path("tests/stored/2/.")).arg(lake.folder.path()), "");
    let home =
        json!({"type": "struct", "field": "home", "fields": [{"type": "int32", "name": "Date", "field": "since"}]});
    let schema = json!({"type": "struct", "fields": [{"type": "int64", "field": "id"}, home]});
    lake.append("wide.jsonl", [json!({"schema": schema, "payload": {"id": 2, "home": {"since": 1}}})]);
    lake.sync("wide.jsonl", &["--primary-key", "id"]);
    assert_eq!(lake.sql(r#"SELECT id FROM default.wide WHERE home = '{"since":1}'"#), "2");
}

/// The stored checkpoint has digests of the rules. A later version must not mistake the same rules for an edit.
#[test]
fn a_routed_pipeline_of_format_version_1_is_resumed() {
    let lake = Lake::new();
    output_of(Command::new("cp").arg("-R").arg(project_path("tests/stored/1/routed/.")).arg(lake.folder.path()), "");
    let source = json!({"db": "shop", "table": "shard_1"});
    lake.append("events.jsonl", [json!({"op": "c", "after": {"id": 3, "name": "d"}, "source": source})]);
    lake.run(&["run", "pipeline.yaml", "--once"]).assert_success();
    assert_eq!(lake.sql("SELECT * FROM sales.merged ORDER BY id"), "1,A,shard_1 2,B,shard_2 3,D,shard_1");
}

#[test]
fn a_groups_records_and_a_failure_of_format_version_1_are_read() {
    let lake = Lake::new();
    output_of(Command::new("cp").arg("-R").arg(project_path("tests/stored/1/group")).arg(&lake.warehouse), "");
    let status = lake.run(&["status", &lake.warehouse]).assert_success().stdout;
    for part in ["stopped: failed.jsonl, line 2", "group       lake", "sums/0 at 3, sums/1 at 3", "1.02 KiB"] {
        assert!(status.contains(part), "{part} in {status}");
    }
    assert_eq!(lake.sql("SELECT * FROM default.sums ORDER BY id"), "0,2 1,2 2,2");
}

/// The table's files have field ids from 1, the system columns last, and names that Hudi's readers parse.
#[test]
fn the_views_and_the_tag_of_format_version_2_are_read_and_resumed() {
    let lake = Lake::new();
    output_of(Command::new("cp").arg("-R").arg(project_path("tests/stored/2/views/.")).arg(lake.folder.path()), "");
    let readers = [as_readers(&[ViewReader::DeltaLake, ViewReader::HudiRs]), Reader::ALL.to_vec()].concat();
    let mut rows = vec![json!(["1", "a"]), json!(["2", "b"]), json!(["3", "a"])];
    assert_rows(&lake, "shop.t", &readers, &rows);
    upsert(&lake, &[(4, "c")], &[]);
    rows.push(json!(["4", "c"]));
    assert_rows(&lake, "shop.t", &readers, &rows);
    assert_eq!(lake.sql("SELECT value FROM shop.t VERSION AS OF 'first' ORDER BY id"), "a b a");
}
