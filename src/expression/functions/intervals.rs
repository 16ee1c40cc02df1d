//! Adds an interval literal to a date or a time, as in `created + INTERVAL '1 12' DAY TO HOUR`. The operands are the
//! time, the literal's text, and its units.

use chrono::{Months, NaiveDateTime};

use super::time_conversion::{MICROS_PER_DAY, date_time_from_micros, or_out_of_range};
use super::{Function, function};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::expression::call::Call;
use crate::expression::term::Term;

pub const OPERATORS: &[Function] =
    &[function("+ INTERVAL", 3..=3, |call| add(call, 1)), function("- INTERVAL", 3..=3, |call| add(call, -1))];

/// A field of a literal: its name, its size in the smallest unit of its list, and the character that precedes it unless
/// it comes first.
type Field = (&'static str, i64, char);

const MONTH_FIELDS: [Field; 2] = [("YEAR", 12, ' '), ("MONTH", 1, '-')];
const MILLISECOND_FIELDS: [Field; 4] =
    [("DAY", MILLIS_PER_DAY, ' '), ("HOUR", 3_600_000, ' '), ("MINUTE", 60_000, ':'), ("SECOND", 1000, ':')];
const MILLIS_PER_DAY: i64 = MICROS_PER_DAY / 1000;

#[derive(Clone, Copy)]
enum Interval {
    Months(i64),
    Millis(i64),
}

fn add(call: &mut Call, sign: i64) -> Result<Term> {
    let interval = match (call.argument(1)?.as_constant(), call.argument(2)?.as_constant()) {
        (Some(Datum::Text(text)), Some(Datum::Text(units))) => parse(&text, &units, sign),
        _ => None,
    };
    let interval = interval.ok_or_else(|| {
        Error::usage("the interval's text does not fit its units")
            .help("write INTERVAL '3' DAY, INTERVAL '1-6' YEAR TO MONTH or INTERVAL '1 02:03:04.5' DAY TO SECOND")
    })?;
    let time = call.typed_argument(0, "a date, a time or a timestamp", DataType::Timestamp, |data_type| {
        data_type.has_date() || *data_type == DataType::Time
    })?;
    let (data_type, size) = (time.data_type.clone(), time.size);
    let term = Term::by_row(vec![time], data_type.clone(), move |row| {
        or_out_of_range(sum(row.integer(0), &data_type, interval)).map(Datum::Integer)
    });
    Ok(term.with_size(size))
}

/// As in Flink CDC, a time of day wraps around midnight, a date takes only whole days, and the months of an instant are
/// counted in UTC.
fn sum(value: i64, data_type: &DataType, interval: Interval) -> Option<i64> {
    let (micros, micros_per_value) = match (data_type, interval) {
        (DataType::Time, Interval::Months(_)) => return Some(value),
        (DataType::Time, Interval::Millis(millis)) => {
            return Some(value.checked_add(millis)?.rem_euclid(MILLIS_PER_DAY));
        }
        (DataType::Date, _) => (value.checked_mul(MICROS_PER_DAY)?, MICROS_PER_DAY),
        _ => (value, 1),
    };
    let micros = match interval {
        Interval::Months(months) => {
            add_months(date_time_from_micros(micros).ok()?, months)?.and_utc().timestamp_micros()
        }
        Interval::Millis(millis) => {
            micros.checked_add(millis.checked_mul(1000)? / micros_per_value * micros_per_value)?
        }
    };
    date_time_from_micros(micros).ok().map(|_| micros / micros_per_value)
}

/// A day that the resulting month lacks becomes the last day of that month.
pub fn add_months(time: NaiveDateTime, count: i64) -> Option<NaiveDateTime> {
    let months = Months::new(count.unsigned_abs().try_into().ok()?);
    if count < 0 { time.checked_sub_months(months) } else { time.checked_add_months(months) }
}

fn parse(text: &str, units: &str, sign: i64) -> Option<Interval> {
    let text = text.trim();
    let (sign, text) =
        text.strip_prefix('-').map_or((sign, text.strip_prefix('+').unwrap_or(text)), |rest| (-sign, rest));
    let (first, last) = units.split_once(" TO ").unwrap_or((units, units));
    if let Some(fields) = fields_between(&MONTH_FIELDS, first, last) {
        return Some(Interval::Months(sign * total(text, fields)?));
    }
    let (text, fraction) = text.split_once('.').filter(|_| last == "SECOND").unwrap_or((text, ""));
    // Digits beyond the milliseconds are dropped, as in Flink CDC.
    let millis = number(&format!("{fraction:0<3.3}")).filter(|_| fraction.bytes().all(|byte| byte.is_ascii_digit()))?;
    Some(Interval::Millis(sign * total(text, fields_between(&MILLISECOND_FIELDS, first, last)?)?.checked_add(millis)?))
}

fn fields_between<'a>(fields: &'a [Field], first: &str, last: &str) -> Option<&'a [Field]> {
    let position = |name: &str| fields.iter().position(|field| field.0 == name);
    fields.get(position(first)?..=position(last)?).filter(|fields| !fields.is_empty())
}

/// Adds up the fields of a literal. Each field but the first must be less than one of the field before it.
fn total(mut text: &str, fields: &[Field]) -> Option<i64> {
    let mut total = 0;
    for pair in fields.windows(2).rev() {
        let [(_, larger, _), (_, size, separator)] = *pair else { return None };
        let (before, digits) = text.rsplit_once(separator)?;
        total += number(digits).filter(|count| *count < larger / size)? * size;
        text = before;
    }
    number(text)?.checked_mul(fields.first()?.1)?.checked_add(total)
}

fn number(digits: &str) -> Option<i64> {
    digits.parse().ok().filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()))
}
