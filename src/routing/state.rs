//! The router's part in checkpoints, and in deciding which tables are copied again.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::target::{Phase, Target};
use super::{Router, Rules, Way};
use crate::changelog::{SavedState, TableId};
use crate::connector::masks::{TableMask, TableMasks, prune};
use crate::connector::{Sink, TableSnapshot, TableState};
use crate::error::Result;

/// The router's part of a checkpoint record.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored<T> {
    Unmasked(Vec<T>),
    Masked { targets: Vec<T>, masks: TableMasksAsList },
}

/// JSON has no keys but text.
type TableMasksAsList = Vec<(TableId, Arc<TableMask>)>;

impl Rules {
    /// These rules with a checkpoint's masks, and its targets.
    pub(super) fn resumed(&self, state: Option<&SavedState>) -> Result<(Self, Vec<Target>)> {
        let ((targets, mut masks), mut rules) = (read(state)?, self.clone());
        prune(&mut masks);
        rules.update_masks(masks);
        Ok((rules, targets))
    }
}

pub(super) fn read(state: Option<&SavedState>) -> Result<(Vec<Target>, TableMasks)> {
    Ok(match state.map(SavedState::read).transpose()? {
        None => Default::default(),
        Some(Stored::Unmasked(targets)) => (targets, TableMasks::new()),
        Some(Stored::Masked { targets, masks }) => (targets, TableMasks::from_iter(masks)),
    })
}

impl Router {
    /// Returns the session's rules. Comes before the sink recovers, which needs its tables' options.
    pub fn recover(&mut self, state: Option<&SavedState>, rules: &Rules, sink: &mut dyn Sink) -> Result<Rules> {
        let (rules, targets) = rules.resumed(state)?;
        for target in targets {
            for feed in &target.feeds {
                sink.ask_for_options(&target.id, rules.options(&feed.source));
                self.tables.entry(feed.source.clone()).or_default().targets.push(target.id.clone());
            }
            self.targets.insert(target.id.clone(), target);
        }
        for id in rules.masks.keys().filter(|id| rules.withholds(id)) {
            self.tables.entry(id.clone()).or_default();
        }
        Ok(rules)
    }

    /// `None` if every target is just its source table. Comes before the sink prepares.
    pub async fn prepare(&mut self, way: &mut Way<'_>) -> Result<Option<SavedState>> {
        self.resume(way).await?;
        let mut feeds = self.targets.values_mut().flat_map(|target| &mut target.feeds);
        if let Some(refusal) = feeds.find_map(|feed| feed.refusal.take()) {
            return Err(refusal);
        }
        let is_stored = |target: &&Target| !target.is_plain() || !way.rules.options(&target.id).is_empty();
        let targets = Vec::from_iter(self.targets.values().filter(is_stored));
        match Vec::from_iter(way.rules.masks.clone()) {
            masks if !masks.is_empty() => SavedState::of(&Stored::Masked { targets, masks }).map(Some),
            _ => (!targets.is_empty()).then(|| SavedState::of(&Stored::Unmasked(targets))).transpose(),
        }
    }

    /// Says of a target that awaits a copy that it is not current.
    pub fn annotate(&self, mut cuts: Vec<TableSnapshot>) -> Vec<TableSnapshot> {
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
