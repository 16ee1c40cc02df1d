//! Java's date patterns, such as `yyyy-MM-dd HH:mm:ss`, with English names.

mod read;
mod write;

use chrono::NaiveDateTime;

use self::write::ZonedTime;
use super::Zone;
use super::syntax::quoted;
use crate::error::{Error, Result};

const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];

const WEEKDAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

/// Java has two classes for patterns, and Flink CDC uses both.
#[derive(Clone, Copy, PartialEq)]
enum Style {
    /// `SimpleDateFormat`. When parsing, a number may have fewer digits than its pattern has letters, and the date may
    /// be left out.
    Lenient,
    /// `DateTimeFormatter`: numbers have their full width, and `[…]` is optional.
    Strict,
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Literal(char),
    /// A letter, and how often it is repeated.
    Field(char, usize),
    OptionalStart,
    OptionalEnd,
}

pub struct DatePattern {
    style: Style,
    parts: Vec<Part>,
}

impl DatePattern {
    pub fn lenient(pattern: &str) -> Result<Self> {
        Self::new(pattern, Style::Lenient, "GyYuMLwdDEaHkKhmsSzZX")
    }

    pub fn strict(pattern: &str) -> Result<Self> {
        Self::new(pattern, Style::Strict, "GyYuQMLwdDEaHkKhmsSnzZXxV")
    }

    fn new(pattern: &str, style: Style, letters: &str) -> Result<Self> {
        let refuse = |cause: String| {
            Error::data(format!("the date pattern {} {cause}", quoted(pattern)))
                .help(format!("use the letters {letters}, and put other letters in single quotes"))
        };
        let (mut parts, mut is_quoted) = (Vec::new(), false);
        let mut characters = pattern.chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '\'' if characters.next_if_eq(&'\'').is_some() => parts.push(Part::Literal('\'')),
                '\'' => is_quoted = !is_quoted,
                _ if is_quoted => parts.push(Part::Literal(character)),
                '[' if style == Style::Strict => parts.push(Part::OptionalStart),
                ']' if style == Style::Strict => parts.push(Part::OptionalEnd),
                letter if letters.contains(letter) => {
                    let width = 1 + std::iter::from_fn(|| characters.next_if_eq(&letter)).count();
                    if width > 9 {
                        return Err(refuse(format!("repeats `{letter}` more than 9 times")));
                    }
                    parts.push(Part::Field(letter, width));
                }
                letter if letter.is_ascii_alphabetic() => return Err(refuse(format!("has the letter `{letter}`"))),
                _ => parts.push(Part::Literal(character)),
            }
        }
        if is_quoted { Err(refuse("has an unclosed quote".into())) } else { Ok(Self { style, parts }) }
    }

    /// Formats the instant `utc` as a local time in `zone`. Returns `None` if that time is outside the supported range
    /// of dates.
    pub fn format(&self, utc: NaiveDateTime, zone: Zone) -> Option<String> {
        ZonedTime::new(utc, zone)?.format(&self.parts, self.style)
    }

    pub fn has_zone(&self) -> bool {
        self.parts.iter().any(|part| matches!(part, Part::Field('z' | 'Z' | 'X' | 'x' | 'V', _)))
    }
}
