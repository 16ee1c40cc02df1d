//! inlet blocks neither the application nor the replicas of MySQL and MariaDB, and refuses a log that omits changes.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::mysql_unlogged_changes::replicate;
use crate::support::{Database, Lake, Reader, Server, assert_mirrors, causes_recopy, seed, wait_until};

/// With these settings, the server fails any statement of the application that has waited a second for a lock.
const IMPATIENT: &str = "SET lock_wait_timeout = 1, innodb_lock_wait_timeout = 1;";
const TABLES: [&str; 2] = ["keyed", "bare"];
/// Each migration leaves the table's columns as they were. Each is also quick, so that no statement waits long for the
/// migration itself.
const MIGRATIONS: &[&str] = &[
    "ALTER TABLE {t} ADD extra INT DEFAULT 7; ALTER TABLE {t} RENAME COLUMN extra TO more; ALTER TABLE {t} DROP more;",
    "ALTER TABLE {t} ALTER n SET DEFAULT 3;",
    "ALTER TABLE {t} COMMENT 'migrated';",
    "CREATE TRIGGER brief BEFORE INSERT ON {t} FOR EACH ROW SET NEW.n = 1; DROP TRIGGER brief;",
    "RENAME TABLE {t} TO spare, spare TO {t};",
    "LOCK TABLES {t} WRITE; UNLOCK TABLES;",
    "FLUSH TABLES {t};",
];

/// Whether a session of inlet has been in one query on the table for a while, as the slow copy is.
fn is_being_read(database: &Database, table: &str) -> bool {
    let sql = format!(
        "SELECT count(*) FROM information_schema.processlist WHERE user = '{}' AND command = 'Execute' AND time >= 2
           AND state RLIKE '^(Sending to client|Writing to net)' AND info LIKE '%`{table}` t%'",
        database.name
    );
    database.execute(&sql) != "0"
}

fn migrations_never_wait(database: Database) {
    let (lake, mut random) = (Lake::new(), StdRng::seed_from_u64(seed()));
    let digits = Vec::from_iter((0..100).map(|number| format!("({number})"))).join(",");
    // Insert more data than the socket buffers hold, so that a slow copy keeps its query open.
    database.execute(&format!(
        "CREATE TABLE digits (n INT PRIMARY KEY); INSERT INTO digits VALUES {digits};
         CREATE TABLE keyed (id INT PRIMARY KEY, n INT, body TEXT); CREATE TABLE bare (id INT, n INT, body TEXT, INDEX (id));
         INSERT INTO keyed SELECT a.n * 100 + b.n, 0, REPEAT('x', 3000) FROM digits a, digits b; INSERT INTO bare SELECT * FROM keyed;
         GRANT LOCK TABLES ON {0}.* TO {0};",
        database.name
    ));
    let loads = TABLES.map(|table| {
        database.start_workload(move |round| {
            format!("{IMPATIENT} UPDATE {table} SET n = {round} WHERE id = {round} * 37 % 10000; DO SLEEP(0.05);")
        })
    });
    for _ in 0..4 {
        let mut running = lake.start_sync(&database.url(), &["--copy-rate", "50"]);
        wait_until("the copy holds the table", || is_being_read(&database, "bare"));
        for step in 0..4 {
            let table = if step == 0 { "bare" } else { TABLES[random.random_range(0..2)] };
            let sql = MIGRATIONS.choose(&mut random).unwrap().replace("{t}", table);
            println!("{sql}");
            database.execute(&format!("{IMPATIENT} {sql}"));
        }
        running.assert_running();
        drop(running);
        wait_until("the server has let go of the table", || !is_being_read(&database, "bare"));
    }
    drop(loads);
    lake.sync(&database.url(), &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn migrations_on_mysql_never_wait_for_a_copy() {
    migrations_never_wait(Database::new(Server::mysql(&[])));
}

#[test]
fn migrations_on_mariadb_never_wait_for_a_copy() {
    migrations_never_wait(Database::new(Server::mariadb(&[])));
}

#[test]
fn a_chunk_gives_way_to_a_migration_and_is_read_again() {
    let (database, lake) = (Database::mariadb(), Lake::new());
    // The rows of `bare` use up the copy rate for 15 seconds. During that time, the query for a chunk of `t` stalls.
    database.execute(
        "CREATE TABLE bare SELECT seq FROM seq_1_to_300;
         CREATE TABLE t (id INT PRIMARY KEY, body LONGTEXT); INSERT INTO t SELECT seq, REPEAT('x', 2000000) FROM seq_1_to_40;",
    );
    let running = lake.start_sync(&database.url(), &["--copy-rate", "20"]);
    wait_until("the copy holds the table", || is_being_read(&database, "t"));
    database.execute(&format!("{IMPATIENT} ALTER TABLE t COMMENT 'migrated'"));
    lake.wait_for(&format!("SELECT count(*), sum(length(body)) FROM {}.t", database.name), "40,80000000");
    running.stop();
}

#[test]
fn a_writer_does_not_queue_behind_the_lock_for_a_snapshot() {
    let (database, lake) = (Database::new(Server::mysql(&[])), Lake::new());
    database.execute(&format!("CREATE TABLE bare (n INT); GRANT LOCK TABLES, TRIGGER ON {0}.* TO {0};", database.name));
    database.execute(&format!("INSERT INTO bare VALUES {}", ["(0)"; 50].join(", ")));
    // One of these transactions is open nearly all the time, so that a request for the lock has to wait.
    let slow =
        database.start_workload(|_| format!("{IMPATIENT} BEGIN; INSERT INTO bare VALUES (1); DO SLEEP(3); COMMIT;"));
    // Each of these statements restarts the copy. From its third attempt on, the copy requests the lock.
    // The pause between them leaves the copy time for that request, even on a busy machine.
    let quick = database.start_workload(|_| {
        format!("{IMPATIENT} SET binlog_format = STATEMENT; DO SLEEP(0.5); INSERT INTO bare VALUES (2);")
    });
    // At this rate, no copy ends between two of those statements.
    let running = lake.start_sync(&database.url(), &["--copy-rate", "1"]);
    let count = |name: &str| -> u32 {
        database.execute(&format!("SHOW GLOBAL STATUS LIKE '{name}'")).split('\t').nth(1).unwrap().parse().unwrap()
    };
    wait_until("a request for the lock is withdrawn", || count("Com_lock_tables") > 0 && count("Com_kill") > 0);
    drop((slow, quick));
    running.stop();
    causes_recopy(&lake, &database, "");
}

#[test]
fn inlet_neither_acknowledges_commits_nor_takes_the_place_of_a_replica() {
    let mysql = ["--server-id=1", "--plugin-load-add=semisync_source.so", "--loose-rpl-semi-sync-source-enabled"];
    let mariadb = ["--server-id=1", "--rpl-semi-sync-master-enabled", "--rpl-semi-sync-master-wait-no-slave=OFF"];
    let mysql = [&mysql[..], &["--loose-rpl-semi-sync-source-wait-no-replica=OFF"]].concat();
    for (source, replica) in [
        (Server::mysql(&mysql), Server::mysql(&["--server-id=5400"])),
        (Server::mariadb(&mariadb), Server::mariadb(&["--server-id=5400"])),
    ] {
        let (database, lake) = (Database::new(source), Lake::new());
        database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);");
        replicate(&replica, &database.server);
        let replica_sessions =
            "SELECT id FROM information_schema.processlist WHERE user = 'root' AND command LIKE 'Binlog Dump%'";
        wait_until("the replica reads the log", || !database.execute(replica_sessions).is_empty());
        let session = database.execute(replica_sessions);

        let running = lake.start_sync(&format!("{}?server-id=5400", database.url()), &[]);
        lake.wait_for(&format!("SELECT id FROM {}.t", database.name), "1");
        let clients =
            database.execute("SHOW GLOBAL STATUS WHERE Variable_name RLIKE 'semi_sync_(source|master)_clients'");
        assert!(clients.ends_with("\t0"), "{clients}");
        assert_eq!(database.execute(replica_sessions), session);
        running.stop();
    }
}

#[test]
fn a_filtered_log_stops_a_run_as_it_fails_a_check() {
    let (database, lake) = (Database::new(Server::mariadb(&["--binlog-ignore-db=other"])), Lake::new());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY)");
    let checked = lake.run(&["check", &database.url()]);
    assert!(checked.stdout.contains("binlog-ignore-db = other"), "{}", checked.stdout);
    checked.assert_failure(1, "1 problem", "remedies");
    lake.try_sync(&database.url(), &[]).assert_failure(1, "filters its log", "restart it without");
    assert!(!std::path::Path::new(&lake.warehouse).join("_inlet").exists());
}
