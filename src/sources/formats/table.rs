//! One table that is built from messages. It applies their events, and adds or widens columns as they require.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::config::FormatConfig;
use super::context::Context;
use super::ddl::ColumnChanges;
use super::declared::SharedDeclarations;
use super::dms;
use super::event::{Action, Event, Image, LeftOut, RowChange, unapplied_ddl_warning};
use super::message::{Message, OtherPartitions};
use super::message_key::MessageKey;
use super::plain::{self, PlainRowReader};
use super::row_converter::RowConverter;
use super::state::TableState;
use super::table_key::{check_key, check_key_types};
use super::table_output::TableOutput;
use crate::changelog::{Change, TableId};
use crate::connector::ChangeSender;
use crate::error::Result;
use crate::sources::columns::Columns;

pub struct MessageTable {
    pub id: TableId,
    pub state: TableState,
    pub is_selected: bool,
    key_is_given: bool,
    /// The declarations for which the columns have already been added and widened.
    declared: SharedDeclarations,
    output: TableOutput,
    warnings: BTreeSet<String>,
}

impl MessageTable {
    pub fn new(id: TableId, mut state: TableState, config: &FormatConfig) -> Self {
        let named = TableId::new(state.named_database.as_ref().unwrap_or(&id.database), &id.table);
        let configured = config.key_of(&[&id, &named]);
        state.columns.key = configured.cloned().unwrap_or(state.columns.key);
        Self {
            id,
            state,
            is_selected: config.selection.includes(&named),
            key_is_given: configured.is_some(),
            declared: None,
            output: TableOutput::default(),
            warnings: BTreeSet::new(),
        }
    }

    /// Returns the database name that the table's messages use. It may differ from the name in the lake.
    pub fn named_database(&self) -> &str {
        self.state.named_database.as_ref().unwrap_or(&self.id.database)
    }

    pub fn has_columns(&self) -> bool {
        !self.state.columns.columns.is_empty()
    }

    pub fn unsent_bytes(&self) -> usize {
        self.output.unsent_bytes()
    }

    pub async fn apply<'a>(
        &mut self,
        event: Event<'a>,
        key: Option<&MessageKey<'a>>,
        message: &Message<'_>,
        context: &Context<'_>,
    ) -> Result<()> {
        if let Some(generation) = message.generation
            && !self.enter_generation(generation, context).await?
        {
            return Ok(());
        }
        // This is declared before `event`, which borrows from it if the row's key value comes from the message key.
        let key_member;
        let mut event = event;
        if event.is_plain && event.key.is_none() && !self.has_columns() {
            event.key = plain::key_of_topic(key, message);
        }
        let new_key = check_key(&self.id, &self.state.columns, self.key_is_given, &event)?;
        let key_columns = new_key.as_ref().unwrap_or(&self.state.columns.key);
        let mut key_form = self.state.key_form;
        match std::mem::replace(&mut event.action, Action::Create) {
            Action::Plain(row) => {
                let (id, state, key_is_given) = (&self.id, &self.state, self.key_is_given);
                let reader = PlainRowReader { id, state, key_columns, key_is_given, message_key: key };
                key_form = reader.key_form(row.as_ref());
                key_member = reader.key_member(row.as_ref());
                let member = key_member.as_ref().map(|(name, json)| (name.clone(), json.as_str()));
                event.action = Action::Rows(Vec::from_iter(reader.change(row, member)?));
            }
            // The connector looks documents up, so this document must have been deleted already. Its delete follows.
            Action::Patch(_) if self.state.has_whole_updates => return Ok(()),
            Action::Patch(change) => event.action = Action::Rows(vec![change?]),
            Action::Incomplete(error) => return Err(error),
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

    /// Records the facts about these rows that determine how later messages are handled.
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

    async fn change_rows(
        &mut self,
        changes: &[RowChange<'_>],
        event: &Event<'_>,
        new_key: Option<Vec<String>>,
        message: &Message<'_>,
        context: &Context<'_>,
    ) -> Result<()> {
        let current = &self.state.columns;
        let columns = new_key.map_or(Cow::Borrowed(current), |key| Cow::Owned(Columns { key, ..Columns::default() }));
        let (metadata, old_images, limits) = (&context.config.metadata, context.start.old_images, context.start.limits);
        let (id, masks) = (&self.id, &context.start.masks);
        let mut converter =
            RowConverter { id, columns, event, message, metadata, old_images, limits, masks, grew: false };
        let declared =
            event.declared.as_ref().filter(|new| self.declared.as_ref().is_none_or(|old| !Arc::ptr_eq(old, new)));
        declared.map_or(Ok(()), |declared| converter.declare(declared))?;
        let rows = converter.rows(changes)?;
        let grown = if let Cow::Owned(grown) = converter.columns { Some(grown) } else { None };
        if let Some(grown) = grown {
            check_key_types(current, &grown)?;
            grown.log_widening(&self.id, current);
            let origins = grown.origins(current);
            Box::pin(self.output.send_columns(
                &self.id,
                &mut self.state.columns,
                Some((grown, origins)),
                context.output,
            ))
            .await?;
        } else if !self.output.has_sent_columns() {
            Box::pin(self.output.send_columns(&self.id, &mut self.state.columns, None, context.output)).await?;
        }
        if declared.is_some() {
            self.declared = declared.cloned();
        }
        self.output.push(&self.id, &self.state.columns, rows, context.start)?;
        if self.output.is_full() {
            self.send_rows(context.output).await?;
        }
        Ok(())
    }

    async fn alter(&mut self, changes: &ColumnChanges, message: &Message<'_>, context: &Context<'_>) -> Result<()> {
        if !self.has_columns() {
            return Ok(());
        }
        let altered = Some(changes.applied_to(&self.state.columns)).filter(|altered| {
            self.is_in_order_with(message) && (!self.key_is_given || altered.columns.key == self.state.columns.key)
        });
        if !altered.as_ref().is_some_and(|altered| altered.is_complete) {
            self.warn(unapplied_ddl_warning(&changes.statement));
        }
        let Some(altered) = altered else { return Ok(()) };
        context.start.limits.check_columns(&self.id, altered.columns.columns.len())?;
        self.declared = None;
        self.output
            .send_columns(&self.id, &mut self.state.columns, Some((altered.columns, altered.origins)), context.output)
            .await
    }

    /// Sends a truncate or a drop. The rows that follow may belong to a different table with the same name, so the
    /// columns are inferred again.
    pub(super) async fn clear(&mut self, change: Change, context: &Context<'_>) -> Result<()> {
        if !self.has_columns() && matches!(change, Change::Truncate) {
            return Ok(());
        }
        self.output.send_removal(&self.id, change, context.output).await?;
        self.declared = None;
        if context.start.follows_removals {
            self.state.columns = Columns { key: std::mem::take(&mut self.state.columns.key), ..Columns::default() };
        }
        Ok(())
    }

    pub(super) fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            tracing::warn!("{}: {warning}", self.id);
            self.warnings.insert(warning);
        }
    }

    pub async fn send_rows(&mut self, output: &ChangeSender) -> Result<()> {
        self.output.send_rows(&self.id, output).await
    }
}
