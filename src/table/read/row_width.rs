//! Estimates how much memory the rows of a scan take, from the footers of some of its files.

use std::cmp::Reverse;
use std::sync::Arc;

use arrow::datatypes::DataType;
use futures::future::join_all;
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::file::metadata::ColumnChunkMetaData;

use super::file::StoredFile;
use crate::table::Layout;
use crate::table::format::DataFile;
use crate::table::large_values::{self, SizeHistograms};

const MAX_SAMPLED_FILES: usize = 16;
/// What a value of variable length takes besides its contents.
const OFFSET_BYTES: usize = 4;

/// Some rows that have about the same size.
struct SimilarRows {
    bytes_per_row: usize,
    total_bytes: usize,
}

/// The size of `columns` in the widest rows of `files`, after leaving out the very widest, up to `outlier_bytes`.
pub async fn estimate(
    layout: &Layout,
    columns: &[usize],
    mut files: Vec<&Arc<DataFile>>,
    outlier_bytes: usize,
) -> usize {
    let fixed_width = |column: &usize| match layout.arrow_field(*column).data_type() {
        DataType::Boolean => Some(1),
        other => other.primitive_width(),
    };
    let fixed_bytes: usize = columns.iter().map(|column| fixed_width(column).unwrap_or(OFFSET_BYTES)).sum();
    let variable = Vec::from_iter(columns.iter().copied().filter(|column| fixed_width(column).is_none()));
    files.retain(|file| !variable.is_empty() && file.name.ends_with(".parquet"));
    files.sort_by_key(|file| Reverse(file.size / file.rows.max(1) as u64));
    files.truncate(MAX_SAMPLED_FILES);
    let sampled = join_all(files.into_iter().map(|file| sample(layout, &variable, file))).await;
    fixed_bytes + widest_without_outliers(sampled.into_iter().flatten().flatten().collect(), outlier_bytes)
}

fn widest_without_outliers(mut groups: Vec<SimilarRows>, outlier_bytes: usize) -> usize {
    groups.sort_by_key(|group| Reverse(group.bytes_per_row));
    let mut total_bytes = 0;
    let widest = groups.iter().find(|group| {
        total_bytes += group.total_bytes;
        total_bytes > outlier_bytes
    });
    // If all rows count as outliers, the sample says only how wide the narrowest of them are.
    widest.or(groups.last()).map_or(0, |group| group.bytes_per_row)
}

/// Returns `None` if the file cannot be read. The scan reports that, if it needs the file.
async fn sample(layout: &Layout, columns: &[usize], data_file: &DataFile) -> Option<Vec<SimilarRows>> {
    let stored = layout.schema_of(data_file).ok()?;
    let is_wanted = |id: i32| columns.iter().any(|column| layout.schema.fields[*column].id == id);
    let names = Vec::from_iter(stored.fields.iter().filter(|field| is_wanted(field.id)).map(|field| &field.name));
    let mut file =
        StoredFile { folder: layout.folder_of(data_file).ok()?, name: data_file.name.clone(), size: data_file.size };
    let metadata = file.get_metadata(None).await.ok()?;
    let groups = metadata.row_groups().iter().map(|group| {
        let chunks = group.columns().iter();
        let wanted =
            chunks.filter(|chunk| chunk.column_path().parts().first().is_some_and(|name| names.contains(&name)));
        let total_bytes: usize = wanted.map(decoded_bytes).sum();
        SimilarRows { bytes_per_row: total_bytes / group.num_rows().max(1) as usize, total_bytes }
    });
    let mut footer = metadata.file_metadata().key_value_metadata().into_iter().flatten();
    let histograms: SizeHistograms = footer
        .find(|entry| entry.key == large_values::FOOTER_KEY)
        .and_then(|entry| serde_json::from_str(entry.value.as_ref()?).ok())
        .unwrap_or_default();
    let large = names.iter().filter_map(|name| histograms.get(*name)).flatten();
    let large = large.map(|(&bytes_per_row, &total_bytes)| SimilarRows { bytes_per_row, total_bytes });
    Some(groups.chain(large).collect())
}

/// About how much memory the values of a column chunk take once they are decoded.
pub fn decoded_bytes(chunk: &ColumnChunkMetaData) -> usize {
    chunk.unencoded_byte_array_data_bytes().unwrap_or(0).max(chunk.uncompressed_size()).max(0) as usize
}
