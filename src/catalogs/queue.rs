//! Tracks which entries of one catalog are behind their tables, and when each is tried next. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::address::{CatalogAddress, Format};
use super::registrar::{Registration, Target};
use super::running::{TableNote, TableRole};
use crate::changelog::TableId;
use crate::connector::{CatalogProblem, CatalogState};
use crate::environment::Millis;
use crate::error::{Error, Kind, Result};
use crate::events::InternalEvent;
use crate::logging::redact_passwords;
use crate::table::format::{SchemaId, SnapshotId};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_OUTAGE_PAUSE: Duration = Duration::from_secs(30);
/// The longest pause between the tries of a table that the catalog refuses.
const MAX_TABLE_PAUSE: Duration = Duration::from_secs(300);

/// The facts about a table whose change calls for an update. The snapshot is 0 for a format that ignores commits.
type Fingerprint = (TableRole, SchemaId, Option<SnapshotId>);

struct Slot {
    target: Target,
    fingerprint: Option<Fingerprint>,
    registration: Registration,
    /// When the entry came to be behind its table.
    behind_since: Option<Millis>,
    /// When the table first changed after the start of its latest update.
    changed_at: Option<Millis>,
    /// How many updates in a row have failed.
    failures: u32,
    /// Why the catalog refuses the table, and when it is tried again.
    refusal: Option<(CatalogProblem, Instant)>,
}

impl Slot {
    fn new(target: Target, is_marked: bool) -> Self {
        let registration = Registration::new(is_marked);
        Self {
            target,
            fingerprint: None,
            registration,
            behind_since: None,
            changed_at: None,
            failures: 0,
            refusal: None,
        }
    }

    fn note_change(&mut self, now: Millis) {
        self.behind_since.get_or_insert(now);
        self.changed_at.get_or_insert(now);
    }
}

pub struct Queue {
    catalog: String,
    format: Format,
    /// Whether the run names the catalog. Otherwise only the tables that are in it already are kept there.
    takes_new_tables: bool,
    /// The tables that have markers, but no slot.
    marked: BTreeSet<TableId>,
    slots: BTreeMap<TableId, Slot>,
    /// Why the catalog cannot be reached, and how many tries in a row have failed.
    outage: Option<(CatalogProblem, u32)>,
    /// Since when the catalog was behind before this run. It counts until the catalog has caught up.
    behind_since_earlier_run: Option<Millis>,
    last_probed: Option<TableId>,
    /// Whether another member of the consumer group keeps the catalog current.
    pub is_handed_over: bool,
}

impl Queue {
    pub fn new(
        address: &CatalogAddress,
        takes_new_tables: bool,
        marked: BTreeSet<TableId>,
        earlier: Option<CatalogState>,
    ) -> Self {
        Self {
            catalog: address.to_string(),
            format: address.format,
            takes_new_tables,
            marked,
            slots: BTreeMap::new(),
            outage: None,
            behind_since_earlier_run: earlier.and_then(|state| state.behind_since),
            last_probed: None,
            is_handed_over: false,
        }
    }

    /// Adds a table that has a marker, but has left the pipeline.
    pub fn add_former_table(&mut self, target: Target, now: Millis) {
        let id = target.folder().id.clone();
        self.marked.remove(&id);
        self.slots.entry(id).or_insert(Slot::new(target, true)).note_change(now);
    }

    /// Returns whether the table's entry needs an update.
    pub fn note_table(&mut self, TableNote { layout, version, role }: TableNote, now: Millis) -> bool {
        let id = &layout.folder.id;
        let snapshot = version.id().map(|id| if self.format.follows_commits() { id } else { SnapshotId(0) });
        let fingerprint = Some((role, layout.schema.id, snapshot));
        let is_new = match self.slots.get(id) {
            Some(slot) => {
                // A dropped table can leave the pipeline before its entry is removed.
                let is_dropped = matches!(slot.target, Target::Dropped(_));
                slot.fingerprint != fingerprint && !(is_dropped && role == TableRole::Former)
            }
            None => self.marked.contains(id) || (self.takes_new_tables && role == TableRole::Followed),
        };
        if !is_new {
            return false;
        }
        let target = match role {
            TableRole::Dropped => Target::Dropped(Arc::new(layout.folder.clone())),
            TableRole::Followed | TableRole::Former => Target::Table {
                layout: layout.clone(),
                version: (self.format == Format::Hudi).then(|| Arc::new(version.clone())),
                is_followed: role == TableRole::Followed,
            },
        };
        let is_marked = self.marked.remove(id);
        let slot = self.slots.entry(id.clone()).or_insert_with(|| Slot::new(target.clone(), is_marked));
        (slot.target, slot.fingerprint) = (target, fingerprint);
        // Whatever the catalog has refused, it may well remove the entry.
        if role == TableRole::Dropped {
            slot.refusal = None;
        }
        slot.note_change(now);
        true
    }

    /// Returns whether the table's entry needs an update.
    pub fn note_view_change(&mut self, id: &TableId, now: Millis) -> bool {
        let follows_commits = self.format.follows_commits();
        let slot = self.slots.get_mut(id).filter(|slot| follows_commits || slot.registration.version.is_none());
        slot.map(|slot| slot.note_change(now)).is_some()
    }

    /// Makes the next note about each table count as a change.
    pub fn resume(&mut self) {
        self.is_handed_over = false;
        self.slots.values_mut().for_each(|slot| slot.fingerprint = None);
    }

    /// Forgets the tables, because what this process knows of them would become outdated.
    pub fn hand_over(&mut self) {
        let slots = std::mem::take(&mut self.slots).into_iter();
        self.marked.extend(slots.filter(|(_, slot)| slot.registration.is_marked == Some(true)).map(|(id, _)| id));
        (self.is_handed_over, self.outage) = (true, None);
    }

    pub fn note_change_of_all(&mut self, now: Millis) {
        self.slots.values_mut().for_each(|slot| slot.note_change(now));
    }

    /// The tables to update now. Those that have failed come last, so that they do not keep the others waiting.
    pub fn due_tables(&self, ignores_pauses: bool) -> Vec<TableId> {
        let now = Instant::now();
        let is_paused = |slot: &Slot| !ignores_pauses && slot.refusal.as_ref().is_some_and(|(_, retry)| now < *retry);
        let mut due =
            Vec::from_iter(self.slots.iter().filter(|(_, slot)| slot.behind_since.is_some() && !is_paused(slot)));
        due.sort_by_key(|(_, slot)| (slot.failures, slot.behind_since));
        due.into_iter().map(|(id, _)| id.clone()).collect()
    }

    /// When the next table that the catalog has refused is due.
    pub fn next_retry(&self) -> Option<Instant> {
        self.slots.values().filter_map(|slot| slot.refusal.as_ref().map(|(_, retry)| *retry)).min()
    }

    pub fn begin_update(&mut self, id: &TableId) -> Option<(Target, Registration)> {
        let slot = self.slots.get_mut(id)?;
        let registration = slot.registration.clone();
        // The update may be cancelled after it has written or deleted the marker.
        (slot.changed_at, slot.registration.is_marked) = (None, None);
        Some((slot.target.clone(), registration))
    }

    /// Returns false if the catalog cannot be reached.
    pub fn end_update(&mut self, id: &TableId, registration: Registration, outcome: Result<()>) -> bool {
        let Some(slot) = self.slots.get_mut(id) else { return true };
        slot.registration = registration;
        match outcome {
            Ok(()) => {
                (slot.behind_since, slot.failures, slot.refusal) = (slot.changed_at, 0, None);
                // A table that has left the pipeline may be changed by others, so what is known of it is not kept.
                if slot.behind_since.is_none() && !matches!(slot.target, Target::Table { is_followed: true, .. }) {
                    self.marked.extend((slot.registration.is_marked == Some(true)).then(|| id.clone()));
                    self.slots.remove(id);
                }
            }
            Err(error) if error.kind() == Kind::Unreachable => {
                slot.failures = slot.failures.saturating_add(1);
                self.note_outage(&error);
                return false;
            }
            Err(error) => {
                slot.failures = slot.failures.saturating_add(1);
                let problem = to_problem(&error);
                if slot.refusal.as_ref().is_none_or(|(earlier, _)| *earlier != problem) {
                    let CatalogProblem { error, help } = problem.clone();
                    InternalEvent::RegistrationRefused {
                        table: id.to_string(),
                        catalog: self.catalog.clone(),
                        error,
                        help,
                    }
                    .emit();
                }
                slot.refusal = Some((problem, Instant::now() + pause_after(slot.failures, MAX_TABLE_PAUSE)));
            }
        }
        true
    }

    /// Notes that the catalog has answered all of a series of requests.
    pub fn note_answers(&mut self) {
        if self.outage.take().is_some() {
            InternalEvent::CatalogRecovered { catalog: self.catalog.clone() }.emit();
        }
        if self.has_tables() && self.slots.values().all(|slot| slot.failures == 0) {
            self.behind_since_earlier_run = None;
        }
    }

    pub fn note_outage(&mut self, error: &Error) {
        let (problem, earlier) = (to_problem(error), self.outage.take());
        if earlier.as_ref().is_none_or(|(earlier, _)| *earlier != problem) {
            let CatalogProblem { error, help } = problem.clone();
            InternalEvent::CatalogUnreachable { catalog: self.catalog.clone(), error, help }.emit();
        }
        self.outage = Some((problem, earlier.map_or(1, |(_, tries)| tries.saturating_add(1))));
    }

    /// How long to wait before the catalog is tried again, if it cannot be reached.
    pub fn outage_pause(&self) -> Option<Duration> {
        self.outage.as_ref().map(|(_, tries)| pause_after(*tries, MAX_OUTAGE_PAUSE))
    }

    /// The table after the one that was probed last, with the version that its entry should have.
    pub fn next_to_probe(&mut self) -> Option<(TableId, String)> {
        let current = self.slots.iter().filter(|(_, slot)| slot.behind_since.is_none());
        let mut entries = current.filter_map(|(id, slot)| Some((id, slot.registration.version.as_ref()?)));
        let later = entries.clone().find(|(id, _)| Some(*id) > self.last_probed.as_ref());
        let next = later.or_else(|| entries.next()).map(|(id, version)| (id.clone(), version.clone()));
        self.last_probed = next.as_ref().map(|(id, _)| id.clone());
        next
    }

    pub fn has_tables(&self) -> bool {
        !self.slots.is_empty()
    }

    pub fn state(&self) -> CatalogState {
        let behind = Vec::from_iter(self.slots.values().filter_map(|slot| slot.behind_since));
        let oldest = behind.iter().copied().min();
        let refusal = |(id, slot): (&TableId, &Slot)| Some((id.to_string(), slot.refusal.as_ref()?.0.clone()));
        CatalogState {
            catalog: self.catalog.clone(),
            registered_tables: self.slots.values().filter(|slot| slot.registration.version.is_some()).count(),
            tables_behind: behind.len(),
            behind_since: oldest
                .map(|oldest| self.behind_since_earlier_run.map_or(oldest, |earlier| earlier.min(oldest))),
            outage: self.outage.as_ref().map(|(problem, _)| problem.clone()),
            refused_tables: self.slots.iter().filter_map(refusal).collect(),
        }
    }
}

fn pause_after(failures: u32, longest: Duration) -> Duration {
    FIRST_PAUSE.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(longest)
}

fn to_problem(error: &Error) -> CatalogProblem {
    CatalogProblem { error: redact_passwords(&error.to_string()), help: error.remedy().unwrap_or_default().to_owned() }
}
