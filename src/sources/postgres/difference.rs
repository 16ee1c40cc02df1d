//! What has happened to a table's rows between two readings of the catalog, where that is certain.

use super::catalog::CatalogTable;
use super::lsn::Lsn;
use super::table::{Table, TableColumn};
use super::text_values;
use super::types::same_text;
use crate::changelog::{Datum, Origin};
use crate::sources::database::Shape;

/// Returns the table with what it has to remember of its past, and where its old rows' values come from. The error says
/// why the rows that the lake has may no longer be the table's rows. `read_at` is past the newer reading.
pub fn derive(
    known: &Table,
    now: &Table,
    found: &CatalogTable,
    read_at: Lsn,
) -> Result<(Table, Vec<Origin>), &'static str> {
    let rewritten = known.storage.iter().any(|storage| !now.storage.contains(storage));
    let key = |table: &Table| Vec::from_iter(table.key.iter().map(|&index| table.columns[index].number));
    match () {
        () if known.oid != now.oid => return Err("another table has taken its name"),
        () if known.inserts_only != now.inserts_only => return Err("its replica identity has changed"),
        () if (key(known), known.key_oid) != (key(now), now.key_oid) => return Err("its key has changed"),
        () if known.listing != now.listing => return Err("it was taken out of the publication"),
        // Detaching or truncating one partition leaves no trace in the stream.
        () if now.partitioned && rewritten => return Err("a partition was removed, truncated or rewritten"),
        () => {}
    }
    let (mut past, mut origins) = (known.past.clone().unwrap_or_default(), now.origins(known));
    for (column, origin) in now.columns.iter().zip(&mut origins) {
        match known.column(column.number) {
            Some(old) if keeps_values(old, column, rewritten) => {}
            Some(_) => return Err("a column has changed in a way that may have changed its values"),
            None => {
                // A rewrite stores a default in the rows, and the catalog forgets it.
                let shown = found.old_rows_show(column.number).filter(|_| !rewritten && column.generation.is_none());
                let value =
                    |text: &str| text_values::decode(&column.mapping.lake, text.as_bytes()).ok().map(Datum::into_owned);
                let (shown, value) = shown
                    .and_then(|shown| shown.as_deref().map_or(Some(Datum::Null), value).map(|value| (shown, value)))
                    .ok_or("a column was added whose values in the old rows only the source knows")?;
                past.added.push((column.number, shown));
                *origin = Origin::Value(value);
            }
        }
    }
    let ever = known.columns.iter().map(|column| column.number).chain(known.columns_ever + 1..=now.columns_ever);
    for number in ever.filter(|number| now.column(*number).is_none()) {
        past.dropped.push((number, known.column(number).filter(|_| !rewritten).map(|column| column.type_oid)));
    }
    let changed = past != known.past.clone().unwrap_or_default();
    past.until = if changed { read_at } else { past.until };
    let past = if changed { Some(past) } else { known.past.clone() };
    Ok((Table { copied_from: known.copied_from, past, ..now.clone() }, origins))
}

/// A change of type that rewrites the table can have had any USING clause.
fn keeps_values(old: &TableColumn, new: &TableColumn, rewritten: bool) -> bool {
    same_text(old.type_oid, new.type_oid)
        && old.mapping.lake.widens_to(&new.mapping.lake)
        && old.generation == new.generation
        && old.type_facts.iter().all(|fact| new.type_facts.contains(fact))
        && (old.revision == new.revision || !rewritten)
}
