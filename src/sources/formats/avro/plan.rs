//! Decides once for each schema which lake types its values get, and then decodes messages into those values.

use super::cursor::Cursor;
use super::json::JsonWriter;
use super::scalar::Scalar;
use super::types::{Type, Types};
use crate::changelog::{DataType, Datum};
use crate::error::Result;
use crate::sources::formats::record::{
    Field, FieldType, MAX_TYPE_DEPTH, MAX_TYPE_FIELDS, RecordType, ValueBudget, normalize_map,
};

/// How to decode one value. Unlike a [`Type`], it has no cycles and a limited depth.
pub enum Plan {
    Scalar(Scalar),
    Array(Box<Plan>),
    Map(Box<Plan>),
    Record(Vec<Plan>),
    /// A union, with a plan for each branch.
    Union(Vec<Plan>),
    /// A branch of a union that becomes a record of `width` members, of which all but this one are NULL.
    Member {
        index: usize,
        width: usize,
        plan: Box<Plan>,
    },
    /// A value that becomes JSON text. `depth` is the number of levels above it.
    Json {
        value_type: Type,
        depth: usize,
    },
}

struct Planner<'t> {
    types: &'t Types,
    /// The records that enclose the current type.
    open_records: Vec<usize>,
    planned_types: usize,
}

impl Plan {
    pub fn new(types: &Types) -> (Self, FieldType) {
        Planner { types, open_records: Vec::new(), planned_types: 0 }.plan(&types.root, 0)
    }

    /// Reads scalars and optional scalars, which most fields are, without a call.
    #[inline(always)]
    pub fn read<'a>(&'a self, cursor: &mut Cursor<'a>, types: &Types, budget: &mut ValueBudget) -> Result<Datum<'a>> {
        let plan = if let Self::Union(branches) = self { cursor.choose(branches)? } else { self };
        match plan {
            Self::Scalar(scalar) => scalar.read(cursor, budget),
            nested => nested.read_nested(cursor, types, budget),
        }
    }

    fn read_nested<'a>(
        &'a self,
        cursor: &mut Cursor<'a>,
        types: &Types,
        budget: &mut ValueBudget,
    ) -> Result<Datum<'a>> {
        let mut values = Vec::new();
        match self {
            Self::Record(fields) => {
                budget.count_values(fields.len())?;
                values.reserve_exact(fields.len());
                for field in fields {
                    values.push(field.read(cursor, types, budget)?);
                }
            }
            Self::Array(element) => {
                while let count @ 1.. = cursor.block()? {
                    budget.count_values(count)?;
                    for _ in 0..count {
                        values.push(element.read(cursor, types, budget)?);
                    }
                }
            }
            Self::Map(value) => {
                while let count @ 1.. = cursor.block()? {
                    budget.count_values(count.saturating_mul(3))?;
                    for _ in 0..count {
                        let key = Datum::text(cursor.string()?);
                        values.push(Datum::List(vec![key, value.read(cursor, types, budget)?]));
                    }
                }
                normalize_map(&mut values);
            }
            Self::Member { index, width, plan } => {
                budget.count_values(*width)?;
                values.resize(*width, Datum::Null);
                values[*index] = plan.read(cursor, types, budget)?;
            }
            Self::Json { value_type, depth } => {
                let mut writer = JsonWriter { types, ignores_logical_types: false, budget, json: String::new() };
                writer.write(value_type, cursor, *depth)?;
                return Ok(Datum::text(writer.json));
            }
            Self::Scalar(scalar) => return scalar.read(cursor, budget),
            Self::Union(branches) => return cursor.choose(branches)?.read_nested(cursor, types, budget),
        }
        Ok(Datum::List(values))
    }
}

impl Planner<'_> {
    fn plan(&mut self, avro: &Type, depth: usize) -> (Plan, FieldType) {
        self.planned_types += 1;
        let is_too_large = depth >= MAX_TYPE_DEPTH || self.planned_types > MAX_TYPE_FIELDS;
        match avro {
            Type::Scalar(scalar) => (Plan::Scalar(scalar.clone()), FieldType::Scalar(scalar.data_type())),
            Type::Union(branches) => self.plan_union(branches, depth),
            Type::Array(element) if !is_too_large => {
                let (plan, element) = self.plan(element, depth + 1);
                (Plan::Array(Box::new(plan)), FieldType::Array(Box::new(element)))
            }
            Type::Map(value) if !is_too_large => {
                let (plan, value) = self.plan(value, depth + 1);
                (Plan::Map(Box::new(plan)), FieldType::Map(DataType::String, Box::new(value)))
            }
            Type::Record(index) if !is_too_large && !self.open_records.contains(index) => {
                let (types, mut plans, mut fields) = (self.types, Vec::new(), Vec::new());
                let record = &types.records[*index];
                self.open_records.push(*index);
                for field in &record.fields {
                    let (plan, field_type) = self.plan(&field.field_type, depth + 1);
                    plans.push(plan);
                    fields.push(Field { aliases: field.aliases.clone(), ..Field::new(&field.name, field_type) });
                }
                self.open_records.pop();
                (Plan::Record(plans), FieldType::Record(RecordType { name: record.name.clone(), fields }))
            }
            _ => (Plan::Json { value_type: avro.clone(), depth }, FieldType::Scalar(DataType::String)),
        }
    }

    /// A union has the type of one branch if that type holds the values of all. Any other union is a record with a member
    /// for each branch.
    fn plan_union(&mut self, branches: &[(String, Type)], depth: usize) -> (Plan, FieldType) {
        let is_null = |branch: &Type| matches!(branch, Type::Scalar(Scalar::Null));
        let width = branches.iter().filter(|(_, branch)| !is_null(branch)).count();
        let mut union_type = common_scalar_type(branches).map(FieldType::Scalar);
        let (has_members, mut plans, mut members) =
            (width > 1 && union_type.is_none(), Vec::new(), Vec::<Field>::new());
        for (name, branch) in branches {
            let (plan, branch_type) = self.plan(branch, depth + usize::from(has_members));
            if is_null(branch) {
                plans.push(plan);
            } else if has_members {
                // Types of different namespaces can have the same name.
                let mut name = name.clone();
                while members.iter().any(|member| member.name == name) {
                    name.push('_');
                }
                plans.push(Plan::Member { index: members.len(), width, plan: Box::new(plan) });
                members.push(Field::new(name, branch_type));
            } else {
                plans.push(plan);
                union_type = union_type.or(Some(branch_type));
            }
        }
        let record = FieldType::Record(RecordType { name: String::new(), fields: members });
        (Plan::Union(plans), union_type.unwrap_or(record))
    }
}

/// Returns the type that holds the values of all branches as they are, as BIGINT does for `int` and `long`.
fn common_scalar_type(branches: &[(String, Type)]) -> Option<DataType> {
    let mut common: Option<DataType> = None;
    for (_, branch) in branches {
        let Type::Scalar(scalar) = branch else { return None };
        match (&common, scalar.data_type()) {
            _ if matches!(scalar, Scalar::Null) => {}
            (Some(wider), new) if new.widens_to(wider) => {}
            (Some(old), new) if !old.widens_to(&new) => return None,
            (_, new) => common = Some(new),
        }
    }
    common.or(Some(DataType::String))
}
