//! The sinks. `stream` holds the code that all message-based sinks share. Every other folder is one sink.

mod kafka;
pub mod lake;
mod stream;
#[cfg(test)]
mod toy;
mod values;

pub use stream::lines::JsonLinesFormatter;
