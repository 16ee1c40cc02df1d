//! Rewrites all of a table's rows, for a new schema or layout under which readers would misread the old files.

use std::sync::Arc;

use arrow::array::{ArrayRef, new_null_array};
use arrow::compute::{CastOptions, cast_with_options};
use futures::TryStreamExt;

use super::RewriteResources;
use super::rewrite::at_level;
use crate::changelog::{ChangeBatch, ColumnOrigin, DataType, RowKind, constant_array, convert};
use crate::error::{Error, Result};
use crate::table::format::{DataFile, Field, Level, Sequence};
use crate::table::read::{Scan, sections};
use crate::table::write::{FlushContext, FlushInput, WriteBuffer};
use crate::table::{Garbage, Layout, Tree};

pub struct Conversion {
    pub from: Arc<Layout>,
    /// The new layout, which may have another key, or none.
    pub to: Arc<Layout>,
    /// Where each column of `to` gets its values from.
    pub origins: Vec<ColumnOrigin>,
}

/// Whether the primary key, the partition columns and the bucket key have the same names and types in both layouts. The
/// values of these columns are hashed, and are stored under the columns' names. Readers would therefore misread old
/// files after any change to these columns.
pub(super) fn have_same_keys(one: &Layout, other: &Layout) -> bool {
    let fields = |layout: &Layout| {
        let described = |field: &Field| (field.id, field.name.clone(), field.data_type.clone());
        [&layout.primary_key, &layout.partitioning.columns, &layout.bucket_key]
            .map(|columns| Vec::from_iter(columns.iter().map(|column| described(&layout.schema.fields[*column]))))
    };
    fields(one) == fields(other)
}

impl Conversion {
    /// A conversion between two layouts that have the same columns.
    pub fn between(from: &Arc<Layout>, to: &Arc<Layout>) -> Self {
        Self { from: from.clone(), to: to.clone(), origins: ColumnOrigin::by_name(&to.schema.table_schema(), |_| true) }
    }

    /// Whether the files have to be rewritten. By themselves, readers find a column by its id, widen a few types, and
    /// show NULL where a file lacks the column. They cannot handle a change of the keys, of the merge engine's options,
    /// or of the options that say what the levels above 0 hold.
    pub fn is_needed(&self) -> bool {
        let mode = |layout: &Layout| {
            let options = &layout.options;
            (layout.bucket_mode, options.needs_lookup(), options.deletion_vectors, options.first_level_in_changelog())
        };
        let lacks_values = |(origin, id): (&ColumnOrigin, i32)| match origin {
            ColumnOrigin::Column(name) | ColumnOrigin::Numbers(name, _) => {
                self.from.schema.field(name).is_none_or(|field| field.id != id)
            }
            ColumnOrigin::Value(value) => !value.is_null(),
        };
        let stored = |(index, field): (usize, &Field)| {
            Some((self.from.schema.fields.iter().position(|old| old.id == field.id)?, index))
        };
        // The column with the field id 0 may have been dropped, and the files are then still those of an older writer.
        let upgrades_files = self.to.options.upgrades_files
            && !self.from.options.upgrades_files
            && self.from.schemas().any(|schema| schema.has_field_id_zero());
        upgrades_files
            || !have_same_keys(&self.from, &self.to)
            || !self
                .from
                .engine
                .is_read_compatible(&self.to.engine, self.to.schema.fields.iter().enumerate().filter_map(stored))
            || mode(&self.from) != mode(&self.to)
            || self.origins.iter().zip(self.to.schema.fields.iter().map(|field| field.id)).any(lacks_values)
    }

    pub async fn run(self, tree: Tree, input: FlushInput, resources: RewriteResources) -> Result<Tree> {
        combine_staged(&self.to, &self.write(&tree, input, None, &resources).await?, &Tree::default())
    }

    /// Converts the uncommitted ("staged") files of a running copy of a source table, which must have a key. The logged
    /// changes keep their deletes, and still outrank the copied rows.
    pub async fn run_staged(self, copied: Tree, logged: Tree, resources: RewriteResources) -> Result<[Tree; 2]> {
        Ok([
            self.write(&copied, FlushInput::Rewrite, Some(Sequence::COPIED), &resources).await?,
            self.write(&logged, FlushInput::Rewrite, Some(Sequence::FIRST_LOGGED), &resources).await?,
        ])
    }

    /// Writes the converted rows of `tree` to new files. With `staged_at`, rows are numbered from there, and deletes
    /// are kept. Otherwise rows are numbered from 1 in the order in which they are read, and deletes are left out.
    async fn write(
        &self,
        tree: &Tree,
        input: FlushInput,
        staged_at: Option<Sequence>,
        resources: &RewriteResources,
    ) -> Result<Tree> {
        let scan = Scan::full(&self.from, tree)?;
        let mut batches = if staged_at.is_some() { scan.last_changes() } else { scan.inserts() };
        let (mut converted, mut buffer, mut next) = (Tree::default(), WriteBuffer::default(), Sequence(1));
        loop {
            let batch = batches.try_next().await?;
            if let Some(batch) = &batch {
                buffer.push(self.convert(batch)?, staged_at.unwrap_or(next));
                next.0 += batch.rows() as i64;
            }
            if batch.is_none() || buffer.memory() > resources.buffer_bytes {
                let RewriteResources { row_group_bytes, threads, .. } = *resources;
                let context = FlushContext { earlier_files: converted.clone(), input, row_group_bytes, threads };
                let (written, mut garbage) =
                    (std::mem::take(&mut buffer).flush(self.to.clone(), context).await?.files, Garbage::default());
                garbage.add_indexes(&self.to.folder, converted.add_tree(&written).into_iter().map(|index| index.name));
                garbage.delete().await?;
            }
            if batch.is_none() {
                return Ok(converted);
            }
        }
    }

    fn convert(&self, batch: &ChangeBatch) -> Result<ChangeBatch> {
        let (rows, strict_cast) = (batch.rows(), CastOptions { safe: false, ..CastOptions::default() });
        let stored =
            |name: &str| batch.columns.iter().zip(&self.from.schema.fields).find(|(_, field)| field.name == name);
        let columns = self.origins.iter().zip(&self.to.schema.fields).map(|(origin, field)| match origin {
            ColumnOrigin::Value(value) => constant_array(value, &field.data_type, rows),
            ColumnOrigin::Numbers(name, spelling)
                if let Some((column, old)) = stored(name)
                    && old.data_type.is_number()
                    && field.data_type == DataType::String =>
            {
                Ok(spelling.format_array(column, &old.data_type))
            }
            ColumnOrigin::Column(name) | ColumnOrigin::Numbers(name, _) => match stored(name) {
                Some((column, _)) if column.null_count() == rows => {
                    Ok(new_null_array(&field.data_type.to_arrow(), rows))
                }
                // These columns are converted by inlet's own rules, and not by Arrow's. If an option sets a column's
                // type, no source has checked that the values fit that type. Also, Arrow would round a DOUBLE on its
                // way to a DECIMAL, and cannot add a member to a ROW.
                Some((column, old))
                    if field.data_type == DataType::String
                        || old.data_type == DataType::Double
                        || has_members(&old.data_type)
                        || self.to.options.columns.contains_key(&field.name) =>
                {
                    convert(column, &old.data_type, &field.data_type).map_err(|error| {
                        error
                            .with_context(format!("cannot change {}.{name}", self.to.folder.id))
                            .help("choose a type that holds the stored values")
                    })
                }
                Some((column, _)) => Ok(cast_with_options(column, &field.data_type.to_arrow(), &strict_cast)?),
                None => Err(Error::internal(format!("{} has no column {name}", self.from.folder.id))),
            },
        });
        let kind = |kind: &RowKind| if RowKind::is_retraction(*kind as i8) { RowKind::Delete } else { RowKind::Insert };
        let kinds = batch.kinds.iter().map(kind).collect();
        Ok(ChangeBatch::new(columns.collect::<Result<Vec<ArrayRef>>>()?, kinds))
    }
}

fn has_members(data_type: &DataType) -> bool {
    match data_type {
        DataType::Array(element) => has_members(element),
        other => other.is_nested(),
    }
}

/// Combines the files of a finished copy with those of the changes that were logged during it. No file is rewritten.
pub fn combine_staged(layout: &Layout, copied: &Tree, logged: &Tree) -> Result<Tree> {
    let mut tree: Tree = logged.files().map(|file| at_level(file, Level::ZERO)).collect();
    for (_, files) in copied.buckets() {
        let one_run = layout.has_key() && sections(layout, files)?.iter().all(|section| section.runs.len() == 1);
        // If compaction looks up stored rows (see `Options::needs_lookup`), the levels above 0 must not hold a
        // duplicate key or a delete.
        let level = |file: &DataFile| match layout.options.needs_lookup() {
            true if !one_run || files.iter().any(|file| file.delete_rows != Some(0)) => Level::ZERO,
            _ if one_run => layout.options.top_level(),
            _ => file.level,
        };
        tree.add(files.iter().map(|file| at_level(file, level(file))));
    }
    tree.set_hash_indexes(copied.hash_indexes().cloned());
    Ok(tree)
}
