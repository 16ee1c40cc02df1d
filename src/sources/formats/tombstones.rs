//! Deletes the row of a tombstone whose delete event compaction has removed. A tombstone that follows its delete event
//! changes nothing, because an aggregation or a changelog would count a second delete.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::connect;
use super::declared::{Declarations, SchemaCache, SharedDeclarations};
use super::document_changes::read_delete;
use super::event::{Action, Event, RowChange};
use super::format::Format;
use super::message::{Message, MessagePosition, message_text};
use super::message_schema::{Content, Described};
use super::object::JsonObject;
use super::record_columns::key_declarations;
use super::table::MessageTable;
use super::tables::MessageTables;
use crate::connector::Limits;
use crate::error::{Error, Result};

/// What this run has seen of each Kafka partition. None of it has to be stored: a tombstone that is the first message
/// after a restart has no gap before it, unless its delete event is gone.
#[derive(Default)]
pub struct DeleteHistory(BTreeMap<String, BTreeMap<i32, PartitionHistory>>);

#[derive(Default)]
struct PartitionHistory {
    /// The last offsets without messages. Compaction leaves such gaps, and so do transactions.
    last_gap: Option<Range<i64>>,
    /// The offset after the last delete event, and that event's message key.
    last_delete: Option<(i64, Vec<u8>)>,
}

impl DeleteHistory {
    fn partition(&mut self, topic: &str, partition: i32) -> &mut PartitionHistory {
        self.0.entry(topic.to_owned()).or_default().entry(partition).or_default()
    }

    pub fn note_gap(&mut self, topic: &str, partition: i32, offsets: Range<i64>) {
        self.partition(topic, partition).last_gap = Some(offsets);
    }

    #[inline]
    pub fn note_event(&mut self, event: &Event, message: &Message) {
        if let Action::Rows(changes) = &event.action
            && changes.last().is_some_and(|change| change.after.is_none())
            && let (MessagePosition::Offset { partition, offset }, Some(key)) = (message.position, message.key)
        {
            self.partition(message.origin, partition).last_delete = Some((offset + 1, key.to_vec()));
        }
    }

    /// Whether the partition has had a gap, and the message before the tombstone was not a delete with the same key.
    pub fn lacks_delete(&self, tombstone: &Message) -> bool {
        let MessagePosition::Offset { partition, offset } = tombstone.position else { return false };
        let history = self.0.get(tombstone.origin).and_then(|partitions| partitions.get(&partition));
        let Some(PartitionHistory { last_gap: Some(gap), last_delete }) = history else { return false };
        !last_delete.as_ref().is_some_and(|(next, key)| {
            Some(key.as_slice()) == tombstone.key && (*next == offset || *gap == (*next..offset))
        })
    }
}

/// Whether a table has a key, and rows from change events in this topic.
pub fn has_events_from(table: &MessageTable, topic: &str) -> bool {
    let state = &table.state;
    table.is_selected
        && table.has_columns()
        && !state.has_plain_rows
        && !state.columns.key.is_empty()
        && state.topics.contains(topic)
}

/// Returns the types that a tombstone's key declares, in Connect's wrapper or by its schema in a registry.
pub fn declared_key_types(
    tombstone: &Message,
    described: Option<&Described>,
    format: Format,
    limits: Limits,
    schemas: &mut SchemaCache,
) -> Result<SharedDeclarations> {
    if let Some(key) = described {
        return Ok(if let Content::Json(_, declared) = key.read_value(format, None, limits)? {
            declared
        } else {
            None
        });
    }
    let key = tombstone.key.and_then(|key| JsonObject::parse(message_text(key).ok()?).ok());
    match key.filter(JsonObject::is_connect_wrapper).and_then(|wrapper| wrapper.get("schema")) {
        Some(schema) => connect::read_schema(schema, schemas),
        None => Ok(None),
    }
}

/// Returns the delete event that a tombstone stands for, or `None` if the lake cannot have its row.
pub fn delete_event<'a>(
    tables: &MessageTables,
    topic: &str,
    key: Option<&JsonObject<'a>>,
    declared: SharedDeclarations,
    format: Format,
) -> Result<Option<Event<'a>>> {
    let mut candidates = tables.iter().filter(|table| has_events_from(table, topic) && may_be_named_by(table, key));
    let Some(table) = candidates.next() else { return Ok(None) };
    let unknown_row = || {
        Error::data("it is a tombstone without its delete event, and its key does not identify a row of one table")
            .help("raise the topic's min.compaction.lag.ms, and have the producer send all rows again")
    };
    let key = key.filter(|_| candidates.next().is_none()).ok_or_else(unknown_row)?;
    let columns = &table.state.columns;
    let (action, declarations) = if columns.plain_ids.is_some() {
        (read_delete(None, Some(&*key.string("id").ok_or_else(unknown_row)?))?, None)
    } else {
        let member = |name: &String| key.0.iter().find(|(member, _)| **member == **name).cloned();
        let row = columns.key.iter().map(member).collect::<Option<Vec<_>>>().ok_or_else(unknown_row)?;
        let of_key = |declared: Arc<Declarations>| {
            let mut declared = Declarations::clone(&declared);
            declared.columns.retain(|name, _| columns.key.contains(name));
            Arc::new(declared)
        };
        let declarations = match declared.or_else(|| table.applied_declarations.clone()) {
            None if format.is_described() && format != Format::DebeziumAvro => Some(key_declarations(columns)),
            declared => declared.map(of_key),
        };
        (Action::Rows(vec![RowChange::delete(JsonObject(row))]), declarations)
    };
    Ok(Some(Event {
        database: Some(table.named_database().to_owned().into()),
        producer: table.state.producer.clone(),
        declarations,
        ..Event::new(Some(table.id.table.clone().into()), action)
    }))
}

/// Where tables share a topic, inlet's sink and Debezium's routing put the table's name into the message key.
fn may_be_named_by(table: &MessageTable, key: Option<&JsonObject>) -> bool {
    let named = |member: &str| key?.string(member).filter(|_| !table.state.columns.key.iter().any(|key| key == member));
    let own = format!("{}.{}", table.named_database(), table.id.table);
    let name = named("TableId").or_else(|| named("__dbz__physicalTableIdentifier"));
    name.is_none_or(|name| name.strip_suffix(own.as_str()).is_some_and(|rest| rest.is_empty() || rest.ends_with('.')))
}
