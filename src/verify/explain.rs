//! Names the keys and the columns of a few differences.

use std::collections::HashMap;

use super::compare::Found;
use super::judge::Fault;
use super::subject::{Digested, Subject};
use crate::changelog::{Datum, text_of};
use crate::error::{Error, Result};

const MOST_EXAMPLES: usize = 20;

#[derive(Clone)]
pub struct Difference {
    pub fault: Fault,
    /// As `id=7`. Without a primary key, all columns.
    pub key: String,
    /// Empty if the row has changed since it was compared.
    pub columns: Vec<String>,
}

pub async fn explain(subject: &Subject<'_>, found: &Found) -> Result<Vec<Difference>> {
    let _reader = subject.readers.acquire().await.map_err(Error::internal)?;
    let (suspects, layout) = (&found.confirmed[..found.confirmed.len().min(MOST_EXAMPLES)], &subject.layout);
    let (mut of_source, mut of_lake) = (HashMap::new(), HashMap::new());
    let pick = |rows: Digested, picked: &mut HashMap<usize, Vec<Datum<'static>>>| {
        for row in 0..rows.kinds.len() {
            if let Ok(nth) = suspects.binary_search_by(|suspect| (*suspect.key).cmp(rows.key(row))) {
                let values = rows.columns.iter().map(|it| Datum::with_elements(it.as_ref(), row).into_owned());
                picked.entry(nth).or_insert_with(|| values.collect());
            }
        }
        Ok(())
    };
    subject.read_source(Some(suspects), async |rows| pick(rows, &mut of_source)).await?;
    if let Some((lake, _)) = &found.blamed {
        subject.read_lake(&lake.tree, Some(suspects), async |rows| pick(rows, &mut of_lake)).await?;
    }
    let keys = if layout.has_key() { subject.key_columns(suspects)? } else { Vec::new() };
    let part = |column: usize, value: &Datum| {
        let field = &layout.schema.fields[column];
        format!("{}={:.80}", field.name, text_of(value, &field.data_type))
    };
    let describe = |nth: usize| {
        let (source, lake) = (of_source.get(&nth), of_lake.get(&nth));
        let parts: Vec<String> = match source.or(lake).filter(|_| !layout.has_key()) {
            Some(row) => subject.compared.iter().map(|column| part(*column, &row[*column])).collect(),
            None => {
                layout.primary_key.iter().zip(&keys).map(|(column, it)| part(*column, &Datum::at(it, nth))).collect()
            }
        };
        let differs =
            |column: &&usize| source.zip(lake).is_some_and(|(source, lake)| source[**column] != lake[**column]);
        let columns = subject.compared.iter().filter(differs).map(|it| layout.schema.fields[*it].name.clone());
        Difference { fault: suspects[nth].fault, key: parts.join(", "), columns: columns.collect() }
    };
    Ok((0..suspects.len()).map(describe).collect())
}
