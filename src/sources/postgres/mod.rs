//! Postgres: binary COPY in chunks, and logical replication with `pgoutput`.

mod array_text;
mod binary_values;
mod catalog;
mod changes;
mod check;
mod check_round;
mod checksum;
mod config;
mod connection;
mod copy;
mod copy_reader;
mod description;
mod descriptor;
mod difference;
mod footprint;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod generated;
mod guard;
mod holdings;
mod inheritance;
mod labels;
mod log;
mod lsn;
mod marker;
mod names;
mod ownership;
mod pgoutput;
mod polled_changes;
mod polled_table;
mod polling;
mod publication;
mod reconcile;
mod replication;
mod row_change;
mod selection;
mod session;
mod slot;
mod snapshot;
mod snapshot_copy;
mod socket;
mod start;
mod stream;
mod table;
mod text_values;
mod types;
mod watch;

use std::collections::BTreeSet;
use std::sync::OnceLock;

use async_trait::async_trait;
use descriptor::DESCRIPTOR;
use futures::FutureExt;

use self::config::{Config, Startup};
use self::connection::Connection;
use self::log::PostgresLog;
use self::lsn::Lsn;
use self::publication::Publication;
use self::selection::{Selected, Selection};
use self::start::LogState;
use super::database::{self, Listed, SourceSchema, saved_log_state};
use crate::changelog::{SourceState, TableId};
use crate::connector::{
    Defaults, Findings, Footprint, Inspection, Inspector, Link, LogEnd, Naming, Source, SourceCatalog,
    SourceDescriptor, SourceProperties, Surveyed,
};
use crate::error::Result;
use crate::settings::Block;

pub struct PostgresSource {
    config: Config,
    /// The end of the log when this process first read it.
    began: OnceLock<Lsn>,
}

impl PostgresSource {
    pub fn parse(block: &mut Block, defaults: Defaults) -> Result<Self> {
        Config::parse(block, defaults).map(|config| Self { config, began: OnceLock::new() })
    }

    /// The tables that a first run would select.
    async fn first_selection(&self, connection: &Connection) -> Result<Selection> {
        // Inlet's own publications do not exist yet, so their name does not matter.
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
        let outcome = self.find_obstacles(&Connection::open(&self.config.server).await?, &mut findings).await;
        findings.first_problem().and(outcome)
    }

    async fn examine(&self, findings: &mut Findings) -> Result<()> {
        let connection = Connection::open(&self.config.server).await?;
        self.find_obstacles(&connection, findings).await?;
        self.advise(&connection, findings).await
    }

    async fn run(&self, link: Link) -> Result<()> {
        let Link { start, output, requests, acknowledged } = link;
        let work = async {
            let (log, tables) = PostgresLog::open(&self.config, &start, &self.began, output, acknowledged).await?;
            database::follow(log, tables, requests, &start, self.config.server.copy).await
        };
        database::with_watchdog(&mut Connection::open(&self.config.server).await?, work).await
    }

    fn footprint(&self) -> Option<&dyn Footprint> {
        Some(self)
    }

    fn properties(&self) -> SourceProperties {
        SourceProperties {
            is_bounded: self.config.startup == Startup::Snapshot,
            metadata_columns: self.config.server.metadata.clone(),
            naming: Naming {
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
    async fn survey(&self) -> Result<Vec<Surveyed>> {
        let connection = Connection::open(&self.config.server).await?;
        let Selection { mut selected, filtered, .. } = self.first_selection(&connection).await?;
        selected.extend(filtered);
        let families = inheritance::families(selected.iter().map(|(id, selected)| (id, &selected.table)));
        let survey = |(id, Selected { found, table, .. }): (TableId, Selected)| {
            let schema = table.plan(&id, &self.config.server.mapping).schema;
            Surveyed {
                family: families.iter().find(|family| family.parent == id).cloned(),
                id,
                schema,
                size: found.size,
                old_rows_remedy: found.old_rows_remedy(),
                identity: table.identity(),
                has_unseen_columns: false,
            }
        };
        Ok(selected.into_iter().map(survey).collect())
    }
}

#[async_trait]
impl Inspector for PostgresSource {
    async fn selects_a_table(&self) -> Result<bool> {
        let selection = self.first_selection(&Connection::open(&self.config.server).await?).await?;
        // A table that is refused or has no columns counts too, because the run reports a more specific problem for it.
        Ok(!selection.selected.is_empty() || !selection.refusals.is_empty() || !selection.without_columns.is_empty())
    }

    async fn inspect(&self, state: &SourceState) -> Result<Inspection> {
        let (server, connection) = (self.config.server.clone(), Connection::open(&self.config.server).await?);
        let saved: LogState = saved_log_state(state)?;
        start::system(&self.config, Some(&saved), &connection).await?;
        let followed = start::followed(state)?;
        let names = followed.keys().cloned().collect();
        let excluded = |id: &_, found: &_| selection::excluded_by_globs(&server, id, found);
        let selected = selection::read(&connection, &server, &saved.publication, &names, &excluded).await?.selected;
        let listed = |(id, Selected { found, .. }): (&TableId, &Selected)| {
            (id.clone(), Listed { columns: Some(found.column_names()), estimated_rows: found.size.rows })
        };
        let (catalog, limits) = (selected.iter().map(listed).collect(), server.copy);
        let watcher = watch::Watcher::new(server);
        let read = move |table, job| copy::copy(watcher.clone(), table, job, None).boxed();
        let mut inspection = database::inspect(state, catalog, limits, read)?;
        // A table is read without its child tables until the pipeline knows of them.
        for (id, inspected) in &mut inspection.tables {
            if followed
                .get(id)
                .zip(selected.get(id))
                .is_some_and(|(known, now)| now.table.has_children && !known.has_children)
            {
                inspected.drift = Some(format!("{id} has a child table that the pipeline does not know"));
            }
        }
        Ok(inspection)
    }

    async fn log_end(&self, _: &SourceState) -> Result<LogEnd> {
        let end = Connection::open(&self.config.server).await?.log_end().await?;
        Ok(Box::new(move |state| Ok(state.position.0.parse::<Lsn>()? >= end)))
    }
}
