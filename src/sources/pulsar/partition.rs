//! The subscription to one partition.
//!
//! The subscription's position is normally at or before the checkpoint. It can be past the checkpoint if the
//! subscription was removed, if messages were skipped or have expired, or if the lake was restored from a backup. The
//! partition is then read through a second, non-durable subscription, and must still hold the checkpoint's entry.

use std::fmt::{self, Display};
use std::sync::Arc;

use pulsar::message::proto::command_ack::AckType;
use pulsar::message::proto::command_subscribe::{InitialPosition, SubType};
use pulsar::message::proto::{
    CommandAck, CommandFlow, CommandGetLastMessageId, CommandSubscribe, CommandUnsubscribe, MessageIdData,
};
use serde::{Deserialize, Serialize};

use super::cluster::{Cluster, partition_url};
use super::connection::{Connection, command};
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::sources::queue::{QueueConfig, ReadTime, StartupMode};

/// The approximate number of bytes of one partition that may be in flight.
const WINDOW_BYTES: usize = 1 << 21;
const MAX_PERMITS: usize = 2000;

/// The id of an entry (a message or a batch) in a ledger (a segment of the partition's log). As a cursor, it is the
/// last entry that has been read. Entry -1 stands for the start of a ledger.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EntryId {
    pub ledger: i64,
    pub entry: i64,
}

impl EntryId {
    const BEGINNING: Self = Self { ledger: -1, entry: -1 };
}

impl From<&MessageIdData> for EntryId {
    fn from(id: &MessageIdData) -> Self {
        Self { ledger: id.ledger_id as i64, entry: id.entry_id as i64 }
    }
}

impl From<EntryId> for MessageIdData {
    fn from(id: EntryId) -> Self {
        Self { ledger_id: id.ledger as u64, entry_id: id.entry as u64, ..Self::default() }
    }
}

impl Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.ledger, self.entry)
    }
}

pub struct Partition {
    pub topic: String,
    pub number: i32,
    pub last_read: EntryId,
    /// When the last entry that this run has received was published.
    pub last_publish_time: Option<Millis>,
    pub read_time: ReadTime<EntryId>,
    /// The partition's last entry when it was discovered.
    end_entry: EntryId,
    /// Whether entries may be missing after the checkpoint. The first entry that arrives settles this.
    may_have_gap: bool,
    /// Whether the subscription was found at the start of a later ledger.
    has_ledger_rolled_over: bool,
    connection: Arc<Connection>,
    /// The consumer ids of the durable subscription and of the consumer that reads. They are nearly always the same.
    durable_consumer_id: u64,
    reader_consumer_id: u64,
    permits: usize,
}

impl Partition {
    /// Subscribes to a partition. Its consumers get the ids `2 * index` and `2 * index + 1`.
    pub async fn subscribe(
        cluster: &mut Cluster,
        (topic, number): (&str, i32),
        index: usize,
        subscription: &str,
        saved: Option<EntryId>,
        startup: &StartupMode,
        config: &QueueConfig,
    ) -> Result<Self> {
        let (address, durable_consumer_id) = (partition_url(topic, number), 2 * index as u64);
        let connection = cluster.connect_to_owner(&address).await?;
        // If the subscription has to be recreated, it starts at the end, so that it is not mistaken for the original.
        let position = if saved.is_some() || matches!(startup, StartupMode::Latest) {
            InitialPosition::Latest
        } else {
            InitialPosition::Earliest
        };
        let subscribe = CommandSubscribe {
            topic: address,
            subscription: subscription.into(),
            sub_type: SubType::Exclusive.into(),
            consumer_id: durable_consumer_id,
            consumer_name: Some("inlet".into()),
            initial_position: Some(position.into()),
            force_topic_creation: Some(false),
            ..Default::default()
        };
        let ask = |subscribe: CommandSubscribe| {
            connection
                .request(move |request_id| command!(Subscribe, subscribe: CommandSubscribe { request_id, ..subscribe }))
        };
        ask(subscribe.clone()).await?;
        let (end_entry, acknowledged) = fetch_last_and_acknowledged(&connection, durable_consumer_id).await?;
        let mut last_read = saved.unwrap_or(acknowledged);
        let has_ledger_rolled_over = acknowledged > last_read && acknowledged.entry < 0;
        if has_ledger_rolled_over && end_entry.entry < 0 {
            warn_of_ledger_rollover(&subscribe.topic, last_read);
            last_read = acknowledged;
        }
        // The broker does not delete unacknowledged messages, so an end before the cursor means that the topic was
        // recreated. This conclusion holds only if the cursor is past the acknowledged position. `end_entry` does not
        // count transaction markers, and so can lie before that position in an intact topic.
        if last_read.entry >= 0 && acknowledged < last_read && (end_entry.entry < 0 || end_entry < last_read) {
            config.handle_lost_position(
                topic,
                number,
                &format!("it ends before {last_read}, so the topic may have been recreated"),
            )?;
            last_read = EntryId::BEGINNING;
        }
        let needs_reader = acknowledged > last_read;
        if needs_reader {
            // The broker starts at this entry, not after it.
            let (subscription, start_message_id) = (format!("{subscription}-reader"), Some(last_read.into()));
            ask(CommandSubscribe {
                subscription,
                consumer_id: durable_consumer_id + 1,
                durable: Some(false),
                start_message_id,
                ..subscribe
            })
            .await?;
        }
        let (topic, reader_consumer_id, may_have_gap) = (
            topic.to_owned(),
            durable_consumer_id + u64::from(needs_reader),
            needs_reader && last_read != EntryId::BEGINNING,
        );
        let mut partition = Self {
            topic,
            number,
            last_read,
            last_publish_time: None,
            read_time: ReadTime::default(),
            end_entry,
            may_have_gap,
            has_ledger_rolled_over,
            connection,
            durable_consumer_id,
            reader_consumer_id,
            permits: 0,
        };
        if end_entry.entry < 0 {
            partition.check_for_gap(acknowledged, config)?;
        }
        // Messages are assumed to be large until the first one arrives.
        partition.use_permits(0, WINDOW_BYTES / 16)?;
        Ok(partition)
    }

    pub fn has_caught_up(&self) -> bool {
        self.end_entry.entry < 0 || self.last_read >= self.end_entry
    }

    /// Asks the broker for the partition's last entry. If the request fails, this gives `None`, so the reported lag
    /// grows. The connection reports the error itself.
    pub fn fetch_end(&self) -> impl Future<Output = Option<EntryId>> + use<> {
        let (connection, consumer_id) = (self.connection.clone(), self.durable_consumer_id);
        async move {
            let (end, _) = fetch_last_and_acknowledged(&connection, consumer_id).await.ok()?;
            Some(if end.entry < 0 { EntryId::BEGINNING } else { end })
        }
    }

    /// Must be called with each entry that arrives. The first one shows whether entries are missing.
    pub fn check_for_gap(&mut self, first: EntryId, config: &QueueConfig) -> Result<()> {
        if std::mem::take(&mut self.may_have_gap)
            && first > (EntryId { entry: self.last_read.entry.max(0), ..self.last_read })
        {
            if self.has_ledger_rolled_over {
                warn_of_ledger_rollover(&partition_url(&self.topic, self.number), self.last_read);
                return Ok(());
            }
            let cause = format!(
                "its subscription has moved past {}, and the broker no longer has that message",
                self.last_read
            );
            config.handle_lost_position(&self.topic, self.number, &cause)?;
        }
        Ok(())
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
        self.connection
            .send(command!(Flow, flow: CommandFlow { consumer_id: self.reader_consumer_id, message_permits }))
    }

    pub async fn acknowledge(&self, wait: bool) -> Result<()> {
        for consumer_id in (self.durable_consumer_id..=self.reader_consumer_id)
            .filter(|_| self.last_read.entry >= 0 && !self.may_have_gap)
        {
            let ack = CommandAck {
                consumer_id,
                ack_type: AckType::Cumulative.into(),
                message_id: vec![self.last_read.into()],
                ..Default::default()
            };
            self.connection.send(command!(Ack, ack: ack))?;
        }
        // A broker handles a connection's commands in order, so a response shows that it has handled the
        // acknowledgement.
        if wait {
            fetch_last_and_acknowledged(&self.connection, self.durable_consumer_id).await.map(drop)
        } else {
            Ok(())
        }
    }
}

fn warn_of_ledger_rollover(topic: &str, read: EntryId) {
    tracing::warn!(
        "the subscription to {topic} has moved on from {read} to a new ledger, as it does after a ledger's last \
         message; if it was removed or has expired instead, messages may be missing"
    );
}

/// Removes a subscription. Only its own consumer may do that, so this subscribes first.
pub async fn unsubscribe(cluster: &mut Cluster, topic: String, subscription: &str) -> Result<()> {
    let connection = cluster.connect_to_owner(&topic).await?;
    let (subscription, sub_type, force_topic_creation) = (subscription.into(), SubType::Exclusive.into(), Some(false));
    let subscribe = CommandSubscribe { topic, subscription, sub_type, force_topic_creation, ..Default::default() };
    connection
        .request(|request_id| command!(Subscribe, subscribe: CommandSubscribe { request_id, ..subscribe }))
        .await?;
    let unsubscribe =
        |request_id| command!(Unsubscribe, unsubscribe: CommandUnsubscribe { request_id, ..Default::default() });
    connection.request(unsubscribe).await.map(drop)
}

/// Returns the partition's last entry, and the last entry that the subscription has acknowledged.
async fn fetch_last_and_acknowledged(connection: &Connection, consumer_id: u64) -> Result<(EntryId, EntryId)> {
    let ask = |request_id| command!(GetLastMessageId, get_last_message_id: CommandGetLastMessageId { consumer_id, request_id });
    let answer = connection.request(ask).await?.get_last_message_id_response.unwrap_or_default();
    let too_old =
        || Error::setup("the broker does not report a subscription's position").help("use Pulsar 2.8 or newer");
    Ok(((&answer.last_message_id).into(), answer.consumer_mark_delete_position.as_ref().ok_or_else(too_old)?.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_checkpoint_of_version_1_opens() {
        let position = crate::sources::queue::restore_stored::<EntryId>("1/pulsar.json");
        assert!(
            position.starts_with("public/default/story.items/0 at 4:1062, ") && position.ends_with("later/2 at 11:-1")
        );
    }
}
