//! Joins data files whose keys do not overlap into one file, by copying their row groups without decoding them.

use std::sync::Arc;

use bytes::Bytes;
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};
use parquet::file::writer::SerializedFileWriter;

use super::statistics::key_and_value_stats;
use super::upload::{Upload, footer_checksum};
use crate::error::Result;
use crate::table::folder::unique_name;
use crate::table::format::{DataFile, Level, file_name};
use crate::table::{Layout, large_values};

/// A file that has been read into memory.
struct Input {
    bytes: Bytes,
    metadata: ParquetMetaData,
}

/// Whether a file's manifest entry allows it to be concatenated. A deletion vector or an index would not fit the new file.
pub fn may_concatenate(layout: &Layout, file: &DataFile) -> bool {
    file.schema_id == layout.schema.id
        && file.deletion_vector.is_none()
        && file.extra_files.is_empty()
        && file.embedded_index.is_none()
}

/// Joins `files`, which are small and in key order, up to the first whose row groups cannot be copied. Returns the new
/// file and the number of files that it replaces, or `None` if already the first file cannot be copied.
pub async fn concatenate(
    layout: &Layout,
    files: &[Arc<DataFile>],
    level: Level,
    instant: Option<&str>,
) -> Result<Option<(DataFile, usize)>> {
    let Some(first) = files.first() else { return Ok(None) };
    let Some(input) = Input::read(layout, first).await? else { return Ok(None) };
    let (folder, name) =
        (layout.folder_of(first)?, file_name::data_file(&unique_name("data", &layout.folder.env), instant));
    let write_error = |error| folder.operation_error("write", &name, &error);
    let schema = input.metadata.file_metadata().schema_descr().root_schema_ptr();
    let mut writer = SerializedFileWriter::new(Vec::new(), schema.clone(), Arc::default()).map_err(write_error)?;
    let (mut upload, mut next, mut count) = (Upload::new(folder.upload(&name)), Some(input), 0);
    while let Some(input) = next.take().filter(|input| *input.metadata.file_metadata().schema() == *schema) {
        input.append_to(&mut writer).map_err(write_error)?;
        upload.take(writer.inner_mut()).await.map_err(write_error)?;
        count += 1;
        if let Some(file) = files.get(count) {
            next = Input::read(layout, file).await?;
        }
    }
    writer.append_key_value_metadata(upload.checksum_entry());
    let metadata = writer.finish().map_err(write_error)?;
    let size = upload.finish(writer.inner_mut(), &metadata).await.map_err(write_error)?;

    let (key_stats, value_stats) = key_and_value_stats(layout, &metadata)?;
    let mut joined = DataFile {
        name,
        level,
        size,
        key_stats,
        value_stats,
        value_stats_columns: None,
        created: layout.folder.env.now(),
        is_compacted: true,
        ..DataFile::clone(first)
    };
    for file in files.iter().take(count).skip(1) {
        joined.rows += file.rows;
        joined.delete_rows = joined.delete_rows.zip(file.delete_rows).map(|(before, more)| before + more);
        joined.max_key.clone_from(&file.max_key);
        joined.min_sequence = joined.min_sequence.min(file.min_sequence);
        joined.max_sequence = joined.max_sequence.max(file.max_sequence);
    }
    Ok(Some((joined, count)))
}

impl Input {
    /// Returns `None` unless the file has inlet's checksum and passes it, so that damage never gets a new checksum. A
    /// file with large values is refused too, because its footer describes them, and so is one of an earlier release,
    /// which starts with the system columns.
    async fn read(layout: &Layout, file: &DataFile) -> Result<Option<Self>> {
        let Some(bytes) = layout.folder_of(file)?.read(&file.name).await? else { return Ok(None) };
        let reader = ParquetMetaDataReader::new().with_page_index_policy(PageIndexPolicy::Optional);
        let Ok(metadata) = reader.parse_and_finish(&bytes) else { return Ok(None) };
        let is_undamaged = footer_checksum(&metadata)
            .is_some_and(|(length, checksum)| bytes.get(..length as usize).map(crc32fast::hash) == Some(checksum));
        let mut footer_entries = metadata.file_metadata().key_value_metadata().into_iter().flatten();
        let has_large_values = footer_entries.any(|entry| entry.key == large_values::FOOTER_KEY);
        let first_column = metadata.file_metadata().schema().get_fields().first().map(|field| field.name());
        let has_current_order = first_column == layout.schema.fields.first().map(|field| field.name.as_str());
        Ok((is_undamaged && !has_large_values && has_current_order).then_some(Self { bytes, metadata }))
    }

    fn append_to(&self, writer: &mut SerializedFileWriter<Vec<u8>>) -> ParquetResult<()> {
        let pages = self.metadata.page_index();
        for (group_index, group) in self.metadata.row_groups().iter().enumerate() {
            let mut copy = writer.next_row_group()?;
            for (column, chunk) in group.columns().iter().enumerate() {
                let description = ColumnCloseResult {
                    bytes_written: chunk.compressed_size() as u64,
                    rows_written: group.num_rows() as u64,
                    metadata: chunk.clone(),
                    bloom_filter: None,
                    column_index: pages.and_then(|pages| pages.column_index(group_index, column)).cloned(),
                    offset_index: pages.and_then(|pages| pages.offset_index(group_index, column)).cloned(),
                };
                copy.append_column(&self.bytes, description)?;
            }
            copy.close()?;
        }
        Ok(writer.flush()?)
    }
}
