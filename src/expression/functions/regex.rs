//! Java's regular expressions, and the functions that take them.

use fancy_regex::Regex;

use super::{Function, function};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::expression::call::{Call, ParsedArgument};
use crate::expression::syntax::quoted;
use crate::expression::term::{Term, check_length};

pub const FUNCTIONS: &[Function] =
    &[function("REGEXP_REPLACE", 3..=3, replace), function("REGEXP_EXTRACT", 2..=3, extract)];

/// Java's character classes match only ASCII, unlike those of the Rust library.
const CLASSES: [(&str, &str); 15] = [
    ("d", "0-9"),
    ("w", "0-9A-Za-z_"),
    ("s", "[:space:]"),
    ("p{Alnum}", "[:alnum:]"),
    ("p{Alpha}", "[:alpha:]"),
    ("p{ASCII}", "[:ascii:]"),
    ("p{Blank}", "[:blank:]"),
    ("p{Cntrl}", "[:cntrl:]"),
    ("p{Digit}", "[:digit:]"),
    ("p{Graph}", "[:graph:]"),
    ("p{Lower}", "[:lower:]"),
    ("p{Print}", "[:print:]"),
    ("p{Punct}", "[:punct:]"),
    ("p{Space}", "[:space:]"),
    ("p{Upper}", "[:upper:]"),
];

fn translate_java_regex(java: &str) -> String {
    let (mut pattern, mut rest) = (String::new(), java);
    while let Some((before, escape)) = rest.split_once('\\') {
        pattern.push_str(before);
        let (letter, after) = escape.split_at(escape.chars().next().map_or(0, char::len_utf8));
        let is_class =
            |(name, _): &&(&str, &str)| letter.eq_ignore_ascii_case(&name[..1]) && after.starts_with(&name[1..]);
        rest = after;
        match (letter, CLASSES.iter().find(is_class)) {
            (_, Some((name, members))) => {
                pattern.extend([if name.starts_with(letter) { "[" } else { "[^" }, members, "]"]);
                rest = &escape[name.len()..];
            }
            ("Q", _) => {
                let (literal, after) = after.split_once("\\E").unwrap_or((after, ""));
                pattern.push_str(&regex::escape(literal));
                rest = after;
            }
            ("h", _) => pattern.push_str(r"[\t\p{Zs}]"),
            // In the Rust library, `\<` and `\>` match the start and end of a word. In Java they match only the
            // characters themselves.
            ("<" | ">", _) => pattern.push_str(letter),
            _ => pattern.extend(["\\", letter]),
        }
    }
    pattern + rest
}

pub fn compile(java: &str) -> Result<Regex> {
    Regex::new(&translate_java_regex(java)).map_err(|cause| {
        Error::data(format!("{} is not a valid regular expression: {cause}", quoted(java)))
            .help("write `.*` for any text, and `\\` before a symbol")
    })
}

pub fn regex_error(cause: fancy_regex::Error) -> Error {
    Error::data(cause).help("simplify the regular expression")
}

fn replace(call: &mut Call) -> Result<Term> {
    let regex = ParsedArgument::new(&call.text(1)?, compile)?;
    Ok(Term::by_row(call.texts()?, DataType::String, move |row| {
        let (regex, text) = (regex.get(row.text(1))?, row.text(0));
        let (mut result, mut copied) = (String::new(), 0);
        for groups in regex.captures_iter(text) {
            let groups = groups.map_err(regex_error)?;
            let Some(found) = groups.get(0) else { continue };
            result.push_str(text.get(copied..found.start()).unwrap_or_default());
            expand_replacement(
                row.text(2),
                &Vec::from_iter(groups.iter().map(|group| group.map_or("", |found| found.as_str()))),
                &mut result,
            )?;
            copied = found.end();
        }
        Ok(Datum::text(result + text.get(copied..).unwrap_or_default()))
    }))
}

/// Appends `replacement` to `result`. `$1` and `\1` stand for a group, if the regular expression has a group of that
/// number. Everything else is literal.
fn expand_replacement(replacement: &str, groups: &[&str], result: &mut String) -> Result<()> {
    let mut characters = replacement.chars().peekable();
    while let Some(character) = characters.next() {
        let number = characters.peek().and_then(|next| next.to_digit(10)).filter(|digit| *digit > 0);
        match number.filter(|_| matches!(character, '$' | '\\')).and_then(|digit| groups.get(digit as usize)) {
            Some(group) => {
                result.push_str(group);
                characters.next();
            }
            None => result.push(character),
        }
        check_length(result.len())?;
    }
    Ok(())
}

fn extract(call: &mut Call) -> Result<Term> {
    let regex = ParsedArgument::new(&call.text(1)?, compile)?;
    Ok(Term::by_row(vec![call.text(0)?, call.text(1)?, call.integer_or(2, 0)?], DataType::String, move |row| {
        let groups = regex.get(row.text(1))?.captures(row.text(0)).map_err(regex_error)?;
        let group = groups.and_then(|groups| groups.iter().nth(row.integer(2).try_into().ok()?)?);
        Ok(group.map_or(Datum::Null, |found| Datum::text(found.as_str())))
    }))
}
