//! Parses as much of MySQL's and MariaDB's SQL as is needed to follow a table. The parser never guesses the meaning of
//! a statement that it does not fully understand.

mod alter;
mod cursor;
mod definition;
mod lexer;
mod partitions;
mod statement;
mod writes;

pub use alter::{AlterClause, ColumnPosition};
pub use definition::{ColumnDefinition, ForeignKey, Literal, TableDefinition};
pub use lexer::{SqlMode, Token, tokenize};
pub use partitions::{Partition, PartitionChange, PartitionFunction, PartitionValues, Partitioning, TO_DAYS_AT_EPOCH};
pub use statement::{Statement, classify, classify_row_move};
pub use writes::{RoutineKind, WriteKind, Writes};
