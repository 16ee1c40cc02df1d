//! The status of each outside catalog of a pipeline.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::connector::{CatalogProblem, CatalogState};
use crate::environment::Millis;

/// The warnings name at most this many of the tables that a catalog refuses.
const MAX_WARNINGS: usize = 10;

#[derive(Serialize)]
pub struct Catalog {
    /// The catalog as `FORMAT=URL`.
    pub name: String,
    /// The age of the oldest change in the lake that the catalog lacks, or 0.
    pub lag_ms: u64,
    pub registered_tables: usize,
    pub tables_behind: usize,
    /// Why the catalog cannot be reached, and what to do about it.
    pub error: Option<String>,
    pub help: Option<String>,
    pub refused_tables: BTreeMap<String, CatalogProblem>,
}

impl Catalog {
    pub fn new(state: CatalogState, now: Millis) -> Self {
        let (error, help) = state.outage.map(|outage| (outage.error, outage.help)).unzip();
        Self {
            name: state.catalog,
            lag_ms: state.behind_since.map_or(0, |since| now.since(since).as_millis() as u64),
            registered_tables: state.registered_tables,
            tables_behind: state.tables_behind,
            error,
            help,
            refused_tables: state.refused_tables,
        }
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let name = &self.name;
        let outage = self.error.iter().zip(&self.help);
        let mut all =
            Vec::from_iter(outage.map(|(error, help)| format!("cannot reach the catalog {name}: {error}; {help}")));
        all.extend(self.refused_tables.iter().take(MAX_WARNINGS).map(|(table, CatalogProblem { error, help })| {
            format!("{table} is not current in the catalog {name}: {error}; {help}")
        }));
        let others = self.refused_tables.len().saturating_sub(MAX_WARNINGS);
        all.extend(
            (others > 0)
                .then(|| format!("{others} more tables are not current in {name}; `inlet status --json` lists them")),
        );
        all
    }
}
