//! The contract of the outside catalogs in which a lake registers its tables, and what they report.

use std::collections::BTreeMap;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::Findings;
use crate::changelog::TableId;
use crate::environment::{Environment, Millis};
use crate::error::Result;
use crate::storage::Folder;

/// The catalogs of one run. They are updated in the background, from the sink's first commit on.
#[async_trait]
pub trait OutsideCatalogs: Send + Sync {
    /// Whether the run names any catalog. Its tables can also be in catalogs that an earlier run has named.
    fn are_named(&self) -> bool;

    fn states(&self) -> Vec<CatalogState>;

    /// Waits at the end of a run until each catalog has caught up or has failed, and only briefly once `stop` is
    /// cancelled. Fails if a catalog is still behind.
    async fn finish(&self, stop: &CancellationToken) -> Result<()>;

    /// Checks that the catalogs would take these tables. It changes nothing.
    async fn check(
        &self,
        warehouse: &Folder,
        tables: &[TableId],
        takes_over: bool,
        env: &Environment,
        findings: &mut Findings,
    );
}

/// How far one catalog is behind the lake.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CatalogState {
    /// The catalog as `FORMAT=URL`.
    pub catalog: String,
    pub registered_tables: usize,
    pub tables_behind: usize,
    /// The time of the oldest change in the lake that the catalog lacks.
    pub behind_since: Option<Millis>,
    /// Why the catalog cannot be reached.
    pub outage: Option<CatalogProblem>,
    /// The tables that cannot be registered or updated although the catalog answers, by `db.table`.
    pub refused_tables: BTreeMap<String, CatalogProblem>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CatalogProblem {
    pub error: String,
    pub help: String,
}
