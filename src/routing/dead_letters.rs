//! The dead-letter table for the rows that fail a check with `on-failure: dead-letter`.

use std::sync::Arc;

use arrow::array::ArrayRef;

use super::program::TransformProgram;
use crate::changelog::{
    BatchBuilder, Change, Column, DEAD_LETTER_DATABASE, DataType, Datum, RowKind, TableId, TableSchema, write_json,
};
use crate::connector::{Sink, SourceMetrics};
use crate::environment::Millis;
use crate::error::Result;

pub struct DeadLetters {
    id: TableId,
    metrics: Arc<SourceMetrics>,
    /// `None` until the table's schema has been sent to the sink in this run.
    schema: Option<Arc<TableSchema>>,
}

impl DeadLetters {
    pub fn new(pipeline: &str, metrics: Arc<SourceMetrics>) -> Self {
        Self { id: TableId::new(DEAD_LETTER_DATABASE, format!("{pipeline}_checks")), metrics, schema: None }
    }

    /// Writes the rows that have failed one check. `rows` has the columns that the table's transform produces, not the
    /// source's columns. So the dead letters do not reveal a column that is hashed or excluded.
    pub async fn write(
        &mut self,
        program: &TransformProgram,
        (check, rows): &(String, Vec<ArrayRef>),
        now: Millis,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let schema = match &self.schema {
            Some(schema) => schema,
            None => {
                let mut columns =
                    ["check_name", "source_table", "row_json"].map(|name| Column::new(name, DataType::String)).to_vec();
                columns.push(Column::new("time", DataType::TimestampTz));
                let schema = Arc::new(TableSchema { columns, key: Vec::new() });
                sink.apply(self.id.clone(), Change::Schema(schema.clone())).await?;
                self.schema.insert(schema)
            }
        };
        let (mut builder, row_type) = (BatchBuilder::new(schema), DataType::Row(program.schema.columns.clone()));
        let count = rows.first().map_or(0, |column| column.len());
        for row in 0..count {
            let mut json = String::new();
            write_json(
                &mut json,
                &Datum::List(rows.iter().map(|column| Datum::at_nested(column, row)).collect()),
                &row_type,
            );
            let values = [
                Datum::text(check),
                Datum::text(program.id.to_string()),
                Datum::text(json),
                Datum::Integer(now.0 * 1000),
            ];
            values.iter().enumerate().try_for_each(|(column, value)| builder.push(column, value))?;
            builder.end_row(RowKind::Insert);
        }
        if let Some(batch) = builder.finish()? {
            sink.apply(self.id.clone(), Change::Rows(batch)).await?;
        }
        for _ in 0..count {
            let is_first = self.metrics.count_dead_letter();
            if is_first {
                tracing::warn!("a row of {} fails the check `{check}`; such rows go to {}", program.id, self.id);
            }
        }
        Ok(())
    }
}
