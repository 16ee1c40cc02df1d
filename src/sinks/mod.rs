//! Where changes go. A sink takes part in checkpoints as one side of a two-phase commit.

mod config;
pub mod lake;
mod stream;

pub use config::{LAKE, SinkConfig};
pub use stream::lines::Lines;
