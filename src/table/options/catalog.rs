//! Every option that inlet implements: its name, its scope, its default, and the parser of its value.

use std::time::Duration;

use parquet::basic::ZstdLevel;

use self::OptionScope::{Immutable, PerRun, Persistent};
use super::{ChangelogProducer, Codec, ColumnOptions, Options};
use crate::settings::{choice, comma_separated, one_of};
use crate::table::engine::{AggregateFunction, MergeEngine};
use crate::table::views::iceberg::MetadataLocation;
use crate::table::views::parse_formats;
use crate::units::{parse_count, parse_duration, parse_flag, parse_size};

/// The option `inlet.counts.<column>` marks a column whose function `count` is stored as a `sum` of ones.
pub const COUNT_OPTION_PREFIX: &str = "inlet.counts.";
/// The options that may change while a table is copied, because the copy's uncommitted files do not depend on them.
pub const CHANGEABLE_DURING_COPY: [&str; 4] =
    ["file.compression", "file.compression.zstd-level", "inlet.max-partitions-per-write", "target-file-size"];
const HOUR: Duration = Duration::from_secs(3600);

/// How long an option keeps its value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OptionScope {
    /// Each run of the pipeline sets the option again. It goes back to its default if the run does not name it.
    PerRun,
    /// The option stays until a run gives it another value.
    Persistent,
    /// The option cannot change, because stored rows would then mean something else.
    Immutable,
}

/// Sets an option. Its arguments are the text that the `*` of the key stands for, and the value.
type Setter = fn(&mut Options, &str, &str) -> Result<(), String>;

pub struct OptionSpec {
    key: &'static str,
    pub scope: OptionScope,
    pub default: Option<&'static str>,
    pub set: Setter,
}

/// Each line is a key, its scope, its default if it has one, and the field that takes the parsed value.
macro_rules! options {
    ($($key:literal, $scope:ident $(= $default:literal)?, |$options:ident, $name:pat_param| $field:expr => $parse:expr;)*) => {
        const SPECS: &[OptionSpec] = &[$(OptionSpec {
            key: $key,
            scope: $scope,
            default: [$(Some($default),)? None][0],
            set: |$options, $name, text| Ok($field = $parse(text)?),
        }),*];
    };
}

options! {
    "bucket", Persistent = "-1", |options, _| options.buckets => buckets;
    "bucket-key", Immutable, |options, _| options.bucket_key => names;
    "partition", Immutable, |_options, _| _ => names;
    "partition.default-name", Immutable = "__DEFAULT_PARTITION__", |options, _| options.default_partition => text;
    "partition.legacy-name", Immutable = "true", |options, _| options.legacy_partition_names => parse_flag;
    "dynamic-bucket.target-row-num", Persistent = "2000000", |options, _| options.bucket_target_rows => positive;
    "dynamic-bucket.initial-buckets", Persistent = "1", |options, _| options.initial_buckets => positive;
    "dynamic-bucket.max-buckets", Persistent, |options, _| options.max_buckets => |text| buckets(text).map(|most| Some(most).filter(|most| *most > 0));
    "comment", Persistent, |_options, _| _ => Ok::<&str, String>;
    "inlet.target-bucket-size", PerRun = "1GiB", |options, _| options.bucket_target_size => size;
    "inlet.background-rewrite-size", PerRun = "4MiB", |options, _| options.background_rewrite_size => size;
    "inlet.max-partitions-per-write", PerRun = "100000", |options, _| options.max_partitions_per_write => positive;

    "merge-engine", Immutable = "deduplicate", |options, _| options.merging.engine => choice(MergeEngine::NAMES);
    "sequence.field", Immutable, |options, _| options.merging.sequence_columns => names;
    "sequence.field.sort-order", Immutable = "ascending", |options, _| options.merging.descending => choice(&[("ascending", false), ("descending", true)]);
    "rowkind.field", Persistent, |options, _| options.merging.row_kind_column => some(text);
    "ignore-delete", Persistent, |options, _| options.merging.ignores_deletes => parse_flag;
    "ignore-update-before", Persistent, |options, _| options.merging.ignores_update_before => parse_flag;
    "aggregation.remove-record-on-delete", Persistent, |options, _| options.merging.aggregation_removes_on_delete => parse_flag;
    "partial-update.remove-record-on-delete", Persistent, |options, _| options.merging.partial_update_removes_on_delete => parse_flag;
    "partial-update.remove-record-on-sequence-group", Persistent, |options, _| options.merging.removing_groups => names;
    "fields.default-aggregate-function", Persistent, |options, _| options.merging.default_function => some(choice(AggregateFunction::NAMES));
    "fields.*.sequence-group", Persistent, |options, name| *group(options, name) => names;
    "fields.*.aggregate-function", Persistent, |options, name| column(options, name).function => some(choice(AggregateFunction::NAMES));
    "fields.*.ignore-retract", Persistent, |options, name| column(options, name).ignores_retractions => parse_flag;
    "fields.*.distinct", Persistent, |options, name| column(options, name).distinct => parse_flag;
    "fields.*.list-agg-delimiter", Persistent, |options, name| column(options, name).delimiter => |text: &str| Ok::<_, String>(Some(text.to_owned()));
    "inlet.counts.*", Persistent, |options, name| column(options, name).is_count => parse_flag;
    "inlet.type.*", Persistent, |options, name| column(options, name).data_type => some(str::parse);

    "changelog-producer", Persistent = "none", |options, _| options.changelog_producer => choice(PRODUCERS);
    "changelog-producer.row-deduplicate", Persistent, |options, _| options.changelog_skips_unchanged => parse_flag;
    "deletion-vectors.enabled", Persistent = "false", |options, _| options.deletion_vectors => parse_flag;
    "deletion-vectors.bitmap64", Persistent, |options, _| options.uses_64_bit_vectors => parse_flag;
    "lookup.cache", PerRun, |_options, _| _ => one_of(&["AUTO", "FULL", "MEMORY"]);
    "force-lookup", Persistent, |options, _| options.force_lookup => parse_flag;
    "full-compaction.delta-commits", Persistent, |options, _| options.full_compaction_commits => some(positive);
    "num-levels", Persistent, |options, _| options.levels => |text| parse_count(text, 2).map(|levels| Some(levels.min(1000) as i32));

    "inlet.views", Persistent, |options, _| options.views.formats => parse_formats;
    "inlet.iceberg.location", Persistent, |options, _| options.views.iceberg_location => choice(&[("table", MetadataLocation::Table), ("catalog", MetadataLocation::Catalog)]);
    "inlet.upgrade-files", Persistent, |options, _| options.upgrades_files => parse_flag;
    "inlet.hudi.interval", PerRun = "10min", |options, _| options.views.hudi_interval => parse_duration;
    "metadata.iceberg.format-version", Persistent = "2", |options, _| options.views.iceberg_version => choice(&[("2", 2), ("3", 3)]);

    "file.format", PerRun, |_options, _| _ => one_of(&["parquet"]);
    "file.compression", PerRun, |options, _| options.codec => choice(CODECS);
    "file.compression.zstd-level", PerRun, |options, _| options.zstd_level => zstd_level;
    "target-file-size", PerRun = "128MiB", |options, _| options.target_file_size => size;
    "file-index.bloom-filter.columns", PerRun, |options, _| options.bloom_columns => names;
    "file-index.bloom-filter.*.items", PerRun, |options, name| column(options, name).bloom_items => some(positive);
    "file-index.bloom-filter.*.fpp", PerRun, |options, name| column(options, name).bloom_false_positives => some(probability);
    "file-index.in-manifest-threshold", PerRun = "500", |options, _| options.max_embedded_index_bytes => parse_size;

    "write-only", PerRun, |options, _| options.write_only => parse_flag;
    "num-sorted-run.compaction-trigger", PerRun = "5", |options, _| options.compaction_trigger => |text| positive(text).map(|runs: usize| runs.min(1000));
    "num-sorted-run.stop-trigger", PerRun, |options, _| options.stop_trigger => some(positive);
    "compaction.max-size-amplification-percent", PerRun = "200", |options, _| options.max_size_amplification_percent => percent;
    "compaction.size-ratio", PerRun = "1", |options, _| options.size_ratio_percent => percent;
    "compaction.min.file-num", PerRun, |options, _| options.compaction_min_files => some(positive);
    "compaction.optimization-interval", PerRun, |options, _| options.optimization_interval => some(parse_duration);
    "manifest.merge-min-count", PerRun = "30", |options, _| options.manifest_merge_min_count => positive;

    "snapshot.time-retained", PerRun = "1h", |options, _| options.retention.time => parse_duration;
    "snapshot.num-retained.min", PerRun = "10", |options, _| options.retention.min_snapshots => positive;
    "snapshot.num-retained.max", PerRun, |options, _| options.retention.max_snapshots => some(positive);
    "consumer.expiration-time", PerRun, |options, _| options.consumer_lifetime => some(parse_duration);
    "record-level.expire-time", PerRun, |options, _| options.record_lifetime => some(parse_duration);
    "record-level.time-field", PerRun, |options, _| options.record_time_column => some(text);
    "partition.expiration-time", PerRun, |options, _| options.partition_expiry.lifetime => some(parse_duration);
    "partition.expiration-check-interval", PerRun = "1h", |options, _| options.partition_expiry.check_interval => parse_duration;
    "partition.expiration-strategy", PerRun, |options, _| options.partition_expiry.by_update_time => choice(&[("values-time", false), ("update-time", true)]);
    "partition.timestamp-pattern", PerRun, |options, _| options.partition_expiry.pattern => some(text);
    "partition.timestamp-formatter", PerRun, |options, _| options.partition_expiry.format => some(time_format);

    "tag.automatic-creation", PerRun, |options, _| options.tagging.automatic => choice(&[("none", false), ("process-time", true)]);
    "tag.creation-period", PerRun = "daily", |options, _| options.tagging.period => choice(&[("daily", 24 * HOUR), ("hourly", HOUR), ("two-hours", 2 * HOUR)]);
    "tag.creation-period-duration", PerRun, |options, _| options.tagging.custom_period => some(whole_minutes);
    "tag.creation-delay", PerRun, |options, _| options.tagging.delay => parse_duration;
    "tag.period-formatter", PerRun = "with_dashes", |options, _| options.tagging.separators => choice(TAG_SEPARATORS);
    "tag.num-retained-max", PerRun, |options, _| options.tagging.max_tags => some(positive);
    "tag.default-time-retained", PerRun, |options, _| options.tagging.lifetime => some(parse_duration);
    "sink.process-time-zone", PerRun, |options, _| options.tagging.zone => zone;
}

const PRODUCERS: &[(&str, ChangelogProducer)] = &[
    ("none", ChangelogProducer::None),
    ("input", ChangelogProducer::Input),
    ("lookup", ChangelogProducer::Lookup),
    ("full-compaction", ChangelogProducer::FullCompaction),
];
const CODECS: &[(&str, Codec)] = &[
    ("zstd", Codec::Zstd),
    ("snappy", Codec::Snappy),
    ("gzip", Codec::Gzip),
    ("lz4", Codec::Lz4),
    ("lz4_raw", Codec::Lz4),
    ("none", Codec::None),
    ("uncompressed", Codec::None),
];
const TAG_SEPARATORS: &[(&str, [&str; 2])] =
    &[("with_dashes", ["-", " "]), ("without_dashes", ["", " "]), ("without_dashes_and_spaces", ["", ""])];

pub fn keys() -> impl Iterator<Item = &'static str> {
    SPECS.iter().map(|spec| spec.key).filter(|key| !key.starts_with(COUNT_OPTION_PREFIX))
}

/// Finds an option by its key. Also returns the text that the option's `*` stands for.
pub fn find(key: &str) -> Option<(&'static OptionSpec, &str)> {
    SPECS.iter().find_map(|spec| match spec.key.split_once('*') {
        Some((start, end)) => Some((spec, key.strip_prefix(start)?.strip_suffix(end).filter(|name| !name.is_empty())?)),
        None => (spec.key == key).then_some((spec, "")),
    })
}

pub fn defaults() -> Result<Options, String> {
    let mut options = Options::default();
    SPECS.iter().try_for_each(|spec| spec.default.map_or(Ok(()), |text| (spec.set)(&mut options, "", text)))?;
    Ok(options)
}

pub fn counted_column<'a>(key: &'a str, value: &str) -> Option<&'a str> {
    key.strip_prefix("fields.")?.strip_suffix(".aggregate-function").filter(|_| value.eq_ignore_ascii_case("count"))
}

fn column<'a>(options: &'a mut Options, name: &str) -> &'a mut ColumnOptions {
    options.columns.entry(name.to_owned()).or_default()
}

fn group<'a>(options: &'a mut Options, sequence_columns: &str) -> &'a mut Vec<String> {
    &mut options.merging.sequence_groups.push_mut([comma_separated(sequence_columns), Vec::new()])[1]
}

fn some<T>(parse: impl Fn(&str) -> Result<T, String>) -> impl Fn(&str) -> Result<Option<T>, String> {
    move |text| parse(text).map(Some)
}

fn text(text: &str) -> Result<String, String> {
    if text.is_empty() { Err("the value is empty".into()) } else { Ok(text.to_owned()) }
}

fn names(list: &str) -> Result<Vec<String>, String> {
    Ok(comma_separated(list))
}

fn positive<T: TryFrom<u32>>(text: &str) -> Result<T, String> {
    T::try_from(parse_count(text, 1)?).map_err(|_| format!("`{text}` is too large"))
}

fn percent(text: &str) -> Result<u64, String> {
    parse_count(text, 0).map(u64::from)
}

fn size(text: &str) -> Result<u64, String> {
    parse_size(text).map(|size| size.max(1) as u64)
}

fn buckets(text: &str) -> Result<i32, String> {
    match text.trim() {
        "-1" => Ok(-1),
        "-2" => Err("postponed buckets (-2) are not implemented".into()),
        count => positive(count),
    }
}

fn probability(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|value| *value > 0.0 && *value < 1.0).ok_or(format!("`{text}` is not between 0 and 1"))
}

fn zstd_level(text: &str) -> Result<ZstdLevel, String> {
    ZstdLevel::try_new(positive(text)?).map_err(|_| format!("`{text}` is not between 1 and 22"))
}

fn whole_minutes(text: &str) -> Result<Duration, String> {
    let whole = |period: &Duration| !period.is_zero() && period.as_millis().is_multiple_of(60_000);
    Some(parse_duration(text)?).filter(whole).ok_or(format!("`{text}` is not a whole number of minutes"))
}

fn zone(text: &str) -> Result<chrono_tz::Tz, String> {
    text.parse().map_err(|_| format!("`{text}` is not a time zone such as Europe/Paris"))
}

/// Translates a time pattern from Java's notation to that of `strftime`.
fn time_format(pattern: &str) -> Result<String, String> {
    const PARTS: [(&str, &str); 7] =
        [("yyyy", "%Y"), ("uuuu", "%Y"), ("MM", "%m"), ("dd", "%d"), ("HH", "%H"), ("mm", "%M"), ("ss", "%S")];
    let mut format = String::new();
    for (nth, part) in pattern.replace('%', "%%").split('\'').enumerate() {
        let quoted = nth % 2 == 1;
        if !quoted
            && PARTS
                .iter()
                .fold(part.to_owned(), |rest, (java, _)| rest.replace(java, ""))
                .contains(|letter: char| letter.is_ascii_alphabetic())
        {
            return Err(format!("of `{pattern}`, only yyyy, MM, dd, HH, mm and ss are implemented"));
        }
        let mut rest = part;
        while let Some(first) = rest.chars().next() {
            let literal = &rest[..first.len_utf8()];
            let (java, ours) =
                PARTS.into_iter().find(|(java, _)| !quoted && rest.starts_with(java)).unwrap_or((literal, literal));
            format.push_str(ours);
            rest = &rest[java.len()..];
        }
    }
    Ok(format)
}
