//! The source schema of a collection, and the conversion of its documents to rows.

use bson::{RawBsonRef, RawDocument, RawDocumentBuf, cstr};
use serde::{Deserialize, Serialize};

use super::time::ClusterTime;
use crate::changelog::{BatchBuilder, ColumnOrigin, DataType, Datum, RowKind, TableSchema};
use crate::connector::masks::FieldMask;
use crate::error::{Error, Result};
use crate::sources::columns::{Cell, IdKind, InferredSchema, find_with_hint};
use crate::sources::database::SourceSchema;
use crate::sources::documents::{self, ID_FIELD, invalid_bson_error};

const DOCUMENT_COLUMN: &str = "document";
const ORDINAL_COLUMN: &str = "_id_ordinal";

#[derive(Clone, Serialize, Deserialize)]
pub struct Collection {
    pub uuid: String,
    /// The collection's copy holds all changes up to this time.
    pub copied_from: ClusterTime,
    pub whole_documents: bool,
    pub columns: InferredSchema,
    /// `None` until two shards have had a document with the same `_id`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ordinals: Option<Ordinals>,
}

/// Describes the second key column, which numbers the documents that share an `_id`, starting from 0.
#[derive(Clone, Serialize, Deserialize)]
pub struct Ordinals {
    column: String,
    /// The largest number of documents that have shared one `_id`.
    count: usize,
}

pub enum AppendOutcome {
    Appended,
    /// Columns have to be added or widened first.
    NeedsColumns,
    /// The document is not valid BSON.
    Invalid(Error),
}

impl SourceSchema for Collection {
    fn schema(&self) -> TableSchema {
        self.columns.table_schema()
    }

    fn column_origins(&self, before: &Self) -> Vec<ColumnOrigin> {
        let mut origins = self.columns.origins(&before.columns);
        if let (Some(ordinals), None) = (&self.ordinals, &before.ordinals)
            && let Some(index) = self.columns.columns.get_index_of(&ordinals.column)
        {
            origins[index] = ColumnOrigin::Value(Datum::Integer(0));
        }
        origins
    }
}

pub fn initial_columns(whole_documents: bool) -> InferredSchema {
    let mut columns = InferredSchema { key: vec![ID_FIELD.into()], ..InferredSchema::default() };
    columns.add(ID_FIELD);
    if whole_documents {
        columns.add(DOCUMENT_COLUMN);
    }
    columns
}

pub fn id_of(document: &RawDocument) -> Result<RawBsonRef<'_>> {
    document.get(ID_FIELD).map_err(invalid_bson_error)?.ok_or_else(|| invalid_bson_error("it has no _id"))
}

/// Returns `{_id: …}` in a normalized form, so that ids which are the same key in the lake have the same bytes.
pub fn lake_key(document: &RawDocument) -> Result<RawDocumentBuf> {
    let id = match id_of(document)? {
        RawBsonRef::Int32(number) => RawBsonRef::Int64(number.into()),
        id @ RawBsonRef::Double(number) if documents::id_kind(id) == IdKind::Integer => {
            RawBsonRef::Int64(number as i64)
        }
        id => id,
    };
    let mut key = RawDocumentBuf::new();
    key.append(cstr!("_id"), id);
    Ok(key)
}

impl Collection {
    /// The most rows that one `_id` can have in the lake.
    pub fn rows_per_id(&self) -> usize {
        self.ordinals.as_ref().map_or(1, |ordinals| ordinals.count)
    }

    /// Appends a document as a row. Appends nothing unless it returns `Appended`.
    /// For a delete, only the id is used. `ordinal` is the document's index among the documents with the same id.
    pub fn try_append(
        &self,
        document: &RawDocument,
        ordinal: usize,
        kind: RowKind,
        hidden_fields: Option<&FieldMask>,
        builder: &mut BatchBuilder,
    ) -> Result<AppendOutcome> {
        let (mut row, mut fits, mut next) =
            (Vec::from_iter(self.columns.columns.values().map(|_| Datum::Null)), ordinal < self.rows_per_id(), 0);
        let decoded = self.for_each_cell(document, ordinal, kind, |name, cell| {
            let held = find_with_hint(&self.columns.columns, next, name).and_then(|(index, column)| {
                Some((index, cell.map_or(Ok(Datum::Null), |cell| column.try_convert(cell)).ok()?))
            });
            match held {
                Some((index, value)) => (row[index], next) = (value, index + 1),
                None => fits = false,
            }
        });
        if let Err(error) = decoded {
            return Ok(AppendOutcome::Invalid(error));
        } else if !fits {
            return Ok(AppendOutcome::NeedsColumns);
        }
        if let Some(mask) = hidden_fields {
            let mut values = self.columns.columns.keys().zip(&mut row);
            values.try_for_each(|(name, value)| mask.mask_value(name, value, &mut |_| {}))?;
        }
        row.iter().enumerate().try_for_each(|(index, value)| builder.push(index, value))?;
        builder.end_row(kind);
        Ok(AppendOutcome::Appended)
    }

    /// Adds and widens columns so that [`Self::try_append`] accepts the document. An invalid document is left for
    /// that method to report.
    pub fn widen_for(&mut self, document: &RawDocument, ordinal: usize, kind: RowKind) {
        let Ok(id) = id_of(document) else { return };
        if ordinal >= self.rows_per_id() {
            let column = self.ordinals.take().map_or_else(|| self.add_ordinal_to_key(), |ordinals| ordinals.column);
            self.ordinals = Some(Ordinals { column, count: ordinal + 1 });
        }
        self.columns.plain_ids.get_or_insert(documents::id_kind(id));
        let mut cells = Vec::new();
        if self.for_each_cell(document, ordinal, kind, |name, cell| cells.push((name.to_owned(), cell))).is_err() {
            return;
        }
        for (name, cell) in cells {
            let column = self.columns.columns.entry(name).or_default();
            cell.iter().for_each(|cell| column.widen_for_cell(cell));
        }
    }

    /// Adds the ordinal column to the key and returns its name. The name is chosen so that no other column's name
    /// starts with it.
    fn add_ordinal_to_key(&mut self) -> String {
        let mut name = ORDINAL_COLUMN.to_owned();
        while self.columns.columns.keys().any(|other| other.starts_with(&name)) {
            name.push('_');
        }
        self.columns.key.push(name.clone());
        name
    }

    #[inline]
    fn for_each_cell<'a>(
        &self,
        document: &'a RawDocument,
        ordinal: usize,
        kind: RowKind,
        mut visit: impl FnMut(&str, Option<Cell<'a>>),
    ) -> Result<()> {
        let id = |id| documents::id_cell(id, self.columns.plain_ids).map(Some);
        let ordinals = self.ordinals.as_ref().map(|ordinals| ordinals.column.as_str());
        if let Some(column) = ordinals {
            visit(column, Some(Cell::new(Datum::Integer(ordinal as i64), &DataType::BigInt)));
        }
        if self.whole_documents || kind == RowKind::Delete {
            visit(ID_FIELD, id(id_of(document)?)?);
            if kind != RowKind::Delete {
                visit(DOCUMENT_COLUMN, documents::field_cell(RawBsonRef::Document(document))?);
            }
            return Ok(());
        }
        documents::for_each_field(document, |name, value| {
            if name == ID_FIELD {
                visit(ID_FIELD, id(value)?);
                return Ok(());
            }
            // A field that is named like the ordinal column gets an extra underscore. So does a field that would
            // collide with a field renamed in this way.
            let column = match ordinals.and_then(|column| name.strip_prefix(column)).is_some_and(only_underscores) {
                true => format!("{name}_").into(),
                false => documents::column_name(name),
            };
            visit(&column, documents::field_cell(value)?);
            Ok(())
        })
    }
}

fn only_underscores(text: &str) -> bool {
    text.bytes().all(|byte| byte == b'_')
}
