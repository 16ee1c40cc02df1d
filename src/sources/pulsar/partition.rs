//! The subscription to one partition.
//!
//! The subscription's position is normally at or before the last entry that has been read. It can be past that entry if
//! the subscription was removed, if messages were skipped or have expired, or if the lake was restored from a backup.
//! The partition is then read through a second, non-durable subscription, and must still hold that entry.
//!
//! The broker also moves the position by itself, over transaction markers and to the start of a new ledger. It does so
//! only from an acknowledged entry. So inlet acknowledges the last entry that it has read only if the partition ends
//! there. While inlet is behind, any position past that entry therefore shows that the broker has skipped messages.

use std::sync::Arc;

use pulsar::message::proto::command_ack::AckType;
use pulsar::message::proto::command_subscribe::{InitialPosition, SubType};
use pulsar::message::proto::{
    CommandAck, CommandCloseConsumer, CommandFlow, CommandGetLastMessageId, CommandSubscribe, CommandUnsubscribe,
};

use super::chunks::Chunks;
use super::cluster::{Cluster, partition_url};
use super::connection::{Connection, command};
use super::cursor::{Cursor, EntryId};
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::events::InternalEvent;
use crate::sources::queue::{QueueConfig, ReadTime, StartupMode};

/// The approximate number of bytes of one partition that may be in flight.
const WINDOW_BYTES: usize = 1 << 21;
const MAX_PERMITS: usize = 2000;
/// The id of a partition's durable consumer is the partition's index. Each further consumer adds this to the last id.
pub const CONSUMER_ID_STEP: u64 = 1 << 32;

/// A broker's answer about one consumer.
#[derive(Clone, Copy)]
pub struct Positions {
    consumer_id: u64,
    /// The partition's last entry, or [`EntryId::BEGINNING`] if it is empty.
    end: EntryId,
    /// The position of the consumer's subscription.
    subscription: EntryId,
}

pub struct Partition {
    pub topic: String,
    pub number: i32,
    pub chunks: Chunks,
    pub connection: Arc<Connection>,
    last_read: EntryId,
    /// When the last entry that this run has received was published.
    last_publish_time: Option<Millis>,
    read_time: ReadTime<EntryId>,
    /// The partition's last entry when it was discovered.
    first_end: EntryId,
    /// The newest answer about the consumer that reads.
    positions: Positions,
    /// The last entry that inlet has acknowledged to the consumer that reads.
    acknowledged: EntryId,
    /// The entry at which a new reader has asked to start, until its first entry shows whether the broker still has it.
    expected_first: Option<EntryId>,
    /// Whether the broker may have moved the subscription to a later ledger only because all entries had been read.
    may_have_rolled_over: bool,
    /// The command that has created the durable consumer.
    durable: CommandSubscribe,
    /// The consumer that reads, which is nearly always the durable one.
    reader_id: u64,
    permits: usize,
}

impl Partition {
    pub async fn subscribe(
        cluster: &mut Cluster,
        (topic, number): (&str, i32),
        index: usize,
        subscription: &str,
        saved: Option<&Cursor>,
        startup: &StartupMode,
        config: &QueueConfig,
    ) -> Result<Self> {
        let (address, consumer_id) = (partition_url(topic, number), index as u64);
        let connection = cluster.connect_to_owner(&address).await?;
        // If the subscription has to be recreated, it starts at the end, so that it is not mistaken for the original.
        let position = if saved.is_some() || matches!(startup, StartupMode::Latest) {
            InitialPosition::Latest
        } else {
            InitialPosition::Earliest
        };
        let durable = CommandSubscribe {
            topic: address,
            subscription: subscription.into(),
            sub_type: SubType::Exclusive.into(),
            consumer_id,
            consumer_name: Some("inlet".into()),
            initial_position: Some(position.into()),
            force_topic_creation: Some(false),
            ..Default::default()
        };
        create_consumer(&connection, durable.clone()).await?;
        let positions = fetch_positions(&connection, consumer_id).await?;
        let mut partition = Self {
            topic: topic.to_owned(),
            number,
            chunks: Chunks::new(topic, number, saved.map_or(&[][..], |saved| saved.incomplete.as_slice())),
            connection,
            last_read: saved.map_or(positions.subscription, |saved| saved.last_read),
            last_publish_time: None,
            read_time: ReadTime::default(),
            first_end: positions.end,
            positions,
            acknowledged: positions.subscription,
            expected_first: None,
            may_have_rolled_over: positions.subscription.entry < 0
                && saved.is_some_and(|saved| !saved.is_behind && saved.incomplete.is_empty()),
            durable,
            reader_id: consumer_id,
            permits: 0,
        };
        partition.start_reading(config).await?;
        Ok(partition)
    }

    async fn start_reading(&mut self, config: &QueueConfig) -> Result<()> {
        let (Positions { end, subscription, .. }, last_read) = (self.positions, self.last_read);
        // The broker does not delete unacknowledged messages, so an end before the cursor means that the topic was
        // recreated. This conclusion holds only if the cursor is past the subscription. The end does not count
        // transaction markers, and so can lie before the subscription in an intact topic.
        if last_read.entry >= 0 && subscription < last_read && end < last_read {
            let cause = format!("it ends before {last_read}, so the topic may have been recreated");
            config.handle_lost_position(&self.topic, self.number, &cause)?;
            self.last_read = EntryId::BEGINNING;
            self.chunks.clear();
        }
        let start = match self.chunks.first_needed() {
            Some(first_chunk) => Some(first_chunk).filter(|first_chunk| subscription >= *first_chunk),
            None => Some(self.last_read).filter(|last_read| subscription > *last_read),
        };
        match start {
            Some(start) => self.open_reader(start, config).await,
            None => self.grant_first_permits(),
        }
    }

    /// Goes on reading through a new, non-durable subscription. The broker starts at `start`, and not after it.
    async fn open_reader(&mut self, start: EntryId, config: &QueueConfig) -> Result<()> {
        let Positions { end, subscription: position, .. } = self.positions;
        let consumer_id = self.reader_id;
        if consumer_id != self.durable.consumer_id {
            let close =
                |request_id| command!(CloseConsumer, close_consumer: CommandCloseConsumer { consumer_id, request_id });
            self.connection.request(close).await?;
        }
        self.reader_id += CONSUMER_ID_STEP;
        let reader = CommandSubscribe {
            subscription: format!("{}-reader-{}", self.durable.subscription, self.reader_id / CONSUMER_ID_STEP),
            consumer_id: self.reader_id,
            durable: Some(false),
            start_message_id: Some(start.into()),
            ..self.durable.clone()
        };
        create_consumer(&self.connection, reader).await?;
        self.positions = Positions { consumer_id: self.reader_id, end, subscription: EntryId::BEGINNING };
        self.acknowledged = EntryId::BEGINNING;
        self.expected_first = Some(start).filter(|start| *start != EntryId::BEGINNING);
        // An empty partition delivers no first entry.
        if end == EntryId::BEGINNING {
            self.check_first_entry(position, config)?;
            self.last_read = self.last_read.max(position);
            self.acknowledged = self.last_read;
        }
        self.grant_first_permits()
    }

    /// Reports a lost position if this is a reader's first entry, and is not the one that it has asked for.
    fn check_first_entry(&mut self, first: EntryId, config: &QueueConfig) -> Result<()> {
        let may_have_rolled_over = std::mem::take(&mut self.may_have_rolled_over);
        let is_missing = |start: &EntryId| first > EntryId { entry: start.entry.max(0), ..*start };
        let Some(start) = self.expected_first.take().filter(is_missing) else { return Ok(()) };
        if may_have_rolled_over {
            tracing::warn!(
                "the subscription to {} has moved on from {start} to a new ledger, as it does after a ledger's last \
                 message; if it was removed or has expired instead, messages may be missing",
                self.durable.topic
            );
            return Ok(());
        }
        let cause = format!(
            "its subscription has moved past {start}, as it does when messages expire, and the broker no longer has \
             that message"
        );
        config.handle_lost_position(&self.topic, self.number, &cause)?;
        self.chunks.clear();
        Ok(())
    }

    pub fn is_read_by(&self, consumer_id: u64) -> bool {
        consumer_id == self.reader_id
    }

    /// Whether the last entry that has been read is not acknowledged. The broker then has no reason to move past it.
    fn is_holding_back(&self) -> bool {
        self.expected_first.is_none() && self.last_read.entry >= 0 && self.acknowledged < self.last_read
    }

    /// Whether the broker may have skipped entries before this one. Only a fresh answer from the broker can tell, because
    /// the ids also jump at transaction markers and new ledgers.
    pub fn may_have_gap_before(&self, id: EntryId) -> bool {
        id.previous() > self.last_read && self.is_holding_back()
    }

    /// Reads again from the last entry if the broker has moved the subscription past it. Call this only when no entries
    /// that directly follow that entry are waiting.
    pub async fn recover_skipped_entries(&mut self, config: &QueueConfig) -> Result<()> {
        if self.positions.subscription <= self.last_read || !self.is_holding_back() {
            return Ok(());
        }
        let (topic, entry) = (self.topic.clone(), self.last_read.to_string());
        InternalEvent::SubscriptionMoved { topic, partition: self.number, entry }.emit();
        self.refresh_positions().await?;
        self.open_reader(self.last_read, config).await
    }

    /// Takes note of an entry that has arrived, and returns whether it is new.
    pub fn note_entry(&mut self, id: EntryId, publish_time: Millis, config: &QueueConfig) -> Result<bool> {
        self.check_first_entry(id, config)?;
        self.last_publish_time = Some(publish_time);
        let is_new = id > self.last_read;
        self.last_read = self.last_read.max(id);
        Ok(is_new)
    }

    pub fn has_caught_up(&self) -> bool {
        self.last_read >= self.first_end
    }

    pub fn cursor(&self) -> Cursor {
        let is_behind = self.is_holding_back() && self.positions.end > self.last_read;
        Cursor { last_read: self.last_read, is_behind, incomplete: self.chunks.incomplete() }
    }

    /// Asks the broker for the positions, without borrowing the partition. If the request fails, this gives `None`, so
    /// the reported lag grows. The connection reports the error itself.
    pub fn probe(&self) -> impl Future<Output = Option<Positions>> + use<> {
        let (connection, consumer_id) = (self.connection.clone(), self.reader_id);
        async move { fetch_positions(&connection, consumer_id).await.ok() }
    }

    pub fn note_probe(&mut self, probed: Positions, asked_at: Millis) {
        self.read_time.note_end(probed.end, asked_at);
        // The answer may be older than the last one that `refresh_positions` has got.
        if probed.consumer_id == self.positions.consumer_id {
            self.positions.end = self.positions.end.max(probed.end);
            self.positions.subscription = self.positions.subscription.max(probed.subscription);
        }
    }

    pub async fn refresh_positions(&mut self) -> Result<()> {
        self.positions = fetch_positions(&self.connection, self.reader_id).await?;
        Ok(())
    }

    /// Returns the time up to which the partition has been read, if that is known.
    pub fn read_up_to(&mut self) -> Option<Millis> {
        let time = self.read_time.advance(&self.last_read, self.last_publish_time)?;
        self.chunks.skip_overdue(time);
        Some(time)
    }

    /// Messages are assumed to be large until the first one arrives.
    fn grant_first_permits(&mut self) -> Result<()> {
        self.permits = 0;
        self.use_permits(0, WINDOW_BYTES / 16)
    }

    /// Counts arrived messages against the flow-control permits, and grants the broker more once half are used.
    pub fn use_permits(&mut self, messages: usize, bytes_each: usize) -> Result<()> {
        let (window, overdrawn) =
            ((WINDOW_BYTES / bytes_each.max(1)).clamp(2, MAX_PERMITS), messages.saturating_sub(self.permits));
        self.permits = self.permits.saturating_sub(messages);
        if self.permits > window / 2 {
            return Ok(());
        }
        let message_permits = (window - std::mem::replace(&mut self.permits, window) + overdrawn) as u32;
        self.connection.send(command!(Flow, flow: CommandFlow { consumer_id: self.reader_id, message_permits }))
    }

    /// Acknowledges what has been read, and is now in a checkpoint. With `wait`, returns once the broker has handled that.
    pub async fn acknowledge(&mut self, wait: bool) -> Result<()> {
        if !self.is_holding_back() {
            return Ok(());
        }
        if self.chunks.first_needed().is_none() && self.positions.end <= self.last_read {
            self.refresh_positions().await?;
        }
        let is_at_end = self.positions.end != EntryId::BEGINNING && self.positions.end <= self.last_read;
        let first_kept = self.chunks.first_needed().or((!is_at_end).then_some(self.last_read));
        let up_to = first_kept.map_or(self.last_read, EntryId::previous);
        if up_to.entry >= 0 && up_to > self.acknowledged {
            let reader_id = Some(self.reader_id).filter(|id| *id != self.durable.consumer_id);
            for consumer_id in [self.durable.consumer_id].into_iter().chain(reader_id) {
                let (ack_type, message_id) = (AckType::Cumulative.into(), vec![up_to.into()]);
                let ack = CommandAck { consumer_id, ack_type, message_id, ..Default::default() };
                self.connection.send(command!(Ack, ack: ack))?;
            }
            self.acknowledged = up_to;
        }
        // A broker handles a connection's commands in order, so a response shows that it has handled the
        // acknowledgement.
        if wait { self.refresh_positions().await } else { Ok(()) }
    }
}

async fn create_consumer(connection: &Connection, subscribe: CommandSubscribe) -> Result<()> {
    let ask = move |request_id| command!(Subscribe, subscribe: CommandSubscribe { request_id, ..subscribe });
    connection.request(ask).await.map(drop)
}

/// Removes a subscription. Only its own consumer may do that, so this subscribes first.
pub async fn unsubscribe(cluster: &mut Cluster, topic: String, subscription: &str) -> Result<()> {
    let connection = cluster.connect_to_owner(&topic).await?;
    let (subscription, sub_type, force_topic_creation) = (subscription.into(), SubType::Exclusive.into(), Some(false));
    let subscribe = CommandSubscribe { topic, subscription, sub_type, force_topic_creation, ..Default::default() };
    create_consumer(&connection, subscribe).await?;
    let unsubscribe =
        |request_id| command!(Unsubscribe, unsubscribe: CommandUnsubscribe { request_id, ..Default::default() });
    connection.request(unsubscribe).await.map(drop)
}

async fn fetch_positions(connection: &Connection, consumer_id: u64) -> Result<Positions> {
    let ask = |request_id| command!(GetLastMessageId, get_last_message_id: CommandGetLastMessageId { consumer_id, request_id });
    let answer = connection.request(ask).await?.get_last_message_id_response.unwrap_or_default();
    let too_old =
        || Error::setup("the broker does not report a subscription's position").help("use Pulsar 2.8 or newer");
    let subscription = answer.consumer_mark_delete_position.as_ref().ok_or_else(too_old)?.into();
    let end = Some(EntryId::from(&answer.last_message_id)).filter(|end| end.entry >= 0);
    Ok(Positions { consumer_id, end: end.unwrap_or(EntryId::BEGINNING), subscription })
}
