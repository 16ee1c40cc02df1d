//! `inlet check`. The tests run the remedies exactly as they are printed, and the remedies must work.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use bson::doc;

use crate::support::{Database, Kafka, Lake, MongoDatabase, PipelineFixture, Pulsar};

/// For each text in `findings`, returns the first SQL statement of the remedy for the finding that contains the text.
fn statements(report: &str, findings: &[&str]) -> String {
    let remedy = |finding: &&str| {
        let after = report.split_once(finding).unwrap_or_else(|| panic!("{finding} in {report}")).1;
        let statement = after.lines().nth(1).unwrap().split_once("run `").unwrap().1;
        let end =
            ["`;", "`,", "` ("].iter().filter_map(|mark| statement.find(mark)).min().unwrap_or(statement.len() - 1);
        format!("{};\n", &statement[..end])
    };
    findings.iter().map(remedy).collect()
}

#[test]
fn postgres_gets_all_its_remedies_at_once() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let user = &database.name;
    database.execute("CREATE TABLE bare (n INT); CREATE UNLOGGED TABLE quick (id INT PRIMARY KEY, born DATE);");
    database.execute_as_admin(&format!(
        r#"CREATE TABLE "Their ""Own""" (id INT PRIMARY KEY); ALTER ROLE {user} NOREPLICATION; REVOKE CREATE ON DATABASE {user} FROM {user};
           CREATE TABLE rationed (id INT PRIMARY KEY); ALTER TABLE rationed OWNER TO {user}, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;"#
    ));
    let check = || lake.run(&["check", &database.url(), &lake.warehouse]);
    let (first, findings) = (
        check(),
        [
            "WAL sender",
            "may not read",
            "create a publication",
            "not own",
            "unlogged",
            "row security",
            "no replica identity",
        ],
    );
    database.execute_as_admin(&statements(&first.stdout, &findings));
    first.assert_failure(1, "5 problems", "remedies");
    let second = check().assert_success().stdout;
    for part in ["bare has no key", "max_slot_wal_keep_size", "every value is kept", "conditional writes", "\nready\n"]
    {
        assert!(second.contains(part), "{part} in {second}");
    }
    assert_eq!(database.execute("SELECT count(*) FROM pg_publication"), "0");
    assert!(!lake.sync(&database.url(), &[]).warned());
}

#[test]
fn mysql_gets_grants_for_its_own_account() {
    for database in [Database::mysql(), Database::mariadb()] {
        let fixture = PipelineFixture::new(
            database,
            "CREATE TABLE bare (n INT); CREATE TABLE t (id INT PRIMARY KEY, flag TINYINT(1), at TIME(6));",
        );
        let (database, check) = (&fixture.database, || fixture.lake.run(&["check", "p.yaml"]));
        fixture.write_pipeline("");
        database.execute(&format!("REVOKE REPLICATION SLAVE, REPLICATION CLIENT ON *.* FROM {}", database.name));
        let first = check();
        database.execute(&statements(&first.stdout, &["Access denied", "bare has no key"]));
        first.assert_failure(1, "1 problem", "remedies");
        let second = check().assert_success().stdout;
        assert!(second.contains("every value is kept exactly"), "{second}");
        assert!(!second.contains("has no key"), "{second}");
        fixture.write_pipeline("transform:\n  - source-table: DB.t\n    projection: id, flog");
        assert!(check().stdout.contains("did you mean `flag`"));
    }
}

#[test]
fn collections_and_topics_are_checked_too() {
    let (mongo, lake) = (MongoDatabase::shared(), Lake::new());
    mongo.insert("items", [doc! {"_id": 1}]);
    let check = |source: &str| lake.run(&["check", source]);
    assert!(check(&mongo.url()).assert_success().stdout.contains("collMod: \"items\""));
    mongo.run(doc! {"collMod": "items", "changeStreamPreAndPostImages": {"enabled": true}});
    assert!(check(&mongo.url()).assert_success().stdout.contains("each collection keeps post-images"));

    assert!(
        check(&Kafka::shared().url("first")).assert_success().stdout.contains("first keeps its messages for 7days")
    );
    Pulsar::shared().create("checked", 2);
    assert!(check(&Pulsar::shared().url("checked")).assert_success().stdout.contains("checked exists"));
    for source in [Kafka::shared().url("absent"), Pulsar::shared().url("absent")] {
        let outcome = check(&source);
        assert!(outcome.code == Some(1) && outcome.stdout.contains("there is no topic absent"), "{}", outcome.stdout);
    }
}

#[test]
fn a_store_that_ignores_conditional_writes_is_refused() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut request = BufReader::new(&client);
            let head = Vec::from_iter((&mut request).lines().map(Result::unwrap).take_while(|line| !line.is_empty()));
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            request.read_exact(&mut vec![0; length.unwrap_or(0)]).unwrap();
            let body = if head[0].starts_with("POST") {
                "<DeleteResult><Deleted><Key>k</Key></Deleted></DeleteResult>"
            } else {
                ""
            };
            write!(
                client,
                "HTTP/1.1 200 OK\r\nETag: \"1\"\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            )
            .unwrap();
        }
    });
    let credentials =
        ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"].map(|name| (name, "test".to_owned()));
    let environment = [("AWS_ENDPOINT_URL", endpoint)].into_iter().chain(credentials).collect();
    let lake = Lake { warehouse: "s3://lake".into(), environment, ..Lake::new() };
    lake.write("in.jsonl", "{\"n\": 1}\n");
    let checked = lake.run(&["check", "in.jsonl", &lake.warehouse]);
    assert!(checked.code == Some(1) && checked.stdout.contains("ignores conditional writes"), "{}", checked.stdout);
    lake.try_sync("in.jsonl", &[]).assert_failure(1, "ignores conditional writes", "If-None-Match");
}
