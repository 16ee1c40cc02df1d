//! The state of the binlog reader that a checkpoint stores, and the check of whether the server can resume from it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::foreign_keys::ForeignKeyEdge;
use super::marker::LastCommitMarker;
use super::position::ExecutedSet;
use super::replication::{self, ReplicationTrace, UNLOGGED_CHANGES};
use super::statement_writes::NewerCatalog;
use super::unlogged::UnloggedChanges;
use super::xa::BufferedXaEvents;
use super::{Config, server_log};
use crate::error::{Kind, Result};
use crate::sources::database::SERVER_RESTORED_REASON;

#[derive(Serialize, Deserialize)]
pub struct LogState {
    /// The name of the server whose log was read. See [`server_log::server_name`].
    pub server: String,
    pub executed: ExecutedSet,
    /// The foreign keys of tables that are not followed, and that a cascade can pass through.
    pub unfollowed_keys: BTreeSet<ForeignKeyEdge>,
    /// The XA transactions that are neither committed nor rolled back yet, by their id.
    pub prepared: BTreeMap<String, BufferedXaEvents>,
    #[serde(rename = "landmark")]
    pub marker: Option<LastCommitMarker>,
    /// What the server had replicated when its tables were last copied, if it does not log what it replicates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replicated: Option<ReplicationTrace>,
    #[serde(default)]
    pub unlogged: UnloggedChanges,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub catalog_lead: Option<NewerCatalog>,
}

/// The server that a run is about to read.
pub struct SourceServer<'a> {
    pub config: &'a Config,
    pub connection: &'a mut Connection,
    pub name: String,
    pub has_gtids: bool,
    /// The id under which inlet reads the log.
    pub reader_id: u32,
}

impl SourceServer<'_> {
    /// Returns the state that the run starts with. If the log has a gap after the `saved` state, the run starts at the
    /// log's present end instead, and the second value says why every table has to be copied again.
    pub async fn resume(mut self, mut saved: Option<LogState>) -> Result<(LogState, Option<String>)> {
        // The server may have been restarted with a filter since the process began.
        server_log::require_unfiltered_log(self.connection).await?;
        let logs_all = replication::logs_replica_updates(self.connection).await?;
        if !logs_all && replication::is_running(self.connection).await? {
            return Err(replication::unlogged_replica_error(self.connection, Kind::Unreachable));
        }
        let trace = ReplicationTrace::read(self.connection).await?;
        let gap = match &mut saved {
            Some(saved) => self.find_gap(saved, &trace, logs_all).await?,
            None => None,
        };
        let (server, replicated) = (self.name, (!logs_all).then_some(trace));
        let state = match saved.filter(|_| gap.is_none()) {
            Some(saved) => LogState { server, replicated, ..saved },
            None => LogState {
                server,
                executed: server_log::executed_set(self.connection, self.has_gtids).await?,
                unfollowed_keys: BTreeSet::new(),
                prepared: BTreeMap::new(),
                marker: None,
                replicated,
                unlogged: UnloggedChanges::default(),
                catalog_lead: None,
            },
        };
        Ok((state, gap))
    }

    async fn find_gap(
        &mut self,
        saved: &mut LogState,
        trace: &ReplicationTrace,
        logs_all: bool,
    ) -> Result<Option<String>> {
        let same_server = saved.server == self.name;
        // The marker names a file, and each server has files of its own.
        saved.marker.take_if(|_| !same_server);
        let has_unlogged_changes = match saved.replicated.as_ref().filter(|_| same_server) {
            Some(earlier) => trace.has_advanced_since(earlier),
            None => !logs_all && trace.may_be_ahead_of(&saved.executed),
        };
        if let Some(marker) = &saved.marker
            && marker.is_missing_from_log(self.connection, &self.config.server, self.reader_id).await?
        {
            Ok(Some(SERVER_RESTORED_REASON.to_owned()))
        } else if !server_log::can_resume_from(self.connection, &saved.executed, same_server).await? {
            Ok(Some(format!("the server has purged its log after {}, where this pipeline stopped", saved.executed)))
        } else {
            Ok(has_unlogged_changes.then(|| UNLOGGED_CHANGES.to_owned()))
        }
    }
}
