//! The sources of changes. Each source decodes its own events into the common types of [`crate::changelog`].

mod columns;
mod database;
mod dead_letters;
mod documents;
mod file;
mod formats;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod kafka;
mod mapping;
#[cfg(test)]
mod model;
mod mongodb;
mod mysql;
mod mysql_dialect;
mod postgres;
mod pulsar;
mod queue;
mod rows;
mod tls;
#[cfg(test)]
mod toy;
mod url;
mod values;

#[cfg(test)]
pub use model::ModelSource;
