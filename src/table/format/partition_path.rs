//! The names of partition folders. Readers compute the names from the partition values, so the names must match Java
//! Paimon's exactly.

use chrono::{DateTime, Datelike, NaiveDateTime, Timelike};
use serde_json::Value;

use super::Field;
use crate::changelog::{DataType, Datum, value_to_text};

pub struct PartitionNaming<'a> {
    /// The name that stands for NULL and for blank values.
    pub default_name: &'a str,
    /// Whether values are formatted from Java's internal representation, in which a date is its day number. Otherwise
    /// they are formatted like a SQL cast to text.
    pub uses_legacy_names: bool,
}

impl PartitionNaming<'_> {
    pub fn supports(data_type: &DataType) -> bool {
        !data_type.is_nested() && !matches!(data_type, DataType::Float | DataType::Double | DataType::Bytes)
    }

    pub fn folder_name(&self, field: &Field, value: &Datum) -> String {
        let text = Some(value)
            .filter(|value| !value.is_null())
            .map(|value| self.text(field, value))
            .filter(|text| !is_blank(text));
        format!("{}={}", escaped(&field.name), escaped(text.as_deref().unwrap_or(self.default_name)))
    }

    fn text(&self, field: &Field, value: &Datum) -> String {
        match (value, &field.data_type) {
            (Datum::Integer(number), DataType::Date | DataType::Time) if self.uses_legacy_names => number.to_string(),
            (Datum::Integer(micros), kind)
                if kind.is_timestamp()
                    && let Some(time) = DateTime::from_timestamp_micros(*micros) =>
            {
                if self.uses_legacy_names {
                    java_time(time.naive_utc())
                } else {
                    sql_time(time.naive_utc(), &field.declared)
                }
            }
            (_, kind) => value_to_text(value, kind),
        }
    }
}

/// Whether the text is only white space as Java defines it, which leaves out the non-breaking spaces.
pub fn is_blank(text: &str) -> bool {
    let is_non_breaking = |character| matches!(character, '\u{85}' | '\u{a0}' | '\u{2007}' | '\u{202f}');
    text.chars().all(|character| {
        (character.is_whitespace() && !is_non_breaking(character)) || ('\u{1c}'..='\u{1f}').contains(&character)
    })
}

fn java_time(time: NaiveDateTime) -> String {
    let ending = match (time.second(), time.nanosecond()) {
        (0, 0) => "",
        _ => ":%S%.f",
    };
    format!("{}T{}{}", time.date(), time.format("%H:%M"), time.format(ending))
}

fn sql_time(time: NaiveDateTime, declared: &Value) -> String {
    let precision =
        declared.as_str().and_then(|name| name.chars().find_map(|character| character.to_digit(10))).unwrap_or(6);
    let fraction = format!(".{:09}", time.nanosecond());
    let fraction = fraction.get(..=precision as usize).filter(|_| precision > 0).unwrap_or_default();
    format!("{:04}-{}{fraction}", time.year(), time.format("%m-%d %H:%M:%S"))
}

fn escaped(text: &str) -> String {
    let special = |character: char| character.is_ascii_control() || "\"#%'*/:=?\\{}[]^".contains(character);
    text.chars()
        .map(|character| if special(character) { format!("%{:02X}", u32::from(character)) } else { character.into() })
        .collect()
}
