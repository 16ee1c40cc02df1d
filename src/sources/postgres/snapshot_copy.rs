//! Copies a table in one snapshot. A table without a key needs such a copy. So does a polled table, which is one whose
//! changes the log partly lacks. inlet checks such a table by a checksum, which must match the copied rows.
//!
//! When a migration waits for the table, the copy releases its lock and keeps its snapshot. Within one snapshot, a scan
//! of the same files returns the same rows in the same order. So the copy resumes by skipping as many rows as it has
//! read, unless the migration has changed the table's files or columns. After a restart, the copy resumes in the same
//! way in a new snapshot, if [that starts with the same rows](super::copied_rows).

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

use super::blocking::BlockedSession;
use super::checksum::{Checksum, ChecksumScan, row_hash_sql};
use super::connection::{Connection, qualified_name, quote_identifier};
use super::copied_rows::{self, ROW_VERSION_COLUMNS, ROW_VERSION_HASH_SQL};
use super::copy_reader::{CopyReader, select_list};
use super::copy_server::CopyServer;
use super::log::PostgresLog;
use super::polled_table::CopyResult;
use super::snapshot::Snapshot;
use super::table::PostgresTable;
use crate::changelog::TableId;
use crate::error::Result;
use crate::sources::database::{COPIED_ROWS_CHANGED_REASON, CopyJob};

/// The settings make each scan start at the table's first page. Rolling back to the savepoint releases the table's
/// lock.
const BEGIN_SQL: &str = "
    BEGIN ISOLATION LEVEL REPEATABLE READ;
    SET LOCAL synchronize_seqscans = off; SET LOCAL max_parallel_workers_per_gather = 0;
    SET LOCAL enable_seqscan = on; SET LOCAL enable_indexonlyscan = off;
    SAVEPOINT unlocked";
/// Returns a row for the named table and for each of its partitions and children. A row has the oid, whether the
/// relation is foreign, strings that describe its file and columns, its file, and whether the user can read the system
/// columns of its rows.
const LAYOUT_SQL: &str = "
    WITH RECURSIVE tree (oid, attached) AS (
        SELECT to_regclass($1)::oid, ''
        UNION
        SELECT i.inhrelid, concat(i.xmin, i.inhdetachpending) FROM pg_inherits i JOIN tree ON i.inhparent = tree.oid)
    SELECT c.oid, c.relkind = 'f', array_agg(concat('file ', c.relfilenode, ' attached ', tree.attached)) || ARRAY(
        SELECT concat('column ', attnum, ' type ', atttypid, ' name ', attname) FROM pg_attribute
        WHERE attrelid = c.oid AND attnum > 0 AND attname = ANY ($2::text[]) AND c.oid = to_regclass($1)),
        c.relfilenode,
        (c.relkind = 'p' OR c.relam IN (SELECT oid FROM pg_am WHERE amname = 'heap'))
            AND has_table_privilege(to_regclass($1), 'SELECT') IS TRUE
    FROM tree JOIN pg_class c USING (oid) GROUP BY c.oid, c.relkind, c.relfilenode, c.relam";

/// Copies a table. With a `result`, it also computes the table's checksum. Returns the reason if the copy has to start
/// over.
pub async fn copy(
    server: &CopyServer,
    table: &PostgresTable,
    job: &mut CopyJob<PostgresLog>,
    result: Option<CopyResult>,
) -> Result<Option<&'static str>> {
    let (id, connection) = (job.table.clone(), server.connection());
    let (canceller, relation) = (server.monitor.canceller_for(&id, &job.waits), table.relation_sql(&id));
    // After a rewrite, the table looks empty to an older snapshot, so the lock is taken before the snapshot. The lock
    // blocks no writes. A user with only column grants can take the lock only with a query, and so has to check for a
    // rewrite afterwards. The same goes for a standby, on which an exact snapshot can take several transactions.
    let may_lock = "SELECT has_table_privilege($1::oid, 'SELECT') IS TRUE AND NOT pg_is_in_recovery()";
    let mut is_locked: bool = connection.query_one(may_lock, &[&table.oid]).await?.get(0);
    let layout = loop {
        server.wait_until_close(job).await?;
        let start = async {
            let lock = match is_locked {
                true => format!("{BEGIN_SQL}; LOCK {relation} IN ACCESS SHARE MODE"),
                false => table.locking_query(&id),
            };
            connection.execute(&lock).await?;
            let take = async {
                server.catch_up_briefly().await?;
                match is_locked {
                    true => Snapshot::current(connection, None).await,
                    false => Snapshot::begin(connection, BEGIN_SQL).await,
                }
            };
            job.take_snapshot(take).await
        };
        match canceller.run(connection, start).await? {
            Ok(()) => break ScanLayout::read(connection, &id, table).await?,
            Err(_) => connection.execute("ROLLBACK").await?,
        }
    };

    let mut to_check = job.snapshot_progress.clone().filter(|progress| progress.rows > 0);
    job.snapshot_progress.take_if(|_| layout.has_foreign_table || (result.is_none() && !layout.has_row_versions));
    match &mut job.snapshot_progress {
        Some(progress) => progress.files = layout.files.iter().copied().collect(),
        None if to_check.is_some() => return Ok(Some("its copy was interrupted, and cannot be resumed")),
        None => {}
    }
    let needed = table.columns.iter().filter(|column| !column.excluded);
    let mut names = Vec::from_iter(needed.map(|column| quote_identifier(&column.name)));
    // A polled table's checksum also serves to resume its copy.
    let hash = match (&result, &job.snapshot_progress) {
        (Some(_), _) => Some(row_hash_sql(table)),
        (None, Some(_)) => {
            names.extend(ROW_VERSION_COLUMNS.map(String::from));
            Some(ROW_VERSION_HASH_SQL.to_owned())
        }
        (None, None) => None,
    };
    let names = names.join(", ");
    let columns = select_list(table) + &hash.as_ref().map(|hash| format!(", {hash}")).unwrap_or_default();
    let condition = table.same_names_condition(&id, job.masks.is_active());
    let (began, mut reader) = (Instant::now(), CopyReader::new(connection, table));
    let abandon_reason = loop {
        let read_rest = async {
            if !is_locked {
                connection.execute(&table.locking_query(&id)).await?;
                let now = ScanLayout::read(server.monitor.connection().await?, &id, table).await?;
                if !layout.has_same_rows_as(&now, connection).await? {
                    return Ok(Some("a migration changed it during its copy"));
                }
            }
            if let Some((progress, hash)) = to_check.as_ref().zip(hash.as_ref()) {
                let is_resumable = progress.files.iter().all(|file| layout.files.contains(file))
                    && copied_rows::are_unchanged(connection, (&relation, &condition), hash, progress).await?;
                if !is_resumable {
                    return Ok(Some(COPIED_ROWS_CHANGED_REASON));
                }
                (reader.rows_read, reader.checksum) = (progress.rows, Checksum(progress.checksum));
                to_check = None;
            }
            let rest = match reader.rows_read {
                0 => relation.clone(),
                _ if layout.has_foreign_table => {
                    return Ok(Some("its copy was cancelled so that a migration could run"));
                }
                read => format!("(SELECT {names} FROM {relation} OFFSET {read}) rest"),
            };
            reader.read(&format!("SELECT {columns} FROM {rest} WHERE {condition}"), job).await.map(|()| None)
        };
        match canceller.run(connection, read_rest).await? {
            Ok(abandon_reason) => break abandon_reason,
            Err(BlockedSession::WaitsForTransaction) => {
                break Some("its copy was cancelled because a migration was waiting for the copy's snapshot");
            }
            Err(BlockedSession::WaitsForLock) => connection.execute("ROLLBACK TO unlocked").await?,
        }
        is_locked = false;
    };
    // The transaction ends first, because a slow lake can keep the last rows waiting.
    connection.execute("ROLLBACK").await?;
    if abandon_reason.is_some() {
        return Ok(abandon_reason);
    }
    server.let_source_catch_up().await?;
    if let Some(result) = result {
        result.get_or_init(|| ChecksumScan {
            checksum: reader.checksum,
            duration: began.elapsed(),
            ended_at: Instant::now(),
        });
    }
    job.set_checksum(reader.checksum.0);
    job.end_chunk(None).await.map(|_| None)
}

/// Everything besides the snapshot that determines which rows a scan returns, and in which order.
struct ScanLayout {
    /// The files and columns of the table and of each partition or child, by oid.
    facts: BTreeMap<u32, BTreeSet<String>>,
    /// A foreign table need not return its rows in the same order again.
    has_foreign_table: bool,
    files: BTreeSet<u32>,
    /// Whether [`ROW_VERSION_HASH_SQL`] works for all rows.
    has_row_versions: bool,
}

impl ScanLayout {
    async fn read(connection: &Connection, id: &TableId, table: &PostgresTable) -> Result<Self> {
        let names = Vec::from_iter(table.columns.iter().map(|column| column.name.as_str()));
        let rows = connection.query_all(LAYOUT_SQL, &[&qualified_name(id), &names]).await?;
        let facts = rows.iter().map(|row| (row.get(0), BTreeSet::from_iter(row.get::<_, Vec<String>>(2)))).collect();
        Ok(Self {
            facts,
            has_foreign_table: rows.iter().any(|row| row.get(1)),
            files: rows.iter().map(|row| row.get(3)).collect(),
            has_row_versions: rows.iter().all(|row| row.get(4)),
        })
    }

    /// Whether a scan in the snapshot returns the same rows under the layout `now`. A partition or a child that was
    /// created after the snapshot does not matter, because the snapshot sees none of its rows.
    async fn has_same_rows_as(&self, now: &Self, in_snapshot: &Connection) -> Result<bool> {
        let added = Vec::from_iter(now.facts.keys().filter(|oid| !self.facts.contains_key(oid)));
        let older = in_snapshot.query_all("SELECT FROM pg_class WHERE oid = ANY ($1)", &[&added]).await?;
        let is_kept = |(oid, facts)| now.facts.get(oid) == Some(facts);
        Ok(!self.facts.is_empty() && older.is_empty() && self.facts.iter().all(is_kept))
    }
}
