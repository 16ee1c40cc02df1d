//! `--copy-from` reads the tables of MySQL and MariaDB from a replica.

use crate::mysql_unlogged_changes::replicate;
use crate::support::{Database, Engine, Lake, Reader, Server, assert_mirrors, assert_never_diverged, wait_until};

const TABLES: &str = "
    CREATE TABLE keyed (id INT PRIMARY KEY, n INT); CREATE TABLE bare (n INT);
    INSERT INTO keyed VALUES (1, 0), (2, 0); INSERT INTO bare VALUES (0), (0);";

fn address(replica: &Database) -> String {
    format!("mysql://127.0.0.1:{}", replica.server.port)
}

/// How many queries for the rows of a table the server has run.
fn reads(database: &Database) -> usize {
    let sql = "SELECT count(*) FROM mysql.general_log WHERE command_type = 'Execute' AND argument LIKE 'SELECT t.%'";
    database.execute(sql).parse().unwrap()
}

fn copies_and_verifies_on_the_replica(primary: Database, replica: Database) {
    let (lake, url, from) = (Lake::new(), primary.url(), address(&replica));
    for database in [&primary, &replica] {
        database.server.execute("SET GLOBAL log_output = 'TABLE', GLOBAL general_log = ON");
    }
    replica.server.execute("STOP REPLICA SQL_THREAD");
    primary.execute("UPDATE keyed SET n = 1; INSERT INTO bare VALUES (1);");
    let running = lake.start_sync(&url, &["--copy-from", &from]);
    for table in ["keyed", "bare"] {
        primary.wait_for_status(&lake, table, "waiting_for", "the replica to catch up");
    }
    let load = primary.start_workload(|round| {
        format!("INSERT INTO keyed VALUES (10 + {round}, 0); INSERT INTO bare VALUES ({round} % 3); DO SLEEP(0.05);")
    });
    replica.server.execute("START REPLICA");
    for table in ["keyed", "bare"] {
        primary.wait_for_status(&lake, table, "state", "current");
    }
    let reads_of_copies = reads(&replica);
    lake.verify(&url, &["--copy-from", &from]).assert_success();
    assert!(reads_of_copies >= 2 && reads(&replica) >= reads_of_copies + 2);
    assert_eq!(reads(&primary), 0);
    drop(load);
    assert_never_diverged(&running.stop());
    lake.sync(&url, &[]);
    assert_mirrors(&lake, &primary, &[Reader::Inlet]);
}

#[test]
fn a_copy_waits_for_the_replica_and_reads_nothing_from_the_source() {
    for engine in [Engine::MySql, Engine::MariaDb] {
        let primary = Database::new(engine.start_node());
        primary.execute(TABLES);
        let replica = primary.start_replica();
        copies_and_verifies_on_the_replica(primary, replica);
    }
}

#[test]
fn a_replica_without_gtids_is_followed_by_the_position_in_the_log_of_its_source() {
    // By default a replica reports its position only every 300 ms, which is too late for a busy table without a key.
    let replica = Server::mysql(&["--server-id=2", "--replica-checkpoint-period=1"]);
    let source = Server::mysql(&["--server-id=1"]);
    replicate(&replica, &source);
    let primary = Database::new(source);
    primary.execute(TABLES);
    wait_until("the replica has the tables", || {
        let sql = format!("SELECT count(*) FROM information_schema.tables WHERE table_schema = '{}'", primary.name);
        replica.execute(&sql).trim() == "2"
    });
    let replica = primary.on(&replica);
    copies_and_verifies_on_the_replica(primary, replica);
}

#[test]
fn a_server_that_is_no_replica_or_has_more_than_the_source_is_not_copied_from() {
    for engine in [Engine::MySql, Engine::MariaDb] {
        let (primary, lake) = (Database::new(engine.start_node()), Lake::new());
        primary.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);");
        let (replica, stranger) = (primary.start_replica(), primary.create_on(&engine.start_node()));
        stranger.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (7), (8); DELETE FROM t LIMIT 1;");
        let from_stranger = ["--copy-from", &address(&stranger)];
        lake.try_sync(&primary.url(), &from_stranger).assert_failure(1, "not a replica", "--copy-from");
        assert!(lake.run(&[&["check", &primary.url()], &from_stranger[..]].concat()).stdout.contains("not a replica"));
        lake.sync(&primary.url(), &["--copy-from", &address(&replica)]);
        assert_mirrors(&lake, &primary, &[Reader::Inlet]);

        // The former primary has a transaction that its successor has lost.
        replica.promote_replica();
        primary.execute("INSERT INTO t VALUES (2)");
        let (second, from_former) = (Lake::new(), ["--copy-from", &address(&primary)]);
        second.try_sync(&replica.url(), &from_former).assert_failure(1, "replica", "--copy-from");
        // The promoted replica is its own source now.
        second.sync(&replica.url(), &["--copy-from", &address(&replica)]);
        assert_mirrors(&second, &replica, &[Reader::Inlet]);
    }
}
