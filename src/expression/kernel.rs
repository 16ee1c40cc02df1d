//! Wraps inlet's functions so that DataFusion can run them. Few of DataFusion's own functions behave as Flink CDC's do.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{DataType as Arrow, Field};
use datafusion::config::ConfigOptions;
use datafusion::error::DataFusionError;
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use datafusion::scalar::ScalarValue;

use crate::error::{Error, Result};

/// An array with a value for each row, or with a single value that applies to all rows.
#[derive(Clone)]
pub struct Values {
    pub array: ArrayRef,
    pub is_scalar: bool,
}

impl arrow::array::Datum for Values {
    fn get(&self) -> (&dyn Array, bool) {
        (&*self.array, self.is_scalar)
    }
}

impl Values {
    pub fn per_row(array: ArrayRef) -> Self {
        Self { array, is_scalar: false }
    }

    pub fn scalar(array: ArrayRef) -> Self {
        Self { array, is_scalar: true }
    }

    pub fn from_columnar(value: ColumnarValue) -> Result<Self> {
        match value {
            ColumnarValue::Array(array) => Ok(Self::per_row(array)),
            ColumnarValue::Scalar(scalar) => scalar.to_array().map(Self::scalar).map_err(from_datafusion),
        }
    }

    pub fn index(&self, row: usize) -> usize {
        if self.is_scalar { 0 } else { row }
    }

    /// An array of `rows` values, in which a single value is repeated.
    pub fn broadcast(&self, rows: usize) -> Result<ArrayRef> {
        if !self.is_scalar || rows == 1 {
            return Ok(self.array.clone());
        }
        Ok(take(&self.array, &UInt32Array::from_value(0, rows), None)?)
    }
}

/// Takes the values of the arguments, and the number of rows, which is never 0.
type Compute = dyn Fn(&[Values], usize) -> Result<Values> + Send + Sync;

pub fn kernel_call(
    arguments: Vec<PhysicalExprRef>,
    result: Arrow,
    compute: impl Fn(&[Values], usize) -> Result<Values> + Send + Sync + 'static,
) -> PhysicalExprRef {
    static OPTIONS: LazyLock<Arc<ConfigOptions>> = LazyLock::new(Arc::default);
    let field = Arc::new(Field::new(NAME, result.clone(), true));
    let kernel =
        Kernel { compute: Box::new(compute), result, signature: Signature::variadic_any(Volatility::Volatile) };
    Arc::new(ScalarFunctionExpr::new(NAME, Arc::new(ScalarUDF::from(kernel)), arguments, field, OPTIONS.clone()))
}

/// Recovers the error that one of our kernels has returned. Any other DataFusion error is a bug in inlet.
pub fn from_datafusion(error: DataFusionError) -> Error {
    match error {
        DataFusionError::External(cause) => cause.downcast().map_or_else(Error::internal, |error| *error),
        other => Error::internal(other),
    }
}

const NAME: &str = "kernel";

struct Kernel {
    compute: Box<Compute>,
    result: Arrow,
    signature: Signature,
}

impl ScalarUDFImpl for Kernel {
    fn name(&self) -> &str {
        NAME
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[Arrow]) -> Result<Arrow, DataFusionError> {
        Ok(self.result.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue, DataFusionError> {
        if call.number_rows == 0 {
            return Ok(ColumnarValue::Array(arrow::array::new_empty_array(&self.result)));
        }
        let arguments = call.args.into_iter().map(Values::from_columnar).collect::<Result<Vec<_>>>();
        match arguments.and_then(|arguments| (self.compute)(&arguments, call.number_rows)) {
            Ok(Values { array, is_scalar: true }) => ScalarValue::try_from_array(&array, 0).map(ColumnarValue::Scalar),
            Ok(Values { array, .. }) => Ok(ColumnarValue::Array(array)),
            Err(error) => Err(DataFusionError::External(Box::new(error))),
        }
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAME)
    }
}

/// Closures cannot be compared, so each kernel equals only itself.
impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Kernel {}

impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.result.hash(state);
    }
}
