//! Rewrites a table's files in the background after a change of its columns, so that the other tables do not wait.
//!
//! The rewrite reads the table as it was at the schema change: the last snapshot, and the files that were flushed
//! since. Meanwhile the table commits nothing, and its later changes are [deferred](super::deferred). Checkpoints store
//! the rewrite's input and the deferred changes, but not its output. So after a restart the rewrite starts over,
//! without reading the source again. The first checkpoint after the rewrite applies the deferred changes, and commits
//! everything in one snapshot.

use std::sync::Arc;

use futures::FutureExt;
use serde::{Deserialize, Serialize};

use super::deferred::DeferredChanges;
use super::{LakeContext, LakeSink, held};
use crate::changelog::{Change, ColumnOrigin, TableId};
use crate::connector::Sink;
use crate::environment::Job;
use crate::error::{Error, Kind, Result};
use crate::table::compact::Conversion;
use crate::table::write::FlushInput;
use crate::table::{Layout, ReplacedRetention, Tree};

pub struct BackgroundRewrite {
    /// The layout of the files that are being read.
    pub from: Arc<Layout>,
    origins: Vec<ColumnOrigin>,
    pub deferred: DeferredChanges,
    /// Set if the files are those of [another table](super::reuse), whose source table was renamed. It keeps them from
    /// being deleted. Checkpoints do not store such a rewrite, so the table is copied after a restart.
    pub renamed_file_user: Option<Arc<()>>,
    /// `None` once the job has ended. A command that holds a maintenance lease starts no job.
    job: Option<Job<Tree>>,
    outcome: Option<Result<Tree>>,
}

/// The state of a rewrite in a checkpoint. The checkpoint also has the table's staged schemas and files, and the last
/// of those schemas is the one that the rewrite converts to.
#[derive(Serialize, Deserialize)]
pub struct SavedRewrite {
    pub origins: Vec<ColumnOrigin>,
    /// Whether the staged files replace those of the last snapshot.
    pub replaces: bool,
    pub deferred: Vec<String>,
}

impl BackgroundRewrite {
    /// Starts to convert `files`. `deferred` names the files of the changes that an earlier session has deferred.
    pub fn start(lake: &Arc<LakeContext>, conversion: Conversion, files: Tree, deferred: Vec<String>) -> Self {
        let (from, origins, shared) = (conversion.from.clone(), conversion.origins.clone(), lake.clone());
        let deferred = DeferredChanges::new(&conversion.to.folder, deferred);
        let work = async move {
            let _guard = shared.rewrite_lock.lock().await;
            // The simulation's tables are tiny, and its rewrites must still last for several checkpoints.
            #[cfg(test)]
            if crate::simulation::is_running() {
                tokio::time::sleep(crate::simulation::REWRITE_TIME).await;
            }
            conversion.run(files, FlushInput::Rewrite, shared.resources.clone()).await
        };
        let job = lake.config.is_some().then(|| Job::spawn(work));
        Self { deferred, renamed_file_user: None, from, origins, job, outcome: None }
    }

    pub async fn save(&mut self, replaces: bool) -> Result<SavedRewrite> {
        self.deferred.write().await?;
        Ok(SavedRewrite { origins: self.origins.clone(), replaces, deferred: self.deferred.files.clone() })
    }

    /// Waits until the job has ended. This is cancel safe.
    pub async fn wait(&mut self) {
        if let Some(job) = &mut self.job {
            self.outcome = Some(job.await);
            self.job = None;
        }
    }

    fn has_ended(&mut self) -> bool {
        self.wait().now_or_never().is_some() && self.outcome.is_some()
    }
}

/// Defers the change if its table is being rewritten. Otherwise returns the change, for the caller to apply.
///
/// A copy abandons the rewrite, and so does a drop, unless the table's last rows must be kept. The few other changes
/// that cannot be deferred wait for it.
pub async fn defer(sink: &mut LakeSink, id: &TableId, change: Change) -> Result<Option<Change>> {
    if let Change::Cascade(cascade) = &change {
        for reference in cascade.foreign_keys.iter() {
            finish(sink, &reference.child).await?;
        }
        return Ok(Some(change));
    }
    let Some(table) = sink.tables.get_mut(id) else { return Ok(Some(change)) };
    let Some(rewrite) = &mut table.background_rewrite else { return Ok(Some(change)) };
    match change {
        Change::Rows(batch) => rewrite.deferred.push_rows(batch).await.map(|()| None),
        Change::Alter(alteration) => rewrite.deferred.push_alteration(alteration).map(|()| None),
        Change::CopyStarted { .. } => Ok(Some(change)),
        Change::Drop if table.tag_retention != ReplacedRetention::Forever => Ok(Some(change)),
        _ => finish(sink, id).await.map(|()| Some(change)),
    }
}

/// Applies the deferred changes of each table whose rewrite has ended.
pub async fn finish_ended(sink: &mut LakeSink) -> Result<()> {
    let ended = Vec::from_iter(sink.tables.iter_mut().filter_map(|(id, table)| {
        table.background_rewrite.as_mut().is_some_and(BackgroundRewrite::has_ended).then(|| id.clone())
    }));
    for id in ended {
        finish_one(sink, &id).await?;
    }
    Ok(())
}

/// Waits until the table has all of its changes. A deferred change may start another rewrite, which is awaited too.
pub async fn finish(sink: &mut LakeSink, id: &TableId) -> Result<()> {
    held::release(sink, id).await?;
    while sink.tables.get(id).is_some_and(|table| table.background_rewrite.is_some()) {
        finish_one(sink, id).await?;
    }
    Ok(())
}

/// Waits for the table's rewrite, and applies its deferred changes. If that fails, the table is copied again. Restarting
/// from the last checkpoint would not help, because that checkpoint already contains the change that cannot be applied.
async fn finish_one(sink: &mut LakeSink, id: &TableId) -> Result<()> {
    match apply_deferred_changes(sink, id).await {
        Err(error) => copy_again_after(sink, id, error).await,
        Ok(()) => Ok(()),
    }
}

/// Reverts the table to its last snapshot and has it copied again, if `error` is the table's fault. Otherwise returns
/// the error.
pub async fn copy_again_after(sink: &mut LakeSink, id: &TableId, error: Error) -> Result<()> {
    if !error.is_table_fault() && error.table() != Some(id) {
        return Err(error);
    }
    sink.roll_back(id).await?;
    sink.diverged.insert(id.clone(), Error::diverged(id, error));
    Ok(())
}

async fn apply_deferred_changes(sink: &mut LakeSink, id: &TableId) -> Result<()> {
    let table = sink.table(id).await?;
    let Some(mut rewrite) = table.background_rewrite.take() else { return Ok(()) };
    table.uncommitted.obsolete.add_indexes(&table.stored.folder, rewrite.deferred.files.clone());
    rewrite.wait().await;
    let outcome = rewrite.outcome.ok_or_else(|| Error::internal(format!("nothing rewrites {id}")))?;
    table.replace_with_rewritten(outcome.map_err(|error| explain_failure(id, error))?);
    // The options may have changed in a restart during the rewrite.
    table.apply_options().await?;
    while let Some(changes) = rewrite.deferred.take_oldest().await? {
        for change in changes {
            sink.apply(id.clone(), change).await?;
        }
    }
    held::release(sink, id).await?;
    // Flushing looks up the rows that the changes refer to, so a divergence is detected here and not later.
    sink.flushes.flush_table(&mut sink.tables, id).await?;
    let table = sink.table(id).await?;
    if table.background_rewrite.is_none() { table.mask_deleted_rows().await } else { Ok(()) }
}

/// Turns an internal error of a rewrite into a divergence, so that the table is copied again. Sources never ask for a
/// conversion that is known to fail, so such an error means that the table has unexpected values.
pub fn explain_failure(id: &TableId, error: Error) -> Error {
    match error.kind() {
        Kind::Internal => Error::diverged(id, format!("the rows of {id} do not fit its new columns: {error}")),
        _ => error,
    }
}
