//! Reads the messages of one file, starting where an earlier run stopped. The file may be compressed, and may still be
//! growing.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::path::Path;

use flate2::Crc;
use flate2::read::MultiGzDecoder;
use serde::{Deserialize, Serialize};

use super::split::{ArrayContext, InputEnd, Splitter};
use crate::units::MIB;

const FINGERPRINT_BYTES: u64 = 4096;

/// How much of a file has been read. Offsets count bytes after decompression.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Bookmark {
    offset: u64,
    /// How many line ends have been read.
    pub lines: u64,
    /// A checksum of the first bytes that were read. It distinguishes a file that was replaced from one that has grown.
    fingerprint: u32,
    #[serde(default)]
    context: ArrayContext,
}

impl Bookmark {
    pub fn is_before(&self, other: &Self) -> bool {
        self.offset < other.offset
    }
}

pub struct FileMessages {
    input: Box<dyn BufRead + Send>,
    pub splitter: Splitter,
    offset: u64,
    fingerprint: Crc,
}

impl FileMessages {
    /// Returns `None` if the file is not the one that the bookmark was made in.
    pub fn open(path: &Path, bookmark: &Bookmark, max_bytes: usize) -> io::Result<Option<Self>> {
        let mut file = BufReader::with_capacity(MIB / 4, File::open(path)?);
        let mut head = Vec::new();
        let head_length = bookmark.offset.min(FINGERPRINT_BYTES);
        // A gzip file starts with the bytes 1f 8b. It cannot seek, so it is decompressed up to the bookmark.
        let (input, long_enough): (Box<dyn BufRead + Send>, bool) = if file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
            let mut plain = BufReader::new(MultiGzDecoder::new(file));
            plain.by_ref().take(head_length).read_to_end(&mut head)?;
            let skipped = io::copy(&mut plain.by_ref().take(bookmark.offset - head_length), &mut io::sink())?;
            (Box::new(plain), head.len() as u64 + skipped == bookmark.offset)
        } else {
            file.by_ref().take(head_length).read_to_end(&mut head)?;
            file.seek(SeekFrom::Start(bookmark.offset))?;
            let long_enough = file.get_ref().metadata()?.len() >= bookmark.offset;
            (Box::new(file), long_enough)
        };
        let mut fingerprint = Crc::new();
        fingerprint.update(&head);
        let context = if bookmark.offset == 0 { ArrayContext::Open } else { bookmark.context };
        let splitter = Splitter::new(context, bookmark.lines, max_bytes);
        let is_same = long_enough && fingerprint.sum() == bookmark.fingerprint;
        Ok(is_same.then_some(Self { input, splitter, offset: bookmark.offset, fingerprint }))
    }

    /// Reads the next message into the splitter. If the message is complete, moves the bookmark past it.
    pub fn next(&mut self, bookmark: &mut Bookmark) -> io::Result<InputEnd> {
        let ending = loop {
            let bytes = match self.input.fill_buf() {
                Ok([]) => break self.splitter.end_of_input(),
                Ok(bytes) => bytes,
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => break InputEnd::InMessage,
                Err(error) => return Err(error),
            };
            let (taken, is_whole) = self.splitter.consume(bytes)?;
            self.fingerprint.update(&bytes[..taken.min(FINGERPRINT_BYTES.saturating_sub(self.offset) as usize)]);
            self.offset += taken as u64;
            self.input.consume(taken);
            if is_whole {
                break InputEnd::Whole;
            }
        };
        if ending == InputEnd::Whole {
            let Splitter { lines, context, .. } = self.splitter;
            *bookmark = Bookmark { offset: self.offset, lines, fingerprint: self.fingerprint.sum(), context };
        }
        Ok(ending)
    }
}
