//! Makes integer arithmetic fail on overflow. DataFusion's own `+`, `-` and `*` wrap around.

use arrow::array::Datum;
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, ExprSchemable, LogicalPlan, Operator, ReturnFieldArgs, ScalarFunctionArgs,
    ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::physical_expr_common::datum::apply;

use super::{rewrite_expressions, to_datafusion_error};
use crate::error::Error;

/// The rule has to run after type coercion, which gives both operands of an operator the same type.
#[derive(Debug)]
pub struct CheckOverflow;

impl AnalyzerRule for CheckOverflow {
    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        rewrite_expressions(plan, check_overflow)
    }

    fn name(&self) -> &str {
        "check_overflow"
    }
}

fn check_overflow(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let (operator, left, right) = match &expr {
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: op @ (Operator::Plus | Operator::Minus | Operator::Multiply),
            right,
        }) => (*op, Some(left), right),
        Expr::Negative(operand) => (Operator::Minus, None, operand),
        _ => return Ok(Transformed::no(expr)),
    };
    let data_type = right.get_type(schema)?;
    if !data_type.is_integer() || expr.get_type(schema)? != data_type {
        return Ok(Transformed::no(expr));
    }
    let left = match left {
        Some(left) => Expr::clone(left),
        None => lit(ScalarValue::new_zero(&data_type)?),
    };
    let function = CheckedOperator { operator, data_type, signature: Signature::any(2, Volatility::Immutable) };
    Ok(Transformed::yes(ScalarUDF::new_from_impl(function).call(vec![left, Expr::clone(right)])))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct CheckedOperator {
    operator: Operator,
    data_type: DataType,
    signature: Signature,
}

impl ScalarUDFImpl for CheckedOperator {
    fn name(&self) -> &str {
        match self.operator {
            Operator::Plus => "checked_add",
            Operator::Minus => "checked_subtract",
            _ => "checked_multiply",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.data_type.clone())
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef> {
        let is_nullable = call.arg_fields.iter().any(|field| field.is_nullable());
        Ok(Field::new(self.name(), self.data_type.clone(), is_nullable).into())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let [left, right] = &call.args[..] else {
            return Err(to_datafusion_error(Error::internal("an operator needs two operands")));
        };
        let compute = |left: &dyn Datum, right: &dyn Datum| match self.operator {
            Operator::Plus => numeric::add(left, right),
            Operator::Minus => numeric::sub(left, right),
            _ => numeric::mul(left, right),
        };
        apply(left, right, compute).map_err(|error| {
            let cause = format!("the result does not fit in {}: {}", self.data_type, error.find_root().message());
            to_datafusion_error(
                Error::data(cause).help("compute in decimals: write an operand as CAST(… AS DECIMAL(38, 0))"),
            )
        })
    }
}
