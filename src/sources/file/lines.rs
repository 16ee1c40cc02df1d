//! The lines of one file, from where an earlier run stopped. The file may be compressed, and may still be growing.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::path::Path;

use flate2::Crc;
use flate2::read::MultiGzDecoder;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::units::MIB;

const FINGERPRINT_BYTES: u64 = 4096;
pub const LONGEST_LINE: u64 = 512 * MIB as u64;

/// How much of a file has been read. Offsets count bytes after decompression.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Bookmark {
    offset: u64,
    /// Line ends, that is.
    pub lines: u64,
    /// A checksum of the first bytes that were read, which tells a replaced file from one that has grown.
    fingerprint: u32,
}

pub enum Line<'a> {
    Whole(&'a [u8]),
    /// The file ends inside a line, as it does while someone is writing it.
    Unfinished,
    End,
}

pub struct Lines {
    input: Box<dyn BufRead + Send>,
    line: Vec<u8>,
    fingerprint: Crc,
}

impl Lines {
    /// `None` if the file is not the one that the bookmark was made in.
    pub fn open(path: &Path, bookmark: &Bookmark) -> io::Result<Option<Self>> {
        let mut file = BufReader::with_capacity(MIB / 4, File::open(path)?);
        let mut head = Vec::new();
        let head_length = bookmark.offset.min(FINGERPRINT_BYTES);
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
        Ok((long_enough && fingerprint.sum() == bookmark.fingerprint).then_some(Self {
            input,
            line: Vec::new(),
            fingerprint,
        }))
    }

    /// Moves the bookmark past a whole line.
    pub fn next(&mut self, bookmark: &mut Bookmark) -> io::Result<Line<'_>> {
        self.line.clear();
        match self.input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut self.line) {
            Ok(0) => return Ok(Line::End),
            Ok(length) if length as u64 == LONGEST_LINE => {
                return Err(io::Error::other("a line is longer than 512 MiB"));
            }
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(Line::Unfinished),
            Err(error) => return Err(error),
        }
        let ended = self.line.ends_with(b"\n");
        let cut_short = |line: &[u8]| serde_json::from_slice::<IgnoredAny>(line).is_err_and(|error| error.is_eof());
        if !ended && !content(&self.line).is_empty() && cut_short(content(&self.line)) {
            return Ok(Line::Unfinished);
        }
        let in_head = FINGERPRINT_BYTES.saturating_sub(bookmark.offset) as usize;
        self.fingerprint.update(&self.line[..in_head.min(self.line.len())]);
        bookmark.fingerprint = self.fingerprint.sum();
        bookmark.offset += self.line.len() as u64;
        bookmark.lines += u64::from(ended);
        Ok(Line::Whole(&self.line))
    }
}

/// A line without its byte-order mark, its line end and other space around it.
pub fn content(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii()
}
