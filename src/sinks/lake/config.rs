//! The `sink` block of type `paimon`.

use super::options::PARTITION;
use crate::changelog::{DEAD_LETTERS, TableId};
use crate::error::{Error, Result};
use crate::settings::{Block, one_of};
use crate::table::format::Settings;
use crate::table::{Options, Scope};

pub const WAREHOUSE_KEY: &str = "catalog.properties.warehouse";
pub const PROPERTIES_PREFIX: &str = "table.properties.";

#[derive(Clone)]
pub struct LakeConfig {
    pub warehouse: String,
    /// Each is for the table named `db.table`, or for all.
    properties: Vec<(Option<String>, String, String)>,
}

impl LakeConfig {
    pub fn parse(block: &mut Block) -> Result<Self> {
        block.optional("catalog.properties.metastore", one_of(&["filesystem"]))?;
        let mut properties = Vec::new();
        // Flink CDC's spelling: `db.a:x,y;db.b:z`.
        let partitions = block.optional("partition.key", |list| {
            let parts = list.split(';').map(str::trim).filter(|part| !part.is_empty());
            parts
                .map(|part| {
                    part.rsplit_once(':')
                        .map(|(table, columns)| (Some(table.to_owned()), PARTITION.to_owned(), columns.to_owned()))
                        .ok_or(format!("`{part}` is not db.table:columns"))
                })
                .collect()
        })?;
        properties.extend::<Vec<_>>(partitions.unwrap_or_default());
        for setting in block.prefixed(PROPERTIES_PREFIX) {
            let (table, key) =
                setting.key.rsplit_once(':').map_or((None, &*setting.key), |(table, key)| (Some(table), key));
            if table.is_some_and(|table| !table.contains('.')) {
                let error = Error::usage(format!("`{}` does not name a table as db.table", setting.key));
                return Err(setting.locate(error.help("write db.table:option")));
            }
            Options::check(key, &setting.value).map_err(|error| setting.locate(error))?;
            properties.push((table.map(String::from), key.to_owned(), value_of(key, &setting.value)));
        }
        // A table's own options come last, and so win.
        properties.sort_by_key(|(table, ..)| table.is_some());
        Ok(Self { warehouse: block.required_text(WAREHOUSE_KEY)?, properties })
    }

    pub(super) fn options_of(&self, table: &TableId) -> Settings {
        let name = table.to_string();
        // Options that are about the source's columns would not fit those of bad messages.
        let fits = |key: &str| {
            table.database != DEAD_LETTERS
                || (Options::scope(key) == Some(Scope::Tuning)
                    && !["record-level.", "partition.", "file-index."].iter().any(|it| key.starts_with(it)))
        };
        let applying = self
            .properties
            .iter()
            .filter(|(only, key, _)| only.as_ref().map_or_else(|| fits(key), |only| *only == name));
        applying.map(|(_, key, value)| (key.clone(), value.clone())).collect()
    }

    pub(super) fn wants_old_images(&self) -> bool {
        let wants = |key: &String, value: &String| {
            Options::stored(&[(key.clone(), value.clone())].into()).is_ok_and(|it| it.wants_old_images())
        };
        self.properties.iter().any(|(_, key, value)| wants(key, value))
    }
}

/// A delimiter may be a space.
fn value_of(key: &str, text: &str) -> String {
    if key.ends_with("delimiter") { text } else { text.trim() }.to_owned()
}
