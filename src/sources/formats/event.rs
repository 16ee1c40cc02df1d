//! The content of a message, in a form that is the same for all formats.

use std::borrow::Cow;
use std::sync::Arc;

use bson::RawDocumentBuf;

use super::ddl::ColumnChanges;
use super::declared::Declarations;
use super::message_schema::Record;
use super::object::JsonObject;
use super::producer::Producer;
use crate::changelog::TableId;
use crate::error::{Error, Result};
use crate::kafka_client::{AVRO_MESSAGE_ID_FIELD, MESSAGE_ID_FIELD};

/// The members of a message key that are not columns. Flink CDC puts the table's name in the first. Debezium's topic
/// routing adds the second. inlet's Kafka sink adds one of the last two for a table without a key, so that topic compaction keeps
/// every row.
const NON_COLUMN_KEY_MEMBERS: [&str; 4] =
    ["TableId", "__dbz__physicalTableIdentifier", MESSAGE_ID_FIELD, AVRO_MESSAGE_ID_FIELD];

pub type Name<'a> = Cow<'a, str>;

pub struct Event<'a> {
    pub database: Option<Name<'a>>,
    pub table: Option<Name<'a>>,
    /// Who sent the message, such as a Debezium connector of a certain name.
    pub producer: Producer<'a>,
    pub action: Action<'a>,
    /// The primary key's columns, if the message names them. An empty list means that the table has no key.
    pub key: Option<Vec<Name<'a>>>,
    /// The columns and their types, if the message or its schema declares them.
    pub declarations: Option<Arc<Declarations>>,
    /// The values of a plain row in a binary format. The row's JSON then has only what the message key adds.
    pub record: Option<Record<'a>>,
    /// Whether the message is a tombstone in a topic whose schemas have given the key columns their types.
    pub is_typed_tombstone: bool,
    /// Whether the message is a plain row or a tombstone, and not a change event.
    pub is_plain_row: bool,
    pub omitted_columns: OmittedColumns,
    /// Whether column names are case-insensitive, as in MySQL and Oracle.
    pub ignores_case: bool,
    pub ddl_topics: DdlTopics,
}

/// The topics to which a row's producer may send the `ALTER TABLE` statements of the row's table.
#[derive(Clone, Copy, PartialEq)]
pub enum DdlTopics {
    None,
    Any,
    /// Debezium's schema change topic.
    NamedAfterConnector,
}

/// The meaning of a column that is missing from an update.
#[derive(Clone, Copy, PartialEq)]
pub enum OmittedColumns {
    Null,
    Unchanged,
    /// The column is unchanged, or it is NULL and the producer is configured to leave out NULLs. It counts as NULL if
    /// the old row has it. It also counts as NULL in a table without a key, whose updates hold all columns.
    UnchangedOrNull,
}

pub enum Action<'a> {
    Rows(Vec<RowChange<'a>>),
    /// A row that is not wrapped in a change event, or `None` for a tombstone. It is turned into a [`RowChange`] later,
    /// when its table's key is known. For example, a table without a key stores every such row as a new one.
    PlainRow(Option<JsonObject<'a>>),
    /// An update that holds only the changed fields of a document. It holds an error if those fields cannot be applied.
    PartialUpdate(Result<RowChange<'a>>),
    /// A change whose values the message does not hold. It is a bad message, unless its table is not followed.
    Incomplete(Error),
    /// The creation of a table. It only provides the table's primary key.
    Create,
    Alter(ColumnChanges),
    /// A warning for the user about a change that cannot be applied to the lake.
    Warn(String),
    Truncate,
    Drop,
    DropTables(Vec<TableId>),
    DropDatabase,
    /// Renames tables, each from its old name to its new one, and may change them in other ways too.
    RenameTables(Vec<[TableId; 2]>),
    /// A statement that does nothing but rename tables, one pair of an old and a new name after the other.
    MoveTables {
        renames: Vec<[TableId; 2]>,
        statement: String,
    },
}

impl Action<'_> {
    #[inline]
    pub fn is_removal_or_rename(&self) -> bool {
        matches!(
            self,
            Self::Truncate
                | Self::Drop
                | Self::DropTables(_)
                | Self::DropDatabase
                | Self::RenameTables(_)
                | Self::MoveTables { .. }
        )
    }
}

pub struct RowChange<'a> {
    pub is_update: bool,
    pub before: Option<RowImage<'a>>,
    pub after: Option<RowImage<'a>>,
}

/// The values of a row before or after a change.
pub enum RowImage<'a> {
    /// A row as a JSON object. If two members have the same name, the later one is used.
    Json(JsonObject<'a>),
    Document(RawDocumentBuf),
}

impl<'a> Event<'a> {
    pub fn new(table: Option<Name<'a>>, action: Action<'a>) -> Self {
        Self {
            database: None,
            table,
            producer: Producer::default(),
            action,
            key: None,
            declarations: None,
            record: None,
            is_typed_tombstone: false,
            is_plain_row: false,
            omitted_columns: OmittedColumns::Null,
            ignores_case: false,
            ddl_topics: DdlTopics::None,
        }
    }

    pub fn may_omit_unchanged(&self) -> bool {
        self.omitted_columns != OmittedColumns::Null
    }

    pub fn is_same_name(&self, one: &str, other: &str) -> bool {
        one == other || (self.ignores_case && one.eq_ignore_ascii_case(other))
    }

    /// Copies values from the message key into each row that lacks a value for a key column.
    pub fn complete_keys(&mut self, columns: &[String], message_key: &JsonObject<'a>) {
        let Action::Rows(changes) = &mut self.action else { return };
        for change in changes {
            let Some(RowImage::Json(row)) = change.after.as_mut().or(change.before.as_mut()) else { continue };
            let lacking = |name: &Name| columns.iter().any(|column| column == name) && row.get(name).is_none();
            let members = Vec::from_iter(message_key.0.iter().filter(|(name, _)| lacking(name)).cloned());
            row.0.extend(members);
        }
    }
}

/// Returns the primary key's columns according to Debezium's message key. The list can be empty, which means that the
/// table has no key, only if the message key holds nothing but members that are not columns.
pub fn columns_of_key<'a>(key: &JsonObject<'a>, row: Option<&JsonObject>) -> Vec<Name<'a>> {
    let mut names = key.names();
    names.retain(|name| !NON_COLUMN_KEY_MEMBERS.contains(&name.as_ref()) || row.is_some_and(|row| row.has(name)));
    names
}

impl<'a> RowChange<'a> {
    pub fn insert(row: JsonObject<'a>) -> Self {
        Self { is_update: false, before: None, after: Some(RowImage::Json(row)) }
    }

    pub fn delete(row: JsonObject<'a>) -> Self {
        Self { is_update: false, before: Some(RowImage::Json(row)), after: None }
    }

    pub fn update(before: Option<JsonObject<'a>>, after: JsonObject<'a>) -> Self {
        Self { is_update: true, before: before.map(RowImage::Json), after: Some(RowImage::Json(after)) }
    }

    /// Creates an update from an `old` row that has only the columns that changed.
    pub fn update_with_partial_old(old: Option<JsonObject<'a>>, after: JsonObject<'a>) -> Self {
        Self::update(old.map(|old| after.overlaid_with(old)), after)
    }

    /// Like [`Self::update_with_partial_old`], but a column that only `old` has becomes NULL. See
    /// [`OmittedColumns::UnchangedOrNull`].
    pub fn update_with_omitted_nulls(old: Option<JsonObject<'a>>, mut after: JsonObject<'a>) -> Self {
        for (name, _) in old.iter().flat_map(|old| &old.0) {
            if !after.has(name) {
                after.0.push((name.clone(), "null"));
            }
        }
        Self::update_with_partial_old(old, after)
    }
}

pub fn unapplied_ddl<'a>(statement: &str) -> Action<'a> {
    Action::Warn(unapplied_ddl_warning(statement))
}

/// The warning quotes the statement only up to its first quote or `=`. The rest may contain values of hidden columns.
pub fn unapplied_ddl_warning(statement: &str) -> String {
    let shortened = statement.split_once(['\'', '"', '=']).map(|(start, _)| format!("{start}…"));
    let statement = shortened.as_deref().unwrap_or(statement);
    format!("`{statement:.200}` ran at the source, and no message says whether it changed existing rows")
}
