//! Avro's schemas and its binary encoding.

mod connect_schema;
mod cursor;
mod json;
mod plan;
mod scalar;
mod types;

use std::sync::{Arc, OnceLock};

use serde_json::Value;

use self::cursor::Cursor;
use self::json::JsonWriter;
use self::plan::Plan;
use self::types::Types;
use super::connect;
use super::declared::{Declarations, SharedDeclarations};
use super::record::{FieldType, ValueBudget, ValueDecoder};
use crate::changelog::Datum;
use crate::error::{Error, Result};
use crate::schema_registry::SchemaReference;

pub struct AvroSchema {
    /// The references as JSON, followed by the schema itself.
    documents: Vec<Value>,
    types: Arc<Types>,
    connect_declarations: OnceLock<SharedDeclarations>,
}

struct AvroDecoder {
    types: Arc<Types>,
    plan: Plan,
}

impl AvroSchema {
    pub fn parse(text: &str, references: &[SchemaReference]) -> Result<Self> {
        let texts = references.iter().map(|reference| reference.text.as_str()).chain([text]);
        let documents = texts.map(serde_json::from_str).collect::<Result<Vec<Value>, _>>().map_err(invalid_schema)?;
        let mut with_valid_names = documents.clone();
        with_valid_names.iter_mut().for_each(mend_type_names);
        let types = Arc::new(Types::parse(&with_valid_names)?);
        Ok(Self { documents, types, connect_declarations: OnceLock::new() })
    }

    /// Whether Kafka Connect has written the schema. Its own attributes then say what the values mean.
    pub fn is_from_connect(&self) -> bool {
        self.documents.iter().any(connect_schema::has_connect_attribute)
    }

    /// Returns the type of the schema's values, and their decoder.
    pub fn decoder(&self) -> (FieldType, Box<dyn ValueDecoder>) {
        let (plan, value_type) = Plan::new(&self.types);
        (value_type, Box::new(AvroDecoder { types: self.types.clone(), plan }))
    }

    /// Returns the columns that the schema declares for the JSON of [`Self::to_connect_json`].
    pub fn connect_declarations(&self) -> SharedDeclarations {
        self.connect_declarations.get_or_init(|| self.declare_columns().map(Arc::new)).clone()
    }

    pub fn declare_columns(&self) -> Option<Declarations> {
        connect::declarations(&connect_schema::translate(&self.documents))
    }

    /// Returns a message as the JSON that Kafka Connect would have written. So the same code can read Debezium's Avro
    /// and Debezium's JSON.
    pub fn to_connect_json(&self, bytes: &[u8], budget: &mut ValueBudget) -> Result<String> {
        let (mut cursor, json) = (Cursor::new(bytes), String::with_capacity(bytes.len() * 4));
        let mut writer = JsonWriter { types: &self.types, ignores_logical_types: true, budget, json };
        writer.write(&self.types.root, &mut cursor, 0)?;
        cursor.finish().map(|()| writer.json)
    }
}

impl ValueDecoder for AvroDecoder {
    fn decode<'a>(&'a self, bytes: &'a [u8], budget: &mut ValueBudget) -> Result<Datum<'a>> {
        let mut cursor = Cursor::new(bytes);
        let value = self.plan.read(&mut cursor, &self.types, budget)?;
        cursor.finish().map(|()| value)
    }
}

/// Replaces the hyphens in the names of types, which Avro forbids and Java's library accepts in a namespace. Debezium
/// takes its namespaces from the names of topics.
fn mend_type_names(avro_type: &mut Value) {
    match avro_type {
        Value::String(name) => *name = name.replace('-', "_"),
        Value::Array(branches) => branches.iter_mut().for_each(mend_type_names),
        Value::Object(members) => {
            for (key, member) in members {
                match (key.as_str(), member) {
                    ("name" | "namespace" | "aliases" | "type" | "items" | "values", member) => mend_type_names(member),
                    ("fields", Value::Array(fields)) => {
                        fields.iter_mut().filter_map(|field| field.get_mut("type")).for_each(mend_type_names)
                    }
                    _ => {}
                }
            }
        }
        _ => {}
    }
}

fn invalid_schema(cause: impl std::fmt::Display) -> Error {
    Error::setup(format!("it is not a valid Avro schema: {:.300}", cause.to_string()))
        .help("have the producer use a valid schema")
}
