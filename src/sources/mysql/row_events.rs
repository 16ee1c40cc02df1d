//! Parses the binlog's table map events and row events. The driver's decoder is not used, because it loses the
//! signedness of integers and builds a tree for each row.

use super::values::{decimal_size, little_endian};
use crate::changelog::TableId;
use crate::error::Error;
use crate::sources::mysql_dialect::ColumnType;

/// The type code of a table map event.
pub const TABLE_MAP: u8 = 19;
/// The type code of a JSON column.
const JSON: u8 = 245;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Insert,
    Update,
    Delete,
}

pub fn malformed() -> Error {
    Error::data("the log has a row event that cannot be read").help("sync into a new warehouse, and report this")
}

/// How one column's values are stored, as a table map says.
#[derive(Clone, Copy, PartialEq)]
pub struct ColumnStorage {
    code: u8,
    detail: [u8; 2],
    width: Width,
}

#[derive(Clone, Copy, PartialEq)]
enum Width {
    Fixed(usize),
    /// The value is prefixed with its length. The prefix takes this many bytes.
    Counted(usize),
}

pub struct TableMap {
    pub table: TableId,
    /// `None` if a column is of a type that is not known here.
    pub columns: Option<Vec<ColumnStorage>>,
}

/// The number by which row events refer to a table map. Both kinds of event start with it.
pub fn table_number(event: &[u8]) -> Option<u64> {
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
    fn parse(mut code: u8, details: &mut &[u8]) -> Option<Self> {
        let mut detail = [0; 2];
        let length = match code {
            15 | 16 | 141 | 246 | 254 => 2,
            4 | 5 | 17..=19 | 140 | 242 | JSON | 252 | 255 => 1,
            _ => 0,
        };
        detail[..length].copy_from_slice(details.split_off(..length)?);
        let [first, second] = detail.map(usize::from);
        let width = match code {
            1 | 13 => Width::Fixed(1),
            2 => Width::Fixed(2),
            9 | 10 => Width::Fixed(3),
            3 | 4 => Width::Fixed(4),
            5 | 8 => Width::Fixed(8),
            15 | 141 => Width::Counted(if second > 0 { 2 } else { 1 }),
            16 => Width::Fixed(second + usize::from(first > 0)),
            17 => Width::Fixed(4 + first.div_ceil(2)),
            18 => Width::Fixed(5 + first.div_ceil(2)),
            19 => Width::Fixed(3 + first.div_ceil(2)),
            246 => Width::Fixed(decimal_size(detail[0], detail[1])),
            140 | 242 | JSON | 252 | 255 => Width::Counted(first),
            // ENUM and SET have CHAR's type code, with their real code in the first metadata byte. A long CHAR uses two
            // bits of that byte for its length.
            254 if matches!(first, 247 | 248) => {
                code = detail[0];
                Width::Fixed(second)
            }
            254 => Width::Counted(if first & 0x30 == 0x30 { 1 } else { 2 }),
            _ => return None,
        };
        Some(Self { code, detail, width })
    }

    /// Whether this is one of MariaDB's COMPRESSED columns.
    pub fn is_compressed(&self) -> bool {
        matches!(self.code, 140 | 141)
    }

    /// Whether a column of that kind is stored like this.
    pub fn can_store(&self, kind: &ColumnType) -> bool {
        match (kind, self.code) {
            (ColumnType::Integer { bytes, .. }, 1 | 2 | 3 | 8 | 9) => self.width == Width::Fixed((*bytes).into()),
            (ColumnType::Decimal { precision, scale }, 246) => self.detail == [*precision, *scale],
            (ColumnType::Bit { width }, 16) => self.detail == [width % 8, width / 8],
            (ColumnType::Timestamp { digits }, 17)
            | (ColumnType::DateTime { digits }, 18)
            | (ColumnType::Time { digits }, 19) => self.detail[0] == *digits,
            (ColumnType::Text(_) | ColumnType::Bytes { .. }, code) => matches!(code, 15 | 140 | 141 | 252 | 254),
            (ColumnType::Geometry, 255) | (ColumnType::Uuid | ColumnType::Inet4 | ColumnType::Inet6, 254) => true,
            (ColumnType::Float, 4) | (ColumnType::Double, 5) | (ColumnType::Date, 10) | (ColumnType::Year, 13) => true,
            (ColumnType::Json, JSON) | (ColumnType::Enum(_), 247) | (ColumnType::Set(_), 248) => true,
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
    Differences(&'a [u8]),
}

#[derive(Clone, Copy)]
pub struct RowsEvent<'a> {
    /// The number of the table map that describes the rows.
    pub map_number: u64,
    pub operation: Operation,
    /// Whether foreign keys may have changed other rows without row events of their own.
    pub hides_cascades: bool,
    /// Whether this is the last row event of its statement.
    pub ends_statement: bool,
    /// Whether every image has every column's value.
    pub whole_rows: bool,
    /// Whether MariaDB has compressed the images.
    pub compressed: bool,
    has_differences: bool,
    /// Two bitmaps of the columns that are present: one for the old images and one for the new images.
    present: [&'a [u8]; 2],
    /// One image for each inserted or deleted row, and two for each updated one.
    pub images: &'a [u8],
}

impl<'a> RowsEvent<'a> {
    pub fn parse(code: u8, event: &'a [u8]) -> Option<Self> {
        let operation = match code {
            23 | 30 | 166 | 169 => Operation::Insert,
            24 | 31 | 39 | 167 | 170 => Operation::Update,
            _ => Operation::Delete,
        };
        let mut input = event.get(6..)?;
        let flags = little_endian(input.split_off(..2)?);
        // Version 2 of the event has a variable-length block of extra data after its flags.
        if matches!(code, 30..=39 | 169..) {
            input.split_off(..little_endian(input.get(..2)?) as usize)?;
        }
        let count = packed_integer(&mut input)?;
        let first = input.split_off(..count.div_ceil(8))?;
        let present = [first, if operation == Operation::Update { input.split_off(..first.len())? } else { first }];
        let has_differences = code == 39;
        Some(Self {
            map_number: table_number(event)?,
            operation,
            // The log hides no cascade if foreign key checks were off, or if the server logs the actions of the keys
            // itself, as MySQL does from 9.6 on.
            hides_cascades: flags & (2 | 16) == 0,
            ends_statement: flags & 1 != 0,
            whole_rows: !has_differences && present.iter().all(|bits| (0..count).all(|column| bit(bits, column))),
            compressed: code >= 166,
            has_differences,
            present,
            images: input,
        })
    }

    /// Splits the next image into one cell for each column. `new` says whether it is a row's new image or its old one.
    #[inline(always)]
    pub fn next_image(&mut self, new: bool, columns: &[ColumnStorage], cells: &mut Vec<Cell<'a>>) -> Option<()> {
        let mut as_differences = &[][..];
        if new && self.has_differences && packed_integer(&mut self.images)? & 1 == 1 {
            as_differences =
                self.images.split_off(..columns.iter().filter(|column| column.code == JSON).count().div_ceil(8))?;
        }
        let is_present = |column| self.whole_rows || bit(self.present[usize::from(new)], column);
        let count =
            if self.whole_rows { columns.len() } else { (0..columns.len()).filter(|index| is_present(*index)).count() };
        let mut input = self.images;
        let nulls = input.split_off(..count.div_ceil(8))?;
        let (mut values, mut documents) = (0, 0);
        cells.clear();
        for (index, column) in columns.iter().enumerate() {
            documents += usize::from(column.code == JSON);
            if !is_present(index) {
                cells.push(Cell::Absent);
                continue;
            }
            values += 1;
            cells.push(match column.width {
                _ if bit(nulls, values - 1) => Cell::Null,
                Width::Fixed(length) => Cell::Value(input.split_off(..length)?),
                Width::Counted(bytes) => {
                    let length = little_endian(input.split_off(..bytes)?) as usize;
                    let differs = column.code == JSON && bit(as_differences, documents - 1);
                    input.split_off(..length).map(if differs { Cell::Differences } else { Cell::Value })?
                }
            });
        }
        // Reject an image that consumes no input, because the caller would otherwise loop forever.
        (std::mem::replace(&mut self.images, input).len() > input.len() || new && self.operation == Operation::Update)
            .then_some(())
    }
}

fn bit(bitmap: &[u8], index: usize) -> bool {
    bitmap.get(index / 8).is_some_and(|bits| bits >> (index % 8) & 1 == 1)
}
