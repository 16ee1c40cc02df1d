//! SQL connections to Postgres, as opposed to replication connections. This module also quotes names and values, and
//! adds remedies to the server's errors.

use std::time::Duration;

use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio_postgres::config::SslMode;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Config, Row, SimpleQueryMessage};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::lsn::Lsn;
use super::socket::{CLEARTEXT_REFUSED, Socket, cleartext_refusal, is_unix_socket};
use crate::changelog::TableId;
use crate::error::{Error, Result, cause_chain};
use crate::sources::database::{Ping, ServerConfig};
use crate::sources::tls::TlsMode;

/// These settings give values the same text form on every server. With `row_security` off, a copy fails if a row-level
/// security policy applies, instead of silently missing rows.
pub const SESSION_SETTINGS: [(&str, &str); 13] = [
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
pub const NO_TRANSACTION_TIMEOUT: &str =
    "SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'transaction_timeout'";

pub struct Connection {
    pub client: Client,
    user: String,
}

impl Connection {
    pub async fn open(server: &ServerConfig) -> Result<Self> {
        let mut config = Config::new();
        config.user(&server.username).application_name("inlet");
        config.dbname(server.database.as_deref().unwrap_or_default());
        config.ssl_mode(match server.tls.mode {
            // Postgres does not support TLS on a Unix socket, and `psql` does not ask for it there either.
            _ if is_unix_socket(server) => SslMode::Disable,
            TlsMode::Disable => SslMode::Disable,
            TlsMode::Prefer => SslMode::Prefer,
            _ => SslMode::Require,
        });
        if let Some(password) = &server.password {
            config.password(&password.0);
        }
        let mut tls = MakeRustlsConnect::new(server.tls.client_config()?);
        let tls = MakeTlsConnect::<Socket>::make_tls_connect(&mut tls, &server.hostname).map_err(Error::usage)?;
        let refused = |error: tokio_postgres::Error| match (error.as_db_error(), cause_chain(&error)) {
            (Some(reply), _) => server_error(reply.code().code(), reply.message(), &server.username),
            (None, cause) if cause.contains("password missing") => {
                server_error("28P01", "the server asks for a password", "")
            }
            (None, cause) if cause.contains(CLEARTEXT_REFUSED) => cleartext_refusal(server),
            (None, cause) if cause.contains("TLS") => {
                server.unreachable_error(cause).help("check sslmode and sslrootcert")
            }
            (None, cause) => server.unreachable_error(cause),
        };
        let connecting = async {
            let socket = Socket::connect(server).await.map_err(|error| server.unreachable_error(error))?;
            config.connect_raw(socket, tls).await.map_err(refused)
        };
        let (client, driver) = server.with_connect_timeout(connecting).await?;
        // The driver's result can be ignored: if the driver fails, so does the next call on the client.
        tokio::spawn(driver);
        let connection = Self { client, user: server.username.clone() };
        let settings = String::from_iter(SESSION_SETTINGS.map(|(name, value)| format!("SET {name} = '{value}';")));
        connection.execute(&(settings + NO_TRANSACTION_TIMEOUT)).await?;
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

    /// Returns the current insert position of the WAL. Every transaction that has committed so far lies before it.
    pub async fn wal_insert_position(&self) -> Result<Lsn> {
        self.query_one("SELECT pg_current_wal_insert_lsn()::text", &[]).await?.get::<_, &str>(0).parse()
    }

    /// Returns a WAL position after every visible transaction. A replication stream reaches this position even if
    /// nothing more is written to the database.
    pub async fn log_end(&self) -> Result<Lsn> {
        // A replication stream carries only flushed WAL. If some WAL is not flushed yet, the query emits an empty
        // logical message, whose commit causes a flush.
        let sql =
            "SELECT CASE WHEN pg_current_wal_flush_lsn() >= pg_current_wal_insert_lsn() THEN pg_current_wal_flush_lsn()
                               ELSE pg_logical_emit_message(true, 'inlet', '') END::text";
        self.query_one(sql, &[]).await?.get::<_, &str>(0).parse()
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
        "28P01" => Error::setup(message).help("correct the user or the password, which may also come from PGPASSWORD"),
        "28000" => {
            Error::setup(message).help("check that the role exists and may log in, and that pg_hba.conf admits it")
        }
        "3D000" => Error::setup(message).help("correct the name of the database"),
        "42501" => Error::setup(message).help(format!("grant {user} what docs/sources/postgres.md lists")),
        "53400" => Error::setup(message).help("raise max_replication_slots, or drop a slot that is no longer used"),
        "53300" => Error::unreachable(message).help("raise max_connections or max_wal_senders"),
        // These errors are worth a retry: broken connections, conflicts with other sessions, a lack of disk or memory,
        // shutdowns, and a removed WAL file.
        _ if ["08", "40", "53100", "53200", "55006", "55P03", "57", "58P01"]
            .iter()
            .any(|class| code.starts_with(class)) =>
        {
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
