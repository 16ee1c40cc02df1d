//! Where a source's tables would go, found by routing them to a sink that discards everything.

use std::sync::Arc;

use async_trait::async_trait;

use super::{Router, Rules, Way};
use crate::changelog::{Alteration, Change, CheckpointId, Origin, SavedState, TableId, TableSchema};
use crate::connector::{Sink, SinkPhase, Surveyed, TableSnapshot};
use crate::environment::Environment;
use crate::error::{Error, Result};

pub struct Planned {
    pub id: TableId,
    pub sources: Vec<TableId>,
    pub schema: Arc<TableSchema>,
    pub partition: Vec<String>,
}

/// Fails for whatever is wrong with the rules for these tables. `stored` is the router's part of the newest checkpoint.
/// After a first run, a table may have kept its key apart from `partition.key`.
pub async fn plan(
    tables: &[Surveyed],
    rules: &Rules,
    (is_first_run, stored): (bool, Option<&SavedState>),
    env: &Environment,
) -> Result<Vec<Planned>> {
    let (mut rules, _) = rules.resumed(stored)?;
    rules.update_masks(rules.open_masks().survey(tables)?);
    let (rules, mut router, mut sink) = (&rules, Router::new("", env, Arc::default()), Nowhere);
    for Surveyed { id, schema, size, .. } in tables {
        let alteration = Alteration { schema: schema.clone(), origins: Origin::by_name(schema, |_| true) };
        let start = Change::CopyStarted { alteration, size: *size };
        router.apply(id.clone(), start, &mut Way { rules, sink: &mut sink }).await?;
    }
    for table in
        tables.iter().filter(|it| !it.schema.key.is_empty() && (is_first_run || rules.transform(&it.id).is_some()))
    {
        let Some(remedy) = &table.old_rows_remedy else { continue };
        for id in router.targets_of(&table.id) {
            let (target, feed) = router.feed(&table.id, &id)?;
            let fit = target.feeds[feed].fit()?;
            let key = fit.moving_key().next().map(|_| format!("the key ({})", fit.schema.key_names().join(", ")));
            if let Some(user) = key.or(fit.program.soft_deletes.then(|| "SOFT_DELETE".into())) {
                let error = Error::setup(format!("the log of {} lacks old rows, which {user} needs", table.id));
                return Err(error.help(remedy));
            }
        }
    }
    for idle in rules.idle(&Vec::from_iter(tables.iter().map(|table| &table.id))) {
        tracing::warn!(
            "{}",
            idle.locate(Error::usage(format!("`{}` matches none of the source's tables", idle.value)))
        );
    }
    let planned = router.targets.into_values().map(|target| Planned {
        partition: target
            .feeds
            .iter()
            .flat_map(|feed| rules.partition(&feed.source, &target.id))
            .cloned()
            .collect::<indexmap::IndexSet<_>>()
            .into_iter()
            .collect(),
        sources: target.feeds.into_iter().map(|feed| feed.source).collect(),
        id: target.id,
        schema: target.schema,
    });
    Ok(planned.collect())
}

struct Nowhere;

#[async_trait]
impl Sink for Nowhere {
    async fn recover(&mut self, _: Option<&SavedState>) -> Result<()> {
        Ok(())
    }

    async fn apply(&mut self, _: TableId, _: Change) -> Result<()> {
        Ok(())
    }

    async fn prepare(&mut self, _: CheckpointId) -> Result<SavedState> {
        SavedState::of(&())
    }

    async fn commit(&mut self) -> Result<Vec<TableSnapshot<SinkPhase>>> {
        Ok(Vec::new())
    }
}
