//! `inlet check`. The tests run the remedies exactly as they are printed, and the remedies must work.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use bson::doc;

use crate::support::{Database, Kafka, Lake, MongoDatabase, PipelineFixture, Pulsar, Reader, assert_mirrors};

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

/// Names that would end a quoted name, a comment or a statement, or that look like a client's command or a password.
const ODD_NAMES: [&str; 5] =
    ["a\nDROP TABLE t1; --", "b\"; DROP TABLE t1; --", "c`; DROP TABLE t1; #", r"d\q :v */ '$$", "é token=1 u:p@h"];

/// Runs the script of `inlet check --script` as an administrator would, and returns it. The check must pass afterwards.
fn apply_script(database: &Database, lake: &Lake, url: &str) -> String {
    let first = lake.check(url, &["--script"]);
    let script = first.stdout.clone();
    println!("{script}");
    first.assert_failure(1, "not ready", "the script");
    database.execute_as_admin(&script);
    lake.check(url, &[]).assert_success();
    script
}

#[test]
fn one_script_prepares_many_postgres_tables_and_those_that_come_later() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let (user, url) = (&database.name, database.url());
    let numbered = (1..=61).map(|n| format!("CREATE TABLE t{n} (id INT PRIMARY KEY); INSERT INTO t{n} VALUES (1);"));
    let odd = ODD_NAMES.map(|name| format!("CREATE TABLE \"{}\" (n INT);", name.replace('"', "\"\"")));
    database.execute_as_admin(&format!(
        "CREATE ROLE {user}_app; GRANT CREATE ON SCHEMA public TO {user}_app; ALTER ROLE {user} NOREPLICATION;
         REVOKE CREATE ON DATABASE {user} FROM {user}; CREATE TABLE by_admin (id INT PRIMARY KEY);
         SET ROLE {user}_app; {}",
        String::from_iter(numbered.chain(odd))
    ));
    let report = lake.check(&url, &[]);
    assert!(
        report.stdout.contains("67 tables may not be read") && report.stdout.lines().count() < 30,
        "{}",
        report.stdout
    );
    report.assert_failure(1, "4 problems", "--script");

    let script = apply_script(&database, &lake, &url);
    assert!(script.contains(&format!("\nALTER DEFAULT PRIVILEGES FOR ROLE \"{user}_app\"")));
    // The application keeps its tables as they were, and can still write them.
    database.execute_as_admin(&format!(
        "SET ROLE {user}_app; INSERT INTO t1 VALUES (2); CREATE TABLE later (id INT PRIMARY KEY)"
    ));
    database
        .execute_as_admin("CREATE TABLE later_by_admin (id INT PRIMARY KEY); INSERT INTO later_by_admin VALUES (3)");
    assert_eq!(database.execute("SELECT count(*) FROM pg_attribute WHERE attname = 'row_id'"), "0");
    lake.sync(&url, &["--tables=t1,later*,*token*"]);
    assert_eq!(lake.sql("SELECT * FROM public.t1 UNION ALL SELECT * FROM public.later_by_admin ORDER BY 1"), "1 2 3");
}

#[test]
fn the_script_creates_a_given_publication_without_failing_the_applications_updates() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute_as_admin(
        "CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE bare (n INT); CREATE UNLOGGED TABLE quick (id INT PRIMARY KEY);
         INSERT INTO t VALUES (1); INSERT INTO bare VALUES (1);",
    );
    let url = format!("{}?publication=lake", database.url());
    assert!(!apply_script(&database, &lake, &url).contains("OWNER TO"));
    lake.sync(&url, &[]);
    database.execute_as_admin("UPDATE bare SET n = 2; UPDATE t SET id = 3");
    lake.sync(&url, &[]);
    assert_eq!(lake.sql("SELECT * FROM public.bare, public.t"), "2,3");
}

#[test]
fn one_script_prepares_a_mysql_user_without_any_privilege() {
    let (database, lake) = (Database::mysql(), Lake::new());
    database.execute(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1); REVOKE ALL PRIVILEGES, GRANT OPTION FROM {}",
        database.name
    ));
    apply_script(&database, &lake, &database.url());
    lake.sync(&database.url(), &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn odd_names_stay_text_in_a_mysql_script() {
    for database in [Database::mysql(), Database::mariadb()] {
        let (lake, user) = (Lake::new(), &database.name);
        database.execute(&format!("REVOKE SELECT ON {user}.* FROM {user}"));
        for name in ODD_NAMES.iter().chain(&["t1"]) {
            let table = format!("`{}`", name.replace('`', "``"));
            database.execute(&format!("CREATE TABLE {table} (a INT, b INT); GRANT SELECT (a) ON {table} TO {user}"));
        }
        lake.check(&database.url(), &[]).assert_failure(1, "1 problem", "--script");
        apply_script(&database, &lake, &database.url());
        // What is left are warnings, whose statements are comments.
        let warnings = lake.check(&database.url(), &["--script"]).assert_success().stdout;
        assert!(warnings.contains("6 tables have no key"), "{warnings}");
        database.execute(&warnings);
        assert_eq!(database.columns("t1"), ["a", "b"]);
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
