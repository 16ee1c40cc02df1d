//! A MongoDB pipeline moves to a new deployment, and takes its copies from a secondary.

use bson::doc;

use crate::support::{Event, Lake, Mongo, MongoDatabase, PASSWORD, Proxy};

#[test]
fn a_new_deployment_is_accepted_once_and_the_history_stays() {
    let (old, new) = (MongoDatabase::shared(), Mongo::start(&[]));
    let (name, table) = (&old.name, old.table("items"));
    old.insert("items", [doc! {"_id": 1}, doc! {"_id": 2}]);
    new.run(name, doc! {"insert": "items", "documents": [{"_id": 2}, {"_id": 3}]});
    let url =
        |port| format!("mongodb://root:{PASSWORD}@127.0.0.1:{port}/{name}?authSource=admin&directConnection=true");
    let (lake, ids) = (Lake::new(), format!("SELECT _id FROM {table} ORDER BY 1"));
    lake.sync(&url(old.server.port), &[]);
    let snapshots = lake.metadata(&table, "snapshot");

    lake.try_sync(&url(new.port), &[]).assert_failure(1, "another MongoDB deployment", "--accept-new-server");
    lake.run(&["check", &url(new.port), &lake.warehouse, "--accept-new-server"]).assert_success();
    let log = lake.sync(&url(new.port), &["--accept-new-server"]);
    assert!(log.has(|event| matches!(event, Event::RowsRescued { .. })), "{log}");
    assert_eq!(lake.sql(&ids), "2 3");
    assert!(lake.metadata(&table, "snapshot").starts_with(&snapshots));

    // The flag does nothing once the pipeline is bound to the server, even if that server has a new address.
    new.run(name, doc! {"insert": "items", "documents": [{"_id": 4}]});
    assert!(!lake.sync(&url(Proxy::to(new.port).port), &["--accept-new-server"]).copied_any());
    assert_eq!(lake.sql(&ids), "2 3 4");
    lake.try_sync(&url(old.server.port), &[]).assert_failure(1, "another MongoDB deployment", "--accept-new-server");
}

#[test]
fn a_queue_or_a_file_has_no_new_server_to_accept() {
    let lake = Lake::new();
    lake.write("rows.jsonl", "{}\n");
    lake.try_sync("rows.jsonl", &["--accept-new-server"]).assert_failure(2, "needs a database", "--take-over");
}

#[test]
fn copies_and_verify_read_from_the_member_that_the_read_preference_chooses() {
    let (database, lake) = (MongoDatabase::new(Mongo::start(&[])), Lake::new());
    let secondary = database.server.add_secondary();
    database.insert("items", (0..500).map(|id| doc! {"_id": id}));
    let documents_returned = |member: &Mongo| {
        let status = member.run("admin", doc! {"serverStatus": 1});
        status.get_document("metrics").unwrap().get_document("document").unwrap().get_i64("returned").unwrap()
    };
    let url = format!("{}?readPreference=secondary", database.url());
    for command in [&["sync", &url, &lake.warehouse, "--once"][..], &["verify", &url, &lake.warehouse]] {
        let before = documents_returned(&secondary);
        lake.run(command).assert_success();
        assert!(documents_returned(&secondary) >= before + 500, "{}", command[0]);
    }
    database.insert("items", [doc! {"_id": 500}]);
    lake.sync(&url, &[]);
    assert_eq!(lake.sql(&format!("SELECT count(*) FROM {}", database.table("items"))), "501");
}
