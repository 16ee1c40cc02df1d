//! What MySQL and MariaDB change, or hide, without a row event that says so.

use std::sync::Arc;

use crate::flink_types;
use crate::support::{Database, Engine, Event, Lake, Reader, Server, assert_mirrors, causes_recopy, wait_until};

fn ids(lake: &Lake, database: &Database, table: &str) -> String {
    lake.sql(&all_ids(database, table))
}

fn all_ids(database: &Database, table: &str) -> String {
    format!("SELECT id FROM {} ORDER BY id", database.lake_table(table))
}

/// Restricts the user's privileges to these tables.
fn grant_only(database: &Database, tables: &[&str]) {
    let user = &database.name;
    let grants = String::from_iter(tables.iter().map(|table| format!("GRANT SELECT ON {table} TO {user};")));
    database.execute(&format!("{grants} REVOKE SELECT ON {user}.* FROM {user};"));
}

#[test]
fn binary_and_rare_values_in_json_are_spelled_alike_by_the_copy_and_the_log() {
    let (database, lake) = (Database::mysql(), Lake::new());
    let binaries = [0, 1, 56, 57, 58, 114, 115, 70_000].map(|length| format!("CAST(REPEAT('x', {length}) AS BINARY)"));
    let others = [
        "raw",
        "blobby",
        "bits",
        "CONVERT(X'00011F7F2F225CE280A8F09F9880' USING utf8mb4)",
        "CAST(-0.001 AS DECIMAL(5, 2))",
        "CAST(1e-30 AS DECIMAL(65, 30))",
        "CAST('-100:00:00.5' AS TIME(1))",
        "CAST('0001-01-01' AS DATE)",
        "-0e0, 1e15, 1e16, 123456789012345678e0, 1e-15, 1.5e-16, 5e-324, 1.7976931348623157e308",
        "18446744073709551615, -9223372036854775808",
    ];
    let document = format!("JSON_ARRAY({}, {})", binaries.join(", "), others.join(", "));
    database.execute(&format!(
        "CREATE TABLE parts (id INT PRIMARY KEY, raw VARBINARY(99), blobby BLOB, bits BIT(9));
         INSERT INTO parts VALUES (1, REPEAT('y', 99), REPEAT('z', 99), 257);
         CREATE TABLE t (id INT PRIMARY KEY, j JSON); INSERT INTO t SELECT 1, {document} FROM parts;"
    ));
    lake.sync(&database.url(), &[]);
    database.execute(
        "INSERT INTO t SELECT 2, j FROM t; INSERT INTO t SELECT 3, JSON_SET(j, '$[4]', REPEAT('-', 99)) FROM t WHERE id = 1;
         SET binlog_row_value_options = PARTIAL_JSON;
         UPDATE t SET j = JSON_REPLACE(j, '$[4]', CAST(REPEAT('x', 58) AS BINARY)) WHERE id = 3;",
    );
    assert!(!lake.sync(&database.url(), &[]).repeated_work());
    let documents = flink_types::rows(&lake, &database, "t", "j").concat();
    assert_eq!(lake.sql(&format!("SELECT count(*), count(DISTINCT j) FROM {}", database.lake_table("t"))), "3,1");
    assert!(documents.contains("base64:type15:") && !documents.contains('\n'), "{documents:.900}");
}

#[test]
fn a_table_that_the_user_may_no_longer_see_is_not_taken_for_dropped() {
    for server in [Server::mysql(&[]), Server::mariadb(&[])] {
        let (database, lake) = (Database::new(server), Lake::new());
        let (url, user) = (database.url(), &database.name);
        database.execute(
            "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1); CREATE TABLE open LIKE t; CREATE TABLE gone LIKE t;",
        );
        grant_only(&database, &["t", "open", "gone"]);
        lake.sync(&url, &[]);

        // In the first run below, a logged statement requires a new copy. In the second run, the purged log requires
        // one.
        database.execute(&format!(
            "REVOKE SELECT ON t FROM {user}; ALTER TABLE t ADD n INT AS (id); INSERT INTO t (id) VALUES (2); DROP TABLE gone;"
        ));
        for _ in 0..2 {
            lake.try_sync(&url, &[]).assert_failure(1, "nor tell whether it still exists", "GRANT SELECT ON");
            assert_eq!(ids(&lake, &database, "t"), "1");
            database.purge_log();
        }
        database.execute(&format!("GRANT SELECT ON t TO {user}"));
        lake.sync(&url, &[]);
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
    }
}

#[test]
fn a_cascade_through_a_table_that_the_user_may_not_read_reaches_the_lake() {
    let (database, lake) = (Database::new(Server::mariadb(&[])), Lake::new());
    database.execute(
        "CREATE TABLE top (id INT PRIMARY KEY);
         CREATE TABLE middle (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES top (id) ON DELETE CASCADE);
         CREATE TABLE bottom (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES middle (id) ON DELETE CASCADE);
         INSERT INTO top VALUES (1), (2), (3); INSERT INTO middle SELECT id, id FROM top; INSERT INTO bottom SELECT * FROM middle;",
    );
    grant_only(&database, &["bottom"]);
    lake.sync(&database.url(), &[]);
    database.execute("DELETE FROM top WHERE id = 1");
    lake.sync(&database.url(), &[]);
    assert_eq!(ids(&lake, &database, "bottom"), "2 3");
    let running = lake.start_sync(&database.url(), &[]);
    database.execute("DELETE FROM top WHERE id = 2");
    lake.wait_for(&all_ids(&database, "bottom"), "3");
    running.stop();
}

#[test]
fn a_blackhole_table_stays_empty_through_changes_of_its_engine() {
    for database in [Database::mysql(), Database::new(Server::mariadb(&["--plugin-load-add=ha_blackhole"]))] {
        let lake = Lake::new();
        causes_recopy(&lake, &database, "CREATE TABLE t (id INT PRIMARY KEY) ENGINE = BLACKHOLE");
        assert!(!causes_recopy(&lake, &database, "INSERT INTO t VALUES (1)"));
        causes_recopy(
            &lake,
            &database,
            "INSERT INTO t VALUES (2); ALTER TABLE t ENGINE = InnoDB; INSERT INTO t VALUES (3);",
        );
        assert!(!causes_recopy(&lake, &database, "INSERT INTO t VALUES (4)"));
        assert_eq!(ids(&lake, &database, "t"), "3 4");
        causes_recopy(&lake, &database, "ALTER TABLE t ENGINE = BLACKHOLE");
        assert!(!causes_recopy(&lake, &database, "INSERT INTO t VALUES (5)"));
    }
}

#[test]
fn a_merge_table_and_its_members_follow_each_other() {
    for database in [Database::mysql(), Database::mariadb()] {
        let (lake, members_only, merge_only, url) = (Lake::new(), Lake::new(), Lake::new(), database.url());
        let steps = [
            "CREATE TABLE a (id INT PRIMARY KEY) ENGINE = MyISAM; CREATE TABLE b LIKE a; CREATE TABLE c LIKE a;
             CREATE TABLE m (id INT PRIMARY KEY) ENGINE = MERGE UNION = (a, b) INSERT_METHOD = FIRST;
             INSERT INTO a VALUES (1); INSERT INTO b VALUES (1); INSERT INTO c VALUES (7);",
            "INSERT INTO m VALUES (2)",
            "INSERT INTO b VALUES (3)",
            "RENAME TABLE b TO x, c TO b, x TO c",
            "TRUNCATE b",
            "ALTER TABLE m UNION = (a, c)",
            "CREATE TABLE brief (id INT PRIMARY KEY) ENGINE = MERGE UNION = (a); DELETE FROM brief WHERE id = 1; DROP TABLE brief;",
            "TRUNCATE m",
        ];
        for step in steps {
            causes_recopy(&lake, &database, step);
            members_only.sync(&url, &["--tables", "a"]);
            merge_only.sync(&url, &["--tables", "m"]);
            for (part, table) in [(&members_only, "a"), (&merge_only, "m")] {
                assert_eq!(ids(part, &database, table), ids(&lake, &database, table), "{table} after {step}");
            }
        }
        let running = lake.start_sync(&url, &[]);
        for (id, expected) in [(1, "1"), (2, "1 2"), (3, "1 2 3")] {
            database.execute(&format!("INSERT INTO m VALUES ({id})"));
            lake.wait_for(&all_ids(&database, "a"), expected);
            lake.wait_for(&all_ids(&database, "m"), expected);
        }
        running.stop();
    }
}

#[test]
fn tables_that_a_restart_empties_or_another_server_keeps_end_equal() {
    let (remote, database, lake) = (Database::mariadb(), Database::new(Server::mysql(&["--federated"])), Lake::new());
    remote.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);");
    let sql = format!(
        "CREATE TABLE far (id INT PRIMARY KEY) ENGINE = FEDERATED CONNECTION = 'mysql://root@127.0.0.1:{}/{}/t';
         CREATE TABLE brief (id INT PRIMARY KEY) ENGINE = MEMORY; INSERT INTO brief VALUES (1); FLUSH BINARY LOGS;",
        remote.server.port, remote.name
    );
    causes_recopy(&lake, &database, &sql);
    remote.execute("INSERT INTO t VALUES (2)");
    database.server.process.restart("true");
    database.server.await_ready();
    lake.sync(&database.url(), &[]);
    assert_eq!([ids(&lake, &database, "far"), ids(&lake, &database, "brief")], ["1 2", ""]);
}

/// Has `replica` follow `source` from where its log ends now.
pub fn replicate(replica: &Server, source: &Server) {
    let files = source.execute("SHOW BINARY LOGS");
    let [file, offset, ..] = Vec::from_iter(files.lines().last().unwrap().split('\t'))[..] else { panic!("{files}") };
    let (statement, word) = match replica.engine {
        Engine::MariaDb => ("CHANGE MASTER TO", "MASTER"),
        _ => ("CHANGE REPLICATION SOURCE TO SOURCE_SSL = 1,", "SOURCE"),
    };
    replica.execute(&format!(
        "{statement} {word}_HOST = '127.0.0.1', {word}_PORT = {}, {word}_USER = 'root', {word}_LOG_FILE = '{file}',
         {word}_LOG_POS = {offset}; START REPLICA;",
        source.port
    ));
}

/// The server that the pipelines read is demoted, replicates a table and a row from its successor without logging them,
/// and is promoted again. The SQL in `forget` then removes as many traces of that period as it can.
fn survives_a_fail_back(start: impl Fn(&str) -> Arc<Server>, forget: &str) {
    let (database, other) = (Database::new(start("--server-id=1")), start("--server-id=2"));
    let (stopped, following, url) = (Lake::new(), Lake::new(), database.url());
    replicate(&other, &database.server);
    other.execute(&format!("SET sql_log_bin = 0; CREATE DATABASE {}", database.name));
    causes_recopy(
        &stopped,
        &database,
        "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1); CREATE DATABASE arrived;",
    );
    let running = following.start_sync(&url, &[]);
    following.wait_for(&all_ids(&database, "t"), "1");
    wait_until("the successor has caught up", || other.execute("SHOW DATABASES").contains("arrived"));
    other.execute("STOP REPLICA; RESET REPLICA ALL;");

    replicate(&database.server, &other);
    other.execute(&format!("USE {}; CREATE TABLE later LIKE t; INSERT INTO t VALUES (2);", database.name));
    wait_until("the row has arrived", || database.execute("SELECT count(*) FROM t") == "2");
    wait_until("the status shows the trouble", || following.status()["trouble"].to_string().contains("does not log"));
    stopped.try_sync(&url, &[]).assert_failure(1, "does not log the changes it receives", "_updates = ON");

    database.execute(&format!("STOP REPLICA; RESET REPLICA ALL; {forget}"));
    assert!(causes_recopy(&stopped, &database, if forget.is_empty() { "" } else { "INSERT INTO t VALUES (3)" }));
    assert!(!causes_recopy(&stopped, &database, "INSERT INTO t VALUES (4)"));
    following.wait_for(&all_ids(&database, "t"), &ids(&stopped, &database, "t"));
    running.stop();
}

#[test]
fn a_demoted_mariadb_is_waited_for_and_its_gap_is_copied() {
    for forget in ["", "SET GLOBAL gtid_slave_pos = '';"] {
        survives_a_fail_back(|id| Server::mariadb(&[id]), forget);
    }
}

#[test]
fn a_demoted_mysql_is_waited_for_and_its_gap_is_copied() {
    for gtids in [&[][..], &["--gtid-mode=ON", "--enforce-gtid-consistency"]] {
        survives_a_fail_back(|id| Server::mysql(&[&[id, "--log-replica-updates=OFF"], gtids].concat()), "");
    }
}

#[test]
fn gtids_that_go_back_during_a_copy_lose_no_rows() {
    let (database, lake) = (Database::new(Server::mariadb(&[])), Lake::new());
    database.execute("SET gtid_seq_no = 1000; CREATE TABLE t (id INT PRIMARY KEY) SELECT seq AS id FROM seq_1_to_200;");
    let running = lake.start_sync(&database.url(), &["--copy-rate", "20"]);
    wait_until("some rows are copied", || lake.status()["tables"][0]["copied_rows"].as_i64() > Some(0));
    database.execute("SET gtid_seq_no = 50; DELETE FROM t WHERE id > 1;");
    lake.wait_for(&all_ids(&database, "t"), "1");
    running.stop();
}

#[test]
fn a_copy_waits_for_a_commit_that_no_replica_acknowledges() {
    let options =
        ["--rpl-semi-sync-master-wait-point=AFTER_SYNC", "--rpl-semi-sync-master-timeout=600000", "--sync-binlog=1"];
    let (database, lake) = (Database::new(Server::mariadb(&options)), Lake::new());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY); SET GLOBAL rpl_semi_sync_master_enabled = ON;");
    std::thread::scope(|scope| {
        scope.spawn(|| database.execute("INSERT INTO t VALUES (1)"));
        wait_until("the commit waits", || {
            database.execute("SHOW GLOBAL STATUS LIKE 'Rpl_semi_sync_master_wait_sessions'").ends_with('1')
        });
        let running = lake.start_sync(&database.url(), &[]);
        wait_until("the copy waits or ends", || {
            running.log().has(|event| matches!(event, Event::WaitingForReplica))
                || lake.status()["tables"][0]["state"] == "current"
        });
        database.execute("SET GLOBAL rpl_semi_sync_master_enabled = OFF");
        lake.wait_for(&all_ids(&database, "t"), "1");
        running.stop();
    });
}

#[test]
fn a_start_at_a_time_whose_log_is_purged_copies_the_tables() {
    let (database, lake) = (Database::new(Server::mariadb(&[])), Lake::new());
    let time =
        database.execute("CREATE TABLE t (id INT PRIMARY KEY); SELECT UNIX_TIMESTAMP(); INSERT INTO t VALUES (1);");
    database.purge_log();
    flink_types::run(
        &lake,
        &database,
        &["scan.startup.mode: timestamp", &format!("scan.startup.timestamp-millis: {time}000")],
    );
    assert_eq!(ids(&lake, &database, "t"), "1");
}

#[test]
fn a_logged_statement_reaches_another_database_through_a_trigger() {
    let (database, lake) = (Database::new(Server::mariadb(&[])), Lake::new());
    let user = &database.name;
    database.execute(&format!(
        "CREATE DATABASE audit; GRANT SELECT ON audit.* TO {user}; CREATE TABLE t (id INT PRIMARY KEY);
         CREATE TABLE audit.seen LIKE t; CREATE TRIGGER note AFTER INSERT ON t FOR EACH ROW INSERT INTO audit.seen VALUES (NEW.id);"
    ));
    let url = database.url();
    let whole_server = url.strip_suffix(user).unwrap();
    lake.sync(whole_server, &[]);
    database.execute("SET binlog_format = STATEMENT; INSERT INTO t VALUES (1);");
    lake.sync(whole_server, &[]);
    assert_eq!(lake.sql("SELECT id FROM audit.seen"), "1");
}
