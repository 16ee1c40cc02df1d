//! Finds out, before anything is written, whether a run would write to tables that its pipeline did not create.

use std::sync::Arc;

use super::Definition;
use super::journal::Journal;
use crate::changelog::{Alteration, Change, ColumnOrigin};
use crate::connector::{Finding, Findings, Role, SinkContext};
use crate::environment::Environment;
use crate::error::Result;
use crate::routing::{Router, RoutingContext};
use crate::storage::Folder;

const MAX_NAMES_SHOWN: usize = 10;

/// Fails if a first run would write to a table that the pipeline does not own. The sink makes the same check for each
/// table that appears later.
pub async fn check_ownership(definition: &Definition, warehouse: &Folder, env: &Environment) -> Result<()> {
    let record = Journal::new(warehouse, &definition.name).newest_record().await?;
    let mut findings = Findings::default();
    if record.is_none_or(|record| record.source.is_none()) {
        find_ownership_problems(definition, warehouse, env, &mut findings).await?;
    }
    findings.all.iter().try_for_each(Finding::fail_if_problem)
}

/// Records a problem for each table that a run would not be allowed to write.
pub async fn find_ownership_problems(
    definition: &Definition,
    warehouse: &Folder,
    env: &Environment,
    findings: &mut Findings,
) -> Result<()> {
    let Some(lake) = definition.sink.warehouse() else { return Ok(()) };
    // `_inlet` holds only the pipelines' own files. A warehouse with no other folder has no tables yet.
    if warehouse.folder_names().await?.iter().all(|name| name == "_inlet") {
        return Ok(());
    }
    let record = Journal::new(warehouse, &definition.name).newest_record().await?;
    let context = SinkContext {
        warehouse,
        env,
        pipeline: &definition.name,
        identity: record.as_ref().map_or("", |record| &record.identity),
        memory: definition.memory,
        source_can_copy_again: definition.source.can_copy_again(),
        role: Role::Alone,
        maintenance_share: Default::default(),
    };
    let mut sink = lake.dry_run(&context);
    sink.recover(record.as_ref().and_then(|record| record.sink.as_ref())).await?;
    if let Some(tables) = definition.source.list_tables().await? {
        // Only the checkpoint's masks (its hashed and excluded columns) are wanted. The tables are routed afresh, as
        // for a first copy.
        let new_router = || Router::new(&definition.name, env, Arc::default());
        let routing = record.as_ref().and_then(|record| record.routing.as_ref());
        let mut rules = new_router().recover(routing, &definition.rules, sink.as_mut())?;
        rules.update_masks(rules.masks_for_source().masks_for_catalog(&tables)?);
        let mut router = new_router();
        for table in tables.into_iter().filter(|table| !rules.is_withheld(&table.id)) {
            let alteration =
                Alteration { origins: ColumnOrigin::by_name(&table.schema, |_| true), schema: table.schema };
            let start = Change::CopyStarted { alteration, size: table.size };
            router.apply(table.id, start, &mut RoutingContext { rules: &rules, sink: sink.as_mut() }).await?;
        }
        for (id, error) in sink.into_refusals() {
            findings.add(Finding::problem(error).about_table(id, "tables of the warehouse are not this pipeline's"));
        }
        return Ok(());
    }
    // This source cannot list its tables in advance, so it may send changes for any table in the warehouse.
    sink.try_existing_tables().await?;
    let refusals = sink.into_refusals();
    if !refusals.is_empty() {
        let mut names = Vec::from_iter(refusals.keys().take(MAX_NAMES_SHOWN).map(ToString::to_string));
        names.extend((refusals.len() > MAX_NAMES_SHOWN).then(|| "others".into()));
        findings.warn(
            format!("the pipeline would stop at a change for a table that it did not create: {}", names.join(", ")),
            "if the source has such changes, use another warehouse, or let inlet have the table with --take-over",
        );
    }
    Ok(())
}
