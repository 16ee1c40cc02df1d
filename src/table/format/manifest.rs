//! Manifests, which add and delete data files, and the lists that name manifests.

use std::sync::Arc;

use apache_avro::types::Value;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::avro::{AvroRecord, Fields, optional, optional_field, record, record_schema, required_field};
use super::binary_row::empty_row;
use super::{Bucket, DeletionVector, Field, Level, Partition, Schema, SchemaId, Sequence};
use crate::environment::Millis;

/// One file of rows. If the table has a key, the file is sorted by it. Only a changelog file can then have a key twice.
#[derive(Clone, Debug, PartialEq)]
pub struct DataFile {
    pub name: String,
    pub bucket: Bucket,
    pub total_buckets: i32,
    pub level: Level,
    pub size: u64,
    pub rows: i64,
    /// How many of the rows are deletes, if known.
    pub delete_rows: Option<i64>,
    pub min_key: Vec<u8>,
    pub max_key: Vec<u8>,
    pub key_stats: Stats,
    pub value_stats: Stats,
    /// The columns that `value_stats` covers, if another writer left some out.
    pub value_stats_columns: Option<Vec<String>>,
    pub min_sequence: Sequence,
    pub max_sequence: Sequence,
    pub schema_id: SchemaId,
    pub created: Millis,
    pub is_compacted: bool,
    /// The names of this file's index files, which are in the same folder.
    pub extra_files: Vec<String>,
    pub embedded_index: Option<Vec<u8>>,
    /// The file's deletion vector. It comes from the index manifest, and not from the file's entry.
    pub deletion_vector: Option<DeletionVector>,
}

/// Bounds for each column, as serialized BinaryRows. NULL means unknown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stats {
    pub min: Vec<u8>,
    pub max: Vec<u8>,
    pub null_counts: Vec<Option<i64>>,
}

/// A file is identified by bucket, level and name, so moving it to another level is a delete and an add.
#[derive(Clone, Debug)]
pub enum ManifestEntry {
    Add(Arc<DataFile>),
    Delete(Arc<DataFile>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ManifestFile {
    pub name: String,
    pub size: i64,
    pub added: i64,
    pub deleted: i64,
    pub schema_id: SchemaId,
    /// `None` for a table without partitions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition_stats: Option<Stats>,
}

impl DataFile {
    pub fn live_rows(&self) -> i64 {
        self.rows - self.masked_rows()
    }

    pub fn masked_rows(&self) -> i64 {
        self.deletion_vector.as_ref().and_then(|vector| vector.masked_rows).unwrap_or(0)
    }

    /// Whether two states of one file have the same rows masked. Comparing sizes is enough, since masks only grow.
    pub fn has_same_masked_rows(&self, other: &DataFile) -> bool {
        let [own_mask, other_mask] =
            [self, other].map(|file| file.deletion_vector.as_ref().map(|vector| (vector.masked_rows, vector.length)));
        own_mask == other_mask
    }

    /// The position of `field` in `value_stats`. `stored` is the schema that the file was written with.
    pub fn stats_index(&self, stored: &Schema, field: &Field) -> Option<usize> {
        match &self.value_stats_columns {
            Some(names) => names.iter().position(|name| *name == field.name),
            None => stored.position(&field.name),
        }
    }

    /// The name of the file, and those of its index files.
    pub fn file_names(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.name).chain(&self.extra_files)
    }
}

impl ManifestEntry {
    pub fn file(&self) -> &Arc<DataFile> {
        let (Self::Add(file) | Self::Delete(file)) = self;
        file
    }

    pub fn added(&self) -> Option<&Arc<DataFile>> {
        if let Self::Add(file) = self { Some(file) } else { None }
    }
}

impl Stats {
    fn schema(name: &str) -> serde_json::Value {
        let counts = optional_field("_NULL_COUNTS", json!({"type": "array", "items": ["null", "long"]}));
        record_schema(name, [required_field("_MIN_VALUES", "bytes"), required_field("_MAX_VALUES", "bytes"), counts])
    }

    fn to_avro(&self) -> Value {
        let counts = self.null_counts.iter().map(|count| optional(count.map(Value::Long))).collect();
        record([
            ("_MIN_VALUES", Value::Bytes(self.min.clone())),
            ("_MAX_VALUES", Value::Bytes(self.max.clone())),
            ("_NULL_COUNTS", optional(Some(Value::Array(counts)))),
        ])
    }

    fn from_avro(fields: Fields) -> Result<Self, String> {
        let null_counts = fields.array("_NULL_COUNTS", Fields::as_long).unwrap_or_default();
        Ok(Self { min: fields.bytes("_MIN_VALUES")?, max: fields.bytes("_MAX_VALUES")?, null_counts })
    }
}

impl AvroRecord for ManifestEntry {
    fn schema() -> serde_json::Value {
        let strings = || json!({"type": "array", "items": "string"});
        // Some readers access fields by position, so the schema also declares the fields that inlet never sets.
        let file = [
            required_field("_FILE_NAME", "string"),
            required_field("_FILE_SIZE", "long"),
            required_field("_ROW_COUNT", "long"),
            required_field("_MIN_KEY", "bytes"),
            required_field("_MAX_KEY", "bytes"),
            required_field("_KEY_STATS", Stats::schema("key_stats")),
            required_field("_VALUE_STATS", Stats::schema("value_stats")),
            required_field("_MIN_SEQUENCE_NUMBER", "long"),
            required_field("_MAX_SEQUENCE_NUMBER", "long"),
            required_field("_SCHEMA_ID", "long"),
            required_field("_LEVEL", "int"),
            required_field("_EXTRA_FILES", strings()),
            optional_field("_CREATION_TIME", json!({"type": "long", "logicalType": "timestamp-millis"})),
            optional_field("_DELETE_ROW_COUNT", "long"),
            optional_field("_EMBEDDED_FILE_INDEX", "bytes"),
            optional_field("_FILE_SOURCE", "int"),
            optional_field("_VALUE_STATS_COLS", strings()),
            optional_field("_EXTERNAL_PATH", "string"),
            optional_field("_FIRST_ROW_ID", "long"),
            optional_field("_WRITE_COLS", strings()),
            optional_field("_WRITE_COLS_SEQUENCES", json!({"type": "array", "items": "long"})),
        ];
        let entry = [
            required_field("_VERSION", "int"),
            required_field("_KIND", "int"),
            required_field("_PARTITION", "bytes"),
            required_field("_BUCKET", "int"),
            required_field("_TOTAL_BUCKETS", "int"),
            required_field("_FILE", record_schema("data_file", file)),
        ];
        record_schema("manifest_entry", entry)
    }

    fn to_avro(&self) -> Value {
        let file = self.file();
        let names = |names: &Vec<String>| Value::Array(names.iter().cloned().map(Value::String).collect());
        let stored = record([
            ("_FILE_NAME", Value::String(file.name.clone())),
            ("_FILE_SIZE", Value::Long(file.size as i64)),
            ("_ROW_COUNT", Value::Long(file.rows)),
            ("_MIN_KEY", Value::Bytes(file.min_key.clone())),
            ("_MAX_KEY", Value::Bytes(file.max_key.clone())),
            ("_KEY_STATS", file.key_stats.to_avro()),
            ("_VALUE_STATS", file.value_stats.to_avro()),
            ("_MIN_SEQUENCE_NUMBER", Value::Long(file.min_sequence.0)),
            ("_MAX_SEQUENCE_NUMBER", Value::Long(file.max_sequence.0)),
            ("_SCHEMA_ID", Value::Long(file.schema_id.0)),
            ("_LEVEL", Value::Int(file.level.0)),
            ("_EXTRA_FILES", names(&file.extra_files)),
            ("_CREATION_TIME", optional(Some(Value::TimestampMillis(file.created.0)))),
            ("_DELETE_ROW_COUNT", optional(file.delete_rows.map(Value::Long))),
            ("_EMBEDDED_FILE_INDEX", optional(file.embedded_index.clone().map(Value::Bytes))),
            ("_FILE_SOURCE", optional(Some(Value::Int(file.is_compacted.into())))),
            ("_VALUE_STATS_COLS", optional(file.value_stats_columns.as_ref().map(names))),
            ("_EXTERNAL_PATH", optional(None)),
            ("_FIRST_ROW_ID", optional(None)),
            ("_WRITE_COLS", optional(None)),
            ("_WRITE_COLS_SEQUENCES", optional(None)),
        ]);
        record([
            ("_VERSION", Value::Int(2)),
            ("_KIND", Value::Int(matches!(self, ManifestEntry::Delete(_)).into())),
            ("_PARTITION", Value::Bytes(file.bucket.partition.0.to_vec())),
            ("_BUCKET", Value::Int(file.bucket.number)),
            ("_TOTAL_BUCKETS", Value::Int(file.total_buckets)),
            ("_FILE", stored),
        ])
    }

    fn from_avro(entry: Fields) -> Result<Self, String> {
        let stored = entry.record("_FILE")?;
        if stored.string("_EXTERNAL_PATH").is_ok() {
            return Err("files outside the table (data-file.external-paths) are not implemented".into());
        }
        let names = stored.array("_VALUE_STATS_COLS", Fields::as_string);
        let file = Arc::new(DataFile {
            name: stored.string("_FILE_NAME")?,
            bucket: parse_bucket(entry)?,
            total_buckets: entry.long("_TOTAL_BUCKETS")? as i32,
            level: Level(stored.long("_LEVEL")? as i32),
            size: stored.long("_FILE_SIZE")? as u64,
            rows: stored.long("_ROW_COUNT")?,
            delete_rows: stored.long("_DELETE_ROW_COUNT").ok(),
            min_key: stored.bytes("_MIN_KEY")?,
            max_key: stored.bytes("_MAX_KEY")?,
            key_stats: Stats::from_avro(stored.record("_KEY_STATS")?)?,
            value_stats: Stats::from_avro(stored.record("_VALUE_STATS")?)?,
            value_stats_columns: names.map(|names| names.into_iter().flatten().collect()),
            min_sequence: Sequence(stored.long("_MIN_SEQUENCE_NUMBER")?),
            max_sequence: Sequence(stored.long("_MAX_SEQUENCE_NUMBER")?),
            schema_id: SchemaId(stored.long("_SCHEMA_ID")?),
            created: Millis(stored.long("_CREATION_TIME").unwrap_or_default()),
            is_compacted: stored.long("_FILE_SOURCE") == Ok(1),
            extra_files: stored.array("_EXTRA_FILES", Fields::as_string).into_iter().flatten().flatten().collect(),
            embedded_index: stored.bytes("_EMBEDDED_FILE_INDEX").ok(),
            deletion_vector: None,
        });
        Ok(if entry.long("_KIND")? == 0 { ManifestEntry::Add(file) } else { ManifestEntry::Delete(file) })
    }
}

pub(super) fn parse_bucket(entry: Fields) -> Result<Bucket, String> {
    Ok(Bucket { partition: Partition(entry.bytes("_PARTITION")?.into()), number: entry.long("_BUCKET")? as i32 })
}

const MANIFEST_BOUND_FIELDS: [(&str, &str); 6] = [
    ("_MIN_BUCKET", "int"),
    ("_MAX_BUCKET", "int"),
    ("_MIN_LEVEL", "int"),
    ("_MAX_LEVEL", "int"),
    ("_MIN_ROW_ID", "long"),
    ("_MAX_ROW_ID", "long"),
];

impl AvroRecord for ManifestFile {
    fn schema() -> serde_json::Value {
        let fields = [
            required_field("_VERSION", "int"),
            required_field("_FILE_NAME", "string"),
            required_field("_FILE_SIZE", "long"),
            required_field("_NUM_ADDED_FILES", "long"),
            required_field("_NUM_DELETED_FILES", "long"),
            required_field("_PARTITION_STATS", Stats::schema("partition_stats")),
            required_field("_SCHEMA_ID", "long"),
        ];
        record_schema(
            "manifest_file",
            fields.into_iter().chain(MANIFEST_BOUND_FIELDS.map(|(name, kind)| optional_field(name, kind))),
        )
    }

    fn to_avro(&self) -> Value {
        let none = Stats { min: empty_row(), max: empty_row(), null_counts: Vec::new() };
        let fields = [
            ("_VERSION", Value::Int(2)),
            ("_FILE_NAME", Value::String(self.name.clone())),
            ("_FILE_SIZE", Value::Long(self.size)),
            ("_NUM_ADDED_FILES", Value::Long(self.added)),
            ("_NUM_DELETED_FILES", Value::Long(self.deleted)),
            ("_PARTITION_STATS", self.partition_stats.as_ref().unwrap_or(&none).to_avro()),
            ("_SCHEMA_ID", Value::Long(self.schema_id.0)),
        ];
        record(fields.into_iter().chain(MANIFEST_BOUND_FIELDS.map(|(name, _)| (name, optional(None)))))
    }

    fn from_avro(fields: Fields) -> Result<Self, String> {
        Ok(Self {
            name: fields.string("_FILE_NAME")?,
            size: fields.long("_FILE_SIZE")?,
            added: fields.long("_NUM_ADDED_FILES")?,
            deleted: fields.long("_NUM_DELETED_FILES")?,
            schema_id: SchemaId(fields.long("_SCHEMA_ID")?),
            partition_stats: Some(Stats::from_avro(fields.record("_PARTITION_STATS")?)?),
        })
    }
}
