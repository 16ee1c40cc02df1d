//! Where changes come from. Each source decodes its own events into the one changelog.

mod columns;
mod database;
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
mod postgres;
mod pulsar;
mod queue;
mod rows;
mod tls;
mod url;
mod values;

use std::sync::Arc;

pub use columns::common_type;
pub use formats::UNAVAILABLE;
pub use kafka::{Member, Share};
#[cfg(test)]
pub use model::ModelSource;
pub use url::describe_location;

use crate::connector::{Defaults, Source};
use crate::error::{Error, Result};
use crate::settings::{Block, one_of};

pub fn not_a_database(kind: &str) -> Error {
    Error::usage(format!("a {kind} source has no rows to compare with the lake"))
        .help("`inlet verify` is for MySQL, Postgres and MongoDB; `inlet table fsck` checks any table's files")
}

pub fn parse(block: &mut Block, defaults: Defaults) -> Result<Arc<dyn Source>> {
    Ok(match block.required("type", one_of(&["mysql", "postgres", "mongodb", "kafka", "pulsar", "file"]))? {
        "mysql" => Arc::new(mysql::MySqlSource::parse(block, defaults)?),
        "postgres" => Arc::new(postgres::PostgresSource::parse(block, defaults)?),
        "mongodb" => Arc::new(mongodb::MongoSource::parse(block, defaults)?),
        "kafka" => Arc::new(kafka::KafkaSource::parse(block)?),
        "pulsar" => Arc::new(pulsar::PulsarSource::parse(block)?),
        _ => Arc::new(file::FileSource::parse(block)?),
    })
}

/// Whether a source of this `type` is a database, whose tables can be read again.
pub fn can_copy_again(kind: &str) -> bool {
    ["mysql", "postgres", "mongodb"].contains(&kind)
}
