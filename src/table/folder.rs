//! Finds the folders of tables in a warehouse, and gives access to the metadata in one of them.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::sync::Arc;

use super::consumers::ConsumerStore;
use super::format::{Snapshot, SnapshotId};
use super::indexes::IndexStore;
use super::lookup_cache::{LookupCache, TableCache};
use super::manifests::ManifestStore;
use super::schemas::SchemaStore;
use super::snapshots::SnapshotStore;
use super::tags::TagStore;
use super::{SnapshotSelector, folder_name};
use crate::changelog::TableId;
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::storage::{Folder, escape_name};

const BRANCH_FOLDER: &str = "branch";
const BRANCH_PREFIX: &str = "branch-";

/// The folder of a warehouse with what inlet stores about outside catalogs.
pub const CATALOGS_FOLDER: &str = "_inlet_catalogs";

/// One table's folder. Each kind of metadata has a subfolder, and a store that reads and writes it.
#[derive(Clone)]
pub struct TableFolder {
    pub id: TableId,
    pub env: Environment,
    pub schemas: SchemaStore,
    pub snapshots: SnapshotStore,
    pub tags: TagStore,
    pub consumers: ConsumerStore,
    pub manifests: ManifestStore,
    pub indexes: IndexStore,
    pub(super) root: Folder,
    /// The folder in which Iceberg's Hadoop catalog looks for a table of this name.
    pub(super) catalog_root: Folder,
    pub(super) lookup_cache: Option<Arc<TableCache>>,
}

/// Lists the tables in a warehouse by their folder names. A folder that has no schema yet is listed too.
pub async fn list_tables(warehouse: &Folder) -> Result<Vec<TableId>> {
    let mut tables = Vec::new();
    for database in list_databases(warehouse).await? {
        tables.extend(list_database_tables(warehouse, &database).await?);
    }
    Ok(tables)
}

pub async fn list_databases(warehouse: &Folder) -> Result<Vec<String>> {
    let folders = warehouse.folder_names().await?;
    let names = folders.iter().filter_map(|name| name.strip_suffix(".db")).map(folder_name::decode);
    Ok(BTreeSet::from_iter(names).into_iter().collect())
}

pub async fn list_database_tables(warehouse: &Folder, database: &str) -> Result<Vec<TableId>> {
    let mut tables = BTreeSet::new();
    for spelling in BTreeSet::from([folder_name::encode_database(database), escape_name(database)]) {
        let names = database_folder(warehouse, &spelling).folder_names().await?;
        tables.extend(names.iter().map(|name| TableId::new(database, folder_name::decode(name))));
    }
    Ok(tables.into_iter().collect())
}

fn database_folder(warehouse: &Folder, spelling: &str) -> Folder {
    warehouse.child(&format!("{spelling}.db"))
}

impl TableFolder {
    /// Returns the folder of the table `id`, whether or not the table exists yet. A table that release 0.1 created may
    /// be in a folder with a percent-encoded name: see [`folder_name`].
    pub async fn open(warehouse: &Folder, id: &TableId, env: &Environment) -> Result<Self> {
        let folder = Self::new(warehouse, id, env);
        let percent_encoded = database_folder(warehouse, &escape_name(&id.database)).child(&escape_name(&id.table));
        if percent_encoded.url() != folder.root.url() && !percent_encoded.folder_names().await?.is_empty() {
            return Ok(Self::with_root(percent_encoded, warehouse, id, env));
        }
        Ok(folder)
    }

    /// Returns the folder for a new table. Use [`open`](Self::open) if the table may exist already.
    pub fn new(warehouse: &Folder, id: &TableId, env: &Environment) -> Self {
        let database = database_folder(warehouse, &folder_name::encode_database(&id.database));
        Self::with_root(database.child(&folder_name::encode_table(&id.table)), warehouse, id, env)
    }

    fn with_root(root: Folder, warehouse: &Folder, id: &TableId, env: &Environment) -> Self {
        let snapshots = SnapshotStore::new(id, &root);
        Self {
            id: id.clone(),
            env: env.clone(),
            schemas: SchemaStore::new(id, &root),
            tags: TagStore::new(&root, snapshots.clone(), env),
            snapshots,
            consumers: ConsumerStore::new(&root),
            manifests: ManifestStore::new(&root, env),
            indexes: IndexStore::new(&root, env),
            catalog_root: warehouse.child(&escape_name(&id.database)).child(&escape_name(&id.table)),
            root,
            lookup_cache: None,
        }
    }

    /// The folder's absolute URL, for other programs.
    pub fn url(&self) -> String {
        self.root.url()
    }

    /// The names of the branches that other writers have made, without the main branch.
    pub async fn branch_names(&self) -> Result<Vec<String>> {
        let folders = self.root.child(BRANCH_FOLDER).folder_names().await?;
        let names = folders.iter().filter_map(|folder| folder.strip_prefix(BRANCH_PREFIX).map(String::from));
        Ok(BTreeSet::from_iter(names).into_iter().collect())
    }

    /// Returns this table with the schemas, snapshots, tags and consumers of a branch, which are only to be read. All
    /// branches share the other files.
    pub async fn branch(&self, name: &str) -> Result<Option<Self>> {
        if !self.branch_names().await?.iter().any(|branch| branch == name) {
            return Ok(None);
        }
        let root = self.root.child(BRANCH_FOLDER).child(&format!("{BRANCH_PREFIX}{name}"));
        let snapshots = SnapshotStore::new(&self.id, &root);
        Ok(Some(Self {
            schemas: SchemaStore::new(&self.id, &root),
            tags: TagStore::new(&root, snapshots.clone(), &self.env),
            snapshots,
            consumers: ConsumerStore::new(&root),
            ..self.clone()
        }))
    }

    /// Makes searches for stored rows use the cache. That pays only for a writer that keeps this folder for many commits.
    pub fn with_lookup_cache(mut self, cache: &Arc<LookupCache>) -> Self {
        self.lookup_cache = Some(cache.add_table());
        self.indexes.vector_cache = Some(cache.vectors.clone());
        self
    }

    /// Returns the snapshot that `selector` refers to. Fails if the table has no such snapshot.
    pub async fn resolve_snapshot(&self, selector: &SnapshotSelector) -> Result<Snapshot> {
        let tagged = async |name| Ok::<_, Error>(self.tags.get(name).await?.map(|tag| tag.snapshot));
        let found = match selector {
            SnapshotSelector::Snapshot(id) => self.snapshots.get(*id).await?,
            SnapshotSelector::Tag(name) => tagged(name).await?,
            SnapshotSelector::Time(time) => self.snapshots.at_time(*time).await?,
            SnapshotSelector::Version(name) => match (tagged(name).await?, name.parse()) {
                (None, Ok(id)) => self.snapshots.get(SnapshotId(id)).await?,
                (found, _) => found,
            },
        };
        found.ok_or_else(|| {
            let (id, database, table) = (&self.id, &self.id.database, &self.id.table);
            Error::data(format!("{id} has no {selector}"))
                .help(format!("it may have expired; the tables {database}.{table}$snapshots and {database}.{table}$tags show what there is"))
        })
    }

    /// Whether expiry, a rollback or a drop has removed this snapshot, so that its files may rightly be missing.
    pub async fn has_removed(&self, snapshot: &Snapshot) -> Result<bool> {
        // After a rollback, another snapshot can have the same id.
        let is_same = |other: &Snapshot| other.delta_manifest_list == snapshot.delta_manifest_list;
        Ok(!self.snapshots.get(snapshot.id).await?.as_ref().is_some_and(is_same)
            && !self.tags.list().await?.iter().any(|tag| is_same(&tag.snapshot)))
    }

    /// The error for a reader whose snapshot [was removed](Self::has_removed). It has no remedy yet.
    pub fn removed_snapshot_error(&self, snapshot: SnapshotId) -> Error {
        Error::data(format!("snapshot {snapshot} of {} has expired or was removed while it was being read", self.id))
    }
}

/// Returns a unique name for a new file, in Paimon's naming format.
pub(super) fn unique_name(prefix: &str, env: &Environment) -> String {
    format!("{prefix}-{}-0", env.uuid())
}

impl Display for TableFolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.fmt(f)
    }
}
