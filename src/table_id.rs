//! The name of a table. Most code imports it from `changelog`. It is defined in this lower module because `error` needs
//! it too.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableId {
    pub database: String,
    pub table: String,
}

impl TableId {
    pub fn new(database: impl Into<String>, table: impl Into<String>) -> Self {
        Self { database: database.into(), table: table.into() }
    }
}

impl Display for TableId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The database is empty if a route names only a topic.
        write!(f, "{}{}{}", self.database, if self.database.is_empty() { "" } else { "." }, self.table)
    }
}
