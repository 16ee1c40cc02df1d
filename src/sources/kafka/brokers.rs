//! The Kafka consumer, and its requests for metadata and offsets. All calls block.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::metadata::{Metadata, MetadataPartition};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};

use super::prefetch;
use crate::error::{Error, Result};
use crate::kafka_client::{ErrorTracker, Properties};
use crate::sources::queue::QueueConfig;

/// If more topics than this are named, one metadata request lists all topics. That list can be long, but it takes only
/// one round trip.
const MAX_SINGLE_TOPIC_REQUESTS: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(15);

/// A topic and one of its partitions.
pub type PartitionId = (String, i32);

pub struct ConsumerCallbacks {
    pub errors: ErrorTracker,
    commit_has_failed: AtomicBool,
    new_assignment: Mutex<Option<BTreeSet<PartitionId>>>,
}

impl ConsumerCallbacks {
    /// Returns the partitions that the group has assigned to this consumer, if there was a rebalance since the last
    /// call.
    pub fn take_assignment(&self) -> Option<BTreeSet<PartitionId>> {
        self.new_assignment.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl ClientContext for ConsumerCallbacks {
    fn error(&self, error: KafkaError, reason: &str) {
        self.errors.record(&error, reason);
    }
}

impl ConsumerContext for ConsumerCallbacks {
    /// Only the consumer that holds the group membership subscribes and gets this callback. A different consumer reads
    /// the messages, so this one pauses its partitions.
    fn post_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let (Rebalance::Assign(_), Ok(all)) = (rebalance, consumer.assignment()) else { return };
        // Whatever this consumer fetches despite the pause is ignored.
        let _ = consumer.pause(&all);
        let ids = all.elements().iter().map(|element| (element.topic().to_owned(), element.partition())).collect();
        *self.new_assignment.lock().unwrap_or_else(PoisonError::into_inner) = Some(ids);
    }

    fn commit_callback(&self, outcome: KafkaResult<()>, _: &TopicPartitionList) {
        if let Err(error) = outcome
            && !self.commit_has_failed.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(
                "cannot commit offsets to the consumer group, so its lag is out of date; the lake is not \
                 affected: {error}"
            );
        }
    }
}

pub struct Brokers {
    pub consumer: Arc<BaseConsumer<ConsumerCallbacks>>,
    /// Whether the consumer has been assigned partitions. If so, polling it only to collect errors would lose messages.
    pub is_assigned: bool,
}

impl Brokers {
    pub fn connect(config: ClientConfig, properties: &Properties) -> Result<Self> {
        let (commit_has_failed, new_assignment) = Default::default();
        let context = ConsumerCallbacks { errors: ErrorTracker::new(properties), commit_has_failed, new_assignment };
        let consumer: BaseConsumer<_> = config.create_with_context(context).map_err(Properties::creation_error)?;
        let consumer = Arc::new(consumer);
        properties.supply_tokens(&consumer)?;
        Ok(Self { consumer, is_assigned: false })
    }

    /// Connects a consumer that reads the configured topics within a memory budget.
    pub fn connect_to_read(
        client: ClientConfig,
        properties: &Properties,
        config: &QueueConfig,
        memory: usize,
    ) -> Result<Self> {
        let connect = |brokers| Self::connect(prefetch::with_limits(client.clone(), memory, brokers), properties);
        let first = connect(1)?;
        // A consumer's limits cannot be changed, so topics on several brokers need a new consumer.
        match BTreeSet::from_iter(first.partition_leaders(config)?.into_values().flatten()).len() {
            0 | 1 => Ok(first),
            brokers => connect(brokers),
        }
    }

    pub fn explain_error(&self, error: KafkaError) -> Error {
        self.consumer.context().errors.explain(&error)
    }

    /// Whether an error can be ignored. The client repairs a broken connection by itself, and needs no group to read.
    pub fn is_transient(error: &KafkaError) -> bool {
        matches!(
            error.rdkafka_error_code(),
            Some(
                Code::BrokerTransportFailure | Code::Resolve | Code::OperationTimedOut | Code::GroupAuthorizationFailed
            )
        )
    }

    fn metadata(&self, topic: Option<&str>) -> Result<Metadata> {
        let poll_errors = || while !self.is_assigned && self.consumer.poll(Duration::from_millis(10)).is_some() {};
        self.consumer.context().errors.fetch_metadata(self.consumer.client(), topic, poll_errors)
    }

    /// Returns the configured topics that exist, each with its number of partitions.
    pub fn topics(&self, config: &QueueConfig) -> Result<BTreeMap<String, i32>> {
        Ok(self.partition_leaders(config)?.into_iter().map(|(topic, leaders)| (topic, leaders.len() as i32)).collect())
    }

    /// Returns the configured topics that exist, each with the id of the leading broker of each partition.
    fn partition_leaders(&self, config: &QueueConfig) -> Result<BTreeMap<String, Vec<i32>>> {
        let answers = match config.pattern.is_some() || config.topics.len() > MAX_SINGLE_TOPIC_REQUESTS {
            true => vec![self.metadata(None)?],
            false => config.topics.iter().map(|topic| self.metadata(Some(topic))).collect::<Result<_>>()?,
        };
        let matches = |name: &str| config.matches_pattern(name) || config.topics.iter().any(|topic| topic == name);
        let mut topics = BTreeMap::new();
        for topic in answers.iter().flat_map(Metadata::topics).filter(|topic| matches(topic.name())) {
            match topic.error().map(Code::from) {
                None => {
                    let leaders = Vec::from_iter(topic.partitions().iter().map(MetadataPartition::leader));
                    topics.insert(topic.name().to_owned(), leaders);
                }
                Some(Code::UnknownTopicOrPartition) => {}
                Some(Code::InvalidTopic) => {
                    return Err(Error::usage(format!("no topic can be named `{}`", topic.name()))
                        .help("for a regular expression, use topic-pattern"));
                }
                Some(code) => {
                    return Err(self.consumer.context().errors.to_error(code, &format!("{}: {code}", topic.name())));
                }
            }
        }
        Ok(topics)
    }

    /// Returns the first offset at or after `time` for each of `partitions`, in the same order. `time` may also be
    /// `Offset::Beginning` or `Offset::End`.
    pub fn offsets_at(&self, partitions: &[PartitionId], time: Offset) -> Result<Vec<Option<i64>>> {
        let asked = partition_list(partitions.iter().map(|(topic, number)| (topic.as_str(), *number, time)))?;
        self.extract_offsets(partitions, self.consumer.offsets_for_times(asked, TIMEOUT))
    }

    /// Commits offsets to the consumer's group. Only lag monitors read them.
    pub fn commit(&self, offsets: &[(PartitionId, i64)], mode: CommitMode) -> Result<()> {
        let offsets =
            partition_list(offsets.iter().map(|((topic, number), next)| (&**topic, *number, Offset::Offset(*next))))?;
        if offsets.count() > 0 {
            self.consumer.context().commit_callback(self.consumer.commit(&offsets, mode), &offsets);
        }
        Ok(())
    }

    pub fn committed_offsets(&self, partitions: &[PartitionId]) -> Result<Vec<Option<i64>>> {
        let asked =
            partition_list(partitions.iter().map(|(topic, number)| (topic.as_str(), *number, Offset::Invalid)))?;
        self.extract_offsets(partitions, self.consumer.committed_offsets(asked, TIMEOUT))
    }

    fn extract_offsets(
        &self,
        partitions: &[PartitionId],
        answer: KafkaResult<TopicPartitionList>,
    ) -> Result<Vec<Option<i64>>> {
        let answer = answer.map_err(|error| self.explain_error(error))?;
        let offset_of = |(topic, partition): &PartitionId| {
            let Some(found) = answer.find_partition(topic, *partition) else { return Ok(None) };
            found.error().map_err(|error| self.explain_error(error))?;
            Ok(if let Offset::Offset(offset) = found.offset() { Some(offset) } else { None })
        };
        partitions.iter().map(offset_of).collect()
    }
}

pub fn partition_list<'a>(entries: impl Iterator<Item = (&'a str, i32, Offset)>) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (topic, partition, offset) in entries {
        list.add_partition_offset(topic, partition, offset).map_err(Error::internal)?;
    }
    Ok(list)
}
