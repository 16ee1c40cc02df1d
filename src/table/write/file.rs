//! Encodes one Parquet file, and uploads it while it is being written.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{DataType as Arrow, Field, Schema};
use arrow::row::{RowConverter, SortField};
use object_store::buffered::BufWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter, PARQUET_FIELD_ID_META_KEY};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{KeyValue, ParquetMetaData};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use serde_json::Value;
use twox_hash::XxHash64;

use super::upload::Upload;
use crate::changelog::child_fields;
use crate::table::Layout;
use crate::table::format::TypeNode;
use crate::table::large_values::{self, SizeHistograms};

/// Paimon gives a `_KEY_` column the field id of its table column plus this number.
pub const KEY_FIELD_ID_BASE: i32 = i32::MAX / 2;
/// The field ids of the sequence number and of the row kind. Paimon's readers ignore these ids. Java Paimon writes those
/// that Iceberg reserves for a row's file and position, and Presto then takes the row kind for the position.
const SYSTEM_FIELD_IDS: [i32; 2] = [KEY_FIELD_ID_BASE - 1, KEY_FIELD_ID_BASE - 2];
/// Pages are small, because a lookup by key decodes one page of each column in each sorted run.
pub const ROWS_PER_PAGE: usize = 4096;
pub const PAGE_BYTES: usize = 256 * 1024;
const DICTIONARY_SAMPLE_ROWS: usize = 2048;
/// How many times as wide as the average a row may be, in a row group that has many bytes of large values.
const MAX_WIDTH_RATIO: usize = 8;

pub struct ParquetFile {
    encoder: ArrowWriter<Vec<u8>>,
    column_order: Vec<usize>,
    upload: Upload,
    row_group_bytes: usize,
    open_row_group: LargeRowTotals,
    large_values: SizeHistograms,
}

/// The bytes of large values in a row group: in all of its rows, and in its widest row.
#[derive(Default)]
struct LargeRowTotals {
    total: usize,
    widest: usize,
}

/// For each column of a file, its index in a batch of a sorted run. A batch starts with Paimon's system columns: the
/// `_KEY_` columns, the sequence number and the row kind. A file has them last. Paimon's readers find columns by name, and
/// Daft reads a local file of an Iceberg view only if the table's own columns come first.
pub fn column_order(layout: &Layout) -> Vec<usize> {
    let first_value = layout.first_value_index();
    (first_value..first_value + layout.schema.fields.len()).chain(0..first_value).collect()
}

impl ParquetFile {
    /// Starts a file. The `first` batch is not written here. It provides the schema, and is sampled to choose the
    /// columns that get a dictionary.
    pub fn start(layout: &Layout, upload: BufWriter, first: &RecordBatch, row_group_bytes: usize) -> Result<Self> {
        let mut properties = WriterProperties::builder()
            .set_compression(layout.options.compression())
            .set_max_row_group_bytes(Some(row_group_bytes))
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_data_page_size_limit(PAGE_BYTES)
            .set_data_page_row_count_limit(ROWS_PER_PAGE)
            .set_dictionary_page_size_limit(256 * 1024)
            .set_dictionary_enabled(false);
        for (field, column) in first.schema().fields().iter().zip(first.columns()) {
            if repeats_often(column)? {
                properties = properties.set_column_dictionary_enabled(field.name().as_str().into(), true);
            }
        }
        // Page statistics on the key columns let a lookup read only the pages that can hold its key.
        for name in layout.trimmed_key.iter().map(|column| layout.schema.fields[*column].name.as_str()) {
            properties = properties.set_column_statistics_enabled(name.into(), EnabledStatistics::Page);
        }

        let (fields, column_order) = (&layout.schema.fields, column_order(layout));
        let schema = Arc::new(first.schema().project(&column_order)?);
        // A table without a key has no system columns, so its schema ends before these ids.
        let system_ids =
            layout.trimmed_key.iter().map(|index| KEY_FIELD_ID_BASE + fields[*index].id).chain(SYSTEM_FIELD_IDS);
        let system_nodes = system_ids.map(|id| TypeNode::for_field(id, &Value::Null));
        let nodes = fields.iter().map(|field| field.type_node()).chain(system_nodes);
        let fields_with_ids =
            Vec::from_iter(schema.fields().iter().zip(nodes).map(|(field, node)| with_field_ids(field, &node)));
        let options = ArrowWriterOptions::new()
            .with_properties(properties.build())
            .with_skip_arrow_metadata(true)
            .with_parquet_schema(
                ArrowSchemaConverter::new().schema_root("table").convert(&Schema::new(fields_with_ids))?,
            );
        let encoder = ArrowWriter::try_new_with_options(Vec::new(), schema, options)?;
        Ok(Self {
            encoder,
            column_order,
            upload: Upload::new(upload),
            row_group_bytes,
            open_row_group: LargeRowTotals::default(),
            large_values: SizeHistograms::new(),
        })
    }

    pub async fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let batch = &batch.project(&self.column_order)?;
        let mut large_rows = BTreeMap::<usize, usize>::new();
        large_values::find(batch, |column, row, bytes| {
            *large_rows.entry(row).or_default() += bytes;
            let histogram = self.large_values.entry(batch.schema_ref().field(column).name().clone()).or_default();
            *histogram.entry(bytes.next_power_of_two()).or_default() += bytes;
        });
        let mut start = 0;
        for (row, bytes) in large_rows {
            self.encode(&batch.slice(start, row - start), 0)?;
            self.encode(&batch.slice(row, 1), bytes)?;
            start = row + 1;
        }
        self.encode(&batch.slice(start, batch.num_rows() - start), 0)?;
        self.upload.take(self.encoder.inner_mut()).await
    }

    /// Encodes rows without large values, or one row with `large_bytes` of them. A reader sizes its batches by the
    /// average row of a row group, and large values may compress to almost nothing. So a row group whose rows differ
    /// much in width ends once it has its size in large values.
    fn encode(&mut self, rows: &RecordBatch, large_bytes: usize) -> Result<()> {
        let count = self.encoder.in_progress_rows() + rows.num_rows();
        let LargeRowTotals { total, widest } = self.open_row_group;
        if total >= self.row_group_bytes && widest.max(large_bytes) * count > MAX_WIDTH_RATIO * (total + large_bytes) {
            self.encoder.flush()?;
        }
        if 2 * self.encoder.in_progress_size() > self.row_group_bytes {
            self.reserve_output(self.row_group_bytes);
        }
        self.encoder.write(rows)?;
        self.open_row_group = match self.encoder.in_progress_rows() {
            0 => LargeRowTotals::default(),
            open if open < count => LargeRowTotals { total: large_bytes, widest: large_bytes },
            _ => LargeRowTotals { total: total + large_bytes, widest: widest.max(large_bytes) },
        };
        Ok(())
    }

    /// Makes room for a row group of about this size. A buffer that grew instead would copy the row group again.
    fn reserve_output(&mut self, bytes: usize) {
        let output = self.encoder.inner_mut();
        if output.is_empty() {
            output.reserve(bytes + bytes / 8);
        }
    }

    pub fn size(&self) -> u64 {
        (self.encoder.bytes_written() + self.encoder.in_progress_size()) as u64
    }

    /// Completes the upload, and returns the file's metadata and size.
    pub async fn finish(mut self) -> Result<(ParquetMetaData, u64)> {
        self.reserve_output(self.encoder.in_progress_size());
        self.encoder.flush()?;
        self.encoder.sync()?;
        self.upload.take(self.encoder.inner_mut()).await?;
        self.encoder.append_key_value_metadata(self.upload.checksum_entry());
        if !self.large_values.is_empty() {
            let sizes =
                serde_json::to_string(&self.large_values).map_err(|error| ParquetError::External(error.into()))?;
            self.encoder.append_key_value_metadata(KeyValue::new(large_values::FOOTER_KEY.into(), sizes));
        }
        let metadata = self.encoder.finish()?;
        let size = self.upload.finish(self.encoder.inner_mut(), &metadata).await?;
        Ok((metadata, size))
    }
}

/// Returns `field` with the Parquet field id of `node`. Its nested fields get the ids of the node's children.
fn with_field_ids(field: &Field, node: &TypeNode) -> Field {
    let children = node.children();
    let child_with_ids =
        |field: &Field, index: usize| children.get(index).map_or(field.clone(), |child| with_field_ids(field, child));
    let data_type = match field.data_type() {
        Arrow::List(element) => Arrow::List(Arc::new(child_with_ids(element, 0))),
        Arrow::Map(entry, sorted) => {
            let key_and_value = child_fields(entry.data_type());
            let entry = Field::clone(entry).with_data_type(Arrow::Struct(
                vec![child_with_ids(&key_and_value[0], 0), child_with_ids(&key_and_value[1], 1)].into(),
            ));
            Arrow::Map(Arc::new(entry), *sorted)
        }
        Arrow::Struct(members) => {
            Arrow::Struct(members.iter().enumerate().map(|(index, member)| child_with_ids(member, index)).collect())
        }
        other => other.clone(),
    };
    field
        .clone()
        .with_data_type(data_type)
        .with_metadata(HashMap::from([(PARQUET_FIELD_ID_META_KEY.to_owned(), node.id.to_string())]))
}

/// Whether a sample of the column has many repeated values. A dictionary for mostly distinct values costs time and
/// saves nothing.
fn repeats_often(column: &ArrayRef) -> Result<bool> {
    if column.data_type().is_nested() {
        return Ok(false);
    }
    // NULLs are left out of the sample, because deletes produce long runs of them.
    let step = ((column.len() - column.null_count()) / DICTIONARY_SAMPLE_ROWS).max(1);
    let picked = (0..column.len()).step_by(step).filter(|&row| column.is_valid(row)).map(|row| row as u32);
    let sample = take(column, &UInt32Array::from_iter_values(picked), None)?;
    let rows = RowConverter::new(vec![SortField::new(sample.data_type().clone())])?.convert_columns(&[sample])?;
    let mut hashes = Vec::from_iter(rows.iter().map(|row| XxHash64::oneshot(0, row.data())));
    hashes.sort_unstable();
    hashes.dedup();
    Ok(hashes.len() * 2 < rows.num_rows())
}
