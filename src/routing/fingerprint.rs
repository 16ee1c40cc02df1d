//! A digest of the rules that produced a table's rows. Checkpoints store it, so that a later run notices an edit of the
//! rules.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use super::Rules;
use super::column_mapping::ColumnMapping;
use super::program::Output;
use crate::changelog::{Column, TableSchema, merged_column};
use crate::connector::masks::TableMask;
use crate::expression::{Expression, ProjectionItem};

/// The digest of each part of the rules that is in use, by its key in the pipeline file. The text itself is not stored,
/// since expressions may hold secrets.
pub type Fingerprint = BTreeMap<String, String>;

pub fn digest(text: &str) -> String {
    Sha256::digest(text)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn fingerprint(mapping: &ColumnMapping, target: &TableSchema, rules: &Rules) -> Fingerprint {
    let (program, context) = (&mapping.program, &rules.expression_context);
    let transform = rules.transform(&program.id);
    let conditions = program.filters().map(|condition| &condition.expression);
    let expressions = Vec::from_iter(program.outputs.iter().filter_map(Output::expression).chain(conditions));
    let any = |test: fn(&Expression) -> bool| expressions.iter().any(|expression| test(expression));
    let item = |item: &ProjectionItem| match item {
        ProjectionItem::Wildcard => "*".to_owned(),
        ProjectionItem::Named(name, syntax) => format!("{syntax} AS {name:?}"),
    };
    let items = transform
        .and_then(|rule| rule.projection.as_ref())
        .map(|items| Vec::from_iter(items.value.iter().map(item)).join(", "));
    // In release 0.1.0, a `*` overwrote the items before it. Such a projection produces different rows now, so it needs
    // a different digest.
    let written = transform.and_then(|rule| rule.projection.as_ref()).map_or(&[][..], |items| &items.value);
    let before_wildcard =
        &written[..written.iter().rposition(|item| matches!(item, ProjectionItem::Wildcard)).unwrap_or(0)];
    let replaces = |item: &ProjectionItem| matches!(item, ProjectionItem::Named(name, syntax) if syntax.as_column() != Some(name) && program.source.column(name).is_some());
    let items =
        items.map(|items| if before_wildcard.iter().any(replaces) { format!("{items} in place") } else { items });
    let diverting = rules
        .checks(&program.id)
        .filter(|check| check.sends_to_dead_letters)
        .map(|check| format!("{};", check.condition.value));
    let target_holds = |column: &Column| {
        target.column(&column.name).is_some_and(|stored| merged_column(stored, column).data_type == stored.data_type)
    };
    // An excluded field is never requested from MongoDB, so it is not among the source's columns. It still affects the
    // rows, and so counts for the digest.
    let affects_rows =
        |name: &str| program.source.column(name).is_some() || (rules.can_copy_again && !rules.source_has_catalog);
    let enforced = rules
        .mask(&program.id)
        .into_iter()
        .flat_map(TableMask::masked_before_transform)
        .filter(|(name, _)| affects_rows(name));
    let enforced = String::from_iter(enforced.map(|(name, hidden)| format!("{name:?} {};", hidden.treatment)));
    let parts = [
        (MASK_PART, Some(enforced).filter(|text| !text.is_empty())),
        ("projection", items.filter(|items| items != "*")),
        ("filter", transform.and_then(|rule| rule.filter.as_ref()).map(|filter| filter.value.to_string())),
        ("primary-keys", transform.and_then(|rule| rule.key.as_ref()).map(|key| key.value.join(","))),
        ("converter-after-transform", program.soft_deletes.then(String::new)),
        ("check", Some(String::from_iter(diverting)).filter(|text| !text.is_empty())),
        (ZONE_PART, any(Expression::depends_on_zone).then(|| context.zone.to_string())),
        ("hash-key", context.hash_key.as_ref().filter(|_| any(Expression::uses_hash_key)).map(|key| key.0.clone())),
        (
            "transform.decimal.precision.mode",
            // 19 digits is the default, which adds no part to the fingerprint.
            (context.max_decimal_precision > 19 && !expressions.is_empty()).then(String::new),
        ),
        // `schema.change.behavior` is part of the fingerprint only if it has kept a schema change out of the target.
        (BEHAVIOR_PART, (!mapping.schema.columns.iter().all(target_holds)).then(|| rules.behavior.to_string())),
    ];
    parts.into_iter().filter_map(|(part, text)| Some((part.to_owned(), digest(&text?)))).collect()
}

const BEHAVIOR_PART: &str = "schema.change.behavior";
const MASK_PART: &str = "hidden columns";
const ZONE_PART: &str = "local-time-zone";

/// Like [`edited_settings`], but ignores `schema.change.behavior`. The columns of a table may change while it is set aside,
/// and that alters this part of the fingerprint even if the user has edited nothing.
pub fn edited_settings_except_behavior(old: &Fingerprint, new: &Fingerprint) -> Vec<String> {
    let [mut old, mut new] = [old.clone(), new.clone()];
    old.remove(BEHAVIOR_PART);
    new.remove(BEHAVIOR_PART);
    edited_settings(&old, &new)
}

/// The keys of the pipeline file in which two fingerprints differ, formatted for an error message.
pub fn edited_settings(old: &Fingerprint, new: &Fingerprint) -> Vec<String> {
    let parts = std::collections::BTreeSet::from_iter(old.keys().chain(new.keys()));
    let mut parts = Vec::from_iter(parts.into_iter().filter(|part| old.get(*part) != new.get(*part)));
    // If no expression depends on the time zone any more, a different zone does not count as an edit.
    parts.retain(|part| *part != ZONE_PART || new.contains_key(ZONE_PART));
    // If another part was edited, a change of the behavior or the mask is only a consequence of that edit, and is not
    // listed.
    if parts.len() > 1 {
        parts.retain(|part| *part != BEHAVIOR_PART);
    }
    if parts.iter().any(|part| *part == "projection") {
        parts.retain(|part| *part != MASK_PART);
    }
    parts
        .into_iter()
        .map(|part| if part == MASK_PART { format!("the {MASK_PART}") } else { format!("`{part}`") })
        .collect()
}
