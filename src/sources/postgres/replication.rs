//! The replication connection, which `tokio-postgres` does not offer: the login, and the framing of the stream's
//! messages.

use std::task::Poll;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};

use super::connection::{connection_lost, quote_identifier, server_error, session_setup_sql};
use super::login::{
    AUTHENTICATION_OK, BINDING_REFUSED, CLEARTEXT_PASSWORD, Login, MD5_PASSWORD, METHOD_UNSUPPORTED, SASL,
    application_name, client_error,
};
use super::lsn::Lsn;
use super::socket::Socket;
use crate::error::{Error, Result};
use crate::sources::database::ServerConfig;

const READ_AHEAD: usize = 256 * 1024;
/// The server cannot allocate more than a gibibyte for one message.
const MAX_MESSAGE_BYTES: usize = (1 << 30) + 1024;
/// Each status report to the server asks for a reply, so this much silence means that the connection is dead.
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const PACKET_BATCHING_PAUSE: Duration = Duration::from_millis(10);
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

/// Buffers the messages that arrive from the server.
pub struct MessageReader {
    socket: ReadHalf<Socket>,
    buffer: BytesMut,
    last_received_at: tokio::time::Instant,
    /// Whether any bytes have arrived since the last `PACKET_BATCHING_PAUSE` pause.
    has_received_since_pause: bool,
    user: String,
}

pub type MessageWriter = WriteHalf<Socket>;

impl MessageReader {
    fn missing_bytes(&self) -> usize {
        let length = self.buffer.get(1..5).map_or(4, |mut length| length.get_u32() as usize);
        (1 + length.max(4)).saturating_sub(self.buffer.len())
    }

    /// Waits until the buffer holds a whole message. Cancelling the wait loses nothing.
    pub async fn fill(&mut self) -> Result<()> {
        while let missing @ 1.. = self.missing_bytes() {
            if missing > MAX_MESSAGE_BYTES {
                return Err(connection_lost("the server does not answer as Postgres would"));
            } else if self.buffer.capacity() - self.buffer.len() < missing.max(READ_AHEAD / 4) {
                self.buffer.reserve(missing.max(READ_AHEAD));
            }
            let mut read = std::pin::pin!(self.socket.read_buf(&mut self.buffer));
            let read = match futures::poll!(&mut read) {
                Poll::Ready(read) => read,
                Poll::Pending => {
                    // The server sends each row as a packet, and waking up for each packet costs far more than decoding
                    // it. So the thread sleeps to let packets accumulate. An async sleep would not help, because a
                    // thread that waits on the socket is still woken.
                    if std::mem::take(&mut self.has_received_since_pause) {
                        std::thread::sleep(PACKET_BATCHING_PAUSE);
                    }
                    let timed_read = tokio::time::timeout_at(self.last_received_at + READ_TIMEOUT, read);
                    timed_read.await.map_err(|_| connection_lost("the server has gone silent"))?
                }
            };
            if read.map_err(connection_lost)? == 0 {
                return Err(connection_lost("the server has closed it"));
            }
            (self.last_received_at, self.has_received_since_pause) = (tokio::time::Instant::now(), true);
        }
        Ok(())
    }

    /// Takes the tag and the body of the next message, if the whole message has arrived. An error message from the
    /// server becomes an error.
    pub fn take(&mut self) -> Result<Option<(u8, Bytes)>> {
        self.take_with(server_error)
    }

    /// Like [`Self::take`], but an error message is converted by `convert`, which gets the SQLSTATE, the message's text
    /// and the user's name.
    fn take_with(&mut self, convert: impl FnOnce(&str, &str, &str) -> Error) -> Result<Option<(u8, Bytes)>> {
        if self.missing_bytes() > 0 {
            return Ok(None);
        }
        let (tag, length) = (self.buffer.get_u8(), self.buffer.get_u32() as usize);
        let body = self.buffer.split_to(length.saturating_sub(4)).freeze();
        if tag != b'E' {
            return Ok(Some((tag, body)));
        }
        let field = |kind: u8| body.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(&[kind]));
        let text = |kind| String::from_utf8_lossy(field(kind).unwrap_or_default());
        Err(convert(&text(b'C'), &text(b'M'), &self.user))
    }

    /// Reads and discards input until the server closes the connection.
    pub async fn discard_all(&mut self) {
        let _ = tokio::io::copy(&mut self.socket, &mut tokio::io::sink()).await;
    }

    async fn next(&mut self) -> Result<(u8, Bytes)> {
        self.fill().await?;
        self.take()?.ok_or_else(|| Error::internal("a whole message was expected"))
    }
}

struct ReplicationConnection {
    reader: MessageReader,
    socket: MessageWriter,
}

impl ReplicationConnection {
    async fn open(server: &ServerConfig) -> Result<Self> {
        let login = Login::read(server).await?;
        let mut connection = server.with_connect_timeout(Self::log_in(server, &login)).await?;
        let setup = async {
            connection.send(|out| frontend::query(&session_setup_sql(), out)).await?;
            while connection.reader.next().await?.0 != b'Z' {}
            Ok(())
        };
        server.with_connect_timeout(setup).await?;
        Ok(connection)
    }

    async fn log_in(server: &ServerConfig, login: &Login) -> Result<Self> {
        let socket = Socket::connect(server).await?;
        let channel_binding = socket.channel_binding.clone();
        let (reading, socket) = tokio::io::split(socket);
        let reader = MessageReader {
            socket: reading,
            buffer: BytesMut::new(),
            last_received_at: tokio::time::Instant::now(),
            has_received_since_pause: false,
            user: server.username.clone(),
        };
        let (mut connection, name) = (Self { reader, socket }, application_name(server));
        let mut parameters = vec![
            ("user", server.username.as_str()),
            ("database", server.database.as_deref().unwrap_or_default()),
            ("replication", "database"),
            ("application_name", name.as_str()),
        ];
        parameters.extend(server.parameter("options").map(|options| ("options", options)));
        connection.send(|out| frontend::startup_message(parameters, out)).await?;
        connection.authenticate(server, login, channel_binding).await?;
        while connection.next_login_message(server, login).await?.0 != b'Z' {}
        Ok(connection)
    }

    /// Runs the authentication exchange. The [`Socket`] has already checked that the settings allow the method in the
    /// server's first request. Every later request must be the next step of that method.
    async fn authenticate(&mut self, server: &ServerConfig, login: &Login, binding: Option<Vec<u8>>) -> Result<()> {
        let password = login.password.as_ref().map_or(&[][..], |password| password.0.as_bytes());
        let (method, mut body) = self.next_request(server, login, None).await?;
        match method {
            AUTHENTICATION_OK => return Ok(()),
            CLEARTEXT_PASSWORD => self.send(|out| frontend::password_message(password, out)).await?,
            MD5_PASSWORD => {
                let salt = body.try_get_u32().map_err(connection_lost)?.to_be_bytes();
                let hash = md5_hash(server.username.as_bytes(), password, salt);
                self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
            }
            SASL => {
                let (mechanism, binding) = choose_scram_mechanism(server, &body, binding)?;
                let mut scram = ScramSha256::new(password, binding);
                let failure = |cause: std::io::Error| server.unreachable_error(cause);
                self.send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out)).await?;
                let (_, challenge) = self.next_request(server, login, Some(SASL_CONTINUE)).await?;
                scram.update(&challenge).map_err(failure)?;
                self.send(|out| frontend::sasl_response(scram.message(), out)).await?;
                let (_, proof) = self.next_request(server, login, Some(SASL_FINAL)).await?;
                scram.finish(&proof).map_err(failure)?;
            }
            _ => return Err(client_error(server, METHOD_UNSUPPORTED)),
        }
        self.next_request(server, login, Some(AUTHENTICATION_OK)).await.map(drop)
    }

    /// Returns the code and the data of the next authentication request, which must have the `expected` code.
    async fn next_request(
        &mut self,
        server: &ServerConfig,
        login: &Login,
        expected: Option<u32>,
    ) -> Result<(u32, Bytes)> {
        let (tag, mut body) = self.next_login_message(server, login).await?;
        match body.try_get_u32() {
            Ok(code) if tag == b'R' && expected.is_none_or(|expected| expected == code) => Ok((code, body)),
            _ => Err(server.unreachable_error("the server does not answer as Postgres would")),
        }
    }

    async fn next_login_message(&mut self, server: &ServerConfig, login: &Login) -> Result<(u8, Bytes)> {
        self.reader.fill().await.map_err(|error| client_error(server, &error.to_string()))?;
        let message = self.reader.take_with(|code, message, user| login.server_error(code, message, user))?;
        message.ok_or_else(|| Error::internal("a whole message was expected"))
    }

    async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>) -> Result<()> {
        let mut message = BytesMut::new();
        write(&mut message).map_err(Error::usage)?;
        self.socket.write_all(&message).await.map_err(connection_lost)?;
        self.socket.flush().await.map_err(connection_lost)
    }
}

/// Chooses among the `offered` mechanisms. `binding` is the hash of the server's certificate.
fn choose_scram_mechanism(
    server: &ServerConfig,
    offered: &[u8],
    binding: Option<Vec<u8>>,
) -> Result<(&'static str, ChannelBinding)> {
    let offers = |mechanism: &str| offered.split(|byte| *byte == 0).any(|name| name == mechanism.as_bytes());
    match binding {
        Some(hash) if offers(SCRAM_SHA_256_PLUS) => {
            Ok((SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash)))
        }
        _ if server.parameter("channel_binding") == Some("require") => Err(client_error(server, BINDING_REFUSED)),
        _ if !offers(SCRAM_SHA_256) => Err(client_error(server, METHOD_UNSUPPORTED)),
        Some(_) => Ok((SCRAM_SHA_256, ChannelBinding::unrequested())),
        None => Ok((SCRAM_SHA_256, ChannelBinding::unsupported())),
    }
}

pub async fn check_access(server: &ServerConfig) -> Result<()> {
    let mut connection = ReplicationConnection::open(server).await.map_err(|error| match error.kind() {
        crate::error::Kind::Setup => {
            let user = quote_identifier(&server.username);
            error.help(format!("run `ALTER ROLE {user} REPLICATION` (on RDS, `GRANT rds_replication TO {user}`)"))
        }
        _ => error,
    })?;
    connection.socket.write_all(TERMINATE).await.map_err(connection_lost)
}

pub const TERMINATE: &[u8] = b"X\0\0\0\x04";

/// Quotes an identifier for a replication command. These commands have their own grammar, in which a backslash is never
/// special.
fn quote_replication_name(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A list of names in the form in which the plugin takes its publications.
pub fn name_list(names: &[String]) -> String {
    Vec::from_iter(names.iter().map(|name| quote_replication_name(name))).join(",")
}

/// Starts replication. The server sends the transactions that commit at or after `from`.
pub async fn start(
    server: &ServerConfig,
    slot: &str,
    publications: &[String],
    from: Lsn,
) -> Result<(MessageReader, MessageWriter)> {
    let mut connection = ReplicationConnection::open(server).await?;
    let (slot, names) = (quote_replication_name(slot), name_list(publications).replace('\'', "''"));
    let command =
        format!("START_REPLICATION SLOT {slot} LOGICAL {from} (proto_version '1', publication_names '{names}')");
    connection.send(|out| frontend::query(&command, out)).await?;
    // `W` is the tag of CopyBothResponse, with which the server starts the stream.
    while connection.reader.next().await?.0 != b'W' {}
    Ok((connection.reader, connection.socket))
}

/// Runs one replication command on a connection of its own, and returns the values of its first row, if it has one.
pub async fn query(server: &ServerConfig, command: &str) -> Result<Vec<String>> {
    let mut connection = ReplicationConnection::open(server).await?;
    connection.send(|out| frontend::query(command, out)).await?;
    let mut values = None;
    loop {
        match connection.reader.next().await? {
            (b'D', row) if values.is_none() => values = row_values(&row),
            (b'Z', _) => break,
            _ => {}
        }
    }
    // `max_wal_senders` is usually small, so this waits for the WAL sender to exit before the caller can open another
    // replication connection.
    connection.socket.write_all(TERMINATE).await.map_err(connection_lost)?;
    connection.socket.flush().await.map_err(connection_lost)?;
    let _ = tokio::time::timeout(server.connect_timeout, connection.reader.discard_all()).await;
    Ok(values.unwrap_or_default())
}

/// Parses a `DataRow` message. NULL becomes an empty string.
fn row_values(mut row: &[u8]) -> Option<Vec<String>> {
    let count = row.try_get_u16().ok()?;
    let value = |_| {
        let length = usize::try_from(row.try_get_i32().ok()?).unwrap_or(0);
        Some(String::from_utf8_lossy(row.split_off(..length)?).into_owned())
    };
    (0..count).map(value).collect()
}

/// Has the standbys of Postgres 17 and later keep a copy of an existing slot.
pub async fn enable_failover(server: &ServerConfig, slot: &str) -> Result<()> {
    query(server, &format!("ALTER_REPLICATION_SLOT {} (FAILOVER true)", quote_replication_name(slot))).await.map(drop)
}
