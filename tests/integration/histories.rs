//! Random DML and DDL, while inlet runs, is killed, and catches up on backlogs. The lake must end equal.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::{Database, Lake, Reader, assert_mirrors, seed};

struct Table {
    name: String,
    /// Numeric columns besides `id` and `body`.
    columns: Vec<String>,
}

struct History {
    postgres: bool,
    random: StdRng,
    tables: Vec<Table>,
    names: u32,
}

impl History {
    /// Small, so that dropped names come back.
    fn unused(&mut self, prefix: &str, taken: &[String]) -> String {
        self.names += 1;
        (0..)
            .map(|step| format!("{prefix}{}", (self.names + step) % (taken.len() as u32 + 2)))
            .find(|name| !taken.contains(name))
            .unwrap()
    }

    fn new_table_name(&mut self) -> String {
        self.unused("t", &Vec::from_iter(self.tables.iter().map(|table| table.name.clone())))
    }

    fn create(&mut self) -> String {
        let name = self.new_table_name();
        self.tables.push(Table { name: name.clone(), columns: vec!["c0".into()] });
        let storage = if self.postgres { " STORAGE EXTERNAL" } else { "" };
        format!("CREATE TABLE {name} (id INT PRIMARY KEY, body TEXT{storage}, c0 INT);")
    }

    fn change_rows(&mut self) -> String {
        let table = &self.tables[self.random.random_range(0..self.tables.len())];
        let (name, column) = (&table.name, &table.columns[self.random.random_range(0..table.columns.len())]);
        let [id, other, value] = [(); 3].map(|()| self.random.random_range(0..40));
        let body = format!("REPEAT('{value}-', {})", if value % 2 == 0 { 1500 } else { 2 });
        match self.random.random_range(0..10) {
            0..5 => format!(
                "DELETE FROM {name} WHERE id = {id}; INSERT INTO {name} (id, body, {column}) VALUES ({id}, {body}, {value});"
            ),
            5..7 => format!("UPDATE {name} SET {column} = {value} WHERE id % 5 = {id} % 5;"),
            7 => format!("DELETE FROM {name} WHERE id = {other}; UPDATE {name} SET id = {other} WHERE id = {id};"),
            8 => format!("UPDATE {name} SET body = {body} WHERE id = {id};"),
            _ => format!("DELETE FROM {name} WHERE id BETWEEN {id} AND {id} + 2;"),
        }
    }

    fn change_schema(&mut self) -> String {
        let (index, count) = (self.random.random_range(0..self.tables.len()), self.tables.len());
        let (fresh_table, fresh) = (self.new_table_name(), self.unused("c", &self.tables[index].columns.clone()));
        let Table { name, columns } = &mut self.tables[index];
        let nth = self.random.random_range(0..columns.len());
        let kind = ["INT", "BIGINT", "SMALLINT", "DECIMAL(9,2)"][self.random.random_range(0..4)];
        match self.random.random_range(0..12) {
            choice @ 0..4 => {
                columns.push(fresh.clone());
                format!("ALTER TABLE {name} ADD {fresh} {kind} {};", if choice == 0 { "DEFAULT 7" } else { "" })
            }
            4 if columns.len() > 1 => format!("ALTER TABLE {name} DROP COLUMN {};", columns.remove(nth)),
            5 => format!(
                "ALTER TABLE {name} RENAME COLUMN {} TO {fresh};",
                std::mem::replace(&mut columns[nth], fresh.clone())
            ),
            6 if self.postgres => format!("ALTER TABLE {name} ALTER {0} TYPE {kind} USING {0} + 1;", columns[nth]),
            6 => format!("ALTER TABLE {name} MODIFY {} {kind} FIRST;", columns[nth]),
            7 => format!("TRUNCATE TABLE {name};"),
            8 => format!("ALTER TABLE {} RENAME TO {fresh_table};", std::mem::replace(name, fresh_table.clone())),
            9 => format!("{} {name};", if self.postgres { "VACUUM FULL" } else { "OPTIMIZE TABLE" }),
            _ if count > 2 => format!("DROP TABLE {};", self.tables.remove(index).name),
            _ => self.create(),
        }
    }

    fn step(&mut self) -> String {
        if self.random.random_bool(0.12) {
            return self.change_schema();
        }
        let changes: String = (0..self.random.random_range(1..8)).map(|_| self.change_rows()).collect();
        format!("BEGIN; {changes} {};", if self.random.random_bool(0.1) { "ROLLBACK" } else { "COMMIT" })
    }
}

fn ends_equal(database: Database) {
    let mut history = History {
        postgres: database.is_postgres(),
        random: StdRng::seed_from_u64(seed()),
        tables: Vec::new(),
        names: 0,
    };
    database.execute(&[history.create(), history.create()].concat());
    let mut lake = Lake::new();
    let file = lake.pipeline_file(&database, &["scan.incremental.snapshot.chunk.size: 4"]);
    let run = ["run", file, "--checkpoint-interval", "50ms", "--set", "num-sorted-run.compaction-trigger=2"];
    for round in 1..=6 {
        let mut running = history.random.random_bool(0.7).then(|| lake.start(&run));
        for _ in 0..12 {
            let sql = [history.step(), history.step()].concat();
            println!("{sql}");
            database.execute(&sql);
            std::thread::sleep(std::time::Duration::from_millis(if running.is_some() { 60 } else { 0 }));
        }
        running.iter_mut().for_each(|running| running.assert_running());
        drop(running);
        if round % 2 == 0 {
            println!("{}", lake.sync(&database.url(), &[]));
            assert_mirrors(
                &lake,
                &database,
                if round < 6 { &[Reader::Inlet] } else { &[Reader::Python, Reader::Rust] },
            );
        }
    }
}

#[test]
fn postgres() {
    ends_equal(Database::postgres());
}

#[test]
fn mysql() {
    ends_equal(Database::mysql());
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn more_seeds_on_postgres() {
    (0..16).for_each(|_| ends_equal(Database::postgres()));
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn more_seeds_on_mysql() {
    (0..8).for_each(|_| [Database::mysql(), Database::mysql_with_gtids()].into_iter().for_each(ends_equal));
}
