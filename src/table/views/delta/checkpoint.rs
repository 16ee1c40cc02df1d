//! A Delta checkpoint: a Parquet file with the actions that make up one version of the table.
//!
//! The checkpoint has no tombstones. Only `VACUUM` needs them, and the [read-only mark](super::read_only) prevents
//! `VACUUM` on a view.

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
    let field = |name: &str, data_type| Field::new(name, data_type, true);
    let texts = |name| Field::new_list(name, field("element", Utf8), true);
    let settings =
        |name| Field::new_map(name, "key_value", Field::new("key", Utf8, false), field("value", Utf8), false, true);
    let group = |name, members: Vec<Field>| Field::new_struct(name, members, true);
    let vector = vec![
        field("storageType", Utf8),
        field("pathOrInlineDv", Utf8),
        field("offset", Int32),
        field("sizeInBytes", Int32),
        field("cardinality", Int64),
    ];
    let add = vec![
        field("path", Utf8),
        settings("partitionValues"),
        field("size", Int64),
        field("modificationTime", Int64),
        field("dataChange", Boolean),
        field("stats", Utf8),
        group("deletionVector", vector),
    ];
    // inlet sets no name and no description, but deltalake 1.1 requires their columns.
    let metadata = vec![
        field("id", Utf8),
        field("name", Utf8),
        field("description", Utf8),
        group("format", vec![field("provider", Utf8), settings("options")]),
        field("schemaString", Utf8),
        texts("partitionColumns"),
        field("createdTime", Int64),
        settings("configuration"),
    ];
    let protocol = vec![
        field("minReaderVersion", Int32),
        field("minWriterVersion", Int32),
        texts("readerFeatures"),
        texts("writerFeatures"),
    ];
    let remove = vec![field("path", Utf8), field("deletionTimestamp", Int64), field("dataChange", Boolean)];
    Schema::new(vec![
        group("txn", vec![field("appId", Utf8), field("version", Int64)]),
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

/// Converts a checkpoint's actions to lines of JSON, in the same form as a commit.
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
