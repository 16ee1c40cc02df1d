//! Converts decoded rows to the lake's types without losing any value.
//!
//! A value that does not fit its column is a misfit. For a misfit, the first of these applies:
//!
//! 1. A few values have a fixed meaning, such as `infinity`.
//! 2. The column widens within its kind.
//! 3. A number or a time gets the nearest value of its type, and the source's text goes into the column `_unfit`.
//! 4. The column becomes text. The table is copied again, because only the source has the text of the old values.

use std::collections::BTreeSet;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;

use super::MappingPlan;
use super::unfit::unfit_column;
use super::value_conversion::ValueConversion;
use crate::changelog::{ChangeBatch, ColumnBuilder, DataType, Datum, RowKind};
use crate::connector::SourceMetrics;
use crate::error::Result;
use crate::sources::rows::{DecodedRows, LocatedMisfit, malformed_value_error};
use crate::sources::values::{BadValue, Misfit, is_calendar_end};

/// The rows cannot be added to the lake table with its present types, so the table has to be copied again.
pub struct TypesOutgrown {
    pub reason: &'static str,
    /// The columns that have to be text in that copy.
    pub text_columns: BTreeSet<String>,
}

impl TypesOutgrown {
    pub fn with_reason(reason: &'static str) -> Self {
        Self { reason, text_columns: BTreeSet::new() }
    }
}

impl MappingPlan {
    /// Converts the rows to [`MappingPlan::lake_schema`], and first widens that schema if the values need it. `copied`
    /// says whether the rows come from a copy rather than from the log.
    pub fn convert(
        &mut self,
        rows: &DecodedRows,
        copied: bool,
        metrics: &SourceMetrics,
    ) -> Result<Result<ChangeBatch, TypesOutgrown>> {
        let stored_values_are_outdated = self.adjust_decimal_scales(&rows.batch);
        let mut converted = self.convert_rows(rows, copied)?;
        if self.widen(&converted.misfits) {
            converted = self.convert_rows(rows, copied)?;
        }
        let text_columns = self.columns_that_need_text(&converted);
        if !text_columns.is_empty() {
            return Ok(Err(TypesOutgrown { reason: "a column has values that only text holds", text_columns }));
        } else if stored_values_are_outdated {
            return Ok(Err(TypesOutgrown::with_reason("a column has numbers that need another scale")));
        }
        for LocatedMisfit { column, misfit, .. } in &converted.misfits {
            let name = || format!("{}.{}", self.table, self.decoded_schema.columns[*column].name);
            if misfit.substitute().is_null() {
                metrics.count_nulled_value(name());
            }
            if let Misfit::Nearest { .. } = **misfit
                && !std::mem::replace(&mut self.columns[*column].adjustments.has_unfit_values, true)
            {
                tracing::warn!("{} holds a value that its lake type does not; `_unfit` has the exact text", name());
                self.has_unfit_column = true;
            }
        }
        if self.has_unfit_column && self.lake_schema.columns.len() == self.columns.len() {
            self.choose_types();
        }
        Ok(self.with_unfit_column(converted))
    }

    /// Like [`MappingPlan::convert`], but never changes the plan. `inlet verify` uses this. Returns `None` if the rows
    /// would need a change of the plan.
    pub fn convert_without_widening(&self, rows: &DecodedRows, copied: bool) -> Result<Option<ChangeBatch>> {
        let converted = self.convert_rows(rows, copied)?;
        let is_known = |found: &LocatedMisfit| match *found.misfit {
            Misfit::NeedsWiderType(_) => self.columns[found.column].adjustments.is_widened,
            Misfit::Nearest { .. } => self.columns[found.column].adjustments.has_unfit_values,
            _ => !self.needs_text(found),
        };
        Ok(converted.misfits.iter().all(is_known).then(|| self.with_unfit_column(converted).ok()).flatten())
    }

    /// Adjusts the scales of the decimals whose declaration allows more than 38 digits to the batch. Returns whether a
    /// scale has changed in a way that the values already stored in the lake cannot be converted to.
    fn adjust_decimal_scales(&mut self, batch: &ChangeBatch) -> bool {
        let (mut has_changed, mut is_outdated) = (false, false);
        for (array, column) in batch.columns.iter().zip(&mut self.columns) {
            let Some(digits) = &mut column.adjustments.digits else { continue };
            let before = digits.scale();
            match array.as_list_opt::<i32>() {
                Some(lists) => {
                    digits.adjust_to_values(lists.values().as_string::<i32>().iter().flatten().map(|text| (text, true)))
                }
                None => {
                    let values = array.as_string::<i32>().iter().zip(&batch.kinds);
                    digits.adjust_to_values(values.filter_map(|(text, kind)| Some((text?, *kind == RowKind::Insert))))
                }
            }
            let after = digits.scale();
            has_changed |= after != before;
            is_outdated |= after < before || (after > before && column.adjustments.has_unfit_values);
        }
        if has_changed {
            self.choose_types();
        }
        is_outdated
    }

    /// Widens the columns that have a [`Misfit::NeedsWiderType`] value. Returns whether any column has changed.
    fn widen(&mut self, misfits: &[LocatedMisfit]) -> bool {
        let mut has_widened = false;
        for LocatedMisfit { column, .. } in
            misfits.iter().filter(|found| matches!(*found.misfit, Misfit::NeedsWiderType(_)))
        {
            has_widened |= !std::mem::replace(&mut self.columns[*column].adjustments.is_widened, true);
        }
        if has_widened {
            self.choose_types();
        }
        has_widened
    }

    /// Whether a value that does not fit turns its column into text. In a key column, a substitute value could make two
    /// different keys equal.
    fn needs_text(&self, LocatedMisfit { column, misfit, .. }: &LocatedMisfit) -> bool {
        match **misfit {
            Misfit::NeedsText => true,
            Misfit::Nearest { .. } | Misfit::Replaced(Datum::Null) => self.decoded_schema.key.contains(column),
            Misfit::Replaced(_) | Misfit::NeedsWiderType(_) => false,
        }
    }

    fn columns_that_need_text(&mut self, DecodedRows { batch, misfits }: &DecodedRows) -> BTreeSet<String> {
        let mut columns =
            BTreeSet::from_iter(misfits.iter().filter(|found| self.needs_text(found)).map(|found| found.column));
        // `infinity` is stored as the end of the year 9999. A key column that has both values becomes text, so that the
        // two keys stay distinct. The same goes for `-infinity` and the start of the year 1.
        for &index in &self.decoded_schema.key {
            let (array, data_type) = (&batch.columns[index], &self.lake_schema.columns[index].data_type);
            if data_type.is_timestamp() || *data_type == DataType::Date {
                let ends = (0..array.len()).filter(|row| is_calendar_end(&Datum::at(array, *row), data_type)).count();
                let infinities = misfits.iter().filter(|found| found.column == index).count();
                let adjustments = &mut self.columns[index].adjustments;
                adjustments.has_infinities |= infinities > 0;
                adjustments.has_calendar_ends |= ends > infinities;
                columns.extend((adjustments.has_infinities && adjustments.has_calendar_ends).then_some(index));
            }
        }
        let is_too_long =
            |index: &usize| self.columns[*index].adjustments.digits.is_some_and(|digits| digits.is_mostly_too_long());
        columns.extend((0..self.columns.len()).filter(is_too_long));
        columns.into_iter().map(|index| self.decoded_schema.columns[index].name.clone()).collect()
    }

    /// Returns the rows in the lake's types. The result lists the misfits from both decoding and conversion.
    fn convert_rows(&self, rows: &DecodedRows, copied: bool) -> Result<DecodedRows> {
        let DecodedRows { mut batch, mut misfits } = rows.clone();
        for (index, (array, column)) in batch.columns.iter_mut().zip(&self.columns).enumerate() {
            match column.conversion {
                None => {}
                // In copied rows, Flink CDC keeps the spaces of the server's JSON.
                Some(ValueConversion::CompactJson) if copied => {}
                // The column was declared with at most three fractional digits, so this cast truncates only the last
                // instant of the year 9999, which stands for `infinity`.
                Some(ValueConversion::TruncateToMillis) => {
                    *array = cast(array, &self.decoded_and_lake_types(index).1.to_arrow())?
                }
                Some(conversion) => *array = self.convert_array(conversion, index, array, &mut misfits)?,
            }
        }
        Ok(DecodedRows { batch, misfits })
    }

    fn convert_array(
        &self,
        conversion: ValueConversion,
        column: usize,
        array: &ArrayRef,
        misfits: &mut Vec<LocatedMisfit>,
    ) -> Result<ArrayRef> {
        let (from, to) = self.decoded_and_lake_types(column);
        let (mut builder, mut found) = (ColumnBuilder::new(to, array.len(), 0), Vec::new());
        let mut decoded_misfits = misfits.iter().filter(|found| found.column == column).peekable();
        for row in 0..array.len() {
            let value = match decoded_misfits.next_if(|found| found.row == row).map(|found| &*found.misfit) {
                Some(Misfit::NeedsWiderType(value)) if conversion == ValueConversion::BooleanToInteger => {
                    Ok(value.clone())
                }
                _ => conversion.apply(&Datum::at_nested(array, row), from, to),
            };
            match value {
                Ok(value) => builder.push(&value)?,
                Err(BadValue::Misfit(misfit)) => {
                    let bytes = builder.push(misfit.substitute())?;
                    found.push(LocatedMisfit { row, column, misfit });
                    bytes
                }
                Err(BadValue::Malformed) => {
                    return Err(malformed_value_error(&self.table, &self.decoded_schema, column));
                }
            };
        }
        misfits.append(&mut found);
        builder.finish()
    }

    fn with_unfit_column(&self, DecodedRows { mut batch, misfits }: DecodedRows) -> Result<ChangeBatch, TypesOutgrown> {
        if self.has_unfit_column {
            let unfit_columns = Vec::from_iter(
                (0..self.columns.len()).filter(|index| self.columns[*index].adjustments.has_unfit_values),
            );
            let (values, unchanged_values) = unfit_column(&batch, misfits, &self.decoded_schema, &unfit_columns)
                .ok_or(TypesOutgrown::with_reason(
                    "an update left out only some of the columns that have values in `_unfit`",
                ))?;
            batch.columns.push(values);
            batch.unchanged_values = unchanged_values;
        }
        Ok(batch)
    }
}
