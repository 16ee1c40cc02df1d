//! Reads the rows with some [listed keys](super::WantedKeys) from one data file, by way of the
//! [lookup cache](crate::table::lookup_cache).
//!
//! There are three ways, of which the first that is available is taken:
//!
//! 1. A lookup file has all columns that are read. The data file is not read at all.
//! 2. A lookup file has only the keys. It gives the rows' positions, and only the pages with those rows are read.
//! 3. The statistics of the data file's keys rule out some of its pages, and all others are read.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, new_null_array};
use arrow::row::{RowConverter, SortField};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use roaring::RoaringBitmap;

use super::keys::ListedKey;
use super::{FileReader, Filter, Projection, Pruning, RunBatch};
use crate::error::Result;
use crate::table::format::DataFile;
use crate::table::layout::sort_key_converter;
use crate::table::lookup_cache::{CacheResult, CacheSlot, LookupFile, Searcher, SlotState};
use crate::table::write::{PAGE_BYTES, ROWS_PER_PAGE};
use crate::units::MIB;

type RunBatches = BoxStream<'static, Result<RunBatch>>;

/// A batch of rows from a lookup file ends once it has this many bytes.
const BATCH_BYTES: usize = MIB;

/// Converts between the batches of a projection and the records of a lookup file. A record's key is the row's sortable
/// key. Its value is the row's position in the data file, and then the row's other columns in Arrow's row format.
struct RecordFormat {
    projection: Arc<Projection>,
    keys: RowConverter,
    values: RowConverter,
    /// The positions in a batch of the columns that a record's value holds.
    stored: Vec<usize>,
}

/// A read that takes its rows from a lookup file.
struct CachedRead {
    slot: CacheSlot,
    searcher: Searcher,
    format: RecordFormat,
    file: Arc<DataFile>,
    mask: RoaringBitmap,
    keys: Arc<[ListedKey]>,
    /// How many of `keys` have been searched for.
    searched_keys: usize,
    /// All wanted rows before this position in the data file have been returned.
    next_position: u32,
}

/// Returns the file's rows that have one of the keys, and maybe others. It skips the rows that are masked.
pub async fn read_keys(
    projection: Arc<Projection>,
    keys: Arc<[ListedKey]>,
    file: Arc<DataFile>,
    pruning: Pruning,
) -> Result<RunBatches> {
    let layout = projection.layout.clone();
    let wanted_rows = keys.iter().filter(|key| key.may_be_in(&layout, &file)).count();
    let Some(slot) = slot_for(&projection, &file) else {
        return Ok(FileReader::open(&projection, &file, pruning).await?.into_run_batches(file));
    };
    if let Some(lookup_file) = get_or_build(&slot, &projection, &file).await {
        let read = CachedRead {
            slot,
            searcher: Searcher::new(lookup_file),
            format: RecordFormat::new(projection)?,
            mask: layout.folder.indexes.read_mask(&file).await?,
            file,
            keys,
            searched_keys: 0,
            next_position: 0,
        };
        return Ok(stream::try_unfold(Some(read), CachedRead::next_batches).try_flatten().boxed());
    }

    let only_keys = Projection::new(&layout, layout.primary_key.clone(), Filter::default()).with_only_keys(true);
    let key_slot = slot_for(&only_keys, &file).filter(|_| reads_values(&projection));
    if let Some(key_slot) = &key_slot
        && let Some(lookup_file) = get_or_build(key_slot, &only_keys, &file).await
    {
        let candidates = keys.iter().filter(|key| key.may_be_in(&layout, &file));
        let found = positions_of(lookup_file, candidates).map_err(|error| key_slot.discard(&*error));
        if let Ok(positions) = found {
            slot.count_search(wanted_rows, (positions.len() * ROWS_PER_PAGE as u64).min(file.rows as u64));
            if positions.is_empty() {
                return Ok(stream::empty().boxed());
            }
            return Ok(FileReader::open_rows(&projection, &file, pruning, Some(&positions))
                .await?
                .into_run_batches(file));
        }
    }

    let reader = FileReader::open(&projection, &file, pruning).await?;
    for slot in key_slot.iter().chain([&slot]) {
        slot.count_search(wanted_rows, reader.planned_rows);
    }
    Ok(reader.into_run_batches(file))
}

/// The table columns that the projection reads besides the sortable key, each with its position in a batch.
fn value_columns(projection: &Projection) -> Vec<(usize, usize)> {
    let layout = &projection.layout;
    let is_read = |column: &usize| !projection.only_keys || layout.primary_key.contains(column);
    let columns = projection.columns.iter().copied().zip(layout.first_value_index()..);
    columns.filter(|(column, _)| is_read(column) && !layout.trimmed_key.contains(column)).collect()
}

fn reads_values(projection: &Projection) -> bool {
    value_columns(projection).iter().any(|(column, _)| !projection.layout.primary_key.contains(column))
}

fn slot_for(projection: &Projection, file: &DataFile) -> Option<CacheSlot> {
    let mut columns = projection.layout.trimmed_key.clone();
    columns.extend(value_columns(projection).into_iter().map(|(column, _)| column));
    CacheSlot::of(&projection.layout, file, &columns)
}

async fn get_or_build(slot: &CacheSlot, projection: &Projection, file: &DataFile) -> Option<Arc<LookupFile>> {
    match slot.state() {
        SlotState::Built(lookup_file) => Some(lookup_file),
        SlotState::Due => slot.store(build(slot, projection, file).await),
        SlotState::Empty => None,
    }
}

/// Writes a record for each row of the file, including the masked ones, because the view of an earlier snapshot may still
/// show those.
async fn build(slot: &CacheSlot, projection: &Projection, file: &DataFile) -> CacheResult<LookupFile> {
    let (layout, mut writer) = (&projection.layout, slot.start_file(reads_values(projection))?);
    let all_rows = Projection::new(layout, projection.columns.clone(), Filter::default());
    let format = RecordFormat::new(Arc::new(all_rows.with_only_keys(projection.only_keys)))?;
    let (mut reader, mut done_rows) = (FileReader::open(&format.projection, file, Pruning::ByKey).await?, 0);
    while let Some((batch, positions)) = reader.next_with_masked_rows().await? {
        let keys = layout.sortable_keys(batch.columns())?;
        let values = format.values.convert_columns(batch.project(&format.stored)?.columns())?;
        for ((key, value), position) in keys.iter().zip(&values).zip(positions) {
            if value.data().len() > PAGE_BYTES {
                return Err("a row is larger than a page, so the data file serves as well".into());
            }
            writer.push(key.data(), &[&position.to_le_bytes(), value.data()])?;
        }
        done_rows += batch.num_rows() as u64;
        writer.check_room(done_rows, file.rows as u64)?;
    }
    writer.end_run(Vec::new())?;
    writer.finish()
}

/// Splits a record's value into the row's position and its columns.
fn split_value(value: &[u8]) -> CacheResult<(u32, &[u8])> {
    let (position, columns) = value.split_first_chunk().ok_or("a record has no position")?;
    Ok((u32::from_le_bytes(*position), columns))
}

fn positions_of<'a>(file: Arc<LookupFile>, keys: impl Iterator<Item = &'a ListedKey>) -> CacheResult<RoaringBitmap> {
    let (mut searcher, mut positions) = (Searcher::new(file), RoaringBitmap::new());
    for key in keys {
        if let Some(value) = searcher.get(0, &key.bytes)? {
            positions.insert(split_value(value)?.0);
        }
    }
    Ok(positions)
}

impl RecordFormat {
    fn new(projection: Arc<Projection>) -> Result<Self> {
        let layout = &projection.layout;
        // The sequence number and the row kind lie between the key and the table's columns.
        let mut stored = Vec::from_iter(layout.trimmed_key.len()..layout.first_value_index());
        stored.extend(value_columns(&projection).into_iter().map(|(_, position)| position));
        let sort_field = |position: &usize| SortField::new(projection.run_schema.field(*position).data_type().clone());
        let values = RowConverter::new(stored.iter().map(sort_field).collect())?;
        let keys = sort_key_converter(&layout.key_types)?;
        Ok(Self { projection, keys, values, stored })
    }

    fn decode(&self, keys: &[&[u8]], values: &[Vec<u8>]) -> CacheResult<RecordBatch> {
        let (key_parser, value_parser) = (self.keys.parser(), self.values.parser());
        let key_columns = self.keys.convert_rows(keys.iter().map(|key| key_parser.parse(key)))?;
        let stored_columns = self.values.convert_rows(values.iter().map(|value| value_parser.parse(value)))?;
        let (layout, schema) = (&self.projection.layout, &self.projection.run_schema);
        let key_part_at = |position: usize| match position.checked_sub(layout.first_value_index()) {
            Some(nth) => layout.trimmed_key.iter().position(|column| *column == self.projection.columns[nth]),
            None => Some(position),
        };
        let column_at = |position: usize| -> ArrayRef {
            match (self.stored.iter().position(|stored| *stored == position), key_part_at(position)) {
                (Some(nth), _) => stored_columns[nth].clone(),
                (None, Some(part)) => key_columns[part].clone(),
                (None, None) => new_null_array(schema.field(position).data_type(), keys.len()),
            }
        };
        Ok(RecordBatch::try_new(schema.clone(), (0..schema.fields().len()).map(column_at).collect())?)
    }
}

impl CachedRead {
    /// Returns the next batch. If the lookup file fails, this returns all remaining rows from the data file.
    async fn next_batches(read: Option<Self>) -> Result<Option<(RunBatches, Option<Self>)>> {
        let Some(mut read) = read else { return Ok(None) };
        match read.next_batch() {
            Ok(None) => return Ok(None),
            Ok(Some(batch)) => return Ok(Some((stream::iter([Ok(batch)]).boxed(), Some(read)))),
            Err(error) => read.slot.discard(&*error),
        }
        let mut reader = FileReader::open(&read.format.projection, &read.file, Pruning::ByKey).await?;
        reader.mask.insert_range(0..read.next_position);
        Ok(Some((reader.into_run_batches(read.file), None)))
    }

    fn next_batch(&mut self) -> CacheResult<Option<RunBatch>> {
        let (mut keys, mut values, mut positions, mut bytes) = (Vec::new(), Vec::new(), Vec::new(), 0);
        while bytes < BATCH_BYTES
            && let Some(key) = self.keys.get(self.searched_keys)
        {
            self.searched_keys += 1;
            if !key.may_be_in(&self.format.projection.layout, &self.file) {
                continue;
            }
            let Some(value) = self.searcher.get(0, &key.bytes)? else { continue };
            let (position, columns) = split_value(value)?;
            if !self.mask.contains(position) {
                bytes += key.bytes.len() + columns.len();
                keys.push(&key.bytes[..]);
                values.push(columns.to_vec());
                positions.push(position);
            }
        }
        let Some(last_position) = positions.last().copied() else { return Ok(None) };
        let batch = self.format.decode(&keys, &values)?;
        self.next_position = last_position + 1;
        Ok(Some(RunBatch { batch, level: self.file.level, origin: Some((self.file.clone(), positions)) }))
    }
}
