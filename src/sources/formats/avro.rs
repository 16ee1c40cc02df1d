//! Decodes Avro in Confluent's wire format. The schema is translated to a Kafka Connect schema, and the data to
//! Connect's JSON. The same code can then read Debezium's Avro and Debezium's JSON.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use apache_avro::Schema;
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::types::Value as Avro;
use serde_json::{Value, json};

use super::connect;
use super::declared::SharedDeclarations;
use super::registry::RegistryConfig;
use crate::changelog::{DataType, Datum, write_json, write_json_string, write_separated};
use crate::error::{Error, Result};
use crate::units::MIB;

struct RegisteredSchema {
    schema: Schema,
    declarations: SharedDeclarations,
}

#[derive(Default)]
pub struct AvroDecoder {
    /// The registry's schemas, by id. For a schema that cannot be used, the reason is kept.
    schemas: HashMap<u32, Result<RegisteredSchema, String>>,
}

pub fn recognises(message: &[u8]) -> bool {
    matches!(message, [0, _, _, _, _, ..])
}

impl AvroDecoder {
    /// Returns the message as JSON, and the columns that its schema declares.
    pub async fn decode(
        &mut self,
        message: &[u8],
        registry: Option<&RegistryConfig>,
    ) -> Result<(String, SharedDeclarations)> {
        let &[0, a, b, c, d, ref datum @ ..] = message else {
            return Err(Error::data("it does not start with a zero and a schema id, as Confluent's Avro does"));
        };
        let id = u32::from_be_bytes([a, b, c, d]);
        let registered = match self.schemas.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let no_registry =
                    || Error::setup("the messages are Avro, and no registry is named").help("set schema.registry.url");
                let answer = registry.ok_or_else(no_registry)?.fetch(id).await?;
                unknown.insert(
                    answer
                        .ok_or("the registry does not have it".into())
                        .and_then(|answer| parse_registry_response(&answer)),
                )
            }
        };
        let unusable =
            |cause: &dyn std::fmt::Display| Error::data(format!("it cannot be read with schema {id}: {cause}"));
        let registered = registered.as_ref().map_err(|cause| unusable(cause))?;
        let (reader, mut rest) = (GenericDatumReader::builder(&registered.schema).build(), datum);
        let reader = reader.map_err(|error| unusable(&error))?;
        // The Avro library's error can quote the data, which may belong to a hidden column.
        let value = reader.read_value(&mut rest).map_err(|_| unusable(&"its bytes do not fit the schema"))?;
        // A message that was sent from a file may end in a line break.
        if !rest.trim_ascii().is_empty() {
            return Err(unusable(&"bytes are left over"));
        }
        let mut json = String::with_capacity(datum.len() * 4);
        write_value(&mut json, &value);
        Ok((json, registered.declarations.clone()))
    }
}

fn parse_registry_response(answer: &Value) -> Result<RegisteredSchema, String> {
    if let Some(kind) = answer["schemaType"].as_str().filter(|kind| *kind != "AVRO") {
        return Err(format!("{kind} schemas are not implemented"));
    }
    if answer["references"].as_array().is_some_and(|references| !references.is_empty()) {
        return Err("references to other schemas are not implemented".into());
    }
    let mut schema: Value =
        serde_json::from_str(answer["schema"].as_str().unwrap_or_default()).map_err(|error| error.to_string())?;
    let declarations = connect::declarations(&connect_schema(&schema, &mut HashMap::new())).map(Arc::new);
    strip_logical_types(&mut schema);
    Ok(RegisteredSchema { schema: Schema::parse(schema).map_err(|error| error.to_string())?, declarations })
}

/// Removes the logical types, so that values are decoded as their underlying types. Defaults are removed too, because
/// decoding does not need them and Debezium writes some that are invalid.
fn strip_logical_types(schema: &mut Value) {
    match schema {
        Value::Object(members) => {
            members.retain(|name, _| name != "logicalType" && name != "default");
            members.values_mut().for_each(strip_logical_types);
        }
        Value::Array(items) => items.iter_mut().for_each(strip_logical_types),
        _ => {}
    }
}

/// Translates an Avro schema to a Kafka Connect schema. `named` holds the types that have been defined so far, by their
/// names without the namespace.
fn connect_schema(avro: &Value, named: &mut HashMap<String, Value>) -> Value {
    let short = |name: &str| name.rsplit('.').next().unwrap_or_default().to_owned();
    if let Value::Array(branches) = avro {
        let mut types = Vec::from_iter(
            branches.iter().filter(|branch| *branch != "null").map(|branch| connect_schema(branch, named)),
        );
        return types.pop().filter(|_| types.is_empty()).unwrap_or(json!({}));
    }
    let Some(kind) = avro.as_str().or(avro["type"].as_str()) else {
        return if avro["type"].is_null() { json!({}) } else { connect_schema(&avro["type"], named) };
    };
    let mut schema = match kind {
        "int" => json!({"type": avro["connect.type"].as_str().unwrap_or("int32")}),
        "long" => json!({"type": "int64"}),
        "boolean" | "float" | "double" | "string" | "map" | "enum" => json!({"type": kind}),
        "bytes" | "fixed" => json!({"type": "bytes"}),
        "array" => json!({"type": "array", "items": connect_schema(&avro["items"], named)}),
        "record" => {
            let fields = avro["fields"].as_array().into_iter().flatten().map(|field| {
                let mut schema = connect_schema(&field["type"], named);
                schema["field"] = field["name"].clone();
                schema
            });
            json!({"type": "struct", "fields": Vec::from_iter(fields), "name": avro["name"]})
        }
        name => return named.get(&short(name)).cloned().unwrap_or(json!({})),
    };
    if let Some(name) = avro["connect.name"].as_str().or(connect_name(&avro["logicalType"])) {
        schema["name"] = name.into();
    }
    schema["parameters"] = match &avro["connect.parameters"] {
        Value::Null => {
            json!({"scale": avro["scale"].as_i64().unwrap_or(0), "connect.decimal.precision": avro["precision"]})
        }
        parameters => parameters.clone(),
    };
    // If each named type used the previous one twice, the schema would double in size at every step. So a very large
    // type is not remembered, and later uses of it have no declared type.
    let name = avro["name"].as_str().filter(|_| schema.to_string().len() < MIB);
    named.extend(name.map(|name| (short(name), schema.clone())));
    schema
}

fn connect_name(logical_type: &Value) -> Option<&'static str> {
    Some(match logical_type.as_str()? {
        "decimal" => "Decimal",
        "date" => "Date",
        "time-millis" => "Time",
        "time-micros" => "MicroTime",
        "timestamp-millis" | "local-timestamp-millis" => "Timestamp",
        "timestamp-micros" | "local-timestamp-micros" => "MicroTimestamp",
        "timestamp-nanos" | "local-timestamp-nanos" => "NanoTimestamp",
        _ => return None,
    })
}

fn write_value(json: &mut String, value: &Avro) {
    let member = |json: &mut String, (name, value): (&String, &Avro)| {
        write_json_string(json, name);
        json.push(':');
        write_value(json, value);
    };
    match value {
        Avro::Boolean(value) => write_json(json, &Datum::Boolean(*value), &DataType::Boolean),
        Avro::Int(value) => write_json(json, &Datum::Integer((*value).into()), &DataType::Int),
        Avro::Long(value) => write_json(json, &Datum::Integer(*value), &DataType::BigInt),
        Avro::Float(value) => write_json(json, &Datum::float(*value), &DataType::Float),
        Avro::Double(value) => write_json(json, &Datum::float(*value), &DataType::Double),
        Avro::Bytes(bytes) | Avro::Fixed(_, bytes) => write_json(json, &Datum::bytes(bytes), &DataType::Bytes),
        Avro::String(text) | Avro::Enum(_, text) => write_json_string(json, text),
        Avro::Union(_, value) => write_value(json, value),
        Avro::Array(items) => write_separated(json, '[', items, write_value, ']'),
        Avro::Map(entries) => write_separated(json, '{', std::collections::BTreeMap::from_iter(entries), member, '}'),
        Avro::Record(fields) => {
            write_separated(json, '{', fields.iter().map(|(name, value)| (name, value)), member, '}')
        }
        // The remaining variants are null and the logical types, which were removed from the schema.
        _ => json.push_str("null"),
    }
}
