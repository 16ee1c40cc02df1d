//! Checks whether a new snapshot still starts with the rows that an interrupted copy has read. See
//! [`SnapshotProgress`].

use super::connection::Connection;
use crate::error::{Error, Result};
use crate::sources::database::SnapshotProgress;

/// The system columns that [`ROW_VERSION_HASH_SQL`] reads.
pub const ROW_VERSION_COLUMNS: [&str; 3] = ["tableoid", "ctid", "xmin"];
/// A hash of the place where a row version is stored, and of the transaction that wrote it. These identify the row's
/// values until the table gets a new file, and cost the server far less than a hash of the values.
///
/// A transaction id has no cheap cast to a number. Its age counts back from one id throughout a transaction, so the
/// difference to the age of a fixed id is the same in all transactions.
pub const ROW_VERSION_HASH_SQL: &str = "hashtidextended(ctid,
    (tableoid::int8 << 32) | (((SELECT age('3'::xid))::int8 - age(xmin)) & 4294967295))";

/// Whether the first rows of `relation` are those that `progress` describes. `hash` is the SQL for a row's share of the
/// checksum, and `condition` is the copy's own.
pub async fn are_unchanged(
    connection: &Connection,
    (relation, condition): (&str, &str),
    hash: &str,
    progress: &SnapshotProgress,
) -> Result<bool> {
    let sql = format!(
        "SELECT count(*), coalesce(sum(hash), 0)::text
         FROM (SELECT {hash} AS hash FROM {relation} WHERE {condition} LIMIT {}) copied",
        progress.rows
    );
    let row = connection.query_one(&sql, &[]).await?;
    let sum: i128 = row.get::<_, &str>(1).parse().map_err(Error::internal)?;
    Ok((row.get::<_, i64>(0) as u64, sum as u64) == (progress.rows, progress.checksum))
}
