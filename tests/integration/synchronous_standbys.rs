//! inlet is never a synchronous standby of Postgres, whatever `synchronous_standby_names` says.

use std::io::Write;
use std::process::{Child, Command, Stdio};

use crate::support::{Database, Lake, Reader, Server, assert_mirrors, output_of, tool_path, wait_until};

/// Only sessions with `synchronous_commit = on` wait for a standby. That is the default for inlet's user alone.
fn database_with(standby_names: &str) -> Database {
    let database =
        Database::new(Server::postgres(&["--wal_level=logical", "--synchronous_commit=local"])).with_one_row();
    database.execute_as_admin(&format!("ALTER ROLE {} SET synchronous_commit = on", database.name));
    set_standby_names(&database, standby_names);
    database
}

fn set_standby_names(database: &Database, names: &str) {
    database
        .execute_as_admin(&format!("ALTER SYSTEM SET synchronous_standby_names = '{names}';\nSELECT pg_reload_conf()"));
    wait_until("the setting holds", || database.execute_as_admin("SHOW synchronous_standby_names") == names);
}

/// A process that is killed when this is dropped.
struct Client(Child);

impl Drop for Client {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

fn commit_synchronously(database: &Database, id: usize) -> Client {
    let mut client = database.server.client(Some(&database.name)).stdin(Stdio::piped()).spawn().unwrap();
    writeln!(client.stdin.take().unwrap(), "SET synchronous_commit = on; INSERT INTO aside VALUES ({id});").unwrap();
    Client(client)
}

fn waiting_commits(database: &Database) -> usize {
    database.execute_as_admin("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'").parse().unwrap()
}

/// Waits until the slot has passed all that is logged by now.
fn await_slot(database: &Database) {
    let end = database.execute("SELECT pg_current_wal_flush_lsn()");
    wait_until("the slot moves on", || {
        let states =
            "SELECT count(*) FROM pg_stat_replication WHERE application_name = 'inlet' AND sync_state <> 'async'";
        assert_eq!(database.execute_as_admin(states), "0");
        database.execute(&format!("SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots")) == "t"
    });
}

#[test]
fn a_commit_counts_as_replicated_only_once_a_real_standby_has_it() {
    let (database, lake) = (database_with("*"), Lake::new());
    // The waiting commits go to an excluded table. inlet may wait for a commit in a mirrored table to become visible,
    // and would then not advance past it.
    database.execute("CREATE TABLE aside (id INT)");
    let running = lake.start_sync(&database.url(), &["--exclude", "aside"]);
    lake.wait_for("SELECT * FROM public.t", "1");
    let mut commits = Vec::new();
    for names in ["*", "ANY 1 (*)", "FIRST 1 (Inlet, standby)"] {
        set_standby_names(&database, names);
        commits.push(commit_synchronously(&database, commits.len() + 2));
        wait_until("the commit waits", || waiting_commits(&database) == commits.len());
        await_slot(&database);
        assert_eq!(waiting_commits(&database), commits.len());
    }

    // Even while inlet is paused and is listed first, the real standby acknowledges the commits.
    let mut access = std::fs::File::options().append(true).open(database.server.file("data/pg_hba.conf")).unwrap();
    writeln!(access, "host replication admin 127.0.0.1/32 trust").unwrap();
    database.execute_as_admin("SELECT pg_reload_conf()");
    running.signal("STOP");
    let address = format!("host=127.0.0.1 port={} user=admin application_name=standby", database.server.port);
    let mut receiver = Command::new(tool_path("postgres/bin/pg_receivewal"));
    let _standby =
        Client(receiver.args(["--synchronous", "-d", &address, "-D"]).arg(lake.folder.path()).spawn().unwrap());
    commits.push(commit_synchronously(&database, 9));
    for commit in &mut commits {
        wait_until("the commit returns", || commit.0.try_wait().unwrap().is_some());
    }
    running.signal("CONT");
    database.execute("SET synchronous_commit = on; INSERT INTO t VALUES (2)");
    lake.wait_for("SELECT count(*) FROM public.t", "2");
    assert!(!running.stop().repeated_work());
}

#[test]
fn no_change_is_lost_or_doubled_while_the_setting_comes_and_goes() {
    let (database, lake) = (database_with(""), Lake::new());
    database.execute("CREATE TABLE bag (n INT); ALTER TABLE bag REPLICA IDENTITY FULL;");
    let running = lake.start_sync(&database.url(), &[]);
    lake.wait_for("SELECT * FROM public.t", "1");
    let load = database.start_workload(|round| {
        format!("INSERT INTO bag SELECT {round} FROM generate_series(1, 20); SELECT pg_sleep(0.02);")
    });
    for names in ["*", "*", "", "inlet"] {
        set_standby_names(&database, names);
        let end = database.execute("SELECT pg_current_wal_flush_lsn()");
        let has_passed = format!("SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots");
        wait_until("the slot moves on", || database.execute(&has_passed) == "t");
    }
    drop(load);
    assert!(!running.stop().repeated_work());
    assert!(!lake.sync(&database.url(), &[]).repeated_work());
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
    let slot = database.execute("SELECT confirmed_flush_lsn FROM pg_replication_slots");
    assert_eq!(slot, lake.status()["position"].as_str().unwrap());
    lake.tear_down(&database.url(), &[]).assert_success();
    assert_eq!(database.replication_object_counts(), [0, 0, 0]);
}

#[test]
fn the_server_shuts_down_without_waiting_for_a_checkpoint() {
    let (database, lake) = (database_with("*"), Lake::new());
    let _running = lake.start(&["sync", &database.url(), &lake.warehouse, "--checkpoint-interval=1h"]);
    lake.wait_for("SELECT * FROM public.t", "1");
    database.execute("INSERT INTO t VALUES (2)");
    let lock_file = database.server.file("data/postmaster.pid");
    let postmaster = std::fs::read_to_string(&lock_file).unwrap().lines().next().unwrap().to_owned();
    output_of(Command::new("sh").args(["-c", &format!("kill -INT {postmaster}")]), "");
    wait_until("the server has shut down", || !lock_file.exists());
}
