//! Splits MySQL statements into tokens. It accepts any text, because a statement in the log cannot be refused.

use std::iter::Peekable;
use std::str::Chars;

/// Checkpoints store the `Debug` text of tokens as the id of an XA transaction, so the variants must keep their names.
#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    /// A keyword, a number or an unquoted name.
    Word(String),
    /// A name in quotes.
    Quoted(String),
    Text(String),
    Symbol(char),
}

/// The bits of the `sql_mode` that a statement ran under.
#[derive(Clone, Copy, Default)]
pub struct SqlMode(pub u64);

impl SqlMode {
    /// Parses a comma-separated list of mode names, and keeps only the modes that affect tokenizing. Returns `None` for
    /// MariaDB's ORACLE mode, whose stored programs are in another language.
    pub fn from_names(names: &str) -> Option<Self> {
        let has = |name: &str| names.split(',').any(|listed| listed == name);
        (!has("ORACLE"))
            .then(|| Self(u64::from(has("ANSI_QUOTES")) << 2 | u64::from(has("NO_BACKSLASH_ESCAPES")) << 20))
    }

    fn has_ansi_quotes(self) -> bool {
        self.0 & 1 << 2 != 0
    }

    fn has_backslash_escapes(self) -> bool {
        self.0 & 1 << 20 == 0
    }

    /// Whether STRICT_TRANS_TABLES (bit 21) or STRICT_ALL_TABLES (bit 22) is set.
    pub fn is_strict(self) -> bool {
        self.0 & 3 << 21 != 0
    }

    /// Whether a mode is set that changes the meaning of types or values: ORACLE, PAD_CHAR_TO_FULL_LENGTH or
    /// EMPTY_STRING_IS_NULL.
    pub fn reinterprets_values(self) -> bool {
        self.0 & (1 << 9 | 3 << 31) != 0
    }
}

impl Token {
    pub fn word(&self) -> Option<&str> {
        if let Self::Word(word) = self { Some(word) } else { None }
    }

    pub fn is_keyword(&self, keyword: &str) -> bool {
        self.word().is_some_and(|word| word.eq_ignore_ascii_case(keyword))
    }

    pub fn name(&self) -> Option<&str> {
        if let Self::Word(name) | Self::Quoted(name) = self { Some(name) } else { None }
    }
}

pub fn tokenize(sql: &str, mode: SqlMode) -> Vec<Token> {
    let in_word = |c: &char| c.is_ascii_alphanumeric() || !c.is_ascii() || matches!(c, '_' | '$');
    let (mut input, mut tokens) = (sql.chars().peekable(), Vec::new());
    while let Some(c) = input.next() {
        match c {
            '`' | '"' if c == '`' || mode.has_ansi_quotes() => {
                tokens.push(Token::Quoted(read_quoted(&mut input, c, false)))
            }
            '\'' | '"' => tokens.push(Token::Text(read_quoted(&mut input, c, mode.has_backslash_escapes()))),
            '#' => skip_line(&mut input),
            '-' if input.peek() == Some(&'-') && input.clone().nth(1).is_none_or(char::is_whitespace) => {
                skip_line(&mut input)
            }
            '/' if input.next_if_eq(&'*').is_some() => {
                // The server executes the contents of a version comment such as `/*!80000 … */`. If it skipped them, it
                // replaces the `!` with a space in the binlog.
                // MariaDB has the form `/*M! … */` too.
                input.next_if_eq(&'M');
                if input.next_if_eq(&'!').is_some() {
                    while input.next_if(char::is_ascii_digit).is_some() {}
                } else {
                    while input.next().is_some_and(|c| c != '*' || input.next_if_eq(&'/').is_none()) {}
                }
            }
            '*' if input.next_if_eq(&'/').is_some() => {}
            _ if in_word(&c) => {
                tokens.push(Token::Word([c].into_iter().chain(std::iter::from_fn(|| input.next_if(in_word))).collect()))
            }
            _ if c.is_whitespace() || c == ';' => {}
            _ => tokens.push(Token::Symbol(c)),
        }
    }
    tokens
}

fn skip_line(input: &mut Peekable<Chars>) {
    while input.next().is_some_and(|c| c != '\n') {}
}

fn read_quoted(input: &mut Peekable<Chars>, quote: char, escapes: bool) -> String {
    let mut text = String::new();
    while let Some(c) = input.next() {
        text.push(match c {
            // MySQL keeps the backslash in `\%` and `\_`, which are escapes for LIKE.
            '\\' if escapes && !matches!(input.peek(), Some('%' | '_')) => match input.next() {
                Some('0') => '\0',
                Some('b') => '\u{8}',
                Some('n') => '\n',
                Some('r') => '\r',
                Some('t') => '\t',
                Some('Z') => '\u{1a}',
                other => other.unwrap_or(c),
            },
            _ if c == quote && input.next_if_eq(&quote).is_none() => break,
            _ => c,
        });
    }
    text
}
