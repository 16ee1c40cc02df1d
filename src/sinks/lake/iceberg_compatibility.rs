//! Paimon's option `metadata.iceberg.storage`, which inlet honours with its Iceberg view. The option itself is never
//! stored, because Java Paimon would then write Iceberg metadata of its own.

use super::config::with_views;
use crate::error::{Error, Result};
use crate::settings::one_of;
use crate::table::format::Settings;
use crate::table::views::VIEWS_OPTION;

pub const ICEBERG_STORAGE_OPTION: &str = "metadata.iceberg.storage";
/// The value that keeps the view's metadata apart from the table's files.
pub const APART_FROM_TABLE: &str = "hadoop-catalog";

/// `catalog_keys.rs` has replaced the values that name an outside catalog, if they were given for all tables.
pub fn parse_iceberg_storage(text: &str) -> Result<Option<(String, String)>> {
    let storage = one_of(&["disabled", "table-location", APART_FROM_TABLE])(text.trim()).map_err(|cause| {
        Error::usage(format!("table option `{ICEBERG_STORAGE_OPTION}`: {cause}"))
            .help("hive-catalog and rest-catalog are for all tables, so set them in the sink's `table.properties`")
    })?;
    Ok(Some((ICEBERG_STORAGE_OPTION.to_owned(), storage.to_owned())))
}

/// Replaces the option with those of the view. The other views that the pipeline asks for stay.
pub fn replace_iceberg_storage(mut options: Settings) -> Settings {
    let Some(storage) = options.remove(ICEBERG_STORAGE_OPTION).filter(|storage| storage != "disabled") else {
        return options;
    };
    let views = with_views(options.get(VIEWS_OPTION).map_or("", String::as_str), &["iceberg"]);
    options.insert(VIEWS_OPTION.into(), views);
    if storage == APART_FROM_TABLE {
        options.entry("inlet.iceberg.location".into()).or_insert("catalog".into());
    }
    options
}
