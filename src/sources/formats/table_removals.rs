//! Applies a truncate, a drop or a rename to one table, and skips the messages that are older than a truncate or a
//! drop.

use std::cmp::Ordering;

use super::context::MessageContext;
use super::message::{Message, OtherPartitions};
use super::removal_order::Removal;
use super::table::MessageTable;
use crate::changelog::{Change, TableId};
use crate::error::{Error, Result};

impl MessageTable {
    /// Whether a message for this table is to be applied.
    #[inline]
    pub fn accepts(&mut self, message: &Message, context: &MessageContext) -> bool {
        if !self.is_selected || context.reread.is_some_and(|reread| !reread.tables.contains(&self.id)) {
            return false;
        }
        let order =
            self.state.last_removal.as_ref().map_or(Ordering::Greater, |removal| removal.compare_message(message));
        if order == Ordering::Equal {
            self.warn_once(format!(
                "a message in {} has the same millisecond as the truncate or drop in another partition, \
                 and is taken to be the later one",
                message.origin
            ));
        }
        order != Ordering::Less
    }

    /// Truncates the table if the message starts a new generation of its writer (see [`Message::generation`]). Returns
    /// false for a message from before the last truncate.
    pub(super) async fn enter_generation(
        &mut self,
        (writer, number): (&str, i64),
        context: &MessageContext<'_>,
    ) -> Result<bool> {
        let current = self.state.generations.get(writer).copied().unwrap_or_default();
        if number > current {
            self.truncate_or_drop(Change::Truncate, context).await?;
            self.state.generations.insert(writer.to_owned(), number);
        }
        Ok(number >= current)
    }

    /// Whether this message and all of the table's rows come from one partition or from files, so that their order is
    /// known.
    pub(super) fn is_in_order_with(&self, message: &Message) -> bool {
        message.is_totally_ordered && self.state.topics.iter().all(|topic| topic == message.origin)
    }

    /// Refuses the rename of a table that has rows. Call this if the rows cannot be
    /// [moved](super::table_renames), since the producer does not send them again.
    pub fn check_rename(&mut self, new: &TableId, message: &Message, context: &MessageContext) -> Result<()> {
        if !self.accepts(message, context) || !self.has_columns() {
            return Ok(());
        }
        let old = format!("{}.{}", self.named_database(), self.id.table);
        Err(Error::data(format!("{old} was renamed to {new}, and no message brings its rows under the new name"))
            .help(format!("go on with --exclude {old}, and have the producer send all rows of {new} again")))
    }

    /// Truncates or drops the table. Returns the removal if it also removed rows from other partitions. Those rows may
    /// be newer than the removal, so their messages have to be read again.
    pub async fn apply_removal(
        &mut self,
        change: Change,
        message: &Message<'_>,
        context: &MessageContext<'_>,
    ) -> Result<Option<Removal>> {
        if let Some(generation) = message.generation
            && (!self.enter_generation(generation, context).await? || matches!(change, Change::Truncate))
        {
            return Ok(None);
        }
        let removal = Removal::from_message(message).filter(|_| context.start.forwards_truncates);
        let may_lose_rows = self.has_columns() && removal.is_some() && !self.is_in_order_with(message);
        if may_lose_rows {
            self.check_removal(message)?;
        }
        self.truncate_or_drop(change, context).await?;
        self.state.last_removal = removal.clone();
        Ok(removal.filter(|_| may_lose_rows && message.other_partitions == OtherPartitions::Rereadable))
    }

    /// Refuses a truncate or a drop that may remove newer rows, if their messages cannot be read again.
    fn check_removal(&self, message: &Message) -> Result<()> {
        let id = &self.id;
        match message.other_partitions {
            OtherPartitions::Shared => Err(Error::setup(format!(
                "{id} is truncated or dropped, and a consumer group cannot determine which rows came before that"
            ))
            .help("stop the members, and run one process without --group until it is past this message")),
            OtherPartitions::ReadOnce if self.state.newest_row > message.time => {
                Err(Error::data(format!("{id} is truncated or dropped, and has newer rows from other partitions"))
                    .help("keep all rows, with `exclude.schema.changes: [truncate.table, drop.table]` in the sink"))
            }
            OtherPartitions::ReadOnce | OtherPartitions::Rereadable => Ok(()),
        }
    }
}
