//! The message types of a schema, in the form that decoding needs, and the lake types that they get.

use std::collections::HashMap;

use prost_reflect::{DescriptorPool, EnumDescriptor, FieldDescriptor, Kind, MessageDescriptor, Value};

use super::scalars::{EnumNames, Scalar};
use super::well_known::{Nanoseconds, WellKnown};
use crate::changelog::{DataType, Datum};
use crate::sources::formats::record::{Field, FieldType, MAX_TYPE_DEPTH, MAX_TYPE_FIELDS, RecordType};

/// All message types of a schema. They refer to each other by their index, since they may form cycles.
pub struct Layouts(pub Vec<MessageLayout>);

pub struct MessageLayout {
    pub full_name: String,
    pub meaning: Meaning,
    /// The fields, in the order of their numbers.
    pub fields: Vec<FieldLayout>,
}

/// What a message stands for in the lake.
#[derive(Clone, Copy)]
pub enum Meaning {
    /// A row. It is a JSON object instead where no lake type can describe it.
    Record,
    WellKnown(WellKnown),
    /// The value of its only field, as for `google.protobuf.StringValue`.
    Wrapper,
    /// The JSON of the one field that is set, as for `google.protobuf.Struct`, `ListValue` and `Value`.
    Json,
}

pub struct FieldLayout {
    pub name: String,
    pub number: u32,
    pub element: Element,
    pub shape: Shape,
    /// The field's `oneof`, as an index among those of its message.
    pub oneof: Option<i32>,
}

/// The type of a field's value, or of each of its values.
pub enum Element {
    Scalar(Scalar),
    /// Holds an index into [`Layouts`].
    Message(usize),
}

pub enum Shape {
    /// Holds the value that the field has when a message lacks it.
    Single(Datum<'static>),
    Repeated,
    /// Each element is a message of two fields: a key and a value.
    Map,
}

impl Layouts {
    pub fn new(pool: &DescriptorPool, nanoseconds: Nanoseconds) -> Self {
        let enum_names = |described: EnumDescriptor| {
            let values = described.enum_descriptor_proto().value.iter();
            // Of several names for one number, the first one counts.
            let names = values.rev().map(|value| (value.number(), value.name().to_owned()));
            (described.full_name().to_owned(), EnumNames::new(names.collect()))
        };
        let indexes = pool.all_messages().enumerate().map(|(index, message)| (message.full_name().to_owned(), index));
        let types = NamedTypes { messages: indexes.collect(), enums: pool.all_enums().map(enum_names).collect() };
        Self(pool.all_messages().map(|message| types.message_layout(&message, nanoseconds)).collect())
    }

    pub fn index_of(&self, full_name: &str) -> Option<usize> {
        self.0.iter().position(|message| message.full_name == full_name)
    }

    /// The type of a message that is a whole key or value.
    pub fn field_type(&self, message: usize) -> FieldType {
        TypeBuilder { layouts: self, enclosing: Vec::new(), fields: 0 }.element_type(&Element::Message(message), 0)
    }

    /// The lake type of a single value. Returns `None` for a message that becomes a row or JSON.
    pub fn scalar_type(&self, element: &Element) -> Option<DataType> {
        match element {
            Element::Scalar(scalar) => Some(scalar.data_type()),
            Element::Message(index) => match self.0[*index].meaning {
                Meaning::WellKnown(known) => Some(known.data_type()),
                Meaning::Wrapper => self.scalar_type(&self.0[*index].fields.first()?.element),
                Meaning::Record | Meaning::Json => None,
            },
        }
    }

    /// The types of the key and the value, if the field is a map.
    pub fn map_parts(&self, field: &FieldLayout) -> Option<(DataType, &Element)> {
        let (Shape::Map, Element::Message(entry)) = (&field.shape, &field.element) else { return None };
        let [key, value] = &self.0[*entry].fields[..] else { return None };
        Some((self.scalar_type(&key.element)?, &value.element))
    }
}

/// The pool's types by their full names.
struct NamedTypes {
    messages: HashMap<String, usize>,
    enums: HashMap<String, EnumNames>,
}

impl NamedTypes {
    fn message_layout(&self, message: &MessageDescriptor, nanoseconds: Nanoseconds) -> MessageLayout {
        let mut fields = Vec::from_iter(message.fields().map(|field| self.field_layout(&field)));
        fields.sort_by_key(|field| field.number);
        let holds_one_scalar =
            matches!(&fields[..], [FieldLayout { element: Element::Scalar(_), shape: Shape::Single(_), .. }]);
        let meaning = match message.full_name().strip_prefix("google.protobuf.") {
            Some("Struct" | "ListValue" | "Value") => Meaning::Json,
            Some(name) if name.ends_with("Value") && holds_one_scalar => Meaning::Wrapper,
            _ => WellKnown::from_name(message.full_name(), nanoseconds).map_or(Meaning::Record, Meaning::WellKnown),
        };
        MessageLayout { full_name: message.full_name().to_owned(), meaning, fields }
    }

    fn field_layout(&self, field: &FieldDescriptor) -> FieldLayout {
        let (element, declared) = (self.element(&field.kind()), field.field_descriptor_proto());
        // The key and the value of a map's entry are never absent, even in proto2.
        let has_default = !field.supports_presence()
            || field.parent_message().is_map_entry()
            || (declared.default_value.is_some() && declared.oneof_index.is_none());
        let shape = match &element {
            _ if field.kind().as_message().is_some_and(is_valid_map_entry) && field.is_map() => Shape::Map,
            _ if field.is_list() || field.is_map() => Shape::Repeated,
            Element::Scalar(scalar) if has_default => Shape::Single(default_value(field, scalar)),
            // An empty message, which is decoded as any other.
            Element::Message(_) if has_default => Shape::Single(Datum::bytes(Vec::new())),
            _ => Shape::Single(Datum::Null),
        };
        let oneof = declared.oneof_index.filter(|_| !declared.proto3_optional());
        FieldLayout { name: field.name().to_owned(), number: field.number(), element, shape, oneof }
    }

    fn element(&self, kind: &Kind) -> Element {
        Element::Scalar(match kind {
            Kind::Message(message) => return Element::Message(self.messages[message.full_name()]),
            Kind::Enum(described) => Scalar::Enum(self.enums[described.full_name()].clone()),
            Kind::Double => Scalar::Double,
            Kind::Float => Scalar::Float,
            Kind::Int32 => Scalar::Int32,
            Kind::Int64 => Scalar::Int64,
            Kind::Uint32 => Scalar::Uint32,
            Kind::Uint64 => Scalar::Uint64,
            Kind::Sint32 => Scalar::Sint32,
            Kind::Sint64 => Scalar::Sint64,
            Kind::Fixed32 => Scalar::Fixed32,
            Kind::Fixed64 => Scalar::Fixed64,
            Kind::Sfixed32 => Scalar::Sfixed32,
            Kind::Sfixed64 => Scalar::Sfixed64,
            Kind::Bool => Scalar::Bool,
            Kind::String => Scalar::String,
            Kind::Bytes => Scalar::Bytes,
        })
    }
}

/// A schema can mark any message as a map's entry. One that does not look like an entry is read as an ordinary message.
fn is_valid_map_entry(entry: &MessageDescriptor) -> bool {
    let is_single = |field: &FieldDescriptor| !field.is_list() && !field.is_map();
    let [key, value] = [1, 2].map(|number| entry.get_field(number).filter(is_single));
    entry.fields().len() == 2
        && entry.oneofs().next().is_none()
        && value.is_some()
        && key.is_some_and(|key| key.kind().as_message().is_none())
}

fn default_value(field: &FieldDescriptor, scalar: &Scalar) -> Datum<'static> {
    match (field.default_value(), scalar) {
        (Value::Bool(value), _) => Datum::Boolean(value),
        (Value::I32(number), _) => Datum::Integer(number.into()),
        (Value::I64(number), _) => Datum::Integer(number),
        (Value::U32(number), _) => Datum::Integer(number.into()),
        (Value::U64(number), _) => Datum::Decimal(number.into()),
        (Value::F32(number), _) => Datum::float(number),
        (Value::F64(number), _) => Datum::float(number),
        (Value::String(text), _) => Datum::text(text),
        (Value::Bytes(bytes), _) => Datum::bytes(bytes.to_vec()),
        (Value::EnumNumber(number), Scalar::Enum(names)) => {
            names.get(&number).cloned().map_or(Datum::Null, Datum::text)
        }
        _ => Datum::Null,
    }
}

/// Expands a message type into a tree of lake types.
struct TypeBuilder<'a> {
    layouts: &'a Layouts,
    /// The records around the current field.
    enclosing: Vec<usize>,
    /// How many fields the tree has so far.
    fields: usize,
}

impl TypeBuilder<'_> {
    fn element_type(&mut self, element: &Element, depth: usize) -> FieldType {
        match element {
            Element::Message(index) if self.can_be_row(*index, depth) => FieldType::Record(self.record(*index, depth)),
            _ => FieldType::Scalar(self.layouts.scalar_type(element).unwrap_or(DataType::String)),
        }
    }

    /// Parquet cannot store a row without members. A record takes up to two levels, if it has an array or a map.
    fn can_be_row(&self, index: usize, depth: usize) -> bool {
        let message = &self.layouts.0[index];
        matches!(message.meaning, Meaning::Record)
            && !message.fields.is_empty()
            && !self.enclosing.contains(&index)
            && depth + 2 <= MAX_TYPE_DEPTH
            && self.fields < MAX_TYPE_FIELDS
    }

    fn record(&mut self, index: usize, depth: usize) -> RecordType {
        let layouts = self.layouts;
        let message = &layouts.0[index];
        self.fields += message.fields.len();
        self.enclosing.push(index);
        let fields = Vec::from_iter(message.fields.iter().map(|field| {
            let field_type = match (layouts.map_parts(field), &field.shape) {
                (Some((key, value)), _) => FieldType::Map(key, Box::new(self.element_type(value, depth + 2))),
                (None, Shape::Single(_)) => self.element_type(&field.element, depth + 1),
                (None, _) => FieldType::Array(Box::new(self.element_type(&field.element, depth + 2))),
            };
            Field { number: Some(field.number), ..Field::new(&field.name, field_type) }
        }));
        self.enclosing.pop();
        RecordType { name: message.full_name.clone(), fields }
    }
}
