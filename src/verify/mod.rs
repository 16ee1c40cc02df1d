//! Compares a pipeline's tables with their sources, while both keep changing.
//!
//! Each table is read in the lake at a checkpoint, and in the source one key range at a time. Only the key and a digest
//! of each row are kept. If the two sides differ anywhere, the verifier waits until the pipeline has applied the log up
//! to the end of that read. The pipeline's commits then show which keys changed during the read. A key that differs and
//! has not changed is a real difference. A key that has changed passes if the lake has had the version that was read.
//! Otherwise that key is read again.

mod compare;
mod digest;
mod explain;
mod mismatch;
mod pipeline_watch;
mod reader;
mod repair;
mod spill;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

pub use compare::Counts;
pub use explain::Difference;
use futures::{StreamExt, TryStreamExt, stream};
pub use mismatch::MismatchKind;
use tokio::sync::Mutex;

use self::pipeline_watch::{PipelineWatch, no_checkpoint_yet};
use self::reader::TableReader;
use crate::changelog::TableId;
use crate::connector::{Inspection, Inspector, SetAside, TableMark, TableState};
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::pipeline::{Definition, SetAsideTable, with_maintenance_lease};
use crate::registry::REGISTRY;
use crate::routing::{ExpectedTable, expected_tables};
use crate::storage::Folder;
use crate::table::consumers::COMMAND_PREFIX;
use crate::table::format::SchemaId;
use crate::table::read::{Filter, Scan};
use crate::table::{Layout, TableFolder, Version};

/// The most attempts for a table that is altered or replaced while it is being read.
const MAX_ATTEMPTS: u32 = 3;
/// How many tables are compared concurrently. This can exceed the number of connections, because most tables are only
/// waiting for the pipeline.
const CONCURRENT_TABLES: usize = 16;

pub enum Verdict {
    /// The table equals its sources, apart from the differences that it is configured to have.
    Matches(Counts),
    Differs {
        rows: u64,
        /// Whether more rows differ than were counted.
        is_truncated: bool,
        examples: Vec<Difference>,
    },
    /// The table differs as a whole, for example in its columns. A new copy would repair it.
    Drifted(String),
    /// The table cannot be compared at the moment.
    Failed(String),
    /// The table is not meant to have the same rows as its sources.
    Skipped(String),
}

pub enum Repair {
    Rows {
        count: u64,
        examples: Vec<Difference>,
    },
    /// The pipeline has been asked to copy the table again.
    Copy,
}

pub struct Outcome {
    pub verdict: Verdict,
    /// If rows were repaired, `verdict` is that of a new comparison after the repair.
    pub repair: Option<Repair>,
}

#[derive(Default)]
pub struct Report {
    pub tables: BTreeMap<TableId, Outcome>,
    pub unfollowed_tables: Vec<TableId>,
    /// Whether a table was compared while no pipeline was running and the lake was behind the source's log.
    pub may_lag: bool,
}

/// Returns a verdict for each lake table that has a set-aside source table. A set-aside table without a lake table is
/// listed under its source name.
fn verdicts_on_set_aside(tables: &[SetAsideTable]) -> BTreeMap<TableId, Verdict> {
    let mut verdicts = BTreeMap::new();
    for SetAsideTable { source, targets, cause, .. } in tables {
        for id in targets.iter().chain(targets.is_empty().then_some(source)) {
            let verdict = match cause {
                SetAside::Failed { error, help } => Verdict::Failed(format!("{source} has failed: {error}; {help}")),
                SetAside::Skipped { reason } => Verdict::Skipped(reason.clone()),
            };
            verdicts.insert(id.clone(), verdict);
        }
    }
    verdicts
}

pub struct Verifier<'a> {
    definition: &'a Definition,
    warehouse: &'a Folder,
    env: &'a Environment,
    watch: PipelineWatch<'a>,
    /// The name of the Paimon consumer that keeps the snapshots from expiring while they are read.
    consumer: String,
    /// The tables in which that consumer exists.
    held_tables: RefCell<BTreeSet<TableId>>,
    /// Held during a repair, because only one repair can have the pipeline's maintenance lease at a time.
    repair_lock: Mutex<()>,
}

impl<'a> Verifier<'a> {
    pub fn new(definition: &'a Definition, warehouse: &'a Folder, env: &'a Environment) -> Self {
        let consumer = format!("{COMMAND_PREFIX}{}", env.uuid().simple());
        let watch = PipelineWatch::new(definition, warehouse, env);
        Self {
            definition,
            warehouse,
            env,
            watch,
            consumer,
            held_tables: Default::default(),
            repair_lock: Mutex::new(()),
        }
    }

    pub async fn run(&self, is_wanted: impl Fn(&TableId) -> bool, should_repair: bool) -> Result<Report> {
        // After the first pass, these are the tables to compare again, each with the number of its attempts so far.
        let (mut report, mut to_retry) = (Report::default(), None::<BTreeMap<TableId, u32>>);
        while to_retry.as_ref().is_none_or(|to_retry| !to_retry.is_empty()) {
            let record = self.definition.require_newest_record(self.warehouse).await?;
            let mut inspection = require_inspector(self.definition)?
                .inspect(record.source.as_ref().ok_or_else(no_checkpoint_yet)?)
                .await?;
            let mut tables = expected_tables(&self.definition.rules, record.routing.as_ref(), &mut inspection)?;
            let set_aside = verdicts_on_set_aside(&record.report.set_aside);
            tables.retain(|table| !set_aside.contains_key(&table.id));
            tables.retain(|table| {
                to_retry.as_ref().map_or(is_wanted(&table.id), |to_retry| to_retry.contains_key(&table.id))
            });
            let (tried, mut next) = (to_retry.take().unwrap_or_default(), BTreeMap::new());
            // A table that the pipeline has dropped since the last pass is gone from both sides.
            report.tables.retain(|id, _| !tried.contains_key(id) || tables.iter().any(|table| table.id == *id));

            let earlier = &report.tables;
            let outcomes = stream::iter(&tables).map(async |expected| {
                let may_repair =
                    should_repair && earlier.get(&expected.id).is_none_or(|outcome| outcome.repair.is_none());
                let outcome = self.verify_table(expected, &inspection, may_repair).await;
                self.release_snapshots(&expected.id).await;
                outcome.map(|outcome| (expected.id.clone(), outcome))
            });
            let outcomes: Vec<_> = outcomes.buffer_unordered(CONCURRENT_TABLES).try_collect().await?;

            let may_be_transient =
                |outcome: &Outcome| matches!(outcome.verdict, Verdict::Drifted(_) | Verdict::Failed(_));
            let may_retry = outcomes.iter().any(|(_, outcome)| may_be_transient(outcome))
                && self.watch.catch_up().await?.is_running;
            for (id, mut outcome) in outcomes {
                let attempts = tried.get(&id).unwrap_or(&0) + 1;
                if matches!(outcome.repair, Some(Repair::Rows { .. })) {
                    // A repaired table is compared again, with a fresh count of attempts.
                    next.insert(id.clone(), 0);
                } else if may_be_transient(&outcome) && may_retry && attempts < MAX_ATTEMPTS {
                    next.insert(id.clone(), attempts);
                } else if should_repair && matches!(outcome.verdict, Verdict::Drifted(_)) {
                    outcome.repair = Some(self.request_copy(&id).await?);
                }
                outcome.repair = outcome.repair.or(report.tables.remove(&id).and_then(|earlier| earlier.repair));
                report.tables.insert(id, outcome);
            }
            report.unfollowed_tables = inspection.unfollowed_tables.into_iter().filter(&is_wanted).collect();
            report.unfollowed_tables.retain(|id| record.report.set_aside.iter().all(|table| table.source != *id));
            let set_aside = set_aside.into_iter().filter(|(id, _)| is_wanted(id));
            report.tables.extend(set_aside.map(|(id, verdict)| (id, Outcome { verdict, repair: None })));
            to_retry = Some(next);
        }
        report.may_lag = self.watch.has_lagged();
        Ok(report)
    }

    async fn verify_table(
        &self,
        expected: &ExpectedTable,
        inspection: &Inspection,
        should_repair: bool,
    ) -> Result<Outcome> {
        let compare = async {
            if expected.sources().next().is_none() {
                let retained_rows = self.count_rows(&expected.id).await?;
                return Ok(Outcome {
                    verdict: Verdict::Matches(Counts { retained_rows, ..Counts::default() }),
                    repair: None,
                });
            }
            let reader = match self.open_reader(expected, inspection).await? {
                Ok(reader) => reader,
                Err(verdict) => return Ok(Outcome { verdict, repair: None }),
            };
            let comparison = compare::compare(&reader, self).await?;
            if comparison.confirmed.is_empty() {
                return Ok(Outcome { verdict: Verdict::Matches(comparison.counts), repair: None });
            }
            let (rows, is_truncated) =
                (comparison.confirmed.iter().map(|mismatch| mismatch.rows).sum(), comparison.is_truncated);
            let examples = explain::explain(&reader, &comparison).await?;
            let verdict = Verdict::Differs { rows, is_truncated, examples: examples.clone() };
            let repair = match should_repair {
                true if repair::can_repair_rows(&reader, &comparison) => {
                    let _guard = self.repair_lock.lock().await;
                    Some(Repair::Rows { count: repair::repair(&reader, comparison, self).await?, examples })
                }
                true => Some(self.request_copy(&expected.id).await?),
                false => None,
            };
            Ok::<_, Error>(Outcome { verdict, repair })
        };
        compare.await.or_else(|error| match error.kind() {
            Kind::Diverged => Ok(Outcome { verdict: Verdict::Drifted(error.to_string()), repair: None }),
            // A concurrent schema change can make a query fail, or make its result unreadable.
            Kind::Data | Kind::Internal => Ok(Outcome { verdict: Verdict::Failed(error.to_string()), repair: None }),
            _ => Err(error.with_context(format!("cannot verify {}", expected.id))),
        })
    }

    /// The inner error is the verdict on a table whose rows cannot or need not be compared.
    async fn open_reader<'s>(
        &self,
        expected: &'s ExpectedTable,
        inspection: &'s Inspection,
    ) -> Result<Result<TableReader<'s>, Verdict>> {
        let sources = Vec::from_iter(expected.sources().filter_map(|id| inspection.tables.get(id)));
        if let Some(drift) = sources.iter().find_map(|source| source.schema_drift.clone()) {
            return Ok(Err(Verdict::Drifted(drift)));
        }
        match self.watch.table(&expected.id).await? {
            Some(entry) if let (TableState::Current, Some(schema)) = (entry.state, entry.schema.map(SchemaId)) => {
                let layout = Layout::load(&self.folder(&expected.id).await?, schema).await?;
                Ok(TableReader::new(expected, sources, layout, &inspection.connections)?.map_err(Verdict::Skipped))
            }
            Some(entry) if entry.state == TableState::Detached => {
                Ok(Err(Verdict::Drifted("it was rolled back".into())))
            }
            Some(entry) if entry.state == TableState::Rewriting => {
                Ok(Err(Verdict::Failed("its files are being rewritten".into())))
            }
            _ => Ok(Err(Verdict::Failed("its copy is unfinished".into()))),
        }
    }

    async fn count_rows(&self, id: &TableId) -> Result<u64> {
        let folder = self.folder(id).await?;
        let Some(layout) = Layout::latest(&folder).await? else { return Ok(0) };
        let scan = Scan::plan(&layout, &Version::latest(&folder).await?.tree, vec![0], Filter::default())?;
        scan.rows().try_fold(0, async |count, batch| Ok(count + batch.num_rows() as u64)).await
    }

    async fn folder(&self, id: &TableId) -> Result<TableFolder> {
        TableFolder::open(self.warehouse, id, self.env).await
    }

    async fn request_copy(&self, id: &TableId) -> Result<Repair> {
        let (_guard, marks) = (self.repair_lock.lock().await, [(id.clone(), TableMark::NeedsCopy)]);
        with_maintenance_lease(self.warehouse, &self.definition.name, self.env, &REGISTRY, &marks, async {
            Ok(Repair::Copy)
        })
        .await
    }

    async fn release_snapshots(&self, id: &TableId) {
        let was_held = self.held_tables.borrow_mut().remove(id);
        if was_held && let Ok(folder) = self.folder(id).await {
            // A failure is harmless, because the consumer also expires by itself.
            let _ = folder.consumers.remove(&self.consumer).await;
        }
    }

    /// Lets the snapshots expire again. Call this after `run` has failed or has been cancelled.
    pub async fn release_all(&self) {
        let held = self.held_tables.borrow().clone();
        for id in held {
            self.release_snapshots(&id).await;
        }
    }
}

/// Fails unless the pipeline's source is a database, whose rows can be read while the pipeline runs.
pub fn require_inspector(definition: &Definition) -> Result<&dyn Inspector> {
    definition.source.inspector().ok_or_else(|| {
        let databases = REGISTRY.sources.iter().filter(|source| source.can_copy_again);
        let mut titles = Vec::from_iter(databases.map(|source| source.title));
        let last = titles.pop().unwrap_or_default();
        Error::usage(format!("a {} source has no rows to compare with the lake", definition.source.kind())).help(
            format!(
                "`inlet verify` is for {} and {last}; `inlet table fsck` checks any table's files",
                titles.join(", ")
            ),
        )
    })
}
