//! Reads the fields of binlog events that the driver leaves unparsed or parses wrongly. Row events are read in
//! `row_events.rs`.

use std::borrow::Cow;

use mysql_async::binlog::events::{self, Event, QueryEvent, StatusVarVal};
use mysql_async::binlog::{BinlogChecksumAlg, StatusVarKey};

use super::charset::Charsets;
use super::codes::event::{COMPRESSED_QUERY, has_changes};
use super::codes::status_variable as variable;
use super::connection::Connection;
use super::mariadb;
use super::position::{FilePosition, Gtid};
use super::values::little_endian;
use crate::error::{Error, Result};
use crate::sources::mysql_dialect::sql::{SqlMode, Statement, classify, classify_row_move};

/// Whether an event fails its checksum. Neither the server nor the driver verifies checksums, so inlet does so for the
/// events that hold rows and statements.
pub fn fails_checksum(event: &Event) -> bool {
    const HEADER_AND_CHECKSUM: usize = 19 + 4;
    has_changes(event.header().event_type_raw())
        // Events inside a compressed transaction have no checksum.
        && event.header().event_size() as usize == event.data().len() + HEADER_AND_CHECKSUM
        && event.checksum() != Some(event.calc_checksum(BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32).to_le_bytes())
}

pub fn unreadable_event(event: &Event, cause: impl std::fmt::Display) -> Error {
    Error::data(format!(
        "the log has an event of type {} that cannot be read: {cause}",
        event.header().event_type_raw()
    ))
    .help("sync into a new warehouse, and report this")
}

pub fn gtid_of(event: &events::GtidEvent) -> Gtid {
    let tag = event.tag().map(|tag| tag.to_string()).unwrap_or_default();
    Gtid { origin: (uuid::Uuid::from_bytes(event.sid()), tag), number: event.gno() }
}

pub fn statement_text<'a>(event: &Event, query: &'a QueryEvent) -> Result<Cow<'a, [u8]>> {
    match event.header().event_type_raw() {
        // This is the code of MariaDB's compressed query event.
        COMPRESSED_QUERY => {
            mariadb::inflate(query.query_raw()).map(Cow::Owned).ok_or_else(|| unreadable_event(event, "it is damaged"))
        }
        _ => Ok(query.query_raw().into()),
    }
}

/// Classifies the statement of a query event. `sql` is in the character set of the client that sent it.
pub async fn read_statement(
    connection: &mut Connection,
    charsets: &mut Charsets,
    event: &QueryEvent<'_>,
    sql: &[u8],
) -> Result<(Statement, SqlMode)> {
    let (mut mode, mut charset) = (SqlMode::default(), None);
    for key in [StatusVarKey::SqlMode, StatusVarKey::Charset] {
        match event.status_vars().get_status_var(key).as_ref().map(|variable| variable.get_value()) {
            Some(Ok(StatusVarVal::SqlMode(bits))) => mode = SqlMode(bits.0),
            Some(Ok(StatusVarVal::Charset { charset_client, .. })) if !sql.is_ascii() => {
                charset = charsets.charset_of_collation(charset_client)
            }
            _ => {}
        }
    }
    let charset = charsets.get(connection, charset.as_deref().unwrap_or("utf8mb4")).await?;
    let text = charset.decode(sql);
    let statement = classify(&text.clone().unwrap_or_else(|| String::from_utf8_lossy(sql)), &event.schema(), mode);
    if matches!(statement, Statement::Alter(..) | Statement::Redefine { .. })
        && event.error_code() == 0
        && !mode.reinterprets_values()
        && let Some(exact) = text.as_ref().and_then(|text| classify_row_move(text, &event.schema(), mode))
    {
        return Ok((exact, mode));
    }
    // The server also logs a statement that failed partway, if it has already changed something.
    let statement = match statement {
        Statement::Alter(table, _) if text.is_none() || event.error_code() != 0 || mode.reinterprets_values() => {
            Statement::Redefine { tables: vec![table], renames: true }
        }
        Statement::Drop(tables) if event.error_code() != 0 => Statement::Redefine { tables, renames: false },
        statement => statement,
    };
    Ok((statement, mode))
}

/// Returns the databases that a statement has used, including through triggers and routines, in lower case. MySQL lists
/// up to 16 of them in the event's status variables. The driver misreads that list, so it is parsed here.
pub fn used_databases(mut variables: &[u8]) -> Option<Vec<String>> {
    const TOO_MANY: u8 = 254;
    loop {
        let key = *variables.split_off_first()?;
        let text_size = |from: usize| variables.get(from).map(|length| 1 + usize::from(*length));
        // The variables before the list are skipped. Each variable's key determines the length of its value.
        let length = match key {
            variable::TIME_NAMES | variable::DATABASE_CHARSET => 2,
            variable::FLAGS | variable::AUTO_INCREMENT | variable::SOURCE_DATA_WRITTEN => 4,
            variable::CHARSETS => 6,
            variable::SQL_MODE | variable::TABLES_TO_UPDATE => 8,
            variable::TIME_ZONE | variable::CATALOG => text_size(0)?,
            variable::INVOKER => text_size(0)? + text_size(text_size(0)?)?,
            variable::DATABASES => {
                let (count, names) = variables.split_first().filter(|(count, _)| **count != TOO_MANY)?;
                let names = names.split(|byte| *byte == 0).take((*count).into());
                return Some(names.map(|name| String::from_utf8_lossy(name).to_lowercase()).collect());
            }
            _ => return None,
        };
        variables.split_off(..length)?;
    }
}

/// Returns the position at which the binlog continues after a rotate event.
pub fn position_after_rotate(event: &Event) -> Result<FilePosition> {
    let parts = without_checksum(event).split_at_checked(8);
    let (offset, name) = parts.ok_or_else(|| unreadable_event(event, "it is too short"))?;
    Ok(FilePosition::new(String::from_utf8_lossy(name).into_owned(), little_endian(offset)))
}

/// Returns the event's body without its checksum. MariaDB sends the first rotate event before it announces that events
/// have checksums, so the driver leaves the checksum on that event.
fn without_checksum(event: &Event) -> &[u8] {
    let Some((body, checksum)) = event.data().split_last_chunk() else { return event.data() };
    let (header, mut crc) = (event.header(), flate2::Crc::new());
    crc.update(&header.timestamp().to_le_bytes());
    crc.update(&[header.event_type_raw()]);
    [header.server_id(), header.event_size(), header.log_pos()]
        .iter()
        .for_each(|field| crc.update(&field.to_le_bytes()));
    crc.update(&header.flags_raw().to_le_bytes());
    crc.update(body);
    if crc.sum().to_le_bytes() == *checksum { body } else { event.data() }
}
