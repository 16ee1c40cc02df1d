//! A database, a lake, and the pipeline file between them.

use super::{Database, Lake, Log, Outcome, PASSWORD};

pub struct Piped {
    pub database: Database,
    pub lake: Lake,
}

impl Piped {
    pub fn new(database: Database, sql: &str) -> Self {
        database.execute(sql);
        let mut lake = Lake::new();
        lake.environment.extend([("PGPASSWORD", PASSWORD.into()), ("MYSQL_PWD", PASSWORD.into())]);
        Self { database, lake }
    }

    /// `rest` follows the keys of the source, which take lines 1 to 6. In it `DB` stands for the lake's name of the
    /// database. Without a sink of its own, it writes the lake.
    pub fn define(&self, rest: &str) -> &Self {
        let (Database { name, server }, kind) =
            (&self.database, if self.database.is_postgres() { "postgres" } else { "mysql" });
        let source = format!(
            "source:\n  type: {kind}\n  hostname: 127.0.0.1\n  port: {}\n  username: {name}\n  database: {name}",
            server.port
        );
        let sink = if rest.contains("sink:") { "" } else { "sink: {type: paimon, catalog.properties.warehouse: lake}" };
        self.lake.write("p.yaml", &format!("{source}\n{}\n{sink}\n", rest.replace("DB", self.database.lake_name())));
        self
    }

    pub fn try_run(&self, flags: &[&str]) -> Outcome {
        self.lake.run(&[&["run", "p.yaml", "--once"], flags].concat())
    }

    #[track_caller]
    pub fn run(&self, flags: &[&str]) -> Log {
        self.lake.log_of(&[&["run", "p.yaml", "--once"], flags].concat())
    }

    /// Changes the source and catches up.
    #[track_caller]
    pub fn after(&self, sql: &str) -> Log {
        self.database.execute(sql);
        let log = self.run(&[]);
        println!("{log}");
        log
    }

    pub fn types(&self, table: &str) -> String {
        self.lake.types(&table.replace("DB", self.database.lake_name()))
    }

    /// All rows, in the order of their text.
    #[track_caller]
    pub fn rows(&self, table: &str) -> String {
        in_order(&self.lake.sql(&format!("SELECT * FROM {}", table.replace("DB", self.database.lake_name()))))
    }

    /// The answer of the source, spelled as [`Self::rows`] spells it.
    #[track_caller]
    pub fn source_rows(&self, query: &str) -> String {
        in_order(&self.database.execute(query).replace(['\t', '|'], ","))
    }
}

fn in_order(rows: &str) -> String {
    let mut rows = Vec::from_iter(rows.split_whitespace());
    rows.sort();
    rows.join(" ")
}
