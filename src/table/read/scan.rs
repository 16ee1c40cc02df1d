//! A read of a table's rows, as sections that can be read independently and in parallel.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future, stream};

use super::{Filter, Merge, Projection, Section, row_width, sections, to_change_batch, without_deletes};
use crate::changelog::{ChangeBatch, RowKind};
use crate::error::{Error, Result};
use crate::table::format::{Bucket, Level};
use crate::table::{Layout, Tree};

/// Yields every row that matches the filter, and maybe others.
#[derive(Clone)]
pub struct Scan {
    projection: Arc<Projection>,
    /// How many columns were asked for.
    requested_columns: usize,
    sections: Vec<(Bucket, Section)>,
}

impl Scan {
    /// `columns` are indexes into the layout's schema.
    pub fn plan(layout: &Arc<Layout>, tree: &Tree, columns: Vec<usize>, filter: Filter) -> Result<Self> {
        let bucket_numbers = filter.buckets(layout);
        let mut planned = Vec::new();
        for (bucket, files) in tree.buckets() {
            if !filter.may_match_partition(layout, bucket)? {
                continue;
            }
            let is_other_bucket =
                bucket_numbers.as_ref().is_some_and(|bucket_numbers| !bucket_numbers.contains(&bucket.number));
            // The filter's bucket numbers hold only for files that were written with the present number of buckets.
            let candidates = files.iter().filter(|file| {
                !(is_other_bucket && file.total_buckets == layout.options.buckets)
                    && filter.may_match_keys(layout, file)
            });
            // With deletion vectors, the old versions of a key in the levels above 0 are marked as deleted. So each
            // file can be read on its own.
            let needs_no_merge = layout.has_key()
                && layout.options.deletion_vectors
                && files.iter().all(|file| file.level > Level::ZERO);
            for section in if needs_no_merge {
                candidates.map(Section::from_file).collect()
            } else {
                sections(layout, candidates)?
            } {
                let matches =
                    section.files().map(|file| filter.may_match_values(layout, file)).collect::<Result<Vec<_>>>()?;
                if !stats_describe_merged_rows(layout, &section) || matches.contains(&true) {
                    planned.push((bucket.clone(), section));
                }
            }
        }
        Ok(Self {
            requested_columns: columns.len(),
            projection: Arc::new(Projection::new(layout, columns, filter)),
            sections: planned,
        })
    }

    pub fn full(layout: &Arc<Layout>, tree: &Tree) -> Result<Self> {
        Self::plan(layout, tree, layout.all_columns(), Filter::default())
    }

    pub fn file_count(&self) -> usize {
        self.sections.iter().flat_map(|(_, section)| section.files()).count()
    }

    /// Estimates how many bytes the scan's widest rows take, apart from a few that take `outlier_bytes` in all.
    pub async fn estimate_row_bytes(&self, outlier_bytes: usize) -> usize {
        let files = Vec::from_iter(self.sections.iter().flat_map(|(_, section)| section.files()));
        let columns = &self.projection.columns[..self.requested_columns];
        row_width::estimate(&self.projection.layout, columns, files, outlier_bytes).await
    }

    /// Divides the sections among at most `parts` scans, and at least one.
    pub fn split(self, parts: usize) -> Vec<Scan> {
        let parts = parts.min(self.sections.len()).max(1);
        let share = |part| self.sections.iter().skip(part).step_by(parts).cloned().collect();
        (0..parts)
            .map(|part| Scan {
                projection: self.projection.clone(),
                requested_columns: self.requested_columns,
                sections: share(part),
            })
            .collect()
    }

    /// The rows, with the columns that were asked for.
    pub fn rows(self) -> BoxStream<'static, Result<RecordBatch>> {
        let layout = self.projection.layout.clone();
        let columns = Vec::from_iter((layout.first_value_index()..).take(self.requested_columns));
        let live = self.bucket_batches().map(move |batch| Ok(without_deletes(&layout, batch?.1)?.project(&columns)?));
        live.try_filter(|batch| future::ready(batch.num_rows() > 0)).boxed()
    }

    pub fn inserts(self) -> BoxStream<'static, Result<ChangeBatch>> {
        let inserts = |batch: RecordBatch| {
            let kinds = vec![RowKind::Insert; batch.num_rows()];
            ChangeBatch::new(batch.into_parts().1, kinds)
        };
        self.rows().map_ok(inserts).boxed()
    }

    /// The last change of each key, including the deletes that compaction has not dropped yet.
    pub fn last_changes(self) -> BoxStream<'static, Result<ChangeBatch>> {
        let (layout, column_count) = (self.projection.layout.clone(), self.requested_columns);
        self.bucket_batches().map_ok(move |(_, batch)| to_change_batch(&layout, &batch, column_count)).boxed()
    }

    /// Returns the last change of each key. Each batch has the columns of a sorted run, and is paired with its bucket.
    pub(in crate::table) fn bucket_batches(self) -> BoxStream<'static, Result<(Bucket, RecordBatch)>> {
        let Self { projection, sections, .. } = self;
        let read = move |(bucket, section): (Bucket, Section)| {
            let projection = projection.clone();
            async move {
                let (layout, filter) = (&projection.layout, &projection.filter);
                let mut may_match = !stats_describe_merged_rows(layout, &section);
                for file in section.files() {
                    may_match = may_match || filter.may_match_index(layout, file).await?;
                }
                let rows = if may_match { Merge::rows(&projection, section) } else { stream::empty().boxed() };
                Ok::<_, Error>(rows.map_ok(move |batch| (bucket.clone(), batch)))
            }
        };
        stream::iter(sections).then(read).try_flatten().boxed()
    }
}

/// Whether each merged row of the section is stored as it is in one of the files. Only then do the files' statistics
/// say anything about the merged rows.
fn stats_describe_merged_rows(layout: &Layout, section: &Section) -> bool {
    section.runs.len() == 1 || !layout.engine.kind.combines_versions()
}
