//! What `inlet status` reports about the hidden columns of a checkpoint.

use std::collections::BTreeMap;

use super::checkpoint::read_router_state;
use crate::changelog::SavedState;
use crate::connector::masks::{HiddenColumn, RuleMatch, Treatment, how_to_reveal};
use crate::error::Result;

#[derive(Default)]
pub struct MaskReport {
    /// How each hidden column is treated, keyed by the source's `db.table.column`.
    pub columns: BTreeMap<String, Treatment>,
    /// A warning for each table that uses the transform of a table from which it was renamed or copied. There is also
    /// one for each column that is hidden although no rule names it.
    pub warnings: Vec<String>,
}

impl MaskReport {
    pub fn from_state(state: Option<&SavedState>, can_copy_again: bool) -> Result<Self> {
        let mut report = Self::default();
        for (id, mask) in read_router_state(state)?.1 {
            let inherited = mask.inherited_transform(&id);
            report
                .warnings
                .extend(inherited.map(|table| format!("{id} has the transform of {table}, until it has its own")));
            for (name, HiddenColumn { treatment, rule: RuleMatch { table, column, .. }, known_as, .. }) in
                mask.current_hidden_columns()
            {
                report.columns.insert(format!("{id}.{name}"), *treatment);
                if known_as.is_none() && (table, column) != (&id, name) {
                    let outcome = if mask.is_withheld { ", and the table is not mirrored" } else { "" };
                    let remedy = how_to_reveal(&id, name, can_copy_again);
                    let cause = format!("since a rule has hidden {table}.{column}");
                    report.warnings.push(format!("{id}.{name} is {treatment}, {cause}{outcome}; {remedy}"));
                }
            }
        }
        Ok(report)
    }
}
