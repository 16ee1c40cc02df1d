//! If a table needs to be copied again and again, inlet pauses between the copies. The table still ends equal to its
//! source.

use crate::support::{Database, Lake, Reader, Server, assert_mirrors, wait_until};

fn state(lake: &Lake, table: usize) -> String {
    lake.status()["tables"][table]["state"].as_str().unwrap_or_default().to_owned()
}

/// How often the server has been asked for the rows of `busy`.
fn copies(database: &Database) -> usize {
    let sql =
        "SELECT count(*) FROM mysql.general_log WHERE command_type = 'Execute' AND argument LIKE '%`busy` t FORCE%'";
    database.execute(sql).parse().unwrap()
}

#[test]
fn a_stream_of_logged_statements_costs_few_copies_also_across_reconnects() {
    let server = Server::mariadb(&["--general-log", "--log-output=TABLE"]);
    let (database, lake) = (Database::new(server), Lake::new());
    let user = &database.name;
    database.execute(&format!(
        "CREATE TABLE busy (id INT PRIMARY KEY, n INT); CREATE TABLE calm LIKE busy; INSERT INTO busy VALUES (1, 0);
         GRANT TRIGGER ON {user}.* TO {user};"
    ));
    let running = lake.start_sync(&database.url(), &[]);
    let mut statements = 0;
    let mut write_until_stale = || {
        wait_until("the table waits", || {
            statements += 1;
            database.execute("SET binlog_format = STATEMENT; UPDATE busy SET n = n + 1;");
            statements % 20 == 0 && state(&lake, 0) == "stale"
        });
        statements
    };
    write_until_stale();
    for id in 1..=5 {
        database.execute(&format!("KILL USER {user}; INSERT INTO calm VALUES ({id}, 0);"));
        write_until_stale();
        lake.wait_for(&format!("SELECT count(*) FROM {user}.calm"), &id.to_string());
    }
    let last = write_until_stale();
    // The first three copies start at once, and the pauses before the next five add up to 31 seconds. Without pauses
    // there would be one copy for each statement.
    assert!(copies(&database) <= 10, "{} copies for {last} statements", copies(&database));
    lake.wait_for(&format!("SELECT n FROM {user}.busy"), &last.to_string());
    running.stop();
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn once_and_recopy_bring_a_stale_table_up_to_date() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 0)");
    let rewrite_until_stale = || {
        let _load =
            database.start_workload(|_| "ALTER TABLE t ALTER n TYPE INT USING n + 1; SELECT pg_sleep(0.2);".into());
        wait_until("the table waits", || state(&lake, 0) == "stale");
    };
    let running = lake.start_sync(&database.url(), &[]);
    rewrite_until_stale();
    lake.run(&["recopy", &lake.warehouse, "public.t"]).assert_success();
    lake.wait_for("SELECT n FROM public.t", &database.execute("SELECT n FROM t"));
    rewrite_until_stale();
    running.stop();
    lake.sync(&database.url(), &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}
