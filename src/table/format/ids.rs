//! Distinct types for the ids, levels and sequence numbers of Paimon's format.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number!(
    /// Counts from 1, without gaps.
    SnapshotId(i64)
);
number!(
    /// Counts from 0.
    SchemaId(i64)
);
number!(
    /// Files of level 0 may overlap. The files of any higher level form one sorted run.
    Level(i32)
);
number!(
    /// Orders the versions of one key.
    Sequence(i64)
);

impl SnapshotId {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    pub fn previous(self) -> Self {
        Self(self.0 - 1)
    }
}

impl Level {
    pub const ZERO: Level = Level(0);
}

impl Sequence {
    /// The sequence number of copied rows. It is lower than that of any change from the log.
    pub const COPIED: Sequence = Sequence(0);
    /// The first sequence number of logged changes. The numbers below it are for the changes that a foreign key's
    /// action makes to copied rows.
    pub const FIRST_LOGGED: Sequence = Sequence(1 << 32);
}
