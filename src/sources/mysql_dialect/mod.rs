//! MySQL's SQL, column types and spellings of values. The MySQL source needs them, and so do the message formats
//! (Canal, Maxwell, Debezium) that carry MySQL's statements and type names. Nothing here talks to a server.

mod doubles;
mod geometry;
pub mod sql;
mod types;

pub use doubles::double_text;
pub use geometry::spatial_text;
pub use types::{Capacity, ColumnType, Encoding};
