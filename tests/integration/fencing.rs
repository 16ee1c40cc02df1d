//! Processes and pipelines that share a source or a warehouse, and what a pipeline does while nothing happens.

use std::time::Duration;

use crate::support::{Database, Event, Lake, Reader, assert_mirrors, wait_until};

fn with_a_row(database: Database) -> (Database, Lake, String) {
    database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);");
    let count = format!("SELECT count(*) FROM {}.t", database.lake_name());
    (database, Lake::new(), count)
}

#[test]
fn a_second_process_fences_the_first_even_while_it_is_paused() {
    for (database, lake, count) in [Database::postgres(), Database::mysql()].map(with_a_row) {
        let first = lake.start_sync(&database.url(), &[]);
        lake.wait_for(&count, "1");
        let second = lake.start_sync(&database.url(), &[]);
        first.wait().assert_failure(1, "another process has taken over", "one process");

        database.execute("INSERT INTO t VALUES (2);");
        second.signal("STOP");
        for id in 3..6 {
            database.execute(&format!("DELETE FROM t WHERE id = 2; INSERT INTO t VALUES ({id});"));
            lake.sync(&database.url(), &[]);
        }
        let snapshots = lake.metadata(&format!("{}.t", database.lake_name()), "snapshot");
        second.signal("CONT");
        second.wait().assert_failure(1, "another process has taken over", "one process");
        assert_eq!(lake.metadata(&format!("{}.t", database.lake_name()), "snapshot"), snapshots);
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
    }
}

#[test]
fn two_warehouses_follow_one_database_side_by_side() {
    for (database, lake, count) in [Database::postgres(), Database::mysql()].map(with_a_row) {
        let lakes = [lake, Lake::new()];
        let running = lakes.each_ref().map(|lake| lake.start_sync(&database.url(), &[]));
        lakes.iter().for_each(|lake| lake.wait_for(&count, "1"));
        database.execute("INSERT INTO t VALUES (2);");
        lakes.iter().for_each(|lake| lake.wait_for(&count, "2"));
        running.into_iter().for_each(|process| assert!(!process.stop().warned()));
        lakes[0].try_sync(&database.url(), &["--name", "rival"]).assert_failure(1, "belongs to the pipeline", "--name");
    }
}

#[test]
fn an_idle_pipeline_moves_its_position_and_writes_no_snapshot() {
    for (database, lake, count) in [Database::postgres(), Database::mysql()].map(with_a_row) {
        database.execute("CREATE TABLE elsewhere (id INT);");
        let running = lake.start_sync(&database.url(), &["--tables", "t"]);
        lake.wait_for(&count, "1");
        for _ in 0..3 {
            let position = lake.status()["position"].clone();
            database.execute("INSERT INTO elsewhere VALUES (1); UPDATE elsewhere SET id = id + 1;");
            wait_until("the position moves", || lake.status()["position"] != position);
        }
        running.stop();
        assert_eq!(lake.metadata(&format!("{}.t", database.lake_name()), "snapshot").len(), 1);
        if database.is_postgres() {
            let slot = "SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE database = current_database()";
            assert_eq!(database.execute(slot), lake.status()["position"].as_str().unwrap());
        }
    }
}

#[test]
fn a_signal_commits_what_has_been_read() {
    for signal in ["INT", "TERM"] {
        let lake = Lake::new();
        lake.write("in.jsonl", "{\"id\": 1, \"v\": 1}\n{\"id\": 2, \"v\": 0.5}\n");
        let running = lake.start(&["sync", "in.jsonl", "lake", "--primary-key", "id", "--checkpoint-interval", "1h"]);
        wait_until("the second line is read", || {
            running.log().has(|event| matches!(event, Event::ColumnWidened { .. }))
        });
        std::thread::sleep(Duration::from_millis(100));
        assert_eq!(lake.try_sql("SELECT * FROM default.in", "csv").code, Some(1));
        running.signal(signal);
        running.wait().assert_success();
        assert_eq!(lake.sql("SELECT count(*) FROM default.in"), "2");
    }
}
