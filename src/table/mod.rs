//! Apache Paimon's table format, as a library.
//!
//! A table with a key is one LSM tree for each bucket of each partition. Tables without a key are described in
//! [`append`]. Files never change, and only a new snapshot file makes them visible. The [`engine`] module merges the
//! versions of a key into its row.
//!
//! Four types are used everywhere. A [`TableFolder`] is where a table is stored. A [`Layout`] is the table under one
//! schema. A [`Version`] is the table at one snapshot, and its [`Tree`] is the set of data files in that snapshot.

pub mod append;
pub mod changes;
mod commit;
pub mod compact;
mod comparison;
pub mod consumers;
mod engine;
mod files;
mod folder;
mod folder_name;
pub mod format;
mod garbage;
mod indexes;
mod key_prefix;
mod large_values;
mod late_commits;
mod layout;
mod lookup_cache;
pub mod maintenance;
mod manifests;
mod options;
mod partitioning;
pub mod read;
mod schemas;
mod snapshot_selector;
mod snapshots;
mod staging;
mod tags;
#[cfg(test)]
mod tests;
mod totals;
mod tree;
mod validate;
mod version;
pub mod views;
pub mod write;

pub use commit::{COMMIT_USER_PREFIX, CheckpointDelta, CommitIdentity};
pub use comparison::differences;
pub use engine::{AggregateFunction, MergeEngine};
pub use folder::{CATALOGS_FOLDER, TableFolder, list_database_tables, list_databases, list_tables};
pub use folder_name::{encode_database, encode_table};
pub use garbage::Garbage;
pub use layout::{BucketMode, Layout};
pub use lookup_cache::LookupCache;
pub use options::{COUNT_OPTION_PREFIX, ChangelogProducer, OptionScope, Options, Retention, accept_option};
pub use snapshot_selector::SnapshotSelector;
pub use tags::{ReplacedRetention, Tag, TagCreation};
pub use totals::{FileTotals, ManifestTotals};
pub use tree::Tree;
pub use version::Version;
