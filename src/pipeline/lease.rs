//! The maintenance lease, under which a command works on a pipeline's tables while no checkpoint is under way.
//!
//! The command fences the pipeline's process just as a new process would, by appending a checkpoint record to the
//! pipeline's journal. But its records say that it holds only a lease. A process that runs the pipeline, or starts
//! meanwhile, waits for the lease to end and then carries on from the last checkpoint. So a command takes the same path
//! whether the pipeline runs or not.

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::journal::{Journal, LEASE_DURATION, MaintenanceLease, Record, Writer};
use crate::changelog::TableId;
use crate::connector::{Registry, ReopenedSink, Role, Sink, SinkContext, SinkPhase, TableMark, TableSnapshot};
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::storage::Folder;
use crate::units::MIB;

/// The memory budget of a reopened sink. A command adds few rows, if any.
const REOPENED_SINK_MEMORY: usize = 64 * MIB;

/// Runs `work` under a lease. The `marks` are flags on tables, such as "needs a copy". They are stored before the work
/// starts. After the work, a new snapshot set is published, which lists the snapshot of each table for readers.
pub async fn with_maintenance_lease<T>(
    warehouse: &Folder,
    pipeline: &str,
    env: &Environment,
    registry: &Registry,
    marks: &[(TableId, TableMark)],
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let opener = SinkOpener { warehouse, env, registry };
    let (mut writer, outcome) = run_with_lease_renewal(take_lease(opener, pipeline, marks).await?, work).await?;
    let returned = store_marks(opener, &mut writer, &[], MaintenanceLease::Returned).await;
    outcome.and_then(|outcome| returned.map(|()| outcome))
}

/// Takes a lease, and runs `work` on the pipeline's sink. The changes that `work` applies become a checkpoint at the
/// source position of the previous checkpoint. `afterwards` runs once they are committed, before the pipeline resumes.
pub async fn repair_table(
    warehouse: &Folder,
    pipeline: &str,
    env: &Environment,
    registry: &Registry,
    work: impl AsyncFnOnce(&mut dyn Sink) -> Result<()>,
    afterwards: impl Future<Output = Result<()>>,
) -> Result<()> {
    let opener = SinkOpener { warehouse, env, registry };
    let writer = take_lease(opener, pipeline, &[]).await?;
    let (mut sink, _) = opener.roll_forward(&writer, Role::Alone).await?;
    let (mut writer, mut outcome) = run_with_lease_renewal(writer, work(sink.as_mut())).await?;
    if outcome.is_ok() {
        checkpoint(&mut writer, sink.as_mut(), MaintenanceLease::Open).await?;
        (writer, outcome) = run_with_lease_renewal(writer, afterwards).await?;
    }
    outcome.and(store_marks(opener, &mut writer, &[], MaintenanceLease::Returned).await)
}

async fn take_lease(opener: SinkOpener<'_>, pipeline: &str, marks: &[(TableId, TableMark)]) -> Result<Writer> {
    let mut writer = Writer::take_lease(Journal::new(opener.warehouse, pipeline), opener.env).await?;
    store_marks(opener, &mut writer, marks, MaintenanceLease::Open).await.map(|()| writer)
}

/// Finishes the commit of the newest record. Then appends a record that has the `marks` and no pending commit.
async fn store_marks(
    opener: SinkOpener<'_>,
    writer: &mut Writer,
    marks: &[(TableId, TableMark)],
    lease: MaintenanceLease,
) -> Result<()> {
    let (mut sink, _) = opener.roll_forward(writer, Role::Alone).await?;
    marks.iter().for_each(|(id, mark)| sink.mark(id, *mark));
    checkpoint(writer, sink.as_mut(), lease).await
}

async fn checkpoint(writer: &mut Writer, sink: &mut dyn Sink, lease: MaintenanceLease) -> Result<()> {
    let prepared = sink.prepare(writer.newest.id.next()).await?;
    writer.append(Record { sink: Some(prepared), lease: Some(lease), ..writer.newest.clone() }).await?;
    writer.publish_snapshot_set(sink.commit().await?).await.map(drop)
}

/// Renews the lease for as long as `work` runs. The outer error means that the lease was lost, and the inner result is
/// that of `work`.
async fn run_with_lease_renewal<T>(
    mut writer: Writer,
    work: impl Future<Output = Result<T>>,
) -> Result<(Writer, Result<T>)> {
    let done = CancellationToken::new();
    let is_done = done.clone();
    let mut renewal = AbortOnDropHandle::new(tokio::spawn(async move {
        while is_done.run_until_cancelled(sleep(LEASE_DURATION / 4)).await.is_some() {
            writer.append(writer.newest.clone()).await?;
        }
        Ok::<_, Error>(writer)
    }));
    let outcome = tokio::select! {
        biased;
        outcome = work => outcome,
        lost = &mut renewal => return lost.map_err(Error::internal)?.and(Err(Error::internal("a lease ended early"))),
    };
    done.cancel();
    Ok((renewal.await.map_err(Error::internal)??, outcome))
}

/// Opens a pipeline's sink from its records alone, without its definition.
#[derive(Clone, Copy)]
pub(super) struct SinkOpener<'a> {
    pub warehouse: &'a Folder,
    pub env: &'a Environment,
    pub registry: &'a Registry,
}

impl SinkOpener<'_> {
    /// Finishes the commit of the newest record. Returns the sink, which does no maintenance, and its tables.
    pub async fn roll_forward(
        self,
        writer: &Writer,
        role: Role,
    ) -> Result<(Box<dyn ReopenedSink>, Vec<TableSnapshot<SinkPhase>>)> {
        let Self { warehouse, env, registry } = self;
        let (record, pipeline) = (&writer.newest, &writer.journal.name);
        let (identity, source_can_copy_again) = (&record.identity, registry.can_copy_again(&record.source_type));
        let context = SinkContext {
            warehouse,
            env,
            pipeline,
            identity,
            memory: REOPENED_SINK_MEMORY,
            source_can_copy_again,
            role,
            maintenance_share: Default::default(),
        };
        let reopen = registry.sink(&record.sink_type).and_then(|sink| sink.reopen).ok_or_else(|| {
            Error::setup(format!("the pipeline `{pipeline}` writes no lake"))
                .help("name the warehouse of one that does")
        })?;
        let mut sink = reopen(&context);
        sink.recover(record.sink.as_ref()).await?;
        let tables = sink.commit().await?;
        Ok((sink, tables))
    }
}
