//! Parses a date and time according to a pattern.
//!
//! The pattern letters are Java's. The style `Lenient` follows `SimpleDateFormat`, and `Strict` follows
//! `DateTimeFormatter`.

use chrono::{NaiveDate, NaiveDateTime};

use super::{DatePattern, MONTHS, Part, Style, WEEKDAYS};
use crate::expression::{Zone, parse_zone};

/// The fields that have been read so far, and the text that is left.
#[derive(Clone, Copy, Default)]
struct ParsedFields<'a> {
    rest: &'a str,
    year: Option<i64>,
    month: Option<i64>,
    day: Option<i64>,
    day_of_year: Option<i64>,
    hour: i64,
    is_hour_of_half_day: bool,
    is_afternoon: bool,
    minute: i64,
    second: i64,
    nanos: i64,
    zone: Option<Zone>,
}

impl DatePattern {
    /// Parses `text` into a wall-clock time, and a zone if the text names one.
    pub fn parse(&self, text: &str) -> Option<(NaiveDateTime, Option<Zone>)> {
        // After a mismatch this is `None` until the end of the optional section, which restores the earlier state.
        let mut fields = Some(ParsedFields { rest: text, ..ParsedFields::default() });
        let mut before_sections = Vec::new();
        for (nth, part) in self.parts.iter().enumerate() {
            fields = match *part {
                Part::OptionalStart => {
                    before_sections.push(fields);
                    fields
                }
                Part::OptionalEnd => fields.or(before_sections.pop().flatten()),
                Part::Literal(wanted) => {
                    fields.and_then(|fields| Some(ParsedFields { rest: fields.rest.strip_prefix(wanted)?, ..fields }))
                }
                Part::Field(letter, width) => fields.and_then(|mut fields| {
                    let precedes_number =
                        matches!(self.parts.get(nth + 1), Some(&Part::Field(next, width)) if is_numeric_field(next, width));
                    fields.parse_field(letter, width, precedes_number, self.style).map(|()| fields)
                }),
            };
        }
        let fields = fields?;
        let has_date =
            fields.year.is_some() && (fields.day_of_year.is_some() || fields.month.and(fields.day).is_some());
        let is_whole = fields.rest.trim_end().is_empty() && (has_date || self.style == Style::Lenient);
        Some((fields.into_date_time().filter(|_| is_whole)?, fields.zone))
    }
}

fn is_numeric_field(letter: char, width: usize) -> bool {
    if matches!(letter, 'M' | 'L') { width < 3 } else { !"GEazZXxV".contains(letter) }
}

impl ParsedFields<'_> {
    fn parse_field(&mut self, letter: char, width: usize, precedes_number: bool, style: Style) -> Option<()> {
        if style == Style::Lenient {
            self.rest = self.rest.trim_start_matches([' ', '\t']);
        }
        match letter {
            _ if is_numeric_field(letter, width) => self.parse_number(letter, width, precedes_number, style)?,
            'M' | 'L' => self.month = Some(self.parse_name(&MONTHS)? as i64 + 1),
            'E' => drop(self.parse_name(&WEEKDAYS)?),
            'G' => drop(self.parse_name(&["AD"])?),
            'a' => self.is_afternoon = self.parse_name(&["AM", "PM"])? == 1,
            _ => {
                let is_part = |byte: &u8| byte.is_ascii_alphanumeric() || b"+-:/_".contains(byte);
                let longest = self.rest.bytes().take(40).take_while(is_part).count();
                let zone = |length| Some((parse_zone(&self.rest[..length]).ok()?, &self.rest[length..]));
                let (zone, rest) = (1..=longest).rev().find_map(zone)?;
                (self.zone, self.rest) = (Some(zone), rest);
            }
        }
        Some(())
    }

    /// Reads one of `names`, in full or by its first three letters, and returns its index.
    fn parse_name(&mut self, names: &[&str]) -> Option<usize> {
        let spellings =
            names.iter().enumerate().flat_map(|(nth, name)| [(nth, *name), (nth, &name[..name.len().min(3)])]);
        let is_next = |(_, name): &(usize, &str)| {
            self.rest.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name))
        };
        let (nth, name) = spellings.into_iter().find(is_next)?;
        self.rest = &self.rest[name.len()..];
        Some(nth)
    }

    fn parse_number(&mut self, letter: char, width: usize, precedes_number: bool, style: Style) -> Option<()> {
        let is_strict = style == Style::Strict;
        let max_digits = if precedes_number || (is_strict && (width > 1 || letter == 'S')) { width } else { 9 };
        let length = self.rest.bytes().take(max_digits).take_while(u8::is_ascii_digit).count();
        let (digits, rest) = self.rest.split_at(length);
        let number: i64 = digits.parse().ok().filter(|_| !is_strict || length >= width)?;
        self.rest = rest;
        match letter {
            // In a lenient pattern, `u` is the day of the week, which the date does not need. Otherwise it is the year.
            'u' if !is_strict => {}
            // A year of two digits is from 2000 to 2099 in a strict pattern, and from 1950 to 2049 in a lenient one.
            'y' | 'u' if width <= 2 && length == 2 => {
                self.year = Some(number + if is_strict || number < 50 { 2000 } else { 1900 })
            }
            'y' | 'u' => self.year = Some(number),
            'M' | 'L' => self.month = Some(number),
            'd' => self.day = Some(number),
            'D' => self.day_of_year = Some(number),
            'H' => self.hour = number,
            'k' => self.hour = if number == 24 { 0 } else { number },
            'K' | 'h' => (self.hour, self.is_hour_of_half_day) = (if number == 12 { 0 } else { number }, true),
            'm' => self.minute = number,
            's' => self.second = number,
            'S' => self.nanos = number * 10i64.pow(9 - length as u32),
            'n' => self.nanos = number,
            'Q' => {}
            _ => return None,
        }
        Some(())
    }

    /// Combines the fields into a date and time. Returns `None` if a field is out of range, as in February 30.
    fn into_date_time(self) -> Option<NaiveDateTime> {
        let (year, part) = (self.year.unwrap_or(1970).try_into().ok()?, |number: i64| u32::try_from(number).ok());
        let date = match self.day_of_year {
            Some(day) => NaiveDate::from_yo_opt(year, part(day)?)?,
            None => NaiveDate::from_ymd_opt(year, part(self.month.unwrap_or(1))?, part(self.day.unwrap_or(1))?)?,
        };
        let hour = self.hour + if self.is_hour_of_half_day && self.is_afternoon { 12 } else { 0 };
        date.and_hms_nano_opt(part(hour)?, part(self.minute)?, part(self.second)?, part(self.nanos)?)
    }
}
