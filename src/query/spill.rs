//! The temporary files that a query spills to. They have no names, so even a killed process leaves no rows behind.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::error::Result;
use datafusion::execution::{SpillFile, SpillWriter, TempFileFactory};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, future};

const READ_BYTES: usize = 128 * 1024;

pub struct UnnamedFiles;

impl TempFileFactory for UnnamedFiles {
    fn create_temp_file(&self, _description: &str) -> Result<Arc<dyn SpillFile>> {
        Ok(Arc::new(UnnamedFile(Arc::new(tempfile::tempfile()?))))
    }
}

/// Only the writer moves the file's offset, so the file can be read while it is being written.
#[derive(Clone)]
struct UnnamedFile(Arc<File>);

impl UnnamedFile {
    /// Returns the bytes at `offset` and the offset after them, or `None` at the end of the file.
    fn read_from(&self, offset: u64) -> Result<Option<(Bytes, u64)>> {
        let mut bytes = vec![0; READ_BYTES];
        let length = self.0.read_at(&mut bytes, offset)?;
        bytes.truncate(length);
        Ok((length > 0).then(|| (bytes.into(), offset + length as u64)))
    }
}

impl SpillFile for UnnamedFile {
    fn size(&self) -> Option<u64> {
        self.0.metadata().ok().map(|metadata| metadata.len())
    }

    fn read_stream(&self) -> Result<BoxStream<'static, Result<Bytes>>> {
        let file = self.clone();
        Ok(stream::try_unfold(0, move |offset| future::ready(file.read_from(offset))).boxed())
    }

    fn open_writer(&self) -> Result<Box<dyn SpillWriter>> {
        Ok(Box::new(self.clone()))
    }
}

impl Write for UnnamedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl SpillWriter for UnnamedFile {
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
