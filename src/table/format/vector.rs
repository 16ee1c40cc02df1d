//! Deletion vectors, which mask rows of a data file by their number, and the index manifest that lists them.

use std::collections::BTreeMap;

use apache_avro::types::Value;
use bytes::{Buf, BufMut};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Bucket;
use super::avro::{AvroRecord, Fields, optional, optional_field, record, record_schema, required_field};
use super::binary_row::empty_row;

const FILE_VERSION: u8 = 1;
/// Marks a bitmap of 32 bits, the only kind that all readers take.
const MAGIC: u32 = 1_581_511_376;
const INDEX_TYPE: &str = "DELETION_VECTORS";

/// Where one data file's vector is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vector {
    pub file: String,
    pub file_size: u64,
    pub offset: u32,
    pub length: u32,
    pub masked_rows: i64,
}

/// By the name of the data file.
pub type Vectors = BTreeMap<String, Vector>;

fn checksum(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}

impl Vector {
    /// An index file that holds only this bitmap.
    pub fn encode(file: String, rows: &RoaringBitmap) -> std::io::Result<(Self, Vec<u8>)> {
        let mut body = MAGIC.to_be_bytes().to_vec();
        rows.serialize_into(&mut body)?;
        let (mut bytes, length) = (vec![FILE_VERSION], body.len() as u32);
        bytes.put_u32(length);
        bytes.put_slice(&body);
        bytes.put_u32(checksum(&body));
        Ok((Self { file, file_size: bytes.len() as u64, offset: 1, length, masked_rows: rows.len() as i64 }, bytes))
    }

    /// The bytes of the index file that `decode` needs.
    pub fn range(&self) -> std::ops::Range<u64> {
        self.offset.into()..u64::from(self.offset) + u64::from(self.length) + 8
    }

    /// `None` if the bytes are damaged, or hold a bitmap of 64 bits.
    pub fn decode(mut bytes: &[u8]) -> Option<RoaringBitmap> {
        let length = bytes.try_get_u32().ok()? as usize;
        let mut body = bytes.split_off(..length).filter(|body| bytes.try_get_u32() == Ok(checksum(body)))?;
        body.try_get_u32().ok().filter(|magic| *magic == MAGIC)?;
        RoaringBitmap::deserialize_from(body).ok()
    }
}

/// One entry of an index manifest. Indexes of other kinds have no vectors.
#[derive(Clone, PartialEq)]
pub struct IndexFile {
    pub name: String,
    pub size: u64,
    pub bucket: Bucket,
    pub vectors: Vectors,
}

impl AvroRecord for IndexFile {
    fn schema() -> serde_json::Value {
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
        let range = |(data_file, vector): (&String, &Vector)| {
            optional(Some(record([
                ("f0", Value::String(data_file.clone())),
                ("f1", Value::Int(vector.offset as i32)),
                ("f2", Value::Int(vector.length as i32)),
                ("_CARDINALITY", optional(Some(Value::Long(vector.masked_rows)))),
            ])))
        };
        record([
            ("_VERSION", Value::Int(1)),
            ("_KIND", Value::Int(0)),
            ("_PARTITION", Value::Bytes(empty_row())),
            ("_BUCKET", Value::Int(self.bucket.0)),
            ("_INDEX_TYPE", Value::String(INDEX_TYPE.into())),
            ("_FILE_NAME", Value::String(self.name.clone())),
            ("_FILE_SIZE", Value::Long(self.size as i64)),
            ("_ROW_COUNT", Value::Long(self.vectors.len() as i64)),
            ("_DELETIONS_VECTORS_RANGES", optional(Some(Value::Array(self.vectors.iter().map(range).collect())))),
            ("_EXTERNAL_PATH", optional(None)),
        ])
    }

    fn from_avro(fields: Fields) -> Result<Self, String> {
        let (name, size) = (fields.string("_FILE_NAME")?, fields.long("_FILE_SIZE")? as u64);
        let vector = |range: Fields| {
            let (offset, length) = (range.long("f1")? as u32, range.long("f2")? as u32);
            let masked_rows = range.long("_CARDINALITY").unwrap_or(0);
            Ok((range.string("f0")?, Vector { file: name.clone(), file_size: size, offset, length, masked_rows }))
        };
        let vectors = fields.records("_DELETIONS_VECTORS_RANGES").map(vector).collect::<Result<_, String>>()?;
        Ok(Self { name, size, bucket: Bucket(fields.long("_BUCKET")? as i32), vectors })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vector_comes_back_and_any_damaged_byte_is_noticed() {
        let rows = RoaringBitmap::from_iter([0, 7, 70_000]);
        let (vector, file) = Vector::encode("index".into(), &rows).unwrap();
        let stored = &file[vector.range().start as usize..vector.range().end as usize];
        assert_eq!(Vector::decode(stored), Some(rows));
        for place in 0..stored.len() {
            let mut damaged = stored.to_vec();
            damaged[place] ^= 1;
            assert_eq!(Vector::decode(&damaged), None, "{place}");
        }
    }
}
