//! Copies a table in chunks, each of which is a range of its key. Each chunk is read by its own statement, so no
//! Postgres snapshot is held for long.
//!
//! If a chunk's statement blocks another session, such as a schema migration, inlet cancels the statement. The chunk
//! then resumes after the last row that was read.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connection::{Connection, quote_identifier, quote_literal};
use super::copy_reader::{CopyReader, select_list};
use super::copy_server::{CopyServer, CopySource};
use super::log::PostgresLog;
use super::polled_table::CopyResult;
use super::snapshot_copy;
use super::table::PostgresTable;
use crate::connector::KeyBound;
use crate::error::Result;
use crate::sources::database::{CopyJob, ranges_condition};

/// How often a long copy waits for its replica to catch up again. A stream sink remembers only the keys that the log
/// has changed recently, so it could not tell that a row from a replica far behind is out of date.
const REPLICA_CATCH_UP_INTERVAL: Duration = Duration::from_secs(10);

/// Copies a table. If `result` is given, the copy also computes the table's checksum and returns it there. Such a copy
/// reads the table in one Postgres snapshot, as does the copy of a table without a key.
pub async fn copy(
    source: CopySource,
    mut table: Arc<PostgresTable>,
    mut job: CopyJob<PostgresLog>,
    result: Option<CopyResult>,
) -> Result<()> {
    for column in Arc::make_mut(&mut table).columns.iter_mut() {
        column.excluded |= job.excluded_columns.contains(&column.name);
    }
    let server = CopyServer::open(source, &table, &job).await?;
    if !table.key.is_empty() && result.is_none() {
        return copy_chunks(&server, &table, &mut job).await;
    }
    match snapshot_copy::copy(&server, &table, &mut job, result).await? {
        Some(reason) => job.abandon(reason),
        None => Ok(()),
    }
}

async fn copy_chunks(server: &CopyServer, table: &PostgresTable, job: &mut CopyJob<PostgresLog>) -> Result<()> {
    let connection = server.connection();
    let (key, columns) = (table.key_list(), select_list(table));
    let names = table.same_names_condition(&job.table, job.masks.is_active());
    let mut rows = format!("FROM {} WHERE {names}", table.relation_sql(&job.table));
    if let Some(ranges) = &job.ranges {
        rows = format!("{rows} AND {}", ranges_condition(ranges, &quote_identifier(&ranges.column), quote_literal));
    }
    let (canceller, casts) =
        (server.monitor.canceller_for(&job.table, &job.waits), key_casts(connection, table).await?);
    let compare = |operator: &str, bound: &Option<KeyBound>| match bound {
        Some(parts) => {
            let values = Vec::from_iter(parts.iter().zip(&casts).map(|(part, cast)| quote_literal(part) + cast));
            format!("({key}) {operator} ({})", values.join(", "))
        }
        None => "true".to_owned(),
    };
    if !job.wait_for_first_chunk().await {
        return Ok(());
    }
    let mut last_catch_up: Option<Instant> = None;
    loop {
        if last_catch_up.is_none_or(|time| time.elapsed() >= REPLICA_CATCH_UP_INTERVAL) {
            last_catch_up = Some(Instant::now());
            server.catch_up(job).await?;
        }
        let mut above = compare(">", &job.resume_after);
        let last_key = format!("SELECT {key} {rows} AND {above} ORDER BY {key} OFFSET {} LIMIT 1", job.chunk_rows - 1);
        let upper = canceller.retry(connection, || connection.first_row_as_text(&last_key)).await?;
        let upper = upper.map(|parts| parts.into_iter().flatten().collect());
        job.announce_chunk_end(&upper)?;
        server.require_no_promotion().await?;
        let (below, mut reader) = (compare("<=", &upper), CopyReader::new(connection, table));
        loop {
            let query = format!("SELECT {columns} {rows} AND {above} AND {below} ORDER BY {key}");
            if canceller.run(connection, reader.read(&query, job)).await?.is_ok() {
                break;
            } else if let last_read @ Some(_) = reader.last_key().await? {
                above = compare(">", &last_read);
            }
        }
        server.let_source_catch_up().await?;
        if !job.end_chunk(upper).await? {
            return Ok(());
        }
    }
}

/// Returns the cast to append to each key column's literal. Only a composite type gets a cast, because the server
/// cannot infer the type of its literal. Other types get an empty string, because a cast could truncate the value.
async fn key_casts(connection: &Connection, table: &PostgresTable) -> Result<Vec<String>> {
    let types = Vec::from_iter(table.key.iter().map(|column| table.columns[*column].type_oid));
    let sql = "SELECT CASE typcategory WHEN 'C' THEN '::' || format_type(oid, NULL) ELSE '' END
               FROM unnest($1::oid[]) WITH ORDINALITY key (oid, place) LEFT JOIN pg_type USING (oid) ORDER BY place";
    Ok(connection.query_all(sql, &[&types]).await?.iter().map(|row| row.get(0)).collect())
}
