//! The simulation's source. It runs the shared loop and copy code of the database sources against a model database.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use twox_hash::XxHash64;

use super::database::{
    COPIED_ROWS_CHANGED_REASON, CopyFn, CopyJob, CopyLimits, LogReader, SnapshotProgress, SourceSchema, Tables, follow,
    truncate,
};
use super::mapping::TypeMapping;
use super::rows::RowBuffer;
use crate::changelog::{
    ColumnOrigin, Datum, OldRowCompleteness, Position, RowKind, SizeEstimate, TableId, TableSchema,
};
use crate::connector::{ConnectorDefaults, Link, Source, SourceDescriptor};
use crate::error::{Error, Result};
use crate::settings::Block;
use crate::simulation::Process;
use crate::simulation::database::{DisconnectPoint, LogEntry, Row};

pub struct ModelSource(pub Process);

#[async_trait]
impl Source for ModelSource {
    /// Commands use the descriptor to find out whether a source can copy a table again.
    fn descriptor(&self) -> &'static SourceDescriptor {
        &super::mysql::DESCRIPTOR
    }

    fn describe(&self) -> String {
        "a model".into()
    }

    fn default_name(&self) -> String {
        "shop".into()
    }

    async fn check(&self) -> Result<()> {
        // `call` simulates a request that may fail. Its first argument multiplies the probability of a fault.
        self.0.call(1, |_| ()).await
    }

    async fn run(&self, Link { context, output, requests, mut acknowledged }: Link) -> Result<()> {
        let (process, mut block) = (self.0.clone(), Block::new("source"));
        process.note_connection();
        block.set("scan.incremental.snapshot.chunk.size", "2");
        let defaults = ConnectorDefaults {
            is_mirror_mode: true,
            is_batch_mode: false,
            copy_connections: 2,
            copy_rate: None,
            take_over: false,
        };
        let (limits, mapping) = (CopyLimits::parse(&mut block, defaults)?, TypeMapping::parse(&mut block, true)?);
        let mut tables = Tables::open(output, &context, mapping).await?;
        let resumed = context.resume_state.as_ref().map(|state| state.position.0.parse().unwrap());
        let decoded_position = resumed.unwrap_or(process.database().end_position());
        let mut log = ModelLog { decoded_position, process, step: 0, is_disconnected: Arc::default() };
        for id in self.0.database().transaction_at(log.decoded_position).state.keys().filter(|_| resumed.is_none()) {
            log.copy_again(&mut tables, id, "").await?;
        }
        let acknowledging = async {
            while acknowledged.changed().await.is_ok() {
                let position = acknowledged.borrow_and_update().clone();
                self.0.acknowledge(position.unwrap().0.parse().unwrap()).await?;
            }
            Ok(())
        };
        futures::try_join!(follow(log, tables, requests, &context, limits), acknowledging).map(drop)
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct ModelSchema {
    schema: TableSchema,
    revision: usize,
    /// The log position at which the table's copy starts.
    copied_from: usize,
}

impl SourceSchema for ModelSchema {
    fn schema(&self) -> TableSchema {
        self.schema.clone()
    }

    fn column_origins(&self, before: &Self) -> Vec<ColumnOrigin> {
        ColumnOrigin::by_name(&self.schema, |name| before.schema.column(name).is_some())
    }
}

struct ModelLog {
    process: Process,
    decoded_position: usize,
    /// How many entries of the next transaction have been decoded.
    step: usize,
    /// Set by a copy that finds that all connections have broken.
    is_disconnected: Arc<AtomicBool>,
}

fn unreadable_error(id: &TableId) -> Error {
    Error::setup(format!("the user may not read {id}")).help("grant the privilege")
}

fn append(rows: &mut RowBuffer, row: &Row, kind: RowKind) -> Result<()> {
    row.iter().enumerate().try_for_each(|(column, value)| rows.put(column, Ok(value.clone())))?;
    rows.builder.end_row_with(kind, OldRowCompleteness::Whole);
    Ok(())
}

fn append_change(rows: &mut RowBuffer, old: Option<&Row>, new: Option<&Row>) -> Result<()> {
    if let Some((old, new)) = old.zip(new).filter(|(old, new)| !rows.schema.key.is_empty() && old[0] == new[0]) {
        if rows.needs_old_images {
            append(rows, old, RowKind::Before)?;
        }
        return append(rows, new, RowKind::Update);
    }
    old.map_or(Ok(()), |old| append(rows, old, RowKind::Delete))?;
    new.map_or(Ok(()), |new| append(rows, new, RowKind::Insert))
}

/// Appends a change of a row that the table never had, so that the lake diverges from its source.
fn append_phantom(rows: &mut RowBuffer, row: &Row) -> Result<()> {
    if rows.schema.key.is_empty() {
        return append(rows, row, RowKind::Delete);
    }
    rows.put(0, Ok(row[0].clone()))?;
    (1..row.len()).try_for_each(|column| rows.put_absent(column, false))?;
    rows.builder.end_row(RowKind::Update);
    Ok(())
}

impl ModelLog {
    async fn apply(&mut self, tables: &mut Tables<Self>, id: &TableId, step: &LogEntry, position: usize) -> Result<()> {
        let source_schema = tables.source_schema(id).cloned();
        let is_copied =
            tables.copies.awaits_start(id) || tables.copies.snapshot(id).is_some_and(|seen| position <= *seen);
        match (step, source_schema) {
            (_, Some(source_schema)) if position <= source_schema.copied_from => Ok(()),
            (LogEntry::Replace, _) => self.copy_again(tables, id, "it was replaced").await,
            (_, None) | (LogEntry::Grant, _) => Ok(()),
            (LogEntry::Revoke, _) => tables.fail_table(id, unreadable_error(id)).await,
            (LogEntry::Drop, _) => tables.drop_table(id).await,
            (LogEntry::Truncate, _) => truncate(self, tables, id).await,
            (LogEntry::Alter(_), _) if tables.copies.is_copying(id) => {
                self.copy_again(tables, id, "it was altered").await
            }
            (LogEntry::Alter(origins), Some(source_schema)) => {
                let schema = self.process.database().transaction_at(position).state[id].schema.clone();
                tables
                    .alter(
                        id,
                        ModelSchema { schema, revision: position, copied_from: source_schema.copied_from },
                        origins.clone(),
                    )
                    .await
            }
            (LogEntry::Row { .. } | LogEntry::Phantom(_), _) if is_copied => Ok(()),
            (LogEntry::Phantom(row), _) => {
                append_phantom(&mut tables.get_mut(id).unwrap().rows, row)?;
                tables.send_rows(id).await
            }
            (LogEntry::Row { old, new }, _) => {
                append_change(&mut tables.get_mut(id).unwrap().rows, old.as_ref(), new.as_ref())?;
                tables.send_rows(id).await
            }
        }
    }
}

#[async_trait]
impl LogReader for ModelLog {
    type LogPosition = usize;
    type SourceSchema = ModelSchema;
    type Snapshot = usize;

    async fn receive(&mut self) -> Result<()> {
        self.process.database().wait_until_past(self.decoded_position).await;
        Ok(())
    }

    async fn decode(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        let (reached, position) = (self.decoded_position, self.decoded_position + 1);
        if !self.process.call(2, move |process| process.database().has_log_after(reached)).await? {
            return Err(Error::setup("the log is purged"));
        }
        let transaction = self.process.database().transaction_at(position);
        if let Some((id, step)) = transaction.entries.get(self.step) {
            self.apply(tables, id, step, position).await?;
        }
        self.step += 1;
        if self.step >= transaction.entries.len() {
            (self.decoded_position, self.step) = (position, 0);
        }
        Ok(())
    }

    fn in_transaction(&self) -> bool {
        self.step > 0
    }

    fn decoded_position(&self) -> &usize {
        &self.decoded_position
    }

    async fn end_position(&mut self) -> Result<usize> {
        if self.is_disconnected.load(Relaxed) {
            return Err(Error::unreachable("the connection broke"));
        }
        self.process.call(1, |process| process.database().end_position()).await
    }

    async fn reconcile_tables(&mut self, tables: &mut Tables<Self>) -> Result<()> {
        if self.decoded_position == self.process.database().end_position() {
            tables.metrics.lag.set_read_up_to(self.process.env.now());
        }
        Ok(())
    }

    async fn reconcile_table(&mut self, id: &TableId, tables: &mut Tables<Self>) -> Result<()> {
        self.copy_again(tables, id, "its copy has failed").await
    }

    async fn copy_again(&mut self, tables: &mut Tables<Self>, id: &TableId, reason: &str) -> Result<()> {
        self.process.database().check_connection(DisconnectPoint::AtStartOfCopy)?;
        let copied_from = self.end_position().await?;
        let Some(table) = self.process.database().transaction_at(copied_from).state.get(id).cloned() else {
            return if tables.source_schema(id).is_some() { tables.drop_table(id).await } else { Ok(()) };
        };
        if !table.is_readable {
            return tables.fail_table(id, unreadable_error(id)).await;
        }
        let source_schema = ModelSchema { schema: table.schema, revision: table.schema_revision, copied_from };
        tables.start_copy(id, source_schema, SizeEstimate::default(), reason).await
    }

    async fn retry_tables(&mut self, tables: &mut Tables<Self>, ids: &[TableId]) -> Result<()> {
        for id in ids {
            self.copy_again(tables, id, "it was set aside").await?;
            if tables.get(id).is_none() && !tables.is_set_aside(id) {
                tables.drop_table(id).await?;
            }
        }
        Ok(())
    }

    fn note_requested_copies(&mut self, reasons: &BTreeMap<TableId, String>) {
        reasons.iter().for_each(|(table, reason)| self.process.note_copy_request(table, reason));
    }

    async fn wait_until_all_is_visible(&mut self) -> Result<()> {
        Ok(())
    }

    fn copy(&self, source_schema: Arc<ModelSchema>) -> CopyFn<Self> {
        let (process, is_disconnected) = (self.process.clone(), self.is_disconnected.clone());
        Box::new(move |job| Box::pin(copy(process.clone(), is_disconnected.clone(), source_schema.clone(), job)))
    }

    fn position(&self) -> Position {
        Position(self.decoded_position.to_string())
    }

    fn log_state(&self) -> Value {
        Value::Null
    }

    async fn close(self) -> Result<()> {
        Ok(())
    }
}

async fn copy(
    process: Process,
    is_disconnected: Arc<AtomicBool>,
    source_schema: Arc<ModelSchema>,
    mut job: CopyJob<ModelLog>,
) -> Result<()> {
    let (id, key) = (job.table.clone(), |row: &Row| if let Datum::Integer(key) = row[0] { key } else { i64::MAX });
    // The query is slow enough for transactions and checkpoints to happen during a copy. An additional connection is
    // faster, so that chunks end out of order.
    let query_time = std::time::Duration::from_millis(if job.is_additional() { 150 } else { 400 });
    let query = async || {
        tokio::time::sleep(query_time).await;
        let position = process.call(4, |process| process.database().end_position()).await?;
        let table = process.database().transaction_at(position).state.get(&id).cloned();
        if table.as_ref().is_some_and(|table| !table.is_readable) {
            return Err(unreadable_error(&id));
        }
        let table = table.filter(|table| table.schema_revision == source_schema.revision);
        table.map(|table| (position, table.rows)).ok_or_else(|| Error::data("the table has changed"))
    };
    if let Err(error) = process.database().check_connection(DisconnectPoint::DuringCopy) {
        // The failure comes late enough for a checkpoint to happen first.
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        is_disconnected.store(true, Relaxed);
        return Err(error);
    }
    process.database().check_connection(DisconnectPoint::CopyConnection)?;
    if source_schema.schema.key.is_empty() {
        let mut seen = Vec::new();
        let take = async {
            let (position, rows) = query().await?;
            seen = rows;
            Ok(position)
        };
        job.take_snapshot(take).await?;
        let checksum = |rows: &[Row]| XxHash64::oneshot(0, format!("{rows:?}").as_bytes());
        let SnapshotProgress { rows, checksum: saved, .. } = job.snapshot_progress.clone().unwrap_or_default();
        let mut sent = rows as usize;
        if sent > 0 && seen.get(..sent).map(checksum) != Some(saved) {
            return job.abandon(COPIED_ROWS_CHANGED_REASON);
        }
        process.note_chunk((sent > 0).then_some(sent as i64));
        for batch in seen[sent..].chunks(job.chunk_rows as usize) {
            batch.iter().try_for_each(|row| append(&mut job.rows, row, RowKind::Insert))?;
            sent += batch.len();
            job.set_checksum(checksum(&seen[..sent]));
            job.send_rows().await?;
            tokio::time::sleep(query_time / 4).await;
        }
        return job.end_chunk(None).await.map(drop);
    }
    if !job.wait_for_first_chunk().await {
        return Ok(());
    }
    loop {
        let after: Option<i64> = job.resume_after.as_ref().map(|bound| bound[0].parse().unwrap());
        // As with a real server, the chunk's end comes from an earlier state of the table than its rows do.
        let now = process.database().transaction_at(process.database().end_position());
        let mut keys = Vec::from_iter(now.state.get(&id).into_iter().flat_map(|table| &table.rows).map(key));
        keys.retain(|key| Some(*key) > after);
        keys.sort_unstable();
        let last = keys.get(job.chunk_rows as usize - 1).copied();
        let upper = last.map(|last| vec![last.to_string()]);
        job.announce_chunk_end(&upper)?;
        let (_, mut rows) = query().await?;
        rows.retain(|row| Some(key(row)) > after && last.is_none_or(|last| key(row) <= last));
        rows.sort_by_key(key);
        rows.iter().try_for_each(|row| append(&mut job.rows, row, RowKind::Insert))?;
        process.note_chunk(after);
        if !job.end_chunk(upper).await? {
            return Ok(());
        }
    }
}
