//! Java's regular expressions, and the functions that take them.

use fancy_regex::{Captures, Regex};

use super::text::char_count;
use super::{Function, function};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::expression::call::{Call, ParsedArgument};
use crate::expression::syntax::quoted;
use crate::expression::term::{RowArguments, Term, check_length};

pub const FUNCTIONS: &[Function] = &[
    function("REGEXP_REPLACE", 3..=3, replace),
    function("REGEXP_EXTRACT", 2..=3, extract),
    function("REGEXP_EXTRACT_ALL", 2..=3, extract_all),
    function("REGEXP_SUBSTR", 2..=2, extract),
    function("REGEXP_COUNT", 2..=2, count),
    function("REGEXP_INSTR", 2..=2, first_position),
];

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
    with_regex(call.texts()?, DataType::String, |regex, row| {
        let text = row.text(0);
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
    })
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

/// Implements `REGEXP_EXTRACT` and `REGEXP_SUBSTR`.
fn extract(call: &mut Call) -> Result<Term> {
    let arguments = vec![call.text(0)?, call.text(1)?, call.integer_or(2, 0)?];
    with_regex(arguments, DataType::String, |regex, row| {
        let groups = regex.captures(row.text(0)).map_err(regex_error)?;
        Ok(groups.zip(group_argument(regex, row)).map_or(Datum::Null, |(groups, group)| group_text(&groups, group)))
    })
}

fn extract_all(call: &mut Call) -> Result<Term> {
    let arguments = vec![call.text(0)?, call.text(1)?, call.integer_or(2, 1)?];
    with_regex(arguments, DataType::Array(Box::new(DataType::String)), |regex, row| {
        let Some(group) = group_argument(regex, row) else { return Ok(Datum::Null) };
        let mut texts = Vec::new();
        for_each_match(regex, row.text(0), |groups| texts.push(group_text(groups, group)))?;
        Ok(Datum::List(texts))
    })
}

fn count(call: &mut Call) -> Result<Term> {
    with_regex(call.texts()?, DataType::Int, |regex, row| {
        let mut count = 0;
        for_each_match(regex, row.text(0), |_| count += 1)?;
        Ok(Datum::Integer(count))
    })
}

fn first_position(call: &mut Call) -> Result<Term> {
    with_regex(call.texts()?, DataType::Int, |regex, row| {
        let found = regex.find(row.text(0)).map_err(regex_error)?;
        let before = found.and_then(|found| row.text(0).get(..found.start()));
        Ok(Datum::Integer(before.map_or(0, |before| char_count(before) as i64 + 1)))
    })
}

/// A function whose second argument is a regular expression. A malformed constant is refused before any row is read.
fn with_regex(
    arguments: Vec<Term>,
    data_type: DataType,
    function: for<'a> fn(&Regex, RowArguments<'a>) -> Result<Datum<'a>>,
) -> Result<Term> {
    let regex = ParsedArgument::new(&arguments[1], compile)?;
    Ok(Term::by_row(arguments, data_type, move |row| {
        let regex = regex.get(row.text(1))?;
        function(&regex, row)
    }))
}

/// The number of a group, or `None` if the regular expression has no such group.
fn group_argument(regex: &Regex, row: RowArguments) -> Option<usize> {
    usize::try_from(row.integer(2)).ok().filter(|group| *group < regex.captures_len())
}

fn group_text<'a>(groups: &Captures<'a, str>, group: usize) -> Datum<'a> {
    groups.get(group).map_or(Datum::Null, |found| Datum::text(found.as_str()))
}

/// Visits the matches that Java finds. Unlike the Rust library, Java finds an empty match right after another match.
fn for_each_match<'a>(regex: &Regex, text: &'a str, mut visit: impl FnMut(&Captures<'a, str>)) -> Result<()> {
    let mut position = 0;
    while position <= text.len()
        && let Some(groups) = regex.captures_from_pos(text, position).map_err(regex_error)?
        && let Some(found) = groups.get(0)
    {
        visit(&groups);
        let next_character = text.get(found.end()..).and_then(|rest| rest.chars().next());
        let is_stuck = found.start() == found.end() || found.end() <= position;
        position = found.end().max(position) + if is_stuck { next_character.map_or(1, char::len_utf8) } else { 0 };
    }
    Ok(())
}
