//! Converts the SQL parser's tree into our own, and refuses the kinds of SQL that an expression may not hold.

use sqlparser::ast::{
    self, AccessExpr, BinaryOperator, CaseWhen, CastKind, CeilFloorKind, CharacterLength, DateTimeField,
    ExactNumberInfo, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Subscript, TimezoneInfo, TrimWhereField,
    UnaryOperator, Value,
};

use super::functions::{Function, OnFailure};
use super::syntax::Node;
use crate::changelog::{DataType, DeclaredSize};
use crate::error::{Error, Result};

/// Binding and evaluating are recursive, so a deeper tree could overflow the stack.
const MAX_DEPTH: usize = 100;

/// `WHEN 1, 2 THEN x` repeats `x`, so a tree may be far larger than its text.
const MAX_NODES: usize = 20_000;

const FUNCTIONS_WITHOUT_PARENS: [&str; 5] =
    ["LOCALTIME", "LOCALTIMESTAMP", "CURRENT_TIME", "CURRENT_DATE", "CURRENT_TIMESTAMP"];

pub fn too_deep_error() -> Error {
    Error::usage("the expression is nested too deeply").help("write it with fewer levels")
}

pub fn too_long_error() -> Error {
    Error::usage("the expression is too long").help("list fewer values or cases")
}

fn unsupported(what: &str) -> Error {
    Error::usage(format!("{what} is not supported")).help("docs/expressions.md lists what an expression may hold")
}

pub fn lower(expr: &Expr, depth: usize) -> Result<Node> {
    if depth > MAX_DEPTH {
        return Err(too_deep_error());
    }
    let call_with = |name: &str, operands: &[&Expr]| call(name, lower_all(operands, depth)?);
    let not_if = |negated: bool, node: Result<Node>| if negated { call("NOT", vec![node?]) } else { node };
    let plain = |kind: &CeilFloorKind| matches!(kind, CeilFloorKind::DateTimeField(DateTimeField::NoDateTime));
    match expr {
        Expr::Identifier(name) => Ok(Node::Column(name.value.clone())),
        Expr::Value(value) => literal(&value.value),
        Expr::Nested(inner) | Expr::UnaryOp { op: UnaryOperator::Plus, expr: inner } => lower(inner, depth + 1),
        Expr::UnaryOp { op: UnaryOperator::Not, expr } => call_with("NOT", &[expr]),
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match lower(expr, depth + 1)? {
            Node::Number(digits) if !digits.starts_with('-') => Ok(Node::Number(format!("-{digits}"))),
            operand => call("-", vec![operand]),
        },
        Expr::BinaryOp { left, op: op @ (BinaryOperator::Plus | BinaryOperator::Minus), right }
            if let Expr::Interval(interval) = &**right =>
        {
            lower_interval_sum(lower(left, depth + 1)?, *op == BinaryOperator::Minus, interval)
        }
        Expr::BinaryOp { left, op: BinaryOperator::Plus, right } if let Expr::Interval(interval) = &**left => {
            lower_interval_sum(lower(right, depth + 1)?, false, interval)
        }
        Expr::Interval(_) => Err(unsupported("an interval that is not added to a time, or subtracted from one,")),
        Expr::BinaryOp { op, .. } => call_with(&op.to_string(), &flatten_operands(expr, op)),
        Expr::IsNull(value) | Expr::IsUnknown(value) => call_with("IS NULL", &[value]),
        Expr::IsNotNull(value) | Expr::IsNotUnknown(value) => not_if(true, call_with("IS NULL", &[value])),
        Expr::IsTrue(value) => call_with("IS TRUE", &[value]),
        Expr::IsNotTrue(value) => not_if(true, call_with("IS TRUE", &[value])),
        Expr::IsFalse(value) => call_with("IS FALSE", &[value]),
        Expr::IsNotFalse(value) => not_if(true, call_with("IS FALSE", &[value])),
        Expr::IsDistinctFrom(left, right) => call_with("IS DISTINCT FROM", &[left, right]),
        Expr::IsNotDistinctFrom(left, right) => not_if(true, call_with("IS DISTINCT FROM", &[left, right])),
        Expr::Between { expr, negated, low, high } => not_if(*negated, call_with("BETWEEN", &[expr, low, high])),
        Expr::InList { expr, list, negated } => {
            not_if(*negated, call_with("IN", &Vec::from_iter([&**expr].into_iter().chain(list))))
        }
        Expr::Like { negated, any: false, expr, pattern, escape_char } => not_if(
            *negated,
            call_with("LIKE", &Vec::from_iter([&**expr, pattern].into_iter().chain(escape_char.as_deref()))),
        ),
        Expr::SimilarTo { negated, expr, pattern, escape_char } => not_if(
            *negated,
            call_with("SIMILAR TO", &Vec::from_iter([&**expr, pattern].into_iter().chain(escape_char.as_deref()))),
        ),
        Expr::Array(array) if array.named => call_with("ARRAY", &Vec::from_iter(&array.elem)),
        Expr::Overlay { expr, overlay_what, overlay_from, overlay_for } => {
            let required = [&**expr, overlay_what, overlay_from];
            call_with("OVERLAY", &Vec::from_iter(required.into_iter().chain(overlay_for.as_deref())))
        }
        Expr::Case { operand, conditions, else_result, .. } => {
            let name = if operand.is_some() { "CASE" } else { "CASE WHEN" };
            call_with(name, &case_operands(operand.as_deref(), conditions, else_result.as_deref()))
        }
        Expr::Cast { kind: kind @ (CastKind::Cast | CastKind::TryCast), expr, data_type, format: None } => {
            let on_failure = if *kind == CastKind::TryCast { OnFailure::Null } else { OnFailure::Error };
            lower_cast(lower(expr, depth + 1)?, data_type, 0, on_failure)
        }
        Expr::TypedString(typed) => lower_cast(literal(&typed.value.value)?, &typed.data_type, 3, OnFailure::Error),
        Expr::Ceil { expr, field } if plain(field) => call_with("CEIL", &[expr]),
        Expr::Floor { expr, field } if plain(field) => call_with("FLOOR", &[expr]),
        Expr::Extract { field: DateTimeField::Doy, expr, .. } => call_with("DAYOFYEAR", &[expr]),
        Expr::Extract { field: DateTimeField::Dow, expr, .. } => call_with("DAYOFWEEK", &[expr]),
        Expr::Extract { field, expr, .. } => call_with(&field.to_string(), &[expr]),
        Expr::Position { expr, r#in } => call_with("LOCATE", &[expr, r#in]),
        Expr::Substring { expr, substring_from: Some(from), substring_for, .. } => {
            call_with("SUBSTR", &Vec::from_iter([&**expr, from].into_iter().chain(substring_for.as_deref())))
        }
        Expr::Trim { trim_where, trim_what, expr, trim_characters: None } => {
            let name = match trim_where {
                Some(TrimWhereField::Leading) => "LTRIM",
                Some(TrimWhereField::Trailing) => "RTRIM",
                _ if trim_what.is_some() => "BTRIM",
                _ => "TRIM",
            };
            call_with(name, &Vec::from_iter([&**expr].into_iter().chain(trim_what.as_deref())))
        }
        Expr::CompoundFieldAccess { root, access_chain } => {
            lower_subscripts(root, access_chain, depth + access_chain.len())
        }
        Expr::CompoundIdentifier(_) => Err(Error::usage("a name with a dot is not supported")
            .help("name a column without its table, and put a name that has a dot in `backticks`")),
        Expr::Function(function) => lower_function_call(function, depth),
        _ => Err(unsupported("this kind of expression")),
    }
}

fn lower_all(operands: &[&Expr], depth: usize) -> Result<Vec<Node>> {
    let mut nodes = 0;
    let counted = |operand: &&Expr| {
        let node = lower(operand, depth + 1)?;
        node.visit(&mut |_| nodes += 1);
        if nodes > MAX_NODES { Err(too_long_error()) } else { Ok(node) }
    };
    operands.iter().map(counted).collect()
}

fn call(name: &str, arguments: Vec<Node>) -> Result<Node> {
    Ok(Node::Call(Function::find(name, arguments.len())?, arguments))
}

fn literal(value: &Value) -> Result<Node> {
    match value {
        Value::Null => Ok(Node::Null),
        Value::Boolean(value) => Ok(Node::Boolean(*value)),
        Value::Number(digits, _) => Ok(Node::Number(digits.to_ascii_uppercase())),
        Value::SingleQuotedString(text) => Ok(Node::Text(text.clone())),
        other => Err(unsupported(&format!("the literal {other}"))),
    }
}

/// The operands of a binary operator. A chain of AND, of OR or of `||` becomes one call, so that a long chain does not
/// count as deep nesting.
fn flatten_operands<'a>(mut expr: &'a Expr, operator: &BinaryOperator) -> Vec<&'a Expr> {
    let is_flattened = matches!(operator, BinaryOperator::And | BinaryOperator::Or | BinaryOperator::StringConcat);
    let mut operands = Vec::new();
    while let Expr::BinaryOp { left, op, right } = expr
        && op == operator
        && (is_flattened || operands.is_empty())
    {
        operands.push(&**right);
        expr = left;
    }
    operands.push(expr);
    operands.reverse();
    operands
}

fn case_operands<'a>(value: Option<&'a Expr>, arms: &'a [CaseWhen], otherwise: Option<&'a Expr>) -> Vec<&'a Expr> {
    let pairs = |arm: &'a CaseWhen| {
        let choices =
            if let Expr::Tuple(choices) = &arm.condition { choices } else { std::slice::from_ref(&arm.condition) };
        choices.iter().flat_map(|choice| [choice, &arm.result])
    };
    value.into_iter().chain(arms.iter().flat_map(pairs)).chain(otherwise).collect()
}

fn lower_interval_sum(time: Node, subtracts: bool, interval: &ast::Interval) -> Result<Node> {
    let (subtracts, value) = match &*interval.value {
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => (!subtracts, &**expr),
        Expr::UnaryOp { op: UnaryOperator::Plus, expr } => (subtracts, &**expr),
        value => (subtracts, value),
    };
    let value = if let Expr::Value(value) = value { Some(&value.value) } else { None };
    let (Some(Value::SingleQuotedString(text) | Value::Number(text, _)), Some(first)) =
        (value, &interval.leading_field)
    else {
        return Err(Error::usage("an interval needs a constant and a unit")
            .help("write INTERVAL '3' DAY, or use TIMESTAMPADD(DAY, n, t) for a number that varies"));
    };
    let units = Vec::from_iter([first].into_iter().chain(&interval.last_field).map(DateTimeField::to_string));
    let operands = vec![time, Node::Text(text.clone()), Node::Text(units.join(" TO "))];
    call(if subtracts { "- INTERVAL" } else { "+ INTERVAL" }, operands)
}

fn lower_subscripts(root: &Expr, accesses: &[AccessExpr], depth: usize) -> Result<Node> {
    accesses.iter().try_fold(lower(root, depth)?, |value, access| match access {
        AccessExpr::Subscript(Subscript::Index { index }) => call("[]", vec![value, lower(index, depth)?]),
        _ => Err(unsupported("a slice, or a member after a dot,")),
    })
}

fn lower_function_call(function: &ast::Function, depth: usize) -> Result<Node> {
    let written = function.name.to_string();
    let name = written.to_ascii_uppercase();
    let is_plain = function.filter.is_none() && function.over.is_none() && function.within_group.is_empty();
    let arguments = match &function.args {
        FunctionArguments::None if FUNCTIONS_WITHOUT_PARENS.contains(&&*name) => return call(&name, Vec::new()),
        // The parser treats `user` and a few other bare names as functions. Here they are column names.
        FunctionArguments::None => return Ok(Node::Column(written)),
        FunctionArguments::List(list) if is_plain && list.duplicate_treatment.is_none() && list.clauses.is_empty() => {
            &list.args
        }
        _ => return Err(unsupported(&format!("this form of {name}"))),
    };
    let function = Function::find(&name, arguments.len())?;
    let argument = |(nth, argument): (usize, &FunctionArg)| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Identifier(unit)))
            if nth == 0 && matches!(&*name, "TIMESTAMPADD" | "TIMESTAMPDIFF" | "TIMESTAMP_DIFF") =>
        {
            Ok(Node::Text(unit.value.to_ascii_uppercase()))
        }
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => lower(expr, depth + 1),
        _ => Err(unsupported(&format!("this kind of argument of {name}"))),
    };
    Ok(Node::Call(function, arguments.iter().enumerate().map(argument).collect::<Result<_>>()?))
}

/// Builds a cast. `default_digits` is the number of fractional digits for a TIMESTAMP that is written without one.
fn lower_cast(operand: Node, to: &ast::DataType, default_digits: u64, on_failure: OnFailure) -> Result<Node> {
    let size = match to {
        ast::DataType::Timestamp(digits, _) => {
            Some(DeclaredSize::Digits(digits.unwrap_or(default_digits).min(6) as u8))
        }
        ast::DataType::Char(Some(length))
        | ast::DataType::Character(Some(length))
        | ast::DataType::Varchar(Some(length)) => match length {
            CharacterLength::IntegerLength { length, .. } => u32::try_from(*length).ok().map(DeclaredSize::Varying),
            CharacterLength::Max => None,
        },
        _ => None,
    };
    Ok(Node::Cast(Box::new(operand), cast_target_type(to)?, size, on_failure))
}

fn cast_target_type(written: &ast::DataType) -> Result<DataType> {
    use ast::DataType as Sql;
    Ok(match written {
        Sql::Boolean | Sql::Bool => DataType::Boolean,
        Sql::TinyInt(_) => DataType::TinyInt,
        Sql::SmallInt(_) => DataType::SmallInt,
        Sql::Int(_) | Sql::Integer(_) => DataType::Int,
        Sql::BigInt(_) => DataType::BigInt,
        Sql::Float(_) | Sql::Real => DataType::Float,
        Sql::Double(_) | Sql::DoublePrecision => DataType::Double,
        Sql::Char(_) | Sql::Character(_) | Sql::Varchar(_) | Sql::String(_) => DataType::String,
        Sql::Date => DataType::Date,
        Sql::Timestamp(_, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => DataType::Timestamp,
        Sql::Decimal(digits) | Sql::Dec(digits) | Sql::Numeric(digits) => match *digits {
            ExactNumberInfo::None => DataType::Decimal { precision: 10, scale: 0 },
            ExactNumberInfo::Precision(precision @ 1..=38) => {
                DataType::Decimal { precision: precision as u8, scale: 0 }
            }
            ExactNumberInfo::PrecisionAndScale(precision @ 1..=38, scale)
                if (0..=precision as i64).contains(&scale) =>
            {
                DataType::Decimal { precision: precision as u8, scale: scale as u8 }
            }
            _ => {
                return Err(Error::usage(format!("there is no {written}"))
                    .help("a decimal has 1 to 38 digits, and no more than those after the point"));
            }
        },
        _ => {
            return Err(Error::usage("CAST does not take this type").help(
                "use BOOLEAN, TINYINT, SMALLINT, INT, BIGINT, FLOAT, DOUBLE, DECIMAL, VARCHAR, DATE or TIMESTAMP",
            ));
        }
    })
}
