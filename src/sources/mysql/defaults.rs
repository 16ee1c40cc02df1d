//! Computes the default value of a column. Only simple cases are handled, because the server rounds, truncates and
//! converts other defaults in too many ways.

use super::table::TableColumn;
use super::values::{self, CalendarTime};
use crate::changelog::{DataType, Datum, parse_decimal, parse_digits};
use crate::sources::mysql_dialect::sql::Literal;
use crate::sources::mysql_dialect::{Capacity, ColumnType};

/// Returns the column's default value, or `None` if it cannot be determined with certainty.
pub fn value(column: &TableColumn) -> Option<Datum<'static>> {
    // This is the value that the server uses if the column has no DEFAULT clause.
    let implicit = match &column.kind {
        _ if column.auto_increment || column.generated => return None,
        _ if column.nullable => Literal::Null,
        ColumnType::Integer { .. }
        | ColumnType::Decimal { .. }
        | ColumnType::Float
        | ColumnType::Double
        | ColumnType::Bit { .. } => Literal::Number("0".into()),
        ColumnType::Text(_) | ColumnType::Bytes { .. } | ColumnType::Set(_) => Literal::Text(String::new()),
        ColumnType::Enum(labels) if !column.uncertain_labels.contains(&0) => Literal::Text(labels.first()?.clone()),
        _ => Literal::Unknown,
    };
    evaluate(column, column.default.as_ref().unwrap_or(&implicit))
}

fn evaluate(column: &TableColumn, literal: &Literal) -> Option<Datum<'static>> {
    use Literal::{Bytes, Null, Number, Text};
    let fits = |length: usize| column.capacity.is_some_and(|capacity| length as u64 <= capacity.guaranteed_length());
    Some(match (&column.kind, literal) {
        (_, Null) if column.nullable => Datum::Null,
        (ColumnType::Integer { .. }, Number(text) | Text(text)) => {
            values::decode_integer(column, text.parse().ok()?).ok()?.into_owned()
        }
        (ColumnType::Decimal { scale, .. }, Number(text) | Text(text)) if column.lake_type != DataType::String => {
            Datum::Decimal(parse_decimal(text.as_bytes(), *scale)?)
        }
        (ColumnType::Float | ColumnType::Double, Number(text) | Text(text)) if column.capacity.is_none() => {
            let number = text.parse::<f64>().ok().filter(|number| number.is_normal() || number.to_bits() == 0)?;
            if column.kind == ColumnType::Float { Datum::float(number as f32) } else { Datum::float(number) }
        }
        (ColumnType::Bit { width }, Number(text)) => bits(text.parse().ok()?, *width),
        (ColumnType::Bit { width }, Bytes(bytes)) if bytes.len() <= 8 => bits(values::big_endian(bytes) as u64, *width),
        (ColumnType::Text(encoding), Text(text)) if encoding.can_store(text) && fits(text.chars().count()) => {
            let padded = matches!(column.capacity, Some(Capacity::Padded(_)));
            Datum::text(if padded { text.trim_end_matches(' ') } else { text }.to_owned())
        }
        (ColumnType::Bytes { .. }, Text(text)) if text.is_ascii() => {
            return evaluate(column, &Bytes(text.clone().into_bytes()));
        }
        (ColumnType::Bytes { .. }, Bytes(bytes)) if fits(bytes.len()) => {
            values::decode_not_inlined(column, None, bytes).ok()?.into_owned()
        }
        (ColumnType::Enum(labels), Text(text)) if labels.contains(text) => Datum::text(text.clone()),
        (ColumnType::Set(labels), Text(text)) if text.is_empty() || labels.contains(text) => Datum::text(text.clone()),
        (ColumnType::Date | ColumnType::DateTime { .. }, Text(text)) => calendar_time(text)?.decode(column).ok()?,
        _ => return None,
    })
}

fn bits(value: u64, width: u8) -> Datum<'static> {
    match width {
        1 => Datum::Boolean(value != 0),
        _ => Datum::bytes(value.to_be_bytes()[8 - usize::from(width.div_ceil(8).min(8))..].to_vec()),
    }
}

/// Parses `2024-02-29` or `2024-02-29 23:59:59`. A fraction of a second is accepted only if it is all zeros.
fn calendar_time(text: &str) -> Option<CalendarTime> {
    let text = text.trim_end_matches('0').strip_suffix('.').unwrap_or(text);
    let whole = format!("{text}{}", if text.len() == 10 { " 00:00:00" } else { "" });
    let parts: Option<Vec<i64>> = whole.split(['-', ' ', ':']).map(|part| parse_digits(part.as_bytes())).collect();
    let [year @ 1000..=9999, month, day, hour, minute, second] = parts.filter(|_| whole.len() == 19)?[..] else {
        return None;
    };
    Some(CalendarTime { date: [year, month, day], time: [hour, minute, second], micros: 0 })
}
