//! One message from a queue or a file, and the metadata columns that record where it came from.

use std::fmt::{self, Display};

use crate::changelog::{DataType, Datum};
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::settings::choice;
use crate::sources::columns::Cell;
use crate::sources::dead_letters::DeadLetter;

pub struct Message<'a> {
    /// The topic or the file.
    pub origin: &'a str,
    /// The table name to use if the message does not name a table.
    pub default_table: &'a str,
    pub position: MessagePosition,
    pub time: Option<Millis>,
    pub key: Option<&'a [u8]>,
    /// The message's body. A tombstone has none.
    pub value: Option<&'a [u8]>,
    /// Whether all messages of the origin arrive in a single order. This is false for a topic with several partitions.
    pub is_totally_ordered: bool,
    /// Whether its topic keeps only the last message of each key.
    pub is_compacted: bool,
    pub other_partitions: OtherPartitions,
    /// For a message from inlet's own sink, the writer's id and its generation. The generation is a number that
    /// increases whenever that writer empties the table.
    pub generation: Option<(&'a str, i64)>,
}

impl Message<'_> {
    pub(super) fn to_dead_letter(&self, error: &Error) -> DeadLetter {
        DeadLetter {
            topic: self.origin.to_owned(),
            partition: self.position.partition(),
            offset: MetadataColumn::Offset.value_for(self).map_or(Datum::Null, |cell| cell.value.into_owned()),
            time: self.time,
            key: self.key.map(<[u8]>::to_vec),
            value: self.value.map(<[u8]>::to_vec),
            error: error.to_string(),
        }
    }
}

/// How the reader of a message has access to the partitions other than the message's own.
#[derive(Clone, Copy, PartialEq)]
pub enum OtherPartitions {
    /// The reader reads them all, and can deliver their messages again.
    Rereadable,
    /// The reader reads them all, but only once.
    ReadOnce,
    /// Other members of the consumer group may read them.
    Shared,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum MessagePosition {
    Line(u64),
    Offset {
        partition: i32,
        offset: i64,
    },
    /// The position of a Pulsar message. `index` is its position within a batch.
    Entry {
        partition: i32,
        ledger: i64,
        entry: i64,
        index: usize,
    },
}

impl MessagePosition {
    pub(super) fn of_dead_letter(letter: &DeadLetter) -> Option<Self> {
        Some(match (letter.partition, &letter.offset) {
            (None, Datum::Integer(line)) => Self::Line((*line).try_into().ok()?),
            (Some(partition), Datum::Integer(offset)) => Self::Offset { partition, offset: *offset },
            (Some(partition), Datum::Text(id)) => {
                let (ledger, rest) = id.split_once(':')?;
                let (entry, index) = rest.split_once(':')?;
                Self::Entry {
                    partition,
                    ledger: ledger.parse().ok()?,
                    entry: entry.parse().ok()?,
                    index: index.parse().ok()?,
                }
            }
            _ => return None,
        })
    }

    /// Returns `None` for a line of a file.
    #[inline]
    pub fn partition(self) -> Option<i32> {
        match self {
            Self::Line(_) => None,
            Self::Offset { partition, .. } | Self::Entry { partition, .. } => Some(partition),
        }
    }
}

impl Display for MessagePosition {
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
pub enum MetadataColumn {
    Topic,
    Partition,
    Offset,
    Timestamp,
}

impl MetadataColumn {
    pub const ALL: &[(&str, MetadataColumn)] = &[
        ("topic", Self::Topic),
        ("partition", Self::Partition),
        ("offset", Self::Offset),
        ("timestamp", Self::Timestamp),
    ];

    pub fn parse(name: &str) -> Result<Self, String> {
        choice(Self::ALL)(name)
    }

    /// Returns this metadata's value for a message, or `None` if the source does not provide it.
    pub fn value_for<'a>(self, message: &Message<'a>) -> Option<Cell<'a>> {
        let integer = |value, data_type| Cell::new(Datum::Integer(value), data_type);
        Some(match (self, message.position) {
            (Self::Topic, _) => Cell::text(message.origin),
            (Self::Timestamp, _) => integer(message.time?.0.checked_mul(1000)?, &DataType::TimestampTz),
            (Self::Partition, position) => integer(position.partition()?.into(), &DataType::Int),
            (Self::Offset, MessagePosition::Line(line)) => integer(line as i64, &DataType::BigInt),
            (Self::Offset, MessagePosition::Offset { offset, .. }) => integer(offset, &DataType::BigInt),
            (Self::Offset, MessagePosition::Entry { ledger, entry, index, .. }) => {
                Cell::text(format!("{ledger}:{entry}:{index}"))
            }
        })
    }
}

/// Returns the message as text, without a byte-order mark or surrounding whitespace.
pub fn message_text(bytes: &[u8]) -> Result<&str> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii();
    simdutf8::basic::from_utf8(bytes).map_err(|_| {
        Error::data("it is not UTF-8").help("write JSON as uncompressed UTF-8, or gzip it as a whole file")
    })
}
