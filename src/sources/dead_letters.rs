//! The dead-letter table. It is an append table that stores each bad message or document with its position and its
//! error.

use std::sync::Arc;

use crate::changelog::{
    BatchBuilder, Change, ChangeBatch, Column, DEAD_LETTER_DATABASE, DataType, Datum, OldRowCompleteness, RowKind,
    TableId, TableSchema,
};
use crate::connector::{ChangeSender, SourceMetrics};
use crate::environment::Millis;
use crate::error::Result;

/// One row of the table.
#[derive(Clone)]
pub struct DeadLetter {
    /// The topic, the file or the collection.
    pub topic: String,
    pub partition: Option<i32>,
    /// An offset or a line as an integer, the id of a Pulsar message as text, or NULL for a document.
    pub offset: Datum<'static>,
    pub time: Option<Millis>,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub error: String,
}

impl DeadLetter {
    /// Reads a row of the table. Returns `None` if another writer has changed the table's columns.
    pub fn from_row(batch: &ChangeBatch, row: usize) -> Option<Self> {
        let [topic, partition, offset, time, key, value, error] = batch.columns.as_slice() else { return None };
        let [topic, partition, offset, time, key, value, error] =
            [topic, partition, offset, time, key, value, error].map(|column| Datum::at(column.as_ref(), row));
        let integer = |value: Datum| if let Datum::Integer(value) = value { Some(value) } else { None };
        let text = |value: Datum| if let Datum::Text(text) = value { Some(text.into_owned()) } else { None };
        let bytes = |value: Datum| if let Datum::Bytes(bytes) = value { Some(bytes.into_owned()) } else { None };
        Some(Self {
            topic: text(topic)?,
            partition: integer(partition).and_then(|number| number.try_into().ok()),
            offset: offset.into_owned(),
            time: integer(time).map(|micros| Millis(micros / 1000)),
            key: bytes(key),
            value: bytes(value),
            error: text(error)?,
        })
    }

    fn columns(&self) -> [(&'static str, DataType, Datum<'_>); 7] {
        let offset_type = if matches!(self.offset, Datum::Text(_)) { DataType::String } else { DataType::BigInt };
        let micros = self.time.and_then(|time| time.0.checked_mul(1000));
        [
            ("topic", DataType::String, Datum::text(&self.topic)),
            ("partition", DataType::Int, self.partition.map_or(Datum::Null, |number| Datum::Integer(number.into()))),
            ("offset", offset_type, self.offset.clone()),
            ("timestamp", DataType::TimestampTz, micros.map_or(Datum::Null, Datum::Integer)),
            ("key", DataType::Bytes, self.key.as_deref().map_or(Datum::Null, Datum::bytes)),
            ("value", DataType::Bytes, self.value.as_deref().map_or(Datum::Null, Datum::bytes)),
            ("error", DataType::String, Datum::text(&self.error)),
        ]
    }
}

pub struct DeadLetters {
    id: TableId,
    /// The rows that have not been sent yet. `None` until the table's schema has been sent to the sink in this run.
    unsent_rows: Option<BatchBuilder>,
}

impl DeadLetters {
    pub fn new(pipeline: &str) -> Self {
        Self { id: TableId::new(DEAD_LETTER_DATABASE, pipeline), unsent_rows: None }
    }

    /// Adds a new dead letter. `place` tells the user where it comes from.
    pub async fn add(
        &mut self,
        mut letter: DeadLetter,
        place: &str,
        output: &ChangeSender,
        metrics: &SourceMetrics,
    ) -> Result<()> {
        if metrics.count_dead_letter() {
            tracing::warn!("{place}: {}; this and further bad messages go to {}", letter.error, self.id);
        }
        // Hidden values cannot be located in a bad message, so its content is not stored if any column is hidden. The
        // user can find the message at the source by its position.
        if output.masks().is_active() {
            (letter.key, letter.value) = (None, None);
        }
        self.write(&letter, RowKind::Insert, output).await
    }

    /// Inserts or deletes a row as it is.
    pub async fn write(&mut self, letter: &DeadLetter, kind: RowKind, output: &ChangeSender) -> Result<()> {
        let row = letter.columns();
        let builder = match &mut self.unsent_rows {
            Some(builder) => builder,
            None => {
                let columns = row.iter().map(|(name, data_type, _)| Column::new(*name, data_type.clone()));
                let schema = Arc::new(TableSchema { columns: columns.collect(), key: Vec::new() });
                output.send_unmasked(&self.id, Change::Schema(schema.clone())).await?;
                self.unsent_rows.insert(BatchBuilder::new(&schema))
            }
        };
        row.iter().enumerate().try_for_each(|(index, (.., value))| builder.push(index, value))?;
        builder.end_row_with(kind, OldRowCompleteness::Whole);
        if builder.is_full() { self.send_rows(output).await } else { Ok(()) }
    }

    pub async fn send_rows(&mut self, output: &ChangeSender) -> Result<()> {
        output.send_rows(&self.id, self.unsent_rows.as_mut()).await
    }
}
