//! Reads the rows of a query with binary `COPY`, and tracks its progress so that an interrupted read can resume.

use bytes::{Buf, Bytes, BytesMut};
use futures::TryStreamExt;
use tokio_postgres::types::{self, IsNull, ToSql, Type, to_sql_checked};

use super::checksum::Checksum;
use super::connection::{Connection, output_text_sql};
use super::log::PostgresLog;
use super::table::PostgresTable;
use super::{binary_values, text_values};
use crate::changelog::{DataType, Datum, RowKind};
use crate::connector::KeyBound;
use crate::error::{Error, Kind, Result};
use crate::sources::database::CopyJob;
use crate::sources::rows::RowBuffer;

/// The header of binary COPY: its signature, and then the flags and the length of an extension, which are both zero.
const SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const TRAILER: &[u8] = b"\xff\xff";

/// The table's columns, each in the form that the reader decodes.
pub fn select_list(table: &PostgresTable) -> String {
    let columns =
        table.columns.iter().map(|column| match (column.select_expression(), column.mapping.copied_as_text) {
            (name, true) => output_text_sql(&name),
            (name, false) => name,
        });
    // Aliases keep ORDER BY on the key itself, even where the key is selected as text. An alias starts with a space so
    // that it is unlikely to equal the name of a column.
    Vec::from_iter(columns.enumerate().map(|(index, column)| format!("{column} AS \" {index}\""))).join(", ")
}

pub struct CopyReader<'a> {
    connection: &'a Connection,
    table: &'a PostgresTable,
    /// How many rows have been read, over all queries.
    pub rows_read: u64,
    /// The sum of the rows' hashes, if the queries select each row's hash after the table's columns.
    pub checksum: Checksum,
    /// Starts with the last row that was read.
    last_row: Option<Bytes>,
}

impl<'a> CopyReader<'a> {
    pub fn new(connection: &'a Connection, table: &'a PostgresTable) -> Self {
        Self { connection, table, rows_read: 0, checksum: Checksum::default(), last_row: None }
    }

    /// Adds the query's rows to the job. If this is cancelled, the job has exactly the rows that `rows_read` counts.
    pub async fn read(&mut self, query: &str, job: &mut CopyJob<PostgresLog>) -> Result<()> {
        let (connection, may_hide) = (self.connection, job.masks.is_active());
        let failure = |error| redacted_error(connection, error, may_hide);
        let messages = connection.client.copy_out(&format!("COPY ({query}) TO STDOUT (FORMAT binary)")).await;
        let mut messages = std::pin::pin!(messages.map_err(failure)?);
        // A message holds one or more whole rows. The first starts with the signature, and the last ends with the
        // trailer.
        while let Some(message) = messages.try_next().await.map_err(failure)? {
            let mut rest = message.strip_prefix(SIGNATURE).unwrap_or(&message[..]);
            while has_row(rest) {
                let row = rest;
                self.checksum = self.checksum + read_row(self.table, &mut rest, &mut job.rows)?;
                self.rows_read += 1;
                // The read can be cancelled only while it waits, so the other rows need not be remembered.
                let is_full = job.rows.builder.is_full();
                if is_full || !has_row(rest) {
                    self.last_row = Some(message.slice_ref(row));
                }
                if is_full {
                    job.set_checksum(self.checksum.0);
                    job.send_rows().await?;
                }
            }
        }
        Ok(())
    }

    /// The key of the last row that was read, in the server's text form.
    pub async fn last_key(&self) -> Result<Option<KeyBound>> {
        let Some(row) = &self.last_row else { return Ok(None) };
        let mut row = row.get(size_of::<i16>()..).ok_or_else(malformed_row_error)?;
        let values = self.table.columns.iter().map(|_| next_value(&mut row)).collect::<Result<Vec<_>>>()?;
        let mut key = Vec::new();
        for &index in &self.table.key {
            let (column, value) = (&self.table.columns[index], values[index].ok_or_else(malformed_row_error)?);
            let type_oid = if column.mapping.copied_as_text { Type::TEXT.oid() } else { column.type_oid };
            let kind = Type::new(String::new(), type_oid, types::Kind::Simple, String::new());
            let rows =
                self.connection.client.query_typed("SELECT format('%s', $1)", &[(&BinaryValue(value), kind)]).await;
            let rows = rows.map_err(|error| redacted_error(self.connection, error, true))?;
            key.push(rows.first().ok_or_else(malformed_row_error)?.get(0));
        }
        Ok(Some(key))
    }
}

/// Converts a server error. The message of a data error can quote a value, so with `may_hide` only the error's code is
/// passed on.
fn redacted_error(connection: &Connection, error: tokio_postgres::Error, may_hide: bool) -> Error {
    // Errors of class 42 are about names and privileges, so their messages are safe to show.
    let code = error.code().map(|state| state.code().to_owned()).filter(|code| may_hide && !code.starts_with("42"));
    match (connection.convert_error(error), code) {
        (error, Some(code)) if error.kind() == Kind::Data => {
            Error::data(format!("Postgres reports the error {code}, whose message may quote a hidden value"))
                .help("check the server's log")
        }
        (error, _) => error,
    }
}

/// A value of any type, as the server has sent it.
#[derive(Debug)]
struct BinaryValue<'a>(&'a [u8]);

impl ToSql for BinaryValue<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        out.extend_from_slice(self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

fn malformed_row_error() -> Error {
    Error::internal("the server sent a COPY row of an unexpected form")
}

/// Takes the next value of a row. Returns `None` for NULL.
#[inline(always)]
fn next_value<'a>(row: &mut &'a [u8]) -> Result<Option<&'a [u8]>> {
    match usize::try_from(row.try_get_i32().map_err(|_| malformed_row_error())?) {
        Ok(length) => row.split_off(..length).map(Some).ok_or_else(malformed_row_error),
        Err(_) => Ok(None),
    }
}

fn has_row(rest_of_message: &[u8]) -> bool {
    !rest_of_message.is_empty() && rest_of_message != TRAILER
}

/// Takes the next row of `input`, and appends it. Returns the row's hash if the query selected one, and zero otherwise.
fn read_row(table: &PostgresTable, input: &mut &[u8], rows: &mut RowBuffer) -> Result<Checksum> {
    let mut rest = *input;
    let has_hash = match rest.try_get_i16() {
        Ok(count) if count as usize == table.columns.len() => false,
        Ok(count) if count as usize == table.columns.len() + 1 => true,
        _ => return Err(malformed_row_error()),
    };
    for (index, column) in table.columns.iter().enumerate() {
        let lake = &column.mapping.lake;
        match next_value(&mut rest)? {
            Some(text) if column.mapping.copied_as_text => put_text(rows, index, lake, text)?,
            Some(value) => rows.put(index, binary_values::decode(lake, value))?,
            None => rows.put(index, Ok(Datum::Null))?,
        }
    }
    rows.builder.end_row(RowKind::Insert);
    let mut checksum = Checksum::default();
    if has_hash {
        let hash = next_value(&mut rest)?.and_then(|hash| hash.try_into().ok()).ok_or_else(malformed_row_error)?;
        checksum = Checksum(u64::from_be_bytes(hash));
    }
    *input = rest;
    Ok(checksum)
}

/// Appends a value of a type that is copied as text. Inlining this would double the size of the loop over a row.
#[inline(never)]
fn put_text(rows: &mut RowBuffer, column: usize, lake: &DataType, text: &[u8]) -> Result<()> {
    rows.put(column, text_values::decode(lake, text))
}
