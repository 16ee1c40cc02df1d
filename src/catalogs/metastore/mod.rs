//! What the Hive metastore and Glue share. Both describe a table in the same terms, and differ only in their calls.

mod table;

use std::collections::BTreeSet;

use async_trait::async_trait;
use serde_json::Value;
pub use table::{HiveColumn, HiveTable, METADATA_LOCATION, Partition, Storage};

use super::definition::TableDefinition;
use super::{Catalog, Entry};
use crate::changelog::TableId;
use crate::error::Result;

/// The calls of a metastore. Those that return a `bool` return false if another process came first.
#[async_trait]
pub trait Metastore: Send + Sync {
    /// Returns the table as the JSON of Glue's `Table`.
    async fn get_table(&self, name: &TableId) -> Result<Option<Value>>;

    /// Whether the engines that use this metastore know `timestamp with local time zone`, which Hive 3 has added.
    async fn knows_zoned_timestamps(&self) -> Result<bool>;

    /// Creates the database too, if it is missing.
    async fn create_table(&self, name: &TableId, table: &HiveTable) -> Result<bool>;

    /// `current` is what `get_table` has returned.
    async fn alter_table(&self, name: &TableId, table: &HiveTable, current: &Value) -> Result<bool>;

    async fn drop_table(&self, name: &TableId) -> Result<()>;

    /// The values of each partition.
    async fn list_partitions(&self, name: &TableId) -> Result<BTreeSet<Vec<String>>>;

    async fn add_partitions(&self, name: &TableId, partitions: &[Partition]) -> Result<()>;

    async fn drop_partitions(&self, name: &TableId, partitions: &[Vec<String>]) -> Result<()>;
}

pub struct MetastoreCatalog<M>(pub M);

#[async_trait]
impl<M: Metastore> Catalog for MetastoreCatalog<M> {
    async fn load(&self, name: &TableId) -> Result<Option<Entry>> {
        Ok(self.0.get_table(name).await?.map(table::to_entry))
    }

    async fn store(&self, name: &TableId, table: &TableDefinition, current: Option<&Entry>) -> Result<Option<String>> {
        if let Some(metadata) = table.iceberg() {
            metadata.write().await?;
        }
        let wanted = HiveTable::new(name, table, self.0.knows_zoned_timestamps().await?);
        let version = wanted.version();
        let is_stored = match current {
            Some(current) if current.version == version => true,
            Some(current) if wanted.can_alter(&current.document) => {
                // The partitions come first, because the new version says that they are complete.
                update_partitions(&self.0, name, &wanted).await?;
                self.0.alter_table(name, &wanted.merged_with(&current.document), &current.document).await?
            }
            Some(_) => self.0.drop_table(name).await.map(|()| false)?,
            None if wanted.partition_keys.is_empty() => self.0.create_table(name, &wanted).await?,
            // The next call adds the partitions.
            None => self.0.create_table(name, &wanted.without_version()).await.map(|_| false)?,
        };
        Ok(is_stored.then_some(version))
    }

    async fn remove(&self, name: &TableId) -> Result<()> {
        self.0.drop_table(name).await
    }
}

async fn update_partitions(metastore: &impl Metastore, name: &TableId, table: &HiveTable) -> Result<()> {
    if table.partition_keys.is_empty() {
        return Ok(());
    }
    let mut unwanted = metastore.list_partitions(name).await?;
    let missing = Vec::from_iter(table.partitions().filter(|partition| !unwanted.remove(&partition.values)));
    metastore.add_partitions(name, &missing).await?;
    metastore.drop_partitions(name, &Vec::from_iter(unwanted)).await
}
