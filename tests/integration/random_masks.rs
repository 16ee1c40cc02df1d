//! Random renames, swaps, copies, lost positions and edits of the file, after which no secret may be found anywhere.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::masks::{hash, keyed};
use crate::support::{
    Database, PipelineFixture, RunningInlet, Server, assert_no_secrets, catalog_url, fetch, find_secrets, seed,
    wait_until,
};

/// Three sets of rules, each of which hashes `ssn` and excludes `card` in a different way.
const RULES: [&str; 3] = [
    "transform: [{source-table: DB.people, projection: 'id, nick, HASH(ssn) AS ssn'}]",
    r"transform: [{source-table: DB.people, projection: '\*, HASH(ssn) AS ssn, CHAR_LENGTH(card) AS card'}]",
    "  columns.hash: people.ssn\n  columns.exclude: people.card",
];
/// Every fifth row becomes a dead letter.
const CHECK: &str = r"check: [{name: c, source-table: DB.\.*, condition: id % 5 <> 0, on-failure: dead-letter}]";

struct History {
    piped: PipelineFixture,
    rules: String,
    random: StdRng,
    running: Option<RunningInlet>,
    /// All that inlet has printed or served.
    output: String,
    table: String,
    /// The present names of `nick`, `ssn` and `card`.
    columns: [String; 3],
    /// A counter that makes names and keys unique.
    count: u32,
    /// Whether a column was renamed, and inlet may not have seen the new name yet. If a copy of the table has only that
    /// name, inlet cannot know that the column is hidden.
    has_unseen_name: bool,
}

impl History {
    fn new(database: Database, rules: &str, seed: u64) -> Self {
        let fixture = keyed(
            database,
            "CREATE TABLE people (id int PRIMARY KEY, nick varchar(30), ssn varchar(30), card varchar(30));
             CREATE TABLE beats (id int PRIMARY KEY);",
        );
        let (rules, random) = (format!("{rules}\n{CHECK}"), StdRng::seed_from_u64(seed));
        fixture.write_pipeline(&rules);
        let (table, columns) = ("people".into(), ["nick", "ssn", "card"].map(String::from));
        Self {
            piped: fixture,
            rules,
            random,
            running: None,
            output: String::new(),
            table,
            columns,
            count: 0,
            has_unseen_name: false,
        }
    }

    fn execute(&self, sql: &str) {
        println!("{sql}");
        self.piped.database.execute(sql);
    }

    fn next_number(&mut self) -> u32 {
        self.count += 1;
        self.count
    }

    fn write(&mut self) {
        let (n, table, [nick, ssn, card]) = (self.next_number(), &self.table, &self.columns);
        self.execute(&format!(
            "INSERT INTO {table} (id, {nick}, {ssn}, {card}) VALUES ({n}, 'VISIBLE', 'SECRET-{n}', 'SECRET-c{n}');
             UPDATE {table} SET {card} = 'SECRET-u{n}' WHERE id % 3 = 0;"
        ));
    }

    fn step(&mut self) {
        let (n, table) = (self.next_number(), self.table.clone());
        // inlet processes tables in the order of their names, so the new name may sort first or last.
        let fresh = format!("{}{n}", ["a", "z"].choose(&mut self.random).unwrap());
        match self.random.random_range(0..11) {
            0 => {
                self.execute(&format!("ALTER TABLE {table} RENAME TO {fresh}"));
                self.table = fresh;
            }
            1 | 2 => {
                let mut column = self.random.random_range(1..3);
                // After a swap, a hidden column can be named `nick`. One of the projections needs a column with that
                // name.
                if self.columns[column] == "nick" && self.rules.contains("nick") {
                    column = 2;
                }
                self.execute(&format!("ALTER TABLE {table} RENAME COLUMN {} TO c{n}", self.columns[column]));
                (self.columns[column], self.has_unseen_name) = (format!("c{n}"), true);
            }
            // If the projection names `nick`, the pipeline stops when an excluded column takes that name.
            3 if self.rules.contains("nick") && !self.columns.contains(&"ssn".to_owned()) => {}
            3 => {
                self.catch_up();
                let [nick, ssn, _] = &self.columns;
                let rename = |from: &str, to: &str| format!("ALTER TABLE {table} RENAME COLUMN {from} TO {to};");
                // MySQL logs each rename separately. If the projection names `nick`, the pipeline stops while no column
                // has that name, so both renames go into one statement.
                self.execute(&match !self.piped.database.is_postgres() && self.rules.contains("nick") {
                    true => format!("ALTER TABLE {table} RENAME COLUMN {nick} TO {ssn}, RENAME COLUMN {ssn} TO {nick}"),
                    false => [rename(nick, "spare"), rename(ssn, nick), rename("spare", ssn)].concat(),
                });
                self.columns.swap(0, 1);
                self.catch_up();
            }
            4 => self.swap_in_a_shadow(&fresh),
            5 => {
                self.execute(&format!(
                    "CREATE TABLE {fresh} AS SELECT id, {}, {} FROM {table}",
                    self.columns[1], self.columns[2]
                ));
                self.catch_up();
            }
            6 => {
                self.catch_up();
                let table = self.piped.database.lake_table(&table);
                self.piped.lake.run(&["recopy", "lake", &table]).assert_success();
            }
            7 => self.lose_position(),
            8 => self.run_with_other_rules(),
            _ if self.running.is_some() => self.stop(),
            _ => self.start(),
        }
        self.write();
    }

    fn swap_in_a_shadow(&mut self, old: &str) {
        if self.has_unseen_name {
            self.catch_up();
        }
        let (table, shadow) = (self.table.clone(), format!("shadow_{old}"));
        let like = if self.piped.database.is_postgres() {
            format!("(LIKE {table} INCLUDING ALL)")
        } else {
            format!("LIKE {table}")
        };
        self.execute(&format!("CREATE TABLE {shadow} {like}; INSERT INTO {shadow} SELECT * FROM {table};"));
        if self.random.random() {
            self.catch_up();
        }
        self.execute(&match self.piped.database.is_postgres() {
            true => {
                format!("BEGIN; ALTER TABLE {table} RENAME TO {old}; ALTER TABLE {shadow} RENAME TO {table}; COMMIT;")
            }
            false => format!("RENAME TABLE {table} TO {old}, {shadow} TO {table}"),
        });
        if self.random.random() {
            self.execute(&format!("DROP TABLE {old}"));
        }
    }

    fn lose_position(&mut self) {
        self.stop();
        self.write();
        let database = &self.piped.database;
        println!("-- the position is lost");
        if database.is_postgres() {
            let slots = "FROM pg_replication_slots WHERE database = current_database()";
            wait_until("the slot is free", || database.execute(&format!("SELECT count(*) {slots} AND active")) == "0");
            database.execute(&format!("SELECT pg_drop_replication_slot(slot_name) {slots}"));
        } else {
            database.purge_log();
        }
        if self.random.random() {
            self.run_with_other_rules();
        }
    }

    /// Runs once with different rules. inlet may refuse or accept them, but must not leak a secret in either case.
    fn run_with_other_rules(&mut self) {
        self.stop();
        let shadowing = self.rules.replace("transform: [", r"transform: [{source-table: DB.\.*, filter: id > 0}, ");
        let edits = [self.rules.replace("people", "poeple"), shadowing, CHECK.into(), String::new()];
        let rules = edits.choose(&mut self.random).unwrap();
        println!("-- a run with other rules: {rules}");
        let outcome = match rules.is_empty() {
            true => self.piped.lake.try_sync(&self.piped.database.url(), &[]),
            false => self.piped.write_pipeline(rules).try_run(&[]),
        };
        self.note(&outcome.stderr);
        self.piped.write_pipeline(&self.rules);
        // The edit may have been applied to a table that was waiting for its copy.
        let log = self.piped.try_run(&["--on-edit", "recopy"]).assert_success().stderr;
        self.note(&log);
    }

    fn start(&mut self) {
        println!("-- start");
        self.running =
            Some(self.piped.lake.start(&["run", "p.yaml", "--checkpoint-interval", "100ms", "--listen", "0"]));
    }

    fn stop(&mut self) {
        let Some(mut running) = self.running.take() else { return };
        let url = catalog_url(&running);
        running.assert_running();
        for path in ["", "status.json", "metrics"] {
            self.output += &fetch(&format!("{url}/{path}"), "").1;
        }
        println!("-- kill");
        self.note(&running.log().to_string());
    }

    fn catch_up(&mut self) {
        println!("-- catch up");
        let was_running = self.running.is_some();
        self.stop();
        let log = self.piped.try_run(&[]).assert_success().stderr;
        self.note(&log);
        self.has_unseen_name = false;
        if was_running {
            self.start();
            let beat = self.next_number() * 5 + 1;
            self.execute(&format!("INSERT INTO beats VALUES ({beat})"));
            let beats = self.piped.database.lake_table("beats");
            self.piped.lake.wait_for(&format!("SELECT max(id) FROM {beats}"), &beat.to_string());
        }
    }

    fn note(&mut self, log: &str) {
        println!("{log}");
        self.output += log;
    }

    fn assert_nothing_has_leaked(mut self) {
        self.catch_up();
        self.stop();
        let PipelineFixture { database, lake } = &self.piped;
        self.output += &lake.run(&["verify", "p.yaml"]).assert_success().stdout;
        self.output += &lake.run(&["status", "lake", "--json"]).assert_success().stdout;
        assert!(!self.output.contains("SECRET"), "{}", self.output);
        assert_no_secrets(&lake.warehouse, &["SECRET"]);

        // Check that the table is still mirrored, and that the search does find values that are not hidden.
        let rows = self.piped.rows(&database.lake_table(&self.table));
        let secrets = database.execute(&format!("SELECT {} FROM {} WHERE id % 5 <> 0", self.columns[1], self.table));
        assert!(secrets.lines().all(|secret| rows.contains(&hash(secret))), "{rows}");
        assert_ne!(lake.sql(&format!("SELECT count(*) FROM dead_letters.{}_checks", database.name)), "0");
        assert!(!find_secrets(&lake.warehouse, &["VISIBLE"]).is_empty());
    }
}

fn play(new_database: impl Fn() -> Database, rounds: usize, steps: u32) {
    let seed = seed();
    for (round, rules) in RULES.iter().cycle().take(rounds).enumerate() {
        println!("-- round {round}: {rules}");
        let mut history = History::new(new_database(), rules, seed.wrapping_add(round as u64));
        (0..5).for_each(|_| history.write());
        history.catch_up();
        (0..steps).for_each(|_| history.step());
        history.assert_nothing_has_leaked();
    }
}

/// Purging the log would disturb the tests on a shared server.
fn on_own_mysql(rounds: usize, steps: u32) {
    let server = Server::mysql(&[]);
    play(|| Database::new(server.clone()), rounds, steps);
}

#[test]
fn postgres_keeps_its_secrets() {
    play(Database::postgres, 3, 12);
}

#[test]
fn mysql_keeps_its_secrets() {
    on_own_mysql(3, 12);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn secrets_are_kept_under_many_seeds() {
    play(Database::postgres, 18, 25);
    on_own_mysql(18, 25);
}
