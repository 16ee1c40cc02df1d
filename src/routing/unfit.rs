//! Applies a transform's projection to the contents of the `_unfit` column.
//!
//! When a value does not fit its column's type, `_unfit` keeps the source's text of the value, in a JSON object keyed
//! by column name. That text must not leak if the projection hashes or omits the column. So the object keeps only the
//! members for columns that pass through unchanged, and these members take the output columns' names.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use serde_json::{Map, Value};

use super::program::Output;
use crate::changelog::{Column, TableSchema, is_unfit_column};

pub struct UnfitProjection {
    /// The index of `_unfit` among the source's columns.
    pub input: usize,
    /// The source name and the output name of each column that passes through unchanged.
    members: Vec<(String, String)>,
    /// Whether any output of the user's projection reads `_unfit`.
    is_projected: bool,
}

impl UnfitProjection {
    /// Appends `_unfit` to `outputs`, unless an output already reads that column or has its name. Returns `None` if the
    /// source has no `_unfit` column.
    pub fn project(source: &TableSchema, outputs: &mut Vec<(Column, Output)>) -> Option<Self> {
        let (input, column) =
            source.columns.iter().enumerate().next_back().filter(|(_, column)| is_unfit_column(column))?;
        let member = |(projected, output): &(Column, Output)| match output {
            Output::Passthrough(passed) => Some((source.columns.get(*passed)?.name.clone(), projected.name.clone())),
            Output::Computed(_) => None,
        };
        let members = outputs.iter().filter_map(member).collect();
        let is_projected = outputs.iter().any(|(_, output)| output.inputs().contains(&input));
        if !is_projected && outputs.iter().all(|(projected, _)| projected.name != column.name) {
            outputs.push((column.clone(), Output::Passthrough(input)));
        }
        Some(Self { input, members, is_projected })
    }

    /// Returns the source's `_unfit` values, reduced to the members that the projection, the filter and the checks may
    /// see.
    pub fn filter_members(&self, texts: &ArrayRef) -> ArrayRef {
        let Some(objects) = texts.as_string_opt::<i32>().filter(|objects| objects.null_count() < objects.len()) else {
            return texts.clone();
        };
        Arc::new(StringArray::from_iter(objects.iter().map(|text| self.filter_object(text?))))
    }

    fn filter_object(&self, text: &str) -> Option<String> {
        let Ok(object) = serde_json::from_str::<Map<String, Value>>(text) else {
            // If the value is not a JSON object, it comes from an ordinary source column that happens to have this
            // name.
            return self.is_projected.then(|| text.to_owned());
        };
        let renamed = |(old, new): &(String, String)| Some((new.clone(), object.get(old)?.clone()));
        let kept = Map::from_iter(self.members.iter().filter_map(renamed));
        (!kept.is_empty()).then(|| Value::Object(kept).to_string())
    }
}
