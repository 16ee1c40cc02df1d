//! The arguments of a function that is being bound, and the checks of their types.

use std::sync::{Arc, Mutex, PoisonError};

use super::bind::Dependencies;
use super::coerce::widen;
use super::functions::{as_condition, to_text};
use super::term::Term;
use super::{ExpressionContext, Zone};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};

pub struct Call<'a> {
    pub arguments: Vec<Term>,
    pub context: &'a ExpressionContext,
    pub dependencies: &'a mut Dependencies,
}

impl Call<'_> {
    pub fn argument_count(&self) -> usize {
        self.arguments.len()
    }

    /// Returns the pipeline's time zone, and notes that the result depends on it.
    pub fn zone(&mut self) -> Zone {
        self.dependencies.zone = true;
        self.context.zone
    }

    pub fn argument(&self, nth: usize) -> Result<Term> {
        self.arguments.get(nth).cloned().ok_or_else(|| Error::usage(format!("argument {} is missing", nth + 1)))
    }

    /// Returns argument `nth` if `accepts` returns true for its type. A bare NULL gets the type `null_type`. `wanted`
    /// describes the accepted types for the error message.
    pub fn typed_argument(
        &self,
        nth: usize,
        wanted: &str,
        null_type: DataType,
        accepts: fn(&DataType) -> bool,
    ) -> Result<Term> {
        match self.argument(nth)? {
            term if term.is_untyped_null => Ok(Term::null(null_type)),
            term if accepts(&term.data_type) => Ok(term),
            term => Err(Error::usage(format!("argument {} is {}, not {wanted}", nth + 1, term.data_type))
                .help("convert it with CAST")),
        }
    }

    pub fn boolean(&self, nth: usize) -> Result<Term> {
        let accepts = |data_type: &DataType| matches!(data_type, DataType::Boolean | DataType::TinyInt);
        self.typed_argument(nth, "a condition", DataType::Boolean, accepts).map(as_condition)
    }

    pub fn number(&self, nth: usize) -> Result<Term> {
        self.typed_argument(nth, "a number", DataType::Int, DataType::is_number)
    }

    pub fn integer(&self, nth: usize) -> Result<Term> {
        self.typed_argument(nth, "an integer", DataType::Int, DataType::is_integer)
    }

    pub fn integer_or(&self, nth: usize, default: i64) -> Result<Term> {
        if nth < self.argument_count() {
            self.integer(nth)
        } else {
            Term::constant(&Datum::Integer(default), DataType::BigInt)
        }
    }

    /// Returns argument `nth` as text. Numbers, booleans and times are converted as CAST does.
    pub fn text(&self, nth: usize) -> Result<Term> {
        Ok(to_text(self.typed_argument(nth, "text", DataType::String, |data_type| {
            !data_type.is_nested() && *data_type != DataType::Bytes
        })?))
    }

    pub fn text_or(&self, nth: usize, default: &str) -> Result<Term> {
        if nth < self.argument_count() {
            self.text(nth)
        } else {
            Term::constant(&Datum::text(default), DataType::String)
        }
    }

    /// Returns argument `nth` as it is if its type is BYTES. Any other value is converted to text as CAST does.
    pub fn text_or_bytes(&self, nth: usize) -> Result<Term> {
        self.argument(nth).map(|term| if term.data_type == DataType::Bytes { term } else { to_text(term) })
    }

    pub fn texts(&self) -> Result<Vec<Term>> {
        (0..self.argument_count()).map(|nth| self.text(nth)).collect()
    }

    pub fn widen_all(&mut self, terms: Vec<Term>, to: &DataType) -> Result<Vec<Term>> {
        terms.into_iter().map(|term| widen(term, to, self)).collect()
    }

    pub fn constant_integer(&self, nth: usize) -> Result<i64> {
        match self.integer(nth)?.as_constant() {
            Some(Datum::Integer(number)) => Ok(number),
            _ => Err(Error::usage(format!("argument {} is not a constant", nth + 1)).help("write a number there")),
        }
    }
}

/// A regular expression, a date pattern or a time zone, which is expensive to parse from its text. A constant is parsed
/// once. If the text varies by row, the last result is cached.
pub enum ParsedArgument<T> {
    Constant(Arc<T>),
    Varying { prepare: fn(&str) -> Result<T>, last: Mutex<Option<(String, Arc<T>)>> },
}

impl<T> ParsedArgument<T> {
    /// A constant `text` is parsed at once, so that a mistake in it is reported before any row is read.
    pub fn new(text: &Term, prepare: fn(&str) -> Result<T>) -> Result<Self> {
        Ok(match text.as_constant() {
            Some(Datum::Text(text)) => Self::Constant(Arc::new(prepare(&text)?)),
            _ => Self::Varying { prepare, last: Mutex::new(None) },
        })
    }

    pub fn get(&self, text: &str) -> Result<Arc<T>> {
        match self {
            Self::Constant(prepared) => Ok(prepared.clone()),
            Self::Varying { prepare, last } => match &mut *last.lock().unwrap_or_else(PoisonError::into_inner) {
                Some((known, prepared)) if known == text => Ok(prepared.clone()),
                last => Ok(last.insert((text.to_owned(), Arc::new(prepare(text)?))).1.clone()),
            },
        }
    }
}
