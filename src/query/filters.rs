//! Extracts the conditions of a WHERE clause that can prune a scan. DataFusion still applies the whole clause to the
//! rows.

use arrow::datatypes::Schema;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

use crate::changelog::Datum;
use crate::table::read::{Condition, Filter};

pub fn translate(schema: &Schema, conjuncts: &[Expr]) -> Filter {
    Filter(conjuncts.iter().filter_map(|conjunct| pruning_condition(schema, conjunct)).collect())
}

fn pruning_condition(schema: &Schema, expr: &Expr) -> Option<(usize, Condition)> {
    match expr {
        Expr::InList(list) if !list.negated => {
            let column = column_index(schema, &list.expr)?;
            let values: Option<Vec<_>> = list.list.iter().map(|item| pruning_literal(schema, column, item)).collect();
            Some((column, Condition::one_of(values?)))
        }
        // The optimizer turns a short IN list into a chain of ORs.
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            match (pruning_condition(schema, left)?, pruning_condition(schema, right)?) {
                ((index, Condition::OneOf(first)), (other, Condition::OneOf(second))) if index == other => {
                    Some((index, Condition::one_of([first, second].concat())))
                }
                _ => None,
            }
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            let column = column_index(schema, left)?;
            let value = pruning_literal(schema, column, right)?;
            match op {
                Operator::Eq => Some((column, Condition::OneOf(vec![value]))),
                Operator::Gt | Operator::GtEq => Some((column, Condition::AtLeast(value))),
                Operator::Lt | Operator::LtEq => Some((column, Condition::AtMost(value))),
                _ => None,
            }
        }
        _ => None,
    }
}

fn column_index(schema: &Schema, expr: &Expr) -> Option<usize> {
    schema.index_of(&expr.try_as_col()?.name).ok()
}

/// Returns the literal that a column is compared with, if it can be used to prune files. A float cannot be used,
/// because -0 and 0 are equal in SQL but are different keys.
fn pruning_literal(schema: &Schema, column: usize, expr: &Expr) -> Option<Datum<'static>> {
    let array = expr.as_literal()?.to_array().ok()?;
    let usable = array.data_type() == schema.field(column).data_type() && !array.data_type().is_floating();
    Some(Datum::at(&array, 0).into_owned()).filter(|value| usable && !value.is_null())
}
