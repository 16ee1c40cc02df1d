//! Registers a lake's tables in outside catalogs, and keeps their entries current.
//!
//! An *entry* is what a catalog has under a table's name. Entries are derived from the lake, so any process can bring
//! one up to date at any time, and nothing is lost if an update is missed. [`Catalogs`] does that in the background of a
//! pipeline, and [`commands`] does it after a command has changed tables.
//!
//! Each protocol has a folder here, which implements [`Catalog`], and a case in [`open`].

mod access;
mod address;
mod check;
pub mod commands;
mod definition;
mod files;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod glue;
mod hive;
mod http;
mod iceberg_rest;
mod metastore;
mod queue;
mod registrar;
mod running;
mod settings;
mod worker;

use std::time::Duration;

use async_trait::async_trait;
pub use files::stored_states;
pub use registrar::OnFailure;
pub use running::{CatalogOwner, Catalogs, TableNote, TableRole};
use serde_json::Value;
pub use settings::{CATALOGS_KEY, CatalogSettings, add_to_block, as_one_catalog};

use self::access::Access;
use self::address::{CatalogAddress, Protocol};
use self::definition::TableDefinition;
use self::metastore::MetastoreCatalog;
use crate::changelog::TableId;
use crate::error::Result;

/// The property that marks an entry as inlet's. Its value is the URL of the lake table's folder.
const TABLE_PROPERTY: &str = "inlet.table";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);

/// What a catalog has under one name.
struct Entry {
    /// The value of [`TABLE_PROPERTY`]. It is `None` if inlet did not make the entry.
    lake_table: Option<String>,
    /// A text that changes whenever the entry changes in a way that matters to readers.
    version: String,
    /// The Iceberg metadata file that the entry points to.
    metadata_location: Option<String>,
    /// The whole entry, in a form that only its catalog's code reads.
    document: Value,
}

/// A client of one outside catalog.
///
/// An error of the kind `Unreachable` concerns the whole catalog, and any other error only the one table. A call may be
/// cancelled at any moment, and another process may make the same call at the same time.
#[async_trait]
trait Catalog: Send + Sync {
    async fn load(&self, name: &TableId) -> Result<Option<Entry>>;

    /// Makes the entry match `table`, and creates its database if need be. `current` is what `load` has returned, and
    /// the caller has checked that inlet made it. Returns the entry's [version](Entry::version), or `None` if the caller
    /// has to load the entry and call again, as when another process has changed it meanwhile.
    async fn store(&self, name: &TableId, table: &TableDefinition, current: Option<&Entry>) -> Result<Option<String>>;

    /// Removes the entry if it exists, and deletes no file.
    async fn remove(&self, name: &TableId) -> Result<()>;
}

/// Builds a client. It does not connect yet.
fn open(address: &CatalogAddress, access: &Access) -> Result<Box<dyn Catalog>> {
    Ok(match address.protocol {
        Protocol::Hive => Box::new(MetastoreCatalog(hive::HiveMetastore::new(address, access))),
        Protocol::Glue => Box::new(MetastoreCatalog(glue::Glue::new(address, access)?)),
        Protocol::IcebergRest => Box::new(iceberg_rest::RestCatalog::new(address, access)?),
    })
}
