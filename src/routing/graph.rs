//! Records which source tables are written to which targets. A target is a table in the sink.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::lineage::Lineage;
use super::program::TransformProgram;
use super::target::{Target, set_input_aside};
use super::{RoutingContext, Rules};
use crate::changelog::{Alteration, TableId};
use crate::error::{Error, Result};

#[derive(Default)]
pub struct SourceTable {
    /// The table's transform, compiled for its columns. It is `None` while the table is set aside, and while the
    /// current rules cannot be compiled for the columns that were restored from the checkpoint.
    pub program: Option<Arc<TransformProgram>>,
    pub targets: Vec<TableId>,
}

/// Each source table lists its targets, and each of those targets lists the source table among its inputs.
#[derive(Default)]
pub struct RouteGraph {
    pub sources: BTreeMap<TableId, SourceTable>,
    pub targets: BTreeMap<TableId, Target>,
}

impl RouteGraph {
    pub fn program(&self, source: &TableId) -> Option<&Arc<TransformProgram>> {
        self.sources.get(source)?.program.as_ref()
    }

    pub fn targets_of(&self, source: &TableId) -> Vec<TableId> {
        self.sources.get(source).map(|table| table.targets.clone()).unwrap_or_default()
    }

    pub fn target(&mut self, id: &TableId) -> Result<&mut Target> {
        self.targets.get_mut(id).ok_or_else(|| Error::internal(format!("the target {id} vanished")))
    }

    /// The target `id`, and the index of `source` among its inputs.
    pub fn target_and_input(&mut self, source: &TableId, id: &TableId) -> Result<(&mut Target, usize)> {
        let target = self.target(id)?;
        let index = target.inputs.position(source);
        Ok((target, index.ok_or_else(|| Error::internal(format!("{source} does not feed {id}")))?))
    }

    /// Compiles a source table's transform for its new columns, and stores the resulting program. Returns the program,
    /// and how its output columns relate to those of the previous program.
    pub fn bind(
        &mut self,
        source: &TableId,
        alteration: Alteration,
        rules: &Rules,
    ) -> Result<(Arc<TransformProgram>, Lineage)> {
        let program = Arc::new(TransformProgram::bind(rules, source, alteration.schema)?);
        let unbound = || SourceTable { program: None, targets: rules.targets(source) };
        let lineage = match self.sources.entry(source.clone()).or_insert_with(unbound).program.replace(program.clone())
        {
            Some(old) => Lineage::trace(&old, &program, &alteration.origins),
            None => Lineage::initial(&program),
        };
        Ok((program, lineage))
    }

    /// Returns the target `id`, which `program` is about to write to, and creates it if it is new. `starts_copy` says
    /// whether the source table is about to be copied into the target.
    pub async fn open_target(
        &mut self,
        id: &TableId,
        program: &Arc<TransformProgram>,
        starts_copy: bool,
        context: &mut RoutingContext<'_>,
    ) -> Result<&mut Target> {
        if self.targets.get(id).is_none_or(|target| starts_copy || target.inputs.position(&program.id).is_none()) {
            let table_info = context.sink.inspect(id, context.rules.table_options(&program.id)).await?;
            match self.targets.get_mut(id) {
                Some(target) => target.combines_rows = table_info.combines_rows,
                None => {
                    drop(self.targets.insert(id.clone(), Target::open(id, program, table_info, starts_copy, context)?))
                }
            }
        }
        self.target(id)
    }

    /// Adds a source table that was restored from the checkpoint to the inputs of the target `to`, after the user has
    /// edited the routes. If the source can copy the table again, its changes are discarded until that copy starts.
    pub async fn add_route(
        &mut self,
        source: &TableId,
        to: &TableId,
        program: Option<&Arc<TransformProgram>>,
        context: &mut RoutingContext<'_>,
    ) -> Result<()> {
        if let Some(program) = program.filter(|_| !context.rules.can_copy_again) {
            tracing::warn!("{source} goes to {to} from now on, without its earlier messages");
            let target = self.open_target(to, program, false, context).await?;
            return target.start_without_copy(program, &Lineage::initial(program), context).await;
        }
        let target = match program {
            Some(program) => self.open_target(to, program, true, context).await?,
            None => self.targets.entry(to.clone()).or_insert_with(|| Target::new(to)),
        };
        let index = target.inputs.find_or_add(source);
        target.inputs[index].suspend(to, &format!("it goes to {to} now"), context).await
    }

    /// Stops routing a source table until its next copy starts. Returns the targets that lack its changes from now on.
    pub async fn set_aside(&mut self, source: &TableId, context: &mut RoutingContext<'_>) -> Result<Vec<TableId>> {
        let (mut behind, mut routes) = (Vec::new(), Vec::new());
        for id in self.sources.remove(source).map(|table| table.targets).unwrap_or_default() {
            // If the target could not be opened, the sink may still have claimed its table.
            let target = self.targets.entry(id.clone()).or_insert_with(|| Target::new(&id));
            if !set_input_aside(target, source, context).await? {
                self.targets.remove(&id);
                continue;
            }
            routes.extend(target.inputs.position(source).map(|_| id.clone()));
            behind.push(id);
        }
        if !routes.is_empty() {
            self.sources.insert(source.clone(), SourceTable { program: None, targets: routes });
        }
        Ok(behind)
    }

    /// Routes a table that was set aside by the current rules, because the user may have edited them in the meantime.
    pub async fn update_routes(&mut self, source: &TableId, context: &mut RoutingContext<'_>) -> Result<()> {
        let wanted = context.rules.targets(source);
        let Some(table) = self.sources.get_mut(source).filter(|table| table.program.is_none()) else { return Ok(()) };
        let previous = std::mem::replace(&mut table.targets, wanted.clone());
        for removed in previous.iter().filter(|target| !wanted.contains(target)) {
            tracing::warn!("{source} no longer goes to {removed}, which keeps the rows that it has");
            self.remove_route(source, removed, false, context).await.map_err(Error::stops_pipeline)?;
        }
        Ok(())
    }

    /// Removes a source table from the inputs of the target `id`. `is_dropped` is true if the source has dropped the
    /// table, and false if the table is merely no longer routed there.
    pub async fn remove_route(
        &mut self,
        source: &TableId,
        id: &TableId,
        is_dropped: bool,
        context: &mut RoutingContext<'_>,
    ) -> Result<()> {
        let (target, index) = self.target_and_input(source, id)?;
        if target.remove_input(index, is_dropped, context).await? {
            self.targets.remove(id);
        }
        Ok(())
    }
}
