//! The messages of a replication stream, in version 1 of the `pgoutput` protocol.

use bytes::Buf;

use super::lsn::Lsn;
use super::snapshot::Transaction;
use crate::environment::Millis;

/// Postgres's epoch, the start of the year 2000, in microseconds since 1970.
pub const EPOCH_MICROS: i64 = 946_684_800_000_000;

pub enum Message<'a> {
    /// Everything before this position has been sent.
    Keepalive(Lsn),
    Begin(Transaction),
    Commit {
        end: Lsn,
        time: Millis,
    },
    Relation(Relation),
    /// An insert has no old row, and a delete has no new row. An update has an old row if its key may have changed.
    Row {
        relation: u32,
        is_update: bool,
        old: Option<Tuple<'a>>,
        new: Option<Tuple<'a>>,
    },
    Truncate(Vec<u32>),
    /// A `Type` or `Origin` message. These messages change no row.
    Ignored,
}

pub struct Relation {
    pub oid: u32,
    pub columns: Vec<RelationColumn>,
}

pub struct RelationColumn {
    pub name: String,
    pub in_replica_identity: bool,
    pub type_oid: u32,
    pub modifier: i32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cell<'a> {
    Null,
    /// A large (TOAST) value that the update did not touch, and that the log leaves out.
    Unchanged,
    Text(&'a [u8]),
}

impl<'a> From<&'a Option<String>> for Cell<'a> {
    fn from(text: &'a Option<String>) -> Self {
        text.as_ref().map_or(Self::Null, |text| Self::Text(text.as_bytes()))
    }
}

pub type Tuple<'a> = Vec<Cell<'a>>;

/// Parses the body of a CopyData message. `None` if it is not valid.
pub fn parse(mut input: &[u8]) -> Option<Message<'_>> {
    match input.try_get_u8().ok()? {
        b'k' => parse_lsn(&mut input).map(Message::Keepalive),
        // The 24 bytes are two log positions and the time at which the message was sent.
        b'w' => parse_output(input.get(24..)?),
        _ => None,
    }
}

/// Parses a message of the `pgoutput` plugin, without the replication protocol's header.
pub fn parse_output(mut input: &[u8]) -> Option<Message<'_>> {
    let input = &mut input;
    let time = |input: &mut &[u8]| Some(Millis(input.try_get_i64().ok()?.saturating_add(EPOCH_MICROS) / 1000));
    Some(match input.try_get_u8().ok()? {
        b'B' => Message::Begin(Transaction {
            commit_lsn: parse_lsn(input)?,
            commit_time: time(input)?,
            xid: input.try_get_u32().ok()?,
        }),
        b'C' => {
            // This skips a byte of flags, and the position at which the commit record starts.
            input.split_off(..9)?;
            Message::Commit { end: parse_lsn(input)?, time: time(input)? }
        }
        b'R' => Message::Relation(parse_relation(input)?),
        operation @ (b'I' | b'U' | b'D') => {
            let (relation, mut old, mut new) = (input.try_get_u32().ok()?, None, None);
            while let Ok(part) = input.try_get_u8() {
                match part {
                    b'K' | b'O' => old = Some(parse_tuple(input)?),
                    b'N' => new = Some(parse_tuple(input)?),
                    _ => return None,
                }
            }
            Message::Row { relation, is_update: operation == b'U', old, new }
        }
        b'T' => {
            let count = input.try_get_u32().ok()?;
            input.split_off(..1)?;
            Message::Truncate((0..count).map(|_| input.try_get_u32().ok()).collect::<Option<_>>()?)
        }
        b'Y' | b'O' => Message::Ignored,
        _ => return None,
    })
}

fn parse_lsn(input: &mut &[u8]) -> Option<Lsn> {
    input.try_get_u64().ok().map(Lsn)
}

fn parse_relation(input: &mut &[u8]) -> Option<Relation> {
    let oid = input.try_get_u32().ok()?;
    let (_schema, _name, _identity) = (parse_string(input)?, parse_string(input)?, input.try_get_u8().ok()?);
    let columns = (0..input.try_get_u16().ok()?).map(|_| {
        Some(RelationColumn {
            in_replica_identity: input.try_get_u8().ok()? & 1 == 1,
            name: parse_string(input)?,
            type_oid: input.try_get_u32().ok()?,
            modifier: input.try_get_i32().ok()?,
        })
    });
    Some(Relation { oid, columns: columns.collect::<Option<_>>()? })
}

fn parse_string(input: &mut &[u8]) -> Option<String> {
    let (_, text) = input.split_off(..=memchr::memchr(0, input)?)?.split_last()?;
    String::from_utf8(text.to_vec()).ok()
}

fn parse_tuple<'a>(input: &mut &'a [u8]) -> Option<Tuple<'a>> {
    let count = input.try_get_u16().ok()?.into();
    let mut cells = Vec::with_capacity(count);
    for _ in 0..count {
        cells.push(match input.try_get_u8().ok()? {
            b'n' => Cell::Null,
            b'u' => Cell::Unchanged,
            b't' => {
                let length = input.try_get_u32().ok()? as usize;
                Cell::Text(input.split_off(..length)?)
            }
            _ => return None,
        });
    }
    Some(cells)
}
