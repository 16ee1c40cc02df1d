//! Finds the slots and publications that a source keeps for pipelines that no longer exist.

use std::collections::BTreeSet;

use super::Definition;
use super::journal::Journal;
use crate::connector::{Holding, Whereabouts};
use crate::error::{Result, shell_word};
use crate::storage::{Folder, Place};

/// A resource on the source, such as a slot, that nobody reads and whose pipeline was not found.
pub struct Orphan {
    pub holding: Holding,
    verdict: Verdict,
}

/// What is known about an orphan's pipeline.
enum Verdict {
    /// The pipeline's warehouse was looked at, and does not have the pipeline.
    Gone(Place),
    /// The pipeline's warehouse is on another machine or in another store, or cannot be read.
    OutOfSight(Place),
    /// The source does not say which warehouse the pipeline is in.
    Untraceable,
}

pub async fn find(definition: &Definition, warehouse: &Folder) -> Result<Vec<Orphan>> {
    let Some(footprint) = definition.source.footprint() else { return Ok(Vec::new()) };
    // A pipeline stores its identity before it creates anything, so the warehouses are read after the source.
    let mut holdings = footprint.holdings().await?;
    holdings.retain(|holding| !holding.is_being_read);
    if holdings.is_empty() {
        return Ok(Vec::new());
    }
    let (own, mut orphans) = (identities(warehouse).await?, Vec::new());
    for holding in holdings {
        let is_among = |identities: &BTreeSet<String>| {
            holding.identity.as_ref().is_some_and(|identity| identities.contains(identity))
        };
        let verdict = match &holding.whereabouts {
            _ if is_among(&own) => continue,
            Whereabouts::Known(home) => match identities_at(&home.place, warehouse).await {
                Some(there) if is_among(&there) => continue,
                Some(_) => Verdict::Gone(home.place.clone()),
                None => Verdict::OutOfSight(home.place.clone()),
            },
            Whereabouts::Digests(digests) if *digests == warehouse.place().digests() => {
                Verdict::Gone(warehouse.place())
            }
            Whereabouts::Digests(_) | Whereabouts::Unknown => Verdict::Untraceable,
        };
        orphans.push(Orphan { holding, verdict });
    }
    Ok(orphans)
}

/// The identities of all pipelines in a warehouse.
async fn identities(warehouse: &Folder) -> Result<BTreeSet<String>> {
    let mut identities = BTreeSet::new();
    for journal in Journal::all(warehouse).await? {
        identities.extend(journal.identity().await?);
    }
    Ok(identities)
}

async fn identities_at(place: &Place, given: &Folder) -> Option<BTreeSet<String>> {
    identities(&place.open_beside(given)?).await.ok()
}

impl Orphan {
    /// Whether `inlet teardown` may remove the orphan. A missing warehouse may only be unmounted or renamed. So the
    /// user has to name that warehouse, or else name the slot and add `--take-over`.
    pub(super) fn may_be_removed(&self, warehouse: &Folder, take_over: bool) -> bool {
        let Holding { is_asked_for, is_named_by_user, .. } = self.holding;
        let is_gone_from_here = matches!(&self.verdict, Verdict::Gone(place) if *place == warehouse.place());
        (is_gone_from_here && (is_asked_for || !is_named_by_user)) || (is_asked_for && take_over)
    }

    /// Returns what is known about the orphan, and how to remove it. Returns `None` for a slot that may belong to
    /// another program.
    pub fn advice(&self, definition: &Definition, warehouse: &Folder) -> Option<(String, String)> {
        let Holding { identity, slot, is_named_by_user, description, .. } = &self.holding;
        identity.as_ref()?;
        let (url, here) = (definition.source.describe(), shell_word(&warehouse.place().location));
        let with_slot = shell_word(&format!("{url}?slot={slot}"));
        let take_over_help = format!(
            "if that pipeline will never run again, run `inlet teardown {with_slot} {here} --orphans --take-over`"
        );
        Some(match &self.verdict {
            Verdict::Gone(place) => {
                let source = if *is_named_by_user { with_slot } else { shell_word(&url) };
                let command = format!("inlet teardown {source} {} --orphans", shell_word(&place.location));
                (
                    format!("{description}, is for a pipeline that {} no longer has", place.location),
                    format!("if that warehouse was deleted, and not moved or unmounted, run `{command}`"),
                )
            }
            Verdict::OutOfSight(place) => {
                (format!("{description}, is for a pipeline in {place}, which is stopped or gone"), take_over_help)
            }
            Verdict::Untraceable => (
                format!("{description}, is for a pipeline of another warehouse, which is stopped or gone"),
                take_over_help,
            ),
        })
    }
}
