//! Logins to Kafka with tokens. The broker is real, and the token server is a stand-in on loopback.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use axum::http::{HeaderMap, StatusCode};
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use serde_json::json;

use crate::support::{Event, Kafka, Lake, PASSWORD, Recorder, assert_no_secrets, block_on, wait_until};

const SHORT_LIFETIME: Duration = Duration::from_secs(6);
const LONG_LIFETIME: Duration = Duration::from_secs(3600);

/// Makes an unsigned JSON Web Token. The broker accepts it until it expires, if its scope is `kafka`.
fn token(scope: &str, lifetime: Duration) -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
    let claims = json!({"sub": "inlet", "scope": scope, "exp": (now + lifetime).as_secs_f64()});
    let [header, claims] = [json!({"alg": "none"}), claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    format!("{header}.{claims}.")
}

/// Gives tokens of the requested scope to the client `me`, whose secret is `PASSWORD`.
struct TokenServer {
    url: String,
    given: Arc<Mutex<Vec<String>>>,
    is_down: Arc<AtomicBool>,
}

impl TokenServer {
    fn start(lifetime: Duration) -> Self {
        let listener = block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}/oauth", listener.local_addr().unwrap());
        let server = Self { url, given: Arc::default(), is_down: Arc::default() };
        let (given, is_down) = (server.given.clone(), server.is_down.clone());
        let answer = move |headers: HeaderMap, body: String| async move {
            let login = headers["authorization"].to_str().unwrap().strip_prefix("Basic ").unwrap();
            let login = String::from_utf8(BASE64_STANDARD.decode(login).unwrap()).unwrap();
            if is_down.load(Ordering::SeqCst) {
                return (StatusCode::SERVICE_UNAVAILABLE, login);
            } else if login != format!("me:{PASSWORD}") {
                let refusal = json!({"error": "invalid_client", "error_description": login});
                return (StatusCode::UNAUTHORIZED, refusal.to_string());
            }
            let token = token(body.strip_prefix("grant_type=client_credentials&scope=").unwrap(), lifetime);
            given.lock().unwrap().push(token.clone());
            (StatusCode::OK, json!({"access_token": token, "expires_in": lifetime.as_secs()}).to_string())
        };
        let serving = axum::serve(listener, axum::Router::new().fallback(answer)).into_future();
        block_on(async { drop(tokio::spawn(serving)) });
        server
    }

    fn given(&self) -> Vec<String> {
        self.given.lock().unwrap().clone()
    }

    /// The URL of a topic, for a source that gets its tokens here.
    fn source_url(&self, port: u16, topic: &str, scope: &str) -> String {
        let login = format!("sasl.oauthbearer.token.endpoint.url={}&sasl.oauthbearer.scope={scope}", self.url);
        format!("kafka://me:{PASSWORD}@localhost:{port}/{topic}?security.protocol=SASL_PLAINTEXT&{login}")
    }
}

#[test]
fn a_sink_and_a_group_member_outlive_their_tokens_and_an_outage_of_the_token_server() {
    let (kafka, server) = (Kafka::shared(), TokenServer::start(SHORT_LIFETIME));
    let (sender, lake) = (Lake::new(), Lake::new());
    kafka.create("by_token", 1);
    let sink = json!({
        "type": "kafka",
        "topic": "by_token",
        "properties.bootstrap.servers": format!("localhost:{}", kafka.sasl_port),
        "properties.security.protocol": "SASL_PLAINTEXT",
        "properties.sasl.mechanism": "OAUTHBEARER",
        "properties.sasl.oauthbearer.method": "oidc",
        "properties.sasl.oauthbearer.token.endpoint.url": server.url,
        "properties.sasl.oauthbearer.client.id": "me",
        "properties.sasl.oauthbearer.scope": "kafka",
        "password-file": "secret",
    });
    sender.write("secret", PASSWORD);
    sender.write("sink.yaml", &format!("source: {{type: file, path: rows.jsonl, primary-key: id}}\nsink: {sink}\n"));
    sender.append("rows.jsonl", [json!({"id": 1})]);
    let sending = sender.start(&["run", "sink.yaml", "--checkpoint-interval", "200ms"]);
    let reading = lake.start_sync(&server.source_url(kafka.sasl_port, "by_token", "kafka"), &["--group", "by_token"]);
    let count = "SELECT count(*) FROM default.rows";
    lake.wait_for(count, "1");

    // Each process renews its token at half of its lifetime, so the tokens with which it has connected expire.
    let given = server.given().len();
    wait_until("both processes have renewed their tokens three times", || server.given().len() >= given + 6);
    sender.append("rows.jsonl", [json!({"id": 2})]);
    lake.wait_for(count, "2");
    assert!(!sending.log().retried() && !reading.log().retried());

    server.is_down.store(true, Ordering::SeqCst);
    wait_until("the source's token has expired", || reading.log().retried());
    assert!(reading.log().has(|event| matches!(event, Event::TokenRenewalFailed { .. })));
    server.is_down.store(false, Ordering::SeqCst);
    sender.append("rows.jsonl", [json!({"id": 3})]);
    lake.wait_for(count, "3");

    let (logs, given) = ([sending.stop(), reading.stop()], server.given());
    let secrets = Vec::from_iter(given.iter().map(String::as_str).chain([PASSWORD]));
    assert!(!logs.iter().any(|log| secrets.iter().any(|secret| log.mentions(secret))));
    assert_no_secrets(&lake.warehouse, &secrets);
}

#[test]
fn all_clients_of_a_run_share_one_token_and_a_wrong_login_is_named() {
    let (kafka, server, lake) = (Kafka::shared(), TokenServer::start(LONG_LIFETIME), Lake::new());
    kafka.create("one_token", 1);
    // For a key that is no JSON, the source asks an admin client whether the topic is compacted.
    let producer = kafka.sender();
    producer.send("one_token", None, Some(b"key"), Some(br#"{"id": 1}"#));
    producer.flush();
    let recorder = Recorder::in_front_of(kafka.sasl_port);
    let url = server.source_url(recorder.port, "one_token", "kafka");
    lake.sync(&format!("{url}&sasl.oauthbearer.extensions=logicalCluster=c-1,pool=p"), &[]);
    assert_eq!((lake.sql("SELECT id FROM default.one_token").as_str(), server.given().len()), ("1", 1));
    assert!(recorder.has_seen("\x01logicalCluster=c-1\x01pool=p\x01"));

    for (from, to, code, cause, remedy) in [
        ("//me:", "//you:", 1, "invalid_client", "the client's id and secret"),
        ("scope=kafka", "scope=other", 1, "refuses this client", "the token's scope"),
        // inlet treats any name other than `localhost` as another machine.
        ("http://127.0.0.1", "http://tokens.localhost", 2, "in the clear", "allow-http"),
        ("security.protocol=SASL_PLAINTEXT", "sasl.mechanism=PLAIN", 2, "needs the mechanism OAUTHBEARER", "remove it"),
    ] {
        let outcome = lake.try_sync(&url.replace(from, to), &[]);
        assert!(!server.given().iter().any(|token| outcome.stderr.contains(token)));
        outcome.assert_failure(code, cause, remedy);
    }
    let printed = lake.run(&["sync", &url, "lake", "--print-pipeline"]).assert_success().stdout;
    assert!(printed.contains("password: ${KAFKA_PASSWORD}"), "{printed}");
}

#[test]
fn a_command_gives_the_token_which_goes_over_tls_unless_plain_text_is_named() {
    let (kafka, lake, token) = (Kafka::shared(), Lake::new(), token("kafka", LONG_LIFETIME));
    kafka.create("from_command", 1);
    kafka.send("from_command", 0, &[r#"{"id": 1}"#]);
    let recorder = Recorder::in_front_of(kafka.sasl_port);
    let url = format!("kafka://localhost:{}/from_command?sasl.mechanism=OAUTHBEARER", recorder.port);
    let flags = ["--password-command", "cat token"];
    lake.try_sync(&url, &[]).assert_failure(2, "needs a token", "--password-command");
    lake.write("token", &format!("Bearer {PASSWORD}"));
    lake.try_sync(&url, &flags).assert_failure(1, "has a space", "without `Bearer`");
    lake.write("token", &token);
    lake.try_sync(&url, &flags).assert_failure(1, "cannot use Kafka", "sends the token unencrypted");
    assert!(!recorder.has_seen(&token));

    lake.sync(&format!("{url}&security.protocol=SASL_PLAINTEXT"), &flags);
    assert_eq!(lake.sql("SELECT id FROM default.from_command"), "1");
    assert_no_secrets(&lake.warehouse, &[&token]);
}

/// Apache Kafka cannot check MSK's tokens, so it refuses this one. A unit test checks the signature.
#[test]
fn msks_token_is_signed_with_awss_credentials_and_reaches_the_broker() {
    let (recorder, mut lake) = (Recorder::in_front_of(Kafka::shared().sasl_port), Lake::new());
    let variables = [("AWS_ACCESS_KEY_ID", "AKID"), ("AWS_SECRET_ACCESS_KEY", PASSWORD), ("AWS_REGION", "eu-west-1")];
    lake.environment.extend(variables.map(|(name, value)| (name, value.to_owned())));
    let options = "sasl.mechanism=AWS_MSK_IAM&security.protocol=SASL_PLAINTEXT";
    let outcome = lake.try_sync(&format!("kafka://localhost:{}/t?{options}", recorder.port), &[]);

    let texts = recorder.texts();
    let token = texts.iter().find_map(|text| text.split_once("auth=Bearer ")?.1.split('\x01').next()).unwrap();
    let signed = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).unwrap()).unwrap();
    assert!(signed.starts_with("https://kafka.eu-west-1.amazonaws.com/?Action=kafka-cluster%3AConnect&"), "{signed}");
    assert!(signed.contains("X-Amz-Credential=AKID%2F") && !signed.contains(PASSWORD), "{signed}");
    assert!(!outcome.stderr.contains(token));
    outcome.assert_failure(1, "refuses this client", "IAM policy");
}
