//! What a change of the source's columns means for the rows that a transform has already made.
//!
//! A *program* is a table's transform and checks, bound to the table's columns, so each such change gives a new
//! program. Its *outputs* are the columns that it produces. Its *scope* is the columns that its expressions can read:
//! first the source's columns, then metadata columns such as `__table_name__` and columns that no row has had yet.

use super::program::{Output, TransformProgram};
use crate::changelog::{Column, ColumnOrigin, DataType, Datum, TableSchema};

pub struct Lineage {
    /// For each output column of the new [`TransformProgram`], where its value comes from in the rows that were already
    /// written.
    pub origins: Vec<ColumnOrigin>,
    /// Set if the rows that were already written differ from what the new program would produce. The table then needs a
    /// new copy.
    pub recopy_reason: Option<String>,
}

impl Lineage {
    /// The lineage of a table's first program, which has no old rows to account for.
    pub fn initial(program: &TransformProgram) -> Self {
        Self { origins: ColumnOrigin::by_name(&program.schema, |_| true), recopy_reason: None }
    }

    /// Finds out, for each output of `new`, which output of `old` or which constant gives its value in the rows that
    /// were already written. `origins` says the same for each source column of `new`, in terms of the source columns of
    /// `old`.
    pub fn trace(old: &TransformProgram, new: &TransformProgram, origins: &[ColumnOrigin]) -> Self {
        let old_outputs = OldOutputs { source: &old.source, outputs: &old.outputs, columns: &old.schema.columns };
        let old_index = |column: &Column| old.scope.columns.iter().position(|before| before.name == column.name);
        let is_unchanged = |&input: &usize| {
            let column = &new.scope.columns[input];
            match (origins.get(input), old_index(column)) {
                // The column is in the scope but not in the source table, so the change has not touched it.
                (None, _) => true,
                (Some(ColumnOrigin::Column(name)), Some(before)) => {
                    *name == column.name && gives_same_results(&old.scope.columns[before].data_type, &column.data_type)
                }
                // The rules referred to the column before any row had it, or the column has held only NULLs so far. The
                // latter happens if the source has no catalog of its tables, so that types are inferred from values.
                (Some(ColumnOrigin::Value(Datum::Null)), Some(before)) => {
                    before >= old.scope.source_column_count || !new.source_has_catalog
                }
                _ => false,
            }
        };
        let mut affected =
            new.filters().find(|condition| !condition.inputs.iter().all(is_unchanged)).map(|_| "its filter".to_owned());
        let mut origin = |(output, column): (&Output, &Column)| {
            let known = match (output, output.inputs().first().and_then(|input| origins.get(*input))) {
                (Output::Passthrough(_), Some(ColumnOrigin::Column(name))) => {
                    old_outputs.passthrough_name(name, &column.name).map(ColumnOrigin::Column)
                }
                (Output::Passthrough(_), Some(ColumnOrigin::Numbers(name, spelling))) => {
                    old_outputs.passthrough_name(name, &column.name).map(|name| ColumnOrigin::Numbers(name, *spelling))
                }
                (Output::Passthrough(_), Some(value)) => Some(value.clone()),
                (Output::Computed(hash), Some(origin)) if hash.is_hash_of_column() => {
                    old_outputs.hash_origin(origin, &new.scope.columns[hash.inputs()[0]], &column.name)
                }
                _ => output.inputs().iter().all(is_unchanged).then(|| ColumnOrigin::Column(column.name.clone())),
            };
            // If no old output gives the column's values, the table needs a new copy. Until then, the column keeps the
            // values of the old column of that name if they fit its type, and is NULL otherwise.
            known.filter(|origin| origin.column().is_none_or(|name| old.schema.column(name).is_some())).unwrap_or_else(
                || {
                    affected = Some(format!("`{}`", column.name));
                    let before =
                        old.schema.column(&column.name).filter(|before| before.data_type.widens_to(&column.data_type));
                    before.map_or(ColumnOrigin::Value(Datum::Null), |kept| ColumnOrigin::Column(kept.name.clone()))
                },
            )
        };
        let origins = new.outputs.iter().zip(&new.schema.columns).map(&mut origin).collect();
        Self { origins, recopy_reason: affected.map(|what| format!("a column that {what} depends on has changed")) }
    }
}

/// Whether expressions give the same results after a column's type changes from `old` to `new`. A FLOAT that becomes a
/// DOUBLE keeps its value, but its text and the rounding of its sums change.
fn gives_same_results(old: &DataType, new: &DataType) -> bool {
    old == new || (old.widens_to(new) && *old != DataType::Float)
}

/// The outputs of the program before the schema change. The origins of the new outputs are looked up among them.
struct OldOutputs<'a> {
    source: &'a TableSchema,
    outputs: &'a [Output],
    /// The name and type of each output.
    columns: &'a [Column],
}

impl OldOutputs<'_> {
    /// Finds the old output that is the hash of a source column. `column` is that source column as it is now. If
    /// several outputs are its hash, the one named `preferred` is chosen.
    ///
    /// A hash depends only on the value's text, which an integer keeps when its column becomes text.
    fn hash_origin(&self, origin: &ColumnOrigin, column: &Column, preferred: &str) -> Option<ColumnOrigin> {
        let Some(name) = origin.column() else {
            return (*origin == ColumnOrigin::Value(Datum::Null)).then(|| origin.clone());
        };
        let input = self.source.columns.iter().position(|column| column.name == name)?;
        let (old_type, new_type) = (&self.source.columns[input].data_type, &column.data_type);
        let is_hash = |output: &Output| {
            output.expression().is_some_and(|hash| hash.is_hash_of_column() && hash.inputs() == [input])
        };
        let names =
            self.outputs.iter().zip(self.columns).filter(|(output, _)| is_hash(output)).map(|(_, column)| &column.name);
        let name = names.max_by_key(|name| *name == preferred)?;
        (gives_same_results(old_type, new_type) || (old_type.is_integer() && *new_type == DataType::String))
            .then(|| ColumnOrigin::Column(name.clone()))
    }

    /// The name of an output that passes this source column on unchanged. If several outputs do, the one named
    /// `preferred` is chosen.
    fn passthrough_name(&self, source_column: &str, preferred: &str) -> Option<String> {
        let input = self.source.columns.iter().position(|column| column.name == source_column)?;
        let outputs = self.outputs.iter().zip(self.columns);
        let names = outputs
            .filter(|(output, _)| matches!(output, Output::Passthrough(passed) if *passed == input))
            .map(|(_, column)| &column.name);
        names.max_by_key(|name| (*name == preferred, *name == source_column)).cloned()
    }
}
