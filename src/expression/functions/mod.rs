//! The SQL operators and functions. Each file has a table of the ones that it implements, with the code that binds each
//! of them. To *bind* a call is to check the types of its arguments, and to build the [`Term`] that evaluates it.
//!
//! `newer_text` has the string functions that Flink CDC has added since version 3.6.

mod arithmetic;
mod calendar;
mod cast;
mod clock;
mod collections;
mod comparison;
mod date_formats;
mod digests;
mod intervals;
mod java_text;
mod json;
mod like;
mod logic;
mod nested;
mod newer_text;
mod regex;
mod rounding;
mod similar;
mod text;
mod time_conversion;

use std::ops::RangeInclusive;

pub use cast::{OnFailure, as_condition, cast, cast_to_column_type, cast_with, decimal_to_float, has_microseconds};
pub use java_text::to_text;
pub use time_conversion::to_instant;

use super::call::Call;
use super::term::Term;
use crate::error::{Error, Result, closest_match};

const UNLIMITED: usize = usize::MAX;

const OPERATORS: [&[Function]; 9] = [
    arithmetic::OPERATORS,
    collections::OPERATORS,
    intervals::OPERATORS,
    nested::OPERATORS,
    like::OPERATORS,
    similar::OPERATORS,
    comparison::OPERATORS,
    logic::OPERATORS,
    text::OPERATORS,
];

const FUNCTIONS: [&[Function]; 12] = [
    calendar::FUNCTIONS,
    clock::FUNCTIONS,
    collections::FUNCTIONS,
    digests::FUNCTIONS,
    date_formats::FUNCTIONS,
    json::FUNCTIONS,
    logic::FUNCTIONS,
    newer_text::FUNCTIONS,
    nested::FUNCTIONS,
    regex::FUNCTIONS,
    rounding::FUNCTIONS,
    text::FUNCTIONS,
];

type Bind = fn(&mut Call) -> Result<Term>;

#[derive(Debug)]
pub struct Function {
    pub name: &'static str,
    arity: RangeInclusive<usize>,
    pub bind: Bind,
}

const fn function(name: &'static str, arity: RangeInclusive<usize>, bind: Bind) -> Function {
    Function { name, arity, bind }
}

impl Function {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        OPERATORS.into_iter().chain(FUNCTIONS).flatten()
    }

    /// Looks a function up by its name in upper case, and checks the number of its arguments.
    pub fn find(name: &str, arguments: usize) -> Result<&'static Self> {
        let Some(function) = Self::all().find(|known| known.name == name) else {
            let kind = if name.starts_with(char::is_alphabetic) { "function" } else { "operator" };
            let suggestion = closest_match(name, FUNCTIONS.into_iter().flatten().map(|known| known.name));
            return Err(Error::usage(format!("there is no {kind} `{name}`")).help(match suggestion {
                Some(suggestion) => format!("did you mean `{suggestion}`?"),
                None => format!("docs/expressions.md lists the {kind}s"),
            }));
        };
        let wanted = match function.arity.clone().into_inner() {
            _ if function.arity.contains(&arguments) => return Ok(function),
            (1, 1) => "1 argument".into(),
            (min, UNLIMITED) => format!("{min} or more arguments"),
            (min, max) if min == max => format!("{min} arguments"),
            (min, max) => format!("{min} to {max} arguments"),
        };
        Err(Error::usage(format!("{name} takes {wanted}, not {arguments}"))
            .help("docs/expressions.md says what each function takes"))
    }

    pub fn is_operator(&self) -> bool {
        OPERATORS.into_iter().flatten().any(|known| known.name == self.name)
    }
}
