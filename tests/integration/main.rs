//! The `inlet` binary against real servers, judged by Apache Paimon's readers. `scripts/test` fetches both.

// Helpers outside `#[test]` functions fail the same way as the tests that call them.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod bank;
mod cases;
mod commands;
mod errors;
mod fencing;
mod files;
mod histories;
mod install;
mod mysql;
mod object_store;
mod postgres;
mod scale;
mod stored;
mod support;
mod values;
