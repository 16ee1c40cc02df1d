//! Lists of the keys of other programs that inlet does not act on, such as most of Paimon's table options.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use super::one_of;
use crate::error::{Error, Result, closest_match};
use crate::events::InternalEvent;
use crate::units::{parse_count, parse_duration, parse_flag, parse_size};

const STORED_REASON: &str = "It is stored in the table, for the engines that read it";

/// A list is made of groups. A group's first line says how its keys are treated, and its indented lines name the keys.
///
/// | First line | The key is |
/// |---|---|
/// | `ignored \| reason` | Dropped with a notice |
/// | `refused \| reason \| remedy` | An error. With `key=a,b`, these values are ignored instead |
/// | `stored \| kind` | Passed on, if its value is a `flag`, `count`, `size`, `duration` or `text`. With `key=a,b`, it must be one of these |
///
/// A `*` in a key stands for any text. Of several keys that match, the longest decides.
#[derive(Clone, Copy)]
pub struct ForeignKeys(pub &'static str);

#[derive(Debug, PartialEq)]
pub enum Treatment {
    Unknown,
    Ignored,
    /// Holds the value, in a spelling that Java reads.
    Stored(String),
}

struct Entry {
    group: &'static str,
    pattern: &'static str,
    values: &'static str,
}

impl ForeignKeys {
    fn entries(self) -> impl Iterator<Item = Entry> {
        let mut group = "";
        self.0.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).flat_map(move |line| {
            let keys = if line.starts_with(' ') {
                line
            } else {
                group = line;
                ""
            };
            keys.split_whitespace().map(move |key| {
                let (pattern, values) = key.split_once('=').unwrap_or((key, ""));
                Entry { group, pattern, values }
            })
        })
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> {
        self.entries().map(|entry| entry.pattern)
    }

    /// Treats a key as the list says. `written` is the key as the user wrote it, for messages. They never repeat the value
    /// of a key that is ignored or refused, because it may be a secret.
    pub fn treat(self, key: &str, value: &str, written: &str) -> Result<Treatment> {
        let matching = self.entries().filter(|entry| wildcard_matches(entry.pattern, key));
        let Some(entry) = matching.max_by_key(|entry| (entry.pattern == key, entry.pattern.len())) else {
            return Ok(Treatment::Unknown);
        };
        let mut fields = entry.group.split('|').map(str::trim);
        let [treatment, detail, remedy] = std::array::from_fn(|_| fields.next().unwrap_or_default());
        let (value, values) = (value.trim(), Vec::from_iter(entry.values.split_terminator(',')));
        match treatment {
            "stored" => {
                let invalid = |cause| Error::usage(format!("`{written}`: {cause}")).help("correct the value");
                let stored = java_spelling(value, detail, &values).map_err(invalid)?;
                notice_ignored(written, STORED_REASON);
                return Ok(Treatment::Stored(stored));
            }
            "ignored" => notice_ignored(written, detail),
            _ if one_of(&values)(value).is_ok() => {
                notice_ignored(written, "inlet always does what this value asks for")
            }
            _ => return Err(Error::usage(format!("`{written}` is not supported. {detail}")).help(remedy)),
        }
        Ok(Treatment::Ignored)
    }
}

fn wildcard_matches(pattern: &str, key: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => key.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == key,
    }
}

fn java_spelling(value: &str, kind: &str, values: &[&'static str]) -> Result<String, String> {
    match kind {
        "flag" => parse_flag(value).map(|flag| flag.to_string()),
        "count" => parse_count(value, 1).map(|count| count.min(i32::MAX as u32).to_string()),
        "size" => parse_size(value).map(|bytes| format!("{bytes} bytes")),
        "duration" => parse_java_duration(value).map(|duration| format!("{} ms", duration.as_millis())),
        _ if values.is_empty() => Ok(value.to_owned()),
        _ => one_of(values)(value).map(String::from),
    }
}

/// Flink and Paimon read a number without a unit as milliseconds.
pub fn parse_java_duration(text: &str) -> Result<std::time::Duration, String> {
    text.trim().parse().map(std::time::Duration::from_millis).or_else(|_| parse_duration(text))
}

/// Tells the user that a key has no effect, once for each key, however many rules or tables repeat it.
pub fn notice_ignored(key: &str, reason: &str) {
    static NOTICED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if NOTICED.lock().unwrap_or_else(PoisonError::into_inner).insert(key.to_owned()) {
        InternalEvent::SettingIgnored { key: key.to_owned(), reason: reason.to_owned() }.emit();
    }
}

/// The remedy for a key that is in no list. It names the nearest of `known`.
pub fn nearest_key_help<'a>(key: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known = Vec::from_iter(known);
    let similarity = |name: &str| strsim::sorensen_dice(key, name);
    let nearest = known.iter().max_by(|one, other| similarity(one).total_cmp(&similarity(other)));
    match (closest_match(key, known.iter().copied()), nearest) {
        (Some(name), _) => format!("did you mean `{name}`?"),
        (None, Some(name)) => format!("correct or remove it; the nearest is `{name}`"),
        (None, None) => "remove it".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_key_decides_and_no_secret_is_repeated() {
        let list = ForeignKeys(
            "# A comment\nignored | It tunes\n  a.* a.b.x\n\nrefused | It matters | drop it\n  a.b.* on=false\n  f.*.g\n\
             stored | size\n  big\nstored | text\n  mode=x,y",
        );
        let treat = |key, value| list.treat(key, value, key).map_err(|error| error.to_string());
        for (key, value) in [("a.c", "1"), ("a.b.x", "1"), ("on", " FALSE")] {
            assert_eq!(treat(key, value), Ok(Treatment::Ignored), "{key}");
        }
        for key in ["a.b.y", "on", "f.n.g"] {
            assert_eq!(treat(key, "sesame"), Err(format!("`{key}` is not supported. It matters")));
        }
        assert!(treat("a.b.y", "").is_err() && treat("mode", "z").is_err() && treat("big", "much").is_err());
        assert_eq!(treat("big", "1KiB"), Ok(Treatment::Stored("1024 bytes".into())));
        assert_eq!(treat("f.g", ""), Ok(Treatment::Unknown));
    }
}
