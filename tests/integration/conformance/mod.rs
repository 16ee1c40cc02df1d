//! One scenario that every source must pass: a copy under writes, restarts, kills, a cut connection, a new table, a new
//! column and a lost position.

mod faults;
mod subjects;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::support::{Event, Lake, Proxy, Reader, assert_never_diverged, assert_rows, seed, wait_until};

const FIRST_ROWS: i64 = 3000;
const KILLS: u32 = 4;

/// A row with the columns `id` and `n`, and with `extra` once that column has been added.
#[derive(Clone, Copy)]
struct Row {
    id: i64,
    n: i64,
    extra: Option<i64>,
}

enum Write {
    Put(Row),
    Delete(i64),
}

/// A source under test, with the operations that the scenario performs on it.
trait Subject: Sync {
    /// The server's port, or `None` if the source has no connection to cut.
    fn port(&self) -> Option<u16>;
    fn url(&self, port: u16) -> String;
    fn lake_database(&self) -> &str;
    fn create_table(&self, table: &str);
    fn add_column(&self, _table: &str) {}
    fn write(&self, table: &str, writes: &[Write]);
    /// Makes the source discard its log of the writes to `items`, so that the pipeline's position is lost.
    fn forget(&self);
    /// Kills the server, runs a shell command in its folder, and waits until it is back.
    fn restart(&self, _between: &str) {}
    /// Changes the password of inlet's user. Returns false if inlet uses no password for this source.
    fn set_password(&self, _password: &str) -> bool {
        false
    }
    /// The cause and the remedy in the error that inlet reports after `forget`. `None` if inlet recovers by copying the
    /// source again.
    fn loss(&self) -> Option<[&str; 2]> {
        None
    }
    fn flags(&self) -> &[&str] {
        &[]
    }
}

/// Generates random writes, and tracks the rows that the table should have after them.
struct Model {
    random: StdRng,
    rows: BTreeMap<i64, Row>,
    has_extra: bool,
    writes: i64,
}

impl Model {
    fn new() -> Self {
        Self { random: StdRng::seed_from_u64(seed()), rows: BTreeMap::new(), has_extra: false, writes: 0 }
    }

    fn put(&mut self, id: i64) -> Write {
        self.writes += 1;
        let row = Row { id, n: self.writes, extra: self.has_extra.then_some(-self.writes) };
        self.rows.insert(id, row);
        Write::Put(row)
    }

    fn churn(&mut self) -> Vec<Write> {
        let one = |_| match self.random.random_range(0..FIRST_ROWS + 500) {
            id if self.random.random_ratio(1, 5) && self.rows.remove(&id).is_some() => {
                self.writes += 1;
                Write::Delete(id)
            }
            id => self.put(id),
        };
        (0..40).map(one).collect()
    }

    fn expected(&self) -> Vec<Value> {
        let width = 2 + usize::from(self.has_extra);
        let texts =
            |row: &Row| [Some(row.id), Some(row.n), row.extra].map(|value| value.map(|number| number.to_string()));
        self.rows.values().map(|row| json!(texts(row)[..width])).collect()
    }

    fn sums(&self) -> String {
        format!("{},{}", self.rows.len(), self.rows.values().map(|row| row.n).sum::<i64>())
    }
}

fn conforms(subject: impl Subject) {
    let (lake, proxy) = (Lake::new(), subject.port().map(Proxy::to));
    let (url, table) =
        (subject.url(proxy.as_ref().map_or(0, |proxy| proxy.port)), format!("{}.items", subject.lake_database()));
    let model = Mutex::new(Model::new());
    let model = || model.lock().unwrap();
    let churn = || {
        let writes = model().churn();
        subject.write("items", &writes);
    };
    let follow = || lake.start_sync(&url, subject.flags());
    let await_equality = || lake.wait_for(&format!("SELECT count(*), sum(n) FROM {table}"), &model().sums());
    let checkpoint = || lake.status()["checkpoint"].as_i64();
    subject.create_table("items");
    subject.write("items", &Vec::from_iter((0..FIRST_ROWS).map(|id| model().put(id))));

    // Throttle the copy, and stop or kill inlet several times while the source is being written.
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let scenario = scope.spawn(|| {
            for round in 0..=KILLS {
                let (before, running) = (
                    checkpoint().unwrap_or(0),
                    lake.start_sync(&url, &[subject.flags(), &["--copy-rate", "600"]].concat()),
                );
                wait_until("there are new checkpoints", || checkpoint() >= Some(before + 4));
                let pause = model().random.random_range(0..200);
                std::thread::sleep(Duration::from_millis(pause));
                if round == 1 {
                    assert_never_diverged(&running.stop());
                }
            }
            done.store(true, Ordering::Relaxed);
        });
        while !done.load(Ordering::Relaxed) && !scenario.is_finished() {
            churn();
            std::thread::sleep(Duration::from_millis(50));
        }
    });
    let mut running = follow();
    await_equality();
    assert_rows(&lake, &table, &[Reader::Inlet], &model().expected());

    if let Some(proxy) = &proxy {
        churn();
        wait_until("inlet is connected", || running.log().has(|event| matches!(event, Event::PipelineStarted { .. })));
        assert!(proxy.cut() > 0);
        churn();
        std::thread::sleep(Duration::from_millis(500));
        proxy.restore();
        await_equality();
    }

    subject.create_table("later");
    subject.write("later", &[Write::Put(Row { id: 1, n: 2, extra: None })]);
    lake.wait_for(&format!("SELECT * FROM {}.later", subject.lake_database()), "1,2");

    subject.add_column("items");
    model().has_extra = true;
    churn();
    await_equality();
    running.assert_running();
    let log = running.stop();
    assert!(!log.recopied_any(), "{log}");
    assert_rows(&lake, &table, &[Reader::Inlet, Reader::Rust], &model().expected());
    if subject.loss().is_some() {
        assert_eq!(lake.status()["changes"], model().writes + 1, "each message counts once");
    }

    let before = model().expected();
    churn();
    subject.forget();
    match subject.loss() {
        Some([cause, remedy]) => {
            lake.try_sync(&url, subject.flags()).assert_failure(1, cause, remedy);
            assert_rows(&lake, &table, &[Reader::Inlet], &before);
        }
        None => {
            let log = lake.sync(&url, subject.flags());
            assert!(log.recopies_of("items") > 0, "{log}");
            assert_rows(&lake, &table, &[Reader::Inlet], &model().expected());
        }
    }
}

#[test]
fn postgres() {
    conforms(crate::support::Database::postgres());
}

#[test]
fn mysql() {
    conforms(crate::support::Database::new(crate::support::Server::mysql(&[])));
}

#[test]
fn mariadb() {
    conforms(crate::support::Database::new(crate::support::Server::mariadb(&[])));
}

#[test]
fn mongodb() {
    let small_oplog =
        crate::support::Mongo::start(&["--oplogSize", "1", "--oplogMinRetentionHours", "1", "--syncdelay", "1"]);
    conforms(crate::support::MongoDatabase::new(small_oplog));
}

#[test]
fn kafka() {
    conforms(crate::support::Kafka::shared());
}

#[test]
fn pulsar() {
    conforms(crate::support::Pulsar::shared());
}

#[test]
fn files() {
    conforms(tempfile::tempdir().unwrap());
}
