//! A checksum of a table's rows that does not depend on their order.
//!
//! The server computes it for a whole table, and inlet computes it for the rows from the log. It covers only the
//! values, so vacuuming does not change it, and it works for foreign tables too.

use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::connection::Connection;
use super::pgoutput::Cell;
use super::table::{PostgresTable, TableColumn};
use crate::changelog::TableId;
use crate::error::{Error, Result};

/// The wrapping sum of the first 64 bits of each row's SHA-256.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checksum(pub u64);

/// The result of reading a whole table, either to copy it or to check whether a polled table still equals its copy in
/// the lake (see `polling.rs`).
#[derive(Clone, Copy)]
pub struct ChecksumScan {
    pub checksum: Checksum,
    pub duration: Duration,
    pub ended_at: Instant,
}

impl Checksum {
    /// Hashes the text that Postgres gives `ROW(…)` of these values.
    pub fn of_row(cells: &[Cell]) -> Self {
        let mut text = vec![b'('];
        for (index, cell) in cells.iter().enumerate() {
            text.extend((index > 0).then_some(b','));
            let Cell::Text(value) = cell else { continue };
            let is_quoted = value.is_empty() || value.iter().any(|byte| b"\"\\(), \t\n\x0b\x0c\r".contains(byte));
            text.extend(is_quoted.then_some(b'"'));
            for &byte in *value {
                text.extend(matches!(byte, b'"' | b'\\').then_some(byte));
                text.push(byte);
            }
            text.extend(is_quoted.then_some(b'"'));
        }
        text.push(b')');
        Self(Sha256::digest(&text).iter().take(8).fold(0, |hash, &byte| hash << 8 | u64::from(byte)))
    }
}

impl Add for Checksum {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }
}

impl Sub for Checksum {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.wrapping_sub(other.0))
    }
}

/// SQL for [`Checksum::of_row`], as a `bigint`.
pub fn row_hash_sql(table: &PostgresTable) -> String {
    let columns = Vec::from_iter(table.columns.iter().map(TableColumn::select_expression)).join(", ");
    format!("('x' || encode(substr(sha256(convert_to(ROW({columns})::text, 'UTF8')), 1, 8), 'hex'))::bit(64)::int8")
}

/// Makes the server compute the table's checksum, in the transaction that is open on the connection.
pub async fn scan(connection: &Connection, id: &TableId, table: &PostgresTable) -> Result<ChecksumScan> {
    let relation = table.relation_sql(id);
    // The lock is taken in a statement of its own, so that a wait for it does not count as the cost of the scan.
    connection.execute(&table.locking_query(id)).await?;
    let sql = format!(
        "SELECT coalesce(sum({}), 0)::text, extract(epoch FROM clock_timestamp() - statement_timestamp())::float8
         FROM {relation}",
        row_hash_sql(table)
    );
    let row = connection.query_one(&sql, &[]).await?;
    let sum: i128 = row.get::<_, &str>(0).parse().map_err(Error::internal)?;
    let duration = Duration::try_from_secs_f64(row.get(1)).unwrap_or_default();
    Ok(ChecksumScan { checksum: Checksum(sum as u64), duration, ended_at: Instant::now() })
}
