//! Infers a table's columns from its values, for sources that have no catalog. Columns are only added or widened, and
//! the widest type is text. No widening changes an earlier value.

mod cell;
mod inferred;
mod nested;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

pub use self::cell::Cell;
pub use self::inferred::InferredColumn;
pub use self::nested::{storable_type, type_for_misfits};
use crate::changelog::{Column, ColumnOrigin, DataType, Datum, TableId, TableSchema};
use crate::events::InternalEvent;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct InferredSchema {
    pub key: Vec<String>,
    pub columns: IndexMap<String, InferredColumn>,
    /// For a table of documents, the kind of the first `_id` that was seen. Ids of this kind are stored like any other
    /// value. Ids of other kinds are stored as Extended JSON text, so that different ids stay different.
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

/// Finds an entry by name. The index `hint` is tried first, because rows usually list their fields in the same order.
#[inline(always)]
pub fn find_with_hint<'a, T>(entries: &'a IndexMap<String, T>, hint: usize, name: &str) -> Option<(usize, &'a T)> {
    match entries.get_index(hint) {
        Some((known, found)) if known == name => Some((hint, found)),
        _ => entries.get_full(name).map(|(index, _, found)| (index, found)),
    }
}

impl InferredSchema {
    /// Returns the new column's index.
    pub fn add(&mut self, name: &str) -> usize {
        self.columns.insert_full(name.to_owned(), InferredColumn::default()).0
    }

    pub fn table_schema(&self) -> TableSchema {
        let column = |(name, column): (&String, &InferredColumn)| {
            Column::new(name, column.data_type.clone().unwrap_or(DataType::String))
        };
        let key = self.key.iter().filter_map(|name| self.columns.get_index_of(name)).collect();
        TableSchema { columns: self.columns.iter().map(column).collect(), key }
    }

    /// Returns, for each column, what the existing rows hold in it once the schema has changed from `before` to `self`.
    /// A column that has held only nulls is treated as a new column when it gets a type, which avoids rewriting the
    /// table's files.
    pub fn origins(&self, before: &InferredSchema) -> Vec<ColumnOrigin> {
        let origin = |(name, new): (&String, &InferredColumn)| match before.columns.get(name) {
            // A numeric column has become text. Its numbers are converted to the text that the source wrote for them.
            Some(old) if let Some(spelling) = old.spelling().filter(|_| new.data_type == Some(DataType::String)) => {
                ColumnOrigin::Numbers(name.clone(), spelling)
            }
            Some(old) if old.data_type.is_some() || old == new || self.key.contains(name) => {
                ColumnOrigin::Column(name.clone())
            }
            _ => ColumnOrigin::Value(Datum::Null),
        };
        self.columns.iter().map(origin).collect()
    }

    pub fn log_widening(&self, table: &TableId, before: &InferredSchema) {
        for ((name, old), new) in before.columns.iter().zip(self.columns.values()) {
            if let Some((old, new)) = old.data_type.as_ref().zip(new.data_type.as_ref()).filter(|(old, new)| old != new)
            {
                let (from, to) = (old.to_string(), new.to_string());
                InternalEvent::ColumnWidened { table: table.to_string(), column: name.clone(), from, to }.emit();
            }
        }
    }
}
