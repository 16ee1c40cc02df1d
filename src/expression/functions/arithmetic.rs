//! `+ - * / %`. A result that its type cannot hold is an error.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array};
use arrow::compute::kernels::numeric;
use arrow::compute::{cast, try_binary};
use arrow::datatypes::{DataType as Arrow, Decimal128Type, Float64Type, i256};
use arrow::error::ArrowError;

use super::{Function, function};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::expression::call::Call;
use crate::expression::coerce::{common_type, widen_number};
use crate::expression::exact_decimal::{ExactDecimal, Rounding, power_of_ten};
use crate::expression::term::{Term, Values};

pub const OPERATORS: &[Function] = &[
    function("+", 2..=2, |call| binary(call, Operator::Add)),
    function(
        "-",
        1..=2,
        |call| if call.argument_count() == 1 { negate(call) } else { binary(call, Operator::Subtract) },
    ),
    function("*", 2..=2, |call| binary(call, Operator::Multiply)),
    function("/", 2..=2, |call| binary(call, Operator::Divide)),
    function("%", 2..=2, |call| binary(call, Operator::Remainder)),
];

/// A dividend with many digits leaves the quotient few digits after the point. If the quotient's scale is below this
/// minimum, a division that is not exact is an error.
const MIN_QUOTIENT_SCALE: u8 = 2;

#[derive(Clone, Copy)]
enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

pub fn overflow_error(data_type: &DataType) -> Error {
    Error::data(format!("{data_type} cannot hold the result")).help("CAST an operand to a wider type")
}

fn arithmetic_error(error: ArrowError, data_type: &DataType) -> Error {
    match error {
        ArrowError::DivideByZero => Error::data("division by zero").help("divide by `NULLIF(x, 0)` to get NULL"),
        ArrowError::ComputeError(cause) => Error::data(format!("{data_type} {cause}")).help(
            "CAST the dividend to a decimal with fewer digits, such as DECIMAL(13, 2), or set \
             `transform.decimal.precision.mode: UP_TO_38` in the pipeline block",
        ),
        _ => overflow_error(data_type),
    }
}

fn negate(call: &mut Call) -> Result<Term> {
    let operand = call.number(0)?;
    let data_type = operand.data_type.clone();
    let term = Term::by_column(vec![operand], data_type.clone(), move |values, _| {
        numeric::neg(&values[0].array).map_err(|error| arithmetic_error(error, &data_type))
    });
    Ok(term.fallible())
}

fn binary(call: &mut Call, operator: Operator) -> Result<Term> {
    let operands = vec![call.number(0)?, call.number(1)?];
    let data_type = match common_type(&operands)? {
        DataType::Decimal { .. } => {
            return Ok(decimal_arithmetic(operands, operator, call.context.max_decimal_precision));
        }
        DataType::TinyInt | DataType::SmallInt => DataType::Int,
        other => other,
    };
    let kernel = match operator {
        Operator::Add => numeric::add,
        Operator::Subtract => numeric::sub,
        Operator::Multiply => numeric::mul,
        Operator::Divide => numeric::div,
        Operator::Remainder => numeric::rem,
    };
    // Dividing by a positive integer constant cannot fail, so that term may be computed for every row.
    let by_safe_divisor = matches!(operator, Operator::Divide | Operator::Remainder)
        && matches!(operands[1].as_constant(), Some(Datum::Integer(1..)));
    let term = Term::by_column(call.widen_all(operands, &data_type)?, data_type.clone(), move |values, _| {
        let results = kernel(&values[0], &values[1]);
        let results = if data_type.is_integer() {
            results
        } else {
            results.and_then(|floats| check_finite(floats, values, operator))
        };
        results.map_err(|error| arithmetic_error(error, &data_type))
    });
    Ok(if by_safe_divisor { term } else { term.fallible() })
}

/// Floating-point arithmetic gives NaN or an infinity where SQL gives an error. Such a result is accepted only if an
/// operand is already NaN or infinite.
fn check_finite(results: ArrayRef, operands: &[Values], operator: Operator) -> Result<ArrayRef, ArrowError> {
    let doubles = cast(&results, &Arrow::Float64)?;
    let numbers = doubles.as_primitive::<Float64Type>().values().iter().enumerate();
    for (row, _) in numbers.filter(|(row, number)| !number.is_finite() && results.is_valid(*row)) {
        let [Datum::Float(left), Datum::Float(right)] =
            [0, 1].map(|nth| Datum::at(&operands[nth].array, operands[nth].index(row)))
        else {
            continue;
        };
        if right.0 == 0.0 && matches!(operator, Operator::Divide | Operator::Remainder) {
            return Err(ArrowError::DivideByZero);
        } else if left.0.is_finite() && right.0.is_finite() {
            return Err(ArrowError::ArithmeticOverflow(String::new()));
        }
    }
    Ok(results)
}

/// The precision and scale of a result, with the scale that Apache Calcite gives. The precision may exceed
/// `max_precision`, which limits only the result of the whole expression.
fn result_precision_and_scale(operator: Operator, left: (u8, u8), right: (u8, u8), max_precision: u8) -> (u8, u8) {
    let (left_whole, right_whole, max_scale) = (left.0 - left.1, right.0 - right.1, left.1.max(right.1));
    let (whole, scale) = match operator {
        Operator::Add | Operator::Subtract => (left_whole.max(right_whole) + 1, max_scale),
        Operator::Multiply => (left_whole + right_whole, (left.1 + right.1).min(max_precision)),
        Operator::Remainder => (left_whole.min(right_whole), max_scale),
        Operator::Divide => {
            // The quotient gets at least 6 digits after the point, but no more than its whole digits leave room for.
            let room = max_precision.saturating_sub(left.0.min(max_precision).saturating_sub(left.1) + right.1);
            (left_whole + right.1, (left.1 + right.0.min(max_precision) + 1).max(6).min(room))
        }
    };
    ((whole + scale).clamp(1, 38), scale)
}

fn decimal_arithmetic(operands: Vec<Term>, operator: Operator, max_precision: u8) -> Term {
    let digits = [0, 1].map(|nth| operands[nth].data_type.precision_and_scale().unwrap_or_default());
    let (precision, scale) = result_precision_and_scale(operator, digits[0], digits[1], max_precision);
    let data_type = DataType::Decimal { precision, scale };
    let as_decimal = |(term, (precision, scale))| widen_number(term, &DataType::Decimal { precision, scale });
    let operands = operands.into_iter().zip(digits).map(as_decimal).collect();
    let (scales, limit) = (digits.map(|(_, scale)| scale), 10u128.pow(precision.into()));
    let factors = scales.map(|operand_scale| 10i128.pow(scale.saturating_sub(operand_scale).into()));
    let compute = move |left: i128, right: i128| {
        let aligned = || Some((left.checked_mul(factors[0])?, right.checked_mul(factors[1])?));
        let result = match operator {
            Operator::Divide | Operator::Remainder if right == 0 => return Err(ArrowError::DivideByZero),
            Operator::Add => aligned().and_then(|(left, right)| left.checked_add(right)),
            Operator::Subtract => aligned().and_then(|(left, right)| left.checked_sub(right)),
            Operator::Multiply if scales[0] + scales[1] == scale => left.checked_mul(right),
            Operator::Multiply => {
                let product =
                    ExactDecimal { unscaled: wide_product(left, right), scale: (scales[0] + scales[1]).into() };
                product.unscaled_at(scale, Rounding::HalfUp)
            }
            Operator::Divide => match quotient(left, right, i32::from(scale + scales[1]) - i32::from(scales[0])) {
                Some((_, false)) if scale < MIN_QUOTIENT_SCALE => {
                    return Err(ArrowError::ComputeError("has no room for the fraction of the quotient".into()));
                }
                quotient => quotient.map(|(quotient, _)| quotient),
            },
            Operator::Remainder => {
                wide_product(left, factors[0]).checked_rem(wide_product(right, factors[1])).and_then(i256::to_i128)
            }
        };
        result
            .filter(|unscaled| unscaled.unsigned_abs() < limit)
            .ok_or_else(|| ArrowError::ArithmeticOverflow(String::new()))
    };
    let term = Term::by_column(operands, data_type.clone(), move |values, rows| {
        let (left, right) = (values[0].broadcast(rows)?, values[1].broadcast(rows)?);
        let results: Decimal128Array =
            try_binary(left.as_primitive::<Decimal128Type>(), right.as_primitive::<Decimal128Type>(), compute)
                .map_err(|error| arithmetic_error(error, &data_type))?;
        Ok(Arc::new(results.with_data_type(data_type.to_arrow())))
    });
    term.fallible()
}

fn wide_product(left: i128, right: i128) -> i256 {
    i256::from_i128(left).wrapping_mul(i256::from_i128(right))
}

/// Computes `dividend * 10^shift / divisor`, rounded towards zero. Also returns whether the division is exact.
fn quotient(dividend: i128, divisor: i128, shift: i32) -> Option<(i128, bool)> {
    let dividend = i256::from_i128(dividend).checked_mul(power_of_ten(shift.max(0))?)?;
    let divisor = i256::from_i128(divisor).checked_mul(power_of_ten((-shift).max(0))?)?;
    let quotient = dividend.checked_div(divisor)?;
    Some((quotient.to_i128()?, quotient.wrapping_mul(divisor) == dividend))
}
