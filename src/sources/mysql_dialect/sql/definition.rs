//! Parses the definitions of columns and foreign keys in ALTER TABLE and SHOW CREATE TABLE.

use serde::{Deserialize, Serialize};

use super::cursor::Cursor;
use super::lexer::{SqlMode, Token, tokenize};
use super::partitions::{Partitioning, parse_partitioning};
use crate::changelog::{ReferentialAction, TableId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Literal {
    Null,
    Number(String),
    Text(String),
    /// Written in hexadecimal or binary digits.
    Bytes(Vec<u8>),
    /// An expression, or a constant whose exact value is not known. For example, SHOW CREATE TABLE rounds the default
    /// of a FLOAT column.
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ColumnDefinition {
    pub name: String,
    /// The tokens of the type, with its arguments and its sign.
    pub data_type: Vec<Token>,
    pub charset: Option<String>,
    pub collation: Option<String>,
    pub nullable: Option<bool>,
    pub default: Option<Literal>,
    pub auto_increment: bool,
}

/// A foreign key whose `CASCADE` or `SET NULL` action changes child rows.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ForeignKey {
    pub name: Option<String>,
    pub columns: Vec<String>,
    pub parent: TableId,
    pub parent_columns: Vec<String>,
    pub on_delete: Option<ReferentialAction>,
    pub on_update: Option<ReferentialAction>,
}

/// The parts of a table's definition that a user with only the SELECT privilege can get from nowhere but SHOW CREATE
/// TABLE.
#[derive(Default)]
pub struct TableDefinition {
    /// The columns whose definitions were understood.
    pub columns: Vec<ColumnDefinition>,
    pub column_count: usize,
    pub foreign_keys: Vec<ForeignKey>,
    /// The member tables, if this is a MERGE table.
    pub members: Vec<TableId>,
    /// `None` if the table has no partitions, or if they are not understood.
    pub partitioning: Option<Partitioning>,
}

impl TableDefinition {
    /// Returns `None` if a foreign key is not understood.
    pub fn parse(sql: &str, database: &str) -> Option<Self> {
        let tokens = tokenize(sql, SqlMode::default());
        let start = tokens.iter().position(|token| *token == Token::Symbol('('))?;
        let (mut table, mut cursor) = (Self::default(), Cursor { tokens: &tokens[start..], database });
        for mut part in cursor.parenthesized()?.split_at_commas() {
            let name = if part.eat("constraint") { part.name() } else { None };
            if part.eat("foreign key") {
                table.foreign_keys.extend(parse_foreign_key(part, name)?);
            } else if let [Token::Quoted(_), ..] = part.tokens {
                table.column_count += 1;
                table.columns.extend(parse_column(&mut part).filter(|_| part.is_done()));
            }
        }
        while let Some(option) = cursor.next_token() {
            if option.is_keyword("union") && cursor.eat("=") {
                table.members = cursor.parenthesized()?.tables().unwrap_or_default();
            } else if option.is_keyword("partition") && cursor.eat("by") {
                table.partitioning = parse_partitioning(cursor);
            }
        }
        Some(table)
    }
}

/// Parses what follows `FOREIGN KEY`. Returns `None` if that is not understood, and `Some(None)` for a key that never
/// changes child rows.
pub(super) fn parse_foreign_key(mut cursor: Cursor, name: Option<String>) -> Option<Option<ForeignKey>> {
    if !cursor.peek_any(&["("]) {
        cursor.name()?;
    }
    let columns = cursor.columns().filter(|_| cursor.eat("references"))?;
    let (parent, parent_columns) = (cursor.table()?, cursor.columns()?);
    let (mut on_delete, mut on_update) = (None, None);
    while !cursor.is_done() {
        let rule =
            if cursor.eat("on delete") { &mut on_delete } else { cursor.eat("on update").then_some(&mut on_update)? };
        *rule = match () {
            () if cursor.eat("cascade") => Some(ReferentialAction::Cascade),
            () if cursor.eat("set null") => Some(ReferentialAction::SetNull),
            () if cursor.eat_any(&["restrict", "no action", "set default"]) => None,
            () => return None,
        };
    }
    Some(on_delete.or(on_update).map(|_| ForeignKey { name, columns, parent, parent_columns, on_delete, on_update }))
}

/// Parses a column's definition, and stops at the first attribute that is not understood. Generation expressions and
/// inline primary or foreign keys are not understood.
pub(super) fn parse_column(cursor: &mut Cursor) -> Option<ColumnDefinition> {
    let (name, start) = (cursor.name()?, cursor.tokens);
    cursor.next_token()?.word()?;
    // This is the second word of the type `DOUBLE PRECISION`.
    cursor.eat("precision");
    cursor.parenthesized();
    while cursor.eat_any(&["unsigned", "signed", "zerofill"]) {}
    let data_type = start[..start.len() - cursor.tokens.len()].to_vec();
    let mut column = ColumnDefinition { name, data_type, ..ColumnDefinition::default() };
    loop {
        match () {
            () if cursor.eat("not null") => column.nullable = Some(false),
            () if cursor.eat("null") => column.nullable = Some(true),
            () if cursor.eat("default") => column.default = Some(parse_literal(cursor)?),
            () if cursor.eat("on update") => drop(parse_literal(cursor)?),
            () if cursor.eat_any(&["character set", "charset"]) => column.charset = Some(cursor.option_value()?),
            () if cursor.eat("collate") => column.collation = Some(cursor.option_value()?),
            () if cursor.eat("auto_increment") => column.auto_increment = true,
            () if cursor.eat_any(&["comment", "srid"]) => drop(cursor.next_token()?),
            () if cursor.eat("check") => drop(cursor.parenthesized()?),
            () if cursor.eat_any(&["visible", "invisible", "unique key", "unique"]) => {}
            () => return Some(column),
        }
    }
}

pub(super) fn parse_literal(cursor: &mut Cursor) -> Option<Literal> {
    if cursor.parenthesized().is_some() {
        return Some(Literal::Unknown);
    }
    let starts_with_digit = |word: &String| word.starts_with(|c: char| c.is_ascii_digit());
    let (literal, taken) = match cursor.tokens {
        [Token::Text(text), ..] => (Literal::Text(text.clone()), 1),
        [prefix, Token::Text(digits), ..] if prefix.is_keyword("x") => (parse_bytes_literal(digits, 4)?, 2),
        [prefix, Token::Text(digits), ..] if prefix.is_keyword("b") => (parse_bytes_literal(digits, 1)?, 2),
        [Token::Word(word), ..] if word.starts_with("0x") => (parse_bytes_literal(&word[2..], 4)?, 1),
        [Token::Symbol('-'), ..] => {
            cursor.next_token();
            let Literal::Number(number) = parse_literal(cursor)? else { return None };
            (Literal::Number(format!("-{number}")), 0)
        }
        [Token::Word(whole), Token::Symbol('.'), Token::Word(fraction), ..]
            if starts_with_digit(whole) && starts_with_digit(fraction) =>
        {
            (Literal::Number(format!("{whole}.{fraction}")), 3)
        }
        [Token::Word(word), ..] if starts_with_digit(word) => (Literal::Number(word.clone()), 1),
        [word, ..] if word.is_keyword("null") => (Literal::Null, 1),
        [word, ..] if word.is_keyword("true") || word.is_keyword("false") => {
            (Literal::Number(u8::from(word.is_keyword("true")).to_string()), 1)
        }
        _ => {
            cursor.next_token()?.word()?;
            cursor.parenthesized();
            (Literal::Unknown, 0)
        }
    };
    cursor.tokens.split_off(..taken).map(|_| literal)
}

/// `bits` is the number of bits in one digit: 4 for hexadecimal, and 1 for binary.
fn parse_bytes_literal(digits: &str, bits: usize) -> Option<Literal> {
    let byte = |digits: &[u8]| u8::from_str_radix(str::from_utf8(digits).ok()?, 1 << bits).ok();
    digits.as_bytes().rchunks(8 / bits).rev().map(byte).collect::<Option<_>>().map(Literal::Bytes)
}
