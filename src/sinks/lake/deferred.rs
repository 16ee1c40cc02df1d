//! The changes that a table receives while its files are being [rewritten](super::rewrites). They are stored in files
//! that the checkpoints list, and are applied in their original order when the rewrite has ended.
//!
//! A file is a sequence of changes. Each change starts with a line of JSON. For a batch of rows, an Arrow IPC stream
//! follows that line.

use std::io::BufRead;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int8Array, RecordBatch};
use arrow::datatypes::Int8Type;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use serde::{Deserialize, Serialize};

use crate::changelog::{
    Alteration, Change, ChangeBatch, ColumnOrigin, OldRowCompleteness, RowKind, TableSchema, UnchangedValue,
};
use crate::error::{Error, Result};
use crate::table::TableFolder;
use crate::units::MIB;

const MAX_UNWRITTEN_BYTES: usize = 4 * MIB;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Header {
    /// The stream that follows has the batch's columns, and then one with the kinds of its rows.
    Rows {
        unchanged_values: Vec<UnchangedValue>,
        old_rows: OldRowCompleteness,
    },
    Alter {
        schema: Arc<TableSchema>,
        origins: Vec<ColumnOrigin>,
    },
}

pub struct DeferredChanges {
    folder: TableFolder,
    /// The names of the files, oldest first.
    pub files: Vec<String>,
    unwritten: Vec<u8>,
}

impl DeferredChanges {
    pub fn new(folder: &TableFolder, files: Vec<String>) -> Self {
        Self { folder: folder.clone(), files, unwritten: Vec::new() }
    }

    pub async fn push_rows(&mut self, batch: ChangeBatch) -> Result<()> {
        encode_rows(batch, &mut self.unwritten)?;
        if self.unwritten.len() > MAX_UNWRITTEN_BYTES { self.write().await } else { Ok(()) }
    }

    pub fn push_alteration(&mut self, Alteration { schema, origins }: Alteration) -> Result<()> {
        encode_header(&Header::Alter { schema, origins }, &mut self.unwritten)
    }

    /// Writes the changes that are only in memory to a new file.
    pub async fn write(&mut self) -> Result<()> {
        if !self.unwritten.is_empty() {
            self.files.push(self.folder.indexes.write_file(std::mem::take(&mut self.unwritten)).await?);
        }
        Ok(())
    }

    /// Removes and returns the oldest changes, or `None` if there are no more.
    pub async fn take_oldest(&mut self) -> Result<Option<Vec<Change>>> {
        if self.files.is_empty() {
            let bytes = std::mem::take(&mut self.unwritten);
            return (!bytes.is_empty()).then(|| decode(&bytes)).transpose();
        }
        let name = self.files.remove(0);
        decode(&self.folder.indexes.read_file(&name).await?).map(Some)
    }
}

fn encode_header(header: &Header, bytes: &mut Vec<u8>) -> Result<()> {
    serde_json::to_writer(&mut *bytes, header).map_err(Error::internal)?;
    bytes.push(b'\n');
    Ok(())
}

fn encode_rows(batch: ChangeBatch, bytes: &mut Vec<u8>) -> Result<()> {
    let ChangeBatch { columns, kinds, unchanged_values, log_metadata } = batch;
    encode_header(&Header::Rows { unchanged_values, old_rows: log_metadata.old_rows }, bytes)?;
    let kinds: ArrayRef = Arc::new(Int8Array::from_iter_values(kinds.iter().map(|kind| *kind as i8)));
    let columns = columns.into_iter().chain([kinds]).enumerate();
    let records = RecordBatch::try_from_iter(columns.map(|(nth, column)| (nth.to_string(), column)))?;
    let mut writer = StreamWriter::try_new(bytes, records.schema_ref())?;
    writer.write(&records)?;
    Ok(writer.finish()?)
}

fn decode(mut bytes: &[u8]) -> Result<Vec<Change>> {
    let damaged = |cause: String| Error::data(format!("a file of its deferred changes is damaged: {cause}"));
    let mut changes = Vec::new();
    while !bytes.is_empty() {
        let mut line = String::new();
        bytes.read_line(&mut line).map_err(|error| damaged(error.to_string()))?;
        changes.push(match serde_json::from_str(&line).map_err(|error| damaged(error.to_string()))? {
            Header::Alter { schema, origins } => Change::Alter(Alteration { schema, origins }),
            Header::Rows { unchanged_values, old_rows } => {
                let read = StreamReader::try_new(&mut bytes, None).and_then(Iterator::collect::<Result<Vec<_>, _>>);
                let records = read.map_err(|error| damaged(error.to_string()))?;
                let (kinds, columns) = (records.first().and_then(|records| records.columns().split_last()))
                    .and_then(|(kinds, columns)| Some((kinds.as_primitive_opt::<Int8Type>()?, columns)))
                    .ok_or_else(|| damaged("a batch lacks its rows".into()))?;
                let kinds = kinds.values().iter().map(|kind| RowKind::from_stored(*kind)).collect();
                let mut batch = ChangeBatch::new(columns.to_vec(), kinds);
                batch.unchanged_values = unchanged_values;
                batch.log_metadata.old_rows = old_rows;
                Change::Rows(batch)
            }
        });
    }
    Ok(changes)
}

#[cfg(test)]
mod tests {
    use arrow::array::StringArray;

    use super::*;
    use crate::changelog::Datum;

    #[test]
    fn changes_are_read_back_in_order_and_a_truncated_file_is_an_error() {
        let column: ArrayRef = Arc::new(StringArray::from(vec![Some("a\nb"), None]));
        let mut batch = ChangeBatch::new(vec![column], vec![RowKind::Delete, RowKind::Insert]);
        batch.unchanged_values = vec![UnchangedValue { row: 1, column: 0, old_key_row: 0 }];
        batch.log_metadata.old_rows = OldRowCompleteness::Partial;
        let values = [Datum::float(f64::NAN), Datum::Decimal(i128::MIN), Datum::List(vec![Datum::bytes(vec![0xff])])];
        let (schema, origins) = (Arc::<TableSchema>::default(), Vec::from(values.map(ColumnOrigin::Value)));

        let mut bytes = Vec::new();
        encode_rows(batch.clone(), &mut bytes).unwrap();
        encode_header(&Header::Alter { schema: schema.clone(), origins: origins.clone() }, &mut bytes).unwrap();
        encode_rows(batch.clone(), &mut bytes).unwrap();
        let expected =
            [Change::Rows(batch.clone()), Change::Alter(Alteration { schema, origins }), Change::Rows(batch)];
        assert_eq!(format!("{:?}", decode(&bytes).unwrap()), format!("{expected:?}"));
        assert!(decode(&bytes[..bytes.len() - 20]).is_err());
    }
}
