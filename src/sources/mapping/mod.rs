//! Chooses the lake types of a database's columns. The choice depends on Flink CDC's type mapping, on the user's
//! options, and on the values seen so far.
//!
//! Decoders always produce the types of `inlet sync`. A [`Plan`] converts a table's columns as the rows leave the
//! source, so a value is the same whether it came from the copy, the log or a column default.

mod conversion;
mod declared;
mod plan;
mod postgres_text;
mod recast;
mod rules;
mod spatial;
mod unfit;
mod wide_decimal;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use conversion::Outgrown;
pub use declared::Declared;
pub use plan::{Learned, Plan};
pub use rules::Rule;
use rules::Rules;
use serde::{Deserialize, Serialize};

use crate::changelog::TableId;
use crate::connector::Globs;
use crate::error::Result;
use crate::settings::{Block, Keys, choice, comma_separated};

/// The options that `type-mapping` accepts. An option without a rule has no effect.
const WORDS: [(&str, Option<Rule>); 8] = [
    ("tinyint1-not-bool", Some(Rule::Tinyint1NotBool)),
    ("to-nullable", None),
    ("to-string", Some(Rule::ToString)),
    ("char-to-string", Some(Rule::CharToString)),
    ("longtext-to-bytes", Some(Rule::LongtextToBytes)),
    ("bigint-unsigned-to-bigint", Some(Rule::BigintUnsignedToBigint)),
    ("decimal-no-change", None),
    ("allow-non-string-to-string", None),
];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TypeMapping {
    rules: Rules,
    text_columns: Globs,
    /// The columns that have become text because a value did not fit. All clones share this set, because the code that
    /// reads the catalog chooses a column's decoded type, while other code encounters the value.
    #[serde(default)]
    turned_to_text: Arc<Mutex<BTreeSet<(TableId, String)>>>,
}

impl TypeMapping {
    pub fn parse(block: &mut Block, mirror: bool) -> Result<Self> {
        let rule = |word: &String| {
            let word = word.replace('_', "-");
            if word == "decimal-no-change" {
                tracing::info!("`decimal-no-change` has no effect in inlet, which widens a decimal to keep its digits");
            }
            choice(&WORDS)(&word)
        };
        let given = block.optional("type-mapping", |list| comma_separated(list).iter().map(rule).collect())?;
        let given: Vec<Option<Rule>> = given.unwrap_or_default();
        Ok(Self {
            rules: Rules(given.into_iter().flatten().chain((!mirror).then_some(Rule::Flink)).collect()),
            text_columns: block.optional("columns.as-text", Globs::parse)?.unwrap_or_default(),
            turned_to_text: Arc::default(),
        })
    }

    /// Reads `key` from the block, and adds the rule that `values` lists for its value, if there is one.
    pub fn take(&mut self, keys: Keys, block: &mut Block, key: &str, values: &[(&str, Option<Rule>)]) -> Result<()> {
        self.rules.0.extend(keys.read(block, key, choice(values))?);
        Ok(())
    }

    pub fn has(&self, rule: Rule) -> bool {
        self.rules.has(rule)
    }

    pub fn wants_text(&self, table: &TableId, column: &str) -> bool {
        self.has(Rule::ToString)
            || self.text_columns.matches(&[&table.database, &table.table, column])
            || self.turned_to_text().iter().any(|(id, name)| name == column && id == table)
    }

    /// Makes the column a text column, starting with the table's next copy.
    pub fn turn_to_text(&self, table: &TableId, column: String) {
        self.turned_to_text().insert((table.clone(), column));
    }

    /// Forgets the text columns of a table that is no longer followed.
    pub fn forget(&self, table: &TableId) {
        self.turned_to_text().retain(|(id, _)| id != table);
    }

    /// Restores the state that a checkpoint has `saved`. A pipeline that began without Flink CDC's types continues
    /// without them.
    pub fn after(mut self, saved: &Self) -> Self {
        self.rules.0.retain(|rule| *rule != Rule::Flink || saved.has(Rule::Flink));
        let turned_to_text = saved.turned_to_text().clone();
        *self.turned_to_text() = turned_to_text;
        self
    }

    fn turned_to_text(&self) -> MutexGuard<'_, BTreeSet<(TableId, String)>> {
        self.turned_to_text.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
