//! The ways in which a user can select a snapshot from a table's history.

use std::fmt::{self, Display};

use super::format::SnapshotId;
use crate::environment::Millis;

#[derive(Clone, Debug, PartialEq)]
pub enum SnapshotSelector {
    Snapshot(SnapshotId),
    Tag(String),
    Time(Millis),
    /// Selects the tag with this name. If there is no such tag, the text is read as a snapshot id.
    Version(String),
}

impl Display for SnapshotSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Snapshot(id) => write!(f, "snapshot {id}"),
            Self::Tag(name) => write!(f, "tag `{name}`"),
            Self::Time(time) => write!(f, "snapshot from before {}", time.rfc3339()),
            Self::Version(name) => write!(f, "snapshot or tag `{name}`"),
        }
    }
}
