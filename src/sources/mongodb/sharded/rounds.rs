//! Reads the change stream of a sharded cluster in rounds, each of which brings the lake to one snapshot.
//!
//! A snapshot includes the transactions whose commit was decided before its time, but the shards may log them later. So
//! a round waits until those commits have finished, and reads the stream up to that later time. The next round then
//! reads the stream again from just after the snapshot's time.

use std::time::Duration;

use bson::{Bson, RawDocument, RawDocumentBuf, rawdoc};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use super::commits;
use crate::error::Result;
use crate::sources::documents::invalid_bson_error;
use crate::sources::mongodb::connection::{Connection, documents};
use crate::sources::mongodb::stream::{self, MAX_BUFFERED_BYTES, ResumePoint, Segment, StreamError};
use crate::sources::mongodb::time::ClusterTime;

/// The minimum duration of a round. Every round costs each shard a few commands, even if the cluster is idle.
const MIN_ROUND_DURATION: Duration = Duration::from_millis(500);

pub async fn read(
    connection: &Connection,
    mut from: ResumePoint,
    full_document: &Bson,
    sender: &mpsc::Sender<Result<Segment, StreamError>>,
) -> Result<(), StreamError> {
    let sees_commits = commits::are_visible(connection).await?;
    loop {
        let (began, snapshot) = (Instant::now(), connection.cluster_time().await?);
        match sees_commits {
            true => commits::wait_until_ended(connection).await?,
            false => sleep(commits::ASSUMED_COMMIT_TIME).await,
        }
        let mut round = Round::new(snapshot, connection.cluster_time().await?);
        // The stream shows that it has all events up to a time only once every oplog has passed that time.
        // Opening the stream therefore advances every oplog to `oplogs_target`, the cluster time after this call.
        let oplogs_target = connection.advance_oplogs_to(round.fully_logged_at).await?;
        // Dropping the database ends the stream. A new stream then resumes after that event.
        while from.time <= round.fully_logged_at {
            let watching =
                stream::watch(connection, from.start_options()?, full_document.clone(), Some(oplogs_target)).await;
            let mut batches = watching.map_err(|error| StreamError::from_driver(connection, error))?;
            while from.time <= round.fully_logged_at
                && let Some(batch) = stream::next_batch(connection, &mut batches).await?
            {
                documents(&batch)?.try_for_each(|event| round.add(event?))?;
                from = stream::end_token(&batch)?.map(ResumePoint::after).transpose()?.unwrap_or(from);
                if round.bytes > MAX_BUFFERED_BYTES
                    && sender.send(Ok(round.take_partial_segment(from.clone()))).await.is_err()
                {
                    return Ok(());
                }
            }
        }
        let last = round.finish();
        from = last.end.clone();
        if sender.send(Ok(last)).await.is_err() {
            return Ok(());
        }
        sleep_until(began + MIN_ROUND_DURATION).await;
    }
}

struct Round {
    snapshot_time: ClusterTime,
    /// Every shard has logged the transactions of the snapshot by this time.
    fully_logged_at: ClusterTime,
    /// The events up to the snapshot that have not been sent yet, and their size.
    events: Vec<RawDocumentBuf>,
    bytes: usize,
    /// The collection and the key of each event in a transaction that was logged after `snapshot_time`, but by
    /// `fully_logged_at`. The snapshot may include these transactions. inlet reads changed documents from the snapshot,
    /// and must read these as well, or the lake could get only a part of a transaction.
    late_events: Vec<RawDocumentBuf>,
}

impl Round {
    fn new(snapshot_time: ClusterTime, fully_logged_at: ClusterTime) -> Self {
        Self { snapshot_time, fully_logged_at, events: Vec::new(), bytes: 0, late_events: Vec::new() }
    }

    fn add(&mut self, event: &RawDocument) -> Result<()> {
        let time = ClusterTime::from(event.get_timestamp("clusterTime").map_err(invalid_bson_error)?);
        if time <= self.snapshot_time {
            self.bytes += event.as_bytes().len();
            self.events.push(event.to_owned());
        } else if time <= self.fully_logged_at
            && stream::is_in_transaction(event)
            && let (Ok(namespace), Ok(key)) = (event.get_document("ns"), event.get_document("documentKey"))
        {
            self.late_events.push(rawdoc! {"ns": namespace.to_owned(), "documentKey": key.to_owned()});
        }
        Ok(())
    }

    /// Returns the events so far as a partial segment. No checkpoint may be taken after such a segment.
    fn take_partial_segment(&mut self, end: ResumePoint) -> Segment {
        self.bytes = 0;
        Segment {
            events: std::mem::take(&mut self.events),
            late_events: Vec::new(),
            snapshot_time: Some(self.snapshot_time),
            end,
            complete_up_to: ClusterTime::default(),
            ends_in_transaction: true,
        }
    }

    fn finish(self) -> Segment {
        Segment {
            events: self.events,
            late_events: self.late_events,
            snapshot_time: Some(self.snapshot_time),
            end: ResumePoint::at(self.snapshot_time.next()),
            complete_up_to: self.snapshot_time,
            ends_in_transaction: false,
        }
    }
}
