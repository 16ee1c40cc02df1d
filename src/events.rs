//! Typed events: the things that happen to a pipeline and that people and programs watch for.
//!
//! Emitting an event writes its log line and adds one to its counter in the metrics. In the JSON log, the line also has
//! the event's name and fields, so a program never has to search the wording. Messages that are only for people go
//! to `tracing` directly.
//!
//! The integration tests compile this file too, to read the JSON log, so it imports nothing from the rest of the crate.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::{Mutex, PoisonError};

use serde::Serialize;

/// How often this process has emitted each event, by name.
static COUNTS: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

/// Users see the names of the variants and fields in the JSON log and the metrics, and `docs/monitoring.md` lists them.
#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(serde::Deserialize))]
#[serde(tag = "event", rename_all = "snake_case")]
#[rustfmt::skip]
pub enum InternalEvent {
    PipelineStarted { pipeline: String, source: String, sink: String },
    /// A key of the pipeline file, or a table option, is accepted but changes nothing that inlet does.
    SettingIgnored { key: String, reason: String },
    CatalogListening { warehouse: String, url: String },
    StatusPageListening { url: String },
    /// A connection has failed. After the pause, the pipeline starts again from its last checkpoint.
    Retrying { error: String, pause: String },
    /// Another member of the consumer group has committed first, so this one discards what it has buffered.
    GroupOvertook { error: String },
    PartitionsAssigned { count: usize },
    /// A new token for Kafka cannot be fetched, while the present one is still valid. Later tries do not repeat the event.
    TokenRenewalFailed { error: String },
    /// The first copy of a table has started.
    CopyStarted { table: String },
    /// A table is followed from here on, without the rows that it already has.
    CopySkipped { table: String },
    /// A table is being copied again. `routine` is true for a table that is copied regularly because the log lacks some
    /// of its changes.
    RecopyStarted { table: String, reason: String, routine: bool },
    /// Some partitions of a table have come or gone, so the rows within their bounds are deleted or copied again.
    PartialCopyStarted { table: String },
    /// The source has renamed a table, whose rows are taken from the lake if that is exact.
    TableRenamed { table: String, from: String },
    /// A table has needed so many copies lately that the next one has to wait.
    RecopyDeferred { table: String, reason: String },
    /// The connection of a table's copy has failed, while the log is still being read. The copy goes on after the pause.
    CopyRetrying { table: String, error: String, pause: String },
    /// A copy or `verify` reads one table on this many connections, which is more than before.
    CopyConnectionAdded { table: String, connections: usize },
    CopyFinished { table: String, rows: u64 },
    /// What inlet derived from the log has turned out to be wrong or incomplete. Only a new copy can repair the table.
    TableDiverged { table: String, cause: String },
    /// A fault concerns only this table, so it is set aside while the others go on. A try that fails in the same way does
    /// not repeat the event.
    TableFailed { table: String, error: String, help: String },
    /// Tables of this kind cannot be mirrored.
    TableSkipped { table: String, reason: String },
    /// A table that had failed or was skipped has been copied, and is current again.
    TableRecovered { table: String },
    ColumnWidened { table: String, column: String, from: String, to: String },
    /// A schema change requires all of a lake table's files to be rewritten.
    RewriteStarted { table: String },
    /// A lake table has outgrown its buckets, which are now being split in the background.
    RescaleStarted { table: String, buckets: i32 },
    /// The source has lost the pipeline's position, so a tag now keeps the rows that the lake table had.
    RowsRescued { table: String, tag: String },
    /// An outside catalog has a new entry for the table.
    TableRegistered { table: String, catalog: String },
    TableUnregistered { table: String, catalog: String },
    /// The catalog answers, but the table's entry cannot be made or updated. A try that fails in the same way does not
    /// repeat the event.
    RegistrationRefused { table: String, catalog: String, error: String, help: String },
    /// The pipeline goes on, and tries the catalog again after growing pauses.
    CatalogUnreachable { catalog: String, error: String, help: String },
    CatalogRecovered { catalog: String },
    /// The format of a topic or a file was recognized from its first message.
    FormatDetected { origin: String, format: String },
    /// A schema registry has failed, or lacks a schema that another of its nodes may have. It is asked again after the pause.
    RegistryRetrying { error: String, pause: String },
    /// A replay of dead letters has ended. The next checkpoint commits it.
    DeadLettersReplayed { replayed: u64, remaining: u64 },
    /// Pulsar has moved the subscription past `entry`, the last one that was read, so the partition is read again from there.
    SubscriptionMoved { topic: String, partition: i32, entry: String },
    /// Some chunks in Pulsar do not make a whole message. `entry` is one of them.
    ChunksSkipped { topic: String, partition: i32, entry: String, reason: String },
    /// A file ends in the middle of a message or an array. `detail` names the line.
    FileIncomplete { path: String, detail: String },
    /// MongoDB can no longer return documents as they were at the time of a change.
    DocumentVersionsExpired { table: String },
    /// MySQL holds a logged transaction back until a semi-synchronous replica has it.
    WaitingForReplica,
    /// A MongoDB transaction has committed on only some of its shards so far.
    WaitingForShards,
}

impl InternalEvent {
    /// Writes the log line and counts the event. The count does not depend on the log level.
    pub fn emit(self) {
        let json = serde_json::to_value(&self).unwrap_or_default();
        let name = json["event"].as_str().unwrap_or_default().to_owned();
        *COUNTS.lock().unwrap_or_else(PoisonError::into_inner).entry(name).or_default() += 1;
        match self {
            // The warning about the new copy follows, and repeats the cause.
            Self::TableDiverged { .. } => tracing::debug!(%json, "{self}"),
            Self::Retrying { .. }
            | Self::TokenRenewalFailed { .. }
            | Self::RecopyStarted { routine: false, .. }
            | Self::RecopyDeferred { .. }
            | Self::CopyRetrying { .. }
            | Self::TableFailed { .. }
            | Self::TableSkipped { .. }
            | Self::RowsRescued { .. }
            | Self::RegistrationRefused { .. }
            | Self::CatalogUnreachable { .. }
            | Self::SubscriptionMoved { .. }
            | Self::ChunksSkipped { .. }
            | Self::FileIncomplete { .. }
            | Self::DocumentVersionsExpired { .. } => tracing::warn!(%json, "{self}"),
            _ => tracing::info!(%json, "{self}"),
        }
    }
}

/// How often this process has emitted each event, by name. An event that has not happened is left out.
pub fn counts() -> BTreeMap<String, u64> {
    COUNTS.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

/// The text of the log line.
impl Display for InternalEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PipelineStarted { pipeline, source, sink } => {
                write!(f, "pipeline `{pipeline}`: {source} into {sink}")
            }
            Self::SettingIgnored { key, reason } => write!(f, "`{key}` has no effect in inlet. {reason}"),
            Self::CatalogListening { warehouse, url } => {
                write!(f, "the REST catalog of {warehouse}, for Paimon and Iceberg, is at {url}")
            }
            Self::StatusPageListening { url } => write!(f, "the status page is at {url}"),
            Self::Retrying { error, pause } => write!(f, "{error}; trying again from the last checkpoint in {pause}"),
            Self::GroupOvertook { error } => write!(f, "{error}; reading again from the group's newest checkpoint"),
            Self::PartitionsAssigned { count } => write!(f, "the group gives this process {count} of its partitions"),
            Self::TokenRenewalFailed { error } => write!(f, "{error}; trying again while Kafka's present token lasts"),
            Self::CopyStarted { table } => write!(f, "copying {table}"),
            Self::CopySkipped { table } => write!(f, "following {table} without a copy"),
            Self::RecopyStarted { table, reason, .. } => write!(f, "copying {table} again: {reason}"),
            Self::PartialCopyStarted { table } => write!(f, "replacing the rows of the changed partitions of {table}"),
            Self::TableRenamed { table, from } => write!(f, "{from} has been renamed to {table}"),
            Self::RecopyDeferred { table, reason } => {
                write!(f, "{table} has needed repeated copies, so the next one is delayed: {reason}")
            }
            Self::CopyRetrying { error, pause, .. } | Self::RegistryRetrying { error, pause } => {
                write!(f, "{error}; trying again in {pause}")
            }
            Self::CopyConnectionAdded { table, connections } => {
                write!(f, "reading {table} on {connections} connections")
            }
            Self::CopyFinished { table, rows } => write!(f, "copied {table}: {rows} rows"),
            Self::TableDiverged { table, cause } => write!(f, "{table} has diverged from its source: {cause}"),
            Self::TableFailed { table, error, help } => {
                write!(f, "{table} has failed and will be tried again, while the other tables go on: {error}; {help}")
            }
            Self::TableSkipped { table, reason } => write!(f, "{table} is skipped: {reason}"),
            Self::TableRecovered { table } => write!(f, "{table} is no longer set aside"),
            Self::ColumnWidened { table, column, from, to } => write!(f, "{table}.{column} widens from {from} to {to}"),
            Self::RewriteStarted { table } => write!(f, "rewriting the files of {table}"),
            Self::RescaleStarted { table, buckets } => write!(f, "rescaling {table} to {buckets} buckets"),
            Self::RowsRescued { table, tag } => {
                write!(f, "the tag {tag} keeps the rows of {table}, in case its source was restored")
            }
            Self::TableRegistered { table, catalog } => write!(f, "registered {table} in {catalog}"),
            Self::TableUnregistered { table, catalog } => write!(f, "removed {table} from {catalog}"),
            Self::RegistrationRefused { table, catalog, error, help } => {
                write!(f, "{table} is not current in the catalog {catalog}: {error}; {help}")
            }
            Self::CatalogUnreachable { catalog, error, help } => {
                write!(f, "cannot reach the catalog {catalog}, which will catch up later: {error}; {help}")
            }
            Self::CatalogRecovered { catalog } => write!(f, "the catalog {catalog} answers again"),
            Self::FormatDetected { origin, format } => write!(f, "{origin} holds {format}"),
            Self::DeadLettersReplayed { replayed, remaining } => {
                write!(f, "replayed {replayed} dead letters; {remaining} remain, each with its reason in `error`")
            }
            Self::SubscriptionMoved { topic, partition, entry } => write!(
                f,
                "unread messages of {topic}, partition {partition}, may have expired or been skipped; reading again from {entry}"
            ),
            Self::ChunksSkipped { topic, partition, entry, reason } => {
                write!(f, "skipping the chunked message at {entry} of {topic}, partition {partition}: {reason}")
            }
            Self::FileIncomplete { path, detail } => write!(f, "{path}, {detail}, which is left for the next run"),
            Self::DocumentVersionsExpired { table } => write!(
                f,
                "the server no longer has the document versions for changes of {table}, so the next checkpoint \
                 waits until the backlog is read; a larger minSnapshotHistoryWindowInSeconds prevents this"
            ),
            Self::WaitingForReplica => write!(f, "waiting for a replica to acknowledge a logged transaction"),
            Self::WaitingForShards => write!(f, "waiting for a transaction to commit on all of its shards"),
        }
    }
}
