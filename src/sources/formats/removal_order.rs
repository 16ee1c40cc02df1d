//! Orders a truncate or a drop among the messages of other partitions, which only their times allow.
//!
//! A table remembers its last removal, and skips older messages that are read after it. Newer messages that were read
//! before it are read once more.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::message::Message;
use crate::changelog::TableId;
use crate::environment::Millis;

/// The message that has truncated or dropped a table.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Removal {
    pub topic: String,
    pub partition: i32,
    pub time: Millis,
}

/// Asks a queue for the messages that it has already delivered from other partitions, from the time of a removal on.
pub struct Reread {
    pub removal: Removal,
    /// The tables that have lost rows. The messages of other tables must not be applied again.
    pub tables: BTreeSet<TableId>,
    /// The topics that those tables' rows have come from. `None` if that is not known.
    pub topics: Option<BTreeSet<String>>,
}

impl Removal {
    /// Returns `None` for a file, whose lines are in order, and for inlet's own messages, which have generations.
    pub fn of(message: &Message) -> Option<Self> {
        let time = message.time.filter(|_| message.generation.is_none())?;
        Some(Self { topic: message.origin.to_owned(), partition: message.place.partition()?, time })
    }

    pub fn is_in(&self, topic: &str, partition: i32) -> bool {
        self.partition == partition && self.topic == topic
    }

    /// Whether a message that is read after this one was sent before or after it.
    pub fn place_of(&self, message: &Message) -> Ordering {
        match (message.time, message.place.partition()) {
            (Some(time), Some(partition)) if !self.is_in(message.origin, partition) => time.cmp(&self.time),
            _ => Ordering::Greater,
        }
    }
}

impl Reread {
    pub fn new(removal: Removal) -> Self {
        Self { removal, tables: BTreeSet::new(), topics: Some(BTreeSet::new()) }
    }

    pub fn add(&mut self, table: &TableId, topics: &BTreeSet<String>) {
        self.tables.insert(table.clone());
        self.topics = self.topics.take().filter(|_| !topics.is_empty()).map(|so_far| &so_far | topics);
    }

    pub fn covers(&self, topic: &str, partition: i32) -> bool {
        !self.removal.is_in(topic, partition) && self.topics.as_ref().is_none_or(|topics| topics.contains(topic))
    }
}
