//! Injects every fault for every source, during both the copy and the stream. inlet must either recover, or stop with
//! an error that gives a remedy.

use std::thread::sleep;
use std::time::Duration;

use super::{FIRST_ROWS, Model, Row, Subject, Write};
use crate::support::{
    Database, Event, Kafka, Lake, Mongo, MongoDatabase, PASSWORD, Proxy, Pulsar, Reader, RunningInlet, Server,
    SmallDisk, assert_rows, run_with_input, start_minio, wait_until,
};

/// An outage lasts longer than the S3 client's own retries.
const OUTAGE: Duration = Duration::from_secs(8);
/// With this option, a killed server keeps the transactions that it has committed.
const DURABLE: &str = "--innodb-flush-log-at-trx-commit=1";

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Copy,
    Stream,
}

struct Trial<'a> {
    subject: &'a dyn Subject,
    model: Model,
    link: Proxy,
    lake: Lake,
}

impl<'a> Trial<'a> {
    fn new(subject: &'a dyn Subject, lake: Lake) -> Self {
        let mut model = Model::new();
        ["echo", "items"].into_iter().for_each(|table| subject.create_table(table));
        subject.write("items", &Vec::from_iter((0..FIRST_ROWS).map(|id| model.put(id))));
        Self { subject, model, link: Proxy::to(subject.port().unwrap()), lake }
    }

    /// The phases to test. Kafka and Pulsar have no copy phase.
    fn phases(&self) -> &'static [Phase] {
        if self.subject.loss().is_some() { &[Phase::Stream] } else { &[Phase::Copy, Phase::Stream] }
    }

    fn table(&self, name: &str) -> String {
        format!("{}.{name}", self.subject.lake_database())
    }

    fn follow(&self, phase: Phase) -> RunningInlet {
        let rate = if phase == Phase::Copy { &["--copy-rate", "5"][..] } else { &[] };
        let url = self.subject.url(self.link.port);
        self.lake.start(&[&["sync", &url, &self.lake.warehouse, "--checkpoint-interval", "1s"], rate].concat())
    }

    fn churn(&mut self) {
        self.subject.write("items", &self.model.churn());
    }

    /// Writes more rows to the source, and waits until the lake shows that changes are arriving.
    #[track_caller]
    fn await_flow(&mut self, phase: Phase, running: &mut RunningInlet) {
        self.churn();
        self.subject.write("echo", &[Write::Put(Row { id: 0, n: self.model.writes, extra: None })]);
        let mut await_answer = |query: String, expected: String| {
            wait_until(&format!("`{query}` gives {expected}"), || {
                running.assert_running();
                sleep(Duration::from_millis(500));
                self.lake.try_sql(&query, "csv").stdout.lines().nth(1) == Some(&expected)
            });
        };
        await_answer(format!("SELECT n FROM {}", self.table("echo")), self.model.writes.to_string());
        let sums = format!("SELECT count(*), sum(n) FROM {}", self.table("items"));
        match phase {
            Phase::Copy => {
                let (status, name) = (self.lake.status(), self.table("items"));
                let items = status["tables"].as_array().unwrap().iter().find(|table| table["name"] == name.as_str());
                let state = items.and_then(|table| table["state"].as_str());
                assert!(matches!(state, Some("copying" | "recopying" | "stale")), "the copy has ended early: {status}");
            }
            Phase::Stream => await_answer(sums, self.model.sums()),
        }
    }

    fn assert_equal(&self, local: &Lake) {
        assert_rows(local, &self.table("items"), &[Reader::Inlet, Reader::Rust], &self.model.expected());
    }
}

fn outlasts_outages(subject: &dyn Subject) {
    let (_minio, mut environment) = start_minio();
    let store = Proxy::to(environment[0].1.rsplit(':').next().unwrap().parse().unwrap());
    environment[0].1 = format!("http://127.0.0.1:{}", store.port);
    let mut trial = Trial::new(subject, Lake { warehouse: "s3://lake/faults".into(), environment, ..Lake::new() });
    for &phase in trial.phases() {
        let mut running = trial.follow(phase);
        trial.await_flow(phase, &mut running);
        for fault in ["restart", "cut link", "silent link", "pause", "throttled store", "store down", "silent store"] {
            println!("{fault}");
            match fault {
                "restart" => subject.restart("true"),
                "cut link" => assert!(trial.link.cut() > 0),
                "silent link" => trial.link.silence(),
                "pause" => running.signal("STOP"),
                "throttled store" => store.throttle(),
                "store down" => assert!(store.cut() > 0),
                _ => store.silence(),
            }
            trial.churn();
            sleep(OUTAGE);
            match fault {
                "cut link" => trial.link.restore(),
                "pause" => running.signal("CONT"),
                "throttled store" | "store down" => store.restore(),
                _ => {}
            }
            trial.await_flow(phase, &mut running);
        }
        if subject.set_password("another") {
            trial.link.cut();
            trial.link.restore();
            running.wait().assert_failure(1, "", "password");
            subject.set_password(PASSWORD);
        } else {
            running.stop();
        }
    }
    let local = trial.lake.download();
    trial.assert_equal(&local);
    let search = run_with_input(std::process::Command::new("grep").args(["-rl", PASSWORD, &local.warehouse]), "");
    assert_eq!(search.status.code(), Some(1), "{search:?}");
}

fn outlasts_a_full_disk_and_a_restore(subject: &dyn Subject) {
    let disk = SmallDisk::mount();
    let mut trial =
        Trial::new(subject, Lake { warehouse: disk.path.join("lake").display().to_string(), ..Lake::new() });
    for &phase in trial.phases() {
        let mut running = trial.follow(phase);
        trial.await_flow(phase, &mut running);
        wait_until("inlet stops", || {
            disk.fill();
            trial.churn();
            running.has_exited()
        });
        running.wait().assert_failure(1, "No space left", "free space");
        disk.free();

        let mut running = trial.follow(phase);
        trial.await_flow(phase, &mut running);
        subject.restart("rm -rf backup && cp -a data backup");
        let backup = trial.model.rows.clone();
        trial.await_flow(phase, &mut running);
        assert!(!running.stop().recopied_any(), "a restart is no restore");
        if phase == Phase::Stream {
            trial.assert_equal(&trial.lake);
        }

        // By the time inlet restarts, the restored server's log has grown past the position that the lake has stored.
        subject.restart("rm -rf data && mv backup data");
        trial.model.rows = backup;
        (0..20).for_each(|_| trial.churn());
        let mut running = trial.follow(phase);
        if let Some([_, remedy]) = subject.loss() {
            return running.wait().assert_failure(1, "story.", remedy);
        }
        trial.await_flow(phase, &mut running);
        let log = running.stop();
        let has_rescued = log.has(|event| matches!(event, Event::RowsRescued { .. }));
        assert!(log.recopied_any() && has_rescued, "{log}");
    }
    trial.assert_equal(&trial.lake);
    trial.lake.table_command(&format!("fsck {}", trial.table("items")));
}

macro_rules! for_each_source {
    ($($name:ident: $subject:expr,)*) => {$(
        mod $name {
            use super::*;

            #[test]
            #[ignore = "slow tier: scripts/test --slow"]
            fn outages() {
                outlasts_outages(&$subject);
            }

            #[test]
            #[ignore = "slow tier: scripts/test --slow"]
            fn a_full_disk_and_a_restore() {
                outlasts_a_full_disk_and_a_restore(&$subject);
            }
        }
    )*};
}

for_each_source! {
    postgres: Database::new(Server::postgres(&["--wal_level=logical"])),
    mysql: Database::new(Server::mysql(&[DURABLE])),
    mysql_with_gtids: Database::new(Server::mysql(&[DURABLE, "--gtid-mode=ON", "--enforce-gtid-consistency"])),
    mariadb: Database::new(Server::mariadb(&[DURABLE])),
    mongodb: MongoDatabase::new(Mongo::start(&[])),
    kafka: &Kafka::start(),
    pulsar: &Pulsar::start(),
}
