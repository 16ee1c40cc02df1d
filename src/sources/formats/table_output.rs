//! Sends one table's output to the pipeline: first its schema, and then batches of rows in which the hidden (hashed or
//! excluded) fields are masked.

use std::sync::Arc;

use super::declared::Declarations;
use super::message_key::KEY_COLUMN;
use super::record_columns::FieldsByColumn;
use super::row_converter::{ColumnValue, Row};
use crate::changelog::{
    Alteration, BatchBuilder, Change, ColumnOrigin, Datum, OldRowCompleteness, RowKind, TableId, convert_value,
};
use crate::connector::masks::FieldMask;
use crate::connector::{ChangeSender, SourceContext};
use crate::error::{Error, Result};
use crate::sources::columns::InferredSchema;

/// A hidden value is searched for in the message key only if it has this many bytes. A shorter one would too often
/// match by chance.
const MIN_LEAK_CHECK_BYTES: usize = 4;

#[derive(Default)]
pub struct TableOutput {
    /// The rows that have not been sent yet. `None` until the table's schema has been sent to the sink in this run.
    builder: Option<BatchBuilder>,
    /// The fields to hide, for the schema that was last sent to the sink.
    hidden_fields: Option<Arc<FieldMask>>,
    /// Whether the columns that were last sent may have a hashed member that is not text yet.
    may_need_wider_columns: bool,
    /// For the columns that were last sent, and the schema of the last binary record.
    fields_by_column: Option<FieldsByColumn>,
}

impl TableOutput {
    pub fn has_sent_columns(&self) -> bool {
        self.builder.is_some()
    }

    pub fn unsent_bytes(&self) -> usize {
        self.builder.as_ref().map_or(0, BatchBuilder::bytes)
    }

    pub fn is_full(&self) -> bool {
        self.builder.as_ref().is_some_and(BatchBuilder::is_full)
    }

    /// Sends the table's `columns` to the sink, unless they have been sent already. If there are `new` columns, they
    /// are sent next and replace `columns`.
    pub async fn send_columns(
        &mut self,
        id: &TableId,
        columns: &mut InferredSchema,
        new: Option<(InferredSchema, Vec<ColumnOrigin>)>,
        output: &ChangeSender,
    ) -> Result<()> {
        self.send_rows(id, output).await?;
        let old = Arc::new(columns.table_schema());
        if !self.has_sent_columns() && !old.columns.is_empty() {
            output.send_change(id, Change::Schema(old.clone())).await?;
        }
        if let Some((new, origins)) = new {
            let schema = Arc::new(new.table_schema());
            // `origins` says where the existing rows get each column's values from, and `new.origins` infers that from
            // the columns' names. The two can differ even if the schema is the same, as when a DDL statement drops a
            // column and adds it again. The sink must then alter the table too.
            if schema != old || origins != new.origins(columns) {
                output.send_change(id, Change::Alter(Alteration { schema, origins })).await?;
            }
            *columns = new;
        }
        self.builder = Some(BatchBuilder::new(&columns.table_schema()));
        self.fields_by_column = None;
        self.hidden_fields = output.masks().field_mask(id);
        self.may_need_wider_columns = self.hidden_fields.is_some();
        Ok(())
    }

    pub fn may_need_wider_columns(&self) -> bool {
        self.may_need_wider_columns
    }

    /// Makes the hashed members of nested columns text, and converts the `rows` that are about to be pushed. The mask
    /// is decided when the columns are sent, so this can only follow that.
    pub async fn widen_for_hashes(
        &mut self,
        id: &TableId,
        columns: &mut InferredSchema,
        rows: &mut [Row<'_>],
        output: &ChangeSender,
    ) -> Result<()> {
        let mut wider = columns.clone();
        for (index, (name, column)) in wider.columns.iter_mut().enumerate() {
            let Some((mask, old)) = self.hidden_fields.as_ref().zip(column.data_type.clone()) else { continue };
            let new = mask.type_with_hashes(name, &old);
            if new == old {
                continue;
            }
            column.widen_for_type(&new);
            for row in rows.iter_mut() {
                if let Some(ColumnValue::Value(value)) = row.values.get_mut(index) {
                    *value = convert_value(value, &old, &new).ok_or_else(|| Error::internal("a value has no text"))?;
                }
            }
        }
        if wider != *columns {
            let origins = wider.origins(columns);
            self.send_columns(id, columns, Some((wider, origins)), output).await?;
        }
        self.may_need_wider_columns = false;
        Ok(())
    }

    pub fn push(
        &mut self,
        id: &TableId,
        columns: &InferredSchema,
        mut rows: Vec<Row>,
        source_context: &SourceContext,
    ) -> Result<()> {
        if let Some(mask) = &self.hidden_fields {
            rows.iter_mut().try_for_each(|row| mask_row(columns, row, mask))?;
        }
        let builder = self.builder.as_mut().ok_or_else(|| Error::internal("rows came before their columns"))?;
        // This says whether a delete, or the old row of an update, has all of its values. In a table without a key, it
        // must have them. In a table with a key, only the key's values are kept unless the pipeline needs whole old
        // rows. If it does, the answer is `Unknown`, because a message does not tell a NULL from an omitted value.
        let old_rows = match (columns.key.is_empty(), source_context.needs_old_images) {
            (true, _) => OldRowCompleteness::Whole,
            (false, true) => OldRowCompleteness::Unknown,
            (false, false) => OldRowCompleteness::Partial,
        };
        for row in rows {
            for (index, slot) in row.values.iter().enumerate() {
                match slot {
                    ColumnValue::Value(value) => builder.push(index, value)?,
                    ColumnValue::Missing => builder.push(index, &Datum::Null)?,
                    ColumnValue::Unchanged => builder.push_unchanged(index, row.key_changed)?,
                    ColumnValue::ZeroDate => {
                        let name = columns.columns.get_index(index).map_or("", |(name, _)| name);
                        if source_context.metrics.count_nulled_value(format!("{id}.{name}")) {
                            tracing::warn!("{id}.{name} holds a zero date, which is NULL in the lake");
                        }
                        builder.push(index, &Datum::Null)?
                    }
                }
            }
            builder.end_row_with(row.kind, old_rows);
        }
        Ok(())
    }

    /// Appends the values of a binary record as an insert. Returns false, and does nothing, if any of them has to be
    /// converted or masked first.
    #[inline]
    pub fn try_push_record(
        &mut self,
        columns: &InferredSchema,
        declarations: &Arc<Declarations>,
        values: &[Datum],
    ) -> Result<bool> {
        let (Some(builder), None) = (&mut self.builder, &self.hidden_fields) else { return Ok(false) };
        self.fields_by_column.take_if(|known| !Arc::ptr_eq(&known.declarations, declarations));
        let fields = self.fields_by_column.get_or_insert_with(|| FieldsByColumn::new(declarations, columns));
        let Some(row) = fields.row(values, columns) else { return Ok(false) };
        for (index, value) in row.enumerate() {
            builder.push(index, value)?;
        }
        builder.end_row_with(RowKind::Insert, OldRowCompleteness::Whole);
        Ok(true)
    }

    pub async fn send_rows(&mut self, id: &TableId, output: &ChangeSender) -> Result<()> {
        output.send_rows(id, self.builder.as_mut()).await
    }

    /// Sends a truncate or a drop, after the rows so far. The columns have to be sent again before the next row.
    pub async fn send_removal(&mut self, id: &TableId, change: Change, output: &ChangeSender) -> Result<()> {
        self.send_rows(id, output).await?;
        output.send_change(id, change).await?;
        self.builder = None;
        Ok(())
    }
}

/// Hides the fields within a row's values, and refuses a message key that would store a hidden value.
fn mask_row(columns: &InferredSchema, row: &mut Row, mask: &FieldMask) -> Result<()> {
    let columns = &columns.columns;
    let message_key = match columns.get_index_of(KEY_COLUMN).and_then(|index| row.values.get(index)) {
        Some(ColumnValue::Value(Datum::Text(key))) if !mask.hides_column(KEY_COLUMN) => key.to_string(),
        _ => String::new(),
    };
    let mut key_leaks = false;
    let mut note = |hidden: &str| key_leaks |= hidden.len() >= MIN_LEAK_CHECK_BYTES && message_key.contains(hidden);
    for ((name, column), slot) in columns.iter().zip(&mut row.values) {
        match (slot, &column.data_type) {
            (ColumnValue::Value(value), Some(nested)) if nested.is_nested() => {
                mask.mask_nested(name, value, nested, &mut note)
            }
            (ColumnValue::Value(value), _) => mask.mask_value(name, value, &mut note)?,
            _ => {}
        }
    }
    if key_leaks { Err(mask.hidden_key_error(KEY_COLUMN)) } else { Ok(()) }
}
