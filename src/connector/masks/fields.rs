//! Hides the fields inside the values of messages and documents, which the lake stores as JSON text.
//!
//! The router hides whole columns. A hidden name is also hidden at any depth within the table's other columns, and a
//! glob such as `users.profile.ssn` names a nested field by its path.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use globset::GlobMatcher;

use super::KeyedHash;
use super::json_members::{Edit, Editor, edit_members, unquoted};
use super::rules::{MaskRules, glob_ignoring_case, missing_hash_key};
use super::table_mask::{HiddenColumn, TableMask, Treatment};
use crate::changelog::{ColumnOrigin, Datum, TableId, TableSchema};
use crate::connector::selection::split_outside_brackets;
use crate::error::{Error, Result};

/// What is hidden within the rows of one table.
pub struct FieldMask {
    id: TableId,
    rules: Arc<MaskRules>,
    /// The excluded fields come before the hashed ones.
    fields: Vec<HiddenField>,
    /// The columns of the table that are hidden as a whole.
    columns: BTreeMap<String, HiddenColumn>,
    key: Vec<String>,
}

struct HiddenField {
    /// The field's name in the table's mask.
    name: String,
    /// These globs match the last parts of a field's path.
    path: Vec<GlobMatcher>,
    /// If this is `None`, the field is excluded.
    hash: Option<KeyedHash>,
    was_found: AtomicBool,
}

impl FieldMask {
    pub(super) fn new(id: &TableId, schema: &TableSchema, mask: &TableMask, rules: &Arc<MaskRules>) -> Result<Self> {
        let mut fields = Vec::new();
        // A projection applies only to whole columns, and not to nested fields.
        for (name, hidden) in mask.masked_before_transform().filter(|(_, hidden)| !hidden.rule.is_transform) {
            let hash = match (hidden.treatment, &rules.hash_key) {
                (Treatment::Exclude, _) => None,
                (Treatment::Hash, Some(key)) => Some(KeyedHash::new(key)?),
                (Treatment::Hash, None) => return Err(missing_hash_key(id, name)),
            };
            let glob = if hidden.is_pattern { name.clone() } else { globset::escape(name) };
            let compile = |part| glob_ignoring_case(part).map(|glob| glob.compile_matcher()).map_err(Error::internal);
            let path = split_outside_brackets(&glob, '.').into_iter().map(compile).collect::<Result<_>>()?;
            fields.push(HiddenField { name: name.clone(), path, hash, was_found: AtomicBool::new(false) });
        }
        fields.sort_by_key(|field| field.hash.is_some());
        let columns = mask.hidden.iter().filter(|(name, _)| schema.column(name).is_some());
        let columns = columns.map(|(name, hidden)| (name.clone(), hidden.clone())).collect();
        Ok(Self { id: id.clone(), rules: rules.clone(), fields, columns, key: schema.key_names() })
    }

    /// Hides the fields within a column's value. `on_hidden` is called with the text of each hidden value, which
    /// includes the column's value if the whole column is hidden. The caller can then check that the message's key does
    /// not contain such a value.
    pub fn mask_value(&self, column: &str, value: &mut Datum, on_hidden: &mut dyn FnMut(&str)) -> Result<()> {
        let hidden = self.columns.get(column);
        // A column is not secret merely because a projection omits it.
        let is_secret = hidden.is_some_and(|hidden| !hidden.rule.is_transform || hidden.treatment == Treatment::Hash);
        match value {
            Datum::List(items) => items.iter_mut().try_for_each(|item| self.mask_value(column, item, on_hidden))?,
            Datum::Integer(number) if is_secret => on_hidden(&number.to_string()),
            Datum::Text(text) if is_secret => on_hidden(text),
            _ => {}
        }
        let Datum::Text(text) = value else { return Ok(()) };
        if self.fields.is_empty() {
            return Ok(());
        }
        let Some(concealed) = edit_members(text, column, &mut FieldMasker { mask: self, on_hidden }) else {
            return Ok(());
        };
        if !self.key.iter().any(|key| key == column) {
            *text = concealed.into();
        } else if hidden.is_none() {
            // Without that field, two rows could have the same key.
            return Err(self.hidden_key_error(column));
        }
        Ok(())
    }

    pub fn hides_column(&self, column: &str) -> bool {
        self.columns.contains_key(column)
    }

    pub fn hidden_key_error(&self, column: &str) -> Error {
        Error::setup(format!("{}.{column} is the table's key, and holds a value that is hidden", self.id))
            .help(format!("hash the whole key, with `--hash-columns '{}.{column}'`", self.id))
    }

    /// The hidden names that have matched a nested field.
    pub(super) fn matched_names(&self) -> impl Iterator<Item = &String> {
        self.fields.iter().filter(|field| field.was_found.load(Ordering::Relaxed)).map(|field| &field.name)
    }
}

struct FieldMasker<'a> {
    mask: &'a FieldMask,
    on_hidden: &'a mut dyn FnMut(&str),
}

impl<'a> Editor for FieldMasker<'a> {
    type Choice = &'a HiddenField;

    fn choose(&mut self, path: &[String]) -> Option<&'a HiddenField> {
        let FieldMask { id, rules, fields, .. } = self.mask;
        let mut first = None;
        for field in fields.iter().filter(|field| field.path.len() <= path.len()) {
            if field.path.iter().rev().zip(path.iter().rev()).all(|(glob, name)| glob.is_match(name)) {
                field.was_found.store(true, Ordering::Relaxed);
                first = first.or(Some(field));
            }
        }
        // A field is not hidden if the user has exempted it with `--reveal-columns`.
        let is_revealed = || (0..path.len()).any(|start| rules.columns.reveals(id, &path[start..].join(".")));
        first.filter(|_| !(rules.columns.may_reveal_in(id) && is_revealed()))
    }

    /// A nested string gets the same hash that it would get as a column.
    fn edit(&mut self, field: &HiddenField, json: &str) -> Edit {
        let text = unquoted(json);
        if json != "null" {
            (self.on_hidden)(&text);
        }
        match &field.hash {
            None => Edit::Remove,
            Some(_) if json == "null" => Edit::Replace(json.into()),
            Some(hash) => Edit::Replace(format!("\"{}\"", hash.hex_digest(text.as_bytes()))),
        }
    }
}

/// Returns the hidden paths of `earlier` that start at a renamed column, rewritten to start with the column's new name.
pub(super) fn paths_after_renames(
    earlier: &TableMask,
    schema: &TableSchema,
    origins: &[ColumnOrigin],
) -> Vec<(String, HiddenColumn)> {
    let renames = schema.columns.iter().zip(origins).filter_map(|(new, origin)| {
        origin.column().filter(|old| *old != new.name).map(|old| (old, globset::escape(&new.name)))
    });
    let mut paths = Vec::new();
    for (old, new) in renames {
        for (path, hidden) in earlier.hidden.iter().filter(|(_, hidden)| hidden.is_pattern) {
            if let [first, rest @ ..] = &split_outside_brackets(path, '.')[..]
                && !rest.is_empty()
                && glob_ignoring_case(first).is_ok_and(|glob| glob.compile_matcher().is_match(old))
            {
                paths.push((format!("{new}.{}", rest.join(".")), hidden.clone()));
            }
        }
    }
    paths
}
