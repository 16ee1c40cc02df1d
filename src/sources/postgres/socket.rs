//! The socket of every connection to Postgres, with TLS already negotiated.
//!
//! `tokio-postgres` accepts any authentication method that the server asks for, and has no setting to restrict that. So
//! the socket inspects the server's first bytes, and fails before its reader sees a request that the settings forbid.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use rustls::pki_types::ServerName;
use rustls::version::{TLS12, TLS13};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};
use tokio_rustls::TlsConnector;

use super::copy_batching::CopyBatching;
use super::login::forbidden_methods;
use crate::error::{Error, Result};
use crate::sources::database::ServerConfig;
use crate::sources::tls::{TlsMode, channel_binding_hash, handshake_help};

/// The length of the start of an authentication request: the tag `R`, the message's length, and the method's code.
const REQUEST_BYTES: usize = 9;

trait Transport: AsyncRead + AsyncWrite + Unpin + Send + Sync {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Transport for T {}

pub struct Socket {
    transport: Box<dyn Transport>,
    /// The hash of the server's certificate, if SCRAM is to bind the login to this TLS connection.
    pub channel_binding: Option<Vec<u8>>,
    forbidden_methods: Vec<(u32, &'static str)>,
    /// Up to [`REQUEST_BYTES`] of what the server has sent first.
    first_bytes: Vec<u8>,
    copy_batching: Option<CopyBatching>,
}

impl Socket {
    pub async fn connect(server: &ServerConfig) -> Result<Self> {
        let unreachable = |error: io::Error| server.unreachable_error(error);
        // Postgres does not support TLS on a Unix socket, and `psql` does not ask for it there either.
        #[cfg(unix)]
        if server.is_unix_socket() {
            let path = format!("{}/.s.PGSQL.{}", server.hostname, server.port);
            return Self::new(server, tokio::net::UnixStream::connect(path).await.map_err(unreachable)?, false);
        }
        let mut tcp = connect_tcp(server).await.map_err(unreachable)?;
        let is_direct = server.parameter("sslnegotiation") == Some("direct");
        if server.tls.mode == TlsMode::Disable {
            return Self::new(server, tcp, false);
        } else if !is_direct && !request_tls(&mut tcp).await.map_err(unreachable)? {
            return match server.tls.mode {
                TlsMode::Prefer => Self::new(server, tcp, false),
                _ => Err(server.unreachable_error("the server offers no TLS").help("check sslmode and sslrootcert")),
            };
        }
        let name = ServerName::try_from(server.hostname.clone())
            .map_err(|error| Error::usage(format!("{}: {error}", server.hostname)).help("correct the host"))?;
        let stream = tls_connector(server)?.connect(name, tcp).await.map_err(|error| {
            let cause = format!("the TLS handshake has failed: {error}");
            server.unreachable_error(&cause).help(handshake_help(&cause, "check sslmode and sslrootcert"))
        })?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let may_bind = server.parameter("channel_binding") != Some("disable");
        let channel_binding = certificate.filter(|_| may_bind).and_then(channel_binding_hash);
        Ok(Self { channel_binding, ..Self::new(server, stream, true)? })
    }

    fn new(server: &ServerConfig, transport: impl Transport + 'static, is_encrypted: bool) -> Result<Self> {
        Ok(Self {
            transport: Box::new(transport),
            channel_binding: None,
            forbidden_methods: forbidden_methods(server, is_encrypted)?,
            first_bytes: Vec::new(),
            copy_batching: None,
        })
    }

    /// Has the socket join the rows of a `COPY` into larger messages. Nothing may have been read from it yet.
    pub fn with_copy_batching(self) -> Self {
        Self { copy_batching: Some(CopyBatching::new()), ..self }
    }

    /// The reason why the server's first message is refused, once enough of it has arrived.
    fn refusal(&self) -> Option<&'static str> {
        let [b'R', _, _, _, _, code @ ..] = <[u8; REQUEST_BYTES]>::try_from(&self.first_bytes[..]).ok()? else {
            return None;
        };
        let found = self.forbidden_methods.iter().find(|(forbidden, _)| *forbidden == u32::from_be_bytes(code));
        found.map(|(_, reason)| *reason)
    }
}

async fn connect_tcp(server: &ServerConfig) -> io::Result<TcpStream> {
    let address = server.parameter("hostaddr").and_then(|list| list.split(',').next()).filter(|it| !it.is_empty());
    let tcp = TcpStream::connect((address.unwrap_or(&server.hostname), server.port)).await?;
    tcp.set_nodelay(true)?;
    let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));
    SockRef::from(&tcp).set_tcp_keepalive(&keepalive)?;
    #[cfg(target_os = "linux")]
    SockRef::from(&tcp).set_tcp_user_timeout(Some(Duration::from_secs(120)))?;
    Ok(tcp)
}

/// Returns whether the server agrees to TLS.
async fn request_tls(tcp: &mut TcpStream) -> io::Result<bool> {
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    tcp.write_all(&request).await?;
    Ok(tcp.read_u8().await? == b'S')
}

fn tls_connector(server: &ServerConfig) -> Result<TlsConnector> {
    let mut tls = server.tls.clone();
    tls.client_identity = tls.client_identity.filter(|_| server.parameter("sslcertmode") != Some("disable"));
    let excluded = [(&TLS12, "ssl_min_protocol_version", "TLSv1.3"), (&TLS13, "ssl_max_protocol_version", "TLSv1.2")];
    let allowed = excluded.into_iter().filter(|(_, parameter, value)| server.parameter(parameter) != Some(*value));
    let versions = Vec::from_iter(allowed.map(|(version, ..)| version));
    let revocation_lists =
        Vec::from_iter(["sslcrl", "sslcrldir"].into_iter().filter_map(|name| server.parameter(name)));
    let mut config = tls.client_config_with(&versions, &revocation_lists)?;
    config.enable_sni = server.parameter("sslsni") != Some("0");
    // A server accepts a direct TLS connection only for this protocol.
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(TlsConnector::from(Arc::new(config)))
}

/// Gives the driver a [`Socket`] as the result of its TLS handshake, which is the only way to tell it the channel
/// binding.
pub struct AlreadyNegotiated;

impl TlsConnect<Socket> for AlreadyNegotiated {
    type Stream = Socket;
    type Error = Infallible;
    type Future = Ready<Result<Socket, Infallible>>;

    fn connect(self, socket: Socket) -> Self::Future {
        ready(Ok(socket))
    }
}

impl TlsStream for Socket {
    fn channel_binding(&self) -> ChannelBinding {
        self.channel_binding.clone().map_or_else(ChannelBinding::none, ChannelBinding::tls_server_end_point)
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        let Self { transport, copy_batching, .. } = &mut *self;
        std::task::ready!(match copy_batching {
            Some(batching) => batching.poll_read(transport, context, buffer),
            None => Pin::new(transport).poll_read(context, buffer),
        })?;
        if let missing @ 1.. = REQUEST_BYTES - self.first_bytes.len() {
            self.first_bytes.extend(buffer.filled()[start..].iter().take(missing));
            if let Some(reason) = self.refusal() {
                buffer.set_filled(start);
                return Poll::Ready(Err(io::Error::other(reason)));
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.transport).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_shutdown(context)
    }
}
