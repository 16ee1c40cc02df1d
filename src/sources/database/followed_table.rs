//! One table that a database source follows: how its rows are decoded, and how they map to the lake's types.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::changelog::{Cascade, CascadingForeignKey, TableId};
use crate::error::{Error, Result};
use crate::sources::mapping::MappingPlan;
use crate::sources::rows::RowBuffer;

pub struct FollowedTable<S> {
    pub source_schema: Arc<S>,
    /// The rows that are decoded and not yet sent.
    pub rows: RowBuffer,
    /// The columns that the user has excluded, which no query may read.
    pub excluded_columns: BTreeSet<String>,
    /// How the decoded columns map to the lake's.
    pub(super) plan: MappingPlan,
}

impl<S> FollowedTable<S> {
    /// Whether comparing lake values matches this child table's foreign key to its `parent` exactly as the source does.
    pub(super) fn can_match_foreign_key(&self, parent: &Self, reference: &CascadingForeignKey) -> bool {
        let (child, parent) = (&self.plan, &parent.plan);
        reference.columns.iter().zip(&reference.parent_columns).all(|(&child_column, &parent_column)| {
            let same_type = child.lake_schema.columns[child_column].data_type
                == parent.lake_schema.columns[parent_column].data_type;
            same_type && child.is_lossless(child_column) && parent.is_lossless(parent_column)
        })
    }

    /// Converts the parent keys that cause a cascade from their decoded types to the lake's types. The sink looks these
    /// keys up in the child rows, which have the lake's types.
    pub(super) fn convert_cascade_keys(&self, id: &TableId, cascade: &mut Cascade) -> Result<()> {
        for cause in &mut cascade.parent_changes {
            let columns = &cascade.foreign_keys[cause.foreign_key_index].parent_columns;
            let keys = cause.new.iter_mut().chain([&mut cause.old]);
            for (value, &column) in keys.flat_map(|key| key.iter_mut().zip(columns)) {
                *value = self.plan.convert_value(column, value).ok_or_else(|| {
                    Error::data(format!("a foreign key refers to a value of {id} that its lake type cannot hold"))
                        .help("correct `type-mapping`")
                })?;
            }
        }
        Ok(())
    }
}
