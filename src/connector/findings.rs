//! The results of `inlet check`. A run makes the quick checks too, and stops at the first problem that affects the
//! whole source.

use std::fmt::Display;

use crate::error::{Error, Kind, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Severity {
    Passed,
    /// The pipeline would run, but with an extra cost or a risk.
    Warning,
    Problem(Kind),
}

pub struct Finding {
    pub severity: Severity,
    pub cause: String,
    pub remedy: Option<String>,
    /// The SQL statements that apply the remedy, each without its last semicolon.
    pub statements: Vec<String>,
    /// Whether the user should review the statements before running them. `inlet check --script` then comments them
    /// out.
    pub needs_decision: bool,
    pub subject: Option<Subject>,
}

/// The one table, column, schema or topic that a finding is about.
pub struct Subject {
    pub name: String,
    /// The text that follows the count if many subjects have this finding, as in "61 tables have no key".
    pub plural_cause: String,
}

impl Finding {
    fn new(severity: Severity, cause: impl Display, remedy: Option<String>) -> Self {
        let cause = cause.to_string();
        Self { severity, cause, remedy, statements: Vec::new(), needs_decision: false, subject: None }
    }

    pub fn warning(cause: impl Display, remedy: impl Display) -> Self {
        Self::new(Severity::Warning, cause, Some(remedy.to_string()))
    }

    /// A warning whose whole remedy is to run `statement`.
    pub fn warning_with_sql(cause: impl Display, statement: impl Display) -> Self {
        Self::warning(cause, format!("run `{statement}`")).fixed_by(statement)
    }

    pub fn problem(error: Error) -> Self {
        let finding = Self::new(Severity::Problem(error.kind()), &error, error.remedy().map(String::from));
        Self { statements: error.statements().to_vec(), ..finding }
    }

    pub fn fixed_by(mut self, statement: impl Display) -> Self {
        self.statements.push(statement.to_string());
        self
    }

    pub fn needs_decision(self, needs_decision: bool) -> Self {
        Self { needs_decision, ..self }
    }

    /// Marks the finding as one about a single table, column, schema or topic. Such findings are reported together.
    pub fn about_table(self, name: impl Display, plural_cause: impl Display) -> Self {
        Self { subject: Some(Subject { name: name.to_string(), plural_cause: plural_cause.to_string() }), ..self }
    }

    pub fn is_problem(&self) -> bool {
        matches!(self.severity, Severity::Problem(_))
    }

    pub fn fail_if_problem(&self) -> Result<()> {
        let Severity::Problem(kind) = self.severity else { return Ok(()) };
        Err(self.remedy.iter().fold(Error::new(kind, &self.cause), |error, remedy| error.help(remedy)))
    }
}

#[derive(Default)]
pub struct Findings {
    pub all: Vec<Finding>,
    /// The statement that tells the source's server that a script is in UTF-8.
    pub encoding_statement: Option<&'static str>,
}

impl Findings {
    /// Adds a finding, in place of an earlier one with the same cause.
    pub fn add(&mut self, finding: Finding) {
        self.all.retain(|earlier| earlier.cause != finding.cause);
        self.all.push(finding);
    }

    pub fn pass(&mut self, fact: impl Display) {
        self.add(Finding::new(Severity::Passed, fact, None));
    }

    pub fn warn(&mut self, cause: impl Display, remedy: impl Display) {
        self.add(Finding::warning(cause, remedy));
    }

    pub fn problem(&mut self, error: Error) {
        self.add(Finding::problem(error));
    }

    /// Records `fact` as a passed check if `outcome` is `Ok`. Otherwise records the error as a problem.
    pub fn record_check(&mut self, fact: impl Display, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.pass(fact),
            Err(error) => self.problem(error),
        }
    }

    pub fn has_problem(&self) -> bool {
        self.all.iter().any(Finding::is_problem)
    }

    /// Fails with the first problem that is not about a single table. The source sets such a table aside instead.
    pub fn fail_on_first_problem(self) -> Result<()> {
        self.all.iter().filter(|finding| finding.subject.is_none()).try_for_each(Finding::fail_if_problem)
    }
}
