//! Unless the user explicitly allows it, inlet sends no password in clear text, accepts no certificate of another host,
//! and serves nothing to unauthenticated remote clients.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use crate::support::{Database, Kafka, Lake, MongoDatabase, PASSWORD, Pulsar, Recorder, Server, catalog_url};

/// This address resolves to 127.0.0.1. inlet does not recognize it as loopback, and so treats it as another machine.
const SEEMINGLY_REMOTE: &str = "127.1";

#[test]
fn a_kafka_password_goes_over_tls_unless_plain_text_is_named() {
    let (kafka, mut lake) = (Kafka::shared(), Lake::new());
    kafka.create("logins", 1);
    kafka.send("logins", 0, &[r#"{"id": 1}"#]);
    let recorder = Recorder::in_front_of(kafka.sasl_port);
    let url = format!("kafka://inlet:{PASSWORD}@127.0.0.1:{}/logins", recorder.port);
    let remedy = "properties.security.protocol=SASL_PLAINTEXT";
    lake.try_sync(&url, &[]).assert_failure(1, "cannot use Kafka", remedy);

    lake.append("rows.jsonl", [json!({"id": 1})]);
    let to_kafka = |more: &str| {
        let sink = format!(
            "type: kafka, properties.bootstrap.servers: '127.0.0.1:{}', username: inlet, password: {PASSWORD}, topic: sent",
            recorder.port
        );
        lake.write("sink.yaml", &format!("source: {{type: file, path: rows.jsonl}}\nsink: {{{sink}{more}}}\n"));
        lake.run(&["run", "sink.yaml", "--once"])
    };
    kafka.create("sent", 1);
    to_kafka("").assert_failure(1, "cannot use Kafka", remedy);
    assert!(!recorder.has_seen(PASSWORD));

    to_kafka(", properties.security.protocol: SASL_PLAINTEXT").assert_success();
    lake.sync(&format!("{url}?{remedy}"), &[]);
    assert!(recorder.has_seen(PASSWORD));
    assert_eq!((lake.sql("SELECT id FROM default.logins").as_str(), kafka.messages("sent", 1).len()), ("1", 1));

    // With TLS, the certificate is checked against the system's certificate authorities.
    let secure = format!("kafka://inlet:{PASSWORD}@localhost:{}/logins", kafka.secure_port);
    lake.try_sync(&secure, &[]).assert_failure(1, "certificate verify failed", "`ssl.`");
    lake.environment.push(("SSL_CERT_FILE", kafka.process.folder.join("ca.pem").display().to_string()));
    lake.sync(&secure, &[]);
    lake.try_sync(&secure.replace("localhost", "127.0.0.1"), &[]).assert_failure(
        1,
        "certificate verify failed",
        "`ssl.`",
    );
}

#[test]
fn the_systems_authorities_vouch_only_for_the_host_that_they_name() {
    for database in [Database::postgres(), Database::mysql()] {
        database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);");
        let mut lake = Lake::new();
        let (by_address, by_name) = (database.url(), database.url().replace("127.0.0.1", "localhost"));
        lake.environment.push(("SSL_CERT_FILE", database.server.file("ca.pem").display().to_string()));
        lake.try_sync(&format!("{by_address}?sslrootcert=system"), &[]).assert_failure(1, "not valid for name", "ssl");
        for mode in ["disable", "prefer", "require", "verify-ca"] {
            let url = format!("{by_name}?sslrootcert=system&sslmode={mode}");
            lake.try_sync(&url, &[]).assert_failure(2, "below verify-full", "sslmode=verify-full");
        }
        lake.sync(&format!("{by_name}?sslrootcert=system"), &[]);
        lake.sync(&format!("{by_name}?sslrootcert=system&sslmode=verify-full"), &[]);
        assert_eq!(lake.sql(&format!("SELECT id FROM {}", database.lake_table("t"))), "1");
        if database.is_postgres() {
            lake.try_sync(&format!("{by_address}?sslmode=verify-ca"), &[]).assert_failure(
                1,
                "not valid for name",
                "ssl",
            );
            lake.environment.push(("PGSSLMODE", "verify-full".into()));
            lake.try_sync(&by_address, &[]).assert_failure(1, "not valid for name", "sslmode");
            lake.sync(&format!("{by_address}?sslmode=require"), &[]);
        }
    }
}

#[test]
fn postgres_gets_a_password_without_tls_only_on_loopback_or_on_request() {
    let server = Server::postgres(&["--wal_level=logical", "--ssl=off"]);
    let access = "host all admin 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 password\n";
    std::fs::write(server.file("data/pg_hba.conf"), access).unwrap();
    server.execute("SELECT pg_reload_conf()");
    let (recorder, database, lake) = (Recorder::in_front_of(server.port), Database::new(server), Lake::new());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);");
    let direct = format!("127.0.0.1:{}", database.server.port);
    let url = database.url().replace(&direct, &format!("{SEEMINGLY_REMOTE}:{}", recorder.port));
    lake.try_sync(&url, &[]).assert_failure(1, "in the clear", "sslmode=disable");
    assert!(!recorder.has_seen(PASSWORD));

    lake.sync(&format!("{url}?sslmode=disable"), &[]);
    assert!(recorder.has_seen(PASSWORD));
    database.execute("INSERT INTO t VALUES (2)");
    lake.sync(&database.url(), &[]);
    assert_eq!(lake.sql("SELECT count(*) FROM public.t"), "2");
}

#[test]
fn mongodbs_plain_mechanism_needs_an_explicit_tls_setting() {
    let (database, lake) = (MongoDatabase::shared(), Lake::new());
    let url = format!("{}?authMechanism=PLAIN&authSource=$external", database.url());
    lake.try_sync(&url, &[]).assert_failure(2, "in the clear", "tls=false");
    // Now inlet does try to log in, which fails because the server has no LDAP.
    lake.try_sync(&format!("{url}&tls=false"), &[]).assert_failure(1, "PLAIN", "");
}

#[test]
fn a_pulsar_token_leaves_the_machine_without_tls_only_on_request() {
    let (pulsar, lake) = (Pulsar::shared(), Lake::new());
    pulsar.send("tokens", [(None, json!({"id": 1}).to_string())]);
    let recorder = Recorder::in_front_of(pulsar.port);
    let url = format!("pulsar://token:{}@{SEEMINGLY_REMOTE}:{}/tokens", pulsar.token, recorder.port);
    lake.try_sync(&url, &[]).assert_failure(2, "in the clear", "ssl.mode=disable");
    assert!(!recorder.has_seen(&pulsar.token));
    lake.sync(&format!("{url}?ssl.mode=disable"), &[]);
    assert!(recorder.has_seen(&pulsar.token));
    assert_eq!(lake.sql("SELECT id FROM default.tokens"), "1");
}

/// Starts a server that gives every request this answer. Returns its port, and a counter of the requests.
fn answer_with(answer: String) -> (u16, Arc<AtomicUsize>) {
    let (listener, requests) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let (port, count) = (listener.local_addr().unwrap().port(), requests.clone());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            BufReader::new(&client).lines().map(Result::unwrap).find(String::is_empty);
            count.fetch_add(1, Ordering::Relaxed);
            write!(client, "HTTP/1.1 {answer}\r\nConnection: close\r\n\r\n").unwrap();
        }
    });
    (port, requests)
}

#[test]
fn the_registrys_password_stays_with_the_registry() {
    let (kafka, lake) = (Kafka::shared(), Lake::new());
    let url = |registry: &str| {
        kafka.url(&format!("framed?format=debezium-avro&schema.registry.url=http://me:{PASSWORD}@{registry}"))
    };
    // This only prints the pipeline, and connects to nothing.
    let print = |url: &str| lake.run(&["sync", url, "lake", "--print-pipeline"]);
    print(&url("registry.invalid")).assert_failure(2, "in the clear", "schema.registry.allow-http=true");
    print(&url("registry.invalid&schema.registry.allow-http=true")).assert_success();

    kafka.create("framed", 1);
    kafka.send("framed", 0, &[[0u8, 0, 0, 0, 1, 0]]);
    let (other, requests) = answer_with("404 -".into());
    let (registry, _) = answer_with(format!("307 -\r\nLocation: http://127.0.0.1:{other}/"));
    lake.try_sync(&url(&format!("127.0.0.1:{registry}")), &[]).assert_failure(1, "redirects", "schema.registry.url");
    assert_eq!(requests.load(Ordering::Relaxed), 0);
}

#[test]
fn an_address_beyond_loopback_is_refused_without_a_token() {
    let lake = Lake::new();
    lake.append("in.jsonl", [json!({"id": 1})]);
    for address in ["0.0.0.0:0", "[::]:0"] {
        lake.try_sync("in.jsonl", &["--listen", address]).assert_failure(2, "not on loopback", "--allow-anonymous");
        lake.start(&["serve", &lake.warehouse, "--listen", address]).wait().assert_failure(
            2,
            "not on loopback",
            "INLET_TOKEN",
        );
    }
    assert!(!std::path::Path::new(&lake.warehouse).exists());
}

/// Returns the HTTP status of a request to `url` with another `Host` header, as a browser sends after DNS rebinding.
fn status_under_name(url: &str, path: &str, host: &str, token: &str) -> u16 {
    let mut socket = TcpStream::connect(url.trim_start_matches("http://")).unwrap();
    write!(socket, "GET {path} HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {token}\r\n\r\n").unwrap();
    BufReader::new(socket).lines().next().unwrap().unwrap().split(' ').nth(1).unwrap().parse().unwrap()
}

#[test]
fn loopback_answers_a_foreign_host_name_only_with_a_token_or_on_request() {
    let mut lake = Lake::new();
    lake.append("in.jsonl", [json!({"id": 1})]);
    let statuses = |lake: &Lake, flags: &[&str], host: &str, token: &str| {
        let pipeline = lake.start_sync("in.jsonl", &[&["--listen=0"], flags].concat());
        let url = catalog_url(&pipeline);
        ["/v1/config", "/status.json", "/metrics", "/healthz"].map(|path| status_under_name(&url, path, host, token))
    };
    for host in ["localhost:8181", "127.0.0.1", "[::1]:8181"] {
        assert_eq!(statuses(&lake, &[], host, ""), [200; 4], "{host}");
    }
    for host in ["other.example:8181", "localhost.other.example"] {
        assert_eq!(statuses(&lake, &[], host, ""), [403, 403, 403, 200], "{host}");
    }
    assert_eq!(statuses(&lake, &["--allow-anonymous"], "other.example", ""), [200; 4]);
    lake.environment.push(("INLET_TOKEN", "sesame".into()));
    assert_eq!(statuses(&lake, &[], "other.example", "sesame"), [200; 4]);
    assert_eq!(statuses(&lake, &["--allow-anonymous"], "localhost", ""), [401, 401, 401, 200]);
}
