//! Joins small files, and rewrites those whose rows are mostly masked.

use std::sync::Arc;

use super::BUCKET;
use crate::error::Result;
use crate::table::format::{DataFile, Entry, Level};
use crate::table::read::{FileReader, Projection};
use crate::table::write::RunWriter;
use crate::table::{Layout, Options, Tree};

/// Returns the entries that put the result in the inputs' place, or none if nothing is worth doing. They hold only
/// while no further row of the inputs is masked.
pub async fn compact(layout: Arc<Layout>, tree: Tree, row_group_bytes: usize) -> Result<Vec<Entry>> {
    let mut writer = RunWriter::new(&layout, BUCKET, Level::ZERO, row_group_bytes);
    let mut entries = Vec::new();
    for file in pick(&layout.options, &tree) {
        if file.live_rows() > 0 {
            let mut reader = FileReader::open(&Projection::everything(&layout), file).await?;
            while let Some(batch) = reader.next().await? {
                writer.write(&batch).await?;
            }
        }
        entries.push(Entry::Delete(file.clone()));
    }
    let compacted = |file: Arc<DataFile>| Entry::Add(Arc::new(DataFile { compacted: true, ..(*file).clone() }));
    entries.extend(writer.finish().await?.into_iter().map(compacted));
    Ok(entries)
}

fn live_size(file: &DataFile) -> u64 {
    (u128::from(file.size) * file.live_rows() as u128 / file.rows.max(1) as u128) as u64
}

/// At most about one target file's worth, since a checkpoint waits for it.
fn pick<'a>(options: &Options, tree: &'a Tree) -> Vec<&'a Arc<DataFile>> {
    let mut files = Vec::from_iter(tree.files().filter(|_| !options.write_only));
    files.sort_by_key(|file| live_size(file));
    // The smallest files, as far as the largest of them is no more than the rest: a row's file then doubles with
    // each rewrite.
    let (mut joined, mut total) = (0, 0);
    for (index, size) in files.iter().map(|file| live_size(file)).enumerate() {
        if size >= options.target_file_size / 4 || total >= options.target_file_size {
            break;
        }
        if size <= total && index + 1 >= options.compaction_trigger {
            joined = index + 1;
        }
        total += size;
    }
    let mut room = options.target_file_size;
    let others = files.split_off(joined).into_iter();
    files.extend(others.filter(|file| file.live_rows() * 2 < file.rows).take_while(|file| {
        let had_room = room > 0;
        room = room.saturating_sub(live_size(file));
        had_room
    }));
    files
}
