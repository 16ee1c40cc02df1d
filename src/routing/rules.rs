//! The rules of a pipeline file that say how the source's tables become the sink's tables.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::behavior::{SchemaChangeBehavior, SchemaChangeKind, SchemaChangeMode};
use super::masked_columns::summarize_projection;
use super::route::Route;
use super::scope::EVENT_TYPE;
use super::transform::{Check, Transform};
use crate::changelog::TableId;
use crate::connector::masks::{ColumnRules, MaskRules, Masks, TableMask, TableMasks, TransformRule};
use crate::connector::{PARTITION_OPTION, Patterns, SinkConfig, Source, SourceProperties, TableNaming, TableOptions};
use crate::error::{Error, Result};
use crate::expression::{ExpressionContext, Zone, parse_zone, system_zone};
use crate::settings::{Block, PIPELINE_KEYS, Secret, Setting, choice};
use crate::units::parse_flag;

const HASH_KEY_VARIABLE: &str = "INLET_HASH_KEY";

/// What to do if a table's rules differ from the rules that its existing rows were written with.
#[derive(Clone, Copy, PartialEq)]
pub enum OnEdit {
    Stop,
    Recopy,
    Keep,
}

#[derive(Clone)]
pub struct Rules {
    transforms: Arc<[Transform]>,
    checks: Arc<[Check]>,
    routes: Arc<[Route]>,
    mask_rules: Arc<MaskRules>,
    /// The masks that `mask_rules` have given the tables so far. A table's *mask* lists its hashed and excluded
    /// columns. This is empty when the rules are parsed, and each session (one connection to the source) fills its own
    /// copy.
    pub(super) masks: TableMasks,
    takes_first_route: bool,
    pub(super) behavior: SchemaChangeBehavior,
    pub(super) on_edit: OnEdit,
    pub(super) expression_context: ExpressionContext,
    pub(super) naming: TableNaming,
    pub(super) metadata_columns: Vec<String>,
    pub(super) can_copy_again: bool,
    /// Whether the source has a catalog. Otherwise a column appears with its first value.
    pub(super) source_has_catalog: bool,
    /// Whether partition columns are added to the primary key, as in Flink CDC.
    adds_partition_to_key: bool,
    pub(super) is_for_lake: bool,
    /// The sink's `partition.key`, by `db.table`.
    partitions: BTreeMap<String, Vec<String>>,
    /// Whether the sink's block or a transform says how the rows of a key are combined.
    may_combine_rows: bool,
    /// Whether a transform sets a table option that needs old rows.
    options_need_old_images: bool,
}

impl Rules {
    /// Parses the rules, and removes their keys from the `pipeline` block. `lists` has a block for each transform,
    /// check and route. `mirror` is true under `mode: mirror`, where the defaults keep the lake equal to the source and
    /// do not follow Flink CDC.
    pub fn parse(
        lists: Vec<Block>,
        pipeline: &mut Block,
        (mut behavior, columns): (SchemaChangeBehavior, ColumnRules),
        (source, sink): (&dyn Source, &dyn SinkConfig),
        mirror: bool,
    ) -> Result<Self> {
        let blocks_of = |name: &'static str| lists.iter().filter(move |block| block.name == name).cloned();
        let SourceProperties { naming, metadata_columns, reports_schema_changes, .. } = source.properties();
        if !reports_schema_changes {
            behavior.mode = SchemaChangeMode::Ignore;
        }
        let edits = [("stop", OnEdit::Stop), ("recopy", OnEdit::Recopy), ("keep", OnEdit::Keep)];
        let precisions = [("UP_TO_19", 19), ("UP_TO_38", 38)];
        let (source_has_catalog, lake) = (source.catalog().is_some(), sink.table_rules());
        let transforms: Arc<[_]> =
            blocks_of("transform").map(|block| Transform::parse(block, lake)).collect::<Result<_>>()?;
        let on_edit = PIPELINE_KEYS.read(pipeline, "on-edit", choice(&edits))?;
        let hash_key =
            pipeline.text("hash-key").or(std::env::var(HASH_KEY_VARIABLE).ok()).filter(|key| !key.is_empty());
        if columns.has_hash_rules() && hash_key.is_none() {
            return Err(Error::usage("hashing columns needs a key").help(format!(
                "set {HASH_KEY_VARIABLE} to a long random text, such as `openssl rand -hex 32` prints, and keep it"
            )));
        }
        let mask_rules = MaskRules {
            columns,
            transforms: transforms.iter().map(as_mask_rule).collect(),
            naming: naming.clone(),
            has_catalog: source_has_catalog,
            can_copy_again: source.can_copy_again(),
            hash_key: hash_key.clone().map(Secret),
            accepts_edits: on_edit != OnEdit::Stop,
            allows_unmatched: PIPELINE_KEYS.read(pipeline, "allow-unmatched-rules", parse_flag)?,
        };
        let options = || transforms.iter().map(|transform| &transform.options);
        let may_combine_rows = lake.is_some_and(|lake| {
            lake.may_combine_rows(&TableOptions::new()) || options().any(|options| lake.may_combine_rows(options))
        });
        let options_need_old_images = lake.is_some_and(|lake| options().any(|options| lake.needs_old_images(options)));
        Ok(Self {
            transforms,
            mask_rules: Arc::new(mask_rules),
            masks: TableMasks::new(),
            checks: blocks_of("check").map(Check::parse).collect::<Result<_>>()?,
            routes: blocks_of("route").map(|block| Route::parse(block, lake.is_some())).collect::<Result<_>>()?,
            takes_first_route: PIPELINE_KEYS.read(
                pipeline,
                "route-mode",
                choice(&[("ALL_MATCH", false), ("FIRST_MATCH", true)]),
            )?,
            behavior,
            on_edit,
            expression_context: ExpressionContext {
                zone: pipeline.optional("local-time-zone", parse_local_zone)?.unwrap_or_else(system_zone),
                max_decimal_precision: PIPELINE_KEYS.read(
                    pipeline,
                    "transform.decimal.precision.mode",
                    choice(&precisions),
                )?,
                hash_key: hash_key.map(Secret),
            },
            naming,
            metadata_columns,
            can_copy_again: source.can_copy_again(),
            source_has_catalog,
            adds_partition_to_key: source_has_catalog
                && !mirror
                && lake.is_some_and(|lake| lake.adds_partition_to_key()),
            is_for_lake: lake.is_some(),
            partitions: lake.map(|lake| lake.partitions().clone()).unwrap_or_default(),
            may_combine_rows,
            options_need_old_images,
        })
    }

    /// Whether there is any rule that could be wrong for a table's columns.
    pub fn has_table_rules(&self) -> bool {
        let has_no_lists = self.transforms.is_empty() && self.checks.is_empty() && self.routes.is_empty();
        !(has_no_lists && self.partitions.is_empty() && self.mask_rules.is_empty())
    }

    /// The current masks as a [`Masks`], which a source consults and updates as it sends schemas.
    pub fn masks_for_source(&self) -> Masks {
        Masks::new(self.mask_rules.clone(), &self.masks)
    }

    pub fn update_masks(&mut self, changed: TableMasks) {
        self.masks.extend(changed);
    }

    pub(super) fn mask(&self, source: &TableId) -> Option<&TableMask> {
        self.masks.get(source).map(AsRef::as_ref)
    }

    /// Whether a table cannot be routed, because its mask could not be applied to its last schema.
    pub fn is_withheld(&self, source: &TableId) -> bool {
        self.mask(source).is_some_and(|mask| mask.is_withheld)
    }

    pub fn follows_truncates(&self) -> bool {
        self.behavior.allows(SchemaChangeKind::Truncate)
    }

    /// Whether the rules need the old row of each update and delete.
    ///
    /// A filter alone does not need old rows: a row that fails it is deleted, whether or not the sink has that row.
    /// Such a blind delete is wrong if the key may belong to another source table's row, or if a delete subtracts
    /// values from a sum.
    pub fn needs_old_images(&self) -> bool {
        let conditions = self.transforms.iter().filter_map(|rule| rule.filter.as_ref());
        let mut conditions =
            conditions.chain(self.checks.iter().filter(|rule| rule.sends_to_dead_letters).map(|rule| &rule.condition));
        let must_be_exact = !self.routes.is_empty() || self.may_combine_rows;
        let wants = |rule: &Transform| rule.key.is_some() || rule.partition.is_some() || rule.soft_deletes;
        self.transforms.iter().any(wants)
            || self.options_need_old_images
            || (self.adds_partition_to_key && !self.partitions.is_empty())
            || conditions
                .any(|condition| must_be_exact || condition.value.columns().iter().any(|name| name == EVENT_TYPE))
    }

    /// The transform of a source table. A table that no transform matches may have inherited one from the table that it
    /// was renamed or copied from.
    pub(super) fn transform(&self, source: &TableId) -> Option<&Transform> {
        let matching = |id| self.transforms.iter().find(|transform| self.matches(&transform.tables.value, id));
        matching(source).or_else(|| matching(self.mask(source)?.transform_of.as_ref()?))
    }

    pub(super) fn checks(&self, source: &TableId) -> impl Iterator<Item = &Check> {
        self.checks.iter().filter(|check| self.matches(&check.tables.value, source))
    }

    /// The first part of the source's table names, if they have three parts (`database.schema.table`).
    fn catalog(&self) -> Option<&str> {
        self.naming.database.as_deref().filter(|_| self.naming.includes_database)
    }

    fn matches(&self, patterns: &Patterns, source: &TableId) -> bool {
        patterns.matches_with_naming(&self.naming, source)
    }

    fn name_parts<'a>(&'a self, source: &'a TableId) -> Vec<&'a str> {
        self.catalog().into_iter().chain([source.database.as_str(), &source.table]).collect()
    }

    pub(super) fn targets(&self, source: &TableId) -> Vec<TableId> {
        let name = self.name_parts(source);
        let max_routes = if self.takes_first_route { 1 } else { usize::MAX };
        let mut names = Vec::from_iter(self.routes.iter().filter_map(|route| route.target(&name)).take(max_routes));
        if names.is_empty() {
            names.push(name.into_iter().map(String::from).collect());
        }
        let id = |mut parts: Vec<String>| {
            let table = parts.pop().unwrap_or_default();
            // Paimon has no level above the database.
            TableId::new(if self.is_for_lake { parts.pop().unwrap_or_default() } else { parts.join(".") }, table)
        };
        indexmap::IndexSet::<_>::from_iter(names.into_iter().map(id)).into_iter().collect()
    }

    pub fn rows_reach_lake_unchanged(&self) -> bool {
        self.is_for_lake && self.routes.is_empty() && self.transforms.is_empty() && self.checks.is_empty()
    }

    pub(super) fn partition_columns(&self, source: &TableId, target: &TableId) -> &[String] {
        let from_transform =
            self.transform(source).and_then(|transform| transform.partition.as_ref()).map(|names| &names.value);
        self.partitions.get(&target.to_string()).or(from_transform).map_or(&[], Vec::as_slice)
    }

    pub(super) fn partition_columns_in_key(&self, source: &TableId, target: &TableId) -> &[String] {
        if self.adds_partition_to_key { self.partition_columns(source, target) } else { &[] }
    }

    /// The table options that a source table's transform asks for.
    pub(super) fn table_options(&self, source: &TableId) -> TableOptions {
        let Some(transform) = self.transform(source) else { return TableOptions::new() };
        let partition =
            transform.partition.as_ref().map(|columns| (PARTITION_OPTION.to_owned(), columns.value.join(",")));
        transform.options.clone().into_iter().chain(partition).collect()
    }

    /// The `source-table` setting of each rule that matches none of these tables.
    pub(super) fn unmatched_patterns<'a>(&'a self, tables: &'a [&TableId]) -> impl Iterator<Item = &'a Setting> {
        let patterns =
            self.transforms.iter().map(|rule| &rule.tables).chain(self.checks.iter().map(|rule| &rule.tables));
        let routes =
            self.routes.iter().filter(|route| tables.iter().all(|id| route.target(&self.name_parts(id)).is_none()));
        let patterns = patterns.filter(|pattern| tables.iter().all(|id| !self.matches(&pattern.value, id)));
        patterns.map(|pattern| pattern.setting()).chain(routes.map(|route| &route.tables))
    }
}

fn as_mask_rule(Transform { tables, projection, filter, .. }: &Transform) -> TransformRule {
    let (items, filter) =
        (projection.as_ref().map(|items| &items.value[..]), filter.as_ref().map(|filter| &filter.value));
    TransformRule {
        tables: tables.value.clone(),
        setting: tables.setting().clone(),
        projection: summarize_projection(items, filter),
    }
}

/// Flink CDC calls the machine's zone `systemDefault`.
fn parse_local_zone(name: &str) -> Result<Zone, String> {
    if name == "systemDefault" { Ok(system_zone()) } else { parse_zone(name) }
}
