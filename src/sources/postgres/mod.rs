//! Postgres: binary COPY in chunks, and logical replication with `pgoutput`.

mod array_text;
mod binary_values;
mod blocking;
mod catalog;
mod catalog_version;
mod changes;
mod check;
mod check_round;
mod check_tables;
mod checksum;
mod client_files;
mod config;
mod connection;
mod copied_rows;
mod copy;
mod copy_batching;
mod copy_reader;
mod copy_server;
mod description;
mod descriptor;
mod enum_labels;
mod failover;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod generated;
mod guard;
mod holdings;
mod hosts;
mod inheritance;
mod lag_probe;
mod leftover_slots;
mod locks;
mod log;
mod login;
mod lsn;
mod marker;
mod names;
mod ownership;
mod partitions;
mod pgoutput;
mod polled_changes;
mod polled_table;
mod polling;
mod postponed;
mod publication;
mod publisher;
mod reconcile;
mod replication;
mod row_change;
mod schema_diff;
mod selection;
mod server_resources;
mod session;
mod slot;
mod snapshot;
mod snapshot_copy;
mod socket;
mod standby;
mod start;
mod stream;
mod table;
mod text_values;
mod timeline;
mod types;
mod url;

use std::collections::BTreeSet;
use std::sync::OnceLock;

use async_trait::async_trait;
use descriptor::DESCRIPTOR;
use futures::FutureExt;

use self::config::{Config, StartupMode};
use self::connection::Connection;
use self::copy_server::CopySource;
use self::hosts::{Host, Hosts};
use self::log::PostgresLog;
use self::lsn::Lsn;
use self::publication::Publication;
use self::selection::{SelectedTable, TableSelection};
use self::start::LogState;
use super::database::{self, ListedTable, SourceSchema, saved_log_state};
use crate::changelog::{SourceState, TableId};
use crate::connector::{
    ConnectorDefaults, DiscoveredTable, Findings, Inspection, Inspector, Link, LogEndCheck, ServerResources, Source,
    SourceCatalog, SourceDescriptor, SourceProperties, TableNaming,
};
use crate::error::{Kind, Result};
use crate::settings::Block;

pub struct PostgresSource {
    config: Config,
    hosts: Hosts,
    /// The end of the log when this process first read it.
    first_log_end: OnceLock<Lsn>,
}

impl PostgresSource {
    pub fn parse(block: &mut Block, defaults: ConnectorDefaults) -> Result<Self> {
        let config = Config::parse(block, defaults)?;
        Ok(Self { hosts: Hosts::new(config.server.clone()), config, first_log_end: OnceLock::new() })
    }

    /// Connects to the host that the pipeline reads. `state` is the source state in its checkpoint, if the caller has
    /// one.
    async fn connect(&self, state: Option<&SourceState>) -> Result<Host> {
        match state {
            Some(state) => self.hosts.choose(Some(&saved_log_state(state)?)).await,
            None => self.hosts.any().await,
        }
    }

    /// The tables that a first run would select.
    async fn first_run_selection(&self, connection: &Connection) -> Result<TableSelection> {
        // The publications that inlet creates do not exist yet, so their name does not matter.
        let own = Publication { name: String::new(), ours: true };
        let given = start::given_publication(&self.config, None, connection)
            .await?
            .map(|name| Publication { name, ours: false });
        let server = &self.config.server;
        let excluded = |id: &_, found: &_| selection::excluded_by_globs(server, id, found);
        selection::read(connection, server, &given.unwrap_or(own), &BTreeSet::new(), &excluded).await
    }
}

#[async_trait]
impl Source for PostgresSource {
    fn descriptor(&self) -> &'static SourceDescriptor {
        &DESCRIPTOR
    }

    fn describe(&self) -> String {
        self.config.server.url("postgres")
    }

    fn default_name(&self) -> String {
        self.config.server.database.clone().unwrap_or_default()
    }

    async fn check(&self) -> Result<()> {
        let mut findings = Findings::default();
        let outcome = self.check_requirements(&self.connect(None).await?, &mut findings).await;
        findings.fail_on_first_problem().and(outcome)
    }

    async fn run_all_checks(&self, findings: &mut Findings) -> Result<()> {
        let host = self.connect(None).await?;
        self.check_requirements(&host, findings).await?;
        self.advise(&host.connection, findings).await?;
        self.advise_on_standbys(&host, findings).await
    }

    async fn run(&self, link: Link) -> Result<()> {
        let Link { context, output, requests, acknowledged } = link;
        let state = context.resume_state.as_ref().filter(|_| !context.is_new_server);
        let saved: Option<LogState> = state.map(saved_log_state).transpose()?;
        let host = self.hosts.choose(saved.as_ref()).await?;
        let (server, instance) = (host.server.clone(), host.instance.clone());
        let mut watchdog_connection = Host::reconnect(server.clone(), &instance).await?.connection;
        let work = async {
            let (log, tables) =
                PostgresLog::open((&self.config, host), &context, &self.first_log_end, output, acknowledged).await?;
            tokio::select! {
                biased;
                outcome = database::follow(log, tables, requests, &context, server.copy_limits) => outcome,
                never = leftover_slots::keep_dropping(&self.config.server, &instance, &context.owner) => match never {},
            }
        };
        match database::with_watchdog(&mut watchdog_connection, work).await {
            // During a failover, a new connection can reach another server than the session's, and fail with an error
            // that looks permanent. If the session's server is gone or has changed its role, that is reported instead,
            // so that the pipeline retries.
            Err(error) if matches!(error.kind(), Kind::Setup | Kind::Data) => {
                match Host::reconnect(server, &instance).await {
                    Err(reconnect_error) if reconnect_error.kind() == Kind::Unreachable => Err(reconnect_error),
                    _ => Err(error),
                }
            }
            outcome => outcome,
        }
    }

    fn server_resources(&self) -> Option<&dyn ServerResources> {
        Some(self)
    }

    fn properties(&self) -> SourceProperties {
        SourceProperties {
            is_bounded: self.config.startup == StartupMode::Snapshot,
            metadata_columns: self.config.server.metadata_columns.clone(),
            naming: TableNaming {
                database: self.config.server.database.clone(),
                includes_database: self.config.ids_include_database,
            },
            reports_schema_changes: self.config.server.reports_schema_changes,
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
impl SourceCatalog for PostgresSource {
    async fn list_tables(&self) -> Result<Vec<DiscoveredTable>> {
        let connection = self.connect(None).await?.connection;
        let TableSelection { mut selected, filtered, .. } = self.first_run_selection(&connection).await?;
        selected.extend(filtered);
        let families = inheritance::families(selected.iter().map(|(id, selected)| (id, &selected.source_schema)));
        let describe_table = |(id, SelectedTable { catalog_table, source_schema, .. }): (TableId, SelectedTable)| {
            let schema = source_schema.plan(&id, &self.config.server.mapping).lake_schema;
            DiscoveredTable {
                family: families.iter().find(|family| family.parent == id).cloned(),
                id,
                schema,
                size: catalog_table.size,
                old_rows_remedy: catalog_table.old_rows_remedy(),
                identity: source_schema.identity(),
                has_unseen_columns: false,
            }
        };
        Ok(selected.into_iter().map(describe_table).collect())
    }
}

#[async_trait]
impl Inspector for PostgresSource {
    async fn has_selected_table(&self) -> Result<bool> {
        let selection = self.first_run_selection(&self.connect(None).await?.connection).await?;
        // A table that is refused or has no columns counts too, because the run reports a more specific problem for it.
        Ok(!selection.selected.is_empty() || !selection.refusals.is_empty() || !selection.without_columns.is_empty())
    }

    async fn inspect(&self, state: &SourceState) -> Result<Inspection> {
        let Host { server, connection, instance } = self.connect(Some(state)).await?;
        let saved: LogState = saved_log_state(state)?;
        instance.require_system_of(&saved)?;
        let followed = start::saved_tables(state)?;
        let names = followed.keys().cloned().collect();
        let excluded = |id: &_, catalog_table: &_| selection::excluded_by_globs(&server, id, catalog_table);
        let selected = selection::read(&connection, &server, &saved.publication, &names, &excluded).await?.selected;
        let listed = |(id, SelectedTable { catalog_table, .. }): (&TableId, &SelectedTable)| {
            (
                id.clone(),
                ListedTable { columns: Some(catalog_table.column_names()), estimated_rows: catalog_table.size.rows },
            )
        };
        let (catalog, limits) = (selected.iter().map(listed).collect(), server.copy_limits);
        let timeline = match server.copy_from.is_some() && !instance.is_standby {
            true => Some(timeline::current(&server).await?),
            false => None,
        };
        let source = CopySource { monitor: blocking::BlockingMonitor::new(server), instance, timeline };
        let read = move |table, job| copy::copy(source.clone(), table, job, None).boxed();
        let mut inspection = database::inspect(state, catalog, limits, read)?;
        // A table is read without its child tables until the pipeline knows of them.
        for (id, inspected) in &mut inspection.tables {
            if followed
                .get(id)
                .zip(selected.get(id))
                .is_some_and(|(known, now)| now.source_schema.has_children && !known.has_children)
            {
                inspected.schema_drift = Some(format!("{id} has a child table that the pipeline does not know"));
            }
        }
        Ok(inspection)
    }

    async fn log_end(&self, state: &SourceState) -> Result<LogEndCheck> {
        let end = self.connect(Some(state)).await?.connection.log_end().await?;
        Ok(Box::new(move |state| Ok(state.position.0.parse::<Lsn>()? >= end)))
    }
}
