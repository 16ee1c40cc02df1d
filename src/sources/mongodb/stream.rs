//! Reads the change stream in a background task, and splits it into *segments*: sequences of events that are applied
//! together, and that end between transactions where possible.

use std::time::Duration;

use bson::{Bson, Document, RawDocument, RawDocumentBuf, doc};
use futures::TryStreamExt;
use mongodb::error::Error as DriverError;
use mongodb::options::CursorType;
use mongodb::raw_batch_cursor::{RawBatch, RawBatchCursor};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Connection, documents, from_base64, server_error_code, to_base64};
use super::event_count::EventCount;
use super::projection::omit_document;
use super::sharded::rounds;
use super::time::ClusterTime;
use crate::error::{Error, Result};
use crate::sources::documents::invalid_bson_error;
use crate::units::MIB;

const EVENTS_PER_BATCH: u32 = 8192;
/// How long the server waits for more events. It can therefore take this long to learn that a transaction has ended.
const MAX_AWAIT_TIME: Duration = Duration::from_millis(100);
/// If a response takes longer than this, the connection is considered dead.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(300);
pub const MAX_BUFFERED_BYTES: usize = 8 * MIB;
/// The error codes for when the oplog no longer has the position, or never had it, or the next event is too large to be
/// sent.
const POSITION_LOST_CODES: [i32; 4] = [136, 280, 286, 10334];

/// The position at which a change stream resumes.
#[derive(Clone, Serialize, Deserialize)]
pub struct ResumePoint {
    pub time: ClusterTime,
    /// The resume token's BSON in base64. `None` until the server has sent one.
    token: Option<String>,
    /// The number of events at `time` that have already been applied. It replaces the token if `_id` is hidden, because
    /// a token contains the `_id` of its event.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub applied_events: Option<usize>,
    /// The time of the last event, which is used to detect a restored server. The token is not enough for that: on an
    /// idle stream it holds only a time, which a restored server would accept.
    #[serde(rename = "landmark")]
    pub last_event_time: Option<ClusterTime>,
}

impl ResumePoint {
    pub fn at(time: ClusterTime) -> Self {
        Self { time, token: None, applied_events: None, last_event_time: None }
    }

    /// Whether all events up to and including `time` are before this point. If the point is only a time, with no token
    /// or event count, the events at that time are still to come.
    pub fn has_reached(&self, time: ClusterTime) -> bool {
        if self.token.is_some() || self.applied_events.is_some() { self.time >= time } else { self.time > time }
    }

    /// The same point, described without the token.
    pub fn without_token(&self, count: &EventCount) -> Self {
        let applied_events = self.token.as_ref().map(|_| count.applied_at(self.time)).or(self.applied_events);
        Self { token: None, applied_events, ..*self }
    }

    pub fn start_options(&self) -> Result<Document> {
        Ok(match &self.token {
            Some(token) => doc! {"startAfter": from_base64(token)?},
            None => doc! {"startAtOperationTime": self.time},
        })
    }

    pub fn after(token: &RawDocument) -> Result<Self> {
        let time = ClusterTime::from_resume_token(token)
            .ok_or_else(|| Error::internal("a resume token has an unknown form"))?;
        Ok(Self { time, token: Some(to_base64(token)), applied_events: None, last_event_time: None })
    }
}

/// A sequence of events that are applied together.
pub struct Segment {
    pub events: Vec<RawDocumentBuf>,
    /// On a sharded cluster: the namespaces and keys of events after `snapshot_time` whose transactions the snapshot at
    /// that time may already include.
    pub late_events: Vec<RawDocumentBuf>,
    /// The time at which documents are looked up, if it is not that of the last event.
    pub snapshot_time: Option<ClusterTime>,
    pub end: ResumePoint,
    /// All events up to this time are in the segment, or came before it.
    pub complete_up_to: ClusterTime,
    /// Whether the segment ends inside a transaction. That happens only if the transaction is too large to buffer.
    pub ends_in_transaction: bool,
}

pub enum StreamError {
    /// The stream cannot resume from its position. The string is the server's reason.
    PositionLost(String),
    Other(Error),
}

impl StreamError {
    pub fn from_driver(connection: &Connection, error: DriverError) -> Self {
        match server_error_code(&error) {
            Some(code) if POSITION_LOST_CODES.contains(&code) => {
                // Cut off the rest of the server's message. It quotes the resume token, which can contain a masked
                // `_id`.
                let reason = connection.convert_error(error).to_string();
                Self::PositionLost(reason.split('{').next().unwrap_or_default().trim_end().to_owned())
            }
            _ => Self::Other(connection.convert_error(error)),
        }
    }
}

impl From<Error> for StreamError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

pub struct Stream {
    pub segments: mpsc::Receiver<Result<Segment, StreamError>>,
    /// The projection expression for the `fullDocument` field of events.
    pub full_document: Bson,
    _reader: AbortOnDropHandle<()>,
}

impl Stream {
    pub fn open(connection: &Connection, from: ResumePoint, full_document: Bson) -> Self {
        let projection = full_document.clone();
        let ((sender, segments), connection) = (mpsc::channel(1), connection.clone());
        let reader = tokio::spawn(async move {
            let outcome = match connection.is_sharded {
                true => rounds::read(&connection, from, &projection, &sender).await,
                false => read_replica_set(&connection, from, &projection, &sender).await,
            };
            if let Err(fault) = outcome {
                // Sending fails only if the source has already stopped.
                let _ = sender.send(Err(fault)).await;
            }
        });
        Self { segments, full_document, _reader: AbortOnDropHandle::new(reader) }
    }
}

pub async fn check_access(connection: &Connection) -> Result<()> {
    watch(connection, Document::new(), omit_document(), None)
        .await
        .map(drop)
        .map_err(|error| connection.convert_error(error))
}

/// Whether the oplog covers this time, and has no event at it.
pub async fn lacks_event_at(connection: &Connection, time: ClusterTime) -> Result<bool> {
    let explain = |error| StreamError::from_driver(connection, error);
    let search = async {
        let mut batches =
            watch(connection, ResumePoint::at(time).start_options()?, omit_document(), None).await.map_err(explain)?;
        while let Some(batch) = batches.try_next().await.map_err(explain)? {
            if let Some(first) = documents(&batch)?.next() {
                return Ok(ResumePoint::after(token_of(first?)?)?.time != time);
            }
            if end_token(&batch)?.and_then(ClusterTime::from_resume_token).is_some_and(|end| end > time) {
                break;
            }
        }
        Ok(true)
    };
    match search.await {
        Ok(lacks) => Ok(lacks),
        Err(StreamError::PositionLost(_)) => Ok(false),
        Err(StreamError::Other(error)) => Err(error),
    }
}

/// Opens a change stream. `stage` says where to start. If `oplogs_at` is given, every oplog is first advanced to that
/// time.
pub async fn watch(
    connection: &Connection,
    mut stage: Document,
    full_document: Bson,
    oplogs_at: Option<ClusterTime>,
) -> Result<RawBatchCursor, DriverError> {
    stage.extend(doc! {"fullDocument": "whenAvailable", "showExpandedEvents": true});
    let database = connection.config.address.database.as_deref();
    if database.is_none() {
        stage.insert("allChangesForCluster", true);
    }
    // Without `updateDescription`, an event holds at most one document, and so stays within the BSON size limit. Only
    // `_id` is kept of `documentKey`, because the rest is the shard key, whose fields may be excluded.
    let fields = doc! {
        "operationType": 1, "clusterTime": 1, "ns": 1, "to": 1, "documentKey._id": 1, "fullDocument": full_document,
        "txnNumber": 1,
    };
    let mut command = doc! {"aggregate": 1, "pipeline": [{"$changeStream": stage}, {"$project": fields}], "cursor": {}};
    if let Some(time) = oplogs_at {
        command.insert("readConcern", doc! {"level": "majority", "afterClusterTime": time});
    }
    let database = connection.client.database(database.unwrap_or("admin"));
    database
        .run_cursor_command(command)
        .cursor_type(CursorType::TailableAwait)
        .max_time(MAX_AWAIT_TIME)
        .batch_size(EVENTS_PER_BATCH)
        .batch()
        .await
}

pub async fn next_batch(
    connection: &Connection,
    batches: &mut RawBatchCursor,
) -> Result<Option<RawBatch>, StreamError> {
    let silent = |_| Error::unreachable("the change stream has gone silent").help("check the network");
    let answer = tokio::time::timeout(RESPONSE_TIMEOUT, batches.try_next()).await.map_err(silent)?;
    answer.map_err(|error| StreamError::from_driver(connection, error))
}

/// Reads the stream of a replica set, in which the events of a transaction come together and have one time.
async fn read_replica_set(
    connection: &Connection,
    mut from: ResumePoint,
    full_document: &Bson,
    sender: &mpsc::Sender<Result<Segment, StreamError>>,
) -> Result<(), StreamError> {
    let explain = |error| StreamError::from_driver(connection, error);
    let mut held = Vec::new();
    // Dropping the database ends the stream. A new stream then resumes after that event.
    loop {
        let (mut batches, mut is_first) =
            (watch(connection, from.start_options()?, full_document.clone(), None).await.map_err(explain)?, true);
        while let Some(batch) = next_batch(connection, &mut batches).await? {
            let Some(segment) = take_segment(&batch, std::mem::take(&mut is_first), &mut held)? else { continue };
            from = segment.end.clone();
            if sender.send(Ok(segment)).await.is_err() {
                return Ok(());
            }
        }
        held.clear();
    }
}

fn token_of(event: &RawDocument) -> Result<&RawDocument> {
    event.get_document("_id").map_err(invalid_bson_error)
}

pub fn is_in_transaction(event: &RawDocument) -> bool {
    event.get("txnNumber").is_ok_and(|number| number.is_some())
}

pub fn end_token(batch: &RawBatch) -> Result<Option<&RawDocument>> {
    let cursor = batch.as_raw_document().get_document("cursor").map_err(invalid_bson_error)?;
    Ok(cursor.get_document("postBatchResumeToken").ok())
}

/// Turns a batch into a segment. No event is marked as the last of its transaction, so the events of the newest
/// transaction stay in `held` until a later event or an empty batch shows that it has ended.
fn take_segment(batch: &RawBatch, is_first: bool, held: &mut Vec<RawDocumentBuf>) -> Result<Option<Segment>> {
    let mut events = std::mem::take(held);
    let held_count = events.len();
    for event in documents(batch)? {
        events.push(event?.to_owned());
    }
    // An empty batch means that the stream has caught up, except for the first one, which the server may send before it
    // has scanned the oplog.
    let drained = events.len() == held_count && !is_first;
    let last = events.last().map(|event| token_of(event)).transpose()?;
    let Some(token) = end_token(batch)?.or(last) else { return Ok(None) };
    let mut end = ResumePoint::after(token)?;
    let may_be_unfinished = |event: &&RawDocumentBuf| {
        let is_latest = event.get_timestamp("clusterTime").is_ok_and(|time| end.time == time.into());
        !drained && is_latest && is_in_transaction(event)
    };
    let complete_count = events.len() - events.iter().rev().take_while(may_be_unfinished).count();
    let ends_in_transaction =
        events[complete_count..].iter().map(|event| event.as_bytes().len()).sum::<usize>() > MAX_BUFFERED_BYTES;
    if complete_count < events.len() && !ends_in_transaction {
        *held = events.split_off(complete_count);
        let Some(last) = events.last() else { return Ok(None) };
        end = ResumePoint::after(token_of(last)?)?;
    }
    let complete_up_to = if drained { end.time } else { end.time.previous() };
    Ok(Some(Segment { events, late_events: Vec::new(), snapshot_time: None, end, complete_up_to, ends_in_transaction }))
}
