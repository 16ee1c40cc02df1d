//! Parses the binlog's table map events and row events. The driver's decoder is not used, because it loses the
//! signedness of integers and builds a tree for each row.

use super::codes::column::{
    BIGINT, BIT, BLOB, CHAR, COMPRESSED_BLOB, COMPRESSED_VARCHAR, DATE, DATETIME, DECIMAL, DOUBLE, ENUM, FLOAT,
    GEOMETRY, INT, JSON, MEDIUMINT, SET, SMALLINT, TIME, TIMESTAMP, TINYINT, VARCHAR, VECTOR, YEAR,
};
use super::codes::event::{
    COMPRESSED_INSERT_ROWS, COMPRESSED_INSERT_ROWS_V1, COMPRESSED_UPDATE_ROWS, COMPRESSED_UPDATE_ROWS_V1, INSERT_ROWS,
    INSERT_ROWS_V1, PARTIAL_UPDATE_ROWS, UPDATE_ROWS, UPDATE_ROWS_V1, has_compressed_rows,
};
use super::values::{decimal_size, little_endian};
use crate::changelog::TableId;
use crate::error::Error;
use crate::sources::mysql_dialect::ColumnType;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Insert,
    Update,
    Delete,
}

pub fn malformed_row_event() -> Error {
    Error::data("the log has a row event that cannot be read").help("sync into a new warehouse, and report this")
}

/// How one column's values are stored, as a table map says.
#[derive(Clone, Copy, PartialEq)]
pub struct ColumnStorage {
    type_code: u8,
    metadata: [u8; 2],
    width: Width,
}

#[derive(Clone, Copy, PartialEq)]
enum Width {
    Fixed(usize),
    /// The value is prefixed with its length. The prefix takes this many bytes.
    LengthPrefixed(usize),
}

pub struct TableMap {
    pub table: TableId,
    /// `None` if a column is of a type that is not known here.
    pub columns: Option<Vec<ColumnStorage>>,
}

/// The number by which row events refer to a table map. Both kinds of event start with it.
pub fn table_map_id(event: &[u8]) -> Option<u64> {
    event.get(..6).map(little_endian)
}

pub fn packed_integer(input: &mut &[u8]) -> Option<usize> {
    let width = match *input.split_off_first()? {
        small @ ..=250 => return Some(small.into()),
        252 => 2,
        253 => 3,
        _ => 8,
    };
    Some(little_endian(input.split_off(..width)?) as usize)
}

impl TableMap {
    pub fn parse(event: &[u8]) -> Option<Self> {
        let input = &mut event.get(8..)?;
        let mut name = || {
            let length = packed_integer(input)?;
            String::from_utf8(input.split_off(..=length)?[..length].to_vec()).ok()
        };
        let table = TableId::new(name()?, name()?);
        let count = packed_integer(input)?;
        let codes = input.split_off(..count)?;
        packed_integer(input)?;
        Some(Self { table, columns: codes.iter().map(|code| ColumnStorage::parse(*code, input)).collect() })
    }
}

impl ColumnStorage {
    fn parse(mut type_code: u8, details: &mut &[u8]) -> Option<Self> {
        let mut metadata = [0; 2];
        let length = match type_code {
            VARCHAR | COMPRESSED_VARCHAR | CHAR | BIT | DECIMAL => 2,
            FLOAT | DOUBLE | TIMESTAMP | DATETIME | TIME | BLOB | COMPRESSED_BLOB | VECTOR | JSON | GEOMETRY => 1,
            _ => 0,
        };
        metadata[..length].copy_from_slice(details.split_off(..length)?);
        let [first, second] = metadata.map(usize::from);
        let width = match type_code {
            TINYINT | YEAR => Width::Fixed(1),
            SMALLINT => Width::Fixed(2),
            MEDIUMINT | DATE => Width::Fixed(3),
            INT | FLOAT => Width::Fixed(4),
            DOUBLE | BIGINT => Width::Fixed(8),
            VARCHAR | COMPRESSED_VARCHAR => Width::LengthPrefixed(if second > 0 { 2 } else { 1 }),
            BIT => Width::Fixed(second + usize::from(first > 0)),
            TIMESTAMP => Width::Fixed(4 + first.div_ceil(2)),
            DATETIME => Width::Fixed(5 + first.div_ceil(2)),
            TIME => Width::Fixed(3 + first.div_ceil(2)),
            DECIMAL => Width::Fixed(decimal_size(metadata[0], metadata[1])),
            BLOB | COMPRESSED_BLOB | VECTOR | JSON | GEOMETRY => Width::LengthPrefixed(first),
            // ENUM and SET have CHAR's type code, with their real code in the first metadata byte. A long CHAR uses two
            // bits of that byte for its length.
            CHAR if matches!(metadata[0], ENUM | SET) => {
                type_code = metadata[0];
                Width::Fixed(second)
            }
            CHAR => Width::LengthPrefixed(if first & 0x30 == 0x30 { 1 } else { 2 }),
            _ => return None,
        };
        Some(Self { type_code, metadata, width })
    }

    /// Whether this is one of MariaDB's COMPRESSED columns.
    pub fn is_compressed(&self) -> bool {
        matches!(self.type_code, COMPRESSED_BLOB | COMPRESSED_VARCHAR)
    }

    /// Whether a column of that kind is stored like this.
    pub fn can_store(&self, kind: &ColumnType) -> bool {
        match (kind, self.type_code) {
            (ColumnType::Integer { bytes, .. }, TINYINT | SMALLINT | MEDIUMINT | INT | BIGINT) => {
                self.width == Width::Fixed((*bytes).into())
            }
            (ColumnType::Decimal { precision, scale }, DECIMAL) => self.metadata == [*precision, *scale],
            (ColumnType::Bit { width }, BIT) => self.metadata == [width % 8, width / 8],
            (ColumnType::Timestamp { digits }, TIMESTAMP)
            | (ColumnType::DateTime { digits }, DATETIME)
            | (ColumnType::Time { digits }, TIME) => self.metadata[0] == *digits,
            (ColumnType::Text(_) | ColumnType::Bytes { .. }, code) => {
                matches!(code, CHAR | VARCHAR | COMPRESSED_VARCHAR | BLOB | COMPRESSED_BLOB)
            }
            (ColumnType::Geometry, GEOMETRY) | (ColumnType::Uuid | ColumnType::Inet4 | ColumnType::Inet6, CHAR) => true,
            (ColumnType::Float, FLOAT)
            | (ColumnType::Double, DOUBLE)
            | (ColumnType::Date, DATE)
            | (ColumnType::Year, YEAR) => true,
            (ColumnType::Json, JSON) | (ColumnType::Enum(_), ENUM) | (ColumnType::Set(_), SET) => true,
            _ => false,
        }
    }
}

/// One column's part of a row image.
#[derive(Clone, Copy, PartialEq)]
pub enum Cell<'a> {
    /// The image does not have this column.
    Absent,
    Null,
    Value(&'a [u8]),
    /// The diff of a partially updated JSON value.
    JsonDiff(&'a [u8]),
}

#[derive(Clone, Copy)]
pub struct RowsEvent<'a> {
    /// The number of the table map that describes the rows.
    pub table_map_id: u64,
    pub operation: Operation,
    /// Whether foreign keys may have changed other rows without row events of their own.
    pub may_hide_cascades: bool,
    /// Whether this is the last row event of its statement.
    pub ends_statement: bool,
    /// Whether every image has every column's value.
    pub has_full_images: bool,
    /// Whether MariaDB has compressed the images.
    pub is_compressed: bool,
    has_json_diffs: bool,
    /// Two bitmaps of the columns that are present: one for the old images and one for the new images.
    column_bitmaps: [&'a [u8]; 2],
    /// One image for each inserted or deleted row, and two for each updated one.
    pub images: &'a [u8],
}

impl<'a> RowsEvent<'a> {
    pub fn parse(code: u8, event: &'a [u8]) -> Option<Self> {
        let operation = match code {
            INSERT_ROWS | INSERT_ROWS_V1 | COMPRESSED_INSERT_ROWS | COMPRESSED_INSERT_ROWS_V1 => Operation::Insert,
            UPDATE_ROWS | UPDATE_ROWS_V1 | PARTIAL_UPDATE_ROWS | COMPRESSED_UPDATE_ROWS | COMPRESSED_UPDATE_ROWS_V1 => {
                Operation::Update
            }
            _ => Operation::Delete,
        };
        let mut input = event.get(6..)?;
        let flags = little_endian(input.split_off(..2)?);
        // Version 2 of the event has a variable-length block of extra data after its flags.
        if matches!(code, INSERT_ROWS..=PARTIAL_UPDATE_ROWS | COMPRESSED_INSERT_ROWS..) {
            input.split_off(..little_endian(input.get(..2)?) as usize)?;
        }
        let count = packed_integer(&mut input)?;
        let first = input.split_off(..count.div_ceil(8))?;
        let column_bitmaps =
            [first, if operation == Operation::Update { input.split_off(..first.len())? } else { first }];
        let has_json_diffs = code == PARTIAL_UPDATE_ROWS;
        Some(Self {
            table_map_id: table_map_id(event)?,
            operation,
            // The log hides no cascade if foreign key checks were off, or if the server logs the actions of the keys
            // itself, as MySQL does from 9.6 on.
            may_hide_cascades: flags & (2 | 16) == 0,
            ends_statement: flags & 1 != 0,
            has_full_images: !has_json_diffs
                && column_bitmaps.iter().all(|bits| (0..count).all(|column| is_bit_set(bits, column))),
            is_compressed: has_compressed_rows(code),
            has_json_diffs,
            column_bitmaps,
            images: input,
        })
    }

    /// Splits the next image into one cell for each column. `new` says whether it is a row's new image or its old one.
    #[inline(always)]
    pub fn next_image(&mut self, new: bool, columns: &[ColumnStorage], cells: &mut Vec<Cell<'a>>) -> Option<()> {
        let mut as_differences = &[][..];
        if new && self.has_json_diffs && packed_integer(&mut self.images)? & 1 == 1 {
            as_differences = self
                .images
                .split_off(..columns.iter().filter(|column| column.type_code == JSON).count().div_ceil(8))?;
        }
        let is_present = |column| self.has_full_images || is_bit_set(self.column_bitmaps[usize::from(new)], column);
        let count = if self.has_full_images {
            columns.len()
        } else {
            (0..columns.len()).filter(|index| is_present(*index)).count()
        };
        let mut input = self.images;
        let nulls = input.split_off(..count.div_ceil(8))?;
        let (mut values, mut documents) = (0, 0);
        cells.clear();
        for (index, column) in columns.iter().enumerate() {
            documents += usize::from(column.type_code == JSON);
            if !is_present(index) {
                cells.push(Cell::Absent);
                continue;
            }
            values += 1;
            cells.push(match column.width {
                _ if is_bit_set(nulls, values - 1) => Cell::Null,
                Width::Fixed(length) => Cell::Value(input.split_off(..length)?),
                Width::LengthPrefixed(bytes) => {
                    let length = little_endian(input.split_off(..bytes)?) as usize;
                    let differs = column.type_code == JSON && is_bit_set(as_differences, documents - 1);
                    input.split_off(..length).map(if differs { Cell::JsonDiff } else { Cell::Value })?
                }
            });
        }
        // Reject an image that consumes no input, because the caller would otherwise loop forever.
        (std::mem::replace(&mut self.images, input).len() > input.len() || new && self.operation == Operation::Update)
            .then_some(())
    }
}

fn is_bit_set(bitmap: &[u8], index: usize) -> bool {
    bitmap.get(index / 8).is_some_and(|bits| bits >> (index % 8) & 1 == 1)
}
