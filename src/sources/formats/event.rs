//! What a message says, in the terms that all formats share.

use std::borrow::Cow;
use std::sync::Arc;

use bson::RawDocumentBuf;

use super::declared::Declarations;
use super::object::Object;

/// Debezium's word for a value that an update left out because it did not change.
pub const UNAVAILABLE: &str = "__debezium_unavailable_value";
/// The member of a message key in which Flink CDC names the table, and the one that Debezium's routing adds.
const NO_COLUMNS: [&str; 2] = ["TableId", "__dbz__physicalTableIdentifier"];

pub type Name<'a> = Cow<'a, str>;

pub struct Event<'a> {
    pub database: Option<Name<'a>>,
    pub table: Option<Name<'a>>,
    pub action: Action<'a>,
    /// The key's columns, if the message tells. An empty list says that there is no key.
    pub key: Option<Vec<Name<'a>>>,
    pub declared: Option<Arc<Declarations>>,
    /// Whether the message is a bare row, and no record of a change. Nothing in it has a special meaning.
    pub is_plain: bool,
    /// Whether a column that an update lacks is unchanged, and not NULL.
    pub sparse: bool,
    /// Whether a column stays the same when its name changes case, as in MySQL and Oracle.
    pub ignores_case: bool,
}

pub enum Action<'a> {
    Rows(Vec<RowChange<'a>>),
    /// Only tells the key.
    Create,
    Truncate,
    Drop,
    /// Something happened that the lake cannot follow, and the user is to hear of it.
    Warn(String),
}

pub struct RowChange<'a> {
    pub is_update: bool,
    pub before: Option<Image<'a>>,
    pub after: Option<Image<'a>>,
}

pub enum Image<'a> {
    /// Of two members with one name, the later counts.
    Json(Object<'a>),
    Document(RawDocumentBuf),
}

impl<'a> Event<'a> {
    pub fn new(table: Option<Name<'a>>, action: Action<'a>) -> Self {
        Self {
            database: None,
            table,
            action,
            key: None,
            declared: None,
            is_plain: false,
            sparse: false,
            ignores_case: false,
        }
    }

    pub fn plain(change: RowChange<'a>, key: Option<&Object<'a>>) -> Self {
        Self { key: key.map(Object::names), is_plain: true, ..Self::new(None, Action::Rows(vec![change])) }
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

    /// `old` has only the columns that changed.
    pub fn update_from(old: Option<Object<'a>>, after: Object<'a>) -> Self {
        Self::update(old.map(|old| after.overlaid(old)), after)
    }
}

pub fn unapplied_ddl<'a>(statement: &str) -> Action<'a> {
    Action::Warn(format!("`{statement:.200}` ran at the source; the rows in the lake stay as their messages left them"))
}

/// Whether this is the placeholder, in the form that Debezium gives it for a column of some type.
#[inline]
pub fn is_unavailable(json: &str) -> bool {
    matches!(
        json,
        "\"__debezium_unavailable_value\""
            | "\"X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==\""
            | "\"5f5f646562657a69756d5f756e617661696c61626c655f76616c7565\""
            | "[\"__debezium_unavailable_value\"]"
            | "[\"X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==\"]"
            | "[\"b68a35a7-17ad-35b3-af2a-ae46edb4545a\"]"
            | "[95,95,100,101,98,101,122,105,117,109,95,117,110,97,118,97,105,108,97,98,108,101,95,118,97,108,117,101]"
            | r#"{"__debezium_unavailable_value":"__debezium_unavailable_value"}"#
            | r#""{\"__debezium_unavailable_value\":\"__debezium_unavailable_value\"}""#
    )
}
