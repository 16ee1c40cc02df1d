//! Ties the tables that a run resumes to today's rules, which may not be those of the run before.

use std::sync::Arc;

use super::behavior::{Behavior, Mode};
use super::evolve::{Step, evolve};
use super::fingerprint::{edited, fingerprint};
use super::program::Program;
use super::rules::OnEdit;
use super::target::{Feed, Phase, Target};
use super::{Router, Table, Way};
use crate::changelog::{Alteration, Origin, TableId, TableSchema};
use crate::error::{Error, Result};

impl Router {
    /// Comes before all that follows the resumed tables, and does nothing after its first call.
    pub async fn resume(&mut self, way: &mut Way<'_>) -> Result<()> {
        let resumed = std::mem::take(&mut self.resumed);
        for (id, schema) in resumed.iter().filter(|(id, _)| !self.tables.contains_key(id)).collect::<Vec<_>>() {
            let target = self.targets.entry(id.clone()).or_insert_with(|| Target::new(id, schema.clone()));
            target.feeds.push(Feed { has_rows: true, ..Feed::new(id, Phase::Live) });
            self.tables.insert(id.clone(), Table { program: None, targets: vec![id.clone()] });
        }
        for (id, schema) in resumed {
            if way.rules.withholds(&id) && self.targets_of(&id).is_empty() {
                self.tables.remove(&id);
                continue;
            }
            let program = Program::bind(way.rules, &id, schema.clone()).map(Arc::new);
            let (had, wanted) = (self.targets_of(&id), way.rules.targets(&id));
            for gone in had.iter().filter(|target| !wanted.contains(target)) {
                tracing::warn!("{id} no longer goes to {gone}, which keeps the rows that it has");
                self.leave(&id, gone, false, way).await?;
            }
            let program = match program {
                Ok(program) => Some(program),
                // The rules may be for columns that the table gets further on in the log.
                Err(_) if way.rules.can_copy_again && way.rules.on_edit != OnEdit::Keep => None,
                Err(error) => return Err(error),
            };
            for target in &wanted {
                match had.contains(target) {
                    true => self.target(target)?.resume(&id, program.as_ref(), way).await?,
                    false => self.add_route(&id, target, program.as_ref(), way).await?,
                }
            }
            self.tables.insert(id, Table { program, targets: wanted });
        }
        Ok(())
    }

    async fn add_route(
        &mut self,
        id: &TableId,
        to: &TableId,
        program: Option<&Arc<Program>>,
        way: &mut Way<'_>,
    ) -> Result<()> {
        if let Some(program) = program.filter(|_| !way.rules.can_copy_again) {
            tracing::warn!("{id} goes to {to} from now on, without its earlier messages");
            return self.open(to, program, false, way).await?.start_empty(program, &program.own_lineage(), way).await;
        }
        let target = match program {
            Some(program) => self.open(to, program, true, way).await?,
            None => self
                .targets
                .entry(to.clone())
                .or_insert_with(|| Target { is_new: true, ..Target::new(to, Arc::default()) }),
        };
        let feed = target.join(id);
        target.void(feed, &format!("it goes to {to} now"), way).await
    }
}

impl Target {
    async fn resume(&mut self, source: &TableId, program: Option<&Arc<Program>>, way: &mut Way<'_>) -> Result<()> {
        let (feed, rules) = (self.join(source), way.rules);
        self.combines = way.sink.inspect(&self.id, rules.options(source)).await?.combines;
        let fit = program.map(|program| self.fit(program, rules)).transpose()?;
        let now = fit.as_ref().map(|fit| fingerprint(fit, &self.schema, rules));
        let own = &mut self.feeds[feed];
        let parts = now.as_ref().map_or(vec!["`transform`".into()], |now| edited(&own.rules, now));
        own.fit = fit;
        let is_unmerged = own.phase == Phase::Void && (self.is_new || !own.has_rows);
        if parts.is_empty() || is_unmerged {
            return Ok(());
        }
        let cause = format!("{} changed since the rows of {source} were written to {}", parts.join(" and "), self.id);
        let is_unseen = self.is_new && rules.can_copy_again;
        match rules.on_edit {
            OnEdit::Keep if !is_unseen && own.phase != Phase::Staged => return self.keep_rows(feed, &cause, way).await,
            _ if !rules.can_copy_again => {
                let help = "`--on-edit keep` applies that to new messages only; or read all again into a new warehouse";
                return Err(Error::usage(cause).help(help));
            }
            OnEdit::Stop if !is_unseen => {
                let help = "run the pipeline with the file or the flags that it had, or accept the edit: `--on-edit recopy` \
                            copies the table again, and `--on-edit keep` leaves its rows as they are";
                own.refusal = Some(Error::usage(&cause).help(help));
            }
            _ => {}
        }
        (self.is_new, self.is_copying) = (true, false);
        for feed in 0..self.feeds.len() {
            self.void(feed, &cause, way).await?;
        }
        Ok(())
    }

    async fn keep_rows(&mut self, feed: usize, cause: &str, way: &mut Way<'_>) -> Result<()> {
        tracing::warn!("{cause}; those rows stay as they are");
        let (fit, had) = (self.feeds[feed].fit()?, self.schema.clone());
        let new = Alteration { schema: fit.schema.clone(), origins: Origin::by_name(&fit.schema, |_| true) };
        let step = Step { source: &fit.program.id, old: None, new: &new, is_shared: true };
        let Alteration { mut schema, mut origins } = evolve(&self.id, &had, &step, &Behavior::EVOLVE)?.alteration;
        if !self.is_shared() && way.rules.behavior.mode == Mode::Evolve {
            let columns = Vec::from_iter(fit.schema.columns.iter().filter_map(|it| schema.column(&it.name)).cloned());
            let key =
                schema.key_names().iter().filter_map(|name| columns.iter().position(|it| it.name == *name)).collect();
            schema = Arc::new(TableSchema { columns, key });
            origins = Origin::by_name(&schema, |name| had.column(name).is_some());
        }
        self.feeds[feed].rules = fingerprint(&fit, &schema, way.rules);
        self.take_columns(Alteration { schema, origins }, way).await
    }
}
