//! One table that is built from messages. It applies their events, and adds or widens columns as they require.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::config::FormatConfig;
use super::context::MessageContext;
use super::ddl::{ColumnChanges, name_after};
use super::declared::{Declarations, SharedDeclarations};
use super::dms;
use super::event::{Action, DdlTopics, Event, OmittedColumns, RowChange, RowImage, unapplied_ddl_warning};
use super::late_rows::{LateRows, PastStatement, TIMESTAMP_TOLERANCE, first_statement_after};
use super::lookahead::{EarlyRows, ExpectedRow};
use super::message::{Message, OtherPartitions};
use super::message_key::MessageKey;
use super::message_schema::Record;
use super::object::JsonObject;
use super::plain::{self, PlainRowReader};
use super::record_columns::{RecordColumns, key_declarations, key_value_of, key_with_column_names};
use super::replay_order::ReplayOrder;
use super::row_converter::RowConverter;
use super::state::TableState;
use super::table_key::{check_key, check_key_types};
use super::table_output::TableOutput;
use crate::changelog::{Change, TableId};
use crate::connector::ChangeSender;
use crate::error::Result;
use crate::sources::columns::InferredSchema;

/// The most `ALTER TABLE` statements that a table remembers.
const MAX_PAST_STATEMENTS: usize = 1000;

pub struct MessageTable {
    pub id: TableId,
    pub state: TableState,
    pub is_selected: bool,
    pub is_key_configured: bool,
    /// The column types that a message's schema declared, and for which the table's columns were last added or widened.
    pub applied_declarations: SharedDeclarations,
    late_rows: LateRows,
    pub early_rows: EarlyRows,
    record_columns: RecordColumns,
    output: TableOutput,
    warnings: BTreeSet<String>,
}

impl MessageTable {
    pub fn new(id: TableId, mut state: TableState, config: &FormatConfig) -> Self {
        let id_in_messages = TableId::new(state.named_database.as_ref().unwrap_or(&id.database), &id.table);
        let configured = config.configured_key(&[&id, &id_in_messages]);
        state.columns.key = configured.cloned().unwrap_or(state.columns.key);
        Self {
            id,
            state,
            is_selected: config.selection.includes(&id_in_messages),
            is_key_configured: configured.is_some(),
            applied_declarations: None,
            late_rows: LateRows::default(),
            early_rows: EarlyRows::default(),
            record_columns: RecordColumns::default(),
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
        context: &MessageContext<'_>,
        replay: Option<&mut ReplayOrder>,
    ) -> Result<()> {
        // inlet's own sink numbers its messages by generation, and starts a new generation when it empties the table.
        // A message of an earlier generation is skipped.
        if let Some(generation) = message.generation
            && !self.enter_generation(generation, context).await?
        {
            return Ok(());
        }
        // This holds the key column's name and value, if the row lacks them and the message key provides them. It is
        // declared before `event`, which then borrows from it.
        let key_member;
        let (statements, renamed_key, key_value);
        let (mut event, mut key) = (event, key);
        if let Some(record) = &event.record {
            event.declarations = Some(match self.record_columns.get(record) {
                Some(columns) => columns.clone(),
                None => Box::pin(self.follow_fields(record, context)).await?,
            });
        } else if event.is_typed_tombstone {
            event.declarations = Some(key_declarations(&self.state.columns));
        }
        if !self.state.fields.is_empty()
            && let Some(renamed) = key.and_then(|key| key_with_column_names(key, &self.state))
        {
            renamed_key = renamed;
            event.key = renamed_key.members.as_ref().map(JsonObject::names);
            key = Some(&renamed_key);
        }
        let mut is_doubtful = false;
        if let Some(first) = first_statement_after(&self.state.statements, &event, message) {
            statements = self.state.statements.clone();
            is_doubtful = message.time >= Some(statements[first].time);
            self.late_rows.convert(&self.id, &mut event, &statements[first..], &context.start.masks)?;
        }
        let (declarations, metadata_columns) = (&self.applied_declarations, context.config.metadata.len());
        let expected = ExpectedRow { table: &self.state, declarations, metadata_columns };
        if self.early_rows.must_wait(&event, message, expected, is_doubtful) {
            return Ok(());
        }
        if event.is_plain_row && event.key.is_none() && !self.has_columns() {
            event.key = plain::default_primary_key(key, message);
        }
        let new_key = check_key(&self.id, &self.state.columns, self.is_key_configured, &event)?;
        let key_columns = new_key.as_ref().unwrap_or(&self.state.columns.key);
        // This says how message keys encode the key column's value: as text, as a JSON string or as a binary integer.
        let mut key_form = self.state.key_form;
        // `Action::Create` only fills the gap while the action is moved out. Each arm either returns or sets the action
        // again.
        match std::mem::replace(&mut event.action, Action::Create) {
            Action::PlainRow(mut row) => {
                // A message key without members may be the value of the key column. The two are compared as JSON.
                let has_bare_key = key.is_some_and(|key| key.members.is_none());
                let record = event.record.as_ref().zip(event.declarations.as_ref()).filter(|_| has_bare_key);
                key_value = record.and_then(|(record, declarations)| key_value_of(record, declarations, key_columns));
                if let Some((row, (name, json))) = row.as_mut().zip(key_value.as_ref()) {
                    row.0.push((name.as_str().into(), json.as_str()));
                }
                let (id, state, is_key_configured) = (&self.id, &self.state, self.is_key_configured);
                let reader = PlainRowReader { id, state, key_columns, is_key_configured, message_key: key };
                key_form = reader.key_form(row.as_ref());
                key_member = reader.missing_key_member(row.as_ref());
                let member = key_member.as_ref().map(|(name, json)| (name.clone(), json.as_str()));
                event.action = Action::Rows(Vec::from_iter(reader.row_change(row, member)?));
            }
            // Debezium has sent whole MongoDB documents with this table's updates before. It omits the document only if
            // that has been deleted since, so the update can be skipped: a message with the delete follows.
            Action::PartialUpdate(_) if self.state.has_whole_updates && replay.is_none() => return Ok(()),
            Action::PartialUpdate(change) => event.action = Action::Rows(vec![change?]),
            Action::Incomplete(error) => return Err(error),
            action => event.action = action,
        }
        // AWS DMS sends the old value of a column `x` as `BI_x`, and omits `x` if it is NULL. `BI_x` then looks like a
        // column of its own. It must not be stored if the user has asked to hash or exclude `x`.
        if event.omitted_columns == OmittedColumns::UnchangedOrNull {
            dms::drop_hidden_old_values(&mut event.action, |column| context.start.masks.hides(Some(&self.id), column));
        }
        if let Some(members) = key.and_then(|key| key.members.as_ref()) {
            event.complete_keys(key_columns, members);
        }
        match &event.action {
            Action::Rows(changes) if let Some(first) = changes.first() => {
                let is_applied = self.apply_row_changes(changes, &event, new_key, message, context, replay).await?;
                if is_applied {
                    self.state.key_form = key_form;
                    self.record_row_facts(first, &event, message);
                }
            }
            Action::Create => self.state.columns.key = new_key.unwrap_or(self.state.columns.key.clone()),
            Action::Alter(changes) => Box::pin(self.alter(changes, message, context)).await?,
            Action::Warn(warning) => self.warn_once(warning.clone()),
            _ => {}
        }
        Ok(())
    }

    /// A shortcut for [`Self::apply`], for a binary record that has the schemas of the one before it, and changes nothing
    /// but the table's rows. Returns false, and does nothing, for any other. `bare_key` is the message key, unless that
    /// is a record, whose schema has already been checked against the table's key.
    #[inline]
    pub fn try_append(&mut self, record: &Record, bare_key: Option<&[u8]>, message: &Message) -> Result<bool> {
        let state = &mut self.state;
        let Some(declarations) = self.record_columns.get(record) else { return Ok(false) };
        let is_routine = self.applied_declarations.as_ref().is_some_and(|applied| Arc::ptr_eq(applied, declarations))
            && state.last_removal.is_none()
            && state.statements.is_empty()
            && state.topics.contains(message.origin)
            && message.generation.is_none();
        let keeps_key_form = |key: MessageKey| {
            let value = key_value_of(record, declarations, &state.columns.key);
            key.members.is_none()
                && value.is_none_or(|(_, json)| state.key_form == Some(key.infer_form(&json, state.key_form)))
        };
        let is_appended = is_routine
            && bare_key.and_then(MessageKey::parse).is_none_or(keeps_key_form)
            && self.output.try_push_record(&state.columns, declarations, &record.values)?;
        if is_appended && message.other_partitions == OtherPartitions::ReadOnce {
            state.newest_row = state.newest_row.max(message.time);
        }
        Ok(is_appended)
    }

    pub fn has_full_batch(&self) -> bool {
        self.output.is_full()
    }

    /// Finds the columns for a schema that is new in this run, and renames those whose fields it has renamed.
    async fn follow_fields(&mut self, record: &Record<'_>, context: &MessageContext<'_>) -> Result<Arc<Declarations>> {
        let (columns, renamed) = self.record_columns.add(
            record,
            &mut self.state,
            self.is_key_configured,
            &self.id,
            context.output.masks(),
        )?;
        if renamed.is_some() {
            self.applied_declarations = None;
            self.output.send_columns(&self.id, &mut self.state.columns, renamed, context.output).await?;
        }
        Ok(columns)
    }

    /// Records what later messages need to know about these rows: whether they are plain rows, whether an update held
    /// a whole document, their topic and their time.
    #[inline]
    fn record_row_facts(&mut self, first: &RowChange, event: &Event, message: &Message) {
        let state = &mut self.state;
        state.has_plain_rows |= event.is_plain_row;
        state.has_whole_updates |=
            first.is_update && matches!(first.after, Some(RowImage::Document(_))) && !event.may_omit_unchanged();
        if message.position.partition().is_some() && !state.topics.contains(message.origin) {
            state.topics.insert(message.origin.to_owned());
        }
        // A later truncate or drop must not remove newer rows from other partitions if the reader cannot deliver them
        // again, and a later `ALTER TABLE` must not change them. The time of the newest row shows whether there are any.
        let needs_time = match message.other_partitions {
            OtherPartitions::ReadOnce => true,
            OtherPartitions::Rereadable => event.ddl_topics != DdlTopics::None,
            OtherPartitions::Shared => false,
        };
        if needs_time && message.position.partition().is_some() {
            state.newest_row = state.newest_row.max(message.time);
        }
    }

    /// Returns false if the rows were only noted for a replay, and not applied.
    async fn apply_row_changes(
        &mut self,
        changes: &[RowChange<'_>],
        event: &Event<'_>,
        new_key: Option<Vec<String>>,
        message: &Message<'_>,
        context: &MessageContext<'_>,
        replay: Option<&mut ReplayOrder>,
    ) -> Result<bool> {
        let current = &self.state.columns;
        let columns = new_key
            .map_or(Cow::Borrowed(current), |key| Cow::Owned(InferredSchema { key, ..InferredSchema::default() }));
        let (metadata, wants_old_images, limits) =
            (&context.config.metadata, context.start.needs_old_images, context.start.limits);
        let (id, masks) = (&self.id, &context.start.masks);
        let mut converter = RowConverter {
            id,
            columns,
            event,
            message,
            metadata,
            wants_old_images,
            keeps_json_text: self.state.keeps_json_text,
            limits,
            masks,
            has_changed_columns: false,
        };
        // A typed tombstone declares the types that the key columns have already.
        let declared = event.declarations.as_ref().filter(|new| {
            !event.is_typed_tombstone && self.applied_declarations.as_ref().is_none_or(|old| !Arc::ptr_eq(old, new))
        });
        declared.map_or(Ok(()), |declared| converter.apply_declarations(declared))?;
        let mut rows = converter.convert_rows(changes)?;
        if let Some(replay) = replay
            && !replay.should_apply(&converter, &rows, self.state.last_removal.as_ref())?
        {
            return Ok(false);
        }
        // The columns are owned only if the table is new, or if the converter has added or widened a column.
        let changed = if let Cow::Owned(changed) = converter.columns { Some(changed) } else { None };
        if let Some(changed) = changed {
            check_key_types(current, &changed)?;
            changed.log_widening(&self.id, current);
            let origins = changed.origins(current);
            Box::pin(self.output.send_columns(
                &self.id,
                &mut self.state.columns,
                Some((changed, origins)),
                context.output,
            ))
            .await?;
        } else if !self.output.has_sent_columns() {
            Box::pin(self.output.send_columns(&self.id, &mut self.state.columns, None, context.output)).await?;
        }
        if self.output.may_need_wider_columns() {
            Box::pin(self.output.widen_for_hashes(&self.id, &mut self.state.columns, &mut rows, context.output))
                .await?;
        }
        if declared.is_some() {
            self.applied_declarations = declared.cloned();
        }
        self.output.push(&self.id, &self.state.columns, rows, context.start)?;
        if self.output.is_full() {
            self.send_rows(context.output).await?;
        }
        Ok(true)
    }

    async fn alter(
        &mut self,
        changes: &ColumnChanges,
        message: &Message<'_>,
        context: &MessageContext<'_>,
    ) -> Result<()> {
        // A lookahead or a second read delivers a statement twice.
        if self.state.statements.iter().any(|statement| statement.is_in(message)) {
            return Ok(());
        }
        let is_kept = |column: &String| {
            name_after(&changes.changes, column).is_some_and(|name| name == column || !self.is_key_configured)
        };
        if !self.state.columns.key.iter().all(is_kept) {
            self.warn_once(unapplied_ddl_warning(&changes.statement));
            return Ok(());
        }
        if self.has_columns() && !changes.keeps_rows() {
            self.alter_existing_rows(changes, message, context).await?;
        }
        let is_hidden = |column: &str| context.start.masks.hides(Some(&self.id), column);
        if let Some(statement) = PastStatement::new(&changes.changes, message, is_hidden) {
            let statements = Arc::make_mut(&mut self.state.statements);
            statements.push(statement);
            statements.drain(..statements.len().saturating_sub(MAX_PAST_STATEMENTS));
            self.late_rows = LateRows::default();
            self.early_rows.note_statement();
        }
        Ok(())
    }

    async fn alter_existing_rows(
        &mut self,
        changes: &ColumnChanges,
        message: &Message<'_>,
        context: &MessageContext<'_>,
    ) -> Result<()> {
        // The statement must not change rows that were written after it. A new name shows that there are none, unless a
        // later statement removes that name again. So it only makes up for the timestamps' lack of precision.
        let newest_row = self.state.newest_row;
        let has_only_older_rows = self.is_in_order_with(message)
            || (message.other_partitions != OtherPartitions::Shared && newest_row <= message.time)
            || (changes.has_new_name(&self.state.columns)
                && newest_row <= message.time.map(|time| time.plus(TIMESTAMP_TOLERANCE)));
        let altered = changes.apply_to(&self.state.columns).filter(|_| has_only_older_rows);
        if altered.is_none() || !changes.is_fully_known() {
            self.warn_once(unapplied_ddl_warning(&changes.statement));
        }
        let Some(altered) = altered else { return Ok(()) };
        context.start.limits.check_columns(&self.id, altered.columns.columns.len())?;
        self.applied_declarations = None;
        self.output
            .send_columns(&self.id, &mut self.state.columns, Some((altered.columns, altered.origins)), context.output)
            .await
    }

    /// Sends a truncate or a drop. The rows that follow may belong to a different table with the same name, so the
    /// columns are inferred again.
    pub(super) async fn truncate_or_drop(&mut self, change: Change, context: &MessageContext<'_>) -> Result<()> {
        if !self.has_columns() && matches!(change, Change::Truncate) {
            return Ok(());
        }
        self.output.send_removal(&self.id, change, context.output).await?;
        self.applied_declarations = None;
        if context.start.forwards_truncates {
            self.state.columns =
                InferredSchema { key: std::mem::take(&mut self.state.columns.key), ..InferredSchema::default() };
        }
        Ok(())
    }

    pub(super) fn warn_once(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            tracing::warn!("{}: {warning}", self.id);
            self.warnings.insert(warning);
        }
    }

    pub async fn send_rows(&mut self, output: &ChangeSender) -> Result<()> {
        self.output.send_rows(&self.id, output).await
    }
}
