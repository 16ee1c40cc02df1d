//! SQL connections to Postgres, as opposed to replication connections. This module also quotes names and values, and
//! adds remedies to the server's errors.

use std::time::Duration;

use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Config, Row, SimpleQueryMessage};

use super::locks::LOCK_TIMEOUT_HELP;
use super::login::{Login, application_name, client_error};
use super::lsn::Lsn;
use super::socket::{AlreadyNegotiated, Socket};
use super::standby;
use crate::changelog::TableId;
use crate::error::{Error, Result, cause_chain};
use crate::sources::database::{Ping, ServerConfig};

/// These settings give values the same text form on every server. With `row_security` off, a copy fails if a row-level
/// security policy applies, instead of silently missing rows.
const SESSION_SETTINGS: [(&str, &str); 14] = [
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO,YMD"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("row_security", "off"),
    ("statement_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("lock_timeout", "0"),
    ("jit", "off"),
    // inlet's own statements must not wait for a synchronous standby, which may be down.
    ("synchronous_commit", "local"),
    // While the server decodes a long transaction that has nothing to send, it replies only after half of this timeout.
    ("wal_sender_timeout", "60s"),
];
/// Turns `transaction_timeout` off if the server has that setting. A plain `SET` would fail before version 17.
const NO_TRANSACTION_TIMEOUT: &str =
    "SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'transaction_timeout'";

/// The remedy for an object that the server does not find. Callers also recognize the error by this text.
pub const MISSING_OBJECT_HELP: &str = "check in the server's log what has dropped that object";

/// The statements that every session starts with. The settings are not sent as start-up parameters, because proxies
/// drop or refuse those.
pub fn session_setup_sql() -> String {
    String::from_iter(SESSION_SETTINGS.map(|(name, value)| format!("SET {name} = '{value}';"))) + NO_TRANSACTION_TIMEOUT
}

pub struct Connection {
    pub client: Client,
    user: String,
}

impl Connection {
    pub async fn open(server: &ServerConfig) -> Result<Self> {
        let (login, mut config) = (Login::read(server).await?, Config::new());
        config.user(&server.username).application_name(application_name(server));
        config.dbname(server.database.as_deref().unwrap_or_default());
        // The socket has already negotiated TLS, or decided against it. These two settings keep the driver from sending
        // a TLS request of its own.
        config.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct);
        if server.parameter("channel_binding") == Some("require") {
            config.channel_binding(ChannelBinding::Require);
        }
        if let Some(options) = server.parameter("options") {
            config.options(options);
        }
        if let Some(password) = &login.password {
            config.password(&password.0);
        }
        let refused = |error: tokio_postgres::Error| match (error.as_db_error(), cause_chain(&error)) {
            (Some(reply), _) => login.server_error(reply.code().code(), reply.message(), &server.username),
            (None, cause) if cause.contains("password missing") => {
                login.server_error("28P01", "the server asks for a password", "")
            }
            (None, cause) => client_error(server, &cause),
        };
        let connecting = async {
            config
                .connect_raw(Socket::connect(server).await?.with_copy_batching(), AlreadyNegotiated)
                .await
                .map_err(refused)
        };
        let (client, driver) = server.with_connect_timeout(connecting).await?;
        // The driver's result can be ignored: if the driver fails, so does the next call on the client.
        tokio::spawn(driver);
        let connection = Self { client, user: server.username.clone() };
        server.with_connect_timeout(connection.execute(&session_setup_sql())).await?;
        Ok(connection)
    }

    pub async fn execute(&self, sql: &str) -> Result<()> {
        self.client.batch_execute(sql).await.map_err(|error| self.convert_error(error))
    }

    pub async fn query_all(&self, sql: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>> {
        self.client.query(sql, parameters).await.map_err(|error| self.convert_error(error))
    }

    pub async fn query_one(&self, sql: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<Row> {
        self.client.query_one(sql, parameters).await.map_err(|error| self.convert_error(error))
    }

    /// The first row, with each value in its type's text form.
    pub async fn first_row_as_text(&self, sql: &str) -> Result<Option<Vec<Option<String>>>> {
        let replies = self.client.simple_query(sql).await.map_err(|error| self.convert_error(error))?;
        Ok(replies.iter().find_map(|reply| match reply {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|index| row.get(index).map(String::from)).collect())
            }
            _ => None,
        }))
    }

    /// Returns the current insert position of the WAL. Every transaction that has committed so far lies before it. On
    /// a standby, it is the position that has been replayed.
    pub async fn wal_insert_position(&self) -> Result<Lsn> {
        self.current_position("pg_current_wal_insert_lsn()").await
    }

    /// Returns a WAL position after every visible transaction. A replication stream reaches this position even if
    /// nothing more is written to the database.
    pub async fn log_end(&self) -> Result<Lsn> {
        // A replication stream carries only flushed WAL. If some WAL is not flushed yet, the query emits an empty
        // logical message, whose commit causes a flush.
        let sql = "CASE WHEN pg_current_wal_flush_lsn() >= pg_current_wal_insert_lsn() THEN pg_current_wal_flush_lsn()
                        ELSE pg_logical_emit_message(true, 'inlet', '') END";
        self.current_position(sql).await
    }

    async fn current_position(&self, on_primary: &str) -> Result<Lsn> {
        let sql = format!("SELECT CASE WHEN NOT pg_is_in_recovery() THEN {on_primary} END::text");
        match self.query_one(&sql, &[]).await?.get::<_, Option<String>>(0) {
            Some(position) => position.parse(),
            None => standby::position_after_visible_commits(self).await,
        }
    }

    /// On a standby, returns a position before which every transaction is visible. `None` on a primary.
    pub async fn replay_position(&self) -> Result<Option<Lsn>> {
        let sql = "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() END::text";
        self.query_one(sql, &[]).await?.get::<_, Option<&str>>(0).map(str::parse).transpose()
    }

    /// Waits until `sql` returns no row.
    pub async fn wait_while(&self, sql: &str, parameters: &[&(dyn ToSql + Sync)], what: &str) -> Result<()> {
        for attempt in 0u64.. {
            if self.query_all(sql, parameters).await?.is_empty() {
                break;
            }
            // This logs after about six seconds, and then about once a minute.
            if attempt % 200 == 50 {
                tracing::info!("waiting for {what}");
            }
            tokio::time::sleep(Duration::from_millis((5 * attempt).min(300))).await;
        }
        Ok(())
    }

    pub fn convert_error(&self, error: tokio_postgres::Error) -> Error {
        match error.as_db_error() {
            Some(reply) => server_error(reply.code().code(), reply.message(), &self.user),
            None => connection_lost(cause_chain(&error)),
        }
    }
}

impl Ping for Connection {
    async fn ping(&mut self) -> Result<()> {
        self.execute("").await
    }
}

pub fn connection_lost(cause: impl std::fmt::Display) -> Error {
    Error::unreachable(format!("the connection to Postgres is lost: {cause}")).help("check the server and the network")
}

/// Converts a server error into an inlet error. The SQLSTATE `code` decides its kind and its remedy.
pub fn server_error(code: &str, message: &str, user: &str) -> Error {
    let (user, message) = (quote_identifier(user), format!("Postgres says: {message}"));
    match code {
        "28000" => {
            Error::setup(message).help("check that the role exists and may log in, and that pg_hba.conf admits it")
        }
        "3D000" => Error::setup(message).help("correct the name of the database"),
        "42501" => Error::setup(message).help(format!("grant {user} what docs/sources/postgres.md lists")),
        "53400" => Error::setup(message).help("raise max_replication_slots, or drop a slot that is no longer used"),
        "53300" => Error::unreachable(message).help("raise max_connections or max_wal_senders"),
        "55P03" => Error::unreachable(message).help(LOCK_TIMEOUT_HELP),
        "42704" => Error::data(message).help(MISSING_OBJECT_HELP),
        // These errors are worth a retry: broken connections, conflicts with other sessions, a lack of disk or memory,
        // shutdowns, and a removed WAL file.
        _ if ["08", "40", "53100", "53200", "55006", "57", "58P01"].iter().any(|class| code.starts_with(class)) => {
            Error::unreachable(message).help("check the server's log")
        }
        _ => Error::data(message).help("check the server's log"),
    }
}

pub fn quote_identifier(name: &str) -> String {
    escape_identifier(name)
}

pub fn qualified_name(table: &TableId) -> String {
    format!("{}.{}", quote_identifier(&table.database), quote_identifier(&table.table))
}

/// Returns SQL that gives `value` in the text form that the replication stream uses. `format()` always calls the type's
/// output function, whereas a cast to text may not.
pub fn output_text_sql(value: &str) -> String {
    format!("CASE WHEN num_nulls({value}) = 0 THEN format('%s', {value}) END")
}

pub fn quote_literal(text: &str) -> String {
    escape_literal(text)
}
