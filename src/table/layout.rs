//! A table under one schema. A layout has everything needed to write data files, and to read the files of earlier
//! schemas.
//!
//! While a source table is being copied, its rows are *staged*: they are written to files that no snapshot names yet. A
//! [`Tree`] is a set of data files, such as those of one snapshot.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType as Arrow, Field as ArrowField, Schema as ArrowSchema, SchemaRef};
use arrow::row::{RowConverter, Rows, SortField};

use super::engine::{Engine, column_positions};
use super::format::{Bucket, DataFile, Level, ManifestEntry, ManifestFile, Schema, SchemaId, binary_row, hash};
use super::partitioning::Partitioning;
use super::schemas::SchemaHistory;
use super::{ChangelogProducer, Options, TableFolder, Tree, validate};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::storage::Folder;

/// Every batch of a sorted run has these columns: the key, the sequence number, the row kind, and then the table's
/// columns. A data file has the same columns, in any order. A table without a key has only its own columns.
pub const SEQUENCE_COLUMN: &str = "_SEQUENCE_NUMBER";
pub const KIND_COLUMN: &str = "_VALUE_KIND";

pub type Key<'a> = Vec<Datum<'a>>;

/// How rows are assigned to buckets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BucketMode {
    /// The table has this many buckets, and the hash of a row's bucket key selects one.
    Fixed(i32),
    /// A hash index records the bucket of each key.
    Dynamic,
    /// Each flush looks up the bucket in which a key is stored. That bucket may be in another partition.
    CrossPartition,
    /// All rows of a partition are in one bucket. Only a table without a key can be unbucketed.
    Unbucketed,
}

/// A schema with its parsed options, and everything that is derived from them. Every `usize` here is an index into the
/// schema's fields.
pub struct Layout {
    pub folder: TableFolder,
    pub schema: Arc<Schema>,
    pub options: Options,
    pub engine: Engine,
    pub bucket_mode: BucketMode,
    /// The primary key.
    pub primary_key: Vec<usize>,
    /// The primary key without the partition columns. Files are sorted by these columns.
    pub(super) trimmed_key: Vec<usize>,
    pub(super) key_types: Vec<DataType>,
    pub(super) partitioning: Partitioning,
    pub(super) bucket_key: Vec<usize>,
    bucket_key_types: Vec<DataType>,
    pub(super) history: SchemaHistory,
    key_converter: RowConverter,
    /// The layout in which a copy of the source table is staged, or `None` if copies are staged in this layout itself.
    staging: Option<Arc<Layout>>,
}

impl Layout {
    /// The layout of the table's newest schema, or `None` if it has no schema yet.
    pub async fn latest(folder: &TableFolder) -> Result<Option<Arc<Self>>> {
        match folder.schemas.latest_id().await? {
            Some(id) => Self::load(folder, id).await.map(Some),
            None => Ok(None),
        }
    }

    pub async fn load(folder: &TableFolder, id: SchemaId) -> Result<Arc<Self>> {
        let history = folder.schemas.history_before(id).await?;
        Self::build(folder, folder.schemas.get(id).await?, history).map_err(|cause| unsupported_error(folder, &cause))
    }

    /// The layout of `schema`, which need not be stored yet.
    pub fn for_new_schema(previous: Option<&Layout>, folder: &TableFolder, schema: Schema) -> Result<Arc<Self>> {
        let built = Self::build(folder, schema, previous.map(|layout| layout.history.clone()).unwrap_or_default());
        built.and_then(|layout| validate::check_writable(&layout).map(|()| layout)).map_err(|cause| {
            Error::usage(format!("cannot set up the table {}: {cause}", folder.id))
                .help(format!("correct the options; those of one table are written {}:KEY=VALUE", folder.id))
        })
    }

    fn build(folder: &TableFolder, schema: Schema, mut history: SchemaHistory) -> Result<Arc<Self>, String> {
        let options = Options::from_stored(&schema.options)?;
        let primary_key = column_positions(&schema, "primary-key", &schema.primary_keys)?;
        let partition = column_positions(&schema, "partition", &schema.partition_keys)?;
        let trimmed_key = Vec::from_iter(primary_key.iter().copied().filter(|column| !partition.contains(column)));
        let bucket_key =
            Some(column_positions(&schema, "bucket-key", &options.bucket_key)?).filter(|columns| !columns.is_empty());
        let bucket_key = bucket_key.unwrap_or(trimmed_key.clone());
        let types =
            |columns: &[usize]| Vec::from_iter(columns.iter().map(|column| schema.fields[*column].data_type.clone()));
        let (key_types, partition_types, bucket_key_types) =
            (types(&trimmed_key), types(&partition), types(&bucket_key));
        let bucket_mode = match options.buckets {
            count @ 1.. => BucketMode::Fixed(count),
            _ if primary_key.is_empty() => BucketMode::Unbucketed,
            _ if partition.iter().all(|column| primary_key.contains(column)) => BucketMode::Dynamic,
            _ => BucketMode::CrossPartition,
        };
        let schema = Arc::new(schema);
        history.insert(schema.clone());
        let mut layout = Self {
            folder: folder.clone(),
            engine: Engine::new(&schema, &options)?,
            key_converter: sort_key_converter(&key_types).map_err(|error| error.to_string())?,
            staging: None,
            schema,
            options,
            bucket_mode,
            primary_key,
            trimmed_key,
            key_types,
            partitioning: Partitioning { columns: partition, types: partition_types },
            bucket_key,
            bucket_key_types,
            history,
        };
        validate::check_readable(&layout)?;
        if layout.needs_staging_layout() {
            layout.staging = Some(Self::build(folder, layout.staging_schema(), layout.history.clone())?);
        }
        Ok(Arc::new(layout))
    }

    /// Returns the layout in which copied rows, and the changes that arrive during the copy, are staged. That layout
    /// only keeps the last change of each key.
    pub fn staging(self: &Arc<Self>) -> &Arc<Self> {
        self.staging.as_ref().unwrap_or(self)
    }

    /// Fails if another writer has set up the table with a feature that inlet cannot write.
    pub fn check_writable(&self) -> Result<()> {
        validate::check_writable(self).map_err(|cause| unsupported_error(&self.folder, &cause))
    }

    /// This layout's schema and all earlier ones, oldest first.
    pub fn schemas(&self) -> impl Iterator<Item = &Arc<Schema>> {
        self.history.iter()
    }

    pub(super) fn schema_of(&self, file: &DataFile) -> Result<&Schema> {
        let unknown = || self.folder.root.corrupt_file_error(&file.name, "its schema is unknown");
        self.history.get(file.schema_id).ok_or_else(unknown)
    }

    pub fn has_key(&self) -> bool {
        !self.primary_key.is_empty()
    }

    pub fn has_changelog(&self) -> bool {
        self.options.changelog_producer != ChangelogProducer::None
    }

    /// Whether each checkpoint has to be followed by a compaction, because the checkpoint's rows reach readers or the
    /// changelog only through compaction.
    pub fn compacts_at_checkpoints(&self) -> bool {
        self.has_key() && (self.options.needs_lookup() || self.options.full_compaction_commits().is_some())
    }

    /// Whether the merge engine has to retract the old row of an update. Otherwise an aggregate would count the row
    /// twice.
    pub fn retracts_updates(&self) -> bool {
        !self.options.merging.ignores_update_before
            && self.retracted_columns().any(|column| self.engine.accumulates(column))
    }

    /// Whether the merge engine has to retract the old row of a delete. Otherwise the delete would have no effect.
    pub fn retracts_deletes(&self) -> bool {
        !self.engine.removes_on_delete && self.retracted_columns().next().is_some()
    }

    pub fn needs_old_rows(&self) -> bool {
        self.retracts_updates() || self.retracts_deletes()
    }

    /// The columns whose old values are retracted. With `rowkind.field` there are none, since the rows themselves say
    /// what is to be retracted.
    fn retracted_columns(&self) -> impl Iterator<Item = usize> {
        let engine = &self.engine;
        let retracts_old_rows =
            engine.retracts_old_rows() && !engine.ignores_deletes && engine.row_kind_column.is_none();
        (0..if retracts_old_rows { self.schema.fields.len() } else { 0 })
            .filter(|column| engine.retracts_column(*column))
    }

    /// The files of `tree` whose rows have appeared in the changelog.
    pub fn files_in_changelog(&self, tree: &Tree) -> Tree {
        match self.options.changelog_producer {
            ChangelogProducer::FullCompaction => self.read_optimized_files(tree),
            _ => tree.at_or_above_level(self.options.first_level_in_changelog()),
        }
    }

    /// The files of `tree` that can be read without a merge. In a table with a key and no deletion vectors, they hold
    /// the rows as of each bucket's last full compaction.
    pub fn read_optimized_files(&self, tree: &Tree) -> Tree {
        tree.at_or_above_level(match (self.has_key(), self.options.deletion_vectors) {
            (false, _) => Level::ZERO,
            (true, true) => Level(1),
            (true, false) => self.options.top_level(),
        })
    }

    /// Writes a manifest of these entries, unless there are none.
    pub async fn write_manifest(&self, entries: &[ManifestEntry]) -> Result<Option<ManifestFile>> {
        if entries.is_empty() {
            return Ok(None);
        }
        let (name, size) = self.folder.manifests.write("manifest", entries).await?;
        let added = entries.iter().filter_map(ManifestEntry::added).count() as i64;
        let (size, deleted) = (size as i64, entries.len() as i64 - added);
        let partition_stats = self.partitioning.stats(entries);
        Ok(Some(ManifestFile { name, size, added, deleted, schema_id: self.schema.id, partition_stats }))
    }

    pub fn all_columns(&self) -> Vec<usize> {
        (0..self.schema.fields.len()).collect()
    }

    /// The index of the first table column in a batch of a sorted run. The key and the two system columns come before
    /// it.
    pub(super) fn first_value_index(&self) -> usize {
        if self.has_key() { self.trimmed_key.len() + 2 } else { 0 }
    }

    pub fn arrow_field(&self, column: usize) -> ArrowField {
        let field = &self.schema.fields[column];
        ArrowField::new(&field.name, field.data_type.to_arrow(), !self.primary_key.contains(&column))
    }

    /// The Arrow schema of a sorted run's batches, if they hold the given table columns.
    pub(super) fn run_schema(&self, columns: &[usize]) -> SchemaRef {
        let keys = self
            .trimmed_key
            .iter()
            .map(|&index| self.arrow_field(index).with_name(format!("_KEY_{}", self.schema.fields[index].name)));
        let system =
            [ArrowField::new(SEQUENCE_COLUMN, Arrow::Int64, false), ArrowField::new(KIND_COLUMN, Arrow::Int8, false)];
        let values = columns.iter().map(|&index| self.arrow_field(index));
        Arc::new(ArrowSchema::new(keys.chain(system).take(self.first_value_index()).chain(values).collect::<Vec<_>>()))
    }

    /// Encodes the keys in a batch of a sorted run as bytes that compare in Paimon's key order.
    pub(super) fn sortable_keys(&self, columns: &[ArrayRef]) -> Result<Rows> {
        Ok(self.key_converter.convert_columns(&columns[..self.trimmed_key.len()])?)
    }

    /// Computes the hash that selects a row's bucket. `value` returns the row's value for the nth column of the bucket
    /// key. `scratch` is a reusable buffer, which saves an allocation for each row.
    pub(super) fn bucket_hash<'a>(&self, scratch: &mut Vec<u8>, value: impl FnMut(usize) -> Datum<'a>) -> i32 {
        binary_row::write(scratch, &self.bucket_key_types, value);
        hash(scratch)
    }

    /// A file's first and last key.
    pub fn key_range<'a>(&self, file: &'a DataFile) -> Result<(Key<'a>, Key<'a>)> {
        let [first, last] = [&file.min_key, &file.max_key].map(|row| binary_row::fields(row, &self.key_types));
        first
            .zip(last)
            .ok_or_else(|| self.folder.root.corrupt_file_error(&file.name, "its manifest entry has bad keys"))
    }

    pub fn key_types(&self) -> &[DataType] {
        &self.key_types
    }

    /// The values of a bucket's partition columns.
    pub(super) fn partition_values<'a>(&self, bucket: &'a Bucket) -> Result<Vec<Datum<'a>>> {
        self.partitioning.values(bucket).ok_or_else(|| self.bad_partition_error())
    }

    /// The names of the partition folders that contain a file's bucket, outermost first.
    pub fn partition_path(&self, file: &DataFile) -> Result<Vec<String>> {
        self.partition_folders(self.schema_of(file)?, &file.bucket)
    }

    fn partition_folders(&self, schema: &Schema, bucket: &Bucket) -> Result<Vec<String>> {
        let folder = |(index, name): (usize, &String)| {
            let field = schema.field(name)?;
            Some(
                self.options
                    .partition_naming()
                    .folder_name(field, &binary_row::field(&bucket.partition.0, index, &field.data_type)?),
            )
        };
        schema
            .partition_keys
            .iter()
            .enumerate()
            .map(folder)
            .collect::<Option<_>>()
            .ok_or_else(|| self.bad_partition_error())
    }

    fn bad_partition_error(&self) -> Error {
        self.folder.root.corrupt_file_error("manifest", "an entry has a bad partition")
    }

    pub(super) fn bucket_folder(&self, schema: &Schema, bucket: &Bucket) -> Result<Folder> {
        // A copy may be staged without the partitions that its schema has.
        let names =
            if bucket.partition == Default::default() { Vec::new() } else { self.partition_folders(schema, bucket)? };
        Ok(names.iter().fold(self.folder.root.clone(), |folder, name| folder.child(name)).child(&bucket.folder_name()))
    }

    pub fn folder_of(&self, file: &DataFile) -> Result<Folder> {
        self.bucket_folder(self.schema_of(file)?, &file.bucket)
    }
}

pub(super) fn sort_key_converter<'a>(types: impl IntoIterator<Item = &'a DataType>) -> Result<RowConverter> {
    Ok(RowConverter::new(types.into_iter().map(|kind| SortField::new(kind.to_arrow())).collect())?)
}

fn unsupported_error(folder: &TableFolder, cause: &str) -> Error {
    Error::setup(format!("cannot use the table {}: {cause}", folder.id)).help("use Flink or Spark for this table")
}
