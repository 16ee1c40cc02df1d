//! The words that sources, the pipeline and sinks share: tables, types, batches of changes and positions.

mod batch;
mod builder;
mod cascade;
mod data_type;
mod datum;
mod event;
mod schema;
mod text;

pub use batch::{Absent, ChangeBatch, RowKind};
pub use builder::{BatchBuilder, repeated};
pub use cascade::{Action, Cascade, Cause, Collation, Reference};
pub use data_type::DataType;
pub use datum::{Datum, signed_big_endian};
pub use event::{Alteration, Change, CheckpointId, Origin, Position, SizeEstimate, SourceState};
pub use schema::{Column, TableId, TableSchema, is_reserved_name};
pub use text::{text_of, texts_of, write_json, write_json_string, write_separated};
