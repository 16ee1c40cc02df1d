//! Runs a [`TransformProgram`] over a batch: the filter and the checks first, then the projection of the rows that
//! remain.
//!
//! The *scope* is the columns that expressions can read: first the source's columns, then metadata columns such as
//! `__table_name__`. The *outputs* are the columns that the projection produces.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, NullArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::FilterBuilder;

use super::program::{Condition, Output, TransformProgram};
use super::row_filter::{FilteredRows, filter_changes};
use crate::changelog::{ChangeBatch, Datum, OldRowCompleteness, RowKind, UnchangedValue, value_to_text};
use crate::error::{Error, Result};

const WHOLE_ROWS_HELP: &str = "have the source log whole rows (REPLICA IDENTITY FULL, binlog_row_image=FULL, pre-images), and copy the table again";

/// What a run of the program reports about a batch, apart from the resulting rows.
#[derive(Default)]
pub struct BatchReport {
    /// For each check that sends rows to the dead letters: the check's name, and the outputs of those rows.
    pub dead_letters: Vec<(String, Vec<ArrayRef>)>,
    /// Whether a delete is sent for a row that may never have passed the filter.
    pub has_blind_deletes: bool,
    /// Whether a delete has become an insert, because of `SOFT_DELETE`.
    pub has_soft_deletes: bool,
    /// Set if the result may be wrong in a way that only a new copy corrects.
    pub recopy_reason: Option<String>,
}

pub struct TransformedBatch {
    pub batch: ChangeBatch,
    /// The same rows before the projection. Only the source's key and the columns that the outputs read are guaranteed
    /// to have values. The other columns may be placeholders.
    pub scope: Vec<ArrayRef>,
    pub report: BatchReport,
}

impl TransformProgram {
    pub fn run(&self, mut batch: ChangeBatch, now_millis: i64) -> Result<TransformedBatch> {
        let mut report = BatchReport::default();
        let projected = self.outputs.iter().flat_map(Output::inputs).chain(&self.source.key);
        let needed = Vec::from_iter(
            projected.clone().chain(self.conditions.iter().flat_map(|condition| &condition.inputs)).copied(),
        );
        let mut scope = self.scope.arrays(&batch, &needed, now_millis)?;
        // The column `_unfit` holds the source's text of values that did not fit their columns, as a JSON object. Only
        // the members that the projection, the filter and the checks may see are kept.
        if let Some(unfit) = &self.unfit {
            scope[unfit.input] = unfit.filter_members(&scope[unfit.input]);
        }
        let has_whole_old_rows = !self.passes_all_columns() && self.deletes_have_whole_rows(&batch);
        if !self.conditions.is_empty() {
            let mut passes = self.passing_rows(&batch, &scope, now_millis, &mut report)?;
            // A filter that reads the clock may now fail an old row that passed when it was new, so all retractions
            // pass.
            if !self.schema.key.is_empty() && self.filters().any(|condition| condition.is_volatile) {
                passes = &passes | &batch.kinds.iter().map(|kind| RowKind::is_retraction(*kind as i8)).collect();
            }
            let filtered = filter_changes(&batch.kinds, &passes, |row| self.may_lack_filter_input(&batch, row));
            batch.unchanged_values = self.absent_after_filter(&batch, &filtered, &mut report);
            scope = select_rows(&scope, &Vec::from_iter(projected.copied()), &filtered.kept)?;
            (batch.kinds, report.has_blind_deletes) = (filtered.kinds, filtered.has_blind_deletes);
        }
        if !self.passes_all_columns() {
            batch.unchanged_values = self.absent_after_projection(&batch.unchanged_values, &mut report);
        }
        batch.columns = self.evaluate(&scope, batch.rows(), now_millis)?;
        batch.log_metadata.commit_millis.clear();
        self.apply_delete_rules(&mut batch, &mut report)?;
        if has_whole_old_rows && !report.has_blind_deletes {
            batch.log_metadata.old_rows = OldRowCompleteness::Whole;
        }
        Ok(TransformedBatch { batch, scope, report })
    }

    /// Whether the deletes in a batch of messages carry whole old rows. A message does not say whether it has the whole
    /// old row or only the key, so this looks for a value outside the key. That must happen before the projection,
    /// which may remove such values.
    fn deletes_have_whole_rows(&self, batch: &ChangeBatch) -> bool {
        let has_values = |row: usize| {
            (0..batch.columns.len())
                .any(|column| !self.source.key.contains(&column) && batch.columns[column].is_valid(row))
        };
        batch.log_metadata.old_rows == OldRowCompleteness::Unknown
            && batch.kinds.iter().enumerate().all(|(row, kind)| *kind != RowKind::Delete || has_values(row))
    }

    fn evaluate(&self, scope: &[ArrayRef], rows: usize, now_millis: i64) -> Result<Vec<ArrayRef>> {
        let outputs = self.outputs.iter().zip(&self.schema.columns);
        let failed = |name: &str, error: Error| error.with_context(format!("cannot compute `{name}` for {}", self.id));
        outputs
            .map(|(output, column)| {
                output.evaluate(scope, rows, now_millis).map_err(|error| failed(&column.name, error))
            })
            .collect()
    }

    /// The rows that pass every condition. A condition sees only the rows that have passed the ones before it.
    fn passing_rows(
        &self,
        batch: &ChangeBatch,
        scope: &[ArrayRef],
        now: i64,
        findings: &mut BatchReport,
    ) -> Result<BooleanBuffer> {
        let mut passes = BooleanBuffer::new_set(batch.rows());
        for condition in &self.conditions {
            let verdicts = self.evaluate_condition(condition, scope, &passes, now)?;
            if let Some(check) = &condition.check_name {
                let lacks_input = |row| {
                    batch
                        .unchanged_values
                        .iter()
                        .any(|absent| absent.row == row && condition.inputs.contains(&absent.column))
                };
                let is_new = |row: usize| !RowKind::is_retraction(batch.kinds[row] as i8) && !lacks_input(row);
                let failed = &passes & &!&verdicts;
                let failed = BooleanBuffer::collect_bool(batch.rows(), |row| failed.value(row) && is_new(row));
                if failed.count_set_bits() > 0 {
                    let all = Vec::from_iter(0..scope.len());
                    let rows = self.evaluate(&select_rows(scope, &all, &failed)?, failed.count_set_bits(), now)?;
                    if condition.stops_pipeline {
                        return Err(self.failed_check_error(check, &rows));
                    }
                    findings.dead_letters.push((check.clone(), rows));
                }
            }
            if !condition.stops_pipeline {
                passes = verdicts;
            }
        }
        Ok(passes)
    }

    /// Evaluates a condition for the rows that are set in `among`. The result is false for all other rows.
    fn evaluate_condition(
        &self,
        condition: &Condition,
        scope: &[ArrayRef],
        among: &BooleanBuffer,
        now: i64,
    ) -> Result<BooleanBuffer> {
        let (scope, rows) = (select_rows(scope, &condition.inputs, among)?, among.count_set_bits());
        let output = |(index, output): (usize, &Output)| match condition.expression.inputs().contains(&index) {
            true => output.evaluate(&scope, rows, now),
            false => Ok(Arc::new(NullArray::new(rows)) as ArrayRef),
        };
        // A condition can read both the outputs and the scope, and numbers its columns in that order.
        let visible = self.outputs.iter().enumerate().map(output).chain(scope.iter().cloned().map(Ok));
        let verdicts =
            visible.collect::<Result<Vec<_>>>().and_then(|visible| condition.expression.evaluate(&visible, rows, now));
        let verdicts = verdicts.map_err(|error| {
            error.with_context(format!("cannot evaluate a filter or check on a row of {}", self.id))
        })?;
        let values = verdicts.as_boolean_opt().ok_or_else(|| Error::internal("a condition gave no BOOLEAN"))?.values();
        let values = verdicts.nulls().map_or_else(|| values.clone(), |valid| values & valid.inner());
        if rows == among.len() {
            return Ok(values);
        }
        let mut values = values.iter();
        Ok(among.iter().map(|is_among| is_among && values.next().unwrap_or(false)).collect())
    }

    fn failed_check_error(&self, check: &str, rows: &[ArrayRef]) -> Error {
        let part = |&index: &usize| {
            let column = &self.schema.columns[index];
            format!("{}={:.80}", column.name, value_to_text(&Datum::at(&rows[index], 0), &column.data_type))
        };
        let key = Vec::from_iter(self.schema.key.iter().map(part)).join(", ");
        let row = if key.is_empty() { "a row".into() } else { format!("the row ({key})") };
        Error::data(format!("{row} of {} fails the check `{check}`", self.id))
            .help("correct the check, or the row and then `inlet recopy` the table; `on-failure: dead-letter` diverts such rows")
            .stops_pipeline()
    }

    /// Whether a filter needs a value that the log may have left out of this old row.
    fn may_lack_filter_input(&self, batch: &ChangeBatch, row: usize) -> bool {
        batch.log_metadata.old_rows != OldRowCompleteness::Whole
            && !self.source.key.is_empty()
            && self
                .filters()
                .any(|condition| self.non_key_inputs(&condition.inputs).any(|input| batch.columns[input].is_null(row)))
    }

    /// Returns the [`UnchangedValue`]s, which are absent from the log, of the rows that have passed the filter. They
    /// get the rows' new indexes.
    fn absent_after_filter(
        &self,
        batch: &ChangeBatch,
        filtered: &FilteredRows,
        findings: &mut BatchReport,
    ) -> Vec<UnchangedValue> {
        if batch.unchanged_values.is_empty() {
            return Vec::new();
        }
        let kept_rows = Vec::from_iter(filtered.kept.set_indices());
        let mut remaining = Vec::new();
        for absent in &batch.unchanged_values {
            let new_row = |row: usize| kept_rows.binary_search(&row).ok();
            let (row, old_key_row) = (
                new_row(absent.row).filter(|row| filtered.kinds[*row] != RowKind::Delete),
                new_row(absent.old_key_row),
            );
            if self.filters().any(|filter| filter.inputs.contains(&absent.column))
                || (row.is_some() && old_key_row.is_none())
            {
                findings.recopy_reason = Some(self.absent_value_recopy_reason(absent.column, "its filter"));
            }
            remaining.extend(row.zip(old_key_row).map(|(row, old_key_row)| UnchangedValue {
                row,
                old_key_row,
                ..*absent
            }));
        }
        remaining
    }

    /// Marks each output that is computed from an [`UnchangedValue`] as unchanged too. That is correct only if the
    /// output's other inputs have not changed. Otherwise this asks for a new copy.
    fn absent_after_projection(&self, absent: &[UnchangedValue], findings: &mut BatchReport) -> Vec<UnchangedValue> {
        let mut outputs = Vec::new();
        for in_row in absent.chunk_by(|one, next| one.row == next.row) {
            let is_absent = |input: &usize| in_row.iter().any(|absent| absent.column == *input);
            for (column, output) in self.outputs.iter().enumerate() {
                let Some(absent_input) = output.inputs().iter().find(|input| is_absent(input)) else { continue };
                let is_same = |input: &usize| {
                    let is_same_key = self.source.key.contains(input) && in_row[0].old_key_row == in_row[0].row;
                    is_absent(input) || is_same_key || *input >= self.scope.source_column_count
                };
                if !output.inputs().iter().all(is_same) || !self.is_repeatable(output) {
                    findings.recopy_reason =
                        Some(self.absent_value_recopy_reason(
                            *absent_input,
                            &format!("`{}`", self.schema.columns[column].name),
                        ));
                }
                outputs.push(UnchangedValue { column, ..in_row[0] });
            }
        }
        outputs
    }

    fn absent_value_recopy_reason(&self, input: usize, needed_by: &str) -> String {
        let name = &self.source.columns[input].name;
        format!("an update left out `{name}`, which {needed_by} needs; log whole rows at the source to avoid this")
    }

    fn apply_delete_rules(&self, batch: &mut ChangeBatch, findings: &mut BatchReport) -> Result<()> {
        if !batch.kinds.contains(&RowKind::Delete) {
            return Ok(());
        }
        let filters_on_change_metadata =
            || self.filters().flat_map(|filter| &filter.inputs).any(|input| self.scope.is_change_metadata(*input));
        if (self.soft_deletes && batch.log_metadata.old_rows == OldRowCompleteness::Partial)
            || (findings.has_blind_deletes && (self.soft_deletes || filters_on_change_metadata()))
        {
            return Err(self.missing_old_row_error("its transform"));
        } else if self.soft_deletes {
            batch.kinds.iter_mut().filter(|kind| **kind == RowKind::Delete).for_each(|kind| *kind = RowKind::Insert);
            findings.has_soft_deletes = true;
        } else if self.schema.key.is_empty()
            && let Some(index) = self.outputs.iter().position(|output| !self.is_repeatable(output))
        {
            let (id, name) = (&self.id, &self.schema.columns[index].name);
            return Err(Error::data(format!(
                "{id} has no key, and a deleted row cannot be found by `{name}`, which differs each time"
            ))
            .help("give the table `primary-keys`, or leave that column out"));
        }
        Ok(())
    }

    pub fn missing_old_row_error(&self, needed_by: &str) -> Error {
        let cause = format!("a change of {} lacks its old row, which {needed_by} needs", self.id);
        Error::data(cause).help(WHOLE_ROWS_HELP)
    }
}

/// Takes the chosen rows from each array. Columns that are not `needed` get a placeholder.
fn select_rows(arrays: &[ArrayRef], needed: &[usize], rows: &BooleanBuffer) -> Result<Vec<ArrayRef>> {
    if rows.count_set_bits() == rows.len() {
        return Ok(arrays.to_vec());
    }
    let chosen = FilterBuilder::new(&BooleanArray::new(rows.clone(), None)).optimize().build();
    let placeholder: ArrayRef = Arc::new(NullArray::new(chosen.count()));
    let select = |(index, array): (usize, &ArrayRef)| match needed.contains(&index) {
        true => Ok(chosen.filter(array)?),
        false => Ok(placeholder.clone()),
    };
    arrays.iter().enumerate().map(select).collect()
}
