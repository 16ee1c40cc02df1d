//! What a pipeline has on its source's server, and how it tells that server from others.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::changelog::SourceState;
use crate::error::Result;
use crate::storage::{Folder, Place};

/// Where a pipeline's checkpoints are kept.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Home {
    #[serde(flatten)]
    pub place: Place,
    /// The [stamp](Folder::stamp) of a file beside the checkpoints.
    pub stamp: Option<String>,
    /// How often the place or the stamp has changed. Of two homes of one pipeline, the one with more moves is the later.
    pub moves: u64,
}

/// A pipeline, as the owner of slots, publications, consumer groups and subscriptions.
#[derive(Clone)]
pub struct Owner {
    /// Unique to the pipeline and its warehouse, and the same in every run. What the pipeline creates is named after it.
    pub identity: String,
    /// Whether the pipeline had another identity before, as in a copy of a warehouse. Its checkpoint may then name what
    /// belongs to the original.
    pub had_another_identity: bool,
    pub home: Home,
    /// The folder of the checkpoints, where the source can note what it is about to create.
    pub folder: Folder,
}

/// A slot or publications that some pipeline keeps on the server. That pipeline may belong to another warehouse.
pub struct Holding {
    /// The identity of the pipeline that created it.
    /// `None` for a slot that the source's settings name, and that no pipeline is known to have created.
    pub identity: Option<String>,
    pub whereabouts: Whereabouts,
    /// The name of its slot, also if only its publications are left.
    pub slot: String,
    /// Whether a user chose that name. Another program may then have created a slot of that name since.
    pub is_named_by_user: bool,
    /// Whether the source's settings name this slot.
    pub is_asked_for: bool,
    pub is_being_read: bool,
    /// Such as "the replication slot x, which holds 5 MiB of log".
    pub description: String,
}

/// What the server knows of the warehouse of a [`Holding`].
pub enum Whereabouts {
    Known(Home),
    /// The server has only the [digests](Place::digests) of the warehouse's place.
    Digests([String; 2]),
    Unknown,
}

/// The capability to tell a source's server from others, and to manage what that server keeps for pipelines. Only
/// `tear_down` and `remove` change anything, or can disturb a pipeline that is running.
#[async_trait]
pub trait Footprint: Send + Sync {
    /// What errors call the server, such as "MySQL server".
    fn kind_of_server(&self) -> &'static str;

    /// A text that is the same under all of the server's addresses. A failover or a restart may change it.
    async fn server_id(&self) -> Result<String>;

    /// Returns true if the server is the one that the checkpoint is from, or has succeeded it in a failover or a
    /// restore. Fails if it is another one, and returns false if that cannot be told.
    async fn recognizes(&self, _state: &SourceState) -> Result<bool> {
        Ok(false)
    }

    /// Fails if a run would have to use or drop something that the pipeline did not create.
    async fn require_ownership(&self, _owner: &Owner, _state: Option<&SourceState>, _take_over: bool) -> Result<()> {
        Ok(())
    }

    /// What all pipelines keep on the server, where that can be listed.
    async fn holdings(&self) -> Result<Vec<Holding>> {
        Ok(Vec::new())
    }

    /// Whether the slot that is named after the pipeline has been read past this checkpoint.
    async fn was_read_past(&self, _identity: &str, _state: &SourceState) -> Result<bool> {
        Ok(false)
    }

    /// Whether the server keeps its log for the pipeline, so that what is left behind fills a disk.
    fn holds_log(&self) -> bool {
        false
    }

    /// What the user has named in the settings and a run would use, whoever created it, such as "the consumer group x".
    fn named_by_user(&self) -> Option<String> {
        None
    }

    /// Whether what the server keeps lets a run carry on from this checkpoint.
    async fn can_resume(&self, _owner: &Owner, _state: &SourceState) -> Result<bool> {
        Ok(true)
    }

    /// Removes what the pipeline has created, and with `take_over` also what its settings name. Returns a line for each
    /// thing. The pipeline can still be run again.
    async fn tear_down(&self, _owner: &Owner, _state: Option<&SourceState>, _take_over: bool) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Removes one of the [holdings](Self::holdings). Returns a line for each thing.
    async fn remove(&self, _holding: &Holding) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}
