//! Random DML and DDL, while inlet runs, is killed, and catches up on backlogs. The lake must end equal.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::support::ViewReader::{DeltaLake, DuckDelta, DuckIceberg, PyIceberg};
use crate::support::{Database, Lake, Reader, as_readers, assert_mirrors, assert_never_diverged, seed};

/// There are few names, so that dropped names are reused. The server rejects the statements that make no sense.
const TABLES: [&str; 4] = ["t0", "t1", "t2", "t3"];
const COLUMNS: [&str; 4] = ["c0", "c1", "c2", "c3"];
const TYPES: [&str; 6] = ["INT", "BIGINT", "SMALLINT", "DECIMAL(9,2)", "VARCHAR(9)", "VARCHAR(20)"];

const ROW_CHANGES: &[&str] = &[
    "INSERT INTO {t} (id, body, up) VALUES ({n}, {body}, {n}), ({n}, {body}, NULL);",
    "INSERT INTO {t} (id, body) VALUES ({n}, {body});",
    "INSERT INTO {t} (id, up) SELECT id, id FROM {t} WHERE id % 5 = {n} % 5 AND id NOT IN (SELECT id FROM {same}) LIMIT 4;",
    "INSERT INTO {t} (id, {c}) VALUES ({n}, {n});",
    "INSERT INTO {t} (id) VALUES ({n}), ({n}), ({n});",
    "UPDATE {t} SET {c} = {n} WHERE id % 3 = {n} % 3;",
    "UPDATE {t} SET up = {n} WHERE id % 7 = {n} % 7;",
    "UPDATE {t} SET id = {n} WHERE id = {n};",
    "UPDATE {t} SET id = id + 20 WHERE id = {n};",
    "UPDATE {t} SET body = {body} WHERE id = {n};",
    "DELETE FROM {t} WHERE id IN ({n}, {n});",
];
const SCHEMA_CHANGES: &[&str] = &[
    "ALTER TABLE {t} ADD {c} {type};",
    "ALTER TABLE {t} ADD {c} {type} DEFAULT '{n}';",
    "ALTER TABLE {t} ADD {c} {type} NOT NULL DEFAULT 7, DROP COLUMN {c};",
    "ALTER TABLE {t} DROP COLUMN {c};",
    "ALTER TABLE {t} RENAME COLUMN {c} TO {c};",
    "ALTER TABLE {t} ALTER {c} SET DEFAULT '{n}';",
    "ALTER TABLE {t} ADD PRIMARY KEY (id);",
    "ALTER TABLE {t} RENAME TO {t};",
    "TRUNCATE TABLE {t};",
    "DROP TABLE {t};",
    "{create}",
    "{create}",
];
const POSTGRES_CHANGES: &[&str] = &[
    "ALTER TABLE {t} ALTER {c} TYPE {type};",
    "ALTER TABLE {t} ALTER {c} TYPE INT USING {n};",
    "ALTER TABLE {t} ADD {c} INT GENERATED ALWAYS AS (length(body) + id) STORED;",
    "ALTER TABLE {t} REPLICA IDENTITY FULL, DROP CONSTRAINT {same}_pkey;",
    "VACUUM FULL {t};",
    "BEGIN; ALTER TABLE {t} ADD {c} INT DEFAULT 2; UPDATE {same} SET up = 1 WHERE id < 9; ALTER TABLE {same} DROP {c}; COMMIT;",
    "BEGIN; CREATE TABLE {t}_high PARTITION OF {same} FOR VALUES FROM (15) TO (MAXVALUE); ALTER TABLE {same}_high REPLICA IDENTITY FULL; COMMIT;",
    "ALTER TABLE {t} DETACH PARTITION {same}_high;",
    "ALTER TABLE {t} ATTACH PARTITION {same}_high FOR VALUES FROM (15) TO (MAXVALUE);",
    "DROP TABLE {t}_high;",
];
const POSTGRES_TABLES: &[&str] = &[
    "CREATE TABLE {t} (id INT PRIMARY KEY, {columns}); {toast}",
    "CREATE TABLE {t} (id INT PRIMARY KEY, {columns}, g TEXT GENERATED ALWAYS AS (left(body, 3) || up::text) STORED); {toast}",
    "BEGIN; CREATE TABLE {t} (id INT, {columns}); ALTER TABLE {same} REPLICA IDENTITY FULL; {toast} COMMIT;",
    "BEGIN; CREATE TABLE {t} (id INT NOT NULL UNIQUE, {columns}); ALTER TABLE {same} REPLICA IDENTITY USING INDEX {same}_id_key; {toast} COMMIT;",
    "CREATE TABLE {t} (id INT PRIMARY KEY, {columns}) PARTITION BY RANGE (id); {toast}
     CREATE TABLE {same}_low PARTITION OF {same} FOR VALUES FROM (MINVALUE) TO (15); ALTER TABLE {same}_low REPLICA IDENTITY FULL;",
];
const MYSQL_CHANGES: &[&str] = &[
    "ALTER TABLE {t} MODIFY {c} {type} FIRST;",
    "ALTER TABLE {t} CHANGE {c} {c} {type} DEFAULT '1' AFTER id, ADD {c} {type} NOT NULL AFTER body;",
    "ALTER TABLE {t} ADD {c} INT AS (id + 1);",
    "ALTER TABLE {t} MODIFY id BIGINT NOT NULL;",
    "ALTER TABLE {t} DROP PRIMARY KEY;",
    "SET foreign_key_checks = 0; ALTER TABLE {t} ADD FOREIGN KEY (up) REFERENCES {t} (id) {actions}; SET foreign_key_checks = 1;",
    "RENAME TABLE {t} TO spare, {t} TO {same}, spare TO {t};",
    "OPTIMIZE TABLE {t};",
];
const MYSQL_TABLES: &[&str] = &[
    "CREATE TABLE {t} (id INT PRIMARY KEY, {columns});",
    "CREATE TABLE {t} (id INT, {columns});",
    "CREATE TABLE {t} (id INT NOT NULL UNIQUE, {columns});",
    "CREATE TABLE {t} (id INT PRIMARY KEY, {columns}, FOREIGN KEY (up) REFERENCES {t} (id) {actions});",
    "CREATE TABLE {t} (id INT PRIMARY KEY, {columns}, FOREIGN KEY (id) REFERENCES {t} (id) ON DELETE CASCADE ON UPDATE CASCADE);",
    "CREATE TABLE {t} (id INT, {columns}, FOREIGN KEY (up) REFERENCES {t} (id) {actions});",
];
const ACTIONS: &[&str] =
    &["ON DELETE CASCADE ON UPDATE CASCADE", "ON DELETE SET NULL ON UPDATE SET NULL", "ON DELETE CASCADE"];
const TRANSACTIONS: &[&str] = &[
    "{rows} {rows} {rows}",
    "{rows} {rows} {rows} {rows}",
    "BEGIN; {rows} {rows} COMMIT;",
    "BEGIN; {rows} SAVEPOINT s; {rows} ROLLBACK TO SAVEPOINT s; {rows} COMMIT;",
    "BEGIN; {rows} ROLLBACK;",
];
const MYSQL_TRANSACTIONS: &[&str] = &[
    "SET binlog_row_image = MINIMAL; {rows} {rows} {rows} SET binlog_row_image = FULL;",
    "SET binlog_row_image = NOBLOB; {rows} {rows} SET binlog_row_image = FULL;",
    "XA START '{xid}'; {rows} {rows} XA END '{xid}'; XA PREPARE '{xid}'; XA COMMIT '{xid}';",
    "XA START '{xid}'; {rows} XA END '{xid}'; XA PREPARE '{xid}'; XA ROLLBACK '{xid}';",
];

struct History<'a> {
    database: &'a Database,
    random: StdRng,
    /// The first table that the current statement has named. `{same}` stands for this table.
    table: Option<&'static str>,
}

impl History<'_> {
    fn pick(&mut self, lists: &[&[&'static str]]) -> &'static str {
        lists.concat().choose(&mut self.random).unwrap()
    }

    /// Fills in each `{…}` of a template.
    fn fill(&mut self, template: &str) -> String {
        let mut parts = template.split(['{', '}']);
        let mut sql = parts.next().unwrap().to_owned();
        while let Some((name, text)) = parts.next().zip(parts.next()) {
            sql = sql + &self.choose(name) + text;
        }
        sql
    }

    fn choose(&mut self, name: &str) -> String {
        let postgres = self.database.is_postgres();
        if matches!(name, "rows" | "schema" | "create") {
            self.table = None;
        }
        let template = match name {
            "n" => return self.random.random_range(0..24).to_string(),
            "xid" => return self.database.name.clone(),
            "t" => {
                let table = self.pick(&[&TABLES]);
                self.table.get_or_insert(table);
                table
            }
            "same" => self.table.unwrap(),
            "c" => self.pick(&[&COLUMNS]),
            "type" => self.pick(&[&TYPES]),
            "actions" => self.pick(&[ACTIONS]),
            "body" => self.pick(&[&["REPEAT('{n}-', 1500)", "'{n}'"]]),
            "columns" => "body TEXT, up INT, c0 INT, c1 VARCHAR(9) DEFAULT '5'",
            "toast" => "ALTER TABLE {same} ALTER body SET STORAGE EXTERNAL;",
            "rows" => self.pick(&[ROW_CHANGES]),
            "create" => self.pick(&[if postgres { POSTGRES_TABLES } else { MYSQL_TABLES }]),
            "schema" => self.pick(&[SCHEMA_CHANGES, if postgres { POSTGRES_CHANGES } else { MYSQL_CHANGES }]),
            "step" if self.random.random_bool(0.15) => "{schema}",
            "step" => self.pick(&[TRANSACTIONS, if postgres { &[] } else { MYSQL_TRANSACTIONS }]),
            _ => panic!("{name}"),
        };
        self.fill(template)
    }

    fn run(&mut self, template: &str) {
        let sql = self.fill(template);
        println!("{sql}");
        self.database.execute_ignoring_errors(&sql.replace("; ", ";\n"));
    }
}

fn ends_equal(database: Database, flags: &[&str], last_readers: &[Reader]) {
    let mut history = History { database: &database, random: StdRng::seed_from_u64(seed()), table: None };
    history.run(&("{create} ".repeat(12) + &"{rows} ".repeat(60)));
    let mut lake = Lake::new();
    let file = lake.pipeline_file(&database, &["scan.incremental.snapshot.chunk.size: 4"]);
    let run = ["run", file, "--checkpoint-interval", "50ms", "--set", "num-sorted-run.compaction-trigger=2"];
    for round in 1..=6 {
        let mut running = history.random.random_bool(0.6).then(|| lake.start(&[&run, flags].concat()));
        for _ in 0..6 {
            history.run("{step} {step} {step} {step}");
            std::thread::sleep(Duration::from_millis(if running.is_some() { 60 } else { 0 }));
        }
        if let Some(running) = &mut running {
            running.assert_running();
            assert_never_diverged(&running.log());
        }
        drop(running);
        if round % 2 == 0 {
            let log = lake.sync(&database.url(), flags);
            println!("{log}");
            assert_never_diverged(&log);
            assert_mirrors(&lake, &database, if round < 6 { &[Reader::Inlet] } else { last_readers });
        }
    }
    if database.is_postgres() {
        database.execute("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database() AND NOT active");
    }
}

#[test]
fn postgres() {
    ends_equal(Database::postgres(), &[], &[Reader::Python, Reader::Rust]);
}

#[test]
fn mysql() {
    ends_equal(Database::mysql(), &[], &[Reader::Python, Reader::Rust]);
}

#[test]
fn mariadb() {
    ends_equal(Database::mariadb(), &[], &[Reader::Python, Reader::Rust]);
}

fn seed_count() -> usize {
    std::env::var("INLET_TEST_SEEDS").map_or(50, |count| count.parse().unwrap())
}

fn many_seeds(database: fn() -> Database) {
    (0..seed_count()).for_each(|nth| {
        ends_equal(database(), &[], &[[Reader::Rust, Reader::Inlet, Reader::Python, Reader::Inlet][nth % 4]])
    });
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn many_seeds_on_postgres() {
    many_seeds(Database::postgres);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn many_seeds_on_mysql() {
    many_seeds(Database::mysql);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn many_seeds_on_mysql_with_gtids() {
    many_seeds(Database::mysql_with_gtids);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn many_seeds_on_mariadb() {
    many_seeds(Database::mariadb);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn many_seeds_with_views() {
    for nth in 0..seed_count() {
        let (views, view_readers) = match nth % 4 {
            0 | 1 => ("--views=iceberg,delta", [DuckIceberg, DuckDelta, DeltaLake].as_slice()),
            _ => ("--views=iceberg", [DuckIceberg, PyIceberg].as_slice()),
        };
        let version = format!("--set=metadata.iceberg.format-version={}", 2 + nth / 4 % 2);
        let flags = [views, &version, "--set=snapshot.num-retained.max=4"];
        ends_equal([Database::postgres, Database::mysql][nth % 2](), &flags, &as_readers(view_readers));
    }
}
