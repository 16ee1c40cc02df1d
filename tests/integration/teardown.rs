//! `inlet teardown`.

use reqwest::Method;
use serde_json::json;

use crate::support::{Database, Kafka, Lake, Pulsar, Reader, assert_mirrors};

#[test]
fn a_stopped_pipeline_gives_up_its_slot_and_publications_and_no_one_elses() {
    let (database, [lake, other]) = (Database::postgres(), [Lake::new(), Lake::new()]);
    database.execute(
        "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1); CREATE PUBLICATION theirs FOR TABLE t;",
    );
    let (url, given) = (database.url(), format!("{}?publication=theirs", database.url()));
    let left = || {
        database.execute(
            "SELECT count(*), (SELECT count(*) FROM pg_publication) FROM pg_replication_slots WHERE database = current_database()",
        )
    };
    lake.tear_down(&url, &[]).assert_failure(1, "has no postgres pipeline", "check the location");
    other.sync(&given, &[]);
    let running = lake.start_sync(&url, &[]);
    lake.wait_for("SELECT * FROM public.t", "1");
    lake.tear_down(&url, &[]).assert_failure(1, "is running", "stop it first");
    running.stop();
    assert_eq!(left(), "2|3");

    assert!(lake.tear_down(&url, &[]).assert_success().stdout.contains("dropped the replication slot inlet_"));
    assert_eq!((left(), lake.sql("SELECT * FROM public.t")), ("1|1".into(), "1".into()));
    assert_eq!(
        (&lake.status()["trouble"], &lake.status()["held_log_bytes"]),
        (&json!("it was torn down"), &json!(null))
    );
    assert!(lake.tear_down(&url, &[]).assert_success().stdout.contains("keeps nothing"));
    assert!(other.tear_down(&given, &[]).assert_success().stdout.contains("left the publication theirs"));
    assert_eq!(left(), "0|1");

    database.execute("INSERT INTO t VALUES (2);");
    assert!(lake.sync(&url, &[]).recopies_of("t") > 0);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn queues_forget_the_pipeline() {
    let (kafka, pulsar, lake) = (Kafka::shared(), Pulsar::shared(), Lake::new());
    kafka.create("ended", 1);
    kafka.send("ended", 0, &[r#"{"n": 1}"#]);
    pulsar.create("closed", 2);
    pulsar.send("closed", [(None, json!({"n": 2}).to_string())]);
    let subscriptions =
        || pulsar.admin(Method::GET, "closed/partitioned-stats", "")["subscriptions"].as_object().unwrap().len();
    for (source, done) in
        [(kafka.url("ended"), "deleted the consumer group"), (pulsar.url("closed"), "removed the subscription")]
    {
        lake.sync(&source, &[]);
        assert_eq!(subscriptions(), usize::from(source.starts_with("pulsar")));
        assert!(lake.tear_down(&source, &[]).assert_success().stdout.contains(done));
    }
    assert!(lake.tear_down(&kafka.url("ended"), &[]).assert_success().stdout.contains("keeps nothing"));
    assert_eq!((subscriptions(), lake.sql("SELECT * FROM default.ended, default.closed AS c(m)")), (0, "1,2".into()));
}
