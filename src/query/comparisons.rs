//! Keeps comparisons exact where DataFusion's choice of a common type would not.
//!
//! DataFusion parses a number with a decimal point as a double, so `price = 1234567.89` would not match that price. It
//! also compares timestamps in nanoseconds, whose range ends in the year 2262. Tables often use the year 9999 for a row
//! that is valid indefinitely.

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Operator, cast, lit};
use sqlparser::dialect::GenericDialect;
use sqlparser::tokenizer::{Token, Tokenizer};

use super::rewrite_expressions;

/// Rewrites each number that has more digits than a double holds as a cast to DECIMAL, before the planner can round it.
pub fn cast_long_numbers(sql: String) -> String {
    // A query that cannot be tokenized is left for the parser to report.
    let Ok(tokens) = Tokenizer::new(&GenericDialect, &sql).with_unescape(false).tokenize() else { return sql };
    let as_decimal = |token: &Token| {
        let Token::Number(text, _) = token else { return None };
        let exact = parse_decimal_literal(text)?;
        let is_exact =
            text.parse::<u64>().is_ok() || parse_decimal_literal(&text.parse::<f64>().ok()?.to_string()) == Some(exact);
        let (_, precision, scale) = exact;
        (!is_exact).then(|| format!("CAST('{text}' AS DECIMAL({precision}, {scale}))"))
    };
    if tokens.iter().all(|token| as_decimal(token).is_none()) {
        return sql;
    }
    tokens.iter().map(|token| as_decimal(token).unwrap_or_else(|| token.to_string())).collect()
}

/// Returns the unscaled value, the precision and the scale of a number without an exponent, if a decimal can hold it.
fn parse_decimal_literal(text: &str) -> Option<(i128, u8, i8)> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let fraction = fraction.trim_end_matches('0');
    let precision = (whole.trim_start_matches(['-', '0']).len() + fraction.len()).max(1);
    let digits = format!("{whole}{fraction}").parse().ok()?;
    (precision <= DECIMAL128_MAX_PRECISION.into()).then_some((digits, precision as u8, fraction.len() as i8))
}

/// Gives the operands of each comparison exact types. The plan's types must not have been coerced yet.
pub fn make_exact(plan: LogicalPlan) -> Result<LogicalPlan> {
    rewrite_expressions(plan, align_operands)
}

fn align_operands(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    let operands: Vec<&Expr> = match &expr {
        Expr::BinaryExpr(binary)
            if [Eq, NotEq, Lt, LtEq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom].contains(&binary.op) =>
        {
            vec![&binary.left, &binary.right]
        }
        Expr::Between(between) => vec![&between.expr, &between.low, &between.high],
        Expr::InList(list) => list.list.iter().chain([list.expr.as_ref()]).collect(),
        _ => return Ok(Transformed::no(expr)),
    };
    let types = Vec::from_iter(operands.iter().filter_map(|operand| operand.get_type(schema).ok()));
    match types.iter().find(|data_type| matches!(data_type, DataType::Timestamp(..) | DataType::Decimal128(..))) {
        Some(DataType::Timestamp(_, zone)) => {
            let common = DataType::Timestamp(TimeUnit::Microsecond, zone.clone());
            expr.map_children(|operand| Ok(cast_to_microseconds(operand, &common, schema)))
        }
        Some(_) => expr.map_children(|operand| Ok(as_decimal(operand))),
        None => Ok(Transformed::no(expr)),
    }
}

fn as_decimal(operand: Expr) -> Transformed<Expr> {
    let Expr::Literal(ScalarValue::Float64(Some(number)), _) = &operand else { return Transformed::no(operand) };
    match parse_decimal_literal(&number.to_string()) {
        Some((digits, precision, scale)) => {
            Transformed::yes(lit(ScalarValue::Decimal128(Some(digits), precision, scale)))
        }
        None => Transformed::no(operand),
    }
}

/// Casts an operand to microsecond precision. Dates and strings get the `common` type, and timestamps keep their time
/// zone.
fn cast_to_microseconds(operand: Expr, common: &DataType, schema: &DFSchema) -> Transformed<Expr> {
    let wanted = match operand.get_type(schema) {
        Ok(DataType::Timestamp(TimeUnit::Nanosecond, zone)) => DataType::Timestamp(TimeUnit::Microsecond, zone),
        Ok(DataType::Date32 | DataType::Utf8 | DataType::Utf8View | DataType::LargeUtf8) => common.clone(),
        _ => return Transformed::no(operand),
    };
    Transformed::yes(cast(without_casts_to_nanoseconds(operand), wanted))
}

/// Replaces casts to nanoseconds with casts to microseconds. The planner turns `TIMESTAMP '…'` into such casts of a
/// string.
fn without_casts_to_nanoseconds(operand: Expr) -> Expr {
    let Expr::Cast(inner) = &operand else { return operand };
    let DataType::Timestamp(TimeUnit::Nanosecond, zone) = inner.field.data_type() else { return operand };
    let wanted = DataType::Timestamp(TimeUnit::Microsecond, zone.clone());
    cast(without_casts_to_nanoseconds(inner.expr.as_ref().clone()), wanted)
}
