//! Turns retractions, which are files of rows to delete, into deletion vectors. One pass over the table handles as many
//! of these rows as fit in memory. A file that is searched repeatedly is replaced in these passes by the
//! [digests](super::digests) of its rows.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType as Arrow, Int64Type};
use arrow::row::{RowConverter, SortField};

use super::digests::{self, DigestSearch, MAX_SEARCHED_DIGESTS, RowDigest};
use super::is_retraction;
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::table::format::{DataFile, DeletionMasks, DeletionVectors};
use crate::table::lookup_cache::{CacheSlot, SlotState};
use crate::table::read::{Condition, FileReader, Filter, Projection, Pruning};
use crate::table::{BucketMode, Layout, Tree};

/// How many integer and time columns are used to skip files. The values of such columns tend to increase as rows are
/// added, so a few columns are enough to skip most files.
const PRUNING_COLUMNS: usize = 3;
/// If a column has more values than this, only their range is used to skip files.
const MAX_PRUNING_VALUES: usize = 10_000;
const BYTES_PER_ENTRY: usize = 64 + size_of::<PendingDelete>() + PRUNING_COLUMNS * size_of::<i64>();

#[derive(Default)]
struct PendingDelete {
    /// How many equal stored rows are still to be marked as deleted.
    count: u32,
    /// The row's digest, once it has been needed.
    digest: Option<RowDigest>,
}

/// A search for the stored rows that equal the rows to delete.
struct RetractionSearch {
    layout: Arc<Layout>,
    encoder: RowConverter,
    /// The rows to delete, by their encoded values.
    pending_deletes: HashMap<Box<[u8]>, PendingDelete>,
    /// The values of the wanted rows in each column that is used to skip files. A column is removed from this list once
    /// a wanted row has NULL in it.
    pruning_values: Vec<(usize, Vec<i64>)>,
    bytes: usize,
    masks: DeletionMasks,
}

/// Applies the retractions in `tree` to its data files, and returns a new deletion vector for each affected file. The
/// new vector includes the rows of the file's old vector.
pub async fn retract(layout: Arc<Layout>, tree: Tree, memory: usize) -> Result<DeletionVectors> {
    let (retractions, mut files): (Vec<_>, Vec<_>) = tree.files().partition(|file| is_retraction(file));
    // Recent rows are the likeliest to change.
    files.sort_by_key(|file| Reverse(file.created));
    let mut search = RetractionSearch::new(&layout)?;
    for retraction in retractions {
        let mut reader = FileReader::open(&Projection::all_columns(&layout), retraction, Pruning::ByKey).await?;
        while let Some((batch, _)) = reader.next_with_masked_rows().await? {
            search.add(&batch)?;
            if search.bytes > memory {
                search.run(&files).await?;
            }
        }
    }
    search.run(&files).await?;
    let (indexes, use_64_bits, mut vectors) =
        (&layout.folder.indexes, layout.options.uses_64_bit_vectors, DeletionVectors::new());
    for (_, files) in tree.buckets() {
        let masks = DeletionMasks::from_iter(files.iter().filter_map(|file| search.masks.remove_entry(&file.name)));
        if layout.bucket_mode == BucketMode::Unbucketed {
            for mask in masks {
                vectors.extend(indexes.write_vectors([mask].into(), std::iter::empty(), use_64_bits).await?);
            }
        } else if !masks.is_empty() {
            vectors.extend(indexes.write_vectors(masks, files.iter(), use_64_bits).await?);
        }
    }
    Ok(vectors)
}

impl RetractionSearch {
    fn new(layout: &Arc<Layout>) -> Result<Self> {
        let fields = layout.schema.fields.iter().map(|field| SortField::new(field.data_type.to_arrow()));
        let encoder = RowConverter::new(fields.collect())?;
        let (pending_deletes, pruning_values, masks) = Default::default();
        Ok(Self { layout: layout.clone(), encoder, pending_deletes, pruning_values, bytes: 0, masks })
    }

    fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        if self.pending_deletes.is_empty() {
            use DataType::{BigInt, Date, Int, Timestamp, TimestampTz};
            let fields = self.layout.schema.fields.iter().enumerate();
            let pruning_fields =
                fields.filter(|(_, field)| matches!(field.data_type, Int | BigInt | Date | Timestamp | TimestampTz));
            self.pruning_values =
                pruning_fields.take(PRUNING_COLUMNS).map(|(column, _)| (column, Vec::new())).collect();
        }
        self.pruning_values.retain(|(column, _)| batch.column(*column).null_count() == 0);
        for (column, values) in &mut self.pruning_values {
            values.extend_from_slice(cast(batch.column(*column), &Arrow::Int64)?.as_primitive::<Int64Type>().values());
        }
        for row in &self.encoder.convert_columns(batch.columns())? {
            self.bytes += row.data().len() + BYTES_PER_ENTRY;
            self.pending_deletes.entry(row.data().into()).or_default().count += 1;
        }
        Ok(())
    }

    async fn run(&mut self, files: &[&Arc<DataFile>]) -> Result<()> {
        let conditions = self.pruning_values.drain(..).flat_map(|(column, values)| {
            Condition::covering(values.into_iter().map(Datum::Integer), MAX_PRUNING_VALUES)
                .into_iter()
                .map(move |condition| (column, condition))
        });
        let filter = Filter(conditions.collect());
        let projection = Arc::new(Projection::new(&self.layout, self.layout.all_columns(), filter.clone()));
        for file in files {
            if self.pending_deletes.is_empty() || !filter.may_match_values(&self.layout, file)? {
                continue;
            }
            let wanted_rows = self.pending_deletes.len();
            let slot =
                CacheSlot::of(&self.layout, file, &projection.columns).filter(|_| wanted_rows <= MAX_SEARCHED_DIGESTS);
            if let Some(slot) = &slot
                && self.mask_by_digests(slot, file).await?
            {
                continue;
            }
            let reader = FileReader::open(&projection, file, Pruning::ByAnyColumn).await?;
            let rows_read = self.mask_matching_rows(reader, &file.name).await?;
            if let Some(slot) = &slot {
                slot.count_search(wanted_rows, rows_read);
            }
        }
        self.bytes = 0;
        // A row that was not found may have expired with its partition.
        match std::mem::take(&mut self.pending_deletes).is_empty()
            || self.layout.options.partition_expiry.lifetime.is_some()
        {
            true => Ok(()),
            false => Err(Error::diverged(&self.layout.folder.id, "the source deleted a row that the lake lacks")),
        }
    }

    /// Marks the file's rows that have the digest of a row to delete. Returns false if the data file has to be searched,
    /// because its lookup file is missing or has failed. The rows that were marked before a failure stay marked.
    async fn mask_by_digests(&mut self, slot: &CacheSlot, file: &DataFile) -> Result<bool> {
        let lookup_file = match slot.state() {
            SlotState::Built(lookup_file) => Some(lookup_file),
            SlotState::Due => slot.store(digests::build(slot, &self.layout, &self.encoder, file).await),
            SlotState::Empty => None,
        };
        let Some(mut search) = lookup_file.and_then(|file| DigestSearch::new(file, self.pending_deletes.len())) else {
            return Ok(false);
        };
        let mut mask = match self.masks.get(&file.name) {
            Some(mask) => mask.clone(),
            None => self.layout.folder.indexes.read_mask(file).await?,
        };
        let before = mask.len();
        let outcome = self.pending_deletes.iter_mut().try_for_each(|(row, pending)| {
            let digest = *pending.digest.get_or_insert_with(|| RowDigest::of(row));
            search.visit(digest, |position| {
                pending.count -= u32::from(mask.insert(position));
                pending.count > 0
            })
        });
        self.pending_deletes.retain(|_, pending| pending.count > 0);
        if mask.len() > before {
            self.masks.insert(file.name.clone(), mask);
        }
        Ok(outcome.map_err(|error| slot.discard(&*error)).is_ok())
    }

    /// Marks the file's rows that equal a row to delete. The reader also returns rows that are already marked as
    /// deleted ("masked"), and those do not count as matches. Returns how many rows were read.
    async fn mask_matching_rows(&mut self, mut reader: FileReader, name: &str) -> Result<u64> {
        let mut mask = self.masks.get(name).unwrap_or(&reader.mask).clone();
        let (before, mut rows_read) = (mask.len(), 0);
        while !self.pending_deletes.is_empty()
            && let Some((batch, positions)) = reader.next_with_masked_rows().await?
        {
            rows_read += positions.len() as u64;
            for (row, position) in self.encoder.convert_columns(batch.columns())?.iter().zip(positions) {
                if let Some(pending) = self.pending_deletes.get_mut(row.data())
                    && mask.insert(position)
                {
                    pending.count -= 1;
                    if pending.count == 0 {
                        self.pending_deletes.remove(row.data());
                    }
                }
            }
        }
        if mask.len() > before {
            self.masks.insert(name.to_owned(), mask);
        }
        Ok(rows_read)
    }
}
