//! A typed part of an expression, and how it is computed for a batch.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::Schema;
use datafusion::physical_expr::{PhysicalExprRef, expressions};
use datafusion::scalar::ScalarValue;

pub use super::kernel::Values;
use super::kernel::{from_datafusion, kernel_call};
use crate::changelog::{ColumnBuilder, DataType, Datum, DeclaredSize, constant_array};
use crate::error::{Error, Result};

/// The size limit for one column of one batch. It is needed because Arrow's offsets have 31 bits.
const MAX_COLUMN_BYTES: usize = 1 << 30;

pub fn check_length(bytes: usize) -> Result<()> {
    let too_long = || Error::data("the results for one batch are over 1 GiB").help("compute shorter values");
    if bytes > MAX_COLUMN_BYTES { Err(too_long()) } else { Ok(()) }
}

/// The arguments of a function, in one row.
#[derive(Clone, Copy)]
pub struct RowArguments<'a>(pub &'a [Datum<'a>]);

impl<'a> RowArguments<'a> {
    pub fn text(self, nth: usize) -> &'a str {
        if let Some(Datum::Text(text)) = self.0.get(nth) { text } else { "" }
    }

    pub fn bytes(self, nth: usize) -> &'a [u8] {
        if let Some(Datum::Bytes(bytes)) = self.0.get(nth) { bytes } else { self.text(nth).as_bytes() }
    }

    pub fn integer(self, nth: usize) -> i64 {
        if let Some(Datum::Integer(number)) = self.0.get(nth) { *number } else { 0 }
    }
}

#[derive(Clone)]
pub struct Term {
    pub data_type: DataType,
    pub size: Option<DeclaredSize>,
    /// Whether the term is a bare `NULL`, which can take any type.
    pub is_untyped_null: bool,
    /// Whether computing the term can fail. If so, it must not be computed for rows that do not need its result.
    pub may_fail: bool,
    /// How many terms are run to compute this one. A term that is used twice counts twice.
    pub steps: usize,
    constant: Option<ArrayRef>,
    /// Computes the term from a batch whose first column is the current time, followed by the columns that the whole
    /// expression reads.
    pub physical: PhysicalExprRef,
}

impl Term {
    fn new(data_type: DataType, physical: PhysicalExprRef) -> Self {
        Self { data_type, size: None, is_untyped_null: false, may_fail: false, steps: 1, constant: None, physical }
    }

    pub fn input(nth: usize, data_type: DataType) -> Self {
        Self::new(data_type, Arc::new(expressions::Column::new("input", nth + 1)))
    }

    /// A term that is never folded into a constant. `compute` gets the time in milliseconds, and the number of rows.
    pub fn volatile(
        data_type: DataType,
        compute: impl Fn(i64, usize) -> Result<Values> + Send + Sync + 'static,
    ) -> Self {
        let clock = Arc::new(expressions::Column::new("clock", 0));
        let kernel =
            move |values: &[Values], rows| compute(RowArguments(&[Datum::at(&values[0].array, 0)]).integer(0), rows);
        Self::new(data_type.clone(), kernel_call(vec![clock], data_type.to_arrow(), kernel))
    }

    pub fn constant(value: &Datum, data_type: DataType) -> Result<Self> {
        Ok(Self::constant_from_array(constant_array(value, &data_type, 1)?, data_type))
    }

    pub fn null(data_type: DataType) -> Self {
        Self::constant_from_array(new_null_array(&data_type.to_arrow(), 1), data_type)
    }

    fn constant_from_array(array: ArrayRef, data_type: DataType) -> Self {
        let physical = match ScalarValue::try_from_array(&array, 0) {
            Ok(scalar) => expressions::lit(scalar),
            Err(_) => {
                let array = array.clone();
                kernel_call(Vec::new(), data_type.to_arrow(), move |_, _| Ok(Values::scalar(array.clone())))
            }
        };
        Self { constant: Some(array), ..Self::new(data_type, physical) }
    }

    /// A term that combines others, and is folded into a constant if they all are constants. `parts` lists each of them
    /// as often as `physical` computes it.
    pub fn from_parts(parts: &[Term], data_type: DataType, physical: PhysicalExprRef) -> Self {
        let is_constant = parts.iter().all(|part| part.constant.is_some());
        let steps = parts.iter().fold(1, |steps, part| part.steps.saturating_add(steps));
        let may_fail = is_constant || parts.iter().any(|part| part.may_fail);
        let term = Self { may_fail, steps, ..Self::new(data_type, physical) };
        let one_row = || {
            let options = RecordBatchOptions::new().with_row_count(Some(1));
            term.evaluate(&RecordBatch::try_new_with_options(Arc::new(Schema::empty()), Vec::new(), &options)?)
        };
        // A constant expression that fails is left unfolded, because it may be in a branch that no row takes.
        match is_constant.then(one_row) {
            Some(Ok(array)) => Self::constant_from_array(array, term.data_type),
            _ => term,
        }
    }

    /// A term that calls `kernel` once for each batch. `kernel` gets the values of all arguments, and the number of
    /// rows to return.
    pub fn by_column(
        arguments: Vec<Term>,
        data_type: DataType,
        kernel: impl Fn(&[Values], usize) -> Result<ArrayRef> + Send + Sync + 'static,
    ) -> Self {
        let physical = kernel_call(
            arguments.iter().map(|argument| argument.physical.clone()).collect(),
            data_type.to_arrow(),
            move |values, rows| {
                let is_scalar = values.iter().all(|argument| argument.is_scalar);
                Ok(Values { array: kernel(values, if is_scalar { 1 } else { rows })?, is_scalar })
            },
        );
        Self::from_parts(&arguments, data_type, physical)
    }

    /// A term that calls `function` for each row. The result is NULL wherever an argument is NULL.
    pub fn by_row(
        arguments: Vec<Term>,
        data_type: DataType,
        function: impl for<'a> Fn(RowArguments<'a>) -> Result<Datum<'a>> + Send + Sync + 'static,
    ) -> Self {
        Self::by_row_with_nulls(arguments, data_type, move |row| {
            if row.0.iter().any(Datum::is_null) { Ok(Datum::Null) } else { function(row) }
        })
    }

    pub fn by_row_with_nulls(
        arguments: Vec<Term>,
        data_type: DataType,
        function: impl for<'a> Fn(RowArguments<'a>) -> Result<Datum<'a>> + Send + Sync + 'static,
    ) -> Self {
        let term = Self::by_column(arguments, data_type.clone(), move |values, rows| {
            let (mut results, mut bytes) = (ColumnBuilder::new(&data_type, rows, 0), 0);
            let mut arguments = Vec::from_iter(values.iter().map(|argument| Datum::at_nested(&argument.array, 0)));
            for row in 0..rows {
                for (argument, values) in arguments.iter_mut().zip(values).filter(|(_, values)| !values.is_scalar) {
                    *argument = Datum::at_nested(&values.array, row);
                }
                bytes += results.push(&function(RowArguments(&arguments))?)?;
                check_length(bytes)?;
            }
            results.finish()
        });
        term.fallible()
    }

    pub fn fallible(self) -> Self {
        Self { may_fail: self.constant.is_none(), ..self }
    }

    pub fn with_size(self, size: Option<DeclaredSize>) -> Self {
        Self { size, ..self }
    }

    pub fn untyped_null() -> Self {
        Self { is_untyped_null: true, ..Self::null(DataType::String) }
    }

    pub fn as_constant(&self) -> Option<Datum<'_>> {
        self.constant.as_ref().map(|array| Datum::at_nested(array, 0))
    }

    pub fn evaluate(&self, batch: &RecordBatch) -> Result<ArrayRef> {
        Values::from_columnar(self.physical.evaluate(batch).map_err(from_datafusion)?)?.broadcast(batch.num_rows())
    }
}

/// The rows whose value is TRUE, rather than FALSE or NULL.
pub fn true_rows(values: &BooleanArray) -> BooleanBuffer {
    values.nulls().map_or_else(|| values.values().clone(), |nulls| values.values() & nulls.inner())
}

pub fn boolean_array(values: BooleanBuffer) -> ArrayRef {
    Arc::new(BooleanArray::new(values, None))
}
