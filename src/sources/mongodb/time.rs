//! The cluster time, by which the oplog is ordered.

use std::fmt::{self, Display};

use bson::{Bson, RawDocument, Timestamp};
use serde::{Deserialize, Serialize};

use crate::environment::Millis;

/// Seconds in the upper half, and a counter in the lower.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClusterTime(u64);

impl ClusterTime {
    /// Extracts the time from a resume token, which starts with the type byte 0x82, followed by the time. There is no
    /// other way to learn how far an idle stream has advanced.
    pub fn from_resume_token(token: &RawDocument) -> Option<Self> {
        u64::from_str_radix(token.get_str("_data").ok()?.strip_prefix("82")?.get(..16)?, 16).ok().map(Self)
    }

    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub fn millis(self) -> Millis {
        Millis((self.0 >> 32) as i64 * 1000)
    }
}

impl From<Timestamp> for ClusterTime {
    fn from(time: Timestamp) -> Self {
        Self(u64::from(time.time) << 32 | u64::from(time.increment))
    }
}

impl From<ClusterTime> for Bson {
    fn from(time: ClusterTime) -> Self {
        Timestamp { time: (time.0 >> 32) as u32, increment: time.0 as u32 }.into()
    }
}

impl Display for ClusterTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Timestamp({}, {})", self.0 >> 32, self.0 as u32)
    }
}
