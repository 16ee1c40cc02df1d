//! Refuses a mask that cannot be applied, and warns about a column that is hidden although no rule names it.

use super::decide::MaskInputs;
use super::rules::missing_hash_key;
use super::table_mask::{HiddenColumn, RuleMatch, TableMask, Treatment};
use crate::changelog::{Column, TableId};
use crate::error::{Error, Result};

/// What to add to the command line so that a hidden column is stored in the clear.
pub fn how_to_reveal(id: &TableId, column: &str, can_copy_again: bool) -> String {
    let escape = |name: &str| globset::escape(&name.replace('\\', r"\\")).replace('.', r"\.").replace(',', r"\,");
    let glob = [&id.database, &id.table, column].map(escape).join(".").replace('\'', r"'\''");
    format!(
        "`--reveal-columns '{glob}' --on-edit {}` stores it as it is",
        if can_copy_again { "recopy" } else { "keep" }
    )
}

/// Fails if the table cannot be mirrored with this mask.
pub fn review_mask(inputs: &MaskInputs, mask: &TableMask) -> Result<()> {
    refuse_shadowed_rules(inputs)?;
    let (MaskInputs { rules, id, schema, .. }, own) = (inputs, inputs.previous_mask());
    let key = schema.key_names();
    let is_excluded = |column: &Column| {
        mask.masked_before_transform()
            .any(|(name, hidden)| *name == column.name && hidden.treatment == Treatment::Exclude)
    };
    let last_column = inputs.columns().last().filter(|_| inputs.columns().iter().all(is_excluded));
    for (name, hidden) in mask.masked_before_transform().filter(|(name, _)| schema.column(name).is_some()) {
        let HiddenColumn { treatment, rule: RuleMatch { table, column, .. }, .. } = hidden;
        let reveal = || how_to_reveal(id, name, rules.can_copy_again);
        let should_warn = inputs.is_resumed() || own.is_none_or(|own| !own.columns.contains(name));
        let why_needed = match key.contains(name) {
            true => Some("is in the key"),
            false => last_column.filter(|last| last.name == *name).map(|_| "is all that is left of its table"),
        };
        if let Some(why_needed) = why_needed.filter(|_| *treatment == Treatment::Exclude) {
            let mut cause = format!("{id}.{name} {why_needed}, so it cannot be left out");
            if (table, column) != (*id, name) {
                cause += &format!(" as {table}.{column} is");
            }
            let help = format!("name it in `--hash-columns` instead, or exclude the table; {}", reveal());
            return Err(Error::usage(cause).help(help));
        } else if *treatment == Treatment::Hash && rules.hash_key.is_none() {
            return Err(missing_hash_key(id, name));
        } else if should_warn && rules.columns.treatment(id, name).is_none() {
            tracing::warn!("{id}.{name} is {treatment}, since a rule has hidden {table}.{column}; {}", reveal());
        }
    }
    let previous_transform = own.and_then(|own| own.transform_of.as_ref());
    if let Some(table) = mask.transform_of.as_ref().filter(|table| table != id && previous_transform != Some(table)) {
        tracing::warn!("{id} gets the transform of {table}, which it seems to come from, until it has its own");
    }
    Ok(())
}

/// Only the first transform that matches a table applies. This fails if a later transform would hide a column that the
/// first one lets through without naming it.
fn refuse_shadowed_rules(inputs: &MaskInputs) -> Result<()> {
    let MaskInputs { rules, id, .. } = inputs;
    let mut matching = rules.transforms_for(id);
    let Some(first) = matching.next() else { return Ok(()) };
    let is_let_through = |name: &str| {
        let is_named = first.projection.as_ref().is_some_and(|projection| projection.passed_through.contains(name));
        !is_named && !rules.hides(id, name) && !rules.columns.reveals(id, name)
    };
    for later in matching {
        let would_hide =
            |name: &str| later.projection.as_ref().is_some_and(|projection| projection.treatment(name).is_some());
        let mut names = inputs.columns().iter().map(|column| &column.name);
        if let Some(name) = names.find(|name| would_hide(name) && is_let_through(name)) {
            let earlier = &first.setting.value;
            let cause = format!("this rule would hide {id}.{name}, but the earlier rule for `{earlier}` comes first");
            let help =
                format!("only a table's first rule applies, so say in that one's projection what `{name}` becomes");
            return Err(later.setting.locate_error(Error::usage(cause).help(help)));
        }
    }
    Ok(())
}
