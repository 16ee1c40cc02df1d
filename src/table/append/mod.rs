//! Tables without a key. Files hold rows in any order, duplicates included, and deletion vectors mask deleted ones.
//!
//! Inserts and deletes of equal rows commute, so a flush only sorts them into data files and *retractions*: files of
//! rows to delete, which no snapshot ever names. Before a commit, [`retract`] has each of these mask one equal row.

mod compact;
mod retract;

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
pub use compact::compact;
pub use retract::retract;

use super::Layout;
use super::format::{Bucket, DataFile, Level};
use super::write::RunWriter;
use crate::changelog::{ChangeBatch, RowKind};
use crate::error::Result;

/// Paimon keeps the files of a table without buckets here.
const BUCKET: Bucket = Bucket(0);

pub fn is_retraction(file: &DataFile) -> bool {
    file.deletes == Some(file.rows)
}

pub(super) async fn flush(
    layout: &Arc<Layout>,
    batches: &[ChangeBatch],
    row_group_bytes: usize,
) -> Result<Vec<Arc<DataFile>>> {
    let schema = layout.run_schema(&layout.all_columns());
    let mut files = Vec::new();
    for deletes in [false, true] {
        let mut writer = RunWriter::new(layout, BUCKET, Level::ZERO, row_group_bytes);
        for batch in batches {
            let wanted: BooleanArray =
                batch.kinds.iter().map(|kind| Some((*kind == RowKind::Delete) == deletes)).collect();
            let rows = RecordBatch::try_new(schema.clone(), batch.columns.clone())?;
            writer.write(&filter_record_batch(&rows, &wanted)?).await?;
        }
        for file in writer.finish().await? {
            files.push(Arc::new(DataFile { deletes: Some(if deletes { file.rows } else { 0 }), ..(*file).clone() }));
        }
    }
    Ok(files)
}
