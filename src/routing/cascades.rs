//! Points cascades at the sink's tables. A sink derives their changes from the rows that it has, so a child table whose
//! transform has hidden what that takes is copied again.

use std::collections::BTreeSet;

use super::fit::Fit;
use super::program::Output;
use super::target::Phase;
use super::{Router, Way};
use crate::changelog::{Action, Cascade, Cause, Change, Reference, TableId, TableSchema};
use crate::error::Result;

/// The table of the sink that has one source table's rows, and no others.
struct Own<'a> {
    id: TableId,
    schema: &'a TableSchema,
    fit: &'a Fit,
}

impl Router {
    pub(super) async fn cascade(&mut self, id: TableId, cascade: Cascade, way: &mut Way<'_>) -> Result<()> {
        if cascade.is_notice() {
            // A lake has the rows of every table anyway.
            return match self.own_table(&id).filter(|_| !way.sink.can_stage()) {
                Some(own) => way.sink.apply(own.id, Change::Cascade(cascade)).await,
                None => Ok(()),
            };
        }
        let children = BTreeSet::from_iter(cascade.references.iter().map(|reference| &reference.child));
        let is_untouched = |id: &&TableId| {
            self.own_table(id).is_some_and(|Own { id: own, schema, fit }| {
                let program = &fit.program;
                (own == **id && *schema == *program.source && fit.is_unique())
                    && (program.passes_all_columns() && program.gates.is_empty())
            })
        };
        if children.iter().all(is_untouched) {
            return way.sink.apply(id, Change::Cascade(cascade)).await;
        }
        let placed = Vec::from_iter(cascade.references.iter().map(|it| self.placed(it, children.contains(&it.parent))));
        let pairs = || cascade.references.iter().zip(&placed);
        let mut lost = BTreeSet::from_iter(pairs().filter(|(_, placed)| placed.is_none()).map(|(it, _)| &it.child));
        while let Some(next) =
            cascade.references.iter().find(|it| lost.contains(&it.parent) && !lost.contains(&it.child))
        {
            lost.insert(&next.child);
        }
        for child in cascade.reached_tables().intersection(&lost) {
            match way.sink.can_stage() {
                true => self.copy_child_again(child, &cascade, way)?,
                false => self.tell_stream(child, way).await?,
            }
        }
        let kept = Vec::from_iter((0..placed.len()).filter(|nth| !lost.contains(&cascade.references[*nth].child)));
        let moved =
            |cause: &Cause| Some(Cause { reference: kept.binary_search(&cause.reference).ok()?, ..cause.clone() });
        let causes = Vec::from_iter(cascade.causes.iter().filter_map(moved));
        let references = kept.iter().filter_map(|nth| placed[*nth].clone()).collect();
        if causes.is_empty() {
            Ok(())
        } else {
            way.sink.apply(id, Change::Cascade(Cascade { references, causes })).await
        }
    }

    fn own_table(&self, id: &TableId) -> Option<Own<'_>> {
        let [target] = &self.tables.get(id)?.targets[..] else { return None };
        let target = self.targets.get(target).filter(|target| !target.is_shared())?;
        let feed = target.feeds.first()?;
        let fit = feed.fit.as_ref().filter(|fit| !fit.program.soft_deletes)?;
        match feed.phase {
            Phase::Live | Phase::Direct => Some(Own { id: target.id.clone(), schema: &target.schema, fit }),
            Phase::Staged => Some(Own { id: target.staging_id(0), schema: &fit.schema, fit }),
            Phase::Void => None,
        }
    }

    /// Where the target has these source columns, as they are.
    fn places(&self, id: &TableId, columns: &[usize]) -> Option<(TableId, Vec<usize>)> {
        let Own { id, schema, fit } = self.own_table(id).filter(|own| own.fit.is_unique())?;
        let is_passed = |column: usize, input: usize| {
            let output = fit.place(schema, column).map(|output| &fit.program.outputs[output]);
            matches!(output, Some(Output::Passed(passed)) if *passed == input)
                && schema.columns[column].data_type == fit.program.source.columns[input].data_type
        };
        let place = |input: &usize| (0..schema.columns.len()).find(|column| is_passed(*column, *input));
        Some((id, columns.iter().map(place).collect::<Option<_>>()?))
    }

    fn placed(&self, reference: &Reference, parent_is_child: bool) -> Option<Reference> {
        let (child, columns) = self.places(&reference.child, &reference.columns)?;
        let program = &self.own_table(&reference.child)?.fit.program;
        let inputs = program.outputs.iter().flat_map(Output::inputs).chain(program.sieves().flat_map(|it| &it.inputs));
        let changes_values = reference.on_update.is_some() || reference.on_delete == Some(Action::SetNull);
        if changes_values && inputs.filter(|input| reference.columns.contains(input)).count() > columns.len() {
            return None;
        }
        let (parent, parent_columns) = match parent_is_child {
            // Cascades pass through rows that a filter has kept from the lake.
            true if self.own_table(&reference.parent)?.fit.program.sieves().next().is_some() => return None,
            true => self.places(&reference.parent, &reference.parent_columns)?,
            // Its rows are not looked at, and its name must not be taken for that of a target.
            false => (TableId::new("", reference.parent.to_string()), reference.parent_columns.clone()),
        };
        Some(Reference { child, columns, parent, parent_columns, ..reference.clone() })
    }

    fn copy_child_again(&mut self, child: &TableId, cascade: &Cascade, way: &mut Way<'_>) -> Result<()> {
        let has_updates = cascade.causes.iter().any(|cause| cause.new.is_some());
        let changes_values = cascade.references.iter().filter(|it| it.child == *child).any(|reference| {
            reference.on_delete == Some(Action::SetNull) || (has_updates && reference.on_update.is_some())
        });
        for id in self.targets_of(child) {
            let (target, feed) = self.feed(child, &id)?;
            // A copy that is laid over kept rows mends their values, but takes none of them away.
            let keeps_rows = target.keeps_rows || way.rules.transform(child).is_some_and(|it| it.soft_deletes);
            if changes_values || !keeps_rows {
                let cause = format!("a foreign key may have changed its rows, which cannot be told from those in {id}");
                target.spoil(feed, cause, way.rules)?;
            } else if self.warned.insert(id.clone()) {
                tracing::warn!(
                    "a foreign key may have deleted rows of {child}, which the log leaves out, so {id} keeps them"
                );
            }
        }
        Ok(())
    }

    /// A stream decides for itself whether such a table is sent again.
    async fn tell_stream(&self, child: &TableId, way: &mut Way<'_>) -> Result<()> {
        for target in self.targets_of(child) {
            way.sink.apply(target.clone(), Change::Cascade(Cascade::untraceable(target))).await?;
        }
        Ok(())
    }
}
