//! Decides which changes pass a row filter, and as which kind. Both images of an update are tested, so an update that
//! takes a row out of the filter becomes a delete, and one that brings it in becomes an insert.

use arrow::buffer::BooleanBuffer;

use crate::changelog::RowKind;

pub struct FilteredRows {
    pub kept: BooleanBuffer,
    /// The kind of each row that is kept.
    pub kinds: Vec<RowKind>,
    /// Whether a delete is sent for a row that the sink may never have had, because the log lacks its old values.
    pub has_blind_deletes: bool,
}

/// Applies the filter's results, `passes`, to a batch of changes. `is_undecidable` says whether the delete at a row
/// index lacks values that the filter needs.
pub fn filter_changes(
    kinds: &[RowKind],
    passes: &BooleanBuffer,
    is_undecidable: impl Fn(usize) -> bool,
) -> FilteredRows {
    use RowKind::*;
    let (mut kept_kinds, mut has_blind_deletes) = (Vec::with_capacity(kinds.len()), false);
    let kept = BooleanBuffer::collect_bool(kinds.len(), |row| {
        let has_old_image = || row > 0 && kinds[row - 1] == Before;
        let (kind, is_blind) = match (kinds[row], passes.value(row)) {
            (Before, true) if row + 1 < kinds.len() && !passes.value(row + 1) => (Some(Delete), false),
            (Update, true) if has_old_image() && !passes.value(row - 1) => (Some(Insert), false),
            (Update, false) if !has_old_image() => (Some(Delete), true),
            (Delete, _) if is_undecidable(row) => (Some(Delete), true),
            (kind, passes) => (passes.then_some(kind), false),
        };
        has_blind_deletes |= is_blind;
        kept_kinds.extend(kind);
        kind.is_some()
    });
    FilteredRows { kept, kinds: kept_kinds, has_blind_deletes }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A kind that ends in `!` fails the filter.
    fn filtered_kinds(changes: &str) -> String {
        let kind = |text: &str| RowKind::ALL.into_iter().find(|kind| text.starts_with(kind.short_name())).unwrap();
        let (kinds, passes): (Vec<_>, Vec<_>) =
            changes.split(' ').map(|change| (kind(change), !change.ends_with('!'))).unzip();
        let filtered = filter_changes(&kinds, &passes.into(), |_| false);
        let kept = filtered.kept.set_indices().zip(filtered.kinds);
        Vec::from_iter(kept.map(|(row, kind)| format!("{row}{}", kind.short_name()))).join(" ")
    }

    #[test]
    fn a_row_that_enters_is_inserted_and_one_that_leaves_is_deleted() {
        assert_eq!(filtered_kinds("-U +U -U +U! -U! +U -U! +U!"), "0-U 1+U 2-D 5+I");
        assert_eq!(filtered_kinds("+I +I! -D -D! +U +U!"), "0+I 2-D 4+U 5-D");
    }
}
