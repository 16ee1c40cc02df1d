//! Binds a syntax tree to one table's columns: each node gets its type, and the code that computes it.

use super::call::Call;
use super::exact_decimal::ExactDecimal;
use super::functions::{cast_to_column_type, cast_with, has_microseconds};
use super::syntax::{Node, Syntax};
use super::term::Term;
use super::{Expression, ExpressionContext};
use crate::changelog::{Column, DataType, Datum};
use crate::error::{Error, Result, closest_match};

/// The limit on [`Term::steps`]. `BETWEEN` and `CASE x` compute their operand more than once, so nesting them
/// multiplies the work.
const MAX_STEPS: usize = 100_000;

/// What a result depends on, besides columns.
#[derive(Clone, Copy, Default)]
pub struct Dependencies {
    pub clock_or_random: bool,
    pub zone: bool,
    pub hash_key: bool,
}

struct Binder<'a> {
    columns: &'a [Column],
    /// The indexes of the columns that the expression reads, in ascending order.
    inputs: Vec<usize>,
    context: ExpressionContext,
    dependencies: Dependencies,
}

impl Syntax {
    /// Resolves the expression's column names against `columns`. If several columns have the same name, the expression
    /// refers to the first.
    pub fn bind(&self, columns: &[Column], context: &ExpressionContext) -> Result<Expression> {
        let mut binder =
            Binder { columns, inputs: Vec::new(), context: context.clone(), dependencies: Dependencies::default() };
        let names = self.columns();
        let inputs = names.iter().map(|name| binder.index_of(name)).collect::<Result<Vec<_>>>();
        let mut inputs = inputs
            .map_err(|error| if self.as_column().is_some() { error } else { error.with_context(self.0.quoted()) })?;
        inputs.sort_unstable();
        binder.inputs = inputs.clone();
        // Computed decimals have at most 19 digits by default. The limit is 38 if a column or a literal has more
        // digits.
        if binder.reads_a_wider_decimal(&self.0) {
            binder.context.max_decimal_precision = 38;
        }
        let mut term = binder.bind(&self.0)?;
        if self.as_column().is_none() {
            let reads_microseconds = inputs.iter().any(|&index| has_microseconds(&columns[index].element().data_type));
            term = cast_to_column_type(term, binder.context.max_decimal_precision, reads_microseconds);
        }
        let input_columns = inputs.iter().map(|&index| columns[index].clone()).collect();
        Ok(Expression {
            syntax: self.clone(),
            term,
            inputs,
            input_columns,
            dependencies: binder.dependencies,
            redacted_error_key: None,
        })
    }
}

impl Binder<'_> {
    fn index_of(&self, name: &str) -> Result<usize> {
        let names = || self.columns.iter().map(|column| column.name.as_str());
        names().position(|known| known == name).ok_or_else(|| {
            let suggestion =
                names().find(|known| known.eq_ignore_ascii_case(name)).or_else(|| closest_match(name, names()));
            Error::usage(format!("there is no column `{name}`")).help(match suggestion {
                Some(suggestion) => format!("did you mean `{suggestion}`?"),
                None => format!("the columns are {}", Vec::from_iter(names()).join(", ")),
            })
        })
    }

    fn reads_a_wider_decimal(&self, root: &Node) -> bool {
        let mut found = false;
        root.visit(&mut |node| {
            let term = match node {
                Node::Column(name) => self.column(name),
                Node::Number(digits) => number_literal(digits),
                _ => return,
            };
            found |= term.is_ok_and(|term| max_decimal_precision(&term.data_type) > self.context.max_decimal_precision);
        });
        found
    }

    fn bind(&mut self, node: &Node) -> Result<Term> {
        let arguments = match node {
            Node::Cast(operand, ..) => vec![self.bind(operand)?],
            Node::Call(_, arguments) => arguments.iter().map(|argument| self.bind(argument)).collect::<Result<_>>()?,
            _ => Vec::new(),
        };
        self.bind_with_arguments(node, arguments).map_err(|error| {
            let help = error.remedy().unwrap_or("docs/expressions.md says what each function takes");
            Error::usage(&error).help(help).with_context(node.quoted())
        })
    }

    fn bind_with_arguments(&mut self, node: &Node, arguments: Vec<Term>) -> Result<Term> {
        let mut call = Call { arguments, context: &self.context, dependencies: &mut self.dependencies };
        let term = match node {
            Node::Column(name) => self.column(name),
            Node::Null => Ok(Term::untyped_null()),
            Node::Boolean(value) => Term::constant(&Datum::Boolean(*value), DataType::Boolean),
            Node::Number(digits) => number_literal(digits),
            Node::Text(text) => Term::constant(&Datum::text(text), DataType::String),
            Node::Cast(_, to, size, on_failure) => cast_with(call.argument(0)?, (to, *size), *on_failure, &mut call),
            Node::Call(function, _) => (function.bind)(&mut call),
        }?;
        if term.steps > MAX_STEPS {
            return Err(Error::usage("this takes too many steps for each row").help("nest CASE and BETWEEN less"));
        }
        Ok(term)
    }

    fn column(&self, name: &str) -> Result<Term> {
        let index = self.index_of(name)?;
        let Column { data_type, size, .. } = self.columns[index].clone();
        Ok(Term::input(self.inputs.partition_point(|input| *input < index), data_type).with_size(size))
    }
}

fn max_decimal_precision(data_type: &DataType) -> u8 {
    match data_type {
        DataType::Decimal { precision, .. } => *precision,
        DataType::Array(element) => max_decimal_precision(element),
        DataType::Map(parts) => max_decimal_precision(&parts[1]),
        DataType::Row(members) => {
            members.iter().map(|member| max_decimal_precision(&member.data_type)).max().unwrap_or(0)
        }
        _ => 0,
    }
}

fn number_literal(digits: &str) -> Result<Term> {
    let exact = || {
        let exact = ExactDecimal::parse(digits)?;
        let data_type = DataType::decimal(exact.digits(), exact.scale)?;
        Some((Datum::Decimal(exact.unscaled.to_i128()?), data_type))
    };
    let typed = match digits.parse::<i64>() {
        Ok(whole) if i32::try_from(whole).is_ok() => Some((Datum::Integer(whole), DataType::Int)),
        Ok(whole) => Some((Datum::Integer(whole), DataType::BigInt)),
        Err(_) if digits.contains('E') => digits
            .parse::<f64>()
            .ok()
            .filter(|number| number.is_finite())
            .map(|number| (Datum::float(number), DataType::Double)),
        Err(_) => exact(),
    };
    let out_of_range = || {
        Error::usage("this number does not fit any numeric type").help("use at most 38 digits, or a DOUBLE as `1E40`")
    };
    typed.ok_or_else(out_of_range).and_then(|(value, data_type)| Term::constant(&value, data_type))
}
