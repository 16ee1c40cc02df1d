//! What a message says, in terms that all formats share.

use std::borrow::Cow;
use std::sync::Arc;

use bson::RawDocumentBuf;

use super::ddl::ColumnChanges;
use super::declared::Declarations;
use super::object::Object;
use super::producer::Producer;
use crate::changelog::TableId;
use crate::error::{Error, Result};
use crate::kafka_client::MESSAGE_ID;

/// Members of a message key that are no columns. In the first Flink CDC names the table, Debezium's routing adds the
/// second, and the third keeps the rows of a table without a key apart in a compacted topic.
const NO_COLUMNS: [&str; 3] = ["TableId", "__dbz__physicalTableIdentifier", MESSAGE_ID];

pub type Name<'a> = Cow<'a, str>;

pub struct Event<'a> {
    pub database: Option<Name<'a>>,
    pub table: Option<Name<'a>>,
    pub producer: Producer<'a>,
    pub action: Action<'a>,
    /// The key's columns, if the message tells. An empty list says that there is no key.
    pub key: Option<Vec<Name<'a>>>,
    pub declared: Option<Arc<Declarations>>,
    /// Whether the message is a row or a tombstone, and no record of a change.
    pub is_plain: bool,
    pub left_out: LeftOut,
    /// Whether a column stays the same when its name changes case, as in MySQL and Oracle.
    pub ignores_case: bool,
}

/// What it means that an update lacks a column.
#[derive(Clone, Copy, PartialEq)]
pub enum LeftOut {
    Null,
    Unchanged,
    /// The producer can also be set to leave out NULLs. So the column is NULL if the old row has it, and in a table
    /// without a key, whose updates hold all columns.
    UnchangedOrNull,
}

pub enum Action<'a> {
    Rows(Vec<RowChange<'a>>),
    /// A plain row, or a tombstone. What it does depends on its table's key.
    Plain(Option<Object<'a>>),
    /// An update of a document that has only the fields that changed, or why these cannot be applied.
    Patch(Result<RowChange<'a>>),
    /// A change whose values the message does not hold. It is a bad message, unless its table is not followed.
    Incomplete(Error),
    /// The creation of a table, which only tells its key.
    Create,
    Alter(ColumnChanges),
    /// Something happened that the lake cannot follow, and the user is to hear of it.
    Warn(String),
    Truncate,
    Drop,
    DropTables(Vec<TableId>),
    DropDatabase,
    /// Renames tables, each from its old name to its new one.
    RenameTables(Vec<[TableId; 2]>),
}

impl Action<'_> {
    #[inline]
    pub fn removes_or_renames(&self) -> bool {
        matches!(self, Self::Truncate | Self::Drop | Self::DropTables(_) | Self::DropDatabase | Self::RenameTables(_))
    }
}

pub struct RowChange<'a> {
    pub is_update: bool,
    pub before: Option<Image<'a>>,
    pub after: Option<Image<'a>>,
}

/// The values of a row before or after a change.
pub enum Image<'a> {
    /// A row as a JSON object. Of two members with one name, the later one counts.
    Json(Object<'a>),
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
            declared: None,
            is_plain: false,
            left_out: LeftOut::Null,
            ignores_case: false,
        }
    }

    pub fn is_sparse(&self) -> bool {
        self.left_out != LeftOut::Null
    }

    pub fn is_same_name(&self, one: &str, other: &str) -> bool {
        one == other || (self.ignores_case && one.eq_ignore_ascii_case(other))
    }

    /// Gives a row the key's values from the message key, where it lacks them.
    pub fn complete_keys(&mut self, columns: &[String], message_key: &Object<'a>) {
        let Action::Rows(changes) = &mut self.action else { return };
        for change in changes {
            let Some(Image::Json(row)) = change.after.as_mut().or(change.before.as_mut()) else { continue };
            let lacking = |name: &Name| columns.iter().any(|column| column == name) && row.get(name).is_none();
            let members = Vec::from_iter(message_key.0.iter().filter(|(name, _)| lacking(name)).cloned());
            row.0.extend(members);
        }
    }
}

/// The key's columns, by Debezium's message key. Only a producer that names the table there can say that it has none.
pub fn columns_of_key<'a>(key: &Object<'a>, row: Option<&Object>) -> Vec<Name<'a>> {
    let mut names = key.names();
    names.retain(|name| !NO_COLUMNS.contains(&name.as_ref()) || row.is_some_and(|row| row.has(name)));
    names
}

impl<'a> RowChange<'a> {
    pub fn insert(row: Object<'a>) -> Self {
        Self { is_update: false, before: None, after: Some(Image::Json(row)) }
    }

    pub fn delete(row: Object<'a>) -> Self {
        Self { is_update: false, before: Some(Image::Json(row)), after: None }
    }

    pub fn update(before: Option<Object<'a>>, after: Object<'a>) -> Self {
        Self { is_update: true, before: before.map(Image::Json), after: Some(Image::Json(after)) }
    }

    /// An update in which `old` has only the columns that changed.
    pub fn update_from(old: Option<Object<'a>>, after: Object<'a>) -> Self {
        Self::update(old.map(|old| after.overlaid(old)), after)
    }

    /// Like [`Self::update_from`], for [`LeftOut::UnchangedOrNull`].
    pub fn update_without_nulls(old: Option<Object<'a>>, mut after: Object<'a>) -> Self {
        for (name, _) in old.iter().flat_map(|old| &old.0) {
            if !after.has(name) {
                after.0.push((name.clone(), "null"));
            }
        }
        Self::update_from(old, after)
    }
}

pub fn unapplied_ddl<'a>(statement: &str) -> Action<'a> {
    Action::Warn(unapplied_ddl_warning(statement))
}

/// The warning quotes the statement up to its first string or condition, where values start that may be hidden.
pub fn unapplied_ddl_warning(statement: &str) -> String {
    let cut = statement.split_once(['\'', '"', '=']).map(|(start, _)| format!("{start}…"));
    let statement = cut.as_deref().unwrap_or(statement);
    format!("`{statement:.200}` ran at the source, and no message tells whether it changed old rows")
}
