//! A warehouse as a DataFusion catalog, with each table at the snapshot that it is pinned to.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{CatalogProvider, MemTable, SchemaProvider, TableProvider};

use super::expiry::{OpenedSnapshot, OpenedSnapshots};
use super::provider::PaimonTable;
use super::{system_tables, to_datafusion_error};
use crate::changelog::TableId;
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::storage::Folder;
use crate::table::format::{SchemaId, Snapshot, SnapshotId};
use crate::table::{Layout, SnapshotSelector, TableFolder, Version};

/// Which state of a table a query sees.
#[derive(Clone)]
pub enum TablePin {
    Latest {
        warning: Option<String>,
    },
    /// The table as of one of a pipeline's checkpoints. It includes what maintenance and other writers have committed
    /// before the next checkpoint.
    At {
        snapshot: SnapshotId,
        schema: SchemaId,
        warning: Option<String>,
    },
    Unreadable {
        cause: String,
        help: String,
    },
}

#[derive(Clone)]
pub struct Catalog {
    pub warehouse: Folder,
    pub env: Environment,
    pub tables: Arc<BTreeMap<TableId, TablePin>>,
    /// The time or version that the query asks for. If it is set, it overrides the [`TablePin`] of every table.
    pub as_of: Option<SnapshotSelector>,
    pub opened: OpenedSnapshots,
}

impl Catalog {
    pub async fn folder(&self, id: &TableId) -> Result<TableFolder> {
        TableFolder::open(&self.warehouse, id, &self.env).await
    }

    /// Loads the version of the table that the query should see. Returns `None` if there is no such table.
    pub async fn open(&self, id: &TableId) -> Result<Option<(Arc<Layout>, Version)>> {
        let folder = self.folder(id).await?;
        let record_opened = |id, snapshot: Option<&Snapshot>| {
            let (folder, snapshot) = (folder.clone(), snapshot.cloned());
            self.opened.add(OpenedSnapshot { folder, id, snapshot, is_time_travel: self.as_of.is_some() });
        };
        let (snapshot, schema) = match (self.tables.get(id), &self.as_of) {
            (None, _) => return Ok(None),
            // The newer of this schema and the snapshot's is used below, so 0 selects the snapshot's own schema.
            (Some(_), Some(selector)) => (folder.resolve_snapshot(selector).await?, SchemaId(0)),
            (Some(TablePin::Latest { warning }), _) => {
                warning.iter().for_each(|warning| tracing::warn!("{warning}"));
                // The snapshot is loaded before the schema, so that the schema is never older than the files.
                let version = match folder.snapshots.latest().await? {
                    Some(snapshot) => {
                        record_opened(snapshot.id, Some(&snapshot));
                        Version::load(&folder, snapshot).await?
                    }
                    None => Version::default(),
                };
                return Ok(Layout::latest(&folder).await?.map(|layout| (layout, version)));
            }
            (Some(TablePin::At { snapshot, schema, warning }), _) => {
                warning.iter().for_each(|warning| tracing::warn!("{warning}"));
                let found = folder.snapshots.last_before_next_checkpoint(*snapshot).await;
                (found.inspect_err(|_| record_opened(*snapshot, None))?, *schema)
            }
            (Some(TablePin::Unreadable { cause, help }), _) => return Err(Error::data(cause).help(help)),
        };
        record_opened(snapshot.id, Some(&snapshot));
        Ok(Some((
            Layout::load(&folder, schema.max(snapshot.schema_id)).await?,
            Version::load(&folder, snapshot).await?,
        )))
    }

    /// Opens a table, or one of its system tables if `name` has a `$`.
    async fn provider(&self, database: &str, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let Some((id, suffix)) = self.resolve_with_suffix(database, name) else { return Ok(None) };
        let opened = match (suffix, self.tables.get(id)) {
            // These two system tables stay readable, because the user needs them to find the last rows of a dropped
            // table.
            (Some("snapshots" | "tags"), Some(TablePin::Unreadable { .. })) => {
                Layout::latest(&self.folder(id).await?).await?.zip(Some(Version::default()))
            }
            _ => self.open(id).await?,
        };
        let Some((layout, version)) = opened else { return Ok(None) };
        Ok(Some(match suffix {
            None => Arc::new(PaimonTable::new(layout, version.tree, false)),
            Some("audit_log") => Arc::new(PaimonTable::new(layout, version.tree, true)),
            Some("ro") => Arc::new(PaimonTable::new(layout.clone(), layout.read_optimized_files(&version.tree), false)),
            Some(suffix) => {
                let batch = system_tables::read(suffix, &layout, &version).await?;
                let batch = batch.ok_or_else(|| unknown_system_table(suffix))?;
                Arc::new(MemTable::try_new(batch.schema(), vec![vec![batch]]).map_err(Error::internal)?)
            }
        }))
    }

    /// Finds the table, and the name of the system table if `name` is like `orders$snapshots`.
    fn resolve_with_suffix<'a>(&self, database: &str, name: &'a str) -> Option<(&TableId, Option<&'a str>)> {
        let with_suffix =
            || name.rsplit_once('$').and_then(|(table, suffix)| Some((self.resolve(database, table)?, Some(suffix))));
        self.resolve(database, name).map(|id| (id, None)).or_else(with_suffix)
    }

    /// SQL folds unquoted names to lower case, so `Orders` is found as `orders` unless that is ambiguous.
    fn resolve(&self, database: &str, table: &str) -> Option<&TableId> {
        let exact = self.tables.get_key_value(&TableId::new(database, table)).map(|(id, _)| id);
        let same = |stored: &str, written: &str| stored == written || stored.to_lowercase() == written;
        let mut folded = self.tables.keys().filter(|id| same(&id.database, database) && same(&id.table, table));
        exact.or_else(|| folded.next().filter(|_| folded.next().is_none()))
    }
}

fn unknown_system_table(name: &str) -> Error {
    Error::data(format!("the system table ${name} is not implemented"))
        .help("there are $snapshots, $schemas, $files, $partitions, $tags, $consumers, $options, $audit_log and $ro")
}

impl fmt::Debug for Catalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Catalog({})", self.warehouse)
    }
}

impl CatalogProvider for Catalog {
    fn schema_names(&self) -> Vec<String> {
        BTreeSet::from_iter(self.tables.keys().map(|id| id.database.clone())).into_iter().collect()
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        Some(Arc::new(Database { catalog: self.clone(), name: name.to_owned() }))
    }
}

#[derive(Debug)]
struct Database {
    catalog: Catalog,
    name: String,
}

#[async_trait]
impl SchemaProvider for Database {
    fn table_names(&self) -> Vec<String> {
        let readable = self.catalog.tables.iter().filter(|(_, pin)| !matches!(pin, TablePin::Unreadable { .. }));
        readable.filter(|(id, _)| id.database == self.name).map(|(id, _)| id.table.clone()).collect()
    }

    async fn table(&self, name: &str) -> datafusion::error::Result<Option<Arc<dyn TableProvider>>> {
        self.catalog.provider(&self.name, name).await.map_err(to_datafusion_error)
    }

    fn table_exist(&self, name: &str) -> bool {
        self.catalog.resolve_with_suffix(&self.name, name).is_some()
    }
}
