//! Writes the rows of one bucket to files, and builds the files' manifest entries. The rows are a sorted run, a
//! changelog, or rows of a table without a key.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;

use super::file::ParquetFile;
use super::statistics::key_and_value_stats;
use crate::changelog::{Datum, RowKind};
use crate::error::Result;
use crate::storage::Folder;
use crate::table::Layout;
use crate::table::folder::unique_name;
use crate::table::format::{Bucket, DataFile, Level, Sequence, binary_row, bloom, file_name};
use crate::table::read::row_kinds;

const DEFAULT_BLOOM_FPP: f64 = 0.1;

pub struct RunWriter {
    layout: Arc<Layout>,
    bucket: Bucket,
    level: Level,
    row_group_bytes: usize,
    is_changelog: bool,
    /// The folder and the name prefix, if the files are written outside the table.
    external_location: Option<(Folder, String)>,
    /// The Hudi [instant](file_name) in the files' names, if they are written for a commit of the Hudi view.
    instant: Option<String>,
    /// The sequence number of the next row, in a table without a key. Such a table stores only each file's range of
    /// sequence numbers.
    next_sequence: Sequence,
    open_file: Option<Box<OpenFile>>,
    files: Vec<Arc<DataFile>>,
}

struct OpenFile {
    folder: Folder,
    /// The unique part of `name`.
    id: String,
    name: String,
    parquet: ParquetFile,
    min_key: Vec<u8>,
    max_key: Vec<u8>,
    sequence_range: (i64, i64),
    deletes: i64,
    /// For each column that has a bloom filter, the hashes of its values.
    bloom_hashes: Vec<(usize, Vec<i64>)>,
}

impl RunWriter {
    pub fn new(layout: &Arc<Layout>, bucket: Bucket, level: Level, row_group_bytes: usize) -> Self {
        // `Sequence::COPIED` is the lowest sequence number, which the rows of a copy from the source get.
        let (layout, next_sequence) = (layout.clone(), Sequence::COPIED);
        Self {
            layout,
            bucket,
            level,
            row_group_bytes,
            is_changelog: false,
            external_location: None,
            instant: None,
            next_sequence,
            open_file: None,
            files: Vec::new(),
        }
    }

    pub fn for_changelog(self) -> Self {
        Self { is_changelog: true, ..self }
    }

    /// Writes the files into `folder`, under names that start with `prefix`.
    pub fn with_external_location(self, folder: Folder, prefix: String) -> Self {
        Self { external_location: Some((folder, prefix)), ..self }
    }

    pub fn with_instant(self, instant: Option<String>) -> Self {
        Self { instant, ..self }
    }

    pub fn with_first_sequence(self, next_sequence: Sequence) -> Self {
        Self { next_sequence, ..self }
    }

    /// Writes a batch of a sorted run, with all table columns. Its keys must follow the keys that were written before.
    pub async fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let Some(last) = batch.num_rows().checked_sub(1) else { return Ok(()) };
        let mut file = match self.open_file.take() {
            Some(file) => file,
            None => Box::new(self.start_file(batch)?),
        };
        let (layout, widen_range) =
            (&self.layout, |(min, max): (i64, i64), number: &i64| (min.min(*number), max.max(*number)));
        file.max_key = self.key_at(batch, last);
        if layout.has_key() {
            // A batch holds the key columns, the sequence number, the row kind and the table's columns, in that order.
            file.sequence_range = batch
                .column(layout.trimmed_key.len())
                .as_primitive::<Int64Type>()
                .values()
                .iter()
                .fold(file.sequence_range, widen_range);
            file.deletes +=
                row_kinds(layout, batch).iter().filter(|&&kind| RowKind::is_retraction(kind)).count() as i64;
        } else {
            file.sequence_range = [self.next_sequence.0, self.next_sequence.0 + last as i64]
                .iter()
                .fold(file.sequence_range, widen_range);
            self.next_sequence.0 += batch.num_rows() as i64;
        }
        for (column, hashes) in &mut file.bloom_hashes {
            let (values, data_type) =
                (batch.column(layout.first_value_index() + *column), &layout.schema.fields[*column].data_type);
            hashes.extend((0..=last).filter_map(|row| bloom::hash(&Datum::at(values, row), data_type)));
        }
        file.parquet.write(batch).await.map_err(|error| file.folder.operation_error("write", &file.name, &error))?;
        // Each file of level 0 counts as a run, so splitting one there would only call for more compaction.
        let splits = self.level > Level::ZERO || !layout.has_key() || self.is_changelog;
        let full = splits && file.parquet.size() >= layout.options.target_file_size;
        self.open_file = Some(file);
        if full { self.end_file().await } else { Ok(()) }
    }

    fn key_at(&self, batch: &RecordBatch, row: usize) -> Vec<u8> {
        binary_row::serialize(&self.layout.key_types, |part| Datum::at(batch.column(part), row))
    }

    fn start_file(&self, first: &RecordBatch) -> Result<OpenFile> {
        let layout = &self.layout;
        let own_prefix = if self.is_changelog { "changelog" } else { "data" };
        let (folder, prefix) = match &self.external_location {
            Some((folder, prefix)) => (folder.clone(), prefix.as_str()),
            None => (layout.bucket_folder(&layout.schema, &self.bucket)?, own_prefix),
        };
        let id = unique_name(prefix, &layout.folder.env);
        let name = file_name::data_file(&id, self.instant.as_deref());
        let parquet = ParquetFile::start(layout, folder.upload(&name), first, self.row_group_bytes);
        let indexed = layout
            .options
            .bloom_columns
            .iter()
            .filter(|_| !self.is_changelog)
            .filter_map(|name| layout.schema.position(name));
        Ok(OpenFile {
            parquet: parquet.map_err(|error| folder.operation_error("write", &name, &error))?,
            folder,
            id,
            name,
            min_key: self.key_at(first, 0),
            max_key: Vec::new(),
            sequence_range: (i64::MAX, i64::MIN),
            deletes: 0,
            bloom_hashes: indexed.map(|column| (column, Vec::new())).collect(),
        })
    }

    /// Makes the next batch start a new file.
    pub async fn end_file(&mut self) -> Result<()> {
        let Some(file) = self.open_file.take() else { return Ok(()) };
        let OpenFile { folder, id, name, parquet, min_key, max_key, sequence_range, deletes, bloom_hashes } = *file;
        let layout = &self.layout;
        let (metadata, size) =
            parquet.finish().await.map_err(|error| folder.operation_error("write", &name, &error))?;
        let (mut embedded_index, mut extra_files) = (self.encode_bloom_index(bloom_hashes), Vec::new());
        if let Some(index) = embedded_index.take_if(|index| index.len() > layout.options.max_embedded_index_bytes) {
            folder.write(extra_files.push_mut(file_name::index_file(&id)), index).await?;
        }
        let (key_stats, value_stats) = key_and_value_stats(layout, &metadata)?;
        self.files.push(Arc::new(DataFile {
            bucket: self.bucket.clone(),
            total_buckets: layout.options.buckets,
            level: self.level,
            rows: metadata.file_metadata().num_rows(),
            delete_rows: Some(deletes),
            key_stats,
            value_stats,
            value_stats_columns: None,
            min_sequence: Sequence(sequence_range.0),
            max_sequence: Sequence(sequence_range.1),
            schema_id: layout.schema.id,
            created: layout.folder.env.now(),
            is_compacted: self.level > Level::ZERO,
            deletion_vector: None,
            name,
            size,
            min_key,
            max_key,
            extra_files,
            embedded_index,
        }));
        Ok(())
    }

    fn encode_bloom_index(&self, hashes: Vec<(usize, Vec<i64>)>) -> Option<Vec<u8>> {
        let filters = Vec::from_iter(hashes.into_iter().map(|(column, mut hashes)| {
            let name = self.layout.schema.fields[column].name.as_str();
            let column_options = self.layout.options.columns.get(name).cloned().unwrap_or_default();
            hashes.sort_unstable();
            hashes.dedup();
            (
                name,
                bloom::build_filter(
                    &hashes,
                    column_options.bloom_items.unwrap_or(hashes.len()),
                    column_options.bloom_false_positives.unwrap_or(DEFAULT_BLOOM_FPP),
                ),
            )
        }));
        (!filters.is_empty()).then(|| bloom::encode_index(&filters))
    }

    pub async fn finish(mut self) -> Result<Vec<Arc<DataFile>>> {
        self.end_file().await?;
        Ok(self.files)
    }
}
