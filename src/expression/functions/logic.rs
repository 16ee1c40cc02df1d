//! Logical operators and conditional expressions, such as AND, OR and CASE. A branch that a row does not take cannot
//! cause an error for that row.

use std::sync::Arc;

use arrow::array::AsArray;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, CaseExpr, IsNotNullExpr};

use super::comparison::equal;
use super::{Function, MANY, function};
use crate::changelog::{DataType, Size};
use crate::error::Result;
use crate::expression::call::Call;
use crate::expression::coerce::common_type;
use crate::expression::kernel::from_datafusion;
use crate::expression::term::{Term, booleans, is_true};

pub const OPERATORS: &[Function] = &[
    function("AND", 2..=MANY, |call| all(conditions(call)?)),
    function("OR", 2..=MANY, |call| joined(Operator::Or, &conditions(call)?)),
    function("NOT", 1..=1, |call| call.boolean(0).map(not)),
    function("IS TRUE", 1..=1, |call| call.boolean(0).map(holds)),
    function("IS FALSE", 1..=1, |call| call.boolean(0).map(not).map(holds)),
    function("CASE WHEN", 2..=MANY, |call| case(call, 0, |call, nth| call.boolean(nth))),
    function("CASE", 3..=MANY, |call| case(call, 1, |call, nth| equal(call.argument(0)?, call.argument(nth)?, call))),
];

pub const FUNCTIONS: &[Function] = &[
    function("IF", 3..=3, |call| case(call, 0, |call, nth| call.boolean(nth))),
    function("COALESCE", 1..=MANY, coalesce),
    function("IFNULL", 2..=2, coalesce),
    function("NULLIF", 2..=2, |call| {
        let differs = not(holds(equal(call.argument(0)?, call.argument(1)?, call)?));
        choice(call, vec![call.argument(0)?], vec![differs])
    }),
];

fn conditions(call: &Call) -> Result<Vec<Term>> {
    (0..call.count()).map(|nth| call.boolean(nth)).collect()
}

pub fn not(term: Term) -> Term {
    Term::by_column(vec![term], DataType::Boolean, |values, _| {
        Ok(Arc::new(arrow::compute::not(values[0].array.as_boolean())?))
    })
}

fn holds(term: Term) -> Term {
    Term::by_column(vec![term], DataType::Boolean, |values, _| Ok(booleans(is_true(values[0].array.as_boolean()))))
}

pub fn all(conditions: Vec<Term>) -> Result<Term> {
    joined(Operator::And, &conditions)
}

/// Combines the conditions with `operator` in a balanced tree, so that a long list does not nest deeply.
fn joined(operator: Operator, conditions: &[Term]) -> Result<Term> {
    let (left, mut right) = match conditions.split_at(conditions.len() / 2) {
        ([], [only]) => return Ok(only.clone()),
        (left, right) => (joined(operator, left)?, joined(operator, right)?),
    };
    if right.may_fail {
        let decides = holds(if operator == Operator::Or { left.clone() } else { not(left.clone()) });
        right = first_that_holds(vec![right], vec![not(decides)], DataType::Boolean)?;
    }
    let physical = BinaryExpr::new(left.physical.clone(), operator, right.physical.clone());
    Ok(Term::of_parts(&[left, right], DataType::Boolean, Arc::new(physical)))
}

/// Builds a CASE expression. The arguments from index `first` on are WHEN and THEN pairs, followed by an optional ELSE.
fn case(call: &mut Call, first: usize, condition: fn(&mut Call, usize) -> Result<Term>) -> Result<Term> {
    let (mut conditions, mut results) = (Vec::new(), Vec::new());
    for nth in (first..call.count()).step_by(2) {
        if nth + 1 < call.count() {
            conditions.push(condition(call, nth)?);
        }
        results.push(call.argument((nth + 1).min(call.count() - 1))?);
    }
    choice(call, results, conditions)
}

fn coalesce(call: &mut Call) -> Result<Term> {
    let is_present = |value: &Term| {
        Term::of_parts(
            std::slice::from_ref(value),
            DataType::Boolean,
            Arc::new(IsNotNullExpr::new(value.physical.clone())),
        )
    };
    let conditions = call.arguments.iter().take(call.count().max(2) - 1).map(is_present).collect();
    choice(call, call.arguments.clone(), conditions)
}

/// Builds an expression that returns the result for the first true condition. If there is one more result than there
/// are conditions, the last result is the ELSE.
fn first_that_holds(results: Vec<Term>, conditions: Vec<Term>, data_type: DataType) -> Result<Term> {
    let arms = conditions.iter().zip(&results).map(|(when, then)| (when.physical.clone(), then.physical.clone()));
    let otherwise = results.get(conditions.len()).map(|result| result.physical.clone());
    let physical = CaseExpr::try_new(None, arms.collect(), otherwise).map_err(from_datafusion)?;
    Ok(Term::of_parts(&[results, conditions].concat(), data_type, Arc::new(physical)))
}

fn choice(call: &mut Call, results: Vec<Term>, conditions: Vec<Term>) -> Result<Term> {
    let common = common_type(&results)?;
    let typed = || results.iter().filter(|result| !result.is_untyped);
    if typed().next().is_none() {
        return Ok(Term::untyped_null());
    }
    let digits = |result: &Term| if let Some(Size::Digits(digits)) = result.size { Some(digits) } else { None };
    let size = typed().map(digits).reduce(|left, right| Some(left?.max(right?))).flatten().map(Size::Digits);
    Ok(first_that_holds(call.widened(results, &common)?, conditions, common)?.sized(size))
}
