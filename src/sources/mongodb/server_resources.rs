//! Identifies the deployment that a pipeline reads. A pipeline leaves nothing behind on it.

use async_trait::async_trait;
use bson::doc;
use serde::Deserialize;

use super::collection::Collection;
use super::connection::Connection;
use super::{MongoSource, catalog};
use crate::changelog::SourceState;
use crate::connector::ServerResources;
use crate::error::Result;

#[derive(Deserialize)]
struct SavedState {
    tables: Vec<SavedCollection>,
}

#[derive(Deserialize)]
struct SavedCollection {
    #[serde(rename = "shape")]
    collection: Collection,
}

#[async_trait]
impl ServerResources for MongoSource {
    fn kind_of_server(&self) -> &'static str {
        "MongoDB deployment"
    }

    /// Identifies a replica set by its members, and a router by its process id.
    async fn server_id(&self) -> Result<String> {
        let hello = Connection::open(&self.0).await?.command("admin", doc! {"hello": 1}).await?;
        let process = || hello.get_document("topologyVersion").ok()?.get("processId");
        Ok(hello.get("hosts").or_else(process).map_or_else(|| self.0.address.to_string(), ToString::to_string))
    }

    /// Recognizes the deployment if it still has one of the checkpoint's collections. A collection keeps its UUID
    /// through a failover and a restore of the data files. If no UUID matches, this returns false, which means "cannot
    /// tell": the deployment may be a different one, or the same one with all of those collections dropped.
    async fn recognizes_checkpoint(&self, state: &SourceState) -> Result<bool> {
        let saved: SavedState = state.details.read()?;
        let listing = catalog::list(&Connection::open(&self.0).await?).await?;
        Ok(saved.tables.iter().any(|table| listing.values().any(|uuid| *uuid == table.collection.uuid)))
    }
}
