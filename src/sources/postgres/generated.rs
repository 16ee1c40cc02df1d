//! Fills in generated columns. The log lacks them, so the server computes their expressions for the logged rows, in
//! batches.
//!
//! An expression may give a different result now than when a row was stored, because a function in it has been
//! replaced. For such an expression, inlet reads the stored value by the row's key. If the row has changed since, a
//! later change in the log corrects the value.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio_postgres::types::ToSql;

use super::connection::{output_text_sql, quote_identifier};
use super::log::PostgresLog;
use super::pgoutput::{Cell, Tuple};
use super::reconcile::Reconciler;
use super::row_change::{self, RowChange};
use super::session::{Session, is_table_read_error};
use super::snapshot::{Transaction, wait_until_visible};
use super::table::{GenerationExpression, PostgresTable, TableColumn};
use crate::changelog::TableId;
use crate::error::Result;
use crate::sources::database::Tables;
use crate::units::MIB;

const MAX_PENDING_BYTES: usize = 2 * MIB;

/// A [`Cell`] that owns its text, so that it can outlive its message.
#[derive(PartialEq)]
enum OwnedCell {
    Unchanged,
    Value(Option<String>),
}

struct PendingChange {
    transaction: Transaction,
    is_update: bool,
    old: Option<Vec<OwnedCell>>,
    old_is_whole: bool,
    new: Option<Vec<OwnedCell>>,
}

/// Changes that wait for their generated values. Their tables' schemas must not change meanwhile.
#[derive(Default)]
pub struct PendingChanges {
    changes: BTreeMap<Arc<TableId>, Vec<PendingChange>>,
    bytes: usize,
}

impl PendingChanges {
    pub fn push(&mut self, id: Arc<TableId>, change: &RowChange) {
        let (old, new) = (self.keep_row(&change.old), self.keep_row(&change.new));
        let RowChange { transaction, is_update, old_is_whole, .. } = *change;
        self.changes.entry(id).or_default().push(PendingChange { transaction, is_update, old, old_is_whole, new });
    }

    pub fn is_full(&self) -> bool {
        self.bytes > MAX_PENDING_BYTES
    }

    /// Fills in the generated values of the waiting changes, and writes the changes.
    pub async fn flush(&mut self, reconciler: &mut Reconciler, tables: &mut Tables<PostgresLog>) -> Result<()> {
        for (id, mut changes) in std::mem::take(self).changes {
            let Some(table) = tables.source_schema(&id).cloned() else { continue };
            match fill_generated_values(&reconciler.session, &id, &table, &mut changes, tables.needs_old_images).await {
                Err(error) if is_table_read_error(&error) => {
                    // The server's message can quote an input value, which a mask may hide.
                    let cause = if tables.masks().is_active() { String::new() } else { format!(" ({error})") };
                    let reason = format!("its generated columns cannot be computed{cause}");
                    reconciler.copy_again(tables, &id, &reason).await?;
                    continue;
                }
                outcome => outcome?,
            }
            for waiting in &changes {
                // A change is skipped if the table is being copied from a later position, or is going to be.
                let has_same_schema = tables.source_schema(&id).is_some_and(|now| Arc::ptr_eq(now, &table));
                if has_same_schema && !tables.copies.awaits_start(&id) {
                    match row_change::write(reconciler, tables, &id, &table, waiting.as_row_change()).await {
                        Err(error) if error.is_table_fault() => tables.fail_table(&id, error).await?,
                        outcome => outcome?,
                    }
                }
            }
        }
        Ok(())
    }

    fn keep_row(&mut self, row: &Option<Tuple>) -> Option<Vec<OwnedCell>> {
        let keep = |cell: &Cell| {
            self.bytes += size_of::<OwnedCell>() + if let Cell::Text(text) = cell { text.len() } else { 0 };
            match cell {
                Cell::Unchanged => OwnedCell::Unchanged,
                Cell::Null => OwnedCell::Value(None),
                Cell::Text(text) => OwnedCell::Value(Some(String::from_utf8_lossy(text).into_owned())),
            }
        };
        Some(row.as_ref()?.iter().map(keep).collect())
    }
}

impl PendingChange {
    fn as_row_change(&self) -> RowChange<'_> {
        fn cells(row: &Option<Vec<OwnedCell>>) -> Option<Tuple<'_>> {
            Some(
                row.as_ref()?
                    .iter()
                    .map(|kept| if let OwnedCell::Value(text) = kept { text.into() } else { Cell::Unchanged })
                    .collect(),
            )
        }
        RowChange {
            transaction: self.transaction,
            is_update: self.is_update,
            old: cells(&self.old),
            old_is_whole: self.old_is_whole,
            new: cells(&self.new),
        }
    }
}

fn generated_columns(table: &PostgresTable) -> impl Iterator<Item = (usize, &TableColumn, &GenerationExpression)> {
    table.columns.iter().enumerate().filter_map(|(index, column)| Some((index, column, column.needed_generation()?)))
}

fn input_columns<'a>(
    table: &'a PostgresTable,
    generation: &'a GenerationExpression,
) -> impl Iterator<Item = (usize, &'a TableColumn)> {
    table.columns.iter().enumerate().filter(|(_, column)| generation.inputs.contains(&column.number))
}

/// Whether the column's stored values have to be read from the table. That is needed if the expression cannot be
/// computed, or may differ from the one that computed the stored values. A partition can have its own expression.
fn needs_stored_value(table: &PostgresTable, generation: &GenerationExpression) -> bool {
    let may_differ = generation.replaceable || table.partitioned || table.excludes_input_of(generation);
    may_differ && !table.is_polled && !table.key.is_empty()
}

/// Fills in the generated values of the waiting changes.
async fn fill_generated_values(
    session: &Session,
    id: &TableId,
    table: &PostgresTable,
    changes: &mut [PendingChange],
    old_images: bool,
) -> Result<()> {
    if generated_columns(table).any(|(_, _, generation)| needs_stored_value(table, generation)) {
        let transactions = changes.iter().map(|waiting| waiting.transaction);
        let mut invisible_xids = Vec::from_iter(
            transactions
                .filter(|transaction| !session.catalog_snapshot.sees(*transaction))
                .map(|transaction| transaction.xid),
        );
        invisible_xids.dedup();
        wait_until_visible(&session.connection, &invisible_xids).await?;
    }
    let mut untouched = Vec::new();
    // Key columns are computed first, because the stored values of the other columns are looked up by the key.
    let mut columns = Vec::from_iter(generated_columns(table));
    columns.sort_by_key(|(index, ..)| !table.key.contains(index));
    for (index, column, generation) in columns {
        let reads_stored = needs_stored_value(table, generation) && !table.key.contains(&index);
        let mut rows = Vec::new();
        let identifies = table.key.is_empty() || table.key.contains(&index);
        let is_computable = !table.excludes_input_of(generation);
        for (nth, waiting) in changes.iter_mut().enumerate() {
            match waiting.old.as_mut().filter(|_| identifies || (old_images && waiting.old_is_whole)) {
                Some(old) if is_computable => rows.push(old),
                Some(old) => old[index] = OwnedCell::Unchanged,
                None => {}
            }
            let Some(new) = &mut waiting.new else { continue };
            match input_columns(table, generation).filter(|(input, _)| new[*input] == OwnedCell::Unchanged).count() {
                0 => rows.push(new),
                count => untouched.push((nth, index, count == generation.inputs.len() && !reads_stored)),
            }
        }
        let stored_in = reads_stored.then_some(id);
        compute_column(session, table, (index, column, generation), stored_in, rows).await?;
    }
    // The log lacks large values that an update has not touched. If the update touched none of a column's inputs, the
    // lake already has the result. Otherwise the result is read from the source. The source may have a later result,
    // which a later change in the log delivers again.
    for (nth, index, keeps_lake_value) in untouched {
        let change = changes[nth].as_row_change();
        let value = match change.new.as_ref().filter(|_| !keeps_lake_value || change.changes_key(table)) {
            Some(new) => {
                let column = std::iter::once(&table.columns[index]);
                let found = session.read_by_key(change.transaction, id, table, new, column).await?;
                OwnedCell::Value(found.and_then(|mut values| values.pop()?))
            }
            None => OwnedCell::Unchanged,
        };
        if let Some(new) = &mut changes[nth].new {
            new[index] = value;
        }
    }
    Ok(())
}

/// Makes the server compute one generated column for the `rows`.
///
/// If `stored_in` names a table, a row instead gets the value that the table stores under the row's key, provided that
/// the stored inputs equal the row's. If an input is excluded, the row always gets the stored value, or NULL if the row
/// no longer exists.
async fn compute_column(
    Session { connection, canceller, has_masks, .. }: &Session,
    table: &PostgresTable,
    (index, column, generation): (usize, &TableColumn, &GenerationExpression),
    stored_in: Option<&TableId>,
    rows: Vec<&mut Vec<OwnedCell>>,
) -> Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let cast = |value: &str, column: &TableColumn| format!("({value})::{}", column.cast.as_deref().unwrap_or("text"));
    // The first array only gives the number of rows, for an expression without inputs.
    let mut arrays: Vec<Vec<Option<&str>>> = vec![vec![None; rows.len()]];
    let mut named = vec!["\" n\"".to_owned()];
    let (mut conditions, is_computable) = (Vec::new(), !table.excludes_input_of(generation));
    for (place, column) in table.columns.iter().enumerate() {
        let (is_input, is_key) =
            (is_computable && generation.inputs.contains(&column.number), table.key.contains(&place));
        if !(is_input || (is_key && stored_in.is_some())) {
            continue;
        }
        arrays.push(
            rows.iter()
                .map(|row| if let OwnedCell::Value(text) = &row[place] { text.as_deref() } else { None })
                .collect(),
        );
        let name = quote_identifier(&column.name);
        named.push(format!("{} AS {name}", cast(&format!("v{}", arrays.len()), column)));
        // Not every type has an equality operator, so inputs are compared as text.
        let text_in = |alias: &str| format!("({}) COLLATE \"C\"", output_text_sql(&format!("{alias}.{name}")));
        conditions.push(match is_key {
            true => format!("t.{name} = r.{name}"),
            false => format!("{} IS NOT DISTINCT FROM {}", text_in("t"), text_in("r")),
        });
    }
    let mut value = if is_computable { cast(&generation.expression, column) } else { "NULL::text".to_owned() };
    if let Some(id) = stored_in {
        conditions.push(table.same_names_condition(id, *has_masks));
        // Wrapping the value in an array distinguishes a stored NULL from a missing row.
        let (stored, relation) =
            (output_text_sql(&format!("t.{}", quote_identifier(&column.name))), table.relation_sql(id));
        value = format!(
            "(coalesce((SELECT ARRAY[{stored} COLLATE \"C\"] FROM {relation} t WHERE {}), ARRAY[{} COLLATE \"C\"]))[1]",
            conditions.join(" AND "),
            output_text_sql(&value)
        );
    }
    let list = |item: fn(usize) -> String| Vec::from_iter((1..=arrays.len()).map(item)).join(", ");
    let (parameters, names) = (list(|n| format!("${n}::text[]")), list(|n| format!("v{n}")));
    let sql = format!(
        "SELECT {} FROM (SELECT \" n\", {value} AS v FROM (SELECT {} FROM unnest({parameters}) WITH ORDINALITY u ({names}, \" n\")) r OFFSET 0) g
         ORDER BY \" n\"",
        output_text_sql("v"),
        named.join(", ")
    );
    let parameters = Vec::from_iter(arrays.iter().map(|array| array as &(dyn ToSql + Sync)));
    let query = || async {
        // The expression is the table owner's code but runs as inlet's user, so the transaction is read-only.
        connection.execute("BEGIN READ ONLY").await?;
        let values = connection.query_all(&sql, &parameters).await;
        connection.execute("ROLLBACK").await?;
        values
    };
    let values = canceller.retry(connection, query).await?;
    for (row, value) in rows.into_iter().zip(values) {
        row[index] = OwnedCell::Value(value.get(0));
    }
    Ok(())
}
