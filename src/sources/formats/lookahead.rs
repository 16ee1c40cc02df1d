//! Notices *early rows*, which were written after an `ALTER TABLE` that is still unread in another partition. Such a row
//! has other columns than its table. It is held back while the reader looks ahead for the statement.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::declared::SharedDeclarations;
use super::event::{DdlTopics, Event};
use super::late_rows::{TIMESTAMP_TOLERANCE, first_row};
use super::message::{Message, MessagePosition, OtherPartitions};
use super::state::TableState;
use crate::environment::Millis;
use crate::sources::columns::find_with_hint;

/// A request that Kafka's reader pass the unread statements of the other partitions to the decoder.
pub struct LookaheadRequest {
    /// The time of the last message that is of interest.
    pub until: Millis,
    /// The only topic to look at, if the statements have a topic of their own.
    topic: Option<String>,
    pub other_partitions: OtherPartitions,
}

impl LookaheadRequest {
    pub fn covers(&self, topic: &str) -> bool {
        self.topic.as_ref().is_none_or(|only| only == topic)
    }

    /// How long to wait first. A statement that was sent just before the row may not have reached its broker yet.
    pub fn delay(&self, now: Millis) -> Duration {
        self.until.since(now).min(TIMESTAMP_TOLERANCE)
    }
}

/// Whether a message needs to be decoded to find out if it has an `ALTER TABLE`.
pub fn may_alter_table(value: &[u8]) -> bool {
    let is_keyword = |start: usize| value.get(start..start + 5).is_some_and(|word| word.eq_ignore_ascii_case(b"alter"));
    memchr::memchr2_iter(b'a', b'A', value).any(is_keyword)
}

/// Decides for one table which rows are worth a lookahead.
#[derive(Default)]
pub struct EarlyRows {
    pub request: Option<LookaheadRequest>,
    /// The `until` of the last request.
    requested_until: Option<Millis>,
    /// The numbers of members that have caused a request since the last statement. A producer that leaves out NULLs
    /// would otherwise cause one for most rows.
    known_widths: BTreeSet<usize>,
}

/// What a row is compared with.
pub struct ExpectedRow<'t> {
    pub table: &'t TableState,
    /// The declarations of the table's last rows.
    pub declarations: &'t SharedDeclarations,
    pub metadata_columns: usize,
}

impl EarlyRows {
    pub fn note_statement(&mut self) {
        self.known_widths.clear();
    }

    /// Returns whether the event has to wait, and sets `request` if so. `is_doubtful` means that the event has been
    /// taken for late although it is not older than the statement. It may instead follow a second statement.
    #[inline]
    pub fn must_wait(&mut self, event: &Event, message: &Message, expected: ExpectedRow, is_doubtful: bool) -> bool {
        let can_look_ahead = match event.ddl_topics {
            DdlTopics::None => false,
            // A member of a group does not know how far the other partitions have been read, so it reads only a topic
            // without rows.
            DdlTopics::Any => message.other_partitions == OtherPartitions::Rereadable,
            DdlTopics::NamedAfterConnector => message.other_partitions != OtherPartitions::ReadOnce,
        };
        if !can_look_ahead || !matches!(message.position, MessagePosition::Offset { .. }) {
            return false;
        }
        if !is_doubtful && !self.has_other_columns(event, &expected) {
            return false;
        }
        // The table's first rows may have been the early ones.
        let until = message.time.max(expected.table.newest_row).map(|time| time.plus(TIMESTAMP_TOLERANCE));
        let Some(until) = until.filter(|_| until > self.requested_until) else { return false };
        let topic = event.producer.connector.as_deref().filter(|_| event.ddl_topics == DdlTopics::NamedAfterConnector);
        let (topic, other_partitions) = (topic.map(String::from), message.other_partitions);
        self.request = Some(LookaheadRequest { until, topic, other_partitions });
        self.requested_until = Some(until);
        true
    }

    fn has_other_columns(&mut self, event: &Event, expected: &ExpectedRow) -> bool {
        let columns = &expected.table.columns.columns;
        let declarations = event.declarations.as_ref().zip(expected.declarations.as_ref());
        if columns.is_empty() || declarations.is_some_and(|(own, last)| Arc::ptr_eq(own, last)) {
            return false;
        }
        let Some((row, _)) = first_row(event) else { return false };
        let is_known = |nth: usize, name: &str| {
            find_with_hint(columns, nth, name).is_some() || columns.keys().any(|known| event.is_same_name(known, name))
        };
        let has_other_width = row.0.len() + expected.metadata_columns != columns.len();
        (has_other_width && self.known_widths.insert(row.0.len()))
            || row.0.iter().enumerate().any(|(nth, (name, _))| !is_known(nth, name))
    }
}
