//! The keys whose stored versions a search wants. They let it skip the parts of older files that cannot hold them.

use std::sync::Arc;

use arrow::array::ArrayRef;
use futures::TryStreamExt;

use super::{Condition, FileReader, Filter, Projection, Pruning};
use crate::changelog::Datum;
use crate::error::Result;
use crate::table::format::{DataFile, fixed_bucket};
use crate::table::{BucketMode, Layout};

/// With more keys than this, only their range is used. So many keys would be on nearly every page of the older files
/// anyway.
pub const MAX_LISTED_KEYS: usize = 50_000;

/// A read for these keys returns every stored version of each of them. It may also return some versions of other keys.
pub struct WantedKeys {
    /// Conditions that all wanted keys meet.
    pub filter: Filter,
    /// The keys in ascending order, or `None` if they are not listed.
    pub listed: Option<Arc<[ListedKey]>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct ListedKey {
    /// The key without its partition columns, as [sortable](Layout::sortable_keys) bytes.
    pub bytes: Box<[u8]>,
    /// The number of the key's bucket, if the table has fixed buckets and the search covers several of them.
    bucket: Option<i32>,
}

impl ListedKey {
    pub fn may_be_in(&self, layout: &Layout, file: &DataFile) -> bool {
        // A key's bucket number holds only for files that were written with the present number of buckets.
        self.bucket.is_none_or(|bucket| bucket == file.bucket.number || file.total_buckets != layout.options.buckets)
    }
}

impl WantedKeys {
    /// The keys of all rows of these files.
    pub async fn of_files(layout: &Arc<Layout>, files: Vec<Arc<DataFile>>) -> Result<Self> {
        let (mut values, mut listed) = (Vec::new(), Vec::new());
        let lists_keys = files.iter().map(|file| file.rows).sum::<i64>() <= MAX_LISTED_KEYS as i64;
        if lists_keys {
            let keys = Arc::new(Projection::new(layout, Vec::new(), Filter::default()));
            let mut run_batches = FileReader::read_run(&keys, files, Pruning::ByKey);
            while let Some(run_batch) = run_batches.try_next().await? {
                let batch = run_batch.batch;
                values.extend((0..batch.num_rows()).map(|row| Datum::at(batch.column(0), row).into_owned()));
                let sortable = layout.sortable_keys(batch.columns())?;
                listed.extend(sortable.iter().map(|key| ListedKey { bytes: key.data().into(), bucket: None }));
            }
        } else {
            for file in &files {
                let (first, last) = layout.key_range(file)?;
                values.extend([first, last].into_iter().filter_map(|key| Some(key.into_iter().next()?.into_owned())));
            }
        }
        // The second argument is the most values to list. With 0, the conditions are the range of the values.
        let conditions = Condition::covering(values.into_iter(), if lists_keys { usize::MAX } else { 0 });
        // `trimmed_key` is the primary key without the partition columns. The files are sorted by it.
        let filter = Filter(conditions.into_iter().map(|condition| (layout.trimmed_key[0], condition)).collect());
        Ok(Self { filter, listed: lists_keys.then(|| in_ascending_order(listed)) })
    }

    /// Lists the keys in `primary_keys`, which has one array for each column of the primary key.
    pub fn list(&mut self, layout: &Layout, primary_keys: &[ArrayRef]) -> Result<()> {
        let arrays_of = |columns: &[usize]| {
            let array_of = |column| layout.primary_key.iter().position(|other| other == column);
            Option::<Vec<_>>::from_iter(columns.iter().map(|column| Some(primary_keys[array_of(column)?].clone())))
        };
        let Some(trimmed_keys) = arrays_of(&layout.trimmed_key) else { return Ok(()) };
        let (bucket_keys, mut scratch) = (arrays_of(&layout.bucket_key), Vec::new());
        let mut bucket_of = |row: usize| match (layout.bucket_mode, &bucket_keys) {
            (BucketMode::Fixed(count), Some(arrays)) => {
                Some(fixed_bucket(layout.bucket_hash(&mut scratch, |part| Datum::at(&arrays[part], row)), count))
            }
            _ => None,
        };
        let sortable = layout.sortable_keys(&trimmed_keys)?;
        let keys = sortable.iter().enumerate();
        let listed = keys.map(|(row, key)| ListedKey { bytes: key.data().into(), bucket: bucket_of(row) });
        self.listed = Some(in_ascending_order(listed.collect()));
        Ok(())
    }
}

fn in_ascending_order(mut keys: Vec<ListedKey>) -> Arc<[ListedKey]> {
    keys.sort_unstable();
    // The same bytes can have two buckets if the bucket key includes a partition column. Such a key is wanted in both.
    keys.dedup_by(|next, kept| {
        let is_repeated = next.bytes == kept.bytes;
        if is_repeated && next.bucket != kept.bucket {
            kept.bucket = None;
        }
        is_repeated
    });
    keys.into()
}
