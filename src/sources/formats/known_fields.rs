//! Follows the fields of a table's schemas from one version to the next, by their numbers, aliases and names.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::record::{Field, FieldType, RecordType};
use crate::changelog::{Column, DataType};
use crate::connector::masks::FieldMask;

/// The fields that a table's records, or the records in one of its fields, have had.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KnownFields(Vec<KnownField>);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct KnownField {
    /// The name of the column, or of the member of a ROW, that has the field's values.
    column: String,
    /// The field's name in the newest schema.
    name: String,
    /// The version of the schema that has given it that name.
    version: u64,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    former_names: BTreeSet<String>,
    /// The field's number in each type of record that has it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    numbers: BTreeMap<String, u32>,
    /// For a field with a number, the [`kind_of`] its values.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    kind: String,
    #[serde(default, skip_serializing_if = "KnownFields::is_empty")]
    members: KnownFields,
}

/// Says whether a field of a new schema continues a known one.
type MatchRule<'a> = &'a dyn Fn(&Field, &KnownField) -> bool;

/// The schema whose fields are being followed.
pub struct Following<'a> {
    pub version: u64,
    pub mask: Option<&'a FieldMask>,
    /// Says whether the user's rules hide a field under the second name, and not under the first.
    pub rules_prefer: &'a dyn Fn(&str, &str) -> bool,
}

impl KnownFields {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Learns the fields of a record, and returns the column and the type of each. A ROW's members have the names that
    /// the lake stores. `may_rename` says whether a column may get its field's new name.
    pub fn follow(
        &mut self,
        record: &RecordType,
        following: &Following,
        may_rename: &mut dyn FnMut(&str, &str) -> bool,
    ) -> Vec<Column> {
        let matches = self.match_fields(record, following.version);
        // The known fields come first, because a new field may take the name that one of them gives up.
        for (field, index) in record.fields.iter().zip(&matches) {
            if let Some(index) = *index {
                self.0[index].note_name(field, following.version);
                self.name_column(index, record, following, may_rename);
            }
        }
        let mut columns = Vec::new();
        for (field, index) in record.fields.iter().zip(matches) {
            let index = index.unwrap_or_else(|| {
                let index = self.add(field, following.version);
                self.name_column(index, record, following, may_rename);
                index
            });
            let known = &mut self.0[index];
            if let Some(number) = field.number {
                known.numbers.insert(record.name.clone(), number);
                if known.kind.is_empty() {
                    known.kind = kind_of(&field.field_type).into();
                }
            }
            columns.push(Column::new(&known.column, known.members.follow_type(&field.field_type, following)));
        }
        columns
    }

    /// Gives a field's column the field's newest name. If the rules hide only a former name, the column gets that one,
    /// so the field is hidden whichever of its schemas is read first.
    fn name_column(
        &mut self,
        index: usize,
        record: &RecordType,
        following: &Following,
        may_rename: &mut dyn FnMut(&str, &str) -> bool,
    ) {
        let KnownField { column, name, former_names, .. } = &self.0[index];
        let prefers = following.rules_prefer;
        let has = |name: &str| record.fields.iter().any(|field| field.name == name);
        let is_reused = |former: &str| self.0.iter().any(|known| known.name == former) || (has(former) && has(name));
        let hidden =
            former_names.iter().find(|former| prefers(name, former) && !prefers(former, name) && !is_reused(former));
        let wanted = hidden.unwrap_or(name).clone();
        if *column != wanted && !self.has_column(&wanted) && may_rename(column, &wanted) {
            self.0[index].column = wanted;
        }
    }

    fn follow_type(&mut self, field_type: &FieldType, following: &Following) -> DataType {
        match field_type {
            FieldType::Scalar(data_type) => data_type.clone(),
            FieldType::Array(element) => DataType::Array(Box::new(self.follow_type(element, following))),
            FieldType::Map(key, value) => DataType::Map(Box::new([key.clone(), self.follow_type(value, following)])),
            FieldType::Record(record) => {
                // A member keeps its first name, and with it the values of earlier rows. If a mask hides only the new
                // name, the field has to become a new member.
                let mut is_hidden = |old: &str, new: &str| {
                    following
                        .mask
                        .map_or_else(|| (following.rules_prefer)(old, new), |mask| mask.prefers_name(old, new))
                };
                DataType::Row(self.follow(record, following, &mut is_hidden))
            }
        }
    }

    /// Returns the column of a field that has or has had this name.
    pub fn column_of(&self, name: &str) -> Option<&str> {
        let current = self.0.iter().find(|known| known.name == name);
        current.or_else(|| self.0.iter().find(|known| known.former_names.contains(name))).map(|known| &*known.column)
    }

    /// Whether the field of this column has had another name.
    pub fn was_renamed(&self, column: &str) -> bool {
        self.0.iter().any(|known| known.column == column && !known.former_names.is_empty())
    }

    fn has_column(&self, name: &str) -> bool {
        self.0.iter().any(|known| known.column == name)
    }

    fn add(&mut self, field: &Field, version: u64) -> usize {
        let (name, mut column) = (field.name.clone(), field.name.clone());
        while self.has_column(&column) {
            column.push('_');
        }
        let former_names = field.aliases.iter().cloned().collect();
        self.0.push(KnownField { column, name, version, former_names, ..KnownField::default() });
        self.0.len() - 1
    }

    /// Returns the index of the known field that each field continues. No known field is continued twice.
    fn match_fields(&self, record: &RecordType, version: u64) -> Vec<Option<usize>> {
        let names = BTreeSet::from_iter(self.0.iter().map(|known| &known.name));
        let new_names = BTreeSet::from_iter(record.fields.iter().map(|field| &field.name));
        let has_number = |field: &Field, known: &KnownField| {
            field.number.is_some() && known.numbers.get(&record.name).copied() == field.number
        };
        let was_named = |field: &Field, known: &KnownField| known.former_names.contains(&field.name);
        let is_renamed = |field: &Field, known: &KnownField| {
            // A number that now stands for another kind of value has been used again, for another field.
            let is_same = field.aliases.contains(&known.name)
                || (has_number(field, known) && known.kind == kind_of(&field.field_type));
            is_same && !names.contains(&field.name)
        };
        let rules: [MatchRule<'_>; 5] = [
            &|field, known| has_number(field, known) && (known.name == field.name || was_named(field, known)),
            &|field, known| version < known.version && was_named(field, known) && !new_names.contains(&known.name),
            &is_renamed,
            &|field, known| known.name == field.name,
            &was_named,
        ];
        let (mut matches, mut is_taken) = (vec![None; record.fields.len()], vec![false; self.0.len()]);
        for rule in rules {
            for (field, found) in record.fields.iter().zip(&mut matches).filter(|(_, found)| found.is_none()) {
                *found = (0..self.0.len()).find(|index| !is_taken[*index] && rule(field, &self.0[*index]));
                if let Some(index) = *found {
                    is_taken[index] = true;
                }
            }
        }
        matches
    }
}

impl KnownField {
    /// A message of an older schema does not undo a rename.
    fn note_name(&mut self, field: &Field, version: u64) {
        let is_newer = version > self.version || (version == self.version && !self.former_names.contains(&field.name));
        if field.name != self.name {
            let former =
                if is_newer { std::mem::replace(&mut self.name, field.name.clone()) } else { field.name.clone() };
            self.former_names.insert(former);
            self.version = self.version.max(version);
        }
        self.former_names.extend(field.aliases.iter().cloned());
        self.former_names.remove(&self.name);
    }
}

/// Names the types between which a field can change, and still be read with its old schema.
fn kind_of(field_type: &FieldType) -> &'static str {
    match field_type {
        FieldType::Scalar(DataType::String | DataType::Bytes) => "text",
        FieldType::Scalar(DataType::Float | DataType::Double) => "float",
        FieldType::Scalar(data_type) if data_type.has_date() => "time",
        FieldType::Scalar(_) => "integer",
        FieldType::Array(_) => "array",
        FieldType::Map(..) => "map",
        FieldType::Record(_) => "record",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Follows schemas such as `2: b=1 c<a`, which has the version 2, a field with the number 1, and a field with an
    /// alias. Returns the columns of the last schema's fields. The rules hide the name `ssn`.
    fn columns(schemas: &[&str], may_rename: bool) -> String {
        let (mut known, mut last) = (KnownFields::default(), Vec::new());
        for schema in schemas {
            let (version, fields) = schema.split_once(": ").unwrap();
            let field = |text: &str| Field {
                number: text.split_once('=').map(|(_, number)| number.parse().unwrap()),
                aliases: text.split('<').skip(1).map(String::from).collect(),
                ..Field::new(text.split(['=', '<']).next().unwrap(), FieldType::Scalar(DataType::Int))
            };
            let record = RecordType { name: "r".into(), fields: fields.split(' ').map(field).collect() };
            let following =
                Following { version: version.parse().unwrap(), mask: None, rules_prefer: &|_, new| new == "ssn" };
            last = known.follow(&record, &following, &mut |_, _| may_rename);
        }
        Vec::from_iter(last.into_iter().map(|column| column.name)).join(" ")
    }

    #[test]
    fn a_field_is_followed_through_renames_in_any_order() {
        for (schemas, renamed, kept) in [
            (&["1: a", "2: b<a"][..], "b", "a"),
            (&["1: a", "2: b<a", "1: a"], "b", "a"),
            (&["2: b<a", "1: a"], "b", "b"),
            (&["1: a", "2: b<a a"], "b a", "a a_"),
            (&["1: a", "2: b<a a", "1: a"], "b", "a"),
            (&["1: a", "2: b<a a", "1: a", "2: b<a a"], "b a", "a a_"),
            (&["1: a=1", "2: b=1", "1: a=1"], "b", "a"),
            (&["2: b=1", "1: a=1"], "b", "b"),
            (&["0: a=1", "0: b=1", "0: a=1"], "b", "a"),
            (&["1: a=1", "2: b=1 a=2"], "b a", "a a_"),
            (&["1: a=1 b=2", "2: b=1"], "b", "b"),
            (&["1: a", "2: b"], "b", "b"),
            (&["1: ssn", "2: b<ssn"], "ssn", "ssn"),
            (&["2: b<ssn"], "ssn", "b"),
            (&["2: b=1", "1: ssn=1", "2: b=1"], "ssn", "b"),
            (&["1: ssn", "2: b<ssn ssn", "1: ssn", "2: b<ssn ssn"], "b ssn", "ssn ssn_"),
        ] {
            assert_eq!([columns(schemas, true), columns(schemas, false)], [renamed, kept], "{schemas:?}");
        }
    }
}
