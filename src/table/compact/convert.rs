//! Rewrites all of a table's rows for a schema that readers cannot arrive at by themselves.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, new_null_array};
use arrow::compute::{CastOptions, cast_with_options};
use futures::TryStreamExt;

use super::adopt;
use crate::changelog::{ChangeBatch, Origin, RowKind, repeated};
use crate::error::{Error, Result};
use crate::table::format::Sequence;
use crate::table::read::{Filter, Scan};
use crate::table::write::{Buffer, Earlier};
use crate::table::{Layout, Tree};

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

    pub async fn run(self, tree: Tree, buffer_bytes: usize, row_group_bytes: usize) -> Result<Tree> {
        let mut batches = Scan::plan(&self.from, &tree, self.from.all_columns(), Filter::default())?.rows();
        let (mut converted, mut buffer) = (Tree::default(), Buffer::default());
        let flush = |buffer: Buffer| buffer.flush(self.to.clone(), Earlier::default(), row_group_bytes);
        while let Some(batch) = batches.try_next().await? {
            buffer.push(self.convert(&batch)?, Sequence::COPIED);
            if buffer.memory() > buffer_bytes {
                converted.add(flush(std::mem::take(&mut buffer)).await?);
            }
        }
        converted.add(flush(buffer).await?);
        adopt(&self.to, &converted, &Tree::default())
    }

    fn convert(&self, batch: &RecordBatch) -> Result<ChangeBatch> {
        let (rows, exactly) = (batch.num_rows(), CastOptions { safe: false, ..CastOptions::default() });
        let columns = self.origins.iter().zip(&self.to.schema.fields).map(|(origin, field)| match origin {
            Origin::Value(value) => repeated(value, &field.data_type, rows),
            Origin::Column(name) => match batch.column_by_name(name) {
                Some(column) if column.null_count() == rows => Ok(new_null_array(&field.data_type.arrow(), rows)),
                Some(column) => Ok(cast_with_options(column, &field.data_type.arrow(), &exactly)?),
                None => Err(Error::internal(format!("{} has no column {name}", self.from.folder.id))),
            },
        });
        let columns = columns.collect::<Result<Vec<ArrayRef>>>()?;
        Ok(ChangeBatch { columns, kinds: vec![RowKind::Insert; rows], absent: Vec::new() })
    }
}
