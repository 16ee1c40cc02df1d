//! Stores the rows of child tables in the pipeline's state, so that they survive a restart. A child table is one that a
//! foreign key's action, such as `ON DELETE CASCADE`, can change. The source does not log such a *cascade* row by row,
//! so the sink needs these rows to derive its changes.
//!
//! Each checkpoint lists the files of each table. A file is a series of Zstandard frames with checksums, whose content
//! is a series of added and removed rows. A checkpoint adds one file with the changes. Once most stored rows are
//! outdated, a checkpoint replaces all files instead.

use std::collections::BTreeSet;
use std::io::Write;

use super::encoding::{decode, put_length_prefixed, take_length_prefixed};
use super::rows::{ChildRows, Edit, EncodedRow};
use crate::connector::SinkContext;
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::sinks::stream::StreamTable;
use crate::storage::{Folder, escape_name};

const ADDED: u8 = b'+';
const REMOVED: u8 = b'-';
/// When a table has this many files, all except the first are merged into one.
const MAX_FILES: usize = 32;

pub struct ChildRowStore {
    folder: Folder,
    /// The files that the next checkpoint does not name.
    obsolete: Vec<String>,
    env: Environment,
}

impl ChildRowStore {
    pub fn new(context: &SinkContext) -> Self {
        let folder = context.warehouse.child("_inlet").child(&escape_name(context.pipeline)).child("child-rows");
        Self { folder, obsolete: Vec::new(), env: context.env.clone() }
    }

    /// Loads a table's rows. Returns `None` if the table has no files, or if a file is missing or damaged. The next
    /// cascade then causes the whole table to be sent again.
    pub async fn load(&self, table: &StreamTable) -> Result<Option<ChildRows>> {
        let Some(files) = &table.child_files else { return Ok(None) };
        let mut rows = ChildRows::new(table.schema.clone());
        for name in files {
            let file = self.folder.read(name).await?;
            if file.and_then(|file| replay(&file, table.schema.columns.len(), &mut rows)).is_none() {
                tracing::warn!(
                    "{name} in {} is missing or damaged, so a cascade will resend all rows of {}",
                    self.folder,
                    table.id
                );
                return Ok(None);
            }
        }
        rows.edits = Some(Vec::new());
        rows.may_be_incomplete = table.is_copying;
        Ok(Some(rows))
    }

    /// Writes what has changed, and gives the table its new list of files.
    pub async fn save(&mut self, table: &mut StreamTable) -> Result<()> {
        let mut files = table.child_files.take().unwrap_or_default();
        let Some(rows) = &mut table.child_rows else {
            self.obsolete.append(&mut files);
            return Ok(());
        };
        // `edits` is `None` if all stored files must be replaced.
        match rows.edits.replace(Vec::new()) {
            Some(edits) if edits.is_empty() => {}
            Some(edits) => {
                let mut content = Vec::new();
                if files.len() >= MAX_FILES {
                    for name in files.split_off(1) {
                        content.extend(
                            self.folder.read(&name).await?.ok_or_else(|| self.folder.missing_file_error(&name))?,
                        );
                        self.obsolete.push(name);
                    }
                }
                content.extend(compress(edits.iter().map(|edit| match edit {
                    Edit::Added(row) => (ADDED, row),
                    Edit::Removed(row) => (REMOVED, row),
                }))?);
                files.push(self.write(content).await?);
                rows.stored_edits += edits.len();
            }
            None => {
                let content = compress(rows.all().map(|row| (ADDED, row)))?;
                self.obsolete.append(&mut files);
                files.push(self.write(content).await?);
                rows.stored_edits = rows.count();
            }
        }
        table.child_files = Some(files);
        Ok(())
    }

    async fn write(&self, content: Vec<u8>) -> Result<String> {
        let name = format!("{}.zst", self.env.uuid().simple());
        self.folder.write(&name, content).await.map(|()| name)
    }

    /// Deletes the obsolete files. Call this after the checkpoint has been stored.
    pub async fn delete_obsolete(&mut self) -> Result<()> {
        while let Some(name) = self.obsolete.pop() {
            self.folder.delete(&name).await?;
        }
        Ok(())
    }

    /// Deletes the files that an earlier run wrote after its last checkpoint, or did not get to delete.
    pub async fn delete_orphans(&mut self, tables: impl Iterator<Item = &StreamTable>) -> Result<()> {
        let named = BTreeSet::from_iter(tables.flat_map(|table| table.child_files.iter().flatten()));
        self.obsolete.extend(self.folder.file_names().await?.into_iter().filter(|name| !named.contains(name)));
        self.delete_obsolete().await
    }
}

fn compress<'a>(edits: impl Iterator<Item = (u8, &'a EncodedRow)>) -> Result<Vec<u8>> {
    let write = || {
        let (mut encoder, mut entry) = (zstd::Encoder::new(Vec::new(), 1)?, Vec::new());
        encoder.include_checksum(true)?;
        for (tag, row) in edits {
            entry.clear();
            put_length_prefixed(tag, row, &mut entry);
            encoder.write_all(&entry)?;
        }
        encoder.finish()
    };
    write().map_err(Error::internal)
}

/// Applies the edits in a file to `rows`. Returns `None` if the file is damaged.
fn replay(file: &[u8], width: usize, rows: &mut ChildRows) -> Option<()> {
    let content = zstd::decode_all(file).ok().filter(|_| !file.is_empty())?;
    let mut input = &content[..];
    while let Some(tag) = input.split_off_first() {
        let row = decode(take_length_prefixed(&mut input)?).ok().filter(|row| row.len() == width)?;
        match *tag {
            ADDED => rows.add(&row),
            _ => drop(rows.remove(&row)?),
        }
        rows.stored_edits += 1;
    }
    Some(())
}
