//! Thrift's values, as far as the metastore's calls need them. A struct is a map from field ids to values, so that no
//! code has to be generated from the metastore's interface.

use std::collections::BTreeMap;

use thrift::protocol::{
    TFieldIdentifier, TInputProtocol, TListIdentifier, TMapIdentifier, TOutputProtocol, TStructIdentifier, TType,
};

/// The metastore's replies are not nested this deeply. Deeper values are skipped.
const MAX_DEPTH: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Bool(bool),
    I16(i16),
    I32(i32),
    Text(String),
    Struct(Struct),
    /// The type of the items, and the items.
    List(TType, Vec<Value>),
    TextMap(BTreeMap<String, String>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Struct(pub BTreeMap<i16, Value>);

impl Value {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text(text.into())
    }

    pub fn texts(texts: &[String]) -> Self {
        Self::List(TType::String, texts.iter().map(Self::text).collect())
    }

    pub fn structs(items: impl IntoIterator<Item = Struct>) -> Self {
        Self::List(TType::Struct, items.into_iter().map(Self::Struct).collect())
    }

    fn wire_type(&self) -> TType {
        match self {
            Self::Bool(_) => TType::Bool,
            Self::I16(_) => TType::I16,
            Self::I32(_) => TType::I32,
            Self::Text(_) => TType::String,
            Self::Struct(_) => TType::Struct,
            Self::List(..) => TType::List,
            Self::TextMap(_) => TType::Map,
        }
    }

    fn write(&self, output: &mut dyn TOutputProtocol) -> thrift::Result<()> {
        match self {
            Self::Bool(value) => output.write_bool(*value),
            Self::I16(value) => output.write_i16(*value),
            Self::I32(value) => output.write_i32(*value),
            Self::Text(text) => output.write_string(text),
            Self::Struct(fields) => fields.write(output),
            Self::List(item_type, items) => {
                output.write_list_begin(&TListIdentifier::new(*item_type, items.len() as i32))?;
                items.iter().try_for_each(|item| item.write(output))?;
                output.write_list_end()
            }
            Self::TextMap(entries) => {
                output.write_map_begin(&TMapIdentifier::new(TType::String, TType::String, entries.len() as i32))?;
                entries.iter().flat_map(|(key, value)| [key, value]).try_for_each(|text| output.write_string(text))?;
                output.write_map_end()
            }
        }
    }

    /// Returns `None` after skipping a value that this type cannot hold.
    fn read(input: &mut dyn TInputProtocol, wire_type: TType, depth: usize) -> thrift::Result<Option<Self>> {
        Ok(Some(match wire_type {
            TType::Bool => Self::Bool(input.read_bool()?),
            TType::I16 => Self::I16(input.read_i16()?),
            TType::I32 => Self::I32(input.read_i32()?),
            TType::String => Self::text(String::from_utf8_lossy(&input.read_bytes()?)),
            TType::Struct if depth < MAX_DEPTH => Self::Struct(Struct::read(input, depth + 1)?),
            TType::List if depth < MAX_DEPTH => {
                let (list, mut items) = (input.read_list_begin()?, Vec::new());
                for _ in 0..list.size {
                    items.extend(Self::read(input, list.element_type, depth + 1)?);
                }
                input.read_list_end()?;
                Self::List(list.element_type, items)
            }
            TType::Map if depth < MAX_DEPTH => {
                let (map, mut entries) = (input.read_map_begin()?, BTreeMap::new());
                for _ in 0..map.size {
                    let key = Self::read(input, map.key_type.unwrap_or(TType::Stop), depth + 1)?;
                    let value = Self::read(input, map.value_type.unwrap_or(TType::Stop), depth + 1)?;
                    if let (Some(Self::Text(key)), Some(Self::Text(value))) = (key, value) {
                        entries.insert(key, value);
                    }
                }
                input.read_map_end()?;
                Self::TextMap(entries)
            }
            _ => return input.skip(wire_type).map(|()| None),
        }))
    }
}

impl Struct {
    pub fn new(fields: impl IntoIterator<Item = (i16, Value)>) -> Self {
        Self(fields.into_iter().collect())
    }

    pub fn text(&self, id: i16) -> Option<&str> {
        if let Some(Value::Text(text)) = self.0.get(&id) { Some(text) } else { None }
    }

    pub fn number(&self, id: i16) -> Option<i32> {
        if let Some(Value::I32(number)) = self.0.get(&id) { Some(*number) } else { None }
    }

    pub fn child(&self, id: i16) -> Option<&Self> {
        if let Some(Value::Struct(child)) = self.0.get(&id) { Some(child) } else { None }
    }

    pub fn text_map(&self, id: i16) -> Option<&BTreeMap<String, String>> {
        if let Some(Value::TextMap(entries)) = self.0.get(&id) { Some(entries) } else { None }
    }

    pub fn list(&self, id: i16) -> &[Value] {
        if let Some(Value::List(_, items)) = self.0.get(&id) { items } else { &[] }
    }

    pub fn write(&self, output: &mut dyn TOutputProtocol) -> thrift::Result<()> {
        // The binary protocol sends no names.
        output.write_struct_begin(&TStructIdentifier::new(""))?;
        for (id, value) in &self.0 {
            output.write_field_begin(&TFieldIdentifier { name: None, field_type: value.wire_type(), id: Some(*id) })?;
            value.write(output)?;
            output.write_field_end()?;
        }
        output.write_field_stop()?;
        output.write_struct_end()
    }

    pub fn read(input: &mut dyn TInputProtocol, depth: usize) -> thrift::Result<Self> {
        let mut fields = BTreeMap::new();
        input.read_struct_begin()?;
        loop {
            let field = input.read_field_begin()?;
            if field.field_type == TType::Stop {
                return input.read_struct_end().map(|()| Self(fields));
            }
            fields.extend(field.id.zip(Value::read(input, field.field_type, depth)?));
            input.read_field_end()?;
        }
    }
}

#[cfg(test)]
mod tests {
    use thrift::protocol::{TBinaryInputProtocol, TBinaryOutputProtocol};

    use super::*;

    #[test]
    fn a_struct_round_trips_and_any_part_of_it_is_an_error() {
        let column = Struct::new([(1, Value::text("é")), (2, Value::Bool(true)), (3, Value::I16(-1))]);
        let parameters = Value::TextMap([("a".to_owned(), "b".to_owned())].into());
        let table = Struct::new([(4, Value::I32(7)), (8, Value::structs([column])), (9, parameters)]);
        let mut bytes = Vec::new();
        table.write(&mut TBinaryOutputProtocol::new(&mut bytes, true)).unwrap();
        let read = |length: usize| Struct::read(&mut TBinaryInputProtocol::new(&bytes[..length], true), 0).ok();
        assert_eq!(read(bytes.len()), Some(table));
        assert!((0..bytes.len()).all(|length| read(length).is_none()));
    }
}
