//! Formats a table's stored changes as lines of Debezium JSON.

use arrow::compute::concat;
use serde_json::json;

use super::encoder::{Encoder, ValueFormat};
use super::records::to_records;
use crate::changelog::{ChangeBatch, Datum, RowKind, TableId, TableSchema};
use crate::environment::Millis;
use crate::error::Result;

/// Formats the changes of one snapshot.
pub struct JsonLinesFormatter {
    encoder: Encoder,
    schema: TableSchema,
    /// An old image from the end of the last batch. Its update may be the first row of the next batch.
    pending_old_image: Option<ChangeBatch>,
}

impl JsonLinesFormatter {
    pub fn new(id: &TableId, schema: TableSchema, (snapshot_id, time): (i64, Millis), with_schema: bool) -> Self {
        let source = json!({
            "db": id.database,
            "table": id.table,
            "primary_key": schema.key_names(),
            "snapshot_id": snapshot_id,
            "ts_ms": time,
        });
        Self {
            encoder: Encoder::with_source(id, &schema, ValueFormat::Debezium { with_schema }, &source),
            schema,
            pending_old_image: None,
        }
    }

    pub fn format_batch(&mut self, mut batch: ChangeBatch) -> Result<String> {
        if let Some(held) = self.pending_old_image.take() {
            let joined = held.columns.iter().zip(&batch.columns).map(|(first, rest)| concat(&[first, rest]));
            (batch.columns, batch.kinds) = (joined.collect::<Result<_, _>>()?, [held.kinds, batch.kinds].concat());
        }
        if batch.kinds.pop_if(|kind| *kind == RowKind::Before).is_some() {
            let columns = batch.columns.iter().map(|column| column.slice(batch.rows(), 1)).collect();
            self.pending_old_image = Some(ChangeBatch::new(columns, vec![RowKind::Before]));
        }
        Ok(self.render(batch))
    }

    pub fn finish(mut self) -> String {
        self.pending_old_image.take().map(|held| self.render(held)).unwrap_or_default()
    }

    /// Formats a batch. An old image that is not followed by its update becomes a delete.
    fn render(&self, mut batch: ChangeBatch) -> String {
        for row in 0..batch.rows() {
            let same =
                |column: &usize| Datum::at(&batch.columns[*column], row) == Datum::at(&batch.columns[*column], row + 1);
            let is_paired = || batch.kinds.get(row + 1) == Some(&RowKind::Update) && self.schema.key.iter().all(same);
            if batch.kinds[row] == RowKind::Before && !is_paired() {
                batch.kinds[row] = RowKind::Delete;
            }
        }
        let mut text = String::new();
        for record in to_records(&batch) {
            self.encoder.write_value(&mut text, &self.schema, &record);
            text.push('\n');
        }
        text
    }
}
