//! The one error type: what went wrong, what to do about it, and whether trying again can help.

use std::fmt::{self, Display};

use crate::table_id::TableId;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an error. It determines whether the pipeline retries, and who has to fix the problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The command line or the pipeline file is wrong.
    Usage,
    /// A server, a privilege or the warehouse is not set up as the pipeline needs.
    Setup,
    /// The input holds something that cannot be applied, or a lake file is damaged.
    Data,
    /// A connection failed. Starting again from the last checkpoint may succeed.
    Unreachable,
    /// A lake table no longer matches its source, and only a new copy can repair it.
    Diverged,
    /// Another process has taken the pipeline over.
    Fenced,
    /// A command holds a maintenance lease on the pipeline. The pipeline carries on when the lease ends.
    Leased,
    /// Another member of the consumer group has committed something that conflicts with this member's uncommitted work.
    GroupConflict,
    /// A fault in inlet itself.
    Internal,
}

#[derive(Debug)]
pub struct Error(Box<ErrorDetails>);

#[derive(Debug)]
struct ErrorDetails {
    kind: Kind,
    message: String,
    help: Option<String>,
    statements: Vec<String>,
    table: Option<TableId>,
    stops_pipeline: bool,
}

impl Error {
    pub fn new(kind: Kind, message: impl Display) -> Self {
        Self(Box::new(ErrorDetails {
            kind,
            message: message.to_string(),
            help: None,
            statements: Vec::new(),
            table: None,
            stops_pipeline: false,
        }))
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(Kind::Usage, message)
    }

    pub fn setup(message: impl Display) -> Self {
        Self::new(Kind::Setup, message)
    }

    pub fn data(message: impl Display) -> Self {
        Self::new(Kind::Data, message)
    }

    pub fn unreachable(message: impl Display) -> Self {
        Self::new(Kind::Unreachable, message)
    }

    pub fn diverged(table: &TableId, cause: impl Display) -> Self {
        let mut error = Self::new(Kind::Diverged, cause).help("sync into a new warehouse");
        error.0.table = Some(table.clone());
        error
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(Kind::Internal, message).help("this is a fault in inlet; please report it with this message")
    }

    /// Sets the remedy.
    pub fn help(mut self, help: impl Display) -> Self {
        self.0.help = Some(help.to_string());
        self
    }

    /// Adds an SQL statement that applies the remedy, for `inlet check --script`.
    pub fn fixed_by(mut self, statement: impl Display) -> Self {
        self.0.statements.push(statement.to_string());
        self
    }

    /// Sets a remedy that consists of running one SQL statement.
    pub fn help_with_sql(self, statement: impl Display) -> Self {
        self.help(format!("run `{statement}`")).fixed_by(statement)
    }

    /// Sets the remedy, unless the error already has one.
    pub fn or_help(self, help: impl Display) -> Self {
        if self.0.help.is_some() { self } else { self.help(help) }
    }

    /// Prefixes the message with what was being done, or where.
    pub fn with_context(mut self, context: impl Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// Marks an error that must end the run even if it arises from the change of one table. Either the user has asked for
    /// that, or the cause affects the other tables too.
    pub fn stops_pipeline(mut self) -> Self {
        self.0.stops_pipeline = true;
        self
    }

    /// Whether setting a table aside is enough, if a change of that table has caused this error.
    pub fn is_table_fault(&self) -> bool {
        matches!(self.0.kind, Kind::Usage | Kind::Setup | Kind::Data) && !self.0.stops_pipeline
    }

    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    /// The table that has diverged.
    pub fn table(&self) -> Option<&TableId> {
        self.0.table.as_ref()
    }

    pub fn remedy(&self) -> Option<&str> {
        self.0.help.as_deref()
    }

    pub fn statements(&self) -> &[String] {
        &self.0.statements
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        Self::internal(error)
    }
}

/// Formats a library's error with its chain of causes. A cause whose text is already included is not repeated.
pub fn cause_chain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    let mut next = error.source();
    while let Some(cause) = next {
        let part = cause.to_string();
        if !text.contains(&part) {
            text = format!("{text}: {part}");
        }
        next = cause.source();
    }
    text
}

/// Quotes `text` if need be, for a command that the user is to paste into a shell.
pub fn shell_quote(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "/:@._-".contains(c));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// The candidate that `word` is most likely a misspelling of.
pub fn closest_match<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    candidates
        .into_iter()
        .map(|candidate| (strsim::damerau_levenshtein(word, candidate), candidate))
        .filter(|(distance, _)| *distance <= (word.len() / 3).max(1))
        .min()
        .map(|(_, candidate)| candidate)
}
