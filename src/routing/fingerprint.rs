//! What a checkpoint remembers of the rules that a table's rows were made by, so that an edit is noticed.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use super::Rules;
use super::column_mapping::ColumnMapping;
use super::program::Output;
use crate::changelog::{Column, TableSchema, merged_column};
use crate::connector::masks::TableMask;
use crate::expression::{Expression, Item};

/// The digest of each part of the rules that is in use, by its key in the pipeline file. The text itself is not stored,
/// since expressions may hold secrets.
pub type Fingerprint = BTreeMap<String, String>;

pub fn digest(text: &str) -> String {
    Sha256::digest(text)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn fingerprint(mapping: &ColumnMapping, target: &TableSchema, rules: &Rules) -> Fingerprint {
    let (program, context) = (&mapping.program, &rules.context);
    let transform = rules.transform(&program.id);
    let conditions = program.filters().map(|condition| &condition.expression);
    let expressions = Vec::from_iter(program.outputs.iter().filter_map(Output::expression).chain(conditions));
    let any = |test: fn(&Expression) -> bool| expressions.iter().any(|expression| test(expression));
    let item = |item: &Item| match item {
        Item::Wildcard => "*".to_owned(),
        Item::Named(name, syntax) => format!("{syntax} AS {name:?}"),
    };
    let items = transform
        .and_then(|rule| rule.projection.as_ref())
        .map(|items| Vec::from_iter(items.value.iter().map(item)).join(", "));
    // Release 0.1.0 let a `*` undo the items before it, so the same text made other rows then, and needs another
    // digest.
    let written = transform.and_then(|rule| rule.projection.as_ref()).map_or(&[][..], |items| &items.value);
    let before_wildcard = &written[..written.iter().rposition(|item| matches!(item, Item::Wildcard)).unwrap_or(0)];
    let replaces = |item: &Item| matches!(item, Item::Named(name, syntax) if syntax.as_column() != Some(name) && program.source.column(name).is_some());
    let items =
        items.map(|items| if before_wildcard.iter().any(replaces) { format!("{items} in place") } else { items });
    let diverting =
        rules.checks(&program.id).filter(|check| check.diverts).map(|check| format!("{};", check.condition.value));
    let holds = |column: &Column| {
        target.column(&column.name).is_some_and(|own| merged_column(own, column).data_type == own.data_type)
    };
    // MongoDB is not asked for an excluded field, so such a field is missing from the rows without ever being seen.
    let counts = |name: &str| program.source.column(name).is_some() || (rules.can_copy_again && !rules.knows_columns);
    let enforced = rules.mask(&program.id).into_iter().flat_map(TableMask::enforced).filter(|(name, _)| counts(name));
    let enforced = String::from_iter(enforced.map(|(name, hidden)| format!("{name:?} {};", hidden.treatment)));
    let parts = [
        (MASK, Some(enforced).filter(|text| !text.is_empty())),
        ("projection", items.filter(|items| items != "*")),
        ("filter", transform.and_then(|rule| rule.filter.as_ref()).map(|filter| filter.value.to_string())),
        ("primary-keys", transform.and_then(|rule| rule.key.as_ref()).map(|key| key.value.join(","))),
        ("converter-after-transform", program.soft_deletes.then(String::new)),
        ("check", Some(String::from_iter(diverting)).filter(|text| !text.is_empty())),
        (ZONE, any(Expression::depends_on_zone).then(|| context.zone.to_string())),
        ("hash-key", context.hash_key.as_ref().filter(|_| any(Expression::uses_hash_key)).map(|key| key.0.clone())),
        (
            "transform.decimal.precision.mode",
            (context.widest_decimal > 19 && !expressions.is_empty()).then(String::new),
        ),
        // The behavior counts only once it has kept a schema change from the target.
        (BEHAVIOR, (!mapping.schema.columns.iter().all(holds)).then(|| rules.behavior.to_string())),
    ];
    parts.into_iter().filter_map(|(part, text)| Some((part.to_owned(), digest(&text?)))).collect()
}

const BEHAVIOR: &str = "schema.change.behavior";
const MASK: &str = "hidden columns";
const ZONE: &str = "local-time-zone";

/// The keys of the pipeline file in which two fingerprints differ, as a message names them.
pub fn edited(old: &Fingerprint, new: &Fingerprint) -> Vec<String> {
    let parts = std::collections::BTreeSet::from_iter(old.keys().chain(new.keys()));
    let mut parts = Vec::from_iter(parts.into_iter().filter(|part| old.get(*part) != new.get(*part)));
    // A zone that no expression depends on any more is no edit.
    parts.retain(|part| *part != ZONE || new.contains_key(ZONE));
    // Where another part was edited, a change of the behavior or the mask is only its consequence, and is not named.
    if parts.len() > 1 {
        parts.retain(|part| *part != BEHAVIOR);
    }
    if parts.iter().any(|part| *part == "projection") {
        parts.retain(|part| *part != MASK);
    }
    parts.into_iter().map(|part| if part == MASK { format!("the {MASK}") } else { format!("`{part}`") }).collect()
}
