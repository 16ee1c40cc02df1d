//! Translates an Avro schema to the Kafka Connect schema that it was made from.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::kafka_client::COLUMN_NAME_PROPERTY;
use crate::units::MIB;

/// The deepest JSON of a named type that is repeated where the name is used.
const MAX_DEPTH: usize = 64;

/// Translates the last of the documents. Each may use the types that the earlier ones define.
pub fn translate(documents: &[Value]) -> Value {
    let mut named = HashMap::new();
    documents.iter().fold(Value::Null, |_, document| connect_schema(document, &mut named))
}

pub fn has_connect_attribute(avro: &Value) -> bool {
    match avro {
        Value::Object(members) => {
            members.iter().any(|(name, member)| name.starts_with("connect.") || has_connect_attribute(member))
        }
        Value::Array(items) => items.iter().any(has_connect_attribute),
        _ => false,
    }
}

fn depth_of(json: &Value) -> usize {
    let members = json.as_object().into_iter().flat_map(|members| members.values());
    members.chain(json.as_array().into_iter().flatten()).map(depth_of).max().map_or(0, |deepest| deepest + 1)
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
        "boolean" | "float" | "double" | "string" | "enum" => json!({"type": kind}),
        "map" => json!({"type": "map", "keys": {"type": "string"}, "values": connect_schema(&avro["values"], named)}),
        "bytes" | "fixed" => json!({"type": "bytes"}),
        "array" => json!({"type": "array", "items": connect_schema(&avro["items"], named)}),
        "record" => {
            let fields = avro["fields"].as_array().into_iter().flatten().map(|field| {
                let mut schema = connect_schema(&field["type"], named);
                schema["field"] =
                    field.get(COLUMN_NAME_PROPERTY).filter(|name| name.is_string()).unwrap_or(&field["name"]).clone();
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
    // or deep type is not remembered, and later uses of it have no declared type.
    let name = avro["name"].as_str().filter(|_| depth_of(&schema) < MAX_DEPTH && schema.to_string().len() < MIB);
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
