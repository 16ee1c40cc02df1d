//! The lag is the age of what readers see. It stays small while a source is idle, and grows during every kind of stall.

use std::io::Write;
use std::process::Stdio;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bson::doc;
use serde_json::{Value, json};

use crate::support::{
    Browser, Database, Kafka, Lake, Mongo, MongoDatabase, Proxy, Pulsar, RunningInlet, Server, catalog_url, metric,
    start_minio, wait_until,
};

/// An idle pipeline's lag is below this many seconds, and a stall is watched until the lag is above it.
const THRESHOLD: f64 = 3.0;
const ROW: &str = r#"{"id": 1}"#;

/// A running pipeline, with its page open in a browser.
struct Watched<'a> {
    lake: &'a Lake,
    url: String,
    browser: Browser,
    running: RunningInlet,
}

impl<'a> Watched<'a> {
    fn start(lake: &'a Lake, source: &str, checkpoint_interval: &str) -> Self {
        let interval = format!("--checkpoint-interval={checkpoint_interval}");
        let running = lake.start(&["sync", source, &lake.warehouse, &interval, "--listen=0"]);
        let url = catalog_url(&running);
        wait_until("the pipeline has started", || metric(&url, "lag_seconds", "").is_some());
        Self { lake, browser: Browser::open(&url), url, running }
    }

    fn lag_in_metrics(&self) -> Option<f64> {
        metric(&self.url, "lag_seconds", "")
    }

    fn lag_on_page(&mut self) -> Option<f64> {
        let figures = self.browser.texts(".figure b");
        let (number, unit) = figures.first()?.split_once(' ')?;
        Some(number.parse::<f64>().ok()? * if unit == "ms" { 0.001 } else { 1.0 })
    }

    /// Waits until the metric, `status` and the page all have such a lag.
    #[track_caller]
    fn wait_for_lag(&mut self, what: &str, is_expected: impl Fn(f64) -> bool) {
        wait_until(&format!("the metric shows that {what}"), || self.lag_in_metrics().is_some_and(&is_expected));
        wait_until(&format!("the page shows that {what}"), || self.lag_on_page().is_some_and(&is_expected));
        wait_until(&format!("status shows that {what}"), || {
            lag_in_status(&self.lake.status()).is_some_and(&is_expected)
        });
    }
}

fn lag_in_status(entry: &Value) -> Option<f64> {
    Some(entry["lag_ms"].as_f64()? / 1000.0)
}

/// No checkpoint is due during this scenario, so only the source can keep the lag small. `write` makes one change.
fn lag_is_true(source: &str, link: Option<&Proxy>, write: impl Fn()) {
    let lake = Lake::new();
    let mut watched = Watched::start(&lake, source, "1h");
    sleep(Duration::from_secs_f64(THRESHOLD));
    watched.wait_for_lag("an idle source has no lag", |lag| lag < THRESHOLD);

    if let Some(link) = link {
        wait_until("the pipeline is ready", || metric(&watched.url, "ready", "") == Some(1.0));
        let is_current = |table: &Value| table["state"] == "current";
        wait_until("the copies have ended", || lake.status()["tables"].as_array().unwrap().iter().all(is_current));
        link.silence();
        watched.wait_for_lag("the link is silent", |lag| lag > THRESHOLD);
        assert!(!watched.running.log().retried(), "the lag must grow before the silence is taken for a failure");
        link.cut();
        link.restore();
        watched.wait_for_lag("the link is back", |lag| lag < THRESHOLD);
    }

    write();
    let written = Instant::now();
    watched.wait_for_lag("a change awaits its checkpoint", |lag| lag > THRESHOLD);
    let (age, lag) = (written.elapsed().as_secs_f64(), watched.lag_in_metrics().unwrap());
    assert!(lag > age - 0.5, "the lag is {lag} s, but the change is {age} s old");

    watched.running.stop();
    let at_stop = lag_in_status(&lake.status()).unwrap();
    wait_until("the lag of the stopped pipeline grows", || lag_in_status(&lake.status()) > Some(at_stop + 0.2));
}

fn through(link: &Proxy, url: &str, port: u16) -> String {
    url.replace(&format!(":{port}/"), &format!(":{}/", link.port))
}

fn lag_of_database_is_true(database: Database) {
    database.execute("CREATE TABLE t (id INT PRIMARY KEY)");
    let link = Proxy::to(database.server.port);
    let write = || drop(database.execute("INSERT INTO t VALUES (1)"));
    lag_is_true(&through(&link, &database.url(), database.server.port), Some(&link), write);
}

#[test]
fn postgres() {
    lag_of_database_is_true(Database::postgres());
}

/// A shared server's binlog is never idle, because it has the changes of all tests.
#[test]
fn mysql() {
    lag_of_database_is_true(Database::new(Server::mysql(&[])));
}

#[test]
fn mariadb() {
    lag_of_database_is_true(Database::new(Server::mariadb(&[])));
}

#[test]
fn mongodb() {
    let database = MongoDatabase::new(Mongo::start(&[]));
    database.insert("t", [doc! {"_id": 0}]);
    let link = Proxy::to(database.server.port);
    let url = through(&link, &database.url(), database.server.port).replace("localhost", "127.0.0.1");
    lag_is_true(&format!("{url}?directConnection=true"), Some(&link), || database.insert("t", [doc! {"_id": 1}]));
}

#[test]
fn kafka() {
    let kafka = Kafka::shared();
    kafka.create("lag", 2);
    let link = Proxy::to(kafka.port);
    lag_is_true(&through(&link, &kafka.url("lag"), kafka.port), Some(&link), || kafka.send("lag", 1, &[ROW]));
}

#[test]
fn pulsar() {
    let pulsar = Pulsar::shared();
    pulsar.create("lag", 2);
    let link = Proxy::to(pulsar.port);
    let write = || pulsar.send("lag-partition-1", [(None, ROW.to_owned())]);
    lag_is_true(&through(&link, &pulsar.url("lag"), pulsar.port), Some(&link), write);
}

#[test]
fn files() {
    let input = Lake::new();
    input.write("in.jsonl", "");
    let path = input.folder.path().join("in.jsonl").display().to_string();
    lag_is_true(&path, None, || input.append("in.jsonl", [json!({"id": 1})]));
}

#[test]
fn a_lake_that_does_not_answer_makes_the_lag_grow() {
    let (_minio, environment) = start_minio();
    let direct = Lake { warehouse: "s3://lake/lag".into(), environment, ..Lake::new() };
    let store = Proxy::to(direct.environment[0].1.rsplit(':').next().unwrap().parse().unwrap());
    let mut lake = Lake { warehouse: direct.warehouse.clone(), environment: direct.environment.clone(), ..Lake::new() };
    lake.environment[0].1 = format!("http://127.0.0.1:{}", store.port);
    lake.append("in.jsonl", [json!({"id": 1})]);
    let mut watched = Watched::start(&lake, "in.jsonl", "200ms");
    watched.lake = &direct;
    direct.wait_for("SELECT count(*) FROM default.in", "1");

    store.throttle();
    lake.append("in.jsonl", [json!({"id": 2})]);
    watched.wait_for_lag("the lake is stuck", |lag| lag > THRESHOLD);
    store.restore();
    direct.wait_for("SELECT count(*) FROM default.in", "2");
    watched.wait_for_lag("the lake is back", |lag| lag < THRESHOLD);
}

#[test]
fn the_lag_is_at_least_the_age_of_a_huge_transaction_until_readers_see_it() {
    let rows = if cfg!(debug_assertions) { 400_000 } else { 3_000_000 };
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY)");
    let running = lake.start_sync(&database.url(), &["--listen=0"]);
    let url = catalog_url(&running);
    lake.wait_for("SELECT count(*) FROM public.t", "0");
    database.execute(&format!("INSERT INTO t SELECT generate_series(1, {rows})"));
    let (committed, mut longest_stall) = (Instant::now(), 0.0);
    wait_until("readers see the transaction", || {
        let (age, lag) = (committed.elapsed().as_secs_f64(), metric(&url, "lag_seconds", "").unwrap());
        let is_visible = metric(&url, "table_rows", ",table=\"public.t\"") == Some(f64::from(rows));
        if !is_visible {
            assert!(lag > age - 0.1, "the lag is {lag} s, but the transaction is {age} s old");
            longest_stall = age;
        }
        is_visible
    });
    assert!(longest_stall > 0.3, "the transaction was too small to show anything");
    wait_until("the lag falls", || metric(&url, "lag_seconds", "").unwrap() < THRESHOLD);
}

/// Runs `lock`, which must lock the table `locked` and keep it locked. Returns what `status` has said of that table.
fn a_locked_table_is_reported(database: &Database, lock: &str) -> Value {
    let (lake, name) = (Lake::new(), database.lake_table("locked"));
    database.execute("CREATE TABLE free (id INT PRIMARY KEY); CREATE TABLE locked (id INT PRIMARY KEY)");
    database.execute(&format!(
        "INSERT INTO locked VALUES (0){}",
        String::from_iter((1..999).map(|id| format!(", ({id})")))
    ));
    let table = |name: &str| {
        let tables = lake.status()["tables"].take();
        tables.as_array().into_iter().flatten().find(|table| table["name"] == name).cloned().unwrap_or_default()
    };
    let running = lake.start_sync(&database.url(), &["--listen=0", "--copy-rate=2"]);
    let url = catalog_url(&running);
    wait_until("the copy is under way", || table(&name)["copied_rows"].as_u64() > Some(0));
    let mut holder = database.server.client(Some(&database.name)).stdin(Stdio::piped()).spawn().unwrap();
    writeln!(holder.stdin.as_ref().unwrap(), "{lock}").unwrap();

    let mut watched = Watched { lake: &lake, browser: Browser::open(&url), url, running };
    wait_until("the table has a lag", || lag_in_status(&table(&name)) > Some(THRESHOLD));
    watched.wait_for_lag("a table is locked", |lag| lag > THRESHOLD);
    let waiting = table(&name);
    assert!(waiting["waiting_for"].to_string().contains("lock"), "{waiting}");
    watched
        .browser
        .wait_for_text(".tables tbody tr", &format!("waits for {}", waiting["waiting_for"].as_str().unwrap()));
    wait_until("the other table has no lag", || {
        lag_in_status(&table(&database.lake_table("free"))).is_some_and(|lag| lag < THRESHOLD)
    });
    if let Some(session) = waiting["blocked_by"].as_str() {
        watched.browser.wait_for_text(".problems", session);
        assert!(lake.run(&["status", &lake.warehouse]).stdout.contains(session));
    }

    assert!(holder.wait().unwrap().success());
    wait_until("the copy goes on", || table(&name)["copied_rows"].as_u64() > waiting["copied_rows"].as_u64());
    watched.wait_for_lag("the lock is gone", |lag| lag < THRESHOLD);
    wait_until("the wait is over", || table(&name)["waiting_for"].is_null());
    waiting
}

#[test]
fn a_locked_postgres_table_is_reported_with_the_session_that_blocks_it() {
    let database = Database::postgres();
    let lock = "BEGIN; LOCK TABLE locked;";
    let waiting = a_locked_table_is_reported(&database, lock);
    assert!(waiting["blocked_by"].to_string().contains("admin"), "{waiting}");
}

#[test]
fn a_locked_mysql_table_is_reported() {
    a_locked_table_is_reported(&Database::mysql(), "LOCK TABLES locked WRITE;");
}
