//! A `sum` that is exact or fails. DataFusion's own wraps around on overflow.
//!
//! DataFusion still does the adding, but in a type that is too wide to overflow. Only the total is converted back.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType, Decimal128Type, Field, FieldRef};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::functions_aggregate::sum::Sum;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{Accumulator, AggregateUDFImpl, EmitTo, GroupsAccumulator, ReversedUDAF, Signature};

use super::to_datafusion_error;
use crate::error::Error;

#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct ExactSum(Sum);

/// The type of a sum's result, and the type in which it is added up.
#[derive(Clone, Debug)]
struct SumTypes {
    result: DataType,
    wide: DataType,
}

impl SumTypes {
    fn new(result: &DataType) -> Self {
        let wide = match result {
            DataType::Int64 | DataType::UInt64 => DataType::Decimal128(DECIMAL128_MAX_PRECISION, 0),
            // Only a decimal result with the maximum precision needs widening. Any other has ten more digits than its
            // input, and cannot overflow 128 bits in practice.
            DataType::Decimal128(DECIMAL128_MAX_PRECISION, scale) => {
                DataType::Decimal256(DECIMAL256_MAX_PRECISION, *scale)
            }
            other => other.clone(),
        };
        Self { result: result.clone(), wide }
    }

    fn wide_field(&self) -> FieldRef {
        Arc::new(Field::new("sum", self.wide.clone(), true))
    }

    fn widen(&self, values: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
        if self.wide == self.result {
            return Ok(values.to_vec());
        }
        Ok(values.iter().map(|array| cast(array, &self.wide)).collect::<Result<_, _>>()?)
    }

    fn narrow(&self, totals: &ArrayRef) -> Result<ArrayRef> {
        cast_with_options(totals, &self.result, &CastOptions { safe: false, ..CastOptions::default() }).map_err(|_| {
            let help = match self.result {
                DataType::Decimal128(_, scale) => format!("write sum(CAST(… AS DECIMAL(60, {scale})))"),
                _ => "write sum(CAST(… AS DECIMAL(38, 0)))".to_owned(),
            };
            to_datafusion_error(Error::data(format!("a sum does not fit in {}", self.result)).help(help))
        })
    }
}

/// Creates one of DataFusion's accumulators for the wide type, and wraps it.
fn widened<A>(args: AccumulatorArgs, create: impl Fn(AccumulatorArgs) -> Result<A>) -> Result<Box<Widened<A>>> {
    let types = SumTypes::new(args.return_type());
    let inner = create(AccumulatorArgs { return_field: types.wide_field(), ..args })?;
    Ok(Box::new(Widened { inner, types }))
}

impl AggregateUDFImpl for ExactSum {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.0.return_type(arguments)
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let return_field = SumTypes::new(args.return_type()).wide_field();
        self.0.state_fields(StateFieldsArgs { return_field, ..args })
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(widened(args, |args| self.0.accumulator(args))?)
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        if args.is_distinct && *args.return_type() == DataType::Int64 {
            return Ok(widened(args, |_| Ok(Box::new(SlidingDistinctSum::default()) as Box<dyn Accumulator>))?);
        }
        Ok(widened(args, |args| self.0.create_sliding_accumulator(args))?)
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        self.0.groups_accumulator_supported(args)
    }

    fn create_groups_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(widened(args, |args| self.0.create_groups_accumulator(args))?)
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        self.0.reverse_expr()
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        self.0.order_sensitivity()
    }
}

#[derive(Debug)]
struct Widened<A> {
    inner: A,
    types: SumTypes,
}

impl Accumulator for Widened<Box<dyn Accumulator>> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.inner.update_batch(&self.types.widen(values)?)
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.inner.retract_batch(&self.types.widen(values)?)
    }

    fn supports_retract_batch(&self) -> bool {
        self.inner.supports_retract_batch()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.inner.state()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.inner.merge_batch(states)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&self.types.narrow(&self.inner.evaluate()?.to_array()?)?, 0)
    }

    fn size(&self) -> usize {
        self.inner.size()
    }
}

impl GroupsAccumulator for Widened<Box<dyn GroupsAccumulator>> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        group_count: usize,
    ) -> Result<()> {
        self.inner.update_batch(&self.types.widen(values)?, groups, filter, group_count)
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        self.inner.convert_to_state(&self.types.widen(values)?, filter)
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        self.inner.state(emit_to)
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], group_count: usize) -> Result<()> {
        self.inner.merge_batch(states, groups, group_count)
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        self.types.narrow(&self.inner.evaluate(emit_to)?)
    }

    fn size(&self) -> usize {
        self.inner.size()
    }
}

/// The sum of the distinct integers in a moving window. DataFusion has this only for 64 bits.
#[derive(Debug, Default)]
struct SlidingDistinctSum {
    counts: HashMap<i128, usize>,
    total: i128,
}

fn non_null_values(arrays: &[ArrayRef]) -> impl Iterator<Item = i128> {
    arrays.iter().filter_map(|array| array.as_primitive_opt::<Decimal128Type>()).flatten().flatten()
}

fn only_for_windows<T>() -> Result<T> {
    Err(to_datafusion_error(Error::internal("the sum of a window cannot be merged with another")))
}

impl Accumulator for SlidingDistinctSum {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for value in non_null_values(values) {
            let count = self.counts.entry(value).or_default();
            if *count == 0 {
                self.total += value;
            }
            *count += 1;
        }
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for value in non_null_values(values) {
            match self.counts.remove(&value) {
                Some(1) => self.total -= value,
                Some(count) => _ = self.counts.insert(value, count - 1),
                None => {}
            }
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        only_for_windows()
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<()> {
        only_for_windows()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(ScalarValue::Decimal128((!self.counts.is_empty()).then_some(self.total), DECIMAL128_MAX_PRECISION, 0))
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.counts.capacity() * size_of::<(i128, usize)>()
    }
}
