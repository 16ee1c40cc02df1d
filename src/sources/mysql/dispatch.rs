//! Tells the binlog's events apart, and keeps track of the transaction that they belong to.

use std::collections::BTreeSet;

use mysql_async::binlog::events::{Event, EventData, QueryEvent};

use super::connection::lost;
use super::log::MySqlLog;
use super::mariadb::{self, GtidEvent};
use super::position::{AnyGtid, Executed, FilePosition, Gtid};
use super::values::little_endian;
use super::xa::Held;
use crate::changelog::TableId;
use crate::error::{Error, Result};
use crate::host::Millis;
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
    committed: Option<Millis>,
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
        transaction.committed.inspect(|committed| tables.gauges.read_commit_of(*committed, self.host.now()));
        transaction.gtid.into_iter().for_each(|gtid| self.memo.executed.add(gtid));
    }

    pub(super) async fn apply(&mut self, event: &Event, tables: &mut Tables<Self>) -> Result<()> {
        let code = event.header().event_type_raw();
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error::data(format!("the log has an event of type {code} that cannot be read: {cause}"))
                .help("sync into a new warehouse, and report this")
        };
        match code {
            19 | 23..=25 | 30..=32 | 39 | 166..=171 => self.row_event(tables, code, event.data()).await?,
            2 | 165 => {
                let query: QueryEvent = event.read_event().map_err(|error| unreadable(&error))?;
                let inflated = (code == 165)
                    .then(|| mariadb::inflate(query.query_raw()).ok_or_else(|| unreadable(&"it is damaged")));
                self.statement(tables, &query, inflated.transpose()?.as_deref().unwrap_or(query.query_raw())).await?;
            }
            4 => {
                let (offset, name) =
                    without_checksum(event).split_at_checked(8).ok_or_else(|| unreadable(&"it is too short"))?;
                self.offset = little_endian(offset);
                self.reached = FilePosition::new(String::from_utf8_lossy(name).into_owned(), self.offset);
            }
            162 => {
                let header = event.header();
                let start =
                    GtidEvent::parse(event.data(), header.server_id()).ok_or_else(|| unreadable(&"it is too short"))?;
                let transaction =
                    self.begin(Some(AnyGtid::MariaDb(start.gtid)), u64::from(header.timestamp()) * 1_000_000)?;
                (transaction.begun, transaction.changes_nothing) = (!start.standalone, start.changes_nothing);
                transaction.held = start.prepares_xa.then(Held::default);
            }
            16 => self.end_transaction(tables),
            27 => tables.gauges.caught_up(),
            18 => self.copy_all_again(tables, "the server logged a LOAD DATA without its rows").await?,
            26 => self.copy_all_again(tables, "the server reports that changes are missing from its log").await?,
            38 => self.prepare_xa(tables, event.data().first() == Some(&1)).await?,
            // Framing, the context of statements, and the wrapper whose contents the driver yields next.
            3 | 5 | 9 | 11 | 13 | 14 | 15 | 17 | 28 | 29 | 35 | 36 | 37 | 40 | 160 | 161 | 163 | 164 => {}
            _ => match event.read_data().map_err(|error| unreadable(&error))? {
                Some(EventData::GtidEvent(event)) => {
                    let origin = (
                        uuid::Uuid::from_bytes(event.sid()),
                        event.tag().map(|tag| tag.to_string()).unwrap_or_default(),
                    );
                    self.begin(
                        Some(AnyGtid::MySql(Gtid { origin, number: event.gno() })),
                        event.immediate_commit_timestamp(),
                    )?;
                }
                Some(EventData::AnonymousGtidEvent(event)) => {
                    self.begin(None, event.0.immediate_commit_timestamp())?;
                }
                _ if event.header().flags_raw() & IGNORABLE != 0 => {}
                _ => return Err(unreadable(&"the type is unknown")),
            },
        }
        Ok(())
    }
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
