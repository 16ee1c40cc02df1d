//! Positions in the binlog. A file and an offset are valid on one server only, whereas a GTID set survives a failover.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::str::FromStr;

use mysql_async::Sid;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::mariadb::{DomainGtid, DomainPositions};
use crate::error::{Error, Result};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FilePosition {
    /// The number that the file's name ends in, which can outgrow its zero padding.
    #[serde(rename = "number")]
    file_number: u64,
    pub offset: u64,
    pub file: String,
}

impl FilePosition {
    /// Whether this position is at or past `offset` in the file that `place` is in.
    pub fn reaches(&self, place: &FilePosition, offset: u64) -> bool {
        (self.file_number, self.offset) >= (place.file_number, offset)
    }

    pub fn is_in_first_file(&self) -> bool {
        self.file_number <= 1
    }

    pub fn new(file: String, offset: u64) -> Self {
        Self { file_number: file.rsplit('.').next().and_then(|number| number.parse().ok()).unwrap_or(0), offset, file }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gtid {
    /// The UUID of the server that the transaction originated on, and the GTID's tag, which is empty if it has none.
    pub origin: (Uuid, String),
    pub number: u64,
}

/// For each origin, ascending ranges of numbers that neither touch nor overlap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct GtidSet(BTreeMap<(Uuid, String), Vec<(u64, u64)>>);

impl GtidSet {
    pub fn contains(&self, gtid: &Gtid) -> bool {
        self.0
            .get(&gtid.origin)
            .is_some_and(|ranges| ranges.iter().any(|(first, last)| (first..=last).contains(&&gtid.number)))
    }

    pub fn contains_all(&self, other: &Self) -> bool {
        let covers = |origin, range: &(u64, u64)| {
            self.0.get(origin).is_some_and(|own| own.iter().any(|own| own.0 <= range.0 && range.1 <= own.1))
        };
        other.0.iter().all(|(origin, ranges)| ranges.iter().all(|range| covers(origin, range)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The servers on which the transactions originated. A server can occur once for each of its tags.
    pub fn origins(&self) -> impl Iterator<Item = &Uuid> {
        self.0.keys().map(|(server, _)| server)
    }

    /// The transactions that originated on a server of which `other` has transactions too.
    pub fn with_origins_of(&self, other: &Self) -> Self {
        let mut shared = self.clone();
        shared.0.retain(|(server, _), _| other.origins().any(|origin| origin == server));
        shared
    }

    pub fn add(&mut self, gtid: Gtid) {
        self.add_range(gtid.origin, (gtid.number, gtid.number));
    }

    fn add_range(&mut self, origin: (Uuid, String), range: (u64, u64)) {
        let ranges = self.0.entry(origin).or_default();
        ranges.insert(ranges.partition_point(|other| *other < range), range);
        ranges.dedup_by(|next, kept| {
            let joins = next.0 <= kept.1.saturating_add(1);
            kept.1 = if joins { kept.1.max(next.1) } else { kept.1 };
            joins
        });
    }

    pub fn sids(&self) -> Result<Vec<Sid<'static>>> {
        let text = self.to_string();
        text.split_terminator(',').map(|member| member.parse().map_err(Error::internal)).collect()
    }
}

impl FromStr for GtidSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = || Error::internal(format!("`{text}` is not a GTID set"));
        let mut set = Self::default();
        for member in text.split(',').map(str::trim).filter(|member| !member.is_empty()) {
            let mut parts = member.split(':');
            let server = parts.next().and_then(|uuid| uuid.parse().ok()).ok_or_else(invalid)?;
            let mut tag = "";
            for part in parts {
                if part.starts_with(|c: char| c.is_ascii_digit()) {
                    let (first, last) = part.split_once('-').unwrap_or((part, part));
                    set.add_range(
                        (server, tag.to_owned()),
                        first.parse().ok().zip(last.parse().ok()).ok_or_else(invalid)?,
                    );
                } else {
                    tag = part;
                }
            }
        }
        Ok(set)
    }
}

impl Display for GtidSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, ((server, tag), ranges)) in self.0.iter().enumerate() {
            write!(f, "{}{server}{}{tag}", if index > 0 { "," } else { "" }, if tag.is_empty() { "" } else { ":" })?;
            ranges.iter().try_for_each(|(first, last)| write!(f, ":{first}-{last}"))?;
        }
        Ok(())
    }
}

impl From<GtidSet> for String {
    fn from(set: GtidSet) -> String {
        set.to_string()
    }
}

impl TryFrom<String> for GtidSet {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// The transactions up to some point, given as a MySQL GTID set, as a MariaDB GTID position, or as everything before a
/// file position.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ExecutedSet {
    Gtids(GtidSet),
    Domains(DomainPositions),
    Before(FilePosition),
}

#[derive(Clone)]
pub enum AnyGtid {
    MySql(Gtid),
    MariaDb(DomainGtid),
}

impl ExecutedSet {
    /// Whether this set includes the transaction that has this GTID and begins at `start`.
    pub fn includes(&self, gtid: Option<&AnyGtid>, start: &FilePosition) -> bool {
        match (self, gtid) {
            (Self::Gtids(set), Some(AnyGtid::MySql(gtid))) => set.contains(gtid),
            (Self::Domains(domains), Some(AnyGtid::MariaDb(gtid))) => domains.contains(gtid),
            (Self::Before(end), _) => start < end,
            _ => false,
        }
    }

    pub fn includes_all(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Gtids(own), Self::Gtids(other)) => own.contains_all(other),
            (Self::Domains(own), Self::Domains(other)) => own.contains_all(other),
            (Self::Before(own), Self::Before(other)) => own >= other,
            _ => false,
        }
    }

    pub fn add(&mut self, gtid: AnyGtid) {
        match (self, gtid) {
            (Self::Gtids(set), AnyGtid::MySql(gtid)) => set.add(gtid),
            (Self::Domains(domains), AnyGtid::MariaDb(gtid)) => domains.add(gtid),
            _ => {}
        }
    }
}

impl Display for ExecutedSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gtids(set) => set.fmt(f),
            Self::Domains(domains) => domains.fmt(f),
            Self::Before(position) => write!(f, "{}:{}", position.file, position.offset),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_keeps_its_gaps_and_tags() {
        let server = "3e11fa47-71ca-11e1-9e33-c80aa9429562";
        let mut set: GtidSet = format!("{server}:1-3:7:nightly:5,\n{server}:9").parse().unwrap();
        let gtid = |number| Gtid { origin: (server.parse().unwrap(), String::new()), number };
        set.add(gtid(8));
        set.add(gtid(5));
        assert_eq!(set.to_string(), format!("{server}:1-3:5-5:7-9,{server}:nightly:5-5"));
        assert!(set.contains(&gtid(8)) && !set.contains(&gtid(4)));
        assert_eq!(set.to_string().parse::<GtidSet>().unwrap(), set);
    }

    #[test]
    fn files_are_ordered_by_number() {
        assert!(FilePosition::new("log.999999".into(), 900) < FilePosition::new("log.1000000".into(), 4));
    }
}
