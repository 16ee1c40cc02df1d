//! Comparisons. A comparison with NULL is NULL, and so is its negation.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Datum};
use arrow::compute::kernels::cmp;
use arrow::compute::{cast, is_null, or_kleene};
use arrow::datatypes::{DataType as Arrow, Float64Type};
use arrow::error::ArrowError;

use super::logic::{and_all, not};
use super::{Function, UNLIMITED, function};
use crate::changelog::DataType;
use crate::error::{Error, Result};
use crate::expression::call::Call;
use crate::expression::coerce::common_type;
use crate::expression::term::{Term, Values};

pub const OPERATORS: &[Function] = &[
    function("=", 2..=2, |call| compare_with_any(call.arguments.clone(), cmp::eq, call)),
    function("<>", 2..=2, |call| compare_with_any(call.arguments.clone(), cmp::eq, call).map(not)),
    function("<", 2..=2, |call| compare_with_any(call.arguments.clone(), cmp::lt, call)),
    function("<=", 2..=2, |call| compare_with_any(call.arguments.clone(), cmp::lt_eq, call)),
    function(">", 2..=2, |call| compare_with_any(call.arguments.clone(), cmp::gt, call)),
    function(">=", 2..=2, |call| compare_with_any(call.arguments.clone(), cmp::gt_eq, call)),
    function("IN", 2..=UNLIMITED, |call| compare_with_any(call.arguments.clone(), cmp::eq, call)),
    function("IS DISTINCT FROM", 2..=2, |call| compare_with_any(call.arguments.clone(), cmp::distinct, call)),
    function("BETWEEN", 3..=3, |call| {
        let low = compare_with_any(vec![call.argument(0)?, call.argument(1)?], cmp::gt_eq, call)?;
        and_all(vec![low, compare_with_any(vec![call.argument(0)?, call.argument(2)?], cmp::lt_eq, call)?])
    }),
    function("IS NULL", 1..=1, |call| {
        let kernel = |values: &[Values], _| Ok(Arc::new(is_null(&values[0].array)?) as ArrayRef);
        Ok(Term::by_column(call.arguments.clone(), DataType::Boolean, kernel))
    }),
];

type Kernel = fn(&dyn Datum, &dyn Datum) -> Result<BooleanArray, ArrowError>;

pub fn equal(left: Term, right: Term, call: &mut Call) -> Result<Term> {
    compare_with_any(vec![left, right], cmp::eq, call)
}

/// Whether the comparison holds between the first term and any of the others.
fn compare_with_any(terms: Vec<Term>, kernel: Kernel, call: &mut Call) -> Result<Term> {
    let common = match common_type(&terms)? {
        nested if nested.is_nested() => {
            return Err(Error::usage(format!("{nested} cannot be compared")).help("compare its parts, as `x[1]`"));
        }
        DataType::Float => DataType::Double,
        // The text may include a time of day, which a conversion to DATE would lose.
        DataType::Date if terms.iter().any(|term| term.data_type == DataType::String) => DataType::Timestamp,
        DataType::CoarseTimestamp { zoned } => {
            if zoned {
                DataType::TimestampTz
            } else {
                DataType::Timestamp
            }
        }
        other => other,
    };
    let overflows = |term: &Term, scale: u8| {
        term.data_type.precision_and_scale().is_some_and(|(precision, own_scale)| precision - own_scale + scale > 38)
    };
    let (terms, wide) = match common {
        DataType::Decimal { scale, .. } if terms.iter().any(|term| overflows(term, scale)) => {
            (terms, Some(Arrow::Decimal256(76, scale as i8)))
        }
        _ => (call.widen_all(terms, &common)?, None),
    };
    Ok(Term::by_column(terms, DataType::Boolean, move |values, rows| {
        let left = normalize_for_comparison(&values[0], wide.as_ref())?;
        let found = values[1..].iter().try_fold(BooleanArray::from(vec![false; rows]), |found, right| {
            let right = normalize_for_comparison(right, wide.as_ref())?;
            let is_scalar = left.is_scalar && right.is_scalar;
            let holds = Values { array: Arc::new(kernel(&left, &right)?), is_scalar }.broadcast(rows)?;
            Ok::<_, Error>(or_kleene(&found, holds.as_boolean())?)
        });
        Ok(Arc::new(found?) as ArrayRef)
    }))
}

fn normalize_for_comparison(values: &Values, wide: Option<&Arrow>) -> Result<Values> {
    let array = match (wide, values.array.as_primitive_opt::<Float64Type>()) {
        (Some(wide), _) if values.array.data_type() != wide => cast(&values.array, wide)?,
        // Arrow orders NaNs by their sign, but SQL has a single NaN, which is greater than all numbers. Adding 0 turns
        // -0 into 0, so that the two compare as equal.
        (_, Some(floats)) => {
            Arc::new(floats.unary::<_, Float64Type>(|number| if number.is_nan() { f64::NAN } else { number + 0.0 }))
        }
        _ => values.array.clone(),
    };
    Ok(Values { array, is_scalar: values.is_scalar })
}
