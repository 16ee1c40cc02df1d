//! Options that other writers set and inlet does not implement. Some prevent inlet from reading a table, and others
//! only from writing it.

use crate::table::format::Settings;

/// These options change where rows are, or what they mean. An entry that starts with a dot matches every key that ends
/// with it.
const UNREADABLE_OPTIONS: &[&str] = &[
    "type",
    "branch",
    "bucket-function.type",
    "chain-table.enabled",
    "data-evolution.enabled",
    "data-file.external-paths",
    "data-file.path-directory",
    "index-file-in-data-file-dir",
    ".map.storage-layout",
    "pk-clustering-override",
    "primary-key.nullable",
    "scan.fallback-branch",
    "scan.primary-branch",
    "sequence.snapshot-ordering",
];

/// These options require behaviour from every writer that inlet does not implement.
const UNWRITABLE_OPTIONS: &[&str] = &[
    "changelog-producer.row-deduplicate-ignore-fields",
    "changelog.num-retained.max",
    "changelog.num-retained.min",
    "changelog.time-retained",
    "clustering.incremental",
    "commit.callbacks",
    "cross-partition-upsert.index-ttl",
    ".index.columns",
    "metadata.iceberg.storage",
    "metastore.partitioned-table",
    "row-tracking.enabled",
    "tag.automatic-completion",
    "tag.callbacks",
];

/// The values with which any of these options is off. `main` is the default `branch`, and `table` the default `type`.
const DISABLED_VALUES: &[&str] = &["", "false", "default", "disabled", "main", "table"];

/// Fails if the table cannot be read, and returns the reason if it cannot be written.
pub fn check(settings: &Settings) -> Result<Option<String>, String> {
    let first_of = |names: &[&str]| {
        let mut set =
            settings.iter().filter(|(_, value)| !DISABLED_VALUES.iter().any(|off| value.eq_ignore_ascii_case(off)));
        let found =
            set.find(|(key, _)| names.iter().any(|name| key == name || (name.starts_with('.') && key.ends_with(name))));
        found.map(|(key, _)| format!("the table option `{key}` is not implemented"))
    };
    first_of(UNREADABLE_OPTIONS).map_or_else(|| Ok(first_of(UNWRITABLE_OPTIONS)), Err)
}

/// Whether the option only controls how new files are written. Readers detect the format and the compression of each
/// file, so inlet can ignore an unsupported value and add its own files to the table.
pub fn is_only_for_new_files(key: &str) -> bool {
    key.starts_with("file.")
}

/// The present name of an option that Paimon has renamed.
pub fn current_name(key: &str) -> &str {
    match key {
        "first-row.ignore-delete" | "deduplicate.ignore-delete" | "partial-update.ignore-delete" => "ignore-delete",
        "compaction.early-max.file-num" => "compaction.max.file-num",
        "log.scan" => "scan.mode",
        "log.scan.timestamp-millis" => "scan.timestamp-millis",
        "write.compaction-skip" => "write-only",
        key => key,
    }
}
