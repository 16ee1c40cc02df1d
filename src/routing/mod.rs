//! The way from a source's tables to a sink's: transforms, checks, routes, and which schema changes are followed.
//!
//! Each source table has a *program*, which makes its rows, and feeds one or more *targets*. A target equals what the
//! programs would make of its feeds' present rows, apart from the rows and columns that it is told to keep. Where changes
//! cannot keep it so, its feeds are copied again.

mod behavior;
mod cascades;
mod changes;
mod copies;
mod evolve;
mod expect;
mod fingerprint;
mod fit;
mod letters;
mod mask_report;
mod masked;
mod origins;
mod plan;
mod pour;
mod program;
mod project;
mod resume;
mod route;
mod rules;
mod scope;
mod sieve;
mod state;
mod target;
mod transform;
mod unfit;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use behavior::Behavior;
pub use expect::{Expected, expectations};
pub use mask_report::MaskReport;
pub use plan::{Planned, plan};
pub use rules::Rules;
pub use state::{NeedsCopy, tables_behind_source};

use self::changes::Cause;
use self::letters::Letters;
use self::origins::{Lineage, trace};
use self::program::Program;
use self::target::{Phase, Target};
use crate::changelog::{Alteration, Change, ChangeBatch, DEAD_LETTERS, Origin, TableId, TableSchema};
use crate::connector::{Gauges, Sink};
use crate::environment::Environment;
use crate::error::{Error, Result};

/// What every step needs.
pub struct Way<'a> {
    pub rules: &'a Rules,
    pub sink: &'a mut dyn Sink,
}

#[derive(Default)]
struct Table {
    /// `None` while today's rules do not fit the columns that it was resumed with.
    program: Option<Arc<Program>>,
    targets: Vec<TableId>,
}

pub struct Router {
    tables: BTreeMap<TableId, Table>,
    targets: BTreeMap<TableId, Target>,
    /// Kept until all are known, since one's new target may be another's old one.
    resumed: Vec<(TableId, Arc<TableSchema>)>,
    /// The source's own dead letters, to which no rule applies.
    bad_messages: TableId,
    letters: Letters,
    warned: BTreeSet<TableId>,
    env: Environment,
    gauges: Arc<Gauges>,
}

impl Router {
    pub fn new(pipeline: &str, env: &Environment, gauges: Arc<Gauges>) -> Self {
        Self {
            tables: BTreeMap::new(),
            targets: BTreeMap::new(),
            resumed: Vec::new(),
            bad_messages: TableId::new(DEAD_LETTERS, pipeline),
            letters: Letters::new(pipeline),
            warned: BTreeSet::new(),
            env: env.clone(),
            gauges,
        }
    }

    pub fn note_resumed(&mut self, id: TableId, schema: Arc<TableSchema>) {
        self.resumed.extend((id != self.bad_messages).then_some((id, schema)));
    }

    pub async fn apply(&mut self, id: TableId, change: Change, way: &mut Way<'_>) -> Result<()> {
        self.resume(way).await?;
        match change {
            change if id == self.bad_messages => way.sink.apply(id, change).await?,
            _ if way.rules.withholds(&id) => drop(self.tables.remove(&id)),
            Change::Rows(batch) => self.rows(&id, batch, false, way).await?,
            Change::CopiedRows(batch) => self.rows(&id, batch, true, way).await?,
            Change::Cascade(cascade) => self.cascade(id, cascade, way).await?,
            Change::Schema(schema) => {
                let had = self.program(&id).map(|program| program.source.clone());
                let origins = Origin::by_name(&schema, |name| had.as_ref().is_none_or(|it| it.column(name).is_some()));
                self.alter(&id, Alteration { schema, origins }, Cause::Columns, way).await?;
            }
            Change::Alter(alteration) => self.alter(&id, alteration, Cause::SchemaChange, way).await?,
            Change::CopyStarted { alteration, size } => {
                let (program, lineage) = self.bind(&id, alteration, way.rules)?;
                for target in self.targets_of(&id) {
                    self.open(&target, &program, true, way).await?.start_copy(&program, &lineage, size, way).await?;
                }
            }
            Change::Drop | Change::Release => {
                for target in self.targets_of(&id) {
                    self.leave(&id, &target, matches!(change, Change::Drop), way).await?;
                }
                self.tables.remove(&id);
            }
            Change::Truncate | Change::CopiedChunk | Change::CopiedAll | Change::CopyFinished => {
                for target in self.targets_of(&id) {
                    let (target, feed) = self.feed(&id, &target)?;
                    match change {
                        Change::Truncate => target.truncate(feed, way).await?,
                        Change::CopiedChunk => target.mark_copy(feed, Change::CopiedChunk, way).await?,
                        Change::CopiedAll => target.mark_copy(feed, Change::CopiedAll, way).await?,
                        _ => target.end_copy(feed, way).await?,
                    }
                }
            }
        }
        Ok(())
    }

    /// A column takes a wider type, or the table gains `_unfit`, because of a value. Every behaviour follows that.
    pub async fn widen(&mut self, id: TableId, alteration: Alteration, way: &mut Way<'_>) -> Result<()> {
        self.resume(way).await?;
        if way.rules.withholds(&id) { Ok(()) } else { self.alter(&id, alteration, Cause::Value, way).await }
    }

    async fn rows(&mut self, id: &TableId, batch: ChangeBatch, is_copied: bool, way: &mut Way<'_>) -> Result<()> {
        let Some(program) = self.program(id).cloned() else {
            return self
                .tables
                .get(id)
                .map(drop)
                .ok_or_else(|| Error::internal(format!("{id} got rows before its schema")));
        };
        let now = self.env.now();
        let rows = program.run(batch, now.0)?;
        for diverted in &rows.findings.diverted {
            for _ in 0..self.letters.send(&program, diverted, now, way.sink).await? {
                if self.gauges.count_dead_letter() {
                    tracing::warn!(
                        "a row of {id} fails the check `{}`; such rows go to {}",
                        diverted.0,
                        self.letters.id
                    );
                }
            }
        }
        for target in self.targets_of(id) {
            let (target, feed) = self.feed(id, &target)?;
            target.rows(feed, &rows, is_copied, way).await?;
        }
        Ok(())
    }

    async fn alter(&mut self, id: &TableId, alteration: Alteration, cause: Cause, way: &mut Way<'_>) -> Result<()> {
        if way.rules.can_copy_again && self.tables.get(id).is_some_and(|table| table.program.is_none()) {
            return Ok(());
        }
        let (program, lineage) = self.bind(id, alteration, way.rules)?;
        for target in self.targets_of(id) {
            let target = self.open(&target, &program, false, way).await?;
            match target
                .position(id)
                .filter(|it| target.feeds[*it].fit.is_some() || target.feeds[*it].phase == Phase::Void)
            {
                Some(feed) => target.alter(feed, (&program, &lineage), cause, way).await?,
                None => target.start_empty(&program, &lineage, way).await?,
            }
        }
        Ok(())
    }

    /// Gives a table the program for its new columns.
    fn bind(&mut self, id: &TableId, alteration: Alteration, rules: &Rules) -> Result<(Arc<Program>, Lineage)> {
        let program = Arc::new(Program::bind(rules, id, alteration.schema)?);
        let table =
            self.tables.entry(id.clone()).or_insert_with(|| Table { program: None, targets: rules.targets(id) });
        let old = table.program.replace(program.clone());
        let lineage = old.map_or_else(|| program.own_lineage(), |old| trace(&old, &program, &alteration.origins));
        Ok((program, lineage))
    }

    async fn open(
        &mut self,
        id: &TableId,
        program: &Arc<Program>,
        is_copied: bool,
        way: &mut Way<'_>,
    ) -> Result<&mut Target> {
        if self.targets.get(id).is_none_or(|target| is_copied || target.position(&program.id).is_none()) {
            let known = way.sink.inspect(id, way.rules.options(&program.id)).await?;
            match self.targets.get_mut(id) {
                Some(target) => target.combines = known.combines,
                None => drop(self.targets.insert(id.clone(), Target::open(id, program, known, is_copied, way)?)),
            }
        }
        self.target(id)
    }

    async fn leave(&mut self, source: &TableId, id: &TableId, is_dropped: bool, way: &mut Way<'_>) -> Result<()> {
        let (target, feed) = self.feed(source, id)?;
        if target.leave(feed, is_dropped, way).await? {
            self.targets.remove(id);
        }
        Ok(())
    }

    fn program(&self, id: &TableId) -> Option<&Arc<Program>> {
        self.tables.get(id)?.program.as_ref()
    }

    fn targets_of(&self, id: &TableId) -> Vec<TableId> {
        self.tables.get(id).map(|table| table.targets.clone()).unwrap_or_default()
    }

    fn target(&mut self, id: &TableId) -> Result<&mut Target> {
        self.targets.get_mut(id).ok_or_else(|| Error::internal(format!("the target {id} vanished")))
    }

    fn feed(&mut self, source: &TableId, id: &TableId) -> Result<(&mut Target, usize)> {
        let target = self.target(id)?;
        let feed = target.position(source).ok_or_else(|| Error::internal(format!("{source} does not feed {id}")))?;
        Ok((target, feed))
    }
}
