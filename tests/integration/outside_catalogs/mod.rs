//! `--catalog`, on a real Hive metastore, Iceberg's reference REST server and a mock of Glue.

mod lifecycle;
mod logins;
mod outages;
mod ownership;
pub mod subject;
