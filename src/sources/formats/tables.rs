//! Holds all tables that are built from a pipeline's messages, and finds the table for each message.

use indexmap::{Equivalent, IndexMap};
use serde::{Deserialize, Serialize};

use super::FormatConfig;
use super::context::MessageContext;
use super::event::{Action, Event};
use super::lookahead::LookaheadRequest;
use super::message::{Message, MessagePosition};
use super::message_key::MessageKey;
use super::message_schema::Record;
use super::producer::Producer;
use super::removal_order::{Removal, RereadRequest};
use super::replay_order::ReplayOrder;
use super::state::TableState;
use super::table::MessageTable;
use super::table_renames;
use crate::changelog::{Change, TableId};
use crate::connector::ChangeSender;
use crate::error::{Error, Result};

pub const DEFAULT_DATABASE: &str = "default";

/// A dropped database. It is remembered because older messages for its tables may still be unread in other partitions,
/// and must be skipped.
#[derive(Clone, Serialize, Deserialize)]
pub struct DroppedDatabase {
    name: String,
    producer: Producer<'static>,
    removal: Removal,
}

pub struct MessageTables {
    by_id: IndexMap<TableId, MessageTable>,
    pub dropped_databases: Vec<DroppedDatabase>,
    /// The messages that have to be read again because of the last message.
    pub pending_reread: Option<RereadRequest>,
    /// Set if the last message was not applied, because it may follow a statement that is still unread.
    pub pending_lookahead: Option<LookaheadRequest>,
    /// Whether only `ALTER TABLE` statements are applied.
    pub is_looking_ahead: bool,
    /// Set while dead letters are being replayed.
    pub replay: Option<ReplayOrder>,
    unsent_bytes: usize,
    /// The index of the table that got the last binary record.
    last_record_table: usize,
}

/// A borrowed database and table name, which hashes as a [`TableId`] does.
#[derive(Clone, Copy, Hash)]
struct TableName<'a>(&'a str, &'a str);

impl Equivalent<TableId> for TableName<'_> {
    fn equivalent(&self, id: &TableId) -> bool {
        self.0 == id.database && self.1 == id.table
    }
}

impl MessageTables {
    pub fn new(saved: Vec<(TableId, TableState)>, dropped: Vec<DroppedDatabase>, config: &FormatConfig) -> Self {
        let by_id = saved.into_iter().map(|(id, state)| (id.clone(), MessageTable::new(id, state, config))).collect();
        Self {
            by_id,
            dropped_databases: dropped,
            pending_reread: None,
            pending_lookahead: None,
            is_looking_ahead: false,
            replay: None,
            unsent_bytes: 0,
            last_record_table: 0,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &MessageTable> {
        self.by_id.values()
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent_bytes
    }

    pub async fn send_rows(&mut self, output: &ChangeSender) -> Result<()> {
        self.unsent_bytes = 0;
        for table in self.by_id.values_mut() {
            table.send_rows(output).await?;
        }
        Ok(())
    }

    /// Whether the table that is named after the message's topic has had plain rows, which are messages that hold a row
    /// and not a change event.
    pub fn has_plain_rows(&self, message: &Message) -> bool {
        self.by_id
            .get(&TableName(DEFAULT_DATABASE, message.default_table))
            .is_some_and(|table| table.state.has_plain_rows)
    }

    /// Tries [`MessageTable::try_append`] on the table that got the last binary record.
    #[inline]
    pub async fn try_append(
        &mut self,
        record: &Record<'_>,
        bare_key: Option<&[u8]>,
        message: &Message<'_>,
        context: &MessageContext<'_>,
    ) -> Result<bool> {
        let is_in_turn = !self.is_looking_ahead && self.replay.is_none() && context.reread.is_none();
        let Some((_, table)) = self.by_id.get_index_mut(self.last_record_table) else { return Ok(false) };
        let before = table.unsent_bytes();
        if !is_in_turn || !context.config.metadata.is_empty() || !table.try_append(record, bare_key, message)? {
            return Ok(false);
        }
        if table.has_full_batch() {
            Box::pin(table.send_rows(context.output)).await?;
        }
        self.unsent_bytes = (self.unsent_bytes + table.unsent_bytes()).saturating_sub(before);
        Ok(true)
    }

    pub async fn apply<'a>(
        &mut self,
        mut event: Event<'a>,
        key: Option<&MessageKey<'a>>,
        message: &Message<'a>,
        context: &MessageContext<'_>,
    ) -> Result<()> {
        let is_alter = matches!(event.action, Action::Alter(_));
        if self.is_looking_ahead && !is_alter {
            return Ok(());
        }
        if let Some(replay) = self.replay.as_mut().filter(|_| is_alter || event.action.is_removal_or_rename()) {
            return replay.note_statement(&event, message);
        }
        if event.action.is_removal_or_rename() {
            return Box::pin(self.apply_removal_or_rename(event, message, context)).await;
        }
        // A Pulsar message that names no table goes to a table that is named after its topic. The topic's tenant and
        // namespace count as the producer, so that topics of the same name get different tables.
        if let (None, MessagePosition::Entry { .. }) = (&event.table, message.position) {
            let path = message.origin.rsplit("://").next().and_then(|path| path.rsplit_once('/'));
            event.producer.connector = path.map(|(namespace, _)| namespace.into());
        }
        let index = self.find_or_add(table_name_of(&event, message), &event.producer, context)?;
        if event.record.is_some() {
            self.last_record_table = index;
        }
        let table = &mut self.by_id[index];
        if table.accepts(message, context) {
            let before = table.unsent_bytes();
            table.apply(event, key, message, context, self.replay.as_mut()).await?;
            self.pending_lookahead = table.early_rows.request.take();
            self.unsent_bytes = (self.unsent_bytes + table.unsent_bytes()).saturating_sub(before);
        } else if let Some(replay) = &self.replay {
            replay.check_skipped(table)?;
        }
        Ok(())
    }

    async fn apply_removal_or_rename(
        &mut self,
        event: Event<'_>,
        message: &Message<'_>,
        context: &MessageContext<'_>,
    ) -> Result<()> {
        // The truncate, drop or rename was applied when the message was first read.
        if context.reread.is_some() {
            return Ok(());
        }
        let mut index_of =
            |id: &TableId| self.find_or_add(TableName(&id.database, &id.table), &event.producer, context);
        let indexes = match &event.action {
            Action::RenameTables(renames) => {
                renames.iter().for_each(|[old, new]| context.start.masks.record_ancestor(old, new));
                let indexes = renames.iter().map(|[old, _]| index_of(old)).collect::<Result<Vec<_>>>()?;
                let mut renamed = indexes.into_iter().zip(renames);
                return renamed.try_for_each(|(index, [_, new])| self.by_id[index].check_rename(new, message, context));
            }
            Action::MoveTables { renames, statement } => {
                let steps = renames.iter().map(|[old, new]| Ok([index_of(old)?, index_of(new)?]));
                let steps = steps.collect::<Result<Vec<_>>>()?;
                return table_renames::apply(&mut self.by_id, &steps, statement, message, context).await;
            }
            Action::DropTables(ids) => ids.iter().map(index_of).collect::<Result<_>>()?,
            Action::DropDatabase => self.record_dropped_database(&event, message, context),
            _ => vec![self.find_or_add(table_name_of(&event, message), &event.producer, context)?],
        };
        for index in indexes {
            let table = &mut self.by_id[index];
            if !table.accepts(message, context) {
                continue;
            }
            let change = if matches!(event.action, Action::Truncate) { Change::Truncate } else { Change::Drop };
            if let Some(removal) = table.apply_removal(change, message, context).await? {
                self.pending_reread
                    .get_or_insert_with(|| RereadRequest::new(removal))
                    .add(&table.id, &table.state.topics);
            }
        }
        Ok(())
    }

    /// Notes that a database is dropped, and returns the indexes of its tables.
    fn record_dropped_database(&mut self, event: &Event, message: &Message, context: &MessageContext) -> Vec<usize> {
        let name = event.database.as_deref().unwrap_or_default();
        if let Some(removal) = Removal::from_message(message).filter(|_| context.start.forwards_truncates) {
            let mut producer = Producer::default();
            producer.complete_from(&event.producer);
            self.dropped_databases.retain(|dropped| {
                dropped.name != name || dropped.producer != producer || dropped.removal.time > removal.time
            });
            self.dropped_databases.push(DroppedDatabase { name: name.to_owned(), producer, removal });
        }
        let is_dropped = |table: &MessageTable| {
            table.named_database() == name && table.state.producer.is_compatible_with(&event.producer)
        };
        self.iter().enumerate().filter(|(_, table)| is_dropped(table)).map(|(index, _)| index).collect()
    }

    #[inline]
    fn find_or_add(&mut self, named: TableName, producer: &Producer, context: &MessageContext) -> Result<usize> {
        match self.by_id.get_full_mut(&named) {
            Some((index, _, table))
                if table.state.named_database.is_none() && table.state.producer.is_compatible_with(producer) =>
            {
                table.state.producer.complete_from(producer);
                Ok(index)
            }
            Some((first, ..)) => self.find_or_add_alternative(first, named, producer, context),
            None => self.add(TableId::new(named.0, named.1), named.0, producer, context),
        }
    }

    /// Finds or adds the table in a separate lake database. This is needed because the table at the index `first` has
    /// the same name but belongs to another producer.
    #[cold]
    fn find_or_add_alternative(
        &mut self,
        first: usize,
        named: TableName,
        producer: &Producer,
        context: &MessageContext,
    ) -> Result<usize> {
        for database in producer.alternative_databases(&self.by_id[first].state.producer, named.0) {
            match self.by_id.get_full(&TableName(&database, named.1)) {
                Some((index, _, table))
                    if table.named_database() == named.0 && table.state.producer.is_compatible_with(producer) =>
                {
                    return Ok(index);
                }
                Some(_) => {}
                None => {
                    let (taken, id) = (&self.by_id[first].id, TableId::new(database, named.1));
                    tracing::warn!(
                        "a second database or connector has a table {taken}, which becomes {id} in the lake"
                    );
                    return self.add(id, named.0, producer, context);
                }
            }
        }
        Err(Error::setup(format!("another source's table has the name {} in the lake", self.by_id[first].id))
            .help("read the two sources into different warehouses"))
    }

    #[cold]
    fn add(
        &mut self,
        id: TableId,
        named_database: &str,
        producer: &Producer,
        context: &MessageContext,
    ) -> Result<usize> {
        context.start.limits.check_tables(&id, self.by_id.len() + 1)?;
        let drops = self
            .dropped_databases
            .iter()
            .filter(|dropped| dropped.name == named_database && dropped.producer.is_compatible_with(producer));
        let mut state = TableState {
            named_database: (named_database != id.database).then(|| named_database.to_owned()),
            last_removal: drops.map(|dropped| &dropped.removal).max_by_key(|removal| removal.time).cloned(),
            ..TableState::default()
        };
        state.producer.complete_from(producer);
        Ok(self.by_id.insert_full(id.clone(), MessageTable::new(id, state, context.config)).0)
    }
}

#[inline]
fn table_name_of<'a>(event: &'a Event, message: &'a Message) -> TableName<'a> {
    match (&event.database, &event.table) {
        (database, Some(table)) => TableName(database.as_deref().unwrap_or(DEFAULT_DATABASE), table),
        (_, None) => TableName(DEFAULT_DATABASE, message.default_table),
    }
}
