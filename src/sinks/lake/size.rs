//! How large a table is, as far as its manifests tell.

use super::lake_table::LakeTable;
use crate::connector::TableSize;
use crate::table::compact::run_count;
use crate::table::format::Level;

impl LakeTable {
    pub fn size(&self) -> Option<TableSize> {
        let (layout, tree) = (self.committed.as_ref()?, &self.version.tree);
        let is_masked = layout.options.deletion_vectors && tree.files().all(|file| file.level > Level::ZERO);
        let rows_are_exact = !layout.has_key() || is_masked || tree.buckets().all(|(_, files)| run_count(files) == 1);
        let mut size = TableSize { rows: 0, rows_are_exact, files: 0, bytes: 0, levels: Vec::new() };
        for file in tree.files() {
            let (level, masked) = (file.level.0.max(0) as usize, file.vector.as_ref().and_then(|it| it.masked_rows));
            size.rows += (file.rows - file.deletes.unwrap_or(0) - masked.unwrap_or(0)).max(0) as u64;
            (size.files, size.bytes) = (size.files + 1, size.bytes + file.size);
            size.levels.resize(size.levels.len().max(level + 1), 0);
            size.levels[level] += 1;
        }
        Some(size)
    }
}
