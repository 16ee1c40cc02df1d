//! Orders a removal, which is a truncate or a drop, relative to the messages in other partitions. Only the messages'
//! timestamps can provide that order.
//!
//! A table remembers its last removal, and skips older messages that are read after it. Newer messages that were read
//! before the removal are read again.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::message::Message;
use crate::changelog::TableId;
use crate::environment::Millis;

/// The partition and the time of the message that truncated or dropped a table.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Removal {
    pub topic: String,
    pub partition: i32,
    pub time: Millis,
}

/// A request that a queue deliver messages again. It covers the other partitions, starting at the time of a removal.
pub struct RereadRequest {
    pub removal: Removal,
    /// The tables that the removal emptied. The messages of other tables must not be applied again.
    pub tables: BTreeSet<TableId>,
    /// The topics that those tables' rows have come from. `None` if that is not known.
    pub topics: Option<BTreeSet<String>>,
}

impl Removal {
    /// Returns `None` for a file, whose lines are in order, and for inlet's own messages, which are ordered by
    /// [`Message::generation`].
    pub fn from_message(message: &Message) -> Option<Self> {
        let time = message.time.filter(|_| message.generation.is_none())?;
        Some(Self { topic: message.origin.to_owned(), partition: message.position.partition()?, time })
    }

    pub fn is_in_partition(&self, topic: &str, partition: i32) -> bool {
        self.partition == partition && self.topic == topic
    }

    /// Compares a message that is read after the removal with the removal. `Less` means that the message was sent
    /// earlier.
    pub fn compare_message(&self, message: &Message) -> Ordering {
        match (message.time, message.position.partition()) {
            (Some(time), Some(partition)) if !self.is_in_partition(message.origin, partition) => time.cmp(&self.time),
            _ => Ordering::Greater,
        }
    }
}

impl RereadRequest {
    pub fn new(removal: Removal) -> Self {
        Self { removal, tables: BTreeSet::new(), topics: Some(BTreeSet::new()) }
    }

    pub fn add(&mut self, table: &TableId, topics: &BTreeSet<String>) {
        self.tables.insert(table.clone());
        self.topics = self.topics.take().filter(|_| !topics.is_empty()).map(|so_far| &so_far | topics);
    }

    pub fn covers(&self, topic: &str, partition: i32) -> bool {
        !self.removal.is_in_partition(topic, partition)
            && self.topics.as_ref().is_none_or(|topics| topics.contains(topic))
    }
}
