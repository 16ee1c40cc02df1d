//! Binds the tables that a run resumes to the current rules, which may differ from the rules of the previous run.

use std::sync::Arc;

use super::RoutingContext;
use super::graph::{RouteGraph, SourceTable};
use super::program::TransformProgram;
use super::rules::OnEdit;
use super::target::Target;
use crate::changelog::{TableId, TableSchema};
use crate::error::Result;

/// The source tables that resume from the last checkpoint, with their columns. All of them are collected before any is
/// bound, because one table's new target may be another table's old target.
#[derive(Default)]
pub struct ResumedTables {
    followed: Vec<(TableId, Arc<TableSchema>)>,
    set_aside: Vec<TableId>,
}

impl ResumedTables {
    pub fn add(&mut self, id: TableId, schema: Arc<TableSchema>) {
        self.followed.push((id, schema));
    }

    pub fn add_set_aside(&mut self, id: TableId) {
        self.set_aside.push(id);
    }

    /// Gives each table its [`TransformProgram`], and the routes that the current rules ask for.
    pub async fn bind(self, graph: &mut RouteGraph, context: &mut RoutingContext<'_>) -> Result<()> {
        self.restore_exact_mirrors(graph);
        let rules = context.rules;
        for (id, schema) in self.followed {
            let (previous, wanted) = (graph.targets_of(&id), rules.targets(&id));
            for removed in previous.iter().filter(|target| !wanted.contains(target)) {
                tracing::warn!("{id} no longer goes to {removed}, which keeps the rows that it has");
                graph.remove_route(&id, removed, false, context).await?;
            }
            let program = match TransformProgram::bind(rules, &id, schema) {
                Ok(program) => Some(Arc::new(program)),
                // The rules may be meant for columns that the table gets further on in the log.
                Err(_) if rules.can_copy_again && rules.on_edit != OnEdit::Keep => None,
                Err(error) => return Err(error),
            };
            for target in &wanted {
                match previous.contains(target) {
                    true => graph.target(target)?.resume(&id, program.as_ref(), context).await?,
                    false => graph.add_route(&id, target, program.as_ref(), context).await?,
                }
            }
            graph.sources.insert(id, SourceTable { program, targets: wanted });
        }
        // A retry may have started a copy of one of these tables before the checkpoint. Setting the table aside again
        // abandons that copy.
        for id in &self.set_aside {
            graph.set_aside(id, context).await?;
        }
        Ok(())
    }

    /// A checkpoint does not store a target that is an exact mirror of its source table. So if the checkpoint has no
    /// route for a table, that table went to the target of the same name. This restores those targets.
    fn restore_exact_mirrors(&self, graph: &mut RouteGraph) {
        for (id, schema) in Vec::from_iter(self.followed.iter().filter(|(id, _)| !graph.sources.contains_key(id))) {
            let target = graph.targets.entry(id.clone()).or_insert_with(|| Target::with_schema(id, schema.clone()));
            target.inputs.add_live(id);
            graph.sources.insert(id.clone(), SourceTable { program: None, targets: vec![id.clone()] });
        }
    }
}
