//! The types that sources, the pipeline and sinks share: table schemas, column types, change batches and positions.

mod batch;
mod builder;
mod cascade;
mod column_builder;
mod convert;
mod data_type;
mod datum;
mod digits;
mod event;
mod merge;
mod numeral;
mod precision;
mod saved_state;
mod schema;
mod text;

pub use batch::{Absent, ChangeBatch, Logged, OldRows, RowKind};
pub use builder::{BatchBuilder, repeated};
pub use cascade::{Action, Cascade, Cause, Collation, Reference};
pub use column_builder::{ColumnBuilder, children};
pub use convert::convert;
pub use data_type::DataType;
pub use datum::{Datum, shortest_width, signed_big_endian};
pub use digits::{parse_decimal, parse_digits, parse_scientific};
pub use event::{Alteration, Change, CheckpointId, Origin, Position, SizeEstimate, SourceState};
pub use merge::{MergeRules, common_type, merged_column};
pub use numeral::{Numeral, Spelling};
pub use precision::{Digits, EXACT_IN_DOUBLE, MAX_PRECISION};
pub use saved_state::SavedState;
pub use schema::{Column, DEAD_LETTERS, Size, TableSchema, UNFIT, is_reserved_name, is_unfit};
pub use text::{hex, printable, text_of, texts_of, write_json, write_json_string, write_separated};

pub use crate::table_id::TableId;
