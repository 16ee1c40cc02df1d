//! Reads the columns that a JSON Schema declares. Messages are not validated: a value of another type widens its column,
//! and a member that the schema lacks adds one, as in JSON without a schema.

use indexmap::IndexMap;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::connect::{self, LogicalType};
use super::declared::{Declarations, DeclaredType, Encoding};
use super::nested_json::{array_of, map_of, row_of};
use super::record::{MAX_TYPE_DEPTH, MAX_TYPE_FIELDS};
use crate::changelog::DataType;
use crate::error::{Error, Result};
use crate::schema_registry::SchemaReference;

/// How many parts, reached through `$ref`, `allOf`, `oneOf` and `anyOf`, may apply to one kind of value.
const MAX_PARTS: usize = 32;
/// How many parts are visited to find all kinds of values that one part allows.
const MAX_STEPS: usize = 1024;

/// A part of a schema, and the document in which its `$ref`s are resolved.
#[derive(Clone, Copy)]
struct Part<'s> {
    schema: &'s Value,
    document: &'s Value,
}

struct Reader<'s> {
    references: &'s [(&'s str, Value)],
    /// The objects and arrays that enclose the current part.
    open: Vec<&'s Value>,
    visited_parts: usize,
}

pub fn declarations(text: &str, references: &[SchemaReference]) -> Result<Declarations> {
    let parse = |text: &str| {
        serde_json::from_str::<Value>(text).map_err(|error| {
            Error::setup(format!("it is not a valid JSON Schema: {error}")).help("have the producer use a valid schema")
        })
    };
    let mut documents = Vec::new();
    for reference in references {
        documents.push((reference.name.as_str(), parse(&reference.text)?));
    }
    let document = parse(text)?;
    let mut reader = Reader { references: &documents, open: Vec::new(), visited_parts: 0 };
    let root = reader.alternatives(Part { schema: &document, document: &document });
    reader.open.extend(root.iter().flatten().map(|part| part.schema));
    let mut columns = IndexMap::new();
    // A topic with several kinds of events gets the columns of all.
    for parts in &root {
        columns.extend(properties(parts));
    }
    let is_envelope = connect::is_envelope(|name| columns.contains_key(name));
    if is_envelope && let Some(image) = columns.get("after").copied() {
        columns = reader.alternatives(image).iter().flat_map(|parts| properties(parts)).collect();
    }
    let declare = |(name, part): (&str, _)| Some((name.to_owned(), reader.declare(part)?.or_inferred()));
    Ok(Declarations { columns: columns.into_iter().filter_map(declare).collect(), is_plain_row: !is_envelope })
}

fn properties<'s>(parts: &[Part<'s>]) -> IndexMap<&'s str, Part<'s>> {
    let mut properties = IndexMap::new();
    for part in parts {
        for (name, schema) in part.schema["properties"].as_object().into_iter().flatten() {
            properties.insert(name.as_str(), Part { schema, ..*part });
        }
    }
    properties
}

impl<'s> Reader<'s> {
    /// Returns the kinds of values, apart from null, that a part allows. Each is a list of parts that all apply to it.
    fn alternatives(&mut self, part: Part<'s>) -> Vec<Vec<Part<'s>>> {
        let (mut finished, mut unfinished, mut steps) = (Vec::new(), vec![(Vec::new(), vec![part])], 0);
        while let Some((mut parts, mut unread)) = unfinished.pop() {
            let Some(part) = unread.pop() else {
                finished.push(parts);
                continue;
            };
            steps += 1;
            self.visited_parts += 1;
            if steps > MAX_STEPS || parts.len() > MAX_PARTS {
                return Vec::new();
            } else if part.schema["type"] == "null" {
                continue;
            }
            let listed = |keyword: &str| {
                Vec::from_iter(
                    part.schema[keyword].as_array().into_iter().flatten().rev().map(|schema| Part { schema, ..part }),
                )
            };
            parts.push(part);
            unread.extend(listed("allOf"));
            unread.extend(part.schema["$ref"].as_str().and_then(|target| self.resolve(target, part.document)));
            match [listed("oneOf"), listed("anyOf")].concat() {
                choices if choices.len() + unfinished.len() > MAX_STEPS || unread.len() > MAX_PARTS => {
                    return Vec::new();
                }
                choices if choices.is_empty() => unfinished.push((parts, unread)),
                choices => unfinished
                    .extend(choices.into_iter().map(|choice| (parts.clone(), [&unread[..], &[choice]].concat()))),
            }
        }
        finished
    }

    /// Finds the target of a `$ref` in its own document, or among the registry's references. Nothing is fetched.
    fn resolve(&self, target: &str, document: &'s Value) -> Option<Part<'s>> {
        let (address, pointer) = target.split_once('#').unwrap_or((target, ""));
        let file = |address: &str| address.rsplit('/').next().unwrap_or_default().to_owned();
        let references = self.references;
        let document = if address.is_empty() || document["$id"] == address {
            document
        } else {
            let named = references.iter().find(|(name, other)| *name == address || other["$id"] == address);
            // A relative address may have been registered as an absolute one.
            &named.or_else(|| references.iter().find(|(name, _)| file(name) == file(address)))?.1
        };
        Some(Part { schema: document.pointer(&percent_decode_str(pointer).decode_utf8().ok()?)?, document })
    }

    /// Returns `None` unless the part's values have one type.
    fn declare(&mut self, part: Part<'s>) -> Option<DeclaredType> {
        let [parts] = <[_; 1]>::try_from(self.alternatives(part)).ok()?;
        let keyword = |name: &str| parts.iter().map(|part| &part.schema[name]).find(|value| !value.is_null());
        let text = |name: &str| keyword(name).and_then(Value::as_str);
        let kind = match keyword("type") {
            Some(Value::Array(kinds)) => match Vec::from_iter(kinds.iter().filter(|kind| *kind != "null"))[..] {
                [only] => only.as_str()?,
                _ => return None,
            },
            Some(kind) => kind.as_str()?,
            None if keyword("properties").is_some() => "object",
            None => return None,
        };
        let iso_8601 = |lake_type| DeclaredType { lake_type, encoding: Encoding::Connect(LogicalType::Iso8601) };
        Some(match (kind, text("format")) {
            ("object" | "array", _) => return self.declare_nested(kind, &parts),
            // Kafka Connect's converter keeps its own type, and writes the name of a logical type as the title.
            _ if text("connect.type").is_some()
                || text("title").is_some_and(|title| title.starts_with("io.debezium.")) =>
            {
                let (kind, parameters) = (text("connect.type").unwrap_or(kind), keyword("connect.parameters"));
                connect::element_type_of(&json!({"type": kind, "name": text("title"), "parameters": parameters}))
            }
            ("boolean", _) => DeclaredType::plain(DataType::Boolean),
            ("integer", _) => DeclaredType::plain(DataType::BigInt),
            ("number", _) => DeclaredType { lake_type: DataType::Double, encoding: Encoding::ExactDouble },
            ("string", Some("date-time")) => iso_8601(DataType::TimestampTz),
            ("string", Some("date")) => iso_8601(DataType::Date),
            ("string", _) => DeclaredType::plain(DataType::String),
            _ => return None,
        })
    }

    fn declare_nested(&mut self, kind: &str, parts: &[Part<'s>]) -> Option<DeclaredType> {
        let own = parts.last()?.schema;
        let is_recursive = self.open.iter().any(|open| std::ptr::eq(*open, own));
        if is_recursive || self.open.len() >= MAX_TYPE_DEPTH || self.visited_parts > MAX_TYPE_FIELDS {
            return None;
        }
        let inner = |name: &str| {
            parts.iter().map(|part| Part { schema: &part.schema[name], ..*part }).find(|part| part.schema.is_object())
        };
        self.open.push(own);
        let mut declare = |part: Part<'s>| self.declare(part).unwrap_or_else(|| DeclaredType::plain(DataType::String));
        let members = properties(parts);
        let declared = match (kind, inner("items"), inner("additionalProperties")) {
            ("array", items, _) => items.map(|items| array_of(declare(items))),
            (_, _, Some(value)) if members.is_empty() => {
                Some(map_of(DeclaredType::plain(DataType::String), declare(value)))
            }
            _ => Some(row_of(members.into_iter().map(|(name, part)| (name.to_owned(), declare(part))).collect())),
        };
        self.open.pop();
        declared
    }
}
