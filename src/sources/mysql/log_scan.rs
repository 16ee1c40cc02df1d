//! Starts a pipeline at a binlog position, without an initial copy. The catalog is newer than that position, so the
//! binlog is first scanned once up to its end. If a statement in that range redefines a table, the table's rows cannot
//! be decoded with the catalog's columns, and the table is copied after all.

use futures::StreamExt;
use mysql_async::binlog::events::{Event, EventData, QueryEvent};

use super::charset::Charsets;
use super::codes::event::{
    ANONYMOUS_GTID, COMMIT, COMPRESSED_QUERY, GTID, MARIADB_GTID, QUERY, ROTATE, TAGGED_GTID, XA_PREPARE, has_changes,
};
use super::connection::{Connection, convert_error};
use super::event_fields::{gtid_of, position_after_rotate, read_statement, statement_text, unreadable_event};
use super::log::MySqlLog;
use super::names::same_name;
use super::position::{ExecutedSet, FilePosition, GtidSet};
use super::startup_mode::{FIRST_OFFSET, LogStart};
use super::table::MySqlTable;
use super::{Config, catalog, server_log};
use crate::changelog::TableId;
use crate::environment::Millis;
use crate::error::{Error, Kind, Result};
use crate::sources::database::Tables;
use crate::sources::mysql_dialect::sql::{AlterClause, PartitionChange, Statement};

/// Finds the binlog position that `scan.startup.mode` names.
pub struct LogScanner<'a> {
    pub config: &'a Config,
    pub connection: &'a mut Connection,
    pub charsets: &'a mut Charsets,
    pub server_id: u32,
}

/// What the scan has found between the start position and the end of the binlog.
#[derive(Default)]
struct ScannedLog {
    /// Where the first transaction begins, if there is one.
    first_transaction: Option<FilePosition>,
    gtids: GtidSet,
    lacks_gtids: bool,
    ddl_statements: Vec<Statement>,
    /// Whether the server has purged the binlog file that contained the start position.
    is_start_purged: bool,
}

impl ScannedLog {
    /// Whether a scanned statement may have changed the table's definition. Creating the table does not count, since it
    /// has no rows before that.
    fn may_redefine(&self, id: &TableId) -> bool {
        let is_this_table =
            |name: &TableId| same_name(&name.database, &id.database) && same_name(&name.table, &id.table);
        self.ddl_statements.iter().any(|statement| match statement {
            Statement::Alter(name, clauses) => {
                is_this_table(name) && clauses.iter().any(|clause| *clause != AlterClause::Repartition)
            }
            Statement::AlterPartitions(_, PartitionChange::Add(_)) => false,
            Statement::AlterPartitions(_, PartitionChange::Exchange(_, other)) if is_this_table(other) => true,
            Statement::AlterPartitions(name, _) => is_this_table(name),
            Statement::Drop(tables) | Statement::Rename(tables) | Statement::Redefine { tables, .. } => {
                tables.iter().any(is_this_table)
            }
            Statement::DropDatabase(name) => same_name(name, &id.database),
            Statement::Unknown(names) => names.contains(&id.table.to_lowercase()),
            _ => false,
        })
    }
}

impl LogScanner<'_> {
    /// Starts to follow the tables that need no copy, and returns the transactions before the start position.
    pub async fn start(mut self, from: &LogStart, by_gtid: bool, tables: &mut Tables<MySqlLog>) -> Result<ExecutedSet> {
        let end = server_log::log_end(self.connection).await?;
        let found = catalog::read(self.connection, self.config, None).await?;
        let (before, scanned) = self.scan(from, end, by_gtid).await?;
        for (id, found) in found {
            match scanned.may_redefine(&id) {
                _ if scanned.is_start_purged => {
                    tracing::warn!(
                        "{id} is copied, because the server has purged its log at `scan.startup.timestamp-millis`"
                    )
                }
                true => tracing::warn!("{id} is copied, because its definition has changed since the start in the log"),
                false if found.is_locked => tracing::warn!("{id} is copied, because a lock hides its definition"),
                false => match found.to_table(&id, self.config, self.charsets, before.clone()) {
                    Ok(table) => {
                        // The partitions may have been others at the start position.
                        let table = MySqlTable { was_never_copied: true, partitioning: None, ..table };
                        tables.follow_without_copy(&id, table).await?
                    }
                    Err(refusal) => tables.fail_table(&id, refusal).await?,
                },
            }
        }
        Ok(before)
    }

    /// Returns the transactions before the start position, and what the scan found after that position. `end` is where
    /// the binlog ended before the catalog was read.
    async fn scan(&mut self, from: &LogStart, end: FilePosition, by_gtid: bool) -> Result<(ExecutedSet, ScannedLog)> {
        let (mut origin, mut not_before, mut is_start_purged) = (ExecutedSet::Before(end.clone()), 0, false);
        match from {
            LogStart::Latest => {}
            LogStart::Earliest => {
                origin = ExecutedSet::Before(self.file_starts().await?.into_iter().min().unwrap_or_default())
            }
            LogStart::Time(time) => {
                not_before = time.0 / 1000;
                match self.file_at(*time).await? {
                    Some(file) => origin = ExecutedSet::Before(file),
                    None => is_start_purged = true,
                }
            }
            LogStart::After(given) => origin = self.validate_start(given, by_gtid).await?,
        }
        let executed = server_log::executed_set(self.connection, by_gtid).await?;
        let scanned = self.read_events(&origin, not_before, &end).await.map_err(|error| match error.kind() {
            Kind::Data => cannot_start_error(&origin, &error.to_string()),
            _ => error,
        })?;
        let scanned = ScannedLog { is_start_purged, ..scanned };
        let ExecutedSet::Before(given) = &origin else { return Ok((origin, scanned)) };
        let first = scanned.first_transaction.clone().unwrap_or(end.max(given.clone()));
        let before = match executed {
            ExecutedSet::Domains(_) => {
                let sql = "SELECT BINLOG_GTID_POS(?, ?)";
                let found: Option<String> = self.connection.query_one(sql, (&first.file, first.offset)).await?;
                ExecutedSet::Domains(
                    found.ok_or_else(|| cannot_start_error(&origin, "no event begins there"))?.parse()?,
                )
            }
            ExecutedSet::Gtids(all) if !scanned.lacks_gtids => {
                let sets = (all.to_string(), scanned.gtids.to_string());
                ExecutedSet::Gtids(
                    self.connection.query_one::<String>("SELECT GTID_SUBTRACT(?, ?)", sets).await?.parse()?,
                )
            }
            _ => ExecutedSet::Before(first),
        };
        Ok((before, scanned))
    }

    async fn validate_start(&mut self, given: &ExecutedSet, by_gtid: bool) -> Result<ExecutedSet> {
        let is_available = match given {
            ExecutedSet::Before(position) => server_log::has_position(self.connection, position).await?,
            _ if !by_gtid || self.connection.is_mariadb != matches!(given, ExecutedSet::Domains(_)) => {
                return Err(cannot_start_error(given, "the server does not assign such GTIDs"));
            }
            _ => server_log::can_resume_from(self.connection, given).await?,
        };
        if is_available {
            Ok(given.clone())
        } else {
            Err(cannot_start_error(given, "the server has purged that part of its log, or never had it"))
        }
    }

    async fn file_starts(&mut self) -> Result<Vec<FilePosition>> {
        let ends = server_log::file_ends(self.connection).await?;
        Ok(ends.into_iter().map(|end| FilePosition::new(end.file, FIRST_OFFSET)).collect())
    }

    /// The start of the last file that was opened before this time. `None` if the server has purged that file.
    async fn file_at(&mut self, time: Millis) -> Result<Option<FilePosition>> {
        if time.0 / 1000 > self.connection.query_one("SELECT UNIX_TIMESTAMP()", ()).await? {
            return Err(Error::setup("`scan.startup.timestamp-millis` is in the future, by the server's clock")
                .help("correct it, or use `scan.startup.mode: latest-offset`"));
        }
        let files = self.file_starts().await?;
        let (mut older, mut newer) = (0, files.len());
        while older < newer {
            let middle = older.midpoint(newer);
            let opened = server_log::file_open_time(&self.config.server, self.server_id, &files[middle].file).await?;
            if opened < time.0 / 1000 { older = middle + 1 } else { newer = middle }
        }
        let file = files.get(older.saturating_sub(1)).cloned().unwrap_or_default();
        if older == 0 && !file.is_in_first_file() {
            return Ok(None);
        } else if older == 0 {
            tracing::warn!("the server's log begins after `scan.startup.timestamp-millis`; starting at {}", file.file);
        }
        Ok(Some(file))
    }

    /// Reads the log from `origin` on. The transactions before the time `not_before`, in seconds, are skipped, unless
    /// they are past `end`.
    async fn read_events(&mut self, origin: &ExecutedSet, not_before: i64, end: &FilePosition) -> Result<ScannedLog> {
        let mut events = server_log::stream(&self.config.server, self.server_id, origin, false).await?;
        let (mut scanned, mut place) = (ScannedLog::default(), FilePosition::default());
        while let Some(event) = events.next().await.transpose().map_err(convert_error)? {
            let header = event.header();
            match header.event_type_raw() {
                ROTATE => place = position_after_rotate(&event)?,
                GTID | ANONYMOUS_GTID | TAGGED_GTID | MARIADB_GTID => {
                    place.offset = header.log_pos().saturating_sub(header.event_size()).into();
                    if scanned.first_transaction.is_some()
                        || i64::from(header.timestamp()) >= not_before
                        || place >= *end
                    {
                        scanned.first_transaction.get_or_insert_with(|| place.clone());
                        match event.read_data() {
                            Ok(Some(EventData::GtidEvent(event))) => scanned.gtids.add(gtid_of(&event)),
                            _ => scanned.lacks_gtids = true,
                        }
                    }
                }
                QUERY | COMPRESSED_QUERY if scanned.first_transaction.is_some() => {
                    scanned.ddl_statements.extend(self.parse_ddl(&event).await?)
                }
                code if (has_changes(code) || matches!(code, COMMIT | XA_PREPARE))
                    && scanned.first_transaction.is_none()
                    && not_before == 0 =>
                {
                    return Err(Error::data("that is inside a transaction"));
                }
                _ => {}
            }
        }
        Ok(scanned)
    }

    async fn parse_ddl(&mut self, event: &Event) -> Result<Option<Statement>> {
        use Statement::{Alter, AlterPartitions, Drop, DropDatabase, Redefine, Rename, Unknown};
        let query: QueryEvent = event.read_event().map_err(|error| unreadable_event(event, error))?;
        let sql = statement_text(event, &query)?;
        let (statement, _) = read_statement(self.connection, self.charsets, &query, &sql).await?;
        Ok(matches!(
            statement,
            Alter(..) | AlterPartitions(..) | Drop(_) | DropDatabase(_) | Redefine { .. } | Rename(_) | Unknown(_)
        )
        .then_some(statement))
    }
}

fn cannot_start_error(place: &ExecutedSet, cause: &str) -> Error {
    Error::setup(format!("cannot start at {place}: {cause}"))
        .help("correct the `scan.startup.*` keys, or remove them to copy the tables")
}
