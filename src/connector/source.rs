//! The contract between the pipeline and a source.

use std::sync::Arc;

use async_trait::async_trait;

use super::masks::{CatalogIds, TableFamily};
use super::{ConsumerGroups, Findings, Inspector, Link, ServerResources, SourceDescriptor};
use crate::changelog::{SizeEstimate, TableId, TableSchema};
use crate::error::Result;

/// A parsed `source` block, which can be run any number of times. It keeps this delivery contract:
///
/// - Changes are sent in the order of the source's log.
/// - A barrier, which marks a possible checkpoint, is sent between transactions, exactly at its position in the log.
/// - When it is run again from a barrier's state, the source sends exactly what came after that barrier.
/// - The source's server may discard its log only up to a position that the pipeline has acknowledged.
/// - What cannot be expressed as changes is copied again, sets its table aside, or ends the run with an error. It is
///   never skipped silently.
///
/// The last four methods return optional capabilities.
#[async_trait]
pub trait Source: Send + Sync {
    fn descriptor(&self) -> &'static SourceDescriptor;

    /// Names the source in the log, so the text must hold no password.
    fn describe(&self) -> String;

    /// The pipeline's name if the user gives none. It must not depend on the host or the credentials.
    fn default_name(&self) -> String;

    /// Fails if something would stop a run at its start. It changes nothing.
    async fn check(&self) -> Result<()>;

    /// Sends changes until it has sent a barrier marked as the last. It runs on a thread of its own.
    async fn run(&self, link: Link) -> Result<()>;

    /// Runs the checks of `inlet check`. They find every problem that `check` finds, and also anything that would make
    /// a run lose data or cost more than necessary.
    async fn run_all_checks(&self, findings: &mut Findings) -> Result<()> {
        self.check().await.map(|()| findings.pass(format!("{} can be read", self.describe())))
    }

    fn properties(&self) -> SourceProperties {
        SourceProperties::default()
    }

    fn catalog(&self) -> Option<&dyn SourceCatalog> {
        None
    }

    fn inspector(&self) -> Option<&dyn Inspector> {
        None
    }

    fn server_resources(&self) -> Option<&dyn ServerResources> {
        None
    }

    fn consumer_groups(&self) -> Option<&dyn ConsumerGroups> {
        None
    }
}

impl dyn Source + '_ {
    /// The `type` of the source's block.
    pub fn kind(&self) -> &'static str {
        self.descriptor().kind
    }

    pub fn can_copy_again(&self) -> bool {
        self.descriptor().can_copy_again
    }

    /// The tables that a run would start with, or `None` if the source has no catalog.
    pub async fn list_tables(&self) -> Result<Option<Vec<DiscoveredTable>>> {
        match self.catalog() {
            Some(catalog) => catalog.list_tables().await.map(Some),
            None => Ok(None),
        }
    }
}

/// What a source's settings mean for the rest of the pipeline.
pub struct SourceProperties {
    /// Whether what was read after the last checkpoint can be read again.
    pub can_replay: bool,
    /// Whether the source ends by itself, once the tables are copied.
    pub is_bounded: bool,
    /// The names in `metadata.list`, which only transforms see.
    pub metadata_columns: Vec<String>,
    pub naming: TableNaming,
    /// Whether `schema-change.enabled` lets changes of columns reach the sink.
    pub reports_schema_changes: bool,
}

impl Default for SourceProperties {
    fn default() -> Self {
        Self {
            can_replay: true,
            is_bounded: false,
            metadata_columns: Vec::new(),
            naming: TableNaming::default(),
            reports_schema_changes: true,
        }
    }
}

/// How many parts a table's name has. As in Flink CDC, a Postgres name can be `database.schema.table`.
#[derive(Clone, Default)]
pub struct TableNaming {
    /// The Postgres database. The `database` of a [`TableId`] is then a schema in it.
    pub database: Option<String>,
    /// Whether routes and transforms see that database as the first of three parts.
    pub includes_database: bool,
}

/// The capability to list tables and their columns before any row is read. Without it, a column appears with its first
/// value.
#[async_trait]
pub trait SourceCatalog: Send + Sync {
    /// Returns the tables that a run would start with, and changes nothing.
    async fn list_tables(&self) -> Result<Vec<DiscoveredTable>>;
}

/// A table as the source's catalog describes it.
pub struct DiscoveredTable {
    pub id: TableId,
    pub schema: Arc<TableSchema>,
    pub size: SizeEstimate,
    /// Set if the log will lack the table's complete old rows. It says what the user can do to have them logged.
    pub old_rows_remedy: Option<String>,
    pub identity: Option<CatalogIds>,
    /// Set if the table also includes the rows of other tables.
    pub family: Option<TableFamily>,
    /// Whether the catalog may hide some of the table's columns from this database user.
    pub has_unseen_columns: bool,
}
