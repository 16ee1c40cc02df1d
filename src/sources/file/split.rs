//! Splits a byte stream into messages. The bytes may arrive in chunks of any size.
//!
//! A message is normally one line, so that a broken message does not affect the others. Two kinds of message end at
//! their closing bracket instead: an object whose first line is a lone `{`, and each element of an array at the start
//! of the input. The indentation of such a message is removed.

use std::io;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

const BYTE_ORDER_MARK: [u8; 3] = [0xef, 0xbb, 0xbf];

/// Whether the next message is inside an array.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Context {
    /// An array may start here.
    Open,
    Array,
    #[default]
    Lines,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Between,
    /// After the `{` that starts a message, and before anything else on that line.
    Brace,
    Line,
    Value,
    String,
    Escape,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// The input ends between two messages.
    Clean,
    /// The input ends in a message that lacks only its line end.
    Whole,
    InMessage,
    InArray,
}

pub struct Splitter {
    pub context: Context,
    /// How many line ends have been read.
    pub lines: u64,
    /// The line on which the latest message starts.
    pub first_line: u64,
    longest: usize,
    message: Vec<u8>,
    state: State,
    depth: u64,
    follows_space: bool,
}

impl Splitter {
    pub fn new(context: Context, lines: u64, longest: usize) -> Self {
        let (first_line, message, state) = (lines + 1, Vec::new(), State::Between);
        Self { context, lines, first_line, longest, message, state, depth: 0, follows_space: false }
    }

    pub fn message(&self) -> &[u8] {
        self.message.trim_ascii_end()
    }

    /// Consumes bytes up to the end of the next message. Returns how many were consumed, and whether the message is
    /// complete.
    pub fn take(&mut self, bytes: &[u8]) -> io::Result<(usize, bool)> {
        if self.state != State::Between && self.message.len() > self.longest {
            return Err(self.fault(&format!("is longer than {} bytes, the `limit.message-size`", self.longest)));
        }
        for (at, &byte) in bytes.iter().enumerate() {
            if self.state == State::Between {
                self.start(byte);
            } else if self.state == State::Brace && byte == b'\n' {
                self.message.truncate(1);
                (self.state, self.depth) = (State::Value, 1);
            } else if self.state == State::Brace && byte.is_ascii_whitespace() {
                self.message.push(byte);
            } else if self.state == State::Brace {
                self.state = State::Line;
            }
            let end = match self.state {
                State::Line => {
                    let (taken, is_whole) = self.take_line(&bytes[at..]);
                    return Ok((at + taken, is_whole));
                }
                State::Between | State::Brace => None,
                State::Value if self.depth == 0 && matches!(byte, b',' | b']') => Some(at),
                State::Value | State::String | State::Escape => self.take_in_value(byte)?.then_some(at + 1),
            };
            if let Some(end) = end {
                self.state = State::Between;
                return Ok((end, true));
            }
            self.lines += u64::from(byte == b'\n');
        }
        Ok((bytes.len(), false))
    }

    fn start(&mut self, byte: u8) {
        match (self.context, byte) {
            _ if byte.is_ascii_whitespace() || BYTE_ORDER_MARK.contains(&byte) => return,
            (Context::Array, b',') => return,
            (Context::Array, b']') => return self.context = Context::Open,
            (Context::Open, b'[') => return self.context = Context::Array,
            (Context::Array, _) => self.state = State::Value,
            (_, b'{') => (self.context, self.state) = (Context::Lines, State::Brace),
            _ => (self.context, self.state) = (Context::Lines, State::Line),
        }
        self.first_line = self.lines + 1;
        self.message.clear();
        self.message.extend((self.state == State::Brace).then_some(byte));
    }

    fn take_line(&mut self, bytes: &[u8]) -> (usize, bool) {
        let end = memchr::memchr(b'\n', bytes);
        self.message.extend_from_slice(&bytes[..end.unwrap_or(bytes.len())]);
        let Some(end) = end else { return (bytes.len(), false) };
        (self.state, self.lines) = (State::Between, self.lines + 1);
        (end + 1, true)
    }

    /// Returns whether the byte closes the message. An error in the brackets or quotes stops the reading, because the
    /// rest of the broken message could be mistaken for the next message.
    fn take_in_value(&mut self, byte: u8) -> io::Result<bool> {
        let (last, is_outside) = (self.message.last().copied().unwrap_or(b','), self.state == State::Value);
        match (self.state, byte) {
            (State::String | State::Escape, b'\n') => return Err(self.fault("has a quote that is not closed")),
            (State::String, b'\\') => self.state = State::Escape,
            (State::String, b'"') => self.state = State::Value,
            (State::String | State::Escape, _) | (_, b'"') => self.state = State::String,
            (_, b'{') if !b"[,:".contains(&last) => return Err(self.fault("lacks a comma or a closing bracket")),
            (_, b'{' | b'[') => self.depth += 1,
            (_, b'}' | b']') => self.depth = self.depth.saturating_sub(1),
            _ if byte.is_ascii_whitespace() => {
                self.follows_space = true;
                return Ok(false);
            }
            _ => {}
        }
        // `1 2` must not become `12`.
        if std::mem::take(&mut self.follows_space)
            && ![last, byte].iter().any(|neighbour| b"{}[],:".contains(neighbour))
        {
            self.message.push(b' ');
        }
        self.message.push(byte);
        Ok(is_outside && self.depth == 0 && matches!(byte, b'}' | b']'))
    }

    fn fault(&self, what: &str) -> io::Error {
        let message = format!("the message that starts on line {} {what} (line {})", self.first_line, self.lines + 1);
        io::Error::new(io::ErrorKind::InvalidData, message)
    }

    /// Must be called at the end of the available input, even if more input may arrive later.
    pub fn end(&mut self) -> Ending {
        let is_cut_short = |line| serde_json::from_slice::<IgnoredAny>(line).is_err_and(|error| error.is_eof());
        match self.state {
            State::Between if self.context == Context::Array => Ending::InArray,
            State::Between => Ending::Clean,
            State::Line if !is_cut_short(&self.message) => {
                self.state = State::Between;
                Ending::Whole
            }
            _ => Ending::InMessage,
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn split_in_pieces(input: &[u8], piece: usize) -> Result<(Vec<String>, Ending), String> {
        let (mut splitter, mut rest, mut messages) = (Splitter::new(Context::Open, 0, usize::MAX), input, Vec::new());
        while !rest.is_empty() {
            let (taken, is_whole) = splitter.take(&rest[..piece.min(rest.len())]).map_err(|error| error.to_string())?;
            rest = &rest[taken..];
            if is_whole {
                messages.push(format!("{}:{}", splitter.first_line, String::from_utf8_lossy(splitter.message())));
            }
        }
        assert_eq!(splitter.lines as usize, memchr::memchr_iter(b'\n', input).count());
        Ok((messages, splitter.end()))
    }

    fn split(input: &str) -> String {
        split_in_pieces(input.as_bytes(), 3)
            .map_or_else(|error| error, |(all, end)| format!("{} {end:?}", all.join(" ")))
    }

    #[test]
    fn a_broken_line_does_not_affect_other_lines() {
        assert_eq!(split("\u{feff}{ \"a\": 1,\r\n\n[1]\n{}\n{}"), "1:{ \"a\": 1, 3:[1] 4:{} Whole");
        assert_eq!(split("{}\n{\"a\""), "1:{} InMessage");
    }

    #[test]
    fn indented_objects_and_the_elements_of_an_array_end_at_their_brackets() {
        let object = "{\r\n  \"a\" : [ {\n } ],\n  \"b\": \"} \\\" ]\"\n}";
        let compact = r#"{"a":[{}],"b":"} \" ]"}"#;
        assert_eq!(split(&format!("{object}\n{{}}\n{object}")), format!("1:{compact} 6:{{}} 7:{compact} Clean"));
        assert_eq!(
            split(&format!("[{object}, 1 2, [3], \",\"]\n[]")),
            format!("1:{compact} 5:1 2 5:[3] 5:\",\" Clean")
        );
        assert_eq!([split("[{},"), split("[{},{"), split("{\n")], ["1:{} InArray", "1:{} InMessage", " InMessage"]);
    }

    #[test]
    fn a_message_whose_end_cannot_be_found_stops_the_reading() {
        assert!(split("{}\n{\n\"a\": 1\n{\n}").contains("line 2 lacks a comma or a closing bracket (line 4)"));
        assert!(split("[{\"a\": \"b},\n{}]").contains("line 1 has a quote that is not closed"));
    }

    #[test]
    fn any_bytes_give_the_same_messages_in_any_pieces() {
        let (mut random, alphabet) = (StdRng::seed_from_u64(1), b"{{}}[]\"\\,: \n\n1\xef");
        for _ in 0..5000 {
            let input = Vec::from_iter((0..12).map(|_| alphabet[random.random_range(0..alphabet.len())]));
            assert_eq!(split_in_pieces(&input, 1), split_in_pieces(&input, 99), "{}", input.escape_ascii());
        }
    }
}
