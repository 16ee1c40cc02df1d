//! Which columns of a new schema may hold the values of an earlier table's hidden columns.

use super::table_mask::{Hidden, Identity, TableMask};
use crate::changelog::{Origin, TableSchema};

/// What is known of how a schema came from an earlier one.
#[derive(Clone, Copy)]
pub enum Evidence<'a> {
    /// The origin of every column.
    Origins(&'a [Origin]),
    /// Origins that may show a rename as a dropped and a new column, as those of messages do.
    PartialOrigins(&'a [Origin]),
    /// The server's numbers of the new schema's columns. It is the same table.
    Numbers(&'a Identity),
    /// Only the columns' names and places.
    Names,
}

/// The hidden column of `earlier` that the column at `index` is, or may be.
pub fn hidden_origin(earlier: &TableMask, schema: &TableSchema, index: usize, evidence: Evidence) -> Option<Hidden> {
    let by_origin = |origins: &[Origin]| earlier.hidden.get(origins.get(index)?.column()?);
    let hidden = match evidence {
        Evidence::Origins(origins) => by_origin(origins),
        Evidence::PartialOrigins(origins) => by_origin(origins).or_else(|| vanished(earlier, schema, index)),
        Evidence::Numbers(now) => {
            let number = now.columns.get(index)?;
            let place = earlier.identity.as_ref()?.columns.iter().position(|other| other == number)?;
            earlier.hidden.get(earlier.columns.get(place)?)
        }
        Evidence::Names if has_swapped_with_visible(earlier, schema, index) => {
            return earlier.hidden.get(&schema.columns[index].name).map(Hidden::for_namesake);
        }
        Evidence::Names => earlier
            .hidden_as(&schema.columns[index].name)
            .or_else(|| displaced(earlier, schema, index))
            .or_else(|| vanished(earlier, schema, index)),
    };
    hidden.cloned()
}

/// Whether the column stands where a visible one stood, which now stands in its place. The two have then most likely
/// swapped their names, and this one has only the name of the hidden column.
fn has_swapped_with_visible(earlier: &TableMask, schema: &TableSchema, index: usize) -> bool {
    let (was, is) = (earlier.columns.get(index), &schema.columns[index].name);
    let stood_at = earlier.columns.iter().position(|name| name == is).filter(|place| *place != index);
    let successor = stood_at.and_then(|place| schema.columns.get(place)).map(|column| &column.name);
    earlier.hidden.contains_key(is)
        && was.is_some_and(|was| successor == Some(was) && !earlier.hidden.contains_key(was))
}

/// A rename leaves a column in its place, so the column that stands where a hidden one stood may be that one.
fn displaced<'a>(earlier: &'a TableMask, schema: &TableSchema, index: usize) -> Option<&'a Hidden> {
    let (was, is) = (earlier.columns.get(index)?, &schema.columns[index].name);
    let hidden = earlier.hidden.get(was)?;
    let hidden_is_at = schema.columns.iter().position(|column| column.name == *was);
    let may_be_renamed = match (earlier.columns.iter().position(|name| name == is), hidden_is_at) {
        // The two have swapped their names. Otherwise a dropped or a new column has only shifted them.
        (Some(stood_at), Some(hidden_is_at)) => stood_at == hidden_is_at,
        // It has taken the name of a column before it, which cannot have moved down by a drop.
        (Some(stood_at), None) => stood_at < index,
        // It has been set aside under a name such as `old_ssn`, and a new column has its own.
        (None, Some(_)) => is.to_lowercase().contains(&was.to_lowercase()),
        (None, None) => true,
    };
    may_be_renamed.then_some(hidden)
}

/// If a hidden column has vanished, any column with a new name may be that one.
fn vanished<'a>(earlier: &'a TableMask, schema: &TableSchema, index: usize) -> Option<&'a Hidden> {
    let is_new = !earlier.columns.contains(&schema.columns[index].name);
    let gone = earlier.columns.iter().filter(|name| is_new && schema.column(name).is_none());
    gone.filter_map(|name| earlier.hidden.get(name)).max_by_key(|hidden| hidden.treatment)
}
