//! Turns a table's records into the keys, values and partitions of Kafka messages, in the configured formats.

use uuid::Uuid;

use super::avro::AvroEncoder;
use crate::sinks::stream::encoder::{Encoder, add_message_id};
use crate::sinks::stream::partitioning::Partitioning;
use crate::sinks::stream::records::Record;
use crate::sinks::stream::{KeyEncoding, StreamTable};

/// The encoders for one version of a table's schema.
pub struct MessageEncoder {
    pub text: Encoder,
    pub csv_keys: bool,
    /// With Avro, this is set before the first message, so that a table without messages registers no schema.
    pub avro: Option<AvroEncoder>,
}

/// An encoded message. Its buffers are used again for the next message.
#[derive(Default)]
pub struct EncodedMessage {
    pub partition: i32,
    /// The key as JSON or CSV. Even if the key is sent as Avro, this text chooses the partition and names the row in
    /// errors.
    pub key_text: String,
    value_text: String,
    /// These two are empty unless that part of the message is Avro.
    avro_key: Vec<u8>,
    avro_value: Vec<u8>,
}

impl EncodedMessage {
    pub fn key(&self) -> &[u8] {
        if self.avro_key.is_empty() { self.key_text.as_bytes() } else { &self.avro_key }
    }

    pub fn value(&self) -> &[u8] {
        if self.avro_value.is_empty() { self.value_text.as_bytes() } else { &self.avro_value }
    }
}

impl MessageEncoder {
    pub fn key_encoding(&self) -> KeyEncoding {
        match self.avro.as_ref().and_then(|avro| avro.key_schema_id) {
            Some(schema_id) => KeyEncoding::Avro { schema_id },
            None if self.csv_keys => KeyEncoding::Csv,
            None => KeyEncoding::Json,
        }
    }

    /// Encodes a record. If its table has no key, `run` and `number` make the message's key unique.
    pub fn encode(&self, message: &mut EncodedMessage, table: &StreamTable, record: &Record, run: Uuid, number: u64) {
        message.key_text.clear();
        message.value_text.clear();
        message.avro_key.clear();
        message.avro_value.clear();
        message.partition = self.write_key_and_get_partition(&mut message.key_text, table, record);
        let needs_id = table.schema.key.is_empty() && record.keyed_row().is_some();
        if needs_id {
            add_message_id(&mut message.key_text, run, number, self.csv_keys);
        }
        match &self.avro {
            Some(avro) => {
                let id = needs_id.then(|| format!("{run}-{number}"));
                avro.write_key(&mut message.avro_key, &table.schema, record, id.as_deref());
                avro.write_value(&mut message.avro_value, &table.schema, record);
            }
            None => self.text.write_value(&mut message.value_text, &table.schema, record),
        }
    }

    /// Writes the message key, which is the table's name and the key columns, into `key`. Returns the key's partition.
    pub fn write_key_and_get_partition(&self, key: &mut String, table: &StreamTable, record: &Record) -> i32 {
        self.text.write_key(key, &table.schema, record, self.csv_keys);
        match table.partitioning {
            Some(Partitioning::HashByKey { hash, csv_keys, partitions }) if csv_keys == self.csv_keys => {
                hash.partition(key.as_bytes(), partitions)
            }
            Some(Partitioning::HashByKey { hash, csv_keys, partitions }) => {
                // The key format has changed since the table's partitioning was chosen. The key is still hashed in the
                // earlier format, so that its messages stay in the same partition.
                let mut key_in_first_format = String::new();
                self.text.write_key(&mut key_in_first_format, &table.schema, record, csv_keys);
                hash.partition(key_in_first_format.as_bytes(), partitions)
            }
            Some(Partitioning::AllToZero) | None => 0,
        }
    }
}
