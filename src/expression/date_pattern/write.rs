//! Formats a date and time according to a pattern.

use std::fmt::Write;

use chrono::{Datelike, Days, NaiveDate, NaiveDateTime, Timelike};

use super::{MONTHS, Part, Style, WEEKDAYS};
use crate::expression::Zone;

/// An instant, together with its wall-clock time in a zone.
pub(super) struct ZonedTime {
    utc: NaiveDateTime,
    zone: Zone,
    wall: NaiveDateTime,
}

impl ZonedTime {
    /// Returns `None` if the wall-clock time is outside the supported range of dates.
    pub fn new(utc: NaiveDateTime, zone: Zone) -> Option<Self> {
        Some(Self { utc, zone, wall: zone.wall_clock(utc)? })
    }

    pub fn format(&self, parts: &[Part], style: Style) -> Option<String> {
        let Self { utc, zone, wall } = *self;
        let mut text = String::with_capacity(32);
        for part in parts {
            match *part {
                Part::Literal(character) => text.push(character),
                Part::Field('G', _) => text.push_str(if wall.year() > 0 { "AD" } else { "BC" }),
                Part::Field('a', _) => text.push_str(if wall.hour() < 12 { "AM" } else { "PM" }),
                Part::Field('M' | 'L', width @ 3..) => {
                    text.push_str(name_for_width(MONTHS[wall.month0() as usize], width))
                }
                Part::Field('E', width) => text.push_str(name_for_width(WEEKDAYS[wall.weekday() as usize], width)),
                Part::Field('V', _) => text.push_str(&zone.to_string()),
                Part::Field('z', _) => text.push_str(&zone.abbreviation_at(utc)),
                Part::Field(letter @ ('Z' | 'X' | 'x'), width) => {
                    text.push_str(&offset_text(zone.offset_at(utc).local_minus_utc(), letter, width))
                }
                Part::Field(letter, width) => {
                    write!(text, "{:0width$}", self.numeric_field(letter, width, style)?).ok()?
                }
                Part::OptionalStart | Part::OptionalEnd => {}
            }
        }
        Some(text)
    }

    /// The value of the numeric field that `letter` stands for.
    fn numeric_field(&self, letter: char, width: usize, style: Style) -> Option<i64> {
        let wall = self.wall;
        let year = |year: i32| Some(if width == 2 { year.rem_euclid(100) } else { year }.into());
        let number = match (letter, style) {
            ('y', _) => return year(wall.year_ce().1 as i32),
            ('Y', _) => return year(end_of_week(wall.date())?.year()),
            ('u', Style::Strict) => return year(wall.year()),
            ('u', Style::Lenient) => wall.weekday().number_from_monday(),
            ('Q', _) => wall.quarter(),
            ('M' | 'L', _) => wall.month(),
            ('w', _) => end_of_week(wall.date())?.ordinal0() / 7 + 1,
            ('d', _) => wall.day(),
            ('D', _) => wall.ordinal(),
            ('H', _) => wall.hour(),
            ('k', _) => (wall.hour() + 23) % 24 + 1,
            ('K', _) => wall.hour() % 12,
            ('h', _) => wall.hour12().1,
            ('m', _) => wall.minute(),
            ('s', _) => wall.second(),
            ('S', _) => wall.nanosecond() / 10u32.pow(9 - width as u32),
            _ => wall.nanosecond(),
        };
        Some(number.into())
    }
}

/// Weeks run from Sunday to Saturday, and a week belongs to the year of its Saturday.
fn end_of_week(date: NaiveDate) -> Option<NaiveDate> {
    date.checked_add_days(Days::new((6 - date.weekday().num_days_from_sunday()).into()))
}

fn name_for_width(full: &str, width: usize) -> &str {
    if width < 4 { &full[..3] } else { full }
}

fn offset_text(seconds: i32, letter: char, width: usize) -> String {
    let (sign, hours, minutes) = (if seconds < 0 { '-' } else { '+' }, seconds.abs() / 3600, seconds.abs() / 60 % 60);
    match (letter, width) {
        ('X', _) if seconds == 0 => "Z".into(),
        ('X' | 'x', 1) if minutes == 0 => format!("{sign}{hours:02}"),
        ('X' | 'x', 3) | (_, 5) => format!("{sign}{hours:02}:{minutes:02}"),
        _ => format!("{sign}{hours:02}{minutes:02}"),
    }
}
