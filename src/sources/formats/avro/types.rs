//! The types of an Avro schema and of its references, with all names resolved.

use std::collections::HashMap;

use apache_avro::Schema;
use apache_avro::schema::{InnerDecimalSchema, Name, UuidSchema};
use serde_json::{Value, json};

use super::invalid_schema;
use super::scalar::Scalar;
use crate::error::Result;
use crate::kafka_client::COLUMN_NAME_PROPERTY;

pub struct Types {
    pub root: Type,
    pub records: Vec<Record>,
}

#[derive(Clone)]
pub enum Type {
    Scalar(Scalar),
    Array(Box<Type>),
    Map(Box<Type>),
    /// Each branch has the name of its type, without the namespace.
    Union(Vec<(String, Type)>),
    /// An index into [`Types::records`].
    Record(usize),
}

pub struct Record {
    /// The full name.
    pub name: String,
    pub fields: Vec<RecordField>,
}

pub struct RecordField {
    pub name: String,
    pub aliases: Vec<String>,
    pub field_type: Type,
}

#[derive(Default)]
struct Resolver {
    records: Vec<Record>,
    /// The named types that have been defined so far, by their full names.
    named: HashMap<String, Type>,
}

impl Types {
    /// Parses the last of the documents. Each may use the types that the earlier ones define.
    pub fn parse(documents: &[Value]) -> Result<Self> {
        // As the fields of one record, the documents are parsed in order and share their names.
        let field = |(nth, document): (usize, &Value)| json!({"name": format!("document{nth}"), "type": document});
        let fields = Vec::from_iter(documents.iter().enumerate().map(field));
        let mut all = json!({"type": "record", "name": "__Documents", "fields": fields});
        remove_defaults(&mut all);
        let mut resolver = Resolver::default();
        resolver.resolve(&Schema::parse(all).map_err(invalid_schema)?)?;
        let last = resolver.records.first().and_then(|all| all.fields.last());
        let root = last.ok_or_else(|| invalid_schema("it is empty"))?.field_type.clone();
        Ok(Self { root, records: resolver.records })
    }
}

/// Decoding does not need the defaults, and Debezium writes some that are invalid.
fn remove_defaults(schema: &mut Value) {
    match schema {
        Value::Object(members) => {
            members.retain(|name, _| name != "default");
            members.values_mut().for_each(remove_defaults);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_defaults),
        _ => {}
    }
}

impl Resolver {
    fn resolve(&mut self, schema: &Schema) -> Result<Type> {
        let timestamp = |micros_per_unit, is_instant| Scalar::Timestamp { micros_per_unit, is_instant };
        let scalar = match schema {
            Schema::Array(array) => return Ok(Type::Array(Box::new(self.resolve(&array.items)?))),
            Schema::Map(map) => return Ok(Type::Map(Box::new(self.resolve(&map.types)?))),
            Schema::Union(union) => {
                let mut branches = Vec::new();
                for branch in union.variants() {
                    branches.push((branch_name(branch).to_owned(), self.resolve(branch)?));
                }
                return Ok(Type::Union(branches));
            }
            Schema::Record(record) => {
                let (index, name) = (self.records.len(), record.name.fullname(None));
                self.named.insert(name.clone(), Type::Record(index));
                self.records.push(Record { name, fields: Vec::new() });
                for field in &record.fields {
                    let column = field.custom_attributes.get(COLUMN_NAME_PROPERTY).and_then(Value::as_str);
                    let (name, aliases) = (column.unwrap_or(&field.name).to_owned(), field.aliases.clone());
                    let field_type = self.resolve(&field.schema)?;
                    self.records[index].fields.push(RecordField { name, aliases, field_type });
                }
                return Ok(Type::Record(index));
            }
            Schema::Ref { name } => {
                let name = name.fullname(None);
                return self.named.get(&name).cloned().ok_or_else(|| invalid_schema(format!("{name} is not defined")));
            }
            Schema::Null => Scalar::Null,
            Schema::Boolean => Scalar::Boolean,
            Schema::Int => Scalar::Int,
            Schema::Long => Scalar::Long,
            Schema::Float => Scalar::Float,
            Schema::Double => Scalar::Double,
            Schema::String | Schema::Uuid(UuidSchema::String) => Scalar::String,
            Schema::Bytes | Schema::Uuid(UuidSchema::Bytes) => Scalar::Bytes(None),
            Schema::Fixed(fixed) => Scalar::Bytes(Some(fixed.size)),
            Schema::Enum(symbols) => Scalar::Enum(symbols.symbols.clone().into()),
            Schema::Decimal(decimal) => {
                let size = match &decimal.inner {
                    InnerDecimalSchema::Bytes => None,
                    InnerDecimalSchema::Fixed(fixed) => Some(fixed.size),
                };
                Scalar::decimal(size, decimal.precision.get(), decimal.scale)
            }
            Schema::BigDecimal => Scalar::BigDecimal,
            Schema::Uuid(UuidSchema::Fixed(_)) => Scalar::BinaryUuid,
            Schema::Date => Scalar::Date,
            Schema::TimeMillis => Scalar::TimeMillis,
            Schema::TimeMicros => Scalar::TimeMicros,
            Schema::TimestampMillis => timestamp(1000, true),
            Schema::TimestampMicros => timestamp(1, true),
            Schema::TimestampNanos => Scalar::NanoTimestamp { is_instant: true },
            Schema::LocalTimestampMillis => timestamp(1000, false),
            Schema::LocalTimestampMicros => timestamp(1, false),
            Schema::LocalTimestampNanos => Scalar::NanoTimestamp { is_instant: false },
            Schema::Duration(_) => Scalar::Duration,
        };
        self.named.extend(name_of(schema).map(|name| (name.fullname(None), Type::Scalar(scalar.clone()))));
        Ok(Type::Scalar(scalar))
    }
}

fn name_of(schema: &Schema) -> Option<&Name> {
    match schema {
        Schema::Ref { name } => Some(name),
        Schema::Record(record) => Some(&record.name),
        Schema::Enum(symbols) => Some(&symbols.name),
        Schema::Fixed(fixed) | Schema::Duration(fixed) | Schema::Uuid(UuidSchema::Fixed(fixed)) => Some(&fixed.name),
        Schema::Decimal(decimal) => match &decimal.inner {
            InnerDecimalSchema::Bytes => None,
            InnerDecimalSchema::Fixed(fixed) => Some(&fixed.name),
        },
        _ => None,
    }
}

/// The name that Avro's JSON encoding gives to a union's branch, without the namespace.
fn branch_name(schema: &Schema) -> &str {
    match schema {
        _ if let Some(name) = name_of(schema) => name.name(),
        Schema::Null => "null",
        Schema::Boolean => "boolean",
        Schema::Int | Schema::Date | Schema::TimeMillis => "int",
        Schema::Float => "float",
        Schema::Double => "double",
        Schema::String | Schema::Uuid(UuidSchema::String) => "string",
        Schema::Bytes | Schema::Decimal(_) | Schema::BigDecimal | Schema::Uuid(_) => "bytes",
        Schema::Array(_) => "array",
        Schema::Map(_) => "map",
        _ => "long",
    }
}
