//! Converts an event's rows to the types of its table's columns. The table itself is not modified, so a bad message has
//! no effect on it.

use std::borrow::Cow;

use super::connect::iso_8601;
use super::declared::{self, Declarations, Field};
use super::event::{Event, Image, LeftOut, RowChange};
use super::message::{Message, Metadata};
use super::object::string;
use super::placeholder::is_unavailable;
use super::plain::OPERATION;
use crate::changelog::{DataType, Datum, Numeral, RowKind, TableId, is_reserved_name, parse_digits};
use crate::connector::Limits;
use crate::connector::masks::Masks;
use crate::error::{Error, Result};
use crate::sources::columns::{Cell, Columns, Inferred, find};
use crate::sources::documents::{self, ID};

/// The content of one column in a row.
#[derive(Clone, PartialEq)]
pub enum Slot<'a> {
    Missing,
    Value(Datum<'a>),
    Unchanged,
    /// MySQL's zero date, which becomes NULL and is counted.
    ZeroDate,
}

pub struct Row<'a> {
    pub kind: RowKind,
    /// Whether the previous row is the delete of this row's old key.
    pub key_changed: bool,
    pub slots: Vec<Slot<'a>>,
}

pub struct RowConverter<'t, 'a> {
    pub id: &'t TableId,
    /// The table's columns. They are cloned when the event first needs to add or widen a column.
    pub columns: Cow<'t, Columns>,
    pub event: &'a Event<'a>,
    pub message: &'a Message<'a>,
    pub metadata: &'t [(String, Metadata)],
    pub old_images: bool,
    pub limits: Limits,
    pub masks: &'t Masks,
    /// Whether a column was added or widened during this pass over the rows. If so, the rows have to be converted
    /// again.
    pub grew: bool,
}

impl<'a> RowConverter<'_, 'a> {
    pub fn declare(&mut self, declarations: &Declarations) -> Result<()> {
        for (nth, (name, declared)) in declarations.columns.iter().enumerate() {
            let index = self.index(nth, name, |other| declarations.columns.contains_key(other))?;
            if !self.columns.columns[index].takes(&declared.lake) {
                self.grow().columns[index].grow_to(&declared.lake);
            }
        }
        Ok(())
    }

    pub fn rows(&mut self, changes: &'a [RowChange<'a>]) -> Result<Vec<Row<'a>>> {
        let mut rows = Vec::with_capacity(changes.len() + 1);
        loop {
            self.grew = false;
            changes.iter().try_for_each(|change| self.change(change, &mut rows))?;
            if !self.grew {
                return Ok(rows);
            }
            rows.clear();
        }
    }

    fn change(&mut self, change: &'a RowChange<'a>, rows: &mut Vec<Row<'a>>) -> Result<()> {
        let keyless = self.columns.key.is_empty();
        let mut after = change.after.as_ref().map(|image| self.image(image, false)).transpose()?;
        let mut before =
            change.before.as_ref().map(|image| self.image(image, !keyless && !self.old_images)).transpose()?;
        if let Some(after) = &mut after {
            self.add_metadata(after)?;
        }
        if self.grew {
            return Ok(());
        }
        let is_update = after.as_mut().map_or(Ok(false), |after| self.mark_unchanged(after, change))?;
        let key_removed = match keyless {
            true => self.check_without_key(change, [&before, &after]).map(|()| true)?,
            false => self.compare_keys(before.as_mut(), after.as_mut())?,
        };
        let key_changed = key_removed && before.is_some();
        if let Some(mut slots) = before.filter(|_| key_removed || self.old_images) {
            slots.iter_mut().filter(|slot| **slot == Slot::Unchanged).for_each(|slot| *slot = Slot::Missing);
            rows.push(Row {
                kind: if key_removed { RowKind::Delete } else { RowKind::Before },
                key_changed: false,
                slots,
            });
        }
        let kind = if is_update && !key_changed { RowKind::Update } else { RowKind::Insert };
        rows.extend(after.map(|slots| Row { kind, key_changed, slots }));
        Ok(())
    }

    /// Marks the columns that an update has left out. Returns whether the change is an update.
    #[inline]
    fn mark_unchanged(&self, after: &mut [Slot<'a>], change: &RowChange) -> Result<bool> {
        let keeps_left_out = match self.event.left_out {
            LeftOut::Null => false,
            LeftOut::Unchanged => true,
            LeftOut::UnchangedOrNull => !self.columns.key.is_empty(),
        };
        if keeps_left_out && change.is_update {
            after.iter_mut().filter(|slot| matches!(slot, Slot::Missing)).for_each(|slot| *slot = Slot::Unchanged);
        }
        if change.is_update || !after.iter().any(|slot| matches!(slot, Slot::Unchanged)) {
            return Ok(change.is_update);
        }
        // A flattened row without `__op` does not name its operation, but the placeholder shows that it is an update.
        if self.event.is_plain && !self.columns.columns.contains_key(OPERATION) {
            return Ok(true);
        }
        Err(Error::data("a new row has Debezium's placeholder for a value, as when its key has changed")
            .help("give the source table REPLICA IDENTITY FULL, and have Debezium snapshot it again"))
    }

    /// Returns whether the change removes the old key, by a delete or by an update of the key. If one image of an
    /// update lacks a key value, the value is copied from the other image.
    fn compare_keys(
        &self,
        mut before: Option<&mut Vec<Slot<'a>>>,
        mut after: Option<&mut Vec<Slot<'a>>>,
    ) -> Result<bool> {
        let mut key_removed = after.is_none();
        for name in &self.columns.key {
            let missing_key =
                || Error::data(format!("the row has no value for `{name}`, which is in the key of {}", self.id));
            let (index, _) = find(&self.columns.columns, 0, name).ok_or_else(missing_key)?;
            let has_value = |row: &[Slot]| matches!(&row[index], Slot::Value(value) if !value.is_null());
            match (before.as_deref_mut(), after.as_deref_mut()) {
                (Some(old), Some(new)) if has_value(old) && has_value(new) => key_removed |= old[index] != new[index],
                (Some(old), Some(new)) if has_value(new) => old[index] = new[index].clone(),
                (Some(old), Some(new)) if has_value(old) && self.event.is_sparse() => new[index] = old[index].clone(),
                (Some(row), None) | (None, Some(row)) if has_value(row) => {}
                _ => return Err(missing_key()),
            }
        }
        Ok(key_removed)
    }

    fn check_without_key(&self, change: &RowChange, images: [&Option<Vec<Slot>>; 2]) -> Result<()> {
        let partial = |row: &Vec<Slot>| row.contains(&Slot::Unchanged) || row.iter().all(|slot| *slot == Slot::Missing);
        let cause = match images {
            _ if self.columns.columns.is_empty() => "and its first row has no members",
            [None, _] if !change.is_update => return Ok(()),
            _ if !self.metadata.is_empty() => "so with metadata columns its rows cannot be found again",
            [Some(old), new] if !partial(old) && !new.as_ref().is_some_and(partial) => return Ok(()),
            _ => "and the message does not hold the whole row that changes",
        };
        Err(Error::data(format!("{} has no key, {cause}", self.id)))
    }

    fn image(&mut self, image: &'a Image<'a>, only_key: bool) -> Result<Vec<Slot<'a>>> {
        let mut row = Vec::new();
        row.resize_with(self.columns.columns.len(), || Slot::Missing);
        match image {
            Image::Json(members) => {
                for (nth, (name, json)) in members.0.iter().enumerate() {
                    if !only_key || self.columns.key.iter().any(|key| self.event.is_same_name(key, name)) {
                        let index = self.index(nth, name, |other| members.has(other))?;
                        self.member(&mut row, index, nth, name, json)?;
                    }
                }
            }
            Image::Document(document) => {
                for (nth, field) in document.iter().enumerate() {
                    let (name, value) = field.map_err(documents::malformed)?;
                    let cell = match name.as_str() {
                        ID => {
                            if self.columns.plain_ids.is_none() {
                                self.grow().plain_ids = Some(documents::id_kind(value));
                            }
                            Some(documents::id_cell(value, self.columns.plain_ids)?)
                        }
                        _ => documents::cell(value)?,
                    };
                    let index = self.index(nth, &documents::column_name(name.as_str()), |_| true)?;
                    self.put(&mut row, index, cell);
                }
            }
        }
        Ok(row)
    }

    #[inline(always)]
    fn member(&mut self, row: &mut [Slot<'a>], index: usize, nth: usize, name: &str, json: &'a str) -> Result<()> {
        let declared = self.event.declared.as_ref().map(|columns| &columns.columns).and_then(|columns| {
            let ignoring_case =
                || columns.iter().find(|(other, _)| self.event.is_same_name(other, name)).map(|(_, declared)| declared);
            find(columns, nth, name).map(|(_, declared)| declared).or_else(ignoring_case)
        });
        let slot = match declared {
            _ if json == "null" => Slot::Value(Datum::Null),
            // A table of plain rows without a key stores messages as they are, so the placeholder is ordinary text.
            _ if is_unavailable(json) && !(self.event.is_plain && self.columns.key.is_empty()) => Slot::Unchanged,
            None if self.columns.columns[index].had_numbers && self.is_number_in_quotes_in_key(index, json) => {
                return Err(Error::data(format!(
                    "the key column {name} has held numbers, and this string would be the same key as one of \
                     those numbers"
                )));
            }
            None if let Some(value) = in_own_type(json, &self.columns.columns[index]) => Slot::Value(value),
            // Hashes cannot be widened as numbers can, so a hashed column is text from its first value on.
            None if self.columns.columns[index].data_type.is_none() && self.masks.hashes(self.id, name) => {
                self.grow().columns[index].grow_to(&DataType::String);
                return Ok(());
            }
            _ => match declared.map_or_else(|| declared::inferred(json), |declared| declared.field(json)) {
                Some(Field::Cell(cell)) => {
                    self.put(row, index, Some(cell));
                    return Ok(());
                }
                Some(Field::Null) => Slot::Value(Datum::Null),
                Some(Field::ZeroDate) => Slot::ZeroDate,
                None => {
                    let expected = declared.map_or(&DataType::String, |declared| &declared.lake);
                    return Err(Error::data(format!("the value of {name} is not a valid {expected}")));
                }
            },
        };
        if let Some(place) = row.get_mut(index) {
            *place = slot;
        }
        Ok(())
    }

    #[cold]
    fn is_number_in_quotes_in_key(&self, index: usize, json: &str) -> bool {
        self.columns.columns.get_index(index).is_some_and(|(name, _)| self.columns.key.contains(name))
            && string(json).is_some_and(|text| Numeral::parse(&text).is_some())
    }

    fn add_metadata(&mut self, row: &mut [Slot<'a>]) -> Result<()> {
        for (name, metadata) in self.metadata {
            let index = self.index(0, name, |_| true)?;
            if row.get(index).is_some_and(|slot| *slot != Slot::Missing) {
                return Err(
                    Error::data(format!("the row has a column `{name}` of its own")).help("change metadata.prefix")
                );
            }
            self.put(row, index, metadata.of(self.message));
        }
        Ok(())
    }

    #[inline(always)]
    fn put(&mut self, row: &mut [Slot<'a>], index: usize, cell: Option<Cell<'a>>) {
        match (cell.map_or(Ok(Datum::Null), |cell| self.columns.columns[index].hold(cell)), row.get_mut(index)) {
            (Ok(value), Some(slot)) => *slot = Slot::Value(value),
            (Ok(_), None) => {}
            (Err(cell), _) => self.grow().columns[index].grow_for(&cell),
        }
    }

    /// Returns the index of the named column, and adds the column if it is new. `is_sibling` says whether a name occurs
    /// in the same row. Such a name is a separate column, even if it differs from `name` only in case.
    #[inline(always)]
    fn index(&mut self, guess: usize, name: &str, is_sibling: impl Fn(&str) -> bool) -> Result<usize> {
        match find(&self.columns.columns, guess, name) {
            Some((index, _)) => Ok(index),
            None => self.index_of_unknown(name, &is_sibling),
        }
    }

    #[cold]
    fn index_of_unknown(&mut self, name: &str, is_sibling: &dyn Fn(&str) -> bool) -> Result<usize> {
        let mut known = self.columns.columns.keys().chain(&self.columns.key);
        let name = known
            .find(|known| self.event.is_same_name(known, name) && !is_sibling(known))
            .map_or(name, String::as_str)
            .to_owned();
        match self.columns.columns.get_index_of(&name) {
            Some(index) => Ok(index),
            None if name.is_empty() => Err(Error::data("a column has an empty name")),
            None if is_reserved_name(&name) => Err(Error::data(format!("Paimon reserves the column name {name}"))),
            None => {
                self.limits.check_columns(self.id, self.columns.columns.len() + 1)?;
                Ok(self.grow().add(&name))
            }
        }
    }

    #[cold]
    fn grow(&mut self) -> &mut Columns {
        self.grew = true;
        self.columns.to_mut()
    }
}

/// The fast path for a value without a declared type. Returns `None` unless the value fits its column's current type,
/// as nearly all values do.
#[inline(always)]
fn in_own_type<'a>(json: &'a str, column: &Inferred) -> Option<Datum<'a>> {
    match column.data_type.as_ref()? {
        DataType::String => string(json).map(Datum::Text),
        DataType::BigInt => parse_digits(json.as_bytes()).and_then(|value| column.hold_integer(value)),
        DataType::Double | DataType::Decimal { .. } => column.hold_number(json),
        DataType::Float => {
            let value = json.parse::<f32>().ok()?;
            Numeral::parse(json)?.is_value_of(&format!("{value:e}")).then(|| Datum::float(value))
        }
        column_type @ (DataType::Date | DataType::TimestampTz | DataType::Bytes) => as_once_declared(json, column_type),
        _ => None,
    }
}

/// Decodes a value for a column whose type cannot be inferred, and so was declared by an earlier message. The column
/// keeps that type as long as the values fit it.
fn as_once_declared(json: &str, column_type: &DataType) -> Option<Datum<'static>> {
    match if *column_type == DataType::TimestampTz {
        iso_8601(json, column_type)?
    } else {
        declared::plain(json, column_type)?
    } {
        Field::Cell(cell) if cell.data_type == column_type => Some(cell.value.into_owned()),
        _ => None,
    }
}
