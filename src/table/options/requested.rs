//! Decides what becomes of a table option that a user asks for: inlet acts on it, stores it for other engines, ignores
//! it, or refuses it.

use super::{COUNT_OPTION_PREFIX, Options, catalog, foreign};
use crate::error::{Error, Result};
use crate::settings::{ForeignKeys, Treatment, nearest_key_help, notice_ignored};

const OTHER_OPTIONS: ForeignKeys = ForeignKeys(include_str!("other_options.txt"));

/// Values that inlet replaces, because readers detect the format and the compression of each file. Each entry is an
/// option, the values, their replacement and the reason.
const REPLACED_VALUES: [(&str, &[&str], &str, &str); 3] = [
    ("file.format", &["orc", "avro"], "parquet", "inlet writes Parquet, and readers detect the format of each file"),
    ("file.compression", &["zlib", "deflate"], "gzip", "inlet compresses with gzip, which is the same method"),
    ("file.compression", &["lzo", "brotli", "bzip2", "xz", "zstandard"], "zstd", "inlet compresses with zstd instead"),
];

/// Checks an option, and returns its key and its value as they are stored. Returns `None` if the option is ignored.
/// `other_names` are further names that the error for an unknown option may suggest.
pub fn accept_option(key: &str, value: &str, other_names: &[&str]) -> Result<Option<(String, String)>> {
    let key = foreign::current_name(key);
    let Some((spec, name)) = catalog::find(key).filter(|_| !key.starts_with(COUNT_OPTION_PREFIX)) else {
        return match OTHER_OPTIONS.treat(key, value, key)? {
            Treatment::Ignored => Ok(None),
            Treatment::Stored(value) => Ok(Some((key.to_owned(), value))),
            Treatment::Unknown => {
                let mut names = Vec::from_iter(catalog::keys().chain(OTHER_OPTIONS.names()));
                names.extend(other_names);
                Err(Error::usage(format!("the table option `{key}` is unknown")).help(nearest_key_help(key, names)))
            }
        };
    };
    // A delimiter may be a space.
    let mut value = if key.ends_with("delimiter") { value } else { value.trim() };
    for (option, values, replacement, reason) in REPLACED_VALUES {
        if option == key && values.iter().any(|replaced| replaced.eq_ignore_ascii_case(value)) {
            notice_ignored(key, reason);
            value = replacement;
        }
    }
    let checked = if catalog::counted_column(key, value).is_some() { "sum" } else { value.trim() };
    (spec.set)(&mut Options::default(), name, checked)
        .map_err(|cause| Error::usage(format!("table option `{key}`: {cause}")).help("correct or remove the option"))?;
    Ok(Some((key.to_owned(), value.to_owned())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_option_is_both_implemented_and_listed_as_another() {
        for key in catalog::keys() {
            assert_eq!(OTHER_OPTIONS.treat(&key.replace('*', "x"), "", key).unwrap(), Treatment::Unknown, "{key}");
        }
    }

    #[test]
    fn an_option_is_stored_under_its_present_name_or_dropped_or_refused() {
        let accept = |key, value| match accept_option(key, value, &[]) {
            Ok(stored) => stored.map_or("ignored".into(), |(key, value)| format!("{key}={value}")),
            Err(error) => format!("{error}; {}", error.remedy().unwrap()),
        };
        assert_eq!(accept("partial-update.ignore-delete", "true"), "ignore-delete=true");
        assert_eq!(accept("file.format", "ORC"), "file.format=parquet");
        assert_eq!(accept("continuous.discovery-interval", "2s"), "continuous.discovery-interval=2000 ms");
        assert_eq!(accept("row-tracking.enabled", "false"), "ignored");
        assert_eq!(accept("changelog-producer.compaction-interval", "2 min"), "ignored");
        assert_eq!(accept("log.scan", "LATEST"), "scan.mode=latest");
        assert_eq!(accept("fields.note.stats-mode", "none"), "ignored");
        assert!(accept("row-tracking.enabled", "true").starts_with("`row-tracking.enabled` is not supported"));
        assert!(accept("write-bufer-size", "1").ends_with("is unknown; did you mean `write-buffer-size`?"));
        assert!(accept("size-of-target-file", "1").ends_with("the nearest is `target-file-size`"));
    }
}
