//! The simpler layout in which a copy of a source table is staged, that is, written to files that no snapshot lists
//! yet. Merge engines, changelog producers and the expiry of records see only the finished copy.

use super::format::Schema;
use super::{BucketMode, Layout, OptionScope, Options};

impl Layout {
    /// Whether copies need a simpler layout. This is the case if the table does more than keep the last row of each key
    /// in a fixed bucket.
    pub(super) fn needs_staging_layout(&self) -> bool {
        self.has_key()
            && (!self.can_publish_staged_files()
                || self.compacts_at_checkpoints()
                || self.has_changelog()
                || self.options.record_lifetime.is_some())
    }

    /// Whether the staged files of a finished copy can become the table's files as they are. Otherwise their rows are
    /// written again.
    pub fn can_publish_staged_files(&self) -> bool {
        !self.has_key() || (self.engine.is_last_change_wins() && matches!(self.bucket_mode, BucketMode::Fixed(_)))
    }

    /// The table's schema without the options that would change or drop staged rows.
    pub(super) fn staging_schema(&self) -> Schema {
        let mut staged = Schema::clone(&self.schema);
        let decides_placement = |key: &str| {
            ["bucket", "bucket-key", "partition.default-name", "partition.legacy-name", "num-levels"].contains(&key)
        };
        // The options that each run sets anew are kept, except for those that make records or partitions expire. The
        // other options are kept only if they decide where rows go, and the staged files will be published as they are.
        staged.options.retain(|key, _| match Options::scope(key) {
            Some(OptionScope::PerRun) => !key.starts_with("record-level.") && !key.starts_with("partition."),
            _ => decides_placement(key) && self.can_publish_staged_files(),
        });
        if !self.can_publish_staged_files() {
            staged.partition_keys.clear();
            staged.options.insert("bucket".into(), self.options.buckets.max(1).to_string());
        }
        staged
    }
}
