//! Where a table's files live, and its schemas and snapshots.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use super::folder_name;
use super::format::{Schema, SchemaId, Snapshot, SnapshotId};
use crate::changelog::TableId;
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::storage::{Folder, escape_name};

#[derive(Clone)]
pub struct TableFolder {
    pub id: TableId,
    pub env: Environment,
    pub(super) root: Folder,
    /// The folder that Iceberg's Hadoop catalog has for a table of this name.
    pub(super) catalog_root: Folder,
}

/// The folders in a warehouse that are named like tables. One without a schema is not a table yet.
pub async fn list_tables(warehouse: &Folder) -> Result<Vec<TableId>> {
    let mut tables = Vec::new();
    for database in list_databases(warehouse).await? {
        tables.extend(list_tables_of(warehouse, &database).await?);
    }
    Ok(tables)
}

pub async fn list_databases(warehouse: &Folder) -> Result<Vec<String>> {
    let folders = warehouse.folder_names().await?;
    let names = folders.iter().filter_map(|name| name.strip_suffix(".db")).map(folder_name::decode);
    Ok(BTreeSet::from_iter(names).into_iter().collect())
}

pub async fn list_tables_of(warehouse: &Folder, database: &str) -> Result<Vec<TableId>> {
    let mut tables = BTreeSet::new();
    for spelling in BTreeSet::from([folder_name::of_database(database), escape_name(database)]) {
        let names = database_folder(warehouse, &spelling).folder_names().await?;
        tables.extend(names.iter().map(|name| TableId::new(database, folder_name::decode(name))));
    }
    Ok(tables.into_iter().collect())
}

fn database_folder(warehouse: &Folder, spelling: &str) -> Folder {
    warehouse.child(&format!("{spelling}.db"))
}

impl TableFolder {
    /// The folder that a table of this name has, or will get. See [`folder_name`] for the two that it can be.
    pub async fn open(warehouse: &Folder, id: &TableId, env: &Environment) -> Result<Self> {
        let mut folder = Self::new(warehouse, id, env);
        let percent_encoded = database_folder(warehouse, &escape_name(&id.database)).child(&escape_name(&id.table));
        if percent_encoded.url() != folder.root.url() && !percent_encoded.folder_names().await?.is_empty() {
            folder.root = percent_encoded;
        }
        Ok(folder)
    }

    /// The folder that a new table gets. Whoever may meet a stored one needs [`open`](Self::open).
    pub fn new(warehouse: &Folder, id: &TableId, env: &Environment) -> Self {
        let database = database_folder(warehouse, &folder_name::of_database(&id.database));
        let root = database.child(&folder_name::of_table(&id.table));
        let catalog_root = warehouse.child(&escape_name(&id.database)).child(&escape_name(&id.table));
        Self { id: id.clone(), env: env.clone(), root, catalog_root }
    }

    pub(super) fn new_name(&self, prefix: &str) -> String {
        format!("{prefix}-{}-0", self.env.uuid())
    }

    pub(super) fn manifests(&self) -> Folder {
        self.root.child("manifest")
    }

    pub(super) fn indexes(&self) -> Folder {
        self.root.child("index")
    }

    pub(super) fn snapshots(&self) -> Folder {
        self.root.child("snapshot")
    }

    pub async fn latest_schema_id(&self) -> Result<Option<SchemaId>> {
        Ok(self.root.child("schema").numbered("schema-").await?.pop().map(SchemaId))
    }

    pub async fn schema(&self, id: SchemaId) -> Result<Schema> {
        let (folder, name) = (self.root.child("schema"), format!("schema-{id}"));
        folder.read_json(&name).await?.map(Schema::with_defaults_of_its_time).ok_or_else(|| folder.missing(&name))
    }

    /// Writing the same schema again is no fault.
    pub async fn create_schema(&self, schema: &Schema) -> Result<()> {
        match self.root.child("schema").create_json(&format!("schema-{}", schema.id), schema).await? {
            true => Ok(()),
            false => Err(Error::setup(format!("another writer has changed the schema of {}", self.id)).help(format!(
                "one pipeline owns a table: remove the other writer's {self}/schema/schema-{}",
                schema.id
            ))),
        }
    }

    pub async fn snapshot(&self, id: SnapshotId) -> Result<Option<Snapshot>> {
        self.snapshots().read_json(&format!("snapshot-{id}")).await
    }

    pub async fn existing_snapshot(&self, id: SnapshotId) -> Result<Snapshot> {
        self.snapshot(id).await?.ok_or_else(|| self.snapshots().missing(&format!("snapshot-{id}")))
    }

    pub async fn snapshot_ids(&self) -> Result<Vec<i64>> {
        self.snapshots().numbered("snapshot-").await
    }

    /// A hint may be missing, behind, or so far behind that its snapshot has expired.
    pub(super) async fn hinted(&self, hint: &str) -> Result<Option<Snapshot>> {
        match self.snapshots().read(hint).await?.and_then(|bytes| str::from_utf8(&bytes).ok()?.trim().parse().ok()) {
            Some(id) => self.snapshot(SnapshotId(id)).await,
            None => Ok(None),
        }
    }

    pub async fn latest_snapshot(&self) -> Result<Option<Snapshot>> {
        let mut known = self.hinted("LATEST").await?;
        if known.is_none()
            && let Some(id) = self.snapshot_ids().await?.pop()
        {
            known = self.snapshot(SnapshotId(id)).await?;
        }
        let Some(known) = known else { return Ok(None) };
        self.followed_while(known, |_| true).await.map(Some)
    }
}

impl Display for TableFolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.fmt(f)
    }
}
