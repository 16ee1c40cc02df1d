//! Chooses the lake types of a database's columns. The choice depends on Flink CDC's type mapping, on the user's
//! options, and on the values seen so far.
//!
//! Decoders always produce inlet's own types, as `inlet sync` uses them, and never Flink CDC's. A [`MappingPlan`]
//! converts a table's columns as the rows leave the source, so a value is the same whether it came from the copy, the
//! log or a column default.

mod conversion;
mod declared;
mod plan;
mod postgres_text;
mod rules;
mod spatial;
mod unfit;
mod value_conversion;
mod wide_decimal;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use conversion::TypesOutgrown;
pub use declared::DeclaredType;
pub use plan::{MappingPlan, TypeAdjustments};
pub use rules::MappingRule;
use rules::MappingRules;
use serde::{Deserialize, Serialize};

use crate::changelog::TableId;
use crate::connector::Globs;
use crate::error::Result;
use crate::settings::{Block, KeySet, choice, comma_separated};

/// The options that `type-mapping` accepts. An option without a rule has no effect.
const TYPE_MAPPING_OPTIONS: [(&str, Option<MappingRule>); 8] = [
    ("tinyint1-not-bool", Some(MappingRule::Tinyint1NotBool)),
    ("to-nullable", None),
    ("to-string", Some(MappingRule::ToString)),
    ("char-to-string", Some(MappingRule::CharToString)),
    ("longtext-to-bytes", Some(MappingRule::LongtextToBytes)),
    ("bigint-unsigned-to-bigint", Some(MappingRule::BigintUnsignedToBigint)),
    ("decimal-no-change", None),
    ("allow-non-string-to-string", None),
];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TypeMapping {
    rules: MappingRules,
    text_columns: Globs,
    /// Whether a column that is to be text becomes STRING even if there are no `rules`. This is false only in
    /// checkpoints of older versions, in which such a column kept a numeric or binary type.
    #[serde(default)]
    converts_text_columns: bool,
    /// The columns that have become text because a value did not fit. All clones share this set, because the code that
    /// reads the catalog chooses a column's decoded type, while other code encounters the value.
    #[serde(default)]
    turned_to_text: Arc<Mutex<BTreeSet<(TableId, String)>>>,
}

impl TypeMapping {
    /// Reads the type options of a source. With `mirror`, the lake gets inlet's own types, and otherwise Flink CDC's.
    pub fn parse(block: &mut Block, mirror: bool) -> Result<Self> {
        let rule = |word: &String| {
            let word = word.replace('_', "-");
            if word == "decimal-no-change" {
                tracing::info!("`decimal-no-change` has no effect in inlet, which widens a decimal to keep its digits");
            }
            choice(&TYPE_MAPPING_OPTIONS)(&word)
        };
        let given = block.optional("type-mapping", |list| comma_separated(list).iter().map(rule).collect())?;
        let given: Vec<Option<MappingRule>> = given.unwrap_or_default();
        Ok(Self {
            rules: MappingRules(given.into_iter().flatten().chain((!mirror).then_some(MappingRule::Flink)).collect()),
            text_columns: block.optional("columns.as-text", Globs::parse)?.unwrap_or_default(),
            converts_text_columns: true,
            turned_to_text: Arc::default(),
        })
    }

    /// Reads `key` from the block, and adds the rule that `values` lists for its value, if there is one. If the
    /// block lacks the key, its default is taken from `keys`, which describes the source's settings.
    pub fn read_rule(
        &mut self,
        keys: KeySet,
        block: &mut Block,
        key: &str,
        values: &[(&str, Option<MappingRule>)],
    ) -> Result<()> {
        self.rules.0.extend(keys.read(block, key, choice(values))?);
        Ok(())
    }

    pub fn has(&self, rule: MappingRule) -> bool {
        self.rules.has(rule)
    }

    pub fn wants_text(&self, table: &TableId, column: &str) -> bool {
        self.has(MappingRule::ToString)
            || self.text_columns.matches(&[&table.database, &table.table, column])
            || self.turned_to_text().iter().any(|(id, name)| name == column && id == table)
    }

    /// Makes the column a text column, starting with the table's next copy.
    pub fn turn_to_text(&self, table: &TableId, column: String) {
        self.turned_to_text().insert((table.clone(), column));
    }

    /// Forgets the text columns of a table that is no longer followed.
    pub fn forget_table(&self, table: &TableId) {
        self.turned_to_text().retain(|(id, _)| id != table);
    }

    /// Restores the state that a checkpoint has `saved`. A pipeline that began without Flink CDC's types continues
    /// without them.
    pub fn with_saved_state(mut self, saved: &Self) -> Self {
        self.rules.0.retain(|rule| *rule != MappingRule::Flink || saved.has(MappingRule::Flink));
        let turned_to_text = saved.turned_to_text().clone();
        *self.turned_to_text() = turned_to_text;
        self
    }

    fn turned_to_text(&self) -> MutexGuard<'_, BTreeSet<(TableId, String)>> {
        self.turned_to_text.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
