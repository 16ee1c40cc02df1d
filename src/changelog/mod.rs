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
mod ranges;
mod saved_state;
mod schema;
mod text;

pub use batch::{ChangeBatch, LogMetadata, OldRowCompleteness, RowKind, UnchangedValue};
pub use builder::{BatchBuilder, constant_array};
pub use cascade::{Cascade, CascadingForeignKey, Collation, ParentChange, PostponedChanges, ReferentialAction};
pub use column_builder::{ColumnBuilder, child_fields};
pub use convert::{convert, convert_value, parse_json_value};
pub use data_type::DataType;
pub use datum::{Datum, decode_signed_big_endian, twos_complement_width};
pub use digits::{parse_decimal, parse_digits, parse_scientific};
pub use event::{Alteration, Change, CheckpointId, ColumnOrigin, Position, SizeEstimate, SourceState};
pub use merge::{MergeRules, common_type, merged_column};
pub use numeral::{NumberSpelling, Numeral};
pub use precision::{DigitCounts, MAX_EXACT_DOUBLE_INTEGER, MAX_PRECISION};
pub use ranges::{RowRanges, ValueRange};
pub use saved_state::SavedState;
pub use schema::{
    Column, DEAD_LETTER_DATABASE, DeclaredSize, TableSchema, UNFIT_COLUMN, escape_reserved_name, is_reserved_name,
    is_unfit_column,
};
pub use text::{
    array_to_text, escape_control_chars, hex, value_to_text, write_json, write_json_string, write_separated,
};

pub use crate::table_id::TableId;
