//! A warehouse as a DataFusion catalog, with each table at the snapshot that it is pinned to.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{CatalogProvider, SchemaProvider, TableProvider};

use super::external;
use super::provider::LakeTable;
use crate::changelog::TableId;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::storage::Folder;
use crate::table::format::{SchemaId, SnapshotId};
use crate::table::{Layout, TableFolder, Version};

/// Which state of a table a query sees.
#[derive(Clone)]
pub enum Pin {
    Latest,
    At { snapshot: SnapshotId, schema: SchemaId, warning: Option<String> },
    Unreadable { cause: String, help: String },
}

#[derive(Clone)]
pub struct Catalog {
    pub warehouse: Folder,
    pub host: Host,
    pub tables: Arc<BTreeMap<TableId, Pin>>,
}

impl Catalog {
    /// `None` if there is no such table.
    pub async fn open(&self, id: &TableId) -> Result<Option<(Arc<Layout>, Version)>> {
        let folder = TableFolder::new(&self.warehouse, id, &self.host);
        match self.tables.get(id) {
            None => Ok(None),
            Some(Pin::Latest) => {
                // In this order, the schema is never older than the files.
                let version = Version::latest(&folder).await?;
                Ok(Layout::latest(&folder).await?.map(|layout| (layout, version)))
            }
            Some(Pin::At { snapshot, schema, warning }) => {
                warning.iter().for_each(|warning| tracing::warn!("{warning}"));
                Ok(Some((Layout::load(&folder, *schema).await?, Version::at(&folder, *snapshot).await?)))
            }
            Some(Pin::Unreadable { cause, help }) => Err(Error::data(cause).help(help)),
        }
    }

    /// SQL folds unquoted names to lower case, so `Orders` is found as `orders` unless that is ambiguous.
    fn resolve(&self, database: &str, table: &str) -> Option<&TableId> {
        let exact = self.tables.get_key_value(&TableId::new(database, table)).map(|(id, _)| id);
        let same = |stored: &str, written: &str| stored == written || stored.to_lowercase() == written;
        let mut folded = self.tables.keys().filter(|id| same(&id.database, database) && same(&id.table, table));
        exact.or_else(|| folded.next().filter(|_| folded.next().is_none()))
    }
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
        let readable = self.catalog.tables.iter().filter(|(_, pin)| !matches!(pin, Pin::Unreadable { .. }));
        readable.filter(|(id, _)| id.database == self.name).map(|(id, _)| id.table.clone()).collect()
    }

    async fn table(&self, name: &str) -> datafusion::error::Result<Option<Arc<dyn TableProvider>>> {
        let Some(id) = self.catalog.resolve(&self.name, name) else { return Ok(None) };
        let opened = self.catalog.open(id).await.map_err(external)?;
        Ok(opened.map(|(layout, version)| Arc::new(LakeTable::new(layout, version.tree)) as _))
    }

    fn table_exist(&self, name: &str) -> bool {
        self.catalog.resolve(&self.name, name).is_some()
    }
}
