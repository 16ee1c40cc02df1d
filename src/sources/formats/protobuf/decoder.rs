//! Decodes a message into one value for each of its fields. Strings and bytes are borrowed from the message.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::json::to_json;
use super::layout::{Element, FieldLayout, Layouts, Meaning, MessageLayout, Shape};
use super::scalars::Scalar;
use super::wire::{RawValue, WireReader};
use crate::changelog::Datum;
use crate::error::{Error, Result};
use crate::sources::formats::record::{FieldType, ValueBudget, ValueDecoder, check_depth, normalize_map};

/// The most fields that a well-known type has.
const MAX_WELL_KNOWN_FIELDS: usize = 3;

pub struct ProtobufDecoder {
    layouts: Arc<Layouts>,
    root: usize,
    pub value_type: FieldType,
    has_seen_unknown_field: AtomicBool,
}

/// Where in a message a value is.
#[derive(Clone, Copy)]
struct Place<'t> {
    /// The type that the value has to have. It is `None` inside a value that becomes JSON.
    field_type: Option<&'t FieldType>,
    depth: usize,
}

impl Place<'_> {
    /// The place of the value, or of each element, of the field at `index` of the message that is here.
    #[inline]
    fn of_field(self, index: usize) -> Self {
        let field_type = match self.field_type {
            Some(FieldType::Record(record)) => record.fields.get(index).map(|field| match &field.field_type {
                FieldType::Array(element) => &**element,
                other => other,
            }),
            // The message is an entry of this map, and only its value can be a message.
            Some(FieldType::Map(_, value)) => Some(&**value),
            _ => None,
        };
        Self { field_type, depth: self.depth + 1 }
    }
}

impl ValueDecoder for ProtobufDecoder {
    fn decode<'a>(&'a self, bytes: &'a [u8], budget: &mut ValueBudget) -> Result<Datum<'a>> {
        self.message(self.root, bytes, Place { field_type: Some(&self.value_type), depth: 0 }, budget)
    }
}

impl ProtobufDecoder {
    pub fn new(layouts: Arc<Layouts>, root: usize) -> Self {
        Self { value_type: layouts.field_type(root), layouts, root, has_seen_unknown_field: AtomicBool::new(false) }
    }

    fn message<'a>(
        &'a self,
        index: usize,
        bytes: &'a [u8],
        place: Place,
        budget: &mut ValueBudget,
    ) -> Result<Datum<'a>> {
        let layout = &self.layouts.0[index];
        let value = match (layout.meaning, place.field_type) {
            (Meaning::Record, Some(FieldType::Record(_))) => {
                return self.fields(layout, bytes, place, budget).map(Datum::List);
            }
            (Meaning::Record | Meaning::Json, _) => {
                Datum::text(to_json(&self.layouts, layout, &self.fields(layout, bytes, place, budget)?))
            }
            (Meaning::Wrapper, _) => {
                let mut value = Datum::Null;
                self.read_fields(layout, bytes, std::slice::from_mut(&mut value), place, budget)?;
                return Ok(value);
            }
            (Meaning::WellKnown(known), _) => {
                let invalid = || Error::data(format!("it has an invalid {}", layout.full_name));
                let mut values = [const { Datum::Null }; MAX_WELL_KNOWN_FIELDS];
                let values = values.get_mut(..layout.fields.len()).ok_or_else(invalid)?;
                self.read_fields(layout, bytes, values, place, budget)?;
                known.combine(values).ok_or_else(invalid)?
            }
        };
        if let Datum::Text(text) = &value {
            budget.count_bytes(text.len())?;
        }
        Ok(value)
    }

    /// Returns one value for each of the message's fields.
    fn fields<'a>(
        &'a self,
        layout: &'a MessageLayout,
        bytes: &'a [u8],
        place: Place,
        budget: &mut ValueBudget,
    ) -> Result<Vec<Datum<'a>>> {
        budget.count_values(layout.fields.len())?;
        let mut values = Vec::from_iter(layout.fields.iter().map(|_| Datum::Null));
        self.read_fields(layout, bytes, &mut values, place, budget)?;
        Ok(values)
    }

    /// Fills `values`, which has a NULL for each field. The fields may come in any order, and more than once.
    fn read_fields<'a>(
        &'a self,
        layout: &'a MessageLayout,
        bytes: &'a [u8],
        values: &mut [Datum<'a>],
        place: Place,
        budget: &mut ValueBudget,
    ) -> Result<()> {
        check_depth(place.depth)?;
        let (mut reader, mut next_index) = (WireReader(bytes), 0);
        while !reader.is_at_end() {
            let (number, raw) = reader.field()?;
            let Some(index) = find_field(layout, number, next_index) else {
                self.warn_of_unknown_field(layout, number);
                continue;
            };
            next_index = index + 1;
            let field = &layout.fields[index];
            if field.oneof.is_some() && values[index].is_null() {
                let members = layout.fields.iter().zip(&mut *values).filter(|(other, _)| other.oneof == field.oneof);
                members.for_each(|(_, value)| *value = Datum::Null);
            }
            let invalid = || invalid_value(layout, field);
            match (&field.shape, &field.element, &mut values[index]) {
                (Shape::Single(_), Element::Scalar(scalar), value) => {
                    decode_scalar(scalar, raw, value, budget)?.ok_or_else(invalid)?
                }
                // The parts of a message that comes more than once are merged. Concatenating their bytes does that, so
                // the message is decoded only at the end.
                (Shape::Single(_), Element::Message(_), Datum::Bytes(earlier)) => {
                    earlier.to_mut().extend_from_slice(message_bytes(raw).ok_or_else(invalid)?)
                }
                (Shape::Single(_), Element::Message(_), value) => {
                    *value = Datum::bytes(message_bytes(raw).ok_or_else(invalid)?)
                }
                (_, _, value) => {
                    let mut items = take_items(value);
                    self.add_items(&mut items, field, raw, place.of_field(index), budget)?.ok_or_else(invalid)?;
                    *value = Datum::List(items);
                }
            }
        }
        for (index, (field, value)) in layout.fields.iter().zip(values).enumerate() {
            let is_complete = matches!(field.element, Element::Scalar(_)) && !value.is_null();
            if !is_complete {
                self.complete(field, value, place.of_field(index), budget)?;
            }
        }
        Ok(())
    }

    /// Adds the elements of one occurrence of a repeated field. Returns `None` if they are not of the field's type.
    fn add_items<'a>(
        &'a self,
        items: &mut Vec<Datum<'a>>,
        field: &'a FieldLayout,
        raw: RawValue<'a>,
        place: Place,
        budget: &mut ValueBudget,
    ) -> Result<Option<()>> {
        budget.count_values(1)?;
        let item = match (&field.element, raw) {
            (Element::Scalar(scalar), RawValue::Bytes(packed)) if let Some(wire_type) = scalar.packed_wire_type() => {
                let mut reader = WireReader(packed);
                while !reader.is_at_end() {
                    budget.count_values(1)?;
                    if decode_scalar(scalar, reader.value(wire_type)?, items.push_mut(Datum::Null), budget)?.is_none() {
                        return Ok(None);
                    }
                }
                return Ok(Some(()));
            }
            (Element::Scalar(scalar), _) => return decode_scalar(scalar, raw, items.push_mut(Datum::Null), budget),
            (Element::Message(index), _) => match (message_bytes(raw), &field.shape) {
                (Some(entry), Shape::Map) => {
                    Some(Datum::List(self.fields(&self.layouts.0[*index], entry, place, budget)?))
                }
                (Some(bytes), _) => Some(self.message(*index, bytes, place, budget)?),
                (None, _) => None,
            },
        };
        Ok(item.map(|item| items.push(item)))
    }

    /// Gives a field its final value, once all of its occurrences are known.
    fn complete<'a>(
        &'a self,
        field: &'a FieldLayout,
        value: &mut Datum<'a>,
        place: Place,
        budget: &mut ValueBudget,
    ) -> Result<()> {
        match &field.shape {
            Shape::Single(default) if value.is_null() => *value = borrow_default(default, budget)?,
            Shape::Single(_) => {}
            Shape::Repeated => *value = Datum::List(take_items(value)),
            Shape::Map => {
                let mut entries = take_items(value);
                normalize_map(&mut entries);
                *value = Datum::List(entries);
            }
        }
        if let Element::Message(index) = field.element {
            *value = match std::mem::replace(value, Datum::Null) {
                Datum::Bytes(Cow::Borrowed(bytes)) => self.message(index, bytes, place, budget)?,
                Datum::Bytes(Cow::Owned(merged)) => {
                    budget.count_bytes(merged.len())?;
                    self.message(index, &merged, place, budget)?.into_owned()
                }
                other => other,
            };
        }
        Ok(())
    }

    #[cold]
    fn warn_of_unknown_field(&self, layout: &MessageLayout, number: u32) {
        if !self.has_seen_unknown_field.swap(true, Relaxed) {
            let name = &layout.full_name;
            tracing::warn!(
                "a message has the field number {number}, which its schema of {name} lacks, so it is left out"
            );
        }
    }
}

/// Writers usually send the fields in the order of their numbers, so the field at `likely_index` is tried first.
#[inline]
fn find_field(layout: &MessageLayout, number: u32, likely_index: usize) -> Option<usize> {
    match layout.fields.get(likely_index) {
        Some(field) if field.number == number => Some(likely_index),
        _ => layout.fields.binary_search_by_key(&number, |field| field.number).ok(),
    }
}

#[inline(always)]
fn decode_scalar<'a>(
    scalar: &'a Scalar,
    raw: RawValue<'a>,
    slot: &mut Datum<'a>,
    budget: &mut ValueBudget,
) -> Result<Option<()>> {
    let outcome = scalar.decode(raw, slot);
    if let (Scalar::Enum(_), Datum::Text(name)) = (scalar, slot) {
        budget.count_bytes(name.len())?;
    }
    Ok(outcome)
}

fn borrow_default<'a>(default: &'a Datum<'static>, budget: &mut ValueBudget) -> Result<Datum<'a>> {
    match default {
        Datum::Text(text) => budget.count_bytes(text.len()).map(|()| Datum::text(&**text)),
        Datum::Bytes(bytes) => budget.count_bytes(bytes.len()).map(|()| Datum::bytes(&**bytes)),
        other => Ok(other.clone()),
    }
}

fn message_bytes(raw: RawValue<'_>) -> Option<&[u8]> {
    if let RawValue::Bytes(bytes) | RawValue::Group(bytes) = raw { Some(bytes) } else { None }
}

fn take_items<'a>(value: &mut Datum<'a>) -> Vec<Datum<'a>> {
    if let Datum::List(items) = value { std::mem::take(items) } else { Vec::new() }
}

#[cold]
fn invalid_value(layout: &MessageLayout, field: &FieldLayout) -> Error {
    Error::data(format!("the value of {}.{} is not of the type that its schema declares", layout.full_name, field.name))
}
