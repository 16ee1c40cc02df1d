//! Samples the metrics of a running process, and renews its heartbeat in the lake.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::journal::{Heartbeat, Heartbeats, Writer};
use super::metrics::SAMPLE_INTERVAL;
use super::{Activity, Progress};
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};

/// How long a process that ends waits for the last write or the deletion of its heartbeat.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

/// Everything that is needed to write this process's heartbeat.
#[derive(Clone)]
struct HeartbeatWriter {
    folder: Heartbeats,
    process: String,
    writer_id: String,
    progress: Progress,
    env: Environment,
}

impl HeartbeatWriter {
    async fn write(&self) -> Result<()> {
        self.folder.write(&self.heartbeat()).await
    }

    fn heartbeat(&self) -> Heartbeat {
        self.progress.heartbeat(&self.process, &self.writer_id, self.env.now())
    }

    async fn renew_until(self, stop: CancellationToken) {
        // When the stored heartbeat has to be renewed, even if the process is still at rest.
        let mut due = Instant::now();
        while stop.run_until_cancelled(sleep(Heartbeat::RENEW_INTERVAL)).await.is_some() {
            let (heartbeat, now) = (self.heartbeat(), Instant::now());
            if heartbeat.is_at_rest && now < due {
                continue;
            }
            // If the lake cannot be written, the run finds that out too, and reports it.
            let is_written = self.folder.write(&heartbeat).await.is_ok();
            due = if is_written { now + heartbeat.renew_interval() } else { now };
        }
    }

    async fn keep_sampling(self) {
        loop {
            self.progress.sample(self.env.now());
            sleep(SAMPLE_INTERVAL).await;
        }
    }
}

pub struct HeartbeatTask {
    heartbeat_writer: HeartbeatWriter,
    stop: CancellationToken,
    renewal_task: AbortOnDropHandle<()>,
    _sampling: AbortOnDropHandle<()>,
}

impl HeartbeatTask {
    /// Writes the first heartbeat, and deletes those of dead processes.
    pub async fn start(writer: &Writer, process: &str, progress: &Progress, env: &Environment) -> Result<Self> {
        let heartbeat_writer = HeartbeatWriter {
            folder: writer.journal.heartbeats(),
            process: process.to_owned(),
            writer_id: writer.newest.writer.clone(),
            progress: progress.clone(),
            env: env.clone(),
        };
        let mut dead = heartbeat_writer.folder.list().await?;
        dead.retain(|heartbeat| !heartbeat.is_alive(&writer.newest, env.now()));
        heartbeat_writer.write().await?;
        for heartbeat in dead {
            heartbeat_writer.folder.delete(&heartbeat.process).await?;
        }
        let stop = CancellationToken::new();
        let _sampling = AbortOnDropHandle::new(tokio::spawn(heartbeat_writer.clone().keep_sampling()));
        let renewal_task = AbortOnDropHandle::new(tokio::spawn(heartbeat_writer.clone().renew_until(stop.clone())));
        Ok(Self { heartbeat_writer, stop, renewal_task, _sampling })
    }

    /// Stops the renewals, and deletes the heartbeat. After a `failure`, it instead writes a last heartbeat with the
    /// error, which stays until the next start. If the lake cannot be written, the heartbeat expires by itself.
    pub async fn stop(self, failure: Option<&Error>) {
        self.stop.cancel();
        let last_write = async {
            let _ = self.renewal_task.await;
            match failure.filter(|error| error.kind() != Kind::Fenced) {
                Some(error) => {
                    self.heartbeat_writer.progress.record_error(Activity::Failed, error);
                    self.heartbeat_writer.write().await
                }
                None => self.heartbeat_writer.folder.delete(&self.heartbeat_writer.process).await,
            }
        };
        let _ = timeout(STOP_TIMEOUT, last_write).await;
    }
}
