//! The form in which checkpoints store a target. A target is a table of the sink, together with the source tables that
//! are routed to it.
//!
//! The names of the keys and their order must not change. The members of a consumer group compare the stored text, and
//! treat any difference as a change of the routes. During an upgrade, those members run different releases.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Target;
use super::columns::TargetColumns;
use crate::changelog::{TableId, TableSchema};

/// `Inputs` is generic so that serializing can borrow the inputs, while deserializing owns them.
#[derive(Serialize, Deserialize)]
struct StoredTarget<Inputs> {
    #[serde(flatten)]
    id: TableId,
    schema: Arc<TableSchema>,
    #[serde(flatten)]
    inputs: Inputs,
    /// Whether the target still takes whatever columns its source tables have, regardless of `schema.change.behavior`.
    is_new: bool,
    is_copying: bool,
    keeps_rows: bool,
    /// The columns that a source table no longer has, but the target keeps.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    lost_columns: BTreeSet<String>,
}

impl Serialize for Target {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let stored = StoredTarget {
            id: self.id.clone(),
            schema: self.columns.schema.clone(),
            inputs: &self.inputs,
            is_new: self.columns.is_new,
            is_copying: self.is_copying,
            keeps_rows: self.keeps_deleted_rows,
            lost_columns: self.columns.lost_columns.clone(),
        };
        stored.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Target {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let StoredTarget { id, schema, inputs, is_new, is_copying, keeps_rows: keeps_deleted_rows, lost_columns } =
            StoredTarget::deserialize(deserializer)?;
        let columns = TargetColumns { schema, is_new, lost_columns };
        Ok(Self { columns, inputs, is_copying, keeps_deleted_rows, ..Self::new(&id) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_stored_as_the_text_that_earlier_releases_wrote() {
        let stored = concat!(
            r#"{"database":"m","table":"t","schema":{"columns":[],"key":[]},"#,
            r#""feeds":[{"source":{"database":"shop","table":"t1"},"phase":"void","is_copied":false,"has_rows":true,"#,
            r#""stale":"why","rules":{"filter":"00"}}],"former_feeds":[{"database":"shop","table":"t2"}],"#,
            r#""is_new":true,"is_copying":false,"keeps_rows":true,"lost_columns":["n"]}"#,
        );
        let target: Target = serde_json::from_str(stored).unwrap();
        assert_eq!(serde_json::to_string(&target).unwrap(), stored);
    }
}
