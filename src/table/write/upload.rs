//! Uploads a Parquet file while it is being written, and computes the checksum for its footer.

use object_store::buffered::BufWriter;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{KeyValue, ParquetMetaData};
use tokio::io::AsyncWriteExt;

use super::float_order::use_type_defined_order;

/// A key in the file's footer. Its value is the offset at which the row groups end, and the CRC-32 of all bytes before
/// that offset. inlet adds it because the Parquet library writes no checksums for pages.
const CHECKSUM_KEY: &str = "inlet.crc32";

pub struct Upload {
    writer: BufWriter,
    checksum: crc32fast::Hasher,
    length: u64,
}

impl Upload {
    pub fn new(writer: BufWriter) -> Self {
        Self { writer, checksum: crc32fast::Hasher::new(), length: 0 }
    }

    /// Uploads the bytes that have been encoded since the last call, and leaves `encoded` empty.
    pub async fn take(&mut self, encoded: &mut Vec<u8>) -> Result<()> {
        if encoded.is_empty() {
            return Ok(());
        }
        self.checksum.update(encoded);
        self.length += encoded.len() as u64;
        self.writer.put(std::mem::take(encoded).into()).await.map_err(|error| ParquetError::External(error.into()))
    }

    /// The footer's entry for the checksum of the bytes so far.
    pub fn checksum_entry(&self) -> KeyValue {
        KeyValue::new(CHECKSUM_KEY.into(), format!("{} {}", self.length, self.checksum.clone().finalize()))
    }

    /// Completes the upload with the last bytes, which must hold the whole footer. Returns the file's size.
    pub async fn finish(mut self, encoded: &mut Vec<u8>, metadata: &ParquetMetaData) -> Result<u64> {
        use_type_defined_order(encoded, metadata)?;
        self.take(encoded).await?;
        self.writer.shutdown().await?;
        Ok(self.length)
    }
}

/// The length and the CRC-32 of all row groups, if the file's footer has them.
pub fn footer_checksum(metadata: &ParquetMetaData) -> Option<(u64, u32)> {
    let entry = metadata.file_metadata().key_value_metadata()?.iter().find(|entry| entry.key == CHECKSUM_KEY)?;
    let (length, checksum) = entry.value.as_ref()?.split_once(' ')?;
    length.parse().ok().zip(checksum.parse().ok())
}
