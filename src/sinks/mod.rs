//! The sinks. `stream` holds the code that all message-based sinks share. Every other folder is one sink.

mod kafka;
pub mod lake;
mod stream;
#[cfg(test)]
mod toy;
mod values;

pub use stream::lines::Lines;

use crate::connector::SinkDescriptor;

/// Every type of sink, in the order of the reference page.
pub static ALL: &[&SinkDescriptor] = &[
    &lake::PAIMON,
    &lake::ICEBERG,
    &kafka::DESCRIPTOR,
    &values::DESCRIPTOR,
    #[cfg(test)]
    &toy::DESCRIPTOR,
];
