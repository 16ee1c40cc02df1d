//! Opens an ORC file. ORC was Java Paimon's default format until version 0.9.

use std::error::Error as AnyError;
use std::io;

use arrow::array::RecordBatch;
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, future};
use orc_rust::projection::ProjectionMask;
use orc_rust::reader::AsyncChunkReader;
use orc_rust::{ArrowReaderBuilder, TimestampPrecision};

use super::file::{OpenedFile, StoredFile};
use crate::error::Result;

pub async fn open(file: &StoredFile, names: &[&str]) -> Result<OpenedFile> {
    let builder =
        ArrowReaderBuilder::try_new_async(file.clone()).await.map_err(|error| file.corrupt_file_error(error))?;
    let (metadata, file) = (builder.file_metadata(), file.clone());
    let (columns, rows) =
        (ProjectionMask::named_roots(metadata.root_data_type(), names), 0..metadata.number_of_rows() as u32);
    let batches =
        builder.with_projection(columns).with_timestamp_precision(TimestampPrecision::Microsecond).build_async();
    // The ORC library uses another version of Arrow, so each batch is converted by way of Arrow's IPC format.
    let converted = batches.map(move |batch| {
        let convert = || -> Result<RecordBatch, Box<dyn AnyError>> {
            let batch = batch?;
            let mut writer = arrow_ipc_of_orc::writer::StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
            writer.write(&batch)?;
            Ok(arrow_ipc::reader::StreamReader::try_new(&writer.into_inner()?[..], None)?
                .next()
                .ok_or("a batch is lost")??)
        };
        convert().map_err(|error| file.corrupt_file_error(error))
    });
    Ok(OpenedFile { batches: converted.boxed(), rows: vec![rows] })
}

impl AsyncChunkReader for StoredFile {
    fn len(&mut self) -> BoxFuture<'_, io::Result<u64>> {
        future::ready(Ok(self.size)).boxed()
    }

    fn get_bytes(&mut self, offset: u64, length: u64) -> BoxFuture<'_, io::Result<Bytes>> {
        let ranges = Vec::from_iter((length > 0).then_some(offset..offset.saturating_add(length)));
        async move { Ok(self.read(&ranges).await.map_err(io::Error::other)?.pop().unwrap_or_default()) }.boxed()
    }
}
