//! Encodes a table's changes as Debezium's envelopes in Avro, framed as Confluent's serializers frame them: a zero, the
//! id of the schema in the registry, and the data.

mod binary;
mod schemas;

use self::binary::{NULL_BRANCH, VALUE_BRANCH, write_bytes, write_optional};
use self::schemas::RecordSchema;
use crate::changelog::{Column, DataType, Datum, TableId, TableSchema};
use crate::error::Result;
use crate::kafka_client::UNAVAILABLE_VALUE;
use crate::schema_registry::RegistryClient;
use crate::sinks::stream::StreamTable;
use crate::sinks::stream::records::{Record, Row};

/// How the subject of a schema is named. These are the strategies of Confluent's serializers.
#[derive(Clone, Copy)]
pub enum SubjectStrategy {
    Topic,
    Record,
    TopicRecord,
}

impl SubjectStrategy {
    pub const ALL: &[(&str, Self)] =
        &[("topic", Self::Topic), ("record", Self::Record), ("topic-record", Self::TopicRecord)];

    /// `part` is `key` or `value`.
    fn subject(self, topic: &str, part: &str, schema: &RecordSchema) -> String {
        match self {
            Self::Topic => format!("{topic}-{part}"),
            Self::Record => schema.full_name.clone(),
            Self::TopicRecord => format!("{topic}-{}", schema.full_name),
        }
    }
}

/// The encoder for one version of a table's schema.
pub struct AvroEncoder {
    id: TableId,
    table_name: String,
    key_columns: Vec<Column>,
    /// `None` if the message keys are not Avro.
    pub key_schema_id: Option<u32>,
    value_schema_id: u32,
}

impl AvroEncoder {
    /// Registers the table's schemas. The registry returns the earlier id for a schema that it already has.
    pub async fn register(
        registry: &RegistryClient,
        strategy: SubjectStrategy,
        table: &StreamTable,
        has_avro_keys: bool,
    ) -> Result<Self> {
        let (key, value) = (schemas::key(&table.id, &table.schema), schemas::envelope(&table.id, &table.schema));
        let subject = |part, schema| strategy.subject(&table.destination, part, schema);
        let (key_subject, value_subject) = (subject("key", &key), subject("value", &value));
        let key_schema_id = match has_avro_keys {
            true => Some(registry.register_avro(&key_subject, &key.json).await?),
            false => None,
        };
        let value_schema_id = registry.register_avro(&value_subject, &value.json).await?;
        Ok(Self::new(&table.id, &table.schema, key_schema_id, value_schema_id))
    }

    fn new(id: &TableId, schema: &TableSchema, key_schema_id: Option<u32>, value_schema_id: u32) -> Self {
        let key_columns = schemas::key_columns(schema);
        Self { id: id.clone(), table_name: id.to_string(), key_columns, key_schema_id, value_schema_id }
    }

    /// Writes the message key, if keys are Avro. `message_id` is for a row of a table without a key.
    pub fn write_key(&self, bytes: &mut Vec<u8>, schema: &TableSchema, record: &Record, message_id: Option<&str>) {
        let Some(schema_id) = self.key_schema_id else { return };
        write_header(bytes, schema_id);
        write_bytes(bytes, &self.table_name);
        for (index, column) in schema.key.iter().zip(&self.key_columns) {
            let value = record.keyed_row().and_then(|row| row.value(*index));
            write_optional(bytes, &value.unwrap_or(Datum::Null), &column.data_type);
        }
        if schema.key.is_empty() {
            write_optional(bytes, &message_id.map_or(Datum::Null, Datum::text), &DataType::String);
        }
    }

    pub fn write_value(&self, bytes: &mut Vec<u8>, schema: &TableSchema, record: &Record) {
        write_header(bytes, self.value_schema_id);
        for image in record.images() {
            match image {
                Some(row) => write_row(bytes, schema, row),
                None => bytes.push(NULL_BRANCH),
            }
        }
        for text in [record.debezium_operation(), self.id.database.as_str(), self.id.table.as_str()] {
            write_bytes(bytes, text);
        }
    }
}

/// Returns what is written for a value that the source left out because it did not change, if the type can hold it.
pub fn placeholder(data_type: &DataType) -> Option<Datum<'static>> {
    match data_type {
        DataType::String => Some(Datum::text(UNAVAILABLE_VALUE)),
        DataType::Bytes => Some(Datum::bytes(UNAVAILABLE_VALUE.as_bytes())),
        _ => None,
    }
}

fn write_header(bytes: &mut Vec<u8>, schema_id: u32) {
    bytes.push(0);
    bytes.extend(schema_id.to_be_bytes());
}

fn write_row(bytes: &mut Vec<u8>, schema: &TableSchema, row: Row) {
    bytes.push(VALUE_BRANCH);
    for (index, column) in schema.columns.iter().enumerate() {
        // Only an old row can lack a value that has no placeholder. The sink does not send a new row that lacks one.
        let value = row.value(index).or_else(|| placeholder(&column.data_type));
        write_optional(bytes, &value.unwrap_or(Datum::Null), &column.data_type);
    }
}

#[cfg(test)]
mod tests {
    use apache_avro::Schema;
    use apache_avro::reader::datum::GenericDatumReader;
    use serde_json::{Value, json};

    use super::*;
    use crate::changelog::{ChangeBatch, ColumnBuilder, RowKind};
    use crate::sinks::stream::records::to_records;

    /// Reads a message with Apache's library.
    fn read(schema: RecordSchema, message: &[u8]) -> Value {
        let (schema, mut rest) = (Schema::parse(schema.json).unwrap(), &message[5..]);
        let value = GenericDatumReader::builder(&schema).build().unwrap().read_value(&mut rest).unwrap();
        assert!(rest.is_empty());
        value.try_into().unwrap()
    }

    #[test]
    fn apaches_library_reads_nested_values_and_names_that_avro_forbids() {
        let list = Datum::List;
        let point = |x| list(vec![Datum::Integer(x)]);
        let columns = [
            ("TableId", "INT", Datum::Integer(-65)),
            ("a b", "ARRAY<ROW<x INT>>", list(vec![point(1), Datum::Null])),
            ("a_b", "MAP<INT, ROW<x INT>>", list(vec![list(vec![Datum::Integer(7), point(2)])])),
            ("1é", "ARRAY<FLOAT>", list(vec![])),
            ("big", "BIGINT", Datum::Integer(i64::MIN)),
        ];
        let schema = TableSchema {
            columns: columns.iter().map(|(name, kind, _)| Column::new(*name, kind.parse().unwrap())).collect(),
            key: vec![0],
        };
        let arrays = schema.columns.iter().zip(&columns).map(|(column, (.., value))| {
            let mut builder = ColumnBuilder::new(&column.data_type, 1, 0);
            builder.push(value).unwrap();
            builder.finish().unwrap()
        });
        let (id, batch) = (TableId::new("my-db", "t"), ChangeBatch::new(arrays.collect(), vec![RowKind::Insert]));
        let (encoder, record) = (AvroEncoder::new(&id, &schema, Some(1), 2), to_records(&batch)[0]);
        let (mut key, mut value) = (Vec::new(), Vec::new());
        encoder.write_key(&mut key, &schema, &record, None);
        encoder.write_value(&mut value, &schema, &record);

        assert_eq!((&key[..5], &value[..5]), (&[0, 0, 0, 0, 1][..], &[0, 0, 0, 0, 2][..]));
        assert_eq!(read(schemas::key(&id, &schema), &key), json!({"TableId": "my-db.t", "TableId_": -65}));
        let after =
            json!({"TableId": -65, "a_b_": [{"x": 1}, null], "a_b": {"7": {"x": 2}}, "_1_": [], "big": i64::MIN});
        assert_eq!(
            read(schemas::envelope(&id, &schema), &value),
            json!({"before": null, "after": after, "op": "c", "source": {"db": "my-db", "table": "t"}})
        );
    }

    #[test]
    fn the_schema_of_a_key_stays_the_same_when_its_columns_widen() {
        let key_schema = |types: [&str; 2]| {
            let columns =
                ["a", "b"].into_iter().zip(types).map(|(name, kind)| Column::new(name, kind.parse().unwrap()));
            schemas::key(&TableId::new("d", "t"), &TableSchema { columns: columns.collect(), key: vec![0, 1] }).json
        };
        assert_eq!(key_schema(["SMALLINT", "DECIMAL(4, 2)"]), key_schema(["BIGINT", "DECIMAL(20, 2)"]));
    }
}
