//! Reads Canal's flat messages. One message can hold many rows. Every value is a string, and the message lists the
//! MySQL type of each column.

use chrono::{NaiveDate, NaiveDateTime};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::ddl::{self, CdcTool};
use super::declared::{self, ANY_DECIMAL, Declarations, DeclaredType, DecodedMember, Encoding, SchemaCache};
use super::event::{Action, DdlTopics, Event, OmittedColumns, RowChange, unapplied_ddl};
use super::lenient;
use super::object::{BorrowedText, JsonObject, into_names, non_empty_name, parse_json_string};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::sources::columns::Cell;
use crate::sources::mysql_dialect::{ColumnType, spatial_text};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct FlatMessage<'a> {
    r#type: BorrowedText<'a>,
    database: Option<BorrowedText<'a>>,
    table: Option<BorrowedText<'a>>,
    data: Option<Vec<JsonObject<'a>>>,
    old: Option<Vec<Option<JsonObject<'a>>>>,
    pk_names: Option<Vec<BorrowedText<'a>>>,
    mysql_type: Option<&'a RawValue>,
    is_ddl: Option<bool>,
    sql: Option<BorrowedText<'a>>,
    #[serde(rename = "_tidb")]
    tidb: Option<TiDb<'a>>,
}

/// The extension that TiCDC adds. If either member is set, the row was too large and the message holds only its key.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct TiDb<'a> {
    only_handle_key: Option<bool>,
    claim_check_location: Option<BorrowedText<'a>>,
}

pub fn recognises(message: &JsonObject) -> bool {
    let Some(kind) = message.string("type") else { return false };
    let data = message.get("data").map(|data| lenient::parse::<Vec<JsonObject>>(data, "list of rows").is_ok());
    match (kind.as_ref(), data) {
        ("INSERT" | "INIT" | "UPDATE" | "DELETE", Some(has_rows)) => {
            has_rows && ["table", "pkNames", "mysqlType", "isDdl", "old"].iter().any(|name| message.has(name))
        }
        _ => (message.has("isDdl") || message.has("pkNames")) && (message.has("data") || message.has("sql")),
    }
}

pub fn read<'a>(json: &'a str, schemas: &mut SchemaCache) -> Result<Option<Event<'a>>> {
    let flat: FlatMessage = lenient::parse(json, "Canal message")?;
    let mut old = flat.old.unwrap_or_default().into_iter();
    let kind = flat.r#type.0.as_ref();
    let only_key = flat
        .tidb
        .is_some_and(|tidb| tidb.only_handle_key == Some(true) || non_empty_name(tidb.claim_check_location).is_some());
    let (database, table, sql) = (non_empty_name(flat.database), non_empty_name(flat.table), non_empty_name(flat.sql));
    let action = match (kind, flat.data) {
        ("INSERT" | "UPDATE", _) if only_key => Action::Incomplete(
            Error::data(format!("TiCDC has sent only the key of this {kind}, because the row is too large")).help(
                "raise max-message-bytes, set TiCDC's large-message-handle-option to `none`, and change the row again",
            ),
        ),
        ("INSERT" | "INIT", Some(rows)) => Action::Rows(rows.into_iter().map(RowChange::insert).collect()),
        ("UPDATE", Some(rows)) => Action::Rows(
            rows.into_iter().map(|row| RowChange::update_with_partial_old(old.next().flatten(), row)).collect(),
        ),
        ("DELETE", Some(rows)) => Action::Rows(rows.into_iter().map(RowChange::delete).collect()),
        ("DELETE", None) if old.len() > 0 => Action::Rows(old.flatten().map(RowChange::delete).collect()),
        ("INSERT" | "INIT" | "UPDATE" | "DELETE", None) => {
            return Err(Error::data(format!("the {kind} has no `data`")));
        }
        ("TRUNCATE", _) => Action::Truncate,
        ("ERASE", _) => Action::Drop,
        ("ALTER" | "RENAME" | "QUERY", _) if let Some(sql) = &sql => {
            let event = ddl::read(sql, database, table, CdcTool::Canal);
            return Ok(event.filter(|event| kind != "QUERY" || !matches!(event.action, Action::Warn(_))));
        }
        ("ALTER" | "RENAME", _) => unapplied_ddl(kind),
        ("QUERY" | "GTID" | "XACOMMIT" | "MHEARTBEAT" | "TIDB_WATERMARK", _) => return Ok(None),
        _ if flat.is_ddl == Some(true) => return Ok(None),
        _ => return Err(Error::data(format!("`{kind}` is not a type of Canal's that can be applied"))),
    };
    let declarations =
        flat.mysql_type.map(|types| schemas.get_or_parse(types.get(), parse_declarations)).transpose()?.flatten();
    let (key, omitted_columns) = (into_names(flat.pk_names), OmittedColumns::Unchanged);
    Ok(Some(Event {
        database,
        key,
        declarations,
        omitted_columns,
        ignores_case: true,
        ddl_topics: DdlTopics::Any,
        ..Event::new(table, action)
    }))
}

fn parse_declarations(types: &str) -> Result<Option<Declarations>> {
    let declare = |(column, json): (std::borrow::Cow<str>, &str)| {
        (
            column.into_owned(),
            parse_json_string(json)
                .and_then(|spelled| parse_mysql_type(&spelled))
                .unwrap_or(DeclaredType::plain(DataType::String)),
        )
    };
    Ok(Some(Declarations {
        columns: JsonObject::parse(types)?.0.into_iter().map(declare).collect(),
        is_plain_row: false,
    }))
}

/// Parses a MySQL type as Canal spells it. Returns `None` for a type whose values are kept as text.
fn parse_mysql_type(spelled: &str) -> Option<DeclaredType> {
    let (word, rest) = spelled.split_at(spelled.find(['(', ' ']).unwrap_or(spelled.len()));
    let word = match word.to_ascii_lowercase().as_str() {
        // TiCDC leaves out the precision and the scale.
        "decimal" | "numeric" | "fixed" | "dec" if !rest.starts_with('(') => {
            return Some(DeclaredType {
                lake_type: ANY_DECIMAL,
                encoding: Encoding::Canal(ColumnType::parse_str("decimal")?),
            });
        }
        "fixed" | "dec" => "decimal",
        "real" => "double",
        "serial" => "bigint unsigned",
        _ => word,
    };
    ColumnType::parse_str(&format!("{word}{rest}")).map(declared_type_of)
}

pub fn declared_type_of(kind: ColumnType) -> DeclaredType {
    let lake_type = match kind {
        // Canal does not say in which time zone it has written a TIMESTAMP.
        ColumnType::Timestamp { .. } => DataType::Timestamp,
        _ => kind.lake_type(false, false),
    };
    DeclaredType { lake_type, encoding: Encoding::Canal(kind) }
}

/// Decodes one value. Canal takes its types from a catalog that can be out of date, so a value that does not match its
/// type stays text.
pub fn decode_value<'a>(kind: &ColumnType, lake: &'a DataType, json: &'a str) -> Option<DecodedMember<'a>> {
    decode_typed_value(kind, lake, json).or_else(|| declared::decode_inferred(json))
}

fn decode_typed_value<'a>(kind: &ColumnType, lake: &'a DataType, json: &'a str) -> Option<DecodedMember<'a>> {
    let Some(text) = parse_json_string(json) else { return declared::decode_plain(json, lake) };
    // Canal reads bytes as ISO 8859-1.
    let bytes = || text.chars().map(|character| u8::try_from(character).ok()).collect::<Option<Vec<u8>>>();
    let is_zero = || text.starts_with("0000-00-00") && !text.contains(|character| matches!(character, '1'..='9'));
    let zero_date = || is_zero().then_some(DecodedMember::ZeroDate);
    let value = match (kind, text.parse::<u64>()) {
        (ColumnType::Bit { width: 1 }, Ok(bit)) => Datum::Boolean(bit != 0),
        (ColumnType::Bit { width }, Ok(bits)) => {
            Datum::bytes(bits.to_be_bytes()[8 - usize::from(width.div_ceil(8).min(8))..].to_vec())
        }
        (ColumnType::Enum(_) | ColumnType::Set(_), Ok(number)) => Datum::text(kind.label_text(number)?.into_owned()),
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
        _ if *lake == ANY_DECIMAL => return Some(DecodedMember::Cell(Cell::decimal(text))),
        _ => return declared::decode_plain(json.trim_matches('"'), lake),
    };
    Some(DecodedMember::Cell(Cell::new(value, lake)))
}
