//! The columns that a table's expressions can refer to: its own, followed by extra ones such as `__table_name__`.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, NullArray, StringArray};

use super::Rules;
use crate::changelog::{ChangeBatch, Column, DataType, Datum, TableId, TableSchema, constant_array};
use crate::error::Result;

pub const EVENT_TYPE: &str = "__data_event_type__";

/// Where the values of an extra column come from.
enum ExtraColumn {
    Constant(Datum<'static>),
    EventType,
    /// The time of the commit. As in Flink CDC, a copied row has 0 if it is from MySQL, and the current time if it is
    /// from Postgres.
    CommitTime {
        uses_now_for_copies: bool,
    },
}

pub struct Scope {
    pub columns: Vec<Column>,
    /// How many of the columns are the table's own.
    pub source_column_count: usize,
    extra: Vec<ExtraColumn>,
}

impl Scope {
    pub fn new(rules: &Rules, id: &TableId, schema: &TableSchema) -> Self {
        let mut scope =
            Self { columns: schema.columns.clone(), source_column_count: schema.columns.len(), extra: Vec::new() };
        let (text, naming) = (|text: &str| ExtraColumn::Constant(Datum::text(text.to_owned())), &rules.naming);
        let database = naming.database.as_deref().unwrap_or_default();
        let always = ["__namespace_name__", "__schema_name__", "__table_name__", EVENT_TYPE];
        for name in always.into_iter().chain(rules.metadata_columns.iter().map(String::as_str)) {
            let extra = match name {
                "__namespace_name__" if naming.includes_database => text(database),
                "__namespace_name__" => text(""),
                "database_name" => text(database),
                "__schema_name__" | "schema_name" => text(&id.database),
                "__table_name__" | "table_name" => text(&id.table),
                EVENT_TYPE => ExtraColumn::EventType,
                // The remaining name is `op_ts`. Only a Postgres source sets `naming.database`.
                _ => ExtraColumn::CommitTime { uses_now_for_copies: naming.database.is_some() },
            };
            let data_type =
                if matches!(extra, ExtraColumn::CommitTime { .. }) { DataType::BigInt } else { DataType::String };
            scope.columns.push(Column::new(name, data_type));
            scope.extra.push(extra);
        }
        scope
    }

    /// Adds a column that the rules refer to, but that the source has not sent yet. It is NULL in every row.
    pub fn add_unseen_column(&mut self, column: Column) {
        self.columns.push(column);
        self.extra.push(ExtraColumn::Constant(Datum::Null));
    }

    fn extra(&self, index: usize) -> Option<&ExtraColumn> {
        self.extra.get(index.checked_sub(self.source_column_count)?)
    }

    /// Whether the column describes the change rather than the row, and so differs between two changes of one row.
    pub fn is_change_metadata(&self, index: usize) -> bool {
        matches!(self.extra(index), Some(ExtraColumn::EventType | ExtraColumn::CommitTime { .. }))
    }

    /// Returns an array for each column. Extra columns that are not `needed` get a placeholder.
    pub fn arrays(&self, batch: &ChangeBatch, needed: &[usize], now_millis: i64) -> Result<Vec<ArrayRef>> {
        let (rows, times) = (batch.rows(), &batch.log_metadata.commit_millis);
        let array = |index: usize| -> Result<ArrayRef> {
            Ok(match self.extra(index) {
                None => batch.columns[index].clone(),
                Some(_) if !needed.contains(&index) => Arc::new(NullArray::new(rows)),
                Some(ExtraColumn::Constant(value)) => constant_array(value, &self.columns[index].data_type, rows)?,
                Some(ExtraColumn::EventType) => {
                    Arc::new(StringArray::from_iter_values(batch.kinds.iter().map(|kind| kind.short_name())))
                }
                Some(ExtraColumn::CommitTime { uses_now_for_copies }) if times.is_empty() => {
                    Arc::new(Int64Array::from_value(if *uses_now_for_copies { now_millis } else { 0 }, rows))
                }
                Some(ExtraColumn::CommitTime { .. }) => Arc::new(Int64Array::from(times.clone())),
            })
        };
        (0..self.columns.len()).map(array).collect()
    }
}
