//! What `inlet check` finds out. A run asks the quick questions itself, and stops at the first problem.

use std::fmt::Display;

use crate::error::{Error, Result};

pub enum Finding {
    Fine(String),
    /// A pipeline would run, at a cost or a risk.
    Warning {
        cause: String,
        remedy: String,
    },
    Problem(Error),
}

#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    pub fn fine(&mut self, fact: impl Display) {
        self.0.push(Finding::Fine(fact.to_string()));
    }

    pub fn warn(&mut self, cause: impl Display, remedy: impl Display) {
        self.0.push(Finding::Warning { cause: cause.to_string(), remedy: remedy.to_string() });
    }

    pub fn problem(&mut self, error: Error) {
        self.0.push(Finding::Problem(error));
    }

    /// Notes `fact` if the outcome bears it out, and the problem if not.
    pub fn require(&mut self, fact: impl Display, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.fine(fact),
            Err(error) => self.problem(error),
        }
    }

    pub fn problems(&self) -> usize {
        self.0.iter().filter(|finding| matches!(finding, Finding::Problem(_))).count()
    }

    pub fn first_problem(self) -> Result<()> {
        self.0
            .into_iter()
            .try_for_each(|finding| if let Finding::Problem(error) = finding { Err(error) } else { Ok(()) })
    }
}
