//! A read of a table's rows, as sections that can be read apart and in parallel.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future, stream};

use super::{Filter, Merge, Projection, Section, sections, without_deletes};
use crate::error::Result;
use crate::table::{Layout, Tree};

/// Yields every row that matches the filter, and maybe others.
#[derive(Clone)]
pub struct Scan {
    projection: Arc<Projection>,
    sections: Vec<Section>,
}

impl Scan {
    /// `columns` are indexes into the layout's schema.
    pub fn plan(layout: &Arc<Layout>, tree: &Tree, columns: Vec<usize>, filter: Filter) -> Result<Self> {
        let buckets = filter.buckets(layout);
        let mut planned = Vec::new();
        for (bucket, files) in tree.buckets() {
            let elsewhere = buckets.as_ref().is_some_and(|buckets| !buckets.contains(&bucket));
            let candidates = files.iter().filter(|file| {
                !(elsewhere && file.total_buckets == layout.options.buckets) && filter.may_match_keys(layout, file)
            });
            for section in sections(layout, candidates)? {
                let matches = section.files().map(|file| filter.may_match_values(layout, file));
                if matches.collect::<Result<Vec<_>>>()?.contains(&true) {
                    planned.push(section);
                }
            }
        }
        Ok(Self { projection: Projection::new(layout, columns, filter), sections: planned })
    }

    pub fn file_count(&self) -> usize {
        self.sections.iter().flat_map(Section::files).count()
    }

    /// Deals the sections out over at most `parts` scans, and at least one.
    pub fn split(self, parts: usize) -> Vec<Scan> {
        let parts = parts.min(self.sections.len()).max(1);
        let share = |part| self.sections.iter().skip(part).step_by(parts).cloned().collect();
        (0..parts).map(|part| Scan { projection: self.projection.clone(), sections: share(part) }).collect()
    }

    /// The rows, with the columns that were asked for.
    pub fn rows(self) -> BoxStream<'static, Result<RecordBatch>> {
        let first = self.projection.layout.first_value();
        let columns: Vec<usize> = (first..first + self.projection.columns.len()).collect();
        self.keyed_rows().and_then(move |batch| future::ready(batch.project(&columns).map_err(Into::into))).boxed()
    }

    /// The rows as a run's batches, which start with the key.
    pub(in crate::table) fn keyed_rows(self) -> BoxStream<'static, Result<RecordBatch>> {
        let layout = self.projection.layout.clone();
        self.last_changes()
            .and_then(move |batch| future::ready(without_deletes(&layout, batch)))
            .try_filter(|batch| future::ready(batch.num_rows() > 0))
            .boxed()
    }

    /// The same, with the deletes.
    pub(in crate::table) fn last_changes(self) -> BoxStream<'static, Result<RecordBatch>> {
        let Self { projection, sections } = self;
        let merges = stream::iter(sections).map(move |section| Merge::new(&projection, section));
        merges
            .flat_map(|merge| {
                stream::try_unfold(merge, |mut merge| async { Ok(merge.next().await?.map(|batch| (batch, merge))) })
            })
            .boxed()
    }
}
