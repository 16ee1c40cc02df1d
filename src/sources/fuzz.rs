//! The fuzz targets of the sources, and the fuzz target for the checkpoint records from which a source resumes.

pub use super::formats::fuzz::{AVRO_MESSAGES, JSON_SCHEMA_MESSAGES, MESSAGE_SEQUENCES, MESSAGES, PROTOBUF};
pub use super::mysql::fuzz::{BINLOG_ROWS, DDL};
pub use super::postgres::fuzz::PGOUTPUT;
pub use super::pulsar::fuzz::PULSAR_ENTRIES;
use super::{mongodb, mysql, postgres, queue};
use crate::fuzz::{Target, owned_samples};
use crate::pipeline::journal::Record;
use crate::sinks::lake;
use crate::sinks::lake::LAKE_KIND;

pub const CHECKPOINT_RECORDS: Target = Target {
    samples: || {
        owned_samples(&[
            include_str!("../../tests/stored/1/kafka.json"),
            include_str!("../../tests/stored/1/mariadb.json"),
            include_str!("../../tests/stored/1/mongodb.json"),
            include_str!("../../tests/stored/1/mysql.json"),
            include_str!("../../tests/stored/1/partitioned.json"),
            include_str!("../../tests/stored/1/postgres.json"),
            include_str!("../../tests/stored/1/pulsar.json"),
        ])
    },
    parse: |json| {
        let record: Record = serde_json::from_slice(json).ok()?;
        if record.sink_type == LAKE_KIND {
            lake::parse_saved(&record.sink?)?;
        }
        let state = record.source?;
        match record.source_type.as_str() {
            "mysql" => mysql::fuzz::restore(state),
            "postgres" => postgres::fuzz::restore(state),
            "mongodb" => mongodb::restore(state),
            "kafka" | "pulsar" => queue::restore::<serde_json::Value>(&state),
            _ => Some(()),
        }
    },
};
