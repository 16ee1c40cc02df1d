//! A cursor over the tokens of a statement.

use super::lexer::Token;
use crate::changelog::TableId;

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub tokens: &'a [Token],
    /// The database that unqualified tables are in.
    pub database: &'a str,
}

impl<'a> Cursor<'a> {
    /// Consumes the space-separated words and symbols of `phrase` if they all come next. Returns whether they did.
    pub fn eat(&mut self, phrase: &str) -> bool {
        let mut rest = self.tokens;
        let is_match = |token: &Token, word: &str| {
            token.is_keyword(word) || matches!(token, Token::Symbol(c) if word.chars().eq([*c]))
        };
        let found = phrase.split(' ').all(|word| rest.split_off_first().is_some_and(|token| is_match(token, word)));
        self.tokens = if found { rest } else { self.tokens };
        found
    }

    pub fn eat_any(&mut self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.eat(phrase))
    }

    /// Whether one of the phrases comes next. Consumes nothing.
    pub fn peek_any(mut self, phrases: &[&str]) -> bool {
        self.eat_any(phrases)
    }

    pub fn is_done(self) -> bool {
        self.tokens.is_empty()
    }

    pub fn next_token(&mut self) -> Option<&'a Token> {
        self.tokens.split_off_first()
    }

    pub fn name(&mut self) -> Option<String> {
        self.next_token()?.name().map(String::from)
    }

    /// Consumes an optional `=` and the name of a character set, a collation or an engine, which may also be written as
    /// a string literal.
    pub fn option_value(&mut self) -> Option<String> {
        self.eat("=");
        match self.next_token()? {
            Token::Text(name) => Some(name.to_lowercase()),
            token => token.name().map(str::to_lowercase),
        }
    }

    pub fn table(&mut self) -> Option<TableId> {
        self.eat(".");
        let first = self.name()?;
        let table = if self.eat(".") { TableId::new(first, self.name()?) } else { TableId::new(self.database, first) };
        // Skips MariaDB's limits on waiting for the table's lock.
        if !self.eat("nowait") && self.eat("wait") {
            self.next_token()?;
        }
        Some(table)
    }

    pub fn tables(&mut self) -> Option<Vec<TableId>> {
        let mut tables = vec![self.table()?];
        while self.eat_any(&[",", "to"]) {
            tables.push(self.table()?);
        }
        Some(tables)
    }

    /// Consumes a parenthesized group, and returns a cursor over its contents.
    pub fn parenthesized(&mut self) -> Option<Cursor<'a>> {
        let mut depth = 0;
        let end =
            self.tokens.iter().position(|token| update_paren_depth(&mut depth, token) <= 0).filter(|end| *end > 0)?;
        let tokens = &self.tokens.split_off(..=end)?[1..end];
        Some(Cursor { tokens, ..*self })
    }

    /// Consumes a parenthesized list of columns, as in the definition of an index.
    pub fn columns(&mut self) -> Option<Vec<String>> {
        let column = |mut part: Cursor| {
            let name = part.name()?;
            part.eat_any(&["asc", "desc"]);
            part.is_done().then_some(name)
        };
        self.parenthesized()?.split_at_commas().map(column).collect()
    }

    /// Splits the remaining tokens at the commas that are outside parentheses.
    pub fn split_at_commas(self) -> impl Iterator<Item = Cursor<'a>> {
        let mut depth = 0;
        let parts =
            self.tokens.split(move |token| update_paren_depth(&mut depth, token) == 0 && *token == Token::Symbol(','));
        parts.filter(|tokens| !tokens.is_empty()).map(move |tokens| Cursor { tokens, ..self })
    }
}

fn update_paren_depth(depth: &mut i32, token: &Token) -> i32 {
    *depth += i32::from(*token == Token::Symbol('(')) - i32::from(*token == Token::Symbol(')'));
    *depth
}
