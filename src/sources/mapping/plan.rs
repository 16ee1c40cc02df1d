//! Plans which type each of a table's columns has in the lake, and how its values are converted to that type.
//!
//! A source first decodes the database's values into inlet's own types. The *decoded* schema, columns and values are
//! the result of that step, before any conversion.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::declared::TypeChoice;
use super::value_conversion::ValueConversion;
use super::wide_decimal::ScaleChooser;
use super::{DeclaredType, TypeMapping};
use crate::changelog::{Column, ColumnOrigin, DataType, Datum, RowRanges, TableId, TableSchema, UNFIT_COLUMN};

#[derive(Clone)]
pub struct MappingPlan {
    pub(super) table: TableId,
    pub decoded_schema: Arc<TableSchema>,
    /// The lake's columns: the decoded ones, and then `_unfit` if the table has it. That column holds the source's text
    /// of the values that did not fit their columns.
    pub lake_schema: Arc<TableSchema>,
    pub(super) columns: Vec<PlannedColumn>,
    pub(super) has_unfit_column: bool,
}

#[derive(Clone)]
pub(super) struct PlannedColumn {
    /// The type that the mapping chooses from the column's declaration alone.
    declared_choice: TypeChoice,
    pub adjustments: ColumnAdjustments,
    /// How decoded values are converted. This follows from `declared_choice` and `adjustments`.
    pub conversion: Option<ValueConversion>,
}

/// The changes to a table's plan that its values have required, such as a wider type. Checkpoints store them.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TypeAdjustments {
    /// The adjustments of each column, by name. Columns without adjustments are left out.
    columns: BTreeMap<String, ColumnAdjustments>,
    has_unfit_column: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ColumnAdjustments {
    /// Chooses the scale of a number with more than 38 declared digits. If this is `None`, such a column is text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digits: Option<ScaleChooser>,
    /// Whether a BOOLEAN has become a TINYINT, or a BIGINT a DECIMAL.
    pub is_widened: bool,
    /// Whether `_unfit` may name this column in some row.
    pub has_unfit_values: bool,
    /// For a date or a timestamp in the key: whether it has held `infinity` or `-infinity`.
    pub has_infinities: bool,
    /// For a date or a timestamp in the key: whether it has really held the start of the year 1 or the end of the year
    /// 9999. The lake stores the infinities as those two values.
    pub has_calendar_ends: bool,
}

impl TypeMapping {
    /// Returns the plan of a table whose values have not been seen yet. `declared_type` returns the declared type of
    /// the column with a given index.
    pub fn plan(
        &self,
        id: &TableId,
        decoded_schema: TableSchema,
        declared_type: impl Fn(usize) -> Option<DeclaredType>,
    ) -> MappingPlan {
        let converts_to_text = self.converts_text_columns || !self.rules.0.is_empty();
        let plan = |(index, Column { name, data_type, .. }): (usize, &Column)| {
            let choice = match self.wants_text(id, name) {
                true => (converts_to_text && *data_type != DataType::String)
                    .then(|| TypeChoice::converted(DataType::String, ValueConversion::Text)),
                false => declared_type(index).and_then(|declared| self.rules.choose(declared, data_type)),
            };
            let fits = |choice: &TypeChoice| match decoded_schema.key.is_empty() {
                // Without a key, a delete finds its row by all values, so the copy and the log must format them
                // identically.
                true => choice.conversion != Some(ValueConversion::CompactJson),
                false => !(choice.data_type.is_nested() && decoded_schema.key.contains(&index)),
            };
            let declared_choice = choice.filter(fits).unwrap_or(TypeChoice::unconverted(data_type, None));
            let digits = (declared_choice.conversion == Some(ValueConversion::Decimal)).then(ScaleChooser::default);
            PlannedColumn {
                declared_choice,
                adjustments: ColumnAdjustments { digits, ..ColumnAdjustments::default() },
                conversion: None,
            }
        };
        let columns = decoded_schema.columns.iter().enumerate().map(plan).collect();
        let decoded_schema = Arc::new(decoded_schema);
        let mut plan = MappingPlan {
            table: id.clone(),
            lake_schema: decoded_schema.clone(),
            decoded_schema,
            columns,
            has_unfit_column: false,
        };
        plan.choose_types();
        plan
    }
}

impl PlannedColumn {
    fn type_choice(&self, decoded: &DataType) -> TypeChoice {
        match (self.declared_choice.conversion, self.adjustments.digits) {
            (Some(ValueConversion::Decimal), None) => TypeChoice::unconverted(decoded, None),
            (Some(ValueConversion::Decimal), Some(digits)) if decoded.is_nested() => {
                TypeChoice::converted(DataType::Array(Box::new(digits.data_type())), ValueConversion::Decimal)
            }
            (Some(ValueConversion::Decimal), Some(digits)) => {
                TypeChoice::converted(digits.data_type(), ValueConversion::Decimal)
            }
            _ if self.adjustments.is_widened && *decoded == DataType::Boolean => {
                TypeChoice::converted(DataType::TinyInt, ValueConversion::BooleanToInteger)
            }
            _ if self.adjustments.is_widened => TypeChoice::unconverted(decoded, None),
            _ => self.declared_choice.clone(),
        }
    }
}

impl MappingPlan {
    /// Recomputes the lake schema and the conversions from the columns' adjustments.
    pub(super) fn choose_types(&mut self) {
        let mut schema = TableSchema::clone(&self.decoded_schema);
        for (column, planned) in schema.columns.iter_mut().zip(&mut self.columns) {
            let TypeChoice { data_type, size, conversion } = planned.type_choice(&column.data_type);
            (column.data_type, column.size) = (data_type, size);
            planned.conversion = conversion;
        }
        if self.has_unfit_column {
            let mut name = UNFIT_COLUMN.to_owned();
            while schema.column(&name).is_some() {
                name.push('_');
            }
            schema.columns.push(Column::new(name, DataType::String));
        }
        if schema != *self.lake_schema {
            self.lake_schema = Arc::new(schema);
        }
    }

    pub fn adjustments(&self) -> TypeAdjustments {
        let columns = self.decoded_schema.columns.iter().zip(&self.columns);
        let columns = columns.filter(|(_, planned)| planned.adjustments != ColumnAdjustments::default());
        TypeAdjustments {
            columns: columns.map(|(column, planned)| (column.name.clone(), planned.adjustments)).collect(),
            has_unfit_column: self.has_unfit_column,
        }
    }

    /// Restores the plan to its state at the checkpoint that stored `saved`.
    pub fn with_adjustments(mut self, saved: &TypeAdjustments) -> Self {
        for (column, planned) in self.decoded_schema.columns.iter().zip(&mut self.columns) {
            planned.adjustments = saved.columns.get(&column.name).copied().unwrap_or_default();
            planned
                .adjustments
                .digits
                .take_if(|_| planned.declared_choice.conversion != Some(ValueConversion::Decimal));
        }
        self.has_unfit_column = saved.has_unfit_column;
        self.choose_types();
        self
    }

    /// Inherits the adjustments of an earlier plan of the table, for the columns that are still mapped in the same way.
    /// `origins` says where each decoded column comes from in the earlier plan.
    pub fn inherit_adjustments(mut self, before: &Self, origins: &[ColumnOrigin]) -> Self {
        for (index, origin) in origins.iter().enumerate() {
            let old = origin.column().and_then(|name| before.column_index(name)).filter(|old| {
                before.columns[*old].declared_choice == self.columns[index].declared_choice
                    && before.decoded_schema.columns[*old].data_type == self.decoded_schema.columns[index].data_type
            });
            let adjustments = &mut self.columns[index].adjustments;
            match (old, origin, &mut adjustments.digits) {
                (Some(old), ..) => *adjustments = before.columns[old].adjustments,
                (None, ColumnOrigin::Value(Datum::Text(default)), Some(digits)) => {
                    // The scale of a new column must fit its default, which does not count as an inserted value.
                    digits.adjust_to_values([(default.as_ref(), false)].into_iter())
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
        for PlannedColumn { adjustments, .. } in &mut self.columns {
            *adjustments = ColumnAdjustments {
                digits: adjustments.digits,
                is_widened: adjustments.is_widened,
                ..Default::default()
            };
            adjustments.digits.iter_mut().for_each(ScaleChooser::reset_counts);
        }
        self
    }

    /// Whether both plans convert the same decoded rows to the same lake rows.
    pub fn has_same_mapping(&self, other: &Self) -> bool {
        (&self.decoded_schema, &self.lake_schema) == (&other.decoded_schema, &other.lake_schema)
            && self.conversions().eq(other.conversions())
    }

    fn conversions(&self) -> impl Iterator<Item = Option<ValueConversion>> {
        self.columns.iter().map(|column| column.conversion)
    }

    fn column_index(&self, name: &str) -> Option<usize> {
        self.decoded_schema.columns.iter().position(|column| column.name == name)
    }

    /// The column's decoded type, and its type in the lake.
    pub(super) fn decoded_and_lake_types(&self, index: usize) -> (&DataType, &DataType) {
        (&self.decoded_schema.columns[index].data_type, &self.lake_schema.columns[index].data_type)
    }

    /// Converts one decoded value of a column. Returns `None` if the lake type cannot represent it exactly.
    pub fn convert_value(&self, index: usize, value: &Datum<'static>) -> Option<Datum<'static>> {
        let (from, to) = self.decoded_and_lake_types(index);
        self.columns[index].conversion.map_or(Some(value.clone()), |conversion| conversion.apply(value, from, to).ok())
    }

    /// Whether the same value can be formatted differently in a copied row and in a row from the log.
    pub fn formats_copies_differently(&self) -> bool {
        self.conversions().any(|conversion| conversion == Some(ValueConversion::CompactJson))
    }

    /// Whether the user has chosen a type that rounds the column's values.
    pub fn rounds_values(&self, index: usize) -> bool {
        let (from, to) = self.decoded_and_lake_types(index);
        *to == DataType::Double && !matches!(from, DataType::Float | DataType::Double)
    }

    /// Whether the column's conversion is lossless, so that different source values stay different in the lake.
    pub fn is_lossless(&self, index: usize) -> bool {
        self.columns[index].conversion.is_none_or(ValueConversion::is_lossless)
    }

    /// Translates ranges of decoded values to the lake's type. Returns `None` unless every row so far lies in the result
    /// exactly if it lies in `ranges` at the source.
    pub fn lake_ranges(&self, ranges: RowRanges) -> Option<RowRanges> {
        let index = ranges.column_in(&self.decoded_schema)?;
        let PlannedColumn { conversion, adjustments, .. } = &self.columns[index];
        // The source declares such a column with at most three digits of a second, so no value changes.
        let keeps_values = matches!(conversion, None | Some(ValueConversion::TruncateToMillis));
        let data_type = self.lake_schema.columns[index].data_type.clone();
        (keeps_values && !adjustments.has_unfit_values).then_some(RowRanges { data_type, ..ranges })
    }

    /// Translates the origins of the decoded columns into the origins of the lake's columns. Returns `None` if the
    /// values that the lake has cannot be carried over to this plan.
    pub fn lake_origins(&self, before: &Self, decoded: &[ColumnOrigin]) -> Option<Vec<ColumnOrigin>> {
        let origin = |(index, origin): (usize, &ColumnOrigin)| match origin {
            ColumnOrigin::Value(value) => self.convert_value(index, value).map(ColumnOrigin::Value),
            _ => {
                let old = before.column_index(origin.column()?)?;
                let ((old_decoded, old_type), (new_decoded, new_type)) =
                    (before.decoded_and_lake_types(old), self.decoded_and_lake_types(index));
                let is_preserved = match (before.columns[old].conversion, self.columns[index].conversion) {
                    (None, None) => true,
                    (Some(ValueConversion::TruncateToMillis), None) => old_decoded == new_decoded,
                    (Some(ValueConversion::BooleanToInteger), None) => new_decoded.is_integer(),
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
            self.column_index(name).is_some_and(|index| {
                decoded[index].column() == Some(name) && self.columns[index].adjustments.has_unfit_values
            })
        };
        let mut old_columns = before.decoded_schema.columns.iter().zip(&before.columns);
        if old_columns.any(|(column, planned)| planned.adjustments.has_unfit_values && !is_unchanged(&column.name)) {
            return None;
        }
        let unfit = before
            .lake_schema
            .columns
            .get(before.columns.len())
            .map(|column| Some(ColumnOrigin::Column(column.name.clone())));
        decoded.iter().enumerate().map(origin).chain(unfit).collect()
    }
}
