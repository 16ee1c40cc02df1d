//! Flink CDC's `iceberg` sink. inlet runs it as a lake with an Iceberg view, located where a Hadoop catalog expects it.
//! Such a *view* is Iceberg metadata that inlet publishes over the files of a Paimon table.

use super::config::{LakeConfig, PROPERTIES_PREFIX, VIEWS_KEY};
use crate::error::{Error, Result};
use crate::settings::{Block, comma_separated, one_of};

/// Iceberg's table properties, as (property, equivalent table option, unit to append to the value).
const EQUIVALENT_OPTIONS: [(&str, &str, &str); 7] = [
    ("format-version", "metadata.iceberg.format-version", ""),
    ("write.format.default", "file.format", ""),
    ("write.parquet.compression-codec", "file.compression", ""),
    ("write.parquet.compression-level", "file.compression.zstd-level", ""),
    ("write.target-file-size-bytes", "target-file-size", ""),
    ("history.expire.max-snapshot-age-ms", "snapshot.time-retained", "ms"),
    ("history.expire.min-snapshots-to-keep", "snapshot.num-retained.min", ""),
];

impl LakeConfig {
    pub fn parse_iceberg(block: &mut Block) -> Result<Self> {
        block.optional("catalog.properties.type", one_of(&["hadoop"]))?;
        block.optional("catalog.properties.catalog-impl", one_of(&["org.apache.iceberg.hadoop.HadoopCatalog"]))?;
        for setting in &mut block.settings {
            let property = setting.key.strip_prefix(PROPERTIES_PREFIX);
            if let Some((_, option, unit)) = EQUIVALENT_OPTIONS.iter().find(|(name, ..)| property == Some(name)) {
                (setting.key, setting.value) =
                    (format!("{PROPERTIES_PREFIX}{option}"), format!("{}{unit}", setting.value));
            } else if setting.key == "partition.key" && setting.value.contains('(') {
                let refusal =
                    Error::usage("`partition.key`: Iceberg's transforms, such as day(…), are not implemented");
                return Err(
                    setting.locate_error(refusal.help("compute a column in a `transform`, and partition by that"))
                );
            }
        }
        let views = block.text(VIEWS_KEY).unwrap_or_default();
        block.set(VIEWS_KEY, [vec!["iceberg".into()], comma_separated(&views)].concat().join(","));
        block.set(format!("{PROPERTIES_PREFIX}inlet.iceberg.location"), "catalog");
        let mut config = Self::parse(block)?;
        config.is_iceberg = true;
        Ok(config)
    }
}
