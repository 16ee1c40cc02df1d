//! Implements `table VERSION AS OF 7` and `table TIMESTAMP AS OF '…'`, which DataFusion does not support.
//!
//! Each such clause is removed from the query, and its table is looked up in a separate catalog for that version or
//! time.

use sqlparser::dialect::GenericDialect;
use sqlparser::tokenizer::{Token, Tokenizer};

use crate::error::{Error, Result};
use crate::table::SnapshotSelector;
use crate::units::parse_time;

pub fn catalog_name(index: usize) -> String {
    format!("lake_as_of_{index}")
}

/// Returns the query without its `AS OF` clauses, and the version or time that each clause names.
pub fn extract(sql: &str) -> Result<(String, Vec<SnapshotSelector>)> {
    // A query that cannot be tokenized is left for the parser to report.
    let Ok(tokens) = Tokenizer::new(&GenericDialect, sql).with_unescape(false).tokenize() else {
        return Ok((sql.into(), Vec::new()));
    };
    let mut texts = Vec::from_iter(tokens.iter().map(Token::to_string));
    let words = Vec::from_iter(tokens.iter().enumerate().filter(|(_, token)| !matches!(token, Token::Whitespace(_))));
    let token = |at: usize| words.get(at).map(|(_, token)| *token);
    let is = |at: usize, keyword: &str| match token(at) {
        Some(Token::Word(word)) => word.quote_style.is_none() && word.value.eq_ignore_ascii_case(keyword),
        _ => false,
    };
    let mut moments = Vec::new();
    for at in 1..words.len() {
        let by_time = is(at, "TIMESTAMP") || is(at, "SYSTEM_TIME");
        let last = at + 3 + usize::from(by_time && is(at + 3, "TIMESTAMP"));
        let (Some(Token::Number(text, _) | Token::SingleQuotedString(text)), true) =
            (token(last), (by_time || is(at, "VERSION")) && is(at + 1, "AS") && is(at + 2, "OF"))
        else {
            continue;
        };
        let first = at - usize::from(is(at - 1, "FOR"));
        let is_qualified = first >= 3 && token(first - 2) == Some(&Token::Period);
        let Some(name) = first.checked_sub(if is_qualified { 3 } else { 1 }) else { continue };
        texts[words[name].0].insert_str(
            0,
            &format!("{}.{}", catalog_name(moments.len()), if is_qualified { "" } else { "\"default\"." }),
        );
        texts[words[first].0..=words[last].0].fill(String::new());
        moments.push(match token(last) {
            _ if by_time => {
                SnapshotSelector::Time(parse_time(text).map_err(|cause| Error::usage(cause).help("correct the time"))?)
            }
            Some(Token::SingleQuotedString(_)) => SnapshotSelector::Version(text.replace("''", "'")),
            _ => SnapshotSelector::Version(text.clone()),
        });
    }
    Ok((if moments.is_empty() { sql.into() } else { texts.concat() }, moments))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::environment::Millis;

    #[test]
    fn as_of_clauses_are_removed_and_nothing_else_changes() {
        let sql = r#"SELECT 'x VERSION AS OF 1', 'it''s' FROM a."B""c" VERSION AS OF 'o''k' x JOIN t FOR SYSTEM_TIME AS OF TIMESTAMP '1970-01-01 00:00:01' y"#;
        let (rest, moments) = extract(sql).unwrap();
        assert_eq!(
            rest,
            r#"SELECT 'x VERSION AS OF 1', 'it''s' FROM lake_as_of_0.a."B""c"  x JOIN lake_as_of_1."default".t  y"#
        );
        assert_eq!(moments, [SnapshotSelector::Version("o'k".into()), SnapshotSelector::Time(Millis(1000))]);
    }
}
