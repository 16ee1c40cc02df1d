//! Plans where a source's tables would go, by routing them to a sink that discards everything.

use std::sync::Arc;

use async_trait::async_trait;

use super::{Router, RoutingContext, Rules};
use crate::changelog::{Alteration, Change, CheckpointId, ColumnOrigin, SavedState, TableId, TableSchema};
use crate::connector::{DiscoveredTable, Sink, SinkPhase, TableSnapshot};
use crate::environment::Environment;
use crate::error::{Error, Result};

pub struct PlannedTable {
    pub id: TableId,
    pub sources: Vec<TableId>,
    pub schema: Arc<TableSchema>,
    pub partition: Vec<String>,
}

/// Returns the tables that the sink would get, or the first mistake in the rules for these source tables.
///
/// `stored` is the router's part of the newest checkpoint. The tables that are `set_aside` are left out, because their
/// faults must not keep the other tables from starting.
///
/// This also checks that the source's log has old rows where the rules need them. After the first run, only tables with
/// a transform are checked, because an existing table's key may lack the columns of `partition.key`.
pub async fn plan(
    tables: &[DiscoveredTable],
    rules: &Rules,
    (is_first_run, stored): (bool, Option<&SavedState>),
    set_aside: &[&TableId],
    env: &Environment,
) -> Result<Vec<PlannedTable>> {
    let (mut rules, _) = rules.restore_from(stored)?;
    rules.update_masks(rules.masks_for_source().masks_for_catalog(tables)?);
    let (rules, mut router, mut sink) = (&rules, Router::new("", env, Arc::default()), DiscardingSink);
    let routed = tables.iter().filter(|table| !set_aside.contains(&&table.id) && !rules.is_withheld(&table.id));
    for DiscoveredTable { id, schema, size, .. } in routed {
        let alteration = Alteration { schema: schema.clone(), origins: ColumnOrigin::by_name(schema, |_| true) };
        let start = Change::CopyStarted { alteration, size: *size };
        router.apply(id.clone(), start, &mut RoutingContext { rules, sink: &mut sink }).await?;
    }
    // The error names the first table whose log lacks old rows, and has the statements for all such tables.
    let mut lacks_old_rows: Option<Error> = None;
    for table in tables
        .iter()
        .filter(|table| !table.schema.key.is_empty() && (is_first_run || rules.transform(&table.id).is_some()))
    {
        let Some(remedy) = &table.old_rows_remedy else { continue };
        for id in router.graph.targets_of(&table.id) {
            let (target, index) = router.graph.target_and_input(&table.id, &id)?;
            let mapping = target.inputs[index].mapping()?;
            let key = mapping
                .changeable_key_columns()
                .next()
                .map(|_| format!("the key ({})", mapping.schema.key_names().join(", ")));
            if let Some(needed_by) = key.or(mapping.program.soft_deletes.then(|| "SOFT_DELETE".into())) {
                let error = Error::setup(format!("the log of {} lacks old rows, which {needed_by} needs", table.id));
                let error = lacks_old_rows.take().unwrap_or(error.help(remedy));
                // A remedy with a <placeholder> is not a statement that can be run.
                lacks_old_rows = Some(if remedy.contains(" <") { error } else { error.fixed_by(remedy) });
            }
        }
    }
    if let Some(error) = lacks_old_rows {
        return Err(error);
    }
    for rule in rules.unmatched_patterns(&Vec::from_iter(tables.iter().map(|table| &table.id))) {
        tracing::warn!(
            "{}",
            rule.locate_error(Error::usage(format!("`{}` matches none of the source's tables", rule.value)))
        );
    }
    let planned = router.graph.targets.into_values().map(|target| PlannedTable {
        partition: target
            .inputs
            .iter()
            .flat_map(|input| rules.partition_columns(&input.source, &target.id))
            .cloned()
            .collect::<indexmap::IndexSet<_>>()
            .into_iter()
            .collect(),
        sources: target.inputs.iter().map(|input| input.source.clone()).collect(),
        id: target.id,
        schema: target.columns.schema,
    });
    Ok(planned.collect())
}

struct DiscardingSink;

#[async_trait]
impl Sink for DiscardingSink {
    async fn recover(&mut self, _: Option<&SavedState>) -> Result<()> {
        Ok(())
    }

    async fn apply(&mut self, _: TableId, _: Change) -> Result<()> {
        Ok(())
    }

    async fn prepare(&mut self, _: CheckpointId) -> Result<SavedState> {
        SavedState::from_value(&())
    }

    async fn commit(&mut self) -> Result<Vec<TableSnapshot<SinkPhase>>> {
        Ok(Vec::new())
    }
}
