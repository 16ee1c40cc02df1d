//! Makes calls to a metastore's servers, in Thrift's binary protocol without frames. The Thrift library blocks, so each
//! call runs on a thread for blocking work.

use std::io::{BufReader, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use thrift::protocol::{
    TBinaryInputProtocol, TBinaryOutputProtocol, TInputProtocol, TMessageIdentifier, TMessageType, TOutputProtocol,
};
use thrift::{ApplicationErrorKind, TransportErrorKind};

use super::value::{Struct, Value};
use crate::catalogs::http::shortened;
use crate::catalogs::{CONNECT_TIMEOUT, REQUEST_TIMEOUT};
use crate::error::{Error, Result};

const MAX_REPLY_BYTES: u64 = 64 << 20;
/// By default a metastore refuses new columns that do not match the old ones by position, as after a column is dropped.
/// That protects files which are read by position, and none of inlet's formats are. A client may turn the check off for
/// its own connection, under the setting's older or newer name.
const COLUMN_CHECK_SETTINGS: [&str; 2] =
    ["hive.metastore.disallow.incompatible.col.type.changes", "metastore.disallow.incompatible.col.type.changes"];

pub enum Reply {
    /// The call's result is field 0. A call without a result has no field.
    Returned(Struct),
    /// The call has thrown the exception that its declaration lists under this field id.
    Threw {
        id: i16,
        message: String,
    },
    UnknownMethod,
}

/// The connections to one metastore.
pub struct Connections {
    /// Each is `host:port`. The first that answers is used.
    servers: Vec<String>,
    user: String,
    idle: Mutex<Vec<TcpStream>>,
}

impl Connections {
    pub fn new(servers: Vec<String>, user: String) -> Arc<Self> {
        Arc::new(Self { servers, user, idle: Mutex::default() })
    }

    pub async fn call(self: &Arc<Self>, method: &'static str, arguments: Struct) -> Result<Reply> {
        let connections = self.clone();
        let call = tokio::task::spawn_blocking(move || connections.call_blocking(method, &arguments));
        call.await.map_err(Error::internal)?.map_err(|error| {
            Error::unreachable(describe(&error))
                .help("check the catalog's URL, and that the metastore is running and takes plain Thrift, without Kerberos or TLS")
        })
    }

    fn call_blocking(&self, method: &str, arguments: &Struct) -> thrift::Result<Reply> {
        let idle = self.idle().pop();
        if let Some(socket) = idle {
            if let Ok(reply) = exchange(&socket, method, arguments) {
                self.idle().push(socket);
                return Ok(reply);
            }
            // The server or a firewall may have closed the idle connections. All calls are safe to repeat.
            self.idle().clear();
        }
        let socket = self.connect()?;
        let reply = exchange(&socket, method, arguments)?;
        self.idle().push(socket);
        Ok(reply)
    }

    fn connect(&self) -> thrift::Result<TcpStream> {
        let mut outcome = Err(thrift::new_transport_error(TransportErrorKind::NotOpen, "the host has no address"));
        for server in &self.servers {
            match server.to_socket_addrs() {
                Ok(addresses) => {
                    for address in addresses {
                        let socket = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).map_err(thrift::Error::from);
                        outcome = socket.and_then(|socket| self.set_up(&socket).map(|()| socket));
                        if outcome.is_ok() {
                            return outcome;
                        }
                    }
                }
                Err(error) => outcome = Err(error.into()),
            }
        }
        outcome
    }

    /// A metastore may refuse any of these calls, and still take the later ones.
    fn set_up(&self, socket: &TcpStream) -> thrift::Result<()> {
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        socket.set_write_timeout(Some(REQUEST_TIMEOUT))?;
        exchange(socket, "set_ugi", &Struct::new([(1, Value::text(&self.user)), (2, Value::texts(&[]))]))?;
        for setting in COLUMN_CHECK_SETTINGS {
            exchange(socket, "setMetaConf", &Struct::new([(1, Value::text(setting)), (2, Value::text("false"))]))?;
        }
        Ok(())
    }

    fn idle(&self) -> MutexGuard<'_, Vec<TcpStream>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn exchange(mut socket: &TcpStream, method: &str, arguments: &Struct) -> thrift::Result<Reply> {
    let mut request = Vec::new();
    let mut output = TBinaryOutputProtocol::new(&mut request, true);
    output.write_message_begin(&TMessageIdentifier::new(method, TMessageType::Call, 0))?;
    arguments.write(&mut output)?;
    output.write_message_end()?;
    socket.write_all(&request)?;

    let mut input = TBinaryInputProtocol::new(BufReader::new(socket.take(MAX_REPLY_BYTES)), true);
    if input.read_message_begin()?.message_type == TMessageType::Exception {
        let error = thrift::Error::read_application_error_from_in_protocol(&mut input)?;
        return Ok(match error.kind {
            ApplicationErrorKind::UnknownMethod => Reply::UnknownMethod,
            _ => Reply::Threw { id: 0, message: shortened(&error.message) },
        });
    }
    let result = Struct::read(&mut input, 0)?;
    Ok(match result.0.keys().copied().find(|id| *id != 0) {
        Some(id) => {
            let message = result.child(id).and_then(|exception| exception.text(1));
            Reply::Threw { id, message: shortened(message.unwrap_or("no reason is given")) }
        }
        None => Reply::Returned(result),
    })
}

/// The library's own text for an error leaves out its cause.
fn describe(error: &thrift::Error) -> String {
    match error {
        thrift::Error::Transport(error) if error.kind == TransportErrorKind::EndOfFile => {
            "the server has closed the connection".into()
        }
        // A read that times out reports `EAGAIN`, whose text would mislead.
        thrift::Error::Transport(error) if error.message.contains("temporarily unavailable") => {
            "the server does not answer".into()
        }
        thrift::Error::Transport(error) => error.message.clone(),
        thrift::Error::Protocol(error) => format!("the reply is not a metastore's: {}", error.message),
        other => other.to_string(),
    }
}
