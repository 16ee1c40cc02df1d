//! Aggregate functions, with Paimon's meanings. A result that its column cannot hold is an error, and never NULL.

use super::arithmetic::{self, Operation, common_divisor};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::table::format::Field;
use crate::table::format::partition_path::is_blank;
use crate::table::options::ColumnOptions;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AggregateFunction {
    Sum,
    Product,
    Min,
    Max,
    FirstValue,
    FirstNonNullValue,
    LastValue,
    LastNonNullValue,
    ListAgg,
    BoolAnd,
    BoolOr,
    Collect,
    MergeMap,
}

impl AggregateFunction {
    pub const NAMES: &[(&str, Self)] = &[
        ("sum", Self::Sum),
        ("product", Self::Product),
        ("min", Self::Min),
        ("max", Self::Max),
        ("first_value", Self::FirstValue),
        ("first_non_null_value", Self::FirstNonNullValue),
        ("first_not_null_value", Self::FirstNonNullValue),
        ("last_value", Self::LastValue),
        ("last_non_null_value", Self::LastNonNullValue),
        ("listagg", Self::ListAgg),
        ("bool_and", Self::BoolAnd),
        ("bool_or", Self::BoolOr),
        ("collect", Self::Collect),
        ("merge_map", Self::MergeMap),
    ];

    fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(_, function)| *function == self).map_or("", |(name, _)| name)
    }

    pub fn supports_type(self, data_type: &DataType) -> bool {
        match self {
            Self::Sum | Self::Product => data_type.is_number(),
            Self::Min | Self::Max => !data_type.is_nested(),
            Self::ListAgg => *data_type == DataType::String,
            Self::BoolAnd | Self::BoolOr => *data_type == DataType::Boolean,
            Self::Collect => matches!(data_type, DataType::Array(_)),
            Self::MergeMap => matches!(data_type, DataType::Map(_)),
            Self::FirstValue | Self::FirstNonNullValue | Self::LastValue | Self::LastNonNullValue => true,
        }
    }
}

pub struct Aggregate {
    function: AggregateFunction,
    column: String,
    data_type: DataType,
    options: ColumnOptions,
}

/// One column of a row that is being merged.
#[derive(Clone)]
pub struct Accumulator<'a> {
    pub value: Datum<'a>,
    /// The retracted value that could not be applied yet, because it belongs to an older version outside this merge.
    pub residual: Datum<'a>,
    pub has_first: bool,
}

impl Accumulator<'_> {
    pub const EMPTY: Self = Self { value: Datum::Null, residual: Datum::Null, has_first: false };
}

impl Aggregate {
    pub fn new(function: AggregateFunction, field: &Field, options: ColumnOptions) -> Result<Self, String> {
        match function.supports_type(&field.data_type) {
            true => Ok(Self { function, column: field.name.clone(), data_type: field.data_type.clone(), options }),
            false => Err(format!("{} does not support the {} column {}", function.name(), field.data_type, field.name)),
        }
    }

    /// The function and its `ignore-retract` setting, which decide how stored versions are read.
    pub fn function_and_ignore_retract(&self) -> (AggregateFunction, bool) {
        (self.function, self.options.ignores_retractions)
    }

    pub fn ignores_retractions(&self) -> bool {
        self.options.ignores_retractions
    }

    pub fn accumulates(&self) -> bool {
        !matches!(self.function, AggregateFunction::LastValue | AggregateFunction::LastNonNullValue)
    }

    /// Adds a value to the aggregate. `is_older` says that the input ranks below the versions that were added before.
    pub fn add<'a>(&self, into: &mut Accumulator<'a>, input: Datum<'a>, is_older: bool) -> Result<()> {
        use AggregateFunction::*;
        let current = std::mem::replace(&mut into.value, Datum::Null);
        let (old, new) = if is_older && self.function != Collect { (input, current) } else { (current, input) };
        into.value = match (self.function, old, new) {
            (FirstValue | FirstNonNullValue, old, _) if into.has_first => old,
            (FirstValue | FirstNonNullValue, _, new) => {
                into.has_first = self.function == FirstValue || !new.is_null();
                new
            }
            (LastValue, _, new) => new,
            (ListAgg, old, new) => self.join_text(old, new),
            (Collect, Datum::List(items), Datum::Null) | (Collect, Datum::Null, Datum::List(items)) => {
                self.collect_items(Vec::new(), items)
            }
            (_, old, Datum::Null) => old,
            (LastNonNullValue, _, new) => {
                into.residual = Datum::Null;
                new
            }
            (_, Datum::Null, new) => new,
            (Sum, old, new) => self.compute(&old, Operation::Add, &new)?,
            (Product, old, new) => self.compute(&old, Operation::Multiply, &new)?,
            (Min | BoolAnd, old, new) => {
                if new < old {
                    new
                } else {
                    old
                }
            }
            (Max | BoolOr, old, new) => {
                if new > old {
                    new
                } else {
                    old
                }
            }
            (Collect, Datum::List(old), Datum::List(new)) => self.collect_items(old, new),
            (MergeMap, Datum::List(mut entries), Datum::List(new)) => {
                for entry in new {
                    match entries.iter_mut().find(|old| same_key(old, &entry)) {
                        Some(old) => *old = entry,
                        None => entries.push(entry),
                    }
                }
                Datum::List(entries)
            }
            (Collect | MergeMap, _, new) => new,
        };
        Ok(())
    }

    /// Retracts a value from the aggregate. `includes_oldest` says that the merge includes the oldest version of the
    /// key.
    pub fn retract<'a>(&self, from: &mut Accumulator<'a>, input: Datum<'a>, includes_oldest: bool) -> Result<()> {
        self.check_retraction(&input).map_err(|[cause, help]| Error::data(cause).help(help))?;
        match self.function {
            _ if self.options.ignores_retractions => {}
            AggregateFunction::LastValue => from.value = Datum::Null,
            _ if input.is_null() => {}
            AggregateFunction::LastNonNullValue => (from.value, from.residual) = (Datum::Null, input),
            AggregateFunction::Sum => from.value = self.compute(&from.value, Operation::Subtract, &input)?,
            AggregateFunction::Product => self.retract_factor(from, input, includes_oldest)?,
            _ => self.retract_items(from, input.items()),
        }
        Ok(())
    }

    /// Retracts a factor from a product. Any part of the factor that came from an older version outside this merge
    /// becomes a residual, so that no division leaves a remainder.
    fn retract_factor<'a>(&self, from: &mut Accumulator<'a>, factor: Datum<'a>, includes_oldest: bool) -> Result<()> {
        let shared = match (&from.value, &factor) {
            (Datum::Null, _) => None,
            (Datum::Integer(current), Datum::Integer(factor)) if !includes_oldest => {
                Some(Datum::Integer(common_divisor(*current, *factor)))
            }
            (current, _) => {
                let round_trip =
                    self.compute(&self.compute(current, Operation::Divide, &factor)?, Operation::Multiply, &factor);
                (includes_oldest || round_trip.is_ok_and(|round_trip| round_trip == *current)).then(|| factor.clone())
            }
        };
        let mut rest = factor;
        if let Some(shared) = shared {
            from.value = self.compute(&from.value, Operation::Divide, &shared)?;
            if shared == rest {
                return Ok(());
            }
            rest = self.compute(&rest, Operation::Divide, &shared)?;
        }
        from.residual =
            if from.residual.is_null() { rest } else { self.compute(&from.residual, Operation::Multiply, &rest)? };
        Ok(())
    }

    /// Retracts items from an array or a map.
    fn retract_items<'a>(&self, from: &mut Accumulator<'a>, items: &[Datum<'a>]) {
        let is_map = self.function == AggregateFunction::MergeMap;
        for item in items {
            let same = |other: &Datum| if is_map { same_key(other, item) } else { other == item };
            let found = from.value.items().iter().position(same);
            if let (Some(index), Datum::List(current)) = (found, &mut from.value) {
                current.remove(index);
            }
            // In a set or a map, an older version may hold the same item too.
            let is_residual =
                if is_map || self.options.distinct { !from.residual.items().iter().any(same) } else { found.is_none() };
            match &mut from.residual {
                _ if !is_residual => {}
                Datum::List(residual) => residual.push(item.clone()),
                nothing => *nothing = Datum::List(vec![item.clone()]),
            }
        }
    }

    pub fn check_retraction(&self, input: &Datum) -> Result<(), [String; 2]> {
        use AggregateFunction::*;
        let is_zero = matches!(input, Datum::Integer(0) | Datum::Decimal(0))
            || matches!(input, Datum::Float(number) if number.0 == 0.0);
        let what = match self.function {
            _ if self.options.ignores_retractions => return Ok(()),
            Product if is_zero => "a zero",
            Sum | Product | LastValue | LastNonNullValue | Collect | MergeMap => return Ok(()),
            Min | Max | FirstValue | FirstNonNullValue | ListAgg | BoolAnd | BoolOr => "a value",
        };
        let (function, column) = (self.function.name(), &self.column);
        Err([
            format!("{function} cannot retract {what} of {column}, which an update or a delete requires"),
            format!("set fields.{column}.ignore-retract=true"),
        ])
    }

    fn collect_items<'a>(&self, mut items: Vec<Datum<'a>>, more: Vec<Datum<'a>>) -> Datum<'a> {
        for item in more {
            if !self.options.distinct || !items.contains(&item) {
                items.push(item);
            }
        }
        Datum::List(items)
    }

    fn join_text<'a>(&self, old: Datum<'a>, new: Datum<'a>) -> Datum<'a> {
        let delimiter = self.options.delimiter.as_deref().unwrap_or(",");
        let is_non_blank = |value: &Datum| matches!(value, Datum::Text(text) if !is_blank(text));
        match (is_non_blank(&old), is_non_blank(&new), old, new) {
            (true, true, Datum::Text(mut list), Datum::Text(more)) => {
                let distinct = self.options.distinct;
                for item in more.splitn(if distinct { usize::MAX } else { 1 }, delimiter) {
                    if !distinct || (!is_blank(item) && list.split(delimiter).all(|known| known != item)) {
                        list.to_mut().extend([delimiter, item]);
                    }
                }
                Datum::Text(list)
            }
            (_, true, _, new) => new,
            (_, false, old, _) => old,
        }
    }

    fn compute(&self, left: &Datum, operation: Operation, right: &Datum) -> Result<Datum<'static>> {
        arithmetic::compute(&self.data_type, left, operation, right).ok_or_else(|| {
            Error::data(format!(
                "the {} of {} does not fit its type, {}",
                self.function.name(),
                self.column,
                self.data_type
            ))
            .help(format!("give the column a wider type with the option inlet.type.{}", self.column))
        })
    }
}

fn same_key(entry: &Datum, other: &Datum) -> bool {
    entry.items().first() == other.items().first()
}
