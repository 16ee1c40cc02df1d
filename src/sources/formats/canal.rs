//! Reads Canal's flat messages. One message can hold many rows. Every value is a string, and the message lists the
//! MySQL type of each column.

use chrono::{NaiveDate, NaiveDateTime};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::ddl::{self, Sender};
use super::declared::{self, ANY_DECIMAL, Declarations, Declared, Encoding, Field, Schemas};
use super::event::{Action, Event, LeftOut, RowChange, unapplied_ddl};
use super::object::{self, Object, Text, name, names, string};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::sources::columns::Cell;
use crate::sources::mysql_dialect::{ColumnType, spatial_text};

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
    #[serde(rename = "_tidb")]
    tidb: Option<TiDb<'a>>,
}

/// The extension that TiCDC adds. If either member is set, the row was too large and the message holds only its key.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct TiDb<'a> {
    only_handle_key: Option<bool>,
    claim_check_location: Option<Text<'a>>,
}

pub fn recognises(message: &Object) -> bool {
    let Some(kind) = message.string("type") else { return false };
    let data = message.get("data").map(|data| serde_json::from_str::<Vec<Object>>(data).is_ok());
    match (kind.as_ref(), data) {
        ("INSERT" | "INIT" | "UPDATE" | "DELETE", Some(has_rows)) => {
            has_rows && ["table", "pkNames", "mysqlType", "isDdl", "old"].iter().any(|name| message.has(name))
        }
        _ => (message.has("isDdl") || message.has("pkNames")) && (message.has("data") || message.has("sql")),
    }
}

pub fn read<'a>(json: &'a str, schemas: &mut Schemas) -> Result<Option<Event<'a>>> {
    let flat: Flat = object::parse(json, "Canal message")?;
    let mut old = flat.old.unwrap_or_default().into_iter();
    let kind = flat.r#type.0.as_ref();
    let only_key =
        flat.tidb.is_some_and(|tidb| tidb.only_handle_key == Some(true) || name(tidb.claim_check_location).is_some());
    let (database, table, sql) = (name(flat.database), name(flat.table), name(flat.sql));
    let action = match (kind, flat.data) {
        ("INSERT" | "UPDATE", _) if only_key => Action::Incomplete(
            Error::data(format!("TiCDC has sent only the key of this {kind}, because the row is too large")).help(
                "raise max-message-bytes, set TiCDC's large-message-handle-option to `none`, and change the row again",
            ),
        ),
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
        ("ALTER" | "RENAME" | "QUERY", _) if let Some(sql) = &sql => {
            let event = ddl::read(sql, database, table, Sender::Canal);
            return Ok(event.filter(|event| kind != "QUERY" || !matches!(event.action, Action::Warn(_))));
        }
        ("ALTER" | "RENAME", _) => unapplied_ddl(kind),
        ("QUERY" | "GTID" | "XACOMMIT" | "MHEARTBEAT" | "TIDB_WATERMARK", _) => return Ok(None),
        _ if flat.is_ddl == Some(true) => return Ok(None),
        _ => return Err(Error::data(format!("`{kind}` is not a type of Canal's that can be applied"))),
    };
    let declared = flat.mysql_type.map(|types| schemas.get(types.get(), declarations)).transpose()?.flatten();
    let (key, left_out) = (names(flat.pk_names), LeftOut::Unchanged);
    Ok(Some(Event { database, key, declared, left_out, ignores_case: true, ..Event::new(table, action) }))
}

fn declarations(types: &str) -> Result<Option<Declarations>> {
    let declare = |(column, json): (std::borrow::Cow<str>, &str)| {
        (
            column.into_owned(),
            string(json).and_then(|spelled| declared(&spelled)).unwrap_or(Declared::plain(DataType::String)),
        )
    };
    Ok(Some(Declarations { columns: Object::parse(types)?.0.into_iter().map(declare).collect(), is_plain_row: false }))
}

/// Parses a MySQL type as Canal spells it. Returns `None` for a type whose values are kept as text.
fn declared(spelled: &str) -> Option<Declared> {
    let (word, rest) = spelled.split_at(spelled.find(['(', ' ']).unwrap_or(spelled.len()));
    let word = match word.to_ascii_lowercase().as_str() {
        // TiCDC leaves out the precision and the scale.
        "decimal" | "numeric" | "fixed" | "dec" if !rest.starts_with('(') => {
            return Some(Declared {
                lake: ANY_DECIMAL,
                encoding: Encoding::Canal(ColumnType::of_spelling("decimal")?),
            });
        }
        "fixed" | "dec" => "decimal",
        "real" => "double",
        "serial" => "bigint unsigned",
        _ => word,
    };
    ColumnType::of_spelling(&format!("{word}{rest}")).map(declared_as)
}

pub fn declared_as(kind: ColumnType) -> Declared {
    let lake = match kind {
        // Canal does not say in which time zone it has written a TIMESTAMP.
        ColumnType::Timestamp { .. } => DataType::Timestamp,
        _ => kind.lake_type(false, false),
    };
    Declared { lake, encoding: Encoding::Canal(kind) }
}

/// Decodes one value. Canal takes its types from a catalog that can be out of date, so a value that does not match its
/// type stays text.
pub fn field<'a>(kind: &ColumnType, lake: &'a DataType, json: &'a str) -> Option<Field<'a>> {
    typed(kind, lake, json).or_else(|| declared::inferred(json))
}

fn typed<'a>(kind: &ColumnType, lake: &'a DataType, json: &'a str) -> Option<Field<'a>> {
    let Some(text) = string(json) else { return declared::plain(json, lake) };
    // Canal reads bytes as ISO 8859-1.
    let bytes = || text.chars().map(|character| u8::try_from(character).ok()).collect::<Option<Vec<u8>>>();
    let is_zero = || text.starts_with("0000-00-00") && !text.contains(|character| matches!(character, '1'..='9'));
    let zero_date = || is_zero().then_some(Field::ZeroDate);
    let value = match (kind, text.parse::<u64>()) {
        (ColumnType::Bit { width: 1 }, Ok(bit)) => Datum::Boolean(bit != 0),
        (ColumnType::Bit { width }, Ok(bits)) => {
            Datum::bytes(bits.to_be_bytes()[8 - usize::from(width.div_ceil(8).min(8))..].to_vec())
        }
        (ColumnType::Enum(_) | ColumnType::Set(_), Ok(number)) => Datum::text(kind.labelled(number)?.into_owned()),
        (ColumnType::Bytes { padded_to }, _) => {
            let mut bytes = bytes()?;
            bytes.resize(bytes.len().max((*padded_to).into()), 0);
            Datum::bytes(bytes)
        }
        (ColumnType::Geometry, _) => Datum::text(bytes().and_then(|bytes| spatial_text(&bytes))?),
        (ColumnType::Date, _) => match text.parse::<NaiveDate>() {
            Ok(date) => Datum::Integer(date.to_epoch_days().into()),
            Err(_) => return zero_date(),
        },
        (ColumnType::DateTime { .. } | ColumnType::Timestamp { .. }, _) => {
            match NaiveDateTime::parse_from_str(&text, "%F %T%.f") {
                Ok(time) => Datum::Integer(time.and_utc().timestamp_micros()),
                Err(_) => return zero_date(),
            }
        }
        _ if *lake == DataType::String => Datum::Text(text),
        _ if *lake == ANY_DECIMAL => return Some(Field::Cell(Cell::decimal(text))),
        _ => return declared::plain(json.trim_matches('"'), lake),
    };
    Some(Field::Cell(Cell::new(value, lake)))
}
