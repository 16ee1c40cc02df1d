//! An expression whose column names have been resolved against a table's schema. It computes one column from a batch of
//! that table's rows.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, NullArray, RecordBatch, new_empty_array};

use super::bind::Dependencies;
use super::functions::as_condition;
use super::syntax::{Node, Syntax, quoted};
use super::term::Term;
use crate::changelog::{Column, DataType, Datum, value_to_text};
use crate::error::{Error, Result};

#[derive(Clone)]
pub struct Expression {
    pub(super) syntax: Syntax,
    pub(super) term: Term,
    pub(super) inputs: Vec<usize>,
    /// The columns at `inputs`.
    pub(super) input_columns: Vec<Column>,
    pub(super) dependencies: Dependencies,
    /// Set if the expression reads a hidden (hashed or excluded) column. An error then identifies the row by these key
    /// columns, and leaves out the values that the expression read.
    pub(super) redacted_error_key: Option<Vec<(usize, Column)>>,
}

impl Expression {
    pub fn column(&self, name: impl Into<String>) -> Column {
        Column { name: name.into(), data_type: self.term.data_type.clone(), size: self.term.size }
    }

    /// Prepares the expression for use as a filter or a check, where a TINYINT counts as true unless it is 0, as in
    /// MySQL.
    pub fn into_condition(self) -> Self {
        Self { term: as_condition(self.term), ..self }
    }

    /// Makes the expression's errors leave out its input values. They identify the row by the columns in `key` instead.
    pub fn with_redacted_errors(self, key: Vec<(usize, Column)>) -> Self {
        Self { redacted_error_key: Some(key), ..self }
    }

    /// Whether the expression is the `HASH` of a column.
    pub fn is_hash_of_column(&self) -> bool {
        self.syntax.as_hashed_column().is_some()
    }

    pub fn data_type(&self) -> &DataType {
        &self.term.data_type
    }

    /// The indexes of the columns that the expression reads, in ascending order.
    pub fn inputs(&self) -> &[usize] {
        &self.inputs
    }

    /// The index of the column, if the expression is nothing but a column's name.
    pub fn passthrough_input(&self) -> Option<usize> {
        self.syntax.as_column().and(self.inputs.first().copied())
    }

    /// Returns the index of the input column if the expression is just that column or its hash. Distinct values of the
    /// column then give distinct results.
    pub fn one_to_one_input(&self) -> Option<usize> {
        match &self.syntax.0 {
            Node::Call(function, arguments)
                if matches!((function.name, &arguments[..]), ("HASH" | "SHA256", [Node::Column(_)])) =>
            {
                self.inputs.first().copied()
            }
            _ => self.passthrough_input(),
        }
    }

    /// Whether the same row may give another result next time, as with the clock or a random number.
    pub fn is_volatile(&self) -> bool {
        self.dependencies.clock_or_random
    }

    pub fn depends_on_zone(&self) -> bool {
        self.dependencies.zone
    }

    pub fn uses_hash_key(&self) -> bool {
        self.dependencies.hash_key
    }

    /// Computes the expression for each row. `columns` has one array for each column of the schema that the expression
    /// was bound to. Only the arrays at [`Self::inputs`] are read.
    pub fn evaluate(&self, columns: &[ArrayRef], rows: usize, now_millis: i64) -> Result<ArrayRef> {
        for (&index, column) in self.inputs.iter().zip(&self.input_columns) {
            if !columns
                .get(index)
                .is_some_and(|array| array.len() == rows && *array.data_type() == column.data_type.to_arrow())
            {
                return Err(Error::internal(format!("the values of `{}` are not as they were bound", column.name)));
            }
        }
        if rows == 0 {
            return Ok(new_empty_array(&self.data_type().to_arrow()));
        }
        let clock: ArrayRef = match self.is_volatile() {
            true => Arc::new(Int64Array::from_value(now_millis, rows)),
            false => Arc::new(NullArray::new(rows)),
        };
        let arrays = [clock].into_iter().chain(self.inputs.iter().map(|index| columns[*index].clone()));
        let batch = RecordBatch::try_from_iter_with_nullable(arrays.map(|array| ("", array, true)))?;
        self.term.evaluate(&batch).map_err(|error| self.add_failing_row(error, &batch, columns))
    }

    /// Adds the expression and the failing row to an error. Arrow's compute kernels do not report which row failed, so
    /// this bisects the batch to find it.
    fn add_failing_row(&self, error: Error, batch: &RecordBatch, columns: &[ArrayRef]) -> Error {
        let failure = |start: usize, end: usize| self.term.evaluate(&batch.slice(start, end - start)).err();
        let (mut start, mut end) = (0, batch.num_rows());
        while end - start > 1 {
            let middle = start.midpoint(end);
            (start, end) = if failure(start, middle).is_some() { (start, middle) } else { (middle, end) };
        }
        let value = |(array, column): (&ArrayRef, &Column)| {
            let text = value_to_text(&Datum::at_nested(array, start), &column.data_type);
            format!("{} is {}", column.name, quoted(&text))
        };
        let (values, error) = match (&self.redacted_error_key, failure(start, end)) {
            (Some(key), failed) => {
                let key = key.iter().filter_map(|(index, column)| Some(value((columns.get(*index)?, column))));
                (Vec::from_iter(key), redact_values(&failed.unwrap_or(error)))
            }
            // The error shows the input values unless the expression uses the hash key. A value that is hashed for the
            // lake has to stay out of the log too.
            (None, Some(error)) if !self.uses_hash_key() => {
                (Vec::from_iter(batch.columns()[1..].iter().zip(&self.input_columns).map(value)), error)
            }
            (None, _) => (Vec::new(), error),
        };
        let row = if values.is_empty() { String::new() } else { format!(" where {}", values.join(" and ")) };
        let error = error.with_context(format!("cannot compute {}{row}", self.syntax.0.quoted()));
        error.or_help("guard the expression with CASE or IF, or correct the row")
    }
}

/// Cuts an error's message off at the first quotation or number, since that may be a hidden value.
fn redact_values(error: &Error) -> Error {
    let text = error.to_string();
    let cut = match text.split_once(|character: char| "`'\"".contains(character) || character.is_numeric()) {
        Some((start, _)) => Error::new(error.kind(), format!("{start}(a hidden value)")),
        None => Error::new(error.kind(), text),
    };
    error.remedy().into_iter().fold(cut, Error::help)
}
