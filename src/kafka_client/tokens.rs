//! Keeps the clients of one source or sink supplied with a current token for SASL's `OAUTHBEARER`.
//!
//! librdkafka can ask for tokens through a callback, but only while its client is polled. An admin client is never
//! polled, and a consumer is not polled while the lake is slow. The `rdkafka` crate's callback also cannot pass SASL
//! extensions. So a thread renews the token, and gives it to each client.

use std::ffi::{CString, c_char};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, SystemTime};

use rdkafka::ClientContext;
use rdkafka::admin::AdminClient;
use rdkafka::bindings::rd_kafka_oauthbearer_set_token;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::producer::{Producer, ProducerContext, ThreadedProducer};
use rdkafka::types::RDKafka;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR;

use super::token_source::{Token, TokenSource};
use crate::error::{Error, Result};
use crate::events::InternalEvent;
use crate::settings::{Block, comma_separated};

const EXTENSIONS_KEY: &str = "properties.sasl.oauthbearer.extensions";
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
const MIN_RENEWAL_PAUSE: Duration = Duration::from_secs(1);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(10);
/// How often a token is renewed if its expiry is not known.
const DEFAULT_RENEWAL_INTERVAL: Duration = Duration::from_secs(60);
/// The expiry that librdkafka is told: the year 9999. It would only schedule its callback by it, and would refuse a
/// token that has expired by this machine's clock. The brokers judge the real expiry.
const NOMINAL_EXPIRY_MILLIS: i64 = 253_402_214_400_000;

/// A consumer, a producer or an admin client.
pub trait KafkaClient: Send + Sync + 'static {
    /// librdkafka's handle, which is valid as long as the client lives.
    fn handle(&self) -> *mut RDKafka;
}

impl<C: ConsumerContext + 'static> KafkaClient for BaseConsumer<C> {
    fn handle(&self) -> *mut RDKafka {
        self.client().native_ptr()
    }
}

impl<C: ProducerContext + 'static> KafkaClient for ThreadedProducer<C> {
    fn handle(&self) -> *mut RDKafka {
        self.client().native_ptr()
    }
}

impl<C: ClientContext + 'static> KafkaClient for AdminClient<C> {
    fn handle(&self) -> *mut RDKafka {
        self.inner().native_ptr()
    }
}

pub struct Tokens {
    pub source: TokenSource,
    /// The names and values of the SASL extensions, in turn.
    extensions: Vec<CString>,
    /// Whether the brokers have refused a login since the token was fetched.
    was_refused: AtomicBool,
    /// Held during a fetch, so that clients that connect together share one token.
    fetching: tokio::sync::Mutex<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    token: Option<Token>,
    renew_at: Option<SystemTime>,
    is_failing: bool,
    clients: Vec<Weak<dyn KafkaClient>>,
    has_renewal_thread: bool,
}

impl State {
    /// How long the token is still valid. It is zero if there is no token, and `None` if that is not known.
    fn remaining_lifetime(&self) -> Option<Duration> {
        let Some(token) = &self.token else { return Some(Duration::ZERO) };
        Some(token.expires_at?.duration_since(SystemTime::now()).unwrap_or_default())
    }

    /// Schedules the next fetch for when half of the token's remaining lifetime has passed. Brokers make a connection
    /// log in again shortly before its token expires, and the next token must be there by then.
    fn schedule_renewal(&mut self) {
        let pause = match self.remaining_lifetime() {
            Some(remaining) if remaining.is_zero() => MAX_RETRY_PAUSE,
            Some(remaining) => (remaining / 2).max(MIN_RENEWAL_PAUSE),
            None => DEFAULT_RENEWAL_INTERVAL,
        };
        let pause = if self.is_failing { pause.min(MAX_RETRY_PAUSE) } else { pause };
        self.renew_at = SystemTime::now().checked_add(pause);
    }

    fn is_renewal_due(&self) -> bool {
        self.renew_at.is_none_or(|due| due <= SystemTime::now())
    }
}

impl Tokens {
    pub fn parse(block: &mut Block, source: TokenSource) -> Result<Arc<Self>> {
        let extensions = block.optional(EXTENSIONS_KEY, parse_extensions)?.unwrap_or_default();
        let (was_refused, fetching, state) = Default::default();
        Ok(Arc::new(Self { source, extensions, was_refused, fetching, state }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes the next new client wait for a new token.
    pub fn note_refusal(&self) {
        self.was_refused.store(true, Ordering::Relaxed);
    }

    /// Fetches a token if one is due, and gives it to all clients. A failure is only logged while the old token lasts.
    pub async fn renew_if_needed(&self) -> Result<()> {
        let _fetching = self.fetching.lock().await;
        let is_usable =
            || !self.was_refused.load(Ordering::Relaxed) && self.state().remaining_lifetime() != Some(Duration::ZERO);
        if is_usable() && !self.state().is_renewal_due() {
            return Ok(());
        }
        match self.source.fetch().await {
            Ok(token) => self.replace_token(token),
            Err(error) => {
                let was_failing = std::mem::replace(&mut self.state().is_failing, true);
                self.state().schedule_renewal();
                if !is_usable() {
                    return Err(error);
                }
                if !was_failing {
                    InternalEvent::TokenRenewalFailed { error: error.to_string() }.emit();
                }
                Ok(())
            }
        }
    }

    fn replace_token(&self, token: Token) -> Result<()> {
        let mut state = self.state();
        let clients = Vec::from_iter(state.clients.iter().filter_map(Weak::upgrade));
        let outcome = clients.iter().try_for_each(|client| self.set_token(client.as_ref(), &token));
        state.token = Some(token);
        state.is_failing = false;
        state.schedule_renewal();
        self.was_refused.store(false, Ordering::Relaxed);
        // If `clients` has the last reference to a client, dropping it closes the client. That can take long, so the lock
        // is released first.
        drop(state);
        outcome
    }

    /// Gives the client the current token, and each later one as long as the client lives.
    pub fn supply(self: &Arc<Self>, client: &Arc<impl KafkaClient>) -> Result<()> {
        let mut state = self.state();
        if let Some(token) = &state.token {
            self.set_token(client.as_ref(), token)?;
        }
        let weak = Arc::downgrade(client);
        state.clients.retain(|client| client.strong_count() > 0);
        state.clients.push(weak);
        if !state.has_renewal_thread {
            start_renewal_thread(Arc::downgrade(self)).map_err(|error| {
                Error::setup(format!("cannot start the thread that renews Kafka's token: {error}"))
                    .help("raise the limits on threads and open files")
            })?;
            state.has_renewal_thread = true;
        }
        Ok(())
    }

    fn has_client_with_due_token(&self) -> bool {
        let state = self.state();
        state.is_renewal_due() && state.clients.iter().any(|client| client.strong_count() > 0)
    }

    #[expect(unsafe_code, reason = "the call has no safe binding")]
    fn set_token(&self, client: &dyn KafkaClient, token: &Token) -> Result<()> {
        let value = CString::new(token.value.0.as_str()).map_err(|_| Error::internal("a token has a zero byte"))?;
        let mut extensions = Vec::from_iter(self.extensions.iter().map(|text| text.as_ptr()));
        // librdkafka's message is not shown, because it quotes the token.
        let mut message: [c_char; 1] = [0];
        // SAFETY: the client, the strings and the buffers outlive the call, which copies what it keeps.
        let code = unsafe {
            rd_kafka_oauthbearer_set_token(
                client.handle(),
                value.as_ptr(),
                NOMINAL_EXPIRY_MILLIS,
                c"inlet".as_ptr(),
                extensions.as_mut_ptr(),
                extensions.len(),
                message.as_mut_ptr(),
                message.len(),
            )
        };
        if code == RD_KAFKA_RESP_ERR_NO_ERROR {
            return Ok(());
        }
        Err(Error::usage(format!("the Kafka client takes no token: {code:?}"))
            .help("set properties.security.protocol to SASL_SSL, or remove it"))
    }
}

/// The thread has its own runtime, because a reader blocks the thread of its runtime. It ends with `tokens`.
fn start_renewal_thread(tokens: Weak<Tokens>) -> std::io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let renew = async move {
        while let Some(tokens) = tokens.upgrade() {
            if tokens.has_client_with_due_token() {
                // Without a valid token, the brokers refuse the clients. The pipeline then connects again, and reports
                // this error.
                let _ = tokens.renew_if_needed().await;
            }
            drop(tokens);
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    };
    std::thread::Builder::new().spawn(move || runtime.block_on(renew)).map(drop)
}

/// Parses `name=value,…`, with the characters that RFC 7628 allows.
fn parse_extensions(text: &str) -> Result<Vec<CString>, String> {
    let parse_pair = |pair: &String| {
        let (name, value) = pair.split_once('=')?;
        let is_valid = !["", "auth"].contains(&name)
            && name.bytes().all(|byte| byte.is_ascii_alphabetic())
            && value.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ');
        is_valid.then_some([CString::new(name).ok()?, CString::new(value).ok()?])
    };
    let pairs: Option<Vec<_>> = comma_separated(text).iter().map(parse_pair).collect();
    pairs.map(|pairs| pairs.concat()).ok_or_else(|| "it is not like `name=value,…`, with names of letters".to_owned())
}
