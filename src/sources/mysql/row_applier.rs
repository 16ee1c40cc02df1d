//! Turns row events into changes of the followed tables.

use std::collections::HashMap;

use super::decoder::{RowDecoder, RowImages};
use super::log::MySqlTables;
use super::read_position::ReadPosition;
use super::row_events::{Cell, RowsEvent};
use super::table_maps::TableMaps;
use super::tracker::TableTracker;
use super::{copy, labels};
use crate::changelog::{ColumnOrigin, RowKind, TableId};
use crate::error::{Error, Kind as ErrorKind, Result};
use crate::sources::database::SourceSchema;

/// How many consecutive times a table may be copied again because its rows do not match its schema, while the catalog
/// still shows the same columns. After that, the table fails.
const MAX_SCHEMA_MISMATCHES: u32 = 3;

/// A reason to copy a table again.
pub const CHANGED_AT_SNAPSHOT: &str = "it was written just as its copy in one snapshot began; on the source itself, the privilege LOCK TABLES prevents this";

#[derive(Default)]
pub struct RowApplier {
    pub maps: TableMaps,
    /// For each table, the number of consecutive mismatches after which the catalog showed the same columns as before.
    mismatches: HashMap<TableId, u32>,
}

impl RowApplier {
    /// Adds the rows of an event to their table, or has the table copied again if they cannot be decoded.
    pub async fn apply(
        &mut self,
        tracker: &mut TableTracker,
        tables: &mut MySqlTables,
        position: &ReadPosition,
        id: &TableId,
        event: RowsEvent<'_>,
    ) -> Result<()> {
        // `schema_for_rows` returns `None` if the event's rows are to be skipped, for example because the table is not
        // followed, or because its copy already includes them.
        if let Some(table) = tracker.unlogged.schema_for_rows(tables, position, id)
            && table.columns.iter().any(|column| !column.uncertain_labels.is_empty())
            && let Some(decoder) = self.maps.decoder(&mut tracker.session, event.table_map_id, &table).await?
        {
            resolve_labels(tracker, tables, position, id, &decoder, event).await?;
        }
        let Some(table) = tracker.unlogged.schema_for_rows(tables, position, id) else { return Ok(()) };
        // The copy's snapshot may or may not include a transaction before its high watermark. Full row images of a
        // table with a key can safely be applied twice. For any other rows, applying them could duplicate or corrupt
        // data and skipping them could lose it, so the copy starts over.
        if tables.copies.snapshot(id).is_some_and(|snapshot| snapshot.may_include(position))
            && (table.key.is_empty() || !event.has_full_images)
        {
            return tracker.copy_after_missed_change(tables, position, id, CHANGED_AT_SNAPSHOT).await;
        }
        let Some(decoder) = self.maps.decoder(&mut tracker.session, event.table_map_id, &table).await? else {
            return self.copy_after_mismatch(tracker, tables, position, id).await;
        };
        if let Some(followed) = tables.get_mut(id) {
            let wants_time = tracker.session.config.server.wants_commit_times();
            followed.rows.builder.commit_millis = wants_time.then_some(position.event_time.0);
        }
        let outcome = match event.has_full_images {
            true => append_full_rows(tables, id, &decoder, event),
            false => append_partial_rows(tracker, tables, position, id, &decoder, event).await,
        };
        match outcome {
            // The schema of a copy can be ahead of the log in ways that a table map does not show, such as ENUM labels.
            Err(error) if error.kind() == ErrorKind::Data && tables.copies.is_copying(id) => {
                self.copy_after_mismatch(tracker, tables, position, id).await.map_err(|_| error)
            }
            outcome => {
                outcome?;
                tables.send_if_due(id).await
            }
        }
    }

    async fn copy_after_mismatch(
        &mut self,
        tracker: &mut TableTracker,
        tables: &mut MySqlTables,
        position: &ReadPosition,
        id: &TableId,
    ) -> Result<()> {
        let before = tables.source_schema(id).cloned();
        tracker.copy_again(tables, position, id, "its rows in the binlog do not have the expected columns").await?;
        let unexplained = before.zip(tables.source_schema(id)).is_some_and(|(before, now)| before.same_columns(now));
        let count = self.mismatches.entry(id.clone()).or_default();
        *count = if unexplained { *count + 1 } else { 0 };
        if *count > MAX_SCHEMA_MISMATCHES {
            *count = 0;
            return Err(Error::data(format!("the log's rows of {id} do not match its columns in the catalog"))
                .help("grant SELECT on all of its columns, or leave it out with --exclude"));
        }
        Ok(())
    }
}

/// Looks up the event's ENUM and SET labels that the catalog may have misspelled (see `labels.rs`). If no row has one
/// of them any more, the table is copied again.
async fn resolve_labels(
    tracker: &mut TableTracker,
    tables: &mut MySqlTables,
    position: &ReadPosition,
    id: &TableId,
    decoder: &RowDecoder,
    event: RowsEvent<'_>,
) -> Result<()> {
    let excluded = tables.get(id).map(|followed| followed.excluded_columns.clone()).unwrap_or_default();
    match labels::resolve(&mut tracker.session, position, id, &excluded, decoder, event).await? {
        None => {
            let reason = "the binlog has an ENUM or SET label that inlet cannot read, because no row has it any more";
            tracker.copy_after_missed_change(tables, position, id, reason).await
        }
        Some(table) if table == *decoder.table => Ok(()),
        Some(table) => {
            let origins = ColumnOrigin::by_name(&table.schema(), |_| true);
            tables.alter(id, table, origins).await
        }
    }
}

fn append_full_rows(tables: &mut MySqlTables, id: &TableId, decoder: &RowDecoder, mut event: RowsEvent) -> Result<()> {
    let (Some(followed), mut images) = (tables.get_mut(id), RowImages::default()) else { return Ok(()) };
    while decoder.next_row(&mut event, &mut images)? {
        decoder.append(&mut followed.rows, &images)?;
    }
    Ok(())
}

/// Appends rows whose images omit columns. Values that an update omits are normally taken from the lake. During a copy,
/// the lake may not have them yet, so the current row is read from the source, unless the copy has a backlog in
/// which the update can wait.
async fn append_partial_rows(
    tracker: &mut TableTracker,
    tables: &mut MySqlTables,
    position: &ReadPosition,
    id: &TableId,
    decoder: &RowDecoder,
    mut event: RowsEvent<'_>,
) -> Result<()> {
    let (mut images, can_wait) = (RowImages::default(), tables.copies.has_backlog(id));
    while decoder.next_row(&mut event, &mut images)? {
        let RowImages { old, new } = &images;
        let columns = 0..decoder.table.columns.len();
        let identified = |index: usize| old.get(index) != Some(&Cell::Absent);
        let identified = if decoder.key.is_empty() {
            columns.clone().all(identified)
        } else {
            decoder.key.iter().copied().all(identified)
        };
        let is_unknown = |index: usize| match new.get(index) {
            Some(Cell::Absent) if !old.is_empty() => decoder.table.columns[index].may_change_unlogged,
            Some(cell @ (Cell::Absent | Cell::JsonDiff(_))) => {
                decoder.decode_cell(index, *cell, old.get(index)).is_err()
            }
            _ => false,
        };
        let has_unknown_value = columns.clone().any(is_unknown);
        let needs_lake = !old.is_empty() && columns.clone().any(|index| new.get(index) == Some(&Cell::Absent));
        let lacks_values = (has_unknown_value || needs_lake) && !can_wait;
        if lacks_values && !tables.copies.note_partial_row(id) {
            let reason = "both a cascade and a partial row image arrived during its copy";
            return tracker.copy_after_missed_change(tables, position, id, reason).await;
        }
        let may_read_again = identified && lacks_values && tables.copies.is_copying(id);
        let key = if may_read_again { copy::key_condition(decoder, new) } else { None };
        // Normally a row is read again only while the copy still has chunks to read. It is also read after the last
        // chunk if the lake cannot supply a missing value, or if the row's key has changed, because the chunks may then
        // have missed the row under both keys.
        let key = key.filter(|_| tables.copies.must_reread_row(id, has_unknown_value || decoder.changes_key(&images)));
        if key.is_some() {
            // A transaction can be in the binlog before queries see it, so the read has to wait for it.
            tracker.session.wait_until_visible(position).await?;
        } else if has_unknown_value || !identified {
            let reason = "a session logged incomplete row images (see binlog_row_image and binlog_row_value_options)";
            return tracker.copy_after_missed_change(tables, position, id, reason).await;
        }
        let Some(followed) = tables.get_mut(id) else { return Ok(()) };
        let Some(key) = key else {
            decoder.append(&mut followed.rows, &images)?;
            continue;
        };
        for image in [old, new].into_iter().filter(|image| !image.is_empty()) {
            decoder.append_old_image(&mut followed.rows, image, RowKind::Delete)?;
        }
        let outcome = copy::reread_row(&mut tracker.session.connection, id, &key, followed).await;
        if tracker.session.connection.last_error_is_lock_timeout() {
            let reason = "it was locked when a row that the log has only in part had to be read";
            return tracker.copy_after_missed_change(tables, position, id, reason).await;
        }
        outcome?;
    }
    Ok(())
}
