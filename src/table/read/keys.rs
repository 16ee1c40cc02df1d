//! Builds a filter from the keys in newly written data files. A search for the earlier versions of those rows uses the
//! filter to skip the parts of the older files that cannot hold these keys.

use std::sync::Arc;

use futures::TryStreamExt;

use super::{Condition, FileReader, Filter, Projection, Pruning};
use crate::changelog::Datum;
use crate::error::Result;
use crate::table::Layout;
use crate::table::format::DataFile;

/// With more keys than this, only their range is used. So many keys would be on nearly every page of the older files
/// anyway.
const MAX_LISTED_KEYS: i64 = 50_000;

/// Conditions on the first key column that all rows of these files meet.
pub async fn filter_on_keys_of(layout: &Arc<Layout>, files: Vec<Arc<DataFile>>) -> Result<Filter> {
    let mut values = Vec::new();
    let lists_keys = files.iter().map(|file| file.rows).sum::<i64>() <= MAX_LISTED_KEYS;
    if lists_keys {
        let keys = Arc::new(Projection::new(layout, Vec::new(), Filter::default()));
        let mut run_batches = FileReader::read_run(&keys, files, Pruning::ByKey);
        while let Some(run_batch) = run_batches.try_next().await? {
            values.extend(
                (0..run_batch.batch.num_rows()).map(|row| Datum::at(run_batch.batch.column(0), row).into_owned()),
            );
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
    Ok(Filter(conditions.into_iter().map(|condition| (layout.trimmed_key[0], condition)).collect()))
}
