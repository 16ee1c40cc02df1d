//! Parses an expression, or a projection, which is a list of expressions.

use sqlparser::dialect::GenericDialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, Tokenizer};

use super::lower::{lower, too_deep, too_long};
use super::syntax::{Syntax, quoted};
use crate::error::{Error, Result};

/// The parser builds `1 + 1 + …` to any depth, and dropping such a tree could overflow the stack.
const MOST_TOKENS: usize = 10_000;

const QUOTING: &str = "text goes in 'single quotes', and a name that is a keyword or has spaces in `backticks`";

/// One entry of a projection: `*`, or an expression with the name of its column.
#[derive(Clone, Debug)]
pub enum Item {
    Wildcard,
    Named(String, Syntax),
}

pub fn parse_expression(text: &str) -> Result<Syntax> {
    expression(&tokens(text)?).map_err(|error| error.within(quoted(text.trim())))
}

pub fn parse_projection(text: &str) -> Result<Vec<Item>> {
    let mut depth = 0i64;
    let separates = |token: &Token| {
        depth += i64::from(matches!(token, Token::LParen | Token::LBracket) || is_keyword(token, Keyword::WHEN));
        depth -= i64::from(matches!(token, Token::RParen | Token::RBracket) || is_keyword(token, Keyword::THEN));
        *token == Token::Comma && depth == 0
    };
    let item = |tokens: &[Token]| match String::from_iter(tokens.iter().map(Token::to_string)).trim() {
        "" => Err(Error::usage(format!("{} has an empty item", quoted(text.trim())))
            .help("a projection is `*`, columns and `expression AS name`, with a comma between each two")),
        written => item(tokens).map_err(|error| error.within(quoted(written))),
    };
    tokens(text)?.split(separates).map(item).collect()
}

fn item(tokens: &[Token]) -> Result<Item> {
    let tokens = Vec::from_iter(tokens.iter().filter(|token| !matches!(token, Token::Whitespace(_))).cloned());
    match &tokens[..] {
        [Token::Mul] | [Token::Backslash, Token::Mul] => Ok(Item::Wildcard),
        [value @ .., keyword, Token::Word(name)] if is_keyword(keyword, Keyword::AS) => {
            Ok(Item::Named(name.value.clone(), expression(value)?))
        }
        [value @ .., Token::Word(name)]
            if expression(&tokens).is_err()
                && let Ok(syntax) = expression(value) =>
        {
            Ok(Item::Named(name.value.clone(), syntax))
        }
        _ => {
            let syntax = expression(&tokens)?;
            let unnamed = || Error::usage("a computed column needs a name").help("add `AS name`");
            Ok(Item::Named(syntax.as_column().ok_or_else(unnamed)?.to_owned(), syntax))
        }
    }
}

fn tokens(text: &str) -> Result<Vec<Token>> {
    let tokens = Tokenizer::new(&GenericDialect, text).tokenize();
    tokens.map_err(|error| Error::usage(error.message).within(quoted(text.trim())).help(QUOTING))
}

fn is_keyword(token: &Token, keyword: Keyword) -> bool {
    matches!(token, Token::Word(word) if word.keyword == keyword)
}

fn expression(written: &[Token]) -> Result<Syntax> {
    let mut tokens = Vec::new();
    for token in written {
        match token {
            Token::Whitespace(_) => {}
            Token::Word(word) if word.quote_style == Some('"') => {
                return Err(Error::usage(format!("{word} is in double quotes")).help(QUOTING));
            }
            // The parser does not know `WHEN 1, 2 THEN`, so the choices are wrapped in brackets and read as a tuple.
            _ if is_keyword(token, Keyword::WHEN) => tokens.extend([token.clone(), Token::LParen]),
            _ if is_keyword(token, Keyword::THEN) => tokens.extend([Token::RParen, token.clone()]),
            _ => tokens.push(token.clone()),
        }
    }
    if tokens.len() > MOST_TOKENS {
        return Err(too_long());
    }
    let mut parser = Parser::new(&GenericDialect).with_tokens(tokens);
    let parsed = parser.parse_expr().map_err(|error| match error {
        ParserError::RecursionLimitExceeded => too_deep(),
        ParserError::ParserError(cause) | ParserError::TokenizerError(cause) => {
            Error::usage(cause.replace("Expected:", "expected").replace("found:", "found").replace("EOF", "the end"))
                .help(QUOTING)
        }
    })?;
    match parser.peek_token().token {
        Token::EOF => lower(&parsed, 0).map(Syntax),
        extra => Err(Error::usage(format!("`{extra}` is not expected here")).help(QUOTING)),
    }
}
