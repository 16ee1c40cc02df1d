//! One connection to a broker. A background task answers pings, so that the broker does not close the connection while
//! the lake is slow.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use futures::{SinkExt, StreamExt};
use pulsar::Payload;
use pulsar::message::proto::base_command::Type;
use pulsar::message::proto::{self, BaseCommand, CommandMessage, ServerError};
use pulsar::message::{Codec, Message};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::codec::Framed;
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use super::cluster::ServiceConfig;
use crate::error::{Error, Result};
use crate::units::MIB;

/// The first protocol version whose `GetLastMessageId` response includes the subscription's acknowledged position.
const PROTOCOL_VERSION: i32 = 17;
const TIMEOUT: Duration = Duration::from_secs(20);
/// Flow permits count messages and not bytes, so they admit too much when large messages follow small ones. The
/// connections therefore stop reading while this many bytes are queued, unless they are waiting for a response.
const MAX_QUEUED_BYTES: usize = 32 * MIB;
const FULL_QUEUE_PAUSE: Duration = Duration::from_millis(5);

/// An entry, or the error that ended a connection.
pub type Delivery = Result<Entry>;
type PendingReply = (u64, oneshot::Sender<Result<BaseCommand>>);

pub struct Entry {
    pub command: CommandMessage,
    pub payload: Payload,
    _queued: QueuedBytes,
}

/// Counts an entry's bytes as queued until it is dropped.
struct QueuedBytes {
    bytes: usize,
    total: Arc<AtomicUsize>,
}

impl Drop for QueuedBytes {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// The queue from all connections to the reader.
#[derive(Clone)]
pub struct Deliveries {
    sender: mpsc::UnboundedSender<Delivery>,
    queued_bytes: Arc<AtomicUsize>,
}

impl Deliveries {
    pub fn channel() -> (Self, mpsc::UnboundedReceiver<Delivery>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self { sender, queued_bytes: Arc::default() }, receiver)
    }

    fn is_full(&self) -> bool {
        self.queued_bytes.load(Ordering::Relaxed) > MAX_QUEUED_BYTES
    }

    fn send(&self, delivery: Result<(CommandMessage, Payload)>) {
        let entry = delivery.map(|(command, payload)| {
            let bytes = payload.data.len();
            self.queued_bytes.fetch_add(bytes, Ordering::Relaxed);
            Entry { command, payload, _queued: QueuedBytes { bytes, total: self.queued_bytes.clone() } }
        });
        // Sending fails only if the source has already stopped.
        let _ = self.sender.send(entry);
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}
type Frames = Framed<Box<dyn Stream>, Codec>;

pub struct Connection {
    url: Url,
    outgoing: mpsc::UnboundedSender<(BaseCommand, Option<PendingReply>)>,
    next_request_id: AtomicU64,
    _task: AbortOnDropHandle<()>,
}

/// Builds a command from its type and the field of `BaseCommand` that holds its body.
macro_rules! command {
    ($kind:ident, $member:ident: $value:expr) => {
        pulsar::message::proto::BaseCommand {
            r#type: pulsar::message::proto::base_command::Type::$kind.into(),
            $member: Some($value),
            ..Default::default()
        }
    };
}
pub(super) use command;

fn connection_error(url: &Url, cause: impl std::fmt::Display) -> Error {
    Error::unreachable(format!("cannot use Pulsar at {url}: {cause}"))
        .help("check the address, and that the brokers' advertised addresses can be reached from here")
}

pub fn broker_error(code: Option<i32>, message: &str) -> Error {
    let text = format!("Pulsar refuses: {message}");
    match code.and_then(|code| ServerError::try_from(code).ok()) {
        Some(ServerError::AuthenticationError | ServerError::AuthorizationError) => {
            Error::setup(text).help("check the token, and that its role may consume in the namespace")
        }
        Some(ServerError::InvalidTopicName | ServerError::NotAllowedError) => {
            Error::setup(text).help("check the topic's name and policies")
        }
        Some(ServerError::ConsumerBusy) => {
            Error::unreachable(text).help("stop the program that reads this subscription")
        }
        _ => Error::unreachable(text).help("check the namespace and the brokers"),
    }
}

impl Connection {
    /// Connects to a broker. If `proxied_broker` is set, `url` is the address of a proxy in front of that broker.
    pub async fn open(
        service: &Arc<ServiceConfig>,
        url: &Url,
        proxied_broker: Option<&Url>,
        deliveries: Deliveries,
    ) -> Result<Self> {
        let frames = timeout(TIMEOUT, log_in(service, url, proxied_broker))
            .await
            .map_err(|_| connection_error(url, "no answer"))??;
        let (outgoing, commands) = mpsc::unbounded_channel();
        let (service, address) = (service.clone(), url.clone());
        let task = tokio::spawn(async move {
            if let Err(error) = run_connection(frames, commands, &deliveries, &service, &address).await {
                deliveries.send(Err(error));
            }
        });
        Ok(Self {
            url: url.clone(),
            outgoing,
            next_request_id: Default::default(),
            _task: AbortOnDropHandle::new(task),
        })
    }

    pub fn send(&self, command: BaseCommand) -> Result<()> {
        self.outgoing.send((command, None)).map_err(|_| connection_error(&self.url, "the connection has ended"))
    }

    /// Sends a request and waits for its answer. `command` gets the request's id.
    pub async fn request(&self, command: impl FnOnce(u64) -> BaseCommand) -> Result<BaseCommand> {
        let (id, (reply, answer)) = (self.next_request_id.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        let ended = || connection_error(&self.url, "the connection has ended");
        self.outgoing.send((command(id), Some((id, reply)))).map_err(|_| ended())?;
        timeout(TIMEOUT, answer).await.map_err(|_| connection_error(&self.url, "no answer"))?.map_err(|_| ended())?
    }
}

async fn log_in(service: &ServiceConfig, url: &Url, proxied_broker: Option<&Url>) -> Result<Frames> {
    service.check_encryption(url)?;
    let credentials = service.credentials().await?;
    let (host, encrypted) = (url.host_str().unwrap_or_default().trim_matches(['[', ']']), url.scheme() == "pulsar+ssl");
    let socket = TcpStream::connect((host, url.port().unwrap_or(if encrypted { 6651 } else { 6650 }))).await;
    let socket = socket
        .and_then(|socket| socket.set_nodelay(true).map(|()| socket))
        .map_err(|error| connection_error(url, error))?;
    let stream: Box<dyn Stream> = match encrypted {
        true => {
            let name = ServerName::try_from(host.to_owned()).map_err(|error| connection_error(url, error))?;
            let connector = tokio_rustls::TlsConnector::from(Arc::new(service.tls.client_config()?));
            Box::new(
                connector
                    .connect(name, socket)
                    .await
                    .map_err(|error| connection_error(url, error).help("check ssl.ca and the port"))?,
            )
        }
        false => Box::new(socket),
    };
    let mut frames = Framed::new(stream, Codec);
    let connect = proto::CommandConnect {
        client_version: concat!("inlet-", env!("CARGO_PKG_VERSION")).into(),
        protocol_version: Some(PROTOCOL_VERSION),
        auth_method_name: credentials.auth_method_name,
        auth_data: credentials.auth_data,
        proxy_to_broker_url: proxied_broker.map(|broker| broker.authority().to_owned()),
        feature_flags: Some(proto::FeatureFlags { supports_auth_refresh: Some(true), ..Default::default() }),
        ..Default::default()
    };
    frames
        .send(Message { command: command!(Connect, connect: connect), payload: None })
        .await
        .map_err(|error| connection_error(url, error))?;
    match frames.next().await.transpose().map_err(|error| connection_error(url, error))?.map(|frame| frame.command) {
        Some(BaseCommand { connected: Some(_), .. }) => Ok(frames),
        Some(BaseCommand { error: Some(error), .. }) if error.error == ServerError::AuthenticationError as i32 => {
            Err(service.refusal(&error.message))
        }
        Some(BaseCommand { error: Some(error), .. }) => Err(broker_error(Some(error.error), &error.message)),
        _ => Err(connection_error(url, "it ended the connection without a greeting")),
    }
}

async fn run_connection(
    mut frames: Frames,
    mut commands: mpsc::UnboundedReceiver<(BaseCommand, Option<PendingReply>)>,
    deliveries: &Deliveries,
    service: &ServiceConfig,
    url: &Url,
) -> Result<()> {
    let mut pending = HashMap::new();
    let (mut ticks, mut silent_ticks) = (tokio::time::interval(TIMEOUT / 2), 0);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        let is_paused = pending.is_empty() && deliveries.is_full();
        let command = tokio::select! {
            Some((command, reply)) = commands.recv() => {
                pending.extend(reply);
                command
            }
            _ = ticks.tick() => {
                silent_ticks += u32::from(!is_paused);
                if silent_ticks > 3 {
                    return Err(connection_error(url, "it has gone silent"));
                }
                command!(Ping, ping: proto::CommandPing {})
            }
            () = pause(), if is_paused => continue,
            frame = frames.next(), if !is_paused => {
                let frame = frame.ok_or_else(|| connection_error(url, "it ended the connection"))?.map_err(|error| connection_error(url, error))?;
                silent_ticks = 0;
                match frame.command.r#type() {
                    Type::Ping => command!(Pong, pong: proto::CommandPong {}),
                    Type::AuthChallenge => {
                        let response = proto::CommandAuthResponse { response: Some(service.credentials().await?), ..Default::default() };
                        command!(AuthResponse, auth_response: response)
                    }
                    Type::CloseConsumer => return Err(connection_error(url, "it has moved or closed a topic")),
                    _ => {
                        dispatch_frame(frame, &mut pending, deliveries);
                        continue;
                    }
                }
            }
        };
        frames.send(Message { command, payload: None }).await.map_err(|error| connection_error(url, error))?;
    }
}

/// The timer is created only if this future is polled, which keeps it off the path of each entry.
async fn pause() {
    tokio::time::sleep(FULL_QUEUE_PAUSE).await;
}

/// Passes a frame to the request that waits for it, or delivers it as a message. A response is dropped if its request
/// has stopped waiting.
fn dispatch_frame(
    frame: Message,
    pending: &mut HashMap<u64, oneshot::Sender<Result<BaseCommand>>>,
    deliveries: &Deliveries,
) {
    let command = frame.command;
    let request = match &command {
        BaseCommand { success: Some(response), .. } => response.request_id,
        BaseCommand { error: Some(response), .. } => response.request_id,
        BaseCommand { lookup_topic_response: Some(response), .. } => response.request_id,
        BaseCommand { get_last_message_id_response: Some(response), .. } => response.request_id,
        BaseCommand { get_schema_response: Some(response), .. } => response.request_id,
        BaseCommand { get_topics_of_namespace_response: Some(response), .. } => response.request_id,
        _ => {
            return command.message.zip(frame.payload).into_iter().for_each(|message| deliveries.send(Ok(message)));
        }
    };
    let answer = match &command.error {
        Some(error) => Err(broker_error(Some(error.error), &error.message)),
        None => Ok(command),
    };
    if let Some(reply) = pending.remove(&request) {
        let _ = reply.send(answer);
    }
}
