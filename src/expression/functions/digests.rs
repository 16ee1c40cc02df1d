//! Hashes and UUIDs.

use std::sync::Arc;

use arrow::array::StringArray;
use md5::Md5;
use sha2::{Digest, Sha256};

use super::text::string_function;
use super::{Function, function};
use crate::changelog::{DataType, Datum, hex};
use crate::connector::masks::KeyedHash;
use crate::error::{Error, Result};
use crate::expression::call::Call;
use crate::expression::term::{Term, Values};

pub const FUNCTIONS: &[Function] = &[
    function("HASH", 1..=1, keyed_hash),
    function("SHA256", 1..=1, |call| {
        string_function(vec![call.text_or_bytes(0)?], |row| Ok(hex(&Sha256::digest(row.bytes(0))).into()))
    }),
    function("MD5", 1..=1, |call| {
        string_function(vec![call.text_or_bytes(0)?], |row| Ok(hex(&Md5::digest(row.bytes(0))).into()))
    }),
    function(
        "UUID",
        0..=1,
        |call| if call.argument_count() == 0 { Ok(random_uuid(call)) } else { name_based_uuid(call) },
    ),
];

/// Builds `HASH(value)`, which hashes the value with the pipeline's secret `hash-key`.
fn keyed_hash(call: &mut Call) -> Result<Term> {
    let missing = || Error::usage("HASH needs a key").help("set `hash-key` in the pipeline block, or INLET_HASH_KEY");
    let key = call.context.hash_key.as_ref().filter(|key| !key.0.is_empty()).ok_or_else(missing)?;
    let hash = KeyedHash::new(key)?;
    // `dependencies` records what the expression's result depends on, besides the row's columns.
    call.dependencies.hash_key = true;
    Ok(Term::by_row(vec![call.text_or_bytes(0)?], DataType::String, move |row| {
        Ok(Datum::text(hash.hex_digest(row.bytes(0))))
    }))
}

fn random_uuid(call: &mut Call) -> Term {
    call.dependencies.clock_or_random = true;
    Term::volatile(DataType::String, |_, rows| {
        let uuid = |_| uuid::Builder::from_random_bytes(rand::random()).into_uuid().to_string();
        Ok(Values::per_row(Arc::new(StringArray::from_iter_values((0..rows).map(uuid)))))
    })
}

/// Builds `UUID(value)`, which derives a version 3 UUID from the MD5 digest of the value.
fn name_based_uuid(call: &mut Call) -> Result<Term> {
    string_function(vec![call.text_or_bytes(0)?], |row| {
        Ok(uuid::Builder::from_md5_bytes(Md5::digest(row.bytes(0)).into()).into_uuid().to_string().into())
    })
}
