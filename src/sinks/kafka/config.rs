//! The `sink` block of type `kafka`. Its keys have the same names as in Flink CDC.

use super::KafkaOutput;
use super::avro::SubjectStrategy;
use crate::changelog::TableId;
use crate::connector::{Patterns, Sink, SinkConfig, SinkContext, SinkDescriptor};
use crate::error::{Error, Result};
use crate::kafka_client::{LOGIN_KEYS, Properties};
use crate::schema_registry::{REGISTRY_KEYS, RegistryConfig};
use crate::settings::{Block, KeySet, choice, one_of};
use crate::sinks::stream::encoder::ValueFormat;
use crate::sinks::stream::partitioning::{Hash, Partitioning};
use crate::sinks::stream::{STREAM_KEYS, StreamSink, parse_resend_enabled};
use crate::storage::Folder;
use crate::units::parse_flag;

pub static DESCRIPTOR: SinkDescriptor = SinkDescriptor {
    kind: "kafka",
    keys: &[KEYS, LOGIN_KEYS, REGISTRY_KEYS, STREAM_KEYS],
    build: |block, defaults| Ok(Box::new(KafkaConfig::parse(block, defaults.is_mirror_mode)?)),
    reopen: None,
};
inventory::submit!(&DESCRIPTOR);

const KEYS: KeySet = KeySet(include_str!("keys.txt"));
const SCHEMA_KEY: &str = "debezium-json.include-schema.enabled";
const SUBJECT_KEY: &str = "subject.name.strategy";
const PARTITIONER_KEY: &str = "partitioner";
pub(super) const QUEUE_KEY: &str = "queue.buffering.max.kbytes";
pub(super) const MESSAGE_SIZE_KEY: &str = "message.max.bytes";
/// librdkafka's default for `batch.size`.
const DEFAULT_BATCH_BYTES: usize = 1_000_000;
/// Default client properties. The partitioner matches that of Kafka's Java client. The client's limit on the message
/// size is set so high that only the brokers' limit applies.
const DEFAULT_PROPERTIES: &[(&str, &str)] = &[
    (PARTITIONER_KEY, "murmur2_random"),
    (MESSAGE_SIZE_KEY, "1000000000"),
    (QUEUE_KEY, "65536"),
    ("message.timeout.ms", "30000"),
    // This is shorter than `message.timeout.ms`, so that a missing topic is reported as missing and not as a timeout.
    ("topic.metadata.propagation.max.ms", "10000"),
];
/// Client properties that users cannot override. Without idempotence, a retry could reorder the changes of a key.
const FIXED_PROPERTIES: &[(&str, &str)] = &[("enable.idempotence", "true")];

#[derive(Clone)]
pub struct KafkaConfig {
    pub(super) properties: Properties,
    resend_enabled: bool,
    topic: Option<String>,
    topic_mapping: Vec<(Patterns, String)>,
    /// The format of the values, unless they are Avro.
    pub(super) format: ValueFormat,
    pub(super) avro: Option<AvroConfig>,
    pub(super) csv_keys: bool,
    /// The hash function that chooses a key's partition, or `None` for the strategy `all-to-zero`.
    hash: Option<Hash>,
    pub(super) headers: Vec<(String, String)>,
    pub(super) adds_table_id_headers: bool,
    pub(super) sends_tombstones: bool,
}

#[derive(Clone)]
pub(super) struct AvroConfig {
    pub registry: RegistryConfig,
    pub subject_strategy: SubjectStrategy,
    pub has_avro_keys: bool,
}

impl AvroConfig {
    /// `may_share_topics` says whether several tables can go to one topic. Their schemas would not be compatible with
    /// each other, so each table then needs subjects of its own.
    fn parse(block: &mut Block, has_avro_keys: bool, may_share_topics: bool) -> Result<Self> {
        let no_registry =
            || Error::usage("`value.format: debezium-avro` needs a registry").help("set schema.registry.url");
        let registry = RegistryConfig::parse(block)?.ok_or_else(|| block.locate_error(no_registry()))?;
        let default_strategy = if may_share_topics { SubjectStrategy::TopicRecord } else { SubjectStrategy::Topic };
        let subject_strategy = block.optional(SUBJECT_KEY, choice(SubjectStrategy::ALL))?.unwrap_or(default_strategy);
        Ok(Self { registry, subject_strategy, has_avro_keys })
    }

    fn reject_keys(block: &mut Block) -> Result<()> {
        let is_for_avro = |key: &&String| *key == SUBJECT_KEY || key.starts_with("schema.registry.");
        let key = block.settings.iter().map(|setting| &setting.key).find(is_for_avro).cloned();
        key.map_or(Ok(()), |key| block.reject_key(&key, "it needs `value.format: debezium-avro`"))
    }
}

impl KafkaConfig {
    pub fn parse(block: &mut Block, mirror: bool) -> Result<Self> {
        let resend_enabled = parse_resend_enabled(block)?;
        block.optional("sink.delivery-guarantee", one_of(&["at-least-once", "none"]))?;
        let with_schema = block.optional(SCHEMA_KEY, parse_flag)?.unwrap_or(KEYS.default_flag(SCHEMA_KEY, mirror)?);
        let debezium = ValueFormat::Debezium { with_schema };
        let topics: Option<Vec<(Patterns, String)>> = block.optional("sink.tableId-to-topic.mapping", |text| {
            parse_pairs(text, &[';'])?
                .into_iter()
                .map(|(tables, topic)| Ok((Patterns::parse(&tables)?, topic)))
                .collect()
        })?;
        let properties = Properties::parse(block, KEYS, DEFAULT_PROPERTIES, FIXED_PROPERTIES)?;
        if properties.needs_login_config() {
            let error = Error::usage("the Kafka sink reads a file or a command only for OAUTHBEARER");
            return Err(block.locate_error(error.help("give the password as `password`, or in KAFKA_PASSWORD")));
        }
        let strategy = KEYS.read(block, "partition.strategy", one_of(&["all-to-zero", "hash-by-key"]))?;
        let topic = block.text("topic");
        let format = KEYS.read(block, "value.format", one_of(&["debezium-json", "debezium-avro", "canal-json"]))?;
        let is_avro = format == "debezium-avro";
        let key_format = block.optional("key.format", |text| match one_of(&["json", "csv", "avro"])(text)? {
            "avro" if !is_avro => Err("it needs `value.format: debezium-avro`".to_owned()),
            key_format => Ok(key_format),
        })?;
        if !is_avro {
            for key in ["schema.registry.url", SUBJECT_KEY] {
                block.reject_key(key, "it needs `value.format: debezium-avro`")?;
            }
        }
        let has_avro_keys = key_format.is_none_or(|key_format| key_format == "avro");
        let may_share_topics = topic.is_some() || topics.is_some();
        Ok(Self {
            hash: (strategy == "hash-by-key").then(|| partitioner_hash(&properties)).transpose()?,
            properties,
            resend_enabled,
            topic,
            topic_mapping: topics.unwrap_or_default(),
            format: if format == "canal-json" { ValueFormat::Canal } else { debezium },
            avro: match is_avro {
                true => Some(AvroConfig::parse(block, has_avro_keys, may_share_topics)?),
                false => AvroConfig::reject_keys(block).map(|()| None)?,
            },
            csv_keys: key_format == Some("csv"),
            sends_tombstones: KEYS.read(block, "sink.tombstones.enabled", parse_flag)?,
            // Flink CDC's docs separate headers with commas, but its code uses semicolons, so both are accepted.
            headers: block.optional("sink.custom-header", |text| parse_pairs(text, &[',', ';']))?.unwrap_or_default(),
            adds_table_id_headers: KEYS.read(block, "sink.add-tableId-to-header-enabled", parse_flag)?,
        })
    }

    /// The size of the producer's queue in bytes. A larger message can never be sent.
    pub(super) fn queue_bytes(&self) -> usize {
        self.properties.config().get(QUEUE_KEY).and_then(|kibibytes| kibibytes.parse().ok()).unwrap_or(0usize) << 10
    }

    /// The maximum size of a batch of several messages. A topic's `max.message.bytes` applies to whole batches.
    pub(super) fn batch_bytes(&self) -> usize {
        self.properties.config().get("batch.size").and_then(|bytes| bytes.parse().ok()).unwrap_or(DEFAULT_BATCH_BYTES)
    }

    /// Returns the partitioning for a table whose topic has `partitions` partitions when its first message is sent.
    pub(super) fn partitioning(&self, partitions: u32) -> Partitioning {
        let by_hash = |hash| Partitioning::HashByKey { hash, csv_keys: self.csv_keys, partitions };
        self.hash.map_or(Partitioning::AllToZero, by_hash)
    }

    pub(super) fn topic_of(&self, id: &TableId) -> String {
        let mapped = self.topic_mapping.iter().find(|(tables, _)| tables.matches(id)).map(|(_, topic)| topic);
        let illegal = |character: char| !character.is_ascii_alphanumeric() && !"._-".contains(character);
        self.topic.as_ref().or(mapped).cloned().unwrap_or_else(|| id.to_string().replace(illegal, "_"))
    }
}

impl SinkConfig for KafkaConfig {
    fn kind(&self) -> &'static str {
        DESCRIPTOR.kind
    }

    fn describe(&self, state_folder: &Folder) -> String {
        let topic = self.topic.as_deref().unwrap_or_default();
        format!("kafka://{}/{topic}, with its checkpoints in {state_folder}", self.properties.servers)
    }

    fn open(&self, context: &SinkContext) -> Result<Box<dyn Sink>> {
        let output = KafkaOutput::new(self, context.identity, context.env)?;
        Ok(Box::new(StreamSink::new(Box::new(output), self.resend_enabled, context)))
    }
}

fn partitioner_hash(properties: &Properties) -> Result<Hash> {
    properties.config().get(PARTITIONER_KEY).and_then(Hash::from_partitioner).ok_or_else(|| {
        Error::usage("`properties.partitioner` ignores the key, so a key's changes would lose their order")
            .help("remove it, or choose murmur2, consistent or fnv1a")
    })
}

fn parse_pairs(text: &str, separators: &[char]) -> Result<Vec<(String, String)>, String> {
    let pair = |pair: &str| {
        let (name, value) = pair.rsplit_once(':').ok_or(format!("`{pair}` has no `:`"))?;
        Ok((name.trim().to_owned(), value.trim().to_owned()))
    };
    text.split(separators).filter(|pair| !pair.trim().is_empty()).map(pair).collect()
}
