//! Every option that inlet implements: its name, its scope, its default, and the parser of its value.

use std::time::Duration;

use parquet::basic::ZstdLevel;

use self::Scope::{Fixed, Lasting, Tuning};
use super::{Codec, ColumnOptions, Options, Producer};
use crate::settings::{choice, comma_separated, one_of};
use crate::table::engine::{Function, MergeEngine};
use crate::table::views::iceberg::Location;
use crate::table::views::parse_formats;
use crate::units::{parse_count, parse_duration, parse_flag, parse_size};

/// The option `inlet.counts.<column>` marks a column whose function `count` is stored as a `sum` of ones.
pub const COUNTS: &str = "inlet.counts.";
/// The options that the staged files of a copy do not depend on.
pub const FREE_OF_STAGED_FILES: [&str; 4] =
    ["file.compression", "file.compression.zstd-level", "inlet.max-partitions-per-write", "target-file-size"];
const HOUR: Duration = Duration::from_secs(3600);

/// How long an option keeps its value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Each run of the pipeline sets the option again. It goes back to its default if the run does not name it.
    Tuning,
    /// The option stays until a run gives it another value.
    Lasting,
    /// The option cannot change, because stored rows would then mean something else.
    Fixed,
}

/// Sets an option. Its arguments are the text that the `*` of the key stands for, and the value.
type Setter = fn(&mut Options, &str, &str) -> Result<(), String>;

pub struct OptionSpec {
    key: &'static str,
    pub scope: Scope,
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
    "bucket", Lasting = "-1", |options, _| options.buckets => buckets;
    "bucket-key", Fixed, |options, _| options.bucket_key => names;
    "partition", Fixed, |_options, _| _ => names;
    "partition.default-name", Fixed = "__DEFAULT_PARTITION__", |options, _| options.default_partition => text;
    "partition.legacy-name", Fixed = "true", |options, _| options.legacy_partition_names => parse_flag;
    "dynamic-bucket.target-row-num", Lasting = "2000000", |options, _| options.bucket_target_rows => positive;
    "dynamic-bucket.initial-buckets", Lasting = "1", |options, _| options.initial_buckets => positive;
    "dynamic-bucket.max-buckets", Lasting, |options, _| options.most_buckets => |text| buckets(text).map(|most| Some(most).filter(|most| *most > 0));
    "comment", Lasting, |_options, _| _ => Ok::<&str, String>;
    "inlet.target-bucket-size", Tuning = "1GiB", |options, _| options.bucket_target_size => size;
    "inlet.max-partitions-per-write", Tuning = "100000", |options, _| options.most_partitions_written => positive;

    "merge-engine", Fixed = "deduplicate", |options, _| options.merging.engine => choice(MergeEngine::NAMES);
    "sequence.field", Fixed, |options, _| options.merging.sequence_columns => names;
    "sequence.field.sort-order", Fixed = "ascending", |options, _| options.merging.descending => choice(&[("ascending", false), ("descending", true)]);
    "rowkind.field", Lasting, |options, _| options.merging.kind_column => some(text);
    "ignore-delete", Lasting, |options, _| options.merging.ignores_deletes => parse_flag;
    "ignore-update-before", Lasting, |options, _| options.merging.ignores_old_images => parse_flag;
    "aggregation.remove-record-on-delete", Lasting, |options, _| options.merging.aggregation_removes => parse_flag;
    "partial-update.remove-record-on-delete", Lasting, |options, _| options.merging.partial_update_removes => parse_flag;
    "partial-update.remove-record-on-sequence-group", Lasting, |options, _| options.merging.removing_groups => names;
    "fields.default-aggregate-function", Lasting, |options, _| options.merging.default_function => some(choice(Function::NAMES));
    "fields.*.sequence-group", Lasting, |options, name| *group(options, name) => names;
    "fields.*.aggregate-function", Lasting, |options, name| column(options, name).function => some(choice(Function::NAMES));
    "fields.*.ignore-retract", Lasting, |options, name| column(options, name).ignores_retractions => parse_flag;
    "fields.*.distinct", Lasting, |options, name| column(options, name).distinct => parse_flag;
    "fields.*.list-agg-delimiter", Lasting, |options, name| column(options, name).delimiter => |text: &str| Ok::<_, String>(Some(text.to_owned()));
    "inlet.counts.*", Lasting, |options, name| column(options, name).counts => parse_flag;
    "inlet.type.*", Lasting, |options, name| column(options, name).data_type => some(str::parse);

    "changelog-producer", Lasting = "none", |options, _| options.producer => choice(PRODUCERS);
    "changelog-producer.row-deduplicate", Lasting, |options, _| options.changelog_skips_unchanged => parse_flag;
    "deletion-vectors.enabled", Lasting = "false", |options, _| options.deletion_vectors => parse_flag;
    "deletion-vectors.bitmap64", Lasting, |options, _| options.wide_vectors => parse_flag;
    "lookup.cache", Tuning, |_options, _| _ => one_of(&["AUTO", "FULL", "MEMORY"]);
    "force-lookup", Lasting, |options, _| options.force_lookup => parse_flag;
    "full-compaction.delta-commits", Lasting, |options, _| options.full_compaction_commits => some(positive);
    "num-levels", Lasting, |options, _| options.levels => |text| parse_count(text, 2).map(|levels| Some(levels.min(1000) as i32));

    "inlet.views", Lasting, |options, _| options.views.formats => parse_formats;
    "inlet.iceberg.location", Lasting, |options, _| options.views.iceberg_location => choice(&[("table", Location::Table), ("catalog", Location::Catalog)]);
    "metadata.iceberg.format-version", Lasting = "2", |options, _| options.views.iceberg_version => choice(&[("2", 2), ("3", 3)]);

    "file.format", Tuning, |_options, _| _ => one_of(&["parquet"]);
    "file.compression", Tuning, |options, _| options.codec => choice(CODECS);
    "file.compression.zstd-level", Tuning, |options, _| options.zstd_level => zstd_level;
    "target-file-size", Tuning = "128MiB", |options, _| options.target_file_size => size;
    "file-index.bloom-filter.columns", Tuning, |options, _| options.bloom_columns => names;
    "file-index.bloom-filter.*.items", Tuning, |options, name| column(options, name).bloom_items => some(positive);
    "file-index.bloom-filter.*.fpp", Tuning, |options, name| column(options, name).bloom_false_positives => some(probability);
    "file-index.in-manifest-threshold", Tuning = "500", |options, _| options.largest_embedded_index => parse_size;

    "write-only", Tuning, |options, _| options.write_only => parse_flag;
    "num-sorted-run.compaction-trigger", Tuning = "5", |options, _| options.compaction_trigger => |text| positive(text).map(|runs: usize| runs.min(1000));
    "num-sorted-run.stop-trigger", Tuning, |options, _| options.stop_trigger => some(positive);
    "compaction.max-size-amplification-percent", Tuning = "200", |options, _| options.max_size_amplification_percent => percent;
    "compaction.size-ratio", Tuning = "1", |options, _| options.size_ratio_percent => percent;
    "compaction.min.file-num", Tuning, |options, _| options.least_files_joined => some(positive);
    "compaction.optimization-interval", Tuning, |options, _| options.optimization_interval => some(parse_duration);
    "manifest.merge-min-count", Tuning = "30", |options, _| options.manifest_merge_min_count => positive;

    "snapshot.time-retained", Tuning = "1h", |options, _| options.retention.time => parse_duration;
    "snapshot.num-retained.min", Tuning = "10", |options, _| options.retention.least => positive;
    "snapshot.num-retained.max", Tuning, |options, _| options.retention.most => some(positive);
    "consumer.expiration-time", Tuning, |options, _| options.consumer_lifetime => some(parse_duration);
    "record-level.expire-time", Tuning, |options, _| options.record_lifetime => some(parse_duration);
    "record-level.time-field", Tuning, |options, _| options.record_time_column => some(text);
    "partition.expiration-time", Tuning, |options, _| options.partition_expiry.lifetime => some(parse_duration);
    "partition.expiration-check-interval", Tuning = "1h", |options, _| options.partition_expiry.check_interval => parse_duration;
    "partition.expiration-strategy", Tuning, |options, _| options.partition_expiry.by_update_time => choice(&[("values-time", false), ("update-time", true)]);
    "partition.timestamp-pattern", Tuning, |options, _| options.partition_expiry.pattern => some(text);
    "partition.timestamp-formatter", Tuning, |options, _| options.partition_expiry.format => some(time_format);

    "tag.automatic-creation", Tuning, |options, _| options.tagging.automatic => choice(&[("none", false), ("process-time", true)]);
    "tag.creation-period", Tuning = "daily", |options, _| options.tagging.period => choice(&[("daily", 24 * HOUR), ("hourly", HOUR), ("two-hours", 2 * HOUR)]);
    "tag.creation-period-duration", Tuning, |options, _| options.tagging.own_period => some(whole_minutes);
    "tag.creation-delay", Tuning, |options, _| options.tagging.delay => parse_duration;
    "tag.period-formatter", Tuning = "with_dashes", |options, _| options.tagging.separators => choice(TAG_SEPARATORS);
    "tag.num-retained-max", Tuning, |options, _| options.tagging.most => some(positive);
    "tag.default-time-retained", Tuning, |options, _| options.tagging.lifetime => some(parse_duration);
    "sink.process-time-zone", Tuning, |options, _| options.tagging.zone => zone;
}

const PRODUCERS: &[(&str, Producer)] = &[
    ("none", Producer::None),
    ("input", Producer::Input),
    ("lookup", Producer::Lookup),
    ("full-compaction", Producer::FullCompaction),
];
const CODECS: &[(&str, Codec)] = &[
    ("zstd", Codec::Zstd),
    ("snappy", Codec::Snappy),
    ("gzip", Codec::Gzip),
    ("none", Codec::None),
    ("uncompressed", Codec::None),
];
const TAG_SEPARATORS: &[(&str, [&str; 2])] =
    &[("with_dashes", ["-", " "]), ("without_dashes", ["", " "]), ("without_dashes_and_spaces", ["", ""])];

pub fn keys() -> impl Iterator<Item = &'static str> {
    SPECS.iter().map(|spec| spec.key).filter(|key| !key.starts_with(COUNTS))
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
    &mut options.merging.groups.push_mut([comma_separated(sequence_columns), Vec::new()])[1]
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
