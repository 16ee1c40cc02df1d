//! What a source table's rows, new columns, truncates and end do to a target.

use std::sync::Arc;

use arrow::array::BooleanArray;
use arrow::compute::filter;

use super::Way;
use super::behavior::{Event, Mode};
use super::evolve::{Step, evolve};
use super::fingerprint::fingerprint;
use super::origins::Lineage;
use super::program::Program;
use super::project::Projected;
use super::target::{Feed, Phase, Target};
use crate::changelog::{Alteration, Change, ChangeBatch, RowKind};
use crate::error::{Error, Result};

/// Why a source table's columns are given anew.
#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    /// The source only says which columns there are now, and they match the old ones by name.
    Columns,
    SchemaChange,
    /// A value needs more room than the lake's columns had.
    Value,
}

impl Target {
    pub async fn rows(&mut self, feed: usize, rows: &Projected, is_copied: bool, way: &mut Way<'_>) -> Result<()> {
        let (phase, findings) = (self.feeds[feed].phase, &rows.findings);
        if phase == Phase::Void {
            return Ok(());
        }
        let fit = self.feeds[feed].fit()?;
        let mut batch = fit.cut_to_milliseconds(rows.batch.clone());
        // Only a finished table notices that it has no earlier version of a row.
        let may_lack_row = (phase != Phase::Live || self.combines) && fit.program.sieves().next().is_some();
        let unfilled =
            (may_lack_row && !batch.absent.is_empty()).then(|| "a row that passed its filter lacked values".into());
        if let Some(doubt) = findings.doubt.clone().or(unfilled) {
            self.spoil(feed, doubt, way.rules)?;
        }
        if batch.rows() == 0 {
            return Ok(());
        }
        self.keeps_rows |= findings.soft_deleted;
        let change = if is_copied { Change::CopiedRows } else { Change::Rows };
        if phase == Phase::Staged {
            way.sink.apply(self.staging_id(feed), change(fit.to_stage(batch.clone(), &rows.scope)?)).await?;
            if is_copied || !self.feeds[feed].has_rows {
                return Ok(());
            }
        } else if findings.deletes_blindly && self.combines {
            return Err(fit.program.lacks_old_row("a filter in front of a merge engine"));
        }
        fit.split_moves(&mut batch)?;
        if phase == Phase::Staged {
            // A copy that is laid over the rows takes none away.
            batch = deletes_of(&batch)?;
        }
        self.feeds[feed].has_rows = true;
        let batch = fit.conform(batch, &self.id, &self.schema)?;
        if batch.rows() > 0 { self.send(change(batch), way).await } else { Ok(()) }
    }

    /// A table that starts without a copy.
    pub async fn start_empty(&mut self, program: &Arc<Program>, lineage: &Lineage, way: &mut Way<'_>) -> Result<()> {
        let (feed, fit) = (self.join(&program.id), self.fit(program, way.rules)?);
        let new = Alteration { schema: fit.schema.clone(), origins: lineage.origins.clone() };
        let step = Step { source: &program.id, old: None, new: &new, is_shared: true };
        self.schema = match self.is_new && self.feeds.len() == 1 {
            true => fit.schema.clone(),
            false => evolve(&self.id, &self.schema, &step, &self.behavior(way.rules))?.alteration.schema,
        };
        self.is_new &= self.is_copying;
        let rules = fingerprint(&fit, &self.schema, way.rules);
        let feed = &mut self.feeds[feed];
        // The sink may have had rows of it before.
        (feed.phase, feed.has_rows, feed.rules, feed.fit) = (Phase::Live, true, rules, Some(fit));
        self.send(Change::Schema(self.schema.clone()), way).await
    }

    pub async fn alter(
        &mut self,
        feed: usize,
        (program, lineage): (&Arc<Program>, &Lineage),
        cause: Cause,
        way: &mut Way<'_>,
    ) -> Result<()> {
        let fit = self.fit(program, way.rules)?;
        let (old, own) = (self.feeds[feed].fit.replace(fit.clone()), &self.feeds[feed]);
        if own.phase == Phase::Void && (!own.has_rows || self.is_new) {
            return Ok(());
        }
        let new = Alteration { schema: fit.schema.clone(), origins: lineage.origins.clone() };
        let old = old.as_ref().map(|fit| &*fit.schema);
        let step = Step { source: &program.id, old, new: &new, is_shared: self.is_shared() };
        let behavior = match cause {
            Cause::Value => self.behavior(way.rules).for_widening(),
            _ if !self.is_new && self.removes_or_reuses_a_name(&step) => way.rules.behavior.clone(),
            _ => self.behavior(way.rules),
        };
        let evolved = evolve(&self.id, &self.schema, &step, &behavior)?;
        let is_lost =
            |name: &&String| new.schema.column(name).is_none() && evolved.alteration.schema.column(name).is_some();
        self.lost_columns.extend(old.iter().flat_map(|old| &old.columns).map(|it| &it.name).filter(is_lost).cloned());
        if own.phase == Phase::Staged {
            way.sink
                .apply(self.staging_id(feed), Change::Alter(fit.staged(new.origins.clone(), self.combines)))
                .await?;
        }
        let Feed { has_rows, phase, .. } = self.feeds[feed];
        let miscomputed = lineage.doubt.clone().filter(|_| has_rows || phase == Phase::Staged);
        if let Some(doubt) = miscomputed.or(evolved.doubt.filter(|_| has_rows)) {
            self.spoil(feed, doubt, way.rules)?;
        }
        self.feeds[feed].rules = fingerprint(&fit, &evolved.alteration.schema, way.rules);
        match cause == Cause::Columns {
            true => {
                self.schema = evolved.alteration.schema;
                self.send(Change::Schema(self.schema.clone()), way).await
            }
            false => self.take_columns(evolved.alteration, way).await,
        }
    }

    /// Values only add columns and change their types, so among messages too this is a change of the source's schema.
    fn removes_or_reuses_a_name(&self, Step { old, new, .. }: &Step) -> bool {
        old.is_some_and(|old| {
            let is_back = |name: &String| old.column(name).is_none() && new.schema.column(name).is_some();
            old.columns.iter().any(|it| new.schema.column(&it.name).is_none()) || self.lost_columns.iter().any(is_back)
        })
    }

    pub async fn take_columns(&mut self, alteration: Alteration, way: &mut Way<'_>) -> Result<()> {
        self.schema = alteration.schema.clone();
        self.send(Change::Alter(alteration), way).await
    }

    pub async fn truncate(&mut self, feed: usize, way: &mut Way<'_>) -> Result<()> {
        let source = self.feeds[feed].source.clone();
        if !way.rules.behavior.follows(Event::Truncate, format!("{source} was truncated"))? {
            self.note_kept_rows(feed, "truncated");
            return Ok(());
        }
        match self.feeds[feed].phase {
            Phase::Live if !self.is_shared() => {
                self.keeps_rows = false;
                self.preserve_removed_rows(way);
                self.send(Change::Truncate, way).await
            }
            Phase::Live if !self.feeds[feed].has_rows => Ok(()),
            _ => self.take_out_rows(&format!("{source} was truncated"), way).await,
        }
    }

    /// The source table is gone, or no longer goes here. Returns whether there is nothing left to remember.
    pub async fn leave(&mut self, feed: usize, is_dropped: bool, way: &mut Way<'_>) -> Result<bool> {
        let source = self.feeds[feed].source.clone();
        let cause = format!("{source} {}", if is_dropped { "was dropped" } else { "no longer goes there" });
        let removes = is_dropped && way.rules.behavior.follows(Event::DropTable, &cause)?;
        if is_dropped && !removes {
            self.note_kept_rows(feed, "dropped");
        }
        self.unstage(feed, way).await?;
        let (was_shared, gone) = (self.is_shared(), self.feeds.remove(feed));
        let is_half_copied = gone.phase == Phase::Direct || self.is_copying;
        if gone.has_rows && !removes && !is_half_copied {
            self.former_feeds.push(source);
            self.keeps_rows = true;
        }
        if self.feeds.is_empty() {
            let drops = removes && self.former_feeds.is_empty();
            if removes && !drops && was_shared {
                tracing::warn!("{} keeps the rows of {}, as it has those of other tables too", self.id, gone.source);
            }
            if drops {
                self.preserve_removed_rows(way);
            }
            self.send(if drops { Change::Drop } else { Change::Release }, way).await?;
            return Ok(drops || is_half_copied || !is_dropped || self.former_feeds.is_empty());
        } else if gone.has_rows && (removes || is_half_copied) {
            self.take_out_rows(&cause, way).await?;
        }
        self.finish_copies(way).await.map(|()| false)
    }

    fn preserve_removed_rows(&self, way: &mut Way<'_>) {
        if way.rules.behavior.mode == Mode::Preserve {
            way.sink.keep_replaced_rows(&self.id);
        }
    }

    fn note_kept_rows(&mut self, feed: usize, what: &str) {
        let feed = &self.feeds[feed];
        self.keeps_rows |= feed.has_rows;
        tracing::warn!(
            "{} was {what} at the source, and {} keeps its rows; `schema.change.behavior: evolve` would follow the source",
            feed.source,
            self.id
        );
    }

    /// A row does not say which table it came from, so one table's rows go only with a new copy of all.
    async fn take_out_rows(&mut self, cause: &str, way: &mut Way<'_>) -> Result<()> {
        let id = &self.id;
        if !way.rules.can_copy_again {
            return Err(Error::data(format!("{cause}, and its rows cannot be told from the others in {id}"))
                .help("keep them, with `exclude.schema.changes: [truncate.table, drop.table]` in the sink"));
        } else if self.keeps_rows && !self.is_copying {
            tracing::warn!(
                "{cause}, but {id} keeps those rows: `inlet recopy` takes them out, with all others that it keeps"
            );
            return Ok(());
        }
        let cause = format!("{cause}, which shares {id}");
        self.preserve_removed_rows(way);
        for feed in 0..self.feeds.len() {
            self.feeds[feed].has_rows = true;
            self.void(feed, &cause, way).await?;
        }
        Ok(())
    }
}

fn deletes_of(batch: &ChangeBatch) -> Result<ChangeBatch> {
    let is_delete = BooleanArray::from_iter(batch.kinds.iter().map(|kind| *kind == RowKind::Delete));
    let columns = batch.columns.iter().map(|column| filter(column, &is_delete)).collect::<Result<_, _>>()?;
    Ok(ChangeBatch::new(columns, vec![RowKind::Delete; is_delete.true_count()]))
}
