//! Groups the rows of the source and the lake by key. A temporary file holds them, so a table of any size can be
//! compared.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use bytes::Buf;
use twox_hash::XxHash64;

use crate::error::{Error, Result};

const ROWS_PER_PARTITION: u64 = 1 << 16;
const MAX_PARTITIONS: u64 = 4096;
const BLOCK_BYTES: usize = 16 * 1024;

/// Where a row was seen.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Source,
    Lake,
    /// A commit after the compared snapshot wrote the row.
    Written,
    /// A commit after the compared snapshot deleted the row.
    Deleted,
}

/// One occurrence of a row, in the source, in the lake or in a later commit.
#[derive(Clone, Copy)]
pub struct Observation<'a> {
    pub key: &'a [u8],
    pub side: Side,
    pub digest: u64,
    /// The index of the key range in which the source had the row.
    pub range: u32,
}

/// The observations of the keys that hash to one partition.
#[derive(Clone, Default)]
struct Partition {
    /// The offset and length of each block in the temporary file.
    written_blocks: Vec<(u64, u32)>,
    /// The block that has not been written to the file yet.
    open_block: Vec<u8>,
    /// The sum of the source's digests minus that of the lake's. Digests cover the keys, so zero means that both sides
    /// have the same rows.
    digest_balance: i128,
}

pub struct SpillFile {
    partitions: Vec<Partition>,
    file: Option<File>,
}

fn temp_file_error(error: io::Error) -> Error {
    Error::setup(format!("cannot use a temporary file: {error}"))
        .help("set TMPDIR to a folder with 60 bytes free for each row")
}

impl SpillFile {
    pub fn for_rows(rows: u64) -> Self {
        Self {
            partitions: vec![Partition::default(); rows.div_ceil(ROWS_PER_PARTITION).clamp(1, MAX_PARTITIONS) as usize],
            file: None,
        }
    }

    pub fn add(&mut self, Observation { key, side, digest, range }: Observation) -> Result<()> {
        let (hash, count) = (XxHash64::oneshot(0, key), self.partitions.len() as u64);
        let part = &mut self.partitions[(hash % count) as usize];
        // Each digest counts as one more than its value, so that a row whose digest is zero changes the balance too.
        part.digest_balance += match side {
            Side::Source => i128::from(digest) + 1,
            Side::Lake => -i128::from(digest) - 1,
            Side::Written | Side::Deleted => 0,
        };
        part.open_block.push(side as u8);
        part.open_block.extend_from_slice(&digest.to_le_bytes());
        part.open_block.extend_from_slice(&range.to_le_bytes());
        part.open_block.extend_from_slice(&(key.len() as u32).to_le_bytes());
        part.open_block.extend_from_slice(key);
        if part.open_block.len() >= BLOCK_BYTES {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(tempfile::tempfile().map_err(temp_file_error)?),
            };
            part.written_blocks
                .push((file.seek(SeekFrom::End(0)).map_err(temp_file_error)?, part.open_block.len() as u32));
            file.write_all(&part.open_block).map_err(temp_file_error)?;
            part.open_block.clear();
        }
        Ok(())
    }

    /// Calls `visit` with the observations of each key that may differ, until it returns false. Returns whether all
    /// keys were visited.
    pub fn visit_differing_keys(&mut self, mut visit: impl FnMut(&[Observation]) -> bool) -> Result<bool> {
        let mut bytes = Vec::new();
        for part in self.partitions.iter().filter(|part| part.digest_balance != 0) {
            bytes.clear();
            if let Some(file) = &mut self.file {
                for (offset, length) in &part.written_blocks {
                    file.seek(SeekFrom::Start(*offset)).map_err(temp_file_error)?;
                    file.take((*length).into()).read_to_end(&mut bytes).map_err(temp_file_error)?;
                }
            }
            bytes.extend_from_slice(&part.open_block);
            let all = parse(&bytes).ok_or_else(|| temp_file_error(io::ErrorKind::UnexpectedEof.into()))?;
            // The index keeps a key's observations in the order in which they came.
            let mut order = Vec::from_iter(
                all.iter().enumerate().map(|(index, observation)| (XxHash64::oneshot(0, observation.key), index)),
            );
            order.sort_unstable();
            let mut group = Vec::new();
            for same_hash in order.chunk_by(|a, b| a.0 == b.0) {
                group.clear();
                group.extend(same_hash.iter().map(|(_, index)| all[*index]));
                group.sort_by_key(|observation: &Observation| observation.key);
                if !group.chunk_by(|a, b| a.key == b.key).all(&mut visit) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}

fn parse(mut bytes: &[u8]) -> Option<Vec<Observation<'_>>> {
    let mut all = Vec::new();
    while let Ok(side) = bytes.try_get_u8() {
        let side = *[Side::Source, Side::Lake, Side::Written, Side::Deleted].get(side as usize)?;
        let (digest, range) = (bytes.try_get_u64_le().ok()?, bytes.try_get_u32_le().ok()?);
        let length = bytes.try_get_u32_le().ok()? as usize;
        all.push(Observation { key: bytes.split_off(..length)?, side, digest, range });
    }
    Some(all)
}
