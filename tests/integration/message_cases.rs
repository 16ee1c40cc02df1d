//! The cases in `tests/cases/messages`: `input.jsonl` is synced with the arguments in `flags`, and `query.sql` must
//! then give the rows of `expected.jsonl`. A number may have any type that holds it exactly.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use crate::support::{Lake, project_path, wait_until};

const INPUT: &str = "input.jsonl";

/// Each row's members as JSON. Numbers are compared as digits, because a double would hide what the cases are about.
fn rows(lines: &str) -> Vec<BTreeMap<String, String>> {
    let row = |line| {
        let members: BTreeMap<String, &RawValue> = serde_json::from_str(line).unwrap();
        members.into_iter().map(|(name, json)| (name, normalized(json.get()))).collect()
    };
    lines.lines().map(row).collect()
}

/// Rewrites numbers in a canonical form, so that equal numbers have equal text.
fn normalized(json: &str) -> String {
    if !json.starts_with(|first: char| first == '-' || first.is_ascii_digit()) {
        return json.to_owned();
    }
    let (sign, magnitude) = json.split_at(usize::from(json.starts_with('-')));
    let (digits, exponent) = magnitude.split_once(['e', 'E']).unwrap_or((magnitude, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let all = format!("{whole}{fraction}");
    let significant = all.trim_end_matches('0');
    let exponent = exponent.parse::<isize>().unwrap() + whole.len() as isize - significant.len() as isize;
    if significant.is_empty() {
        "0".into()
    } else {
        format!("{sign}{}e{exponent}", significant.trim_start_matches('0'))
    }
}

/// Runs every case. For each, `sync` is called with a new lake, the case's input lines and its flags.
fn check_all(sync: impl Fn(&Lake, &[&str], &[&str])) {
    let cases =
        Vec::from_iter(project_path("tests/cases/messages").read_dir().unwrap().map(|case| case.unwrap().path()));
    assert!(!cases.is_empty());
    for case in cases {
        println!("{}", case.display());
        let [input, flags, query, expected] = [INPUT, "flags", "query.sql", "expected.jsonl"]
            .map(|name| std::fs::read_to_string(case.join(name)).unwrap());
        let (lake, flags) = (Lake::new(), Vec::from_iter(flags.split_whitespace().map(|flag| flag.trim_matches('\''))));
        sync(&lake, &Vec::from_iter(input.split_inclusive('\n')), &flags);
        assert_eq!(rows(&lake.try_sql(&query, "jsonl").assert_success().stdout), rows(&expected), "{}", case.display());
    }
}

#[test]
fn in_one_run() {
    check_all(|lake, lines, flags| {
        lake.write(INPUT, &lines.concat());
        lake.sync(INPUT, flags);
    });
}

#[test]
fn with_a_run_for_each_line() {
    check_all(|lake, lines, flags| {
        for count in 1..=lines.len() {
            lake.write(INPUT, &lines[..count].concat());
            lake.sync(INPUT, flags);
        }
    });
}

#[test]
fn with_a_checkpoint_for_each_line_while_running() {
    check_all(|lake, lines, flags| {
        let mut file = std::fs::File::create(lake.folder.path().join(INPUT)).unwrap();
        let mut running = lake.start_sync(INPUT, flags);
        for (count, line) in (1..).zip(lines) {
            std::io::Write::write_all(&mut file, line.as_bytes()).unwrap();
            wait_until("the line is in a checkpoint", || {
                running.assert_running();
                lake.status()["position"] == format!("{count} messages")
            });
        }
        running.stop();
    });
}
