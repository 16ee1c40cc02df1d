//! Opens a Parquet file, and skips the row groups and pages that a filter rules out.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::ArrayRef;
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, RowSelection};
use parquet::arrow::async_reader::{AsyncFileReader, ParquetRecordBatchStreamBuilder};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::page_index::PageIndexProvider;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};
use roaring::RoaringBitmap;

use super::Projection;
use super::file::{OpenedFile, StoredFile};
use crate::changelog::Datum;
use crate::error::{Error, Result};
use crate::table::Layout;
use crate::table::format::DataFile;
use crate::table::write::CHECKSUM_KEY;
use crate::units::MIB;

type Builder = ParquetRecordBatchStreamBuilder<StoredFile>;

/// Opens the file to read the columns `names`. `restricted` lists the columns whose conditions may be used to skip row
/// groups and pages, each with its name in the file.
pub async fn open(
    file: &StoredFile,
    names: &[&str],
    projection: &Projection,
    restricted: &[(usize, String)],
) -> Result<OpenedFile> {
    let pages = if restricted.is_empty() { PageIndexPolicy::Skip } else { PageIndexPolicy::Optional };
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true).with_page_index_policy(pages);
    let opened = async {
        let builder = Builder::new_with_options(file.clone(), options).await?;
        let wanted = names.iter().map(|name| builder.schema().index_of(name)).collect::<Result<Vec<_>, _>>()?;
        let (mut groups, mut rows, mut selected, mut start, mut kept) = (Vec::new(), Vec::new(), Vec::new(), 0, 0);
        for (group, metadata) in builder.metadata().row_groups().iter().enumerate() {
            let count = metadata.num_rows() as u32;
            let matching = matching_rows(&builder, group, count, projection, restricted)?;
            rows.extend(matching.iter().map(|range| start + range.start..start + range.end));
            selected.extend(matching.iter().map(|range| kept + range.start as usize..kept + range.end as usize));
            start += count;
            if !matching.is_empty() {
                groups.push(group);
                kept += count as usize;
            }
        }
        let (columns, batch_rows) =
            (ProjectionMask::roots(builder.parquet_schema(), wanted), batch_rows(builder.metadata()));
        let mut builder = builder.with_projection(columns).with_row_groups(groups).with_batch_size(batch_rows);
        if selected.iter().map(ExactSizeIterator::len).sum::<usize>() < kept {
            builder = builder.with_row_selection(RowSelection::from_consecutive_ranges(selected.into_iter(), kept));
        }
        let file = file.clone();
        Ok(OpenedFile { batches: builder.build()?.map_err(move |error| to_read_error(&file, error)).boxed(), rows })
    };
    opened.await.map_err(|error| to_read_error(file, error))
}

/// The rows of one row group, counted from its start, that no condition rules out.
fn matching_rows(
    builder: &Builder,
    group: usize,
    count: u32,
    projection: &Projection,
    restricted: &[(usize, String)],
) -> ParquetResult<Vec<Range<u32>>> {
    let (groups, mut rows) = (builder.metadata().row_groups(), RoaringBitmap::new());
    rows.insert_range(0..count);
    for (column, name) in restricted {
        let stats = StatisticsConverter::try_new(name, builder.schema(), builder.parquet_schema())?;
        // The statistics of a float column ignore NaN, and those of a widened column may have another type. Neither can
        // be used.
        let kind = stats.arrow_field().data_type();
        if kind.is_floating() || kind != projection.layout.arrow_field(*column).data_type() {
            continue;
        }
        let matches = |[min, max]: &[ArrayRef; 2], index| {
            projection.filter.may_match(*column, &Datum::at(min, index), &Datum::at(max, index))
        };
        if !matches(&[stats.row_group_mins([&groups[group]])?, stats.row_group_maxes([&groups[group]])?], 0) {
            return Ok(Vec::new());
        }
        let indexed = |pages: &&Arc<dyn PageIndexProvider>| {
            stats.parquet_column_index().is_some_and(|column| {
                pages.column_index(group, column).is_some() && pages.offset_index(group, column).is_some()
            })
        };
        let Some(pages) = builder.metadata().page_index().filter(indexed).map(Arc::as_ref) else { continue };
        let (bounds, mut start) =
            ([stats.data_page_mins(pages, [&group])?, stats.data_page_maxes(pages, [&group])?], 0);
        let counts =
            stats.data_page_row_counts(pages, groups, [&group])?.filter(|counts| counts.len() == bounds[0].len());
        for (page, count) in counts.iter().flat_map(|counts| counts.values()).enumerate() {
            if !matches(&bounds, page) {
                rows.remove_range(start..start + *count as u32);
            }
            start += *count as u32;
        }
    }
    let mut numbers = rows.iter();
    Ok(std::iter::from_fn(|| numbers.next_range().map(|range| *range.start()..range.end() + 1)).collect())
}

/// The number of rows in a batch: as many as take about a megabyte of memory in the file's widest row group. A file
/// with small row groups was written under a small budget, and gets smaller batches.
fn batch_rows(metadata: &ParquetMetaData) -> usize {
    let widths = metadata.row_groups().iter().map(|group| {
        let columns = group.columns().iter();
        let bytes: i64 = columns
            .map(|column| column.unencoded_byte_array_data_bytes().unwrap_or(0).max(column.uncompressed_size()))
            .sum();
        bytes / group.num_rows().max(1) + 4 * group.num_columns() as i64
    });
    let largest = metadata.row_groups().iter().map(|group| group.compressed_size()).max().unwrap_or(0) as usize;
    ((largest / 4).clamp(MIB / 4, MIB) / widths.max().unwrap_or(1).max(1) as usize).clamp(1, 8192)
}

/// The length and the CRC-32 of all row groups, if the writer has stored them in the file's footer.
pub async fn stored_checksum(layout: &Layout, data_file: &DataFile) -> Result<Option<(u64, u32)>> {
    let mut file =
        StoredFile { folder: layout.folder_of(data_file)?, name: data_file.name.clone(), size: data_file.size };
    if !file.name.ends_with(".parquet") {
        return Ok(None);
    }
    let metadata = file.get_metadata(None).await.map_err(|error| to_read_error(&file, error))?;
    let footer_entry =
        metadata.file_metadata().key_value_metadata().into_iter().flatten().find(|entry| entry.key == CHECKSUM_KEY);
    Ok(footer_entry
        .and_then(|entry| entry.value.as_ref()?.split_once(' '))
        .and_then(|(length, sum)| length.parse().ok().zip(sum.parse().ok())))
}

fn to_read_error(file: &StoredFile, error: ParquetError) -> Error {
    match error {
        ParquetError::External(cause) => {
            cause.downcast().map_or_else(|other| file.corrupt_file_error(other), |ours| *ours)
        }
        other => file.corrupt_file_error(other),
    }
}

impl AsyncFileReader for StoredFile {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, ParquetResult<Bytes>> {
        self.get_byte_ranges(vec![range]).map(|read| Ok(read?.pop().unwrap_or_default())).boxed()
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, ParquetResult<Vec<Bytes>>> {
        async move { self.read(&ranges).await.map_err(|error| ParquetError::External(error.into())) }.boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        options: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, ParquetResult<Arc<ParquetMetaData>>> {
        let (size, pages) = (self.size, options.map_or(PageIndexPolicy::Skip, ArrowReaderOptions::offset_index_policy));
        let reader = ParquetMetaDataReader::new().with_prefetch_hint(Some(64 * 1024)).with_page_index_policy(pages);
        async move { reader.load_and_finish(self, size).await.map(Arc::new) }.boxed()
    }
}
