//! Turns files into other files. Nothing here commits, so any result may be thrown away.

use std::sync::Arc;

use super::Compaction;
use crate::error::Result;
use crate::table::format::{DataFile, Entry, Level};
use crate::table::read::{Merge, Projection, Section, sections, without_deletes};
use crate::table::write::RunWriter;
use crate::table::{Layout, Tree};
use crate::units::MIB;

/// A file of this size that overlaps no other is moved, not rewritten, so that a copy's rows are written once.
const WORTH_KEEPING: u64 = 4 * MIB as u64;

fn at_level(file: &DataFile, level: Level) -> Arc<DataFile> {
    Arc::new(DataFile { level, ..file.clone() })
}

impl Compaction {
    /// Returns the entries that put the result in the inputs' place.
    pub async fn run(self, layout: Arc<Layout>, row_group_bytes: usize) -> Result<Vec<Entry>> {
        let projection = Projection::everything(&layout);
        let mut writer = RunWriter::new(&layout, self.bucket, self.output, row_group_bytes);
        let mut entries = Vec::new();
        for section in sections(&layout, &self.inputs)? {
            if let Some(file) = self.movable(&layout, &section) {
                // The files of a level must not span the one that is moved between them.
                writer.end_file().await?;
                if file.level != self.output {
                    entries.extend([Entry::Delete(file.clone()), Entry::Add(at_level(file, self.output))]);
                }
                continue;
            }
            entries.extend(section.files().cloned().map(Entry::Delete));
            let mut merge = Merge::new(&projection, section);
            while let Some(batch) = merge.next().await? {
                writer.write(&if self.drop_deletes { without_deletes(&layout, batch)? } else { batch }).await?;
            }
        }
        entries.extend(writer.finish().await?.into_iter().map(Entry::Add));
        Ok(entries)
    }

    fn movable<'a>(&self, layout: &Layout, section: &'a Section) -> Option<&'a Arc<DataFile>> {
        let file = section.files().next().filter(|_| section.files().count() == 1)?;
        let large = file.size >= WORTH_KEEPING.min(layout.options.target_file_size / 2);
        (large && self.output > Level::ZERO && (!self.drop_deletes || file.deletes == Some(0))).then_some(file)
    }
}

/// One tree of a finished copy and the changes logged during it, without rewriting a file.
pub fn adopt(layout: &Layout, copied: &Tree, logged: &Tree) -> Result<Tree> {
    let mut tree: Tree = logged.files().map(|file| at_level(file, Level::ZERO)).collect();
    for (_, files) in copied.buckets() {
        let one_run = layout.has_key() && sections(layout, files)?.iter().all(|section| section.runs.len() == 1);
        tree.add(
            files.iter().map(|file| at_level(file, if one_run { layout.options.top_level() } else { file.level })),
        );
    }
    Ok(tree)
}
