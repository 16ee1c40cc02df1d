//! From changes in log order to sorted Parquet files.

mod absent;
mod buffer;
mod run;
mod statistics;

pub use absent::Earlier;
pub use buffer::Buffer;
pub(super) use run::RunWriter;
