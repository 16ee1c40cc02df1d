//! Reads the primitives of Avro's binary encoding. No error quotes the data, which may belong to a hidden column.

use crate::error::{Error, Result};

pub struct Cursor<'a>(&'a [u8]);

#[cold]
pub fn mismatch(cause: &str) -> Error {
    Error::data(format!("its bytes do not fit its schema: {cause}"))
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// Fails if bytes are left. A message that was sent from a file may end in a line break.
    #[inline]
    pub fn finish(self) -> Result<()> {
        if self.0.trim_ascii().is_empty() { Ok(()) } else { Err(mismatch("bytes are left over")) }
    }

    #[inline(always)]
    pub fn long(&mut self) -> Result<i64> {
        let mut bits = 0u64;
        for (nth, byte) in self.0.iter().take(10).enumerate() {
            bits |= u64::from(byte & 0x7f) << (7 * nth);
            // The tenth byte has room for only one bit.
            if *byte < 0x80 && (nth < 9 || *byte < 2) {
                self.0 = &self.0[nth + 1..];
                return Ok((bits >> 1) as i64 ^ -((bits & 1) as i64));
            }
        }
        Err(mismatch("a number is cut off or too long"))
    }

    #[inline(always)]
    pub fn int(&mut self) -> Result<i64> {
        i32::try_from(self.long()?).map(i64::from).map_err(|_| mismatch("an int has more than 32 bits"))
    }

    #[inline(always)]
    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).ok_or_else(|| mismatch("a value is cut off"))
    }

    #[inline(always)]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk().ok_or_else(|| mismatch("a value is cut off"))?;
        self.0 = rest;
        Ok(*first)
    }

    #[inline(always)]
    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = usize::try_from(self.long()?).map_err(|_| mismatch("a length is negative"))?;
        self.take(length)
    }

    #[inline(always)]
    pub fn string(&mut self) -> Result<&'a str> {
        simdutf8::basic::from_utf8(self.bytes()?).map_err(|_| mismatch("a string is not UTF-8"))
    }

    /// Reads the index of a union's branch or of an enum's symbol, and returns that item.
    #[inline(always)]
    pub fn choose<'s, T>(&mut self, items: &'s [T]) -> Result<&'s T> {
        let index = usize::try_from(self.long()?).ok();
        index.and_then(|index| items.get(index)).ok_or_else(|| mismatch("a union or an enum has no such index"))
    }

    /// Returns the number of items in the next block of an array or a map. It is zero after the last block.
    #[inline]
    pub fn block(&mut self) -> Result<usize> {
        let count = self.long()?;
        if count < 0 {
            // The block's size in bytes follows, for readers that skip it.
            self.long()?;
        }
        Ok(usize::try_from(count.unsigned_abs()).unwrap_or(usize::MAX))
    }
}
