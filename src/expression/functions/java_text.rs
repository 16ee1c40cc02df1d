//! Formats values and parses numbers in the same way as Java.

use chrono::{DateTime, NaiveTime, Timelike};

use crate::changelog::{DataType, Datum, value_to_text};
use crate::expression::exact_decimal::parse_float;
use crate::expression::term::{Term, Values};

pub fn to_text(term: Term) -> Term {
    match term.data_type.clone() {
        DataType::String => term,
        plain if plain.is_integer() || plain == DataType::Boolean => {
            let kernel =
                |values: &[Values], _| Ok(arrow::compute::cast(&values[0].array, &DataType::String.to_arrow())?);
            Term::by_column(vec![term], DataType::String, kernel)
        }
        from => Term::by_row(vec![term], DataType::String, move |row| Ok(Datum::text(value_text(&row.0[0], &from)))),
    }
}

fn value_text(value: &Datum, data_type: &DataType) -> String {
    let special = match (value, data_type) {
        (Datum::Float(number), _) => Some(float_text(number.0, data_type)),
        (Datum::Integer(millis), DataType::Time) => {
            DateTime::from_timestamp_millis(*millis).map(|time| time_text(time.time()))
        }
        (Datum::Integer(micros), _) if data_type.is_timestamp() => DateTime::from_timestamp_micros(*micros)
            .map(|time| format!("{}T{}", time.date_naive(), time_text(time.time()))),
        _ => None,
    };
    special.unwrap_or_else(|| value_to_text(value, data_type))
}

/// Java leaves out seconds that are zero.
fn time_text(time: NaiveTime) -> String {
    match (time.second(), time.nanosecond()) {
        (0, 0) => format!("{:02}:{:02}", time.hour(), time.minute()),
        _ => time.to_string(),
    }
}

pub fn float_text(number: f64, data_type: &DataType) -> String {
    if !number.is_finite() {
        return number.to_string().replace("inf", "Infinity");
    } else if number == 0.0 || (1e-3..1e7).contains(&number.abs()) {
        return value_to_text(&Datum::float(number), data_type);
    }
    let text = if *data_type == DataType::Float { format!("{:E}", number as f32) } else { format!("{number:E}") };
    if text.contains('.') { text } else { text.replace('E', ".0E") }
}

/// Trims like Java's `trim`, which also strips control characters, but no whitespace outside ASCII.
pub fn java_trim(text: &str) -> &str {
    text.trim_matches(|character| character <= ' ')
}

pub fn parse_java_float(text: &str, to: &DataType) -> Option<f64> {
    let text = java_trim(text);
    match text.strip_prefix(['+', '-']).unwrap_or(text) {
        "NaN" | "Infinity" => parse_float(text, to),
        digits if digits.starts_with(|first: char| first.is_ascii_digit() || first == '.') => parse_float(text, to),
        _ => None,
    }
}
