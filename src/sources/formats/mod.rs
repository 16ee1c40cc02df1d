//! The message formats that queues and files share. This module turns each message into changes of a table, and adds or
//! widens columns as the messages require. A message takes effect completely or not at all.

mod avro;
mod canal;
mod change_stream;
mod config;
mod connect;
mod context;
mod ddl;
mod debezium;
mod declared;
mod decoder;
mod dms;
mod document_changes;
mod event;
mod format;
mod framing;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod json_schema;
mod known_fields;
mod late_rows;
mod lookahead;
mod maxwell;
mod message;
mod message_key;
mod message_schema;
mod nested_json;
mod non_finite;
mod object;
mod ogg;
mod placeholder;
mod plain;
mod producer;
mod protobuf;
mod record;
mod record_columns;
mod removal_order;
mod replay;
mod replay_order;
mod row_converter;
mod scanner;
mod state;
mod table;
mod table_key;
mod table_output;
mod table_removals;
mod tables;

pub use config::{FORMAT_KEYS, FormatConfig};
pub use decoder::{Decoder, SavedDecoder};
pub use lookahead::{LookaheadRequest, may_alter_table};
pub use message::{Message, MessagePosition, OtherPartitions};
pub use message_schema::{MessageSchema, MessageSchemas};
pub use non_finite::is_cut_short;
pub use protobuf::protobuf_schema;
pub use removal_order::RereadRequest;
pub use replay::Replay;
