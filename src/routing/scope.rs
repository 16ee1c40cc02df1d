//! The columns that a table's expressions can refer to: its own, followed by extra ones such as `__table_name__`.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, NullArray, StringArray};

use super::Rules;
use crate::changelog::{ChangeBatch, Column, DataType, Datum, TableId, TableSchema, repeated};
use crate::error::Result;

pub const EVENT_TYPE: &str = "__data_event_type__";

/// Where the values of an extra column come from.
enum Extra {
    Constant(Datum<'static>),
    EventType,
    /// The time of the commit. As in Flink CDC, a copied row has 0 if it is from MySQL, and the current time if it is
    /// from Postgres.
    CommitTime {
        of_copy_is_now: bool,
    },
}

pub struct Scope {
    pub columns: Vec<Column>,
    /// How many of the columns are the table's own.
    pub width: usize,
    extra: Vec<Extra>,
}

impl Scope {
    pub fn new(rules: &Rules, id: &TableId, schema: &TableSchema) -> Self {
        let mut scope = Self { columns: schema.columns.clone(), width: schema.columns.len(), extra: Vec::new() };
        let (text, naming) = (|text: &str| Extra::Constant(Datum::text(text.to_owned())), &rules.naming);
        let database = naming.database.as_deref().unwrap_or_default();
        let always = ["__namespace_name__", "__schema_name__", "__table_name__", EVENT_TYPE];
        for name in always.into_iter().chain(rules.metadata_columns.iter().map(String::as_str)) {
            let extra = match name {
                "__namespace_name__" if naming.includes_database => text(database),
                "__namespace_name__" => text(""),
                "database_name" => text(database),
                "__schema_name__" | "schema_name" => text(&id.database),
                "__table_name__" | "table_name" => text(&id.table),
                EVENT_TYPE => Extra::EventType,
                _ => Extra::CommitTime { of_copy_is_now: naming.database.is_some() },
            };
            let data_type = if matches!(extra, Extra::CommitTime { .. }) { DataType::BigInt } else { DataType::String };
            scope.columns.push(Column::new(name, data_type));
            scope.extra.push(extra);
        }
        scope
    }

    /// Adds a column that no row has had yet.
    pub fn add_unseen_column(&mut self, column: Column) {
        self.columns.push(column);
        self.extra.push(Extra::Constant(Datum::Null));
    }

    fn extra(&self, index: usize) -> Option<&Extra> {
        self.extra.get(index.checked_sub(self.width)?)
    }

    /// Whether the column describes the change rather than the row, and so differs between two changes of one row.
    pub fn describes_change(&self, index: usize) -> bool {
        matches!(self.extra(index), Some(Extra::EventType | Extra::CommitTime { .. }))
    }

    /// Returns an array for each column. Extra columns that are not `needed` get a placeholder.
    pub fn arrays(&self, batch: &ChangeBatch, needed: &[usize], now_millis: i64) -> Result<Vec<ArrayRef>> {
        let (rows, times) = (batch.rows(), &batch.logged.commit_millis);
        let array = |index: usize| -> Result<ArrayRef> {
            Ok(match self.extra(index) {
                None => batch.columns[index].clone(),
                Some(_) if !needed.contains(&index) => Arc::new(NullArray::new(rows)),
                Some(Extra::Constant(value)) => repeated(value, &self.columns[index].data_type, rows)?,
                Some(Extra::EventType) => {
                    Arc::new(StringArray::from_iter_values(batch.kinds.iter().map(|kind| kind.short_name())))
                }
                Some(Extra::CommitTime { of_copy_is_now }) if times.is_empty() => {
                    Arc::new(Int64Array::from_value(if *of_copy_is_now { now_millis } else { 0 }, rows))
                }
                Some(Extra::CommitTime { .. }) => Arc::new(Int64Array::from(times.clone())),
            })
        };
        (0..self.columns.len()).map(array).collect()
    }
}
