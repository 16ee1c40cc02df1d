//! The results of `inlet check`. A run makes the quick checks too, and stops at the first problem.

use std::fmt::Display;

use crate::error::{Error, Result};

pub enum Finding {
    Passed(String),
    /// The pipeline would run, but with an extra cost or a risk.
    Warning {
        cause: String,
        remedy: String,
    },
    Problem(Error),
}

#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    pub fn pass(&mut self, fact: impl Display) {
        self.0.push(Finding::Passed(fact.to_string()));
    }

    pub fn warn(&mut self, cause: impl Display, remedy: impl Display) {
        self.0.push(Finding::Warning { cause: cause.to_string(), remedy: remedy.to_string() });
    }

    pub fn problem(&mut self, error: Error) {
        self.0.push(Finding::Problem(error));
    }

    /// Records `fact` as a passed check if `outcome` is `Ok`. Otherwise records the error as a problem.
    pub fn record_check(&mut self, fact: impl Display, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.pass(fact),
            Err(error) => self.problem(error),
        }
    }

    pub fn problem_count(&self) -> usize {
        self.0.iter().filter(|finding| matches!(finding, Finding::Problem(_))).count()
    }

    pub fn fail_on_first_problem(self) -> Result<()> {
        self.0
            .into_iter()
            .try_for_each(|finding| if let Finding::Problem(error) = finding { Err(error) } else { Ok(()) })
    }
}
