//! Time zones, named as Java names them.

use std::fmt::{self, Display};

use chrono::{FixedOffset, NaiveDateTime, Offset, TimeDelta, TimeZone};
use chrono_tz::Tz;

use crate::error::closest_match;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    Named(Tz),
    Fixed(FixedOffset),
}

impl Zone {
    pub const UTC: Self = Self::Named(Tz::UTC);

    pub(super) fn offset_at(self, utc: NaiveDateTime) -> FixedOffset {
        match self {
            Self::Named(zone) => zone.offset_from_utc_datetime(&utc).fix(),
            Self::Fixed(offset) => offset,
        }
    }

    pub(super) fn abbreviation_at(self, utc: NaiveDateTime) -> String {
        match self {
            Self::Named(zone) => zone.offset_from_utc_datetime(&utc).to_string(),
            Self::Fixed(offset) => format!("GMT{offset}"),
        }
    }

    pub(super) fn wall_clock(self, utc: NaiveDateTime) -> Option<NaiveDateTime> {
        utc.checked_add_offset(self.offset_at(utc))
    }

    /// The earliest and the latest UTC time at which this zone's clocks show `wall`. The two differ in the hour that
    /// repeats when daylight saving time ends. A time that is skipped when daylight saving time starts is interpreted
    /// with the offset before the change.
    pub(super) fn utc_candidates(self, wall: NaiveDateTime) -> Option<[NaiveDateTime; 2]> {
        if let Self::Named(zone) = self
            && let offsets = zone.offset_from_local_datetime(&wall)
            && let (Some(first), Some(last)) = (offsets.earliest(), offsets.latest())
        {
            return Some([wall.checked_sub_offset(first.fix())?, wall.checked_sub_offset(last.fix())?]);
        }
        Some([wall.checked_sub_offset(self.offset_at(wall.checked_sub_signed(TimeDelta::days(1))?))?; 2])
    }
}

impl Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(zone) => f.write_str(zone.name()),
            Self::Fixed(offset) => write!(f, "{offset}"),
        }
    }
}

/// Parses a zone such as `Asia/Shanghai`, `UTC`, `+08:00`, `GMT+08:00` or `UTC+8`.
pub fn parse_zone(name: &str) -> Result<Zone, String> {
    let offset = ["UTC", "GMT", "UT"].iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
    match parse_offset(offset) {
        _ if matches!(name, "UTC" | "GMT" | "UT" | "Z" | "Etc/UTC" | "Etc/GMT") => Ok(Zone::UTC),
        Some(offset) if offset.local_minus_utc() == 0 => Ok(Zone::UTC),
        Some(offset) => Ok(Zone::Fixed(offset)),
        None => name.parse().map(Zone::Named).map_err(|_| {
            match closest_match(name, chrono_tz::TZ_VARIANTS.iter().map(|zone| zone.name())) {
                Some(suggestion) => format!("`{name}` is not a time zone; did you mean `{suggestion}`?"),
                None => format!("`{name}` is not a time zone such as `UTC`, `Asia/Shanghai` or `+08:00`"),
            }
        }),
    }
}

/// Parses an offset such as `+8`, `+08`, `+0800` or `+08:00`.
pub(super) fn parse_offset(text: &str) -> Option<FixedOffset> {
    let digits =
        text.strip_prefix(['+', '-']).filter(|rest| rest.bytes().all(|byte| byte.is_ascii_digit() || byte == b':'))?;
    let (hours, minutes) = match digits.len() {
        1 | 2 => (digits, "00"),
        4 if !digits.contains(':') => digits.split_at(2),
        _ => digits.split_once(':').filter(|(_, minutes)| minutes.len() == 2)?,
    };
    let (hours, minutes) = (i32::from(hours.parse::<u8>().ok()?), i32::from(minutes.parse::<u8>().ok()?));
    let seconds = Some(hours * 3600 + minutes * 60).filter(|seconds| minutes < 60 && *seconds <= 18 * 3600)?;
    FixedOffset::east_opt(if text.starts_with('-') { -seconds } else { seconds })
}

/// Returns the zone that `TZ` names. Falls back to the machine's zone, and then to UTC.
pub fn system_zone() -> Zone {
    let named = |name: String| parse_zone(name.trim_start_matches(':')).ok();
    let machine_zone = || iana_time_zone::get_timezone().ok().and_then(named);
    std::env::var("TZ").ok().and_then(named).or_else(machine_zone).unwrap_or(Zone::UTC)
}
