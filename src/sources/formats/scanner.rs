//! Walks the members of JSON objects without building anything, at several times the speed of `serde_json`.
//!
//! The scanner validates simple values itself, and leaves escapes and nested values to `serde_json`. A result of `None`
//! means that the JSON is invalid, or not of the expected form. `NaN` and the infinities count as valid numbers.
//!
//! Each step has to wait for the position at which the step before it ends. So the position advances in branches
//! wherever messages resemble each other, because the CPU can predict those and run ahead.

use std::borrow::Cow;
use std::hint::cold_path;

use serde::de::IgnoredAny;

use super::non_finite;

const ONE_IN_EACH_BYTE: u64 = u64::MAX / 255;
/// Names that are shorter than this are scanned byte by byte.
const SHORT_NAME_BYTES: usize = 16;
/// For each byte, whether it is a quote, a backslash or a control character.
static IS_SPECIAL: [bool; 256] = {
    let (mut table, mut byte) = ([false; 256], 0);
    while byte < table.len() {
        table[byte] = matches!(byte as u8, b'"' | b'\\' | ..b' ');
        byte += 1;
    }
    table
};

pub struct Scanner<'a> {
    json: &'a str,
    position: usize,
}

impl<'a> Scanner<'a> {
    /// Runs `read` on the JSON. Returns `None` unless `read` consumes all of it.
    #[inline]
    pub fn scan_all<T>(json: &'a str, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut scanner = Self { json, position: 0 };
        read(&mut scanner).filter(|_| scanner.peek().is_none())
    }

    /// Skips whitespace, and returns the next byte without consuming it.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.json.as_bytes().get(self.position)? {
                byte @ b'!'.. => return Some(byte),
                b' ' | b'\t' | b'\n' | b'\r' => self.position += 1,
                byte => return Some(byte),
            }
        }
    }

    #[inline(always)]
    fn next_byte(&self) -> Option<u8> {
        self.json.as_bytes().get(self.position).copied()
    }

    #[inline(always)]
    fn consume_byte(&mut self, byte: u8) -> bool {
        if self.next_byte() == Some(byte) {
            self.position += 1;
            return true;
        }
        cold_path();
        let found = self.peek() == Some(byte);
        self.position += usize::from(found);
        found
    }

    /// Walks an object. `each` is called with each member's name, and must consume the member's value.
    #[inline(always)]
    pub fn for_each_member(&mut self, mut each: impl FnMut(&mut Self, Cow<'a, str>) -> Option<()>) -> Option<()> {
        self.consume_byte(b'{').then_some(())?;
        if self.consume_byte(b'}') {
            return Some(());
        }
        loop {
            let name = self.name()?;
            self.consume_byte(b':').then_some(())?;
            each(self, name)?;
            if !self.consume_byte(b',') {
                return self.consume_byte(b'}').then_some(());
            }
        }
    }

    /// Reads an array, and returns the JSON of its items.
    pub fn items(&mut self) -> Option<Vec<&'a str>> {
        let mut items = Vec::new();
        self.consume_byte(b'[').then_some(())?;
        while !self.consume_byte(b']') {
            (items.is_empty() || self.consume_byte(b',')).then_some(())?;
            items.push(self.value()?);
        }
        Some(items)
    }

    /// Like [`Self::string`], but faster for the names of members, whose lengths repeat from message to message.
    #[inline(always)]
    fn name(&mut self) -> Option<Cow<'a, str>> {
        if let [b'"', rest @ ..] = self.json.as_bytes().get(self.position..)?
            && let Some(start) = rest.first_chunk::<SHORT_NAME_BYTES>()
            && let Some((length, b'"')) = start.iter().enumerate().find(|(_, byte)| IS_SPECIAL[usize::from(**byte)])
        {
            let start = self.position + 1;
            self.position = start + length + 1;
            return self.json.get(start..start + length).map(Cow::Borrowed);
        }
        self.string()
    }

    /// Reads with `read`, unless the value is null.
    #[inline(always)]
    pub fn optional<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<Option<T>> {
        if self.peek()? == b'n' { self.consume_keyword("null").map(|()| None) } else { read(self).map(Some) }
    }

    #[inline(always)]
    pub fn string(&mut self) -> Option<Cow<'a, str>> {
        self.peek().filter(|byte| *byte == b'"')?;
        let start = self.position + 1;
        match self.plain_string_end(start) {
            Some(end) => {
                self.position = end + 1;
                self.json.get(start..end).map(Cow::Borrowed)
            }
            None => self.parse_with_serde().map(Cow::Owned),
        }
    }

    /// Consumes a value of any type, and returns its JSON.
    #[inline(always)]
    pub fn value(&mut self) -> Option<&'a str> {
        let (first, start) = (self.peek()?, self.position);
        match first {
            b'"' if let Some(end) = self.plain_string_end(start + 1) => self.position = end + 1,
            b'-' | b'0'..=b'9' => self.number().or_else(|| self.value_with_non_finite(start))?,
            b'n' => self.consume_keyword("null")?,
            b't' => self.consume_keyword("true")?,
            b'f' => self.consume_keyword("false")?,
            b'"' => self.parse_with_serde::<IgnoredAny>().map(drop)?,
            _ => self.parse_with_serde::<IgnoredAny>().map(drop).or_else(|| self.value_with_non_finite(start))?,
        }
        self.json.get(start..self.position)
    }

    /// Tries the value at `start` again, after strict JSON has refused it.
    #[cold]
    fn value_with_non_finite(&mut self, start: usize) -> Option<()> {
        let rest = self.json.as_bytes().get(start..)?;
        // Any other number that has been refused is invalid.
        let may_be_valid = matches!(rest, [b'{' | b'[' | b'N' | b'I', ..] | [b'-', b'I', ..]);
        self.position = start + may_be_valid.then(|| non_finite::value_length(rest))??;
        Some(())
    }

    /// Returns the position of the closing quote, or `None` if a backslash or a control character comes first. It
    /// checks 8 bytes at a time.
    #[inline(always)]
    fn plain_string_end(&self, mut at: usize) -> Option<usize> {
        let bytes = self.json.as_bytes();
        while let Some(chunk) = bytes.get(at..)?.first_chunk() {
            let word = u64::from_le_bytes(*chunk);
            let below = |word: u64, limit: u8| word.wrapping_sub(ONE_IN_EACH_BYTE * u64::from(limit)) & !word;
            let is = |byte: u8| below(word ^ (ONE_IN_EACH_BYTE * u64::from(byte)), 1);
            let special = (is(b'"') | is(b'\\') | below(word, b' ')) & (ONE_IN_EACH_BYTE << 7);
            if special != 0 {
                at += special.trailing_zeros() as usize / 8;
                return (bytes.get(at) == Some(&b'"')).then_some(at);
            }
            at += 8;
        }
        at += bytes[at..].iter().position(|byte| IS_SPECIAL[usize::from(*byte)])?;
        (bytes[at] == b'"').then_some(at)
    }

    #[inline(always)]
    fn consume_keyword(&mut self, word: &str) -> Option<()> {
        self.json.as_bytes().get(self.position..)?.starts_with(word.as_bytes()).then(|| self.position += word.len())
    }

    #[inline(always)]
    fn number(&mut self) -> Option<()> {
        if self.next_byte() == Some(b'-') {
            // The hint keeps this a branch.
            cold_path();
            self.position += 1;
        }
        match self.next_byte()? {
            b'0' => self.position += 1,
            _ => self.digits()?,
        }
        if self.next_byte() == Some(b'.') {
            self.position += 1;
            self.digits()?;
        }
        if matches!(self.next_byte(), Some(b'e' | b'E')) {
            self.position += 1;
            self.skip_if(|byte| matches!(byte, b'+' | b'-'));
            self.digits()?;
        }
        Some(())
    }

    #[inline(always)]
    fn digits(&mut self) -> Option<()> {
        let start = self.position;
        while let Some(chunk) = self.json.as_bytes().get(self.position..)?.first_chunk() {
            let values = u64::from_le_bytes(*chunk) ^ (ONE_IN_EACH_BYTE * u64::from(b'0'));
            // Adding 118 sets the top bit of any byte whose value is above 9.
            let non_digits = (values.wrapping_add(ONE_IN_EACH_BYTE * 118) | values) & (ONE_IN_EACH_BYTE << 7);
            self.position += non_digits.trailing_zeros() as usize / 8;
            if non_digits != 0 {
                return (self.position > start).then_some(());
            }
        }
        while self.skip_if(|byte| byte.is_ascii_digit()) {}
        (self.position > start).then_some(())
    }

    #[inline(always)]
    fn skip_if(&mut self, is_wanted: impl Fn(u8) -> bool) -> bool {
        let found = self.next_byte().is_some_and(is_wanted);
        self.position += usize::from(found);
        found
    }

    #[inline(never)]
    fn parse_with_serde<T: serde::Deserialize<'a>>(&mut self) -> Option<T> {
        let mut values = serde_json::Deserializer::from_str(self.json.get(self.position..)?).into_iter();
        let value = values.next()?.ok()?;
        self.position += values.byte_offset();
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::super::object::JsonObject;
    use super::*;

    #[test]
    fn the_scanner_accepts_the_same_json_as_serde_json() {
        let sample = r#"{"a":-10.5e+3, "b\n":"é, long enough for two words\"","":[1,{"c":null}] ,"d":true,"e":1234567890123,"f":10}"#;
        let (alphabet, mut random) =
            (Vec::from_iter("\"\\{}[],: \t\u{1}é-+.eE01nu!#".chars()), StdRng::seed_from_u64(1));
        let mut valid = 0;
        for _ in 0..30_000 {
            let mut text = Vec::from_iter(sample.chars());
            for _ in 0..random.random_range(0..3) {
                let at = random.random_range(0..text.len());
                let new = random.random_bool(0.7).then(|| alphabet[random.random_range(0..alphabet.len())]);
                text.splice(at..at + random.random_range(0..2), new);
            }
            let text = String::from_iter(text);
            let (ours, theirs) =
                (Scanner::scan_all(&text, JsonObject::scan), serde_json::from_str::<JsonObject>(&text).ok());
            valid += usize::from(ours.is_some());
            assert_eq!(ours.map(|object| object.0), theirs.map(|object| object.0), "{text}");
        }
        assert!((10_000..25_000).contains(&valid), "{valid}");
    }
}
