//! The configuration keys that the Kafka and Pulsar sources share. Their names are those of Flink's Kafka connector.

use std::time::Duration;

use regex::Regex;

use crate::connector::Findings;
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::settings::{Block, KeySet, comma_separated, one_of};
use crate::sources::formats::FormatConfig;
use crate::units::parse_duration;

/// The maximum length of a default pipeline name. The name is also used for a folder, and file systems limit the length
/// of folder names.
const MAX_NAME_LENGTH: usize = 80;
const STARTUP_MODES: &[&str] =
    &["earliest-offset", "latest-offset", "timestamp", "specific-offsets", "group-offsets", "earliest", "latest"];

pub const QUEUE_KEYS: KeySet = KeySet(include_str!("keys.txt"));

pub struct QueueConfig {
    /// The named topics, sorted. Empty if there is a pattern.
    pub topics: Vec<String>,
    /// The pattern as it was given, and compiled to match whole names.
    pub pattern: Option<(String, Regex)>,
    pub startup: StartupMode,
    pub discovery_interval: Duration,
    allows_lost_position: bool,
    pub format: FormatConfig,
}

pub enum StartupMode {
    Earliest,
    Latest,
    Timestamp(Millis),
    /// Starts at the given offsets. Other partitions start at their beginning.
    SpecificOffsets(Vec<SpecificOffset>),
    GroupOffsets,
}

pub struct SpecificOffset {
    /// `None` stands for every topic.
    pub topic: Option<String>,
    pub partition: i32,
    pub offset: i64,
}

impl QueueConfig {
    /// `own_keys` are the keys of the Kafka or the Pulsar source. Each allows different values for `scan.startup.mode`.
    pub fn parse(block: &mut Block, own_keys: KeySet) -> Result<Self> {
        let pattern = block.optional("topic-pattern", |text| match Regex::new(&format!("^(?:{text})$")) {
            Ok(whole) => Ok((text.to_owned(), whole)),
            Err(_) => Err(format!("`{text}` is not a regular expression")),
        })?;
        let mut topics = Vec::new();
        if pattern.is_some() {
            block.reject_key("topic", "`topic-pattern` is there too")?;
        } else {
            topics = block.required("topic", |list| {
                Some(comma_separated(&list.replace(';', ",")))
                    .filter(|topics| !topics.is_empty())
                    .ok_or("it names no topic".into())
            })?;
        }
        topics.sort();
        topics.dedup();
        let startup = match own_keys.read(block, "scan.startup.mode", one_of(STARTUP_MODES))? {
            "latest-offset" | "latest" => StartupMode::Latest,
            "timestamp" => StartupMode::Timestamp(block.required("scan.startup.timestamp-millis", parse_time)?),
            "specific-offsets" => {
                StartupMode::SpecificOffsets(block.required("scan.startup.specific-offsets", parse_offsets)?)
            }
            "group-offsets" => StartupMode::GroupOffsets,
            _ => StartupMode::Earliest,
        };
        for key in ["scan.startup.timestamp-millis", "scan.startup.specific-offsets"] {
            block.reject_key(key, "it is for another `scan.startup.mode`")?;
        }
        let interval = QUEUE_KEYS.read(block, "scan.topic-partition-discovery.interval", parse_duration)?;
        Ok(Self {
            topics,
            pattern,
            startup,
            discovery_interval: interval.max(Duration::from_millis(100)),
            allows_lost_position: QUEUE_KEYS.read(block, "scan.lost-position", one_of(&["stop", "earliest"]))?
                == "earliest",
            format: FormatConfig::parse(block)?,
        })
    }

    /// Whether there is a topic pattern and it matches this topic. The brokers' internal topics never match.
    pub fn matches_pattern(&self, topic: &str) -> bool {
        self.pattern.as_ref().is_some_and(|(_, whole)| whole.is_match(topic) && !topic.starts_with("__"))
    }

    pub fn describe(&self) -> String {
        self.pattern.as_ref().map_or_else(|| self.topics.join(","), |(text, _)| text.clone())
    }

    pub fn default_name(&self) -> String {
        let (name, mut checksum) = (self.describe(), flate2::Crc::new());
        checksum.update(name.as_bytes());
        if name.len() <= MAX_NAME_LENGTH { name } else { format!("{name:.40}-{:08x}", checksum.sum()) }
    }

    /// Reports that unread messages have been deleted. Fails unless the user has chosen to continue with the remaining
    /// ones.
    pub fn handle_lost_position(&self, topic: &str, partition: i32, cause: &str) -> Result<()> {
        let loss = format!("cannot carry on in {topic}, partition {partition}: {cause}");
        if !self.allows_lost_position {
            return Err(Error::data(loss).help(
                "sync into a new warehouse, or accept the gap with scan.lost-position=earliest; \
                 to prevent this, have the topic keep its messages for longer",
            ));
        }
        tracing::warn!("{loss}; going on from the earliest message");
        Ok(())
    }

    /// Adds findings on whether the configured topics exist. `found` is the number of existing topics that are
    /// selected, and `exists` says whether a named topic is among them.
    pub fn examine_topics(&self, found: usize, exists: impl Fn(&str) -> bool, findings: &mut Findings) {
        for topic in &self.topics {
            findings.record_check(
                format!("the topic {topic} exists"),
                if exists(topic) { Ok(()) } else { Self::handle_missing_topic(topic, true) },
            );
        }
        match &self.pattern {
            Some((text, _)) if found == 0 => findings.warn(format!("no topic matches {text}"), "check the pattern"),
            Some((text, _)) => findings.pass(format!("{found} of the topics match {text}")),
            None => {}
        }
    }

    /// Reports a topic that does not exist. This is normally a warning, because the topic may be created later. With
    /// `must_exist`, as in a run with `--once`, it is an error, because a warning would let a misspelt name go
    /// unnoticed.
    pub fn handle_missing_topic(topic: &str, must_exist: bool) -> Result<()> {
        if must_exist {
            return Err(Error::setup(format!("there is no topic {topic}"))
                .help("check its name; without --once, inlet waits for it"));
        }
        tracing::warn!("there is no topic {topic} now");
        Ok(())
    }
}

fn parse_time(text: &str) -> Result<Millis, String> {
    let from_rfc3339 = || Some(chrono::DateTime::parse_from_rfc3339(text).ok()?.timestamp_millis());
    let millis = text.parse().ok().or_else(from_rfc3339).filter(|millis| *millis >= 0);
    millis.map(Millis).ok_or(format!("`{text}` is neither milliseconds since 1970 nor like 2024-05-01T12:00:00Z"))
}

fn parse_offsets(text: &str) -> Result<Vec<SpecificOffset>, String> {
    let parse_entry = |entry: &str| {
        let parts = comma_separated(entry);
        let part = |name: &str| parts.iter().find_map(|part| Some(part.strip_prefix(name)?.strip_prefix(':')?.trim()));
        let (partition, offset) =
            (part("partition")?.parse().ok()?, part("offset")?.parse().ok().filter(|offset| *offset >= 0)?);
        let topic = part("topic").map(String::from);
        (parts.len() == 2 + usize::from(topic.is_some())).then_some(SpecificOffset { topic, partition, offset })
    };
    let entries = text.split(';').filter(|entry| !entry.trim().is_empty());
    entries
        .map(|entry| {
            parse_entry(entry)
                .ok_or(format!("`{entry}` is not like partition:0,offset:42 or topic:t,partition:0,offset:42"))
        })
        .collect()
}
