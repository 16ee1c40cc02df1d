//! The source for MongoDB. It copies each collection in `_id` order and follows a single change stream. Both work on
//! raw BSON.

mod bad_documents;
mod catalog;
mod check;
mod collection;
mod connection;
mod copy;
mod descriptor;
mod event_count;
mod events;
mod log;
mod lookups;
mod projection;
mod server_resources;
mod sharded;
mod stream;
mod time;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use descriptor::DESCRIPTOR;
use futures::FutureExt;

use self::connection::{Address, Connection};
use self::log::MongoLog;
use self::stream::ResumePoint;
use super::database::{self, CopyLimits, ListedTable, saved_log_state};
use crate::changelog::SourceState;
use crate::connector::{
    ConnectorDefaults, Findings, Inspection, Inspector, Link, LogEndCheck, Selection, ServerResources, Source,
    SourceDescriptor,
};
use crate::error::Result;
use crate::settings::{Block, one_of};

pub struct Config {
    address: Address,
    selection: Selection,
    copy: CopyLimits,
    /// Whether each document is stored whole in one column, instead of one column for each top-level field.
    whole_documents: bool,
    uses_dead_letters: bool,
}

pub struct MongoSource(Arc<Config>);

impl MongoSource {
    pub fn parse(block: &mut Block, defaults: ConnectorDefaults) -> Result<Self> {
        block.optional("scan.startup.mode", one_of(&["initial"]))?;
        Ok(Self(Arc::new(Config {
            address: Address::parse(block)?,
            selection: Selection::parse(block)?,
            copy: CopyLimits::parse(block, defaults)?,
            whole_documents: descriptor::KEYS.read(block, "documents", one_of(&["columns", "whole"]))? == "whole",
            uses_dead_letters: descriptor::KEYS.read(block, "bad-messages", one_of(&["stop", "dead-letter"]))?
                == "dead-letter",
        })))
    }
}

#[async_trait]
impl Source for MongoSource {
    fn descriptor(&self) -> &'static SourceDescriptor {
        &DESCRIPTOR
    }

    fn describe(&self) -> String {
        self.0.address.to_string()
    }

    fn default_name(&self) -> String {
        self.0.address.database.clone().unwrap_or("mongodb".into())
    }

    async fn check(&self) -> Result<()> {
        let connection = Connection::open(&self.0).await?;
        connection.check_deployment().await?;
        catalog::list(&connection).await?;
        stream::check_access(&connection).await
    }

    async fn run_all_checks(&self, findings: &mut Findings) -> Result<()> {
        check::examine(&Connection::open(&self.0).await?, findings).await
    }

    fn server_resources(&self) -> Option<&dyn ServerResources> {
        Some(self)
    }

    async fn run(&self, link: Link) -> Result<()> {
        let Link { context, output, requests, .. } = link;
        let (log, tables) = MongoLog::open(Connection::open(&self.0).await?, &context, output).await?;
        database::follow(log, tables, requests, &context, self.0.copy).await
    }

    fn inspector(&self) -> Option<&dyn Inspector> {
        Some(self)
    }
}

#[async_trait]
impl Inspector for MongoSource {
    async fn has_selected_table(&self) -> Result<bool> {
        Ok(!catalog::list(&Connection::open(&self.0).await?).await?.is_empty())
    }

    async fn inspect(&self, state: &SourceState) -> Result<Inspection> {
        let (connection, mut listed) = (Connection::open(&self.0).await?, BTreeMap::new());
        for id in catalog::list(&connection).await?.into_keys() {
            let estimated_rows = catalog::estimate_size(&connection, &id).await.rows;
            listed.insert(id, ListedTable { columns: None, estimated_rows });
        }
        database::inspect(state, listed, self.0.copy, move |collection, job| {
            copy::copy(connection.clone(), collection, job).boxed()
        })
    }

    async fn log_end(&self, _: &SourceState) -> Result<LogEndCheck> {
        let end = Connection::open(&self.0).await?.cluster_time().await?;
        Ok(Box::new(move |state| Ok(saved_log_state::<ResumePoint>(state)?.has_reached(end))))
    }
}

#[cfg(any(test, fuzzing))]
pub fn restore(state: crate::changelog::SourceState) -> Option<()> {
    database::restore::<log::MongoLog, stream::ResumePoint>(state).map(drop)
}
