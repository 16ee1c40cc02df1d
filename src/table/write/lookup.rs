//! Finds the stored rows that have some of a buffer's keys.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::{filter_record_batch, interleave};
use arrow::row::{RowConverter, Rows};
use futures::TryStreamExt;
use futures::stream::BoxStream;

use crate::changelog::{Datum, RowKind};
use crate::error::Result;
use crate::table::engine::RowIndex;
use crate::table::format::Bucket;
use crate::table::layout::sort_key_converter;
use crate::table::read::{Condition, Filter, MAX_LISTED_KEYS, Scan, WantedKeys, row_kinds};
use crate::table::{Layout, Tree};

/// With more keys than this, only their range is used to skip files and pages.
const MAX_PRUNING_VALUES: usize = 100_000;

/// The primary keys of a buffer's batches, as bytes.
pub struct PrimaryKeys {
    layout: Arc<Layout>,
    encoder: RowConverter,
    columns: Vec<Vec<ArrayRef>>,
    rows: Vec<Rows>,
}

#[derive(Default)]
pub struct LookupResult {
    /// The rows that were found, with the columns that were asked for.
    pub batches: Vec<(Bucket, RecordBatch)>,
    /// The position in `batches` of each key's row.
    pub positions: HashMap<Box<[u8]>, RowIndex>,
}

/// Reads the stored rows that have the wanted keys, bucket by bucket and in key order.
pub struct KeySearch<'a> {
    primary_keys: &'a PrimaryKeys,
    wanted_keys: HashSet<&'a [u8]>,
    candidates: BoxStream<'static, Result<(Bucket, RecordBatch)>>,
    /// How many columns were asked for.
    requested_columns: usize,
    includes_deleted: bool,
}

/// One batch of the rows that a search finds.
pub struct MatchedRows<'a> {
    pub bucket: Bucket,
    pub keys: Vec<&'a [u8]>,
    /// The columns that were asked for.
    pub values: RecordBatch,
}

impl PrimaryKeys {
    pub fn new<'a>(layout: &Arc<Layout>, batches: impl Iterator<Item = &'a [ArrayRef]>) -> Result<Self> {
        let encoder =
            sort_key_converter(layout.primary_key.iter().map(|column| &layout.schema.fields[*column].data_type))?;
        let columns = Vec::from_iter(
            batches.map(|all| Vec::from_iter(layout.primary_key.iter().map(|column| all[*column].clone()))),
        );
        let rows = columns.iter().map(|key| encoder.convert_columns(key)).collect::<Result<_, _>>()?;
        Ok(Self { layout: layout.clone(), encoder, columns, rows })
    }

    pub fn key_at(&self, (batch, row): RowIndex) -> &[u8] {
        self.rows[batch].row(row).data()
    }

    /// Starts a search for the rows in `tree` that have the same keys as the `wanted` rows of the buffer.
    pub fn search(
        &self,
        tree: &Tree,
        wanted: &[RowIndex],
        columns: &[usize],
        includes_deleted: bool,
    ) -> Result<KeySearch<'_>> {
        let layout = &self.layout;
        let conditions = layout.primary_key.iter().enumerate().flat_map(|(part, column)| {
            let values = wanted.iter().map(|&(batch, row)| Datum::at(&self.columns[batch][part], row));
            Condition::covering(values, MAX_PRUNING_VALUES).into_iter().map(|condition| (*column, condition))
        });
        let mut keys = WantedKeys { filter: Filter(conditions.collect()), listed: None };
        if (1..=MAX_LISTED_KEYS).contains(&wanted.len()) {
            let wanted_values = |part: usize| {
                let arrays: Vec<&dyn Array> = self.columns.iter().map(|key| key[part].as_ref()).collect();
                interleave(&arrays, wanted)
            };
            keys.list(layout, &(0..layout.primary_key.len()).map(wanted_values).collect::<Result<Vec<_>, _>>()?)?;
        }
        let read = [&layout.primary_key, columns].concat();
        Ok(KeySearch {
            primary_keys: self,
            wanted_keys: wanted.iter().map(|row_index| self.key_at(*row_index)).collect(),
            candidates: Scan::for_keys(layout, tree, read, &keys)?.bucket_batches(),
            requested_columns: columns.len(),
            includes_deleted,
        })
    }

    /// Runs a [search](Self::search), and collects all of its results. It holds the rows in memory, so it is only for
    /// columns of small values.
    pub async fn look_up(
        &self,
        tree: &Tree,
        wanted: &[RowIndex],
        columns: &[usize],
        includes_deleted: bool,
    ) -> Result<LookupResult> {
        let (mut search, mut found) = (self.search(tree, wanted, columns, includes_deleted)?, LookupResult::default());
        while let Some(MatchedRows { bucket, keys, values }) = search.next().await? {
            let batch = found.batches.len();
            found.positions.extend(keys.into_iter().enumerate().map(|(row, key)| (key.into(), (batch, row))));
            found.batches.push((bucket, values));
        }
        Ok(found)
    }
}

impl<'a> KeySearch<'a> {
    pub async fn next(&mut self) -> Result<Option<MatchedRows<'a>>> {
        let PrimaryKeys { layout, encoder, .. } = self.primary_keys;
        let (key_start, values_start) =
            (layout.first_value_index(), layout.first_value_index() + layout.primary_key.len());
        while !self.wanted_keys.is_empty()
            && let Some((bucket, batch)) = self.candidates.try_next().await?
        {
            let (mut keys, mut is_hit) = (Vec::new(), Vec::with_capacity(batch.num_rows()));
            let encoded = encoder.convert_columns(&batch.columns()[key_start..values_start])?;
            for (key, kind) in encoded.iter().zip(row_kinds(layout, &batch)) {
                let hit = self
                    .wanted_keys
                    .get(key.data())
                    .filter(|_| self.includes_deleted || !RowKind::is_retraction(*kind));
                keys.extend(hit.copied());
                is_hit.push(hit.is_some());
            }
            if !keys.is_empty() {
                let requested = batch.project(&Vec::from_iter(values_start..values_start + self.requested_columns))?;
                let values = filter_record_batch(&requested, &BooleanArray::from(is_hit))?;
                return Ok(Some(MatchedRows { bucket, keys, values }));
            }
        }
        Ok(None)
    }
}
