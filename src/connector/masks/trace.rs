//! Finds the columns of a new schema that may hold the values of an earlier table's hidden columns.

use super::table_mask::{CatalogIds, HiddenColumn, TableMask};
use crate::changelog::{ColumnOrigin, TableSchema};

/// What is known of how a schema came from an earlier one.
#[derive(Clone, Copy)]
pub enum Evidence<'a> {
    /// The origin of every column.
    Origins(&'a [ColumnOrigin]),
    /// Origins that may show a rename as a dropped and a new column, as those of messages do.
    PartialOrigins(&'a [ColumnOrigin]),
    /// The server's ids of the new schema's columns. Both schemas belong to the same table.
    ColumnIds(&'a CatalogIds),
    /// Only the columns' names and positions.
    Names,
}

/// The hidden column of `earlier` that the column at `index` is, or may be.
pub fn hidden_origin(
    earlier: &TableMask,
    schema: &TableSchema,
    index: usize,
    evidence: Evidence,
) -> Option<HiddenColumn> {
    let by_origin = |origins: &[ColumnOrigin]| earlier.hidden.get(origins.get(index)?.column()?);
    let hidden = match evidence {
        Evidence::Origins(origins) => by_origin(origins),
        Evidence::PartialOrigins(origins) => {
            by_origin(origins).or_else(|| vanished_hidden_column(earlier, schema, index))
        }
        Evidence::ColumnIds(now) => {
            let number = now.columns.get(index)?;
            let position = earlier.identity.as_ref()?.columns.iter().position(|other| other == number)?;
            earlier.hidden.get(earlier.columns.get(position)?)
        }
        Evidence::Names if has_swapped_with_visible(earlier, schema, index) => {
            return earlier.hidden.get(&schema.columns[index].name).map(HiddenColumn::for_namesake);
        }
        Evidence::Names => earlier
            .find_hidden(&schema.columns[index].name)
            .or_else(|| hidden_at_same_position(earlier, schema, index))
            .or_else(|| vanished_hidden_column(earlier, schema, index)),
    };
    hidden.cloned()
}

/// Whether the column has a hidden name, and has exchanged positions with a visible column. The two have then most
/// likely swapped their names, so this column is only a namesake: it shares nothing but its name with the hidden one.
fn has_swapped_with_visible(earlier: &TableMask, schema: &TableSchema, index: usize) -> bool {
    let (old_name, new_name) = (earlier.columns.get(index), &schema.columns[index].name);
    let old_position = earlier.columns.iter().position(|name| name == new_name).filter(|position| *position != index);
    let successor = old_position.and_then(|position| schema.columns.get(position)).map(|column| &column.name);
    earlier.hidden.contains_key(new_name)
        && old_name.is_some_and(|old_name| successor == Some(old_name) && !earlier.hidden.contains_key(old_name))
}

/// Returns the hidden column that was at this position, if the column at `index` may be that column after a rename. A
/// rename does not change a column's position.
fn hidden_at_same_position<'a>(earlier: &'a TableMask, schema: &TableSchema, index: usize) -> Option<&'a HiddenColumn> {
    let (old_name, new_name) = (earlier.columns.get(index)?, &schema.columns[index].name);
    let hidden = earlier.hidden.get(old_name)?;
    let hidden_position = schema.columns.iter().position(|column| column.name == *old_name);
    let may_be_renamed = match (earlier.columns.iter().position(|name| name == new_name), hidden_position) {
        // Both names still exist. If they have exchanged positions, the columns have swapped names. Otherwise a dropped
        // or a new column has only shifted them.
        (Some(old_position), Some(hidden_position)) => old_position == hidden_position,
        // The hidden name is gone. If the current name was at an earlier position, the hidden column has taken that
        // name, because a drop cannot move a column to a later position.
        (Some(old_position), None) => old_position < index,
        // The hidden column may have been renamed to something like `old_ssn`, and a new column has taken its name.
        (None, Some(_)) => new_name.to_lowercase().contains(&old_name.to_lowercase()),
        (None, None) => true,
    };
    may_be_renamed.then_some(hidden)
}

/// If a hidden column has vanished, any column with a new name may be the same column after a rename.
fn vanished_hidden_column<'a>(earlier: &'a TableMask, schema: &TableSchema, index: usize) -> Option<&'a HiddenColumn> {
    let is_new = !earlier.columns.contains(&schema.columns[index].name);
    let gone = earlier.columns.iter().filter(|name| is_new && schema.column(name).is_none());
    gone.filter_map(|name| earlier.hidden.get(name)).max_by_key(|hidden| hidden.treatment)
}
