//! The table of the rows that checks have diverted.

use std::sync::Arc;

use arrow::array::ArrayRef;

use super::program::Program;
use crate::changelog::{
    BatchBuilder, Change, Column, DEAD_LETTERS, DataType, Datum, RowKind, TableId, TableSchema, write_json,
};
use crate::connector::Sink;
use crate::environment::Millis;
use crate::error::Result;

pub struct Letters {
    pub id: TableId,
    schema: Option<Arc<TableSchema>>,
}

impl Letters {
    pub fn new(pipeline: &str) -> Self {
        Self { id: TableId::new(DEAD_LETTERS, format!("{pipeline}_checks")), schema: None }
    }

    /// `rows` are the program's outputs, so that what it masks stays masked. Returns how many there are.
    pub async fn send(
        &mut self,
        program: &Program,
        (check, rows): &(String, Vec<ArrayRef>),
        now: Millis,
        sink: &mut dyn Sink,
    ) -> Result<usize> {
        let schema = match &self.schema {
            Some(schema) => schema,
            None => {
                let mut columns =
                    ["check_name", "source_table", "row_json"].map(|it| Column::new(it, DataType::String)).to_vec();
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
                &Datum::List(rows.iter().map(|it| Datum::with_elements(it, row)).collect()),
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
        Ok(count)
    }
}
