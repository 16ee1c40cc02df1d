//! Reads a pipeline's tables for `inlet verify`, with the same queries and types as the pipeline's copies. The pipeline
//! may be running at the same time.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::BoxFuture;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::copies::ChunkProgress;
use super::copy_job::{JobEvent, JobId, JobMessage, JobSettings};
use super::saved_state::{SavedDatabaseState, SavedTable};
use super::table_read::TableRead;
use super::{CopyJob, CopyLimits, LogReader, SourceSchema};
use crate::changelog::{SourceState, TableId, TableSchema};
use crate::connector::masks::Masks;
use crate::connector::{CopyConnections, InspectedTable, Inspection, RangeScan, RangeStarts, ScanItem, TableWaits};
use crate::environment::Job;
use crate::error::{Error, Result};
use crate::sources::mapping::MappingPlan;
use crate::units::MIB;

/// A table is read in ranges of its key, one chunk each. Small ranges make it cheap to read a few rows again. The
/// bounds of all ranges are kept, so a huge table gets larger ranges.
const MIN_ROWS_PER_RANGE: u64 = 4096;
const MAX_RANGES: u64 = 1 << 16;
/// This buffer keeps the server busy while the receiver handles rows of the lake table.
const READ_CHANNEL_CAPACITY: usize = 16;
/// How much of a range may wait while other connections read earlier ranges.
const RANGE_BUFFER_BYTES: usize = 8 * MIB;

/// A table as the catalog has it now.
pub struct ListedTable {
    /// The column names. `None` for a MongoDB collection, whose documents decide the columns.
    pub columns: Option<Vec<String>>,
    pub estimated_rows: u64,
}

pub fn inspect<L: LogReader>(
    state: &SourceState,
    mut catalog: BTreeMap<TableId, ListedTable>,
    limits: CopyLimits,
    copy: impl Fn(Arc<L::SourceSchema>, CopyJob<L>) -> BoxFuture<'static, Result<()>> + Clone + Send + Sync + 'static,
) -> Result<Inspection> {
    let saved: SavedDatabaseState<L::SourceSchema> = state.details.read()?;
    let (mut tables, throttle) = (BTreeMap::new(), limits.throttle());
    let connections = CopyConnections::new(limits.connections);
    for table in saved.tables {
        let (plan, listed) = (Arc::new(table.plan(&saved.mapping)), catalog.remove(&table.id));
        let SavedTable { id, source_schema, .. } = table;
        let (schema, is_cascade_target, is_polled) =
            (plan.lake_schema.clone(), source_schema.is_cascade_target(), source_schema.is_polled());
        let estimated_rows = listed.as_ref().map_or(0, |listed| listed.estimated_rows);
        let schema_drift = schema_drift(&id, &plan.decoded_schema, listed);
        let range_rows = (estimated_rows / MAX_RANGES).clamp(MIN_ROWS_PER_RANGE, 1 << 30) as u32;
        let (copy, throttle, table, connections) = (copy.clone(), throttle.clone(), id.clone(), connections.clone());
        let reader = move |starts: RangeStarts, masks: Masks| {
            let settings = JobSettings {
                table: table.clone(),
                schema: plan.decoded_schema.clone(),
                excluded_columns: masks.excluded_columns(&table),
                masks,
                restarts: 0,
                snapshot_progress: None,
                ranges: None,
                waits: TableWaits::default(),
                throttle: throttle.clone(),
            };
            let (copy, source_schema) = (copy.clone(), source_schema.clone());
            let mut read = TableRead {
                settings,
                copy: Box::new(move |job| copy(source_schema.clone(), job)),
                after: None,
                later_starts: None,
                max_chunk_rows: range_rows,
                buffer_bytes: RANGE_BUFFER_BYTES,
                connections: connections.clone(),
            };
            if let Some(mut starts) = starts.map(Vec::into_iter) {
                // Rows inserted since the first pass make a range longer, so the chunk has to be larger to reach its
                // end.
                read.max_chunk_rows *= 2;
                read.after = starts.next().flatten();
                read.later_starts = Some(starts.flatten().collect());
            }
            let job_id = JobId { table: table.clone(), generation: 0, started_at: Instant::now() };
            let (job_sender, messages) = mpsc::channel(1);
            let (sender, items) = mpsc::channel(READ_CHANNEL_CAPACITY);
            let (copying, forwarding) =
                (read.run(job_id, job_sender), forward_job_messages(table.clone(), messages, plan.clone(), sender));
            RangeScan { items, job: Job::spawn(async move { futures::try_join!(copying, forwarding).map(drop) }) }
        };
        let (reader, masks) = (Box::new(reader), Masks::default());
        tables.insert(
            id,
            InspectedTable { schema, estimated_rows, schema_drift, is_cascade_target, is_polled, masks, reader },
        );
    }
    Ok(Inspection { tables, unfollowed_tables: catalog.into_keys().collect(), connections })
}

/// How the catalog's table differs from the one that the checkpoint knows, if it does.
fn schema_drift(id: &TableId, known: &TableSchema, listed: Option<ListedTable>) -> Option<String> {
    let Some(listed) = listed else { return Some(format!("the source has no table {id}")) };
    let names = listed.columns?;
    let added = names.iter().find(|name| known.column(name).is_none());
    let gone = || known.columns.iter().find(|column| !names.contains(&column.name));
    (added.map(|name| format!("{id} has a column `{name}` that the pipeline does not know")))
        .or_else(|| gone().map(|column| format!("{id} no longer has the column `{}`", column.name)))
}

/// Turns a job's messages into [`ScanItem`]s, with the rows converted to the lake's types.
async fn forward_job_messages<L: LogReader>(
    id: TableId,
    mut messages: mpsc::Receiver<JobMessage<L>>,
    plan: Arc<MappingPlan>,
    pieces: mpsc::Sender<ScanItem>,
) -> Result<()> {
    let send = async |piece| pieces.send(piece).await.map_err(|_| Error::internal("the reading has ended"));
    while let Some((_, event)) = messages.recv().await {
        match event {
            JobEvent::Rows(rows, _) => {
                let unknown = || {
                    Error::diverged(&id, format!("{id} has a value that does not fit its column's type in the lake"))
                };
                send(ScanItem::Rows(plan.convert_without_widening(&rows, true)?.ok_or_else(unknown)?)).await?;
                if plan.formats_copies_differently() {
                    send(ScanItem::RowsInLogFormat(plan.convert_without_widening(&rows, false)?.ok_or_else(unknown)?))
                        .await?;
                }
            }
            JobEvent::Progress { chunks: ChunkProgress::After(Some(bound)), .. } => {
                send(ScanItem::NextRange(bound)).await?
            }
            JobEvent::Progress { .. } => {}
            // No log is read here, so nothing has to be paused. A job that fails reports its own error.
            JobEvent::TakeSnapshot { paused, taken } => {
                let _ = (paused.send(()), taken.await);
            }
            JobEvent::DeadLetter(letter) => {
                return Err(Error::data(format!("{id}: {}", letter.error)).help("correct or delete it at the source"));
            }
            JobEvent::SchemaGrew { .. } => {
                return Err(Error::diverged(
                    &id,
                    format!("{id} has a field or a type that the pipeline does not know"),
                ));
            }
            JobEvent::Abandoned(reason) => {
                let error = Error::unreachable(format!("cannot read {id} to its end: {reason}"));
                return Err(error.help("run the command again"));
            }
            JobEvent::Failed(error) => return Err(error),
        }
    }
    Ok(())
}
