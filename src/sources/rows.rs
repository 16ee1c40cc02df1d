//! Collects one table's decoded rows, and notes the values that do not fit their column's type.

use std::sync::Arc;

use super::values::{BadValue, Decoded, Misfit};
use crate::changelog::{BatchBuilder, ChangeBatch, Datum, TableId, TableSchema};
use crate::error::{Error, Result};

pub struct Rows {
    pub builder: BatchBuilder,
    pub schema: Arc<TableSchema>,
    /// See [`crate::connector::Start::old_images`].
    pub old_images: bool,
    table: TableId,
    misfits: Vec<MisfitAt>,
}

/// Rows in the types that the decoders produce. A [`super::mapping::Plan`] turns them into the lake's.
#[derive(Clone)]
pub struct DecodedRows {
    /// The rows, with a substitute for each value that does not fit its column's type.
    pub batch: ChangeBatch,
    pub misfits: Vec<MisfitAt>,
}

#[derive(Clone)]
pub struct MisfitAt {
    pub row: usize,
    pub column: usize,
    pub misfit: Box<Misfit>,
}

impl Rows {
    pub fn new(table: &TableId, schema: &Arc<TableSchema>) -> Self {
        let builder = BatchBuilder::new(schema);
        Self { builder, schema: schema.clone(), old_images: false, table: table.clone(), misfits: Vec::new() }
    }

    #[inline(always)]
    pub fn put(&mut self, column: usize, value: Decoded) -> Result<()> {
        match value {
            Ok(Datum::Null) if self.schema.key.contains(&column) => Err(self.fault(column, "has no value in the key")),
            // The value is passed by reference for speed. A move would read it with wide loads right after it was
            // written with narrow stores, which stalls the CPU.
            Ok(ref value) => self.builder.push(column, value),
            Err(bad) => self.put_bad(column, bad),
        }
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
        self.builder.push_absent(column, key_changed)
    }

    /// Takes the rows collected so far, if there are any.
    pub fn finish(&mut self) -> Result<Option<DecodedRows>> {
        Ok(self.builder.finish()?.map(|batch| DecodedRows { batch, misfits: std::mem::take(&mut self.misfits) }))
    }

    /// Discards the rows collected so far.
    pub fn clear(&mut self) {
        *self = Self { old_images: self.old_images, ..Self::new(&self.table, &self.schema) };
    }

    #[cold]
    fn put_bad(&mut self, column: usize, bad: BadValue) -> Result<()> {
        let BadValue::Misfit(misfit) = bad else { return Err(malformed(&self.table, &self.schema, column)) };
        self.builder.push(column, misfit.stand_in())?;
        self.misfits.push(MisfitAt { row: self.builder.rows(), column, misfit });
        Ok(())
    }

    fn fault(&self, column: usize, cause: &str) -> Error {
        fault(&self.table, &self.schema, column, cause)
    }
}

pub fn malformed(table: &TableId, schema: &TableSchema, column: usize) -> Error {
    fault(table, schema, column, "holds bytes that are not a valid value of its type")
}

fn fault(table: &TableId, schema: &TableSchema, column: usize, cause: &str) -> Error {
    Error::data(format!("the column {} of {table} {cause}", schema.columns[column].name))
        .help("leave the table out with --exclude for one run and correct the value; it is then copied afresh")
}
