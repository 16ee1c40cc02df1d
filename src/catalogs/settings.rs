//! The keys of a `sink` block that name outside catalogs.

use super::access::Access;
use super::address::{CatalogAddress, with_options};
use crate::error::Result;
use crate::settings::Block;
use crate::storage::StoreSettings;

pub const CATALOGS_KEY: &str = "catalogs";

#[derive(Clone, Default)]
pub struct CatalogSettings {
    /// `None` if the run does not name its catalogs. Each table then keeps those that it has.
    pub(super) named: Option<Vec<CatalogAddress>>,
    pub(super) access: Access,
}

impl CatalogSettings {
    pub fn parse(block: &mut Block, store: &StoreSettings) -> Result<Self> {
        let named = block.optional(CATALOGS_KEY, |list| match list.trim() {
            "none" => Ok(Vec::new()),
            list => Some(CatalogAddress::parse_list(list)?)
                .filter(|all| !all.is_empty())
                .ok_or_else(|| "it names no catalog; `none` removes the tables from their catalogs".to_owned()),
        })?;
        let access = Access::parse(block, store, named.as_deref().unwrap_or_default())?;
        named.iter().flatten().try_for_each(|address| access.login(address).map(drop))?;
        Ok(Self { named, access })
    }

    /// The views that the named catalogs need.
    pub fn needed_views(&self) -> Vec<&'static str> {
        self.named.iter().flatten().filter_map(|address| address.format.view()).collect()
    }
}

/// Adds a catalog to those that a `sink` block names.
pub fn add_to_block(block: &mut Block, format: &str, url: &str, options: &[(&str, &str)]) {
    let added = format!("{format}={}", with_options(&as_one_catalog(url), options.iter().copied()));
    let list = block.peek(CATALOGS_KEY).map_or_else(|| added.clone(), |list| format!("{list},{added}"));
    block.set(CATALOGS_KEY, list);
}

/// Rewrites Hive's list of a metastore's servers, `thrift://a:9083,thrift://b:9083`, so that it counts as one catalog.
pub fn as_one_catalog(url: &str) -> String {
    let items = url.split(',').map(str::trim).enumerate();
    let servers = items.map(|(index, item)| item.strip_prefix("thrift://").filter(|_| index > 0).unwrap_or(item));
    Vec::from_iter(servers).join(",")
}
