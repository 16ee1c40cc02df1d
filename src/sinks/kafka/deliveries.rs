//! Tracks whether the brokers have acknowledged the producer's messages, and explains why they have refused one.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::DeliveryResult;
use rdkafka::producer::ProducerContext;
use rdkafka::{ClientContext, Message};
use serde_json::value::RawValue;

use super::config::{KafkaConfig, MESSAGE_SIZE_KEY, QUEUE_KEY};
use crate::changelog::escape_control_chars;
use crate::error::{Error, Result, shell_quote};
use crate::kafka_client::{ErrorTracker, MESSAGE_ID_FIELD};
use crate::units::MIB;

pub const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// How long to wait for the reports of the other messages in a batch that was too large.
const BATCH_REPORTS_TIMEOUT: Duration = Duration::from_secs(2);
/// A generous allowance for the headers of a message and of its batch.
const HEADER_BYTES: usize = 64 << 10;
const MAX_KEY_CHARS_SHOWN: usize = 200;

/// The producer's callback context.
pub struct DeliveryTracker {
    pub client_errors: ErrorTracker,
    pub unacknowledged: AtomicUsize,
    servers: String,
    batch_bytes: usize,
    /// The first failed delivery. If a batch is too large, all of its messages fail, and the largest of them is kept
    /// because it is the likely cause.
    failure: Mutex<Option<FailedDelivery>>,
}

struct FailedDelivery {
    topic: String,
    error: KafkaError,
    key: String,
    bytes: usize,
}

fn is_too_large(error: &KafkaError) -> bool {
    matches!(error.rdkafka_error_code(), Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge))
}

impl ClientContext for DeliveryTracker {
    fn error(&self, error: KafkaError, reason: &str) {
        self.client_errors.record(&error, reason);
    }
}

impl ProducerContext for DeliveryTracker {
    type DeliveryOpaque = ();

    fn delivery(&self, outcome: &DeliveryResult<'_>, (): ()) {
        if let Err((error, message)) = outcome {
            let (mut failure, key) = (self.failure(), message.key().unwrap_or_default());
            let bytes = key.len() + message.payload().unwrap_or_default().len();
            if failure
                .as_ref()
                .is_none_or(|known| is_too_large(&known.error) && is_too_large(error) && bytes > known.bytes)
            {
                let key = String::from_utf8_lossy(key).into_owned();
                *failure = Some(FailedDelivery { topic: message.topic().into(), error: error.clone(), key, bytes });
            }
        }
        self.unacknowledged.fetch_sub(1, Ordering::SeqCst);
    }
}

impl DeliveryTracker {
    pub fn new(config: &KafkaConfig) -> Self {
        Self {
            client_errors: ErrorTracker::new(&config.properties),
            unacknowledged: AtomicUsize::new(0),
            servers: config.properties.servers.clone(),
            batch_bytes: config.batch_bytes(),
            failure: Mutex::default(),
        }
    }

    fn failure(&self) -> MutexGuard<'_, Option<FailedDelivery>> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn has_unacknowledged(&self) -> bool {
        self.unacknowledged.load(Ordering::SeqCst) > 0
    }

    /// Fails if a message could not be delivered.
    pub async fn check(&self) -> Result<()> {
        let was_too_large = self.failure().as_ref().is_some_and(|failure| is_too_large(&failure.error));
        if was_too_large {
            let deadline = tokio::time::Instant::now() + BATCH_REPORTS_TIMEOUT;
            while self.has_unacknowledged() && tokio::time::Instant::now() < deadline {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
        match &*self.failure() {
            Some(failure) if is_too_large(&failure.error) => Err(self.topic_limit_error(failure)),
            Some(failure) => Err(self.explain(&failure.topic, &failure.error)),
            None => Ok(()),
        }
    }

    /// Returns once the brokers have acknowledged every message.
    pub async fn wait_for_all(&self) -> Result<()> {
        while self.has_unacknowledged() {
            self.check().await?;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        self.check().await
    }

    pub fn explain(&self, topic: &str, error: &KafkaError) -> Error {
        match error.rdkafka_error_code() {
            Some(Code::UnknownTopic | Code::UnknownTopicOrPartition | Code::InvalidTopic) => {
                Error::setup(format!("cannot write to the topic {topic}: {error}"))
                    .help("create the topic, or correct its name")
            }
            _ => self.client_errors.explain(error),
        }
    }

    fn topic_limit_error(&self, FailedDelivery { topic, key, bytes, .. }: &FailedDelivery) -> Error {
        let (servers, limit) = (shell_quote(&self.servers), sufficient_limit(self.batch_bytes.max(*bytes)));
        let cause = format!(
            "cannot write to the topic {topic}: the brokers refuse a batch as too large, whose largest message takes \
             {bytes} bytes, for {}",
            describe_row(key)
        );
        Error::setup(cause).help(format!(
            "run `kafka-configs.sh --bootstrap-server {servers} --alter --topic {} --add-config max.message.bytes={limit}`, \
             or leave the large column out with --exclude-columns",
            shell_quote(topic)
        ))
    }
}

/// The error for a message that the Kafka client rejects before sending, because it exceeds the given `property`.
pub fn client_limit_error(topic: &str, key: &str, bytes: usize, property: ClientLimit) -> Error {
    let limit = sufficient_limit(bytes);
    let (name, value) = match property {
        ClientLimit::MessageSize => (MESSAGE_SIZE_KEY, limit),
        ClientLimit::QueueSize => (QUEUE_KEY, limit >> 10),
    };
    let row = describe_row(key);
    Error::setup(format!(
        "cannot write to the topic {topic}: the message for {row} takes {bytes} bytes, more than {name}"
    ))
    .help(format!("set `properties.{name}: {value}` in the sink, or leave the large column out with --exclude-columns"))
}

pub enum ClientLimit {
    MessageSize,
    QueueSize,
}

fn sufficient_limit(bytes: usize) -> usize {
    (bytes + HEADER_BYTES).next_multiple_of(MIB)
}

/// Names a row by the key of its message. The masks have been applied to that key, so it holds no hidden value.
fn describe_row(message_key: &str) -> String {
    let shorten = |text: &str| match text.char_indices().nth(MAX_KEY_CHARS_SHOWN) {
        Some((end, _)) => escape_control_chars(&text[..end]) + "…",
        None => escape_control_chars(text),
    };
    let Ok(mut members) = serde_json::from_str::<indexmap::IndexMap<String, Box<RawValue>>>(message_key) else {
        return format!("the row whose table and key are {}", shorten(message_key));
    };
    let table = members.shift_remove("TableId").and_then(|name| serde_json::from_str::<String>(name.get()).ok());
    let table = escape_control_chars(&table.unwrap_or_default());
    members.shift_remove(MESSAGE_ID_FIELD);
    let key = Vec::from_iter(members.iter().map(|(name, value)| format!("{name} = {}", value.get())));
    match key.is_empty() {
        true => format!("a row of {table}, which has no key"),
        false => format!("the row of {table} with {}", shorten(&key.join(", "))),
    }
}
