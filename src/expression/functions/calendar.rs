//! The SQL functions that extract a field from a date or time, add an interval to it, or subtract two of them.

use chrono::{Datelike, NaiveDate, NaiveDateTime, TimeDelta, Timelike};

use super::arithmetic::overflow_error;
use super::intervals::add_months;
use super::time_conversion::{
    date_time_from_micros, or_out_of_range, timestamp_datum, to_date, to_instant, to_wall_clock,
};
use super::{Function, function};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::expression::call::Call;
use crate::expression::term::Term;

pub const FUNCTIONS: &[Function] = &[
    function("YEAR", 1..=2, |call| extract_field(call, |time| time.year().into())),
    function("QUARTER", 1..=2, |call| extract_field(call, |time| time.quarter().into())),
    function("MONTH", 1..=2, |call| extract_field(call, |time| time.month().into())),
    function("WEEK", 1..=2, |call| extract_field(call, |time| time.iso_week().week().into())),
    function("DAY", 1..=2, |call| extract_field(call, |time| time.day().into())),
    function("DAYOFMONTH", 1..=2, |call| extract_field(call, |time| time.day().into())),
    function("DAYOFYEAR", 1..=2, |call| extract_field(call, |time| time.ordinal().into())),
    function("DAYOFWEEK", 1..=2, |call| extract_field(call, |time| time.weekday().number_from_sunday().into())),
    function("HOUR", 1..=2, |call| extract_time_field(call, |time| time.hour().into())),
    function("MINUTE", 1..=2, |call| extract_time_field(call, |time| time.minute().into())),
    function("SECOND", 1..=2, |call| extract_time_field(call, |time| time.second().into())),
    function("DATE_ADD", 2..=2, date_add),
    function("TIMESTAMPADD", 3..=3, timestamp_add),
    function("TIMESTAMPDIFF", 3..=3, timestamp_diff),
    function("TIMESTAMP_DIFF", 3..=3, timestamp_diff),
];

/// The unit of a Unix timestamp: seconds, milliseconds, microseconds or nanoseconds.
#[derive(Clone, Copy)]
pub struct EpochUnit {
    per_second: i128,
}

impl EpochUnit {
    pub const SECONDS: Self = Self { per_second: 1 };
    pub const MILLIS: Self = Self { per_second: 1000 };

    pub fn new(precision: i64) -> Result<Self> {
        match precision {
            0 | 3 | 6 | 9 => Ok(Self { per_second: 10i128.pow(precision as u32) }),
            _ => Err(Error::usage(format!("there is no precision {precision}"))
                .help("use 0 for seconds, 3 for milliseconds, 6 for microseconds or 9 for nanoseconds")),
        }
    }
}

pub fn epoch_to_instant(number: Term, unit: EpochUnit) -> Term {
    Term::by_row(vec![number], DataType::TimestampTz, move |row| {
        let micros = (i128::from(row.integer(0)) * 1_000_000).div_euclid(unit.per_second);
        date_time_from_micros(or_out_of_range(micros.try_into().ok())?).map(timestamp_datum)
    })
}

/// Converts the call's first argument from a Unix timestamp to an instant. The argument at index `nth` gives the
/// precision, and the default is seconds. Returns `None` if the call has no precision and its first argument is not a
/// number.
pub fn epoch_argument(call: &Call, nth: usize) -> Result<Option<Term>> {
    if nth >= call.argument_count() && !call.argument(0)?.data_type.is_number() {
        return Ok(None);
    }
    let unit =
        if nth < call.argument_count() { EpochUnit::new(call.constant_integer(nth)?)? } else { EpochUnit::SECONDS };
    Ok(Some(epoch_to_instant(call.integer(0)?, unit)))
}

fn date_time_argument(call: &Call, nth: usize) -> Result<Term> {
    call.typed_argument(nth, "a date or a timestamp", DataType::Timestamp, |data_type| {
        data_type.has_date() || *data_type == DataType::String
    })
}

fn extract_field(call: &mut Call, pick: fn(NaiveDateTime) -> i64) -> Result<Term> {
    // A Unix timestamp is read in UTC, and not in the pipeline's time zone.
    let time = match epoch_argument(call, 1)? {
        Some(utc) => utc,
        None => to_wall_clock(date_time_argument(call, 0)?, call),
    };
    Ok(Term::by_row(vec![time], DataType::Int, move |row| {
        Ok(Datum::Integer(pick(date_time_from_micros(row.integer(0))?)))
    }))
}

fn extract_time_field(call: &mut Call, pick: fn(NaiveDateTime) -> i64) -> Result<Term> {
    match &call.arguments[..] {
        [time] if time.data_type == DataType::Time => Ok(Term::by_row(vec![time.clone()], DataType::Int, move |row| {
            Ok(Datum::Integer(pick(date_time_from_micros(row.integer(0) * 1000)?)))
        })),
        _ => extract_field(call, pick),
    }
}

/// Implements `DATE_ADD`, whose result is text such as `2024-12-31`, and not a DATE.
fn date_add(call: &mut Call) -> Result<Term> {
    Ok(Term::by_row(vec![to_date(date_time_argument(call, 0)?, call), call.integer(1)?], DataType::String, |row| {
        let days = row.integer(0).saturating_add(row.integer(1)).try_into().ok();
        Ok(Datum::text(or_out_of_range(days.and_then(NaiveDate::from_epoch_days))?.to_string()))
    }))
}

#[derive(Clone, Copy)]
enum IntervalUnit {
    Seconds(i64),
    Months(i64),
}

const SECONDS_PER_DAY: i64 = 86_400;

fn interval_unit_argument(call: &Call) -> Result<IntervalUnit> {
    let name = if let Some(Datum::Text(name)) = call.argument(0)?.as_constant() {
        name.to_ascii_uppercase()
    } else {
        String::new()
    };
    match &*name {
        "SECOND" => Ok(IntervalUnit::Seconds(1)),
        "MINUTE" => Ok(IntervalUnit::Seconds(60)),
        "HOUR" => Ok(IntervalUnit::Seconds(3600)),
        "DAY" => Ok(IntervalUnit::Seconds(SECONDS_PER_DAY)),
        "MONTH" => Ok(IntervalUnit::Months(1)),
        "YEAR" => Ok(IntervalUnit::Months(12)),
        _ => Err(Error::usage("argument 1 is not a time unit").help("use SECOND, MINUTE, HOUR, DAY, MONTH or YEAR")),
    }
}

/// Implements `TIMESTAMPADD`. A timestamp without a time zone is not adjusted for daylight saving time.
fn timestamp_add(call: &mut Call) -> Result<Term> {
    let (unit, count, time) = (interval_unit_argument(call)?, call.integer(1)?, date_time_argument(call, 2)?);
    let (time, data_type) = match time.data_type.is_instant() {
        true => (time, DataType::TimestampTz),
        false => (to_wall_clock(time, call), DataType::Timestamp),
    };
    let sum = move |count: i64, time: NaiveDateTime| match unit {
        IntervalUnit::Seconds(per_unit) => {
            time.checked_add_signed(TimeDelta::try_seconds(count.checked_mul(per_unit)?)?)
        }
        IntervalUnit::Months(per_unit) => add_months(time, count.checked_mul(per_unit)?),
    };
    let size = time.size;
    let term = Term::by_row(vec![count, time], data_type, move |row| {
        or_out_of_range(sum(row.integer(0), date_time_from_micros(row.integer(1))?)).map(timestamp_datum)
    });
    Ok(term.with_size(size))
}

/// Implements `TIMESTAMPDIFF`, which counts whole units. If either operand is an instant, months and years are counted
/// in UTC.
fn timestamp_diff(call: &mut Call) -> Result<Term> {
    let (unit, from, to) = (interval_unit_argument(call)?, date_time_argument(call, 1)?, date_time_argument(call, 2)?);
    let has_instant = from.data_type.is_instant() || to.data_type.is_instant();
    let mut operand = |time| if has_instant { to_instant(time, call) } else { Ok(to_wall_clock(time, call)) };
    Ok(Term::by_row(vec![operand(from)?, operand(to)?], DataType::Int, move |row| {
        let (from, to) = (date_time_from_micros(row.integer(0))?, date_time_from_micros(row.integer(1))?);
        let count = match unit {
            IntervalUnit::Seconds(per_unit) => (to - from).num_seconds() / per_unit,
            IntervalUnit::Months(per_unit) if from <= to => whole_months(from, to) / per_unit,
            IntervalUnit::Months(per_unit) => -whole_months(to, from) / per_unit,
        };
        let too_many =
            || overflow_error(&DataType::Int).help("count in a larger unit, or subtract two UNIX_TIMESTAMPs");
        i32::try_from(count).map(|_| Datum::Integer(count)).map_err(|_| too_many())
    }))
}

fn whole_months(earlier: NaiveDateTime, later: NaiveDateTime) -> i64 {
    let month = |time: NaiveDateTime| i64::from(time.year()) * 12 + i64::from(time.month0());
    let is_last_unfinished = (later.day(), later.time()) < (earlier.day(), earlier.time());
    month(later) - month(earlier) - i64::from(is_last_unfinished)
}
