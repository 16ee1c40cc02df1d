//! Works out what has happened to a table's rows between two reads of the catalog, or why that cannot be known.

use super::catalog::CatalogTable;
use super::enum_labels;
use super::lsn::Lsn;
use super::table::{PostgresTable, RelationStorage, TableColumn};
use super::text_values;
use super::types::have_same_text_form;
use crate::changelog::{ColumnOrigin, Datum};
use crate::sources::database::SourceSchema;

/// Compares the `known` schema with the schema that the table has `now`. Returns the new schema with its recent
/// changes, and the origin of each column's values in the existing rows. The error says why the lake's rows may no
/// longer equal the table's rows. `read_at` is a log position after the newer read of the catalog.
///
/// *Recent* changes are those that the catalog already shows, while the log can still bring rows from before them.
pub fn diff_schemas(
    known: &PostgresTable,
    now: &PostgresTable,
    found: &CatalogTable,
    read_at: Lsn,
) -> Result<(PostgresTable, Vec<ColumnOrigin>), &'static str> {
    let has_lost = |same: fn(&RelationStorage, &RelationStorage) -> bool| {
        known.storage.iter().any(|old| !now.storage.iter().any(|new| old.oid == new.oid && same(old, new)))
    };
    let rewritten = has_lost(|old, new| old.file == new.file);
    let numbers = |table: &PostgresTable| Vec::from_iter(table.columns.iter().map(|column| column.number));
    let key = |table: &PostgresTable| Vec::from_iter(table.key.iter().map(|&index| table.columns[index].number));
    // If its entry in the publication has changed, the table was out of the publication for a
    // while.
    let was_unpublished = known.publication_entry != now.publication_entry
        || (known.schema_publication_entry.is_some() && known.schema_publication_entry != now.schema_publication_entry)
        || has_lost(|old, new| old.publication_entry == new.publication_entry);
    let was_dropped =
        |column: &TableColumn| column.number <= known.columns_ever && known.column(column.number).is_none();
    match () {
        () if known.oid != now.oid => return Err("another table has taken its name"),
        () if now.columns_ever < known.columns_ever || now.columns.iter().any(was_dropped) => {
            return Err("the server has lost a change of its columns");
        }
        () if known.has_children != now.has_children => return Err("it has gained its first child, or lost its last"),
        () if known.is_polled && !now.is_polled => return Err("the log has all of its changes from here on"),
        () if !known.is_polled && now.is_polled => return Err("the log may have missed some of its changes"),
        () if (key(known), known.key_oid) != (key(now), now.key_oid) => return Err("its key has changed"),
        // Detaching or truncating one partition leaves no trace in the stream. `attached` is a number that changes when
        // a partition is detached and attached again.
        () if has_lost(|old, new| old.attached == new.attached) => {
            return Err("a partition or a child table was removed");
        }
        // A polled table is regularly compared with the server by a checksum. That checksum detects all other changes,
        // but it does not show which column a value is in.
        () if now.is_polled && numbers(known) != numbers(now) => return Err("its columns have changed"),
        () if now.is_polled => {}
        () if was_unpublished => return Err("it was taken out of the publication"),
        () if now.partitioned && rewritten => return Err("a partition was truncated or rewritten"),
        () => {}
    }
    let (mut recent, mut origins) = (known.recent_changes.clone().unwrap_or_default(), now.column_origins(known));
    for (column, origin) in now.columns.iter().zip(&mut origins) {
        let is_known = |fact: &String| known.column(column.number).is_some_and(|old| old.type_facts.contains(fact));
        for fact in
            column.type_facts.iter().filter(|fact| enum_labels::parse_label_fact(fact).is_some() && !is_known(fact))
        {
            if enum_labels::has_composite_or_range(column) {
                return Err("an enum inside a composite type or a range has a new label");
            }
            recent.labels.push(fact.clone());
        }
        match known.column(column.number) {
            Some(old) if old.excluded && !column.excluded => return Err("a column is no longer excluded"),
            Some(old) if keeps_values(old, column, rewritten) => {}
            Some(_) => return Err("a column has changed in a way that may have changed its values"),
            None if column.excluded => recent.added.push((column.number, None)),
            None => {
                // A rewrite of the table stores the default in the rows, and removes it from `attmissingval`.
                let old_text =
                    found.value_in_old_rows(column.number).filter(|_| !rewritten && column.generation.is_none());
                let value =
                    |text: &str| text_values::decode(&column.mapping.lake, text.as_bytes()).ok().map(Datum::into_owned);
                let (old_text, value) = old_text
                    .and_then(|text| text.as_deref().map_or(Some(Datum::Null), value).map(|value| (text, value)))
                    .ok_or("a column was added whose values in the old rows only the source knows")?;
                recent.added.push((column.number, old_text));
                *origin = ColumnOrigin::Value(value);
            }
        }
    }
    // `columns_ever` counts dropped columns too, so this includes the columns that were both added and dropped between
    // the two reads.
    let all_numbers = known.columns.iter().map(|column| column.number).chain(known.columns_ever + 1..=now.columns_ever);
    for number in all_numbers.filter(|number| now.column(*number).is_none()) {
        recent.dropped.push((number, known.column(number).filter(|_| !rewritten).map(|column| column.type_oid)));
    }
    if rewritten && !now.is_polled && now.publication_entry.is_none() {
        recent.rewritten_by = Some(found.revision);
    }
    let changed = recent != known.recent_changes.clone().unwrap_or_default();
    recent.until = if changed { read_at } else { recent.until };
    let recent_changes = if changed { Some(recent) } else { known.recent_changes.clone() };
    Ok((PostgresTable { copied_from: known.copied_from, recent_changes, ..now.clone() }, origins))
}

/// Whether a column's values are certain to be unchanged. A type change that rewrote the table may have had any USING
/// clause. A column's `revision` changes whenever the column is altered.
fn keeps_values(old: &TableColumn, new: &TableColumn, rewritten: bool) -> bool {
    have_same_text_form(old.type_oid, new.type_oid)
        && old.mapping.lake.widens_to(&new.mapping.lake)
        && old.generation == new.generation
        && old.type_facts.iter().all(|fact| new.type_facts.contains(fact))
        && (old.revision == new.revision || !rewritten)
}
