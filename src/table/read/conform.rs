//! Converts an array that was read from a file to the current type of its column.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, StructArray, make_array, new_null_array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType as Arrow;
use arrow::error::ArrowError;
use serde_json::Value;

use crate::changelog::child_fields;
use crate::table::format::inner_types;

/// Converts `array` to the type `to`. `declared` holds the column's type in the file's schema and its type in the
/// current schema. The fields of a ROW are matched by their ids.
pub fn conform(array: &ArrayRef, declared: [&Value; 2], to: &Arrow) -> Result<ArrayRef, ArrowError> {
    if array.data_type() == to && (!to.is_nested() || declared[0] == declared[1]) {
        return Ok(array.clone());
    }
    let ([stored, wanted], fields) = (declared.map(inner_types), child_fields(to));
    let inner = |array: &ArrayRef, from: usize, index: usize, to: &Arrow| match stored.get(from).zip(wanted.get(index))
    {
        Some(((_, stored), (_, wanted))) => conform(array, [stored, wanted], to),
        None => Err(ArrowError::SchemaError("a nested column is not of its declared type".into())),
    };
    let nulls = array.nulls().cloned();
    Ok(match (array.data_type(), to) {
        (Arrow::List(_), Arrow::List(element)) => {
            let lists = array.as_list::<i32>();
            let values = inner(lists.values(), 0, 0, element.data_type())?;
            Arc::new(ListArray::try_new(element.clone(), lists.offsets().clone(), values, nulls)?)
        }
        (Arrow::Map(..), Arrow::Map(entry, _)) => {
            let (maps, parts) = (array.as_map(), child_fields(entry.data_type()));
            let columns = (0..2).map(|part| inner(maps.entries().column(part), part, part, parts[part].data_type()));
            let entries = StructArray::try_new(parts.clone(), columns.collect::<Result<_, _>>()?, None)?;
            Arc::new(MapArray::try_new(entry.clone(), maps.offsets().clone(), entries, nulls, false)?)
        }
        (Arrow::Struct(_), Arrow::Struct(_)) => {
            let members = wanted.iter().zip(&fields).enumerate().map(|(index, ((id, _), field))| {
                match stored.iter().zip(array.as_struct().columns()).position(|((old, _), _)| old == id) {
                    Some(from) => inner(array.as_struct().column(from), from, index, field.data_type()),
                    None => Ok(new_null_array(field.data_type(), array.len())),
                }
            });
            Arc::new(StructArray::try_new(fields.clone(), members.collect::<Result<_, _>>()?, nulls)?)
        }
        // Formats differ in whether they name a zone, and the numbers are the same either way.
        (Arrow::Timestamp(unit, _), Arrow::Timestamp(_, zone)) => strict_cast(
            &make_array(array.to_data().into_builder().data_type(Arrow::Timestamp(*unit, zone.clone())).build()?),
            to,
        )?,
        _ => strict_cast(array, to)?,
    })
}

fn strict_cast(array: &dyn Array, to: &Arrow) -> Result<ArrayRef, ArrowError> {
    cast_with_options(array, to, &CastOptions { safe: false, ..CastOptions::default() })
}
