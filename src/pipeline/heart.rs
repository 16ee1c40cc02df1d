//! Samples a running process, and keeps its pulse in the lake.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::journal::{Journal, Pulse, Writer};
use super::vitals::SAMPLE_EVERY;
use super::{Activity, Progress};
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};

const BEAT_EVERY: Duration = Duration::from_secs(4);
const FAREWELL_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
struct Beat {
    journal: Journal,
    process: String,
    writer: String,
    progress: Progress,
    env: Environment,
}

impl Beat {
    async fn write(&self) -> Result<()> {
        self.journal.write_pulse(&self.progress.pulse(&self.process, &self.writer, self.env.now())).await
    }
}

pub struct Heart {
    beat: Beat,
    stop: CancellationToken,
    beating: AbortOnDropHandle<()>,
    _sampling: AbortOnDropHandle<()>,
}

impl Heart {
    pub async fn start(writer: &Writer, process: &str, progress: &Progress, env: &Environment) -> Result<Self> {
        let (journal, newest) = (writer.journal.clone(), &writer.newest);
        let dead: Vec<Pulse> =
            journal.pulses().await?.into_iter().filter(|it| !it.is_alive(newest, env.now())).collect();
        let (process, progress, env) = (process.to_owned(), progress.clone(), env.clone());
        let beat = Beat { journal, process, writer: newest.writer.clone(), progress, env };
        beat.write().await?;
        for pulse in dead {
            beat.journal.delete_pulse(&pulse.process).await?;
        }
        let (stop, Beat { progress, env, .. }) = (CancellationToken::new(), beat.clone());
        let sampling = tokio::spawn(async move {
            loop {
                progress.sample(env.now());
                sleep(SAMPLE_EVERY).await;
            }
        });
        let (stopped, own) = (stop.clone(), beat.clone());
        let beating = tokio::spawn(async move {
            while stopped.run_until_cancelled(sleep(BEAT_EVERY)).await.is_some() {
                // Trouble with the lake is the run's to report.
                let _ = own.write().await;
            }
        });
        Ok(Self { beat, stop, beating: AbortOnDropHandle::new(beating), _sampling: AbortOnDropHandle::new(sampling) })
    }

    /// A failure stays in the lake until the next start. If nothing can be written, the pulse lapses by itself.
    pub async fn stop(self, failure: Option<&Error>) {
        self.stop.cancel();
        let farewell = async {
            let _ = self.beating.await;
            match failure.filter(|error| error.kind() != Kind::Fenced) {
                Some(error) => {
                    self.beat.progress.note_trouble(Activity::Failed, error);
                    self.beat.write().await
                }
                None => self.beat.journal.delete_pulse(&self.beat.process).await,
            }
        };
        let _ = timeout(FAREWELL_PATIENCE, farewell).await;
    }
}
