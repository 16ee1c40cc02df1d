//! Describes a few mismatches as examples for the user, with their keys and the columns that differ.

use std::collections::HashMap;

use super::compare::Comparison;
use super::mismatch::MismatchKind;
use super::reader::{DigestedRows, TableReader};
use crate::changelog::{Datum, value_to_text};
use crate::error::Result;

const MAX_EXAMPLES: usize = 20;

#[derive(Clone)]
pub struct Difference {
    pub kind: MismatchKind,
    /// The key as text, such as `id=7`. If the table has no primary key, this lists all compared columns.
    pub key: String,
    /// The columns that differ. The list is empty if the row has changed since it was compared.
    pub columns: Vec<String>,
}

pub async fn explain(reader: &TableReader<'_>, comparison: &Comparison) -> Result<Vec<Difference>> {
    let _permit = reader.connections.acquire().await?;
    let (mismatches, layout) = (&comparison.confirmed[..comparison.confirmed.len().min(MAX_EXAMPLES)], &reader.layout);
    let (mut source_rows, mut lake_rows) = (HashMap::new(), HashMap::new());
    let pick = |rows: DigestedRows, picked: &mut HashMap<usize, Vec<Datum<'static>>>| {
        for row in 0..rows.kinds.len() {
            if let Ok(nth) = mismatches.binary_search_by(|mismatch| (*mismatch.key).cmp(rows.key(row))) {
                let values = rows.columns.iter().map(|array| Datum::at_nested(array.as_ref(), row).into_owned());
                picked.entry(nth).or_insert_with(|| values.collect());
            }
        }
        Ok(())
    };
    reader.read_source(Some(mismatches), async |rows| pick(rows, &mut source_rows)).await?;
    if let Some((lake, _)) = &comparison.baseline {
        reader.read_lake(&lake.tree, Some(mismatches), async |rows| pick(rows, &mut lake_rows)).await?;
    }
    let keys = if layout.has_key() { reader.key_columns(mismatches)? } else { Vec::new() };
    let part = |column: usize, value: &Datum| {
        let field = &layout.schema.fields[column];
        format!("{}={:.80}", field.name, value_to_text(value, &field.data_type))
    };
    let describe = |nth: usize| {
        let (source, lake) = (source_rows.get(&nth), lake_rows.get(&nth));
        let parts: Vec<String> = match source.or(lake).filter(|_| !layout.has_key()) {
            Some(row) => reader.compared_columns.iter().map(|column| part(*column, &row[*column])).collect(),
            None => layout
                .primary_key
                .iter()
                .zip(&keys)
                .map(|(column, values)| part(*column, &Datum::at(values, nth)))
                .collect(),
        };
        let differs =
            |column: &&usize| source.zip(lake).is_some_and(|(source, lake)| source[**column] != lake[**column]);
        let columns =
            reader.compared_columns.iter().filter(differs).map(|column| layout.schema.fields[*column].name.clone());
        Difference { kind: mismatches[nth].kind, key: parts.join(", "), columns: columns.collect() }
    };
    Ok((0..mismatches.len()).map(describe).collect())
}
