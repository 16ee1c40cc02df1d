//! The dead-letter table. It is an append table that stores each bad message with its position and its error.

use std::sync::Arc;

use super::context::MessageContext;
use super::message::{Message, MetadataColumn};
use crate::changelog::{BatchBuilder, Change, Column, DataType, Datum, RowKind, TableId, TableSchema};
use crate::connector::ChangeSender;
use crate::error::{Error, Result};

pub struct DeadLetters {
    id: TableId,
    /// The rows that have not been sent yet. `None` until the table's schema has been sent to the sink in this run.
    unsent_rows: Option<BatchBuilder>,
}

impl DeadLetters {
    pub fn new(pipeline: &str) -> Self {
        Self { id: TableId::new(crate::changelog::DEAD_LETTER_DATABASE, pipeline), unsent_rows: None }
    }

    pub async fn add_message(
        &mut self,
        message: &Message<'_>,
        error: &Error,
        context: &MessageContext<'_>,
    ) -> Result<()> {
        if context.start.metrics.count_dead_letter() {
            tracing::warn!(
                "{}, {}: {error}; this and further bad messages go to {}",
                message.origin,
                message.position,
                self.id
            );
        }
        let [topic, partition, offset, time] =
            [MetadataColumn::Topic, MetadataColumn::Partition, MetadataColumn::Offset, MetadataColumn::Timestamp]
                .map(|metadata| metadata.value_for(message));
        let offset_type = offset.as_ref().map_or(DataType::BigInt, |cell| cell.data_type.clone());
        let [topic, partition, offset, time] =
            [topic, partition, offset, time].map(|cell| cell.map_or(Datum::Null, |cell| cell.value));
        // Hidden values cannot be located in a bad message, so its content is not stored if any column is hidden. The
        // user can find the message at the source by its position.
        let content = [message.key, message.value].map(|bytes| bytes.filter(|_| !context.start.masks.is_active()));
        let [key, value] = content.map(|bytes| bytes.map_or(Datum::Null, Datum::bytes));
        let row = [
            ("topic", DataType::String, topic),
            ("partition", DataType::Int, partition),
            ("offset", offset_type, offset),
            ("timestamp", DataType::TimestampTz, time),
            ("key", DataType::Bytes, key),
            ("value", DataType::Bytes, value),
            ("error", DataType::String, Datum::text(error.to_string())),
        ];
        let builder = match &mut self.unsent_rows {
            Some(builder) => builder,
            None => {
                let columns = row.iter().map(|(name, data_type, _)| Column::new(*name, data_type.clone()));
                let schema = Arc::new(TableSchema { columns: columns.collect(), key: Vec::new() });
                context.output.send_change(&self.id, Change::Schema(schema.clone())).await?;
                self.unsent_rows.insert(BatchBuilder::new(&schema))
            }
        };
        row.iter().enumerate().try_for_each(|(index, (.., value))| builder.push(index, value))?;
        builder.end_row(RowKind::Insert);
        if builder.is_full() { self.send_rows(context.output).await } else { Ok(()) }
    }

    pub async fn send_rows(&mut self, output: &ChangeSender) -> Result<()> {
        output.send_rows(&self.id, self.unsent_rows.as_mut()).await
    }
}
