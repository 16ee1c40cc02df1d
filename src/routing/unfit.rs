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

pub struct Unfit {
    /// Its place among the source's columns.
    pub input: usize,
    /// For each output that is a column of the source: its name there, and its own.
    members: Vec<(String, String)>,
    /// Whether the projection itself asks for the column.
    is_projected: bool,
}

impl Unfit {
    /// `None` if the source has no such column. Otherwise the outputs gain it, unless they have it.
    pub fn project(source: &TableSchema, outputs: &mut Vec<(Column, Output)>) -> Option<Self> {
        let (input, column) = source.columns.iter().enumerate().next_back().filter(|(_, it)| is_unfit(it))?;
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

    /// What the projection, the filter and the checks get to see of the source's column.
    pub fn screened(&self, texts: &ArrayRef) -> ArrayRef {
        let Some(objects) = texts.as_string_opt::<i32>().filter(|it| it.null_count() < it.len()) else {
            return texts.clone();
        };
        Arc::new(StringArray::from_iter(objects.iter().map(|text| self.screened_value(text?))))
    }

    fn screened_value(&self, text: &str) -> Option<String> {
        let Ok(object) = serde_json::from_str::<Map<String, Value>>(text) else {
            // Then it is the source's own column, which only happens to have this name.
            return self.is_projected.then(|| text.to_owned());
        };
        let renamed = |(old, new): &(String, String)| Some((new.clone(), object.get(old)?.clone()));
        let kept = Map::from_iter(self.members.iter().filter_map(renamed));
        (!kept.is_empty()).then(|| Value::Object(kept).to_string())
    }
}
