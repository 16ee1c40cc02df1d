//! Table options, under Paimon's names and with its defaults.

use std::collections::BTreeMap;
use std::time::Duration;

use parquet::basic::{Compression, GzipLevel, ZstdLevel};

use super::format::Level;
use crate::error::{Error, Result, closest};
use crate::units::{MIB, parse_count, parse_duration, parse_flag, parse_size};

#[derive(Clone, Debug)]
pub struct Options {
    pub buckets: i32,
    codec: Codec,
    zstd_level: ZstdLevel,
    pub target_file_size: u64,
    pub compaction_trigger: usize,
    stop_trigger: Option<usize>,
    pub max_size_amplification_percent: u64,
    pub size_ratio_percent: u64,
    pub write_only: bool,
    pub manifest_merge_min_count: usize,
    pub snapshot_time_retained: Duration,
    pub snapshots_retained_min: i64,
    pub snapshots_retained_max: i64,
}

#[derive(Clone, Copy, Debug)]
enum Codec {
    Zstd,
    Snappy,
    Gzip,
    None,
}

type Setter = fn(&mut Options, &str) -> Result<(), String>;

const SETTERS: &[(&str, Setter)] = &[
    ("bucket", |options, text| {
        let fixed = parse_count(text, 1).ok().and_then(|count| count.try_into().ok());
        fixed.map(|count| options.buckets = count).ok_or(format!("only fixed buckets are implemented, not `{text}`"))
    }),
    ("file.compression", |options, text| {
        options.codec = match text.to_ascii_lowercase().as_str() {
            "zstd" => Codec::Zstd,
            "snappy" => Codec::Snappy,
            "gzip" => Codec::Gzip,
            "none" | "uncompressed" => Codec::None,
            _ => return Err(format!("`{text}` is not one of zstd, snappy, gzip and none")),
        };
        Ok(())
    }),
    ("file.compression.zstd-level", |options, text| {
        let level = ZstdLevel::try_new(parse_count(text, 1)?.try_into().unwrap_or(i32::MAX));
        level.map(|level| options.zstd_level = level).map_err(|_| format!("`{text}` is not between 1 and 22"))
    }),
    ("target-file-size", |options, text| parse_size(text).map(|size| options.target_file_size = size as u64)),
    ("num-sorted-run.compaction-trigger", |options, text| {
        parse_count(text, 1).map(|runs| options.compaction_trigger = runs.min(1000) as usize)
    }),
    ("num-sorted-run.stop-trigger", |options, text| {
        parse_count(text, 1).map(|runs| options.stop_trigger = Some(runs as usize))
    }),
    ("compaction.max-size-amplification-percent", |options, text| {
        parse_count(text, 0).map(|percent| options.max_size_amplification_percent = percent.into())
    }),
    ("compaction.size-ratio", |options, text| {
        parse_count(text, 0).map(|percent| options.size_ratio_percent = percent.into())
    }),
    ("write-only", |options, text| parse_flag(text).map(|flag| options.write_only = flag)),
    ("manifest.merge-min-count", |options, text| {
        parse_count(text, 1).map(|count| options.manifest_merge_min_count = count as usize)
    }),
    ("snapshot.time-retained", |options, text| parse_duration(text).map(|time| options.snapshot_time_retained = time)),
    ("snapshot.num-retained.min", |options, text| {
        parse_count(text, 1).map(|count| options.snapshots_retained_min = count.into())
    }),
    ("snapshot.num-retained.max", |options, text| {
        parse_count(text, 1).map(|count| options.snapshots_retained_max = count.into())
    }),
    ("file.format", |_, text| only("parquet", text)),
    ("merge-engine", |_, text| only("deduplicate", text)),
    ("changelog-producer", |_, text| only("none", text)),
    ("deletion-vectors.enabled", |_, text| only("false", text)),
    ("ignore-delete", |_, text| only("false", text)),
];

/// Options that another writer may have set, and that change which rows a table holds.
const UNREADABLE: [&str; 3] = ["sequence.field", "bucket-key", "bucket-function.type"];

fn only(implemented: &str, text: &str) -> Result<(), String> {
    match text.eq_ignore_ascii_case(implemented) {
        true => Ok(()),
        false => Err(format!("`{text}` is not implemented, only `{implemented}`")),
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            buckets: 1,
            codec: Codec::Zstd,
            zstd_level: ZstdLevel::default(),
            target_file_size: 128 * MIB as u64,
            compaction_trigger: 5,
            stop_trigger: None,
            max_size_amplification_percent: 200,
            size_ratio_percent: 1,
            write_only: false,
            manifest_merge_min_count: 30,
            snapshot_time_retained: Duration::from_secs(3600),
            snapshots_retained_min: 10,
            snapshots_retained_max: i64::MAX,
        }
    }
}

impl Options {
    /// What every table without a key has, whatever is asked for.
    pub const WITHOUT_KEY: [(&str, &str); 2] = [("bucket", "-1"), ("deletion-vectors.enabled", "true")];

    /// Checks an option that a user asks for.
    pub fn check(key: &str, value: &str) -> Result<()> {
        let Some((_, set)) = SETTERS.iter().find(|(name, _)| *name == key) else {
            let names = || SETTERS.iter().map(|(name, _)| *name);
            let help = match closest(key, names()) {
                Some(name) => format!("did you mean `{name}`?"),
                None => format!("the table options are {}", Vec::from_iter(names()).join(", ")),
            };
            return Err(Error::usage(format!("the table option `{key}` is not implemented")).help(help));
        };
        set(&mut Self::default(), value).map_err(|cause| {
            Error::usage(format!("table option `{key}`: {cause}")).help("correct or remove the option")
        })
    }

    /// Java Paimon refuses a table that is to keep more snapshots at least than at most, even by default.
    pub fn reconcile(options: &mut BTreeMap<String, String>) {
        let count = |key: &str| options.get(key).and_then(|count| count.parse::<i64>().ok());
        let least = count("snapshot.num-retained.min").unwrap_or(Self::default().snapshots_retained_min);
        if let Some(most) = count("snapshot.num-retained.max").filter(|most| *most < least) {
            options.insert("snapshot.num-retained.min".into(), most.to_string());
        }
    }

    /// The options of a stored schema. Those that only tune other engines are passed over.
    pub fn stored(stored: &BTreeMap<String, String>, keyed: bool) -> Result<Self, String> {
        if let Some(key) = UNREADABLE.iter().find(|key| stored.contains_key(**key)) {
            return Err(format!("the table option `{key}` is not implemented"));
        }
        match (keyed, stored.get("bucket").is_some_and(|count| count != "-1")) {
            (true, false) => return Err("only fixed buckets are implemented".into()),
            (false, true) => return Err("buckets in a table without a key are not implemented".into()),
            _ => {}
        }
        let mut options = Self { buckets: -1, ..Self::default() };
        for (key, set) in
            SETTERS.iter().filter(|(key, _)| keyed || Self::WITHOUT_KEY.iter().all(|(fixed, _)| fixed != key))
        {
            if let Some(value) = stored.get(*key) {
                set(&mut options, value).map_err(|cause| format!("table option `{key}`: {cause}"))?;
            }
        }
        Ok(options)
    }

    pub fn compression(&self) -> Compression {
        match self.codec {
            Codec::Zstd => Compression::ZSTD(self.zstd_level),
            Codec::Snappy => Compression::SNAPPY,
            Codec::Gzip => Compression::GZIP(GzipLevel::default()),
            Codec::None => Compression::UNCOMPRESSED,
        }
    }

    /// Writing waits for compaction while a bucket has more sorted runs than this.
    pub fn stop_trigger(&self) -> usize {
        self.stop_trigger.unwrap_or(self.compaction_trigger + 3).max(self.compaction_trigger)
    }

    pub fn top_level(&self) -> Level {
        Level(self.compaction_trigger as i32)
    }
}
