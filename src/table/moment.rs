//! A point in a table's history, as users name it.

use std::fmt::{self, Display};

use super::format::SnapshotId;
use crate::environment::Millis;

#[derive(Clone, Debug, PartialEq)]
pub enum Moment {
    Snapshot(SnapshotId),
    Tag(String),
    Time(Millis),
    /// A tag if there is one of this name, or else a snapshot's number.
    Version(String),
}

impl Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Snapshot(id) => write!(f, "snapshot {id}"),
            Self::Tag(name) => write!(f, "tag `{name}`"),
            Self::Time(time) => write!(f, "snapshot from before {}", time.rfc3339()),
            Self::Version(name) => write!(f, "snapshot or tag `{name}`"),
        }
    }
}
