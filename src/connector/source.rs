//! The contract between the pipeline and a source.

use std::sync::Arc;

use async_trait::async_trait;

use super::{Findings, Footprint, Inspection, Link, LogEnd, masks};
use crate::changelog::{SizeEstimate, SourceState, TableId, TableSchema};
use crate::error::{Error, Result};
use crate::sources::{Member, can_copy_again, not_a_database};

/// The delivery contract:
///
/// - Changes are sent in the order of the source's log.
/// - A barrier is sent only between transactions, after every change before its position and none after it.
/// - Run again from a barrier's state, the source sends exactly what came after that barrier.
/// - The source's server may forget its log only up to a position that the link has acknowledged.
/// - What cannot be expressed as changes is copied again, or ends the run with an error. It is never passed over.
#[async_trait]
pub trait Source: Send + Sync {
    /// The `type` of its block.
    fn kind(&self) -> &'static str;

    /// For logs, so it holds no password.
    fn describe(&self) -> String;

    /// The pipeline's name if it is given none. It does not depend on the host or the credentials.
    fn default_name(&self) -> String;

    /// Whether what was read after the last checkpoint can be read again.
    fn can_replay(&self) -> bool {
        true
    }

    /// Whether it copies the tables that [`Start::diverged`](super::Start::diverged) names.
    fn can_copy_again(&self) -> bool {
        can_copy_again(self.kind())
    }

    /// Finds what would stop a run at its start, and changes nothing.
    async fn check(&self) -> Result<()>;

    /// Finds all of that, and what would make a run lose something, or cost more than it has to.
    async fn examine(&self, findings: &mut Findings) -> Result<()> {
        self.check().await.map(|()| findings.fine(format!("{} can be read", self.describe())))
    }

    /// The tables that a run would start with, where they can be told ahead. It changes nothing.
    async fn survey(&self) -> Result<Option<Vec<Surveyed>>> {
        Ok(None)
    }

    /// False if it is a database, and a first run would find no table to follow.
    async fn selects_a_table(&self) -> Result<bool> {
        Ok(self.survey().await?.is_none_or(|tables| !tables.is_empty()))
    }

    /// Whether it ends by itself, once the tables are copied.
    fn is_bounded(&self) -> bool {
        false
    }

    /// The names of `metadata.list` that only transforms see.
    fn hidden_columns(&self) -> &[String] {
        &[]
    }

    /// The parts of a table's name, as Flink CDC has them.
    fn naming(&self) -> Naming {
        Naming::default()
    }

    /// Whether `schema-change.enabled` leaves changes of columns on.
    fn reports_schema_changes(&self) -> bool {
        true
    }

    /// Sends changes until it has sent a barrier marked as the last. Runs on a thread of its own.
    async fn run(&self, link: Link) -> Result<()>;

    /// `None` for a source without a server.
    fn footprint(&self) -> Option<&dyn Footprint> {
        None
    }

    /// The tables that a checkpoint follows, to be read beside the pipeline. It changes nothing.
    async fn inspect(&self, _state: &SourceState) -> Result<Inspection> {
        Err(not_a_database(self.kind()))
    }

    /// Where the log ends now, in the terms of the pipeline that `state` is from.
    async fn log_end(&self, _state: &SourceState) -> Result<LogEnd> {
        Err(not_a_database(self.kind()))
    }

    /// Becomes a member of a consumer group, until the result is dropped.
    async fn join(&self, _group: &str, _once: bool) -> Result<Member> {
        Err(Error::internal(format!("{} has no groups", self.kind())))
    }
}

pub struct Surveyed {
    pub id: TableId,
    pub schema: Arc<TableSchema>,
    pub size: SizeEstimate,
    /// If its log will lack whole old rows: what would make it have them.
    pub old_rows_remedy: Option<String>,
    pub identity: Option<masks::Identity>,
    /// Whether the catalog may keep some of its columns from this user.
    pub has_unseen_columns: bool,
}

#[derive(Clone, Default)]
pub struct Naming {
    /// The Postgres database. A [`TableId`] names a schema in it.
    pub database: Option<String>,
    /// Whether routes and transforms see that database as the first of three parts.
    pub includes_database: bool,
}

/// What the `pipeline` block decides for the source.
#[derive(Clone, Copy)]
pub struct Defaults {
    /// Whether to map types as `inlet sync` does, and not as Flink CDC does.
    pub mirror: bool,
    /// Whether to copy the tables and end, whatever the start-up mode.
    pub batch: bool,
    pub copy_connections: usize,
    /// Rows a second, for all copies together.
    pub copy_rate: Option<u32>,
}
