//! Collects one table's decoded rows, and notes the values that do not fit their column's type.

use std::sync::Arc;

use super::values::{BadValue, DecodeResult, Misfit};
use crate::changelog::{BatchBuilder, ChangeBatch, Datum, TableId, TableSchema};
use crate::error::{Error, Result};

pub struct RowBuffer {
    pub builder: BatchBuilder,
    pub schema: Arc<TableSchema>,
    /// See [`crate::connector::SourceContext::needs_old_images`].
    pub needs_old_images: bool,
    table: TableId,
    misfits: Vec<LocatedMisfit>,
}

/// Rows in the types that the decoders produce. A [`super::mapping::MappingPlan`] converts them to the lake's types.
#[derive(Clone)]
pub struct DecodedRows {
    /// The rows, with a substitute for each value that does not fit its column's type.
    pub batch: ChangeBatch,
    pub misfits: Vec<LocatedMisfit>,
}

#[derive(Clone)]
pub struct LocatedMisfit {
    pub row: usize,
    pub column: usize,
    pub misfit: Box<Misfit>,
}

impl RowBuffer {
    pub fn new(table: &TableId, schema: &Arc<TableSchema>) -> Self {
        let builder = BatchBuilder::new(schema);
        Self { builder, schema: schema.clone(), needs_old_images: false, table: table.clone(), misfits: Vec::new() }
    }

    #[inline(always)]
    pub fn put(&mut self, column: usize, value: DecodeResult) -> Result<()> {
        let outcome = match value {
            Ok(Datum::Null) if self.schema.key.contains(&column) => {
                Err(self.column_error(column, "has no value in the key"))
            }
            // The value is passed by reference for speed. A move would read it with wide loads right after it was
            // written with narrow stores, which stalls the CPU.
            Ok(ref value) => self.builder.push(column, value),
            Err(bad) => return self.put_bad_value(column, bad),
        };
        // The compiler does not inline the destructor of a recursive type, so this saves a call for most values.
        if !value.as_ref().is_ok_and(Datum::owns_memory) {
            std::mem::forget(value);
        }
        outcome
    }

    /// Records a value that the log left out because it did not change. `key_changed` means that the update changed the
    /// key, so the previous row is the delete of the old key.
    pub fn put_absent(&mut self, column: usize, key_changed: bool) -> Result<()> {
        if self.schema.key.is_empty() || self.schema.key.contains(&column) {
            return Err(Error::diverged(
                &self.table,
                format!("the log does not say which row of {} has changed", self.table),
            ));
        }
        self.builder.push_unchanged(column, key_changed)
    }

    /// Takes the rows collected so far, if there are any.
    pub fn finish(&mut self) -> Result<Option<DecodedRows>> {
        Ok(self.builder.finish()?.map(|batch| DecodedRows { batch, misfits: std::mem::take(&mut self.misfits) }))
    }

    /// Discards the rows collected so far.
    pub fn clear(&mut self) {
        *self = Self { needs_old_images: self.needs_old_images, ..Self::new(&self.table, &self.schema) };
    }

    #[cold]
    fn put_bad_value(&mut self, column: usize, bad: BadValue) -> Result<()> {
        let BadValue::Misfit(misfit) = bad else {
            return Err(malformed_value_error(&self.table, &self.schema, column));
        };
        self.builder.push(column, misfit.substitute())?;
        self.misfits.push(LocatedMisfit { row: self.builder.rows(), column, misfit });
        Ok(())
    }

    fn column_error(&self, column: usize, cause: &str) -> Error {
        column_error(&self.table, &self.schema, column, cause)
    }
}

pub fn malformed_value_error(table: &TableId, schema: &TableSchema, column: usize) -> Error {
    column_error(table, schema, column, "holds bytes that are not a valid value of its type")
}

fn column_error(table: &TableId, schema: &TableSchema, column: usize, cause: &str) -> Error {
    Error::data(format!("the column {} of {table} {cause}", schema.columns[column].name))
        .help("correct the value at the source; the table is then copied again")
}
