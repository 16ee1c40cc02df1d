//! Bearer tokens, OAuth2's client credentials and AWS's signatures. The reference server checks no login, so a small
//! gateway in front of it does.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use axum::body::Bytes;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use serde_json::{Value, json};

use super::subject::{GLUE, REST, Subject, new_lake};
use crate::changes::upsert;
use crate::support::{
    Event, PASSWORD, Recorder, assert_no_secrets, block_on, output_of, project_path, tool_path, wait_until,
};

/// Accepts the password as a token, or the newest token that it has given for the credential `me:PASSWORD`. It revokes
/// such a token when a table is registered. Returns its port, and the number of tokens that it has given.
fn start_gateway() -> (u16, Arc<AtomicU32>) {
    let (given, revoked, catalog) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicU32::new(0)), REST.url());
    let count = given.clone();
    let answer = move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| async move {
        if uri.path() == "/v1/oauth/tokens" {
            return match body
                == format!("grant_type=client_credentials&scope=lake&client_secret={PASSWORD}&client_id=me")
            {
                true => (
                    StatusCode::OK,
                    json!({"access_token": format!("t{}", given.fetch_add(1, Ordering::SeqCst) + 1)}).to_string(),
                ),
                false => (StatusCode::UNAUTHORIZED, json!({"error": "invalid_client"}).to_string()),
            };
        }
        let (sent, newest) =
            (headers.get("authorization").map_or("", |value| value.to_str().unwrap()), given.load(Ordering::SeqCst));
        if sent != format!("Bearer {PASSWORD}")
            && (sent != format!("Bearer t{newest}") || newest == revoked.load(Ordering::SeqCst))
        {
            return (
                StatusCode::UNAUTHORIZED,
                json!({"error": {"message": format!("{sent} is not valid")}}).to_string(),
            );
        }
        if uri.path().ends_with("/register") {
            revoked.store(newest, Ordering::SeqCst);
        }
        let request = reqwest::Client::builder().no_proxy().build().unwrap().request(method, format!("{catalog}{uri}"));
        let reply = request.body(body).send().await.unwrap();
        (reply.status(), reply.text().await.unwrap())
    };
    let port = block_on(async {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        port
    });
    (port, count)
}

#[test]
fn a_token_or_client_credentials_open_a_rest_catalog_and_reach_neither_the_log_nor_the_lake() {
    let (mut lake, subject, (port, given_tokens)) =
        (new_lake(), Subject::new(&REST, "iceberg", "default"), start_gateway());
    let flag = format!("{}&scope=lake", subject.flag_through(port));
    lake.append("in.jsonl", [json!({"id": 1})]);
    lake.append("other.jsonl", [json!({"id": 1})]);
    for (variable, value, cause, remedy) in [
        ("INLET_CATALOG_TOKEN", format!("{PASSWORD}-old"), "401", "INLET_CATALOG_TOKEN"),
        ("INLET_CATALOG_CREDENTIAL", format!("you:{PASSWORD}"), "invalid_client", "check the credential"),
    ] {
        lake.environment = vec![(variable, value)];
        lake.try_sync("in.jsonl", &[&flag]).assert_failure(1, cause, remedy);
        assert_no_secrets(&lake.warehouse, &[PASSWORD]);
    }

    lake.environment = vec![("INLET_CATALOG_CREDENTIAL", format!("me:{PASSWORD}"))];
    let running = lake.start_sync("in.jsonl", &[&flag]);
    wait_until("the table is registered", || subject.tables() == json!(["in"]));
    lake.append("in.jsonl", [json!({"id": 2})]);
    wait_until("a new token replaces the revoked one", || subject.rows("in") == "1 2");
    assert!(!running.stop().has(|event| matches!(event, Event::CatalogUnreachable { .. })));
    assert_eq!(given_tokens.load(Ordering::SeqCst), 2);

    lake.write("token", &format!("{PASSWORD}\n"));
    lake.environment = vec![("INLET_CATALOG_TOKEN_FILE_SECOND", "token".into())];
    lake.sync("other.jsonl", &[&format!("{flag}&login=second")]);
    assert_eq!(subject.tables(), json!(["in", "other"]));
    assert_no_secrets(&lake.warehouse, &[PASSWORD]);
}

#[test]
fn a_url_that_only_the_lake_names_gets_no_credentials() {
    for (server, options) in [(&*REST, ""), (&*REST, "&sigv4=true"), (&*GLUE, "")] {
        let (mut lake, subject) = (new_lake(), Subject::new(server, "iceberg", "shop"));
        let other = Recorder::in_front_of(server.port);
        let [own_url, other_url] = [server.port, other.port]
            .map(|port| format!("{}{options}", subject.flag_through(port).trim_start_matches("--catalog=")));
        lake.environment.extend([
            ("INLET_CATALOG_TOKEN", PASSWORD.to_owned()),
            ("AWS_SESSION_TOKEN", PASSWORD.to_owned()),
            ("INLET_TRUSTED_CATALOGS", own_url.clone()),
        ]);
        upsert(&lake, &[(1, "a")], &["--catalog", &own_url]);
        let mut folders = std::fs::read_dir(format!("{}/_inlet_catalogs", lake.warehouse)).unwrap();
        let file = folders.next().unwrap().unwrap().path().join("catalog.json");
        let mut description: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
        description["catalog"] = other_url.clone().into();
        std::fs::write(&file, description.to_string()).unwrap();

        lake.table_command("tag shop.t first");
        let run = lake.try_sync("in.jsonl", &["--primary-key=id"]);
        // The reference server answers without a login, so only a catalog that needs a signature stays behind.
        if own_url.contains("sigv4") || own_url.contains("glue://") {
            run.assert_failure(1, "would have to be signed", "INLET_TRUSTED_CATALOGS");
        } else {
            run.assert_success();
        }
        assert!(!other.has_seen(PASSWORD) && !other.has_seen("Signature="), "{own_url}");

        lake.environment.push(("INLET_TRUSTED_CATALOGS", other_url));
        lake.table_command("tag shop.t second");
        assert!(other.has_seen(PASSWORD), "{own_url}");
    }
}

#[test]
fn a_secret_is_not_sent_in_the_clear_or_taken_in_a_url() {
    let mut lake = new_lake();
    lake.environment.push(("INLET_CATALOG_TOKEN", PASSWORD.into()));
    // Printing the pipeline checks its settings, and connects to nothing.
    let print = |url: &str| lake.run(&["sync", "in.jsonl", "lake", "--print-pipeline", "--catalog", url]);
    print("http://catalog.invalid").assert_failure(2, "in the clear", "allow-http=true");
    assert!(print("http://catalog.invalid?allow-http=true").assert_success().stdout.contains("catalogs: "));
    print(&format!("https://catalog.invalid?token={PASSWORD}")).assert_failure(2, "INLET_CATALOG_TOKEN", "");
}

/// How many of the recorded requests have the signature that botocore makes with this secret key.
fn valid_signatures(recorder: &Recorder, secret_key: &str) -> usize {
    let mut python = Command::new(tool_path("catalogs/bin/python"));
    python.arg(project_path("tests/readers/check_signatures.py")).arg(secret_key);
    output_of(&mut python, &json!(recorder.texts()).to_string()).trim().parse().unwrap()
}

#[test]
fn requests_to_glue_and_to_a_rest_catalog_with_sigv4_are_signed() {
    let mut lake = new_lake();
    lake.environment.extend([("AWS_SESSION_TOKEN", "session".into()), ("INLET_CATALOG_TOKEN", "bearer".into())]);
    let [(glue, to_glue), (rest, to_rest)] =
        [&*GLUE, &*REST].map(|server| (Subject::new(server, "iceberg", "shop"), Recorder::in_front_of(server.port)));
    let options =
        "sigv4=true&signing-name=s3tables&region=eu-west-1&warehouse=arn:aws:s3tables:eu-west-1:1:bucket/lake";
    let signed = format!("{}&{options}", rest.flag_through(to_rest.port));
    upsert(&lake, &[(1, "a")], &[&glue.flag_through(to_glue.port), &signed]);
    // A signature encodes the percent signs of a path again.
    lake.append("a+b.jsonl", [json!({"id": 1})]);
    lake.sync("a+b.jsonl", &[&signed]);
    assert!(to_rest.has_seen("/tables/a%2Bb"));
    for (recorder, scope) in
        [(&to_glue, "/us-east-1/glue/aws4_request"), (&to_rest, "/eu-west-1/s3tables/aws4_request")]
    {
        let requests = recorder.count(" HTTP/1.1\r\n");
        assert!(requests > 2 && !recorder.has_seen(PASSWORD));
        assert_eq!([recorder.count(scope), recorder.count("x-amz-security-token: session")], [requests; 2]);
        assert_eq!([valid_signatures(recorder, PASSWORD), valid_signatures(recorder, "another")], [requests, 0]);
    }
    assert!(to_rest.has_seen("original-authorization: Bearer bearer") && !to_glue.has_seen("Bearer"));
    assert_eq!([glue.rows("t"), rest.rows("t")], ["1,a"; 2]);
}
