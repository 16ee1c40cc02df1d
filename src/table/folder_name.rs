//! The names of the folders of databases and tables, which are also their names to other engines.
//!
//! A character that a path or some reader cannot take is spelled `_xHH_`, with its code in hexadecimal:
//!
//! - Paimon takes what follows a `$` for a system table, and the database `sys` for its own.
//! - Hadoop's paths take what precedes a `:` for a scheme, so that one such name keeps Java from listing any table.
//! - Delta's kernel decodes a `%` once too often, which rules percent-encoding out.
//!
//! Release 0.1 did percent-encode names, and left `$`, `:` and `sys` alone. Its tables stay in those folders.

use crate::storage::unescape_name;

const PAIMONS_DATABASE: &str = "sys";
const ESCAPE_LENGTH: usize = "_xHH_".len();

fn is_unusable(character: char) -> bool {
    character.is_ascii_control() || matches!(character, '/' | '\\' | '%' | '#' | '$' | ':')
}

/// The character that the escape at the start of `text` stands for. Only codes that [`encode`] writes count, so that
/// the names of other writers' tables are seldom taken for escapes.
fn escaped_at_start(text: &str) -> Option<char> {
    let digits = text.get(..ESCAPE_LENGTH)?.strip_prefix("_x")?.strip_suffix('_')?;
    let character = char::from(u8::from_str_radix(digits, 16).ok()?);
    let is_written = is_unusable(character) || matches!(character, '.' | '_' | 's');
    (is_written && escape(character) == text[..ESCAPE_LENGTH]).then_some(character)
}

fn escape(character: char) -> String {
    format!("_x{:02X}_", u32::from(character))
}

/// Encodes from the last character to the first, because an underscore needs an escape if it looks like the start of
/// one together with the encoded text after it.
fn encode(name: &str) -> String {
    let is_only_dots = name.chars().all(|character| character == '.');
    let mut encoded = String::new();
    for character in name.chars().rev() {
        encoded.insert(0, character);
        if is_only_dots || is_unusable(character) || escaped_at_start(&encoded).is_some() {
            encoded.replace_range(..1, &escape(character));
        }
    }
    encoded
}

pub fn of_table(name: &str) -> String {
    encode(name)
}

/// The name of a database's folder, without the `.db` that follows it.
pub fn of_database(name: &str) -> String {
    if name == PAIMONS_DATABASE { escape('s') + "ys" } else { encode(name) }
}

/// The name of the database or table in a folder of either spelling.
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
        assert_eq!(of_table("order items.é_x41_"), "order items.é_x41_");
        assert_eq!(of_table("a$b:c/100%"), "a_x24_b_x3A_c_x2F_100_x25_");
        assert_eq!([of_database("sys"), of_table("sys")], ["_x73_ys", "sys"]);
    }

    #[test]
    fn every_name_comes_back() {
        for name in ["sys", "_x73_ys", "..", "_x24_", "_x24$", "_x5F_x24_", "a%2Fb", "é$\n_", "_x+1_", "_xé_"] {
            assert_eq!(decode(&of_database(name)), name);
        }
        assert_eq!(decode("a%2Fb$c"), "a/b$c");
    }
}
