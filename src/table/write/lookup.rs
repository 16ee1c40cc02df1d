//! Finds the stored rows that have some of a buffer's keys.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::row::{RowConverter, Rows};
use futures::TryStreamExt;

use crate::changelog::{Datum, RowKind};
use crate::error::Result;
use crate::table::engine::Place;
use crate::table::format::Bucket;
use crate::table::layout::sort_order;
use crate::table::read::{Condition, Filter, Scan, kinds};
use crate::table::{Layout, Tree};

/// Of more keys than this, only the range is used to skip files and pages.
const MOST_VALUES: usize = 100_000;

/// The primary keys of a buffer's batches, as bytes.
pub struct Identities {
    layout: Arc<Layout>,
    encoder: RowConverter,
    columns: Vec<Vec<ArrayRef>>,
    rows: Vec<Rows>,
}

#[derive(Default)]
pub struct Found {
    /// They hold the columns that were asked for.
    pub batches: Vec<(Bucket, RecordBatch)>,
    pub places: HashMap<Box<[u8]>, Place>,
}

impl Identities {
    pub fn new<'a>(layout: &Arc<Layout>, batches: impl Iterator<Item = &'a [ArrayRef]>) -> Result<Self> {
        let encoder = sort_order(layout.identity.iter().map(|column| &layout.schema.fields[*column].data_type))?;
        let columns =
            Vec::from_iter(batches.map(|all| Vec::from_iter(layout.identity.iter().map(|it| all[*it].clone()))));
        let rows = columns.iter().map(|key| encoder.convert_columns(key)).collect::<Result<_, _>>()?;
        Ok(Self { layout: layout.clone(), encoder, columns, rows })
    }

    pub fn at(&self, (batch, row): Place) -> &[u8] {
        self.rows[batch].row(row).data()
    }

    /// The rows in `tree` that have the keys at the `wanted` places.
    pub async fn look_up(&self, tree: &Tree, wanted: &[Place], columns: &[usize], with_deleted: bool) -> Result<Found> {
        let (layout, mut found) = (&self.layout, Found::default());
        let conditions = layout.identity.iter().enumerate().flat_map(|(part, column)| {
            let values = wanted.iter().map(|&(batch, row)| Datum::at(&self.columns[batch][part], row));
            Condition::covering(values, MOST_VALUES).into_iter().map(|condition| (*column, condition))
        });
        let read = [&layout.identity, columns].concat();
        let mut candidates = Scan::plan(layout, tree, read, Filter(conditions.collect()))?.located();
        let wanted: HashSet<&[u8]> = wanted.iter().map(|place| self.at(*place)).collect();
        let (first, others) = (layout.first_value(), layout.first_value() + layout.identity.len());
        while let Some((bucket, batch)) = candidates.try_next().await? {
            let keys = self.encoder.convert_columns(&batch.columns()[first..others])?;
            let counts = kinds(layout, &batch).iter().map(|kind| with_deleted || !RowKind::retracts(*kind));
            let hits: BooleanArray =
                keys.iter().zip(counts).map(|(key, counts)| counts && wanted.contains(key.data())).collect();
            if hits.true_count() > 0 {
                let places = hits.values().set_indices().enumerate();
                found.places.extend(places.map(|(nth, row)| (keys.row(row).data().into(), (found.batches.len(), nth))));
                let asked = batch.project(&Vec::from_iter(others..others + columns.len()))?;
                found.batches.push((bucket, filter_record_batch(&asked, &hits)?));
            }
        }
        Ok(found)
    }
}
