//! Lets a command work on a pipeline's tables with no checkpoint under way, whether the pipeline runs or not.
//!
//! The command fences the pipeline as a successor would, but with records that say it is only a loan. A running process
//! waits for that to end, and carries on from its last checkpoint. So does one that starts meanwhile.

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::journal::{Journal, LEASE, Loan, Writer};
use crate::changelog::TableId;
use crate::connector::{Mark, Registry, ReopenedSink, Role, Sink, SinkContext, TableSnapshot};
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::storage::Folder;
use crate::units::MIB;

/// A command adds few rows, if any.
const MEMORY: usize = 64 * MIB;

/// The marks are stored before `work` starts, and a new cut follows its end.
pub async fn borrowing<T>(
    warehouse: &Folder,
    pipeline: &str,
    env: &Environment,
    registry: &Registry,
    marks: &[(TableId, Mark)],
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let lent = Lent { warehouse, env, registry };
    let (mut writer, outcome) = renewing(lent.begin(pipeline, marks).await?, work).await?;
    let returned = lent.checkpoint(&mut writer, &[], Loan::Returned).await;
    outcome.and_then(|outcome| returned.map(|()| outcome))
}

/// What `work` applies to the sink becomes a checkpoint of the pipeline's, at the position of its last one. `afterwards`
/// runs once that is committed, and before the pipeline goes on.
pub async fn mending(
    warehouse: &Folder,
    pipeline: &str,
    env: &Environment,
    registry: &Registry,
    work: impl AsyncFnOnce(&mut dyn Sink) -> Result<()>,
    afterwards: impl Future<Output = Result<()>>,
) -> Result<()> {
    let lent = Lent { warehouse, env, registry };
    let writer = lent.begin(pipeline, &[]).await?;
    let (mut sink, _) = rolled_forward(&writer, warehouse, env, registry, Role::Alone).await?;
    let (mut writer, mut outcome) = renewing(writer, work(sink.as_mut())).await?;
    if outcome.is_ok() {
        store(&mut writer, sink.as_mut(), Loan::Open).await?;
        (writer, outcome) = renewing(writer, afterwards).await?;
    }
    outcome.and(lent.checkpoint(&mut writer, &[], Loan::Returned).await)
}

/// The outer error says that the loan was lost.
async fn renewing<T>(mut writer: Writer, work: impl Future<Output = Result<T>>) -> Result<(Writer, Result<T>)> {
    let done = CancellationToken::new();
    let is_done = done.clone();
    let mut renewal = AbortOnDropHandle::new(tokio::spawn(async move {
        while is_done.run_until_cancelled(sleep(LEASE / 4)).await.is_some() {
            writer.append(writer.newest.clone()).await?;
        }
        Ok::<_, Error>(writer)
    }));
    let outcome = tokio::select! {
        biased;
        outcome = work => outcome,
        lost = &mut renewal => return lost.map_err(Error::internal)?.and(Err(Error::internal("a loan ended early"))),
    };
    done.cancel();
    Ok((renewal.await.map_err(Error::internal)??, outcome))
}

/// A sink that has finished the newest record's commit, and does no upkeep.
pub(super) async fn rolled_forward(
    writer: &Writer,
    warehouse: &Folder,
    env: &Environment,
    registry: &Registry,
    role: Role,
) -> Result<(Box<dyn ReopenedSink>, Vec<TableSnapshot>)> {
    let (record, pipeline) = (&writer.newest, &writer.journal.name);
    let (identity, source_can_copy_again) = (&record.identity, registry.can_copy_again(&record.source_type));
    let context = SinkContext { warehouse, env, pipeline, identity, memory: MEMORY, source_can_copy_again, role };
    let reopen = registry.sink(&record.sink_type).and_then(|sink| sink.reopen).ok_or_else(|| {
        Error::setup(format!("the pipeline `{pipeline}` writes no lake")).help("name the warehouse of one that does")
    })?;
    let mut sink = reopen(&context);
    sink.recover(record.sink.as_ref()).await?;
    let tables = sink.commit().await?;
    Ok((sink, tables))
}

async fn store(writer: &mut Writer, sink: &mut dyn Sink, loan: Loan) -> Result<()> {
    let mut record = writer.newest.clone();
    (record.sink, record.loan) = (Some(sink.prepare(record.id.next()).await?), Some(loan));
    writer.append(record).await?;
    writer.cut(sink.commit().await?).await.map(drop)
}

struct Lent<'a> {
    warehouse: &'a Folder,
    env: &'a Environment,
    registry: &'a Registry,
}

impl Lent<'_> {
    async fn begin(&self, pipeline: &str, marks: &[(TableId, Mark)]) -> Result<Writer> {
        let mut writer = Writer::borrow(Journal::new(self.warehouse, pipeline), self.env).await?;
        self.checkpoint(&mut writer, marks, Loan::Open).await.map(|()| writer)
    }

    /// Rolls the newest record forward, and follows it with one that has nothing left to do.
    async fn checkpoint(&self, writer: &mut Writer, marks: &[(TableId, Mark)], loan: Loan) -> Result<()> {
        let (mut sink, _) = rolled_forward(writer, self.warehouse, self.env, self.registry, Role::Alone).await?;
        marks.iter().for_each(|(id, mark)| sink.mark(id, *mark));
        store(writer, sink.as_mut(), loan).await
    }
}
