//! The SQL expressions of projections and filters. They have Flink CDC's functions and result types, with SQL
//! semantics.
//!
//! Text is parsed into a [`Syntax`], which is independent of any table. Binding a [`Syntax`] to a table's columns gives
//! an [`Expression`], which DataFusion evaluates for a batch. `docs/expressions.md` is the manual.

mod bind;
mod bound;
mod call;
mod coerce;
mod date_pattern;
mod exact_decimal;
mod functions;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod kernel;
mod lower;
mod parse;
mod syntax;
mod term;
#[cfg(test)]
mod tests;
mod zone;

pub use bound::Expression;
pub use parse::{ProjectionItem, parse_expression, parse_projection};
pub use syntax::Syntax;
pub use zone::{Zone, parse_zone, system_zone};

use crate::settings::Secret;

/// The settings that a result may depend on.
#[derive(Clone, Debug)]
pub struct ExpressionContext {
    pub zone: Zone,
    /// The maximum precision of a computed decimal, 19 or 38. An expression that reads a wider decimal always gets 38.
    pub max_decimal_precision: u8,
    pub hash_key: Option<Secret>,
}
