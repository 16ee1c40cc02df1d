//! Keeps Apache Paimon lake tables equal to live databases, exactly once.
//!
//! The supported interface is the command line, which [`main`] runs. `docs/architecture.md` maps the modules.

mod allocator;
mod catalogs;
mod changelog;
mod cli;
mod connector;
mod environment;
mod error;
mod events;
mod expression;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod kafka_client;
mod logging;
mod pipeline;
mod query;
mod registry;
mod routing;
mod schema_registry;
mod serve;
mod settings;
#[cfg(test)]
mod simulation;
mod sinks;
mod sources;
mod status;
mod storage;
mod table;
mod table_id;
mod units;
mod verify;

pub use cli::main;

/// A checkpoint record in `tests/stored`.
#[cfg(test)]
fn stored_record(name: &str) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(format!("tests/stored/{name}")).unwrap()).unwrap()
}
