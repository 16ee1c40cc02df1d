//! Builds the column `_unfit`. For each row, it holds a JSON object with the source's text of the values that did not
//! fit their columns.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringBuilder};

use crate::changelog::{ChangeBatch, TableSchema, UnchangedValue, write_json_string, write_separated};
use crate::sources::rows::LocatedMisfit;
use crate::sources::values::Misfit;

/// Returns the `_unfit` column, which comes after the columns of `schema`. Also returns the batch's `unchanged_values`,
/// extended by the rows in which `_unfit` itself is unchanged. `unfit_columns` are the columns that have had a value
/// that did not fit, in any row of the table.
///
/// An update that leaves out all of those columns leaves `_unfit` unchanged. If an update leaves out only some of them,
/// the new object depends on the old one. The source does not have the old object, so the function returns `None`.
pub fn unfit_column(
    batch: &ChangeBatch,
    mut misfits: Vec<LocatedMisfit>,
    schema: &TableSchema,
    unfit_columns: &[usize],
) -> Option<(ArrayRef, Vec<UnchangedValue>)> {
    let mut unchanged = Vec::with_capacity(batch.unchanged_values.len());
    for unchanged_in_row in batch.unchanged_values.chunk_by(|one, other| one.row == other.row) {
        unchanged.extend_from_slice(unchanged_in_row);
        match unchanged_in_row.iter().filter(|value| unfit_columns.contains(&value.column)).count() {
            0 => {}
            all if all == unfit_columns.len() => {
                unchanged.push(UnchangedValue { column: schema.columns.len(), ..unchanged_in_row[0] })
            }
            _ => return None,
        }
    }

    // The members are sorted by column name, so that an object stays the same after the columns have been reordered.
    misfits.sort_by_key(|found| (found.row, &schema.columns[found.column].name));
    let members = Vec::from_iter(misfits.iter().filter_map(|found| match &*found.misfit {
        Misfit::Nearest { text, .. } => Some((found.row, &schema.columns[found.column].name, text)),
        _ => None,
    }));
    let mut objects = members.chunk_by(|one, other| one.0 == other.0).peekable();
    let mut values = StringBuilder::with_capacity(batch.rows(), 0);
    for row in 0..batch.rows() {
        values.append_option(objects.next_if(|members| members[0].0 == row).map(json_object));
    }
    Some((Arc::new(values.finish()), unchanged))
}

fn json_object(members: &[(usize, &String, &String)]) -> String {
    let mut json = String::new();
    let member = |json: &mut String, (_, name, text): &(usize, &String, &String)| {
        write_json_string(json, name);
        json.push(':');
        write_json_string(json, text);
    };
    write_separated(&mut json, '{', members, member, '}');
    json
}
