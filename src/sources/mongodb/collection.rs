//! What is known of one collection, and how its documents become rows.

use bson::{RawBsonRef, RawDocument};
use serde::{Deserialize, Serialize};

use super::time::ClusterTime;
use crate::changelog::{BatchBuilder, Datum, Origin, RowKind, TableSchema};
use crate::error::Result;
use crate::sources::columns::{Cell, Columns, find};
use crate::sources::database::Shape;
use crate::sources::documents::{self, ID, IdKind, malformed};

const DOCUMENT: &str = "document";

#[derive(Clone, Serialize, Deserialize)]
pub struct Collection {
    pub uuid: String,
    /// Its copy holds all changes up to here.
    pub copied_from: ClusterTime,
    pub whole_documents: bool,
    pub columns: Columns,
}

impl Shape for Collection {
    fn schema(&self) -> TableSchema {
        self.columns.schema()
    }

    fn origins(&self, before: &Self) -> Vec<Origin> {
        self.columns.origins(&before.columns)
    }
}

pub fn first_columns(whole_documents: bool) -> Columns {
    let mut columns = Columns { key: vec![ID.into()], ..Columns::default() };
    columns.add(ID);
    if whole_documents {
        columns.add(DOCUMENT);
    }
    columns
}

pub fn id_of(document: &RawDocument) -> Result<RawBsonRef<'_>> {
    document.get(ID).map_err(malformed)?.ok_or_else(|| malformed("it has no _id"))
}

impl Collection {
    /// Returns false, and appends nothing, if the columns have to grow first. Of a delete, only the id is taken.
    pub fn append(&self, document: &RawDocument, kind: RowKind, builder: &mut BatchBuilder) -> Result<bool> {
        let (mut row, mut fits, mut next) =
            (Vec::from_iter(self.columns.columns.values().map(|_| Datum::Null)), true, 0);
        self.each_cell(document, kind, |name, cell| {
            let held = find(&self.columns.columns, next, name).and_then(|(index, column)| {
                Some((index, cell.map_or(Ok(Datum::Null), |cell| column.hold(cell)).ok()?))
            });
            match held {
                Some((index, value)) => (row[index], next) = (value, index + 1),
                None => fits = false,
            }
        })?;
        if fits {
            row.iter().enumerate().try_for_each(|(index, value)| builder.push(index, value))?;
            builder.end_row(kind);
        }
        Ok(fits)
    }

    pub fn grow_for(&mut self, document: &RawDocument, kind: RowKind) -> Result<()> {
        self.columns.plain_ids.get_or_insert(IdKind::of(id_of(document)?));
        let mut cells = Vec::new();
        self.each_cell(document, kind, |name, cell| cells.push((name.to_owned(), cell)))?;
        for (name, cell) in cells {
            let column = self.columns.columns.entry(name).or_default();
            cell.iter().for_each(|cell| column.grow_for(cell));
        }
        Ok(())
    }

    #[inline]
    fn each_cell<'a>(
        &self,
        document: &'a RawDocument,
        kind: RowKind,
        mut take: impl FnMut(&str, Option<Cell<'a>>),
    ) -> Result<()> {
        let id = |id| documents::id_cell(id, self.columns.plain_ids).map(Some);
        if self.whole_documents || kind == RowKind::Delete {
            take(ID, id(id_of(document)?)?);
            if kind != RowKind::Delete {
                take(DOCUMENT, documents::cell(RawBsonRef::Document(document))?);
            }
            return Ok(());
        }
        for field in document {
            let (name, value) = field.map_err(malformed)?;
            match name.as_str() {
                ID => take(ID, id(value)?),
                name => take(&documents::column_name(name), documents::cell(value)?),
            }
        }
        Ok(())
    }
}
