//! Writes a buffer with [absent values](super::absent) in parts, each of which fits in memory once it is filled.
//! An *absent* value is one that the log has left out of a change. It is *filled* in from the stored row.
//!
//! A few megabytes of updates can omit gigabytes of unchanged values. The stored rows are therefore read in key order,
//! and whenever enough of them are in memory, the changes that need them are written. So the table is usually read
//! once, and the parts' files hardly overlap. The changes of one key stay in log order.

use std::collections::HashSet;

use tokio::sync::{Mutex, MutexGuard};

use super::absent::{AbsentValues, BufferRow, KeyNumber, StoredRows};
use super::buffer::Flush;
use super::lookup::PrimaryKeys;
use crate::changelog::{ChangeBatch, RowKind};
use crate::error::Result;

/// The limit for the stored rows in memory, and for one part, counted in row groups. That makes each a sixteenth of the
/// memory budget.
const ROW_GROUPS_PER_PART: usize = 8;

/// Fills in the absent values, and writes all rows of the batches. A flush that needs more memory than one row group
/// holds `large_fill_lock` from then on. All flushes share that lock, so only one at a time uses that much memory.
pub async fn fill_and_write(
    flush: &mut Flush,
    batches: &[ChangeBatch],
    keys: &PrimaryKeys,
    large_fill_lock: &Mutex<()>,
) -> Result<()> {
    let (layout, earlier) = (flush.layout.clone(), flush.context.earlier_files.clone());
    let (absent_values, mut pending) = AbsentValues::trace(&layout, flush.context.input, batches, keys);
    let (key_count, row_count) = (absent_values.key_positions.len(), pending.len());
    let mut parts = PartWriter {
        flush,
        absent_values: &absent_values,
        batches,
        row_count,
        large_fill_lock,
        large_fill_guard: None,
    };
    // More than one pass is needed only if a key needs several stored rows, because updates have changed other rows'
    // keys to it.
    while !pending.is_empty() {
        let wanted =
            Vec::from_iter(pending.iter().filter_map(|row| Some(absent_values.key_positions[row.needed_key?])));
        let mut search = keys.search(&earlier, &wanted, &absent_values.stored_columns, false)?;
        let (mut stored, mut released) = (StoredRows::default(), HashSet::new());
        while let Some(matched) = search.next().await? {
            absent_values.store_matches(matched, &mut stored);
            if parts.is_full_with(stored.bytes).await {
                let ready = take_ready(&mut pending, key_count, |key| stored.positions.contains_key(&key), false);
                parts.write(&ready, &stored).await?;
                released.extend(std::mem::take(&mut stored).positions.into_keys());
            }
        }
        drop(search);
        // A row that the search has not found by now is one that the lake lacks.
        let ready = take_ready(&mut pending, key_count, |key| !released.contains(&key), true);
        parts.write(&ready, &stored).await?;
    }
    Ok(())
}

/// Removes the rows that can be written now from `pending`, and returns them. A key's rows are ready until one of them
/// needs a stored row that is not in memory. Keys that need none of the rows in memory are included only if
/// `takes_others` is true.
fn take_ready(
    pending: &mut Vec<BufferRow>,
    key_count: usize,
    is_available: impl Fn(KeyNumber) -> bool,
    takes_others: bool,
) -> Vec<BufferRow> {
    let (mut is_blocked, mut last_fillable) = (vec![false; key_count], vec![None; key_count]);
    for row in pending.iter() {
        match row.needed_key.filter(|_| !is_blocked[row.key]).map(&is_available) {
            Some(true) => last_fillable[row.key] = Some(row.position),
            Some(false) => is_blocked[row.key] = true,
            None => {}
        }
    }
    let is_ready = |row: &mut BufferRow| match is_blocked[row.key] {
        true => Some(row.position) <= last_fillable[row.key],
        false => takes_others || last_fillable[row.key].is_some(),
    };
    pending.extract_if(.., is_ready).collect()
}

struct PartWriter<'a> {
    flush: &'a mut Flush,
    absent_values: &'a AbsentValues<'a>,
    batches: &'a [ChangeBatch],
    row_count: usize,
    large_fill_lock: &'a Mutex<()>,
    large_fill_guard: Option<MutexGuard<'a, ()>>,
}

impl PartWriter<'_> {
    /// Whether `bytes` fill a part. It first waits until this flush may hold that much memory.
    async fn is_full_with(&mut self, bytes: usize) -> bool {
        let row_group_bytes = self.flush.context.row_group_bytes;
        if bytes > row_group_bytes && self.large_fill_guard.is_none() {
            self.large_fill_guard = Some(self.large_fill_lock.lock().await);
        }
        bytes > ROW_GROUPS_PER_PART * row_group_bytes
    }

    /// Writes the rows in one or more parts. Every update of a row gets its own copy of the stored values, so even a
    /// few stored values can fill several parts.
    async fn write(&mut self, rows: &[BufferRow], stored: &StoredRows) -> Result<()> {
        // Rows that are picked out of their batches are copied, while whole batches share their arrays.
        let is_copied = rows.len() < self.row_count;
        let copied_bytes = Vec::from_iter(
            self.batches.iter().map(|batch| if is_copied { batch.memory_bytes() / batch.rows().max(1) } else { 0 }),
        );
        let (mut start, mut bytes) = (0, 0);
        for (nth, BufferRow { position, .. }) in rows.iter().enumerate() {
            bytes += copied_bytes[position.0] + self.absent_values.added_bytes(*position, stored)?;
            let is_old_image = self.batches[position.0].kinds[position.1] == RowKind::Before;
            if (self.is_full_with(bytes).await && !is_old_image) || nth + 1 == rows.len() {
                let by_batch = rows[start..=nth].chunk_by(|one, next| one.position.0 == next.position.0);
                let part = by_batch.map(|rows| self.absent_values.fill_rows(rows, stored)).collect::<Result<_>>()?;
                self.flush.write(part).await?;
                (start, bytes) = (nth + 1, 0);
            }
        }
        Ok(())
    }
}
