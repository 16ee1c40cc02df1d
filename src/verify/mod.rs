//! Compares a pipeline's tables with their sources, while both keep changing.
//!
//! A table is read in the lake at a cut, and then in the source, range by range. Of each row only the key and a digest
//! are kept. If the two differ anywhere, the pipeline is left to pass the end of that reading, and its commits tell which
//! keys the log has changed meanwhile. Any other key that differs is a finding. A changed key is fine if the lake has had
//! the version that was read, and is read again if not.

mod compare;
mod digest;
mod explain;
mod judge;
mod repair;
mod spool;
mod subject;
mod watch;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

pub use compare::Counts;
pub use explain::Difference;
use futures::{StreamExt, TryStreamExt, stream};
pub use judge::Fault;
use tokio::sync::{Mutex, Semaphore};

use self::subject::Subject;
use self::watch::{Watch, unstarted};
use crate::changelog::TableId;
use crate::connector::{Inspection, Inspector, Mark, TableState};
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::pipeline::{Definition, with_maintenance_lease};
use crate::registry::REGISTRY;
use crate::routing::{Expected, expectations};
use crate::storage::Folder;
use crate::table::consumers::COMMAND_PREFIX;
use crate::table::format::SchemaId;
use crate::table::read::{Filter, Scan};
use crate::table::{Layout, TableFolder, Version};

/// A table that is altered or replaced while it is read gets another try.
const ATTEMPTS: u32 = 3;
/// Most of them only wait for the pipeline.
const TABLES_AT_ONCE: usize = 16;

pub enum Verdict {
    /// It differs in no way that it is not meant to.
    Right(Counts),
    Differs {
        rows: u64,
        /// Whether there are more than were counted.
        is_cut_short: bool,
        examples: Vec<Difference>,
    },
    /// It differs as a whole, and a new copy would mend that.
    Drifted(String),
    /// It should be comparable, and is not now.
    Failed(String),
    /// Its rows are not meant to be its sources'.
    Skipped(String),
}

pub enum Repair {
    Rows {
        count: u64,
        examples: Vec<Difference>,
    },
    /// The pipeline has been asked for one.
    Copy,
}

pub struct Outcome {
    pub verdict: Verdict,
    /// With `Rows`, the verdict is from after that.
    pub repair: Option<Repair>,
}

#[derive(Default)]
pub struct Report {
    pub tables: BTreeMap<TableId, Outcome>,
    pub unfollowed: Vec<TableId>,
    /// Whether a table was judged with no pipeline running, and more in the log than the lake has.
    pub may_lag: bool,
}

pub struct Verifier<'a> {
    definition: &'a Definition,
    warehouse: &'a Folder,
    env: &'a Environment,
    watch: Watch<'a>,
    /// The consumer that keeps the snapshots which are being read.
    consumer: String,
    held: RefCell<BTreeSet<TableId>>,
    repairing: Mutex<()>,
}

impl<'a> Verifier<'a> {
    pub fn new(definition: &'a Definition, warehouse: &'a Folder, env: &'a Environment) -> Self {
        let consumer = format!("{COMMAND_PREFIX}{}", env.uuid().simple());
        let watch = Watch::new(definition, warehouse, env);
        Self { definition, warehouse, env, watch, consumer, held: Default::default(), repairing: Mutex::new(()) }
    }

    pub async fn run(&self, is_wanted: impl Fn(&TableId) -> bool, repairs: bool) -> Result<Report> {
        let (mut report, mut again) = (Report::default(), None::<BTreeMap<TableId, u32>>);
        while again.as_ref().is_none_or(|again| !again.is_empty()) {
            let record = self.definition.record_in(self.warehouse).await?;
            let mut inspection =
                inspector_of(self.definition)?.inspect(record.source.as_ref().ok_or_else(unstarted)?).await?;
            let mut tables = expectations(&self.definition.rules, record.routing.as_ref(), &mut inspection)?;
            tables.retain(|it| again.as_ref().map_or(is_wanted(&it.id), |again| again.contains_key(&it.id)));
            let (tried, mut next) = (again.take().unwrap_or_default(), BTreeMap::new());
            // One that the pipeline has dropped meanwhile is gone from both sides.
            report.tables.retain(|id, _| !tried.contains_key(id) || tables.iter().any(|it| it.id == *id));

            let (readers, earlier) = (Semaphore::new(inspection.connections), &report.tables);
            let judged = stream::iter(&tables).map(async |expected| {
                let may_repair = repairs && earlier.get(&expected.id).is_none_or(|it| it.repair.is_none());
                let outcome = self.table(expected, &inspection, &readers, may_repair).await;
                self.release(&expected.id).await;
                outcome.map(|outcome| (expected.id.clone(), outcome))
            });
            let judged: Vec<_> = judged.buffer_unordered(TABLES_AT_ONCE).try_collect().await?;

            let is_unsettled = |it: &Outcome| matches!(it.verdict, Verdict::Drifted(_) | Verdict::Failed(_));
            let may_settle = judged.iter().any(|(_, it)| is_unsettled(it)) && self.watch.catch_up().await?.is_running;
            for (id, mut outcome) in judged {
                let attempts = tried.get(&id).unwrap_or(&0) + 1;
                if matches!(outcome.repair, Some(Repair::Rows { .. })) {
                    next.insert(id.clone(), 0);
                } else if is_unsettled(&outcome) && may_settle && attempts < ATTEMPTS {
                    next.insert(id.clone(), attempts);
                } else if repairs && matches!(outcome.verdict, Verdict::Drifted(_)) {
                    outcome.repair = Some(self.ask_for_copy(&id).await?);
                }
                outcome.repair = outcome.repair.or(report.tables.remove(&id).and_then(|earlier| earlier.repair));
                report.tables.insert(id, outcome);
            }
            report.unfollowed = inspection.unfollowed.into_iter().filter(&is_wanted).collect();
            again = Some(next);
        }
        report.may_lag = self.watch.has_lagged();
        Ok(report)
    }

    async fn table(
        &self,
        expected: &Expected,
        source: &Inspection,
        readers: &Semaphore,
        repairs: bool,
    ) -> Result<Outcome> {
        let judge = async {
            if expected.sources().next().is_none() {
                let kept = self.count_rows(&expected.id).await?;
                return Ok(Outcome { verdict: Verdict::Right(Counts { kept, ..Counts::default() }), repair: None });
            }
            let subject = match self.subject(expected, source, readers).await? {
                Ok(subject) => subject,
                Err(verdict) => return Ok(Outcome { verdict, repair: None }),
            };
            let found = compare::compare(&subject, self).await?;
            if found.confirmed.is_empty() {
                return Ok(Outcome { verdict: Verdict::Right(found.counts), repair: None });
            }
            let (rows, is_cut_short) = (found.confirmed.iter().map(|it| it.rows).sum(), found.is_cut_short);
            let examples = explain::explain(&subject, &found).await?;
            let verdict = Verdict::Differs { rows, is_cut_short, examples: examples.clone() };
            let repair = match repairs {
                true if repair::is_possible(&subject, &found) => {
                    let _alone = self.repairing.lock().await;
                    Some(Repair::Rows { count: repair::repair(&subject, found, self).await?, examples })
                }
                true => Some(self.ask_for_copy(&expected.id).await?),
                false => None,
            };
            Ok::<_, Error>(Outcome { verdict, repair })
        };
        judge.await.or_else(|error| match error.kind() {
            Kind::Diverged => Ok(Outcome { verdict: Verdict::Drifted(error.to_string()), repair: None }),
            // DDL can make a query fail, or its answer unreadable.
            Kind::Data | Kind::Internal => Ok(Outcome { verdict: Verdict::Failed(error.to_string()), repair: None }),
            _ => Err(error.within(format!("cannot verify {}", expected.id))),
        })
    }

    async fn subject<'s>(
        &self,
        expected: &'s Expected,
        source: &'s Inspection,
        readers: &'s Semaphore,
    ) -> Result<Result<Subject<'s>, Verdict>> {
        let feeds = Vec::from_iter(expected.sources().filter_map(|id| source.tables.get(id)));
        if let Some(drift) = feeds.iter().find_map(|feed| feed.drift.clone()) {
            return Ok(Err(Verdict::Drifted(drift)));
        }
        match self.watch.table(&expected.id).await? {
            Some(cut) if let (TableState::Current, Some(schema)) = (cut.state, cut.schema.map(SchemaId)) => {
                let layout = Layout::load(&self.folder(&expected.id).await?, schema).await?;
                Ok(Subject::new(expected, feeds, layout, readers)?.map_err(Verdict::Skipped))
            }
            Some(cut) if cut.state == TableState::Detached => Ok(Err(Verdict::Drifted("it was rolled back".into()))),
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

    async fn ask_for_copy(&self, id: &TableId) -> Result<Repair> {
        let (_alone, marks) = (self.repairing.lock().await, [(id.clone(), Mark::NeedsCopy)]);
        with_maintenance_lease(self.warehouse, &self.definition.name, self.env, &REGISTRY, &marks, async {
            Ok(Repair::Copy)
        })
        .await
    }

    async fn release(&self, id: &TableId) {
        let was_held = self.held.borrow_mut().remove(id);
        if was_held && let Ok(folder) = self.folder(id).await {
            // It lapses by itself too.
            let _ = folder.consumers.remove(&self.consumer).await;
        }
    }

    /// To be called after `run` has failed, or has been cancelled.
    pub async fn release_all(&self) {
        let held = self.held.borrow().clone();
        for id in held {
            self.release(&id).await;
        }
    }
}

/// Fails unless the pipeline's source is a database, whose rows can be read beside the pipeline.
pub fn inspector_of(definition: &Definition) -> Result<&dyn Inspector> {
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
