//! Arithmetic on the values of one column, as Java does it, except that every overflow is detected.

use arrow::datatypes::i256;

use crate::changelog::{DataType, Datum};

#[derive(Clone, Copy)]
pub enum Operation {
    Add,
    Subtract,
    Multiply,
    Divide,
}

/// Applies `operation`. A NULL `left` counts as zero. Returns `None` if the type cannot hold the result.
pub fn compute(data_type: &DataType, left: &Datum, operation: Operation, right: &Datum) -> Option<Datum<'static>> {
    let unscaled_of = |value: &Datum| match value {
        Datum::Integer(number) => i256::from(*number),
        Datum::Decimal(unscaled) => i256::from_i128(*unscaled),
        _ => i256::ZERO,
    };
    match (data_type, right) {
        (_, Datum::Float(right)) => {
            let left = if let Datum::Float(left) = left { left.0 } else { 0.0 };
            let result = match operation {
                Operation::Add => left + right.0,
                Operation::Subtract => left - right.0,
                Operation::Multiply => left * right.0,
                Operation::Divide => left / right.0,
            };
            Some(if *data_type == DataType::Float { Datum::float(result as f32) } else { Datum::float(result) })
        }
        (DataType::Decimal { precision, scale }, _) => {
            let result = fixed_point(unscaled_of(left), operation, unscaled_of(right), *scale, true);
            result.filter(|unscaled| unscaled.unsigned_abs() < 10u128.pow((*precision).into())).map(Datum::Decimal)
        }
        (integer, _) => {
            let bits = 8 * integer.to_arrow().primitive_width().unwrap_or(8);
            let result = fixed_point(unscaled_of(left), operation, unscaled_of(right), 0, false);
            result.filter(|number| matches!(number >> (bits - 1), 0 | -1)).map(|number| Datum::Integer(number as i64))
        }
    }
}

/// The greatest common divisor, with the sign of `factor`.
pub fn common_divisor(product: i64, factor: i64) -> i64 {
    let (mut larger, mut smaller) = (product.unsigned_abs(), factor.unsigned_abs());
    while smaller > 0 {
        (larger, smaller) = (smaller, larger % smaller);
    }
    (larger as i64).wrapping_mul(factor.signum())
}

/// Computes with unscaled numbers. Decimals round half away from zero, and integers round towards zero.
fn fixed_point(left: i256, operation: Operation, right: i256, scale: u8, rounds: bool) -> Option<i128> {
    let one = || i256::from_i128(10i128.pow(scale.into()));
    let (dividend, divisor) = match operation {
        Operation::Add => return left.checked_add(right)?.to_i128(),
        Operation::Subtract => return left.checked_sub(right)?.to_i128(),
        Operation::Multiply => (left.checked_mul(right)?, one()),
        Operation::Divide => (left.checked_mul(one())?, right),
    };
    let half = if rounds { (divisor / i256::from(2)).wrapping_abs() * dividend.signum() } else { i256::ZERO };
    dividend.checked_add(half)?.checked_div(divisor)?.to_i128()
}

#[cfg(test)]
mod tests {
    use super::Operation::*;
    use super::*;

    #[test]
    fn decimals_round_half_away_from_zero_and_nothing_overflows() {
        let cents = |left, operation, right| {
            compute(
                &DataType::Decimal { precision: 4, scale: 2 },
                &Datum::Decimal(left),
                operation,
                &Datum::Decimal(right),
            )
        };
        assert_eq!(
            [cents(-105, Multiply, 50), cents(200, Divide, -300)],
            [-53, -67].map(|unscaled| Some(Datum::Decimal(unscaled)))
        );
        assert_eq!([cents(9999, Add, 1), cents(1, Divide, 0)], [None, None]);
        let tiny = |left, operation, right| compute(&DataType::TinyInt, &left, operation, &Datum::Integer(right));
        assert_eq!(
            [tiny(Datum::Integer(-127), Subtract, 1), tiny(Datum::Null, Subtract, -128)],
            [Some(Datum::Integer(-128)), None]
        );
    }
}
