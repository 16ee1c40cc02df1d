//! Hides the fields inside the values of messages and documents, whether the lake stores them as JSON text or
//! as nested columns.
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
use crate::changelog::{ColumnOrigin, DataType, Datum, TableId, TableSchema, value_to_text};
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
        let (hidden, is_secret) = (self.columns.get(column), self.is_secret(column));
        match value {
            Datum::List(items) => items.iter_mut().try_for_each(|item| self.mask_value(column, item, on_hidden))?,
            Datum::Integer(number) if is_secret => on_hidden(&number.to_string()),
            Datum::Text(text) if is_secret => on_hidden(text),
            _ => {}
        }
        let Datum::Text(text) = value else { return Ok(()) };
        if self.fields.is_empty() || !text.trim_ascii_start().starts_with(['{', '[']) {
            return Ok(());
        }
        let Some(concealed) = edit_members(text, &[column.to_owned()], &mut FieldMasker { mask: self, on_hidden })
        else {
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

    /// Like [`Self::mask_value`], for a column of a nested type. An excluded member becomes NULL, and an excluded entry
    /// of a map is removed. A hashed value that is not text becomes NULL too, so see [`Self::type_with_hashes`].
    pub fn mask_nested(&self, column: &str, value: &mut Datum, nested: &DataType, on_hidden: &mut dyn FnMut(&str)) {
        if self.is_secret(column) {
            report_values(value, on_hidden);
        }
        if !self.fields.is_empty() {
            FieldMasker { mask: self, on_hidden }.mask_inside(&mut vec![column.to_owned()], value, nested);
        }
    }

    /// Returns a column's type with text in place of its hashed members.
    pub fn type_with_hashes(&self, column: &str, data_type: &DataType) -> DataType {
        FieldMasker { mask: self, on_hidden: &mut |_| {} }.type_inside(&mut vec![column.to_owned()], data_type)
    }

    /// Whether a field that was renamed has to be stored under its `new` name, for this mask to hide it.
    pub fn prefers_name(&self, old: &str, new: &str) -> bool {
        let is_hidden = self.fields.iter().filter_map(|field| field.path.last()).any(|glob| glob.is_match(old));
        let mut globs = self.fields.iter().flat_map(|field| &field.path);
        !is_hidden && globs.any(|glob| glob.is_match(new) && !glob.is_match(old))
    }

    /// A column is not secret merely because a projection omits it.
    fn is_secret(&self, column: &str) -> bool {
        self.columns.get(column).is_some_and(|hidden| !hidden.rule.is_transform || hidden.treatment == Treatment::Hash)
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

impl FieldMasker<'_> {
    fn mask_inside(&mut self, path: &mut Vec<String>, value: &mut Datum, data_type: &DataType) {
        match (value, data_type) {
            (Datum::Text(text), _) => {
                if let Some(concealed) = edit_members(text, path, self) {
                    *text = concealed.into();
                }
            }
            (Datum::List(items), DataType::Array(element)) => {
                items.iter_mut().for_each(|item| self.mask_inside(path, item, element))
            }
            (Datum::List(values), DataType::Row(members)) => {
                for (value, member) in values.iter_mut().zip(members) {
                    self.mask_member(path, member.name.clone(), value, &member.data_type);
                }
            }
            (Datum::List(entries), DataType::Map(parts)) => entries.retain_mut(|entry| {
                let Datum::List(entry) = entry else { return false };
                let [key, value] = &mut entry[..] else { return false };
                self.mask_member(path, value_to_text(key, &parts[0]), value, &parts[1])
            }),
            _ => {}
        }
    }

    /// Returns false if the member is excluded.
    fn mask_member(&mut self, path: &mut Vec<String>, name: String, value: &mut Datum, data_type: &DataType) -> bool {
        path.push(name);
        let hidden = self.choose(path);
        match hidden {
            None => self.mask_inside(path, value, data_type),
            Some(_) if value.is_null() => {}
            Some(field) => {
                let text = value_to_text(value, data_type);
                (self.on_hidden)(&text);
                let hash = field.hash.as_ref().filter(|_| *data_type == DataType::String);
                *value = hash.map_or(Datum::Null, |hash| Datum::text(hash.hex_digest(text.as_bytes())));
            }
        }
        path.pop();
        hidden.is_none_or(|field| field.hash.is_some())
    }

    fn type_inside(&mut self, path: &mut Vec<String>, data_type: &DataType) -> DataType {
        match data_type {
            DataType::Array(element) => DataType::Array(Box::new(self.type_inside(path, element))),
            // A map's keys are part of the path, and are not known yet. An empty name stands for them.
            DataType::Map(parts) => {
                path.push(String::new());
                let value = self.type_inside(path, &parts[1]);
                path.pop();
                DataType::Map(Box::new([parts[0].clone(), value]))
            }
            DataType::Row(members) => {
                let mut members = members.clone();
                for member in &mut members {
                    path.push(member.name.clone());
                    member.data_type = match self.choose(path) {
                        Some(field) if field.hash.is_some() => DataType::String,
                        _ => self.type_inside(path, &member.data_type),
                    };
                    path.pop();
                }
                DataType::Row(members)
            }
            other => other.clone(),
        }
    }
}

fn report_values(value: &Datum, on_hidden: &mut dyn FnMut(&str)) {
    match value {
        Datum::Integer(number) => on_hidden(&number.to_string()),
        Datum::Text(text) => on_hidden(text),
        other => other.items().iter().for_each(|item| report_values(item, on_hidden)),
    }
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
