//! Half an hour of mixed load on two pipelines: one runs the whole time, and the other is killed repeatedly.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::{Database, Lake, RunningInlet, seed};

const ROWS: u32 = 50_000;
const FLAGS: [&str; 3] = ["--checkpoint-interval=1s", "--set=snapshot.time-retained=30s", "--views=iceberg,delta"];
const GAUGES: [&str; 4] = ["MiB", "descriptors", "files", "files beside the kills"];

/// Scattered updates, a queue, moving keys, a table without a key, and now and then a column that comes or goes.
fn traffic(round: u32) -> String {
    let id = (round % ROWS) * 7919 % ROWS;
    // Reusing a column name would cause a rewrite of the table, and the old files would stay for a week.
    let ddl = match round % 2000 {
        500 => format!("ALTER TABLE items ADD extra{} INT;", round / 2000),
        1500 => format!("ALTER TABLE items DROP extra{};", round / 2000),
        _ => String::new(),
    };
    format!(
        "BEGIN; UPDATE items SET n = n + 1, note = md5('{round}') WHERE id BETWEEN {id} AND {id} + 19;
         UPDATE items SET id = -id WHERE id IN ({id}, -{id});
         INSERT INTO queue VALUES ({round}, now()); DELETE FROM queue WHERE id = {round} - 500;
         INSERT INTO bag VALUES ({round}), ({round}); DELETE FROM bag WHERE n = {round} - 500; COMMIT; {ddl}"
    )
}

fn count_files(folder: &Path) -> usize {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| if entry.path().is_dir() { count_files(&entry.path()) } else { 1 }).sum()
}

fn resident_mib(process: &RunningInlet) -> usize {
    let status = fs::read_to_string(process.proc_folder().join("status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() / 1024
}

fn median(samples: &[[usize; 4]], gauge: usize) -> usize {
    let mut values = Vec::from_iter(samples.iter().map(|sample| sample[gauge]));
    values.sort();
    values[values.len() / 2]
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn memory_descriptors_and_files_stay_level() {
    let minutes: u64 = std::env::var("INLET_TEST_SOAK_MINUTES").map_or(30, |minutes| minutes.parse().unwrap());
    let (database, lakes) = (Database::postgres(), [Lake::new(), Lake::new()]);
    database.execute(&format!(
        "CREATE TABLE items (id INT PRIMARY KEY, n INT, note TEXT); CREATE TABLE queue (id INT PRIMARY KEY, at TIMESTAMPTZ);
         CREATE TABLE bag (n INT); ALTER TABLE bag REPLICA IDENTITY FULL;
         INSERT INTO items SELECT id, 0, md5(id::text) FROM generate_series(1, {ROWS}) id;"
    ));
    let url = database.url();
    let start = |lake: &Lake| lake.start(&[&["sync", &url, &lake.warehouse], &FLAGS[..]].concat());
    let load = database.start_workload(|round| {
        sleep(Duration::from_millis(20));
        traffic(round)
    });
    let (mut steady, mut victim) = (start(&lakes[0]), start(&lakes[1]));
    let (began, mut random, mut samples, mut kills) = (Instant::now(), StdRng::seed_from_u64(seed()), Vec::new(), 0);
    while began.elapsed().as_secs() < 60 * minutes {
        sleep(Duration::from_millis(random.random_range(0..4000)));
        steady.assert_running();
        victim.assert_running();
        let [files, with_kills] = lakes.each_ref().map(|lake| count_files(&lake.folder.path().join(&lake.warehouse)));
        samples.push([resident_mib(&steady), count_files(&steady.proc_folder().join("fd")), files, with_kills]);
        if random.random_ratio(1, 8) {
            drop(victim);
            (victim, kills) = (start(&lakes[1]), kills + 1);
        }
    }
    for lake in &lakes {
        lake.verify(&url, &[]).assert_success();
    }
    drop(load);
    for (lake, process) in lakes.iter().zip([steady, victim]) {
        process.stop();
        lake.table_command("fsck");
    }

    let sixth = samples.len() / 6;
    let levels =
        Vec::from_iter((0..GAUGES.len()).map(|gauge| {
            (GAUGES[gauge], median(&samples[sixth..2 * sixth], gauge), median(&samples[5 * sixth..], gauge))
        }));
    println!("{kills} kills; medians of the second and the last sixth: {levels:?}");
    // Some growth is allowed: schema files are never deleted, and the orphan files from a kill stay for a day.
    assert!(levels.iter().all(|(_, early, late)| *late <= early + early / 4 + 2), "{levels:?}");
}
