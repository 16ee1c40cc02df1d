//! Writes deletion vectors for Iceberg: as position delete files in format version 2, and as Puffin files in version 3.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Int64Type, Schema};
use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, PARQUET_FIELD_ID_META_KEY, ProjectionMask};
use parquet::basic::Compression;
use parquet::errors::Result as ParquetResult;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use roaring::RoaringBitmap;
use serde_json::json;

use super::manifest::{DeleteFile, Entry, FILE_PATH_FIELD_ID, Manifest, SnapshotIds, data_file_names};
use crate::error::{Error, Result};
use crate::storage::{Folder, concurrently};
use crate::table::format::DataFile;
use crate::table::views::corrupt_view_error;
use crate::table::views::state::{FilesByName, ViewState, group_by_bucket};

/// The field id that Iceberg reserves for the column `pos` of a position delete file.
const POSITION_FIELD_ID: i32 = 2_147_483_545;
const PUFFIN_MAGIC: &[u8] = b"PFA1";
const BATCH_ROWS: usize = 8192;

/// The [identities](Entry::identity) of the entries that new ones replace.
type ReplacedEntries = HashSet<(String, Option<String>)>;

/// Writes the delete files of one Iceberg snapshot.
pub struct DeleteWriter<'a> {
    pub folder: &'a Folder,
    /// The state that the new snapshot will show.
    pub state: &'a ViewState<'a>,
    /// The data files of the previous snapshot.
    pub previous_files: &'a FilesByName,
    pub snapshot_ids: SnapshotIds,
    /// Whether the view has format version 3.
    pub uses_puffin: bool,
}

impl DeleteWriter<'_> {
    /// Writes deletes for each data file whose deletion vector has grown. `data` and `deletes` are the view's present
    /// manifests.
    pub async fn write(&self, data: &[Manifest], deletes: &[Manifest]) -> Result<(Vec<Entry>, ReplacedEntries)> {
        let listed = data_file_names(data);
        let before =
            |file: &DataFile| self.previous_files.get(&file.name).filter(|_| listed.contains(file.name.as_str()));
        let has_grown = |file: &&DataFile| {
            file.deletion_vector.is_some() && before(file).is_none_or(|old| !old.has_same_masked_rows(file))
        };
        let grown = Vec::from_iter(self.state.files.values().map(AsRef::as_ref).filter(has_grown));
        let mut earlier: HashMap<&str, Vec<&Entry>> = HashMap::new();
        deletes
            .iter()
            .flat_map(|manifest| &manifest.live_entries)
            .for_each(|entry| earlier.entry(&entry.data_file).or_default().push(entry));
        let earlier_of = |file: &DataFile| earlier.get(file.name.as_str()).cloned().unwrap_or_default();

        if self.uses_puffin {
            let buckets = group_by_bucket(grown.iter().copied());
            let added = concurrently(buckets.iter().map(|files| self.write_puffin(files)).collect()).await?;
            return Ok((added.concat(), grown.into_iter().flat_map(earlier_of).map(Entry::identity).collect()));
        }
        let writes =
            grown.iter().map(|file| self.write_positions(file, before(file).map(AsRef::as_ref), earlier_of(file)));
        let (added, replaced): (Vec<_>, Vec<_>) = concurrently(writes.collect()).await?.into_iter().unzip();
        Ok((added.into_iter().flatten().collect(), replaced.into_iter().flatten().map(Entry::identity).collect()))
    }

    async fn write_puffin(&self, files: &[&DataFile]) -> Result<Vec<Entry>> {
        let (vectors, framed) = self.state.encode_64_bit_vectors(files).await?;
        // `framed` starts with the version byte of Paimon's and Delta's vector files. Puffin's magic number replaces
        // that byte, which shifts all offsets.
        let (mut bytes, shift) = ([PUFFIN_MAGIC, &framed[1..]].concat(), PUFFIN_MAGIC.len() as i64 - 1);
        let placed = Vec::from_iter(files.iter().filter_map(|file| {
            let vector = vectors.get(&file.name)?;
            Some((file, [i64::from(vector.offset) + shift, vector.length.into()], vector.masked_rows?))
        }));
        let mut blobs = Vec::new();
        for (file, [offset, length], rows) in &placed {
            // `i32::MAX - 2` is the field id that Iceberg reserves for a row's position. Puffin requires -1 as the
            // snapshot id and the sequence number of a deletion vector.
            blobs.push(json!({
                "type": "deletion-vector-v1",
                "fields": [i32::MAX - 2],
                "snapshot-id": -1,
                "sequence-number": -1,
                "offset": offset,
                "length": length,
                "properties": {"referenced-data-file": self.state.url_of(file)?, "cardinality": rows.to_string()},
            }));
        }
        let (footer, flags) = (json!({"blobs": blobs}).to_string(), [0; 4]);
        bytes.extend(
            [PUFFIN_MAGIC, footer.as_bytes(), &(footer.len() as u32).to_le_bytes(), &flags, PUFFIN_MAGIC].concat(),
        );
        let (name, size) =
            (self.snapshot_ids.new_file_name("vectors", "puffin", &self.state.layout.folder.env), bytes.len() as u64);
        self.folder.write(&name, bytes).await?;
        let delete_file = |blob, rows| DeleteFile { name: name.clone(), size, rows, blob: Some(blob) };
        Ok(placed
            .into_iter()
            .map(|(file, blob, rows)| Entry::added(file, Some(delete_file(blob, rows)), self.snapshot_ids))
            .collect())
    }

    /// Writes a position delete file with the newly deleted positions. The `earlier` delete files that are not much
    /// larger are merged into it, and are returned as replaced. This way a data file has few delete files, and a
    /// position is seldom rewritten.
    async fn write_positions<'a>(
        &self,
        file: &DataFile,
        before: Option<&DataFile>,
        mut earlier: Vec<&'a Entry>,
    ) -> Result<(Option<Entry>, Vec<&'a Entry>)> {
        let (table, folder) = (&self.state.layout.folder, self.folder);
        let rows = |entry: &Entry| entry.delete_file.as_ref().map_or(0, |delete_file| delete_file.rows);
        let mut positions = table.indexes.read_mask(file).await?;
        let mut count = positions.len() as i64 - earlier.iter().map(|entry| rows(entry)).sum::<i64>();
        earlier.sort_by_key(|entry| Reverse(rows(entry)));
        let mut replaced = Vec::new();
        while let Some(entry) = earlier.pop_if(|entry| rows(entry) <= 2 * count) {
            count += rows(entry);
            replaced.push(entry);
        }
        if let Some(before) = before.filter(|_| !earlier.is_empty()) {
            positions -= table.indexes.read_mask(before).await?;
            for DeleteFile { name, .. } in replaced.iter().filter_map(|entry| entry.delete_file.as_ref()) {
                let bytes =
                    folder.read(name).await?.ok_or_else(|| corrupt_view_error(folder, name, "the file is missing"))?;
                positions |= decode_positions(bytes).map_err(|cause| corrupt_view_error(folder, name, cause))?;
            }
        }
        if positions.is_empty() {
            return Ok((None, replaced));
        }
        let bytes = encode_positions(&self.state.url_of(file)?, &positions).map_err(Error::internal)?;
        let name = self.snapshot_ids.new_file_name("deletes", "parquet", &self.state.layout.folder.env);
        let delete_file = DeleteFile { name, size: bytes.len() as u64, rows: positions.len() as i64, blob: None };
        folder.write(&delete_file.name, bytes).await?;
        Ok((Some(Entry::added(file, Some(delete_file), self.snapshot_ids)), replaced))
    }
}

fn encode_positions(url: &str, positions: &RoaringBitmap) -> ParquetResult<Vec<u8>> {
    let field = |name, data_type, id: i32| {
        Field::new(name, data_type, false)
            .with_metadata(HashMap::from([(PARQUET_FIELD_ID_META_KEY.to_owned(), id.to_string())]))
    };
    let fields =
        vec![field("file_path", DataType::Utf8, FILE_PATH_FIELD_ID), field("pos", DataType::Int64, POSITION_FIELD_ID)];
    let properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(Default::default()))
        .set_column_dictionary_enabled("pos".into(), false)
        .set_statistics_enabled(EnabledStatistics::None);
    let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    let schema = Arc::new(Schema::new(fields));
    let mut writer = ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options)?;
    let urls = StringArray::from_iter_values(std::iter::repeat_n(url, BATCH_ROWS.min(positions.len() as usize)));
    let mut remaining = positions.iter();
    while remaining.len() > 0 {
        let numbers = Int64Array::from_iter_values(remaining.by_ref().take(BATCH_ROWS).map(i64::from));
        let columns: Vec<ArrayRef> = vec![Arc::new(urls.slice(0, numbers.len())), Arc::new(numbers)];
        writer.write(&RecordBatch::try_new(schema.clone(), columns)?)?;
    }
    writer.into_inner()
}

fn decode_positions(bytes: Bytes) -> ParquetResult<RoaringBitmap> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(bytes)?;
    let (only_positions, mut positions) =
        (ProjectionMask::columns(builder.parquet_schema(), ["pos"]), RoaringBitmap::new());
    for batch in builder.with_projection(only_positions).build()? {
        for numbers in batch?.columns().iter().filter_map(|column| column.as_primitive_opt::<Int64Type>()) {
            positions.extend(numbers.values().iter().map(|position| *position as u32));
        }
    }
    Ok(positions)
}
