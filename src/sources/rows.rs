//! Collects one table's decoded rows, and applies the rule for values that the lake cannot hold.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Gauges;
use super::values::{BadValue, Decoded};
use crate::changelog::{BatchBuilder, Datum, TableId, TableSchema};
use crate::error::{Error, Result};

pub struct Rows {
    pub builder: BatchBuilder,
    pub schema: Arc<TableSchema>,
    /// See [`super::Start::old_images`].
    pub old_images: bool,
    table: TableId,
    gauges: Arc<Gauges>,
    /// The columns that a warning has named for coerced values.
    coerced: BTreeSet<usize>,
}

impl Rows {
    pub fn new(table: &TableId, schema: &Arc<TableSchema>, gauges: &Arc<Gauges>) -> Self {
        let builder = BatchBuilder::new(schema);
        Self {
            builder,
            schema: schema.clone(),
            old_images: false,
            table: table.clone(),
            gauges: gauges.clone(),
            coerced: BTreeSet::new(),
        }
    }

    #[inline(always)]
    pub fn put(&mut self, column: usize, value: Decoded) -> Result<()> {
        match value {
            Ok(Datum::Null) if self.schema.key.contains(&column) => Err(self.fault(column, "has no value in the key")),
            // By reference, since a move would load in wide words what was just stored in narrow ones, which stalls.
            Ok(ref value) => self.builder.push(column, value),
            Err(bad) => self.put_bad(column, bad),
        }
    }

    /// For a value that the log left out because it did not change. `key_changed` says that the last row was the delete
    /// of the old key.
    pub fn put_absent(&mut self, column: usize, key_changed: bool) -> Result<()> {
        if self.schema.key.is_empty() || self.schema.key.contains(&column) {
            return Err(Error::diverged(
                &self.table,
                format!("the log does not say which row of {} has changed", self.table),
            ));
        }
        self.builder.push_absent(column, key_changed)
    }

    #[cold]
    fn put_bad(&mut self, column: usize, bad: BadValue) -> Result<()> {
        let instead = self.stand_in(column, bad)?;
        self.builder.push(column, &instead)
    }

    /// What the lake gets in place of a bad value, with a warning. Fails where nothing may take its place.
    pub fn stand_in(&mut self, column: usize, bad: BadValue) -> Result<Datum<'static>> {
        let name = format!("{}.{}", self.table, self.schema.columns[column].name);
        let as_text = format!("`columns.as-text: {name}` in the source block of a pipeline file keeps it as text");
        let in_key = self.schema.key.contains(&column);
        match bad {
            BadValue::Unholdable { what, instead } if !in_key => {
                if self.gauges.count_nulled(name.clone()) {
                    tracing::warn!("{name} holds {what}, which becomes NULL in the lake; {as_text}");
                }
                Ok(*instead)
            }
            BadValue::Coerced { warning, instead } if !in_key => {
                if self.coerced.insert(column) {
                    tracing::warn!("{name} holds {warning}");
                }
                Ok(*instead)
            }
            BadValue::Coerced { warning, .. } => {
                Err(self.fault(column, &format!("is in the key, and holds {warning}")))
            }
            BadValue::Unholdable { what, .. } | BadValue::NeedsText(what) => Err(self
                .fault(column, &format!("holds {what}, which its lake type cannot"))
                .help(format!("{as_text}; `inlet sync --print-pipeline` writes such a file"))),
            BadValue::Malformed => Err(self.fault(column, "holds bytes that are no value of its type")),
        }
    }

    fn fault(&self, column: usize, cause: &str) -> Error {
        Error::data(format!("the column {} of {} {cause}", self.schema.columns[column].name, self.table))
            .help("leave the table out with --exclude for one run and correct the value; it is then copied afresh")
    }
}
