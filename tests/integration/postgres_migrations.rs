//! Migrations and writes never wait for inlet. The application's sessions fail on a long wait for a lock.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::postgres_event_trigger::install_guard;
use crate::support::{
    Database, Lake, PipelineFixture, Reader, Server, Session, assert_mirrors, assert_never_diverged, causes_recopy,
    seed, wait_until,
};

const ROWS: usize = 30_000;

/// Whether a copy has the table `t` locked.
fn is_being_copied(database: &Database) -> bool {
    let sql = "SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid)
               WHERE relation = 't'::regclass AND granted AND datname = current_database() AND query LIKE 'COPY%'";
    database.execute_as_admin(sql) != "0"
}

/// Runs each migration while the copy of `t` is stalled, because the test has stopped reading the sink's output. The
/// test reads some more output between migrations. Returns what the `values` sink has printed.
fn events_through(definition: &str, flags: &[&str], migrations: &[&str]) -> Vec<String> {
    let fill = format!("INSERT INTO t (id, pad) SELECT n, repeat('x', 2000) FROM generate_series(1, {ROWS}) n");
    let fixture = PipelineFixture::new(
        Database::postgres(),
        &format!("{definition}; ALTER TABLE t ALTER pad SET STORAGE PLAIN; {fill}"),
    );
    fixture.write_pipeline("sink: {type: values}");
    let mut run = fixture
        .lake
        .command(&[&["run", "p.yaml", "--once"], flags].concat())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let (mut lines, session) = (BufReader::new(run.stdout.take().unwrap()).lines(), Session::open(&fixture.database));
    let mut events = Vec::new();
    for migration in migrations {
        events.extend(lines.by_ref().take(2000).map(Result::unwrap));
        wait_until("the copy has the table locked", || is_being_copied(&fixture.database));
        session.execute(migration);
    }
    events.extend(lines.map(Result::unwrap));
    assert!(run.wait().unwrap().success());
    events
}

/// Returns the numbers in `id` since the last truncate, and how often the copy has started over.
fn copy_through(definition: &str, migrations: &[&str]) -> (Vec<usize>, usize) {
    let events = events_through(definition, &[], migrations);
    let copies = Vec::from_iter(events.split(|event| event.starts_with("Truncate")));
    let id = |event: &String| event.split_once("after=[")?.1.split_once(',')?.0.parse().ok();
    let mut ids = Vec::from_iter(copies.last().unwrap().iter().filter_map(id));
    ids.sort_unstable();
    (ids, copies.len() - 1)
}

const HARMLESS: [&str; 2] = ["ALTER TABLE t ALTER pad SET DEFAULT 'y'", "ALTER TABLE t ADD CHECK (id > 0)"];

#[test]
fn a_chunk_gives_way_and_carries_on_after_its_last_row() {
    let definition = "CREATE DOMAIN moment AS TIMESTAMPTZ; CREATE TABLE t (id INT, at moment DEFAULT now(),
        tag UUID DEFAULT gen_random_uuid(), pad TEXT, PRIMARY KEY (at, tag))";
    let (ids, restarts) = copy_through(definition, &[HARMLESS[0], "CREATE INDEX CONCURRENTLY ON t (id)"]);
    assert!(ids.into_iter().eq(1..=ROWS) && restarts == 0);
}

#[test]
fn a_copy_without_a_key_gives_way_and_carries_on_in_its_snapshot() {
    let (ids, restarts) =
        copy_through("CREATE TABLE t (id INT, pad TEXT); ALTER TABLE t REPLICA IDENTITY FULL", &HARMLESS);
    assert!(ids.into_iter().eq(1..=ROWS) && restarts == 0);
}

#[test]
fn a_new_partition_does_not_start_the_copy_of_a_polled_table_over() {
    let definition = "CREATE TABLE t (id INT, pad TEXT) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF t FOR VALUES FROM (1) TO (1000); CREATE TABLE high PARTITION OF t FOR VALUES FROM (1000) TO (99999)";
    let (ids, restarts) = copy_through(definition, &["CREATE TABLE lower PARTITION OF t FOR VALUES FROM (-9) TO (0)"]);
    assert!(ids.into_iter().eq(1..=ROWS) && restarts == 0);
}

#[test]
fn a_copy_without_a_key_starts_over_if_it_loses_its_rows_or_its_snapshot() {
    let definition =
        "CREATE TABLE t (id INT, pad TEXT); ALTER TABLE t REPLICA IDENTITY FULL; CREATE INDEX down ON t (id DESC)";
    for migration in ["CLUSTER t USING down", "CREATE INDEX CONCURRENTLY ON t (id)"] {
        let (ids, restarts) = copy_through(definition, &[migration]);
        assert!(ids.into_iter().eq(1..=ROWS) && restarts > 0, "{migration}");
    }
}

#[test]
fn a_hidden_column_that_takes_anothers_name_during_a_copy_is_not_read() {
    let definition =
        "CREATE TABLE t (id INT PRIMARY KEY, pad TEXT, nick TEXT DEFAULT 'shown', ssn TEXT DEFAULT 'SECRET')";
    let swap =
        "ALTER TABLE t RENAME ssn TO spare; ALTER TABLE t RENAME nick TO other; ALTER TABLE t RENAME spare TO nick";
    let events = events_through(definition, &["--exclude-columns", "ssn"], &[swap]);
    assert!(!events.iter().any(|event| event.contains("SECRET")));
    let last_copy = events.rsplit(|event| event.starts_with("Truncate")).next().unwrap();
    assert_eq!(last_copy.iter().filter(|event| event.contains("shown")).count(), ROWS);
}

/// The migration locks one partition, and then needs a lock on the parent table, which a query of inlet's has locked.
#[test]
fn a_query_that_waits_for_a_partition_lets_the_migration_finish() {
    let partitions = "PARTITION BY LIST (id); CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1); CREATE TABLE t2 PARTITION OF t DEFAULT";
    for (columns, query) in
        [("", "LIMIT 0"), (", PRIMARY KEY (id), g INT GENERATED ALWAYS AS (n + 1) STORED", "unnest")]
    {
        let (database, lake) = (Database::postgres(), Lake::new());
        causes_recopy(
            &lake,
            &database,
            &format!("CREATE TABLE t (id INT, n INT{columns}) {partitions}; INSERT INTO t VALUES (1, 1)"),
        );
        database.execute("UPDATE t SET n = 2");
        let migration = Session::open(&database);
        migration.execute("BEGIN; LOCK t2");
        let running = lake.start_sync(&database.url(), &[]);
        migration.wait_until_it_blocks(&database, query);
        migration.execute("ALTER TABLE t ADD CHECK (id > 0); COMMIT");
        lake.wait_for("SELECT n FROM public.t", "2");
        running.stop();
    }
}

#[test]
fn an_index_build_does_not_wait_for_the_creation_of_the_slot() {
    // On a shared server, the slot could be waiting for another test's transaction.
    let (database, lake) = (Database::new(Server::postgres(&["--wal_level=logical"])), Lake::new());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    let long = Session::open(&database);
    long.execute("BEGIN; SELECT pg_current_xact_id()");
    let running = lake.start_sync(&database.url(), &[]);
    long.wait_until_it_blocks(&database, "pg_create_logical_replication_slot");
    // The session's last query holds a snapshot until the next one, and the index build would wait for that too.
    long.execute("SELECT");
    Session::open(&database).execute("CREATE INDEX CONCURRENTLY ON t (id)");
    long.execute("COMMIT");
    lake.wait_for("SELECT * FROM public.t", "1");
    running.stop();
}

const PLAIN: [&str; 3] = ["keyed", "bag", "bare"];
const PARTITIONED: [&str; 2] = ["keyed_days", "days"];
/// In these statements, `#` is the table, and `?` is a unique number. A write follows each statement.
const PLAIN_MIGRATIONS: [&[&str]; 14] = [
    &["ALTER TABLE # DROP CONSTRAINT IF EXISTS #_pkey", "ALTER TABLE # ADD PRIMARY KEY (id)"],
    &["ALTER TABLE # DROP CONSTRAINT IF EXISTS #_pkey", "ALTER TABLE # ADD PRIMARY KEY (day, id)"],
    &["ALTER TABLE # DROP CONSTRAINT IF EXISTS #_pkey"],
    &["ALTER TABLE # REPLICA IDENTITY NOTHING", "ALTER TABLE # REPLICA IDENTITY FULL"],
    &["ALTER TABLE # REPLICA IDENTITY NOTHING", "ALTER TABLE # REPLICA IDENTITY DEFAULT"],
    &["ALTER TABLE # REPLICA IDENTITY FULL"],
    &["CREATE UNIQUE INDEX i? ON # (id)", "ALTER TABLE # REPLICA IDENTITY USING INDEX i?", "DROP INDEX i?"],
    &["ALTER TABLE # ADD c? INT DEFAULT ?"],
    &["ALTER TABLE # ADD c? INT", "ALTER TABLE # RENAME c? TO d?", "ALTER TABLE # DROP d?"],
    &["ALTER TABLE # ALTER n TYPE BIGINT USING n + 1"],
    &["ALTER TABLE # SET UNLOGGED", "ALTER TABLE # SET LOGGED"],
    &["ALTER TABLE # ALTER n SET DEFAULT ?"],
    &["CREATE INDEX CONCURRENTLY i? ON # (n)", "DROP INDEX CONCURRENTLY i?"],
    &["VACUUM FULL #"],
];
const PARTITION_MIGRATIONS: [&[&str]; 6] = [
    &[
        "CREATE TABLE p? PARTITION OF # FOR VALUES IN (?)",
        "INSERT INTO # (day) VALUES (?)",
        "ALTER TABLE p? REPLICA IDENTITY FULL",
    ],
    &["CREATE TABLE p? PARTITION OF # FOR VALUES IN (?)", "INSERT INTO # (day) VALUES (?)", "DROP TABLE p?"],
    &["ALTER TABLE #_0 REPLICA IDENTITY NOTHING", "ALTER TABLE #_0 REPLICA IDENTITY FULL"],
    &["ALTER TABLE # DROP CONSTRAINT IF EXISTS #_pkey", "ALTER TABLE # ADD PRIMARY KEY (day, id)"],
    &["ALTER TABLE # ADD c? INT"],
    &["TRUNCATE #_0", "INSERT INTO # (n) SELECT generate_series(1, 2000)"],
];

/// Each statement changes one row, so that the application's sessions cannot deadlock with each other.
fn write(table: &str, random: &mut StdRng) -> [String; 3] {
    let mut row = || format!("id = (SELECT id FROM {table} OFFSET {} LIMIT 1)", random.random_range(0..1000));
    [
        format!("INSERT INTO {table} (n) VALUES (0)"),
        format!("UPDATE {table} SET n = n + 1 WHERE {}", row()),
        format!("DELETE FROM {table} WHERE {}", row()),
    ]
}

fn migrate(session: &Session, number: u32, random: &mut StdRng) {
    let (table, statements) = match random.random_bool(0.7) {
        true => (PLAIN.choose(random).unwrap(), PLAIN_MIGRATIONS.choose(random).unwrap()),
        false => (PARTITIONED.choose(random).unwrap(), PARTITION_MIGRATIONS.choose(random).unwrap()),
    };
    let may_be_atomic = !statements[0].contains("CONCURRENTLY") && !statements[0].contains("VACUUM");
    let is_atomic = random.random_bool(0.5) && may_be_atomic;
    session.execute(if is_atomic { "BEGIN" } else { "" });
    for statement in *statements {
        let statement = statement.replace('#', table).replace('?', &number.to_string());
        println!("{statement}");
        session.execute(&statement);
        write(table, random).iter().for_each(|write| session.execute(write));
    }
    session.execute(if is_atomic { "COMMIT" } else { "" });
    session.execute(&format!("SELECT pg_sleep({})", random.random_range(0.0..0.4)));
}

fn random_migrations(count: u32) {
    let (database, lake, seed) = (Database::postgres(), Lake::new(), seed());
    let columns = "(id SERIAL, day INT NOT NULL DEFAULT 0, n INT)";
    let partitioned = |table| {
        format!(
            "CREATE TABLE {table} {columns} PARTITION BY LIST (day); CREATE TABLE {table}_0 PARTITION OF {table} FOR VALUES IN (0);"
        )
    };
    database.execute(&String::from_iter(PLAIN.map(|table| format!("CREATE TABLE {table} {columns};"))));
    database.execute(&String::from_iter(PARTITIONED.map(partitioned)));
    database.execute(
        "ALTER TABLE keyed ADD PRIMARY KEY (id); ALTER TABLE keyed_days ADD PRIMARY KEY (day, id);
         ALTER TABLE bag REPLICA IDENTITY FULL; ALTER TABLE days_0 REPLICA IDENTITY FULL;",
    );
    let tables = [&PLAIN[..], &PARTITIONED].concat();
    for table in &tables {
        database.execute(&format!("INSERT INTO {table} (n) SELECT generate_series(1, 10000)"));
    }
    install_guard(&database, &lake);
    // The rate limit makes the copies take a long time.
    let mut running = lake.start_sync(&database.url(), &["--copy-rate", "10000", "--copy-connections", "5"]);
    wait_until("the first checkpoint", || lake.status()["position"].is_string());
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (session, mut random) = (Session::open(&database), StdRng::seed_from_u64(!seed));
            while !is_done.load(Ordering::Relaxed) {
                write(tables.choose(&mut random).unwrap(), &mut random).iter().for_each(|write| session.execute(write));
                session.execute("SELECT pg_sleep(0.01)");
            }
        });
        let migrations = scope.spawn(|| {
            let (session, mut random) = (Session::open(&database), StdRng::seed_from_u64(seed));
            (1..=count).for_each(|number| migrate(&session, number, &mut random));
        });
        let outcome = migrations.join();
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    running.assert_running();
    assert_never_diverged(&running.stop());
    assert_never_diverged(&lake.sync(&database.url(), &[]));
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn random_migrations_under_writes_never_fail_or_wait_and_the_lake_ends_equal() {
    random_migrations(60);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn many_random_migrations_under_writes_never_fail_or_wait() {
    random_migrations(600);
}
