//! A real Kafka broker, and clients for it.

use std::sync::LazyLock;
use std::time::Duration;

use rdkafka::admin::{
    AdminClient, AdminOptions, AlterConfig, NewPartitions, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::OwnedMessage;
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use super::processes::{Process, launch};
use super::{PASSWORD, SchemaRegistry, block_on, free_port, java_producer, output_of, wait_until};

pub const KAFKA_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Kafka {
    pub port: u16,
    /// The port for SASL over TLS, for the user `inlet`.
    pub secure_port: u16,
    /// The port for SASL without TLS, for the same user.
    pub sasl_port: u16,
    pub process: Process,
}

pub struct Sender(pub ThreadedProducer<DefaultProducerContext>);

impl Sender {
    /// If `partition` is `None`, the key determines the partition.
    pub fn send(&self, topic: &str, partition: Option<i32>, key: Option<&[u8]>, value: Option<&[u8]>) {
        self.0.send(BaseRecord { partition, key, payload: value, ..BaseRecord::to(topic) }).unwrap();
    }

    pub fn flush(&self) {
        self.0.flush(KAFKA_TIMEOUT).unwrap();
    }
}

impl Kafka {
    pub fn shared() -> &'static Self {
        static KAFKA: LazyLock<Kafka> = LazyLock::new(Kafka::start);
        &KAFKA
    }

    pub fn start() -> Self {
        let [port, controller, secure_port, sasl_port] = [(); 4].map(|()| free_port());
        let arguments =
            [port.to_string(), controller.to_string(), secure_port.to_string(), PASSWORD.into(), sasl_port.to_string()];
        let kafka = Kafka { port, secure_port, sasl_port, process: launch("kafka", &arguments) };
        wait_until("Kafka is up", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        // The first use of a consumer group creates the offsets topic, which takes a while.
        kafka.create("first", 1);
        kafka.committed_offsets("first", "first", 1);
        kafka
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn url(&self, topics: &str) -> String {
        format!("kafka://{}/{topics}", self.address())
    }

    pub fn config(&self) -> ClientConfig {
        ClientConfig::new().set("bootstrap.servers", self.address()).clone()
    }

    pub fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.config().create().unwrap()
    }

    pub fn create(&self, topic: &str, partitions: i32) {
        let new = NewTopic::new(topic, partitions, TopicReplication::Fixed(1));
        block_on(self.admin().create_topics([&new], &AdminOptions::new())).unwrap().remove(0).unwrap();
        self.await_partition(topic, partitions - 1);
    }

    pub fn grow_partitions(&self, topic: &str, partitions: i32) {
        let new = NewPartitions::new(topic, partitions as usize);
        block_on(self.admin().create_partitions([&new], &AdminOptions::new())).unwrap().remove(0).unwrap();
        self.await_partition(topic, partitions - 1);
    }

    /// Sets one of a topic's settings, and resets its others.
    pub fn configure(&self, topic: &str, name: &str, value: &str) {
        let (admin, options) = (self.admin(), AdminOptions::new());
        let change = AlterConfig::new(ResourceSpecifier::Topic(topic)).set(name, value);
        block_on(admin.alter_configs([&change], &options)).unwrap().remove(0).unwrap();
        wait_until("the broker has the setting", || {
            let described = block_on(admin.describe_configs([&change.specifier], &options)).unwrap().remove(0).unwrap();
            described.get(name).unwrap().value.as_deref() == Some(value)
        });
    }

    pub fn await_partition(&self, topic: &str, partition: i32) {
        wait_until("the partition is there", || {
            self.admin().inner().fetch_watermarks(topic, partition, Duration::from_secs(2)).is_ok()
        });
    }

    pub fn delete(&self, topic: &str) {
        block_on(self.admin().delete_topics(&[topic], &AdminOptions::new())).unwrap().remove(0).unwrap();
    }

    /// Deletes all messages of the topic, as retention eventually would.
    pub fn delete_messages(&self, topic: &str, partitions: i32) {
        block_on(self.admin().delete_records(&all_partitions(topic, partitions, Offset::End), &AdminOptions::new()))
            .unwrap();
    }

    pub fn sender(&self) -> Sender {
        Sender(self.config().set("enable.idempotence", "true").set("partitioner", "murmur2_random").create().unwrap())
    }

    /// Sends messages without keys to one partition.
    pub fn send(&self, topic: &str, partition: i32, values: &[impl AsRef<[u8]>]) {
        let sender = self.sender();
        values.iter().for_each(|value| sender.send(topic, Some(partition), None, Some(value.as_ref())));
        sender.flush();
    }

    /// Copies a topic of one partition from Connect's JSON with schemas to a new topic in Avro.
    pub fn copy_as_avro(&self, from: &str, to: &str, registry: &SchemaRegistry) {
        self.create(to, 1);
        output_of(java_producer("CopyAsAvro", "connect").args([&self.address(), &registry.url(), from, to]), "");
    }

    pub fn committed_offsets(&self, group: &str, topic: &str, partitions: i32) -> Vec<Offset> {
        let consumer: BaseConsumer = self.config().set("group.id", group).create().unwrap();
        let mut offsets = None;
        wait_until("the group has a coordinator", || {
            offsets =
                consumer.committed_offsets(all_partitions(topic, partitions, Offset::Invalid), KAFKA_TIMEOUT).ok();
            offsets.is_some()
        });
        offsets.unwrap().elements().iter().map(|partition| partition.offset()).collect()
    }

    /// Returns all messages of the topic.
    pub fn messages(&self, topic: &str, partitions: i32) -> Vec<OwnedMessage> {
        let consumer: BaseConsumer =
            self.config().set("group.id", "tests").set("enable.auto.commit", "false").create().unwrap();
        let count: i64 = (0..partitions)
            .map(|partition| consumer.fetch_watermarks(topic, partition, KAFKA_TIMEOUT).unwrap().1)
            .sum();
        consumer.assign(&all_partitions(topic, partitions, Offset::Beginning)).unwrap();
        (0..count).map(|_| consumer.poll(KAFKA_TIMEOUT).unwrap().unwrap().detach()).collect()
    }
}

fn all_partitions(topic: &str, partitions: i32, offset: Offset) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    (0..partitions).for_each(|partition| list.add_partition_offset(topic, partition, offset).unwrap());
    list
}
