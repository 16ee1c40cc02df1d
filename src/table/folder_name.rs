//! Encodes the names of databases and tables as folder names. Other engines use the folder names as the object names.
//!
//! A character that is invalid in a path, or that some reader misreads, is spelled `_xHH_`, where `HH` is its code in
//! hexadecimal. These are the reasons for the less obvious cases:
//!
//! - Paimon reads the text after a `$` as the name of a system table, and reserves the database `sys`.
//! - Hadoop reads the text before a `:` as a URI scheme. One such name prevents Java from listing any table.
//! - Delta's kernel decodes a `%` once too often, so percent-encoding cannot be used.
//!
//! Release 0.1 percent-encoded names, and did not escape `$`, `:` or `sys`. The tables that it created stay in those
//! folders.

use crate::storage::unescape_name;

const RESERVED_DATABASE: &str = "sys";
const ESCAPE_LENGTH: usize = "_xHH_".len();

fn needs_escape(character: char) -> bool {
    character.is_ascii_control() || matches!(character, '/' | '\\' | '%' | '#' | '$' | ':')
}

/// The character that the escape at the start of `text` stands for. Only the codes that [`encode`] writes are
/// recognized, so that the names of other writers' tables are seldom mistaken for escapes.
fn escaped_at_start(text: &str) -> Option<char> {
    let digits = text.get(..ESCAPE_LENGTH)?.strip_prefix("_x")?.strip_suffix('_')?;
    let character = char::from(u8::from_str_radix(digits, 16).ok()?);
    let is_written = needs_escape(character) || matches!(character, '.' | '_' | 's');
    (is_written && escape(character) == text[..ESCAPE_LENGTH]).then_some(character)
}

fn escape(character: char) -> String {
    format!("_x{:02X}_", u32::from(character))
}

/// Encodes from the last character to the first. This order is needed because an underscore must be escaped if,
/// together with the encoded text after it, it would look like an escape.
fn encode(name: &str) -> String {
    let is_only_dots = name.chars().all(|character| character == '.');
    let mut encoded = String::new();
    for character in name.chars().rev() {
        encoded.insert(0, character);
        if is_only_dots || needs_escape(character) || escaped_at_start(&encoded).is_some() {
            encoded.replace_range(..1, &escape(character));
        }
    }
    encoded
}

pub fn encode_table(name: &str) -> String {
    encode(name)
}

/// The name of a database's folder, without the `.db` that follows it.
pub fn encode_database(name: &str) -> String {
    if name == RESERVED_DATABASE { escape('s') + "ys" } else { encode(name) }
}

/// Returns the database or table name that a folder name stands for. Accepts both `_xHH_` escapes and percent-encoding.
pub fn decode(folder: &str) -> String {
    if folder.contains('%') {
        return unescape_name(folder);
    }
    let (mut name, mut rest) = (String::new(), folder);
    while let Some(first) = rest.chars().next() {
        let (character, length) =
            escaped_at_start(rest).map_or((first, first.len_utf8()), |escaped| (escaped, ESCAPE_LENGTH));
        name.push(character);
        rest = &rest[length..];
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unusable_characters_are_escaped() {
        assert_eq!(encode_table("order items.é_x41_"), "order items.é_x41_");
        assert_eq!(encode_table("a$b:c/100%"), "a_x24_b_x3A_c_x2F_100_x25_");
        assert_eq!([encode_database("sys"), encode_table("sys")], ["_x73_ys", "sys"]);
    }

    #[test]
    fn every_name_round_trips() {
        for name in ["sys", "_x73_ys", "..", "_x24_", "_x24$", "_x5F_x24_", "a%2Fb", "é$\n_", "_x+1_", "_xé_"] {
            assert_eq!(decode(&encode_database(name)), name);
        }
        assert_eq!(decode("a%2Fb$c"), "a/b$c");
    }
}
