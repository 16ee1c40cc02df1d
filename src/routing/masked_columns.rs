//! Applies a table's mask, which lists its hashed and excluded columns, to its transform.
//!
//! The transform's expressions are rewritten so that they see a hashed column only as its hash. The exception is a
//! column that the transform itself hashes or leaves out. The expressions see its values, and if the source has renamed
//! it, they still find it under its earlier name, so that the rename does not expose it. After that, routing treats the
//! result like any projection that the user has written.

use crate::changelog::{TableId, TableSchema};
use crate::connector::masks::{Projection, TableMask, Treatment, how_to_reveal};
use crate::error::{Error, Result};
use crate::expression::{ProjectionItem, Syntax};

pub struct MaskedColumns<'a> {
    pub id: &'a TableId,
    pub source: &'a TableSchema,
    pub mask: &'a TableMask,
    /// Whether the source can copy the table again. This only decides which option an error's help text suggests.
    pub can_copy_again: bool,
}

/// What the `*` of a projection expands to for one of the source's columns.
pub enum WildcardColumn {
    Unchanged,
    /// The column is replaced by this expression, under its own name or the one that it had before a rename.
    Replaced(String, Syntax),
    Omitted,
}

impl MaskedColumns<'_> {
    pub fn is_hidden(&self, column: usize) -> bool {
        self.source.columns.get(column).is_some_and(|column| self.mask.hidden.contains_key(&column.name))
    }

    pub fn expand_wildcard(&self, name: &str) -> Result<WildcardColumn> {
        let Some(hidden) = self.mask.hidden.get(name) else { return Ok(WildcardColumn::Unchanged) };
        Ok(match (&hidden.known_as, hidden.treatment) {
            // The projection hides this column itself, with an item that has the name `known_as`. That item supplies
            // the value, so the NULL is only a placeholder that keeps the column's position among the outputs.
            (Some(known_as), _) => WildcardColumn::Replaced(known_as.clone(), Syntax::null()),
            (None, Treatment::Hash) => {
                WildcardColumn::Replaced(name.to_owned(), Syntax::column(name).wrap_in_call("HASH")?)
            }
            (None, Treatment::Exclude) => WildcardColumn::Omitted,
        })
    }

    /// Rewrites an expression so that it sees hashed columns only as their hashes. A name for which `is_output` returns
    /// true refers to an output rather than a source column, and is left unchanged.
    pub fn rewrite(&self, syntax: &Syntax, is_output: impl Fn(&str) -> bool) -> Result<Syntax> {
        syntax.replace_columns(&|name| {
            if is_output(name) { Ok(Syntax::column(name)) } else { self.rewrite_column_reference(name) }
        })
    }

    fn rewrite_column_reference(&self, name: &str) -> Result<Syntax> {
        let mut present = self.mask.hidden.iter().filter(|(column, _)| self.source.column(column).is_some());
        if let Some((column, _)) = present.clone().find(|(_, hidden)| hidden.known_as.as_deref() == Some(name)) {
            return Ok(Syntax::column(column));
        }
        match present.find(|(column, _)| *column == name).map(|(_, hidden)| hidden) {
            None => Ok(Syntax::column(name)),
            Some(hidden) if hidden.treatment == Treatment::Hash => Syntax::column(name).wrap_in_call("HASH"),
            Some(hidden) => {
                let (id, table, column) = (self.id, &hidden.rule.table, &hidden.rule.column);
                Err(Error::usage(format!("`{name}` is left out, since a rule has hidden {table}.{column}"))
                    .help(how_to_reveal(id, name, self.can_copy_again)))
            }
        }
    }
}

/// Summarizes, for the mask rules, what a projection and a filter do with each column. Returns `None` if together they
/// pass all rows and columns unchanged.
pub fn summarize_projection(items: Option<&[ProjectionItem]>, filter: Option<&Syntax>) -> Option<Projection> {
    let items = items.unwrap_or(&[ProjectionItem::Wildcard]);
    let named = items
        .iter()
        .filter_map(|item| if let ProjectionItem::Named(name, syntax) = item { Some((name, syntax)) } else { None });
    // A later item replaces an earlier one of the same name.
    let outputs = std::collections::BTreeMap::from_iter(named.clone());
    let filtered = filter.iter().flat_map(|filter| filter.columns()).filter(|name| !outputs.contains_key(name));
    // An output does not count as replaced if it still shows the values of the source column with the same name, as
    // `UPPER(name) AS name` does.
    let replaced = outputs.iter().filter(|(name, syntax)| syntax.as_revealed_column() != Some(name));
    (filter.is_some() || !outputs.is_empty()).then(|| Projection {
        is_explicit_list: !items.iter().any(|item| matches!(item, ProjectionItem::Wildcard)),
        passed_through: outputs.values().filter_map(|syntax| syntax.as_revealed_column()).map(String::from).collect(),
        replaced: replaced.map(|(name, _)| (*name).clone()).collect(),
        hashed: outputs.values().filter_map(|syntax| syntax.as_hashed_column()).map(String::from).collect(),
        referenced: named.flat_map(|(_, syntax)| syntax.columns()).chain(filtered).collect(),
    })
}
