//! The column `_unfit`: for each row, a JSON object with the source's text of the values that their columns do not hold.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringBuilder};

use crate::changelog::{Absent, ChangeBatch, TableSchema, write_json_string, write_separated};
use crate::sources::rows::MisfitAt;
use crate::sources::values::Misfit;

/// Returns the column, which follows those of `schema`, and the batch's absent values with its own among them.
/// `named` are the columns that it may name in some row of the table.
///
/// An update that leaves out all of those columns leaves `_unfit` as it was. If it leaves out only some, the new object
/// depends on the old one, which the source does not have, and the result is `None`.
pub fn unfit_column(
    batch: &ChangeBatch,
    mut misfits: Vec<MisfitAt>,
    schema: &TableSchema,
    named: &[usize],
) -> Option<(ArrayRef, Vec<Absent>)> {
    let mut absent = Vec::with_capacity(batch.absent.len());
    for of_row in batch.absent.chunk_by(|one, other| one.row == other.row) {
        absent.extend_from_slice(of_row);
        match of_row.iter().filter(|value| named.contains(&value.column)).count() {
            0 => {}
            all if all == named.len() => absent.push(Absent { column: schema.columns.len(), ..of_row[0] }),
            _ => return None,
        }
    }

    // By name, so that an object reads the same after its columns have been moved.
    misfits.sort_by_key(|found| (found.row, &schema.columns[found.column].name));
    let members = Vec::from_iter(misfits.iter().filter_map(|found| match &*found.misfit {
        Misfit::Nearest { text, .. } => Some((found.row, &schema.columns[found.column].name, text)),
        _ => None,
    }));
    let mut objects = members.chunk_by(|one, other| one.0 == other.0).peekable();
    let mut values = StringBuilder::with_capacity(batch.rows(), 0);
    for row in 0..batch.rows() {
        values.append_option(objects.next_if(|members| members[0].0 == row).map(object));
    }
    Some((Arc::new(values.finish()), absent))
}

fn object(members: &[(usize, &String, &String)]) -> String {
    let mut json = String::new();
    let member = |json: &mut String, (_, name, text): &(usize, &String, &String)| {
        write_json_string(json, name);
        json.push(':');
        write_json_string(json, text);
    };
    write_separated(&mut json, '{', members, member, '}');
    json
}
