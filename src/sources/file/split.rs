//! Splits a byte stream into messages. The bytes may arrive in chunks of any size.
//!
//! A message is normally one line, so that a broken message does not affect the others. Two kinds of message end at
//! their closing bracket instead: an object whose first line is a lone `{`, and each element of an array at the start
//! of the input. The indentation of such a message is removed.

use std::io;

use serde::{Deserialize, Serialize};

use crate::sources::formats::is_cut_short;

const BYTE_ORDER_MARK: [u8; 3] = [0xef, 0xbb, 0xbf];

/// Whether the next message is inside an array.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ArrayContext {
    /// An array may start here.
    Open,
    Array,
    #[default]
    Lines,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    BetweenMessages,
    /// After the `{` that starts a message, and before anything else on that line.
    AfterOpeningBrace,
    InLine,
    InValue,
    InString,
    AfterBackslash,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputEnd {
    /// The input ends between two messages.
    Clean,
    /// A message is complete. At the end of the input, it may lack its line end.
    Whole,
    InMessage,
    InArray,
}

pub struct Splitter {
    pub context: ArrayContext,
    /// How many line ends have been read.
    pub lines: u64,
    /// The line on which the latest message starts.
    pub first_line: u64,
    max_message_bytes: usize,
    message: Vec<u8>,
    state: State,
    depth: u64,
    follows_space: bool,
}

impl Splitter {
    pub fn new(context: ArrayContext, lines: u64, max_message_bytes: usize) -> Self {
        let (first_line, message, state) = (lines + 1, Vec::new(), State::BetweenMessages);
        Self { context, lines, first_line, max_message_bytes, message, state, depth: 0, follows_space: false }
    }

    pub fn message(&self) -> &[u8] {
        self.message.trim_ascii_end()
    }

    /// Consumes bytes up to the end of the next message. Returns how many were consumed, and whether the message is
    /// complete.
    pub fn consume(&mut self, bytes: &[u8]) -> io::Result<(usize, bool)> {
        if self.state != State::BetweenMessages && self.message.len() > self.max_message_bytes {
            return Err(self
                .message_error(&format!("is longer than {} bytes, the `limit.message-size`", self.max_message_bytes)));
        }
        for (at, &byte) in bytes.iter().enumerate() {
            if self.state == State::BetweenMessages {
                self.start_message(byte);
            } else if self.state == State::AfterOpeningBrace && byte == b'\n' {
                self.message.truncate(1);
                (self.state, self.depth) = (State::InValue, 1);
            } else if self.state == State::AfterOpeningBrace && byte.is_ascii_whitespace() {
                self.message.push(byte);
            } else if self.state == State::AfterOpeningBrace {
                self.state = State::InLine;
            }
            let end = match self.state {
                State::InLine => {
                    let (taken, is_whole) = self.consume_line(&bytes[at..]);
                    return Ok((at + taken, is_whole));
                }
                State::BetweenMessages | State::AfterOpeningBrace => None,
                State::InValue if self.depth == 0 && matches!(byte, b',' | b']') => Some(at),
                State::InValue | State::InString | State::AfterBackslash => {
                    self.consume_value_byte(byte)?.then_some(at + 1)
                }
            };
            if let Some(end) = end {
                self.state = State::BetweenMessages;
                return Ok((end, true));
            }
            self.lines += u64::from(byte == b'\n');
        }
        Ok((bytes.len(), false))
    }

    fn start_message(&mut self, byte: u8) {
        match (self.context, byte) {
            _ if byte.is_ascii_whitespace() || BYTE_ORDER_MARK.contains(&byte) => return,
            (ArrayContext::Array, b',') => return,
            (ArrayContext::Array, b']') => return self.context = ArrayContext::Open,
            (ArrayContext::Open, b'[') => return self.context = ArrayContext::Array,
            (ArrayContext::Array, _) => self.state = State::InValue,
            (_, b'{') => (self.context, self.state) = (ArrayContext::Lines, State::AfterOpeningBrace),
            _ => (self.context, self.state) = (ArrayContext::Lines, State::InLine),
        }
        self.first_line = self.lines + 1;
        self.message.clear();
        self.message.extend((self.state == State::AfterOpeningBrace).then_some(byte));
    }

    fn consume_line(&mut self, bytes: &[u8]) -> (usize, bool) {
        let end = memchr::memchr(b'\n', bytes);
        self.message.extend_from_slice(&bytes[..end.unwrap_or(bytes.len())]);
        let Some(end) = end else { return (bytes.len(), false) };
        (self.state, self.lines) = (State::BetweenMessages, self.lines + 1);
        (end + 1, true)
    }

    /// Returns whether the byte closes the message. An error in the brackets or quotes stops the reading, because the
    /// rest of the broken message could be mistaken for the next message.
    fn consume_value_byte(&mut self, byte: u8) -> io::Result<bool> {
        let (last, is_outside) = (self.message.last().copied().unwrap_or(b','), self.state == State::InValue);
        match (self.state, byte) {
            (State::InString | State::AfterBackslash, b'\n') => {
                return Err(self.message_error("has a quote that is not closed"));
            }
            (State::InString, b'\\') => self.state = State::AfterBackslash,
            (State::InString, b'"') => self.state = State::InValue,
            (State::InString | State::AfterBackslash, _) | (_, b'"') => self.state = State::InString,
            (_, b'{') if !b"[,:".contains(&last) => {
                return Err(self.message_error("lacks a comma or a closing bracket"));
            }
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

    fn message_error(&self, what: &str) -> io::Error {
        let message = format!("the message that starts on line {} {what} (line {})", self.first_line, self.lines + 1);
        io::Error::new(io::ErrorKind::InvalidData, message)
    }

    /// Must be called at the end of the available input, even if more input may arrive later.
    pub fn end_of_input(&mut self) -> InputEnd {
        match self.state {
            State::BetweenMessages if self.context == ArrayContext::Array => InputEnd::InArray,
            State::BetweenMessages => InputEnd::Clean,
            State::InLine if !is_cut_short(&self.message) => {
                self.state = State::BetweenMessages;
                InputEnd::Whole
            }
            _ => InputEnd::InMessage,
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn split_in_pieces(input: &[u8], piece: usize) -> Result<(Vec<String>, InputEnd), String> {
        let (mut splitter, mut rest, mut messages) =
            (Splitter::new(ArrayContext::Open, 0, usize::MAX), input, Vec::new());
        while !rest.is_empty() {
            let (taken, is_whole) =
                splitter.consume(&rest[..piece.min(rest.len())]).map_err(|error| error.to_string())?;
            rest = &rest[taken..];
            if is_whole {
                messages.push(format!("{}:{}", splitter.first_line, String::from_utf8_lossy(splitter.message())));
            }
        }
        assert_eq!(splitter.lines as usize, memchr::memchr_iter(b'\n', input).count());
        Ok((messages, splitter.end_of_input()))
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
