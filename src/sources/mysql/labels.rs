//! Finds the true text of ENUM and SET labels. The catalog returns labels in utf8mb3, with `?` in place of emoji and
//! other four-byte characters. The true text can only be read from a row that has the label, so inlet looks for such a
//! row when the binlog first uses the label.

use std::collections::BTreeSet;

use super::catalog;
use super::connection::{Connection, quote_identifier, quote_table};
use super::decoder::{RowDecoder, RowImages};
use super::lock_watch::YieldingReader;
use super::read_position::ReadPosition;
use super::row_events::{Cell, RowsEvent};
use super::session::Session;
use super::table::{MySqlTable, TableColumn};
use super::values::little_endian;
use crate::changelog::TableId;
use crate::connector::TableWaits;
use crate::error::{Kind as ErrorKind, Result};
use crate::sources::mysql_dialect::ColumnType;

const WIDE_CHARSETS: [&str; 5] = ["utf8mb4", "utf16", "utf16le", "utf32", "gb18030"];

/// The indexes of the labels that the catalog may have misspelled.
pub fn uncertain_indexes(kind: &ColumnType, charset: Option<&str>) -> Vec<usize> {
    let wide = charset.is_some_and(|charset| WIDE_CHARSETS.contains(&charset));
    (0..).zip(kind.labels()).filter(|(_, label)| wide && label.contains('?')).map(|(index, _)| index).collect()
}

/// Whether the two types look the same in the catalog, which replaces four-byte characters in labels with `?`.
pub fn same_in_catalog(a: &ColumnType, b: &ColumnType) -> bool {
    let as_in_catalog = |label: &String| label.replace(|c: char| c.len_utf8() == 4, "?");
    match (a, b) {
        (ColumnType::Enum(a), ColumnType::Enum(b)) | (ColumnType::Set(a), ColumnType::Set(b)) => {
            a.iter().map(as_in_catalog).eq(b.iter().map(as_in_catalog))
        }
        _ => a == b,
    }
}

impl TableColumn {
    /// The indexes of the uncertain labels that a stored ENUM or SET value has.
    pub fn uncertain_labels_of(&self, number: u64) -> impl Iterator<Item = usize> {
        let is_set = matches!(self.kind, ColumnType::Set(_));
        let has =
            move |label: &usize| if is_set { number >> (label % 64) & 1 == 1 } else { number == *label as u64 + 1 };
        self.uncertain_labels.iter().copied().filter(has)
    }
}

/// Returns the decoder's table with the true spelling of each uncertain label that the event uses. `None` if no row has
/// one of those labels any more. The `excluded` columns are never read from the server.
pub async fn resolve(
    session: &mut Session,
    position: &ReadPosition,
    id: &TableId,
    excluded: &BTreeSet<String>,
    decoder: &RowDecoder,
    mut event: RowsEvent<'_>,
) -> Result<Option<MySqlTable>> {
    let (mut table, mut images) = ((*decoder.table).clone(), RowImages::default());
    while decoder.next_row(&mut event, &mut images)? {
        for (index, cell) in images.old.iter().enumerate().chain(images.new.iter().enumerate()) {
            let (Some(column), Cell::Value(bytes)) = (table.columns.get_mut(index), cell) else { continue };
            if column.uncertain_labels.is_empty() || excluded.contains(&column.name) {
                continue;
            }
            for label in Vec::from_iter(column.uncertain_labels_of(little_endian(bytes))) {
                if !look_up_label(session, position, id, column, label).await? {
                    return Ok(None);
                }
            }
        }
    }
    Ok(Some(table))
}

/// Reads the spelling of one label from a row that has it. Returns false if there is no such row, or if the table is
/// locked.
async fn look_up_label(
    session: &mut Session,
    position: &ReadPosition,
    id: &TableId,
    column: &mut TableColumn,
    label: usize,
) -> Result<bool> {
    let (name, is_set) = (quote_identifier(&column.name), matches!(column.kind, ColumnType::Set(_)));
    let bit = 1u64 << (label % 64);
    let has_label = if is_set { format!("{name} & {bit}") } else { format!("{name} + 0 = {}", label + 1) };
    let sql = format!("SELECT {name}, CAST({name} AS UNSIGNED) FROM {} WHERE {has_label} LIMIT 1", quote_table(id));
    // A commit is logged a moment before queries see it, so this waits until they see the event's transaction. The
    // reader then *yields*: it aborts its query if another statement needs an exclusive lock on the table.
    session.wait_until_visible(position).await?;
    let mut connection = Connection::open(&session.config.server).await?;
    catalog::prepare_session(&mut connection).await?;
    let mut reader = YieldingReader::new(connection, &session.config.server, id, TableWaits::default());
    reader.begin().await?;
    let rows = reader.read(async |connection| connection.query_all::<(String, u64)>(&sql, ()).await).await;
    let is_locked = reader.connection.last_error_is_lock_timeout();
    reader.close().await?;
    let (text, number) = match rows.map(|rows| rows?.pop()) {
        Ok(Some(found)) => found,
        Err(error) if error.kind() != ErrorKind::Data && !is_locked => return Err(error),
        _ => return Ok(false),
    };
    let spelled = if is_set { text.split(',').nth((number & (bit - 1)).count_ones() as usize) } else { Some(&*text) };
    let (Some(spelled), ColumnType::Enum(labels) | ColumnType::Set(labels)) = (spelled, &mut column.kind) else {
        return Ok(false);
    };
    labels[label] = spelled.to_owned();
    column.uncertain_labels.retain(|other| *other != label);
    Ok(true)
}
