//! One message as a queue or a file hands it over, and the columns that say where it came from.

use std::fmt::{self, Display};

use crate::changelog::{DataType, Datum};
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::settings::choice;
use crate::sources::columns::Cell;

pub struct Message<'a> {
    /// The topic or the file.
    pub origin: &'a str,
    /// The table, if the message names none.
    pub table: &'a str,
    pub place: Place,
    pub time: Option<Millis>,
    pub key: Option<&'a [u8]>,
    /// The message's body. A tombstone has none.
    pub value: Option<&'a [u8]>,
    /// Whether all messages of its origin come in one order, as they do not in a topic of several partitions.
    pub totally_ordered: bool,
    /// Whether its topic keeps only the last message of each key.
    pub is_compacted: bool,
    pub other_partitions: OtherPartitions,
    /// For a message from inlet's own sink: who wrote it, and a number that rises whenever that writer empties the
    /// table.
    pub generation: Option<(&'a str, i64)>,
}

/// What a message's reader can do about the partitions that the message is not in.
#[derive(Clone, Copy, PartialEq)]
pub enum OtherPartitions {
    /// The reader reads them all, and can deliver their messages again.
    Rereadable,
    /// The reader reads them all, but only once.
    ReadOnce,
    /// Other members of its group may read them.
    Shared,
}

#[derive(Clone, Copy)]
pub enum Place {
    Line(u64),
    Offset {
        partition: i32,
        offset: i64,
    },
    /// A message of Pulsar. `index` counts within a batch.
    Entry {
        partition: i32,
        ledger: i64,
        entry: i64,
        index: usize,
    },
}

impl Place {
    /// Returns `None` for a line of a file.
    #[inline]
    pub fn partition(self) -> Option<i32> {
        match self {
            Self::Line(_) => None,
            Self::Offset { partition, .. } | Self::Entry { partition, .. } => Some(partition),
        }
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(line) => write!(f, "line {line}"),
            Self::Offset { partition, offset } => write!(f, "partition {partition}, offset {offset}"),
            Self::Entry { partition, ledger, entry, index } => {
                write!(f, "partition {partition}, message {ledger}:{entry}:{index}")
            }
        }
    }
}

#[derive(Clone, Copy)]
pub enum Metadata {
    Topic,
    Partition,
    Offset,
    Timestamp,
}

impl Metadata {
    pub const ALL: &[(&str, Metadata)] = &[
        ("topic", Self::Topic),
        ("partition", Self::Partition),
        ("offset", Self::Offset),
        ("timestamp", Self::Timestamp),
    ];

    pub fn parse(name: &str) -> Result<Self, String> {
        choice(Self::ALL)(name)
    }

    /// Returns `None` where the source has no such thing.
    pub fn of<'a>(self, message: &Message<'a>) -> Option<Cell<'a>> {
        let integer = |value, data_type| Cell::new(Datum::Integer(value), data_type);
        Some(match (self, message.place) {
            (Self::Topic, _) => Cell::text(message.origin),
            (Self::Timestamp, _) => integer(message.time?.0.checked_mul(1000)?, &DataType::TimestampTz),
            (Self::Partition, place) => integer(place.partition()?.into(), &DataType::Int),
            (Self::Offset, Place::Line(line)) => integer(line as i64, &DataType::BigInt),
            (Self::Offset, Place::Offset { offset, .. }) => integer(offset, &DataType::BigInt),
            (Self::Offset, Place::Entry { ledger, entry, index, .. }) => {
                Cell::text(format!("{ledger}:{entry}:{index}"))
            }
        })
    }
}

/// The message as text, without a byte-order mark and the space around it.
pub fn text(bytes: &[u8]) -> Result<&str> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii();
    simdutf8::basic::from_utf8(bytes).map_err(|_| {
        Error::data("it is not UTF-8").help("write JSON as uncompressed UTF-8, or gzip it as a whole file")
    })
}
