//! The rows of the upsert benchmark, which `benches/Upserts.java` makes too.

use std::fmt::{Arguments, Write};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Date32Array, Decimal128Array, Float64Array, Int16Array, Int32Array, Int64Array,
    StringArray, StringBuilder, TimestampMicrosecondArray,
};

use crate::changelog::{ChangeBatch, Column, DataType, RowKind, TableSchema};
use crate::error::{Error, Result};

const HEX_DIGITS: &[u8; 16] = b"0123456789abcdef";
const STATUSES: [&str; 5] = ["new", "paid", "packed", "shipped", "returned"];

pub fn schema(has_key: bool) -> TableSchema {
    let columns = [
        ("id", DataType::BigInt),
        ("customer_id", DataType::Int),
        ("status", DataType::String),
        ("quantity", DataType::SmallInt),
        ("price", DataType::Decimal { precision: 12, scale: 2 }),
        ("weight", DataType::Double),
        ("gift", DataType::Boolean),
        ("ship_on", DataType::Date),
        ("created_at", DataType::Timestamp),
        ("email", DataType::String),
        ("token", DataType::String),
        ("note", DataType::String),
    ];
    let columns = columns.map(|(name, data_type)| Column::new(name, data_type));
    TableSchema { columns: columns.into(), key: Vec::from_iter(has_key.then_some(0)) }
}

/// Generates the rows with these row numbers. Each row gets a pseudo-random key below `keys`.
pub fn batch(numbers: Range<u64>, keys: u64) -> Result<ChangeBatch> {
    let (all, count) = (|| numbers.clone(), (numbers.end - numbers.start) as usize);
    let [mut emails, mut tokens, mut notes] =
        [26, 32, 24].map(|bytes| StringBuilder::with_capacity(count, count * bytes));
    for i in all() {
        append(&mut emails, format_args!("customer{}@example.com", i * 7919 % 1_000_003))?;
        let bits = u128::from(split_mix64(!i)) << 64 | u128::from(split_mix64(split_mix64(i)));
        let digits = bits.to_be_bytes().map(|byte| [byte >> 4, byte & 15].map(|digit| HEX_DIGITS[usize::from(digit)]));
        tokens.append_value(str::from_utf8(digits.as_flattened()).map_err(Error::internal)?);
        match i % 4 {
            0 => notes.append_null(),
            _ => append(&mut notes, format_args!("leave parcel {} at door {}", i % 977, i * 13 % 9973))?,
        }
    }
    let prices = Decimal128Array::from_iter_values(all().map(|i| (i * 31 % 999_983).into()));
    let columns: Vec<ArrayRef> = vec![
        Arc::new(Int64Array::from_iter_values(all().map(|i| (split_mix64(i) % keys) as i64))),
        Arc::new(Int32Array::from_iter_values(all().map(|i| (i * 7919 % 1_000_003) as i32))),
        Arc::new(StringArray::from_iter_values(all().map(|i| STATUSES[i as usize % 5]))),
        Arc::new(Int16Array::from_iter_values(all().map(|i| (i % 40 + 1) as i16))),
        Arc::new(prices.with_precision_and_scale(12, 2)?),
        Arc::new(Float64Array::from_iter_values(all().map(|i| (i * 17 % 65_521) as f64 / 64.0))),
        Arc::new(BooleanArray::new(all().map(|i| i % 9 == 0).collect(), None)),
        Arc::new(Date32Array::from_iter_values(all().map(|i| (20_454 + i % 365) as i32))),
        Arc::new(TimestampMicrosecondArray::from_iter_values(all().map(|i| i as i64 * 1237))),
        Arc::new(emails.finish()),
        Arc::new(tokens.finish()),
        Arc::new(notes.finish()),
    ];
    Ok(ChangeBatch::new(columns, vec![RowKind::Insert; count]))
}

fn append(builder: &mut StringBuilder, text: Arguments) -> Result<()> {
    builder.write_fmt(text).map_err(Error::internal)?;
    builder.append_value("");
    Ok(())
}

/// SplitMix64, so that any row can be made from its number alone.
fn split_mix64(number: u64) -> u64 {
    let bits = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
