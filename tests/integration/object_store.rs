//! A warehouse on S3, as MinIO serves it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::support::{Database, Lake, PASSWORD, Recorder, start_minio};

#[test]
fn a_warehouse_on_s3_is_written_compacted_fenced_and_read() {
    let ((_minio, environment), database) = (start_minio(), Database::postgres());
    let mut lake = Lake { warehouse: "s3://lake/some/prefix".into(), environment, ..Lake::new() };
    // The data is large and random enough to need a multipart upload.
    database.execute(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT, noise TEXT);
         INSERT INTO t SELECT i, 0, (SELECT string_agg(md5(i || '-' || j), '') FROM generate_series(1, 50) j) FROM generate_series(1, 10000) i;",
    );
    let options = ["--set", "num-sorted-run.compaction-trigger=2", "--set", "snapshot.num-retained.max=3"];
    let totals = "SELECT count(*) || ',' || sum(n) || ',' || min(noise) FROM public.t";
    let expected = || format!("\"{}\"", database.execute(totals));
    let first = lake.start_sync(&database.url(), &options);
    for round in 1..4 {
        lake.wait_for(totals, &expected());
        database.execute(&format!(
            "UPDATE t SET n = n + {round} WHERE id % 7 = {round}; DELETE FROM t WHERE id % 100 = {round};"
        ));
    }
    lake.sync(&database.url(), &options);
    first.wait().assert_failure(1, "another process has taken over", "one process");
    assert_eq!(lake.sql(totals), expected());

    lake.environment.push(("AWS_SECRET_ACCESS_KEY", "wrong".into()));
    lake.try_sync(&database.url(), &[]).assert_failure(1, "s3://lake/some/prefix", "credentials");
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn a_pipeline_at_rest_makes_few_requests_and_advances_its_slot_while_another_database_is_written() {
    let ((_minio, mut environment), database, other) = (start_minio(), Database::postgres(), Database::postgres());
    let direct = Lake { warehouse: "s3://lake/rest".into(), environment: environment.clone(), ..Lake::new() };
    let recorder = Recorder::in_front_of(environment[0].1.rsplit(':').next().unwrap().parse().unwrap());
    environment[0].1 = format!("http://127.0.0.1:{}", recorder.port);
    let lake = Lake { warehouse: direct.warehouse.clone(), environment, ..Lake::new() };
    for database in [&database, &other] {
        database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (0);");
    }
    let _workload = other.start_workload(|round| format!("INSERT INTO t VALUES ({round} + 1); SELECT pg_sleep(0.1);"));
    let _running = lake.start(&["sync", &database.url(), &lake.warehouse, "--checkpoint-interval=1s"]);
    direct.wait_for("SELECT count(*) FROM public.t", "1");
    sleep(Duration::from_secs(14));

    let slot = "SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE database = current_database()";
    let (position, before) = (database.execute(slot), recorder.count(" HTTP/1.1\r\n"));
    sleep(Duration::from_secs(180));
    let requests_an_hour = 20 * (recorder.count(" HTTP/1.1\r\n") - before);
    println!("{requests_an_hour} requests an hour");
    assert!(requests_an_hour <= 500);
    assert_ne!(database.execute(slot), position);
    let status = direct.status();
    assert!(status["state"] == "running" && status["lag_ms"].as_u64().unwrap() <= 5000, "{status}");
}

/// Starts a stand-in for an instance's metadata service on loopback, which hands out MinIO's keys. Returns its URL.
fn start_metadata_service() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let keys = json!({"Code": "Success", "AccessKeyId": "tester", "SecretAccessKey": PASSWORD, "Token": "",
                      "Expiration": "2100-01-01T00:00:00Z"});
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map(Result::unwrap);
            let request = String::from_iter(lines.take_while(|line| !line.is_empty()));
            let body = if request.contains("/role ") { keys.to_string() } else { "role".into() };
            let headers = "Connection: close\r\nx-aws-ec2-metadata-token-ttl-seconds: 600";
            write!(client, "HTTP/1.1 200 OK\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        }
    });
    url
}

#[test]
fn credentials_come_from_a_profile_a_process_or_the_instance() {
    let ((_minio, explicit), mut lake) = (start_minio(), Lake { warehouse: "s3://lake/chain".into(), ..Lake::new() });
    let endpoint = explicit[0].1.clone();
    let place = format!("region = us-east-1\nendpoint_url = {endpoint}");
    lake.write(
        "config",
        &format!("[profile keys]\n{place}\n[profile process]\n{place}\ncredential_process = sh vault\n"),
    );
    lake.write("credentials", &format!("[keys]\naws_access_key_id = tester\naws_secret_access_key = {PASSWORD}\n"));
    let printed = json!({"Version": 1, "AccessKeyId": "tester", "SecretAccessKey": PASSWORD});
    lake.write("vault", &format!("echo >>calls; echo '{printed}'"));
    let files = [("AWS_CONFIG_FILE", "config".to_owned()), ("AWS_SHARED_CREDENTIALS_FILE", "credentials".into())];
    let with_profile = |name: &str| [&files[..], &[("AWS_PROFILE", name.to_owned())]].concat();

    lake.append("rows.jsonl", [json!({"id": 1})]);
    lake.environment = with_profile("process");
    lake.sync("rows.jsonl", &[]);
    assert_eq!(std::fs::read_to_string(lake.folder.path().join("calls")).unwrap(), "\n");

    let service = start_metadata_service();
    let on_instance = vec![
        explicit[0].clone(),
        ("AWS_EC2_METADATA_DISABLED", "false".into()),
        ("AWS_METADATA_ENDPOINT", service.clone()),
        ("AWS_EC2_METADATA_SERVICE_ENDPOINT", service),
    ];
    // Keys in the environment win over a profile, even over one that does not exist.
    for environment in [with_profile("keys"), on_instance, [with_profile("missing"), explicit.clone()].concat()] {
        lake.environment = environment;
        assert_eq!(lake.sql("SELECT id FROM default.rows"), "1");
    }
    lake.environment = [with_profile("missing"), vec![explicit[0].clone()]].concat();
    lake.try_sync("rows.jsonl", &[]).assert_failure(1, "credentials", "profile");
}
