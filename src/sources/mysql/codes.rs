//! The binlog's numeric codes for event types, column types and the status variables of a query event.

pub mod event {
    pub const QUERY: u8 = 2;
    pub const STOP: u8 = 3;
    pub const ROTATE: u8 = 4;
    pub const INTEGER_VARIABLE: u8 = 5;
    pub const APPEND_BLOCK: u8 = 9;
    pub const DELETE_FILE: u8 = 11;
    pub const RANDOM_SEED: u8 = 13;
    pub const USER_VARIABLE: u8 = 14;
    pub const FORMAT_DESCRIPTION: u8 = 15;
    pub const COMMIT: u8 = 16;
    pub const BEGIN_LOAD_QUERY: u8 = 17;
    pub const EXECUTE_LOAD_QUERY: u8 = 18;
    pub const TABLE_MAP: u8 = 19;
    pub const INSERT_ROWS_V1: u8 = 23;
    pub const UPDATE_ROWS_V1: u8 = 24;
    pub const DELETE_ROWS_V1: u8 = 25;
    pub const INCIDENT: u8 = 26;
    pub const HEARTBEAT: u8 = 27;
    pub const IGNORABLE: u8 = 28;
    pub const ROWS_QUERY: u8 = 29;
    pub const INSERT_ROWS: u8 = 30;
    pub const UPDATE_ROWS: u8 = 31;
    pub const DELETE_ROWS: u8 = 32;
    pub const GTID: u8 = 33;
    pub const ANONYMOUS_GTID: u8 = 34;
    pub const PREVIOUS_GTIDS: u8 = 35;
    pub const TRANSACTION_CONTEXT: u8 = 36;
    pub const VIEW_CHANGE: u8 = 37;
    pub const XA_PREPARE: u8 = 38;
    /// An update that may hold JSON diffs.
    pub const PARTIAL_UPDATE_ROWS: u8 = 39;
    pub const COMPRESSED_TRANSACTION: u8 = 40;
    pub const TAGGED_GTID: u8 = 42;

    // Only MariaDB has the remaining types.
    pub const ANNOTATE_ROWS: u8 = 160;
    pub const BINLOG_CHECKPOINT: u8 = 161;
    pub const MARIADB_GTID: u8 = 162;
    pub const GTID_LIST: u8 = 163;
    pub const START_ENCRYPTION: u8 = 164;
    pub const COMPRESSED_QUERY: u8 = 165;
    pub const COMPRESSED_INSERT_ROWS_V1: u8 = 166;
    pub const COMPRESSED_UPDATE_ROWS_V1: u8 = 167;
    pub const COMPRESSED_INSERT_ROWS: u8 = 169;
    pub const COMPRESSED_UPDATE_ROWS: u8 = 170;
    pub const COMPRESSED_DELETE_ROWS: u8 = 171;

    /// Whether the event holds inserted, updated or deleted rows.
    pub fn has_rows(code: u8) -> bool {
        matches!(code, INSERT_ROWS_V1..=DELETE_ROWS_V1 | INSERT_ROWS..=DELETE_ROWS | PARTIAL_UPDATE_ROWS)
            || has_compressed_rows(code)
    }

    pub fn has_compressed_rows(code: u8) -> bool {
        (COMPRESSED_INSERT_ROWS_V1..=COMPRESSED_DELETE_ROWS).contains(&code)
    }

    /// Whether the event holds a statement, rows, or the table map that rows need.
    pub fn has_changes(code: u8) -> bool {
        matches!(code, QUERY | COMPRESSED_QUERY | TABLE_MAP | COMPRESSED_TRANSACTION) || has_rows(code)
    }

    /// Whether the event only frames other events or gives context to a statement. The driver yields the contents of a
    /// compressed transaction after its wrapper.
    pub fn needs_no_handling(code: u8) -> bool {
        let is_context = matches!(
            code,
            INTEGER_VARIABLE | RANDOM_SEED | USER_VARIABLE | BEGIN_LOAD_QUERY | APPEND_BLOCK | DELETE_FILE
        );
        let is_remark = matches!(code, IGNORABLE | ROWS_QUERY | ANNOTATE_ROWS | TRANSACTION_CONTEXT | VIEW_CHANGE);
        let is_framing = matches!(
            code,
            STOP | PREVIOUS_GTIDS | GTID_LIST | BINLOG_CHECKPOINT | START_ENCRYPTION | COMPRESSED_TRANSACTION
        );
        is_context || is_remark || is_framing
    }
}

pub mod column {
    pub const TINYINT: u8 = 1;
    pub const SMALLINT: u8 = 2;
    pub const INT: u8 = 3;
    pub const FLOAT: u8 = 4;
    pub const DOUBLE: u8 = 5;
    pub const BIGINT: u8 = 8;
    pub const MEDIUMINT: u8 = 9;
    pub const DATE: u8 = 10;
    pub const YEAR: u8 = 13;
    pub const VARCHAR: u8 = 15;
    pub const BIT: u8 = 16;
    pub const TIMESTAMP: u8 = 17;
    pub const DATETIME: u8 = 18;
    pub const TIME: u8 = 19;
    pub const COMPRESSED_BLOB: u8 = 140;
    pub const COMPRESSED_VARCHAR: u8 = 141;
    pub const VECTOR: u8 = 242;
    pub const JSON: u8 = 245;
    pub const DECIMAL: u8 = 246;
    pub const ENUM: u8 = 247;
    pub const SET: u8 = 248;
    /// TEXT has this code too.
    pub const BLOB: u8 = 252;
    pub const CHAR: u8 = 254;
    pub const GEOMETRY: u8 = 255;
}

pub mod status_variable {
    pub const FLAGS: u8 = 0;
    pub const SQL_MODE: u8 = 1;
    pub const AUTO_INCREMENT: u8 = 3;
    pub const CHARSETS: u8 = 4;
    pub const TIME_ZONE: u8 = 5;
    pub const CATALOG: u8 = 6;
    pub const TIME_NAMES: u8 = 7;
    pub const DATABASE_CHARSET: u8 = 8;
    pub const TABLES_TO_UPDATE: u8 = 9;
    pub const SOURCE_DATA_WRITTEN: u8 = 10;
    pub const INVOKER: u8 = 11;
    pub const DATABASES: u8 = 12;
}
