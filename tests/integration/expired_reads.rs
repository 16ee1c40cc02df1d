//! A command whose snapshot expires while it reads says so, and its remedy keeps the rows for the next try.

use std::io::Read;
use std::process::Stdio;

use serde_json::json;

use crate::support::{Lake, Outcome};

const ROWS: usize = 16_000;
const FLAGS: [&str; 3] = ["--primary-key=part,id", "--set=partition=part", "--set=bucket=1"];

/// A table of many files, each with more rows than a pipe holds.
fn lake_with_many_files() -> Lake {
    let lake = Lake::new();
    lake.append("t.jsonl", (0..ROWS).map(|id| json!({"part": id % 16, "id": id, "text": "x".repeat(100)})));
    lake.sync("t.jsonl", &FLAGS);
    lake
}

/// Runs a command, and replaces and expires all files of the table while the command waits to print more.
fn run_across_expiry(lake: &Lake, arguments: &[&str]) -> Outcome {
    let mut child = lake.command(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut first = [0];
    child.stdout.as_mut().unwrap().read_exact(&mut first).unwrap();
    lake.append("t.jsonl", (0..16).map(|id| json!({"part": id, "id": id, "text": "new"})));
    lake.sync("t.jsonl", &FLAGS);
    lake.table_command("compact");
    lake.table_command("expire --keep 1");
    let output = child.wait_with_output().unwrap();
    let text = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap();
    let stdout = text([&first[..], &output.stdout].concat());
    Outcome { code: output.status.code(), stdout, stderr: text(output.stderr) }
}

#[test]
fn a_query_that_outlives_its_snapshot_succeeds_with_the_tag_that_its_help_names() {
    let lake = lake_with_many_files();
    let query = ["sql", &lake.warehouse, "SELECT * FROM t", "--format=csv"];
    let failed = run_across_expiry(&lake, &query);
    let report = failed.stderr.clone();
    failed.assert_failure(1, "of default.t has expired", "inlet table tag");

    lake.apply_remedy(&report, "help: ");
    let tag = report.split_once("`--tag ").unwrap().1.split_once('`').unwrap().0;
    let rows = run_across_expiry(&lake, &[&query[..], &["--tag", tag]].concat()).assert_success().stdout;
    assert_eq!(rows.lines().count(), ROWS + 1);
}

#[test]
fn a_query_of_an_earlier_version_that_expires_is_told_to_tag_another() {
    let lake = lake_with_many_files();
    let query = ["sql", &lake.warehouse, "SELECT * FROM t", "--format=csv"];
    let failed = run_across_expiry(&lake, &[&query[..], &["--snapshot=1"]].concat());
    failed.assert_failure(1, "of default.t has expired", "keep another from expiring with `inlet table tag`");
    lake.table_command("tag kept");
    let rows = run_across_expiry(&lake, &[&query[..], &["--tag=kept"]].concat()).assert_success().stdout;
    assert_eq!(rows.lines().count(), ROWS + 1);
}

#[test]
fn changes_that_outlive_their_snapshot_are_printed_in_full_for_a_consumer() {
    let lake = lake_with_many_files();
    let changes = ["changes", &lake.warehouse, "default.t", "--full"];
    run_across_expiry(&lake, &changes).assert_failure(1, "of default.t has expired", "--consumer");
    let lines = run_across_expiry(&lake, &[&changes[..], &["--consumer=reader"]].concat()).assert_success().stdout;
    assert_eq!(lines.lines().count(), ROWS);
}

#[test]
fn a_file_that_is_missing_from_a_kept_snapshot_is_still_damage() {
    let lake = lake_with_many_files();
    std::fs::remove_dir_all(lake.table_folder("default.t").join("part=3")).unwrap();
    lake.try_sql("SELECT * FROM t", "csv").assert_failure(1, "the file is missing", "backup");
}
