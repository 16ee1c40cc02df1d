//! The log holds text in each column's own character set. Legacy sets are decoded by a table that the server fills in,
//! so that the result is what a query returns, to the character.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use super::connection::{Connection, identifier};
use crate::error::{Error, Result};

pub enum Charset {
    Utf8,
    Utf16(&'static encoding_rs::Encoding),
    Utf32,
    /// Indexed by a single byte, or by two as one big-endian number.
    Table(Vec<Option<char>>),
}

#[derive(Default)]
pub struct Charsets(HashMap<String, Arc<Charset>>);

impl Charsets {
    pub async fn get(&mut self, connection: &mut Connection, name: &str) -> Result<Arc<Charset>> {
        if let Some(known) = self.0.get(name) {
            return Ok(known.clone());
        }
        let charset = Arc::new(match name {
            "utf8" | "utf8mb3" | "utf8mb4" => Charset::Utf8,
            "ucs2" | "utf16" => Charset::Utf16(encoding_rs::UTF_16BE),
            "utf16le" => Charset::Utf16(encoding_rs::UTF_16LE),
            "utf32" => Charset::Utf32,
            _ => Charset::Table(table(connection, name).await?),
        });
        self.0.insert(name.to_owned(), charset.clone());
        Ok(charset)
    }
}

async fn table(connection: &mut Connection, name: &str) -> Result<Vec<Option<char>>> {
    let sql = "SELECT MAXLEN FROM information_schema.CHARACTER_SETS WHERE CHARACTER_SET_NAME = ?";
    let first_bytes = match connection.one(sql, (name,)).await? {
        1u8 => "= 0",
        2 => "NOT BETWEEN 1 AND 127",
        _ => {
            return Err(Error::setup(format!("the character set {name} is not implemented"))
                .help("convert the column to utf8mb4, or leave the table out with --exclude"));
        }
    };
    let sql = format!(
        "WITH RECURSIVE byte (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM byte WHERE n < 255)
         SELECT a.n * 256 + b.n, CONVERT(CONVERT(CHAR(a.n * 256 + b.n) USING {}) USING utf8mb4)
         FROM byte a, byte b WHERE a.n {first_bytes}",
        identifier(name)
    );
    let converted: Vec<(usize, Option<String>)> = connection.all(&sql, ()).await?;
    let mut table = vec![None; 1 << 16];
    for (code, text) in converted {
        let mut characters = text.iter().flat_map(|text| text.chars());
        if let (Some(slot), Some(only), None) = (table.get_mut(code), characters.next(), characters.next()) {
            *slot = Some(only);
        }
    }
    Ok(table)
}

impl Charset {
    #[inline]
    pub fn decode<'a>(&self, mut bytes: &'a [u8]) -> Option<Cow<'a, str>> {
        match self {
            Self::Utf8 => str::from_utf8(bytes).ok().map(Cow::Borrowed),
            Self::Utf16(order) => order.decode_without_bom_handling_and_without_replacement(bytes),
            Self::Utf32 => bytes.as_chunks().0.iter().map(|unit| char::from_u32(u32::from_be_bytes(*unit))).collect(),
            Self::Table(table) => {
                let mut text = String::with_capacity(bytes.len());
                while let Some(&first) = bytes.split_off_first() {
                    let pair = bytes
                        .first()
                        .filter(|_| first > 127)
                        .and_then(|next| table[usize::from(first) << 8 | usize::from(*next)]);
                    text.push(pair.or(table[usize::from(first)])?);
                    bytes = &bytes[pair.is_some().into()..];
                }
                Some(text.into())
            }
        }
    }
}
