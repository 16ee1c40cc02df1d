//! Brings one table's entry in one catalog up to date.
//!
//! The entry is always loaded before the table's view is read, and is then replaced only if it has not changed. So a
//! slow process does not take an entry back to an older view.

use std::sync::{Arc, OnceLock};

use super::access::Access;
use super::address::{CatalogAddress, Format};
use super::definition::TableDefinition;
use super::files::{CatalogFolder, KEPT_METADATA_FILES};
use super::{Catalog, Entry};
use crate::changelog::TableId;
use crate::error::{Error, Kind, Result};
use crate::events::InternalEvent;
use crate::table::format::SnapshotId;
use crate::table::{Layout, TableFolder, Version};

/// Replacing an entry that has partitions takes three attempts without any conflict.
const MAX_ATTEMPTS: usize = 6;

/// What a table's entry should follow.
#[derive(Clone)]
pub enum Target {
    Table {
        layout: Arc<Layout>,
        /// The table's newest version, if the caller has it and the catalog's format needs it.
        version: Option<Arc<Version>>,
        /// Whether a pipeline writes the table. Only then does an Iceberg entry keep its snapshot from expiring, because
        /// nothing else would ever release that snapshot.
        is_followed: bool,
    },
    Dropped(Arc<TableFolder>),
}

impl Target {
    pub fn folder(&self) -> &TableFolder {
        match self {
            Self::Table { layout, .. } => &layout.folder,
            Self::Dropped(folder) => folder.as_ref(),
        }
    }

    /// The target for a table as it is stored.
    pub async fn read(folder: TableFolder, is_followed: bool) -> Result<Self> {
        Ok(match Layout::latest(&folder).await? {
            Some(layout) => Self::Table { layout, version: None, is_followed },
            None => Self::Dropped(Arc::new(folder)),
        })
    }
}

/// What a process remembers of a table's entry, to save requests.
#[derive(Clone, Default)]
pub struct Registration {
    /// The entry's version when this process last stored it.
    pub version: Option<String>,
    /// Whether the table has a [marker](super::files), if that is known.
    pub is_marked: Option<bool>,
    /// Whether this process has begun to create the entry, and has not reported that yet.
    is_new: bool,
    /// How many more updates may pass before old metadata files are deleted.
    updates_until_cleaning: usize,
}

impl Registration {
    pub fn new(is_marked: bool) -> Self {
        Self { is_marked: Some(is_marked), ..Self::default() }
    }
}

/// Which entries a process may create or replace.
#[derive(Clone, Copy, PartialEq)]
pub enum Permission {
    /// It creates none. A command may have another environment than the pipeline, and so reach another Glue catalog.
    UpdateOnly,
    Create,
    /// It also replaces the entries that inlet has made for another warehouse.
    TakeOver,
}

/// What becomes of the marker of a table whose entry cannot be removed.
#[derive(Clone, Copy, PartialEq)]
pub enum OnFailure {
    /// This is for a table that is about to be deleted. The next run with the catalog then removes its entry.
    KeepMarker,
    /// The catalog may be gone for good, and must not keep the table's snapshots from expiring.
    Forget,
}

pub struct Registrar {
    pub folder: CatalogFolder,
    access: Access,
    permission: Permission,
    client: OnceLock<Box<dyn Catalog>>,
}

impl Registrar {
    pub fn new(folder: CatalogFolder, access: &Access, permission: Permission) -> Self {
        Self { folder, access: access.clone(), permission, client: OnceLock::new() }
    }

    pub fn address(&self) -> &CatalogAddress {
        &self.folder.address
    }

    /// A client that cannot be built counts as an outage, so that it does not stop a pipeline either.
    fn catalog(&self) -> Result<&dyn Catalog> {
        if let Some(client) = self.client.get() {
            return Ok(client.as_ref());
        }
        let client = super::open(self.address(), &self.access)
            .map_err(|error| Error::unreachable(&error).help(error.remedy().unwrap_or("check the catalog's URL")))?;
        Ok(self.client.get_or_init(|| client).as_ref())
    }

    async fn load(&self, table: &TableId) -> Result<Option<Entry>> {
        self.catalog()?.load(&self.address().entry_name(table)).await
    }

    /// The version of the table's entry, if it has one.
    pub async fn stored_version(&self, table: &TableId) -> Result<Option<String>> {
        Ok(self.load(table).await?.map(|entry| entry.version))
    }

    /// Fails if the table's name is taken by an entry that this process may not replace. It changes nothing.
    pub async fn check_name(&self, table: &TableFolder) -> Result<()> {
        self.load(&table.id).await?.map_or(Ok(()), |entry| self.check_replaceable(table, &entry))
    }

    fn check_replaceable(&self, table: &TableFolder, entry: &Entry) -> Result<()> {
        let name = self.address().entry_name(&table.id);
        let suffix = "add ?database-suffix=_lake to the catalog's URL";
        match &entry.lake_table {
            Some(url) if *url == table.url() => Ok(()),
            Some(url) if url.starts_with(&format!("{}/", self.folder.warehouse_url)) => {
                Err(Error::setup(format!("the catalog's {name} is already the entry of {url}"))
                    .help("give one of the two tables another name with a `route`, or leave it out with --exclude"))
            }
            Some(_) if self.permission == Permission::TakeOver => Ok(()),
            Some(url) => Err(Error::setup(format!("the catalog's {name} is the entry of {url}, in another warehouse"))
                .help(format!("if this warehouse replaces that one, run once with --take-over; otherwise {suffix}"))),
            None => Err(Error::setup(format!("the catalog has a table {name} that inlet did not make"))
                .help(format!("drop or rename that table in the catalog, or {suffix}"))),
        }
    }

    pub async fn update(&self, target: &Target, known: &mut Registration) -> Result<()> {
        let has_format = |layout: &Layout| {
            let formats = &layout.options.views.formats;
            self.address().format.view().is_none_or(|view| formats.iter().any(|format| format.name == view))
        };
        match target {
            Target::Table { layout, version, is_followed } if has_format(layout) => {
                for _ in 0..MAX_ATTEMPTS {
                    if self.try_store(layout, version.as_deref(), *is_followed, known).await? {
                        return Ok(());
                    }
                }
                Err(Error::setup("the catalog's entry keeps changing, or cannot be loaded although its name is taken")
                    .help("stop the jobs that write the table through the catalog, or drop the entry there"))
            }
            _ if known.is_marked == Some(false) => Ok(()),
            _ => {
                self.remove_entry(target.folder()).await?;
                self.forget(target.folder(), known).await
            }
        }
    }

    /// Returns false if it has to be called again.
    async fn try_store(
        &self,
        layout: &Layout,
        version: Option<&Version>,
        is_followed: bool,
        known: &mut Registration,
    ) -> Result<bool> {
        let (table, id) = (&layout.folder, &layout.folder.id);
        let entry = self.load(id).await?;
        match &entry {
            Some(entry) => {
                if let Err(refusal) = self.check_replaceable(table, entry) {
                    if self.permission != Permission::UpdateOnly {
                        self.forget(table, known).await?;
                    }
                    return Err(refusal);
                }
            }
            None if self.permission == Permission::UpdateOnly && known.version.is_none() => return Ok(true),
            None => {}
        }
        let entry_folder = self.folder.entry_folder(id);
        let Some(definition) = TableDefinition::read(layout, version, self.address(), &entry_folder).await? else {
            known.version = None;
            return Ok(true);
        };
        // A command that has removed the entry has also deleted its marker.
        if known.is_marked != Some(true) || entry.is_none() {
            known.is_marked = None;
            self.folder.mark(id).await?;
            known.is_marked = Some(true);
        }
        let snapshot = definition.iceberg().and_then(|metadata| metadata.snapshot);
        let own_entry = entry.as_ref().filter(|entry| entry.lake_table.as_ref() == Some(&definition.lake_table));
        // The catalog may store a new entry although its reply is lost, so the snapshot is held first.
        if own_entry.is_none() {
            known.is_new = true;
            self.hold(table, snapshot, is_followed).await?;
        }
        // Files are deleted before the change, so that they do not pile up while the catalog refuses every change.
        if definition.iceberg().is_some() {
            if known.updates_until_cleaning == 0 {
                let current = entry.as_ref().and_then(|entry| entry.metadata_location.as_deref());
                self.folder.delete_metadata_files(id, KEPT_METADATA_FILES, current).await?;
                known.updates_until_cleaning = KEPT_METADATA_FILES;
            }
            known.updates_until_cleaning -= 1;
        }
        // From here on the entry is known to be in this catalog, even if `store` has to drop it to replace it.
        known.version = own_entry.map(|entry| entry.version.clone()).or(known.version.take());
        let name = self.address().entry_name(id);
        let stored = self.catalog()?.store(&name, &definition, entry.as_ref()).await?;
        let Some(version) = stored else { return Ok(false) };
        if std::mem::take(&mut known.is_new) {
            InternalEvent::TableRegistered { table: id.to_string(), catalog: self.address().to_string() }.emit();
        }
        known.version = Some(version);
        self.hold(table, snapshot, is_followed).await.map(|()| true)
    }

    /// Keeps the snapshot that an Iceberg entry shows from expiring, so that the entry stays readable while it is behind.
    async fn hold(&self, table: &TableFolder, snapshot: Option<SnapshotId>, is_followed: bool) -> Result<()> {
        match snapshot {
            Some(snapshot) if is_followed => table.consumers.set_position(&self.folder.consumer_name(), snapshot).await,
            Some(_) => table.consumers.remove(&self.folder.consumer_name()).await,
            None => Ok(()),
        }
    }

    /// Removes the table's entry, if inlet has made it for this very table.
    async fn remove_entry(&self, table: &TableFolder) -> Result<()> {
        if self.load(&table.id).await?.is_some_and(|entry| entry.lake_table == Some(table.url())) {
            self.catalog()?.remove(&self.address().entry_name(&table.id)).await?;
            InternalEvent::TableUnregistered { table: table.id.to_string(), catalog: self.address().to_string() }
                .emit();
        }
        Ok(())
    }

    /// Deletes what the lake has for the table's entry, and does not contact the catalog.
    pub async fn forget(&self, table: &TableFolder, known: &mut Registration) -> Result<()> {
        known.version = None;
        if known.is_marked.take() != Some(false) {
            if self.address().format == Format::Iceberg {
                table.consumers.remove(&self.folder.consumer_name()).await?;
            }
            self.folder.unmark(&table.id).await?;
        }
        known.is_marked = Some(false);
        Ok(())
    }

    /// Takes tables out of the catalog. An entry that cannot be removed only causes a warning.
    pub async fn withdraw(&self, tables: &[TableFolder], on_failure: OnFailure) -> Result<()> {
        let (catalog, mut is_reachable) = (self.address(), true);
        let advice = match on_failure {
            OnFailure::KeepMarker => "which the next run with that catalog does",
            OnFailure::Forget => "so drop them there",
        };
        for table in tables {
            let mut is_removed = is_reachable;
            if is_reachable && let Err(error) = self.remove_entry(table).await {
                (is_removed, is_reachable) = (false, error.kind() != Kind::Unreachable);
                let others = if is_reachable { "" } else { " and the tables after it" };
                let (id, help) = (&table.id, error.remedy().unwrap_or_default());
                tracing::warn!("cannot remove {id}{others} from {catalog}, {advice}: {error}; {help}");
            }
            if is_removed || on_failure == OnFailure::Forget {
                self.forget(table, &mut Registration::default()).await?;
            }
        }
        Ok(())
    }
}
