//! The functions that format and parse dates and times with Java's patterns.
//!
//! `DatePattern::lenient` follows Java's `SimpleDateFormat`, and `DatePattern::strict` follows `DateTimeFormatter`.

use chrono::NaiveDateTime;

use super::calendar::{EpochUnit, epoch_argument, epoch_to_instant};
use super::time_conversion::{MICROS_PER_DAY, date_time_from_micros, or_out_of_range, timestamp_datum, to_wall_clock};
use super::{Function, OnFailure, function};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::expression::call::{Call, ParsedArgument};
use crate::expression::date_pattern::DatePattern;
use crate::expression::syntax::quoted;
use crate::expression::term::{RowArguments, Term};
use crate::expression::{Zone, parse_zone};

pub const FUNCTIONS: &[Function] = &[
    function("DATE_FORMAT", 2..=3, date_format),
    function("DATE_FORMAT_TZ", 2..=3, date_format_tz),
    function("FROM_UNIXTIME", 1..=2, |call| {
        let arguments =
            vec![epoch_to_instant(call.integer(0)?, EpochUnit::SECONDS), call.text_or(1, DEFAULT_TIMESTAMP_PATTERN)?];
        format_timestamp(arguments, DatePattern::lenient, call.zone())
    }),
    function("TO_DATE", 1..=2, |call| to_date(call, OnFailure::Error)),
    function("TRY_TO_DATE", 1..=2, |call| to_date(call, OnFailure::Null)),
    function("TO_TIMESTAMP", 1..=2, |call| to_timestamp(call, OnFailure::Error)),
    function("TRY_TO_TIMESTAMP", 1..=2, |call| to_timestamp(call, OnFailure::Null)),
    function("TO_TIMESTAMP_LTZ", 1..=3, to_timestamp_ltz),
    function("UNIX_TIMESTAMP", 0..=2, unix_timestamp),
];

const DEFAULT_TIMESTAMP_PATTERN: &str = "yyyy-MM-dd HH:mm:ss";

type CompilePattern = fn(&str) -> Result<DatePattern>;

fn zone_named(name: &str) -> Result<Zone> {
    parse_zone(name).map_err(|cause| Error::data(cause).help("name a zone as `Europe/Paris`, or an offset as `+01:00`"))
}

/// Returns the pipeline's time zone if the pattern may contain a zone field. Otherwise returns `None`, because the text
/// of a wall-clock time then does not depend on any zone.
fn zone_for(pattern: &Term, call: &mut Call) -> Option<Zone> {
    match pattern.as_constant() {
        Some(Datum::Text(text)) if DatePattern::lenient(&text).is_ok_and(|parsed| !parsed.has_zone()) => None,
        _ => Some(call.zone()),
    }
}

/// A wall-clock time that occurs twice, when daylight saving time ends, gives the earlier of its two instants.
fn wall_clock_to_utc(wall: NaiveDateTime, zone: Zone) -> Result<NaiveDateTime> {
    Ok(or_out_of_range(zone.utc_candidates(wall))?[0])
}

/// Formats a timestamp. The arguments are the timestamp and a pattern.
fn format_timestamp(arguments: Vec<Term>, compile: CompilePattern, zone: Zone) -> Result<Term> {
    let (pattern, is_utc) = (ParsedArgument::new(&arguments[1], compile)?, arguments[0].data_type.is_instant());
    Ok(Term::by_row(arguments, DataType::String, move |row| format_row(row, &pattern, is_utc, zone)))
}

fn format_row(
    row: RowArguments,
    pattern: &ParsedArgument<DatePattern>,
    is_utc: bool,
    zone: Zone,
) -> Result<Datum<'static>> {
    let time = date_time_from_micros(row.integer(0))?;
    let utc = if is_utc { time } else { wall_clock_to_utc(time, zone)? };
    or_out_of_range(pattern.get(row.text(1))?.format(utc, zone)).map(Datum::text)
}

fn date_format(call: &mut Call) -> Result<Term> {
    let accepts = |data_type: &DataType| {
        data_type.has_date() || data_type.is_integer() || matches!(data_type, DataType::Time | DataType::String)
    };
    let (time, pattern) = (call.typed_argument(0, "a date or a time", DataType::Timestamp, accepts)?, call.text(1)?);
    // A number is a Unix timestamp, and the argument at index 2 gives its precision.
    if let Some(time) = epoch_argument(call, 2)? {
        return format_timestamp(vec![time, pattern], DatePattern::strict, Zone::UTC);
    }
    match &time.data_type {
        DataType::Date => format_timestamp(vec![to_wall_clock(time, call), pattern], DatePattern::strict, Zone::UTC),
        DataType::Time => {
            format_timestamp(vec![epoch_to_instant(time, EpochUnit::MILLIS), pattern], DatePattern::strict, Zone::UTC)
        }
        instant if instant.is_instant() => format_timestamp(vec![time, pattern], DatePattern::lenient, call.zone()),
        _ => {
            let zone = zone_for(&pattern, call).unwrap_or(Zone::UTC);
            format_timestamp(vec![to_wall_clock(time, call), pattern], DatePattern::lenient, zone)
        }
    }
}

fn date_format_tz(call: &mut Call) -> Result<Term> {
    let time = call.typed_argument(0, "a timestamp", DataType::Timestamp, DataType::is_timestamp)?;
    let pattern = if call.argument_count() == 3 { call.text(1)? } else { call.text_or(2, DEFAULT_TIMESTAMP_PATTERN)? };
    let arguments = vec![time, pattern, call.text(call.argument_count() - 1)?];
    let (pattern, zone) =
        (ParsedArgument::new(&arguments[1], DatePattern::strict)?, ParsedArgument::new(&arguments[2], zone_named)?);
    let is_utc = arguments[0].data_type.is_instant();
    Ok(Term::by_row(arguments, DataType::String, move |row| format_row(row, &pattern, is_utc, *zone.get(row.text(2))?)))
}

/// Parses a time. The arguments are a text and a pattern. Returns `None` if the text does not match.
fn parse_row(
    row: RowArguments,
    pattern: &ParsedArgument<DatePattern>,
) -> Result<Option<(NaiveDateTime, Option<Zone>)>> {
    Ok(pattern.get(row.text(1))?.parse(row.text(0)))
}

fn pattern_mismatch_error(row: RowArguments) -> Error {
    Error::data(format!("{} does not fit the pattern {}", quoted(row.text(0)), quoted(row.text(1))))
        .help("correct the pattern, or read the text with TRY_TO_DATE or TRY_TO_TIMESTAMP to get NULL")
}

fn to_date(call: &mut Call, on_failure: OnFailure) -> Result<Term> {
    // Flink CDC takes the date of an instant in UTC here, and not in the pipeline's time zone.
    if call.argument_count() == 1 && call.argument(0)?.data_type.is_timestamp() {
        return Ok(Term::by_row(call.arguments.clone(), DataType::Date, |row| {
            Ok(Datum::Integer(row.integer(0).div_euclid(MICROS_PER_DAY)))
        }));
    }
    let arguments = vec![call.text(0)?, call.text_or(1, "yyyy-MM-dd")?];
    let pattern = ParsedArgument::new(&arguments[1], DatePattern::strict)?;
    Ok(Term::by_row(arguments, DataType::Date, move |row| match parse_row(row, &pattern)? {
        Some((wall, _)) => Ok(Datum::Integer(wall.date().to_epoch_days().into())),
        None => on_failure.null_or_error(|| pattern_mismatch_error(row)),
    }))
}

fn to_timestamp(call: &mut Call, on_failure: OnFailure) -> Result<Term> {
    let arguments = vec![call.text(0)?, call.text_or(1, DEFAULT_TIMESTAMP_PATTERN)?];
    let (pattern, local) = (ParsedArgument::new(&arguments[1], DatePattern::lenient)?, zone_for(&arguments[1], call));
    Ok(Term::by_row(arguments, DataType::Timestamp, move |row| match (parse_row(row, &pattern)?, local) {
        (Some((wall, Some(named))), Some(local)) => {
            or_out_of_range(local.wall_clock(wall_clock_to_utc(wall, named)?)).map(timestamp_datum)
        }
        (Some((wall, _)), _) => Ok(timestamp_datum(wall)),
        (None, _) => on_failure.null_or_error(|| pattern_mismatch_error(row)),
    }))
}

fn to_timestamp_ltz(call: &mut Call) -> Result<Term> {
    if call.argument(0)?.data_type.is_number() && call.argument_count() <= 2 {
        let epoch =
            if call.argument_count() == 2 { EpochUnit::new(call.constant_integer(1)?)? } else { EpochUnit::MILLIS };
        return Ok(epoch_to_instant(call.integer(0)?, epoch));
    }
    let arguments = vec![call.text(0)?, call.text_or(1, "yyyy-MM-dd HH:mm:ss.SSS")?, call.text_or(2, "UTC")?];
    let (pattern, zone) =
        (ParsedArgument::new(&arguments[1], DatePattern::strict)?, ParsedArgument::new(&arguments[2], zone_named)?);
    Ok(Term::by_row(arguments, DataType::TimestampTz, move |row| {
        let (wall, named) = parse_row(row, &pattern)?.ok_or_else(|| pattern_mismatch_error(row))?;
        wall_clock_to_utc(wall, named.unwrap_or(*zone.get(row.text(2))?)).map(timestamp_datum)
    }))
}

fn unix_timestamp(call: &mut Call) -> Result<Term> {
    let seconds = |instant| {
        Term::by_row(vec![instant], DataType::BigInt, |row| Ok(Datum::Integer(row.integer(0).div_euclid(1_000_000))))
    };
    match &call.arguments[..] {
        [] => return super::clock::now(call).map(seconds),
        [time] if time.data_type.has_date() => return super::to_instant(time.clone(), call).map(seconds),
        _ => {}
    }
    let arguments = vec![call.text(0)?, call.text_or(1, DEFAULT_TIMESTAMP_PATTERN)?];
    let (pattern, local) = (ParsedArgument::new(&arguments[1], DatePattern::lenient)?, call.zone());
    Ok(Term::by_row(arguments, DataType::BigInt, move |row| {
        let (wall, zone) = parse_row(row, &pattern)?.ok_or_else(|| pattern_mismatch_error(row))?;
        let [_, last] = or_out_of_range(zone.unwrap_or(local).utc_candidates(wall))?;
        Ok(Datum::Integer(last.and_utc().timestamp()))
    }))
}
