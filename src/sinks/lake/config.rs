//! The `sink` block of a lake.

use std::collections::BTreeMap;

use super::catalog_keys::{take_signing_credentials, translate_paimon_catalog};
use super::descriptor::KEYS;
use super::iceberg_compatibility::{ICEBERG_STORAGE_OPTION, parse_iceberg_storage, replace_iceberg_storage};
use super::iceberg_sink::accept_property;
use super::options::check_group_compatible;
use super::store_keys::take_store;
use crate::catalogs::{CatalogSettings, Catalogs};
use crate::changelog::{DEAD_LETTER_DATABASE, TableId};
use crate::connector::PARTITION_OPTION;
use crate::error::{Error, Result};
use crate::settings::{Block, comma_separated};
use crate::storage::StoreSettings;
use crate::table::format::Settings;
use crate::table::views::{VIEWS_OPTION, parse_formats};
use crate::table::{OptionScope, Options, accept_option};
use crate::units::parse_size;

pub const WAREHOUSE_KEY: &str = "catalog.properties.warehouse";
pub const VIEWS_KEY: &str = "views";
pub(super) const PARTITIONS_KEY: &str = "partition.key";
pub const PROPERTIES_PREFIX: &str = "table.properties.";

#[derive(Clone)]
pub struct LakeConfig {
    pub warehouse: String,
    pub(super) store: StoreSettings,
    /// All sinks that are opened from this configuration share it, so that catalogs catch up while a source is down.
    pub(super) catalogs: Catalogs,
    /// The table options, as (table, key, value). An option without a table applies to all tables.
    properties: Vec<(Option<String>, String, String)>,
    /// The partition columns that `partition.key` names, by `db.table`.
    pub partitions: BTreeMap<String, Vec<String>>,
    /// The most bytes that the lookup cache may take on the local disk.
    pub(super) lookup_cache_bytes: usize,
    /// Whether the block's type is `iceberg`.
    pub is_iceberg: bool,
    /// Whether the pipeline may write tables that it did not create. The key is in the `pipeline` block.
    pub(super) take_over: bool,
}

impl LakeConfig {
    pub fn parse(block: &mut Block) -> Result<Self> {
        translate_paimon_catalog(block)?;
        Self::parse_translated(block, false)
    }

    /// Parses a block in which the keys of Paimon's or Iceberg's catalog have been replaced by inlet's own.
    pub(super) fn parse_translated(block: &mut Block, is_iceberg: bool) -> Result<Self> {
        let signing_credentials = take_signing_credentials(block);
        // Flink CDC's spelling: `db.a:x,y;db.b:z`.
        let partitions = block.optional(PARTITIONS_KEY, |list| {
            let entry = |part: &str| {
                let (table, columns) = part.rsplit_once(':').ok_or(format!("`{part}` is not db.table:columns"))?;
                Ok((table.trim().to_owned(), comma_separated(columns)))
            };
            list.split(';').map(str::trim).filter(|part| !part.is_empty()).map(entry).collect()
        })?;
        let partitions: BTreeMap<_, _> = partitions.unwrap_or_default();
        let mut properties = Vec::from_iter(
            partitions
                .iter()
                .map(|(table, columns)| (Some(table.clone()), PARTITION_OPTION.to_owned(), columns.join(","))),
        );
        let views = block.optional(VIEWS_KEY, |list| parse_formats(list).map(|_| list.replace(' ', "")))?;
        properties.extend(views.map(|list| (None, VIEWS_OPTION.to_owned(), list)));
        // Of several values for an option, the last one counts.
        let prefixes = ["catalog.properties.table-default.", PROPERTIES_PREFIX, "catalog.properties.table-override."];
        for setting in prefixes.into_iter().flat_map(|prefix| block.take_prefixed(prefix)) {
            let (table, key) =
                setting.key.rsplit_once(':').map_or((None, &*setting.key), |(table, key)| (Some(table), key));
            if table.is_some_and(|table| !table.contains('.')) {
                let error = Error::usage(format!("`{}` does not name a table as db.table", setting.key));
                return Err(setting.locate_error(error.help("write db.table:option")));
            }
            let option =
                parse_table_option(key, &setting.value, is_iceberg).map_err(|error| setting.locate_error(error))?;
            properties.extend(option.map(|(key, value)| (table.map(String::from), key, value)));
        }
        let (warehouse, store) = take_store(block)?;
        let lookup_cache_bytes = KEYS.read(block, "lookup-cache.size", parse_size)?;
        let catalogs = Catalogs::new(CatalogSettings::parse(block, &signing_credentials)?);
        add_catalog_views(&mut properties, &catalogs.settings().needed_views())?;
        Ok(Self {
            warehouse,
            store,
            catalogs,
            properties,
            partitions,
            lookup_cache_bytes,
            is_iceberg,
            take_over: false,
        })
    }

    pub fn with_take_over(self, take_over: bool) -> Self {
        Self { take_over, ..self }
    }

    pub fn has_option(&self, option: &str) -> bool {
        self.properties.iter().any(|(_, key, _)| key == option)
    }

    /// Returns the options for one table. Options that name the table have the highest precedence, then the options of
    /// its `transform`, and then the options for all tables.
    pub(super) fn options_of(&self, table: &TableId, transform: Settings) -> Settings {
        let name = table.to_string();
        // The dead-letter table has its own columns, so it gets no option that refers to the source's columns.
        let applies = |key: &str| {
            table.database != DEAD_LETTER_DATABASE
                || key == VIEWS_OPTION
                || key.contains(".iceberg.")
                || (Options::scope(key) == Some(OptionScope::PerRun)
                    && !["record-level.", "partition.", "file-index."].iter().any(|prefix| key.starts_with(prefix)))
        };
        let pair = |(_, key, value): &(_, String, String)| (key.clone(), value.clone());
        let general =
            self.properties.iter().filter(|(for_table, key, _)| for_table.is_none() && applies(key)).map(pair);
        let specific = self.properties.iter().filter(|(for_table, ..)| for_table.as_ref() == Some(&name)).map(pair);
        replace_iceberg_storage(general.chain(transform).chain(specific).collect())
    }

    /// Fails if an option is incompatible with a consumer group. This checks only what is known before a table exists.
    pub fn check_group_options(&self) -> Result<()> {
        self.properties.iter().try_for_each(|(_, key, value)| {
            let options = Options::from_stored(&[(key.clone(), value.clone())].into());
            options
                .map_or(Ok(()), |options| check_group_compatible(&options, key == "bucket" && value.starts_with('-')))
        })
    }

    pub(super) fn wants_old_images(&self) -> bool {
        let wants = |key: &String, value: &String| {
            Options::from_stored(&[(key.clone(), value.clone())].into()).is_ok_and(|options| options.needs_old_images())
        };
        self.properties.iter().any(|(_, key, value)| wants(key, value))
    }
}

/// Adds the views that catalogs need to those that are requested for all tables.
fn add_catalog_views(properties: &mut [(Option<String>, String, String)], needed: &[&str]) -> Result<()> {
    let Some(first) = needed.first() else { return Ok(()) };
    for (_, _, list) in properties.iter_mut().filter(|(table, key, _)| table.is_none() && key == VIEWS_OPTION) {
        if list.eq_ignore_ascii_case("none") {
            return Err(Error::usage(format!("a catalog needs the {first} view, but the views are `none`"))
                .help("leave --views out, or remove the tables from their catalogs with --catalog none"));
        }
        *list = with_views(list, needed);
    }
    Ok(())
}

/// Adds formats to a value of the option `inlet.views`.
pub(super) fn with_views(list: &str, added: &[&str]) -> String {
    let mut names = comma_separated(&list.to_ascii_lowercase());
    names.retain(|name| name != "none");
    for name in added {
        if !names.iter().any(|present| present == name) {
            names.push((*name).to_owned());
        }
    }
    names.join(",")
}

/// Checks an option, and returns its key and its value as the sink keeps them. Returns `None` if it is ignored.
pub fn parse_table_option(key: &str, text: &str, is_iceberg: bool) -> Result<Option<(String, String)>> {
    match key {
        ICEBERG_STORAGE_OPTION => parse_iceberg_storage(text),
        _ if is_iceberg => accept_property(key, text),
        _ => accept_option(key, text, &[ICEBERG_STORAGE_OPTION]),
    }
}
