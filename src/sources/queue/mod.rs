//! The code that the Kafka and Pulsar sources share: the choice of topics and start positions, and the loop that reads
//! messages and takes part in checkpoints.

mod config;
mod read_time;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use async_trait::async_trait;
pub use config::{QUEUE_KEYS, QueueConfig, StartupMode};
pub use read_time::{END_PROBE_INTERVAL, ReadTime, earliest_read_time};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::formats::{Decoder, Replay, SavedDecoder};
use crate::changelog::{Position, SavedState, SourceState};
use crate::connector::{BarrierRequest, Link, MergedState};
use crate::environment::Millis;
use crate::error::Result;

/// More partitions than this would crowd out the rest of `inlet status`.
const MAX_PARTITIONS_IN_STATUS: usize = 16;
const LAG_UPDATE_INTERVAL: Duration = Duration::from_millis(200);

/// How far each partition of each topic has been read.
pub type Cursors<C> = BTreeMap<String, BTreeMap<i32, C>>;

#[async_trait]
pub trait Queue: Send {
    type Cursor: Clone + Display + Serialize + DeserializeOwned + Send + Sync;

    /// Starts reading the partitions that are not being read yet. A partition without a saved cursor starts where
    /// `startup` says.
    async fn discover(&mut self, saved: &Cursors<Self::Cursor>, startup: &StartupMode) -> Result<()>;

    /// Decodes a batch of messages, or waits briefly if there are none. If it reads any, it must call `note_change` on
    /// the lag tracker.
    async fn read(&mut self, decoder: &mut Decoder, link: &Link) -> Result<()>;

    /// Delivers the messages that a pass of the replay needs, if the queue can read them again.
    async fn redeliver(&mut self, _replay: &mut Replay<'_>, _link: &Link) -> Result<()> {
        Ok(())
    }

    /// The table for the messages of a topic that name none.
    fn default_table(topic: &str) -> String {
        topic.to_owned()
    }

    /// Whether every partition has been read up to where it ended when it was discovered.
    fn has_caught_up(&mut self) -> Result<bool>;

    /// The time up to which every partition has been read, if that is known. It must not wait for the brokers.
    fn read_up_to(&mut self, now: Millis) -> Result<Option<Millis>>;

    /// Returns the topic, the partition number and the cursor of each partition that is being read.
    fn cursors(&mut self) -> Result<Vec<(String, i32, Self::Cursor)>>;

    /// Acknowledges all messages that have been read, which are now in a checkpoint. If `last` is true, waits until the
    /// brokers have received the acknowledgement.
    async fn acknowledge(&mut self, last: bool) -> Result<()>;
}

#[derive(Serialize, Deserialize)]
struct SavedQueue<C, D = SavedDecoder> {
    cursors: Cursors<C>,
    decoder: D,
}

pub async fn run_read_loop<Q: Queue>(mut queue: Q, config: &QueueConfig, mut link: Link) -> Result<()> {
    let saved = link.context.resume_state.as_ref().map(|state| state.details.read()).transpose()?;
    // The startup mode applies only to a new pipeline. Partitions that appear later are read from their beginning.
    let (mut cursors, decoder, startup) = match saved {
        Some(SavedQueue { cursors, decoder }) => (cursors, decoder, &StartupMode::Earliest),
        None => (Cursors::new(), SavedDecoder::default(), &config.startup),
    };
    let mut decoder = Decoder::new(config.format.clone(), decoder, &link.context.pipeline);
    decoder.send_resumed_tables(&link.output).await?;
    let began = link.context.env.now();
    queue.discover(&cursors, startup).await?;
    if let Some(mut replay) = Replay::start(&mut decoder, &link)? {
        while replay.next_pass() {
            queue.redeliver(&mut replay, &link).await?;
        }
        Box::pin(replay.finish(Q::default_table)).await?;
    }
    let (mut discovered, mut lag_updated) = (Instant::now(), Instant::now());
    // A checkpoint is taken before the first read, to store where the reading starts.
    let mut request = Some(BarrierRequest::Checkpoint);
    loop {
        let has_caught_up = link.context.once && queue.has_caught_up()?;
        if has_caught_up {
            link.context.metrics.lag.advance_read_up_to(began);
        } else if lag_updated.elapsed() >= LAG_UPDATE_INTERVAL {
            lag_updated = Instant::now();
            if let Some(time) = queue.read_up_to(link.context.env.now())? {
                link.context.metrics.lag.set_read_up_to(time);
            }
        }
        let last = has_caught_up || request == Some(BarrierRequest::Stop);
        if last || request.is_some() {
            for (topic, partition, cursor) in queue.cursors()? {
                cursors.entry(topic).or_default().insert(partition, cursor);
            }
            let saved = SavedQueue { cursors: cursors.clone(), decoder: decoder.flush_and_save(&link.output).await? };
            let details = SavedState::from_value(&saved)?;
            link.output.send_barrier(SourceState { position: position(&cursors), details }, last).await?;
            if link.acknowledged.changed().await.is_err() {
                return Ok(());
            }
            queue.acknowledge(last).await?;
            if last {
                return Ok(());
            }
        }
        if !link.context.once && discovered.elapsed() >= config.discovery_interval {
            queue.discover(&cursors, &StartupMode::Earliest).await?;
            discovered = Instant::now();
        }
        queue.read(&mut decoder, &link).await?;
        // `read` may never have to wait, and the task can be cancelled only while it waits.
        tokio::task::yield_now().await;
        request = link.requests.try_next();
    }
}

pub fn saved_cursors<C: DeserializeOwned>(state: Option<&SourceState>) -> Result<Cursors<C>> {
    state.map_or(Ok(Cursors::new()), |state| Ok(state.details.read::<SavedQueue<C, IgnoredAny>>()?.cursors))
}

/// Merges the progress that a group member has made from `base` to `own` into the group's `newest` state. Returns
/// `None` if another member has moved one of the same cursors since `base`.
pub fn merge_progress<C: PartialEq + Display + Serialize + DeserializeOwned>(
    base: Option<&SourceState>,
    own: &SourceState,
    newest: Option<&SourceState>,
) -> Result<Option<MergedState>> {
    let (started, mut cursors) = (saved_cursors::<C>(base)?, saved_cursors::<C>(newest)?);
    for (topic, partitions) in saved_cursors::<C>(Some(own))? {
        for (number, cursor) in partitions {
            let start = started.get(&topic).and_then(|of_topic| of_topic.get(&number));
            if start != Some(&cursor)
                && cursors.entry(topic.clone()).or_default().insert(number, cursor).as_ref() != start
            {
                return Ok(None);
            }
        }
    }
    // The decoder's state holds what this member has learned about the tables, such as their columns.
    let decoder_of = |state: &SourceState| state.details.read::<SavedQueue<C, SavedState>>().map(|saved| saved.decoder);
    let decoder = decoder_of(own)?;
    let has_new_table_info = base.map(decoder_of).transpose()?.as_ref() != Some(&decoder);
    let state = SourceState {
        position: position(&cursors),
        details: SavedState::from_value(&SavedQueue { cursors, decoder })?,
    };
    Ok(Some(MergedState { state, has_new_table_info }))
}

fn position<C: Display>(cursors: &Cursors<C>) -> Position {
    let all = cursors
        .iter()
        .flat_map(|(topic, partitions)| partitions.iter().map(move |(number, at)| format!("{topic}/{number} at {at}")));
    let mut parts = Vec::from_iter(all);
    if parts.len() > MAX_PARTITIONS_IN_STATUS {
        let hidden = parts.split_off(MAX_PARTITIONS_IN_STATUS).len();
        parts.push(format!("and {hidden} more partitions"));
    }
    Position(if parts.is_empty() { "no topics".into() } else { parts.join(", ") })
}

#[cfg(any(test, fuzzing))]
pub fn restore<C: DeserializeOwned>(state: &SourceState) -> Option<()> {
    state.details.read::<SavedQueue<C>>().ok().map(drop)
}

/// Parses the source's state in a checkpoint record from `tests/stored`, and returns its position.
#[cfg(test)]
pub fn restore_stored<C: Display + Serialize + DeserializeOwned>(record: &str) -> String {
    let details = &crate::stored_record(record)["source"]["details"];
    let saved: SavedQueue<C> = SavedState::from_value(details).unwrap().read().unwrap();
    assert_eq!(serde_json::to_value(&saved).unwrap(), *details);
    position(&saved.cursors).0
}
