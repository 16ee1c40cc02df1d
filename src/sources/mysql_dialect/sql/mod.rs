//! As much of MySQL's and MariaDB's SQL as following a table takes. What is not fully understood is never guessed at.

mod alter;
mod cursor;
mod definition;
mod lexer;
mod statement;
mod writes;

pub use alter::{Clause, Place};
pub use definition::{ColumnDefinition, ForeignKey, Literal, TableDefinition};
pub use lexer::{SqlMode, Token, tokens};
pub use statement::{Statement, classify};
pub use writes::{RoutineKind, Verb, Writes};
