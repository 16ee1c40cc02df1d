//! Passwords from files and commands, their rotation, and logins that fail for reasons other than the password.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, mpsc};

use bson::doc;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::json;

use crate::support::{
    Database, Event, Kafka, Lake, MongoDatabase, Outcome, PASSWORD, Proxy, Pulsar, RunningInlet, Server,
    assert_no_secrets, wait_until,
};

const ROTATED: &str = "r0tated+Secret";

fn without_password(url: &str) -> String {
    url.replace(&format!(":{PASSWORD}"), "")
}

/// Waits until the process tries again after an error that contains `refusal`.
#[track_caller]
fn wait_for_refused_login(inlet: &mut RunningInlet, refusal: &str) {
    wait_until("a login is refused", || {
        inlet.assert_running();
        inlet.log().has(|event| matches!(event, Event::Retrying { error, .. } if error.contains(refusal)))
    });
}

#[test]
fn a_database_pipeline_outlives_the_rotation_of_its_password() {
    for (database, flags) in [
        (Database::postgres(), ["--password-command", "cat \"$INLET_USER@$INLET_HOST\""]),
        (Database::mysql(), ["--password-file", "secret"]),
    ] {
        let (lake, proxy, name) = (Lake::new(), Proxy::to(database.server.port), &database.name);
        let store = |password: &str| {
            for file in ["secret", &format!("{name}@127.0.0.1")] {
                lake.write(file, &format!("{password}\n"));
            }
        };
        let url = without_password(&database.url());
        let url = url.replace(&format!(":{}/", database.server.port), &format!(":{}/", proxy.port));
        let count = format!("SELECT count(*) FROM {}", database.lake_table("t"));
        database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);");
        store(PASSWORD);
        let mut inlet = lake.start_sync(&url, &flags);
        lake.wait_for(&count, "1");

        let (clause, refusal) = match database.is_postgres() {
            true => ("PASSWORD", "authentication failed"),
            false => ("IDENTIFIED BY", "Access denied"),
        };
        database.execute_as_admin(&format!("ALTER USER {name} {clause} '{ROTATED}'; INSERT INTO t VALUES (2)"));
        proxy.cut();
        proxy.restore();
        wait_for_refused_login(&mut inlet, refusal);
        store(ROTATED);
        database.execute("INSERT INTO t VALUES (3)");
        lake.wait_for(&count, "3");
        lake.verify(&url, &flags).assert_success();
        assert!(!inlet.stop().mentions(ROTATED));
        assert_no_secrets(&lake.warehouse, &[PASSWORD, ROTATED]);

        // A wrong password still stops a process that is starting.
        store("wrong");
        lake.try_sync(&url, &flags).assert_failure(1, refusal, "--password-file");
    }
}

#[test]
fn mongodb_kafka_and_pulsar_take_a_file_and_a_command() {
    let (mongo, kafka, pulsar) = (MongoDatabase::shared(), Kafka::shared(), Pulsar::shared());
    mongo.insert("items", [doc! {"_id": 1}]);
    kafka.create("renewed", 1);
    kafka.send("renewed", 0, &[r#"{"id": 1}"#]);
    pulsar.send("renewed", [(None, json!({"id": 1}).to_string())]);
    let kafka_url = format!("kafka://inlet@localhost:{}/renewed?security.protocol=SASL_PLAINTEXT", kafka.sasl_port);
    for (url, secret, table) in [
        (without_password(&mongo.url()), PASSWORD, mongo.table("items")),
        (kafka_url, PASSWORD, "default.renewed".into()),
        (format!("pulsar://127.0.0.1:{}/renewed", pulsar.port), &pulsar.token, "default.renewed".into()),
    ] {
        for flags in [["--password-file", "secret"], ["--password-command", "cat secret"]] {
            let lake = Lake::new();
            lake.write("secret", &format!("{secret}\r\n"));
            assert!(!lake.sync(&url, &flags).mentions(secret));
            assert_eq!(lake.sql(&format!("SELECT count(*) FROM {table}")), "1");
        }
    }
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn a_member_of_a_consumer_group_outlives_the_rotation_of_its_password() {
    let (kafka, lake) = (Kafka::start(), Lake::new());
    kafka.create("rotated", 1);
    kafka.send("rotated", 0, &[r#"{"id": 1}"#]);
    lake.write("secret", PASSWORD);
    let url = format!("kafka://inlet@localhost:{}/rotated?security.protocol=SASL_PLAINTEXT", kafka.sasl_port);
    let mut inlet = lake.start_sync(&url, &["--password-file", "secret", "--group", "members"]);
    lake.wait_for("SELECT count(*) FROM default.rotated", "1");

    kafka.process.restart(&format!("sed -i 's/user_inlet=\"$4\"/user_inlet=\"{ROTATED}\"/' start"));
    wait_for_refused_login(&mut inlet, "refuses this client");
    lake.write("secret", ROTATED);
    kafka.await_partition("rotated", 0);
    kafka.send("rotated", 0, &[r#"{"id": 2}"#]);
    lake.wait_for("SELECT count(*) FROM default.rotated", "2");
    // The member's own client commits the offsets, so it too has logged in again.
    wait_until("the offsets are committed", || {
        kafka.send("rotated", 0, &[r#"{"id": 3}"#]);
        matches!(kafka.committed_offsets("members", "rotated", 1)[..], [rdkafka::Offset::Offset(2..)])
    });
    inlet.stop();
}

#[test]
fn a_file_or_a_command_that_gives_no_password_is_named_and_never_quoted() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let url = without_password(&database.url());
    lake.write("two-lines", &format!("{PASSWORD}\n{PASSWORD}\n"));
    let leaking = format!("echo {PASSWORD}; echo {PASSWORD} >&2; exit 3");
    for (flags, cause) in [
        (["--password-file", "missing"], "cannot read the password file missing"),
        (["--password-file", "two-lines"], "not one line"),
        (["--password-command", &leaking], "exit status: 3"),
        (["--password-command", "true"], "not one line"),
    ] {
        lake.try_sync(&url, &flags).assert_failure(1, cause, flags[0]);
    }
    lake.try_sync(&database.url(), &["--password-file", "x"]).assert_failure(2, "more than once", "only one");
}

/// Starts a server that logs in as MySQL does for an IAM user, and then refuses the login. Returns its port, and what
/// each client has sent as its password.
fn start_cleartext_mysql() -> (u16, mpsc::Receiver<Vec<u8>>) {
    fn send(stream: &mut impl Write, number: u8, body: &[u8]) -> std::io::Result<()> {
        stream.write_all(&[&(body.len() as u32).to_le_bytes()[..3], &[number], body].concat())
    }
    fn receive(stream: &mut impl Read) -> std::io::Result<(u8, Vec<u8>)> {
        let mut header = [0; 4];
        stream.read_exact(&mut header)?;
        let mut body = vec![0; usize::from(u16::from_le_bytes([header[0], header[1]]))];
        stream.read_exact(&mut body).map(|()| (header[3], body))
    }
    fn ask_for_password(stream: &mut (impl Read + Write), number: u8) -> std::io::Result<Vec<u8>> {
        send(stream, number + 1, b"\xfemysql_clear_password\0")?;
        let (number, password) = receive(stream)?;
        send(stream, number + 1, b"\xff\x15\x04#28000Access denied").map(|()| password)
    }
    const GREETING: &[u8] = b"\x0a8.4.0\0\x01\0\0\x0012345678\0\xff\xff\x2d\x02\0\x0f\0\x15\0\0\0\0\0\0\0\0\0\0\
                              123456789012\0mysql_native_password\0";
    const TLS_REQUEST_BYTES: usize = 32;

    let files = Server::shared_mysql();
    let certificate = CertificateDer::from_pem_file(files.file("data/server.crt")).unwrap();
    let key = PrivateKeyDer::from_pem_file(files.file("data/server.key")).unwrap();
    let tls = rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let tls = Arc::new(tls.with_single_cert(vec![certificate], key).unwrap());
    let log_in = move |mut client: TcpStream| -> std::io::Result<Vec<u8>> {
        send(&mut client, 0, GREETING)?;
        let (number, first) = receive(&mut client)?;
        if first.len() != TLS_REQUEST_BYTES {
            return ask_for_password(&mut client, number);
        }
        let mut encrypted = rustls::StreamOwned::new(rustls::ServerConnection::new(tls.clone()).unwrap(), client);
        let (number, _) = receive(&mut encrypted)?;
        ask_for_password(&mut encrypted, number)
    };
    let (listener, (sender, passwords)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        listener.incoming().flatten().try_for_each(|client| sender.send(log_in(client).unwrap_or_default()))
    });
    (port, passwords)
}

#[test]
fn mysql_gets_a_token_as_it_is_only_over_tls() {
    let ((port, passwords), lake) = (start_cleartext_mysql(), Lake::new());
    // RDS's tokens have about a thousand characters.
    let token = format!("db:3306/?Action=connect&X-Amz-Signature={}", "5e".repeat(500));
    let (url, command) = (format!("mysql://iam@127.0.0.1:{port}/shop"), format!("echo '{token}'"));
    lake.try_sync(&url, &["--password-command", &command]).assert_failure(1, "Access denied", "password");
    assert_eq!(passwords.recv().unwrap(), format!("{token}\0").into_bytes());

    let plain = lake.try_sync(&format!("{url}?ssl-mode=DISABLED"), &["--password-command", &command]);
    plain.assert_failure(1, "in the clear", "TLS");
    assert!(!String::from_utf8_lossy(&passwords.recv().unwrap()).contains(&token));
}

/// Starts a proxy to a Kafka broker that ends each connection when the client sends a request with this API key.
fn break_at_request(target: u16, api_key: u8) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut broker = TcpStream::connect(("127.0.0.1", target)).unwrap();
            let (mut from, mut to) = (broker.try_clone().unwrap(), client.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            std::thread::spawn(move || {
                let mut length = [0; 4];
                while client.read_exact(&mut length).is_ok() {
                    let mut request = vec![0; u32::from_be_bytes(length) as usize];
                    if client.read_exact(&mut request).is_err() || request[..2] == [0, api_key] {
                        break;
                    }
                    broker.write_all(&[&length[..], &request].concat()).unwrap();
                }
                [client, broker].map(|socket| socket.shutdown(Shutdown::Both))
            });
        }
    });
    port
}

#[test]
fn a_link_that_breaks_during_sasl_is_no_wrong_password() {
    const SASL_HANDSHAKE: u8 = 17;
    const SASL_AUTHENTICATE: u8 = 36;
    let (kafka, lake) = (Kafka::shared(), Lake::new());
    let url =
        |password: &str, port| format!("kafka://inlet:{password}@127.0.0.1:{port}/t?security.protocol=SASL_PLAINTEXT");
    for request in [SASL_HANDSHAKE, SASL_AUTHENTICATE] {
        let port = break_at_request(kafka.sasl_port, request);
        lake.try_sync(&url(PASSWORD, port), &[]).assert_failure(1, "cannot use Kafka", "check the address");
    }
    lake.try_sync(&url("wrong", kafka.sasl_port), &[]).assert_failure(1, "refuses this client", "the password");
}

#[test]
fn kafka_over_tls_trusts_the_systems_authorities() {
    let (kafka, lake) = (Kafka::shared(), Lake::new());
    kafka.create("trusted", 1);
    kafka.send("trusted", 0, &[r#"{"id": 1}"#]);
    let authority = std::fs::read_to_string(kafka.process.folder.join("ca.pem")).unwrap();
    lake.write("ssl/certs/ca-certificates.crt", &authority);
    // In a mount namespace of its own, the process sees this folder as the system's.
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--mount", "sh", "-c", r#"mount --bind ssl /etc/ssl && exec "$@""#, "sh"]);
    let url = format!("kafka://inlet:{PASSWORD}@localhost:{}/trusted", kafka.secure_port);
    unshare.arg(lake.command(&[]).get_program()).args(["sync", &url, &lake.warehouse, "--once"]);
    unshare.current_dir(&lake.folder).env_remove("SSL_CERT_FILE").env_remove("SSL_CERT_DIR");
    Outcome::from_command(&mut unshare, "").assert_success();
    assert_eq!(lake.sql("SELECT id FROM default.trusted"), "1");
}
