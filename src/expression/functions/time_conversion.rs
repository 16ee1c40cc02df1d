//! Conversions between dates, wall-clock times (timestamps without a zone), instants and their ISO 8601 text.

use chrono::{DateTime, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime};

use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::expression::Zone;
use crate::expression::call::Call;
use crate::expression::syntax::quoted;
use crate::expression::term::Term;
use crate::expression::zone::parse_offset;

pub const MICROS_PER_DAY: i64 = 86_400_000_000;

pub fn or_out_of_range<T>(time: Option<T>) -> Result<T> {
    time.ok_or_else(|| Error::data("the date or time is outside the supported range"))
}

pub fn date_time_from_micros(micros: i64) -> Result<NaiveDateTime> {
    or_out_of_range(DateTime::from_timestamp_micros(micros).map(|time| time.naive_utc()))
}

pub fn timestamp_datum(time: NaiveDateTime) -> Datum<'static> {
    Datum::Integer(time.and_utc().timestamp_micros())
}

/// Converts a text, a date or a timestamp to a wall-clock time. An instant is converted to the pipeline's time zone.
pub fn to_wall_clock(term: Term, call: &mut Call) -> Term {
    let (to, size) = (DataType::Timestamp, term.size);
    match &term.data_type {
        DataType::Timestamp => term,
        DataType::Date => Term::by_row(vec![term], to, |row| {
            or_out_of_range(row.integer(0).checked_mul(MICROS_PER_DAY)).map(Datum::Integer)
        }),
        DataType::String => {
            // `call.zone()` also notes that the result depends on the pipeline's time zone. A constant without an
            // offset does not, so it avoids that call.
            let is_local =
                matches!(term.as_constant(), Some(Datum::Text(text)) if matches!(parse_iso_timestamp(&text), Ok((_, None))));
            let zone = if is_local { Zone::UTC } else { call.zone() };
            Term::by_row(vec![term], to, move |row| match parse_iso_timestamp(row.text(0))? {
                (wall, None) => Ok(timestamp_datum(wall)),
                (wall, Some(offset)) => {
                    or_out_of_range(wall.checked_sub_offset(offset).and_then(|utc| zone.wall_clock(utc))).map(timestamp_datum)
                }
            })
        }
        from if from.is_instant() => {
            let zone = call.zone();
            Term::by_row(vec![term], to, move |row| {
                or_out_of_range(zone.wall_clock(date_time_from_micros(row.integer(0))?)).map(timestamp_datum)
            })
        }
        _ => Term::by_row(vec![term], to, |row| Ok(Datum::Integer(row.integer(0)))),
    }
    .with_size(size)
}

/// Converts a text, a date or a timestamp to an instant. A wall-clock time is interpreted in the pipeline's time zone.
pub fn to_instant(term: Term, call: &mut Call) -> Result<Term> {
    let to = DataType::TimestampTz;
    if term.data_type == to {
        return Ok(term);
    } else if term.data_type.is_instant() {
        return Ok(Term::by_row(vec![term], to, |row| Ok(Datum::Integer(row.integer(0)))));
    } else if let Some(Datum::Text(text)) = term.as_constant()
        && let (wall, Some(offset)) = parse_iso_timestamp(&text)?
    {
        return Term::constant(&timestamp_datum(or_out_of_range(wall.checked_sub_offset(offset))?), to);
    }
    let zone = call.zone();
    let in_zone = move |wall| Ok(timestamp_datum(or_out_of_range(zone.utc_candidates(wall))?[0]));
    Ok(match term.data_type {
        // Text with an offset must not become a wall-clock time first, because one hour of those repeats each autumn.
        DataType::String => Term::by_row(vec![term], to, move |row| match parse_iso_timestamp(row.text(0))? {
            (wall, Some(offset)) => or_out_of_range(wall.checked_sub_offset(offset)).map(timestamp_datum),
            (wall, None) => in_zone(wall),
        }),
        _ => {
            let wall = to_wall_clock(term, call);
            Term::by_row(vec![wall], to, move |row| in_zone(date_time_from_micros(row.integer(0))?))
        }
    })
}

pub fn to_date(term: Term, call: &mut Call) -> Term {
    if term.data_type == DataType::Date {
        return term;
    }
    let wall = to_wall_clock(term, call);
    Term::by_row(vec![wall], DataType::Date, |row| Ok(Datum::Integer(row.integer(0).div_euclid(MICROS_PER_DAY))))
}

/// Parses a date, optionally followed by `T` or a space and a time, optionally followed by an offset.
pub fn parse_iso_timestamp(text: &str) -> Result<(NaiveDateTime, Option<FixedOffset>)> {
    let read = || {
        let (date, rest) = text.split_once(['T', ' ']).unwrap_or((text, "00:00"));
        // Java writes the name of a zone after its offset.
        let rest =
            rest.strip_suffix(']').and_then(|bracketed| bracketed.split_once('[')).map_or(rest, |(before, _)| before);
        let (time, offset) = match rest.split_at(rest.find(['Z', '+', '-']).unwrap_or(rest.len())) {
            (time, "") => (time, None),
            (time, "Z") => (time, FixedOffset::east_opt(0)),
            (time, offset) => (time, Some(parse_offset(offset)?)),
        };
        Some((date.parse::<NaiveDate>().ok()?.and_time(time.parse::<NaiveTime>().ok()?), offset))
    };
    read().ok_or_else(|| {
        Error::data(format!("{} is not a valid time such as 2024-12-31T23:59:59", quoted(text)))
            .help("TO_TIMESTAMP and TO_DATE take a pattern for other forms")
    })
}
