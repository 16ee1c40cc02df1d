//! A place in a statement's tokens.

use super::lexer::Token;
use crate::changelog::TableId;

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub tokens: &'a [Token],
    /// The database that unqualified tables are in.
    pub database: &'a str,
}

impl<'a> Cursor<'a> {
    /// Takes the space-separated words and symbols, if they all come next.
    pub fn eat(&mut self, phrase: &str) -> bool {
        let mut rest = self.tokens;
        let is =
            |token: &Token, word: &str| token.is(word) || matches!(token, Token::Symbol(c) if word.chars().eq([*c]));
        let found = phrase.split(' ').all(|word| rest.split_off_first().is_some_and(|token| is(token, word)));
        self.tokens = if found { rest } else { self.tokens };
        found
    }

    pub fn eat_any(&mut self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.eat(phrase))
    }

    pub fn sees_any(mut self, phrases: &[&str]) -> bool {
        self.eat_any(phrases)
    }

    pub fn is_done(self) -> bool {
        self.tokens.is_empty()
    }

    pub fn token(&mut self) -> Option<&'a Token> {
        self.tokens.split_off_first()
    }

    pub fn name(&mut self) -> Option<String> {
        self.token()?.name().map(String::from)
    }

    /// Takes the name of a character set, a collation or an engine, which may also be written as a text.
    pub fn setting(&mut self) -> Option<String> {
        self.eat("=");
        match self.token()? {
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
            self.token()?;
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

    /// Takes what the next parentheses enclose.
    pub fn group(&mut self) -> Option<Cursor<'a>> {
        let mut depth = 0;
        let end = self.tokens.iter().position(|token| deepen(&mut depth, token) <= 0).filter(|end| *end > 0)?;
        let tokens = &self.tokens.split_off(..=end)?[1..end];
        Some(Cursor { tokens, ..*self })
    }

    /// Takes a list of columns, as an index has it.
    pub fn columns(&mut self) -> Option<Vec<String>> {
        let column = |mut part: Cursor| {
            let name = part.name()?;
            part.eat_any(&["asc", "desc"]);
            part.is_done().then_some(name)
        };
        self.group()?.clauses().map(column).collect()
    }

    /// The rest, split at commas outside parentheses.
    pub fn clauses(self) -> impl Iterator<Item = Cursor<'a>> {
        let mut depth = 0;
        let parts = self.tokens.split(move |token| deepen(&mut depth, token) == 0 && *token == Token::Symbol(','));
        parts.filter(|tokens| !tokens.is_empty()).map(move |tokens| Cursor { tokens, ..self })
    }
}

fn deepen(depth: &mut i32, token: &Token) -> i32 {
    *depth += i32::from(*token == Token::Symbol('(')) - i32::from(*token == Token::Symbol(')'));
    *depth
}
