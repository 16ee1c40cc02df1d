//! A child table of a foreign key, with the subset of its stored rows that a replay has requested. A replay
//! applies the queued changes and cascades in memory, as the [parent module](super) describes.

use std::collections::HashMap;
use std::sync::Arc;

use futures::TryStreamExt;

use crate::changelog::{CascadingForeignKey, Collation, Datum};
use crate::error::Result;
use crate::table::read::{Condition, Filter, Scan};
use crate::table::{Layout, Tree};

/// A row, reduced to the values of the [tracked](ChildTable::tracked_columns) columns.
pub type Row = Arc<[Datum<'static>]>;

/// A way to find rows: by their key, or by a foreign key.
pub struct Index {
    columns: Vec<usize>,
    /// The positions of `columns` within a [`Row`].
    pub positions: Vec<usize>,
    collations: Vec<Option<Arc<Collation>>>,
    /// The values that a replay has looked up in this index, keyed by their encoded form.
    requested: HashMap<Vec<u8>, Vec<Datum<'static>>>,
}

impl Index {
    /// Encodes values as bytes. Values that the source database considers equal get the same bytes.
    /// `value_at(n)` must return the value for the index's `n`-th column.
    pub fn encode<'a>(&self, mut value_at: impl FnMut(usize) -> Datum<'a>, bytes: &mut Vec<u8>) {
        bytes.clear();
        for part in 0..self.columns.len() {
            let (start, value) = (bytes.len(), value_at(part));
            match (&value, self.collations.get(part)) {
                (Datum::Null | Datum::List(_), _) => {}
                (Datum::Boolean(value), _) => bytes.push((*value).into()),
                (Datum::Integer(value), _) => bytes.extend(value.to_le_bytes()),
                (Datum::Float(value), _) => bytes.extend(value.0.to_le_bytes()),
                (Datum::Decimal(value), _) => bytes.extend(value.to_le_bytes()),
                (Datum::Text(text), Some(Some(collation))) => collation.append_comparison_key(text, bytes),
                (Datum::Text(text), _) => bytes.extend(text.as_bytes()),
                (Datum::Bytes(value), _) => bytes.extend(value.as_ref()),
            }
            let length = if value.is_null() { u32::MAX } else { (bytes.len() - start) as u32 };
            bytes.extend(length.to_le_bytes());
        }
    }

    pub fn encode_row(&self, row: &[Datum]) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.encode(|part| row[self.positions[part]].clone(), &mut bytes);
        bytes
    }

    /// Returns a filter that skips the files that contain none of the requested values. The filter ignores columns with
    /// a collation, because values that are equal under a collation can be far apart in byte order.
    fn filter(&self) -> Filter {
        let without_collation =
            self.columns.iter().enumerate().filter(|(part, _)| !matches!(self.collations.get(*part), Some(Some(_))));
        let values = |part: usize| self.requested.values().map(|values| values[part].clone()).collect();
        Filter(without_collation.map(|(part, column)| (*column, Condition::one_of(values(part)))).collect())
    }
}

pub struct ChildTable {
    pub layout: Arc<Layout>,
    files: Tree,
    /// The columns that cascades need. A table without a key tracks all columns, because together they identify a row.
    pub tracked_columns: Vec<usize>,
    /// The first index is by the row's key, or by all of its values if the table has no key.
    pub indexes: Vec<Index>,
    /// The stored rows that have been requested. The list is incomplete while `needs_load` is set.
    pub stored_rows: Vec<Row>,
    /// Whether more rows have been requested since the last [`load`](Self::load).
    pub needs_load: bool,
}

impl ChildTable {
    pub fn new(layout: Arc<Layout>, files: Tree) -> Self {
        let identity = if layout.has_key() { layout.primary_key.clone() } else { layout.all_columns() };
        let mut child = Self {
            layout,
            files,
            tracked_columns: Vec::new(),
            indexes: Vec::new(),
            stored_rows: Vec::new(),
            needs_load: false,
        };
        child.add_index(identity, Vec::new());
        child
    }

    pub fn track(&mut self, columns: &[usize]) {
        for column in columns {
            if !self.tracked_columns.contains(column) {
                self.tracked_columns.push(*column);
            }
        }
    }

    /// Returns the positions of these table columns within a [`Row`]. Untracked columns are omitted.
    pub fn positions(&self, columns: &[usize]) -> Vec<usize> {
        columns.iter().filter_map(|column| self.tracked_columns.iter().position(|tracked| tracked == column)).collect()
    }

    /// Returns the position in `indexes` of the index on the columns of this foreign key.
    pub fn index_of(&self, foreign_key: &CascadingForeignKey) -> Option<usize> {
        self.indexes.iter().skip(1).position(|index| index.columns == foreign_key.columns).map(|found| found + 1)
    }

    pub fn ensure_index(&mut self, foreign_key: &CascadingForeignKey) {
        if self.index_of(foreign_key).is_none() {
            self.add_index(foreign_key.columns.clone(), foreign_key.collations.clone());
        }
    }

    fn add_index(&mut self, columns: Vec<usize>, collations: Vec<Option<Arc<Collation>>>) {
        self.track(&columns);
        self.indexes.push(Index {
            positions: self.positions(&columns),
            columns,
            collations,
            requested: HashMap::new(),
        });
    }

    /// Requests the rows that have `values` in the given index, for the next load. Returns the encoded values.
    pub fn request_rows(&mut self, index: usize, values: &[Datum<'static>]) -> Vec<u8> {
        let (index, mut encoded) = (&mut self.indexes[index], Vec::new());
        index.encode(|part| values[part].clone(), &mut encoded);
        if !index.requested.contains_key(&encoded) {
            index.requested.insert(encoded.clone(), values.to_vec());
            self.needs_load = true;
        }
        encoded
    }

    /// Reads the requested rows from the table's files. Returns false if there are more than `max_rows`.
    pub async fn load(&mut self, max_rows: usize) -> Result<bool> {
        let used_indexes = Vec::from_iter(self.indexes.iter().filter(|index| !index.requested.is_empty()));
        let filter = if let [only] = used_indexes[..] { only.filter() } else { Filter::default() };
        let mut batches = Scan::plan(&self.layout, &self.files, self.tracked_columns.clone(), filter)?.rows();
        let (mut stored, mut encoded) = (Vec::new(), Vec::new());
        while let Some(batch) = batches.try_next().await? {
            for row in 0..batch.num_rows() {
                let mut wanted_by = |index: &&Index| {
                    index.encode(|part| Datum::at(batch.column(index.positions[part]), row), &mut encoded);
                    index.requested.contains_key(&encoded)
                };
                if used_indexes.iter().any(&mut wanted_by) {
                    stored.push(batch.columns().iter().map(|column| Datum::at(column, row).into_owned()).collect());
                }
            }
            if stored.len() > max_rows {
                return Ok(false);
            }
        }
        (self.stored_rows, self.needs_load) = (stored, false);
        Ok(true)
    }
}
