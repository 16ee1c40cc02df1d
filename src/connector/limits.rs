//! Limits on a source's input. They are far above normal use, and make runaway input fail quickly.

use std::collections::BTreeSet;

use crate::changelog::{Alteration, Change, TableId};
use crate::error::{Error, Result};
use crate::settings::{Block, PIPELINE_KEYS};
use crate::units::{parse_count, parse_size};

const MESSAGE_SIZE: &str = "limit.message-size";
const COLUMNS: &str = "limit.columns";
const TABLES: &str = "limit.tables";

#[derive(Clone, Copy)]
pub struct Limits {
    pub max_message_bytes: usize,
    max_columns: usize,
    max_tables: usize,
}

#[cfg(any(test, fuzzing))]
#[allow(clippy::unwrap_used, reason = "only tests use it")]
impl Default for Limits {
    fn default() -> Self {
        Self::parse(&mut Block::new("pipeline")).unwrap()
    }
}

fn check(found: usize, max: usize, key: &str, cause: impl FnOnce() -> String) -> Result<()> {
    if found <= max {
        return Ok(());
    }
    Err(Error::data(cause()).help(format!("if that is meant, raise `{key}` in the pipeline block of a pipeline file")))
}

impl Limits {
    pub fn parse(block: &mut Block) -> Result<Self> {
        let count = |text: &str| parse_count(text, 1).map(|count| count as usize);
        Ok(Self {
            max_message_bytes: PIPELINE_KEYS.read(block, MESSAGE_SIZE, parse_size)?,
            max_columns: PIPELINE_KEYS.read(block, COLUMNS, count)?,
            max_tables: PIPELINE_KEYS.read(block, TABLES, count)?,
        })
    }

    #[inline]
    pub fn check_message(&self, bytes: usize) -> Result<()> {
        let max = self.max_message_bytes;
        check(bytes, max, MESSAGE_SIZE, || format!("the message is longer than {max} bytes"))
    }

    pub fn check_columns(&self, table: &TableId, count: usize) -> Result<()> {
        check(count, self.max_columns, COLUMNS, || format!("{table} would have more than {} columns", self.max_columns))
    }

    /// `count` includes the `new` table.
    pub fn check_tables(&self, new: &TableId, count: usize) -> Result<()> {
        check(count, self.max_tables, TABLES, || {
            format!("with {new} there would be more than {} tables", self.max_tables)
        })
    }

    /// Checks a change against the limits on columns and tables. Also updates `tables`, the set of the source's tables.
    pub fn check_change(&self, tables: &mut BTreeSet<TableId>, id: &TableId, change: &Change) -> Result<()> {
        match change {
            Change::Schema(schema)
            | Change::Alter(Alteration { schema, .. })
            | Change::CopyStarted { alteration: Alteration { schema, .. }, .. } => {
                self.check_columns(id, schema.columns.len())?;
                if tables.insert(id.clone()) {
                    self.check_tables(id, tables.len())?;
                }
            }
            Change::Drop | Change::Release => drop(tables.remove(id)),
            _ => {}
        }
        Ok(())
    }
}
