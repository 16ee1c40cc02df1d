//! The names of data files.
//!
//! Paimon's readers take a file's name from the manifests, and only look at its extension. Hudi's readers list the
//! folders instead, and fail on any data file that is not named `<id>_<token>_<instant>.parquet`. An *instant* is the
//! name of a Hudi commit, and a file is part of a Hudi table only once that commit exists. So all files get such names,
//! and any table can be given a Hudi view later.

/// No commit has this instant, and it sorts after every real one.
const NO_INSTANT: &str = "9";

/// The name of a data file. `id` must not contain an underscore.
pub fn data_file(id: &str, instant: Option<&str>) -> String {
    match instant {
        Some(instant) => format!("{id}_0-0-0_{instant}.parquet"),
        None => format!("{id}_0_{NO_INSTANT}.parquet"),
    }
}

/// The name of the file with a data file's bloom filters. Some Hudi readers take every name that contains `.parquet` for
/// a data file, so the name must not repeat a real instant.
pub fn index_file(id: &str) -> String {
    format!("{}.index", data_file(id, None))
}

/// The id and the instant in a data file's name, or `None` if Hudi's readers cannot parse the name.
pub fn id_and_instant(name: &str) -> Option<(&str, &str)> {
    let mut parts = name.rsplit_once('.')?.0.split('_');
    Some((parts.next()?, parts.nth(1)?))
}

/// A name for a Parquet file or its index file that Hudi's readers can parse, if they cannot parse this one.
pub fn for_hudi(name: &str) -> Option<String> {
    let (id, ending) = name.split_once(".parquet").filter(|_| id_and_instant(name).is_none())?;
    Some(data_file(&id.replace('_', "-"), None) + ending)
}

/// Whether this is the name of a data file that was written for a Hudi commit.
pub fn has_instant(name: &str) -> bool {
    name.ends_with(".parquet") && id_and_instant(name).is_some_and(|(_, instant)| instant != NO_INSTANT)
}
