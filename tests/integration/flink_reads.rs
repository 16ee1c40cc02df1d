//! Real Flink reads a table with views: in batch, as a stream while inlet writes, and in a lookup join.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use crate::support::{Database, Lake, engine_command, output_of, wait_until};

fn flink(lake: &Lake, mode: &str, statements: &[&str]) -> Command {
    let catalog = format!("CREATE CATALOG lake WITH ('type' = 'paimon', 'warehouse' = '{}')", lake.warehouse);
    let mut command = engine_command("RunFlinkSql", &["flink", "paimon-flink"]);
    command.args([mode, &catalog]).args(statements);
    command
}

struct Stream(Child);

impl Drop for Stream {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn in_batch_as_a_stream_and_in_a_lookup_join() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t SELECT i, i FROM generate_series(1, 500) i;",
    );
    database.execute("CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u TABLE t;");
    let flags = ["--views=iceberg,delta", "--set=public.t:changelog-producer=lookup", "--set=bucket=2"];
    lake.sync(&database.url(), &flags);
    let source = |sql: &str| BTreeSet::from_iter(database.execute(sql).lines().map(|row| row.replace('|', ",")));

    let pipeline = lake.start_sync(&database.url(), &flags);
    let query = "SELECT * FROM lake.`public`.t /*+ OPTIONS('continuous.discovery-interval' = '200ms') */";
    let mut stream = Stream(flink(&lake, "streaming", &[query]).stdout(Stdio::piped()).spawn().unwrap());
    let (lines, rows) =
        (BufReader::new(stream.0.stdout.take().unwrap()).lines(), Arc::new(Mutex::new(BTreeSet::new())));
    let folded = rows.clone();
    let folding = std::thread::spawn(move || {
        for line in lines.map_while(Result::ok) {
            let ((kind, row), mut rows) = (line.split_once(',').unwrap(), folded.lock().unwrap());
            assert!(if kind.starts_with('+') { rows.insert(row.to_owned()) } else { rows.remove(row) }, "{line}");
        }
    });
    for round in 1..=5 {
        let expected = source("SELECT * FROM t");
        wait_until("the stream adds up to the source", || *rows.lock().unwrap() == expected);
        database.execute(&format!(
            "UPDATE t SET n = -n WHERE id % 7 = {round}; DELETE FROM t WHERE id % 50 = {round}; INSERT INTO t VALUES (1000 + {round}, 0);"
        ));
    }
    drop(stream);
    folding.join().unwrap();
    pipeline.stop();
    database.execute("DELETE FROM t WHERE id = 7; DELETE FROM u WHERE id = 8; UPDATE u SET n = 0 WHERE id = 9;");
    lake.sync(&database.url(), &flags);

    let answer = |mode, statements: &[&str]| {
        let lines = output_of(&mut flink(&lake, mode, statements), "");
        BTreeSet::from_iter(lines.lines().map(|line| line.strip_prefix("+I,").unwrap().to_owned()))
    };
    assert_eq!(answer("batch", &["SELECT * FROM lake.`public`.t"]), source("SELECT * FROM t"));
    let asks = "CREATE TEMPORARY TABLE asks (id INT, at_time AS PROCTIME()) WITH ('connector' = 'datagen', \
                'fields.id.kind' = 'sequence', 'fields.id.start' = '1', 'fields.id.end' = '60')";
    let join = "SELECT a.id, t.n, u.n FROM asks a JOIN lake.`public`.t FOR SYSTEM_TIME AS OF a.at_time AS t ON a.id = t.id \
                JOIN lake.`public`.u FOR SYSTEM_TIME AS OF a.at_time AS u ON a.id = u.id";
    assert_eq!(answer("streaming", &[asks, join]), source("SELECT * FROM t JOIN u USING (id) WHERE id <= 60"));
}
