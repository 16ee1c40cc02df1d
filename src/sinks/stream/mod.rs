//! Sinks that pass each change on as a message, at least once, with each key's changes in order.
//!
//! A reader of a stream treats the last message of a key as the key's current row. So the sink skips a copied row if it
//! has already sent a change of that key from the log, because the copied row may be older.
//!
//! A stream also cannot rewrite what it has sent. If a table's rows change without row events in the log, the sink
//! sends a truncate and then the whole table again. The exception is a foreign key's action, such as `ON DELETE
//! CASCADE`, which [`cascades`] turns into changes of single rows.

mod cascades;
mod changes_during_copy;
pub mod encoder;
pub mod lines;
pub mod partitioning;
pub mod records;
mod table;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
pub use table::{KeyEncoding, StreamTable};

use self::cascades::{ChildRowStore, ChildRows};
use self::changes_during_copy::ChangesDuringCopy;
use self::partitioning::Partitioning;
use self::records::{Record, to_records};
use crate::changelog::{
    Change, ChangeBatch, CheckpointId, DataType, PostponedChanges, RowKind, SavedState, TableId, TableSchema,
};
use crate::connector::{Sink, SinkContext, SinkPhase, TableSnapshot, WholeRowsRequest};
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::settings::{Block, KeySet};
use crate::units::parse_flag;

pub const STREAM_KEYS: KeySet = KeySet(include_str!("keys.txt"));
const RESEND_KEY: &str = "sink.resend.enabled";

/// Reads `sink.resend.enabled`, which allows a table to be sent again when its rows have changed without row events.
pub fn parse_resend_enabled(block: &mut Block) -> Result<bool> {
    STREAM_KEYS.read(block, RESEND_KEY, parse_flag)
}

/// Encodes a stream sink's records as messages, and delivers them, for example to Kafka.
#[async_trait]
pub trait Output: Send {
    /// Prepares the output. The sink calls this before any `set_schema` or `write`.
    async fn open(&mut self) -> Result<()>;

    /// Whether the output's messages include the old row of an update, and the whole row of a delete.
    fn wants_old_images(&self) -> bool {
        true
    }

    /// Whether a message can say that a value of this type was left out because it did not change.
    fn can_omit(&self, _data_type: &DataType) -> bool {
        true
    }

    /// Where a table's messages go, such as a topic. If a table's destination changes and resending is enabled, the
    /// whole table is sent to the new destination.
    fn destination(&self, table: &TableId) -> String;

    /// Gives the output a table's schema, when the table is new to the output or its schema has changed.
    async fn set_schema(&mut self, table: &StreamTable, is_new: bool) -> Result<()>;

    /// The partitioning that a table would get if it started in this destination now. Returns `None` if the destination
    /// does not exist yet, or has no partitions.
    fn partitioning(&self, _destination: &str) -> Option<Partitioning> {
        None
    }

    /// How many partitions the destination has, if it exists.
    fn partitions(&self, _destination: &str) -> Option<u32> {
        None
    }

    /// Returns for each destination whether it keeps only the last message of each key.
    async fn compacted(&mut self, destinations: &[&str]) -> Result<Vec<bool>> {
        Ok(vec![false; destinations.len()])
    }

    /// Sends the records, and gives the table a partitioning if it has none yet.
    async fn write(&mut self, table: &mut StreamTable, records: &[Record<'_>]) -> Result<()>;

    /// Returns once all that was written is durable.
    async fn flush(&mut self) -> Result<()>;

    /// Returns the offset that the next message of a table without a key would get, if the output can tell. The caller
    /// must flush the output first.
    async fn end_offset(&mut self, _table: &StreamTable) -> Result<Option<i64>> {
        Ok(None)
    }
}

pub struct StreamSink {
    output: Box<dyn Output>,
    tables: BTreeMap<TableId, StreamTable>,
    resend_enabled: bool,
    /// The memory budget in bytes. A quarter is for the keys and rows that the log changes during copies. Half is for
    /// the rows of child tables, which a foreign key's action can change.
    memory: usize,
    child_store: ChildRowStore,
    postponed: PostponedChanges,
    /// Whether an earlier run may have sent rows of tables that no checkpoint knows.
    may_have_unknown_tables: bool,
    warned_tables: Vec<TableId>,
    whole_rows: WholeRowsRequest,
    env: Environment,
}

impl StreamSink {
    pub fn new(output: Box<dyn Output>, resends: bool, context: &SinkContext) -> Self {
        Self {
            output,
            tables: BTreeMap::new(),
            resend_enabled: resends && context.source_can_copy_again,
            memory: context.memory,
            child_store: ChildRowStore::new(context),
            postponed: PostponedChanges::default(),
            may_have_unknown_tables: false,
            warned_tables: Vec::new(),
            whole_rows: WholeRowsRequest::default(),
            env: context.env.clone(),
        }
    }

    async fn set_schema(&mut self, id: &TableId, schema: Arc<TableSchema>) -> Result<()> {
        let old = self.tables.get(id).map(|table| table.schema.clone());
        let new = || StreamTable::new(id.clone(), schema.clone(), self.output.destination(id));
        let table = self.tables.entry(id.clone()).or_insert_with(new);
        table.child_rows = table.child_rows.take().and_then(|rows| rows.with_schema(&schema));
        table.schema = schema;
        table.note_activity();
        if has_large_values_without_placeholder(&table.schema, &*self.output) {
            self.whole_rows.make();
        }
        if old.as_ref() != Some(&table.schema) {
            self.output.set_schema(table, old.is_none()).await?;
        }
        Ok(())
    }

    /// Sends `record`, which is a truncate or a drop, and advances the table's [`generation`](StreamTable::generation).
    async fn send_truncate_or_drop(&mut self, id: &TableId, record: Record<'_>) -> Result<()> {
        let Some(table) = self.tables.get_mut(id) else { return Ok(()) };
        (table.generation, table.is_empty) = (self.env.now().0.max(table.generation + 1), true);
        // A pending truncate is sent late, but logically happened when the copy started. So it must not reset
        // `needs_copy` and `child_rows`, which describe what has happened since.
        if !std::mem::take(&mut table.has_pending_truncate) {
            table.needs_copy = None;
            table.child_rows = table.child_rows.as_ref().map(|_| ChildRows::new(table.schema.clone()));
        }
        self.output.write(table, &[record]).await
    }

    async fn send_pending_truncate(&mut self, id: &TableId) -> Result<()> {
        match self.tables.get(id).filter(|table| table.has_pending_truncate) {
            Some(_) => self.send_truncate_or_drop(id, Record::Truncate).await,
            None => Ok(()),
        }
    }

    async fn send_rows(&mut self, id: &TableId, mut batch: ChangeBatch, is_copied: bool) -> Result<()> {
        self.send_pending_truncate(id).await?;
        let table =
            self.tables.get_mut(id).ok_or_else(|| Error::internal(format!("{id} got rows before its schema")))?;
        table.note_activity();
        if let Some(rows) = table.child_rows.as_ref().filter(|_| is_copied) {
            let Some(current) = rows.apply_missed_actions(batch)? else { return Ok(()) };
            batch = current;
        }
        let mut records = to_records(&batch);
        // During a copy, changes from the log are tracked, because they may be newer than the copied rows to come.
        match &mut table.changes_during_copy {
            Some(log_changes) if is_copied => log_changes.remove_outdated(&table.schema, &mut records),
            Some(log_changes) if table.schema.key.is_empty() => {
                log_changes.hold_back(batch.clone());
                records.clear();
            }
            Some(log_changes) => log_changes.record_keys(&table.schema, &batch),
            None => {}
        }
        let was_empty = table.is_empty;
        table.is_empty &= records.is_empty();
        table.child_rows.take_if(|rows| !rows.apply(&records));
        let unsendable_column = match batch.unchanged_values.is_empty() {
            true => None,
            false => remove_unsendable_updates(&mut records, &table.schema, &*self.output),
        };
        if let Some(column) = unsendable_column.as_ref().filter(|_| !self.resend_enabled) {
            let cause = format!("an update of {id} leaves out {column}, and Avro has no placeholder for its type");
            return Err(Error::setup(cause).help("set `value.format: debezium-json` in the sink"));
        }
        let earlier_key_encoding = table.key_encoding.filter(|_| !was_empty);
        self.output.write(table, &records).await?;
        let has_outdated_keys = earlier_key_encoding.is_some_and(|earlier| table.key_encoding != Some(earlier))
            && self.output.compacted(&[table.destination.as_str()]).await? == [true];
        table.has_partial_rows |=
            batch.unchanged_values.iter().any(|value| !RowKind::is_retraction(batch.kinds[value.row] as i8));
        let has_many_partitions = table.partitioning.is_some_and(|partitioning| partitioning.partitions() > 1);
        if has_many_partitions && !batch.unchanged_values.is_empty() && records.iter().any(Record::changes_key) {
            self.mark_needs_copy(id, "a row has changed its key, and its unchanged values may be in another partition");
        }
        if let Some(column) = unsendable_column {
            self.mark_needs_copy(
                id,
                &format!("an update leaves out {column}, and Avro has no placeholder for its type"),
            );
        }
        if has_outdated_keys {
            self.mark_needs_copy(id, "its topic is compacted, and its message keys are encoded differently now");
        }
        if self
            .tables
            .values()
            .filter_map(|table| table.changes_during_copy.as_ref())
            .map(ChangesDuringCopy::bytes)
            .sum::<usize>()
            > self.memory / 4
        {
            return Err(Error::setup(format!("more rows of {id} changed during its copy than fit in memory"))
                .help("raise --memory, or copy fewer tables at a time, or at a quieter time"));
        }
        self.limit_child_rows();
        self.protect_from_compaction(std::slice::from_ref(id)).await
    }

    /// Keeps log compaction from losing values. An update may omit values that did not change, and a compacted topic
    /// deletes the earlier message that has them. So the source is asked for whole rows, and a table that has already
    /// sent such an update is copied again.
    async fn protect_from_compaction(&mut self, ids: &[TableId]) -> Result<()> {
        let destinations = Vec::from_iter(ids.iter().filter_map(|id| Some(self.tables.get(id)?.destination.as_str())));
        let compacted = self.output.compacted(&destinations).await?;
        for (id, _) in ids.iter().zip(compacted).filter(|(_, is_compacted)| *is_compacted) {
            self.whole_rows.make();
            if self
                .tables
                .get_mut(id)
                .is_some_and(|table| std::mem::take(&mut table.has_partial_rows) && !table.has_ended)
            {
                self.mark_needs_copy(
                    id,
                    "its topic is compacted, and the source's log has left values out of an update",
                );
            }
        }
        Ok(())
    }

    /// Marks a table to be sent again, because replaying its messages would no longer give the source's rows. If
    /// resending is off, this only logs a warning, once for each table.
    fn mark_needs_copy(&mut self, id: &TableId, cause: &str) {
        let Some(table) = self.tables.get_mut(id).filter(|table| !table.is_empty || table.is_copying) else { return };
        table.child_rows = None;
        if self.resend_enabled {
            table.needs_copy.get_or_insert_with(|| format!("{cause} (see {RESEND_KEY})"));
        } else if !self.warned_tables.contains(id) {
            tracing::warn!("{id}: {cause}, so replaying its messages may no longer reproduce the source table");
            self.warned_tables.push(id.clone());
        }
    }

    /// Restores a table from the last checkpoint, and checks whether it has to be sent again.
    async fn resume(&mut self, mut table: StreamTable) -> Result<()> {
        // A resumed copy reads rows that are newer than every message of the earlier run. So its set of changed keys
        // can start empty.
        table.changes_during_copy =
            (table.is_copying && !table.schema.key.is_empty()).then(|| ChangesDuringCopy::new(self.env.now()));
        let (id, destination) = (table.id.clone(), self.output.destination(&table.id));
        let partitions = table.partitioning.map(Partitioning::partitions).zip(self.output.partitions(&destination));
        let resend_reason = if destination != table.destination {
            Some(format!("it goes to {destination} now"))
        } else {
            // A topic never loses partitions. If it has fewer than the table used, it was deleted and created again.
            partitions
                .filter(|(used, existing)| used > existing)
                .map(|_| format!("{destination} has been created anew"))
        };
        if resend_reason.is_some() {
            table.partitioning = None;
            table.key_encoding = None;
            table.end_offset = None;
            if self.resend_enabled && !table.has_ended {
                (table.needs_copy, table.is_empty, table.is_copying) = (resend_reason, true, false);
            }
        }
        let wanted = self.output.partitioning(&destination);
        if table.partitioning.zip(wanted).is_some_and(|(kept, wanted)| kept != wanted) {
            tracing::info!(
                "{id} stays in the partitions of {destination} that it has, so that its keys keep their order"
            );
        }
        table.partitioning = table.partitioning.or(wanted);
        if self.resend_enabled && table.needs_copy.is_none() {
            table.child_rows = self.child_store.load(&table).await?;
        }
        table.destination = destination;
        self.output.set_schema(&table, true).await?;
        if has_large_values_without_placeholder(&table.schema, &*self.output) {
            self.whole_rows.make();
        }

        // Rows that were sent after the checkpoint are about to be sent again. If the table has no key, a reader cannot
        // recognize them as duplicates.
        let repeats_rows = match table.end_offset {
            Some(saved) if !table.is_copying => self.output.end_offset(&table).await? > Some(saved),
            _ => false,
        };
        self.tables.insert(id.clone(), table);
        if repeats_rows {
            self.mark_needs_copy(
                &id,
                "it has no key, and some of its rows may have been sent after the last checkpoint",
            );
        }
        Ok(())
    }

    async fn start_copy(&mut self, id: &TableId, schema: Arc<TableSchema>) -> Result<()> {
        let may_have_rows = self.tables.get(id).map_or(self.may_have_unknown_tables, |table| !table.is_empty);
        self.tables.get_mut(id).into_iter().for_each(|table| table.child_rows = None);
        self.postponed.forget(id);
        self.set_schema(id, schema).await?;
        if let Some(table) = self.tables.get_mut(id) {
            table.has_pending_truncate |= may_have_rows;
            table.is_empty = true;
            table.has_partial_rows = false;
            (table.is_copying, table.changes_during_copy, table.needs_copy) =
                (true, Some(ChangesDuringCopy::new(self.env.now())), None);
        }
        Ok(())
    }

    async fn send_change(&mut self, id: TableId, change: Change) -> Result<()> {
        match (change, self.tables.get_mut(&id)) {
            (Change::Schema(schema), _) => self.set_schema(&id, schema).await?,
            (Change::Alter(alteration), table) => {
                if table.is_some_and(|table| !table.sent_rows_stay_valid(&alteration)) {
                    self.mark_needs_copy(&id, "its columns or its key have changed, for which the source logs no rows");
                }
                self.set_schema(&id, alteration.schema).await?;
            }
            (Change::Rows(batch), _) => self.send_rows(&id, batch, false).await?,
            (Change::CopiedRows(batch), _) => self.send_rows(&id, batch, true).await?,
            (Change::Cascade(cascade), Some(table)) if cascade.is_notice() => {
                // A notice announces, before a table's copied rows, that cascades can reach the table. The sink then
                // keeps the rows that it sends, so that it can find those that a cascade changes.
                if self.resend_enabled && table.is_empty {
                    table.child_rows = Some(ChildRows::new(table.schema.clone()));
                }
            }
            (Change::Cascade(cascade), _) => self.send_cascade(cascade).await?,
            (Change::CopyStarted { alteration, .. }, _) => self.start_copy(&id, alteration.schema).await?,
            (Change::ChunkCopied { read_ahead }, Some(StreamTable { changes_during_copy: Some(log_changes), .. })) => {
                log_changes.end_chunk(self.env.now(), read_ahead)
            }
            (Change::AllRowsCopied, Some(table)) => {
                table.child_rows.iter_mut().for_each(ChildRows::forget_missed_actions);
                let held = table.changes_during_copy.take().map_or_else(Vec::new, ChangesDuringCopy::into_held_batches);
                self.send_pending_truncate(&id).await?;
                for batch in held {
                    self.send_rows(&id, batch, false).await?;
                }
            }
            (Change::CopyResumed, _) => return Err(Error::internal("a stream cannot resume a copy in one snapshot")),
            (Change::CopyFinished, Some(table)) => table.end_copy(),
            (Change::Truncate, _) => self.send_truncate_or_drop(&id, Record::Truncate).await?,
            (Change::Drop, Some(table)) => {
                table.mark_ended();
                self.send_truncate_or_drop(&id, Record::Drop).await?;
            }
            // The pipeline no longer follows the table. Unlike a drop, this sends no message.
            (Change::Release, Some(table)) => table.mark_ended(),
            (Change::PartialCopyStarted(_) | Change::RenamedAway | Change::CopiedFrom(_), _) => {
                return Err(Error::internal("a stream cannot reuse rows"));
            }
            (Change::ChunkCopied { .. }, _)
            | (Change::AllRowsCopied | Change::CopyFinished | Change::Drop | Change::Release, None) => {}
        }
        Ok(())
    }
}

/// Whether the table can have large values, which a source may leave out, that the output cannot mark as left out.
fn has_large_values_without_placeholder(schema: &TableSchema, output: &dyn Output) -> bool {
    schema.columns.iter().any(|column| column.data_type.is_nested() && !output.can_omit(&column.data_type))
}

/// Removes the updates that leave out a value which the output cannot mark as left out. A reader would take such a
/// value for NULL. Returns the name of one such column.
fn remove_unsendable_updates(records: &mut Vec<Record>, schema: &TableSchema, output: &dyn Output) -> Option<String> {
    let mut found = None;
    records.retain(|record| {
        let mut omitted = record.omitted_columns().map(|index| &schema.columns[index]);
        let unsendable = omitted.find(|column| !output.can_omit(&column.data_type));
        found = found.or(unsendable);
        unsendable.is_none()
    });
    found.map(|column| column.name.clone())
}

#[async_trait]
impl Sink for StreamSink {
    async fn recover(&mut self, state: Option<&SavedState>) -> Result<()> {
        self.output.open().await?;
        self.may_have_unknown_tables = state.is_some();
        for table in SavedState::read_or_default::<Vec<StreamTable>>(state)? {
            self.resume(table).await?;
        }
        let ids = Vec::from_iter(self.tables.keys().cloned());
        self.protect_from_compaction(&ids).await?;
        self.limit_child_rows();
        self.child_store.delete_orphans(self.tables.values()).await
    }

    async fn apply(&mut self, id: TableId, change: Change) -> Result<()> {
        // All tables share one output, and what it has sent cannot be rolled back.
        self.send_change(id, change).await.map_err(Error::stops_pipeline)
    }

    async fn prepare(&mut self, _: CheckpointId) -> Result<SavedState> {
        self.output.flush().await?;
        self.may_have_unknown_tables = false;
        for table in self.tables.values_mut() {
            table.partitioning = table.partitioning.or_else(|| self.output.partitioning(&table.destination));
            self.child_store.save(table).await?;
            if table.end_offset.is_some() {
                table.end_offset = self.output.end_offset(table).await?;
            }
        }
        SavedState::from_value(&Vec::from_iter(self.tables.values()))
    }

    async fn commit(&mut self) -> Result<Vec<TableSnapshot<SinkPhase>>> {
        self.child_store.delete_obsolete().await?;
        Ok(self.tables.values().map(StreamTable::snapshot).collect())
    }

    fn wants_old_images(&self) -> bool {
        self.output.wants_old_images()
    }

    fn whole_rows_request(&self) -> WholeRowsRequest {
        self.whole_rows.clone()
    }

    fn mark_copy_as_additive(&mut self, id: &TableId) {
        if let Some(table) = self.tables.get_mut(id) {
            table.is_copying = true;
            table.changes_during_copy.get_or_insert_with(|| ChangesDuringCopy::new(self.env.now()));
        }
    }

    /// Leaves out tables that are being copied, so that each copy finishes before the next starts. Otherwise a table
    /// that keeps needing a new copy would never send its last rows.
    fn tables_needing_copy(&self) -> BTreeMap<TableId, String> {
        self.tables
            .values()
            .filter(|table| !table.is_copying)
            .filter_map(|table| Some((table.id.clone(), table.needs_copy.clone()?)))
            .collect()
    }
}
