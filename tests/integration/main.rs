//! The `inlet` binary against real servers, judged by Apache Paimon's readers. `scripts/test` fetches both.

// Helpers outside `#[test]` functions fail the same way as the tests that call them.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod alterations;
mod bank;
mod cascades;
mod cases;
mod commands;
mod conformance;
mod connections;
mod debezium;
mod errors;
mod fencing;
mod files;
mod formats;
mod histories;
mod install;
mod kafka;
mod kafka_sink;
mod keyless;
mod ledger;
mod mongodb;
mod mysql;
mod object_store;
mod partial_rows;
mod postgres;
mod pulsar;
mod scale;
mod schema_changes;
mod stored;
mod support;
mod values;
