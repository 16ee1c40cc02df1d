//! Tracks whether the brokers have acknowledged the producer's messages, and explains why they have refused one.

use std::collections::HashMap;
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
/// A generous allowance for the headers of a message and of its batch.
const HEADER_BYTES: usize = 64 << 10;
const MAX_KEY_CHARS_SHOWN: usize = 200;

/// The producer's callback context.
pub struct DeliveryTracker {
    pub client_errors: ErrorTracker,
    pub unacknowledged: AtomicUsize,
    servers: String,
    batch_bytes: usize,
    /// The topic and the error of the first failed delivery.
    failure: Mutex<Option<(String, KafkaError)>>,
    /// The largest message of each topic since all messages were last acknowledged. If a batch is too large, all of its
    /// messages fail, and this one is the likely cause.
    largest_messages: Mutex<HashMap<String, LargestMessage>>,
}

#[derive(Default)]
struct LargestMessage {
    key_text: String,
    bytes: usize,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
            lock(&self.failure).get_or_insert_with(|| (message.topic().into(), error.clone()));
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
            largest_messages: Mutex::default(),
        }
    }

    /// Notes the size of a message that is about to be sent. Only a topic's largest message is kept.
    pub fn note_size(&self, topic: &str, key_text: &str, bytes: usize) {
        let mut messages = lock(&self.largest_messages);
        let largest = messages.entry(topic.to_owned()).or_default();
        if bytes > largest.bytes {
            *largest = LargestMessage { key_text: key_text.to_owned(), bytes };
        }
    }

    /// Fails if a message could not be delivered.
    pub fn check(&self) -> Result<()> {
        match &*lock(&self.failure) {
            Some((topic, error)) if is_too_large(error) => Err(self.topic_limit_error(topic)),
            Some((topic, error)) => Err(self.explain(topic, error)),
            None => Ok(()),
        }
    }

    /// Returns once the brokers have acknowledged every message.
    pub async fn wait_for_all(&self) -> Result<()> {
        while self.unacknowledged.load(Ordering::SeqCst) > 0 {
            self.check()?;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        self.check()?;
        lock(&self.largest_messages).clear();
        Ok(())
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

    fn topic_limit_error(&self, topic: &str) -> Error {
        let LargestMessage { key_text, bytes } = lock(&self.largest_messages).remove(topic).unwrap_or_default();
        let (servers, limit) = (shell_quote(&self.servers), sufficient_limit(self.batch_bytes.max(bytes)));
        let cause = format!(
            "cannot write to the topic {topic}: the brokers refuse a batch as too large, and the largest recent \
             message takes {bytes} bytes, for {}",
            describe_row(&key_text)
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
