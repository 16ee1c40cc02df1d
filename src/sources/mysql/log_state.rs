//! The state of the binlog reader that a checkpoint stores, and the check of whether the server can resume from it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::failover::{self, LOST_IN_FAILOVER, Succession};
use super::foreign_keys::ForeignKeyEdge;
use super::marker::LastCommitMarker;
use super::position::ExecutedSet;
use super::replication::{self, ReplicationTrace, UNLOGGED_CHANGES};
use super::statement_writes::NewerCatalog;
use super::unlogged::UnloggedChanges;
use super::xa::BufferedXaEvents;
use super::{Config, server_log};
use crate::connector::SourceContext;
use crate::error::{Kind, Result};
use crate::sources::database::{NEW_SERVER_REASON, SERVER_RESTORED_REASON};

#[derive(Serialize, Deserialize)]
pub struct LogState {
    /// The name of the server whose log was read. See [`server_log::server_name`].
    pub server: String,
    pub executed: ExecutedSet,
    /// The foreign keys of tables that the pipeline does not follow, but through which a cascading delete or update can
    /// reach a followed table.
    pub unfollowed_keys: BTreeSet<ForeignKeyEdge>,
    /// The XA transactions that are neither committed nor rolled back yet, by their id.
    pub prepared: BTreeMap<String, BufferedXaEvents>,
    /// The binlog file and offset that were read last. They reveal a server that was restored from an older backup.
    #[serde(rename = "landmark")]
    pub marker: Option<LastCommitMarker>,
    /// How far the server had replicated from another server when its tables were last copied. This is set only if the
    /// server does not write replicated changes to its own binlog.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replicated: Option<ReplicationTrace>,
    /// The tables whose rows can change without row events in the binlog, such as MERGE and MEMORY tables.
    #[serde(default)]
    pub unlogged: UnloggedChanges,
    /// This is set if logged statements were analyzed with a catalog that is newer than the position in `executed`.
    #[serde(rename = "catalog_lead", default, skip_serializing_if = "Option::is_none")]
    pub newer_catalog: Option<NewerCatalog>,
}

/// The server that a run is about to read.
pub struct SourceServer<'a> {
    pub config: &'a Config,
    pub start: &'a SourceContext,
    pub connection: &'a mut Connection,
    pub name: String,
    pub has_gtids: bool,
    /// The server id that inlet presents as a replica when it reads the binlog.
    pub reader_id: u32,
}

impl SourceServer<'_> {
    /// Returns the state that the run starts with. If the log has a gap after the `saved` state, the run starts at the
    /// log's present end instead, and the second value says why every table has to be copied again.
    pub async fn resume(mut self, mut saved: Option<LogState>) -> Result<(LogState, Option<String>)> {
        // The server may have been restarted with `binlog-do-db` or `binlog-ignore-db` since this process began.
        server_log::require_unfiltered_log(self.connection).await?;
        let logs_replica_updates = replication::logs_replica_updates(self.connection).await?;
        if !logs_replica_updates && replication::is_running(self.connection).await? {
            // The kind `Unreachable` makes the pipeline wait and try again, instead of stopping.
            return Err(replication::unlogged_replica_error(self.connection, Kind::Unreachable));
        }
        let trace = ReplicationTrace::read(self.connection).await?;
        let gap = match &mut saved {
            Some(_) if self.start.is_new_server => Some(NEW_SERVER_REASON.to_owned()),
            Some(saved) => self.find_gap(saved, &trace, logs_replica_updates).await?,
            None => None,
        };
        let (server, replicated) = (self.name, (!logs_replica_updates).then_some(trace));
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
                newer_catalog: None,
            },
        };
        Ok((state, gap))
    }

    /// Returns why the binlog lacks changes that were made after the `saved` state, or `None` if it has them all.
    async fn find_gap(
        &mut self,
        saved: &mut LogState,
        trace: &ReplicationTrace,
        logs_replica_updates: bool,
    ) -> Result<Option<String>> {
        let same_server = saved.server == self.name;
        if !same_server && let Some(reason) = self.find_gap_on_other_server(saved).await? {
            return Ok(Some(reason.to_owned()));
        }
        // The marker names a binlog file, so it means nothing on another server.
        saved.marker.take_if(|_| !same_server);
        let has_unlogged_changes = match saved.replicated.as_ref().filter(|_| same_server) {
            Some(earlier) => trace.has_advanced_since(earlier),
            None => !logs_replica_updates && trace.may_be_ahead_of(&saved.executed),
        };
        if let Some(marker) = &saved.marker
            && marker.is_missing_from_log(self.connection, &self.config.server, self.reader_id).await?
        {
            Ok(Some(SERVER_RESTORED_REASON.to_owned()))
        } else if !server_log::can_resume_from(self.connection, &saved.executed).await? {
            Ok(Some(format!("the server has purged its log after {}, where this pipeline stopped", saved.executed)))
        } else {
            Ok(has_unlogged_changes.then(|| UNLOGGED_CHANGES.to_owned()))
        }
    }

    /// Returns why every table has to be copied again, or `None` if the server has all transactions up to the `saved`
    /// position. Fails if the server may still receive the missing ones, or if it is unrelated to the old server.
    async fn find_gap_on_other_server(&mut self, saved: &LogState) -> Result<Option<&'static str>> {
        let succession = failover::examine(self.connection, &saved.executed).await?;
        let is_replicating = replication::is_running(self.connection).await?;
        let by_gtid = self.has_gtids && !matches!(saved.executed, ExecutedSet::Before(_));
        match succession {
            Succession::Complete => Ok(None),
            Succession::Diverged => Ok(Some(LOST_IN_FAILOVER)),
            Succession::Behind if is_replicating => Err(failover::behind_error(&saved.executed)),
            _ if self.start.accepts_new_server => Ok(Some(NEW_SERVER_REASON)),
            Succession::Behind => Err(failover::behind_error(&saved.executed)),
            // A replica looks unrelated until it has applied a transaction from the pipeline's primary, so it is waited
            // for.
            Succession::Unrelated if is_replicating && by_gtid => Err(failover::behind_error(&saved.executed)),
            Succession::Unrelated => Err(failover::other_server_error()),
        }
    }
}
