//! Finds the Postgres replication slots and publications that a source keeps for pipelines that no longer exist.

use std::collections::BTreeSet;

use super::Definition;
use super::journal::Journal;
use crate::connector::{ReplicationResources, WarehouseLocation};
use crate::error::{Result, shell_quote};
use crate::storage::{CanonicalLocation, Folder};

/// A resource on the source, such as a slot, that nobody reads and whose pipeline was not found.
pub struct Orphan {
    pub resources: ReplicationResources,
    owner_status: OwnerStatus,
}

/// What is known about an orphan's pipeline.
enum OwnerStatus {
    /// The pipeline's warehouse was looked at, and does not have the pipeline.
    Deleted(CanonicalLocation),
    /// The pipeline's warehouse is on another machine or in another store, or cannot be read.
    Inaccessible(CanonicalLocation),
    /// The source does not say which warehouse the pipeline is in.
    Unknown,
}

pub async fn find(definition: &Definition, warehouse: &Folder) -> Result<Vec<Orphan>> {
    let Some(server) = definition.source.server_resources() else { return Ok(Vec::new()) };
    // A pipeline stores its identity before it creates anything, so the warehouses are read after the source.
    let mut unread = server.list_resources().await?;
    unread.retain(|resources| !resources.is_being_read);
    if unread.is_empty() {
        return Ok(Vec::new());
    }
    let (own, mut orphans) = (identities(warehouse).await?, Vec::new());
    for resources in unread {
        let is_among = |identities: &BTreeSet<String>| {
            resources.identity.as_ref().is_some_and(|identity| identities.contains(identity))
        };
        let owner_status = match &resources.warehouse {
            _ if is_among(&own) => continue,
            WarehouseLocation::Known(home) => match identities_at(&home.place, warehouse).await {
                Some(there) if is_among(&there) => continue,
                Some(_) => OwnerStatus::Deleted(home.place.clone()),
                None => OwnerStatus::Inaccessible(home.place.clone()),
            },
            WarehouseLocation::Digests(digests) if *digests == warehouse.canonical_location().digests() => {
                OwnerStatus::Deleted(warehouse.canonical_location())
            }
            WarehouseLocation::Digests(_) | WarehouseLocation::Unknown => OwnerStatus::Unknown,
        };
        orphans.push(Orphan { resources, owner_status });
    }
    Ok(orphans)
}

/// The identities of all pipelines in a warehouse. An identity is the id after which a pipeline names its slot.
async fn identities(warehouse: &Folder) -> Result<BTreeSet<String>> {
    let mut identities = BTreeSet::new();
    for journal in Journal::all(warehouse).await? {
        identities.extend(journal.identity().await?);
    }
    Ok(identities)
}

async fn identities_at(place: &CanonicalLocation, given: &Folder) -> Option<BTreeSet<String>> {
    identities(&place.open_if_same_host(given)?).await.ok()
}

impl Orphan {
    /// Whether `inlet teardown` may remove the orphan. A missing warehouse may only be unmounted or renamed. So the
    /// user has to name that warehouse, or else name the slot and add `--take-over`.
    pub(super) fn may_be_removed(&self, warehouse: &Folder, take_over: bool) -> bool {
        let ReplicationResources { is_named_in_settings, is_named_by_user, .. } = self.resources;
        let is_gone_from_here =
            matches!(&self.owner_status, OwnerStatus::Deleted(place) if *place == warehouse.canonical_location());
        (is_gone_from_here && (is_named_in_settings || !is_named_by_user)) || (is_named_in_settings && take_over)
    }

    /// Returns what is known about the orphan, and how to remove it. Returns `None` for a slot that may belong to
    /// another program.
    pub fn advice(&self, definition: &Definition, warehouse: &Folder) -> Option<(String, String)> {
        let ReplicationResources { identity, slot, is_named_by_user, description, .. } = &self.resources;
        identity.as_ref()?;
        let (url, here) = (definition.source.describe(), shell_quote(&warehouse.canonical_location().location));
        let with_slot = shell_quote(&format!("{url}?slot={slot}"));
        let take_over_help = format!(
            "if that pipeline will never run again, run `inlet teardown {with_slot} {here} --orphans --take-over`"
        );
        Some(match &self.owner_status {
            OwnerStatus::Deleted(place) => {
                let source = if *is_named_by_user { with_slot } else { shell_quote(&url) };
                let command = format!("inlet teardown {source} {} --orphans", shell_quote(&place.location));
                (
                    format!("{description}, is for a pipeline that {} no longer has", place.location),
                    format!("if that warehouse was deleted, and not moved or unmounted, run `{command}`"),
                )
            }
            OwnerStatus::Inaccessible(place) => {
                (format!("{description}, is for a pipeline in {place}, which is stopped or gone"), take_over_help)
            }
            OwnerStatus::Unknown => (
                format!("{description}, is for a pipeline of another warehouse, which is stopped or gone"),
                take_over_help,
            ),
        })
    }
}
