//! Caches the metadata of the sink's topics: their partitions, their end offsets, and whether they are compacted.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::metadata::Metadata;
use rdkafka::producer::{Producer, ThreadedProducer};

use super::deliveries::DeliveryTracker;
use crate::environment::Job;
use crate::error::Result;
use crate::kafka_client::{Admin, Properties};

const WATERMARKS_TIMEOUT: Duration = Duration::from_secs(30);
/// How often to poll for a new topic. If automatic creation is enabled, the brokers create a topic in the background
/// when a client first requests its metadata.
const NEW_TOPIC_POLL_ATTEMPTS: usize = 50;
const NEW_TOPIC_POLL_INTERVAL: Duration = Duration::from_millis(200);

pub struct Topics {
    producer: Arc<ThreadedProducer<DeliveryTracker>>,
    partitions: HashMap<String, u32>,
    /// The cached end offsets, by topic and partition. A topic's entry is removed when the sink writes to the topic.
    end_offsets: HashMap<String, HashMap<i32, i64>>,
    is_compacted: HashMap<String, bool>,
    admin: Option<Admin>,
}

impl Topics {
    pub fn new(producer: &Arc<ThreadedProducer<DeliveryTracker>>) -> Self {
        Self {
            producer: producer.clone(),
            partitions: HashMap::new(),
            end_offsets: HashMap::new(),
            is_compacted: HashMap::new(),
            admin: None,
        }
    }

    /// Fetches the metadata of all topics. Requesting a single topic by name could make the brokers create it.
    pub async fn fetch_all(&mut self) -> Result<()> {
        self.fetch(None).await.map(drop)
    }

    /// The number of the topic's partitions, or `None` if the topic did not exist when metadata was last fetched.
    pub fn partitions(&self, topic: &str) -> Option<u32> {
        self.partitions.get(topic).copied()
    }

    /// Returns for each topic whether it is compacted. The brokers are asked once about each topic that exists.
    pub async fn compacted(&mut self, properties: &Properties, topics: &[&str]) -> Result<Vec<bool>> {
        let is_unknown = |topic: &&str| self.partitions.contains_key(*topic) && !self.is_compacted.contains_key(*topic);
        let unknown = Vec::from_iter(BTreeSet::from_iter(topics.iter().copied().filter(is_unknown)));
        if !unknown.is_empty() {
            let admin = match self.admin.take() {
                Some(admin) => admin,
                None => Admin::connect(properties).await?,
            };
            let compacted = admin.compacted_topics(&unknown).await?;
            self.is_compacted.extend(unknown.iter().map(|topic| (topic.to_string(), compacted.contains(*topic))));
            self.admin = Some(admin);
        }
        Ok(topics.iter().map(|topic| self.is_compacted.get(*topic) == Some(&true)).collect())
    }

    /// Waits until the topic exists, and returns the number of its partitions. Call this before sending to the topic.
    pub async fn prepare_to_write(&mut self, topic: &str) -> Result<u32> {
        self.end_offsets.remove(topic);
        let mut code = Code::UnknownTopic;
        for attempt in 0..NEW_TOPIC_POLL_ATTEMPTS {
            if let Some(partitions) = self.partitions(topic) {
                return Ok(partitions);
            } else if matches!(code, Code::TopicAuthorizationFailed | Code::InvalidTopic) {
                break;
            } else if attempt > 0 {
                tokio::time::sleep(NEW_TOPIC_POLL_INTERVAL).await;
            }
            let metadata = self.fetch(Some(topic.to_owned())).await?;
            code = metadata.topics().iter().find_map(|topic| topic.error()).map_or(code, Code::from);
        }
        Err(self.producer.context().explain(topic, &KafkaError::MetadataFetch(code)))
    }

    /// Returns the offset that the partition's next message will get. The brokers must have acknowledged all messages
    /// sent so far.
    pub async fn end_offset(&mut self, topic: &str, partition: i32) -> Result<i64> {
        if let Some(end) = self.end_offsets.get(topic).and_then(|ends| ends.get(&partition)) {
            return Ok(*end);
        }
        let (producer, name) = (self.producer.clone(), topic.to_owned());
        let fetch = async move {
            let watermarks = producer.client().fetch_watermarks(&name, partition, WATERMARKS_TIMEOUT);
            watermarks.map_err(|error| producer.context().explain(&name, &error))
        };
        let (_, end) = Job::spawn(fetch).await?;
        self.end_offsets.entry(topic.to_owned()).or_default().insert(partition, end);
        Ok(end)
    }

    async fn fetch(&mut self, topic: Option<String>) -> Result<Metadata> {
        let producer = self.producer.clone();
        let fetch =
            async move { producer.context().client_errors.fetch_metadata(producer.client(), topic.as_deref(), || ()) };
        let metadata = Job::spawn(fetch).await?;
        let found = metadata.topics().iter().filter(|topic| !topic.partitions().is_empty());
        self.partitions.extend(found.map(|topic| (topic.name().to_owned(), topic.partitions().len() as u32)));
        Ok(metadata)
    }
}
