//! The resources that a pipeline has on its source's server, such as replication slots, and the identification of that
//! server.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::changelog::SourceState;
use crate::error::Result;
use crate::storage::{CanonicalLocation, Folder};

/// Where a pipeline's checkpoints are kept.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CheckpointLocation {
    #[serde(flatten)]
    pub place: CanonicalLocation,
    /// A value that distinguishes the folder of the checkpoints from a copy of it. It comes from a marker file there.
    pub stamp: Option<String>,
    /// How many times the place or the stamp has changed. Of two values for the same pipeline, the one with more moves
    /// is the newer.
    pub moves: u64,
}

/// A pipeline, as the owner of slots, publications, consumer groups and subscriptions.
#[derive(Clone)]
pub struct ResourceOwner {
    /// An id that is unique to the pipeline and its warehouse, and is the same in every run. The resources that the
    /// pipeline creates are named after it.
    pub identity: String,
    /// Whether the pipeline had another identity before, as it does in a copy of a warehouse. Its checkpoint may then
    /// name resources that belong to the original warehouse.
    pub had_another_identity: bool,
    pub location: CheckpointLocation,
    /// The folder of the checkpoints. The source can record there which resources it is about to create.
    pub folder: Folder,
}

/// The replication slot and the publications that one pipeline has on a Postgres server. That pipeline may belong to
/// another warehouse.
pub struct ReplicationResources {
    /// The identity of the pipeline that created the resources. It is `None` for a slot that the source's settings
    /// name, and that no pipeline is known to have created.
    pub identity: Option<String>,
    pub warehouse: WarehouseLocation,
    /// The name of the slot. It is set even if the slot is gone and only the publications are left.
    pub slot: String,
    /// Whether a user chose that name. Another program may then have created a slot of that name since.
    pub is_named_by_user: bool,
    /// Whether the source's settings name this slot.
    pub is_named_in_settings: bool,
    pub is_being_read: bool,
    /// A description for messages, such as "the replication slot x, which holds 5 MiB of log".
    pub description: String,
}

/// What the server knows about the warehouse that some [`ReplicationResources`] belong to.
pub enum WarehouseLocation {
    Known(CheckpointLocation),
    /// The server has only the [digests](CanonicalLocation::digests) of the warehouse's location.
    Digests([String; 2]),
    Unknown,
}

/// The capability to identify a source's server, and to manage the resources that the server keeps for pipelines. Only
/// `tear_down` and `remove` change anything, or can disturb a running pipeline.
#[async_trait]
pub trait ServerResources: Send + Sync {
    /// What errors call the server, such as "MySQL server".
    fn kind_of_server(&self) -> &'static str;

    /// An id of the server that is the same at all of its addresses. A failover or a restart may change the id.
    async fn server_id(&self) -> Result<String>;

    /// Returns true if the checkpoint is from this server, or from a server that this one has replaced in a failover or
    /// a restore. Fails if the checkpoint is from an unrelated server. Returns false if the source cannot tell.
    async fn recognizes_checkpoint(&self, _state: &SourceState) -> Result<bool> {
        Ok(false)
    }

    /// Fails if a run would have to use or drop something that the pipeline did not create.
    async fn require_ownership(
        &self,
        _owner: &ResourceOwner,
        _state: Option<&SourceState>,
        _take_over: bool,
    ) -> Result<()> {
        Ok(())
    }

    /// Lists the resources of all pipelines on the server. The list is empty if the source cannot list them.
    async fn list_resources(&self) -> Result<Vec<ReplicationResources>> {
        Ok(Vec::new())
    }

    /// Whether the slot that is named after the pipeline has been read past this checkpoint.
    async fn was_read_past(&self, _identity: &str, _state: &SourceState) -> Result<bool> {
        Ok(false)
    }

    /// Whether the server retains its log for the pipeline. If so, an abandoned resource fills the server's disk.
    fn retains_log(&self) -> bool {
        false
    }

    /// Describes the resource that the user has named in the settings, such as "the consumer group x". A run would use
    /// this resource, whoever created it.
    fn user_named_resource(&self) -> Option<String> {
        None
    }

    /// Whether the pipeline's resources on the server allow a run to resume from this checkpoint.
    async fn can_resume(&self, _owner: &ResourceOwner, _state: &SourceState) -> Result<bool> {
        Ok(true)
    }

    /// Removes the resources that the pipeline has created. With `take_over`, it also removes those that the settings
    /// name. Returns one line for the user about each resource. The pipeline can still be run again.
    async fn tear_down(
        &self,
        _owner: &ResourceOwner,
        _state: Option<&SourceState>,
        _take_over: bool,
    ) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Removes one pipeline's slot and publications. Returns one line for the user about each slot or publication.
    async fn remove(&self, _holding: &ReplicationResources) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}
