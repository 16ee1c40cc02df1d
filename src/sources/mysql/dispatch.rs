//! Tells the binlog's events apart, and keeps track of the transaction that they belong to.

use std::borrow::Cow;
use std::collections::BTreeSet;

use mysql_async::binlog::BinlogChecksumAlg;
use mysql_async::binlog::events::{self, Event, EventData, ExecuteLoadQueryEvent, QueryEvent};

use super::connection::lost;
use super::log::MySqlLog;
use super::mariadb::{self, GtidEvent};
use super::position::{AnyGtid, Executed, FilePosition, Gtid};
use super::values::little_endian;
use super::xa::Held;
use crate::changelog::TableId;
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::sources::database::Tables;

const IGNORABLE: u16 = 0x80;

#[derive(Default)]
pub struct Transaction {
    pub gtid: Option<AnyGtid>,
    /// Whether it has had a BEGIN. If not, it is a single statement.
    pub begun: bool,
    pub changes_nothing: bool,
    /// For an XA transaction.
    pub held: Option<Held>,
    pub xid: String,
    pub touched: BTreeSet<TableId>,
    pub committed: Option<Millis>,
}

impl MySqlLog {
    fn begin(&mut self, gtid: Option<AnyGtid>, commit_micros: u64) -> Result<&mut Transaction> {
        if self.transaction.is_some() {
            return Err(Error::data(
                "a transaction in the log has no end, or is compressed in a way that cannot be read",
            )
            .help("sync into a new warehouse, and report this"));
        }
        if gtid.is_none() && matches!(self.memo.executed, Executed::Gtids(_)) {
            return Err(lost("the server has stopped assigning GTIDs"));
        }
        let committed = (commit_micros > 0).then_some(Millis((commit_micros / 1000) as i64));
        Ok(self.transaction.insert(Transaction { gtid, committed, ..Transaction::default() }))
    }

    pub(super) fn end_transaction(&mut self, tables: &Tables<Self>) {
        let Some(transaction) = self.transaction.take() else { return };
        self.forget_old_routes();
        self.statement_maps.clear();
        transaction.committed.inspect(|committed| tables.gauges.read_commit_of(*committed, self.env.now()));
        transaction.gtid.into_iter().for_each(|gtid| self.memo.executed.add(gtid));
    }

    pub(super) async fn apply(&mut self, event: &Event, tables: &mut Tables<Self>) -> Result<()> {
        let code = event.header().event_type_raw();
        if is_damaged(event) {
            return Err(Error::data(format!("an event of type {code} fails its checksum")).help(
                "if a new run finds the same, the server's file is damaged: purge it, and the tables are copied again",
            ));
        }
        self.event_time = Millis(i64::from(event.header().timestamp()) * 1000);
        match code {
            19 | 23..=25 | 30..=32 | 39 | 166..=171 => self.row_event(tables, code, event.data()).await?,
            2 | 165 => {
                let query: QueryEvent = event.read_event().map_err(|error| unreadable(event, error))?;
                self.statement(tables, &query, &statement_text(event, &query)?).await?;
            }
            4 => {
                self.reached = next_file(event)?;
                (self.offset, self.file_opened) = (self.reached.offset, None);
            }
            15 => self.file_opened = Some(event.header().timestamp().into()),
            162 => {
                let header = event.header();
                let start = GtidEvent::parse(event.data(), header.server_id())
                    .ok_or_else(|| unreadable(event, "it is too short"))?;
                let transaction =
                    self.begin(Some(AnyGtid::MariaDb(start.gtid)), u64::from(header.timestamp()) * 1_000_000)?;
                (transaction.begun, transaction.changes_nothing) = (!start.standalone, start.changes_nothing);
                transaction.held = start.prepares_xa.then(Held::default);
                self.check_sequence(tables, start.gtid).await?;
            }
            16 => self.end_transaction(tables),
            27 => tables.gauges.caught_up(),
            18 => {
                let load: ExecuteLoadQueryEvent = event.read_event().map_err(|error| unreadable(event, error))?;
                let query = QueryEvent::new(load.status_vars_raw(), load.schema_raw());
                self.statement(tables, &query, load.query_raw()).await?;
            }
            26 => {
                self.copy_all_again(tables, "the server reports that changes are missing from its log").await?;
                // MySQL gives it a GTID, and no commit.
                self.end_transaction(tables);
            }
            38 => self.prepare_xa(tables, event.data().first() == Some(&1)).await?,
            // Framing, the context of statements, and the wrapper whose contents the driver yields next.
            3 | 5 | 9 | 11 | 13 | 14 | 17 | 28 | 29 | 35 | 36 | 37 | 40 | 160 | 161 | 163 | 164 => {}
            _ => match event.read_data().map_err(|error| unreadable(event, error))? {
                Some(EventData::GtidEvent(event)) => {
                    self.begin(Some(AnyGtid::MySql(gtid_of(&event))), event.immediate_commit_timestamp())?;
                }
                Some(EventData::AnonymousGtidEvent(event)) => {
                    self.begin(None, event.0.immediate_commit_timestamp())?;
                }
                _ if event.header().flags_raw() & IGNORABLE != 0 => {}
                _ => return Err(unreadable(event, "the type is unknown")),
            },
        }
        Ok(())
    }
}

/// Neither the server nor the driver compares checksums. This does, for the events that hold rows and statements.
fn is_damaged(event: &Event) -> bool {
    const HEADER_AND_CHECKSUM: usize = 19 + 4;
    matches!(event.header().event_type_raw(), 2 | 19 | 23..=25 | 30..=32 | 39 | 40 | 165..=171)
        // Those inside a compressed transaction have none.
        && event.header().event_size() as usize == event.data().len() + HEADER_AND_CHECKSUM
        && event.checksum() != Some(event.calc_checksum(BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32).to_le_bytes())
}

pub fn unreadable(event: &Event, cause: impl std::fmt::Display) -> Error {
    Error::data(format!(
        "the log has an event of type {} that cannot be read: {cause}",
        event.header().event_type_raw()
    ))
    .help("sync into a new warehouse, and report this")
}

pub fn gtid_of(event: &events::GtidEvent) -> Gtid {
    let tag = event.tag().map(|tag| tag.to_string()).unwrap_or_default();
    Gtid { origin: (uuid::Uuid::from_bytes(event.sid()), tag), number: event.gno() }
}

pub fn statement_text<'a>(event: &Event, query: &'a QueryEvent) -> Result<Cow<'a, [u8]>> {
    match event.header().event_type_raw() {
        165 => mariadb::inflate(query.query_raw()).map(Cow::Owned).ok_or_else(|| unreadable(event, "it is damaged")),
        _ => Ok(query.query_raw().into()),
    }
}

/// Where a rotate event says that the log goes on.
pub fn next_file(event: &Event) -> Result<FilePosition> {
    let parts = without_checksum(event).split_at_checked(8);
    let (offset, name) = parts.ok_or_else(|| unreadable(event, "it is too short"))?;
    Ok(FilePosition::new(String::from_utf8_lossy(name).into_owned(), little_endian(offset)))
}

/// MariaDB names the first file before it says that events have checksums, so the driver leaves that one on.
fn without_checksum(event: &Event) -> &[u8] {
    let Some((body, checksum)) = event.data().split_last_chunk() else { return event.data() };
    let (header, mut crc) = (event.header(), flate2::Crc::new());
    crc.update(&header.timestamp().to_le_bytes());
    crc.update(&[header.event_type_raw()]);
    [header.server_id(), header.event_size(), header.log_pos()].iter().for_each(|it| crc.update(&it.to_le_bytes()));
    crc.update(&header.flags_raw().to_le_bytes());
    crc.update(body);
    if crc.sum().to_le_bytes() == *checksum { body } else { event.data() }
}
