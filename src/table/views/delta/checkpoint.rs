//! A checkpoint: the actions that make up one version, as a Parquet file.
//!
//! It has no tombstones. They serve only `VACUUM`, which the [guard](super::guard) keeps away from a view.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use arrow::json::writer::LineDelimited;
use arrow::json::{ReaderBuilder, WriterBuilder};
use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::Compression;
use parquet::errors::Result;
use parquet::file::properties::WriterProperties;

use super::actions::Action;

const BATCH_ROWS: usize = 1024;

fn schema() -> Schema {
    use DataType::{Boolean, Int32, Int64, Utf8};
    let of = |name: &str, data_type| Field::new(name, data_type, true);
    let texts = |name| Field::new_list(name, of("element", Utf8), true);
    let settings =
        |name| Field::new_map(name, "key_value", Field::new("key", Utf8, false), of("value", Utf8), false, true);
    let group = |name, members: Vec<Field>| Field::new_struct(name, members, true);
    let vector = vec![
        of("storageType", Utf8),
        of("pathOrInlineDv", Utf8),
        of("offset", Int32),
        of("sizeInBytes", Int32),
        of("cardinality", Int64),
    ];
    let add = vec![
        of("path", Utf8),
        settings("partitionValues"),
        of("size", Int64),
        of("modificationTime", Int64),
        of("dataChange", Boolean),
        of("stats", Utf8),
        group("deletionVector", vector),
    ];
    let metadata = vec![
        of("id", Utf8),
        group("format", vec![of("provider", Utf8), settings("options")]),
        of("schemaString", Utf8),
        texts("partitionColumns"),
        of("createdTime", Int64),
        settings("configuration"),
    ];
    let protocol = vec![
        of("minReaderVersion", Int32),
        of("minWriterVersion", Int32),
        texts("readerFeatures"),
        texts("writerFeatures"),
    ];
    let remove = vec![of("path", Utf8), of("deletionTimestamp", Int64), of("dataChange", Boolean)];
    Schema::new(vec![
        group("txn", vec![of("appId", Utf8), of("version", Int64)]),
        group("add", add),
        group("remove", remove),
        group("metaData", metadata),
        group("protocol", protocol),
    ])
}

pub fn encode(actions: &[Action]) -> Result<Vec<u8>> {
    let (schema, properties) = (Arc::new(schema()), WriterProperties::builder().set_compression(Compression::SNAPPY));
    let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options)?;
    let mut decoder = ReaderBuilder::new(schema).build_decoder()?;
    for actions in actions.chunks(BATCH_ROWS) {
        decoder.serialize(actions)?;
        decoder.flush()?.iter().try_for_each(|batch| writer.write(batch))?;
    }
    writer.into_inner()
}

/// The same actions as lines of JSON, like a commit's.
pub fn decode(bytes: Bytes) -> Result<Vec<u8>> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(bytes)?;
    let columns = ProjectionMask::columns(builder.parquet_schema(), ["add", "metaData", "protocol"]);
    // A partition's value may be NULL.
    let mut lines = WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(Vec::new());
    for batch in builder.with_projection(columns).build()? {
        lines.write(&batch?)?;
    }
    Ok(lines.into_inner())
}
