//! Converts *late rows*, which were written before an `ALTER TABLE` but are read after it, because they are in another
//! partition. A table remembers its statements, and applies them to each late row.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ddl::{ColumnChange, name_after};
use super::declared::{Declarations, DeclaredType};
use super::event::{Action, Event, Name, OmittedColumns, RowImage};
use super::message::{Message, MessagePosition};
use super::object::JsonObject;
use crate::changelog::TableId;
use crate::connector::masks::Masks;
use crate::environment::Millis;
use crate::error::{Error, Result};

/// Timestamps that are closer than this do not prove an order. For example, Canal sends a batch of changes to one
/// partition after the other.
pub const TIMESTAMP_TOLERANCE: Duration = Duration::from_secs(1);

/// An `ALTER TABLE` that has been read from a queue.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PastStatement {
    topic: String,
    partition: i32,
    /// Only Kafka's messages have one.
    offset: Option<i64>,
    pub time: Millis,
    changes: Vec<ColumnChange>,
}

fn offset_of(message: &Message) -> Option<i64> {
    if let MessagePosition::Offset { offset, .. } = message.position { Some(offset) } else { None }
}

impl PastStatement {
    /// Returns `None` for a file, whose lines are in order. The default of a hidden column is left out, because
    /// checkpoints store the statement.
    pub fn new(changes: &[ColumnChange], message: &Message, is_hidden: impl Fn(&str) -> bool) -> Option<Self> {
        let without_hidden = |change: &ColumnChange| match change {
            ColumnChange::Add { name, default: Some(_) } if is_hidden(name) => {
                vec![ColumnChange::Add { name: name.clone(), default: None }, ColumnChange::Unknown]
            }
            change => vec![change.clone()],
        };
        Some(Self {
            topic: message.origin.to_owned(),
            partition: message.position.partition()?,
            offset: offset_of(message),
            time: message.time?,
            changes: changes.iter().flat_map(without_hidden).collect(),
        })
    }

    /// Whether this message carried the statement.
    pub fn is_in(&self, message: &Message) -> bool {
        self.is_in_partition_of(message)
            && self.offset.is_some()
            && (self.offset, Some(self.time)) == (offset_of(message), message.time)
    }

    fn is_in_partition_of(&self, message: &Message) -> bool {
        message.position.partition() == Some(self.partition) && message.origin == self.topic
    }

    /// Whether the statement came after the message, if their positions or times prove the order.
    #[inline]
    fn follows_by_position(&self, message: &Message) -> Option<bool> {
        match message.time {
            Some(time) if time > self.time.plus(TIMESTAMP_TOLERANCE) => Some(false),
            _ if self.is_in_partition_of(message) => Some(offset_of(message) < self.offset),
            Some(time) => (time.plus(TIMESTAMP_TOLERANCE) < self.time).then_some(true),
            None => Some(false),
        }
    }

    /// Whether the statement came after the event, if the event's columns prove the order. A name proves nothing if
    /// `all` of the table's statements mention it more than once.
    fn follows_by_columns(&self, event: &Event, all: &[PastStatement]) -> Option<bool> {
        let (row, is_update) = first_row(event)?;
        let has_all_columns = match event.omitted_columns {
            OmittedColumns::Null => true,
            OmittedColumns::Unchanged => !is_update,
            OmittedColumns::UnchangedOrNull => false,
        };
        let row_has = |name: &str| {
            let changes = all.iter().flat_map(|statement| &statement.changes);
            let names = changes.flat_map(|change| change.old_name().into_iter().chain(change.new_name()));
            let is_unique = names.filter(|other| other.eq_ignore_ascii_case(name)).count() == 1;
            Some(has_member(row, name)).filter(|has| is_unique && (*has || has_all_columns))
        };
        self.changes.iter().find_map(|change| {
            change.old_name().and_then(row_has).or_else(|| change.new_name().and_then(row_has).map(|has| !has))
        })
    }
}

/// Returns the event's first row, and whether it is from an update. All rows of an event have the same columns.
pub fn first_row<'e, 'a>(event: &'e Event<'a>) -> Option<(&'e JsonObject<'a>, bool)> {
    let Action::Rows(changes) = &event.action else { return None };
    let change = changes.first()?;
    let RowImage::Json(row) = change.after.as_ref().or(change.before.as_ref())? else { return None };
    Some((row, change.is_update))
}

fn has_member(row: &JsonObject, name: &str) -> bool {
    row.0.iter().any(|(member, _)| member.eq_ignore_ascii_case(name))
}

/// Returns the index of the first statement that came after the event's rows, or `None` if the rows are not late.
#[inline]
pub fn first_statement_after(statements: &[PastStatement], event: &Event, message: &Message) -> Option<usize> {
    if statements.last()?.follows_by_position(message) == Some(false) || first_row(event).is_none() {
        return None;
    }
    statements.iter().position(|statement| {
        let proven = statement.follows_by_position(message).or_else(|| statement.follows_by_columns(event, statements));
        proven.unwrap_or(message.time < Some(statement.time))
    })
}

/// Returns the name that a column has after all these statements, or `None` if one of them drops it.
fn final_name<'a>(statements: &'a [PastStatement], name: &'a str) -> Option<&'a str> {
    statements.iter().try_fold(name, |name, statement| name_after(&statement.changes, name))
}

/// Converts the late rows of one table. It must be replaced whenever the table's statements change.
#[derive(Default)]
pub struct LateRows {
    /// For each conversion that has been checked, the number of its statements.
    checked: BTreeSet<usize>,
    /// The last declarations that were converted, the number of statements, and the result.
    last_declarations: Option<(Arc<Declarations>, usize, Arc<Declarations>)>,
}

impl LateRows {
    /// Makes the event what it would have been after the `statements`, which are the last ones of the table.
    pub fn convert<'a>(
        &mut self,
        id: &TableId,
        event: &mut Event<'a>,
        statements: &'a [PastStatement],
        masks: &Masks,
    ) -> Result<()> {
        if !self.checked.contains(&statements.len()) {
            check_conversion(id, statements, masks)?;
            self.checked.insert(statements.len());
        }
        if let Action::Rows(changes) = &mut event.action {
            for image in changes.iter_mut().flat_map(|change| [&mut change.before, &mut change.after]) {
                if let Some(RowImage::Json(row)) = image {
                    statements.iter().for_each(|statement| convert_row(row, &statement.changes));
                }
            }
        }
        for name in event.key.iter_mut().flatten() {
            *name = final_name(statements, name).unwrap_or(name).to_owned().into();
        }
        event.declarations = event.declarations.take().map(|declared| self.convert_declarations(declared, statements));
        Ok(())
    }

    fn convert_declarations(&mut self, declared: Arc<Declarations>, statements: &[PastStatement]) -> Arc<Declarations> {
        if let Some((original, count, converted)) = &self.last_declarations
            && Arc::ptr_eq(original, &declared)
            && *count == statements.len()
        {
            return converted.clone();
        }
        let mut converted = Declarations::clone(&declared);
        for PastStatement { changes, .. } in statements {
            let columns = std::mem::take(&mut converted.columns).into_iter();
            converted.columns =
                columns.filter_map(|(name, column)| Some((name_after(changes, &name)?.to_owned(), column))).collect();
            for change in changes {
                if let ColumnChange::Add { name, default: Some(default) } = change {
                    let column = || DeclaredType::plain(default.data_type.clone());
                    converted.columns.entry(name.clone()).or_insert_with(column);
                }
            }
        }
        let converted = Arc::new(converted);
        self.last_declarations = Some((declared, statements.len(), converted.clone()));
        converted
    }
}

/// Refuses to reveal a hidden column under its new name. Its mask has followed the rename only if the table already had
/// rows. Also warns about values that late rows cannot get.
fn check_conversion(id: &TableId, statements: &[PastStatement], masks: &Masks) -> Result<()> {
    for (index, statement) in statements.iter().enumerate() {
        for old in statement.changes.iter().filter_map(ColumnChange::old_name) {
            if let Some(new) = final_name(&statements[index..], old)
                && masks.hides(Some(id), old)
                && !masks.hides(Some(id), new)
            {
                return Err(Error::setup(format!("the hidden column {id}.{old} has been renamed to `{new}`")).help(
                    format!("name `{new}` in its place, in --exclude-columns, --hash-columns or the projection"),
                ));
            }
        }
    }
    if let Some(statement) = statements.iter().find(|statement| statement.changes.contains(&ColumnChange::Unknown)) {
        let time = statement.time.rfc3339();
        tracing::warn!("{id}: no message says whether the ALTER TABLE of {time} changed existing rows");
    }
    Ok(())
}

fn convert_row<'a>(row: &mut JsonObject<'a>, changes: &'a [ColumnChange]) {
    row.0.retain_mut(|(name, _)| {
        let is_of_column = |change: &&ColumnChange| change.old_name().is_some_and(|old| old.eq_ignore_ascii_case(name));
        let Some(change) = changes.iter().find(is_of_column) else { return true };
        change.new_name().map(|new| *name = Cow::Borrowed(new)).is_some()
    });
    for change in changes {
        if let ColumnChange::Add { name, default: Some(default) } = change
            && !has_member(row, name)
        {
            row.0.push((Name::Borrowed(name), &default.json));
        }
    }
}
