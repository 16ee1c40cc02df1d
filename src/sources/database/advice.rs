//! The findings of `inlet check` about column types, for any database source.

use crate::changelog::TableId;
use crate::connector::Findings;
use crate::sources::mapping::MappingPlan;

/// Warns of each column whose values may be rounded, which happens only under a mapping that the user has asked for.
pub fn advise_on_types(findings: &mut Findings, tables: &[(TableId, MappingPlan)]) {
    let before = findings.0.len();
    for (id, plan) in tables {
        for (_, column) in
            plan.decoded_schema.columns.iter().enumerate().filter(|(index, _)| plan.rounds_values(*index))
        {
            let name = format!("{id}.{}", column.name);
            findings.warn(
                format!("{name} becomes DOUBLE, which may not hold its values exactly"),
                format!("add `columns.as-text: {name}` to the source block"),
            );
        }
    }
    if findings.0.len() == before {
        findings.pass("every value is kept exactly");
    }
}
