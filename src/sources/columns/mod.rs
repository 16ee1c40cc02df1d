//! Infers a table's columns from its values, for sources that have no catalog. Columns are only added or widened, and
//! the widest type is text. No widening changes an earlier value.

mod cell;
mod inferred;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

pub use self::cell::Cell;
pub use self::inferred::Inferred;
use crate::changelog::{Column, DataType, Datum, Origin, TableId, TableSchema};
use crate::events::InternalEvent;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Columns {
    pub key: Vec<String>,
    pub columns: IndexMap<String, Inferred>,
    /// For a table of documents, the kind of the first `_id` that was seen. Ids of this kind are stored as plain
    /// values.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plain_ids: Option<IdKind>,
}

/// The type of a document's `_id`. The ids of one collection can be of several types.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum IdKind {
    Integer,
    ObjectId,
    String,
    Uuid,
    Other,
}

/// Finds an entry by name. The index `guess` is tried first, because rows usually list their members in the same order.
#[inline(always)]
pub fn find<'a, T>(named: &'a IndexMap<String, T>, guess: usize, name: &str) -> Option<(usize, &'a T)> {
    match named.get_index(guess) {
        Some((known, found)) if known == name => Some((guess, found)),
        _ => named.get_full(name).map(|(index, _, found)| (index, found)),
    }
}

impl Columns {
    /// Returns the new column's index.
    pub fn add(&mut self, name: &str) -> usize {
        self.columns.insert_full(name.to_owned(), Inferred::default()).0
    }

    pub fn schema(&self) -> TableSchema {
        let column = |(name, column): (&String, &Inferred)| {
            Column::new(name, column.data_type.clone().unwrap_or(DataType::String))
        };
        let key = self.key.iter().filter_map(|name| self.columns.get_index_of(name)).collect();
        TableSchema { columns: self.columns.iter().map(column).collect(), key }
    }

    /// Returns where each column's values come from in the rows that were written with the columns `before`. A column
    /// that has held only nulls is treated as a new column when it gets a type, which avoids rewriting the table's
    /// files.
    pub fn origins(&self, before: &Columns) -> Vec<Origin> {
        let origin = |(name, new): (&String, &Inferred)| match before.columns.get(name) {
            Some(old) if let Some(spelling) = old.spelling().filter(|_| new.data_type == Some(DataType::String)) => {
                Origin::Numbers(name.clone(), spelling)
            }
            Some(old) if old.data_type.is_some() || old == new || self.key.contains(name) => {
                Origin::Column(name.clone())
            }
            _ => Origin::Value(Datum::Null),
        };
        self.columns.iter().map(origin).collect()
    }

    pub fn log_widening(&self, table: &TableId, before: &Columns) {
        for ((name, old), new) in before.columns.iter().zip(self.columns.values()) {
            if let Some((old, new)) = old.data_type.as_ref().zip(new.data_type.as_ref()).filter(|(old, new)| old != new)
            {
                let (from, to) = (old.to_string(), new.to_string());
                InternalEvent::ColumnWidened { table: table.to_string(), column: name.clone(), from, to }.emit();
            }
        }
    }
}
