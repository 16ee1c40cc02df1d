//! Logical operators and conditional expressions, such as AND, OR and CASE. A branch that a row does not take cannot
//! cause an error for that row.

use std::sync::Arc;

use arrow::array::AsArray;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, CaseExpr, IsNotNullExpr};

use super::comparison::equal;
use super::{Function, UNLIMITED, function};
use crate::changelog::{DataType, DeclaredSize};
use crate::error::Result;
use crate::expression::call::Call;
use crate::expression::coerce::common_type;
use crate::expression::kernel::from_datafusion;
use crate::expression::term::{Term, boolean_array, true_rows};

pub const OPERATORS: &[Function] = &[
    function("AND", 2..=UNLIMITED, |call| and_all(conditions(call)?)),
    function("OR", 2..=UNLIMITED, |call| combine_conditions(Operator::Or, &conditions(call)?)),
    function("NOT", 1..=1, |call| call.boolean(0).map(not)),
    function("IS TRUE", 1..=1, |call| call.boolean(0).map(is_true_term)),
    function("IS FALSE", 1..=1, |call| call.boolean(0).map(not).map(is_true_term)),
    function("CASE WHEN", 2..=UNLIMITED, |call| case(call, 0, |call, nth| call.boolean(nth))),
    function("CASE", 3..=UNLIMITED, |call| {
        case(call, 1, |call, nth| equal(call.argument(0)?, call.argument(nth)?, call))
    }),
];

pub const FUNCTIONS: &[Function] = &[
    function("IF", 3..=3, |call| case(call, 0, |call, nth| call.boolean(nth))),
    function("COALESCE", 1..=UNLIMITED, coalesce),
    function("IFNULL", 2..=2, coalesce),
    function("NULLIF", 2..=2, |call| {
        let differs = not(is_true_term(equal(call.argument(0)?, call.argument(1)?, call)?));
        case_with_common_type(call, vec![call.argument(0)?], vec![differs])
    }),
];

fn conditions(call: &Call) -> Result<Vec<Term>> {
    (0..call.argument_count()).map(|nth| call.boolean(nth)).collect()
}

pub fn not(term: Term) -> Term {
    Term::by_column(vec![term], DataType::Boolean, |values, _| {
        Ok(Arc::new(arrow::compute::not(values[0].array.as_boolean())?))
    })
}

fn is_true_term(term: Term) -> Term {
    Term::by_column(vec![term], DataType::Boolean, |values, _| {
        Ok(boolean_array(true_rows(values[0].array.as_boolean())))
    })
}

pub fn and_all(conditions: Vec<Term>) -> Result<Term> {
    combine_conditions(Operator::And, &conditions)
}

/// Combines the conditions with `operator` in a balanced tree, so that a long list does not nest deeply.
fn combine_conditions(operator: Operator, conditions: &[Term]) -> Result<Term> {
    let (left, mut right) = match conditions.split_at(conditions.len() / 2) {
        ([], [only]) => return Ok(only.clone()),
        (left, right) => (combine_conditions(operator, left)?, combine_conditions(operator, right)?),
    };
    if right.may_fail {
        let decides = is_true_term(if operator == Operator::Or { left.clone() } else { not(left.clone()) });
        right = case_when(vec![right], vec![not(decides)], DataType::Boolean)?;
    }
    let physical = BinaryExpr::new(left.physical.clone(), operator, right.physical.clone());
    Ok(Term::from_parts(&[left, right], DataType::Boolean, Arc::new(physical)))
}

/// Builds a CASE expression. The arguments from index `first` on are WHEN and THEN pairs, followed by an optional ELSE.
fn case(call: &mut Call, first: usize, condition: fn(&mut Call, usize) -> Result<Term>) -> Result<Term> {
    let (mut conditions, mut results) = (Vec::new(), Vec::new());
    for nth in (first..call.argument_count()).step_by(2) {
        if nth + 1 < call.argument_count() {
            conditions.push(condition(call, nth)?);
        }
        results.push(call.argument((nth + 1).min(call.argument_count() - 1))?);
    }
    case_with_common_type(call, results, conditions)
}

fn coalesce(call: &mut Call) -> Result<Term> {
    let is_present = |value: &Term| {
        Term::from_parts(
            std::slice::from_ref(value),
            DataType::Boolean,
            Arc::new(IsNotNullExpr::new(value.physical.clone())),
        )
    };
    let conditions = call.arguments.iter().take(call.argument_count().max(2) - 1).map(is_present).collect();
    case_with_common_type(call, call.arguments.clone(), conditions)
}

/// Builds an expression that returns the result for the first true condition. If there is one more result than there
/// are conditions, the last result is the ELSE.
fn case_when(results: Vec<Term>, conditions: Vec<Term>, data_type: DataType) -> Result<Term> {
    let arms = conditions.iter().zip(&results).map(|(when, then)| (when.physical.clone(), then.physical.clone()));
    let otherwise = results.get(conditions.len()).map(|result| result.physical.clone());
    let physical = CaseExpr::try_new(None, arms.collect(), otherwise).map_err(from_datafusion)?;
    Ok(Term::from_parts(&[results, conditions].concat(), data_type, Arc::new(physical)))
}

fn case_with_common_type(call: &mut Call, results: Vec<Term>, conditions: Vec<Term>) -> Result<Term> {
    let common = common_type(&results)?;
    let typed = || results.iter().filter(|result| !result.is_untyped_null);
    if typed().next().is_none() {
        return Ok(Term::untyped_null());
    }
    let digits = |result: &Term| if let Some(DeclaredSize::Digits(digits)) = result.size { Some(digits) } else { None };
    let size = typed().map(digits).reduce(|left, right| Some(left?.max(right?))).flatten().map(DeclaredSize::Digits);
    Ok(case_when(call.widen_all(results, &common)?, conditions, common)?.with_size(size))
}
