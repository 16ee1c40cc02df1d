//! MongoDB's own Kafka connector captures a real database. Each form of its messages must give the tables that the
//! MongoDB source gives.

use std::process::Stdio;

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, DateTime, Decimal128, doc};

use crate::support::{Kafka, Lake, MongoDatabase, SchemaRegistry, java_producer, wait_until};

/// The connector's output format, and the form in which Connect's converter writes it.
const FORMS: [&str; 5] = ["json-text", "json-bare", "json-wrapped", "schema-bare", "schema-wrapped"];

#[test]
fn every_form_of_its_events_is_recognised_and_gives_the_rows_of_the_source() {
    let (kafka, database, registry) = (Kafka::shared(), MongoDatabase::shared(), SchemaRegistry::start());
    let topic = |form: &str| format!("mongo-{}-{form}", database.name);
    FORMS.iter().for_each(|form| kafka.create(&topic(form), 1));
    let wait_for_messages = |count| {
        wait_until("the connector has sent its events", || {
            FORMS.iter().all(|form| kafka.messages(&topic(form), 1).len() >= count)
        })
    };
    let typed = doc! {
        "_id": 1, "n": 1, "long": 1i64 << 60, "real": f64::NAN, "at": DateTime::from_millis(-1), "other": ObjectId::new(),
        "exact": "1.50".parse::<Decimal128>().unwrap(), "nested": {"a": [1.0, f64::INFINITY]},
        "bytes": Binary { subtype: BinarySubtype::Generic, bytes: vec![255] },
    };
    database.insert("c", [typed]);
    let mut connector = java_producer("RunMongoConnector", "connect")
        .args([kafka.address(), format!("mongo-{}", database.name)])
        .args([format!("connection.uri={}", database.url()), format!("database={}", database.name)])
        .args(["startup.mode=copy_existing", "poll.await.time.ms=100"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    wait_for_messages(1);
    database.insert("c", [doc! {"_id": 2, "n": 2, "real": 0.5}, doc! {"_id": 3}, doc! {"_id": 4}]);
    database.update("c", doc! {"_id": 3}, doc! {"n": 9});
    database.update("c", doc! {"_id": 2}, doc! {"$set": {"n": 5}, "$unset": {"real": 1}});
    database.delete("c", doc! {"_id": 4});
    database.insert("dropped", [doc! {"_id": 1}]);
    database.run(doc! {"drop": "dropped"});
    wait_for_messages(9);
    assert!(connector.wait().unwrap().success());
    kafka.copy_as_avro(&topic("json-wrapped"), &topic("json-avro"), &registry);
    kafka.copy_as_avro(&topic("schema-wrapped"), &topic("schema-avro"), &registry);

    let (source, table) = (Lake::new(), database.table("c"));
    source.sync(&database.url(), &[]);
    let contents = |lake: &Lake| (lake.column_types(&table), lake.sql(&format!("SELECT * FROM {table} ORDER BY _id")));
    for form in FORMS.into_iter().chain(["json-avro", "schema-avro"]) {
        let lake = Lake::new();
        lake.sync(&registry.source(&topic(form)), &[]);
        assert_eq!(contents(&lake), contents(&source), "{form}");
        let status = lake.status();
        let is_current = |table: &&serde_json::Value| table["state"] == "current";
        assert_eq!(status["tables"].as_array().unwrap().iter().filter(is_current).count(), 1, "{form}");
    }
}
