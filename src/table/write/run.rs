//! Writes a sorted run of one bucket, or rows of a table without a key, as Parquet files.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{DataType as Arrow, Field, Int8Type, Int64Type, Schema};
use arrow::row::{RowConverter, SortField};
use object_store::buffered::BufWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowSchemaConverter, AsyncArrowWriter, PARQUET_FIELD_ID_META_KEY};
use parquet::errors::Result as ParquetResult;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use super::statistics::column_stats;
use crate::changelog::{Datum, RowKind};
use crate::error::Result;
use crate::table::Layout;
use crate::table::format::{Bucket, DataFile, Level, Sequence, binary_row};

const KEY_FIELD_IDS: i32 = i32::MAX / 2;
const NESTED_FIELD_IDS: i32 = i32::MAX / 4;
const DICTIONARY_SAMPLE: usize = 2048;

pub struct RunWriter {
    layout: Arc<Layout>,
    bucket: Bucket,
    level: Level,
    row_group_bytes: usize,
    open: Option<OpenFile>,
    files: Vec<Arc<DataFile>>,
}

struct OpenFile {
    name: String,
    writer: AsyncArrowWriter<BufWriter>,
    min_key: Vec<u8>,
    max_key: Vec<u8>,
    sequences: (i64, i64),
    deletes: i64,
}

impl RunWriter {
    pub fn new(layout: &Arc<Layout>, bucket: Bucket, level: Level, row_group_bytes: usize) -> Self {
        Self { layout: layout.clone(), bucket, level, row_group_bytes, open: None, files: Vec::new() }
    }

    /// Takes a run's batch with all columns, whose keys follow those written so far.
    pub async fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let Some(last) = batch.num_rows().checked_sub(1) else { return Ok(()) };
        let layout = &self.layout;
        let key_at = |row| binary_row::serialize(&layout.key_types, |part| Datum::at(batch.column(part), row));
        let mut file = match self.open.take() {
            Some(file) => file,
            None => {
                let name = format!("data-{}-0.parquet", layout.folder.host.uuid());
                let writer = self.start(&name, batch).map_err(|error| self.failure(&name, &error))?;
                OpenFile {
                    name,
                    writer,
                    min_key: key_at(0),
                    max_key: Vec::new(),
                    sequences: if layout.has_key() { (i64::MAX, i64::MIN) } else { (0, 0) },
                    deletes: 0,
                }
            }
        };
        file.max_key = key_at(last);
        if layout.has_key() {
            let sequences = batch.column(layout.key.len()).as_primitive::<Int64Type>().values();
            file.sequences = sequences.iter().fold(file.sequences, |(min, max), &it| (min.min(it), max.max(it)));
            let kinds = batch.column(layout.key.len() + 1).as_primitive::<Int8Type>().values();
            file.deletes += kinds.iter().filter(|&&kind| RowKind::retracts(kind)).count() as i64;
        }
        file.writer.write(batch).await.map_err(|error| self.failure(&file.name, &error))?;

        // Each file of level 0 counts as a run, so splitting one there would only call for more compaction.
        let size = (file.writer.bytes_written() + file.writer.in_progress_size()) as u64;
        let full = (self.level > Level::ZERO || !layout.has_key()) && size >= layout.options.target_file_size;
        self.open = Some(file);
        if full { self.end_file().await } else { Ok(()) }
    }

    /// Makes the next batch start a new file.
    pub async fn end_file(&mut self) -> Result<()> {
        let Some(mut file) = self.open.take() else { return Ok(()) };
        let layout = &self.layout;
        let metadata = file.writer.finish().await.map_err(|error| self.failure(&file.name, &error))?;
        let schema = layout.run_schema(&layout.all_columns());
        let value_types: Vec<_> = layout.schema.fields.iter().map(|field| field.data_type.clone()).collect();
        let stats =
            |first, types| column_stats(&metadata, &schema, first, types).map_err(crate::error::Error::internal);
        self.files.push(Arc::new(DataFile {
            bucket: self.bucket,
            total_buckets: layout.options.buckets,
            level: self.level,
            size: file.writer.bytes_written() as u64,
            rows: metadata.file_metadata().num_rows(),
            deletes: Some(file.deletes),
            key_stats: stats(0, &layout.key_types)?,
            value_stats: stats(layout.first_value(), &value_types)?,
            value_stats_columns: None,
            min_sequence: Sequence(file.sequences.0),
            max_sequence: Sequence(file.sequences.1),
            schema_id: layout.schema.id,
            created: layout.folder.host.now(),
            compacted: self.level > Level::ZERO,
            vector: None,
            name: file.name,
            min_key: file.min_key,
            max_key: file.max_key,
        }));
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Vec<Arc<DataFile>>> {
        self.end_file().await?;
        Ok(self.files)
    }

    fn start(&self, name: &str, first: &RecordBatch) -> ParquetResult<AsyncArrowWriter<BufWriter>> {
        let layout = &self.layout;
        let mut properties = WriterProperties::builder()
            .set_compression(layout.options.compression())
            .set_max_row_group_bytes(Some(self.row_group_bytes))
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_data_page_size_limit(256 * 1024)
            .set_dictionary_page_size_limit(256 * 1024)
            .set_dictionary_enabled(false);
        for (field, column) in first.schema().fields().iter().zip(first.columns()) {
            if repeats_often(column)? {
                properties = properties.set_column_dictionary_enabled(field.name().as_str().into(), true);
            }
        }
        let field_id = |index: &usize| layout.schema.fields[*index].id;
        let ids = (layout.key.iter().map(|index| KEY_FIELD_IDS + field_id(index)))
            .chain([i32::MAX - 1, i32::MAX - 2])
            .take(layout.first_value())
            .chain(layout.schema.fields.iter().map(|field| field.id));
        let identified: Vec<Field> = first.schema().fields().iter().zip(ids).map(|(it, id)| with_id(it, id)).collect();
        let options = ArrowWriterOptions::new()
            .with_properties(properties.build())
            .with_skip_arrow_metadata(true)
            .with_parquet_schema(ArrowSchemaConverter::new().schema_root("table").convert(&Schema::new(identified))?);
        AsyncArrowWriter::try_new_with_options(layout.folder.bucket(self.bucket).upload(name), first.schema(), options)
    }

    fn failure(&self, name: &str, error: &dyn std::error::Error) -> crate::error::Error {
        self.layout.folder.bucket(self.bucket).failure("write", name, error)
    }
}

fn with_id(field: &Field, id: i32) -> Field {
    let data_type = match field.data_type() {
        Arrow::List(element) => Arrow::List(Arc::new(with_id(element, NESTED_FIELD_IDS + 1024 * id + 1))),
        other => other.clone(),
    };
    let metadata = HashMap::from([(PARQUET_FIELD_ID_META_KEY.to_owned(), id.to_string())]);
    field.clone().with_data_type(data_type).with_metadata(metadata)
}

/// A dictionary for a column of mostly distinct values costs time and saves nothing.
fn repeats_often(column: &ArrayRef) -> ParquetResult<bool> {
    if column.data_type().is_nested() {
        return Ok(false);
    }
    // NULLs say nothing, and deletes bring long stretches of them.
    let step = ((column.len() - column.null_count()) / DICTIONARY_SAMPLE).max(1);
    let picked = (0..column.len()).step_by(step).filter(|&row| column.is_valid(row)).map(|row| row as u32);
    let sample = take(column, &UInt32Array::from_iter_values(picked), None)?;
    let rows = RowConverter::new(vec![SortField::new(sample.data_type().clone())])?.convert_columns(&[sample])?;
    Ok(rows.iter().collect::<HashSet<_>>().len() * 2 < rows.num_rows())
}
