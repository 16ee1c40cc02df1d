//! Parses an expression, or a projection, which is a list of expressions.

use sqlparser::dialect::GenericDialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, Tokenizer};

use super::lower::{lower, too_deep_error, too_long_error};
use super::syntax::{Syntax, quoted};
use crate::error::{Error, Result};

/// The parser builds `1 + 1 + …` to any depth, and dropping such a tree could overflow the stack.
const MAX_TOKENS: usize = 10_000;

const QUOTING_HELP: &str = "text goes in 'single quotes', and a name that is a keyword or has spaces in `backticks`";

/// One entry of a projection: `*`, or an expression with the name of its column.
#[derive(Clone, Debug)]
pub enum ProjectionItem {
    Wildcard,
    Named(String, Syntax),
}

pub fn parse_expression(text: &str) -> Result<Syntax> {
    parse_tokens(&tokenize(text)?).map_err(|error| error.with_context(quoted(text.trim())))
}

pub fn parse_projection(text: &str) -> Result<Vec<ProjectionItem>> {
    // A comma separates two items unless it is in brackets, or among the choices of `WHEN 1, 2 THEN`.
    let mut depth = 0i64;
    let separates = |token: &Token| {
        depth += i64::from(matches!(token, Token::LParen | Token::LBracket) || is_keyword(token, Keyword::WHEN));
        depth -= i64::from(matches!(token, Token::RParen | Token::RBracket) || is_keyword(token, Keyword::THEN));
        *token == Token::Comma && depth == 0
    };
    let item = |tokens: &[Token]| match String::from_iter(tokens.iter().map(Token::to_string)).trim() {
        "" => Err(Error::usage(format!("{} has an empty item", quoted(text.trim())))
            .help("a projection is `*`, columns and `expression AS name`, with a comma between each two")),
        written => parse_item(tokens).map_err(|error| error.with_context(quoted(written))),
    };
    tokenize(text)?.split(separates).map(item).collect()
}

fn parse_item(tokens: &[Token]) -> Result<ProjectionItem> {
    let tokens = Vec::from_iter(tokens.iter().filter(|token| !matches!(token, Token::Whitespace(_))).cloned());
    match &tokens[..] {
        // A plain YAML value cannot start with `*`, so pipeline files may write `\*`.
        [Token::Mul] | [Token::Backslash, Token::Mul] => Ok(ProjectionItem::Wildcard),
        [value @ .., keyword, Token::Word(name)] if is_keyword(keyword, Keyword::AS) => {
            Ok(ProjectionItem::Named(name.value.clone(), parse_tokens(value)?))
        }
        // This is `expression name`, without `AS`.
        [value @ .., Token::Word(name)]
            if parse_tokens(&tokens).is_err()
                && let Ok(syntax) = parse_tokens(value) =>
        {
            Ok(ProjectionItem::Named(name.value.clone(), syntax))
        }
        _ => {
            let syntax = parse_tokens(&tokens)?;
            let unnamed = || Error::usage("a computed column needs a name").help("add `AS name`");
            Ok(ProjectionItem::Named(syntax.as_column().ok_or_else(unnamed)?.to_owned(), syntax))
        }
    }
}

fn tokenize(text: &str) -> Result<Vec<Token>> {
    let tokens = Tokenizer::new(&GenericDialect, text).tokenize();
    tokens.map_err(|error| Error::usage(error.message).with_context(quoted(text.trim())).help(QUOTING_HELP))
}

fn is_keyword(token: &Token, keyword: Keyword) -> bool {
    matches!(token, Token::Word(word) if word.keyword == keyword)
}

/// Rewrites two forms that the parser does not know: `MAP[a, b]` as `MAP(a, b)`, and `POSITION(a IN b FROM c)` as
/// `LOCATE(a, b, c)`. Without a comma, `map[a]` is still a subscript of a column.
fn rewrite_as_calls(tokens: &mut [Token]) {
    // For each open bracket: its index, and the indexes of the commas, INs and FROMs that are directly inside it.
    let mut open = Vec::<(usize, Vec<usize>)>::new();
    for index in 0..tokens.len() {
        let token = tokens[index].clone();
        if matches!(token, Token::LParen | Token::LBracket) {
            open.push((index, Vec::new()));
        } else if token == Token::Comma || is_keyword(&token, Keyword::IN) || is_keyword(&token, Keyword::FROM) {
            if let Some((_, separators)) = open.last_mut() {
                separators.push(index);
            }
        } else if matches!(token, Token::RParen | Token::RBracket)
            && let Some((start @ 1.., separators)) = open.pop()
        {
            let has_comma = separators.iter().any(|separator| tokens[*separator] == Token::Comma);
            let is_bracketed = tokens[start] == Token::LBracket && token == Token::RBracket;
            if is_keyword(&tokens[start - 1], Keyword::MAP) && is_bracketed && has_comma {
                (tokens[start], tokens[index]) = (Token::LParen, Token::RParen);
            } else if let [first, second] = separators[..]
                && is_keyword(&tokens[start - 1], Keyword::POSITION)
                && is_keyword(&tokens[first], Keyword::IN)
                && is_keyword(&tokens[second], Keyword::FROM)
            {
                tokens[start - 1] = Token::make_word("LOCATE", None);
                (tokens[first], tokens[second]) = (Token::Comma, Token::Comma);
            }
        }
    }
}

fn parse_tokens(written: &[Token]) -> Result<Syntax> {
    let mut tokens = Vec::new();
    for token in written {
        match token {
            Token::Whitespace(_) => {}
            Token::Word(word) if word.quote_style == Some('"') => {
                return Err(Error::usage(format!("{word} is in double quotes")).help(QUOTING_HELP));
            }
            // The parser does not know `WHEN 1, 2 THEN`, so the choices are wrapped in brackets and read as a tuple.
            _ if is_keyword(token, Keyword::WHEN) => tokens.extend([token.clone(), Token::LParen]),
            _ if is_keyword(token, Keyword::THEN) => tokens.extend([Token::RParen, token.clone()]),
            _ => tokens.push(token.clone()),
        }
    }
    if tokens.len() > MAX_TOKENS {
        return Err(too_long_error());
    }
    rewrite_as_calls(&mut tokens);
    let mut parser = Parser::new(&GenericDialect).with_tokens(tokens);
    let parsed = parser.parse_expr().map_err(|error| match error {
        ParserError::RecursionLimitExceeded => too_deep_error(),
        ParserError::ParserError(cause) | ParserError::TokenizerError(cause) => {
            Error::usage(cause.replace("Expected:", "expected").replace("found:", "found").replace("EOF", "the end"))
                .help(QUOTING_HELP)
        }
    })?;
    match parser.peek_token().token {
        Token::EOF => lower(&parsed, 0).map(Syntax),
        extra => Err(Error::usage(format!("`{extra}` is not expected here")).help(QUOTING_HELP)),
    }
}
