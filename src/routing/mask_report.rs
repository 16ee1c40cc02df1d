//! What `status` says of a checkpoint's masks.

use std::collections::BTreeMap;

use super::state::read;
use crate::changelog::SavedState;
use crate::error::Result;
use crate::sources::masks::{Hidden, Treatment};

#[derive(Default)]
pub struct MaskReport {
    /// By the source's `db.table.column`.
    pub columns: BTreeMap<String, Treatment>,
    /// One for each table and column that is hidden although no rule names it.
    pub warnings: Vec<String>,
}

impl MaskReport {
    pub fn of(state: Option<&SavedState>) -> Result<Self> {
        let mut report = Self::default();
        for (id, mask) in read(state)?.1 {
            for (name, Hidden { treatment, rule, known_as, .. }) in mask.present() {
                report.columns.insert(format!("{id}.{name}"), *treatment);
                if known_as.is_none() && (&rule.table, &rule.column) != (&id, name) {
                    let outcome = if mask.is_withheld { ", and the table is not mirrored" } else { "" };
                    report.warnings.push(format!(
                        "{id}.{name} is {treatment} because of the rule for {}.{}{outcome}; \
                         `--reveal-columns '{id}.{name}' --on-edit recopy` stores it as it is",
                        rule.table, rule.column
                    ));
                }
            }
        }
        Ok(report)
    }
}
