//! Why a table of a database is not mirrored at present, while the other tables are.

use serde::{Deserialize, Serialize};

use super::TableState;
use crate::error::Error;
use crate::logging::redact_passwords;

const DEFAULT_HELP: &str = "remove the cause at the source, or leave the table out with --exclude";

/// Why a table is set aside. Such a table keeps the rows of its last checkpoint, and its changes in the log are
/// ignored. The pipeline retries it periodically, and copies it again once the cause is gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "lowercase")]
pub enum SetAside {
    /// The table has a fault that someone should remove. A run with `--once` ends with an error.
    Failed { error: String, help: String },
    /// Tables of this kind cannot be mirrored, so nobody has to act.
    Skipped { reason: String },
}

impl SetAside {
    pub fn failed(error: &Error) -> Self {
        let help = error.remedy().unwrap_or(DEFAULT_HELP);
        Self::Failed { error: redact_passwords(&error.to_string()), help: redact_passwords(help) }
    }

    /// The error or the reason.
    pub fn text(&self) -> &str {
        match self {
            Self::Failed { error: text, .. } | Self::Skipped { reason: text } => text,
        }
    }

    pub fn help(&self) -> &str {
        match self {
            Self::Failed { help, .. } => help,
            Self::Skipped { .. } => DEFAULT_HELP,
        }
    }

    pub fn state(&self) -> TableState {
        match self {
            Self::Failed { .. } => TableState::Failed,
            Self::Skipped { .. } => TableState::Skipped,
        }
    }
}
