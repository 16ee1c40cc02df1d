//! Helpers for the slots, publications and event triggers that pipelines create in Postgres, and for the commands that
//! `check` prints to remove them.

use super::{Database, Lake, Outcome, PASSWORD};

impl Database {
    /// Creates the table `t` with one row, whose id is 1.
    pub fn with_one_row(self) -> Self {
        self.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);");
        self
    }

    /// Each slot's name and position, in the order of the names.
    pub fn slots(&self) -> Vec<String> {
        let sql = "SELECT slot_name, confirmed_flush_lsn FROM pg_replication_slots
                   WHERE database = current_database() ORDER BY 1";
        self.execute(sql).lines().map(String::from).collect()
    }

    pub fn slot_names(&self) -> Vec<String> {
        self.slots().iter().map(|slot| slot.split('|').next().unwrap().to_owned()).collect()
    }

    /// The numbers of slots, publications and event triggers.
    pub fn replication_object_counts(&self) -> [usize; 3] {
        let count = |catalog| self.execute(&format!("SELECT count(*) FROM {catalog}")).parse().unwrap();
        [self.slots().len(), count("pg_publication"), count("pg_event_trigger")]
    }
}

impl Lake {
    pub fn check(&self, source: &str, flags: &[&str]) -> Outcome {
        self.run(&[&["check", source, &self.warehouse], flags].concat())
    }

    pub fn tear_down(&self, source: &str, flags: &[&str]) -> Outcome {
        self.run(&[&["teardown", source, &self.warehouse], flags].concat())
    }

    /// Runs the `inlet` command that `report` suggests as the remedy for the finding that contains the text `finding`.
    #[track_caller]
    pub fn apply_remedy(&self, report: &str, finding: &str) {
        let remedy = report.split_once(finding).unwrap_or_else(|| panic!("{finding} in {report}")).1;
        let command = remedy.split_once("`inlet ").unwrap().1.split_once('`').unwrap().0;
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &format!("\"$0\" {command}"), env!("CARGO_BIN_EXE_inlet")]).env("PGPASSWORD", PASSWORD);
        Outcome::from_command(shell.current_dir(&self.folder), "").assert_success();
    }

    /// Makes a pipeline look as if version 0.1.0 had created it. This removes what later versions store about it, both
    /// in the warehouse and in the source.
    pub fn strip_to_first_release(&self, database: &Database) {
        let journal = std::path::Path::new(&self.warehouse).join("_inlet").join(&database.name);
        for entry in std::fs::read_dir(&journal).unwrap().map(Result::unwrap) {
            let name = entry.file_name().into_string().unwrap();
            if name.starts_with("checkpoint-") {
                let mut record: serde_json::Value =
                    serde_json::from_slice(&std::fs::read(entry.path()).unwrap()).unwrap();
                if let Some(state) = record.pointer_mut("/source/details/memo").and_then(|value| value.as_object_mut())
                {
                    state.retain(|key, _| key != "identity" && key != "slot_is_adopted");
                }
                std::fs::write(entry.path(), record.to_string()).unwrap();
            } else if ["binding", "marker", "new-slot"].contains(&name.as_str()) {
                std::fs::remove_file(entry.path()).unwrap();
            }
        }
        database.execute(r"SELECT format('COMMENT ON PUBLICATION %I IS NULL', pubname) FROM pg_publication \gexec");
    }
}
