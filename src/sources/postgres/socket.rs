//! The socket of an ordinary connection, which keeps the driver from sending the password unencrypted.
//!
//! `tokio-postgres` sends the password to any server that asks for it, and has no setting to prevent that. So the
//! socket inspects the server's first bytes, and fails before the driver sees such a request on a connection without
//! TLS.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::error::Error;
use crate::sources::database::ServerConfig;
use crate::sources::tls::{TlsMode, is_loopback};

/// The answer that declines TLS, followed by the message `AuthenticationCleartextPassword`.
const CLEARTEXT_REQUEST: &[u8] = b"NR\0\0\0\x08\0\0\0\x03";
pub const CLEARTEXT_REFUSED: &str = "the server asks for the password in the clear, and offers no TLS";

/// Whether inlet may send the password in cleartext on a connection without TLS.
pub fn allows_cleartext_password(server: &ServerConfig) -> bool {
    server.tls.mode == TlsMode::Disable || is_unix_socket(server) || is_loopback(&server.hostname)
}

pub fn cleartext_refusal(server: &ServerConfig) -> Error {
    Error::setup(format!("cannot log in to {}:{}: {CLEARTEXT_REFUSED}", server.hostname, server.port)).help(
        "turn on TLS in the server, or use scram-sha-256 in pg_hba.conf; \
         to send the password unencrypted, set sslmode=disable (`ssl.mode` in a pipeline file)",
    )
}

/// As for `psql`, a host that is a path names the folder of the server's socket.
pub fn is_unix_socket(server: &ServerConfig) -> bool {
    cfg!(unix) && server.hostname.starts_with('/')
}

trait Transport: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Transport for T {}

pub struct Socket {
    transport: Box<dyn Transport>,
    /// The part of [`CLEARTEXT_REQUEST`] that has not arrived yet. `None` if cleartext is allowed, or once the server
    /// has sent something else.
    cleartext_request_rest: Option<&'static [u8]>,
}

impl Socket {
    pub async fn connect(server: &ServerConfig) -> io::Result<Self> {
        let cleartext_request_rest = (!allows_cleartext_password(server)).then_some(CLEARTEXT_REQUEST);
        #[cfg(unix)]
        if is_unix_socket(server) {
            let path = format!("{}/.s.PGSQL.{}", server.hostname, server.port);
            return Ok(Self {
                transport: Box::new(tokio::net::UnixStream::connect(path).await?),
                cleartext_request_rest,
            });
        }
        let tcp = TcpStream::connect((server.hostname.as_str(), server.port)).await?;
        tcp.set_nodelay(true)?;
        let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));
        SockRef::from(&tcp).set_tcp_keepalive(&keepalive)?;
        #[cfg(target_os = "linux")]
        SockRef::from(&tcp).set_tcp_user_timeout(Some(Duration::from_secs(120)))?;
        Ok(Self { transport: Box::new(tcp), cleartext_request_rest })
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        ready!(Pin::new(&mut self.transport).poll_read(context, buffer))?;
        if let Some(forbidden) = self.cleartext_request_rest {
            let received = &buffer.filled()[start..];
            if received.starts_with(forbidden) {
                buffer.set_filled(start);
                return Poll::Ready(Err(io::Error::other(CLEARTEXT_REFUSED)));
            }
            self.cleartext_request_rest = forbidden.strip_prefix(received);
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
