//! Takes the column `_unfit` through a projection.
//!
//! That column is a JSON object with the source's text of the values that their columns cannot hold. A projection that
//! hashes a column, or leaves it out, must not let that text past. So only the members of the columns that pass through
//! unchanged are kept, under their new names.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use serde_json::{Map, Value};

use super::program::Output;
use crate::changelog::{Column, TableSchema, is_unfit};

pub struct UnfitProjection {
    /// The index of `_unfit` among the source's columns.
    pub input: usize,
    /// For each output that passes a source column on: the source's name for it, and the output's.
    members: Vec<(String, String)>,
    /// Whether the projection itself asks for the column.
    is_projected: bool,
}

impl UnfitProjection {
    /// Adds `_unfit` to the outputs, unless they have it. Returns `None` if the source has no such column.
    pub fn project(source: &TableSchema, outputs: &mut Vec<(Column, Output)>) -> Option<Self> {
        let (input, column) = source.columns.iter().enumerate().next_back().filter(|(_, column)| is_unfit(column))?;
        let member = |(own, output): &(Column, Output)| match output {
            Output::Passed(passed) => Some((source.columns.get(*passed)?.name.clone(), own.name.clone())),
            Output::Computed(_) => None,
        };
        let members = outputs.iter().filter_map(member).collect();
        let is_projected = outputs.iter().any(|(_, output)| output.inputs().contains(&input));
        if !is_projected && outputs.iter().all(|(own, _)| own.name != column.name) {
            outputs.push((column.clone(), Output::Passed(input)));
        }
        Some(Self { input, members, is_projected })
    }

    /// The source's `_unfit` values with only the members that the projection, the filter and the checks may see.
    pub fn filter_members(&self, texts: &ArrayRef) -> ArrayRef {
        let Some(objects) = texts.as_string_opt::<i32>().filter(|objects| objects.null_count() < objects.len()) else {
            return texts.clone();
        };
        Arc::new(StringArray::from_iter(objects.iter().map(|text| self.filter_object(text?))))
    }

    fn filter_object(&self, text: &str) -> Option<String> {
        let Ok(object) = serde_json::from_str::<Map<String, Value>>(text) else {
            // A value that is no JSON object comes from a column of the source that only happens to have this name.
            return self.is_projected.then(|| text.to_owned());
        };
        let renamed = |(old, new): &(String, String)| Some((new.clone(), object.get(old)?.clone()));
        let kept = Map::from_iter(self.members.iter().filter_map(renamed));
        (!kept.is_empty()).then(|| Value::Object(kept).to_string())
    }
}
