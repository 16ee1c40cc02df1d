//! The router's part in checkpoints, and in deciding which tables are copied again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::target::{Feed, Phase, Target};
use super::{Router, Rules, Way};
use crate::changelog::{SavedState, TableId};
use crate::connector::Sink;
use crate::connector::masks::{TableMask, TableMasks, prune};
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

    /// Passes over the changes of all source tables that go to `target`, until their next copies start. Returns false if
    /// the table is none of the targets.
    pub async fn pass_over(&mut self, target: &TableId, cause: &str, way: &mut Way<'_>) -> Result<bool> {
        let Some(target) = self.targets.get_mut(target) else { return Ok(false) };
        for feed in 0..target.feeds.len() {
            target.void(feed, cause, way).await?;
        }
        Ok(true)
    }

    /// The source tables to copy again: those that the router has found, and those that go to the sink's tables in
    /// `of_sink`. The router lets a copy in progress end first, or one that goes wrong again and again would never end.
    pub fn sources_needing_copy(&self, of_sink: BTreeMap<TableId, String>) -> BTreeMap<TableId, NeedsCopy> {
        let mut sources = BTreeMap::<TableId, NeedsCopy>::new();
        for target in self.targets.values() {
            for (nth, feed) in target.feeds.iter().enumerate() {
                let staged = (feed.phase == Phase::Staged).then(|| of_sink.get(&target.staging_id(nth))).flatten();
                let own = feed.needs_copy.as_ref().filter(|_| !feed.is_copying());
                if let Some(reason) = of_sink.get(&target.id).or(staged).or(own) {
                    let need = sources.entry(feed.source.clone()).or_default();
                    need.reason.clone_from(reason);
                    need.is_passed_over |= feed.phase == Phase::Void;
                }
            }
        }
        // A target that is just its source table may not be known yet.
        for (id, reason) in of_sink.into_iter().filter(|(id, _)| !self.targets.contains_key(id)) {
            sources.entry(id).or_default().reason = reason;
        }
        sources
    }
}

/// Why a source table has to be copied again.
#[derive(Default)]
pub struct NeedsCopy {
    pub reason: String,
    /// Whether a target takes none of the table's changes until then.
    pub is_passed_over: bool,
}

/// The sink's tables that differ from their sources at a checkpoint with this `state`, because a source table is being
/// copied or needs a copy.
pub fn tables_behind_source(state: Option<&SavedState>) -> Result<BTreeSet<TableId>> {
    let is_behind = |feed: &Feed| feed.phase != Phase::Live || feed.needs_copy.is_some();
    let (targets, _) = read(state)?;
    Ok(targets.into_iter().filter(|target| target.feeds.iter().any(is_behind)).map(|target| target.id).collect())
}
