//! The checks that decide whether a run may start. They come before the run fences another process or creates anything.
//! `inlet check` makes the same checks.

use std::collections::BTreeSet;

use super::journal::{Binding, BoundSource, Journal, Record};
use super::warehouse_copies::{self, Relation};
use super::{Activity, Definition};
use crate::connector::ServerResources;
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::routing::plan;
use crate::storage::Folder;

/// The result of the checks, for a run that may start.
#[derive(Default)]
pub struct PreflightResult {
    /// The pipeline's source server and warehouse location, which the run stores once it has taken the pipeline over.
    pub(super) binding: Binding,
    /// The location of the original warehouse, if this warehouse is a copy and this is the first run in the copy.
    pub copied_from: Option<String>,
    /// Whether the checkpoint is from another server, which the user has replaced with this one.
    pub is_new_server: bool,
    /// Whether the transforms, checks and routes were validated against the source's tables.
    pub has_validated_rules: bool,
}

/// Fails if the run must not start. It changes nothing. If `warehouse` is `None`, it makes only the checks that need no
/// warehouse.
pub async fn run_preflight_checks(
    definition: &Definition,
    warehouse: Option<&Folder>,
    env: &Environment,
) -> Result<PreflightResult> {
    let mut result = PreflightResult::default();
    let (mut record, mut has_new_selection) = (None, false);
    if let Some(warehouse) = warehouse {
        let journal = Journal::new(warehouse, &definition.name);
        record = journal.newest_record().await?;
        let checker = PreflightChecker { definition, warehouse, env, journal, record: record.as_ref() };
        checker.require_same_kinds().await?;
        // `source_server` identifies the source's server, and manages what that server keeps for pipelines, such as
        // replication slots.
        if let Some(source_server) = definition.source.server_resources() {
            if record.is_some() {
                result.binding = checker.journal.binding().await?;
            }
            let bound = result.binding.source.as_ref();
            has_new_selection = bound.is_some_and(|bound| bound.selection != definition.selection);
            checker.update_binding(&mut result, source_server).await?;
        }
    }
    let checkpoint = record.as_ref().filter(|record| record.source.is_some());
    require_a_table(definition, checkpoint.is_none(), has_new_selection).await?;
    // A checkpoint remembers which columns are hashed or excluded, which a run without any rules has to respect too.
    let routing = checkpoint.and_then(|record| record.routing.as_ref());
    if (definition.rules.has_table_rules() || routing.is_some())
        && let Some(tables) = definition.source.list_tables().await?
    {
        let set_aside = checkpoint.iter().flat_map(|record| &record.report.set_aside).map(|table| &table.source);
        plan(&tables, &definition.rules, (checkpoint.is_none(), routing), &Vec::from_iter(set_aside), env).await?;
        result.has_validated_rules = true;
    }
    Ok(result)
}

/// Fails if no table is selected, with two exceptions. A new pipeline without table patterns waits for the first table
/// of an empty database. A pipeline that has run before continues when its tables are dropped or excluded.
async fn require_a_table(definition: &Definition, is_first_run: bool, has_new_selection: bool) -> Result<()> {
    let mut keys = definition.selection.keys();
    let needs_table = match is_first_run {
        true => definition.once || keys.any(|key| key != "database"),
        false => has_new_selection && keys.any(|key| key == "tables" || key == "tables.glob"),
    };
    if let Some(database) = definition.source.inspector().filter(|_| needs_table)
        && !database.has_selected_table().await?
    {
        return Err(Error::setup(format!("no table of {} is selected", definition.source.describe())).help(
            "check the database's name, --tables and --exclude, the publication if one is given, and that the user may \
             see the tables",
        ));
    }
    Ok(())
}

/// Which server a pipeline's checkpoint is from.
#[derive(Clone, Copy, PartialEq)]
enum CheckpointOrigin {
    /// The given server, or its predecessor before a failover or a restore.
    ThisServer,
    /// Another server, which the user has replaced with the given one.
    ReplacedServer,
    Unknown,
}

/// A run that is about to start, with what the warehouse has stored under the name of its pipeline.
struct PreflightChecker<'a> {
    definition: &'a Definition,
    warehouse: &'a Folder,
    env: &'a Environment,
    journal: Journal,
    record: Option<&'a Record>,
}

impl PreflightChecker<'_> {
    /// Fails if the name belongs to a pipeline with other types of source and sink.
    async fn require_same_kinds(&self) -> Result<()> {
        let (Some(record), Definition { name, source, sink, .. }) = (self.record, self.definition) else {
            return Ok(());
        };
        match record.require_kinds(name, [source.kind(), sink.kind()]) {
            Err(refusal) if record.source.is_some() || self.has_healthy_process(record).await? => Err(refusal),
            _ => Ok(()),
        }
    }

    /// Whether a process runs the pipeline, and reaches its source.
    async fn has_healthy_process(&self, record: &Record) -> Result<bool> {
        let running = self.journal.heartbeats().running_processes(record, self.env).await?;
        Ok(running.iter().any(|heartbeat| heartbeat.activity != Activity::Retrying))
    }

    /// Updates the binding for this run, and notes whether the server is new and whether the warehouse is a new copy.
    async fn update_binding(&self, result: &mut PreflightResult, source_server: &dyn ServerResources) -> Result<()> {
        let PreflightResult { binding, copied_from, is_new_server, .. } = result;
        let Definition { source, selection, group, take_over, .. } = self.definition;
        let group = group.as_ref().map(|group| format!("the consumer group {group}"));
        let given = BoundSource {
            address: source.describe(),
            server_id: source_server.server_id().await?,
            selection: selection.clone(),
            names: source_server.user_named_resource().into_iter().chain(group).collect(),
        };
        if let Some(record) = self.record {
            let origin = self.checkpoint_origin(record, binding, &given, source_server).await?;
            *is_new_server = origin == CheckpointOrigin::ReplacedServer;
            self.require_same_source(record, binding, (&given, origin), source_server).await?;
            *copied_from = self.separate_if_copied(record, binding, &given.names, source_server).await?;
        }
        if *take_over {
            binding.originals_names.retain(|name| !given.names.contains(name));
        } else if let Some(name) = binding.originals_names.intersection(&given.names).next() {
            return Err(Error::setup(format!("{} is a copy of a warehouse that uses {name}", self.warehouse)).help(
                "give the copy another name for that; or, if it replaces the original, run once with --take-over",
            ));
        }
        binding.source = Some(given);
        self.require_ownership(binding, *is_new_server, source_server).await
    }

    /// Fails if the checkpoint is certainly from another server, unless the user accepts the given server.
    async fn checkpoint_origin(
        &self,
        record: &Record,
        binding: &Binding,
        given: &BoundSource,
        source_server: &dyn ServerResources,
    ) -> Result<CheckpointOrigin> {
        let Some(state) = &record.source else { return Ok(CheckpointOrigin::Unknown) };
        let has_bound_id = binding.source.as_ref().is_some_and(|bound| bound.server_id == given.server_id);
        if has_bound_id && binding.is_from_replaced_server(record) {
            return Ok(CheckpointOrigin::ReplacedServer);
        }
        let accepts = self.definition.accepts_new_server;
        match source_server.recognizes_checkpoint(state).await {
            Ok(true) => Ok(CheckpointOrigin::ThisServer),
            Ok(false) if accepts && !has_bound_id => Ok(CheckpointOrigin::ReplacedServer),
            Ok(false) => Ok(CheckpointOrigin::Unknown),
            Err(refusal) if accepts && refusal.kind() == Kind::Setup => Ok(CheckpointOrigin::ReplacedServer),
            Err(error) => Err(error),
        }
    }

    /// Fails if the run would mix the rows of two servers, or fence a process that reads another server or other
    /// tables.
    async fn require_same_source(
        &self,
        record: &Record,
        binding: &mut Binding,
        (given, origin): (&BoundSource, CheckpointOrigin),
        source_server: &dyn ServerResources,
    ) -> Result<()> {
        let Definition { name, source, take_over, group, .. } = self.definition;
        let Some(bound) = binding.source.as_ref().filter(|_| !take_over) else { return Ok(()) };
        let joins_group = group.is_some() && record.group.as_ref().map(|running| &running.name) == group.as_ref();
        if bound.is_same_server(given) {
            if bound.selection != given.selection && !joins_group && self.has_healthy_process(record).await? {
                return Err(Error::setup(format!("the pipeline `{name}` is running with another selection of tables"))
                    .help("to change its selection, stop it first; to run a second pipeline beside it, add --name"));
            }
            return Ok(());
        }
        let other = format!("another {}, {}", source_server.kind_of_server(), bound.address);
        // A queue's pipeline that has read no message has no rows, so no rows can be mixed with those of another
        // cluster.
        let has_rows = record.report.changes > 0 || (record.source.is_some() && source.can_copy_again());
        if has_rows && origin == CheckpointOrigin::Unknown {
            let if_moved = match source.can_copy_again() {
                true => "; if the database has moved or was upgraded, run once with --accept-new-server",
                false => "",
            };
            return Err(Error::setup(format!("the pipeline `{name}` was started on {other}")).help(format!(
                "check the source's address; to mirror this one too, use another warehouse; if it is the same source \
                 at a new address, run once with --take-over{if_moved}"
            )));
        } else if self.has_healthy_process(record).await? {
            // The given server may be a clone or a replica of the server that the running process reads.
            return Err(Error::setup(format!("the pipeline `{name}` is running on {other}"))
                .help("to mirror this one too, use another warehouse; after a failover, stop that process first"));
        } else if record.source.is_none() {
            // A pipeline's *identity* is the id that marks its resources on the source. With a new identity, any
            // resources that an interrupted start has left on the other server become orphans, which `inlet check`
            // finds.
            binding.change_identity(record, &given.server_id);
        }
        Ok(())
    }

    /// If the warehouse is a copy of another, gives the pipeline a new identity and returns the location of the
    /// original.
    async fn separate_if_copied(
        &self,
        record: &Record,
        binding: &mut Binding,
        names: &BTreeSet<String>,
        source_server: &dyn ServerResources,
    ) -> Result<Option<String>> {
        let original = match warehouse_copies::relation_to_original(
            (&self.journal, record),
            binding,
            self.warehouse,
            source_server,
            self.env,
        )
        .await?
        {
            _ if self.definition.take_over => return Ok(None),
            Relation::Same => return Ok(None),
            // If a move were mistaken for a copy, the source would retain its log for a pipeline that no longer
            // exists.
            Relation::CopyOrMove(place) if source_server.retains_log() || !names.is_empty() => {
                return Err(Error::setup(format!("{} was copied or moved from {place}", self.warehouse)).help(
                    "if it replaces that warehouse, run once with --take-over; if it is a copy, run `inlet teardown` \
                     on it first, which separates it from the original",
                ));
            }
            Relation::Copy(place) | Relation::CopyOrMove(place) => place,
        };
        warehouse_copies::separate_from_original(binding, record, self.warehouse);
        Ok(Some(original))
    }

    /// Fails if the run would use or drop something on the source that belongs to someone else.
    async fn require_ownership(
        &self,
        binding: &Binding,
        is_new_server: bool,
        source_server: &dyn ServerResources,
    ) -> Result<()> {
        let state = self.record.and_then(|record| record.source.as_ref());
        // The checkpoint's state describes resources on the old server, so it cannot prove ownership on the new one.
        let own_state = state.filter(|_| !is_new_server);
        let owner = binding.owner(&self.journal, self.record);
        let Err(refusal) = source_server.require_ownership(&owner, own_state, self.definition.take_over).await else {
            return Ok(());
        };
        // A process that runs the pipeline may have advanced its slot since the record was read. In that case the
        // refusal is ignored, because the source checks ownership again before it uses the slot.
        let newest = self.journal.newest_record().await?.and_then(|record| record.source);
        if newest.as_ref() == state { Err(refusal) } else { Ok(()) }
    }
}
