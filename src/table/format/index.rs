//! The index manifest, which lists a table's deletion vectors and the hash indexes of its dynamic buckets.

use apache_avro::types::Value;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::avro::{AvroRecord, Fields, optional, optional_field, record, record_schema, required_field};
use super::manifest::parse_bucket;
use super::{Bucket, DeletionVector, DeletionVectors};

const DELETION_VECTORS_TYPE: &str = "DELETION_VECTORS";
const HASH_INDEX_TYPE: &str = "HASH";

/// An index file. It holds deletion vectors or, if `vectors` is `None`, the big-endian hashes of all keys in a dynamic
/// bucket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IndexFile {
    pub name: String,
    pub size: u64,
    pub bucket: Bucket,
    pub vectors: Option<DeletionVectors>,
}

impl IndexFile {
    pub fn hash_count(&self) -> u64 {
        self.size / 4
    }
}

impl AvroRecord for IndexFile {
    fn schema() -> serde_json::Value {
        // Paimon names these fields by position. They are the data file's name, and its vector's offset and length.
        let range = [
            required_field("f0", "string"),
            required_field("f1", "int"),
            required_field("f2", "int"),
            optional_field("_CARDINALITY", "long"),
        ];
        let ranges = json!({"type": "array", "items": ["null", record_schema("vector_range", range)]});
        let fields = [
            required_field("_VERSION", "int"),
            required_field("_KIND", "int"),
            required_field("_PARTITION", "bytes"),
            required_field("_BUCKET", "int"),
            required_field("_INDEX_TYPE", "string"),
            required_field("_FILE_NAME", "string"),
            required_field("_FILE_SIZE", "long"),
            required_field("_ROW_COUNT", "long"),
            optional_field("_DELETIONS_VECTORS_RANGES", ranges),
            optional_field("_EXTERNAL_PATH", "string"),
        ];
        record_schema("index_file", fields)
    }

    fn to_avro(&self) -> Value {
        let range = |(data_file, vector): (&String, &DeletionVector)| {
            optional(Some(record([
                ("f0", Value::String(data_file.clone())),
                ("f1", Value::Int(vector.offset as i32)),
                ("f2", Value::Int(vector.length as i32)),
                ("_CARDINALITY", optional(vector.masked_rows.map(Value::Long))),
            ])))
        };
        record([
            ("_VERSION", Value::Int(1)),
            ("_KIND", Value::Int(0)),
            ("_PARTITION", Value::Bytes(self.bucket.partition.0.to_vec())),
            ("_BUCKET", Value::Int(self.bucket.number)),
            (
                "_INDEX_TYPE",
                Value::String(if self.vectors.is_some() { DELETION_VECTORS_TYPE } else { HASH_INDEX_TYPE }.into()),
            ),
            ("_FILE_NAME", Value::String(self.name.clone())),
            ("_FILE_SIZE", Value::Long(self.size as i64)),
            (
                "_ROW_COUNT",
                Value::Long(self.vectors.as_ref().map_or(self.hash_count() as i64, |vectors| vectors.len() as i64)),
            ),
            (
                "_DELETIONS_VECTORS_RANGES",
                optional(self.vectors.as_ref().map(|vectors| Value::Array(vectors.iter().map(range).collect()))),
            ),
            ("_EXTERNAL_PATH", optional(None)),
        ])
    }

    fn from_avro(fields: Fields) -> Result<Self, String> {
        let (name, size) = (fields.string("_FILE_NAME")?, fields.long("_FILE_SIZE")? as u64);
        let vector = |range: Fields| {
            let (offset, length) = (range.long("f1")? as u32, range.long("f2")? as u32);
            let masked_rows = range.long("_CARDINALITY").ok();
            Ok((
                range.string("f0")?,
                DeletionVector { file: name.clone(), file_size: size, offset, length, masked_rows },
            ))
        };
        let vectors = match fields.string("_INDEX_TYPE")?.as_str() {
            DELETION_VECTORS_TYPE => {
                Some(fields.records("_DELETIONS_VECTORS_RANGES").map(vector).collect::<Result<_, String>>()?)
            }
            HASH_INDEX_TYPE => None,
            other => return Err(format!("indexes of the type {other} are not implemented")),
        };
        Ok(Self { name, size, bucket: parse_bucket(fields)?, vectors })
    }
}
