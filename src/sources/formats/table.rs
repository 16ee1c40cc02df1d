//! One table that messages feed: its key, its columns so far, and its unsent rows.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::config::FormatConfig;
use super::ddl::ColumnChanges;
use super::declared::Shared;
use super::dms;
use super::event::{Action, Event, Image, LeftOut, Name, RowChange, unapplied_ddl_warning};
use super::message::{Message, OtherPartitions};
use super::message_key::{KEY_COLUMN, MessageKey};
use super::order::{Removal, Reread};
use super::plain::{self, Reading};
use super::stage::{Row, Slot, Stage};
use super::state::TableState;
use crate::changelog::{Alteration, BatchBuilder, Change, DataType, Datum, OldRows, Origin, TableId};
use crate::connector::masks::FieldMask;
use crate::connector::{ChangeSender, Start};
use crate::error::{Error, Result};
use crate::sources::columns::Columns;

/// A shorter hidden value is found in a message key by chance too often.
const SHORTEST_TELLING_VALUE: usize = 4;

/// What all tables of a pipeline share.
pub struct Context<'a> {
    pub config: &'a FormatConfig,
    pub start: &'a Start,
    pub output: &'a ChangeSender,
    /// Why the message is read a second time, if it is.
    pub reread: Option<&'a Reread>,
}

pub struct Table {
    pub id: TableId,
    pub state: TableState,
    pub is_selected: bool,
    key_is_given: bool,
    /// The declarations that the columns have been fitted to.
    declared: Shared,
    /// `None` until the sink has been told of the columns in this run.
    unsent: Option<BatchBuilder>,
    /// As of the columns that the sink was last told of.
    hidden_fields: Option<Arc<FieldMask>>,
    warnings: BTreeSet<String>,
}

impl Table {
    pub fn new(id: TableId, mut state: TableState, config: &FormatConfig) -> Self {
        let named = TableId::new(state.named_database.as_ref().unwrap_or(&id.database), &id.table);
        let given = config.key_of(&[&id, &named]);
        state.columns.key = given.cloned().unwrap_or(state.columns.key);
        Self {
            id,
            state,
            is_selected: config.selection.includes(&named),
            key_is_given: given.is_some(),
            declared: None,
            unsent: None,
            hidden_fields: None,
            warnings: BTreeSet::new(),
        }
    }

    /// The database as its messages name it.
    pub fn named_database(&self) -> &str {
        self.state.named_database.as_ref().unwrap_or(&self.id.database)
    }

    pub fn has_columns(&self) -> bool {
        !self.state.columns.columns.is_empty()
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent.as_ref().map_or(0, BatchBuilder::bytes)
    }

    /// Whether a message for this table is to be applied.
    #[inline]
    pub fn takes(&mut self, message: &Message, context: &Context) -> bool {
        if !self.is_selected || context.reread.is_some_and(|reread| !reread.tables.contains(&self.id)) {
            return false;
        }
        let place = self.state.last_removal.as_ref().map_or(Ordering::Greater, |removal| removal.place_of(message));
        if place == Ordering::Equal {
            self.warn(format!(
                "a message in {} has the same millisecond as the truncate or drop in another partition, \
                 and is taken to be the later one",
                message.origin
            ));
        }
        place != Ordering::Less
    }

    pub async fn apply<'a>(
        &mut self,
        event: Event<'a>,
        key: Option<&MessageKey<'a>>,
        message: &Message<'_>,
        context: &Context<'_>,
    ) -> Result<()> {
        if let Some(generation) = message.generation
            && !self.enter(generation, context).await?
        {
            return Ok(());
        }
        // The event borrows from this, once it has a key that was not in its row.
        let key_member;
        let mut event = event;
        if event.is_plain && event.key.is_none() && !self.has_columns() {
            event.key = plain::key_of_topic(key, message);
        }
        let new_key = self.check_key(&event)?;
        let key_columns = new_key.as_ref().unwrap_or(&self.state.columns.key);
        let mut key_form = self.state.key_form;
        match std::mem::replace(&mut event.action, Action::Create) {
            Action::Plain(row) => {
                let (id, state, key_is_given) = (&self.id, &self.state, self.key_is_given);
                let reading = Reading { id, state, key_columns, key_is_given, message_key: key };
                key_form = reading.key_form(row.as_ref());
                key_member = reading.key_member(row.as_ref());
                let member = key_member.as_ref().map(|(name, json)| (name.clone(), json.as_str()));
                event.action = Action::Rows(Vec::from_iter(reading.change(row, member)?));
            }
            // The connector looks documents up, so this one was deleted first, and its delete follows.
            Action::Patch(_) if self.state.has_whole_updates => return Ok(()),
            Action::Patch(change) => event.action = Action::Rows(vec![change?]),
            Action::Incomplete(fault) => return Err(fault),
            action => event.action = action,
        }
        if event.left_out == LeftOut::UnchangedOrNull {
            dms::drop_hidden_old_values(&mut event.action, |column| context.start.masks.hides(Some(&self.id), column));
        }
        if let Some(members) = key.and_then(|key| key.members.as_ref()) {
            event.complete_keys(key_columns, members);
        }
        match &event.action {
            Action::Rows(changes) if let Some(first) = changes.first() => {
                self.change_rows(changes, &event, new_key, message, context).await?;
                self.state.key_form = key_form;
                self.note_rows(first, &event, message);
            }
            Action::Create => self.state.columns.key = new_key.unwrap_or(self.state.columns.key.clone()),
            Action::Alter(changes) => Box::pin(self.alter(changes, message, context)).await?,
            Action::Warn(warning) => self.warn(warning.clone()),
            _ => {}
        }
        Ok(())
    }

    /// Remembers what later messages are judged by.
    #[inline]
    fn note_rows(&mut self, first: &RowChange, event: &Event, message: &Message) {
        let state = &mut self.state;
        state.has_plain_rows |= event.is_plain;
        state.has_whole_updates |=
            first.is_update && matches!(first.after, Some(Image::Document(_))) && !event.is_sparse();
        if message.place.partition().is_some() && !state.topics.contains(message.origin) {
            state.topics.insert(message.origin.to_owned());
        }
        if message.other_partitions == OtherPartitions::ReadOnce && message.place.partition().is_some() {
            state.newest_row = state.newest_row.max(message.time);
        }
    }

    /// Orders a truncate across partitions. Returns false for a message from before the last one.
    async fn enter(&mut self, (writer, number): (&str, i64), context: &Context<'_>) -> Result<bool> {
        let current = self.state.generations.get(writer).copied().unwrap_or_default();
        if number > current {
            self.empty(Change::Truncate, context).await?;
            self.state.generations.insert(writer.to_owned(), number);
        }
        Ok(number >= current)
    }

    /// Returns the key that a table without columns is to take.
    fn check_key(&self, event: &Event) -> Result<Option<Vec<String>>> {
        let (id, own, fresh) = (&self.id, &self.state.columns.key, !self.has_columns());
        let same = |told: &[Name]| {
            told.len() == own.len() && told.iter().all(|name| own.iter().any(|own| event.is_same_name(own, name)))
        };
        let needs_key = || match &event.action {
            Action::Plain(row) => row.as_ref().is_some_and(plain::is_flattened),
            action => !matches!(action, Action::Create),
        };
        match &event.key {
            _ if self.key_is_given || matches!(event.action, Action::Alter(_) | Action::Warn(_)) => Ok(None),
            Some(told) if fresh => Ok(Some(told.iter().map(ToString::to_string).collect())),
            // The keys of plain rows that are only appended do no more than choose the partition.
            Some(told) if same(told) || (event.is_plain && (own.is_empty() || *own == [KEY_COLUMN])) => Ok(None),
            Some(told) => {
                Err(Error::data(format!("the key of {id} is ({}), not ({})", own.join(", "), told.join(", ")))
                    .help("name the key with --primary-key; a new key needs another warehouse"))
            }
            None if fresh && own.is_empty() && needs_key() => Err(Error::setup(format!(
                "the messages do not tell the key of {id}"
            ))
            .help(format!(
                "name it with --primary-key id, or --primary-key {id}:id; `--primary-key {id}:` says that it has none"
            ))),
            None => Ok(None),
        }
    }

    async fn change_rows(
        &mut self,
        changes: &[RowChange<'_>],
        event: &Event<'_>,
        new_key: Option<Vec<String>>,
        message: &Message<'_>,
        context: &Context<'_>,
    ) -> Result<()> {
        let own = &self.state.columns;
        let columns = new_key.map_or(Cow::Borrowed(own), |key| Cow::Owned(Columns { key, ..Columns::default() }));
        let (metadata, old_images, limits) = (&context.config.metadata, context.start.old_images, context.start.limits);
        let (id, masks) = (&self.id, &context.start.masks);
        let mut stage = Stage { id, columns, event, message, metadata, old_images, limits, masks, grew: false };
        let declared =
            event.declared.as_ref().filter(|new| self.declared.as_ref().is_none_or(|old| !Arc::ptr_eq(old, new)));
        declared.map_or(Ok(()), |declared| stage.declare(declared))?;
        let mut rows = stage.rows(changes)?;
        let grown = if let Cow::Owned(grown) = stage.columns { Some(grown) } else { None };
        if let Some(grown) = grown {
            self.check_key_types(&grown)?;
            grown.log_widening(&self.id, own);
            let origins = grown.origins(own);
            Box::pin(self.send_columns(Some((grown, origins)), context.output)).await?;
        } else if self.unsent.is_none() {
            Box::pin(self.send_columns(None, context.output)).await?;
        }
        if declared.is_some() {
            self.declared = declared.cloned();
        }
        if let Some(mask) = &self.hidden_fields {
            rows.iter_mut().try_for_each(|row| self.conceal(row, mask))?;
        }
        self.push(rows, context.start)?;
        if self.unsent.as_ref().is_some_and(BatchBuilder::is_full) {
            self.send_rows(context.output).await?;
        }
        Ok(())
    }

    /// Tells the sink of the present columns if it has not heard of them, and then of the new ones.
    async fn send_columns(&mut self, new: Option<(Columns, Vec<Origin>)>, output: &ChangeSender) -> Result<()> {
        self.send_rows(output).await?;
        let old = Arc::new(self.state.columns.schema());
        if self.unsent.is_none() && !old.columns.is_empty() {
            output.change(&self.id, Change::Schema(old.clone())).await?;
        }
        if let Some((columns, origins)) = new {
            let schema = Arc::new(columns.schema());
            if schema != old || origins != columns.origins(&self.state.columns) {
                output.change(&self.id, Change::Alter(Alteration { schema, origins })).await?;
            }
            self.state.columns = columns;
        }
        self.unsent = Some(BatchBuilder::new(&self.state.columns.schema()));
        self.hidden_fields = output.masks().fields(&self.id);
        Ok(())
    }

    /// Hides the fields within a row's values, and refuses a message key that would store a hidden value.
    fn conceal(&self, row: &mut Row, mask: &FieldMask) -> Result<()> {
        let columns = &self.state.columns.columns;
        let message_key = match columns.get_index_of(KEY_COLUMN).and_then(|index| row.slots.get(index)) {
            Some(Slot::Value(Datum::Text(key))) if !mask.hides_column(KEY_COLUMN) => key.to_string(),
            _ => String::new(),
        };
        let mut key_tells = false;
        let mut note =
            |hidden: &str| key_tells |= hidden.len() >= SHORTEST_TELLING_VALUE && message_key.contains(hidden);
        for (name, slot) in columns.keys().zip(&mut row.slots) {
            if let Slot::Value(value) = slot {
                mask.conceal(name, value, &mut note)?;
            }
        }
        if key_tells { Err(mask.hidden_value_in_key(KEY_COLUMN)) } else { Ok(()) }
    }

    /// A key that is a date or bytes would be spelled anew as text, and later messages might spell it otherwise.
    fn check_key_types(&self, grown: &Columns) -> Result<()> {
        for name in grown.key.iter().filter(|_| grown.plain_ids.is_none()) {
            match [&self.state.columns, grown].map(|it| it.columns.get(name)?.data_type.as_ref()) {
                [_, Some(array @ DataType::Array(_))] => {
                    return Err(Error::data(format!("the key column {name} is {array}, which no key can be")));
                }
                [Some(old), Some(new @ DataType::String)] if old != new && !old.is_number() => {
                    return Err(Error::data(format!("the key column {name} is {old}, and this value needs {new}")));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn push(&mut self, rows: Vec<Row>, start: &Start) -> Result<()> {
        let builder = self.unsent.as_mut().ok_or_else(|| Error::internal("rows came before their columns"))?;
        let old_rows = match (self.state.columns.key.is_empty(), start.old_images) {
            (true, _) => OldRows::Whole,
            (false, true) => OldRows::Unknown,
            (false, false) => OldRows::Partial,
        };
        for row in rows {
            for (index, slot) in row.slots.iter().enumerate() {
                match slot {
                    Slot::Value(value) => builder.push(index, value)?,
                    Slot::Missing => builder.push(index, &Datum::Null)?,
                    Slot::Unchanged => builder.push_absent(index, row.key_changed)?,
                    Slot::ZeroDate => {
                        let name = self.state.columns.columns.get_index(index).map_or("", |(name, _)| name);
                        if start.gauges.count_nulled(format!("{}.{name}", self.id)) {
                            tracing::warn!("{}.{name} holds a zero date, which is NULL in the lake", self.id);
                        }
                        builder.push(index, &Datum::Null)?
                    }
                }
            }
            builder.end_row_as(row.kind, old_rows);
        }
        Ok(())
    }

    /// Whether all of its rows have come in one order with this message.
    fn is_in_order_with(&self, message: &Message) -> bool {
        message.totally_ordered && self.state.topics.iter().all(|topic| topic == message.origin)
    }

    async fn alter(&mut self, changes: &ColumnChanges, message: &Message<'_>, context: &Context<'_>) -> Result<()> {
        if !self.has_columns() {
            return Ok(());
        }
        let altered = Some(changes.applied_to(&self.state.columns)).filter(|it| {
            self.is_in_order_with(message) && (!self.key_is_given || it.columns.key == self.state.columns.key)
        });
        if !altered.as_ref().is_some_and(|altered| altered.is_complete) {
            self.warn(unapplied_ddl_warning(&changes.statement));
        }
        let Some(altered) = altered else { return Ok(()) };
        context.start.limits.check_columns(&self.id, altered.columns.columns.len())?;
        self.declared = None;
        self.send_columns(Some((altered.columns, altered.origins)), context.output).await
    }

    /// Rows cannot move to another table of the lake, and the messages do not bring them again.
    pub fn check_rename(&mut self, new: &TableId, message: &Message, context: &Context) -> Result<()> {
        if !self.takes(message, context) || !self.has_columns() {
            return Ok(());
        }
        let old = format!("{}.{}", self.named_database(), self.id.table);
        Err(Error::data(format!("{old} was renamed to {new}, and no message brings its rows under the new name"))
            .help(format!("go on with --exclude {old}, and have the producer send all rows of {new} again")))
    }

    /// Truncates or drops it. Returns the removal if rows from other partitions, which may be newer, went with it.
    pub async fn remove_rows(
        &mut self,
        change: Change,
        message: &Message<'_>,
        context: &Context<'_>,
    ) -> Result<Option<Removal>> {
        if let Some(generation) = message.generation
            && (!self.enter(generation, context).await? || matches!(change, Change::Truncate))
        {
            return Ok(None);
        }
        let removal = Removal::of(message).filter(|_| context.start.follows_removals);
        let loses_others = self.has_columns() && removal.is_some() && !self.is_in_order_with(message);
        if loses_others {
            self.check_removal(message)?;
        }
        self.empty(change, context).await?;
        self.state.last_removal = removal.clone();
        Ok(removal.filter(|_| loses_others && message.other_partitions == OtherPartitions::Rereadable))
    }

    /// Refuses a truncate or a drop that may take newer rows with it, if those cannot be read again.
    fn check_removal(&self, message: &Message) -> Result<()> {
        let id = &self.id;
        match message.other_partitions {
            OtherPartitions::Shared => Err(Error::setup(format!(
                "{id} is truncated or dropped, and a group cannot tell which of its rows are older"
            ))
            .help("stop the members, and run one process without --group until it is past this message")),
            OtherPartitions::ReadOnce if self.state.newest_row > message.time => {
                Err(Error::data(format!("{id} is truncated or dropped, and has newer rows from other partitions"))
                    .help("keep all rows, with `exclude.schema.changes: [truncate.table, drop.table]` in the sink"))
            }
            OtherPartitions::ReadOnce | OtherPartitions::Rereadable => Ok(()),
        }
    }

    /// The rows that follow may be those of another table under the same name, so they bring their own columns.
    async fn empty(&mut self, change: Change, context: &Context<'_>) -> Result<()> {
        if !self.has_columns() && matches!(change, Change::Truncate) {
            return Ok(());
        }
        self.send_rows(context.output).await?;
        context.output.change(&self.id, change).await?;
        (self.unsent, self.declared) = (None, None);
        if context.start.follows_removals {
            self.state.columns = Columns { key: std::mem::take(&mut self.state.columns.key), ..Columns::default() };
        }
        Ok(())
    }

    fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            tracing::warn!("{}: {warning}", self.id);
            self.warnings.insert(warning);
        }
    }

    pub async fn send_rows(&mut self, output: &ChangeSender) -> Result<()> {
        output.rows(&self.id, self.unsent.as_mut()).await
    }
}
