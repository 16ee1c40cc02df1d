//! Runs the commands on the pages of `docs/recipes`, and compares what they print with what the pages show.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{Lake, Outcome, project_path};

const NEXT_COMMAND: &str = "-- next --";

fn follow_page(name: &str) -> Lake {
    let (lake, page) = (Lake::new(), fs::read_to_string(project_path(&format!("docs/recipes/{name}.md"))).unwrap());
    for file in ["yaml", "jsonl"].map(|kind| format!("pipelines/{name}.{kind}")) {
        lake.write(&file, &fs::read_to_string(project_path(&file)).unwrap());
    }
    let console = page.split_once("```console").unwrap().1.split_once("\n```").unwrap().0;
    let steps = Vec::from_iter(console.split("\n$ ").skip(1).map(|step| step.split_once('\n').unwrap_or((step, ""))));
    let script = String::from_iter(steps.iter().map(|(command, _)| format!("{command}\necho '{NEXT_COMMAND}'\n")));
    let path = format!(
        "{}:{}",
        Path::new(env!("CARGO_BIN_EXE_inlet")).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    let mut shell = Command::new("bash");
    let printed = Outcome::from_command(
        shell.args(["-e", "-o", "pipefail", "-c", &script]).env("PATH", path).current_dir(&lake.folder),
        "",
    )
    .assert_success()
    .stdout;
    assert_eq!(printed.matches(NEXT_COMMAND).count(), steps.len());
    for ((command, shown), printed) in
        steps.iter().zip(printed.split(NEXT_COMMAND)).filter(|((_, shown), _)| !shown.is_empty())
    {
        assert_eq!(printed.trim(), *shown, "{command}");
    }
    lake
}

#[test]
fn totals_by_aggregation() {
    assert_eq!(
        follow_page("totals").sql("SELECT array_to_string(product, '+') FROM shop.totals ORDER BY 1"),
        "kettle+tea mug"
    );
}

#[test]
fn a_wide_row_from_partial_messages() {
    follow_page("parcels");
}

#[test]
fn a_table_as_a_queue() {
    assert_eq!(follow_page("clicks").sql("SELECT count(DISTINCT bucket) FROM clicks$files"), "2");
}

#[test]
fn yesterdays_state_by_tag() {
    follow_page("stock");
}

/// Manifests are compressed, so the `grep` on the recipe's page cannot search them.
#[test]
fn erasing_a_person_leaves_nothing_in_the_manifests_either() {
    let (lake, mut values) = (follow_page("members"), String::new());
    for file in fs::read_dir(lake.table_folder("club.members").join("manifest")).unwrap() {
        values.extend(
            apache_avro::Reader::new(fs::File::open(file.unwrap().path()).unwrap())
                .unwrap()
                .map(|record| format!("{:?}", record.unwrap())),
        );
    }
    let holds = |text: &str| values.contains(format!("{:?}", text.as_bytes()).trim_matches(['[', ']']));
    assert_eq!((holds("ana@example"), holds("ben@example")), (true, false));
}
