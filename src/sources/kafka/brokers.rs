//! The consumer, and the questions that it asks of the cluster. All calls block.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::metadata::Metadata;
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use crate::error::{Error, Result};
use crate::kafka_client::{Properties, Trouble};
use crate::sources::queue::QueueConfig;

/// The list of all topics can be long, but takes one round trip.
const MOST_ASKED_SINGLY: usize = 8;
const PATIENCE: Duration = Duration::from_secs(15);

/// A topic and one of its partitions.
pub type PartitionId = (String, i32);

pub struct Context {
    pub trouble: Trouble,
    commit_has_failed: AtomicBool,
}

impl ClientContext for Context {
    fn error(&self, error: KafkaError, reason: &str) {
        self.trouble.note(&error, reason);
    }
}

impl ConsumerContext for Context {
    fn commit_callback(&self, outcome: KafkaResult<()>, _: &TopicPartitionList) {
        if let Err(error) = outcome
            && !self.commit_has_failed.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(
                "cannot tell the consumer group of the offsets, so its lag is out of date; the lake is not affected: {error}"
            );
        }
    }
}

pub struct Brokers {
    pub consumer: BaseConsumer<Context>,
    /// Polling for errors would then lose messages.
    pub is_assigned: bool,
}

impl Brokers {
    /// A pipeline's `identity` names its group, unless the user has.
    pub fn connect(properties: &Properties, identity: Option<&str>) -> Result<Self> {
        let mut config = properties.config();
        if let Some(identity) = identity.filter(|_| config.get("group.id").is_none()) {
            config.set("group.id", format!("inlet-{identity}"));
        }
        let context = Context { trouble: Trouble::new(properties), commit_has_failed: AtomicBool::new(false) };
        Ok(Self { consumer: config.create_with_context(context).map_err(Properties::unusable)?, is_assigned: false })
    }

    pub fn explain(&self, error: KafkaError) -> Error {
        self.consumer.context().trouble.explain(&error)
    }

    fn metadata(&self, topic: Option<&str>) -> Result<Metadata> {
        let serve = || while !self.is_assigned && self.consumer.poll(Duration::from_millis(10)).is_some() {};
        self.consumer.context().trouble.metadata(self.consumer.client(), topic, serve)
    }

    /// The wanted topics that exist, each with its number of partitions.
    pub fn topics(&self, config: &QueueConfig) -> Result<BTreeMap<String, i32>> {
        let answers = match config.pattern.is_some() || config.topics.len() > MOST_ASKED_SINGLY {
            true => vec![self.metadata(None)?],
            false => config.topics.iter().map(|topic| self.metadata(Some(topic))).collect::<Result<_>>()?,
        };
        let matches = |name: &str| config.matches(name) || config.topics.iter().any(|topic| topic == name);
        let mut topics = BTreeMap::new();
        for topic in answers.iter().flat_map(Metadata::topics).filter(|topic| matches(topic.name())) {
            match topic.error().map(Code::from) {
                None => drop(topics.insert(topic.name().to_owned(), topic.partitions().len() as i32)),
                Some(Code::UnknownTopicOrPartition) => {}
                Some(Code::InvalidTopic) => {
                    return Err(Error::usage(format!("no topic can be named `{}`", topic.name()))
                        .help("for a regular expression, use topic-pattern"));
                }
                Some(code) => {
                    return Err(self.consumer.context().trouble.error(code, &format!("{}: {code}", topic.name())));
                }
            }
        }
        Ok(topics)
    }

    /// The first offset at or after `time` in each partition, in their order. `Beginning` and `End` are times too.
    pub fn offsets_at(&self, partitions: &[PartitionId], time: Offset) -> Result<Vec<Option<i64>>> {
        let asked = list(partitions.iter().map(|(topic, number)| (topic.as_str(), *number, time)))?;
        self.numbers(partitions, self.consumer.offsets_for_times(asked, PATIENCE))
    }

    pub fn committed(&self, partitions: &[PartitionId]) -> Result<Vec<Option<i64>>> {
        let asked = list(partitions.iter().map(|(topic, number)| (topic.as_str(), *number, Offset::Invalid)))?;
        self.numbers(partitions, self.consumer.committed_offsets(asked, PATIENCE))
    }

    fn numbers(&self, partitions: &[PartitionId], answer: KafkaResult<TopicPartitionList>) -> Result<Vec<Option<i64>>> {
        let answer = answer.map_err(|error| self.explain(error))?;
        let number = |(topic, partition): &PartitionId| {
            let Some(found) = answer.find_partition(topic, *partition) else { return Ok(None) };
            found.error().map_err(|error| self.explain(error))?;
            Ok(if let Offset::Offset(offset) = found.offset() { Some(offset) } else { None })
        };
        partitions.iter().map(number).collect()
    }
}

pub fn list<'a>(entries: impl Iterator<Item = (&'a str, i32, Offset)>) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (topic, partition, offset) in entries {
        list.add_partition_offset(topic, partition, offset).map_err(Error::internal)?;
    }
    Ok(list)
}
