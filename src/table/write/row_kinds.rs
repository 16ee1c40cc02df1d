//! Decides which changes a table accepts, and which row kind each is stored with.

use arrow::array::{BooleanArray, Int8Array};
use arrow::compute::filter;

use super::SequencedBatch;
use crate::changelog::{DataType, Datum, RowKind, value_to_text};
use crate::error::{Error, Result};
use crate::table::{ChangelogProducer, Layout, MergeEngine};

/// Drops the changes that the table's options ignore. Fails for a retraction that the table cannot apply.
pub fn filter_accepted(layout: &Layout, records: SequencedBatch) -> Result<SequencedBatch> {
    let (engine, id) = (&layout.engine, &layout.folder.id);
    let takes_deletes =
        if layout.has_key() { engine.kind == MergeEngine::Deduplicate } else { layout.options.deletion_vectors };
    if takes_deletes && engine.is_last_change_wins() && !records.kinds.values().contains(&(RowKind::Before as i8)) {
        return Ok(records);
    }
    let logs_old_images = layout.options.changelog_producer == ChangelogProducer::Input;
    let (mut kinds, mut kept) = (Vec::with_capacity(records.rows()), Vec::with_capacity(records.rows()));
    for (row, given) in records.kinds.values().iter().map(|kind| RowKind::from_stored(*kind)).enumerate() {
        let value = |column: usize| Datum::at(&records.columns[column], row);
        // With `rowkind.field`, a column names the kind of each inserted or updated row. `is_old_image` is true only
        // for the old row that the source sent with an update, and not for a row whose column says `-U`.
        let (kind, is_old_image) = match (given, engine.row_kind_column) {
            (RowKind::Insert | RowKind::Update, Some(column)) => {
                (parse_row_kind(layout, column, &value(column))?, false)
            }
            _ => (given, given == RowKind::Before),
        };
        let keeps = match kind {
            RowKind::Insert | RowKind::Update => true,
            _ if engine.ignores_deletes => false,
            RowKind::Before if layout.options.merging.ignores_update_before => false,
            // With `rowkind.field`, the rows themselves say what to retract, so the source's old rows are not needed.
            RowKind::Before if is_old_image && engine.row_kind_column.is_some() => false,
            RowKind::Before if layout.has_key() && !is_stored(layout, kind) => logs_old_images,
            _ if !layout.has_key() && !takes_deletes => {
                return Err(Error::data(format!("{id} only takes new rows, and got an update or a delete"))
                    .help("set deletion-vectors.enabled=true, or ignore-delete=true"));
            }
            _ => engine
                .check_retraction(kind, value)
                .map(|()| true)
                .map_err(|[cause, help]| Error::data(cause).with_context(id).help(help))?,
        };
        kinds.extend(keeps.then_some(kind as i8));
        kept.push(keeps);
    }
    let kept = BooleanArray::from(kept);
    Ok(SequencedBatch {
        columns: records.columns.iter().map(|column| filter(column, &kept)).collect::<Result<_, _>>()?,
        sequences: kept.values().set_indices().map(|row| records.sequences.value(row)).collect(),
        kinds: Int8Array::from(kinds),
    })
}

/// Whether a change of this kind goes into the data files. The old row of an update only goes into the changelog,
/// unless the merge engine retracts it.
pub fn is_stored(layout: &Layout, kind: RowKind) -> bool {
    let engine = &layout.engine;
    kind != RowKind::Before
        || engine.retracts_old_rows()
        || (engine.row_kind_column.is_some() && engine.kind == MergeEngine::Deduplicate)
}

fn parse_row_kind(layout: &Layout, column: usize, value: &Datum) -> Result<RowKind> {
    let text = value_to_text(value, &DataType::String);
    RowKind::ALL.into_iter().find(|kind| kind.short_name().eq_ignore_ascii_case(&text)).ok_or_else(|| {
        let (id, name) = (&layout.folder.id, &layout.schema.fields[column].name);
        Error::data(format!("{id}: the `rowkind.field` {name} holds `{text:.40}`"))
            .help("its values must be +I, -U, +U or -D")
    })
}
