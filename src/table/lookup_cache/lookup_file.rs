//! A temporary file of records, in which one small read finds the value of a key.
//!
//! The file has one or more *runs* of records, each in the order of its keys. A run is stored in blocks, and an index of
//! the blocks stays in memory. A record is the length of its key, the length of its value, the key and the value.

use std::cmp::Ordering;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::CacheResult;
use super::space::Reservation;

const BLOCK_BYTES: usize = 8 * 1024;
const WRITE_BUFFER_BYTES: usize = 256 * 1024;
const DAMAGED: &str = "a block of a lookup file is damaged";

pub struct LookupFile {
    file: File,
    index: Index,
    _reservation: Reservation,
}

#[derive(Default)]
struct Index {
    runs: Vec<Run>,
    blocks: Vec<Block>,
    /// The bytes of all blocks' separators. A block's *separator* is above every earlier key of its run, and is not
    /// above the block's first key.
    separators: Vec<u8>,
}

struct Run {
    blocks: Range<usize>,
    /// A bloom filter of the run's keys. It is empty if the run has none.
    filter: Vec<u8>,
}

struct Block {
    offset: u64,
    length: u32,
    checksum: u32,
    separator: Range<u32>,
}

pub struct LookupFileWriter {
    file: BufWriter<File>,
    index: Index,
    reservation: Reservation,
    written_bytes: u64,
    open_block: Vec<u8>,
    /// Where the separator of the open block starts.
    separator_start: usize,
    /// The last key of the open run. It is empty at the start of a run.
    last_key: Vec<u8>,
}

/// Searches a lookup file. It keeps the last block that it has read, so keys are best searched in ascending order.
pub struct Searcher {
    file: Arc<LookupFile>,
    block: Vec<u8>,
    block_number: Option<usize>,
}

impl LookupFile {
    /// The bloom filter of each run.
    pub fn run_filters(&self) -> impl Iterator<Item = &[u8]> {
        self.index.runs.iter().map(|run| &run.filter[..])
    }

    #[cfg(test)]
    pub fn handle(&self) -> File {
        self.file.try_clone().unwrap()
    }
}

impl LookupFileWriter {
    pub(super) fn new(file: File, reservation: Reservation) -> Self {
        Self {
            file: BufWriter::with_capacity(WRITE_BUFFER_BYTES, file),
            index: Index::default(),
            reservation,
            written_bytes: 0,
            open_block: Vec::new(),
            separator_start: 0,
            last_key: Vec::new(),
        }
    }

    /// Adds a record, whose value consists of the given parts. The key must be above all earlier keys of the run.
    pub fn push(&mut self, key: &[u8], value_parts: &[&[u8]]) -> CacheResult<()> {
        if key <= &self.last_key[..] {
            return Err("the keys are not in ascending order".into());
        }
        if self.open_block.is_empty() {
            let common = key.iter().zip(&self.last_key).take_while(|(new, old)| new == old).count();
            self.index.separators.extend_from_slice(&key[..=common]);
        }
        key.clone_into(&mut self.last_key);
        prost::encode_length_delimiter(key.len(), &mut self.open_block)?;
        prost::encode_length_delimiter(value_parts.iter().map(|part| part.len()).sum(), &mut self.open_block)?;
        self.open_block.extend_from_slice(key);
        value_parts.iter().for_each(|part| self.open_block.extend_from_slice(part));
        if self.open_block.len() >= BLOCK_BYTES { self.end_block() } else { Ok(()) }
    }

    fn end_block(&mut self) -> CacheResult<()> {
        if self.open_block.is_empty() {
            return Ok(());
        }
        let separator = u32::try_from(self.separator_start)?..u32::try_from(self.index.separators.len())?;
        self.reservation.grow(self.open_block.len(), size_of::<Block>() + separator.len())?;
        self.file.write_all(&self.open_block)?;
        self.index.blocks.push(Block {
            offset: self.written_bytes,
            length: self.open_block.len().try_into()?,
            checksum: crc32fast::hash(&self.open_block),
            separator,
        });
        self.written_bytes += self.open_block.len() as u64;
        self.separator_start = self.index.separators.len();
        self.open_block.clear();
        Ok(())
    }

    /// Ends a run. Its bloom `filter` is kept only if the cache has enough memory.
    pub fn end_run(&mut self, filter: Vec<u8>) -> CacheResult<()> {
        self.end_block()?;
        let filter = if self.reservation.grow_if_plentiful(filter.len()) { filter } else { Vec::new() };
        let start = self.index.runs.last().map_or(0, |run| run.blocks.end);
        self.index.runs.push(Run { blocks: start..self.index.blocks.len(), filter });
        self.last_key.clear();
        Ok(())
    }

    /// Fails early if the file will not fit, given that it has `done_rows` of its `total_rows`.
    pub fn check_room(&self, done_rows: u64, total_rows: u64) -> CacheResult<()> {
        let bytes_per_row = self.written_bytes / done_rows.max(1);
        self.reservation.check_room_for(bytes_per_row.saturating_mul(total_rows.saturating_sub(done_rows)))
    }

    /// Completes the file. Its last run must have been ended.
    pub fn finish(mut self) -> CacheResult<LookupFile> {
        self.index.blocks.shrink_to_fit();
        self.index.separators.shrink_to_fit();
        let file = self.file.into_inner().map_err(std::io::IntoInnerError::into_error)?;
        Ok(LookupFile { file, index: self.index, _reservation: self.reservation })
    }
}

impl Searcher {
    pub fn new(file: Arc<LookupFile>) -> Self {
        Self { file, block: Vec::new(), block_number: None }
    }

    /// The value of `key` in the run with this number.
    pub fn get(&mut self, run: usize, key: &[u8]) -> CacheResult<Option<&[u8]>> {
        let index = &self.file.index;
        let blocks = index.runs.get(run).ok_or("a lookup file lacks a run")?.blocks.clone();
        let separator = |block: &Block| &index.separators[block.separator.start as usize..block.separator.end as usize];
        let not_above = index.blocks[blocks.clone()].partition_point(|block| separator(block) <= key);
        let Some(number) = not_above.checked_sub(1).map(|nth| blocks.start + nth) else { return Ok(None) };
        if self.block_number != Some(number) {
            let block = &index.blocks[number];
            self.block_number = None;
            self.block.resize(block.length as usize, 0);
            self.file.file.read_exact_at(&mut self.block, block.offset)?;
            if crc32fast::hash(&self.block) != block.checksum {
                return Err(DAMAGED.into());
            }
            self.block_number = Some(number);
        }
        let mut records = &self.block[..];
        while !records.is_empty() {
            let key_length = prost::decode_length_delimiter(&mut records)?;
            let value_length = prost::decode_length_delimiter(&mut records)?;
            let stored_key = records.split_off(..key_length).ok_or(DAMAGED)?;
            let value = records.split_off(..value_length).ok_or(DAMAGED)?;
            match stored_key.cmp(key) {
                Ordering::Less => {}
                Ordering::Equal => return Ok(Some(value)),
                Ordering::Greater => break,
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::super::space::Space;
    use super::*;

    fn writer_in(space: &Arc<Space>) -> LookupFileWriter {
        let (file, reservation) = space.create_file(false).unwrap();
        LookupFileWriter::new(file, reservation)
    }

    #[test]
    fn each_run_finds_exactly_its_own_keys() {
        // Some of these keys are prefixes of others.
        let mut keys = Vec::from_iter((0..3000).map(|number| number.to_string()));
        keys.sort();
        let (mut writer, padding) = (writer_in(&Arc::new(Space::new(1 << 24, 1 << 24))), [7; 100]);
        for run in 0..2 {
            for key in keys.iter().skip(run).step_by(2) {
                writer.push(key.as_bytes(), &[key.as_bytes(), &padding]).unwrap();
            }
            writer.end_run(Vec::new()).unwrap();
        }
        let mut searcher = Searcher::new(Arc::new(writer.finish().unwrap()));
        for run in 0..2 {
            for (nth, key) in keys.iter().enumerate() {
                let expected = (nth % 2 == run).then(|| [key.as_bytes(), &padding].concat());
                assert_eq!(searcher.get(run, key.as_bytes()).unwrap(), expected.as_deref(), "{key}");
            }
            for absent in ["", "!", "12x", "z"] {
                assert_eq!(searcher.get(run, absent.as_bytes()).unwrap(), None);
            }
        }
    }

    #[test]
    fn a_file_is_refused_if_its_keys_are_unordered_or_it_has_no_room() {
        let space = Arc::new(Space::new(3 * BLOCK_BYTES as u64, 1 << 24));
        for _ in 0..2 {
            let mut writer = writer_in(&space);
            writer.push(b"b", &[&[0; BLOCK_BYTES]]).unwrap();
            assert!(writer.push(b"a", &[]).is_err() && writer.push(b"b", &[]).is_err());
            assert!(writer.check_room(1, 2).is_ok() && writer.check_room(1, 3).is_err());
            writer.push(b"c", &[&[0; BLOCK_BYTES]]).unwrap();
            assert!(writer.push(b"d", &[&[0; BLOCK_BYTES]]).is_err());
        }
    }
}
