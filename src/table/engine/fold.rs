//! Folds several versions of a key into one row, column by column, for the engines `partial-update` and `aggregation`.

use super::aggregate::Accumulator;
use super::{Engine, MergeEngine};
use crate::changelog::{Datum, RowKind};
use crate::error::Result;

/// How recent a version is for one sequence group, compared with the row so far.
#[derive(Clone, Copy, PartialEq)]
enum Recency {
    /// The version has NULL in all sequence columns of the group.
    Unset,
    Older,
    Newest,
}

pub struct Fold<'a> {
    engine: &'a Engine,
    /// The columns of the schema that the versions have.
    columns: &'a [usize],
    /// For each group, the indexes of its sequence columns in `columns`.
    sequences: Vec<Vec<usize>>,
    recencies: Vec<Recency>,
    pub row: Vec<Accumulator<'a>>,
    /// Whether the oldest version of the key is among those merged. If so, the merge does exactly what Java Paimon
    /// does.
    includes_oldest: bool,
    is_empty: bool,
    has_insert: bool,
    is_removed: bool,
}

impl<'a> Fold<'a> {
    pub fn new(engine: &'a Engine, columns: &'a [usize], includes_oldest: bool) -> Self {
        let position_of = |column: &usize| columns.iter().position(|other| other == column);
        let sequences =
            engine.groups.iter().map(|group| group.sequence_columns.iter().filter_map(position_of).collect()).collect();
        let row = vec![Accumulator::EMPTY; columns.len()];
        Self {
            engine,
            columns,
            sequences,
            recencies: Vec::new(),
            row,
            includes_oldest,
            is_empty: true,
            has_insert: false,
            is_removed: false,
        }
    }

    pub fn reset(&mut self) {
        self.row.fill(Accumulator::EMPTY);
        (self.is_empty, self.has_insert, self.is_removed) = (true, false, false);
    }

    pub fn kind(&self) -> RowKind {
        let was_never_inserted =
            self.includes_oldest && self.engine.kind == MergeEngine::PartialUpdate && !self.has_insert;
        if self.is_removed || was_never_inserted { RowKind::Delete } else { RowKind::Insert }
    }

    /// Merges the next version into the row. Returns whether this version has removed the row.
    pub fn add(&mut self, kind: RowKind, value: impl Fn(usize) -> Datum<'a>) -> Result<bool> {
        let (engine, retracts) = (self.engine, RowKind::is_retraction(kind as i8));
        let partial = engine.kind == MergeEngine::PartialUpdate;
        if std::mem::take(&mut self.is_empty) && retracts && partial && self.includes_oldest {
            self.start_from(&value);
        }
        self.is_removed = false;
        if retracts && partial && engine.ignores_deletes {
            return Ok(false);
        }
        self.update_recencies(&value);
        let by_group = engine
            .groups
            .iter()
            .zip(&self.recencies)
            .any(|(group, recency)| group.removes_on_delete && *recency == Recency::Newest);
        if kind == RowKind::Delete && (engine.removes_on_delete || by_group) {
            if self.includes_oldest {
                self.start_from(&value)
            } else {
                self.row.fill(Accumulator::EMPTY)
            }
            self.is_removed = true;
            return Ok(true);
        }
        self.has_insert |= !retracts;
        for (position, accumulator) in self.row.iter_mut().enumerate() {
            let rule = &engine.rules[self.columns[position]];
            let recency = rule.group.map(|group| self.recencies[group]);
            match (&rule.aggregate, recency) {
                (_, Some(Recency::Unset)) | (None, Some(Recency::Older)) => {}
                (_, None) if retracts && partial && !rule.is_key_or_sequence => {}
                // A merge that lacks the oldest versions must keep the values of the key, partition and sequence
                // columns.
                (Some(_), None) if retracts && rule.is_key_or_sequence && !self.includes_oldest => {
                    accumulator.value = value(position)
                }
                (Some(aggregate), _) if retracts => {
                    aggregate.retract(accumulator, value(position), self.includes_oldest)?
                }
                (Some(aggregate), _) => aggregate.add(accumulator, value(position), recency == Some(Recency::Older))?,
                (None, Some(Recency::Newest)) => {
                    accumulator.value = if retracts && !rule.is_key_or_sequence { Datum::Null } else { value(position) }
                }
                (None, None) if retracts && self.includes_oldest && !accumulator.value.is_null() => {}
                (None, None) => match value(position) {
                    Datum::Null => {}
                    given => accumulator.value = given,
                },
            }
        }
        Ok(false)
    }

    fn start_from(&mut self, value: &impl Fn(usize) -> Datum<'a>) {
        self.row.iter_mut().enumerate().for_each(|(position, accumulator)| accumulator.value = value(position));
    }

    fn update_recencies(&mut self, value: &impl Fn(usize) -> Datum<'a>) {
        self.recencies.clear();
        for positions in &self.sequences {
            let given = || positions.iter().map(|position| value(*position));
            self.recencies.push(match given().lt(positions.iter().map(|position| self.row[*position].value.clone())) {
                _ if given().all(|value| value.is_null()) => Recency::Unset,
                true => Recency::Older,
                false => Recency::Newest,
            });
        }
    }

    /// The values of the residual record, if the merge has left one. That record holds the retractions that could not
    /// be applied, because they belong to older versions outside this merge.
    pub fn residual(&self) -> Option<impl Iterator<Item = &Datum<'a>>> {
        let values = self.row.iter().zip(self.columns).map(|(accumulator, column)| {
            if self.engine.rules[*column].is_key_or_sequence { &accumulator.value } else { &accumulator.residual }
        });
        (!self.includes_oldest && self.row.iter().any(|accumulator| !accumulator.residual.is_null())).then_some(values)
    }
}
