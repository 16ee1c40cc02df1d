//! The SIMILAR TO operator. Its pattern is translated to a Java regular expression by the rules of Apache Calcite, on
//! which Flink CDC's operator is built.

use fancy_regex::Regex;

use super::like::escape_character;
use super::regex::{compile, regex_error};
use super::{Function, function};
use crate::changelog::{DataType, Datum};
use crate::error::{Error, Result};
use crate::expression::call::{Call, ParsedArgument};
use crate::expression::syntax::quoted;
use crate::expression::term::Term;

pub const OPERATORS: &[Function] = &[function("SIMILAR TO", 2..=3, similar_to)];

/// The characters that have a meaning in a pattern, and that may therefore follow its escape character.
const SPECIAL_CHARACTERS: &str = "[]()|^-+*_%?{}";
/// Java's `.`, which matches none of the characters that end a line.
const ANY_CHARACTER: &str = r"[^\n\r\x{85}\x{2028}\x{2029}]";
/// The names that may stand in brackets, as in `[[:alpha:]_]`, with their regular expressions.
const CLASSES: [(&str, &str); 7] = [
    ("alpha", r"\p{Alpha}"),
    ("upper", r"\p{Upper}"),
    ("lower", r"\p{Lower}"),
    ("digit", r"\d"),
    ("space", " "),
    ("whitespace", r"\s"),
    ("alnum", r"\p{Alnum}"),
];

fn similar_to(call: &mut Call) -> Result<Term> {
    let (pattern, escape) = (call.text(1)?, call.text_or(2, "")?);
    let translated = match (pattern.as_constant(), escape.as_constant()) {
        // A mistake in a constant is reported before any row is read.
        (Some(Datum::Text(pattern)), Some(Datum::Text(escape))) => {
            Term::constant(&Datum::text(translate(&pattern, &escape)?), DataType::String)?
        }
        _ => Term::by_row(vec![pattern.clone(), escape.clone()], DataType::String, |row| {
            translate(row.text(0), row.text(1)).map(Datum::text)
        }),
    };
    let regex = ParsedArgument::new(&translated, compile_for_whole_text)?;
    Ok(Term::by_row(vec![call.text(0)?, translated], DataType::Boolean, move |row| {
        regex.get(row.text(1))?.is_match(row.text(0)).map(Datum::Boolean).map_err(regex_error)
    }))
}

fn compile_for_whole_text(regex: &str) -> Result<Regex> {
    // The group that is added below would balance the brackets of `a)(b`.
    compile(regex)?;
    compile(&format!(r"\A(?:{regex})\z"))
}

fn translate(pattern: &str, escape: &str) -> Result<String> {
    let escape = escape_character(escape)?;
    let invalid = |cause: &str| {
        Error::data(format!("{} is not a valid pattern of SIMILAR TO: {cause}", quoted(pattern)))
            .help("add ESCAPE '!', and write `!` before a symbol that stands for itself")
    };
    let (mut regex, mut characters, mut is_in_brackets) = (String::new(), pattern.chars(), false);
    while let Some(character) = characters.next() {
        match character {
            _ if Some(character) == escape => {
                let escaped = characters.next().filter(|next| *next == character || SPECIAL_CHARACTERS.contains(*next));
                push_literal(&mut regex, escaped.ok_or_else(|| invalid("its escape character precedes no symbol"))?);
            }
            '[' if is_in_brackets => {
                let named = characters.as_str().strip_prefix(':').and_then(|rest| rest.split_once(":]"));
                let class = named.and_then(|(name, rest)| {
                    Some((CLASSES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name))?.1, rest))
                });
                let (class, rest) =
                    class.ok_or_else(|| invalid("a `[` in brackets starts no class such as [:alpha:]"))?;
                regex.push_str(class);
                characters = rest.chars();
            }
            ']' if !is_in_brackets => return Err(invalid("a `]` has no `[`")),
            '[' | ']' => {
                is_in_brackets = character == '[';
                regex.push(character);
            }
            // In brackets, Calcite passes a backslash on to Java, so that `[\d]` is a digit.
            '-' | '^' | '\\' if is_in_brackets => regex.push(character),
            _ if is_in_brackets && SPECIAL_CHARACTERS.contains(character) => {
                return Err(invalid(&format!("`{character}` is in brackets")));
            }
            '~' | '\\' | '$' => push_literal(&mut regex, character),
            // The SQL standard has `.` stand for itself, but Calcite does not.
            '_' | '.' if !is_in_brackets => regex.push_str(ANY_CHARACTER),
            '%' => regex.push_str("(?s:.*)"),
            _ => regex.push(character),
        }
    }
    if is_in_brackets { Err(invalid("a `[` has no `]`")) } else { Ok(regex) }
}

fn push_literal(regex: &mut String, character: char) {
    regex.push_str(&regex::escape(character.encode_utf8(&mut [0; 4])));
}
