//! The replication slot, which makes the server keep its log until the lake has it.

use std::time::Duration;

use super::connection::Connection;
use super::login::IS_INLET_SESSION;
use super::lsn::Lsn;
use crate::error::{Error, Result};

const MAX_WAIT_ATTEMPTS: u32 = 100;
/// The default of `max_wal_size`. A busy server keeps about this much log even without a slot.
const MUCH_LOG_BYTES: u64 = 1 << 30;

pub struct Slot<'a> {
    pub connection: &'a Connection,
    pub name: &'a str,
}

pub struct SlotState {
    /// Whether the slot is a logical one of the connection's database.
    pub is_in_this_database: bool,
    pub uses_pgoutput: bool,
    pub is_active: bool,
    /// Whether the server has discarded log that the slot needs.
    pub is_lost: bool,
    /// Whether standbys keep a copy of the slot, as they can from Postgres 17 on.
    pub is_failover: bool,
    /// Whether the server is a standby, and the slot is its copy of the primary's. It cannot be read before a promotion.
    pub is_synchronized_copy: bool,
    /// The position that the slot's last reader has confirmed. `None` while the slot is being created.
    pub confirmed_position: Option<Lsn>,
    /// How many bytes of log the server retains for the slot.
    pub retained_bytes: Option<u64>,
    /// How many more bytes of log the slot can hold before it is lost. `None` without a `max_slot_wal_keep_size`.
    spare_bytes: Option<u64>,
}

impl SlotState {
    /// Whether the slot holds [`MUCH_LOG_BYTES`], or a quarter of what the server allows it to hold.
    pub fn holds_much_log(&self) -> bool {
        let limit = self.spare_bytes.map_or(MUCH_LOG_BYTES, |spare| MUCH_LOG_BYTES.min(spare / 3));
        self.retained_bytes.is_some_and(|bytes| bytes >= limit)
    }
}

const SLOT_STATES_SQL: &str = "
    SELECT slot_name::text, database IS NOT DISTINCT FROM current_database(), plugin IS NOT DISTINCT FROM 'pgoutput',
           active, wal_status IS NOT DISTINCT FROM 'lost', to_jsonb(s) ->> 'failover' IS NOT DISTINCT FROM 'true',
           confirmed_flush_lsn::text,
           (CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END - restart_lsn)::int8,
           pg_is_in_recovery() AND to_jsonb(s) ->> 'synced' IS NOT DISTINCT FROM 'true', safe_wal_size
    FROM pg_replication_slots s WHERE slot_name = $1 OR ($1 IS NULL AND database = current_database())";

/// The slot of this name, or all slots of the connection's database.
async fn read_states(connection: &Connection, name: Option<&str>) -> Result<Vec<(String, SlotState)>> {
    let state = |row: &tokio_postgres::Row| {
        let state = SlotState {
            is_in_this_database: row.get(1),
            uses_pgoutput: row.get(2),
            is_active: row.get(3),
            is_lost: row.get(4),
            is_failover: row.get(5),
            is_synchronized_copy: row.get(8),
            confirmed_position: row.get::<_, Option<&str>>(6).map(str::parse).transpose()?,
            retained_bytes: row.get::<_, Option<i64>>(7).map(|bytes| bytes.max(0).unsigned_abs()),
            spare_bytes: row.get::<_, Option<i64>>(9).map(|bytes| bytes.max(0).unsigned_abs()),
        };
        Ok((row.get(0), state))
    };
    connection.query_all(SLOT_STATES_SQL, &[&name]).await?.iter().map(state).collect()
}

pub async fn list_in_database(connection: &Connection) -> Result<Vec<(String, SlotState)>> {
    read_states(connection, None).await
}

impl Slot<'_> {
    /// Returns `None` if the server has no such slot.
    pub async fn state(&self) -> Result<Option<SlotState>> {
        Ok(read_states(self.connection, Some(self.name)).await?.pop().map(|(_, state)| state))
    }

    /// Terminates the inlet session that holds the pipeline's slot. That session belongs to a process that has died, or
    /// that this process has fenced. The session of another program is never terminated.
    pub async fn terminate_own_reader(&self) -> Result<()> {
        self.wait_for_reader(true).await
    }

    /// Waits a few seconds for the slot's reader to disconnect, and fails if it does not.
    pub async fn wait_until_free(&self) -> Result<()> {
        self.wait_for_reader(false).await
    }

    async fn wait_for_reader(&self, ends_session: bool) -> Result<()> {
        let sql = &format!(
            "SELECT CASE WHEN $2 AND {IS_INLET_SESSION} AND a.usename = current_user
                                AND a.datname = current_database() THEN pg_terminate_backend(a.pid) END
                   FROM pg_replication_slots s JOIN pg_stat_activity a ON a.pid = s.active_pid WHERE s.slot_name = $1"
        );
        for _ in 0..MAX_WAIT_ATTEMPTS {
            if self.connection.query_all(sql, &[&self.name, &ends_session]).await?.is_empty() {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Err(Error::unreachable(format!("the replication slot {} is in use", self.name))
            .help("stop the program that reads it, or choose another slot.name"))
    }

    /// Whether the slot can still send every transaction from `position` on.
    pub async fn can_stream_from(&self, position: Lsn) -> Result<bool> {
        let sql = "SELECT FROM pg_replication_slots WHERE slot_name = $1 AND database = current_database()
                   AND wal_status <> 'lost' AND confirmed_flush_lsn <= $2::text::pg_lsn";
        Ok(!self.connection.query_all(sql, &[&self.name, &position.to_string()]).await?.is_empty())
    }

    /// Returns the position that the slot's last reader has confirmed. Fails if inlet cannot read the slot from there.
    pub async fn confirmed_position(&self) -> Result<Lsn> {
        let cause = match self.state().await?.filter(|slot| slot.is_in_this_database) {
            Some(slot) if !slot.uses_pgoutput => "its plugin is not pgoutput",
            Some(slot) if slot.is_lost => "the server has discarded its log",
            Some(SlotState { confirmed_position: Some(position), .. }) => return Ok(position),
            _ => "this database has no such slot",
        };
        Err(Error::setup(format!("cannot carry on from the replication slot {}: {cause}", self.name))
            .help("correct `slot.name`, or remove `scan.startup.mode` to copy the tables"))
    }

    /// The oids of the tables whose columns or publications may have changed since the slot's position. The slot only
    /// shows the oldest catalog version that it retains, so the result can include changes from shortly before that
    /// position.
    pub async fn redefined_tables(&self, publication: &str) -> Result<Vec<u32>> {
        let sql = "SELECT DISTINCT c.relation FROM pg_replication_slots s,
                       (SELECT attrelid AS relation, xmin AS written FROM pg_attribute WHERE attnum > 0
                        UNION ALL SELECT prrelid, xmin FROM pg_publication_rel
                        UNION ALL SELECT t.oid, p.xmin FROM pg_class t, pg_publication p WHERE p.pubname = $2
                        UNION ALL SELECT inhparent, xmin FROM pg_inherits) c
                   WHERE s.slot_name = $1 AND age(c.written) <= age(s.catalog_xmin) AND age(c.written) >= 0";
        Ok(self.connection.query_all(sql, &[&self.name, &publication]).await?.iter().map(|row| row.get(0)).collect())
    }

    /// Lets the server discard its log before `position`. No session may be reading the slot.
    pub async fn advance(&self, position: Lsn) -> Result<()> {
        let sql = "SELECT pg_replication_slot_advance(slot_name, $2::text::pg_lsn) IS NULL FROM pg_replication_slots
                   WHERE slot_name = $1 AND wal_status <> 'lost' AND confirmed_flush_lsn <= $2::text::pg_lsn";
        if self.connection.query_all(sql, &[&self.name, &position.to_string()]).await?.is_empty() {
            return Err(Error::unreachable(format!(
                "the replication slot {} was lost, or something else has advanced it",
                self.name
            ))
            .help("run inlet again, which copies the tables again"));
        }
        Ok(())
    }

    /// Renames the slot by copying it and dropping the original. This needs one free replication slot for a moment.
    pub async fn rename(&self, name: &str) -> Result<()> {
        let copy = "SELECT pg_copy_logical_replication_slot(slot_name, $2) IS NULL FROM pg_replication_slots
                    WHERE slot_name = $1 AND wal_status <> 'lost'
                    AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $2)";
        let copied = self.connection.query_all(copy, &[&self.name, &name]).await;
        copied.map_err(|error| error.with_context(format!("cannot rename the replication slot {}", self.name)))?;
        self.remove().await.map(drop)
    }

    /// Drops the slot, and returns whether it was there.
    pub async fn remove(&self) -> Result<bool> {
        let sql = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots
                    WHERE slot_name = $1 AND database = current_database()";
        self.connection.query_all(sql, &[&self.name]).await.map(|slots| !slots.is_empty())
    }

    /// Creates the slot, and returns where it starts.
    pub async fn create(&self, fails_over: bool) -> Result<Lsn> {
        tracing::info!(
            "creating the replication slot {}, once the transactions that are running have ended",
            self.name
        );
        let failover = if fails_over { ", failover => true" } else { "" };
        let create = format!("SELECT lsn::text FROM pg_create_logical_replication_slot($1, 'pgoutput'{failover})");
        let created = self.connection.query_one(&create, &[&self.name]).await;
        created.map_err(|error| error.with_context("cannot create a replication slot"))?.get::<_, &str>(0).parse()
    }
}
