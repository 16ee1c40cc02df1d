//! Rewrites all of a table's rows for a schema that readers cannot arrive at by themselves.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, new_null_array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::Int8Type;
use futures::TryStreamExt;
use futures::stream::BoxStream;

use super::adopt;
use crate::changelog::{ChangeBatch, DataType, Origin, RowKind, repeated, texts_of};
use crate::error::{Error, Result};
use crate::table::format::Sequence;
use crate::table::read::{Filter, Scan};
use crate::table::write::{Buffer, Earlier};
use crate::table::{Layout, Tree};

#[derive(Clone, Copy)]
pub struct Sizes {
    pub buffer_bytes: usize,
    pub row_group_bytes: usize,
}

pub struct Conversion {
    pub from: Arc<Layout>,
    /// May have another key, or none.
    pub to: Arc<Layout>,
    /// One for each column of `to`.
    pub origins: Vec<Origin>,
}

impl Conversion {
    /// Readers find a column by its id, widen a few types, and show NULL where a file lacks the column. Keys are
    /// hashed, and stored under their names, so they have to stay as they are.
    pub fn is_needed(&self) -> bool {
        let key = |layout: &Layout| Vec::from_iter(layout.key.iter().map(|&it| layout.schema.fields[it].clone()));
        let lacks_values = |(origin, id): (&Origin, i32)| match origin {
            Origin::Column(name) => self.from.schema.field(name).is_none_or(|field| field.id != id),
            Origin::Value(value) => !value.is_null(),
        };
        key(&self.from) != key(&self.to)
            || self.origins.iter().zip(self.to.schema.fields.iter().map(|field| field.id)).any(lacks_values)
    }

    pub async fn run(self, tree: Tree, sizes: Sizes) -> Result<Tree> {
        let rows = self.scan(&tree)?.keyed_rows();
        adopt(&self.to, &self.write(rows, Sequence::COPIED, sizes).await?, &Tree::default())
    }

    /// For a copy in progress, which must have a key. Its logged changes keep their deletes, and stay above the rest.
    pub async fn run_staged(self, copied: Tree, logged: Tree, sizes: Sizes) -> Result<[Tree; 2]> {
        Ok([
            self.write(self.scan(&copied)?.last_changes(), Sequence::COPIED, sizes).await?,
            self.write(self.scan(&logged)?.last_changes(), Sequence::FIRST_LOGGED, sizes).await?,
        ])
    }

    fn scan(&self, tree: &Tree) -> Result<Scan> {
        Scan::plan(&self.from, tree, self.from.all_columns(), Filter::default())
    }

    /// No key comes twice, so the rows need no order among themselves.
    async fn write(
        &self,
        mut batches: BoxStream<'_, Result<RecordBatch>>,
        start: Sequence,
        sizes: Sizes,
    ) -> Result<Tree> {
        let (mut converted, mut buffer) = (Tree::default(), Buffer::default());
        let flush = |buffer: Buffer| buffer.flush(self.to.clone(), Earlier::default(), sizes.row_group_bytes);
        while let Some(batch) = batches.try_next().await? {
            buffer.push(self.convert(&batch)?, start);
            if buffer.memory() > sizes.buffer_bytes {
                converted.add(flush(std::mem::take(&mut buffer)).await?);
            }
        }
        converted.add(flush(buffer).await?);
        Ok(converted)
    }

    fn convert(&self, batch: &RecordBatch) -> Result<ChangeBatch> {
        let (rows, exactly) = (batch.num_rows(), CastOptions { safe: false, ..CastOptions::default() });
        let (system, values) = batch.columns().split_at(self.from.first_value());
        let stored = |name: &str| values.iter().zip(&self.from.schema.fields).find(|(_, field)| field.name == name);
        let columns = self.origins.iter().zip(&self.to.schema.fields).map(|(origin, field)| match origin {
            Origin::Value(value) => repeated(value, &field.data_type, rows),
            Origin::Column(name) => match stored(name) {
                Some((column, _)) if column.null_count() == rows => Ok(new_null_array(&field.data_type.arrow(), rows)),
                Some((column, old)) if field.data_type == DataType::String && old.data_type != DataType::String => {
                    Ok(texts_of(column, &old.data_type))
                }
                Some((column, _)) => Ok(cast_with_options(column, &field.data_type.arrow(), &exactly)?),
                None => Err(Error::internal(format!("{} has no column {name}", self.from.folder.id))),
            },
        });
        let kind = |stored: &i8| if RowKind::retracts(*stored) { RowKind::Delete } else { RowKind::Insert };
        let kinds = match system.last() {
            Some(kinds) => kinds.as_primitive::<Int8Type>().values().iter().map(kind).collect(),
            None => vec![RowKind::Insert; rows],
        };
        Ok(ChangeBatch { columns: columns.collect::<Result<Vec<ArrayRef>>>()?, kinds, absent: Vec::new() })
    }
}
