//! How the copies of several source tables make one target.
//!
//! A sink takes one copy of a table at a time, in which a row may come twice. So only one feed is copied straight into
//! the target, and none whose rows a merge engine would add up. The others are staged, and poured in as changes. Readers
//! see the target change once all are done. A stream cannot stage, and takes all copies side by side.

use std::sync::Arc;

use super::Way;
use super::behavior::Mode;
use super::evolve::{Step, evolve};
use super::fingerprint::fingerprint;
use super::fit::Fit;
use super::origins::Lineage;
use super::program::Program;
use super::target::{Phase, Target};
use crate::changelog::{Alteration, Change, SizeEstimate};
use crate::error::Result;

impl Target {
    pub async fn start_copy(
        &mut self,
        program: &Arc<Program>,
        lineage: &Lineage,
        size: SizeEstimate,
        way: &mut Way<'_>,
    ) -> Result<()> {
        let (feed, fit) = (self.join(&program.id), self.fit(program, way.rules)?);
        // A copy that starts for another reason, such as a lost position, is no consent to an edit of the rules.
        if !way.sink.tables_needing_copy().contains_key(&self.id)
            && let Some(refusal) = self.feeds.iter_mut().find_map(|feed| feed.refusal.take())
        {
            return Err(refusal);
        }
        let own = &self.feeds[feed];
        let old = own.fit.as_ref().filter(|_| own.has_rows || own.phase != Phase::Void).map(|fit| &*fit.schema);
        let new = Alteration { schema: fit.schema.clone(), origins: lineage.origins.clone() };
        let mut step = Step { source: &program.id, old, new: &new, is_shared: self.is_shared() };
        let replaces = self.is_replaced_by(feed, way) && !self.would_lose_kept_columns(&fit, &step, way);
        step.is_shared = self.feeds.len() > 1 || !replaces;
        let is_alone = self.feeds.iter().enumerate().all(|(nth, other)| nth == feed || other.phase == Phase::Void);
        let alteration = match replaces && self.is_new && is_alone {
            true => new.clone(),
            false => evolve(&self.id, &self.schema, &step, &self.behavior(way.rules))?.alteration,
        };

        if replaces {
            // What the table was told to keep is not lost to a copy that nobody has asked for.
            let has_kept =
                self.keeps_rows || (!self.lost_columns.is_empty() && way.rules.behavior.mode != Mode::Evolve);
            if has_kept && !self.is_new && !way.sink.tables_needing_copy().contains_key(&self.id) {
                way.sink.keep_replaced_rows(&self.id);
            }
            self.clear_for(feed, way).await?;
        }
        let is_direct = !way.sink.can_stage() || (replaces && (fit.is_unique() || !self.combines));
        let so_far = self.announced.filter(|_| !replaces && way.sink.can_stage());
        if let Some(so_far) = so_far.or(replaces.then(SizeEstimate::default)) {
            // Until a row is sent the copy can start over for nothing, with buckets for all that is to come.
            let size = SizeEstimate { rows: so_far.rows + size.rows, bytes: so_far.bytes + size.bytes };
            self.schema = alteration.schema.clone();
            self.send(Change::CopyStarted { alteration, size }, way).await?;
            (self.is_copying, self.announced) = (true, Some(size));
        } else {
            self.take_columns(alteration, way).await?;
        }
        if !is_direct {
            let alteration = fit.staged(new.origins, self.combines);
            way.sink.apply(self.staging_id(feed), Change::CopyStarted { alteration, size }).await?;
        } else if replaces {
            self.unstage(feed, way).await?;
        } else {
            way.sink.extend_copy(&self.id);
            self.is_copying = true;
        }
        let (rules, own) = (fingerprint(&fit, &self.schema, way.rules), &mut self.feeds[feed]);
        own.phase = if is_direct { Phase::Direct } else { Phase::Staged };
        own.has_rows &= !replaces;
        (own.is_copied, own.needs_copy, own.refusal, own.rules, own.fit) = (false, None, None, rules, Some(fit));
        Ok(())
    }

    /// Whether this feed's copy starts the target afresh.
    fn is_replaced_by(&self, feed: usize, way: &Way) -> bool {
        let (has_rows, is_sole) = (self.feeds[feed].has_rows, self.feeds.len() == 1);
        if self.is_copying {
            return has_rows || is_sole;
        }
        let is_asked_for = || way.sink.tables_needing_copy().contains_key(&self.id);
        if self.is_new || !self.keeps_rows {
            return self.is_new || has_rows || is_sole || is_asked_for();
        }
        // Rows that are sent a second time must take their own place.
        let would_double = has_rows && (self.schema.key.is_empty() || self.combines);
        let replaces = would_double || is_asked_for();
        match (replaces, has_rows) {
            (true, _) => tracing::warn!("{} loses the rows that it had kept, and that its source lacks", self.id),
            (false, true) => tracing::warn!(
                "{} keeps rows that its source lacks, so the new copy is laid over it, and misses rows that were deleted \
                 unseen; `inlet recopy` would replace all",
                self.id
            ),
            (false, false) => {}
        }
        replaces
    }

    /// If so, and if they can be carried over by key, the copy is staged.
    fn would_lose_kept_columns(&self, fit: &Fit, step: &Step, way: &mut Way) -> bool {
        let has_values =
            !self.is_new && !self.is_copying && way.sink.can_stage() && self.feeds.iter().any(|it| it.has_rows);
        let evolved =
            has_values.then(|| evolve(&self.id, &self.schema, step, &self.behavior(way.rules)).ok()).flatten();
        let Some(schema) = evolved.map(|it| it.alteration.schema) else { return false };
        let others = self.feeds.iter().filter(|feed| feed.source != *step.source).filter_map(|feed| feed.fit.as_ref());
        let fits = Vec::from_iter(others.chain([fit]));
        let Some(kept) =
            (0..schema.columns.len()).find(|column| fits.iter().all(|it| it.place(&schema, *column).is_none()))
        else {
            return false;
        };
        let keeps_key = !schema.key.is_empty() && schema.key_names() == self.schema.key_names();
        let carries =
            keeps_key && !self.is_shared() && !self.combines && !way.sink.tables_needing_copy().contains_key(&self.id);
        if !carries {
            tracing::warn!(
                "{} loses the values of the columns that it had kept, such as `{}`",
                self.id,
                schema.columns[kept].name
            );
        }
        carries
    }

    /// The other feeds lose what they have in the target.
    async fn clear_for(&mut self, lead: usize, way: &mut Way<'_>) -> Result<()> {
        let cause = format!("it shares {} with {}, which is copied again", self.id, self.feeds[lead].source);
        for feed in (0..self.feeds.len()).filter(|feed| *feed != lead) {
            let other = &self.feeds[feed];
            let is_lakes_own_copy = other.phase == Phase::Direct && way.sink.can_stage();
            if other.phase == Phase::Live || is_lakes_own_copy || (other.has_rows && other.phase != Phase::Staged) {
                self.void(feed, &cause, way).await?;
            }
            (self.feeds[feed].has_rows, self.feeds[feed].refusal) = (false, None);
        }
        (self.keeps_rows, self.former_feeds, self.lost_columns) = Default::default();
        Ok(())
    }

    /// For `CopiedChunk` and `CopiedAll`, which speak for one feed only.
    pub async fn mark_copy(&mut self, feed: usize, mark: Change, way: &mut Way<'_>) -> Result<()> {
        match self.feeds[feed].phase {
            Phase::Staged => way.sink.apply(self.staging_id(feed), mark).await,
            Phase::Direct | Phase::Live if way.sink.can_stage() || self.feeds.len() == 1 => self.send(mark, way).await,
            _ => Ok(()),
        }
    }

    pub async fn end_copy(&mut self, feed: usize, way: &mut Way<'_>) -> Result<()> {
        // A copy that began before checkpoints had this record.
        self.is_copying |= self.feeds[feed].phase == Phase::Live;
        self.feeds[feed].is_copied = self.feeds[feed].is_copying();
        self.finish_copies(way).await
    }

    pub async fn finish_copies(&mut self, way: &mut Way<'_>) -> Result<()> {
        if self.is_copying {
            if self.feeds.iter().any(|feed| feed.phase != Phase::Live && !feed.is_copied) {
                return Ok(());
            }
            self.send(Change::CopiedAll, way).await?;
            self.send(Change::CopyFinished, way).await?;
            (self.is_copying, self.is_new) = (false, false);
        }
        for feed in 0..self.feeds.len() {
            if std::mem::take(&mut self.feeds[feed].is_copied) {
                self.pour(feed, way).await?;
                self.feeds[feed].phase = Phase::Live;
            }
        }
        Ok(())
    }
}
