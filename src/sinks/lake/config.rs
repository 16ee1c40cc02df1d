//! The `sink` block of type `paimon`.

use std::collections::BTreeMap;

use crate::changelog::TableId;
use crate::error::{Error, Result};
use crate::settings::{Block, one_of};
use crate::table::Options;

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
        block.refuse("partition.key", "partitioned tables are not implemented")?;
        let mut properties = Vec::new();
        for setting in block.prefixed(PROPERTIES_PREFIX) {
            let (table, key) =
                setting.key.rsplit_once(':').map_or((None, &*setting.key), |(table, key)| (Some(table), key));
            if table.is_some_and(|table| !table.contains('.')) {
                let error = Error::usage(format!("`{}` does not name a table as db.table", setting.key));
                return Err(setting.locate(error.help("write db.table:option")));
            }
            Options::check(key, &setting.value).map_err(|error| setting.locate(error))?;
            properties.push((table.map(String::from), key.to_owned(), setting.value.trim().to_owned()));
        }
        // A table's own options come last, and so win.
        properties.sort_by_key(|(table, ..)| table.is_some());
        Ok(Self { warehouse: block.required_text(WAREHOUSE_KEY)?, properties })
    }

    pub(super) fn options_of(&self, table: &TableId) -> BTreeMap<String, String> {
        let name = table.to_string();
        let applying = self.properties.iter().filter(|(only, ..)| only.as_ref().is_none_or(|only| *only == name));
        applying.map(|(_, key, value)| (key.clone(), value.clone())).collect()
    }
}
