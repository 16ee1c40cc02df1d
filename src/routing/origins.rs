//! What a change of the source's columns means for the rows that a transform has already made.

use super::program::{Output, Program};
use crate::changelog::{Column, DataType, Datum, Origin};

pub struct Lineage {
    /// For each output of the new program.
    pub origins: Vec<Origin>,
    /// Why the old rows are not what the new program would have made of them.
    pub doubt: Option<String>,
}

/// `origins` are those of the new program's source columns.
pub fn trace(old: &Program, new: &Program, origins: &[Origin]) -> Lineage {
    let was = |column: &Column| old.scope.columns.iter().position(|it| it.name == column.name);
    let is_unchanged = |&input: &usize| {
        let column = &new.scope.columns[input];
        match (origins.get(input), was(column)) {
            (None, _) => true,
            (Some(Origin::Column(name)), Some(before)) => {
                *name == column.name && computes_alike(&old.scope.columns[before].data_type, &column.data_type)
            }
            // It was awaited, or has had only NULLs.
            (Some(Origin::Value(Datum::Null)), Some(before)) => before >= old.scope.width || !new.source_has_catalog,
            _ => false,
        }
    };
    let mut doubt = new.sieves().find(|gate| !gate.inputs.iter().all(is_unchanged)).map(|_| "its filter".to_owned());
    let mut origin = |(output, column): (&Output, &Column)| {
        let known = match (output, output.inputs().first().and_then(|input| origins.get(*input))) {
            (Output::Passed(_), Some(Origin::Column(name))) => old.passed_as(name, &column.name).map(Origin::Column),
            (Output::Passed(_), Some(Origin::Numbers(name, spelling))) => {
                old.passed_as(name, &column.name).map(|name| Origin::Numbers(name, *spelling))
            }
            (Output::Passed(_), Some(value)) => Some(value.clone()),
            (Output::Computed(hash), Some(origin)) if hash.is_hash_of_column() => {
                old.hash_origin(origin, &new.scope.columns[hash.inputs()[0]], &column.name)
            }
            _ => output.inputs().iter().all(is_unchanged).then(|| Origin::Column(column.name.clone())),
        };
        known.filter(|it| it.column().is_none_or(|name| old.schema.column(name).is_some())).unwrap_or_else(|| {
            doubt = Some(format!("`{}`", column.name));
            let before = old.schema.column(&column.name).filter(|it| it.data_type.widens_to(&column.data_type));
            before.map_or(Origin::Value(Datum::Null), |it| Origin::Column(it.name.clone()))
        })
    };
    let origins = new.outputs.iter().zip(&new.schema.columns).map(&mut origin).collect();
    Lineage { origins, doubt: doubt.map(|what| format!("a column that {what} depends on has changed")) }
}

/// A FLOAT that becomes a DOUBLE keeps its value, but not its text nor the rounding of its sums.
fn computes_alike(old: &DataType, new: &DataType) -> bool {
    old == new || (old.widens_to(new) && *old != DataType::Float)
}

impl Program {
    /// For a table that has had no other columns.
    pub fn own_lineage(&self) -> Lineage {
        Lineage { origins: Origin::by_name(&self.schema, |_| true), doubt: None }
    }

    /// Where the old rows have the hash of a source column, which is `column` now. A hash depends only on the value's
    /// text, which an integer keeps when its column becomes text.
    fn hash_origin(&self, origin: &Origin, column: &Column, preferred: &str) -> Option<Origin> {
        let Some(name) = origin.column() else {
            return (*origin == Origin::Value(Datum::Null)).then(|| origin.clone());
        };
        let input = self.source.columns.iter().position(|column| column.name == name)?;
        let (was, is) = (&self.source.columns[input].data_type, &column.data_type);
        let is_hash =
            |output: &Output| output.expression().is_some_and(|it| it.is_hash_of_column() && it.inputs() == [input]);
        let names = self.outputs.iter().zip(&self.schema.columns).filter(|(it, _)| is_hash(it)).map(|(_, it)| &it.name);
        let name = names.max_by_key(|name| *name == preferred)?;
        (computes_alike(was, is) || (was.is_integer() && *is == DataType::String)).then(|| Origin::Column(name.clone()))
    }

    /// The name of an output that is this source column: `preferred`, if there are several.
    fn passed_as(&self, source_column: &str, preferred: &str) -> Option<String> {
        let input = self.source.columns.iter().position(|column| column.name == source_column)?;
        let outputs = self.outputs.iter().zip(&self.schema.columns);
        let names =
            outputs.filter(|(it, _)| matches!(it, Output::Passed(passed) if *passed == input)).map(|(_, it)| &it.name);
        names.max_by_key(|name| (*name == preferred, *name == source_column)).cloned()
    }
}
