//! The parts of MariaDB's binlog that differ from MySQL's: GTIDs, the event that starts a transaction, and compression.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::io::Read;
use std::str::FromStr;

use bytes::Buf;
use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::values::big_endian;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DomainGtid {
    pub domain: u32,
    pub server: u32,
    pub number: u64,
}

impl DomainGtid {
    /// The name of the server that the transaction originated on, in the format of `server_log::server_name`.
    pub fn server_name(&self) -> String {
        format!("mariadb-{}", self.server)
    }

    /// Parses GTIDs that are separated by commas.
    fn parse_list(text: &str) -> Result<Vec<Self>> {
        let gtid = |text: &str| {
            let [domain, server, number] = Vec::from_iter(text.trim().split('-'))[..] else { return None };
            Some(Self { domain: domain.parse().ok()?, server: server.parse().ok()?, number: number.parse().ok()? })
        };
        let gtids = text.split_terminator(',').map(gtid).collect::<Option<_>>();
        gtids.ok_or_else(|| Error::internal(format!("`{text}` is not a GTID position")))
    }
}

/// For each domain, the last transaction that a server has from each server that has ever written to it.
pub struct GtidHistory(Vec<DomainGtid>);

impl GtidHistory {
    pub async fn read(connection: &mut Connection) -> Result<Self> {
        let sql = "SELECT @@global.gtid_binlog_state, @@global.gtid_slave_pos";
        let (logged, replicated): (String, String) = connection.query_one(sql, ()).await?;
        Ok(Self([DomainGtid::parse_list(&logged)?, DomainGtid::parse_list(&replicated)?].concat()))
    }

    pub fn contains(&self, gtid: &DomainGtid) -> bool {
        self.with_origin_of(gtid).any(|last| last.number >= gtid.number)
    }

    /// Whether the server has any transaction from the domain and the server of `gtid`.
    pub fn has_origin_of(&self, gtid: &DomainGtid) -> bool {
        self.with_origin_of(gtid).next().is_some()
    }

    fn with_origin_of(&self, gtid: &DomainGtid) -> impl Iterator<Item = &DomainGtid> {
        let origin = (gtid.domain, gtid.server);
        self.0.iter().filter(move |last| (last.domain, last.server) == origin)
    }
}

/// The last transaction of each replication domain.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct DomainPositions(BTreeMap<u32, DomainGtid>);

impl DomainPositions {
    pub fn iter(&self) -> impl Iterator<Item = &DomainGtid> {
        self.0.values()
    }

    pub fn last_number(&self, domain: u32) -> Option<u64> {
        self.0.get(&domain).map(|last| last.number)
    }

    pub fn contains(&self, gtid: &DomainGtid) -> bool {
        self.last_number(gtid.domain).is_some_and(|last| gtid.number <= last)
    }

    pub fn contains_all(&self, other: &DomainPositions) -> bool {
        other.0.values().all(|gtid| self.contains(gtid))
    }

    pub fn add(&mut self, gtid: DomainGtid) {
        self.0.insert(gtid.domain, gtid);
    }
}

impl FromStr for DomainPositions {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(Self(DomainGtid::parse_list(text)?.into_iter().map(|gtid| (gtid.domain, gtid)).collect()))
    }
}

impl Display for DomainPositions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            &Vec::from_iter(self.0.values().map(|gtid| format!("{}-{}-{}", gtid.domain, gtid.server, gtid.number)))
                .join(","),
        )
    }
}

impl From<DomainPositions> for String {
    fn from(domains: DomainPositions) -> String {
        domains.to_string()
    }
}

impl TryFrom<String> for DomainPositions {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// The event that starts a transaction. It takes the place of BEGIN and XA START too.
pub struct GtidEvent {
    pub gtid: DomainGtid,
    /// Whether the transaction is one statement, with no commit after it.
    pub is_standalone: bool,
    pub prepares_xa: bool,
    /// Whether the transaction is the start or the rollback of an ALTER that is logged in two phases.
    pub changes_nothing: bool,
}

impl GtidEvent {
    pub fn parse(mut event: &[u8], server: u32) -> Option<Self> {
        let (number, domain) = (event.try_get_u64_le().ok()?, event.try_get_u32_le().ok()?);
        let flags = event.try_get_u8().ok()?;
        let (is_standalone, has_commit_id, prepares_xa, ends_xa) =
            (flags & 1 != 0, flags & 2 != 0, flags & 64 != 0, flags & 128 != 0);
        // A second byte of flags may follow the 8-byte commit id. In it, 2 marks the start of a two-phase ALTER, and 8
        // marks its rollback.
        let more_flags = event.get(if has_commit_id { 8 } else { 0 }).filter(|_| !prepares_xa && !ends_xa);
        let changes_nothing = more_flags.is_some_and(|flags| flags & (2 | 8) != 0);
        Some(Self { gtid: DomainGtid { domain, server, number }, is_standalone, prepares_xa, changes_nothing })
    }
}

/// Inflates part of an event, or the value of a COMPRESSED column. The first byte is 0 if the rest is not compressed.
/// Otherwise its high four bits are `1000`, and the next bit is set for raw deflate and clear for zlib. Its low three
/// bits say how many of the following bytes hold the inflated length.
pub fn inflate(stored: &[u8]) -> Option<Vec<u8>> {
    let Some((&header, mut rest)) = stored.split_first() else { return Some(Vec::new()) };
    if header == 0 {
        return Some(rest.to_vec());
    }
    let length = big_endian(rest.split_off(..usize::from(header & 7)).filter(|_| header >> 4 == 8)?) as u64;
    let mut bytes = Vec::new();
    let read = match header & 8 {
        0 => flate2::read::ZlibDecoder::new(rest).take(length).read_to_end(&mut bytes),
        _ => flate2::read::DeflateDecoder::new(rest).take(length).read_to_end(&mut bytes),
    };
    (read.ok()? as u64 == length).then_some(bytes)
}

/// Formats an INET6 value as the server does. The server prints an embedded IPv4 address in dotted form, and shortens
/// even a single group of zeros to `::`.
pub fn inet6_text(bytes: [u8; 16]) -> String {
    let address = std::net::Ipv6Addr::from(bytes);
    let groups = address.segments();
    let zeros_from = |start: usize| groups[start..].iter().take_while(|group| **group == 0).count();
    let (start, zeros) =
        (0..8).rev().map(|start| (start, zeros_from(start))).max_by_key(|(_, zeros)| *zeros).unwrap_or_default();
    let hex = |groups: &[u16]| Vec::from_iter(groups.iter().map(|group| format!("{group:x}"))).join(":");
    match (start, zeros, address.to_ipv4()) {
        (0, 6, Some(inner)) => format!("::{inner}"),
        (0, 5, Some(inner)) => format!("::ffff:{inner}"),
        (_, 0, _) => hex(&groups),
        _ => format!("{}::{}", hex(&groups[..start]), hex(&groups[start + zeros..])),
    }
}
