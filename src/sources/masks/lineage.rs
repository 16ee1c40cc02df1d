//! Which columns of a new schema may hold the values of an earlier table's hidden columns.

use super::table_mask::{Hidden, Identity, TableMask};
use crate::changelog::{Origin, TableSchema};

/// What is known of how a schema came from an earlier one.
#[derive(Clone, Copy)]
pub enum Evidence<'a> {
    /// The origin of every column.
    Origins(&'a [Origin]),
    /// Origins that may show a rename as a dropped and a new column, as those of messages do.
    SomeOrigins(&'a [Origin]),
    /// The server's numbers of the new schema's columns. It is the same table.
    Numbers(&'a Identity),
    /// Only the columns' names and places.
    Names,
}

/// The hidden column of `earlier` that the column at `index` is, or may be.
pub fn hidden_origin<'a>(
    earlier: &'a TableMask,
    schema: &TableSchema,
    index: usize,
    evidence: Evidence,
) -> Option<&'a Hidden> {
    let by_origin = |origins: &[Origin]| earlier.hidden.get(origins.get(index)?.column()?);
    match evidence {
        Evidence::Origins(origins) => by_origin(origins),
        Evidence::SomeOrigins(origins) => by_origin(origins).or_else(|| vanished(earlier, schema, index)),
        Evidence::Numbers(now) => {
            let number = now.columns.get(index)?;
            let place = earlier.identity.as_ref()?.columns.iter().position(|other| other == number)?;
            earlier.hidden.get(earlier.columns.get(place)?)
        }
        Evidence::Names => earlier
            .hidden_as(&schema.columns[index].name)
            .or_else(|| displaced(earlier, schema, index))
            .or_else(|| vanished(earlier, schema, index)),
    }
}

/// A rename leaves a column in its place. So a column that stands where a hidden one stood may be that one, if the
/// table has as many columns as before, if the old name is gone, or if the new name has it in it, as `old_ssn` has.
fn displaced<'a>(earlier: &'a TableMask, schema: &TableSchema, index: usize) -> Option<&'a Hidden> {
    let (was, is) = (earlier.columns.get(index)?, &schema.columns[index].name);
    let has_moved_up = earlier.columns.get(index + 1) == Some(is) && schema.column(was).is_none();
    let may_be_renamed = match schema.columns.len() == earlier.columns.len() {
        true => !has_moved_up,
        false => {
            let has_old_name_in_it = is.to_lowercase().contains(&was.to_lowercase());
            !earlier.columns.contains(is) && (has_old_name_in_it || schema.column(was).is_none())
        }
    };
    earlier.hidden.get(was).filter(|_| may_be_renamed)
}

/// If a hidden column has vanished, any column with a new name may be that one.
fn vanished<'a>(earlier: &'a TableMask, schema: &TableSchema, index: usize) -> Option<&'a Hidden> {
    let is_new = !earlier.columns.contains(&schema.columns[index].name);
    let gone = earlier.columns.iter().filter(|name| is_new && schema.column(name).is_none());
    gone.filter_map(|name| earlier.hidden.get(name)).max_by_key(|hidden| hidden.treatment)
}
