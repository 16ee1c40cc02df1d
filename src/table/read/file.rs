//! Reads one data file as batches of the current schema.

use std::iter::Flatten;
use std::ops::Range;
use std::sync::Arc;
use std::vec::IntoIter;

use arrow::array::{BooleanArray, RecordBatch, RecordBatchOptions, new_null_array};
use arrow::compute::{cast, filter_record_batch};
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ArrowReaderOptions;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::arrow::async_reader::{AsyncFileReader, ParquetRecordBatchStream, ParquetRecordBatchStreamBuilder};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use roaring::RoaringBitmap;

use super::Projection;
use crate::changelog::Datum;
use crate::error::{Error, Result};
use crate::storage::Folder;
use crate::table::format::DataFile;
use crate::table::layout::{KIND_COLUMN, SEQUENCE_COLUMN};
use crate::units::MIB;

pub(in crate::table) struct FileReader {
    /// The numbers of the deleted rows.
    pub mask: RoaringBitmap,
    /// The numbers of the rows still to come, if rows can be masked.
    positions: Flatten<IntoIter<Range<u32>>>,
    projection: Arc<Projection>,
    file: StoredFile,
    batches: ParquetRecordBatchStream<StoredFile>,
    /// For each column of the run, its place in the batches read, or `None` if the file is older than the column.
    sources: Vec<Option<usize>>,
}

impl FileReader {
    pub async fn open(projection: &Arc<Projection>, data: &DataFile) -> Result<Self> {
        let layout = &projection.layout;
        let mask = match &data.vector {
            Some(vector) => layout.folder.read_vector(vector).await?,
            None => RoaringBitmap::new(),
        };
        let file = StoredFile { folder: layout.folder.bucket(data.bucket), name: data.name.clone(), size: data.size };
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let builder = ParquetRecordBatchStreamBuilder::new_with_options(file.clone(), options).await;
        let builder = builder.map_err(|error| file.failure(error))?;

        let stored = layout.schema_of(data)?;
        let stored_name = |column: &usize| {
            let id = layout.schema.fields[*column].id;
            stored.fields.iter().find(|field| field.id == id).map(|field| field.name.clone())
        };
        let names: Vec<Option<String>> = (stored.primary_keys.iter().map(|name| format!("_KEY_{name}")))
            .chain([SEQUENCE_COLUMN.into(), KIND_COLUMN.into()])
            .take(layout.first_value())
            .map(Some)
            .chain(projection.columns.iter().map(stored_name))
            .collect();
        let index_of = |name: &String| builder.schema().index_of(name).map_err(|error| file.failure(error.into()));
        let indexes = names.iter().map(|name| name.as_ref().map(index_of).transpose()).collect::<Result<Vec<_>>>()?;
        let mut wanted: Vec<usize> = indexes.iter().flatten().copied().collect();
        wanted.sort_unstable();
        wanted.dedup();
        let sources = indexes.iter().map(|index| wanted.binary_search(index.as_ref()?).ok()).collect();

        let groups = matching_row_groups(projection, &builder, &names).map_err(|error| file.failure(error))?;
        let positions = if layout.has_key() { Vec::new() } else { row_ranges(builder.metadata(), &groups) };
        let columns = ProjectionMask::roots(builder.parquet_schema(), wanted);
        let rows = batch_rows(builder.metadata());
        let batches = builder.with_projection(columns).with_row_groups(groups).with_batch_size(rows).build();
        Ok(Self {
            batches: batches.map_err(|error| file.failure(error))?,
            mask,
            positions: positions.into_iter().flatten(),
            projection: projection.clone(),
            file,
            sources,
        })
    }

    pub async fn next(&mut self) -> Result<Option<RecordBatch>> {
        let Some((batch, positions)) = self.next_with_masked_rows().await? else { return Ok(None) };
        if self.mask.is_empty() {
            return Ok(Some(batch));
        }
        let live: BooleanArray = positions.into_iter().map(|row| Some(!self.mask.contains(row))).collect();
        Ok(Some(filter_record_batch(&batch, &live)?))
    }

    /// Also returns the number that each row has in the file.
    pub async fn next_with_masked_rows(&mut self) -> Result<Option<(RecordBatch, Vec<u32>)>> {
        let Some(batch) = self.batches.next().await else { return Ok(None) };
        let batch = batch.map_err(|error| self.file.failure(error))?;
        let schema = &self.projection.run_schema;
        let columns = schema.fields().iter().zip(&self.sources).map(|(field, source)| match source {
            Some(index) => cast(batch.column(*index), field.data_type()),
            None => Ok(new_null_array(field.data_type(), batch.num_rows())),
        });
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        let batch = columns
            .collect::<Result<_, _>>()
            .and_then(|it| RecordBatch::try_new_with_options(schema.clone(), it, &options));
        let batch = batch.map_err(|error| self.file.failure(error.into()))?;
        let positions = self.positions.by_ref().take(batch.num_rows()).collect();
        Ok(Some((batch, positions)))
    }
}

fn row_ranges(metadata: &ParquetMetaData, groups: &[usize]) -> Vec<Range<u32>> {
    let ranges = metadata.row_groups().iter().scan(0, |end, group| {
        let start = std::mem::replace(end, *end + group.num_rows() as u32);
        Some(start..*end)
    });
    ranges.enumerate().filter(|(group, _)| groups.binary_search(group).is_ok()).map(|(_, rows)| rows).collect()
}

/// `names` are those of the run's columns in this file. With a key, a row group that other columns rule out may still
/// hold the newer version of a row.
fn matching_row_groups(
    projection: &Projection,
    builder: &ParquetRecordBatchStreamBuilder<StoredFile>,
    names: &[Option<String>],
) -> ParquetResult<Vec<usize>> {
    let all = builder.metadata().row_groups();
    let mut groups: Vec<usize> = (0..all.len()).collect();
    let layout = &projection.layout;
    for (&column, name) in (if layout.has_key() { &layout.key } else { &projection.columns }).iter().zip(names) {
        if let Some(name) = name.as_ref().filter(|_| projection.filter.restricts(column)) {
            let stats = StatisticsConverter::try_new(name, builder.schema(), builder.parquet_schema())?;
            let (min, max) = (stats.row_group_mins(all)?, stats.row_group_maxes(all)?);
            // Bounds of floats leave NaN out, and those of a column that has been widened may be of another kind.
            let usable = !min.data_type().is_floating() && min.data_type() == layout.arrow_field(column).data_type();
            let matches = |group| projection.filter.may_match(column, &Datum::at(&min, group), &Datum::at(&max, group));
            groups.retain(|&group| !usable || matches(group));
        }
    }
    Ok(groups)
}

/// As many rows as take about a megabyte in memory, in the file's widest row group.
fn batch_rows(metadata: &ParquetMetaData) -> usize {
    let widths = metadata.row_groups().iter().map(|group| {
        let columns = group.columns().iter();
        let bytes: i64 =
            columns.map(|it| it.unencoded_byte_array_data_bytes().unwrap_or(0).max(it.uncompressed_size())).sum();
        bytes / group.num_rows().max(1) + 4 * group.num_columns() as i64
    });
    (MIB / widths.max().unwrap_or(1).max(1) as usize).clamp(1, 8192)
}

#[derive(Clone)]
struct StoredFile {
    folder: Folder,
    name: String,
    size: u64,
}

impl StoredFile {
    fn failure(&self, error: ParquetError) -> Error {
        match error {
            ParquetError::External(cause) => {
                cause.downcast().map_or_else(|other| self.folder.damaged(&self.name, other), |ours| *ours)
            }
            other => self.folder.damaged(&self.name, other),
        }
    }
}

impl AsyncFileReader for StoredFile {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, ParquetResult<Bytes>> {
        self.get_byte_ranges(vec![range]).map(|read| Ok(read?.pop().unwrap_or_default())).boxed()
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, ParquetResult<Vec<Bytes>>> {
        async move {
            self.folder.read_ranges(&self.name, &ranges).await.map_err(|error| ParquetError::External(error.into()))
        }
        .boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, ParquetResult<Arc<ParquetMetaData>>> {
        let size = self.size;
        let reader = ParquetMetaDataReader::new().with_prefetch_hint(Some(64 * 1024));
        async move { reader.load_and_finish(self, size).await.map(Arc::new) }.boxed()
    }
}
