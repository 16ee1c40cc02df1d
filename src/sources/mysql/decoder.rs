//! Decodes the row images of one table map, for one schema of its table.

use std::sync::Arc;

use super::charset::Charset;
use super::row_events::{Cell, ColumnStorage, Operation, RowsEvent, malformed_row_event};
use super::table::MySqlTable;
use super::{defaults, json_diff, mariadb, values};
use crate::changelog::{Datum, OldRowCompleteness, RowKind};
use crate::error::Result;
use crate::sources::rows::RowBuffer;
use crate::sources::values::{BadValue, DecodeResult};

/// The old and new values of some columns in one row of an event.
pub struct ValueChange {
    pub row: usize,
    pub old: Vec<Datum<'static>>,
    /// `None` if the row is deleted.
    pub new: Option<Vec<Datum<'static>>>,
}

pub struct RowDecoder {
    pub table: Arc<MySqlTable>,
    /// The storage format of every column in the binlog's rows.
    pub logged_columns: Vec<ColumnStorage>,
    /// Like `logged_columns`, but without the columns that the user cannot see. MariaDB's hidden hash columns may
    /// follow the table's own columns.
    pub visible_columns: Vec<ColumnStorage>,
    pub charsets: Vec<Option<Arc<Charset>>>,
    pub key: Vec<usize>,
}

/// The before and after images of one changed row. `old` is empty for an insert, and `new` is empty for a delete.
#[derive(Default)]
pub struct RowImages<'a> {
    pub old: Vec<Cell<'a>>,
    pub new: Vec<Cell<'a>>,
}

/// Removes the items at the given positions, which must be in ascending order.
pub fn remove_positions<T>(items: &mut Vec<T>, positions: &[usize]) {
    let mut all_positions = 0..;
    items.retain(|_| all_positions.next().is_some_and(|position| positions.binary_search(&position).is_err()));
}

impl RowDecoder {
    /// Reads the next row's images. Returns false at the end of the event. A value that the new image omits is taken
    /// from the old image, if it is present there.
    pub fn next_row<'a>(&self, event: &mut RowsEvent<'a>, images: &mut RowImages<'a>) -> Result<bool> {
        if event.images.is_empty() {
            return Ok(false);
        }
        if event.operation != Operation::Insert {
            event.next_image(false, &self.logged_columns, &mut images.old).ok_or_else(malformed_row_event)?;
        }
        if event.operation != Operation::Delete {
            event.next_image(true, &self.logged_columns, &mut images.new).ok_or_else(malformed_row_event)?;
        }
        if let Some(places) = &self.table.ungranted_positions {
            remove_positions(&mut images.old, places);
            remove_positions(&mut images.new, places);
            // A trailing column that the user cannot see must not make the old row look partial.
            images.old.truncate(self.table.columns.len());
        }
        if !event.has_full_images {
            for ((new, old), column) in images.new.iter_mut().zip(&images.old).zip(&self.table.columns) {
                *new = if *new == Cell::Absent && !column.may_change_unlogged { *old } else { *new };
            }
        }
        Ok(true)
    }

    /// Whether an update changes the row's key. In a table without a key, every update does.
    pub fn changes_key(&self, RowImages { old, new }: &RowImages) -> bool {
        let differs = self.key.is_empty() || self.key.iter().any(|&index| old.get(index) != new.get(index));
        differs && !old.is_empty() && !new.is_empty()
    }

    #[inline(always)]
    pub fn append(&self, rows: &mut RowBuffer, images: &RowImages) -> Result<()> {
        let key_changed = self.changes_key(images);
        if key_changed || images.new.is_empty() {
            self.append_old_image(rows, &images.old, RowKind::Delete)?;
        } else if rows.needs_old_images && !images.old.is_empty() && !images.old.contains(&Cell::Absent) {
            self.append_old_image(rows, &images.old, RowKind::Before)?;
        }
        if images.new.is_empty() {
            return Ok(());
        }
        for (index, cell) in images.new[..self.table.columns.len()].iter().enumerate() {
            match (cell, images.old.get(index)) {
                (Cell::Absent, Some(_)) => rows.put_absent(index, key_changed)?,
                (_, old) => rows.put(index, self.decode_cell(index, *cell, old))?,
            }
        }
        rows.builder.end_row(if key_changed || images.old.is_empty() { RowKind::Insert } else { RowKind::Update });
        Ok(())
    }

    pub fn append_old_image(&self, rows: &mut RowBuffer, image: &[Cell], kind: RowKind) -> Result<()> {
        let mut completeness = OldRowCompleteness::Whole;
        for (index, cell) in image[..self.table.columns.len()].iter().enumerate() {
            let wanted = rows.needs_old_images && matches!(cell, Cell::Value(_) | Cell::Null);
            if wanted || self.key.is_empty() || self.key.contains(&index) {
                rows.put(index, self.decode_cell(index, *cell, None))?;
            } else {
                rows.put(index, Ok(Datum::Null))?;
                completeness = OldRowCompleteness::Partial;
            }
        }
        rows.builder.end_row_with(kind, completeness);
        Ok(())
    }

    /// Decodes the value of one cell. A column that an insert leaves out has its default.
    #[inline(always)]
    pub fn decode_cell<'a>(&'a self, index: usize, cell: Cell<'a>, old: Option<&Cell>) -> DecodeResult<'a> {
        let (column, charset) = (&self.table.columns[index], self.charsets[index].as_deref());
        match (cell, old) {
            (Cell::Null, _) => Ok(Datum::Null),
            (Cell::Value(bytes), _) if !self.visible_columns[index].is_compressed() => {
                values::decode(column, charset, bytes)
            }
            (Cell::Value(bytes), _) => {
                let bytes = mariadb::inflate(bytes).ok_or(BadValue::Malformed)?;
                Ok(Datum::into_owned(values::decode_not_inlined(column, charset, &bytes)?))
            }
            (Cell::JsonDiff(differences), Some(Cell::Value(document))) => {
                json_diff::apply(document, differences).map(Datum::text).ok_or(BadValue::Malformed)
            }
            (Cell::JsonDiff(_), _) => Err(BadValue::Malformed),
            (Cell::Absent, _) => defaults::value(column).ok_or(BadValue::Malformed),
        }
    }

    /// Returns the old and new values of the named columns for each row that the event deletes or in which it changes
    /// them. Returns `None` if the event lacks those values.
    pub fn value_changes(&self, names: &[String], mut event: RowsEvent) -> Option<Vec<ValueChange>> {
        let columns = self.table.positions_of(names)?;
        let values = |image: &[Cell]| {
            let value = |&index: &usize| {
                let cell = Some(image[index]).filter(|cell| *cell != Cell::Absent)?;
                self.decode_cell(index, cell, None).ok().map(Datum::into_owned)
            };
            columns.iter().map(value).collect::<Option<Vec<_>>>()
        };
        let (mut images, mut changes) = (RowImages::default(), Vec::new());
        let mut row = 0;
        while self.next_row(&mut event, &mut images).ok()? {
            let RowImages { old, new } = &images;
            if new.is_empty() || columns.iter().any(|&index| old[index] != new[index]) {
                let new = if new.is_empty() { None } else { Some(values(new)?) };
                changes.push(ValueChange { row, old: values(old)?, new });
            }
            row += 1;
        }
        Some(changes)
    }
}
