//! Lists the collections of a deployment, and reads their statistics.

use std::collections::{BTreeMap, BTreeSet};

use bson::{Document, doc};
use futures::TryStreamExt;

use super::connection::Connection;
use crate::changelog::{SizeEstimate, TableId};
use crate::error::Result;

const SYSTEM_DATABASES: [&str; 3] = ["admin", "config", "local"];

/// Collections with their UUIDs. A collection keeps its UUID when it is renamed, but gets a new one when it is
/// recreated.
pub type CollectionUuids = BTreeMap<TableId, String>;

pub const TIME_SERIES_REASON: &str = "it is a time series, whose changes the server does not stream";

/// The selected collections. Views are left out, because they hold no documents of their own.
#[derive(Default)]
pub struct Listing {
    pub collections: CollectionUuids,
    /// These cannot be mirrored, and are not among the `collections`.
    pub time_series: BTreeSet<TableId>,
}

pub fn is_selected(connection: &Connection, id: &TableId) -> bool {
    let config = &connection.config;
    let in_scope = config
        .address
        .database
        .as_ref()
        .map_or(!SYSTEM_DATABASES.contains(&id.database.as_str()), |database| *database == id.database);
    in_scope && !id.table.starts_with("system.") && config.selection.includes(id)
}

/// Lists the selected collections that can be mirrored.
pub async fn list(connection: &Connection) -> Result<CollectionUuids> {
    Ok(list_all(connection).await?.collections)
}

pub async fn list_all(connection: &Connection) -> Result<Listing> {
    let databases = match &connection.config.address.database {
        Some(database) => vec![database.clone()],
        None => connection.client.list_database_names().await.map_err(|error| connection.convert_error(error))?,
    };
    let mut listing = Listing::default();
    for database in databases.iter().filter(|name| !SYSTEM_DATABASES.contains(&name.as_str())) {
        let found = list_in(connection, database, doc! {}).await?;
        listing.collections.extend(found.collections);
        listing.time_series.extend(found.time_series);
    }
    Ok(listing)
}

pub async fn uuid_of(connection: &Connection, id: &TableId) -> Result<Option<String>> {
    Ok(list_one(connection, id).await?.collections.remove(id))
}

pub async fn list_one(connection: &Connection, id: &TableId) -> Result<Listing> {
    list_in(connection, &id.database, doc! {"name": &id.table}).await
}

async fn list_in(connection: &Connection, database: &str, filter: Document) -> Result<Listing> {
    let read = async {
        let command = doc! {"listCollections": 1, "filter": filter};
        connection.client.database(database).run_cursor_command(command).await?.try_collect::<Vec<Document>>().await
    };
    let mut listing = Listing::default();
    for entry in read.await.map_err(|error| connection.convert_error(error))? {
        let id = TableId::new(database, entry.get_str("name").unwrap_or_default());
        match entry.get_str("type").unwrap_or_default() {
            _ if !is_selected(connection, &id) => {}
            "view" => {}
            "timeseries" => drop(listing.time_series.insert(id)),
            _ => {
                let uuid = entry.get_document("info").ok().and_then(|info| info.get("uuid"));
                let bytes = if let Some(bson::Bson::Binary(uuid)) = uuid { &uuid.bytes[..] } else { &[] };
                listing.collections.insert(id, uuid::Uuid::from_slice(bytes).unwrap_or_default().to_string());
            }
        }
    }
    Ok(listing)
}

async fn statistics(connection: &Connection, id: &TableId) -> Result<Document> {
    connection.command(&id.database, doc! {"collStats": &id.table}).await
}

/// Whether the collection can have documents on several shards. Assumes so if the user may not read its statistics.
pub async fn may_be_sharded(connection: &Connection, id: &TableId) -> bool {
    connection.is_sharded
        && statistics(connection, id).await.map_or(true, |answer| answer.get_bool("sharded").unwrap_or(false))
}

pub async fn is_capped(connection: &Connection, id: &TableId) -> bool {
    statistics(connection, id).await.is_ok_and(|answer| answer.get_bool("capped").unwrap_or(false))
}

/// Returns the collection's size, or zero if the user may not read its statistics.
pub async fn estimate_size(connection: &Connection, id: &TableId) -> SizeEstimate {
    let statistics = statistics(connection, id).await.unwrap_or_default();
    let number = |name| {
        let value = statistics.get(name);
        value
            .and_then(|value| {
                value.as_i64().or(value.as_i32().map(i64::from)).or(value.as_f64().map(|double| double as i64))
            })
            .unwrap_or(0) as u64
    };
    SizeEstimate { rows: number("count"), bytes: number("size") }
}
