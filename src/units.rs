//! Sizes, durations and times as people write them, in inlet's, Flink's and Paimon's spellings.

use std::time::Duration;

use chrono::{DateTime, FixedOffset, NaiveDate, NaiveDateTime};

use crate::environment::Millis;

pub const MIB: usize = 1 << 20;
const MIN_MEMORY: usize = 32 * MIB;

/// Parses `512MiB` or `128 mb`. Every unit is a power of 1024, as in Flink and Paimon.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let shift = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "b" | "bytes" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        "t" | "tb" | "tib" => Some(40),
        _ => None,
    };
    match (number.parse::<f64>(), shift) {
        (Ok(number), Some(shift)) => Ok((number * (1u64 << shift) as f64) as usize),
        _ => Err(format!("`{text}` is not a size such as 512MiB")),
    }
}

/// Parses the memory budget of a whole process.
pub fn parse_memory_budget(text: &str) -> Result<usize, String> {
    match parse_size(text)? {
        ..MIN_MEMORY => Err(format!("`{text}` is less than the 32MiB that inlet needs")),
        enough => Ok(enough),
    }
}

/// Parses `10s`, `500ms` or `1 h`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(&text.replace(' ', "").to_ascii_lowercase())
        .map_err(|_| format!("`{text}` is not a duration such as 10s, 500ms or 1h"))
}

/// Parses `2026-01-31`, `2026-01-31 12:00:00` or milliseconds since 1970. Without an offset, a time is UTC.
pub fn parse_time(text: &str) -> Result<Millis, String> {
    let iso = text.trim().replacen(' ', "T", 1);
    let zoned = iso.parse::<DateTime<FixedOffset>>().map(|time| time.naive_utc());
    let time = zoned.or_else(|_| iso.parse::<NaiveDateTime>()).or_else(|_| iso.parse::<NaiveDate>().map(Into::into));
    let millis = time.map(|time| time.and_utc().timestamp_millis()).ok().or(iso.parse().ok());
    millis.map(Millis).ok_or_else(|| format!("`{text}` is not a time such as 2026-01-31 12:00:00"))
}

pub fn parse_flag(text: &str) -> Result<bool, String> {
    text.to_ascii_lowercase().parse().map_err(|_| format!("`{text}` is neither true nor false"))
}

/// Parses a whole number that is at least `min_count`.
pub fn parse_count(text: &str, min_count: u32) -> Result<u32, String> {
    let count = text.trim().parse().ok().filter(|count| *count >= min_count);
    count.ok_or_else(|| format!("`{text}` is not a whole number of {min_count} or more"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_durations_take_every_common_spelling() {
        assert_eq!(parse_size("512MiB"), Ok(512 * MIB));
        assert_eq!(parse_size("1.5 gb"), Ok(1536 * MIB));
        assert!(parse_size("MiB").is_err() && parse_size("3 parsecs").is_err() && parse_size("-1").is_err());
        assert_eq!(parse_duration("1 h"), Ok(Duration::from_secs(3600)));
        assert_eq!(parse_duration("5 min"), Ok(Duration::from_secs(300)));
        assert!(parse_duration("10").is_err());
    }
}
