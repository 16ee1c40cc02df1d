//! The replication connection, which `tokio-postgres` does not offer: the login, and the framing of the stream's
//! messages.

use std::task::Poll;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::TcpStream;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::connection::{NO_TRANSACTION_TIMEOUT, SESSION_SETTINGS, connection_lost, quote_identifier, server_error};
use super::lsn::Lsn;
use super::socket::{allows_cleartext_password, cleartext_refusal};
use crate::error::{Error, Result};
use crate::sources::database::ServerConfig;
use crate::sources::tls::TlsMode;

const READ_AHEAD: usize = 256 * 1024;
/// The server cannot allocate more than a gibibyte for one message.
const MAX_MESSAGE_BYTES: usize = (1 << 30) + 1024;
/// Each status report to the server asks for a reply, so this much silence means that the connection is dead.
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const PACKET_BATCHING_PAUSE: Duration = Duration::from_millis(10);

pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send + Sync {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Socket for T {}

/// Buffers the messages that arrive from the server.
pub struct MessageReader {
    socket: ReadHalf<Box<dyn Socket>>,
    buffer: BytesMut,
    last_received_at: tokio::time::Instant,
    /// Whether any bytes have arrived since the last `PACKET_BATCHING_PAUSE` pause.
    has_received_since_pause: bool,
    user: String,
}

pub type MessageWriter = WriteHalf<Box<dyn Socket>>;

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
        Err(server_error(&text(b'C'), &text(b'M'), &self.user))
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
        let (socket, is_encrypted) = connect_socket(server).await?;
        let (reading, socket) = tokio::io::split(socket);
        let reader = MessageReader {
            socket: reading,
            buffer: BytesMut::new(),
            last_received_at: tokio::time::Instant::now(),
            has_received_since_pause: false,
            user: server.username.clone(),
        };
        let mut login = Self { reader, socket };
        let parameters = [
            ("user", server.username.as_str()),
            ("database", server.database.as_deref().unwrap_or_default()),
            ("replication", "database"),
            ("application_name", "inlet"),
            ("client_encoding", "UTF8"),
        ];
        login.send(|out| frontend::startup_message(parameters.into_iter().chain(SESSION_SETTINGS), out)).await?;
        // After the login, and after each query, the server sends ReadyForQuery, whose tag is `Z`.
        login.log_in(server, is_encrypted).await?;
        while login.reader.next().await?.0 != b'Z' {}
        login.send(|out| frontend::query(NO_TRANSACTION_TIMEOUT, out)).await?;
        while login.reader.next().await?.0 != b'Z' {}
        Ok(login)
    }

    async fn log_in(&mut self, server: &ServerConfig, is_encrypted: bool) -> Result<()> {
        let password = server.password.as_ref().map_or(&[][..], |password| password.0.as_bytes());
        let mut scram = ScramSha256::new(password, ChannelBinding::unsupported());
        let scram_error =
            |cause| Error::setup(format!("cannot log in to Postgres: {cause}")).help("check the password");
        loop {
            let (_, mut body) = self.reader.next().await?;
            // The codes are 0 for success, 3 for a cleartext password, 5 for MD5, and 10 to 12 for the steps of SCRAM.
            match body.try_get_u32().map_err(connection_lost)? {
                0 => return Ok(()),
                3 if !is_encrypted && !allows_cleartext_password(server) => return Err(cleartext_refusal(server)),
                3 => self.send(|out| frontend::password_message(password, out)).await?,
                5 => {
                    let hash = md5_hash(
                        server.username.as_bytes(),
                        password,
                        body.try_get_u32().map_err(connection_lost)?.to_be_bytes(),
                    );
                    self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
                }
                10 => self.send(|out| frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)).await?,
                11 => {
                    scram.update(&body).map_err(scram_error)?;
                    self.send(|out| frontend::sasl_response(scram.message(), out)).await?;
                }
                12 => scram.finish(&body).map_err(scram_error)?,
                _ => {
                    return Err(Error::setup("Postgres asks for a way to log in that is not supported")
                        .help("use scram-sha-256"));
                }
            }
        }
    }

    async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>) -> Result<()> {
        let mut message = BytesMut::new();
        write(&mut message).map_err(Error::usage)?;
        self.socket.write_all(&message).await.map_err(connection_lost)?;
        self.socket.flush().await.map_err(connection_lost)
    }
}

/// Connects to the server, and also returns whether the connection is encrypted.
async fn connect_socket(server: &ServerConfig) -> Result<(Box<dyn Socket>, bool)> {
    let unreachable = |error| server.unreachable_error(error);
    #[cfg(unix)]
    if server.hostname.starts_with('/') {
        let path = format!("{}/.s.PGSQL.{}", server.hostname, server.port);
        return Ok((Box::new(tokio::net::UnixStream::connect(path).await.map_err(unreachable)?), false));
    }
    let mut tcp = TcpStream::connect((server.hostname.as_str(), server.port)).await.map_err(unreachable)?;
    tcp.set_nodelay(true).map_err(unreachable)?;
    if server.tls.mode == TlsMode::Disable {
        return Ok((Box::new(tcp), false));
    }
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    tcp.write_all(&request).await.map_err(unreachable)?;
    match tcp.read_u8().await.map_err(unreachable)? {
        b'S' => {
            let mut tls = MakeRustlsConnect::new(server.tls.client_config()?);
            let tls =
                MakeTlsConnect::<TcpStream>::make_tls_connect(&mut tls, &server.hostname).map_err(Error::usage)?;
            Ok((Box::new(tls.connect(tcp).await.map_err(unreachable)?), true))
        }
        _ if server.tls.mode == TlsMode::Prefer => Ok((Box::new(tcp), false)),
        _ => Err(server.unreachable_error("the server offers no TLS")),
    }
}

pub async fn check_access(server: &ServerConfig) -> Result<()> {
    let mut login =
        server.with_connect_timeout(ReplicationConnection::open(server)).await.map_err(|error| match error.kind() {
            crate::error::Kind::Setup => {
                let user = quote_identifier(&server.username);
                error.help(format!("run `ALTER ROLE {user} REPLICATION` (on RDS, `GRANT rds_replication TO {user}`)"))
            }
            _ => error,
        })?;
    login.socket.write_all(TERMINATE).await.map_err(connection_lost)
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
    let mut login = server.with_connect_timeout(ReplicationConnection::open(server)).await?;
    let (slot, names) = (quote_replication_name(slot), name_list(publications).replace('\'', "''"));
    let command =
        format!("START_REPLICATION SLOT {slot} LOGICAL {from} (proto_version '1', publication_names '{names}')");
    login.send(|out| frontend::query(&command, out)).await?;
    // `W` is the tag of CopyBothResponse, with which the server starts the stream.
    while login.reader.next().await?.0 != b'W' {}
    Ok((login.reader, login.socket))
}
