//! The router's part in checkpoints, and in deciding which tables are copied again.

use std::collections::BTreeMap;

use super::target::{Phase, Target};
use super::{Router, Way};
use crate::changelog::{SavedState, TableId};
use crate::error::Result;
use crate::sinks::{TableCut, TableState};

impl Router {
    /// Comes before the sink recovers, which needs its tables' options.
    pub fn recover(&mut self, state: Option<&SavedState>, way: &mut Way<'_>) -> Result<()> {
        for target in SavedState::read_or_default::<Vec<Target>>(state)? {
            for feed in &target.feeds {
                way.sink.ask_for_options(&target.id, way.rules.options(&feed.source));
                self.tables.entry(feed.source.clone()).or_default().targets.push(target.id.clone());
            }
            self.targets.insert(target.id.clone(), target);
        }
        Ok(())
    }

    /// `None` if every target is just its source table. Comes before the sink prepares.
    pub async fn prepare(&mut self, way: &mut Way<'_>) -> Result<Option<SavedState>> {
        self.resume(way).await?;
        let mut feeds = self.targets.values_mut().flat_map(|target| &mut target.feeds);
        if let Some(refusal) = feeds.find_map(|feed| feed.refusal.take()) {
            return Err(refusal);
        }
        let is_stored = |target: &&Target| !target.is_plain() || !way.rules.options(&target.id).is_empty();
        let stored = Vec::from_iter(self.targets.values().filter(is_stored));
        (!stored.is_empty()).then(|| SavedState::of(&stored)).transpose()
    }

    /// Says of a target that awaits a copy that it is not current.
    pub fn annotate(&self, mut cuts: Vec<TableCut>) -> Vec<TableCut> {
        for cut in cuts.iter_mut().filter(|cut| cut.state == TableState::Current) {
            let mut feeds = self.targets.get(&cut.id).into_iter().flat_map(|target| &target.feeds);
            if feeds.any(|feed| feed.phase != Phase::Live || feed.stale.is_some()) {
                cut.state = TableState::Recopying;
            }
        }
        cuts
    }

    /// Whether a table's changes are being passed over, so that its copy should not wait.
    pub fn is_passing_over(&self) -> bool {
        self.targets.values().flat_map(|target| &target.feeds).any(|feed| feed.phase == Phase::Void)
    }

    /// The source tables to copy again, each with the reason: those of the sink's `stale` tables, and the router's own.
    /// A copy in progress ends first, or one that is spoilt again and again would never end.
    pub fn stale_sources(&self, stale: BTreeMap<TableId, String>) -> BTreeMap<TableId, String> {
        let mut sources = BTreeMap::new();
        for target in self.targets.values() {
            for (nth, feed) in target.feeds.iter().enumerate() {
                let staged = (feed.phase == Phase::Staged).then(|| stale.get(&target.staging_id(nth))).flatten();
                let own = feed.stale.as_ref().filter(|_| !feed.is_copying());
                sources.extend(stale.get(&target.id).or(staged).or(own).map(|it| (feed.source.clone(), it.clone())));
            }
        }
        // A target that is just its source table may not be known yet.
        sources.extend(stale.into_iter().filter(|(id, _)| !self.targets.contains_key(id)));
        sources
    }
}
