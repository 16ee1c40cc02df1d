//! The LIKE operator. A pattern that has a `%` or an ESCAPE clause is an SQL pattern. Any other pattern is searched for
//! as a regular expression, as in Flink CDC.

use fancy_regex::Regex;

use super::regex::{compile, regex_error};
use super::{Function, function};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::expression::call::{Call, ParsedArgument};
use crate::expression::syntax::quoted;
use crate::expression::term::Term;

pub const OPERATORS: &[Function] = &[function("LIKE", 2..=3, like)];

/// The escape character of MySQL and Postgres.
const DEFAULT_ESCAPE: char = '\\';

fn like(call: &mut Call) -> Result<Term> {
    let (pattern, regex) = match call.argument_count() {
        2 => call
            .text(1)
            .and_then(|pattern| Ok((pattern.clone(), ParsedArgument::new(&pattern, compile_sql_or_regex)?)))?,
        _ => with_default_escape(call)
            .and_then(|pattern| Ok((pattern.clone(), ParsedArgument::new(&pattern, compile_sql_pattern)?)))?,
    };
    Ok(Term::by_row(vec![call.text(0)?, pattern], DataType::Boolean, move |row| {
        regex.get(row.text(1))?.is_match(row.text(0)).map(Datum::Boolean).map_err(regex_error)
    }))
}

/// Rewrites a pattern that has an ESCAPE clause so that it uses the default escape character.
fn with_default_escape(call: &Call) -> Result<Term> {
    if let Some(Datum::Text(escape)) = call.text(2)?.as_constant() {
        escape_character(&escape)?;
    }
    Ok(Term::by_row(vec![call.text(1)?, call.text(2)?], DataType::String, |row| {
        let escape = escape_character(row.text(1))?;
        let (mut rewritten, mut characters) = (String::new(), row.text(0).chars());
        while let Some(character) = characters.next() {
            match character {
                _ if Some(character) == escape => {
                    rewritten.extend([DEFAULT_ESCAPE].into_iter().chain(characters.next()))
                }
                DEFAULT_ESCAPE => rewritten.extend([DEFAULT_ESCAPE; 2]),
                _ => rewritten.push(character),
            }
        }
        Ok(Datum::text(rewritten))
    }))
}

/// The character of an ESCAPE clause. The empty text means that the pattern has none.
pub fn escape_character(text: &str) -> Result<Option<char>> {
    match text.chars().count() {
        0 | 1 => Ok(text.chars().next()),
        _ => Err(Error::data("ESCAPE takes one character").help("write it as ESCAPE '!'")),
    }
}

fn compile_sql_or_regex(pattern: &str) -> Result<Regex> {
    let is_plainly_regex = || pattern.replace("\\_", "").contains(['^', '$', '*', '+', '?', '(', '[', '{', '|', '\\']);
    if pattern.contains('%') {
        compile_sql_pattern(pattern)
    } else if pattern.contains('_') && !is_plainly_regex() {
        Err(Error::data(format!("{} may be a pattern of SQL or a regular expression", quoted(pattern)))
            .help("add ESCAPE '\\' to have `_` stand for any character, or write `[_]` to search for an underscore"))
    } else {
        compile(pattern)
    }
}

fn compile_sql_pattern(pattern: &str) -> Result<Regex> {
    let unfinished = || {
        Error::data(format!("the pattern {} ends in its escape character", quoted(pattern)))
            .help("write that character twice to match it")
    };
    let (mut regex, mut characters) = (String::from(r"(?s)\A"), pattern.chars());
    while let Some(character) = characters.next() {
        match character {
            '%' => regex.push_str(".*"),
            '_' => regex.push('.'),
            _ => {
                let literal =
                    if character == DEFAULT_ESCAPE { characters.next().ok_or_else(unfinished)? } else { character };
                regex.push_str(&regex::escape(literal.encode_utf8(&mut [0; 4])));
            }
        }
    }
    Regex::new(&(regex + r"\z")).map_err(regex_error)
}
