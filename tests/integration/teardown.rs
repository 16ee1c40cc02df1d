//! `inlet teardown`, and `inlet table drop` for the tables that a retired pipeline leaves.

use reqwest::Method;
use serde_json::json;

use crate::support::{Database, Kafka, Lake, Pulsar, Reader, assert_mirrors, file_checksums};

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

#[test]
fn a_forgotten_pipeline_frees_its_name_and_its_tables() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE u (id INT PRIMARY KEY); INSERT INTO t VALUES (1); INSERT INTO u VALUES (1)",
    );
    let url = database.url();
    let running = lake.start_sync(&url, &["--name=old"]);
    lake.wait_for("SELECT * FROM public.t, public.u", "1,1");
    lake.tear_down(&url, &["--name=old", "--forget"]).assert_failure(1, "is running", "stop it first");
    running.stop();
    lake.try_sync(&url, &[]).assert_failure(1, "belongs to the pipeline `old`", "--forget");

    let refused = lake.try_table_command("drop public.t");
    lake.apply_remedy(&refused.stderr, "belongs to the pipeline `old`");
    assert_eq!(database.replication_object_counts(), [0, 0, 0]);
    assert!(!std::path::Path::new(&lake.warehouse).join("_inlet/old").exists());
    assert_eq!(lake.sql("SELECT * FROM public.t, public.u"), "1,1");
    assert_eq!(lake.sql("SELECT count(*) FROM public.t$consumers"), "0");

    // The tables are now like those of any other writer, even for a new pipeline of the same name.
    database.execute("UPDATE t SET id = 2; UPDATE u SET id = 2");
    lake.try_sync(&url, &["--name=old"]).assert_failure(1, "did not create it", "inlet table drop");
    lake.table_command("drop public.t");
    lake.sync(&url, &["--tables=t"]);
    lake.sync(&url, &["--tables=u", "--name=old", "--take-over"]);
    assert_eq!(lake.sql("SELECT * FROM public.t, public.u"), "2,2");
}

#[test]
fn a_pipeline_is_forgotten_only_on_its_own_server_unless_that_is_gone() {
    let (database, other, lake) = (Database::mysql(), Database::mariadb(), Lake::new());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    let flags = ["--name=shop", "--forget"];
    lake.sync(&database.url(), &flags[..1]);
    lake.tear_down(&other.url(), &flags).assert_failure(1, "another", "--without-source");
    database.execute(&format!("DROP DATABASE {}", database.name));
    lake.tear_down(&database.url(), &flags).assert_failure(1, "Unknown database", "--without-source");
    assert_eq!(lake.status()["name"], "shop");
    lake.tear_down(&database.url(), &[&flags[..], &["--without-source"]].concat()).assert_success();
    assert_eq!((lake.status(), lake.sql(&format!("SELECT * FROM {}.t", database.name))), (json!(null), "1".into()));
}

#[test]
fn forgetting_finishes_the_last_checkpoint_unless_a_table_is_damaged() {
    for is_damaged in [false, true] {
        let lake = Lake::new();
        lake.append("t.jsonl", [json!({"id": 1})]);
        lake.sync("t.jsonl", &["--primary-key=id"]);
        // The record 2 has the table's commit, and the record 3 says that the table has its snapshot.
        std::fs::remove_dir_all(lake.table_folder("default.t").join("snapshot")).unwrap();
        for name in if is_damaged { &["cut-3"][..] } else { &["cut-3", "checkpoint-3", "cut-2"] } {
            std::fs::remove_file(format!("{}/_inlet/t/{name}", lake.warehouse)).unwrap();
        }
        let warnings = lake.tear_down("t.jsonl", &["--forget"]).assert_success().stderr;
        assert_eq!(warnings.contains("lost snapshots"), is_damaged, "{warnings}");
        assert_eq!(lake.sql("SELECT id FROM t"), if is_damaged { "" } else { "1" });
        assert_eq!(lake.sql("SELECT count(*) FROM t$consumers"), "0");
        lake.table_command("drop default.t");
    }
}

#[test]
fn a_drop_deletes_a_table_with_its_views_and_nothing_else() {
    let lake = Lake::new();
    let flags = ["--primary-key=id,part", "--set=partition=part", "--views=iceberg,delta"];
    for (file, location) in [("t.jsonl", "table"), ("t2.jsonl", "catalog"), ("t3.jsonl", "table"), ("u.jsonl", "table")]
    {
        for n in 0..2 {
            lake.append(file, (n..9).map(|id| json!({"id": id, "part": 1, "n": n})));
            lake.sync(file, &[&flags[..], &[&format!("--set=inlet.iceberg.location={location}")]].concat());
        }
    }
    lake.table_command("tag kept");
    lake.write("lake/default.db/t3/notes.txt", "mine");
    lake.write("lake/other.db/hive/part-0.parquet", "theirs");
    for file in ["t.jsonl", "t2.jsonl", "t3.jsonl"] {
        lake.tear_down(file, &["--forget"]).assert_success();
    }
    let mut expected = file_checksums(&lake.warehouse);
    lake.try_table_command("drop default.*").assert_failure(1, "default.u belongs to the pipeline `u`", "--forget");
    lake.try_table_command("drop other.hive").assert_failure(1, "no Paimon table", "yourself");
    lake.try_table_command("drop default.tt").assert_failure(1, "there is no table", "");
    assert_eq!(lake.table_command("drop default.t* --dry-run").lines().count(), 3);
    assert_eq!(file_checksums(&lake.warehouse), expected);

    let dropped = lake.try_table_command("drop default.t*").assert_success();
    assert!(dropped.stderr.contains("notes.txt"), "{}", dropped.stderr);
    let folders = ["default.db/t", "default.db/t2", "default/t2", "default.db/t3"]
        .map(|name| format!("{}/{name}", lake.warehouse));
    expected.retain(|path, _| path.ends_with("notes.txt") || !folders.iter().any(|folder| path.starts_with(folder)));
    assert_eq!(file_checksums(&lake.warehouse), expected);
    assert!(!lake.table_folder("default.t").exists());
}

#[test]
fn a_table_that_has_left_a_running_pipeline_can_be_dropped() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database
        .execute("CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE u (id INT PRIMARY KEY); INSERT INTO u VALUES (1)");
    lake.sync(&database.url(), &[]);
    lake.try_table_command("drop public.u").assert_failure(1, "belongs to the pipeline", "--exclude");
    let running = lake.start_sync(&database.url(), &["--exclude=u"]);
    database.execute("INSERT INTO t VALUES (1)");
    lake.wait_for("SELECT * FROM public.t", "1");
    lake.table_command("drop public.u");
    database.execute("UPDATE t SET id = 2");
    lake.wait_for("SELECT * FROM public.t", "2");
    running.stop();
    assert!(!lake.table_folder("public.u").exists());
}

#[test]
fn forgetting_warns_of_a_table_that_is_behind_its_source() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database
        .execute("CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE u (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    lake.sync(&database.url(), &[]);
    lake.table_command("rollback public.t 1");
    let warnings = lake.tear_down(&database.url(), &["--forget"]).assert_success().stderr;
    assert!(warnings.contains("public.t had the state") && !warnings.contains("public.u"), "{warnings}");
}
