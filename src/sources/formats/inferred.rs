//! A table whose columns come from its messages. Columns are only ever added or widened, in the end to text.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::RowChange;
use super::declared::{self, Declared};
use super::object::Object;
use crate::changelog::{BatchBuilder, Change, Column, DataType, Datum, RowKind, TableId, TableSchema};
use crate::error::{Error, Result};
use crate::sources::link::Outlet;

/// Up to here a DOUBLE holds every integer.
const EXACT_IN_DOUBLE: u64 = 1 << 53;

#[derive(Clone, Serialize, Deserialize)]
pub struct SavedColumns {
    pub key: Vec<String>,
    pub columns: IndexMap<String, SavedColumn>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SavedColumn {
    /// `None` while all values have been null. The lake has such a column as text.
    data_type: Option<DataType>,
    has_huge_integers: bool,
}

pub struct InferredTable {
    id: TableId,
    pub saved: SavedColumns,
    /// The last Connect schema, and what it declares of each column.
    declared: (Option<String>, HashMap<usize, Declared>),
    /// The schema that the sink has been sent, with its unsent rows.
    sent: Option<(Arc<TableSchema>, BatchBuilder)>,
    outdated: bool,
}

/// The JSON of each column's value, unless it is null or missing.
type Image<'a> = Vec<Option<&'a str>>;

impl InferredTable {
    pub fn new(id: TableId, saved: SavedColumns) -> Self {
        Self { id, saved, declared: Default::default(), sent: None, outdated: true }
    }

    pub async fn apply(&mut self, change: &RowChange<'_>, outlet: &Outlet) -> Result<()> {
        if change.schema != self.declared.0.as_deref() {
            self.declare(change.schema)?;
        }
        let after = change.after.as_ref().map(|row| self.image(row, change.placeholders)).transpose()?;
        let before = change.before.as_ref().map(|row| self.image(row, change.placeholders)).transpose()?;
        let has = |image: &Image, name: &String| {
            self.saved.columns.get_index_of(name).and_then(|index| member(image, index)).is_some()
        };
        if let Some(row) = after.as_ref().or(before.as_ref())
            && let Some(name) = self.saved.key.iter().find(|name| !has(row, name))
        {
            return Err(Error::data(format!("the row has no value for `{name}`, which is in the key of {}", self.id))
                .help("correct the line, or name the key with --primary-key"));
        }
        let before = before.filter(|old| self.saved.key.iter().all(|name| has(old, name)));
        if std::mem::take(&mut self.outdated) {
            self.send_schema(outlet).await?;
        }

        self.append(before, after, change.placeholders)
    }

    fn append(&mut self, before: Option<Image>, after: Option<Image>, placeholders: &[&str]) -> Result<()> {
        let Some((schema, builder)) = &mut self.sent else { return Err(Error::internal("rows came before a schema")) };
        let value = |image, index| typed(&schema.columns[index], member(image, index), self.declared.1.get(&index));
        let mut key_changed = false;
        if let Some(old) = &before {
            for &index in &schema.key {
                key_changed |= after.as_ref().map(|new| value(new, index)).transpose()? != Some(value(old, index)?);
            }
        }
        if let Some(old) = before.as_ref().filter(|_| key_changed) {
            for index in 0..schema.columns.len() {
                builder.push(index, &if schema.key.contains(&index) { value(old, index)? } else { Datum::Null })?;
            }
            builder.end_row(RowKind::Delete);
        }
        if let Some(new) = &after {
            for index in 0..schema.columns.len() {
                match member(new, index) {
                    Some(json) if placeholders.contains(&json) => builder.push_absent(index, key_changed)?,
                    _ => builder.push(index, &value(new, index)?)?,
                }
            }
            builder.end_row(if before.is_some() && !key_changed { RowKind::Update } else { RowKind::Insert });
        }
        Ok(())
    }

    /// Sorts a row's members into columns, which are added and widened as needed.
    fn image<'a>(&mut self, row: &Object<'a>, placeholders: &[&str]) -> Result<Image<'a>> {
        let mut image = vec![None; self.saved.columns.len()];
        for (nth, (name, json)) in row.0.iter().enumerate() {
            let index = if self.saved.columns.get_index(nth).is_some_and(|(known, _)| known == name) {
                nth
            } else {
                self.column(name)?
            };
            image.resize(self.saved.columns.len(), None);
            image[index] = Some(*json).filter(|json| *json != "null");
            if image[index].is_some() && !placeholders.contains(json) && !self.declared.1.contains_key(&index) {
                let widened = self.saved.columns[index].type_for(json);
                self.retype(index, widened)?;
            }
        }
        Ok(image)
    }

    fn column(&mut self, name: &str) -> Result<usize> {
        if let Some(index) = self.saved.columns.get_index_of(name) {
            return Ok(index);
        }
        if name.is_empty() {
            return Err(Error::data("a column has an empty name"));
        }

        self.saved.columns.insert(name.to_owned(), SavedColumn::default());
        self.outdated = true;
        Ok(self.saved.columns.len() - 1)
    }

    fn retype(&mut self, index: usize, new: DataType) -> Result<()> {
        let Some((name, column)) = self.saved.columns.get_index_mut(index) else { return Ok(()) };
        match &column.data_type {
            Some(old) if *old == new => return Ok(()),
            Some(old) if self.saved.key.contains(name) => {
                return Err(Error::data(format!("the key column {name} is {old}, and this value needs {new}")));
            }
            Some(old) => tracing::info!("{}.{name} widens from {old} to {new}", self.id),
            None => {}
        }
        (column.data_type, self.outdated) = (Some(new), true);
        Ok(())
    }

    fn declare(&mut self, schema: Option<&str>) -> Result<()> {
        self.declared = (schema.map(String::from), HashMap::new());
        for (name, declared) in schema.map(declared::columns).transpose()?.unwrap_or_default() {
            let index = self.column(&name)?;
            match self.saved.columns[index].data_type.clone() {
                Some(old) if declared.lake.widens_to(&old) => {}
                Some(old) if !old.widens_to(&declared.lake) => {
                    return Err(Error::data(format!(
                        "the column {name} was {old}, and is now declared as {}",
                        declared.lake
                    ))
                    .help("load the messages from here on into another warehouse"));
                }
                _ => self.retype(index, declared.lake.clone())?,
            }
            self.declared.1.insert(index, declared);
        }
        Ok(())
    }

    async fn send_schema(&mut self, outlet: &Outlet) -> Result<()> {
        self.send_rows(outlet).await?;
        let column = |(name, it): (&String, &SavedColumn)| Column {
            name: name.clone(),
            data_type: it.data_type.clone().unwrap_or(DataType::String),
        };
        let key = self.saved.key.iter().filter_map(|name| self.saved.columns.get_index_of(name)).collect();
        let schema = Arc::new(TableSchema { columns: self.saved.columns.iter().map(column).collect(), key });
        self.sent = Some((schema.clone(), BatchBuilder::new(&schema)));
        outlet.change(&self.id, Change::Schema(schema)).await
    }

    pub async fn send_rows(&mut self, outlet: &Outlet) -> Result<()> {
        match self.sent.as_mut().map(|(_, builder)| builder.finish()).transpose()?.flatten() {
            Some(batch) => outlet.change(&self.id, Change::Rows(batch)).await,
            None => Ok(()),
        }
    }
}

fn member<'a>(image: &Image<'a>, index: usize) -> Option<&'a str> {
    image.get(index).copied().flatten()
}

fn typed<'a>(column: &Column, json: Option<&'a str>, declared: Option<&Declared>) -> Result<Datum<'a>> {
    let value = json.map_or(Some(Datum::Null), |json| declared::value(json, &column.data_type, declared));
    value.ok_or_else(|| Error::data(format!("the value of {} is not a valid {}", column.name, column.data_type)))
}

impl SavedColumn {
    /// The narrowest type that holds both the column's values so far and this one, exactly.
    fn type_for(&mut self, json: &str) -> DataType {
        use DataType::{BigInt, Boolean, Double, String};
        let own = match json.as_bytes() {
            [b't' | b'f', ..] => Boolean,
            [b'"' | b'{' | b'[', ..] => String,
            _ if let Ok(integer) = json.parse::<i64>() => {
                self.has_huge_integers |= integer.unsigned_abs() > EXACT_IN_DOUBLE;
                BigInt
            }
            _ if json.contains(['.', 'e', 'E']) && json.parse().is_ok_and(f64::is_finite) => Double,
            _ => String,
        };
        match (&self.data_type, own) {
            (None, own) => own,
            (Some(BigInt), Double) | (Some(Double), BigInt) if !self.has_huge_integers => Double,
            (Some(old @ (BigInt | Boolean | Double | String)), own) if *old != own => String,
            // The type was declared by an earlier message, and stays.
            (Some(old), _) => old.clone(),
        }
    }
}
