//! The binlog's table maps and row events. The driver's own decoder loses signedness and builds a tree for each row.

use super::types::Kind;
use super::values::{decimal_size, little_endian};
use crate::changelog::TableId;

/// How one column's values are stored, as a table map says.
#[derive(Clone, Copy)]
pub struct Stored {
    code: u8,
    detail: [u8; 2],
    width: Width,
}

#[derive(Clone, Copy, PartialEq)]
enum Width {
    Fixed(usize),
    /// The value follows its length, which takes this many bytes.
    Counted(usize),
}

pub struct TableMap {
    pub table: TableId,
    /// `None` if a column is of a type that is not known here.
    pub columns: Option<Vec<Stored>>,
}

/// The number by which row events refer to a table map. Both kinds of event start with it.
pub fn table_number(event: &[u8]) -> Option<u64> {
    event.get(..6).map(little_endian)
}

fn packed_integer(input: &mut &[u8]) -> Option<usize> {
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
        Some(Self { table, columns: codes.iter().map(|code| Stored::parse(*code, input)).collect() })
    }
}

impl Stored {
    fn parse(mut code: u8, details: &mut &[u8]) -> Option<Self> {
        let mut detail = [0; 2];
        let length = match code {
            15 | 16 | 246 | 254 => 2,
            4 | 5 | 17..=19 | 242 | 245 | 252 | 255 => 1,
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
            15 => Width::Counted(if second > 0 { 2 } else { 1 }),
            16 => Width::Fixed(second + usize::from(first > 0)),
            17 => Width::Fixed(4 + first.div_ceil(2)),
            18 => Width::Fixed(5 + first.div_ceil(2)),
            19 => Width::Fixed(3 + first.div_ceil(2)),
            246 => Width::Fixed(decimal_size(detail[0], detail[1])),
            242 | 245 | 252 | 255 => Width::Counted(first),
            // ENUM and SET hide behind CHAR's code, and a long CHAR borrows two bits of that for its length.
            254 if matches!(first, 247 | 248) => {
                code = detail[0];
                Width::Fixed(second)
            }
            254 => Width::Counted(if first & 0x30 == 0x30 { 1 } else { 2 }),
            _ => return None,
        };
        Some(Self { code, detail, width })
    }

    /// Whether a column of that kind is stored like this.
    pub fn fits(&self, kind: &Kind) -> bool {
        match (kind, self.code) {
            (Kind::Integer { bytes, .. }, 1 | 2 | 3 | 8 | 9) => self.width == Width::Fixed((*bytes).into()),
            (Kind::Decimal { precision, scale }, 246) => self.detail == [*precision, *scale],
            (Kind::Bit { width }, 16) => self.detail == [width % 8, width / 8],
            (Kind::Timestamp { digits }, 17) | (Kind::DateTime { digits }, 18) | (Kind::Time { digits }, 19) => {
                self.detail[0] == *digits
            }
            (Kind::Text { .. } | Kind::Bytes { .. }, code) => matches!(code, 15 | 252 | 254),
            (Kind::Float, 4) | (Kind::Double, 5) | (Kind::Date, 10) | (Kind::Year, 13) => true,
            (Kind::Json, 245) | (Kind::Enum(_), 247) | (Kind::Set(_), 248) => true,
            _ => false,
        }
    }
}

#[derive(Clone, Copy)]
pub struct RowsEvent<'a> {
    pub foreign_keys_checked: bool,
    /// Whether every image has every column.
    pub whole_rows: bool,
    /// One image for each inserted or deleted row, and two for each updated one.
    pub images: &'a [u8],
}

impl<'a> RowsEvent<'a> {
    /// Version 2 of the event has room for extras after its flags.
    pub fn parse(event: &'a [u8], has_extras: bool, is_update: bool) -> Option<Self> {
        let mut input = event.get(6..)?;
        let flags = little_endian(input.split_off(..2)?);
        if has_extras {
            input.split_off(..little_endian(input.get(..2)?) as usize)?;
        }
        let count = packed_integer(&mut input)?;
        let mut whole_rows = true;
        for _ in 0..=u8::from(is_update) {
            let present = input.split_off(..count.div_ceil(8))?;
            whole_rows &= (0..count).all(|column| bit(present, column));
        }
        Some(Self { foreign_keys_checked: flags & 2 == 0, whole_rows, images: input })
    }

    /// Splits the next whole image into `cells`, with `None` for NULL.
    pub fn next_image(&mut self, columns: &[Stored], cells: &mut Vec<Option<&'a [u8]>>) -> Option<()> {
        let nulls = self.images.split_off(..columns.len().div_ceil(8).max(1))?;
        cells.clear();
        for (index, column) in columns.iter().enumerate() {
            cells.push(match column.width {
                _ if bit(nulls, index) => None,
                Width::Fixed(length) => Some(self.images.split_off(..length)?),
                Width::Counted(bytes) => {
                    let length = little_endian(self.images.split_off(..bytes)?) as usize;
                    Some(self.images.split_off(..length)?)
                }
            });
        }
        Some(())
    }
}

fn bit(bitmap: &[u8], index: usize) -> bool {
    bitmap[index / 8] >> (index % 8) & 1 == 1
}
