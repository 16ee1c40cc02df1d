//! Which of the source's schema changes reach the sink: `schema.change.behavior`.

use crate::changelog::{Change, TableId};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SchemaChanges {
    /// All of them.
    Evolve,
    /// As in Flink CDC, none that removes data.
    Lenient,
}

impl SchemaChanges {
    pub fn admit(self, table: &TableId, change: Change) -> Option<Change> {
        let kept = |what| {
            tracing::warn!(
                "{table} was {what} at the source, and the lake keeps its rows; \
                 `schema.change.behavior: evolve` would follow the source"
            );
        };
        match (self, change) {
            (Self::Lenient, Change::Truncate) => {
                kept("truncated");
                None
            }
            (Self::Lenient, Change::Drop) => {
                kept("dropped");
                Some(Change::Release)
            }
            (_, change) => Some(change),
        }
    }
}
