//! A catalog that is down or slow holds nothing up, its readers stay right, and it catches up.

use std::time::Duration;

use serde_json::json;

use super::subject::{GLUE, METASTORE, REST, Subject, lake_trusting, new_lake};
use crate::changes::upsert;
use crate::support::{CatalogServer, Database, Event, Proxy, catalog_url, metric, render, seed, wait_until};

fn readers_stay_right_through_kills_and_an_outage(server: &'static CatalogServer, formats: &[&'static str]) {
    let (database, proxy, seed) = (Database::postgres(), Proxy::to(server.port), seed());
    let lake = lake_trusting(server.url_through(proxy.port));
    database.execute(
        "CREATE TABLE accounts (id INT PRIMARY KEY, balance INT); INSERT INTO accounts SELECT i, 100 FROM generate_series(0, 49) i; \
         CREATE TABLE gone (id INT PRIMARY KEY);",
    );
    let subjects = Vec::from_iter(formats.iter().map(|format| Subject::new(server, format, "public")));
    let flags = Vec::from_iter(subjects.iter().map(|subject| subject.flag_through(proxy.port)));
    // Without the catalog's hold on its snapshot, expiry would soon delete the files that an Iceberg entry shows.
    let flags = Vec::from_iter(flags.iter().map(String::as_str).chain(["--set=snapshot.num-retained.max=8"]));
    lake.sync(&database.url(), &flags);
    let transfers = database.start_workload(|round| {
        let (from, to) = (round % 50, (round * 7 + 1) % 50);
        format!(
            "BEGIN; UPDATE accounts SET balance = balance - {round} WHERE id = {from}; \
             UPDATE accounts SET balance = balance + {round} WHERE id = {to}; COMMIT; SELECT pg_sleep(0.05);"
        )
    });
    let assert_balanced = |subject: &Subject| {
        let rows = subject.rows("accounts");
        let balances =
            Vec::from_iter(rows.split(' ').map(|row| row.split(',').nth(1).unwrap().parse::<i64>().unwrap()));
        assert_eq!((balances.len(), balances.iter().sum::<i64>()), (50, 5000), "{}", subject.format);
    };
    let snapshot = || lake.status()["tables"][0]["snapshot"].as_i64().unwrap();
    let run_for = |snapshots: i64| {
        let (before, running) = (snapshot(), lake.start_sync(&database.url(), &flags));
        wait_until("the pipeline commits", || snapshot() >= before + snapshots);
        running
    };

    for kill in 0..4 {
        let running = run_for(4);
        std::thread::sleep(Duration::from_millis(seed.rotate_right(8 * kill) % 250));
        drop(running);
        subjects.iter().for_each(assert_balanced);
    }

    let running = run_for(4);
    proxy.silence();
    let before = snapshot();
    wait_until("the pipeline goes on while the catalog hangs", || snapshot() >= before + 6);
    proxy.cut();
    database.execute("DROP TABLE gone; CREATE TABLE added (id INT PRIMARY KEY); INSERT INTO added VALUES (1);");
    let catalogs = || lake.status()["catalogs"].as_array().unwrap().clone();
    wait_until("status shows the outage", || {
        catalogs().iter().all(|catalog| catalog["error"].is_string() && catalog["lag_ms"].as_u64() > Some(2000))
    });
    assert!(running.log().has(|event| matches!(event, Event::CatalogUnreachable { .. })) && !running.log().retried());
    drop(running);
    let lag = catalogs()[0]["lag_ms"].as_u64();
    let running = run_for(24);
    assert!(catalogs()[0]["lag_ms"].as_u64() > lag);
    drop(transfers);
    running.stop();
    subjects.iter().for_each(assert_balanced);
    lake.try_sync(&database.url(), &flags).assert_failure(1, "is behind", "run again");

    let running = lake.start_sync(&database.url(), &flags);
    wait_until("the process finds the outage", || {
        running.log().has(|event| matches!(event, Event::CatalogUnreachable { .. }))
    });
    proxy.restore();
    wait_until("the catalog catches up", || {
        catalogs().iter().all(|catalog| catalog["lag_ms"] == 0 && catalog["error"].is_null())
    });
    assert!(running.stop().has(|event| matches!(event, Event::CatalogRecovered { .. })));
    let source = database.execute("SELECT id || ',' || balance FROM accounts ORDER BY (id || ',') COLLATE \"C\"");
    for subject in &subjects {
        assert_eq!(subject.tables(), json!(["accounts", "added"]));
        assert_eq!(subject.rows("accounts"), Vec::from_iter(source.lines()).join(" "));
    }
    lake.table_command("expire public.accounts");
    let [snapshots, consumers] = ["snapshots", "consumers"].map(|table| format!(r#"public."accounts${table}""#));
    let kept = lake.sql(&format!("SELECT snapshot_id FROM {snapshots}"));
    assert!(kept.split(' ').count() <= 8, "{kept} are kept for {}", lake.sql(&format!("SELECT * FROM {consumers}")));
}

#[test]
fn a_hive_metastores_readers_stay_right() {
    readers_stay_right_through_kills_and_an_outage(&METASTORE, &["iceberg", "paimon", "delta"]);
}

#[test]
fn glues_readers_stay_right() {
    readers_stay_right_through_kills_and_an_outage(&GLUE, &["iceberg"]);
}

#[test]
fn a_rest_catalogs_readers_stay_right() {
    readers_stay_right_through_kills_and_an_outage(&REST, &["iceberg"]);
}

#[test]
fn commands_work_while_the_catalog_is_down_and_the_next_run_catches_it_up() {
    let (subject, proxy) = (Subject::new(&GLUE, "iceberg", "shop"), Proxy::to(GLUE.port));
    let lake = lake_trusting(GLUE.url_through(proxy.port));
    upsert(&lake, &[(1, "a")], &[&subject.flag_through(proxy.port)]);
    upsert(&lake, &[(1, "b")], &[]);
    proxy.cut();
    for command in [&["compact"][..], &["expire", "--keep=1"]] {
        assert!(
            lake.run_for_log(&[&["table", command[0], &lake.warehouse], &command[1..]].concat())
                .warned_about("is behind")
        );
    }
    assert_eq!(subject.rows("t"), "1,b");
    lake.run(&["check", "in.jsonl", &lake.warehouse, &subject.flag_through(proxy.port)]).assert_failure(
        1,
        "1 problem",
        "",
    );
    proxy.restore();
    upsert(&lake, &[], &[]);
    lake.table_command("expire --keep 1");
    assert_eq!((subject.rows("t"), lake.metadata("shop.t", "snapshot").len()), ("1,b".into(), 1));

    // A catalog that is gone for good can be left.
    proxy.cut();
    assert!(lake.sync("in.jsonl", &["--primary-key=id", "--catalog=none"]).warned_about("drop them there"));
    assert_eq!(lake.file_names("shop.t", "consumer").len(), 1);
}

#[test]
fn the_entry_of_a_table_that_is_deleted_during_an_outage_is_removed_by_the_next_run() {
    let (lake, subject, proxy) = (new_lake(), Subject::new(&REST, "iceberg", "default"), Proxy::to(REST.port));
    let flag = subject.flag_through(proxy.port);
    for file in ["in.jsonl", "other.jsonl"] {
        lake.append(file, [json!({"id": 1})]);
        lake.sync(file, &[&flag]);
    }
    lake.run(&["teardown", "other.jsonl", &lake.warehouse, "--forget"]).assert_success();
    proxy.cut();
    lake.table_command("drop default.other");
    assert_eq!(subject.tables(), json!(["in", "other"]));
    proxy.restore();
    lake.sync("in.jsonl", &[&flag]);
    assert_eq!(subject.tables(), json!(["in"]));
}

#[test]
fn a_metastore_is_reached_through_its_second_server() {
    let (lake, subject, down) = (new_lake(), Subject::new(&METASTORE, "delta", "shop"), Proxy::to(METASTORE.port));
    down.cut();
    let both = format!("thrift://127.0.0.1:{},thrift://", down.port);
    upsert(&lake, &[(1, "a")], &[&subject.flag().replace("thrift://", &both)]);
    assert_eq!(subject.rows("t"), "1,a");
}

#[test]
fn the_metrics_and_the_page_show_the_lag() {
    let (lake, subject, proxy) = (new_lake(), Subject::new(&GLUE, "iceberg", "default"), Proxy::to(GLUE.port));
    proxy.cut();
    lake.append("in.jsonl", [json!({"id": 1})]);
    let running = lake.start_sync("in.jsonl", &[&subject.flag_through(proxy.port), "--listen=0"]);
    let url = catalog_url(&running);
    wait_until("status lists the catalog", || lake.status()["catalogs"][0]["name"].is_string());
    let label = format!(",catalog={}", lake.status()["catalogs"][0]["name"]);
    let value = |name: &str| metric(&url, &format!("catalog_{name}"), &label);
    wait_until("the lag grows", || value("lag_seconds") > Some(2.0));
    assert_eq!(
        [value("reachable"), value("tables_behind"), metric(&url, "ready", "")],
        [Some(0.0), Some(1.0), Some(1.0)]
    );
    assert!(render(&url).contains("1 table behind by"));
    assert!(lake.run(&["status", &lake.warehouse]).stdout.contains("tables behind: 1"));
    proxy.restore();
    wait_until("the catalog catches up", || [value("lag_seconds"), value("reachable")] == [Some(0.0), Some(1.0)]);
    running.stop();
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn an_idle_pipeline_restores_an_entry_that_the_catalog_has_lost() {
    let (lake, subject) = (new_lake(), Subject::new(&METASTORE, "paimon", "default"));
    lake.append("in.jsonl", [json!({"id": 1})]);
    let running = lake.start_sync("in.jsonl", &[&subject.flag()]);
    wait_until("the table is registered", || subject.tables() == json!(["in"]));
    subject.ask(json!({"do": "drop", "table": "in"}));
    wait_until("the table is registered again", || subject.tables() == json!(["in"]));
    assert_eq!(subject.rows("in"), "1");
    running.stop();
}
