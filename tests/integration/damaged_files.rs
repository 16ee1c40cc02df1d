//! If one file of a lake is truncated or missing, inlet gives either the right answer or an error with a remedy.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::support::{Lake, Outcome, output_of};

/// These options sum the values, so a message that is lost or applied twice changes the result.
const SUMS: [&str; 4] = [
    "--primary-key=id",
    "--set=merge-engine=aggregation",
    "--set=fields.default-aggregate-function=sum",
    "--set=deletion-vectors.enabled=true",
];

fn is_clear_error(outcome: &Outcome) -> bool {
    outcome.code == Some(1) && outcome.stderr.contains("  help: ") && !outcome.stderr.contains("fault in inlet")
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn no_damaged_file_gives_a_wrong_answer() {
    let lake = Lake::new();
    let add = |ids: std::ops::Range<i32>| lake.append("t.jsonl", ids.map(|id| json!({"id": id, "n": 1})));
    for ids in [0..100, 90..110] {
        add(ids);
        lake.sync("t.jsonl", &SUMS);
    }
    add(0..5);
    let shell = |script: &str| output_of(Command::new("sh").args(["-c", script]).current_dir(&lake.folder), "");
    let files = shell("mv lake whole && cd whole && find . -type f");
    assert!(files.lines().count() > 20, "{files}");
    let mut faults = Vec::new();
    for (file, is_missing) in files.lines().flat_map(|file| [(file, false), (file, true)]) {
        shell("rm -rf lake && cp -R whole lake");
        let path = lake.folder.path().join("lake").join(file);
        let bytes = fs::read(&path).unwrap();
        if is_missing { fs::remove_file(path) } else { fs::write(path, &bytes[..bytes.len() / 2]) }.unwrap();
        let mut judge = |step: &str, outcome: Outcome, expected: &str| {
            let is_right = outcome.code == Some(0) && outcome.stdout.trim_end().ends_with(expected);
            if !is_right && !is_clear_error(&outcome) {
                faults.push(format!("{file}, missing: {is_missing}, {step}: {}{}", outcome.stdout, outcome.stderr));
            }
            is_right
        };
        let sums = || lake.try_sql("SELECT count(*), sum(n) FROM default.t", "csv");
        judge("before", sums(), "110,120");
        if judge("sync", lake.try_sync("t.jsonl", &SUMS), "") {
            judge("after", sums(), "110,125");
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
