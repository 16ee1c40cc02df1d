//! Foreign keys that change child rows. The binlog has only the parent's change, so the children are copied again.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::connection::Connection;
use crate::changelog::TableId;
use crate::error::Result;

const ACTING_KEYS: &str = "
    SELECT k.TABLE_SCHEMA, k.TABLE_NAME, k.REFERENCED_TABLE_SCHEMA, k.REFERENCED_TABLE_NAME, k.REFERENCED_COLUMN_NAME,
           r.DELETE_RULE IN ('CASCADE', 'SET NULL'), r.UPDATE_RULE IN ('CASCADE', 'SET NULL')
    FROM information_schema.REFERENTIAL_CONSTRAINTS r
    JOIN information_schema.KEY_COLUMN_USAGE k USING (CONSTRAINT_SCHEMA, CONSTRAINT_NAME, TABLE_NAME)
    WHERE k.REFERENCED_COLUMN_NAME IS NOT NULL
      AND (r.DELETE_RULE IN ('CASCADE', 'SET NULL') OR r.UPDATE_RULE IN ('CASCADE', 'SET NULL'))";

/// One column of one foreign key.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reference {
    pub child: TableId,
    parent: TableId,
    pub parent_column: String,
    pub on_delete: bool,
    pub on_update: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cascades(BTreeSet<Reference>);

impl Cascades {
    /// Adds the keys that the catalog has now. Known ones stay, because the log may be from before their removal.
    pub async fn learn(&mut self, connection: &mut Connection) -> Result<()> {
        type Row = (String, String, String, String, String, bool, bool);
        for (database, child, parent_database, parent, parent_column, on_delete, on_update) in
            connection.all::<Row>(ACTING_KEYS, ()).await?
        {
            let (child, parent) = (TableId::new(database, child), TableId::new(parent_database, parent));
            self.0.insert(Reference { child, parent, parent_column, on_delete, on_update });
        }
        Ok(())
    }

    pub fn forget_child(&mut self, child: &TableId) {
        self.0.retain(|reference| reference.child != *child);
    }

    pub fn to<'a>(&'a self, parent: &'a TableId) -> impl Iterator<Item = &'a Reference> {
        self.0.iter().filter(move |reference| reference.parent == *parent)
    }

    /// The given tables, and all that a change of their rows can cascade to.
    pub fn with_descendants(&self, mut pending: Vec<TableId>) -> BTreeSet<TableId> {
        let mut reached = BTreeSet::new();
        while let Some(table) = pending.pop() {
            if reached.insert(table.clone()) {
                pending.extend(self.to(&table).map(|reference| reference.child.clone()));
            }
        }
        reached
    }
}
