//! Maps the output columns of a source table's transform (its [`TransformProgram`]) to one target, which is a table of
//! the sink. This decides their key, which columns they fill, and the schema of a staged copy.
//!
//! A *staged copy* is a separate table of the sink. It holds a source table's copied rows until the copy is complete
//! and is merged into the target.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, new_null_array};
use arrow::compute::kernels::cmp::distinct;
use arrow::datatypes::{TimestampMicrosecondType, TimestampMillisecondType};

use super::program::{TransformProgram, column_index};
use crate::changelog::{
    Alteration, ChangeBatch, Column, ColumnOrigin, DataType, OldRowCompleteness, RowKind, TableId, TableSchema,
    UnchangedValue, convert,
};
use crate::error::Result;

#[derive(Clone)]
pub struct ColumnMapping {
    pub program: Arc<TransformProgram>,
    /// The program's schema, with the partition columns added to its key. A computed timestamp has millisecond
    /// precision here if the target's column does.
    pub schema: Arc<TableSchema>,
}

impl ColumnMapping {
    pub fn new(program: &Arc<TransformProgram>, partition: &[String]) -> Result<Self> {
        let mut schema = program.schema.clone();
        for name in partition.iter().filter(|_| !program.schema.key.is_empty()) {
            let index = column_index(&schema.columns, name)
                .map_err(|error| error.with_context(format!("cannot partition {}", program.id)))?;
            if !schema.key.contains(&index) {
                Arc::make_mut(&mut schema).key.push(index);
            }
        }
        Ok(Self { program: program.clone(), schema })
    }

    /// Truncates a computed timestamp to milliseconds if the target's column has that precision, as in a table that
    /// Flink CDC created.
    ///
    /// `before` is the source table's previous program. If that program also gave only milliseconds, the source column
    /// has just gained precision, so the timestamp is not truncated.
    pub fn match_timestamp_precision(&mut self, target: &TableSchema, before: Option<&TransformProgram>) {
        for (index, column) in self.program.schema.columns.iter().enumerate() {
            let coarse = match column.data_type {
                _ if self.program.outputs[index].expression().is_none() => continue,
                DataType::Timestamp => DataType::CoarseTimestamp { zoned: false },
                DataType::TimestampTz => DataType::CoarseTimestamp { zoned: true },
                _ => continue,
            };
            let coarse_in =
                |schema: &TableSchema| schema.column(&column.name).filter(|found| found.data_type == coarse).cloned();
            if let Some(stored) =
                coarse_in(target).filter(|_| before.is_none_or(|program| coarse_in(&program.schema).is_none()))
            {
                Arc::make_mut(&mut self.schema).columns[index] = stored;
            }
        }
    }

    /// Gives the program's rows the types of [`ColumnMapping::schema`].
    pub fn truncate_to_milliseconds(&self, mut batch: ChangeBatch) -> ChangeBatch {
        for (array, column) in batch.columns.iter_mut().zip(&self.schema.columns) {
            if let DataType::CoarseTimestamp { zoned } = column.data_type
                && let Some(micros) = array.as_primitive_opt::<TimestampMicrosecondType>()
            {
                let millis = micros.unary::<_, TimestampMillisecondType>(|micros| micros.div_euclid(1000));
                *array = Arc::new(millis.with_timezone_opt(zoned.then_some("UTC")));
            }
        }
        batch
    }

    /// Whether different source rows always have different keys in the target.
    pub fn keeps_keys_unique(&self) -> bool {
        let (source, outputs) = (&self.program.source.key, &self.program.outputs);
        source.is_empty() == self.schema.key.is_empty()
            && source.iter().all(|input| self.schema.key.iter().any(|index| outputs[*index].is_one_to_one_with(*input)))
    }

    /// The columns of the target's key that an update can change without changing the source's key.
    pub fn changeable_key_columns(&self) -> impl Iterator<Item = usize> {
        let can_change =
            |index: &usize| self.program.non_key_inputs(self.program.outputs[*index].inputs()).next().is_some();
        self.schema.key.iter().copied().filter(can_change).filter(|_| !self.program.source.key.is_empty())
    }

    /// Turns each update that changes the target's key into a delete and an insert.
    pub fn split_key_changes(&self, batch: &mut ChangeBatch) -> Result<()> {
        let (changeable, rows) = (Vec::from_iter(self.changeable_key_columns()), batch.rows());
        if changeable.is_empty() {
            return Ok(());
        }
        let lacks_old_row = |row: usize| match batch.kinds[row] {
            RowKind::Update => row == 0 || batch.kinds[row - 1] != RowKind::Before,
            RowKind::Delete => batch.log_metadata.old_rows == OldRowCompleteness::Partial,
            RowKind::Insert | RowKind::Before => false,
        };
        if (0..rows).any(lacks_old_row)
            || batch.unchanged_values.iter().any(|absent| changeable.contains(&absent.column))
        {
            return Err(self
                .program
                .missing_old_row_error(&format!("the key ({})", self.schema.key_names().join(", "))));
        }
        for column in changeable.iter().map(|index| &batch.columns[*index]).filter(|_| rows > 1) {
            for row in distinct(&column.slice(0, rows - 1), &column.slice(1, rows - 1))?.values().set_indices() {
                if batch.kinds[row] == RowKind::Before {
                    (batch.kinds[row], batch.kinds[row + 1]) = (RowKind::Delete, RowKind::Insert);
                    batch
                        .unchanged_values
                        .iter_mut()
                        .filter(|absent| absent.row == row + 1)
                        .for_each(|absent| absent.old_key_row = row);
                }
            }
        }
        Ok(())
    }

    /// The index of the output that fills a column of the target. A key column that the source has renamed still fills
    /// the target's column of the old name.
    pub fn output_for(&self, target: &TableSchema, column: usize) -> Option<usize> {
        let named = self.schema.columns.iter().position(|output| output.name == target.columns[column].name);
        match target.key.iter().position(|key_column| *key_column == column) {
            Some(nth) if named.is_none_or(|output| !self.schema.key.contains(&output)) => {
                self.schema.key.get(nth).copied()
            }
            _ => named,
        }
    }

    /// Converts a batch to the target's columns. Any columns that the batch has after the outputs are dropped.
    pub fn convert_to_target(&self, mut batch: ChangeBatch, id: &TableId, target: &TableSchema) -> Result<ChangeBatch> {
        if self.schema.columns == target.columns {
            batch.columns.truncate(target.columns.len());
            return Ok(batch);
        }
        let outputs = Vec::from_iter((0..target.columns.len()).map(|column| self.output_for(target, column)));
        let fill = |(output, column): (&Option<usize>, &Column)| -> Result<ArrayRef> {
            let Some(output) = *output else { return Ok(new_null_array(&column.data_type.to_arrow(), batch.rows())) };
            convert(&batch.columns[output], &self.schema.columns[output].data_type, &column.data_type).map_err(
                |error| {
                    error
                        .with_context(format!("cannot write {} to {id}.{}", self.program.id, column.name))
                        .help("let `schema.change.behavior` and the sink's lists follow changes of type")
                },
            )
        };
        batch.columns = outputs.iter().zip(&target.columns).map(fill).collect::<Result<_>>()?;
        let moved = |absent: &UnchangedValue| {
            Some(UnchangedValue {
                column: outputs.iter().position(|output| *output == Some(absent.column))?,
                ..*absent
            })
        };
        batch.unchanged_values = batch.unchanged_values.iter().filter_map(moved).collect();
        Ok(batch)
    }

    /// The positions, within the source's key, of the columns that no output represents one-to-one.
    fn unprojected_key_positions(&self) -> impl Iterator<Item = usize> {
        let is_hidden = |input: usize| !self.program.outputs.iter().any(|output| output.is_one_to_one_with(input));
        self.program.source.key.iter().enumerate().filter(move |(_, input)| is_hidden(**input)).map(|(nth, _)| nth)
    }

    /// The schema of a staged copy. Its columns are the outputs, which may be masked, and its key is the source's key.
    /// `origins` has the origin of each output. `combines` says whether the target's merge engine combines the rows of
    /// a key, for example by summing them.
    pub fn staged_alteration(&self, mut origins: Vec<ColumnOrigin>, combines: bool) -> Alteration {
        let TransformProgram { source, outputs, .. } = &*self.program;
        let mut schema = TableSchema { columns: self.schema.columns.clone(), key: Vec::new() };
        schema.key.extend(
            source.key.iter().filter_map(|input| outputs.iter().position(|output| output.is_one_to_one_with(*input))),
        );
        for nth in self.unprojected_key_positions() {
            let name = format!("source key {nth}");
            schema.key.push(schema.columns.len());
            let digest = self.program.staged_key[nth].expression().map(|digest| digest.data_type());
            schema
                .columns
                .push(Column::new(&name, digest.unwrap_or(&source.columns[source.key[nth]].data_type).clone()));
            origins.push(ColumnOrigin::Column(name));
        }
        if source.key.is_empty() && !combines {
            schema.key = self.schema.key.clone();
        }
        Alteration { schema: Arc::new(schema), origins }
    }

    /// Adds the key columns that a staged copy has besides the outputs. `scope` has the same rows before the
    /// projection.
    pub fn add_staged_key_columns(&self, mut batch: ChangeBatch, scope: &[ArrayRef]) -> Result<ChangeBatch> {
        for nth in self.unprojected_key_positions() {
            batch.columns.push(self.program.staged_key[nth].evaluate(scope, batch.rows(), 0)?);
        }
        Ok(batch)
    }
}
