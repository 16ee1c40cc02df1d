//! Converts decoded rows to the lake's types without losing any value.
//!
//! When a value does not fit its column, the first of these applies:
//!
//! 1. A few values have a fixed meaning, such as `infinity`.
//! 2. The column widens within its kind.
//! 3. A number or a time gets the nearest value of its type, and the source's text goes into the column `_unfit`.
//! 4. The column becomes text. The table is copied again, because only the source has the text of the old values.

use std::collections::BTreeSet;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;

use super::Plan;
use super::recast::Recast;
use super::unfit::unfit_column;
use crate::changelog::{ChangeBatch, ColumnBuilder, DataType, Datum, RowKind};
use crate::connector::Gauges;
use crate::error::Result;
use crate::sources::rows::{DecodedRows, MisfitAt, malformed};
use crate::sources::values::{BadValue, Misfit, is_calendar_end};

/// The rows cannot be added to the lake table with its present types, so the table has to be copied again.
pub struct Outgrown {
    pub reason: &'static str,
    /// The columns that have to be text in that copy.
    pub text_columns: BTreeSet<String>,
}

impl Outgrown {
    pub fn because(reason: &'static str) -> Self {
        Self { reason, text_columns: BTreeSet::new() }
    }
}

impl Plan {
    /// Converts the rows to [`Plan::schema`], and first widens that schema if the values need it. `copied` says whether
    /// the rows come from a copy rather than from the log.
    pub fn convert(
        &mut self,
        rows: &DecodedRows,
        copied: bool,
        gauges: &Gauges,
    ) -> Result<Result<ChangeBatch, Outgrown>> {
        let stand_ins_are_outdated = self.learn_digits(&rows.batch);
        let mut recast = self.recast(rows, copied)?;
        if self.widen(&recast.misfits) {
            recast = self.recast(rows, copied)?;
        }
        let text_columns = self.columns_that_need_text(&recast);
        if !text_columns.is_empty() {
            return Ok(Err(Outgrown { reason: "a column has values that only text holds", text_columns }));
        } else if stand_ins_are_outdated {
            return Ok(Err(Outgrown::because("a column has numbers that need another scale")));
        }
        for MisfitAt { column, misfit, .. } in &recast.misfits {
            let name = || format!("{}.{}", self.table, self.decoded.columns[*column].name);
            if misfit.stand_in().is_null() {
                gauges.count_nulled(name());
            }
            if let Misfit::Nearest { .. } = **misfit
                && !std::mem::replace(&mut self.columns[*column].learned.has_unfit_values, true)
            {
                tracing::warn!("{} holds a value that its lake type does not; `_unfit` has the exact text", name());
                self.has_unfit_column = true;
            }
        }
        if self.has_unfit_column && self.schema.columns.len() == self.columns.len() {
            self.choose_types();
        }
        Ok(self.with_unfit_column(recast))
    }

    /// Like [`Plan::convert`], but never changes the plan. `inlet verify` uses this. Returns `None` if the rows would
    /// need a change of the plan.
    pub fn convert_unchanged(&self, rows: &DecodedRows, copied: bool) -> Result<Option<ChangeBatch>> {
        let recast = self.recast(rows, copied)?;
        let is_known = |found: &MisfitAt| match *found.misfit {
            Misfit::Wider(_) => self.columns[found.column].learned.is_widened,
            Misfit::Nearest { .. } => self.columns[found.column].learned.has_unfit_values,
            _ => !self.needs_text(found),
        };
        Ok(recast.misfits.iter().all(is_known).then(|| self.with_unfit_column(recast).ok()).flatten())
    }

    /// Adjusts the scales of wide decimals to the batch. Returns whether a scale has changed in a way that the values
    /// already stored in the lake cannot be converted to.
    fn learn_digits(&mut self, batch: &ChangeBatch) -> bool {
        let (mut has_changed, mut is_outdated) = (false, false);
        for (array, column) in batch.columns.iter().zip(&mut self.columns) {
            let Some(digits) = &mut column.learned.digits else { continue };
            let before = digits.scale();
            match array.as_list_opt::<i32>() {
                Some(lists) => {
                    digits.learn(lists.values().as_string::<i32>().iter().flatten().map(|text| (text, true)))
                }
                None => {
                    let values = array.as_string::<i32>().iter().zip(&batch.kinds);
                    digits.learn(values.filter_map(|(text, kind)| Some((text?, *kind == RowKind::Insert))))
                }
            }
            let after = digits.scale();
            has_changed |= after != before;
            is_outdated |= after < before || (after > before && column.learned.has_unfit_values);
        }
        if has_changed {
            self.choose_types();
        }
        is_outdated
    }

    /// Widens the columns that have a [`Misfit::Wider`] value. Returns whether any column has changed.
    fn widen(&mut self, misfits: &[MisfitAt]) -> bool {
        let mut has_widened = false;
        for MisfitAt { column, .. } in misfits.iter().filter(|found| matches!(*found.misfit, Misfit::Wider(_))) {
            has_widened |= !std::mem::replace(&mut self.columns[*column].learned.is_widened, true);
        }
        if has_widened {
            self.choose_types();
        }
        has_widened
    }

    /// Whether a value that does not fit turns its column into text. In a key column, a substitute value could make two
    /// different keys equal.
    fn needs_text(&self, MisfitAt { column, misfit, .. }: &MisfitAt) -> bool {
        match **misfit {
            Misfit::Text => true,
            Misfit::Nearest { .. } | Misfit::Means(Datum::Null) => self.decoded.key.contains(column),
            Misfit::Means(_) | Misfit::Wider(_) => false,
        }
    }

    fn columns_that_need_text(&mut self, DecodedRows { batch, misfits }: &DecodedRows) -> BTreeSet<String> {
        let mut columns =
            BTreeSet::from_iter(misfits.iter().filter(|found| self.needs_text(found)).map(|found| found.column));
        // `infinity` is stored as the end of the year 9999. A key column that has both values becomes text, so that the
        // two keys stay distinct. The same goes for `-infinity` and the start of the year 1.
        for &index in &self.decoded.key {
            let (array, data_type) = (&batch.columns[index], &self.schema.columns[index].data_type);
            if data_type.is_timestamp() || *data_type == DataType::Date {
                let ends = (0..array.len()).filter(|row| is_calendar_end(&Datum::at(array, *row), data_type)).count();
                let infinities = misfits.iter().filter(|found| found.column == index).count();
                let learned = &mut self.columns[index].learned;
                learned.has_infinities |= infinities > 0;
                learned.has_calendar_ends |= ends > infinities;
                columns.extend((learned.has_infinities && learned.has_calendar_ends).then_some(index));
            }
        }
        let is_too_long =
            |index: &usize| self.columns[*index].learned.digits.is_some_and(|digits| digits.is_mostly_too_long());
        columns.extend((0..self.columns.len()).filter(is_too_long));
        columns.into_iter().map(|index| self.decoded.columns[index].name.clone()).collect()
    }

    /// Returns the rows in the lake's types. The result lists the misfits from both decoding and conversion.
    fn recast(&self, rows: &DecodedRows, copied: bool) -> Result<DecodedRows> {
        let DecodedRows { mut batch, mut misfits } = rows.clone();
        for (index, (array, column)) in batch.columns.iter_mut().zip(&self.columns).enumerate() {
            match column.recast {
                None => {}
                // Flink CDC's copy keeps the server's spaces.
                Some(Recast::CompactJson) if copied => {}
                // The column was declared with at most three fractional digits, so this cast truncates only the last
                // instant of the year 9999.
                Some(Recast::Coarse) => *array = cast(array, &self.types(index).1.arrow())?,
                Some(recast) => *array = self.recast_array(recast, index, array, &mut misfits)?,
            }
        }
        Ok(DecodedRows { batch, misfits })
    }

    fn recast_array(
        &self,
        recast: Recast,
        column: usize,
        array: &ArrayRef,
        misfits: &mut Vec<MisfitAt>,
    ) -> Result<ArrayRef> {
        let (from, to) = self.types(column);
        let (mut builder, mut found) = (ColumnBuilder::new(to, array.len(), 0), Vec::new());
        let mut decoded_misfits = misfits.iter().filter(|found| found.column == column).peekable();
        for row in 0..array.len() {
            let value = match decoded_misfits.next_if(|found| found.row == row).map(|found| &*found.misfit) {
                Some(Misfit::Wider(value)) if recast == Recast::Number => Ok(value.clone()),
                _ => recast.apply(&Datum::with_elements(array, row), from, to),
            };
            match value {
                Ok(value) => builder.push(&value)?,
                Err(BadValue::Misfit(misfit)) => {
                    let bytes = builder.push(misfit.stand_in())?;
                    found.push(MisfitAt { row, column, misfit });
                    bytes
                }
                Err(BadValue::Malformed) => return Err(malformed(&self.table, &self.decoded, column)),
            };
        }
        misfits.append(&mut found);
        builder.finish()
    }

    fn with_unfit_column(&self, DecodedRows { mut batch, misfits }: DecodedRows) -> Result<ChangeBatch, Outgrown> {
        if self.has_unfit_column {
            let unfit_columns =
                Vec::from_iter((0..self.columns.len()).filter(|index| self.columns[*index].learned.has_unfit_values));
            let (values, absent) = unfit_column(&batch, misfits, &self.decoded, &unfit_columns)
                .ok_or(Outgrown::because("an update left out only some of the columns that have values in `_unfit`"))?;
            batch.columns.push(values);
            batch.absent = absent;
        }
        Ok(batch)
    }
}
