//! The source for MySQL and MariaDB. It copies tables in chunks and follows the row-based binlog. It tracks its
//! position in the binlog by GTID, or by file and offset.

mod alter_replay;
mod cascades;
mod catalog;
mod charset;
mod check;
mod codes;
mod collation;
mod column_grants;
mod config;
mod connection;
mod copy;
mod ddl;
mod decoder;
mod defaults;
mod descriptor;
mod dispatch;
mod engine;
mod event_fields;
mod event_stream;
mod failover;
mod foreign_keys;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod json;
mod json_diff;
mod labels;
mod lock_watch;
mod locks;
mod log;
mod log_scan;
mod log_state;
mod mariadb;
mod marker;
mod names;
mod partitions;
mod position;
mod programs;
mod read_position;
mod recopy;
mod replica;
mod replication;
mod row_applier;
mod row_events;
mod server_log;
mod server_resources;
mod session;
mod snapshot;
mod startup_mode;
mod statement_writes;
mod table;
mod table_maps;
mod tracker;
mod unlogged;
mod url;
mod values;
mod xa;

use std::sync::Arc;

use async_trait::async_trait;
pub use descriptor::DESCRIPTOR;
use futures::FutureExt;

use self::catalog::CatalogTable;
use self::charset::Charsets;
use self::config::Config;
use self::connection::Connection;
use self::copy::CopyContext;
use self::failover::AddressWatch;
use self::log::MySqlLog;
use self::log_state::LogState;
use self::position::{ExecutedSet, FilePosition};
use super::database::{self, ListedTable, SourceSchema, saved_log_state};
use crate::changelog::{SourceState, TableId};
use crate::connector::{
    ConnectorDefaults, DiscoveredTable, Findings, Inspection, Inspector, Link, LogEndCheck, ServerResources, Source,
    SourceCatalog, SourceDescriptor, SourceProperties,
};
use crate::error::Result;
use crate::settings::Block;

pub struct MySqlSource(Arc<Config>);

impl MySqlSource {
    pub fn parse(block: &mut Block, defaults: ConnectorDefaults) -> Result<Self> {
        Ok(Self(Arc::new(Config::parse(block, defaults)?)))
    }
}

#[async_trait]
impl Source for MySqlSource {
    fn descriptor(&self) -> &'static SourceDescriptor {
        &DESCRIPTOR
    }

    fn describe(&self) -> String {
        self.0.server.url("mysql")
    }

    fn default_name(&self) -> String {
        self.0.server.database.clone().unwrap_or("mysql".into())
    }

    async fn check(&self) -> Result<()> {
        let mut findings = Findings::default();
        let outcome = self.run_all_checks(&mut findings).await;
        findings.fail_on_first_problem().and(outcome)
    }

    async fn run_all_checks(&self, findings: &mut Findings) -> Result<()> {
        check::examine(&self.0, findings).await
    }

    fn server_resources(&self) -> Option<&dyn ServerResources> {
        Some(self)
    }

    async fn run(&self, link: Link) -> Result<()> {
        let Link { context, output, requests, .. } = link;
        let work = async {
            let (log, tables) = MySqlLog::open(&self.0, &context, output).await?;
            database::follow(log, tables, requests, &context, self.0.server.copy_limits).await
        };
        let mut line = Connection::open(&self.0.server).await?;
        database::with_watchdog(&mut line, work).await?;
        // The watchdog may have been cancelled in the middle of a ping, which can make closing the connection fail.
        // That error is ignored, because the work has succeeded.
        line.close().await.or(Ok(()))
    }

    fn properties(&self) -> SourceProperties {
        SourceProperties {
            is_bounded: self.0.is_bounded,
            metadata_columns: self.0.server.metadata_columns.clone(),
            reports_schema_changes: self.0.server.reports_schema_changes,
            ..SourceProperties::default()
        }
    }

    fn catalog(&self) -> Option<&dyn SourceCatalog> {
        Some(self)
    }

    fn inspector(&self) -> Option<&dyn Inspector> {
        Some(self)
    }
}

#[async_trait]
impl SourceCatalog for MySqlSource {
    async fn list_tables(&self) -> Result<Vec<DiscoveredTable>> {
        let mut connection = Connection::open(&self.0.server).await?;
        catalog::prepare_session(&mut connection).await?;
        let (charsets, old_rows_remedy) =
            (Charsets::read(&mut connection).await?, server_log::full_row_image_statement(&mut connection).await?);
        let mut tables = Vec::new();
        for (id, found) in catalog::read(&mut connection, &self.0, None).await? {
            // A run sets a table aside if it cannot be mirrored, and waits for one that is locked.
            let Ok(table) = found.to_table(&id, &self.0, &charsets, ExecutedSet::Before(FilePosition::default()))
            else {
                continue;
            };
            let schema = table.plan(&id, &self.0.server.mapping).lake_schema;
            tables.push(DiscoveredTable {
                family: found.merge_family(&id),
                id,
                schema,
                size: found.size,
                old_rows_remedy: old_rows_remedy.clone(),
                identity: None,
                has_unseen_columns: table.ungranted_positions.is_some(),
            });
        }
        connection.close().await.map(|()| tables)
    }
}

#[async_trait]
impl Inspector for MySqlSource {
    async fn has_selected_table(&self) -> Result<bool> {
        let mut connection = Connection::open(&self.0.server).await?;
        catalog::prepare_session(&mut connection).await?;
        let tables = catalog::read(&mut connection, &self.0, None).await?;
        connection.close().await.map(|()| !tables.is_empty())
    }

    async fn inspect(&self, state: &SourceState) -> Result<Inspection> {
        let (config, mut connection) = (self.0.clone(), Connection::open(&self.0.server).await?);
        // Only the server that the pipeline reads is accepted as the source. A replica may lag behind the lake, and the
        // comparison would then report false differences.
        let server = server_log::server_name(&mut connection).await?;
        if saved_log_state::<LogState>(state)?.server != server {
            let help = "name the server that the pipeline reads; --copy-from can name a replica of it";
            return Err(failover::other_server_error().help(help));
        }
        catalog::prepare_session(&mut connection).await?;
        let listed = |(id, table): (TableId, CatalogTable)| {
            (
                id,
                ListedTable {
                    columns: (!table.is_locked).then(|| table.column_names()),
                    estimated_rows: table.size.rows,
                },
            )
        };
        let catalog = catalog::read(&mut connection, &config, None).await?.into_iter().map(listed).collect();
        connection.close().await?;
        let limits = config.server.copy_limits;
        let context = CopyContext { config, address: AddressWatch::new(server), is_verification: true };
        database::inspect(state, catalog, limits, move |table, job| copy::copy(context.clone(), table, job).boxed())
    }

    async fn log_end(&self, state: &SourceState) -> Result<LogEndCheck> {
        let by_gtid = !matches!(saved_log_state::<LogState>(state)?.executed, ExecutedSet::Before(_));
        let mut connection = Connection::open(&self.0.server).await?;
        if by_gtid && !connection.is_mariadb {
            // MySQL makes a transaction visible a moment before it adds it to the executed GTID set. This wait lets
            // commits in progress finish before that set is read.
            snapshot::visible_end(&mut connection).await?;
        }
        let end = server_log::executed_set(&mut connection, by_gtid).await?;
        connection.close().await?;
        Ok(Box::new(move |state| Ok(saved_log_state::<LogState>(state)?.executed.includes_all(&end))))
    }
}
