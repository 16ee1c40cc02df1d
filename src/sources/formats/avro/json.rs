//! Writes an Avro value as JSON while it reads the value. A union is written as its branch's value alone.

use super::cursor::Cursor;
use super::scalar::Scalar;
use super::types::{Type, Types};
use crate::changelog::{write_json, write_json_string};
use crate::error::Result;
use crate::sources::formats::record::{ValueBudget, check_depth};

pub struct JsonWriter<'w> {
    pub types: &'w Types,
    /// Whether a value of a logical type is written as its underlying type, such as a date as a number of days.
    pub ignores_logical_types: bool,
    pub budget: &'w mut ValueBudget,
    pub json: String,
}

impl JsonWriter<'_> {
    pub fn write(&mut self, avro: &Type, cursor: &mut Cursor<'_>, depth: usize) -> Result<()> {
        check_depth(depth)?;
        match avro {
            Type::Scalar(scalar) => self.write_scalar(scalar, cursor)?,
            Type::Union(branches) => self.write(&cursor.choose(branches)?.1, cursor, depth)?,
            Type::Array(element) => {
                self.json.push('[');
                while let count @ 1.. = cursor.block()? {
                    self.budget.count_values(count)?;
                    for _ in 0..count {
                        self.write(element, cursor, depth + 1)?;
                        self.json.push(',');
                    }
                }
                self.close(']');
            }
            Type::Map(value) => self.write_map(value, cursor, depth)?,
            Type::Record(index) => {
                let types = self.types;
                self.json.push('{');
                for field in &types.records[*index].fields {
                    self.budget.count_bytes(field.name.len() + r#""":null,"#.len())?;
                    self.write_member(&field.name, &field.field_type, cursor, depth)?;
                }
                self.close('}');
            }
        }
        Ok(())
    }

    /// This is not inlined, because its stack frame is large, and [`Self::write`] recurses.
    #[inline(never)]
    fn write_scalar(&mut self, scalar: &Scalar, cursor: &mut Cursor<'_>) -> Result<()> {
        let underlying = scalar.underlying().filter(|_| self.ignores_logical_types);
        let scalar = underlying.as_ref().unwrap_or(scalar);
        write_json(&mut self.json, &scalar.read(cursor, self.budget)?, &scalar.data_type());
        Ok(())
    }

    /// Sorts the entries by their keys, so that equal maps have equal text. A table without a key finds a row by its
    /// values.
    fn write_map(&mut self, value: &Type, cursor: &mut Cursor<'_>, depth: usize) -> Result<()> {
        let (start, mut entries) = (self.json.len(), std::collections::BTreeMap::new());
        while let count @ 1.. = cursor.block()? {
            self.budget.count_values(count)?;
            for _ in 0..count {
                let key = cursor.string()?;
                self.write_member(key, value, cursor, depth)?;
                entries.insert(key, self.json.split_off(start));
            }
        }
        self.json.push('{');
        self.json.extend(entries.into_values());
        self.close('}');
        Ok(())
    }

    fn write_member(&mut self, name: &str, avro: &Type, cursor: &mut Cursor<'_>, depth: usize) -> Result<()> {
        write_json_string(&mut self.json, name);
        self.json.push(':');
        self.write(avro, cursor, depth + 1)?;
        self.json.push(',');
        Ok(())
    }

    /// Replaces the comma after the last item, if there is one, by the closing bracket.
    fn close(&mut self, bracket: char) {
        if self.json.ends_with(',') {
            self.json.pop();
        }
        self.json.push(bracket);
    }
}
