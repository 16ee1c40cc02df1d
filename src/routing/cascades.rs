//! Translates a foreign key's cascades from the source's tables and columns to the sink's.
//!
//! The source's log omits the row changes that a cascade causes, so the sink derives them from the rows that it has. If
//! a transform has removed rows or columns that the sink needs for this, the child table is copied again instead.

use std::collections::BTreeSet;

use super::RoutingContext;
use super::column_mapping::ColumnMapping;
use super::graph::RouteGraph;
use super::program::Output;
use super::target::InputPhase;
use crate::changelog::{Cascade, CascadingForeignKey, Change, ParentChange, ReferentialAction, TableId, TableSchema};
use crate::error::Result;

#[derive(Default)]
pub struct CascadeRouter {
    /// The targets for which a warning was already logged, because they keep rows that a cascade has deleted.
    warned_targets: BTreeSet<TableId>,
}

impl CascadeRouter {
    pub async fn apply(
        &mut self,
        id: TableId,
        cascade: Cascade,
        graph: &mut RouteGraph,
        context: &mut RoutingContext<'_>,
    ) -> Result<()> {
        if cascade.is_notice() {
            // A notice is a cascade without changes. It asks a streaming sink, such as Kafka, to keep the table's rows
            // for later cascades. A lake has all the rows anyway.
            return match DedicatedTable::for_source(&id, graph).filter(|_| !context.sink.can_stage()) {
                Some(table) => context.sink.apply(table.id, Change::Cascade(cascade)).await,
                None => Ok(()),
            };
        }
        let children = BTreeSet::from_iter(cascade.foreign_keys.iter().map(|reference| &reference.child));
        if children
            .iter()
            .all(|child| DedicatedTable::for_source(child, graph).is_some_and(|table| table.is_exact_mirror()))
        {
            return context.sink.apply(id, Change::Cascade(cascade)).await;
        }
        let translate = |reference: &CascadingForeignKey| {
            let parent = match children.contains(&reference.parent) {
                true => Some(DedicatedTable::for_source(&reference.parent, graph)?),
                false => None,
            };
            DedicatedTable::for_source(&reference.child, graph)?.translate(reference, parent)
        };
        let translated = Vec::from_iter(cascade.foreign_keys.iter().map(translate));
        let untraceable = untraceable_children(&cascade.foreign_keys, &translated);
        for child in cascade.affected_tables().intersection(&untraceable) {
            // Only a lake can stage copies, so this tells a lake from a streaming sink.
            if context.sink.can_stage() {
                self.copy_child_again(child, &cascade, graph, context)?;
                continue;
            }
            // A streaming sink decides for itself whether such a table is sent again.
            for target in graph.targets_of(child) {
                context.sink.apply(target.clone(), Change::Cascade(Cascade::untraceable(target))).await?;
            }
        }
        let is_kept = |nth: &usize| !untraceable.contains(&cascade.foreign_keys[*nth].child);
        let kept = Vec::from_iter((0..translated.len()).filter(is_kept));
        let renumbered = |cause: &ParentChange| {
            Some(ParentChange {
                foreign_key_index: kept.binary_search(&cause.foreign_key_index).ok()?,
                ..cause.clone()
            })
        };
        let parent_changes = Vec::from_iter(cascade.parent_changes.iter().filter_map(renumbered));
        if kept.is_empty() || (parent_changes.is_empty() && cascade.resumes.is_none()) {
            return Ok(());
        }
        let foreign_keys = kept.iter().filter_map(|nth| translated[*nth].clone()).collect();
        context
            .sink
            .apply(id, Change::Cascade(Cascade { foreign_keys, parent_changes, resumes: cascade.resumes }))
            .await
    }

    fn copy_child_again(
        &mut self,
        child: &TableId,
        cascade: &Cascade,
        graph: &mut RouteGraph,
        context: &RoutingContext<'_>,
    ) -> Result<()> {
        let has_updates = cascade.parent_changes.iter().any(|cause| cause.new.is_some());
        let changes_values =
            cascade.foreign_keys.iter().filter(|reference| reference.child == *child).any(|reference| {
                reference.on_delete == Some(ReferentialAction::SetNull)
                    || (has_updates && reference.on_update.is_some())
            });
        let soft_deletes = context.rules.transform(child).is_some_and(|transform| transform.soft_deletes);
        for id in graph.targets_of(child) {
            let (target, index) = graph.target_and_input(child, &id)?;
            // In a target that keeps deleted rows, a new copy would correct values, but remove no row. So such a target
            // needs a copy only if the cascade changes values.
            if changes_values || !(target.keeps_deleted_rows || soft_deletes) {
                let cause =
                    format!("a foreign key action may have changed its rows, and inlet cannot identify them in {id}");
                target.inputs[index].mark_needs_copy(&id, cause, context.rules)?;
            } else if self.warned_targets.insert(id.clone()) {
                tracing::warn!(
                    "a foreign key may have deleted rows of {child}, which the log leaves out, so {id} keeps them"
                );
            }
        }
        Ok(())
    }
}

/// The tables whose changes the sink cannot derive: the child of each foreign key that could not be translated, and all
/// tables below such a child.
fn untraceable_children<'a>(
    references: &'a [CascadingForeignKey],
    translated: &[Option<CascadingForeignKey>],
) -> BTreeSet<&'a TableId> {
    let untranslated = references.iter().zip(translated).filter(|(_, translated)| translated.is_none());
    let mut children = BTreeSet::from_iter(untranslated.map(|(reference, _)| &reference.child));
    while let Some(below) =
        references.iter().find(|next| children.contains(&next.parent) && !children.contains(&next.child))
    {
        children.insert(&below.child);
    }
    children
}

/// A table of the sink that has the rows of one source table, and no others.
struct DedicatedTable<'a> {
    id: TableId,
    schema: &'a TableSchema,
    mapping: &'a ColumnMapping,
}

impl<'a> DedicatedTable<'a> {
    /// The table that currently receives the changes of `source`: its only target, or its staged copy. A staged copy is
    /// a hidden table that holds the source's rows until they are merged into the target.
    fn for_source(source: &TableId, graph: &'a RouteGraph) -> Option<Self> {
        let [target] = &graph.sources.get(source)?.targets[..] else { return None };
        let target = graph.targets.get(target).filter(|target| !target.inputs.is_shared())?;
        let input = target.inputs.first().filter(|input| input.phase != InputPhase::Suspended)?;
        let mapping = input.mapping.as_ref().filter(|mapping| !mapping.program.soft_deletes)?;
        Some(match input.staged_copy(&target.id) {
            Some(staged) => Self { id: staged.id, schema: &mapping.schema, mapping },
            None => Self { id: target.id.clone(), schema: &target.columns.schema, mapping },
        })
    }

    /// Whether the table has the name, the columns and all rows of its source table.
    fn is_exact_mirror(&self) -> bool {
        let program = &self.mapping.program;
        (self.id == program.id && *self.schema == *program.source && self.mapping.keeps_keys_unique())
            && (program.passes_all_columns() && program.conditions.is_empty())
    }

    /// Maps column indexes of the source table to column indexes of this table. Returns `None` unless this table has
    /// all of those columns unchanged.
    fn positions_of(&self, source_columns: &[usize]) -> Option<Vec<usize>> {
        let Self { schema, mapping, .. } = self;
        let is_passed = |column: usize, input: usize| {
            let output = mapping.output_for(schema, column).map(|output| &mapping.program.outputs[output]);
            matches!(output, Some(Output::Passthrough(passed)) if *passed == input)
                && schema.columns[column].data_type == mapping.program.source.columns[input].data_type
        };
        let position = |input: &usize| (0..schema.columns.len()).find(|column| is_passed(*column, *input));
        mapping.keeps_keys_unique().then(|| source_columns.iter().map(position).collect())?
    }

    /// Translates a foreign key, whose child is this table's source table, to the sink's tables and columns. Returns
    /// `None` if the sink could not derive the foreign key's changes. `parent` is given only if the cascade changes the
    /// parent's rows too.
    fn translate(self, reference: &CascadingForeignKey, parent: Option<Self>) -> Option<CascadingForeignKey> {
        let (columns, program) = (self.positions_of(&reference.columns)?, &self.mapping.program);
        let filtered = program.filters().flat_map(|filter| &filter.inputs);
        let inputs = program.outputs.iter().flat_map(Output::inputs).chain(filtered);
        let changes_values = reference.on_update.is_some() || reference.on_delete == Some(ReferentialAction::SetNull);
        // The sink would change the foreign key's columns, but would not recompute the outputs and filters that depend
        // on them.
        if changes_values && inputs.filter(|input| reference.columns.contains(input)).count() > columns.len() {
            return None;
        }
        let (parent_columns, parent) = match parent {
            // A cascade also passes through the parent rows that a filter has removed, which the sink does not have.
            Some(parent) if parent.mapping.program.filters().next().is_some() => return None,
            Some(parent) => (parent.positions_of(&reference.parent_columns)?, parent.id),
            // The sink does not read this parent's rows, and must not mistake its name for that of a target.
            None => (reference.parent_columns.clone(), TableId::new("", reference.parent.to_string())),
        };
        Some(CascadingForeignKey { child: self.id, columns, parent, parent_columns, ..reference.clone() })
    }
}
