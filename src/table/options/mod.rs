//! Table options, under Paimon's names and with its defaults.

mod catalog;
mod foreign;
mod requested;

use std::collections::BTreeMap;
use std::time::Duration;

pub use catalog::{COUNT_OPTION_PREFIX, OptionScope};
use parquet::basic::{Compression, GzipLevel, ZstdLevel};
pub use requested::accept_option;

use super::engine::{AggregateFunction, MergeEngine};
use super::format::partition_path::PartitionNaming;
use super::format::{Level, Settings};
use super::views::ViewOptions;
use crate::changelog::DataType;
use crate::error::Result;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The number of buckets. -1 means dynamic buckets or, in a table without a key, no buckets.
    pub buckets: i32,
    pub bucket_key: Vec<String>,
    pub bucket_target_rows: u64,
    pub bucket_target_size: u64,
    pub background_rewrite_size: u64,
    pub max_partitions_per_write: usize,
    pub initial_buckets: i32,
    pub max_buckets: Option<i32>,
    default_partition: String,
    legacy_partition_names: bool,
    pub merging: MergeOptions,
    pub columns: BTreeMap<String, ColumnOptions>,
    pub changelog_producer: ChangelogProducer,
    pub changelog_skips_unchanged: bool,
    pub deletion_vectors: bool,
    /// Whether deletion vectors have 64 bits.
    pub uses_64_bit_vectors: bool,
    force_lookup: bool,
    full_compaction_commits: Option<u32>,
    pub optimization_interval: Option<Duration>,
    codec: Codec,
    zstd_level: ZstdLevel,
    pub target_file_size: u64,
    pub bloom_columns: Vec<String>,
    pub max_embedded_index_bytes: usize,
    pub compaction_trigger: usize,
    stop_trigger: Option<usize>,
    levels: Option<i32>,
    compaction_min_files: Option<usize>,
    pub max_size_amplification_percent: u64,
    pub size_ratio_percent: u64,
    pub write_only: bool,
    pub manifest_merge_min_count: usize,
    pub retention: Retention,
    pub consumer_lifetime: Option<Duration>,
    pub record_lifetime: Option<Duration>,
    pub record_time_column: Option<String>,
    pub partition_expiry: PartitionExpiry,
    pub tagging: TagOptions,
    pub views: ViewOptions,
    pub upgrades_files: bool,
    /// Why this table, which another writer has set up, can only be read.
    pub read_only_reason: Option<String>,
}

/// The options of the merge engine.
#[derive(Clone, Debug, Default)]
pub struct MergeOptions {
    pub engine: MergeEngine,
    pub sequence_columns: Vec<String>,
    pub descending: bool,
    pub row_kind_column: Option<String>,
    pub ignores_deletes: bool,
    pub ignores_update_before: bool,
    pub aggregation_removes_on_delete: bool,
    pub partial_update_removes_on_delete: bool,
    pub removing_groups: Vec<String>,
    /// For each sequence group: its sequence columns, and the columns that they guard.
    pub sequence_groups: Vec<[Vec<String>; 2]>,
    pub default_function: Option<AggregateFunction>,
}

#[derive(Clone, Debug, Default)]
pub struct ColumnOptions {
    pub function: Option<AggregateFunction>,
    pub ignores_retractions: bool,
    pub distinct: bool,
    pub delimiter: Option<String>,
    /// Whether the column's function is `count`, which is stored as a sum of ones.
    pub is_count: bool,
    pub data_type: Option<DataType>,
    pub bloom_items: Option<usize>,
    pub bloom_false_positives: Option<f64>,
}

/// What writes the table's changelog: Paimon's `changelog-producer`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ChangelogProducer {
    #[default]
    None,
    Input,
    Lookup,
    FullCompaction,
}

#[derive(Clone, Copy, Debug, Default)]
enum Codec {
    #[default]
    Zstd,
    Snappy,
    Gzip,
    Lz4,
    None,
}

/// Which snapshots are kept. Snapshots younger than `time` are kept, but their number is at least `min_snapshots` and
/// at most `max_snapshots`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Retention {
    pub time: Duration,
    pub min_snapshots: i64,
    pub max_snapshots: Option<i64>,
}

#[derive(Clone, Debug, Default)]
pub struct PartitionExpiry {
    pub lifetime: Option<Duration>,
    pub check_interval: Duration,
    pub by_update_time: bool,
    pub pattern: Option<String>,
    /// The value of `partition.timestamp-formatter`, translated to the notation of `strftime`.
    pub format: Option<String>,
}

/// The options for periodic tags.
#[derive(Clone, Debug, Default)]
pub struct TagOptions {
    pub automatic: bool,
    pub period: Duration,
    pub custom_period: Option<Duration>,
    pub delay: Duration,
    /// The two separators in a tag's name: the one between the parts of the date, and the one before the hour.
    pub separators: [&'static str; 2],
    pub max_tags: Option<usize>,
    pub lifetime: Option<Duration>,
    pub zone: chrono_tz::Tz,
}

impl Options {
    /// How long the option keeps its value, or `None` if inlet does not know the option.
    pub fn scope(key: &str) -> Option<OptionScope> {
        catalog::find(key).map(|(spec, _)| spec.scope)
    }

    /// Whether the option takes effect while a copy is running. Other options wait for the first run after the copy.
    pub fn may_change_during_a_copy(key: &str) -> bool {
        catalog::CHANGEABLE_DURING_COPY.contains(&key)
    }

    /// The option's default, if it has one that can be written as text.
    pub fn default_of(key: &str) -> Option<&'static str> {
        catalog::find(key)?.0.default
    }

    /// The column that an option is about. Several columns are separated by commas.
    pub fn column_in_key(key: &str) -> Option<&str> {
        catalog::find(key).map(|(_, name)| name).filter(|name| !name.is_empty())
    }

    /// Rewrites the options that users ask for so that Java Paimon opens the table. Java Paimon no longer has the
    /// function `count`, and refuses a minimum number of snapshots above the maximum, even if the minimum is the
    /// default.
    pub fn normalize_for_java(settings: &mut Settings) {
        let count = |key: &str| settings.get(key).map(String::as_str).or(Self::default_of(key))?.parse::<i64>().ok();
        if let Some(most) =
            count("snapshot.num-retained.max").filter(|most| Some(*most) < count("snapshot.num-retained.min"))
        {
            settings.insert("snapshot.num-retained.min".into(), most.to_string());
        }
        for (key, value) in settings.clone() {
            if let Some(column) = catalog::counted_column(&key, &value) {
                settings.extend([(format!("{}{column}", COUNT_OPTION_PREFIX), "true".into()), (key, "sum".into())]);
            }
        }
    }

    /// Parses the options of a schema. Options that only tune other engines are skipped.
    pub fn from_stored(settings: &Settings) -> Result<Self, String> {
        let mut options = catalog::defaults()?;
        options.read_only_reason = foreign::check(settings)?;
        for (key, value) in settings {
            let Some((spec, name)) = catalog::find(foreign::current_name(key)) else { continue };
            let Err(cause) = (spec.set)(&mut options, name, value) else { continue };
            let cause = format!("table option `{key}`: {cause}");
            match spec.scope {
                _ if foreign::is_only_for_new_files(key) => {}
                OptionScope::PerRun => options.read_only_reason = Some(cause),
                OptionScope::Persistent | OptionScope::Immutable => return Err(cause),
            }
        }
        Ok(options)
    }

    pub fn compression(&self) -> Compression {
        match self.codec {
            Codec::Zstd => Compression::ZSTD(self.zstd_level),
            Codec::Snappy => Compression::SNAPPY,
            Codec::Gzip => Compression::GZIP(GzipLevel::default()),
            // Parquet has deprecated its other LZ4 codec, which DuckDB and others do not read.
            Codec::Lz4 => Compression::LZ4_RAW,
            Codec::None => Compression::UNCOMPRESSED,
        }
    }

    pub fn partition_naming(&self) -> PartitionNaming<'_> {
        PartitionNaming { default_name: &self.default_partition, uses_legacy_names: self.legacy_partition_names }
    }

    /// Writing waits for compaction while a bucket has more sorted runs than this.
    pub fn stop_trigger(&self) -> usize {
        self.stop_trigger.unwrap_or(self.compaction_trigger + 3).max(self.compaction_trigger)
    }

    pub fn top_level(&self) -> Level {
        Level(self.levels.map_or(self.compaction_trigger as i32, |levels| levels - 1))
    }

    /// The lowest level whose rows have appeared in the changelog. Some producers write the changelog only when they
    /// compact.
    pub fn first_level_in_changelog(&self) -> Level {
        match self.changelog_producer {
            ChangelogProducer::None | ChangelogProducer::Input => Level::ZERO,
            ChangelogProducer::Lookup => Level(1),
            ChangelogProducer::FullCompaction => self.top_level(),
        }
    }

    /// The minimum number of files that a compaction merges in a table without a key.
    pub fn compaction_min_files(&self) -> usize {
        self.compaction_min_files.unwrap_or(self.compaction_trigger).max(2)
    }

    /// Whether compaction looks up the stored version of each row that leaves level 0, and merges the two. Each level
    /// above 0 then holds fully merged rows.
    pub fn needs_lookup(&self) -> bool {
        self.deletion_vectors
            || self.changelog_producer == ChangelogProducer::Lookup
            || self.merging.engine == MergeEngine::FirstRow
            || self.force_lookup
    }

    /// Whether a table with a key should get deletion vectors for its Iceberg and Delta views. That is the case if the
    /// views need vectors to show every checkpoint, and the other options allow vectors.
    pub fn views_need_deletion_vectors(&self) -> bool {
        self.views.is_enabled()
            && self.merging.engine != MergeEngine::FirstRow
            && self.changelog_producer != ChangelogProducer::FullCompaction
            && self.full_compaction_commits != Some(1)
            && !self.write_only
    }

    /// Whether the source should send the old row with each update and delete.
    pub fn needs_old_images(&self) -> bool {
        let merging = &self.merging;
        merging.engine == MergeEngine::Aggregation
            || !merging.sequence_groups.is_empty()
            || !merging.sequence_columns.is_empty()
            || self.changelog_producer == ChangelogProducer::Input
    }

    /// After how many checkpoints a table is compacted fully.
    pub fn full_compaction_commits(&self) -> Option<u32> {
        self.full_compaction_commits.or((self.changelog_producer == ChangelogProducer::FullCompaction).then_some(1))
    }
}
