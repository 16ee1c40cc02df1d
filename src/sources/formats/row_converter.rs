//! Converts an event's rows to the types of its table's columns. The table itself is not modified, so a bad message has
//! no effect on it.

use std::borrow::Cow;

use super::connect::parse_iso_8601;
use super::declared::{self, Declarations, DeclaredType, DecodedMember};
use super::event::{Event, OmittedColumns, RowChange, RowImage};
use super::message::{Message, MetadataColumn};
use super::nested_json::as_json_text;
use super::object::{JsonObject, parse_json_string};
use super::placeholder::is_unavailable_placeholder;
use super::plain::OPERATION_MEMBER;
use crate::changelog::{DataType, Datum, Numeral, RowKind, TableId, is_reserved_name, parse_digits};
use crate::connector::Limits;
use crate::connector::masks::Masks;
use crate::error::{Error, Result};
use crate::sources::columns::{Cell, InferredColumn, InferredSchema, find_with_hint, type_for_misfits};
use crate::sources::documents::{self, ID_FIELD};

/// The content of one column in a row.
#[derive(Clone, PartialEq)]
pub enum ColumnValue<'a> {
    Missing,
    Value(Datum<'a>),
    Unchanged,
    /// MySQL's zero date, which becomes NULL, and is counted in the metrics.
    ZeroDate,
}

pub struct Row<'a> {
    pub kind: RowKind,
    /// Whether the previous row is the delete of this row's old key.
    pub key_changed: bool,
    pub values: Vec<ColumnValue<'a>>,
}

pub struct RowConverter<'t, 'a> {
    pub id: &'t TableId,
    /// The table's columns. They are cloned when the event first needs to add or widen a column.
    pub columns: Cow<'t, InferredSchema>,
    pub event: &'a Event<'a>,
    pub message: &'a Message<'a>,
    pub metadata: &'t [(String, MetadataColumn)],
    pub wants_old_images: bool,
    pub keeps_json_text: bool,
    pub limits: Limits,
    pub masks: &'t Masks,
    /// Whether a column was added or widened during this pass over the rows. If so, the rows have to be converted
    /// again.
    pub has_changed_columns: bool,
}

impl<'a> RowConverter<'_, 'a> {
    pub fn apply_declarations(&mut self, declarations: &Declarations) -> Result<()> {
        for (nth, (name, declared)) in declarations.columns.iter().enumerate() {
            let index = self.find_or_add_column(nth, name, |other| declarations.columns.contains_key(other))?;
            let declared = self.stored_type(name, declared);
            if !self.columns.columns[index].can_hold_type(&declared.lake_type) {
                self.columns_mut().columns[index].widen_for_type(&declared.lake_type);
            }
        }
        Ok(())
    }

    /// A key cannot be nested, so a record or a map is JSON text there.
    #[inline(always)]
    fn stored_type<'d>(&self, name: &str, declared: &'d DeclaredType) -> &'d DeclaredType {
        let is_text = || self.keeps_json_text || self.columns.key.iter().any(|key| key == name);
        if declared.lake_type.is_nested() && is_text() { as_json_text(declared) } else { declared }
    }

    pub fn convert_rows(&mut self, changes: &'a [RowChange<'a>]) -> Result<Vec<Row<'a>>> {
        let mut rows = Vec::with_capacity(changes.len() + 1);
        loop {
            self.has_changed_columns = false;
            changes.iter().try_for_each(|change| self.convert_change(change, &mut rows))?;
            if !self.has_changed_columns {
                return Ok(rows);
            }
            rows.clear();
        }
    }

    fn convert_change(&mut self, change: &'a RowChange<'a>, rows: &mut Vec<Row<'a>>) -> Result<()> {
        let keyless = self.columns.key.is_empty();
        let mut after = change.after.as_ref().map(|image| self.convert_image(image, false)).transpose()?;
        let mut before = change
            .before
            .as_ref()
            .map(|image| self.convert_image(image, !keyless && !self.wants_old_images))
            .transpose()?;
        if let Some(after) = &mut after {
            self.add_metadata(after)?;
        }
        if self.has_changed_columns {
            return Ok(());
        }
        let is_update = after.as_mut().map_or(Ok(false), |after| self.mark_unchanged(after, change))?;
        let key_removed = match keyless {
            true => self.check_keyless_change(change, [&before, &after]).map(|()| true)?,
            false => self.compare_keys(before.as_mut(), after.as_mut())?,
        };
        let key_changed = key_removed && before.is_some();
        if let Some(mut values) = before.filter(|_| key_removed || self.wants_old_images) {
            values
                .iter_mut()
                .filter(|slot| **slot == ColumnValue::Unchanged)
                .for_each(|slot| *slot = ColumnValue::Missing);
            rows.push(Row {
                kind: if key_removed { RowKind::Delete } else { RowKind::Before },
                key_changed: false,
                values,
            });
        }
        let kind = if is_update && !key_changed { RowKind::Update } else { RowKind::Insert };
        rows.extend(after.map(|values| Row { kind, key_changed, values }));
        Ok(())
    }

    /// Marks the columns that an update has left out. Returns whether the change is an update.
    #[inline]
    fn mark_unchanged(&self, after: &mut [ColumnValue<'a>], change: &RowChange) -> Result<bool> {
        let keeps_left_out = match self.event.omitted_columns {
            OmittedColumns::Null => false,
            OmittedColumns::Unchanged => true,
            OmittedColumns::UnchangedOrNull => !self.columns.key.is_empty(),
        };
        if keeps_left_out && change.is_update {
            after
                .iter_mut()
                .filter(|slot| matches!(slot, ColumnValue::Missing))
                .for_each(|slot| *slot = ColumnValue::Unchanged);
        }
        if change.is_update || !after.iter().any(|slot| matches!(slot, ColumnValue::Unchanged)) {
            return Ok(change.is_update);
        }
        // A flattened row without `__op` does not name its operation, but Debezium's placeholder for an unchanged value
        // shows that it is an update.
        if self.event.is_plain_row && !self.columns.columns.contains_key(OPERATION_MEMBER) {
            return Ok(true);
        }
        Err(Error::data("a new row has Debezium's placeholder for a value, as when its key has changed")
            .help("give the source table REPLICA IDENTITY FULL, and have Debezium snapshot it again"))
    }

    /// Returns whether the change removes the old key, by a delete or by an update of the key. If one image of an
    /// update lacks a key value, the value is copied from the other image.
    fn compare_keys(
        &self,
        mut before: Option<&mut Vec<ColumnValue<'a>>>,
        mut after: Option<&mut Vec<ColumnValue<'a>>>,
    ) -> Result<bool> {
        let mut key_removed = after.is_none();
        for name in &self.columns.key {
            let missing_key =
                || Error::data(format!("the row has no value for `{name}`, which is in the key of {}", self.id));
            let (index, _) = find_with_hint(&self.columns.columns, 0, name).ok_or_else(missing_key)?;
            let has_value = |row: &[ColumnValue]| matches!(&row[index], ColumnValue::Value(value) if !value.is_null());
            match (before.as_deref_mut(), after.as_deref_mut()) {
                (Some(old), Some(new)) if has_value(old) && has_value(new) => key_removed |= old[index] != new[index],
                (Some(old), Some(new)) if has_value(new) => old[index] = new[index].clone(),
                (Some(old), Some(new)) if has_value(old) && self.event.may_omit_unchanged() => {
                    new[index] = old[index].clone()
                }
                (Some(row), None) | (None, Some(row)) if has_value(row) => {}
                _ => return Err(missing_key()),
            }
        }
        Ok(key_removed)
    }

    fn check_keyless_change(&self, change: &RowChange, images: [&Option<Vec<ColumnValue>>; 2]) -> Result<()> {
        let partial = |row: &Vec<ColumnValue>| {
            row.contains(&ColumnValue::Unchanged) || row.iter().all(|slot| *slot == ColumnValue::Missing)
        };
        let cause = match images {
            _ if self.columns.columns.is_empty() => "and its first row has no members",
            [None, _] if !change.is_update => return Ok(()),
            _ if !self.metadata.is_empty() => "so with metadata columns its rows cannot be found again",
            [Some(old), new] if !partial(old) && !new.as_ref().is_some_and(partial) => return Ok(()),
            _ => "and the message does not hold the whole row that changes",
        };
        Err(Error::data(format!("{} has no key, {cause}", self.id)))
    }

    fn convert_image(&mut self, image: &'a RowImage<'a>, only_key: bool) -> Result<Vec<ColumnValue<'a>>> {
        let mut row = Vec::new();
        row.resize_with(self.columns.columns.len(), || ColumnValue::Missing);
        let event = self.event;
        match image {
            RowImage::Json(key)
                if let Some((record, declared)) = event.record.as_ref().zip(event.declarations.as_ref()) =>
            {
                self.convert_record(&mut row, &record.values, declared, key)?
            }
            RowImage::Json(members) => {
                for (nth, (name, json)) in members.0.iter().enumerate() {
                    if !only_key || self.columns.key.iter().any(|key| self.event.is_same_name(key, name)) {
                        let index = self.find_or_add_column(nth, name, |other| members.has(other))?;
                        self.convert_member(&mut row, index, nth, name, json)?;
                    }
                }
            }
            RowImage::Document(document) => {
                for (nth, field) in document.iter().enumerate() {
                    let (name, value) = field.map_err(documents::invalid_bson_error)?;
                    let cell = match name.as_str() {
                        ID_FIELD => {
                            if self.columns.plain_ids.is_none() {
                                self.columns_mut().plain_ids = Some(documents::id_kind(value));
                            }
                            Some(documents::id_cell(value, self.columns.plain_ids)?)
                        }
                        _ => documents::field_cell(value)?,
                    };
                    let index = self.find_or_add_column(nth, &documents::column_name(name.as_str()), |_| true)?;
                    self.store_or_widen(&mut row, index, cell);
                }
            }
        }
        Ok(row)
    }

    /// Converts the values of a binary message. `key` has the members that the message key offers for key columns.
    fn convert_record(
        &mut self,
        row: &mut [ColumnValue<'a>],
        values: &'a [Datum<'a>],
        declared: &'a Declarations,
        key: &'a JsonObject<'a>,
    ) -> Result<()> {
        for (nth, (value, (name, declared))) in values.iter().zip(&declared.columns).enumerate() {
            let index = self.find_or_add_column(nth, name, |_| true)?;
            if let Some(wider) = type_for_misfits(value, &declared.lake_type)
                && !self.columns.columns[index].can_hold_type(&wider)
            {
                self.columns_mut().columns[index].widen_for_type(&wider);
            }
            self.store_or_widen(row, index, (!value.is_null()).then(|| Cell::new(value.clone(), &declared.lake_type)));
        }
        for (name, json) in &key.0 {
            let index = self.find_or_add_column(0, name, |_| true)?;
            if !matches!(row.get(index), Some(ColumnValue::Value(value)) if !value.is_null()) {
                self.convert_member(row, index, index, name, json)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn convert_member(
        &mut self,
        row: &mut [ColumnValue<'a>],
        index: usize,
        nth: usize,
        name: &str,
        json: &'a str,
    ) -> Result<()> {
        let declared = self.event.declarations.as_ref().map(|columns| &columns.columns).and_then(|columns| {
            let ignoring_case =
                || columns.iter().find(|(other, _)| self.event.is_same_name(other, name)).map(|(_, declared)| declared);
            find_with_hint(columns, nth, name).map(|(_, declared)| declared).or_else(ignoring_case)
        });
        let declared = declared.map(|declared| self.stored_type(name, declared));
        let slot = match declared {
            _ if json == "null" => ColumnValue::Value(Datum::Null),
            // A table of plain rows without a key stores messages as they are, so Debezium's placeholder for an
            // unchanged value is ordinary text.
            _ if is_unavailable_placeholder(json) && !(self.event.is_plain_row && self.columns.key.is_empty()) => {
                ColumnValue::Unchanged
            }
            None if self.columns.columns[index].had_numbers && self.is_quoted_number_in_key(index, json) => {
                return Err(Error::data(format!(
                    "the key column {name} has held numbers, and this string would be the same key as one of \
                     those numbers"
                )));
            }
            None if let Some(value) = decode_as_column_type(json, &self.columns.columns[index]) => {
                ColumnValue::Value(value)
            }
            // Hashes cannot be widened as numbers can, so a hashed column is text from its first value on.
            None if self.columns.columns[index].data_type.is_none() && self.masks.hashes(self.id, name) => {
                self.columns_mut().columns[index].widen_for_type(&DataType::String);
                return Ok(());
            }
            _ => match declared.map_or_else(|| declared::decode_inferred(json), |declared| declared.decode_value(json))
            {
                Some(DecodedMember::Cell(cell)) => {
                    self.store_or_widen(row, index, Some(cell));
                    return Ok(());
                }
                Some(DecodedMember::Null) => ColumnValue::Value(Datum::Null),
                Some(DecodedMember::ZeroDate) => ColumnValue::ZeroDate,
                None => {
                    let expected = declared.map_or(&DataType::String, |declared| &declared.lake_type);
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
    fn is_quoted_number_in_key(&self, index: usize, json: &str) -> bool {
        self.columns.columns.get_index(index).is_some_and(|(name, _)| self.columns.key.contains(name))
            && parse_json_string(json).is_some_and(|text| Numeral::parse(&text).is_some())
    }

    fn add_metadata(&mut self, row: &mut [ColumnValue<'a>]) -> Result<()> {
        for (name, metadata) in self.metadata {
            let index = self.find_or_add_column(0, name, |_| true)?;
            if row.get(index).is_some_and(|slot| *slot != ColumnValue::Missing) {
                return Err(
                    Error::data(format!("the row has a column `{name}` of its own")).help("change metadata.prefix")
                );
            }
            self.store_or_widen(row, index, metadata.value_for(self.message));
        }
        Ok(())
    }

    #[inline(always)]
    fn store_or_widen(&mut self, row: &mut [ColumnValue<'a>], index: usize, cell: Option<Cell<'a>>) {
        match (cell.map_or(Ok(Datum::Null), |cell| self.columns.columns[index].try_convert(cell)), row.get_mut(index)) {
            (Ok(value), Some(slot)) => *slot = ColumnValue::Value(value),
            (Ok(_), None) => {}
            (Err(cell), _) => self.columns_mut().columns[index].widen_for_cell(&cell),
        }
    }

    /// Returns the index of the named column, and adds the column if it is new. `is_sibling` says whether a name occurs
    /// in the same row. Such a name is a separate column, even if it differs from `name` only in case.
    #[inline(always)]
    fn find_or_add_column(&mut self, hint: usize, name: &str, is_sibling: impl Fn(&str) -> bool) -> Result<usize> {
        match find_with_hint(&self.columns.columns, hint, name) {
            Some((index, _)) => Ok(index),
            None => self.resolve_unknown_column(name, &is_sibling),
        }
    }

    #[cold]
    fn resolve_unknown_column(&mut self, name: &str, is_sibling: &dyn Fn(&str) -> bool) -> Result<usize> {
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
                Ok(self.columns_mut().add(&name))
            }
        }
    }

    #[cold]
    fn columns_mut(&mut self) -> &mut InferredSchema {
        self.has_changed_columns = true;
        self.columns.to_mut()
    }
}

/// The fast path for a value without a declared type. Returns `None` unless the value fits its column's current type,
/// as nearly all values do.
#[inline(always)]
fn decode_as_column_type<'a>(json: &'a str, column: &InferredColumn) -> Option<Datum<'a>> {
    match column.data_type.as_ref()? {
        DataType::String => parse_json_string(json).map(Datum::Text),
        DataType::BigInt => parse_digits(json.as_bytes()).and_then(|value| column.try_convert_integer(value)),
        DataType::Double | DataType::Decimal { .. } => column.try_convert_number(json),
        DataType::Float => {
            let value = json.parse::<f32>().ok()?;
            Numeral::parse(json)?.equals_text(&format!("{value:e}")).then(|| Datum::float(value))
        }
        column_type @ (DataType::Date | DataType::TimestampTz | DataType::Bytes) => {
            decode_as_declared_earlier(json, column_type)
        }
        _ => None,
    }
}

/// Decodes a value for a column whose type cannot be inferred, and so was declared by an earlier message. The column
/// keeps that type as long as the values fit it.
fn decode_as_declared_earlier(json: &str, column_type: &DataType) -> Option<Datum<'static>> {
    match if *column_type == DataType::TimestampTz {
        parse_iso_8601(json, column_type)?
    } else {
        declared::decode_plain(json, column_type)?
    } {
        DecodedMember::Cell(cell) if cell.data_type == column_type => Some(cell.value.into_owned()),
        _ => None,
    }
}
