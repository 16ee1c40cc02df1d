//! Queries about the server's log: where it ends, how far back it goes, and the stream of its events.

use futures::StreamExt;
use mysql_async::{BinlogStream, BinlogStreamRequest, Row};

use super::connection::{Connection, convert_error};
use super::mariadb::DomainPositions;
use super::position::{ExecutedSet, FilePosition};
use super::replication;
use super::startup_mode::FIRST_OFFSET;
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::sources::database::ServerConfig;

const HEARTBEAT_NANOSECONDS: u64 = 250_000_000;

/// Returns a name that distinguishes this server from its replicas.
pub async fn server_name(connection: &mut Connection) -> Result<String> {
    let name = if connection.is_mariadb { "CONCAT('mariadb-', @@server_id)" } else { "@@server_uuid" };
    connection.query_one(&format!("SELECT {name}"), ()).await
}

/// Like [`server_name`], but it also distinguishes unrelated MariaDB servers, which often have the same name.
pub async fn installation(connection: &mut Connection) -> Result<String> {
    let place: String = connection.query_one("SELECT CONCAT_WS(':', @@hostname, @@port, @@datadir)", ()).await?;
    Ok(format!("{} {place}", server_name(connection).await?))
}

async fn binlog_status(connection: &mut Connection) -> Result<Row> {
    let renamed = !connection.is_mariadb && connection.conn.server_version() >= (8, 2, 0);
    connection.query_one(if renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" }, ()).await
}

fn file_and_size(row: &Row) -> Option<FilePosition> {
    Some(FilePosition::new(row.get_opt(0)?.ok()?, row.get_opt(1)?.ok()?))
}

pub async fn log_end(connection: &mut Connection) -> Result<FilePosition> {
    file_and_size(&binlog_status(connection).await?)
        .ok_or_else(|| Error::internal("the server did not say where its log ends"))
}

/// Fails if the server has `binlog-do-db` or `binlog-ignore-db`. For a TRUNCATE or an ALTER, these filters test the
/// session's current database and not the table's database, so any filter can hide a change of any table.
pub async fn require_unfiltered_log(connection: &mut Connection) -> Result<()> {
    let row = binlog_status(connection).await?;
    for (column, option) in [(2, "binlog-do-db"), (3, "binlog-ignore-db")] {
        let databases = row.get_opt::<String, _>(column).and_then(Result::ok).unwrap_or_default();
        if !databases.is_empty() {
            return Err(Error::setup(format!(
                "the server filters its log ({option} = {databases}), which can hide changes of any table"
            ))
            .help("restart it without binlog-do-db and binlog-ignore-db, and run `inlet recopy` for the tables that the lake has already"));
        }
    }
    Ok(())
}

/// Chooses the server id with which inlet reads the binlog. A server disconnects a replica when another reader connects
/// with the same id, so the `configured` id is used only if it is known to be free.
pub async fn reader_id(connection: &mut Connection, configured: Option<u32>, env: &Environment) -> Result<u32> {
    if let Some(id) = configured {
        let own_id: u32 = connection.query_one("SELECT @@server_id", ()).await?;
        let has_same_id = |replica: &Row| replica.get_opt(0).and_then(Result::ok) == Some(id);
        let reason = match connection.query_all::<Row>(replication::show_replicas(connection), ()).await {
            Ok(replicas) if id != own_id && !replicas.iter().any(has_same_id) => return Ok(id),
            Ok(_) => "the server or one of its replicas already uses that id",
            Err(error) if error.kind() == Kind::Unreachable => return Err(error),
            Err(_) => "the user may not check whether a replica uses that id",
        };
        tracing::warn!("`server-id: {id}` is not used, because {reason}; inlet reads the log under a random id");
    }
    // The random id is far above the ids that people give their servers.
    Ok(env.uuid().as_fields().0 | 1 << 30)
}

/// Returns the statement that makes the binlog record full row images, or `None` if it already does.
pub async fn full_row_image_statement(connection: &mut Connection) -> Result<Option<String>> {
    let image: String = connection.query_one("SELECT @@global.binlog_row_image", ()).await?;
    let scope = if connection.is_mariadb { "GLOBAL" } else { "PERSIST" };
    Ok((!image.starts_with("FULL")).then(|| format!("SET {scope} binlog_row_image = 'FULL'")))
}

/// The ends of the files that the server still has, oldest first.
pub async fn file_ends(connection: &mut Connection) -> Result<Vec<FilePosition>> {
    Ok(connection.query_all::<Row>("SHOW BINARY LOGS", ()).await?.iter().filter_map(file_and_size).collect())
}

pub async fn has_position(connection: &mut Connection, place: &FilePosition) -> Result<bool> {
    Ok(file_ends(connection).await?.iter().any(|end| end.file == place.file && end.offset >= place.offset))
}

/// All transactions that the server has logged so far.
pub async fn executed_set(connection: &mut Connection, by_gtid: bool) -> Result<ExecutedSet> {
    Ok(match by_gtid {
        true if connection.is_mariadb => {
            ExecutedSet::Domains(connection.query_one::<String>("SELECT @@global.gtid_binlog_pos", ()).await?.parse()?)
        }
        true => ExecutedSet::Gtids(connection.query_one::<String>("SELECT @@global.gtid_executed", ()).await?.parse()?),
        false => ExecutedSet::Before(log_end(connection).await?),
    })
}

/// Whether the server's binlog has everything after `position`, which must be from this server or from one that it has
/// replicated.
pub async fn can_resume_from(connection: &mut Connection, position: &ExecutedSet) -> Result<bool> {
    match position {
        ExecutedSet::Domains(domains) => {
            let oldest = file_ends(connection).await?.into_iter().next().unwrap_or_default().file;
            let sql = "SELECT @@global.gtid_binlog_pos, COALESCE(BINLOG_GTID_POS(?, 4), @@global.gtid_binlog_pos)";
            let (logged, purged): (String, String) = connection.query_one(sql, (oldest,)).await?;
            Ok(logged.parse::<DomainPositions>()?.contains_all(domains) && domains.contains_all(&purged.parse()?))
        }
        ExecutedSet::Gtids(set) => {
            let sql = "SELECT GTID_SUBSET(?, @@global.gtid_executed) AND GTID_SUBSET(@@global.gtid_purged, ?) \
                       AND @@gtid_mode = 'ON'";
            connection.query_one(sql, (set.to_string(), set.to_string())).await
        }
        ExecutedSet::Before(position) => has_position(connection, position).await,
    }
}

/// Returns the time at which the server opened a binlog file, in seconds. The artificial event that precedes the file's
/// first event has no timestamp, and is skipped.
pub async fn file_open_time(server: &ServerConfig, server_id: u32, file: &str) -> Result<i64> {
    let start = ExecutedSet::Before(FilePosition::new(file.into(), FIRST_OFFSET));
    let mut events = stream(server, server_id, &start, false).await?;
    while let Some(event) = events.next().await.transpose().map_err(convert_error)? {
        if event.header().timestamp() > 0 {
            return Ok(event.header().timestamp().into());
        }
    }
    Ok(i64::MAX)
}

/// Streams the events after `position` on a new connection. If `waits` is false, the stream ends at the end of the
/// binlog instead of waiting for more events.
pub async fn stream(
    server: &ServerConfig,
    server_id: u32,
    position: &ExecutedSet,
    waits: bool,
) -> Result<BinlogStream> {
    let (mut connection, period) = (Connection::open(server).await?, HEARTBEAT_NANOSECONDS);
    connection
        .execute(&format!("SET @master_heartbeat_period = {period}, @source_heartbeat_period = {period}"))
        .await?;
    if connection.is_mariadb {
        // Level 4 tells MariaDB that this reader understands its GTID events.
        connection.execute("SET @mariadb_slave_capability = 4").await?;
    } else {
        // Without a UUID, MySQL would assume that this reader replaces any other reader with the same server id.
        let uuid = uuid::Uuid::from_u128(server_id.into());
        connection.execute(&format!("SET @slave_uuid = '{uuid}', @replica_uuid = '{uuid}'")).await?;
    }
    let request = BinlogStreamRequest::new(server_id);
    let request = if waits { request } else { request.with_non_blocking() };
    let request = match position {
        ExecutedSet::Gtids(set) => request.with_gtid().with_gtid_set(set.sids()?),
        ExecutedSet::Domains(domains) => {
            connection.execute(&format!("SET @slave_connect_state = '{domains}'")).await?;
            request
        }
        ExecutedSet::Before(position) => request.with_filename(position.file.as_bytes()).with_pos(position.offset),
    };
    connection.conn.get_binlog_stream(request).await.map_err(convert_error)
}
