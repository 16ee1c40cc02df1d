//! MongoDB as a source.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Decimal128, Document, doc};
use serde_json::json;

use crate::support::{
    Event, Lake, Mongo, MongoDatabase, Outcome, PASSWORD, Reader, assert_rows, block_on, free_port, project_path,
    tool_path, wait_until,
};

const OID: &str = "0123456789abcdef01234567";

fn binary(subtype: BinarySubtype, bytes: &[u8]) -> Bson {
    Binary { subtype, bytes: bytes.into() }.into()
}

#[test]
fn values_keep_their_types_and_read_the_same_from_the_copy_and_the_stream() {
    let (database, lake) = (MongoDatabase::shared(), Lake::new());
    let document = |id: i32| {
        doc! {
            "_id": id, "flag": true, "small": -1, "large": i64::MAX, "real": f64::NEG_INFINITY, "text": "é\"\0",
            "exact": "1.10E+400".parse::<Decimal128>().unwrap(), "at": DateTime::from_millis(-1), "never": DateTime::MAX,
            "bytes": binary(BinarySubtype::Generic, &[255]), "uuid": binary(BinarySubtype::Uuid, &[17; 16]),
            "other": ObjectId::parse_str(OID).unwrap(), "nested": {"a": [1, 2.0, null], "at": DateTime::from_millis(0)},
            "nothing": null, "_VALUE_KIND": 1, "a.b": 2,
        }
    };
    database.insert("all", [document(1)]);
    lake.sync(&database.url(), &[]);
    database.insert("all", [document(2), document(3)]);
    database.update("all", doc! {"_id": 3}, doc! {"$set": {"nested.a.0": 9}, "$unset": {"flag": 1}});
    lake.sync(&database.url(), &[]);
    assert_eq!(
        lake.column_types(&database.table("all")),
        "_id BIGINT, flag BOOLEAN, small BIGINT, large BIGINT, real DOUBLE, text STRING, exact STRING, \
         at TIMESTAMP(6) WITH LOCAL TIME ZONE, never STRING, bytes BYTES, uuid STRING, other STRING, nested STRING, \
         nothing STRING, __VALUE_KIND BIGINT, a.b BIGINT"
    );
    let row = |id: &str, flag: Option<&str>, first: i32| {
        let nested = format!(r#"{{"a":[{first},2.0,null],"at":{{"$date":"1970-01-01T00:00:00Z"}}}}"#);
        let (never, uuid) =
            (r#"{"$date":{"$numberLong":"9223372036854775807"}}"#, "11111111-1111-1111-1111-111111111111");
        json!([
            id,
            flag,
            "-1",
            "9223372036854775807",
            "-inf",
            "é\"\0",
            "1.10E+400",
            "-1000",
            never,
            "ff",
            uuid,
            OID,
            nested,
            null,
            "1",
            "2"
        ])
    };
    assert_rows(
        &lake,
        &database.table("all"),
        &Reader::ALL,
        &[row("1", Some("true"), 1), row("2", Some("true"), 1), row("3", None, 9)],
    );

    let whole = format!("{}?documents=whole", database.url());
    database.update("all", doc! {"_id": 1}, doc! {"only": [1]});
    assert!(lake.sync(&whole, &[]).needed_recopies_of("all") > 0);
    database.delete("all", doc! {"_id": {"$gt": 1}});
    database.update("all", doc! {"_id": 1}, doc! {"$push": {"only": "x"}});
    lake.sync(&whole, &[]);
    assert_rows(&lake, &database.table("all"), &[Reader::Inlet], &[json!(["1", r#"{"_id":1,"only":[1,"x"]}"#])]);
}

#[test]
fn fields_and_ids_drift_during_the_copy_and_after_it_without_losing_values() {
    let (database, lake) = (MongoDatabase::shared(), Lake::new());
    let (table, oid) = (database.table("drift"), ObjectId::parse_str(OID).unwrap());
    let first = |id| doc! {"_id": id, "v": id, "w": binary(BinarySubtype::Generic, &[255]), "late": null};
    database.insert("drift", (0..300).map(first));
    database.insert(
        "drift",
        [doc! {"_id": "1", "v": "text", "late": 5}, doc! {"_id": oid}, doc! {"_id": OID}, doc! {"_id": 1.5}],
    );
    let running = lake.start_sync(&database.url(), &["--copy-rate", "60", "--set", "bucket=2"]);
    wait_until("some rows are copied", || lake.status()["tables"][0]["copied_rows"].as_i64() > Some(0));
    database.delete("drift", doc! {"_id": {"$gte": 3}});
    wait_until("the deletes are staged", || lake.status()["changes"] == 297);
    database.update("drift", doc! {"_id": 2}, doc! {"$set": {"w": DateTime::from_millis(1)}});
    wait_until("the staged rows are converted", || {
        running.log().has(|event| matches!(event, Event::RewriteStarted { .. }))
    });
    drop(running);
    lake.sync(&database.url(), &["--set", "bucket=2"]);
    database.insert("drift", [doc! {"_id": {"a": 1}, "late": 0.5, "v": [1]}]);
    database.delete("drift", doc! {"_id": 0});
    database.update("drift", doc! {"_id": oid}, doc! {"$set": {"v": true}});
    assert!(!lake.sync(&database.url(), &["--set", "bucket=2"]).repeated_work());
    assert_eq!(lake.column_types(&table), "_id STRING, v STRING, w STRING, late DOUBLE");
    let expected = [
        json!(["1", "1", "/w==", null]),
        json!(["2", "2", "1970-01-01T00:00:00.001Z", null]),
        json!([r#"{"$numberDouble":"1.5"}"#, null, null, null]),
        json!(["\"1\"", "text", null, "5"]),
        json!([format!("\"{OID}\""), null, null, null]),
        json!([format!(r#"{{"$oid":"{OID}"}}"#), "true", null, null]),
        json!([r#"{"a":{"$numberInt":"1"}}"#, "[1]", null, "0.5"]),
    ];
    assert_rows(&lake, &table, &Reader::ALL, &expected);
    assert_eq!(Reader::Java.read(&lake, &database.name, &[("drift", Some(("_id", "2")))])[0].len(), 1);
}

#[test]
fn chunks_follow_the_index_of_any_kind_of_collection() {
    let (database, lake) = (MongoDatabase::shared(), Lake::new());
    database.run(doc! {"create": "collated", "collation": {"locale": "en", "strength": 2}});
    database.run(doc! {"create": "clustered", "clusteredIndex": {"key": {"_id": 1}, "unique": true}});
    database.run(doc! {"create": "capped", "capped": true, "size": 9999, "max": 7});
    database.run(doc! {"create": "view", "viewOn": "capped", "pipeline": []});
    let ids: [Bson; 7] =
        ["a".into(), "B".into(), "c".into(), 1.into(), Bson::Null, true.into(), ObjectId::new().into()];
    let (url, collections) =
        (format!("{}?scan.incremental.snapshot.chunk.size=1", database.url()), ["collated", "clustered", "capped"]);
    collections.iter().for_each(|name| database.insert(name, ids.iter().map(|id| doc! {"_id": id, "n": 1})));
    lake.sync(&url, &[]);
    for name in collections {
        database.insert(name, [doc! {"_id": "new", "n": 1}]);
        database.update(name, doc! {"_id": "B"}, doc! {"$inc": {"n": 1}});
    }
    lake.sync(&url, &[]);
    assert_eq!(
        collections.map(|name| lake.sql(&format!("SELECT sum(n) FROM {}", database.table(name)))),
        ["9", "9", "8"]
    );
    assert_eq!(lake.status()["tables"].as_array().unwrap().len(), 3);
}

#[test]
fn drops_renames_and_huge_documents_are_followed_in_a_whole_deployment() {
    let (one, other, lake) = (MongoDatabase::shared(), MongoDatabase::shared(), Lake::new());
    let server = &one.server;
    server.run("admin", doc! {"createUser": "all", "pwd": PASSWORD, "roles": ["readAnyDatabase"]});
    let (everything, tables) =
        (format!("mongodb://all:{PASSWORD}@localhost:{}", server.port), format!("{}.*,{}.*", one.name, other.name));
    let (alone, text) = (Lake::new(), |letter: &str| letter.repeat(9 << 20));
    one.run(doc! {"create": "huge", "changeStreamPreAndPostImages": {"enabled": true}});
    ["a", "b", "gone"].iter().for_each(|name| one.insert(name, [doc! {"_id": 1, "from": name}]));
    other.insert("x", [doc! {"_id": 1}]);
    lake.sync(&everything, &["--tables", &tables]);
    let following = alone.start_sync(&other.url(), &[]);
    alone.wait_for(&format!("SELECT * FROM {}", other.table("x")), "1");

    one.insert("huge", [doc! {"_id": 1, "text": text("a")}]);
    one.update("huge", doc! {}, doc! {"$set": {"text": text("b")}});
    one.update("a", doc! {}, doc! {"$set": {"n": 1}});
    server.run("admin", doc! {"renameCollection": one.table("a"), "to": one.table("b"), "dropTarget": true});
    one.run(doc! {"drop": "gone"});
    other.run(doc! {"dropDatabase": 1});
    other.insert("x", [doc! {"_id": "new"}]);
    lake.sync(&everything, &["--tables", &tables]);
    assert_eq!(lake.sql(&format!("SELECT length(text), left(text, 1) FROM {}", one.table("huge"))), "9437184,b");
    assert_eq!(lake.sql(&format!("SELECT * FROM {}", one.table("b"))), "1,a,1");
    assert_eq!(lake.sql(&format!("SELECT * FROM {}", other.table("x"))), "new");
    for name in ["a", "gone"] {
        lake.try_sql(&format!("SELECT * FROM {}", one.table(name)), "csv").assert_failure(1, "was dropped", "tag");
    }
    other.insert("x", [doc! {"_id": "newer"}]);
    alone.wait_for(&format!("SELECT * FROM {} ORDER BY 1", other.table("x")), "new newer");
    following.stop();
}

#[test]
fn a_replacement_whose_id_only_the_server_takes_for_the_same_leaves_one_row() {
    let (database, lake) = (MongoDatabase::shared(), Lake::new());
    database.insert("t", [doc! {"_id": 1, "n": 1}, doc! {"_id": {"part": 1}, "n": 1}]);
    lake.sync(&database.url(), &[]);
    database.update("t", doc! {}, doc! {"$inc": {"n": 1}});
    database.update("t", doc! {"_id": 1}, doc! {"_id": "1".parse::<Decimal128>().unwrap(), "n": 10});
    database.update("t", doc! {"_id": {"part": 1}}, doc! {"_id": {"part": 1.0}, "n": 20});
    lake.sync(&database.url(), &[]);
    assert_eq!(lake.sql(&format!("SELECT n FROM {} ORDER BY n", database.table("t"))), "10 20");
    lake.verify(&database.url(), &[]).assert_success();
}

/// Moves money between two collections in transactions, while every read of the lake must balance.
#[test]
fn transactions_stay_whole_without_post_images() {
    let (database, lake) = (MongoDatabase::shared(), Lake::new());
    ["left", "right"]
        .iter()
        .for_each(|name| database.insert(name, (0..20).map(|id| doc! {"_id": id, "cash": {"n": 0}, "n": 0})));
    lake.sync(&database.url(), &[]);
    let (client, done) = (&database.server.client, AtomicBool::new(false));
    let sum = |name| format!("(SELECT sum(n) FROM {})", database.table(name));
    let query = format!("SELECT {} + {} AS a, {} AS b", sum("left"), sum("right"), sum("left"));
    std::thread::scope(|scope| {
        let trading = scope.spawn(|| {
            let mut session = block_on(client.start_session()).unwrap();
            for round in (0..).take_while(|_| !done.load(Ordering::Relaxed)) {
                block_on(session.start_transaction()).unwrap();
                for (name, amount) in [("left", 1), ("right", -1)] {
                    let (collection, ids) = (
                        client.database(&database.name).collection::<Document>(name),
                        [round % 20, (round * 7 + 1) % 20],
                    );
                    let update = doc! {"$inc": {"n": amount, "cash.n": amount}};
                    block_on(collection.update_many(doc! {"_id": {"$in": ids.to_vec()}}, update).session(&mut session))
                        .unwrap();
                }
                block_on(session.commit_transaction()).unwrap();
            }
        });
        let auditing = scope.spawn(|| {
            let (running, mut seen) = (lake.start_sync(&database.url(), &[]), std::collections::BTreeSet::new());
            wait_until("many checkpoints have been read", || {
                let sums = lake.sql(&query);
                assert!(sums.starts_with("0,"), "{sums}");
                seen.insert(sums);
                seen.len() > 8
            });
            running.stop();
        });
        wait_until("the audit ends", || auditing.is_finished() || trading.is_finished());
        done.store(true, Ordering::Relaxed);
    });
}

#[test]
fn a_backlog_older_than_the_servers_snapshots_is_one_checkpoint_and_another_deployment_is_refused() {
    let server = Mongo::start(&["--setParameter", "minSnapshotHistoryWindowInSeconds=0"]);
    let (database, lake) = (MongoDatabase::new(server), Lake::new());
    database.insert("items", (0..3).map(|id| doc! {"_id": id, "n": 0}));
    lake.sync(&database.url(), &["--name", "p"]);
    database.update("items", doc! {}, doc! {"$inc": {"n": 1}});
    let updated = database.run(doc! {"ping": 1}).get_timestamp("operationTime").unwrap();
    database.delete("items", doc! {"_id": 0});
    wait_until("the snapshot is gone", || {
        database.server.run("elsewhere", doc! {"insert": "filler", "documents": [{}]});
        let old = doc! {"find": "items", "readConcern": {"level": "snapshot", "atClusterTime": updated}};
        block_on(database.server.client.database(&database.name).run_command(old)).is_err()
    });
    let log = lake.sync(&database.url(), &["--name", "p"]);
    assert!(log.has(|event| matches!(event, Event::DocumentVersionsExpired { .. })), "{log}");
    assert_eq!(lake.sql(&format!("SELECT * FROM {} ORDER BY 1", database.table("items"))), "1,1 2,1");

    let elsewhere = MongoDatabase::shared().server;
    elsewhere.run(&database.name, doc! {"insert": "items", "documents": [{"_id": 7}]});
    let url = format!("mongodb://root:{PASSWORD}@localhost:{}/{}?authSource=admin", elsewhere.port, database.name);
    lake.try_sync(&url, &["--name", "p"]).assert_failure(1, "another MongoDB deployment", "address");
    assert_eq!(lake.sql(&format!("SELECT count(*) FROM {}", database.table("items"))), "2");
}

#[test]
fn tls_and_srv_records_work_and_faults_are_named() {
    let (database, lake) = (MongoDatabase::shared(), Lake::new());
    database.insert("items", [doc! {"_id": 1}]);
    let (folder, port) = (&database.server.process.folder, database.server.port);
    let encrypted = |ca: &str| {
        format!("{}?tls=true&serverSelectionTimeoutMS=3000&tlsCAFile={}", database.url(), folder.join(ca).display())
    };
    for (url, code, cause, remedy) in [
        (database.url().replace(PASSWORD, "wrong"), 1, "Authentication failed", "the password"),
        (format!("mongodb://localhost:{port}/{}", database.name), 1, "requires authentication", "the role `read`"),
        (encrypted("client.crt"), 1, "certificate", "TLS"),
        (
            format!("mongodb://127.0.0.1:{}/x?serverSelectionTimeoutMS=500", free_port()),
            1,
            "Connection refused",
            "check the address",
        ),
        (format!("{}?replicaSett=rs0", database.url()), 2, "Unsupported option", "options"),
    ] {
        lake.try_sync(&url, &[]).assert_failure(code, cause, remedy);
    }
    lake.sync(&encrypted("ca.pem"), &[]);

    database.insert("items", [doc! {"_id": 2}]);
    let url = format!("mongodb+srv://{0}:{PASSWORD}@cluster.inlet.test/{0}?tls=false", database.name);
    // The user namespace maps only one user and cannot enter the server's folder, so the socket is linked elsewhere.
    let socket = lake.folder.path().join("socket");
    std::fs::hard_link(folder.join(format!("mongodb-{port}.sock")), &socket).unwrap();
    let mut apart = Command::new("unshare");
    apart
        .args(["--map-root-user", "--net", "--mount"])
        .arg(tool_path("python/bin/python"))
        .arg(project_path("tests/servers/with_dns.py"));
    apart.arg(socket).args([&port.to_string(), env!("CARGO_BIN_EXE_inlet"), "sync", &url, &lake.warehouse, "--once"]);
    Outcome::from_command(&mut apart, "").assert_success();
    assert_eq!(lake.sql(&format!("SELECT * FROM {} ORDER BY 1", database.table("items"))), "1 2");
}
