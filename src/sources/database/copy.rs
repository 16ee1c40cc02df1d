//! How far one table's copy has got.

use serde::{Deserialize, Serialize};

use super::Log;
use crate::connector::Bound;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Chunks {
    /// The rows up to this key are copied, or none are.
    After(Option<Bound>),
    Done,
    /// It has to be started over.
    Void,
}

pub(super) struct Copy<L: Log> {
    /// Tells this copy's messages from those of one that it has replaced.
    pub generation: u64,
    pub chunks: Chunks,
    /// Where in the log the table may be published.
    pub handover: Option<L::Mark>,
    /// How often its job has failed since the last whole chunk.
    pub failures: u32,
    pub restarts: u32,
    /// How often its job has given way to a statement that needed the table's lock.
    pub interruptions: u32,
    /// Why the table needs the copy, if that waits for the end of a pause. It starts over then, and until then it
    /// reads nothing and takes nothing from the log.
    pub deferred: Option<String>,
    /// Whether it is read in one snapshot.
    pub exact: bool,
    pub snapshot: Option<L::Snapshot>,
    /// Whether a cascade has reached it. Its chunks are yet to undergo that, and no checkpoint holds it.
    pub cascaded: bool,
    /// Whether the log has brought it a row with absent values.
    pub has_partial_rows: bool,
    /// Why it is void, if that is due to the table's types.
    pub retyped: Option<&'static str>,
    /// Whether this run has sent the sink any rows of the table since the copy began.
    pub has_sent_rows: bool,
}

impl<L: Log> Copy<L> {
    pub fn new(generation: u64, chunks: Chunks, exact: bool) -> Self {
        Self {
            generation,
            chunks,
            handover: None,
            failures: 0,
            restarts: 0,
            interruptions: 0,
            deferred: None,
            exact,
            snapshot: None,
            cascaded: false,
            has_partial_rows: false,
            retyped: None,
            has_sent_rows: false,
        }
    }

    /// A chunk's bound is a value of the key, which must not be stored if that is hidden.
    pub fn saved(&self, is_key_hidden: bool) -> Chunks {
        match self.chunks {
            _ if self.exact || self.deferred.is_some() => Chunks::Void,
            Chunks::After(_) if self.cascaded => Chunks::Void,
            Chunks::After(Some(_)) if is_key_hidden => Chunks::Void,
            _ => self.chunks.clone(),
        }
    }
}
