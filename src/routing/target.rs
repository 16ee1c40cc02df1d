//! One table of the sink, and the source tables that feed it. Checkpoints store both.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::behavior::{Behavior, Event, Mode};
use super::fingerprint::{Fingerprint, digest};
use super::fit::Fit;
use super::program::Program;
use super::{Rules, Way};
use crate::changelog::{Change, SizeEstimate, TableId, TableSchema};
use crate::connector::{Known, STAGING};
use crate::error::{Error, Result};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Live,
    /// Its copy goes straight to the target.
    Direct,
    /// Its copy goes to a table of its own, which is poured into the target in the end.
    Staged,
    /// Its changes are passed over until its next copy starts.
    Void,
}

#[derive(Serialize, Deserialize)]
pub struct Feed {
    pub source: TableId,
    pub phase: Phase,
    /// Whether its copy has ended, and waits for those of the other feeds.
    pub is_copied: bool,
    /// Whether the target may hold rows of it. Staged ones do not count.
    pub has_rows: bool,
    /// Why it has to be copied again.
    #[serde(rename = "stale")]
    pub needs_copy: Option<String>,
    /// Of the rules that its rows were made by.
    pub rules: Fingerprint,
    #[serde(skip)]
    pub fit: Option<Fit>,
    /// Ends the run before its first checkpoint, unless the table is let go or `inlet recopy` has asked for its copy.
    #[serde(skip)]
    pub refusal: Option<Error>,
}

impl Feed {
    pub fn new(source: &TableId, phase: Phase) -> Self {
        let (source, rules) = (source.clone(), Fingerprint::new());
        Self { source, phase, is_copied: false, has_rows: false, needs_copy: None, rules, fit: None, refusal: None }
    }

    pub fn is_copying(&self) -> bool {
        matches!(self.phase, Phase::Direct | Phase::Staged)
    }

    pub fn fit(&self) -> Result<Fit> {
        self.fit.clone().ok_or_else(|| Error::internal(format!("{} got rows before its schema", self.source)))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Target {
    #[serde(flatten)]
    pub id: TableId,
    pub schema: Arc<TableSchema>,
    pub feeds: Vec<Feed>,
    /// The source tables that are no longer followed, and whose rows it keeps.
    pub former_feeds: Vec<TableId>,
    /// Whether its columns are still free to be whatever its feeds bring.
    pub is_new: bool,
    /// Whether the sink has a copy of it in progress.
    pub is_copying: bool,
    /// Whether it has rows that its sources lack. A copy that no one has asked for is then laid over them.
    pub keeps_rows: bool,
    /// The columns that a feed has had and lost. Its older rows keep their values there.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub lost_columns: BTreeSet<String>,
    /// Whether its merge engine makes one row of several, so that each change must come once, and no other.
    #[serde(skip)]
    pub combines: bool,
    /// The size of the copy that has started, until something else is sent.
    #[serde(skip)]
    pub announced: Option<SizeEstimate>,
}

impl Target {
    pub fn new(id: &TableId, schema: Arc<TableSchema>) -> Self {
        Self {
            id: id.clone(),
            schema,
            feeds: Vec::new(),
            former_feeds: Vec::new(),
            is_new: false,
            is_copying: false,
            keeps_rows: false,
            lost_columns: BTreeSet::new(),
            combines: false,
            announced: None,
        }
    }

    /// A table that the sink already has keeps its rows if it is not copied, and its columns unless told to evolve.
    pub fn open(id: &TableId, program: &Arc<Program>, known: Known, is_copied: bool, way: &mut Way) -> Result<Self> {
        let mut target = Self { combines: known.combines, is_new: true, ..Self::new(id, Arc::default()) };
        let Some(stored) = known.schema else {
            return match way.sink.can_stage() && !way.rules.behavior.admits(Event::CreateTable) {
                true => Err(Error::setup(format!("the table {id} does not exist, and `create.table` is excluded"))
                    .help("create it, or take that out of `exclude.schema.changes`")),
                false => Ok(target),
            };
        };
        target.schema = Arc::new(stored);
        if way.rules.knows_columns && (!is_copied || program.soft_deletes) {
            (target.is_new, target.keeps_rows) = (false, program.soft_deletes);
            if is_copied {
                tracing::warn!(
                    "the copy is laid over the rows of {id}, which misses the deletes since its last writer stopped"
                );
            }
        } else if way.rules.knows_columns && way.rules.behavior.mode != Mode::Evolve {
            let own = target.fit(program, way.rules)?.schema;
            let mut columns =
                Vec::from_iter(target.schema.columns.iter().map(|it| own.column(&it.name).unwrap_or(it).clone()));
            columns.extend(own.columns.iter().filter(|it| target.schema.column(&it.name).is_none()).cloned());
            let key =
                own.key_names().iter().filter_map(|name| columns.iter().position(|it| it.name == *name)).collect();
            (target.schema, target.is_new) = (Arc::new(TableSchema { columns, key }), false);
        }
        Ok(target)
    }

    /// A table that is partitioned by columns outside its key stays so.
    pub fn fit(&self, program: &Arc<Program>, rules: &Rules) -> Result<Fit> {
        let (partition, key) = (rules.partition_in_key(&program.id, &self.id), self.schema.key_names());
        let joins_key = key.is_empty() || partition.iter().all(|name| key.contains(name));
        let mut fit = Fit::new(program, if joins_key { partition } else { &[] })?;
        if !self.is_new {
            let before = self.position(&program.id).and_then(|feed| self.feeds[feed].fit.as_ref());
            fit.keep_milliseconds_of(&self.schema, before.map(|fit| &*fit.program));
        }
        Ok(fit)
    }

    pub fn position(&self, source: &TableId) -> Option<usize> {
        self.feeds.iter().position(|feed| feed.source == *source)
    }

    /// Returns the feed's index.
    pub fn join(&mut self, source: &TableId) -> usize {
        self.former_feeds.retain(|former| former != source);
        self.position(source).unwrap_or_else(|| {
            self.feeds.push(Feed::new(source, Phase::Void));
            self.feeds.len() - 1
        })
    }

    pub fn is_shared(&self) -> bool {
        self.feeds.len() + self.former_feeds.len() > 1
    }

    /// Columns that come from values are never dropped, and one that has had only NULLs must be free to get its type.
    pub fn behavior(&self, rules: &Rules) -> Behavior {
        match rules.behavior.mode {
            _ if self.is_new => Behavior::EVOLVE,
            Mode::Lenient | Mode::Preserve if !rules.knows_columns => rules.behavior.with_mode(Mode::Evolve),
            _ => rules.behavior.clone(),
        }
    }

    pub fn staging_id(&self, feed: usize) -> TableId {
        TableId::new(STAGING, digest(&format!("{:?}", (&self.feeds[feed].source, &self.id))))
    }

    pub async fn send(&mut self, change: Change, way: &mut Way<'_>) -> Result<()> {
        self.announced = None;
        way.sink.apply(self.id.clone(), change).await
    }

    /// Has a feed copied again, and follows it until then.
    pub fn spoil(&mut self, feed: usize, cause: String, rules: &Rules) -> Result<()> {
        let feed = &mut self.feeds[feed];
        if !rules.can_copy_again {
            return Err(Error::data(format!(
                "the rows of {} in {} cannot be kept right: {cause}",
                feed.source, self.id
            ))
            .help("change the rules for it, and read the messages again into a new warehouse"));
        }
        feed.needs_copy.get_or_insert(cause);
        Ok(())
    }

    /// Has a feed copied again, and passes over its changes until then.
    pub async fn void(&mut self, feed: usize, cause: &str, way: &mut Way<'_>) -> Result<()> {
        self.unstage(feed, way).await?;
        self.spoil(feed, cause.to_owned(), way.rules)?;
        (self.feeds[feed].phase, self.feeds[feed].is_copied) = (Phase::Void, false);
        Ok(())
    }

    pub async fn unstage(&self, feed: usize, way: &mut Way<'_>) -> Result<()> {
        match self.feeds[feed].phase {
            Phase::Staged => way.sink.apply(self.staging_id(feed), Change::Release).await,
            _ => Ok(()),
        }
    }

    /// Whether it is just its source table, of which a checkpoint needs to store nothing here.
    pub fn is_plain(&self) -> bool {
        let [feed] = &self.feeds[..] else { return false };
        (feed.source == self.id && feed.phase == Phase::Live && feed.needs_copy.is_none() && feed.rules.is_empty())
            && !(self.is_new || self.is_copying || self.keeps_rows || self.is_shared())
            && feed.fit.as_ref().is_some_and(|fit| fit.program.source == self.schema)
    }
}
