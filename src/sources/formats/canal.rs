//! Canal's flat messages: many rows in one, every value a string, and MySQL's types beside them.

use chrono::{NaiveDate, NaiveDateTime};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::declared::{self, Declarations, Declared, Encoding, Field, Schemas};
use super::event::{Action, Event, RowChange, unapplied_ddl};
use super::object::{self, Object, Text, name, names, string};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::sources::columns::Cell;
use crate::sources::mysql::{Kind, spatial_text};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Flat<'a> {
    r#type: Text<'a>,
    database: Option<Text<'a>>,
    table: Option<Text<'a>>,
    data: Option<Vec<Object<'a>>>,
    old: Option<Vec<Option<Object<'a>>>>,
    pk_names: Option<Vec<Text<'a>>>,
    mysql_type: Option<&'a RawValue>,
    is_ddl: Option<bool>,
    sql: Option<Text<'a>>,
}

pub fn recognises(message: &Object) -> bool {
    let changes_rows = message.string("type").is_some_and(|it| matches!(it.as_ref(), "INSERT" | "UPDATE" | "DELETE"));
    let has_rows = message.get("data").is_some_and(|data| data.starts_with('['));
    (changes_rows && has_rows) || (message.has("type") && (message.has("isDdl") || message.has("pkNames")))
}

pub fn read<'a>(json: &'a str, schemas: &mut Schemas) -> Result<Option<Event<'a>>> {
    let flat: Flat = object::parse(json, "Canal message")?;
    let mut old = flat.old.unwrap_or_default().into_iter();
    let kind = flat.r#type.0.as_ref();
    let action = match (kind, flat.data) {
        ("INSERT" | "INIT", Some(rows)) => Action::Rows(rows.into_iter().map(RowChange::insert).collect()),
        ("UPDATE", Some(rows)) => {
            Action::Rows(rows.into_iter().map(|row| RowChange::update_from(old.next().flatten(), row)).collect())
        }
        ("DELETE", Some(rows)) => Action::Rows(rows.into_iter().map(RowChange::delete).collect()),
        ("DELETE", None) if old.len() > 0 => Action::Rows(old.flatten().map(RowChange::delete).collect()),
        ("INSERT" | "INIT" | "UPDATE" | "DELETE", None) => {
            return Err(Error::data(format!("the {kind} has no `data`")));
        }
        ("TRUNCATE", _) => Action::Truncate,
        ("ERASE", _) => Action::Drop,
        ("ALTER" | "RENAME", _) => unapplied_ddl(&name(flat.sql).unwrap_or(kind.into())),
        ("QUERY" | "GTID" | "XACOMMIT" | "MHEARTBEAT" | "TIDB_WATERMARK", _) => return Ok(None),
        _ if flat.is_ddl == Some(true) => return Ok(None),
        _ => return Err(Error::data(format!("`{kind}` is not a type of Canal's that can be applied"))),
    };
    let declared = flat.mysql_type.map(|types| schemas.get(types.get(), declarations)).transpose()?.flatten();
    let (database, key) = (name(flat.database), names(flat.pk_names));
    Ok(Some(Event { database, key, declared, ignores_case: true, ..Event::new(name(flat.table), action) }))
}

fn declarations(types: &str) -> Result<Option<Declarations>> {
    let declare = |(column, json): (std::borrow::Cow<str>, &str)| {
        let declared = match string(json).and_then(|spelled| kind_of(&spelled)) {
            // Canal does not say in which zone it has written an instant.
            Some(kind @ Kind::Timestamp { .. }) => {
                Declared { lake: DataType::Timestamp, encoding: Encoding::Canal(kind) }
            }
            Some(kind) => Declared { lake: kind.lake_type(false, false), encoding: Encoding::Canal(kind) },
            None => Declared::plain(DataType::String),
        };
        (column.into_owned(), declared)
    };
    Ok(Some(Object::parse(types)?.0.into_iter().map(declare).collect()))
}

/// `None` for text, and for a decimal whose scale is left out.
fn kind_of(spelled: &str) -> Option<Kind> {
    let (word, rest) = spelled.split_at(spelled.find(['(', ' ']).unwrap_or(spelled.len()));
    let word = match word.to_ascii_lowercase().as_str() {
        "decimal" | "numeric" | "fixed" | "dec" if !rest.starts_with('(') => return None,
        "fixed" | "dec" => "decimal",
        "real" => "double",
        "serial" => "bigint unsigned",
        _ => word,
    };
    Kind::of_spelling(&format!("{word}{rest}"))
}

/// Canal's types come from a catalog that can be out of date, so a value that is not of its type stays text.
pub fn field<'a>(kind: &Kind, lake: &'a DataType, json: &'a str) -> Option<Field<'a>> {
    typed(kind, lake, json).or_else(|| declared::inferred(json))
}

fn typed<'a>(kind: &Kind, lake: &'a DataType, json: &'a str) -> Option<Field<'a>> {
    let Some(text) = string(json) else { return declared::plain(json, lake) };
    // Canal reads bytes as ISO 8859-1.
    let bytes = || text.chars().map(|character| u8::try_from(character).ok()).collect::<Option<Vec<u8>>>();
    let no_date =
        || text.starts_with(|it: char| it.is_ascii_digit()).then_some(Field::Nulled("a zero or invalid date"));
    let value = match (kind, text.parse::<u64>()) {
        (Kind::Bit { width: 1 }, Ok(bit)) => Datum::Boolean(bit != 0),
        (Kind::Bit { width }, Ok(bits)) => {
            Datum::bytes(bits.to_be_bytes()[8 - usize::from(width.div_ceil(8).min(8))..].to_vec())
        }
        (Kind::Enum(_) | Kind::Set(_), Ok(number)) => Datum::text(kind.labelled(number)?.into_owned()),
        (Kind::Bytes { padded_to }, _) => {
            let mut bytes = bytes()?;
            bytes.resize(bytes.len().max((*padded_to).into()), 0);
            Datum::bytes(bytes)
        }
        (Kind::Geometry, _) => Datum::text(bytes().and_then(|bytes| spatial_text(&bytes))?),
        (Kind::Date, _) => match text.parse::<NaiveDate>() {
            Ok(date) => Datum::Integer(date.to_epoch_days().into()),
            Err(_) => return no_date(),
        },
        (Kind::DateTime { .. } | Kind::Timestamp { .. }, _) => match NaiveDateTime::parse_from_str(&text, "%F %T%.f") {
            Ok(time) => Datum::Integer(time.and_utc().timestamp_micros()),
            Err(_) => return no_date(),
        },
        _ if *lake == DataType::String => Datum::Text(text),
        _ => return declared::plain(json.trim_matches('"'), lake),
    };
    Some(Field::Cell(Cell::new(value, lake)))
}
