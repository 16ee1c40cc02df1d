//! The rules of the `transform` and `check` lists as the user wrote them, before they are bound to a table's columns.

use crate::connector::{Patterns, TableOptions, TableRules};
use crate::error::{Error, Result};
use crate::expression::{ProjectionItem, Syntax, parse_expression, parse_projection};
use crate::settings::{Block, CHECK_KEYS, Setting, TRANSFORM_KEYS, choice, comma_separated, one_of};

/// A parsed value with its line in the pipeline file. The line is needed for errors that appear only when the value is
/// bound to a table.
pub struct Located<T> {
    pub value: T,
    setting: Setting,
}

impl<T> Located<T> {
    fn optional(block: &mut Block, key: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<Self>> {
        let Some(setting) = block.take_setting(key) else { return Ok(None) };
        let value =
            parse(&setting.value).map_err(|error| setting.locate_error(error.with_context(format!("`{key}`"))))?;
        Ok(Some(Self { value, setting }))
    }

    fn required(block: &mut Block, key: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Self> {
        block.clone().required_text(key)?;
        Self::optional(block, key, parse)?.ok_or_else(|| block.locate_error(Error::usage(format!("`{key}` is empty"))))
    }

    pub fn setting(&self) -> &Setting {
        &self.setting
    }

    pub fn locate_error(&self, table: impl std::fmt::Display, error: Error) -> Error {
        self.setting.locate_error(error.with_context(format!("`{}` for {table}", self.setting.key)))
    }
}

pub struct Transform {
    pub tables: Located<Patterns>,
    pub projection: Option<Located<Vec<ProjectionItem>>>,
    pub filter: Option<Located<Syntax>>,
    pub key: Option<Located<Vec<String>>>,
    pub partition: Option<Located<Vec<String>>>,
    pub options: TableOptions,
    pub soft_deletes: bool,
}

impl Transform {
    /// A sink that is not a lake has no table options, and ignores those that are given.
    pub fn parse(mut block: Block, lake: Option<&dyn TableRules>) -> Result<Self> {
        let names = |list: &str| Ok(comma_separated(list).iter().map(|name| name.trim_matches('`').into()).collect());
        let delimiter = TRANSFORM_KEYS.text(&mut block, "table-options.delimiter");
        let options = Located::optional(&mut block, "table-options", |list| match lake {
            Some(lake) => parse_table_options(list, &delimiter, lake),
            None => Ok(TableOptions::new()),
        })?;
        let transform = Self {
            tables: Located::required(&mut block, "source-table", parse_patterns)?,
            projection: Located::optional(&mut block, "projection", parse_projection)?,
            filter: Located::optional(&mut block, "filter", parse_expression)?,
            key: Located::optional(&mut block, "primary-keys", names)?,
            partition: Located::optional(&mut block, "partition-keys", names)?,
            options: options.map(|options| options.value).unwrap_or_default(),
            soft_deletes: block.optional("converter-after-transform", one_of(&["SOFT_DELETE"]))?.is_some(),
        };
        block.text("description");
        block.reject_unknown_keys().map(|()| transform)
    }
}

pub struct Check {
    pub name: String,
    pub tables: Located<Patterns>,
    pub condition: Located<Syntax>,
    /// Whether a row that fails goes to the dead letters, instead of stopping the pipeline.
    pub sends_to_dead_letters: bool,
}

impl Check {
    pub fn parse(mut block: Block) -> Result<Self> {
        let check = Self {
            name: block.required_text("name")?,
            tables: Located::required(&mut block, "source-table", parse_patterns)?,
            condition: Located::required(&mut block, "condition", parse_expression)?,
            sends_to_dead_letters: CHECK_KEYS.read(
                &mut block,
                "on-failure",
                choice(&[("fail", false), ("dead-letter", true)]),
            )?,
        };
        block.text("description");
        block.reject_unknown_keys().map(|()| check)
    }
}

fn parse_patterns(text: &str) -> Result<Patterns> {
    Patterns::parse(text).map_err(|cause| Error::usage(cause).help("correct the value"))
}

/// Parses a list of `key=value` pairs. A piece without `=` continues the value before it, so that `sequence.field=a,b`
/// needs no other delimiter.
fn parse_table_options(list: &str, delimiter: &str, lake: &dyn TableRules) -> Result<TableOptions> {
    let mut pairs: Vec<(&str, String)> = Vec::new();
    for piece in list.split(delimiter).filter(|piece| !piece.trim().is_empty()) {
        match (piece.split_once('='), pairs.last_mut()) {
            (Some((key, value)), _) => pairs.push((key.trim(), value.into())),
            (None, Some((_, value))) => value.extend([delimiter, piece]),
            (None, None) => return Err(Error::usage(format!("`{piece}` has no value")).help("write key=value")),
        }
    }
    pairs.iter().filter_map(|(key, value)| lake.parse_option(key, value).transpose()).collect()
}
