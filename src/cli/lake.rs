//! A warehouse as commands see it: a table that a pipeline owns is read as of that pipeline's newest *snapshot set*,
//! which lists the snapshot of each of its tables at one checkpoint.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::catalogs::{self, TableRole};
use crate::changelog::{SavedState, TableId};
use crate::connector::{Globs, SetAside, TableMark, TableSnapshot, TableState};
use crate::environment::Environment;
use crate::error::{Error, Kind, Result, closest_match};
use crate::pipeline::journal::Journal;
use crate::pipeline::with_maintenance_lease;
use crate::query::{Catalog, OpenedSnapshots, TablePin};
use crate::registry::REGISTRY;
use crate::sinks::lake::OWNER_OPTION;
use crate::storage::Folder;
use crate::table::format::{SchemaId, SnapshotId};
use crate::table::{Layout, TableFolder, Version, list_tables};

pub struct Lake {
    pub catalog: Catalog,
    /// For each table in a snapshot set: its pipeline, and its state there.
    pub owners: BTreeMap<TableId, (String, TableState)>,
    /// For each table that is in no snapshot set yet: the pipeline that may be in the middle of the table's first
    /// checkpoint.
    pending_owners: BTreeMap<TableId, String>,
    /// The source's tables that are set aside and have no lake table, each with the cause.
    unmirrored: BTreeMap<TableId, SetAside>,
}

impl Lake {
    pub async fn open(warehouse: &Folder, env: &Environment) -> Result<Self> {
        // The tables are listed before the snapshot sets are read, so that a table that is being published is not seen
        // ahead of its set.
        let mut tables: BTreeMap<_, _> =
            list_tables(warehouse).await?.into_iter().map(|id| (id, TablePin::Latest { warning: None })).collect();
        let journals = Journal::all(warehouse).await?;
        if tables.is_empty() && journals.is_empty() {
            return Err(empty_warehouse_error(warehouse));
        }
        let (mut owners, mut unmirrored) = (BTreeMap::new(), BTreeMap::new());
        for journal in journals {
            let Some(set) = journal.newest_snapshot_set().await? else { continue };
            unmirrored.extend(set.unmirrored.into_iter().map(|table| (table.source, table.cause)));
            for table in set.tables {
                tables.insert(table.id.clone(), pin_for_table(&table, &journal.name));
                owners.insert(table.id, (journal.name.clone(), table.state));
            }
        }
        Ok(Self {
            catalog: Catalog {
                warehouse: warehouse.clone(),
                env: env.clone(),
                tables: Arc::new(tables),
                as_of: None,
                opened: OpenedSnapshots::default(),
            },
            owners,
            pending_owners: BTreeMap::new(),
            unmirrored,
        })
    }

    /// The catalog for queries. It also has the tables that could not be mirrored, so that a query on one says why.
    pub fn query_catalog(&self) -> Catalog {
        let unmirrored = self.unmirrored.iter().map(|(id, cause)| (id.clone(), unmirrored_pin(id, cause)));
        let mut tables = BTreeMap::from_iter(unmirrored);
        tables.extend(self.catalog.tables.iter().map(|(id, pin)| (id.clone(), pin.clone())));
        Catalog { tables: Arc::new(tables), ..self.catalog.clone() }
    }

    /// Also finds the owners of the tables that no snapshot set names yet. A command needs this if it must not overlap
    /// with a checkpoint.
    pub async fn with_pending_owners(mut self) -> Result<Self> {
        let journals = Journal::all(&self.catalog.warehouse).await?;
        for id in self.catalog.tables.keys().filter(|id| !journals.is_empty() && !self.owners.contains_key(id)) {
            let folder = self.folder(id).await?;
            let Some(newest) = folder.schemas.latest_id().await? else { continue };
            let claimant = match folder.schemas.get(newest).await {
                Ok(mut schema) => schema.options.remove(OWNER_OPTION),
                Err(error) if error.kind() == Kind::Unreachable => return Err(error),
                // A command that needs this table reports the error itself.
                Err(_) => None,
            };
            let claimant = claimant.filter(|name| journals.iter().any(|journal| journal.name == *name));
            self.pending_owners.extend(claimant.map(|name| (id.clone(), name)));
        }
        Ok(self)
    }

    /// Reads the warehouse again.
    pub async fn reload(&self) -> Result<Self> {
        Self::open(&self.catalog.warehouse, &self.catalog.env).await
    }

    pub async fn folder(&self, id: &TableId) -> Result<TableFolder> {
        self.catalog.folder(id).await
    }

    pub fn owner(&self, id: &TableId) -> Option<&str> {
        self.owners.get(id).map(|(owner, _)| owner).or(self.pending_owners.get(id)).map(String::as_str)
    }

    pub fn state(&self, id: &TableId) -> Option<TableState> {
        self.owners.get(id).map(|(_, state)| *state)
    }

    pub fn find(&self, name: &str) -> Result<&TableId> {
        self.catalog.tables.keys().find(|id| id.to_string() == name).ok_or_else(|| self.unknown_table_error(name))
    }

    pub fn unknown_table_error(&self, name: &str) -> Error {
        let names = Vec::from_iter(self.catalog.tables.keys().map(TableId::to_string));
        let guess = closest_match(name, names.iter().map(String::as_str)).map(|name| format!("did you mean {name}?"));
        Error::setup(format!("there is no table {name}"))
            .help(guess.unwrap_or("`inlet table list` shows the tables".into()))
    }

    /// Returns the table of this name, or the tables that match these globs. `None` stands for all tables.
    pub fn matching_tables(&self, globs: Option<&str>) -> Result<Vec<&TableId>> {
        let Some(text) = globs else { return Ok(self.catalog.tables.keys().collect()) };
        if let Ok(id) = self.find(text) {
            return Ok(vec![id]);
        }
        let globs = Globs::parse(text)
            .map_err(|cause| Error::usage(cause).help("name tables as db.table, or with globs such as shop.*"))?;
        let found = Vec::from_iter(self.catalog.tables.keys().filter(|id| globs.matches(&[&id.database, &id.table])));
        if found.is_empty() { Err(self.unknown_table_error(text)) } else { Ok(found) }
    }

    /// Returns a table's newest schema and snapshot, whatever the snapshot set says, for a command that changes it.
    pub async fn open_for_write(&self, id: &TableId) -> Result<Option<(Arc<Layout>, Version)>> {
        let folder = self.folder(id).await?;
        let version = Version::latest(&folder).await?;
        let Some(layout) = Layout::latest(&folder).await? else { return Ok(None) };
        layout.check_writable().map(|()| Some((layout, version)))
    }

    /// The sink's part of a pipeline's newest checkpoint.
    pub async fn sink_state(&self, pipeline: &str) -> Result<Option<SavedState>> {
        Ok(Journal::new(&self.catalog.warehouse, pipeline).newest_record().await?.and_then(|record| record.sink))
    }

    /// Brings the entries that these tables have in outside catalogs up to date. Call this while no pipeline is paused, so
    /// that a slow catalog does not hold one up.
    pub async fn update_catalogs(&self, ids: &[&TableId]) -> Result<()> {
        let role = |id: &TableId| match (self.state(id), self.owner(id)) {
            (Some(TableState::Dropped), _) => TableRole::Dropped,
            (None, None) => TableRole::Former,
            _ => TableRole::Followed,
        };
        let roles = ids.iter().map(|id| ((*id).clone(), role(id))).collect();
        Box::pin(catalogs::commands::update_entries(&self.catalog.warehouse, &self.catalog.env, &roles)).await
    }

    /// Groups tables by the pipeline that owns them, if one does.
    pub fn group_by_owner<'a>(&self, ids: Vec<&'a TableId>) -> BTreeMap<Option<&str>, Vec<&'a TableId>> {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        ids.into_iter().for_each(|id| groups.entry(self.owner(id)).or_default().push(id));
        groups
    }

    /// Runs `work`. If a pipeline is named, it takes a maintenance lease on that pipeline, so that no checkpoint runs
    /// meanwhile. The `marks` are flags on that pipeline's tables, such as "needs a copy". They are stored before the
    /// work starts.
    pub async fn with_pipeline_paused<T>(
        &self,
        pipeline: Option<&str>,
        marks: &[(TableId, TableMark)],
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        match pipeline {
            // The future is boxed because it is large. Otherwise each caller's future would hold it on the stack.
            Some(pipeline) => {
                Box::pin(with_maintenance_lease(
                    &self.catalog.warehouse,
                    pipeline,
                    &self.catalog.env,
                    &REGISTRY,
                    marks,
                    work,
                ))
                .await
            }
            None => work.await,
        }
    }
}

pub fn empty_warehouse_error(warehouse: &Folder) -> Error {
    Error::setup(format!("{warehouse} holds no tables and no pipelines"))
        .help("check the location; `inlet sync` creates a warehouse")
}

fn unmirrored_pin(id: &TableId, cause: &SetAside) -> TablePin {
    let help = match cause {
        SetAside::Failed { help, .. } => help.clone(),
        SetAside::Skipped { .. } => "query it at the source".into(),
    };
    TablePin::Unreadable { cause: format!("{id} is not mirrored: {}", cause.text()), help }
}

fn pin_for_table(table: &TableSnapshot, pipeline: &str) -> TablePin {
    let id = &table.id;
    match (table.state, table.snapshot.map(SnapshotId).zip(table.schema.map(SchemaId))) {
        (TableState::Dropped, _) => TablePin::Unreadable {
            cause: format!("{id} was dropped at the source"),
            help: "for seven days a tag holds its last rows: look in its $tags, and query it with --tag".into(),
        },
        (TableState::Detached, _) => TablePin::Latest {
            warning: Some(format!("{id} was rolled back, and does not follow its source until `inlet recopy`")),
        },
        (_, None) if let Some(cause) = &table.set_aside => unmirrored_pin(id, cause),
        (_, Some((snapshot, schema))) if let Some(cause) = &table.set_aside => {
            let outcome = if table.state == TableState::Failed { "has failed" } else { "is skipped" };
            let warning =
                format!("{id} {outcome}, so its rows are older than those of the other tables: {}", cause.text());
            TablePin::At { snapshot, schema, warning: Some(warning) }
        }
        (TableState::Copying, _) | (_, None) => TablePin::Unreadable {
            cause: format!("the first copy of {id} is unfinished"),
            help: format!("let the pipeline `{pipeline}` run; `inlet status` shows how far it is"),
        },
        (TableState::Rewriting, Some((snapshot, schema))) => {
            let warning = format!("{id} is being rewritten, so its rows are older than those of the other tables");
            TablePin::At { snapshot, schema, warning: Some(warning) }
        }
        (state, Some((snapshot, schema))) => {
            let stale = format!("{id} awaits a new copy, so its rows are older than those of the other tables");
            TablePin::At { snapshot, schema, warning: (state == TableState::Recopying).then_some(stale) }
        }
    }
}
