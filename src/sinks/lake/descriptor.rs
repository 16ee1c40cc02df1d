//! The two `sink` types that write a lake, `paimon` and `iceberg`, and the configuration traits that they implement.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::config::parse_table_option;
use super::dry_run::LakeDryRun;
use super::{LakeConfig, LakeSink};
use crate::connector::{
    DryRun, OutsideCatalogs, Sink, SinkConfig, SinkContext, SinkDescriptor, TableOptions, TableRules, Warehouse,
};
use crate::error::Result;
use crate::settings::KeySet;
use crate::storage::{Folder, StoreSettings};
use crate::table::Options;

/// The sink type that checkpoints store for a lake. It is the same for the types `paimon` and `iceberg`.
pub const LAKE_KIND: &str = "paimon";
pub(super) const KEYS: KeySet = KeySet(include_str!("keys.txt"));
const STORE_KEYS: KeySet = KeySet(include_str!("store_keys.txt"));
const MERGE_ENGINE: &str = "merge-engine";

pub static PAIMON: SinkDescriptor = SinkDescriptor {
    kind: LAKE_KIND,
    keys: &[KEYS, STORE_KEYS, KeySet(include_str!("paimon_keys.txt"))],
    build: |block, defaults| Ok(Box::new(LakeConfig::parse(block)?.with_take_over(defaults.take_over))),
    // Some commands open the sink from a checkpoint alone. They lack the pipeline's settings, so the config is `None`.
    reopen: Some(|context| Box::new(LakeSink::new(None, context))),
};
inventory::submit!(&PAIMON);

pub static ICEBERG: SinkDescriptor = SinkDescriptor {
    kind: "iceberg",
    keys: &[KEYS, STORE_KEYS, KeySet(include_str!("iceberg_keys.txt"))],
    build: |block, defaults| Ok(Box::new(LakeConfig::parse_iceberg(block)?.with_take_over(defaults.take_over))),
    // Checkpoints never name this type.
    reopen: None,
};
inventory::submit!(&ICEBERG);

impl SinkConfig for LakeConfig {
    fn kind(&self) -> &'static str {
        LAKE_KIND
    }

    /// Log messages name a lake by the location of its warehouse.
    fn describe(&self, warehouse: &Folder) -> String {
        warehouse.to_string()
    }

    fn open(&self, context: &SinkContext) -> Result<Box<dyn Sink>> {
        Ok(Box::new(LakeSink::new(Some(self.clone()), context)))
    }

    fn warehouse(&self) -> Option<&dyn Warehouse> {
        Some(self)
    }

    fn table_rules(&self) -> Option<&dyn TableRules> {
        Some(self)
    }
}

impl Warehouse for LakeConfig {
    fn location(&self) -> &str {
        &self.warehouse
    }

    fn store_settings(&self) -> &StoreSettings {
        &self.store
    }

    fn outside_catalogs(&self) -> Arc<dyn OutsideCatalogs> {
        Arc::new(self.catalogs.clone())
    }

    fn check_group_support(&self) -> Result<()> {
        self.check_group_options()
    }

    fn dry_run(&self, context: &SinkContext) -> Box<dyn DryRun> {
        Box::new(LakeDryRun::new(self, context))
    }
}

impl TableRules for LakeConfig {
    fn parse_option(&self, key: &str, text: &str) -> Result<Option<(String, String)>> {
        parse_table_option(key, text, self.is_iceberg)
    }

    fn partitions(&self) -> &BTreeMap<String, Vec<String>> {
        &self.partitions
    }

    fn adds_partition_to_key(&self) -> bool {
        !self.is_iceberg
    }

    fn may_combine_rows(&self, options: &TableOptions) -> bool {
        self.has_option(MERGE_ENGINE) || options.contains_key(MERGE_ENGINE)
    }

    fn needs_old_images(&self, options: &TableOptions) -> bool {
        Options::from_stored(options).is_ok_and(|options| options.needs_old_images())
    }
}
