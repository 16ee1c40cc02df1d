//! The findings of `inlet check` about keys and column types, for any database source.

use crate::changelog::TableId;
use crate::connector::{Finding, Findings};
use crate::sources::mapping::MappingPlan;

/// Warns of each column whose values may be rounded, which happens only under a mapping that the user has asked for.
pub fn advise_on_types(findings: &mut Findings, tables: &[(TableId, MappingPlan)]) {
    let before = findings.all.len();
    for (id, plan) in tables {
        for (_, column) in
            plan.decoded_schema.columns.iter().enumerate().filter(|(index, _)| plan.rounds_values(*index))
        {
            let name = format!("{id}.{}", column.name);
            let warning = Finding::warning(
                format!("{name} becomes DOUBLE, which may not hold its values exactly"),
                format!("add `columns.as-text: {name}` to the source block"),
            );
            findings.add(warning.about_table(name, "columns become DOUBLE, which may not hold their values exactly"));
        }
    }
    if findings.all.len() == before {
        findings.pass("every value is kept exactly");
    }
}

/// Warns that a table has no key. `statement` would add one, which the table's application may not expect.
pub fn advise_on_missing_key(findings: &mut Findings, id: &TableId, statement: &str) {
    let cost = "is copied in one snapshot, and each delete is a search";
    let warning = Finding::warning_with_sql(format!("{id} has no key, so it {cost}"), statement);
    findings.add(warning.needs_decision(true).about_table(id, format!("tables have no key, so each {cost}")));
}
