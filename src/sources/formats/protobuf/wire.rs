//! Reads the tags and the raw values of Protobuf's wire format.

use crate::error::{Error, Result};

/// A value as it is written, before its field's type gives it a meaning.
#[derive(Clone, Copy)]
pub enum RawValue<'a> {
    Varint(u64),
    Fixed32(u32),
    Fixed64(u64),
    Bytes(&'a [u8]),
    /// The fields between the start and the end of a proto2 group.
    Group(&'a [u8]),
}

/// The lowest three bits of a tag.
pub mod wire_type {
    pub const VARINT: u8 = 0;
    pub const FIXED64: u8 = 1;
    pub const BYTES: u8 = 2;
    pub const START_GROUP: u8 = 3;
    pub const END_GROUP: u8 = 4;
    pub const FIXED32: u8 = 5;
}

#[cold]
pub fn malformed(cause: &str) -> Error {
    Error::data(format!("it is not valid Protobuf: {cause}"))
}

#[cold]
fn truncated() -> Error {
    malformed("it ends in the middle of a value")
}

#[inline]
pub fn decode_zigzag(number: u64) -> i64 {
    (number >> 1).cast_signed() ^ -(number & 1).cast_signed()
}

/// Holds the bytes that have not been read yet.
pub struct WireReader<'a>(pub &'a [u8]);

impl<'a> WireReader<'a> {
    pub fn is_at_end(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(always)]
    pub fn varint(&mut self) -> Result<u64> {
        const MAX_BYTES: usize = 10;
        if let [byte @ ..0x80, rest @ ..] = self.0 {
            self.0 = rest;
            return Ok((*byte).into());
        }
        let mut number = 0;
        for (nth, byte) in self.0.iter().take(MAX_BYTES).enumerate() {
            number |= u64::from(byte & 0x7f) << (7 * nth);
            if *byte < 0x80 {
                self.0 = &self.0[nth + 1..];
                return Ok(number);
            }
        }
        Err(if self.0.len() < MAX_BYTES { truncated() } else { malformed("an integer is longer than ten bytes") })
    }

    /// Returns the next field's number and value.
    #[inline(always)]
    pub fn field(&mut self) -> Result<(u32, RawValue<'a>)> {
        match self.tag()? {
            (number, wire_type::START_GROUP) => Ok((number, RawValue::Group(self.group(number)?))),
            (number, wire_type) => Ok((number, self.value(wire_type)?)),
        }
    }

    /// Reads a value that is not a group.
    #[inline(always)]
    pub fn value(&mut self, wire_type: u8) -> Result<RawValue<'a>> {
        Ok(match wire_type {
            wire_type::VARINT => RawValue::Varint(self.varint()?),
            wire_type::FIXED64 => RawValue::Fixed64(u64::from_le_bytes(self.fixed()?)),
            wire_type::FIXED32 => RawValue::Fixed32(u32::from_le_bytes(self.fixed()?)),
            wire_type::BYTES => {
                let length = usize::try_from(self.varint()?).unwrap_or(usize::MAX);
                let (bytes, rest) = self.0.split_at_checked(length).ok_or_else(truncated)?;
                self.0 = rest;
                RawValue::Bytes(bytes)
            }
            _ => return Err(malformed("a tag has an invalid wire type")),
        })
    }

    #[inline(always)]
    fn tag(&mut self) -> Result<(u32, u8)> {
        match u32::try_from(self.varint()?) {
            Ok(tag @ 8..) => Ok((tag >> 3, tag as u8 & 7)),
            _ => Err(malformed("a tag has an invalid field number")),
        }
    }

    #[inline(always)]
    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or_else(truncated)?;
        self.0 = rest;
        Ok(*bytes)
    }

    /// Returns the contents of the group that has just started, and moves past its end.
    fn group(&mut self, number: u32) -> Result<&'a [u8]> {
        let (start, mut inner_groups) = (self.0, 0usize);
        loop {
            let length = start.len() - self.0.len();
            match self.tag()? {
                (_, wire_type::START_GROUP) => inner_groups += 1,
                (_, wire_type::END_GROUP) if inner_groups > 0 => inner_groups -= 1,
                (ended, wire_type::END_GROUP) if ended == number => return Ok(&start[..length]),
                (_, wire_type) => _ = self.value(wire_type)?,
            }
        }
    }
}
