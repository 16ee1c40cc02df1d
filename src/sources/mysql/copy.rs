//! Copies a table in chunks of its key. Each chunk is a statement of its own, and takes no lock that blocks a write.

use std::sync::Arc;

use mysql_async::Value;
use mysql_async::prelude::Queryable;
use tokio::time::Instant;

use super::Config;
use super::catalog::{Table, TableColumn};
use super::connection::{Connection, failure, identifier, qualified};
use super::types::Kind;
use super::values::{self, Moment};
use crate::changelog::{DataType, Datum, RowKind};
use crate::error::{Error, Result};
use crate::sources::database::{Bound, CopyJob};
use crate::sources::values::{BadValue, Decoded, parse_decimal, utf8};

/// `visible` is when everything before the copy's start can be seen by a query.
pub async fn copy(config: Arc<Config>, table: Arc<Table>, mut job: CopyJob, visible: Instant) -> Result<()> {
    let mut connection = Connection::open(&config.server).await?;
    tokio::time::sleep_until(visible).await;
    let list = |items: Vec<String>| items.join(", ");
    let relation = format!("{} AS t FORCE INDEX (PRIMARY)", qualified(&job.table));
    let columns = list(table.columns.iter().map(selected).collect());
    let order = list(table.key_columns().map(name).collect());
    let bound_parts = list(table.key_columns().map(bound_part).collect());
    loop {
        let above = job.after.as_ref().map_or(Ok("TRUE".into()), |bound| compare(&table, bound, ">", ">"))?;
        let skipped = config.server.chunk_rows - 1;
        let last_key =
            format!("SELECT {bound_parts} FROM {relation} WHERE {above} ORDER BY {order} LIMIT {skipped}, 1");
        let upper = connection.all::<mysql_async::Row>(&last_key, ()).await?.pop();
        let upper: Option<Bound> = upper.map(|row| (0..row.len()).filter_map(|part| row.get_opt(part)?.ok()).collect());
        let below = upper.as_ref().map_or(Ok("TRUE".into()), |bound| compare(&table, bound, "<", "<="))?;

        // A prepared statement gets its rows in binary, which is exact for floats.
        let sql = format!("SELECT {columns} FROM {relation} WHERE ({above}) AND ({below}) ORDER BY {order}");
        let mut result = connection.conn.exec_iter(sql, ()).await.map_err(failure)?;
        while let Some(row) = result.next().await.map_err(failure)? {
            for (index, column) in table.columns.iter().enumerate() {
                job.rows
                    .put(index, row.as_ref(index).map_or(Err(BadValue::Malformed), |value| decode(column, value)))?;
            }
            job.rows.builder.end_row(RowKind::Insert);
            if job.rows.builder.is_full() {
                job.send_rows().await?;
            }
        }
        if !job.end_chunk(upper).await? {
            return connection.close().await;
        }
    }
}

fn name(column: &TableColumn) -> String {
    format!("t.{}", identifier(&column.name))
}

fn selected(column: &TableColumn) -> String {
    match column.kind {
        // As numbers, these get the same labels as they do from the log.
        Kind::Enum(_) | Kind::Set(_) => format!("CAST({} AS UNSIGNED)", name(column)),
        Kind::Time { .. } => format!("CAST({} AS CHAR)", name(column)),
        _ => name(column),
    }
}

/// An expression for a key column's value, as text that `literal` can turn back into that value.
fn bound_part(column: &TableColumn) -> String {
    let name = name(column);
    match column.kind {
        Kind::Text { .. } | Kind::Bytes { .. } => format!("HEX({name})"),
        Kind::Enum(_) | Kind::Set(_) | Kind::Bit { .. } | Kind::Year => format!("CAST({name} AS UNSIGNED)"),
        Kind::Float | Kind::Double => format!("CAST({name} AS DOUBLE)"),
        _ => name,
    }
}

fn literal(column: &TableColumn, part: &str) -> Result<String> {
    if !part.bytes().all(|byte| byte.is_ascii_hexdigit() || b" +-.:".contains(&byte)) {
        return Err(Error::internal(format!("`{part}` is not a chunk bound")));
    }
    Ok(match &column.kind {
        Kind::Text { charset, collation } => {
            format!("CONVERT(X'{part}' USING {}) COLLATE {}", identifier(charset), identifier(collation))
        }
        Kind::Bytes { .. } => format!("X'{part}'"),
        Kind::Date | Kind::DateTime { .. } | Kind::Timestamp { .. } | Kind::Time { .. } => format!("'{part}'"),
        Kind::Float | Kind::Double if !part.contains('e') => format!("{part}e0"),
        _ => part.to_owned(),
    })
}

/// Compares the key with a bound, column by column, because MySQL uses no index range for a comparison of rows.
fn compare(table: &Table, bound: &Bound, strictly: &str, last: &str) -> Result<String> {
    let parts = table.key_columns().zip(bound).map(|(column, part)| Ok((name(column), literal(column, part)?)));
    let mut parts = parts.collect::<Result<Vec<_>>>()?;
    let (name, value) =
        parts.pop().filter(|_| bound.len() == table.key.len()).ok_or_else(|| Error::internal("a bad chunk bound"))?;
    let wrap = |inner: String, (name, value): &(String, String)| {
        format!("{name} {strictly} {value} OR ({name} = {value} AND ({inner}))")
    };
    Ok(parts.iter().rev().fold(format!("{name} {last} {value}"), wrap))
}

fn decode<'a>(column: &'a TableColumn, value: &'a Value) -> Decoded<'a> {
    match (value, &column.kind, &column.lake) {
        (Value::NULL, ..) => Ok(Datum::Null),
        (Value::Int(number), ..) => values::number(column, (*number).into()),
        (Value::UInt(number), ..) => values::number(column, (*number).into()),
        (Value::Float(number), ..) => Ok(Datum::float(*number)),
        (Value::Double(number), ..) => Ok(Datum::float(*number)),
        (&Value::Date(year, month, day, hour, minute, second, micros), ..) => {
            let date = [year, month.into(), day.into()].map(i64::from);
            Moment { date, time: [hour, minute, second].map(i64::from), micros: micros.into() }.decode(column)
        }
        (Value::Bytes(text), _, DataType::Decimal { scale, .. }) => {
            parse_decimal(text, *scale).map(Datum::Decimal).ok_or(BadValue::Malformed)
        }
        (Value::Bytes(text), Kind::Decimal { .. }, _) => Ok(Datum::text(values::without_zero_fill(utf8(text)?))),
        (Value::Bytes(bytes), _, DataType::Boolean) => Ok(Datum::Boolean(bytes != &[0])),
        (Value::Bytes(bytes), _, DataType::Bytes) => Ok(Datum::bytes(bytes)),
        (Value::Bytes(text), _, DataType::String) => Ok(Datum::text(utf8(text)?)),
        _ => Err(BadValue::Malformed),
    }
}
