//! Parses as much of MySQL's and MariaDB's SQL as is needed to follow a table. The parser never guesses the meaning of
//! a statement that it does not fully understand.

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
