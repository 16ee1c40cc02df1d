//! Iceberg's manifests and manifest lists. An entry keeps only a few fields in memory, because the rest can be taken
//! from the metadata of its Paimon data file.

use std::collections::HashSet;

use apache_avro::types::Value;

use super::schema::{self, PartitionField, encode_single_value};
use super::{MetadataFolder, avro};
use crate::changelog::Datum;
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::storage::concurrently;
use crate::table::format::DataFile;
use crate::table::format::avro::{Fields, optional, read_values, record};
use crate::table::views::corrupt_view_error;
use crate::table::views::state::{FilesByName, ViewState};
use crate::table::views::statistics::{ColumnBounds, column_bounds};

/// The id of the column of a position delete that names the data file.
pub const FILE_PATH_FIELD_ID: i32 = 2_147_483_546;

/// The id and the sequence number of an Iceberg snapshot.
#[derive(Clone, Copy)]
pub struct SnapshotIds {
    pub snapshot: i64,
    pub sequence: i64,
}

impl SnapshotIds {
    /// A name for a new file of this snapshot. Expiry relies on the sequence number in it.
    pub fn new_file_name(self, prefix: &str, extension: &str, env: &Environment) -> String {
        format!("{prefix}-{}-{}.{extension}", self.sequence, env.uuid())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum EntryStatus {
    Existing = 0,
    Added = 1,
    Deleted = 2,
}

/// An entry for a data file, or for a delete file that applies to it.
#[derive(Clone)]
pub struct Entry {
    /// The name of the data file.
    pub data_file: String,
    pub delete_file: Option<DeleteFile>,
    pub status: EntryStatus,
    pub snapshot_ids: SnapshotIds,
    pub first_row_id: Option<i64>,
}

#[derive(Clone)]
pub struct DeleteFile {
    pub name: String,
    pub size: u64,
    pub rows: i64,
    /// The offset and the length of a vector in a Puffin file.
    pub blob: Option<[i64; 2]>,
}

impl DeleteFile {
    pub fn content_size(&self) -> u64 {
        self.blob.map_or(self.size, |[_, length]| length as u64)
    }
}

impl Entry {
    pub fn added(file: &DataFile, delete_file: Option<DeleteFile>, snapshot_ids: SnapshotIds) -> Self {
        Self { data_file: file.name.clone(), delete_file, status: EntryStatus::Added, snapshot_ids, first_row_id: None }
    }

    pub fn identity(&self) -> (String, Option<String>) {
        (self.data_file.clone(), self.delete_file.as_ref().map(|delete_file| delete_file.name.clone()))
    }

    /// Returns `None` for an entry that says that its file was deleted.
    fn parse(entry: Fields) -> Result<Option<Self>, String> {
        let file = entry.record("data_file")?;
        let (mut data_file, mut delete_file) = (file_name(&file.string("file_path")?).to_owned(), None);
        if file.long("content")? != 0 {
            let name = std::mem::replace(&mut data_file, file_name(&file.string("referenced_data_file")?).to_owned());
            let blob = file.long("content_offset").ok().zip(file.long("content_size_in_bytes").ok()).map(Into::into);
            let (size, rows) = (file.long("file_size_in_bytes")? as u64, file.long("record_count")?);
            delete_file = Some(DeleteFile { name, size, rows, blob });
        }
        let snapshot_ids =
            SnapshotIds { snapshot: entry.long("snapshot_id")?, sequence: entry.long("sequence_number")? };
        let parsed = Self {
            data_file,
            delete_file,
            status: EntryStatus::Existing,
            snapshot_ids,
            first_row_id: file.long("first_row_id").ok(),
        };
        Ok((entry.long("status")? != EntryStatus::Deleted as i64).then_some(parsed))
    }
}

pub struct Manifest {
    pub name: String,
    /// The manifest's record in a manifest list.
    list_record: Value,
    pub live_entries: Vec<Entry>,
}

pub fn file_name(url: &str) -> &str {
    url.rsplit('/').next().unwrap_or(url)
}

pub fn data_file_names(manifests: &[Manifest]) -> HashSet<&str> {
    manifests.iter().flat_map(|manifest| &manifest.live_entries).map(|entry| entry.data_file.as_str()).collect()
}

impl Manifest {
    pub fn is_delete_manifest(&self) -> bool {
        Fields(&self.list_record).long("content") != Ok(0)
    }

    pub fn has_deleted_entries(&self) -> bool {
        Fields(&self.list_record).long("deleted_files_count") != Ok(0)
    }

    pub async fn read_all(folder: &MetadataFolder, list: &str) -> Result<Vec<Self>> {
        let read = async |list_record: Value| {
            let url = Fields(&list_record)
                .string("manifest_path")
                .map_err(|cause| corrupt_view_error(&folder.files, list, cause))?;
            let name = file_name(&url).to_owned();
            let entries = read_records(folder, &name).await?;
            let live =
                entries.iter().filter_map(|entry| Entry::parse(Fields(entry)).transpose()).collect::<Result<_, _>>();
            Ok(Self {
                live_entries: live.map_err(|cause: String| corrupt_view_error(&folder.files, &name, cause))?,
                name,
                list_record,
            })
        };
        concurrently(read_records(folder, list).await?.into_iter().map(read).collect()).await
    }
}

async fn read_records(folder: &MetadataFolder, name: &str) -> Result<Vec<Value>> {
    let bytes =
        folder.files.read(name).await?.ok_or_else(|| corrupt_view_error(&folder.files, name, "the file is missing"))?;
    read_values(&bytes).map_err(|cause| corrupt_view_error(&folder.files, name, cause))
}

/// Writes the manifests and the manifest list of one Iceberg snapshot.
pub struct ManifestWriter<'a> {
    pub folder: &'a MetadataFolder,
    /// The state that the new snapshot will show.
    pub state: &'a ViewState<'a>,
    /// The data files of the previous snapshot.
    pub previous_files: &'a FilesByName,
    pub snapshot_ids: SnapshotIds,
    /// The id of the first new row. Only format version 3 numbers rows.
    pub first_row_id: Option<i64>,
    /// Whether the snapshot is that of a [tag](super::tags).
    pub is_for_tag: bool,
}

impl ManifestWriter<'_> {
    fn spec_id(&self) -> i32 {
        if self.is_for_tag { schema::TAG_SPEC_ID } else { schema::TABLE_SPEC_ID }
    }

    fn partition_fields(&self) -> Vec<PartitionField<'_>> {
        if self.is_for_tag { Vec::new() } else { schema::partition_fields(self.state.layout) }
    }

    /// The entries for the data files that these manifests lack, and the number of rows in those files.
    pub fn new_files(&self, manifests: &[Manifest]) -> (Vec<Entry>, i64) {
        let (listed, mut rows) = (data_file_names(manifests), 0);
        let new = self.state.files.values().filter(|file| !listed.contains(file.name.as_str()));
        let entries = Vec::from_iter(new.map(|file| {
            let first_row_id = self.first_row_id.map(|first| first + rows);
            rows += file.rows;
            Entry { first_row_id, ..Entry::added(file, None, self.snapshot_ids) }
        }));
        (entries, rows)
    }

    fn file_of(&self, entry: &Entry) -> Result<&DataFile> {
        let file = self.state.files.get(&entry.data_file).or(self.previous_files.get(&entry.data_file));
        file.map(AsRef::as_ref)
            .ok_or_else(|| corrupt_view_error(&self.folder.files, "", format!("{} is unknown", entry.data_file)))
    }

    /// Writes an Avro file, and returns its size.
    async fn write_avro(
        &self,
        name: &str,
        schema: serde_json::Value,
        mut properties: Vec<(&str, String)>,
        records: Vec<Value>,
    ) -> Result<i64> {
        let layout = self.state.layout;
        properties.push(("format-version", if self.first_row_id.is_some() { "3" } else { "2" }.into()));
        let bytes = avro::encode(schema, properties, records, layout.folder.env.uuid().into_bytes());
        let bytes = bytes.map_err(Error::internal)?;
        let size = bytes.len() as i64;
        self.folder.files.write(name, bytes).await.map(|()| size)
    }

    pub async fn write_list(&self, manifests: &[Manifest], parent: Option<i64>) -> Result<String> {
        // `provenance.snapshot` is the Paimon snapshot that this Iceberg snapshot shows. Expiry reads it from the name.
        let name = self.snapshot_ids.new_file_name(
            "list",
            &format!("{}.avro", self.state.provenance.snapshot),
            &self.state.layout.folder.env,
        );
        let mut properties = vec![
            ("snapshot-id", self.snapshot_ids.snapshot.to_string()),
            ("parent-snapshot-id", parent.map_or("null".into(), |id| id.to_string())),
            ("sequence-number", self.snapshot_ids.sequence.to_string()),
        ];
        properties.extend(self.first_row_id.map(|id| ("first-row-id", id.to_string())));
        let records = manifests.iter().map(|manifest| manifest.list_record.clone()).collect();
        self.write_avro(&name, avro::list_schema(self.first_row_id.is_some()), properties, records).await?;
        Ok(name)
    }

    /// Writes a manifest. Its entries must all be for data files, or all for delete files.
    pub async fn write_manifest(&self, entries: &[Entry]) -> Result<Manifest> {
        let layout = self.state.layout;
        let name = self.snapshot_ids.new_file_name("manifest", "avro", &layout.folder.env);
        let is_of_deletes = entries.iter().any(|entry| entry.delete_file.is_some());
        let partition_fields = self.partition_fields();
        let properties = vec![
            ("schema", schema::schema(layout).to_string()),
            ("schema-id", layout.schema.id.to_string()),
            ("partition-spec", schema::partition_spec(self.spec_id(), &partition_fields)["fields"].to_string()),
            ("partition-spec-id", self.spec_id().to_string()),
            ("content", if is_of_deletes { "deletes" } else { "data" }.into()),
        ];
        let records = entries.iter().map(|entry| self.entry_record(entry)).collect::<Result<_>>()?;
        let entry_schema = avro::entry_schema(&partition_fields, self.first_row_id.is_some());
        let size = self.write_avro(&name, entry_schema, properties, records).await?;
        let list_record = self.build_list_record(&name, size, is_of_deletes, entries)?;
        let live_entries = entries.iter().filter(|entry| entry.status != EntryStatus::Deleted).cloned().collect();
        Ok(Manifest { name, list_record, live_entries })
    }

    fn entry_record(&self, entry: &Entry) -> Result<Value> {
        let (layout, file) = (self.state.layout, self.file_of(entry)?);
        let (data_url, delete_file) = (self.state.url_of(file)?, entry.delete_file.as_ref());
        let (url, rows, size) = match delete_file {
            Some(delete_file) => (self.folder.url(&delete_file.name), delete_file.rows, delete_file.size),
            None => (data_url.clone(), file.rows, file.size),
        };
        let blob = delete_file.and_then(|delete_file| delete_file.blob);
        let has_bounds = delete_file.is_none() && entry.status != EntryStatus::Deleted;
        let columns = if has_bounds { column_bounds(layout, file)? } else { Vec::new() };
        // Readers that do not know `referenced_data_file` match deletes to their file by these bounds.
        let path =
            delete_file.filter(|_| blob.is_none()).map(|_| (FILE_PATH_FIELD_ID, Value::Bytes(data_url.clone().into())));
        let by_column = |value: &dyn Fn(&ColumnBounds) -> Option<Value>, more: Option<(i32, Value)>| {
            let pairs = columns.iter().filter_map(|column| Some((column.field.id, value(column)?))).chain(more);
            let pairs = Vec::from_iter(pairs.map(|(id, value)| record([("key", Value::Int(id)), ("value", value)])));
            optional((!pairs.is_empty()).then_some(Value::Array(pairs)))
        };
        let bound = |value: &Datum, column: &ColumnBounds| {
            encode_single_value(value, &column.field.data_type).map(Value::Bytes)
        };
        let long = |value: Option<i64>| optional(value.map(Value::Long));
        let mut fields = vec![
            ("content", Value::Int(delete_file.is_some().into())),
            ("file_path", Value::String(url)),
            ("file_format", Value::String(if blob.is_some() { "PUFFIN" } else { "PARQUET" }.into())),
            ("partition", avro::partition_record(&self.partition_fields(), &layout.partition_values(&file.bucket)?)),
            ("record_count", Value::Long(rows)),
            ("file_size_in_bytes", Value::Long(size as i64)),
            ("value_counts", by_column(&|_| Some(Value::Long(file.rows)), None)),
            ("null_value_counts", by_column(&|column| column.nulls.map(Value::Long), None)),
            ("lower_bounds", by_column(&|column| bound(&column.min, column), path.clone())),
            ("upper_bounds", by_column(&|column| bound(&column.max, column), path)),
            ("referenced_data_file", optional(delete_file.map(|_| Value::String(data_url)))),
        ];
        if self.first_row_id.is_some() {
            fields.push(("first_row_id", long(entry.first_row_id)));
            fields.push(("content_offset", long(blob.map(|[offset, _]| offset))));
            fields.push(("content_size_in_bytes", long(blob.map(|[_, length]| length))));
        }
        let last_touched = if entry.status == EntryStatus::Deleted { self.snapshot_ids } else { entry.snapshot_ids };
        Ok(record([
            ("status", Value::Int(entry.status as i32)),
            ("snapshot_id", long(Some(last_touched.snapshot))),
            ("sequence_number", long(Some(entry.snapshot_ids.sequence))),
            ("file_sequence_number", long(Some(entry.snapshot_ids.sequence))),
            ("data_file", record(fields)),
        ]))
    }

    /// Returns the manifest list's record for a manifest with these entries.
    fn build_list_record(&self, name: &str, size: i64, is_of_deletes: bool, entries: &[Entry]) -> Result<Value> {
        let (layout, mut partitions) = (self.state.layout, Vec::new());
        let (mut files, mut rows) = ([0; 3], [0; 3]);
        for entry in entries {
            let file = self.file_of(entry)?;
            files[entry.status as usize] += 1;
            rows[entry.status as usize] += entry.delete_file.as_ref().map_or(file.rows, |delete_file| delete_file.rows);
            partitions.push(layout.partition_values(&file.bucket)?);
        }
        let summaries = self.partition_fields().into_iter().enumerate().map(|(index, (_, field))| {
            let known = || partitions.iter().map(|values| &values[index]).filter(|value| !value.is_null());
            let bound = |value: Option<&Datum>| {
                optional(value.and_then(|value| encode_single_value(value, &field.data_type)).map(Value::Bytes))
            };
            record([
                ("contains_null", Value::Boolean(known().count() < entries.len())),
                ("contains_nan", optional(Some(Value::Boolean(false)))),
                ("lower_bound", bound(known().reduce(|a, b| if b < a { b } else { a }))),
                ("upper_bound", bound(known().reduce(|a, b| if b > a { b } else { a }))),
            ])
        });
        let live = entries.iter().filter(|entry| entry.status != EntryStatus::Deleted);
        let mut fields = vec![
            ("manifest_path", Value::String(self.folder.url(name))),
            ("manifest_length", Value::Long(size)),
            ("partition_spec_id", Value::Int(self.spec_id())),
            ("content", Value::Int(is_of_deletes.into())),
            ("sequence_number", Value::Long(self.snapshot_ids.sequence)),
            (
                "min_sequence_number",
                Value::Long(live.map(|entry| entry.snapshot_ids.sequence).fold(self.snapshot_ids.sequence, i64::min)),
            ),
            ("added_snapshot_id", Value::Long(self.snapshot_ids.snapshot)),
            ("added_files_count", Value::Int(files[EntryStatus::Added as usize])),
            ("existing_files_count", Value::Int(files[EntryStatus::Existing as usize])),
            ("deleted_files_count", Value::Int(files[EntryStatus::Deleted as usize])),
            ("added_rows_count", Value::Long(rows[EntryStatus::Added as usize])),
            ("existing_rows_count", Value::Long(rows[EntryStatus::Existing as usize])),
            ("deleted_rows_count", Value::Long(rows[EntryStatus::Deleted as usize])),
            ("partitions", optional(Some(Value::Array(summaries.collect())))),
        ];
        let first_row_id = |id| ("first_row_id", optional((!is_of_deletes).then_some(Value::Long(id))));
        fields.extend(self.first_row_id.map(first_row_id));
        Ok(record(fields))
    }
}
