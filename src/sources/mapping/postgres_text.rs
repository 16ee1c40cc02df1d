//! Converts the Postgres types that inlet decodes as text, but that Flink CDC represents in another form.

use super::value_conversion::{parse_double, parse_time_micros};
use crate::changelog::{DataType, Datum, value_to_text, write_json_string, write_separated};
use crate::sources::values::{BadValue, DecodeResult, MICROS_PER_DAY, Misfit, nearest_misfit};

/// A month counts as a twelfth of 365.25 days.
const MICROS_PER_MONTH: i128 = 2_629_800_000_000;

/// Converts an interval from `1 year 2 mons -3 days +04:05:06`, to microseconds or to ISO 8601.
pub fn convert_interval(text: &str, to: &DataType) -> Option<DecodeResult<'static>> {
    if text.ends_with("infinity") {
        let end = if text.starts_with('-') { i64::MIN } else { i64::MAX };
        return Some(match to {
            DataType::String => Ok(Datum::text(text.to_owned())),
            _ => Err(nearest_misfit(text, Datum::Integer(end))),
        });
    }
    let (mut months, mut days, mut micros, mut words) = (0, 0, 0, text.split(' '));
    while let Some(word) = words.next() {
        match words.next().map(|unit| unit.trim_end_matches('s')) {
            None => micros = i128::from(parse_time_micros(word)?),
            Some("year") => months += 12 * i128::from(word.parse::<i32>().ok()?),
            Some("mon") => months += i128::from(word.parse::<i32>().ok()?),
            Some("day") => days = i128::from(word.parse::<i32>().ok()?),
            Some(_) => return None,
        }
    }
    if *to == DataType::String {
        let (minutes, seconds) = (micros / 60_000_000, (micros % 60_000_000) as f64 / 1e6);
        let (years, months, hours, minutes) = (months / 12, months % 12, minutes / 60, minutes % 60);
        return Some(Ok(Datum::text(format!("P{years}Y{months}M{days}DT{hours}H{minutes}M{seconds}S"))));
    }
    let total = months * MICROS_PER_MONTH + days * i128::from(MICROS_PER_DAY) + micros;
    Some(match i64::try_from(total) {
        // A month has no fixed length, so an interval with months is only approximate, and counts as not fitting.
        Ok(total) if months == 0 => Ok(Datum::Integer(total)),
        _ => Err(nearest_misfit(text, Datum::Integer(total.clamp(i64::MIN.into(), i64::MAX.into()) as i64))),
    })
}

/// Parses an amount of money. The server's locale chooses the symbol, the separators and the form of the sign. A
/// fraction can be distinguished from a group of thousands only if it has two digits, so any other amount needs a text
/// column.
pub fn convert_money(text: &str, to: &DataType) -> DecodeResult<'static> {
    let groups =
        Vec::from_iter(text.split(|character: char| !character.is_ascii_digit()).filter(|group| !group.is_empty()));
    if groups.len() < 2 || groups.last().is_some_and(|fraction| fraction.len() != 2) {
        return Err(Misfit::NeedsText.into());
    }
    let cents: i128 = groups.concat().parse().map_err(|_| BadValue::Malformed)?;
    let amount = Datum::Decimal(if text.contains(['-', '(']) { -cents } else { cents });
    let amount_text = || value_to_text(&amount, &DataType::Decimal { precision: 38, scale: 2 });
    match to {
        DataType::String => Ok(Datum::text(amount_text())),
        DataType::Double => parse_double(&amount_text()),
        _ => Ok(amount),
    }
}

/// Converts a bit string to a little-endian number without high zero bytes. The number does not record how many bits
/// there were, so a `varbit` with fewer than `width` bits does not fit the lake type.
pub fn convert_bit_string(text: &str, width: u32) -> DecodeResult<'static> {
    let byte = |bits: &[u8]| bits.iter().fold(0, |byte, bit| byte << 1 | u8::from(*bit == b'1'));
    let mut bytes = Vec::from_iter(text.as_bytes().rchunks(8).map(byte));
    while bytes.pop_if(|byte| *byte == 0).is_some() {}
    let value = if width == 1 { Datum::Boolean(text == "1") } else { Datum::bytes(bytes) };
    if text.len() == width as usize { Ok(value) } else { Err(nearest_misfit(text, value)) }
}

/// Formats an array of numbers, times or intervals as the server does. Only intervals need quotes, because they contain
/// spaces.
pub fn format_array(items: &[Datum], element: &DataType) -> String {
    let item = |text: &mut String, item: &Datum| match value_to_text(item, element) {
        _ if item.is_null() => text.push_str("NULL"),
        item_text if item_text.contains(' ') => text.extend(["\"", &item_text, "\""]),
        item_text => text.push_str(&item_text),
    };
    let mut text = String::new();
    write_separated(&mut text, '{', items, item, '}');
    text
}

/// Converts an `hstore` from `"a"=>"1", "b"=>NULL`, to a map or to a JSON object.
pub fn convert_hstore(mut text: &str, to: &DataType) -> Option<Datum<'static>> {
    let mut pairs = Vec::new();
    while !text.is_empty() {
        let key = take_quoted(&mut text)?;
        text = text.strip_prefix("=>")?;
        let value = match text.strip_prefix("NULL") {
            Some(rest) => {
                text = rest;
                None
            }
            None => Some(take_quoted(&mut text)?),
        };
        pairs.push((key, value));
        text = text.trim_start_matches(", ");
    }
    if *to != DataType::String {
        let entry = |(key, value): (String, Option<String>)| {
            Datum::List(vec![Datum::text(key), value.map_or(Datum::Null, Datum::text)])
        };
        return Some(Datum::List(pairs.into_iter().map(entry).collect()));
    }
    // Flink CDC writes the keys in the order of a Java `HashMap`. Such a map has at least 16 buckets, and doubles their
    // number when it is more than three quarters full.
    let buckets = (pairs.len() * 4).div_ceil(3).next_power_of_two().max(16);
    pairs.sort_by_cached_key(|(key, _)| java_hash_map_hash(key) % buckets);
    let mut json = String::new();
    let member = |json: &mut String, (key, value): (String, Option<String>)| {
        write_json_string(json, &key);
        json.push(':');
        match value {
            Some(value) => write_json_string(json, &value),
            None => json.push_str("null"),
        }
    };
    write_separated(&mut json, '{', pairs, member, '}');
    Some(Datum::text(json))
}

/// The hash that orders the keys in a Java `HashMap`, and so in Flink CDC's JSON.
fn java_hash_map_hash(key: &str) -> usize {
    let hash = key.encode_utf16().fold(0u32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    (hash ^ hash >> 16) as usize
}

fn take_quoted(text: &mut &str) -> Option<String> {
    let (mut characters, mut inside) = (text.strip_prefix('"')?.chars(), String::new());
    loop {
        match characters.next()? {
            '"' => break,
            '\\' => inside.push(characters.next()?),
            character => inside.push(character),
        }
    }
    *text = characters.as_str();
    Some(inside)
}
