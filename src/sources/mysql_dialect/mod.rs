//! MySQL's SQL syntax, column types and text formats of values. They are used by the MySQL source, and by the message
//! formats (Canal, Maxwell, Debezium) that carry MySQL's statements and type names. Nothing here talks to a server.

mod doubles;
mod geometry;
pub mod sql;
mod types;

pub use doubles::double_text;
pub use geometry::spatial_text;
pub use types::{Capacity, ColumnType, Encoding};
