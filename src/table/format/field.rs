//! A column in a schema file, and its type as JSON.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::changelog::{Column, DataType, DeclaredSize};

const NOT_NULL: &str = " NOT NULL";
const NESTED_FIELD_ID_BASE: i32 = i32::MAX / 4;

/// A column. Stored values belong to its id, and not to its name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "FieldJson", try_from = "FieldJson")]
pub struct Field {
    pub id: i32,
    pub name: String,
    pub data_type: DataType,
    /// The type as JSON from the schema file. Unlike `data_type`, it includes lengths, nullability and the ids of
    /// nested fields.
    pub declared: Value,
    /// The JSON members that inlet does not use, such as a description that another writer has added.
    pub other: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct FieldJson {
    id: i32,
    name: String,
    r#type: Value,
    #[serde(flatten)]
    other: Map<String, Value>,
}

impl Field {
    /// Creates a field. The field and its nested fields get ids above `highest_id`, which is advanced.
    pub(super) fn new(column: &Column, highest_id: &mut i32) -> Self {
        *highest_id += 1;
        let (id, declared) = (*highest_id, type_to_json(column, highest_id));
        Self { id, name: column.name.clone(), data_type: column.data_type.clone(), declared, other: Map::new() }
    }

    /// Returns this field with the name and type of `column`. The field's present type must widen to the new type.
    pub(super) fn changed_to(&self, column: &Column) -> Self {
        let size = DeclaredSize::common_size(self.column().size, column.size);
        let is_same = self.data_type == column.data_type && size == self.column().size;
        let declared = match is_same {
            true => self.declared.clone(),
            // A type that has a size contains no ROW, so no ids for nested fields are needed.
            false => type_to_json(&Column { size, ..column.clone() }, &mut 0),
        };
        Self { name: column.name.clone(), data_type: column.data_type.clone(), declared, ..self.clone() }
    }

    /// The field as a column. The column has a size only if the declared type differs from the default for its kind.
    pub(super) fn column(&self) -> Column {
        let column = Column::new(&self.name, self.data_type.clone());
        let declared = type_name(self.declared.get("element").unwrap_or(&self.declared)).trim_end_matches(NOT_NULL);
        Column {
            size: DeclaredSize::from_declared_type(declared).filter(|_| declared != column.element().declared_type()),
            ..column
        }
    }

    pub fn type_node(&self) -> TypeNode<'_> {
        TypeNode::for_field(self.id, &self.declared)
    }

    /// The ids of all nested fields, elements, map keys and map values, at any depth.
    pub fn nested_ids(&self) -> Vec<i32> {
        let (mut ids, mut unvisited) = (Vec::new(), self.type_node().children());
        while let Some(node) = unvisited.pop() {
            ids.push(node.id);
            unvisited.extend(node.children());
        }
        ids
    }

    pub fn is_nullable(&self) -> bool {
        !type_name(&self.declared).ends_with(NOT_NULL)
    }

    pub(super) fn with_nullable(mut self, nullable: bool) -> Self {
        let name =
            format!("{}{}", type_name(&self.declared).trim_end_matches(NOT_NULL), if nullable { "" } else { NOT_NULL });
        *(if self.declared.is_object() { &mut self.declared["type"] } else { &mut self.declared }) = name.into();
        self
    }
}

/// A field, or a nested field, element, map key or map value, with the id that it has in Parquet files.
pub struct TypeNode<'a> {
    pub id: i32,
    declared: &'a Value,
    enclosing_field_id: i32,
    depth: i32,
}

impl<'a> TypeNode<'a> {
    pub fn for_field(id: i32, declared: &'a Value) -> Self {
        Self { id, declared, enclosing_field_id: id, depth: 1 }
    }

    /// Returns the nodes that are nested directly in this one. The id of an element, map key or map value is computed
    /// from the id of the enclosing field and from the nesting depth. The formula and its constants are Paimon's.
    pub fn children(&self) -> Vec<Self> {
        let (inside, offset) =
            (inner_types(self.declared), self.enclosing_field_id.wrapping_mul(1024).wrapping_add(self.depth));
        let is_map = inside.len() == 2;
        let child = |(index, (id, declared)): (usize, (Option<i64>, &'a Value))| match id {
            Some(id) => Self::for_field(id as i32, declared),
            None => {
                let id = NESTED_FIELD_ID_BASE.wrapping_add(if is_map && index == 0 { -offset } else { offset });
                Self { id, declared, enclosing_field_id: self.enclosing_field_id, depth: self.depth + 1 }
            }
        };
        inside.into_iter().enumerate().map(child).collect()
    }
}

impl From<Field> for FieldJson {
    fn from(field: Field) -> Self {
        Self { id: field.id, name: field.name, r#type: field.declared, other: field.other }
    }
}

impl TryFrom<FieldJson> for Field {
    type Error = String;

    fn try_from(FieldJson { id, name, r#type: declared, other }: FieldJson) -> Result<Self, String> {
        let data_type = type_from_json(&declared).map_err(|cause| format!("column {name}: {cause}"))?;
        Ok(Self { id, name, data_type, declared, other })
    }
}

fn type_name(json: &Value) -> &str {
    json.as_str().or(json["type"].as_str()).unwrap_or_default()
}

/// An array's element, a map's key and value, or a row's members with their ids.
pub fn inner_types(declared: &Value) -> Vec<(Option<i64>, &Value)> {
    match declared["fields"].as_array() {
        Some(members) => members.iter().map(|member| (member["id"].as_i64(), &member["type"])).collect(),
        None => ["element", "key", "value"].iter().filter_map(|part| Some((None, declared.get(part)?))).collect(),
    }
}

fn type_to_json(column: &Column, highest_id: &mut i32) -> Value {
    match &column.data_type {
        DataType::Array(_) => json!({"type": "ARRAY", "element": type_to_json(&column.element(), highest_id)}),
        DataType::Map(parts) => {
            let [key, value] = parts.each_ref().map(|part| type_to_json(&Column::new("", part.clone()), highest_id));
            json!({"type": "MAP", "key": key, "value": value})
        }
        DataType::Row(members) => {
            json!({"type": "ROW", "fields": Vec::from_iter(members.iter().map(|member| Field::new(member, highest_id)))})
        }
        _ => column.declared_type().into(),
    }
}

fn type_from_json(json: &Value) -> Result<DataType, String> {
    let member =
        |member: &Value| Ok(Column::new(member["name"].as_str().unwrap_or_default(), type_from_json(&member["type"])?));
    match type_name(json).trim_end_matches(NOT_NULL) {
        "ARRAY" => Ok(DataType::Array(Box::new(type_from_json(&json["element"])?))),
        "MAP" => Ok(DataType::Map(Box::new([type_from_json(&json["key"])?, type_from_json(&json["value"])?]))),
        "ROW" => json["fields"]
            .as_array()
            .into_iter()
            .flatten()
            .map(member)
            .collect::<Result<_, String>>()
            .map(DataType::Row),
        plain => plain.parse(),
    }
}
