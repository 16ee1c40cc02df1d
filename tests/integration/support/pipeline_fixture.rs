//! A database, a lake, and the pipeline file between them.

use super::{Database, Lake, Log, Outcome, PASSWORD};

pub struct PipelineFixture {
    pub database: Database,
    pub lake: Lake,
}

impl PipelineFixture {
    pub fn new(database: Database, sql: &str) -> Self {
        database.execute(sql);
        let mut lake = Lake::new();
        lake.environment.extend([("PGPASSWORD", PASSWORD.into()), ("MYSQL_PWD", PASSWORD.into())]);
        Self { database, lake }
    }

    /// Writes the pipeline file `p.yaml`. The source's keys take lines 1 to 6, and `rest` follows them. In `rest`, `DB`
    /// stands for the database's name in the lake. If `rest` has no sink, the pipeline writes to the lake.
    pub fn write_pipeline(&self, rest: &str) -> &Self {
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
        self.lake.run_for_log(&[&["run", "p.yaml", "--once"], flags].concat())
    }

    /// Runs `sql` on the source, and then runs the pipeline until it has caught up.
    #[track_caller]
    pub fn execute_and_run(&self, sql: &str) -> Log {
        self.database.execute(sql);
        let log = self.run(&[]);
        println!("{log}");
        log
    }

    pub fn column_types(&self, table: &str) -> String {
        self.lake.column_types(&table.replace("DB", self.database.lake_name()))
    }

    /// Returns all rows of a lake table as CSV, sorted as text and joined by spaces.
    #[track_caller]
    pub fn rows(&self, table: &str) -> String {
        sorted_rows(&self.lake.sql(&format!("SELECT * FROM {}", table.replace("DB", self.database.lake_name()))))
    }

    /// Runs a query on the source, and formats the result as [`Self::source_rows`] does.
    #[track_caller]
    pub fn source_rows(&self, query: &str) -> String {
        sorted_rows(&self.database.execute(query).replace(['\t', '|'], ","))
    }
}

fn sorted_rows(rows: &str) -> String {
    let mut rows = Vec::from_iter(rows.split_whitespace());
    rows.sort();
    rows.join(" ")
}
