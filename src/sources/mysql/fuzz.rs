//! The fuzz targets of the binlog's row events and statements.

use std::sync::LazyLock;

use super::codes::event::{PARTIAL_UPDATE_ROWS, UPDATE_ROWS};
use super::log::MySqlLog;
use super::log_state::LogState;
use super::row_events::{Cell, ColumnStorage, RowsEvent, TableMap};
use super::table::TableColumn;
use super::{json, json_diff, values};
use crate::changelog::SourceState;
use crate::fuzz::{Target, owned_samples, tagged_samples};
use crate::sources::mysql_dialect::ColumnType;
use crate::sources::mysql_dialect::sql::{SqlMode, Statement, TableDefinition, classify};

/// The input consists of a byte that selects the parser, the length of the parser's first argument, and the arguments.
pub const BINLOG_ROWS: Target = Target {
    samples: || {
        let pair = |tag, first: &[u8], second: &[u8]| [&[tag, first.len() as u8], first, second].concat();
        // An INT, a VARCHAR, a DECIMAL, a DATETIME and a JSON column.
        let map = b"\x01\0\0\0\0\0\0\0\x01d\0\x01t\0\x05\x03\x0f\xf6\x12\xf5\x06\x20\0\x04\x02\x02\x04";
        let image = b"\0\x07\0\0\0\x02hi\x81\x32\x99\xb2\x42\0\0\x05\x02\0\0\0\x04\x01";
        let update = [&b"\x01\0\0\0\0\0\0\0\x02\0\x05\x1f\x1f"[..], image, image].concat();
        // {"a": [1, "x"]}
        let document = b"\0\x01\0\x18\0\x0b\0\x01\0\x02\x0c\0a\x02\0\x0c\0\x05\x01\0\x0c\x0a\0\x01x";
        let differences = b"\x01\x03$.b\x07\x0f\xf6\x04\x04\x02\x81\x32\x02\x0b$.a[last-1]";
        let scalars: [&[u8]; 3] =
            [b"\x0b\0\0\0\0\0\0\xf8\x3f", b"\x0f\x0c\x08\0\0\0\0\0\x42\xb2\x19", b"\x0f\x0b\x08\0\0\0\x01\0\0\0\0"];
        [vec![pair(UPDATE_ROWS, map, &update), pair(b'd', document, differences)], tagged_samples(b'j', &scalars)]
            .concat()
    },
    parse: |input| {
        let pair = || input.get(2..)?.split_at_checked(input[1].into());
        match input.split_first()? {
            (code @ (&UPDATE_ROWS | &PARTIAL_UPDATE_ROWS), _) => {
                pair().and_then(|(map, rows)| decode(*code, map, rows))
            }
            (b'd', _) => pair().and_then(|(document, differences)| json_diff::apply(document, differences)).map(drop),
            (_, document) => json::to_text(document).map(drop),
        }
    },
};

fn decode(code: u8, map: &[u8], event: &[u8]) -> Option<()> {
    let (columns, mut rows) = (TableMap::parse(map)?.columns?, RowsEvent::parse(code, event)?);
    while !rows.images.is_empty() {
        for new in [false, true] {
            let mut cells = Vec::new();
            rows.next_image(new, &columns, &mut cells)?;
            cells.iter().zip(&columns).for_each(|(cell, stored)| decode_as_matching_types(cell, stored));
        }
    }
    Some(())
}

fn decode_as_matching_types(cell: &Cell, stored: &ColumnStorage) {
    const TYPES: &str = "tinyint(1);smallint;mediumint unsigned;int;bigint unsigned;float;double;decimal(4,2);decimal(38,9);\
        decimal(65,30);bit(1);bit(9);binary(4);blob;enum('a','b');set('a','b');json;year;date;datetime;datetime(2);\
        datetime(6);timestamp;timestamp(3);time;time(1);time(4);time(6);geometry;uuid;inet4;inet6";
    static COLUMNS: LazyLock<Vec<TableColumn>> = LazyLock::new(|| {
        let column = |kind: &ColumnType, as_text| {
            let lake = kind.lake_type(as_text, true);
            serde_json::from_value(serde_json::json!({"name": "c", "kind": kind, "lake": lake, "nullable": true})).ok()
        };
        let kinds = TYPES.split(';').filter_map(ColumnType::parse_str);
        let columns =
            Vec::from_iter(kinds.flat_map(|kind| [false, true].map(|as_text| column(&kind, as_text))).flatten());
        assert_eq!(columns.len(), 2 * TYPES.split(';').count());
        columns
    });
    if let Cell::Value(bytes) = cell {
        COLUMNS
            .iter()
            .filter(|column| stored.can_store(&column.kind))
            .for_each(|column| drop(values::decode_not_inlined(column, None, bytes)));
    }
}

pub const DDL: Target = Target {
    samples: || {
        owned_samples(&[
            "ALTER TABLE `a``b` ADD x DECIMAL(9,2) DEFAULT -1.5 COMMENT 'a, \\'b' AFTER id, DROP y, RENAME COLUMN a TO b",
            "/*!40000 ALTER TABLE d.t MODIFY e ENUM('a','b') CHARACTER SET latin1 NOT NULL DEFAULT _utf8'a' FIRST */",
            "ALTER TABLE t ADD CONSTRAINT f FOREIGN KEY (a) REFERENCES p (id) ON DELETE CASCADE, CHANGE a b BIT(3) DEFAULT b'1'",
            "CREATE TABLE t (id INT NOT NULL, at TIMESTAMP(3) DEFAULT CURRENT_TIMESTAMP(3), PRIMARY KEY (id)) ENGINE=InnoDB",
            "UPDATE (a x JOIN b USING (id)), o.c SET n = f((SELECT 1 FROM v))",
            "-- why\nRENAME TABLE t TO old.t, n TO t",
            "SET STATEMENT lock_wait_timeout = 1 FOR ALTER TABLE t EXCHANGE PARTITION p WITH TABLE n",
        ])
    },
    parse: |sql| {
        let sql = String::from_utf8_lossy(sql);
        let is_known = |mode| !matches!(classify(&sql, "shop", mode), Statement::Unknown(_));
        (TableDefinition::parse(&sql, "shop").is_some() | is_known(SqlMode(0)) | is_known(SqlMode(u64::MAX)))
            .then_some(())
    },
};

pub fn restore(state: SourceState) -> Option<()> {
    crate::sources::database::restore::<MySqlLog, LogState>(state).map(drop)
}
