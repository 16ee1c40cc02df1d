//! The lake type of each of a table's decoded columns, and the conversion to that type.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::declared::Choice;
use super::recast::Recast;
use super::wide_decimal::ScaleChooser;
use super::{Declared, TypeMapping};
use crate::changelog::{Column, DataType, Datum, Origin, TableId, TableSchema, UNFIT};

#[derive(Clone)]
pub struct Plan {
    pub(super) table: TableId,
    pub decoded: Arc<TableSchema>,
    /// The lake's columns: the decoded ones, and then `_unfit` if the table has it.
    pub schema: Arc<TableSchema>,
    pub(super) columns: Vec<PlannedColumn>,
    pub(super) has_unfit_column: bool,
}

#[derive(Clone)]
pub(super) struct PlannedColumn {
    /// The type that the mapping chooses from the column's declaration alone.
    declared: Choice,
    pub learned: LearnedColumn,
    /// How decoded values are converted. This follows from `declared` and `learned`.
    pub recast: Option<Recast>,
}

/// The adjustments that a table's values have made to its plan. Checkpoints store them.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Learned {
    /// The adjustments of each column, by name. Columns without adjustments are left out.
    columns: BTreeMap<String, LearnedColumn>,
    has_unfit_column: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct LearnedColumn {
    /// Chooses the scale of a number with more than 38 declared digits. If this is `None`, such a column is text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digits: Option<ScaleChooser>,
    /// Whether a BOOLEAN has become a TINYINT, or a BIGINT a DECIMAL.
    pub is_widened: bool,
    /// Whether `_unfit` may name this column in some row.
    pub has_unfit_values: bool,
    /// For a date or a timestamp in the key: whether it has held `infinity` or `-infinity`.
    pub has_infinities: bool,
    /// For a date or a timestamp in the key: whether it has held one of the real values that replace the infinities.
    pub has_calendar_ends: bool,
}

impl TypeMapping {
    /// Returns the plan of a table whose values have not been seen yet. `declared` returns the declared type of the
    /// column with a given index.
    pub fn plan(&self, id: &TableId, decoded: TableSchema, declared: impl Fn(usize) -> Option<Declared>) -> Plan {
        let plan = |(index, Column { name, data_type, .. }): (usize, &Column)| {
            let choice = match self.wants_text(id, name) {
                true => (!self.rules.0.is_empty() && *data_type != DataType::String)
                    .then(|| Choice::recast(DataType::String, Recast::Text)),
                false => declared(index).and_then(|declared| self.rules.choose(declared, data_type)),
            };
            let fits = |choice: &Choice| match decoded.key.is_empty() {
                // Without a key, a delete finds its row by all values, so the copy and the log must format them
                // identically.
                true => choice.recast != Some(Recast::CompactJson),
                false => !(choice.data_type.is_nested() && decoded.key.contains(&index)),
            };
            let declared = choice.filter(fits).unwrap_or(Choice::kept(data_type, None));
            let digits = (declared.recast == Some(Recast::Decimal)).then(ScaleChooser::default);
            PlannedColumn { declared, learned: LearnedColumn { digits, ..LearnedColumn::default() }, recast: None }
        };
        let columns = decoded.columns.iter().enumerate().map(plan).collect();
        let decoded = Arc::new(decoded);
        let mut plan = Plan { table: id.clone(), schema: decoded.clone(), decoded, columns, has_unfit_column: false };
        plan.choose_types();
        plan
    }
}

impl PlannedColumn {
    fn choice(&self, decoded: &DataType) -> Choice {
        match (self.declared.recast, self.learned.digits) {
            (Some(Recast::Decimal), None) => Choice::kept(decoded, None),
            (Some(Recast::Decimal), Some(digits)) if decoded.is_nested() => {
                Choice::recast(DataType::Array(Box::new(digits.data_type())), Recast::Decimal)
            }
            (Some(Recast::Decimal), Some(digits)) => Choice::recast(digits.data_type(), Recast::Decimal),
            _ if self.learned.is_widened && *decoded == DataType::Boolean => {
                Choice::recast(DataType::TinyInt, Recast::Number)
            }
            _ if self.learned.is_widened => Choice::kept(decoded, None),
            _ => self.declared.clone(),
        }
    }
}

impl Plan {
    /// Recomputes the lake schema and the conversions from what has been learned from the values.
    pub(super) fn choose_types(&mut self) {
        let mut schema = TableSchema::clone(&self.decoded);
        for (column, planned) in schema.columns.iter_mut().zip(&mut self.columns) {
            let Choice { data_type, size, recast } = planned.choice(&column.data_type);
            (column.data_type, column.size) = (data_type, size);
            planned.recast = recast;
        }
        if self.has_unfit_column {
            let mut name = UNFIT.to_owned();
            while schema.column(&name).is_some() {
                name.push('_');
            }
            schema.columns.push(Column::new(name, DataType::String));
        }
        if schema != *self.schema {
            self.schema = Arc::new(schema);
        }
    }

    pub fn learned(&self) -> Learned {
        let columns = self.decoded.columns.iter().zip(&self.columns);
        let columns = columns.filter(|(_, planned)| planned.learned != LearnedColumn::default());
        Learned {
            columns: columns.map(|(column, planned)| (column.name.clone(), planned.learned)).collect(),
            has_unfit_column: self.has_unfit_column,
        }
    }

    /// Restores the plan to its state at the checkpoint that stored `learned`.
    pub fn restored(mut self, learned: &Learned) -> Self {
        for (column, planned) in self.decoded.columns.iter().zip(&mut self.columns) {
            planned.learned = learned.columns.get(&column.name).copied().unwrap_or_default();
            planned.learned.digits.take_if(|_| planned.declared.recast != Some(Recast::Decimal));
        }
        self.has_unfit_column = learned.has_unfit_column;
        self.choose_types();
        self
    }

    /// Inherits what an earlier plan of the table has learned, for the columns that are still mapped in the same way.
    /// `origins` says where each decoded column comes from in the earlier plan.
    pub fn after(mut self, before: &Self, origins: &[Origin]) -> Self {
        for (index, origin) in origins.iter().enumerate() {
            let old = origin.column().and_then(|name| before.position(name)).filter(|old| {
                before.columns[*old].declared == self.columns[index].declared
                    && before.decoded.columns[*old].data_type == self.decoded.columns[index].data_type
            });
            let learned = &mut self.columns[index].learned;
            match (old, origin, &mut learned.digits) {
                (Some(old), ..) => *learned = before.columns[old].learned,
                (None, Origin::Value(Datum::Text(default)), Some(digits)) => {
                    digits.learn([(default.as_ref(), false)].into_iter())
                }
                _ => {}
            }
        }
        self.has_unfit_column = before.has_unfit_column;
        self.choose_types();
        self
    }

    /// Forgets what was true only of the rows that a new copy replaces. The types stay as they are.
    pub fn for_new_copy(mut self) -> Self {
        for PlannedColumn { learned, .. } in &mut self.columns {
            *learned = LearnedColumn { digits: learned.digits, is_widened: learned.is_widened, ..Default::default() };
            learned.digits.iter_mut().for_each(ScaleChooser::restart_count);
        }
        self
    }

    /// Whether both plans convert the same decoded rows to the same lake rows.
    pub fn maps_like(&self, other: &Self) -> bool {
        (&self.decoded, &self.schema) == (&other.decoded, &other.schema) && self.recasts().eq(other.recasts())
    }

    fn recasts(&self) -> impl Iterator<Item = Option<Recast>> {
        self.columns.iter().map(|column| column.recast)
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.decoded.columns.iter().position(|column| column.name == name)
    }

    /// The column's decoded type, and its type in the lake.
    pub(super) fn types(&self, index: usize) -> (&DataType, &DataType) {
        (&self.decoded.columns[index].data_type, &self.schema.columns[index].data_type)
    }

    /// Converts one decoded value of a column. Returns `None` if the lake type cannot represent it exactly.
    pub fn value(&self, index: usize, value: &Datum<'static>) -> Option<Datum<'static>> {
        let (from, to) = self.types(index);
        self.columns[index].recast.map_or(Some(value.clone()), |recast| recast.apply(value, from, to).ok())
    }

    /// Whether the same value can be formatted differently in a copied row and in a row from the log.
    pub fn spells_copies_apart(&self) -> bool {
        self.recasts().any(|recast| recast == Some(Recast::CompactJson))
    }

    /// Whether the user has chosen a type that rounds the column's values.
    pub fn rounds(&self, index: usize) -> bool {
        let (from, to) = self.types(index);
        *to == DataType::Double && !matches!(from, DataType::Float | DataType::Double)
    }

    /// Whether the column's conversion is lossless, so that different source values stay different in the lake.
    pub fn is_exact(&self, index: usize) -> bool {
        self.columns[index].recast.is_none_or(Recast::is_exact)
    }

    /// Translates the origins of the decoded columns into the origins of the lake's columns. Returns `None` if the
    /// values that the lake has cannot be carried over to this plan.
    pub fn origins(&self, before: &Self, decoded: &[Origin]) -> Option<Vec<Origin>> {
        let origin = |(index, origin): (usize, &Origin)| match origin {
            Origin::Value(value) => self.value(index, value).map(Origin::Value),
            _ => {
                let old = before.position(origin.column()?)?;
                let ((old_decoded, old_type), (new_decoded, new_type)) = (before.types(old), self.types(index));
                let is_preserved = match (before.columns[old].recast, self.columns[index].recast) {
                    (None, None) => true,
                    (Some(Recast::Coarse), None) => old_decoded == new_decoded,
                    (Some(Recast::Number), None) => new_decoded.is_integer(),
                    (old, new) => {
                        old == new
                            && old_type == new_type
                            && (old_decoded == new_decoded || (old_decoded.is_integer() && new_decoded.is_integer()))
                    }
                };
                is_preserved.then(|| origin.clone())
            }
        };
        // The stored `_unfit` objects contain column names, so those columns must keep their names and their mapping.
        let is_unchanged = |name: &String| {
            self.position(name).is_some_and(|index| {
                decoded[index].column() == Some(name) && self.columns[index].learned.has_unfit_values
            })
        };
        let mut old_columns = before.decoded.columns.iter().zip(&before.columns);
        if old_columns.any(|(column, planned)| planned.learned.has_unfit_values && !is_unchanged(&column.name)) {
            return None;
        }
        let unfit =
            before.schema.columns.get(before.columns.len()).map(|column| Some(Origin::Column(column.name.clone())));
        decoded.iter().enumerate().map(origin).chain(unfit).collect()
    }
}
