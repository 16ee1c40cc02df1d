//! Writes a buffer with absent values in parts, each of which fits in memory once it is filled.
//!
//! A few megabytes of updates can omit gigabytes of unchanged values. The stored rows are therefore read in key order,
//! and whenever enough of them are in memory, the changes that need them are written. So the table is usually read
//! once, and the parts' files hardly overlap. The changes of one key stay in log order.

use std::collections::HashSet;

use tokio::sync::{Mutex, MutexGuard};

use super::absent::{Absences, KeyNumber, Row, Stored};
use super::buffer::Flush;
use super::lookup::PrimaryKeys;
use crate::changelog::{ChangeBatch, RowKind};
use crate::error::Result;

/// The limit for the stored rows in memory, and for one part, counted in row groups. That makes each a sixteenth of the
/// memory budget.
const ROW_GROUPS_PER_PART: usize = 8;

/// Fills in the absent values, and writes all rows of the batches. A flush that needs more memory than one row group
/// holds the lock `large_fills` from then on.
pub async fn fill_and_write(
    flush: &mut Flush,
    batches: &[ChangeBatch],
    keys: &PrimaryKeys,
    large_fills: &Mutex<()>,
) -> Result<()> {
    let (layout, earlier) = (flush.layout.clone(), flush.context.earlier.clone());
    let (absences, mut pending) = Absences::trace(&layout, flush.context.input, batches, keys);
    let (key_count, row_count) = (absences.key_places.len(), pending.len());
    let mut parts = Parts { flush, absences: &absences, batches, row_count, large_fills, held: None };
    // More than one pass is needed only if a key needs several stored rows, because updates have changed other rows'
    // keys to it.
    while !pending.is_empty() {
        let wanted = Vec::from_iter(pending.iter().filter_map(|row| Some(absences.key_places[row.needs?])));
        let mut search = keys.search(&earlier, &wanted, &absences.stored_columns, false)?;
        let (mut stored, mut released) = (Stored::default(), HashSet::new());
        while let Some(hits) = search.next().await? {
            absences.keep(hits, &mut stored);
            if parts.is_full_with(stored.bytes).await {
                let ready = take_ready(&mut pending, key_count, |key| stored.places.contains_key(&key), false);
                parts.write(&ready, &stored).await?;
                released.extend(std::mem::take(&mut stored).places.into_keys());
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
    pending: &mut Vec<Row>,
    key_count: usize,
    is_available: impl Fn(KeyNumber) -> bool,
    takes_others: bool,
) -> Vec<Row> {
    let (mut is_blocked, mut last_fillable) = (vec![false; key_count], vec![None; key_count]);
    for row in pending.iter() {
        match row.needs.filter(|_| !is_blocked[row.key]).map(&is_available) {
            Some(true) => last_fillable[row.key] = Some(row.place),
            Some(false) => is_blocked[row.key] = true,
            None => {}
        }
    }
    let is_ready = |row: &mut Row| match is_blocked[row.key] {
        true => Some(row.place) <= last_fillable[row.key],
        false => takes_others || last_fillable[row.key].is_some(),
    };
    pending.extract_if(.., is_ready).collect()
}

struct Parts<'a> {
    flush: &'a mut Flush,
    absences: &'a Absences<'a>,
    batches: &'a [ChangeBatch],
    row_count: usize,
    large_fills: &'a Mutex<()>,
    held: Option<MutexGuard<'a, ()>>,
}

impl Parts<'_> {
    /// Whether `bytes` fill a part. It first waits until this flush may hold that much memory.
    async fn is_full_with(&mut self, bytes: usize) -> bool {
        let row_group_bytes = self.flush.context.row_group_bytes;
        if bytes > row_group_bytes && self.held.is_none() {
            self.held = Some(self.large_fills.lock().await);
        }
        bytes > ROW_GROUPS_PER_PART * row_group_bytes
    }

    /// Writes the rows in one or more parts. Every update of a row gets its own copy of the stored values, so even a
    /// few stored values can fill several parts.
    async fn write(&mut self, rows: &[Row], stored: &Stored) -> Result<()> {
        // Rows that are picked out of their batches are copied, while whole batches share their arrays.
        let is_copied = rows.len() < self.row_count;
        let copied_bytes = Vec::from_iter(
            self.batches.iter().map(|batch| if is_copied { batch.memory() / batch.rows().max(1) } else { 0 }),
        );
        let (mut start, mut bytes) = (0, 0);
        for (nth, Row { place, .. }) in rows.iter().enumerate() {
            bytes += copied_bytes[place.0] + self.absences.added_bytes(*place, stored)?;
            let is_old_image = self.batches[place.0].kinds[place.1] == RowKind::Before;
            if (self.is_full_with(bytes).await && !is_old_image) || nth + 1 == rows.len() {
                let by_batch = rows[start..=nth].chunk_by(|one, next| one.place.0 == next.place.0);
                let part = by_batch.map(|rows| self.absences.filled(rows, stored)).collect::<Result<_>>()?;
                self.flush.write(part).await?;
                (start, bytes) = (nth + 1, 0);
            }
        }
        Ok(())
    }
}
