//! Finds out whether the enum labels in a logged row still mean what they meant when it was written.
//!
//! A table stores a label's oid, and the log has the name that the label had at the time. The catalog reveals a rename
//! only if inlet has seen the label under its earlier name. If a label is added, used and renamed between two reads of
//! the catalog, the logged row is the only evidence of the rename.

use super::array_text;
use super::snapshot::{Transaction, xid_precedes};
use super::table::{RecentChanges, TableColumn};

/// The enum labels that one column's values can contain, sorted by their bytes.
pub struct EnumLabels(Vec<EnumLabel>);

struct EnumLabel {
    name: Vec<u8>,
    /// For a recent label, the transaction that gave it this name.
    named_by_xid: Option<u32>,
}

/// Parses an entry of [`TableColumn::type_facts`] that describes an enum label. Returns the transaction that named the
/// label, and the name.
/// Such an entry has the form `oid xid name`.
pub fn parse_label_fact(fact: &str) -> Option<(u32, &str)> {
    let (xid, name) = fact.split_once(' ')?.1.split_once(' ')?;
    Some((xid.parse().ok()?, name))
}

/// Whether the column's type is or contains a composite type or a range. inlet does not look for labels inside such
/// values.
pub fn has_composite_or_range(column: &TableColumn) -> bool {
    column.type_facts.iter().any(|fact| parse_label_fact(fact).is_none())
}

impl EnumLabels {
    /// Returns `None` unless the column holds labels or arrays of them.
    pub fn for_column(column: &TableColumn, recent: &RecentChanges) -> Option<Self> {
        let label = |fact: &String| {
            let (xid, name) = parse_label_fact(fact)?;
            Some(EnumLabel { name: name.into(), named_by_xid: recent.labels.contains(fact).then_some(xid) })
        };
        let mut labels: Vec<EnumLabel> = column.type_facts.iter().map(label).collect::<Option<_>>()?;
        labels.sort_by(|a, b| a.name.cmp(&b.name));
        (!labels.is_empty()).then_some(Self(labels))
    }

    /// Whether each label in the value has had its present name since before the transaction.
    pub fn are_current(&self, value: &[u8], transaction: Transaction) -> bool {
        match self.0.binary_search_by(|label| label.name.as_slice().cmp(value)) {
            Ok(index) => self.0[index].named_by_xid.is_none_or(|xid| !xid_precedes(transaction.xid, xid)),
            Err(_) => array_text::all_items(value)
                .is_some_and(|all| all.iter().all(|item| self.are_current(item, transaction))),
        }
    }
}
