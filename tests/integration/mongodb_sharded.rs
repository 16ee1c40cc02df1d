//! MongoDB as a sharded cluster. In each sharded collection, regions before `m` are on one shard, and the rest are on
//! the other.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};

use bson::{Document, doc};
use serde_json::json;

use crate::hidden_fields::{SECRET, recorded};
use crate::support::{Event, Lake, MongoCluster, MongoDatabase, Reader, assert_rows, block_on, wait_until};

fn shared_cluster() -> &'static MongoCluster {
    static CLUSTER: LazyLock<MongoCluster> = LazyLock::new(MongoCluster::start);
    &CLUSTER
}

/// Creates a database whose user has only the role `read`.
fn database_in(cluster: &MongoCluster) -> MongoDatabase {
    let database = MongoDatabase::new(cluster.router.clone());
    cluster.router.run("admin", doc! {"enableSharding": &database.name, "primaryShard": "a"});
    database
}

fn monitored_database_in(cluster: &MongoCluster) -> MongoDatabase {
    let database = database_in(cluster);
    database.run(doc! {"grantRolesToUser": &database.name, "roles": [{"role": "clusterMonitor", "db": "admin"}]});
    database
}

fn shard_by_region(database: &MongoDatabase, collection: &str) {
    // A shard can migrate only one chunk at a time.
    static MOVING: Mutex<()> = Mutex::new(());
    let (name, _turn) = (database.table(collection), MOVING.lock().unwrap_or_else(PoisonError::into_inner));
    database.run(doc! {"createIndexes": collection, "indexes": [{"key": {"region": 1}, "name": "region"}]});
    for command in [
        doc! {"shardCollection": &name, "key": {"region": 1}},
        doc! {"split": &name, "middle": {"region": "m"}},
        doc! {"moveChunk": &name, "find": {"region": "m"}, "to": "b", "_waitForDelete": true},
    ] {
        database.server.run("admin", command);
    }
}

/// Runs the updates in one transaction, and retries it if a busy server aborts it. Each update is a collection, a
/// filter and a change.
fn transact(database: &MongoDatabase, updates: impl IntoIterator<Item = (&'static str, Document, Document)>) {
    let (client, updates) = (&database.server.client, Vec::from_iter(updates));
    let attempt = || -> mongodb::error::Result<()> {
        let mut session = block_on(client.start_session())?;
        block_on(session.start_transaction())?;
        for (collection, filter, change) in updates.clone() {
            let collection = client.database(&database.name).collection::<Document>(collection);
            assert_eq!(block_on(collection.update_one(filter, change).session(&mut session))?.matched_count, 1);
        }
        block_on(session.commit_transaction())
    };
    wait_until("the transaction commits", || match attempt() {
        Err(error) if error.contains_label(mongodb::error::TRANSIENT_TRANSACTION_ERROR) => false,
        Err(error) => panic!("{error}"),
        Ok(()) => true,
    });
}

fn relocation(id: i32, from: &str, to: &str) -> (&'static str, Document, Document) {
    ("t", doc! {"_id": id, "region": from}, doc! {"$set": {"region": to}})
}

fn rows_of(database: &MongoDatabase) -> String {
    format!("SELECT _id, region, n FROM {} ORDER BY 1, 2", database.table("t"))
}

#[test]
fn a_document_that_moves_between_shards_stays_in_the_lake() {
    let database = database_in(shared_cluster());
    let (stopped, following, url) = (Lake::new(), Lake::new(), database.url());
    shard_by_region(&database, "t");
    database.insert("t", (0..20).map(|id| doc! {"_id": id, "region": if id < 10 { "a" } else { "z" }, "n": id}));
    stopped.sync(&url, &[]);
    let running = following.start_sync(&url, &[]);
    following.wait_for(&format!("SELECT count(*) FROM {}", database.table("t")), "20");
    for id in 0..10 {
        transact(&database, [relocation(id, "a", "y"), relocation(id + 10, "z", "b")]);
    }
    transact(&database, [relocation(0, "y", "c"), relocation(0, "c", "y")]);
    database.delete("t", doc! {"_id": 19});

    let expected = Vec::from_iter((0..19).map(|id| format!("{id},{},{id}", if id < 10 { "y" } else { "b" }))).join(" ");
    assert!(!stopped.sync(&url, &[]).repeated_work());
    assert_eq!(stopped.sql(&rows_of(&database)), expected);
    assert_eq!(stopped.column_types(&database.table("t")), "_id BIGINT, region STRING, n BIGINT");
    following.wait_for(&rows_of(&database), &expected);
    running.stop();
    assert!(stopped.run(&["check", &url]).assert_success().stdout.contains("clusterMonitor"));
}

#[test]
fn equal_ids_on_two_shards_are_two_rows_in_the_copy_the_stream_and_verify() {
    let database = monitored_database_in(shared_cluster());
    let (lake, url, table) = (Lake::new(), database.url(), database.table("t"));
    database.insert("t", (0..4).map(|id| doc! {"_id": id, "region": "a", "n": 0}));
    lake.sync(&url, &[]);
    let running = lake.start_sync(&url, &[]);
    shard_by_region(&database, "t");
    database.insert("t", (1..4).map(|id| doc! {"_id": id, "region": "z", "n": 1}));
    let all = "0,a,0 1,a,0 1,z,1 2,a,0 2,z,1 3,a,0 3,z,1";
    lake.wait_for(&rows_of(&database), all);
    running.stop();
    // Chunks end before, inside and after the documents of an id.
    for size in [1, 2, 100] {
        let copied = Lake::new();
        copied.sync(&format!("{url}?scan.incremental.snapshot.chunk.size={size}"), &[]);
        assert_eq!(copied.sql(&rows_of(&database)), all);
        copied.verify(&url, &[]).assert_success();
    }

    database.delete("t", doc! {"_id": 1, "region": "a"});
    database.delete("t", doc! {"_id": 2});
    database.update("t", doc! {"_id": 3, "region": "a"}, doc! {"$set": {"n": 2, "_id_ordinal": "mine"}});
    assert!(!lake.sync(&url, &[]).repeated_work());
    let expected = [
        json!(["0", "a", "0", "0", null]),
        json!(["1", "z", "1", "0", null]),
        json!(["3", "z", "1", "0", null]),
        json!(["3", "a", "2", "1", "mine"]),
    ];
    assert_eq!(
        lake.column_types(&table),
        "_id BIGINT, region STRING, n BIGINT, _id_ordinal BIGINT, _id_ordinal_ STRING"
    );
    assert_rows(&lake, &table, &[Reader::Inlet, Reader::Rust], &expected);
    lake.verify(&url, &[]).assert_success();
}

#[test]
fn a_collection_is_followed_through_a_resharding_and_a_drop() {
    let database = monitored_database_in(shared_cluster());
    let (lake, url) = (Lake::new(), database.url());
    shard_by_region(&database, "t");
    database.insert("t", [doc! {"_id": 1, "region": "a", "n": 1}, doc! {"_id": 2, "region": "z", "n": 2}]);
    lake.sync(&url, &[]);
    database.insert("t", [doc! {"_id": 3, "region": "z", "n": 3}]);
    let chunks = [
        doc! {"recipientShardId": "a", "min": {"n": bson::Bson::MinKey}, "max": {"n": 5}},
        doc! {"recipientShardId": "b", "min": {"n": 5}, "max": {"n": bson::Bson::MaxKey}},
    ];
    let reshard =
        doc! {"reshardCollection": database.table("t"), "key": {"n": 1}, "_presetReshardedChunks": chunks.to_vec()};
    database.server.run("admin", reshard);
    database.insert("t", [doc! {"_id": 1, "region": "b", "n": 9}]);
    lake.sync(&url, &[]);
    assert_eq!(lake.sql(&rows_of(&database)), "1,a,1 1,b,9 2,z,2 3,z,3");

    let running = lake.start_sync(&url, &[]);
    database.delete("t", doc! {"n": 1});
    lake.wait_for(&rows_of(&database), "1,b,9 2,z,2 3,z,3");
    database.update("t", doc! {}, doc! {"$set": {"region": "x"}});
    database.run(doc! {"dropDatabase": 1});
    database.insert("t", [doc! {"_id": 7, "region": "new", "n": 0}]);
    lake.wait_for(&rows_of(&database), "7,new,0");
    running.stop();
}

/// Moves 1 from an account on the first shard to an account on the second. In odd rounds, the paying account is in the
/// unsharded collection.
fn transfer(database: &MongoDatabase, round: i32) {
    let giver =
        (if round % 2 == 0 { "t" } else { "plain" }, doc! {"_id": round % 5, "region": "a"}, doc! {"$inc": {"n": -1}});
    transact(database, [giver, ("t", doc! {"_id": 5 + round * 3 % 5, "region": "z"}, doc! {"$inc": {"n": 1}})]);
}

/// Creates the accounts. Returns a query for their total, which must be 0, and for the amount that the second shard has
/// received.
fn open_accounts(database: &MongoDatabase) -> String {
    shard_by_region(database, "t");
    database.insert("t", (0..10).map(|id| doc! {"_id": id, "region": if id < 5 { "a" } else { "z" }, "n": 0}));
    database.insert("plain", (0..5).map(|id| doc! {"_id": id, "region": "a", "n": 0}));
    let (sharded, plain) = (database.table("t"), database.table("plain"));
    format!(
        "SELECT sum(n) AS a, sum(greatest(n, 0)) AS b FROM (SELECT n FROM {sharded} UNION ALL SELECT n FROM {plain})"
    )
}

#[test]
fn transactions_across_shards_stay_whole() {
    for database in [monitored_database_in(shared_cluster()), database_in(shared_cluster())] {
        let (lake, query, done) = (Lake::new(), open_accounts(&database), AtomicBool::new(false));
        lake.sync(&database.url(), &[]);
        std::thread::scope(|scope| {
            let trading = scope.spawn(|| {
                (0..).take_while(|_| !done.load(Ordering::Relaxed)).for_each(|round| transfer(&database, round))
            });
            let auditing = scope.spawn(|| {
                let (running, mut seen) = (lake.start_sync(&database.url(), &[]), BTreeSet::new());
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
}

#[test]
fn a_transaction_that_one_shard_is_slow_to_commit_is_waited_for() {
    let cluster = MongoCluster::start();
    let (database, lake) = (monitored_database_in(&cluster), Lake::new());
    let query = open_accounts(&database);
    // A transaction that is open, but has not started to commit, does not delay the pipeline.
    let mut idle = block_on(cluster.router.client.start_session()).unwrap();
    block_on(idle.start_transaction()).unwrap();
    let collection = cluster.router.client.database(&database.name).collection::<Document>("t");
    block_on(collection.insert_many([doc! {"region": "a"}, doc! {"region": "z"}]).session(&mut idle)).unwrap();
    let running = lake.start_sync(&database.url(), &[]);
    lake.wait_for(&query, "0,0");
    block_on(idle.abort_transaction()).unwrap();

    let hold_commits =
        |mode| cluster.shards[1].run("admin", doc! {"configureFailPoint": "hangBeforeCommitingTxn", "mode": mode});
    hold_commits("alwaysOn");
    let sums = std::thread::scope(|scope| {
        scope.spawn(|| transfer(&database, 0));
        let is_waiting = || running.log().has(|event| matches!(event, Event::WaitingForShards));
        wait_until("the pipeline waits or goes on", || is_waiting() || lake.sql(&query) != "0,0");
        let sums = lake.sql(&query);
        hold_commits("off");
        sums
    });
    assert_eq!(sums, "0,0");
    lake.wait_for(&query, "0,1");
    running.stop();
}

#[test]
fn no_shard_sends_an_excluded_field() {
    let (database, lake) = (monitored_database_in(shared_cluster()), Lake::new());
    let (recorder, url) = recorded(&database);
    let document = |id: i32, region: &str| doc! {"_id": id, "region": region, "n": id, "password": SECRET};
    shard_by_region(&database, "t");
    database.insert("t", [document(1, "a"), document(1, "z")]);
    database.insert("unsharded", [document(1, "a")]);
    lake.sync(&url, &["--exclude-columns=password"]);
    database.insert("t", [document(2, "z")]);
    database.insert("unsharded", [document(2, "z")]);
    database.update("t", doc! {"region": "a"}, doc! {"$set": {"n": 7}});
    lake.sync(&url, &["--exclude-columns=password"]);
    assert_eq!(lake.sql(&rows_of(&database)), "1,a,7 1,z,1 2,z,2");
    assert_eq!(lake.sql(&format!("SELECT * FROM {} ORDER BY 1", database.table("unsharded"))), "1,a,1 2,z,2");
    lake.verify(&url, &[]).assert_success();
    assert!(recorder.has_seen("region") && !recorder.has_seen(SECRET));
}
