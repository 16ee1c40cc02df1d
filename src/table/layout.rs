//! A table under one schema: all that is needed to write its data files, and to read those of earlier schemas.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType as Arrow, Field as ArrowField, Schema as ArrowSchema, SchemaRef};
use arrow::row::{RowConverter, Rows, SortField};

use super::format::{Bucket, DataFile, Schema, SchemaId, binary_row, bucket_of};
use super::{Options, TableFolder};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::storage::concurrently;

/// In a data file, and in every batch of a sorted run, the columns are: the key, these two, then table columns.
/// A table without a key has only its own.
pub const SEQUENCE_COLUMN: &str = "_SEQUENCE_NUMBER";
pub const KIND_COLUMN: &str = "_VALUE_KIND";

pub type Key<'a> = Vec<Datum<'a>>;

pub struct Layout {
    pub folder: TableFolder,
    pub schema: Arc<Schema>,
    pub options: Options,
    /// Indexes into the schema's fields, in key order.
    pub key: Vec<usize>,
    pub key_types: Vec<DataType>,
    history: BTreeMap<SchemaId, Arc<Schema>>,
    key_order: RowConverter,
}

impl Layout {
    /// `None` if the table has no schema yet.
    pub async fn latest(folder: &TableFolder) -> Result<Option<Arc<Self>>> {
        match folder.latest_schema_id().await? {
            Some(id) => Self::load(folder, id).await.map(Some),
            None => Ok(None),
        }
    }

    pub async fn load(folder: &TableFolder, id: SchemaId) -> Result<Arc<Self>> {
        let earlier = concurrently((0..id.0).map(|id| folder.schema(SchemaId(id))).collect()).await?;
        let history = earlier.into_iter().map(|schema| (schema.id, Arc::new(schema))).collect();
        Self::build(folder, folder.schema(id).await?, history)
    }

    /// The layout of `schema`, which need not be stored yet.
    pub fn after(previous: Option<&Layout>, folder: &TableFolder, schema: Schema) -> Result<Arc<Self>> {
        Self::build(folder, schema, previous.map(|layout| layout.history.clone()).unwrap_or_default())
    }

    fn build(folder: &TableFolder, schema: Schema, mut history: BTreeMap<SchemaId, Arc<Schema>>) -> Result<Arc<Self>> {
        let unsupported = |cause: &str| {
            Error::setup(format!("cannot use the table {}: {cause}", folder.id))
                .help("use Flink or Spark for this table")
        };
        if !schema.partition_keys.is_empty() {
            return Err(unsupported("partitioned tables are not implemented"));
        }
        let options =
            Options::stored(&schema.options, !schema.primary_keys.is_empty()).map_err(|cause| unsupported(&cause))?;
        let position = |name: &String| schema.fields.iter().position(|field| field.name == *name);
        let key: Option<Vec<usize>> = schema.primary_keys.iter().map(position).collect();
        let key = key.ok_or_else(|| unsupported("its key names a column that it lacks"))?;
        let key_types: Vec<_> = key.iter().map(|&index| schema.fields[index].data_type.clone()).collect();
        let key_order = RowConverter::new(key_types.iter().map(|kind| SortField::new(kind.arrow())).collect())?;
        let schema = Arc::new(schema);
        history.insert(schema.id, schema.clone());
        Ok(Arc::new(Self { folder: folder.clone(), schema, options, key, key_types, history, key_order }))
    }

    pub(super) fn schema_of(&self, file: &DataFile) -> Result<&Schema> {
        let unknown = || self.folder.bucket(file.bucket).damaged(&file.name, "its schema is unknown");
        self.history.get(&file.schema_id).map(Arc::as_ref).ok_or_else(unknown)
    }

    pub fn has_key(&self) -> bool {
        !self.key.is_empty()
    }

    pub fn all_columns(&self) -> Vec<usize> {
        (0..self.schema.fields.len()).collect()
    }

    /// Where the table columns start in a run's batch.
    pub(super) fn first_value(&self) -> usize {
        if self.has_key() { self.key.len() + 2 } else { 0 }
    }

    pub fn arrow_field(&self, column: usize) -> ArrowField {
        let field = &self.schema.fields[column];
        ArrowField::new(&field.name, field.data_type.arrow(), !self.key.contains(&column))
    }

    /// The schema of a run's batches that hold the given table columns.
    pub(super) fn run_schema(&self, columns: &[usize]) -> SchemaRef {
        let keys = self
            .key
            .iter()
            .map(|&index| self.arrow_field(index).with_name(format!("_KEY_{}", self.schema.fields[index].name)));
        let system =
            [ArrowField::new(SEQUENCE_COLUMN, Arrow::Int64, false), ArrowField::new(KIND_COLUMN, Arrow::Int8, false)];
        let values = columns.iter().map(|&index| self.arrow_field(index));
        Arc::new(ArrowSchema::new(keys.chain(system).take(self.first_value()).chain(values).collect::<Vec<_>>()))
    }

    /// The key arrays out of one array for each table column.
    pub(super) fn key_of(&self, columns: &[ArrayRef]) -> Vec<ArrayRef> {
        self.key.iter().map(|&index| columns[index].clone()).collect()
    }

    /// Keys as bytes that compare in Paimon's order.
    pub(super) fn sortable(&self, key: &[ArrayRef]) -> Result<Rows> {
        Ok(self.key_order.convert_columns(key)?)
    }

    /// `scratch` saves an allocation for each row.
    pub(super) fn bucket_of<'a>(&self, scratch: &mut Vec<u8>, key_part: impl FnMut(usize) -> Datum<'a>) -> Bucket {
        if self.options.buckets == 1 {
            return Bucket(0);
        }
        binary_row::write(scratch, &self.key_types, key_part);
        bucket_of(scratch, self.options.buckets)
    }

    /// A file's first and last key.
    pub(super) fn key_range<'a>(&self, file: &'a DataFile) -> Result<(Key<'a>, Key<'a>)> {
        let decode = |row: &'a [u8]| -> Option<Key<'a>> {
            self.key_types.iter().enumerate().map(|(index, kind)| binary_row::field(row, index, kind)).collect()
        };
        let range = decode(&file.min_key).zip(decode(&file.max_key));
        range.ok_or_else(|| self.folder.bucket(file.bucket).damaged(&file.name, "its manifest entry has bad keys"))
    }
}
