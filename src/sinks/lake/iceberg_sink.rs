//! Flink CDC's `iceberg` sink. inlet runs it as a lake with an Iceberg view, located where a Hadoop catalog expects it.
//! Such a *view* is Iceberg metadata that inlet publishes over the files of a Paimon table.

use super::catalog_keys::translate_iceberg_catalog;
use super::config::{LakeConfig, PARTITIONS_KEY, PROPERTIES_PREFIX, VIEWS_KEY};
use crate::error::Result;
use crate::settings::{Block, ForeignKeys, Treatment, comma_separated, notice_ignored};
use crate::table::accept_option;

const OTHER_PROPERTIES: ForeignKeys = ForeignKeys(include_str!("iceberg_properties.txt"));

/// Iceberg's table properties and write options, as (property, equivalent table option, unit to append to the value).
const EQUIVALENT_OPTIONS: [(&str, &str, &str); 11] = [
    ("format-version", "metadata.iceberg.format-version", ""),
    ("write.format.default", "file.format", ""),
    ("write-format", "file.format", ""),
    ("write.parquet.compression-codec", "file.compression", ""),
    ("compression-codec", "file.compression", ""),
    ("write.parquet.compression-level", "file.compression.zstd-level", ""),
    ("compression-level", "file.compression.zstd-level", ""),
    ("write.target-file-size-bytes", "target-file-size", ""),
    ("target-file-size-bytes", "target-file-size", ""),
    ("history.expire.max-snapshot-age-ms", "snapshot.time-retained", "ms"),
    ("history.expire.min-snapshots-to-keep", "snapshot.num-retained.min", ""),
];

impl LakeConfig {
    pub fn parse_iceberg(block: &mut Block) -> Result<Self> {
        translate_iceberg_catalog(block)?;
        for setting in block.settings.iter_mut().filter(|setting| setting.key == PARTITIONS_KEY) {
            setting.value = without_transforms(&setting.value);
        }
        let views = block.text(VIEWS_KEY).unwrap_or_default();
        block.set(VIEWS_KEY, [vec!["iceberg".into()], comma_separated(&views)].concat().join(","));
        block.set(format!("{PROPERTIES_PREFIX}inlet.iceberg.location"), "catalog");
        Self::parse_translated(block, true)
    }
}

/// Like [`accept_option`], but also takes Iceberg's table properties.
pub(super) fn accept_property(key: &str, value: &str) -> Result<Option<(String, String)>> {
    if let Some((_, option, unit)) = EQUIVALENT_OPTIONS.iter().find(|(name, ..)| *name == key) {
        let accepted = accept_option(option, &format!("{}{unit}", value.trim()), &[]);
        return accepted.map_err(|error| error.with_context(format!("`{key}`")));
    }
    if OTHER_PROPERTIES.treat(key, value, key)? != Treatment::Unknown {
        return Ok(None);
    }
    let names = EQUIVALENT_OPTIONS.iter().map(|(name, ..)| *name).chain(OTHER_PROPERTIES.names());
    accept_option(key, value, &Vec::from_iter(names))
}

/// Leaves transforms such as `day(created)` out of `partition.key`. Iceberg hides them from queries, so no result depends
/// on them.
fn without_transforms(list: &str) -> String {
    let entry = |entry: &str| {
        let Some((table, fields)) = entry.rsplit_once(':') else { return Some(entry.to_owned()) };
        let (transforms, columns): (Vec<_>, Vec<_>) =
            comma_separated(fields).into_iter().partition(|field| field.contains('(') && field.ends_with(')'));
        for transform in &transforms {
            let reason = "inlet partitions by columns only. To partition by this value, compute it in a `transform`";
            notice_ignored(&format!("{PARTITIONS_KEY}: {}:{transform}", table.trim()), reason);
        }
        (transforms.is_empty() || !columns.is_empty()).then(|| format!("{table}:{}", columns.join(",")))
    };
    Vec::from_iter(list.split(';').filter_map(entry)).join(";")
}
