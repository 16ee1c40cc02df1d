//! Connections to a server: certificates, failover, several databases, and limits on the load that a copy causes.

use std::time::{Duration, Instant};

use crate::support::{Database, Lake, Server, causes_recopy, wait_until};

fn follows_a_failover(start: impl Fn(&str) -> std::sync::Arc<Server>, replicate: &str) {
    let (primary, replica) = (Database::new(start("--server-id=1")), start("--server-id=2"));
    let (lake, name) = (Lake::new(), primary.name.clone());
    replica.execute(&replicate.replace("#", &primary.server.port.to_string()));
    // Make the replica's binlog file names and offsets differ from the primary's.
    replica.execute("FLUSH LOCAL BINARY LOGS; FLUSH LOCAL BINARY LOGS;");
    causes_recopy(&lake, &primary, "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);");
    assert!(!causes_recopy(&lake, &primary, "INSERT INTO t VALUES (2);"));
    primary.execute("INSERT INTO t VALUES (3); CREATE DATABASE arrived;");
    wait_until("the replica has caught up", || replica.execute("SHOW DATABASES LIKE 'arrived'").contains("arrived"));
    drop(primary);
    let promoted = Database { server: replica, name };
    assert!(!causes_recopy(&lake, &promoted, "STOP REPLICA; INSERT INTO t VALUES (4); DELETE FROM t WHERE id = 1;"));
    assert_eq!(lake.status()["changes"], 4);
}

#[test]
fn mysql_follows_a_failover() {
    follows_a_failover(
        |id| Server::mysql(&[id, "--gtid-mode=ON", "--enforce-gtid-consistency"]),
        "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = #, SOURCE_USER = 'root', SOURCE_AUTO_POSITION = 1, SOURCE_SSL = 1; START REPLICA;",
    );
}

#[test]
fn mariadb_follows_a_failover() {
    follows_a_failover(
        |id| Server::mariadb(&[id, "--log-slave-updates"]),
        "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = #, MASTER_USER = 'root', MASTER_USE_GTID = slave_pos; START REPLICA;",
    );
}

#[test]
fn a_client_certificate_is_presented() {
    for database in [Database::postgres(), Database::mysql(), Database::mariadb()].map(Database::with_one_row) {
        let (lake, file) = (Lake::new(), |name| database.server.file(name).display().to_string());
        let url = match database.is_postgres() {
            true => {
                database.execute_as_admin(&format!("GRANT certified TO {}", database.name));
                format!("{}?sslcert={}&sslkey={}", database.url(), file("client.crt"), file("client.key"))
            }
            false => {
                database.execute(&format!("ALTER USER {} REQUIRE X509", database.name));
                format!("{}?ssl-cert={}&ssl-key={}", database.url(), file("client.crt"), file("client.key"))
            }
        };
        lake.try_sync(&database.url(), &[]).assert_failure(1, "says", "");
        lake.sync(&url, &[]);
    }
}

#[test]
fn a_mysql_url_without_a_database_mirrors_all_that_the_user_sees() {
    let (first, second, lake) = (Database::mariadb(), Database::mariadb(), Lake::new());
    let url = first.url().trim_end_matches(&first.name).replace("mysql:", "mariadb:");
    let both = format!("SELECT * FROM {}.t UNION ALL SELECT * FROM {}.t ORDER BY 1", first.name, second.name);
    first.execute(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1); GRANT SELECT ON {}.* TO {};",
        second.name, first.name
    ));
    lake.sync(&url, &[]);
    second.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (2);");
    lake.sync(&url, &[]);
    assert_eq!((lake.sql(&both).as_str(), lake.status()["tables"].as_array().unwrap().len()), ("1 2", 2));
}

#[test]
fn the_copy_keeps_to_its_limits_while_the_log_is_consumed() {
    let (database, lake) = (Database::postgres(), Lake::new());
    for table in ["a", "b", "c"] {
        database.execute(&format!(
            "CREATE TABLE {table} (id INT PRIMARY KEY); INSERT INTO {table} SELECT generate_series(1, 100000);"
        ));
    }
    let (began, running) =
        (Instant::now(), lake.start_sync(&database.url(), &["--copy-rate", "500", "--copy-connections", "2"]));
    let copied = || {
        Vec::from_iter(
            lake.status()["tables"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|table| table["copied_rows"].as_u64().unwrap()),
        )
    };
    let written = database.execute("SELECT pg_sleep(0.5); INSERT INTO c VALUES (0); SELECT pg_current_wal_lsn()");
    let freed = format!(
        "SELECT confirmed_flush_lsn >= '{}' FROM pg_replication_slots WHERE database = current_database()",
        written.trim()
    );
    wait_until("two tables are under way", || {
        database.execute(&freed) == "t" && copied().iter().filter(|rows| **rows > 0).count() == 2
    });
    let (rows, allowed) = (copied(), (began.elapsed() + Duration::from_secs(1)).as_secs() * 500);
    assert!(rows[2] == 0 && rows.iter().sum::<u64>() <= allowed, "{rows:?}");
    running.stop();
}
