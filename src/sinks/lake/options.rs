//! Resolves a table's options: its stored options, overlaid with the options that the pipeline requests.

use super::LakeContext;
use crate::changelog::{TableId, TableSchema};
use crate::connector::{PARTITION_OPTION, Role};
use crate::error::{Error, Result};
use crate::settings::comma_separated;
use crate::table::format::{Schema, Settings};
use crate::table::maintenance::RESCALED_OPTION;
use crate::table::views::{GROUP_OPTION, VIEWS_OPTION};
use crate::table::{COUNT_OPTION_PREFIX, ChangelogProducer, Layout, MergeEngine, OptionScope, Options};
use crate::units::parse_flag;

/// The option that names the one pipeline that may write the table.
pub const OWNER_OPTION: &str = "inlet.pipeline";
/// Marks a table that another writer has made, or has added a column to.
pub const ADOPTED_OPTION: &str = "inlet.adopted";
/// Marks a table whose number of buckets the user has set. The pipeline never rescales such a table.
pub const BUCKETS_SET_OPTION: &str = "inlet.buckets-are-set";
const BUCKET: &str = "bucket";
const DELETION_VECTORS: &str = "deletion-vectors.enabled";

pub fn is_adopted(schema: &Schema) -> bool {
    schema.options.contains_key(ADOPTED_OPTION) || !schema.options.contains_key(OWNER_OPTION)
}

/// What the choice of options depends on, besides the table's schema.
#[derive(Clone, Copy)]
pub struct TableFacts {
    /// Whether the warehouse has the table already. Some options cannot change then.
    pub is_stored: bool,
    /// The size of the copy that is about to replace the table's rows, or `None` if no copy is starting.
    pub copied_bytes: Option<u64>,
    /// The size of the table's files.
    pub flushed_bytes: u64,
}

/// Chooses the options of a table's next schema.
pub struct OptionResolver<'a> {
    pub lake: &'a LakeContext,
    pub id: &'a TableId,
    /// The table's current layout, if it has a schema.
    pub layout: Option<&'a Layout>,
    pub facts: TableFacts,
}

impl OptionResolver<'_> {
    /// The options for a table with the columns and the key of `schema`.
    pub fn resolve(&self, schema: &TableSchema) -> Result<Settings> {
        let mut requested = self.lake.options_of(self.id);
        let mut settings = self.layout.map(|layout| retained_options(layout, schema)).unwrap_or_default();
        self.lake.request_catalog_views(self.id, &mut requested, &settings);
        if self.facts.is_stored {
            self.check_immutable_options(&requested, &settings)?;
        }
        let (requested_buckets, previous_buckets) = (requested.remove(BUCKET), settings.remove(BUCKET));
        // `count` is stored as `sum` plus a marker option. A column loses the marker when it gets another function.
        settings.retain(|key, _| {
            key.strip_prefix(COUNT_OPTION_PREFIX)
                .is_none_or(|column| !requested.contains_key(&format!("fields.{column}.aggregate-function")))
        });
        // Iceberg and Delta views may need deletion vectors. A stored `false` is removed, so that it does not keep them
        // from being enabled below.
        if requested.contains_key(VIEWS_OPTION)
            && settings.get(DELETION_VECTORS).is_some_and(|value| parse_flag(value) == Ok(false))
        {
            settings.remove(DELETION_VECTORS);
        }
        settings.extend(requested);
        settings.entry("file.format".into()).or_insert("parquet".into());
        settings.insert(OWNER_OPTION.into(), self.lake.pipeline.clone());
        Options::normalize_for_java(&mut settings);

        let is_adopted = settings.contains_key(ADOPTED_OPTION);
        if schema.key.is_empty() {
            // The data files of a table without a key serve as its changelog.
            settings.retain(|key, _| !key.starts_with("changelog-producer") && !key.starts_with("full-compaction."));
            // With a `bucket-key`, each bucket keeps its rows in the order of their arrival, like a queue. Without one,
            // the table has no buckets, which Paimon writes as `bucket=-1`.
            let is_queue = settings.contains_key("bucket-key");
            let keeps_vector_setting = is_adopted || (is_queue && settings.contains_key(DELETION_VECTORS));
            if !keeps_vector_setting {
                settings.insert(DELETION_VECTORS.into(), "true".into());
            }
            if !is_queue {
                settings.insert(BUCKET.into(), "-1".into());
                return Ok(settings);
            }
        }
        // Lookup compaction writes fully merged rows. Without deletion vectors, pypaimon would merge them again with
        // their earlier states on other levels.
        let options = Options::from_stored(&settings).map_err(Error::usage)?;
        let views_want_vectors = options.views_need_deletion_vectors();
        if (options.merging.engine.combines_versions() && options.needs_lookup() && !is_adopted) || views_want_vectors {
            settings.entry(DELETION_VECTORS.into()).or_insert("true".into());
        }
        // The default cache of Flink's lookup join ignores deletion vectors, and would therefore return deleted rows.
        if settings.get(DELETION_VECTORS).is_some_and(|value| parse_flag(value) == Ok(true)) {
            settings.entry("lookup.cache".into()).or_insert("FULL".into());
        }
        if requested_buckets.as_ref().is_some_and(|count| !count.starts_with('-')) {
            settings.insert(BUCKETS_SET_OPTION.into(), "true".into());
        }
        let buckets = self.buckets(schema, &settings, requested_buckets, previous_buckets)?;
        if self.lake.role != Role::Alone && !schema.key.is_empty() {
            let options = Options::from_stored(&settings).map_err(Error::usage)?;
            check_group_compatible(&options, buckets.starts_with('-')).map_err(|error| error.with_context(self.id))?;
            if options.deletion_vectors && options.views.is_enabled() {
                settings.insert(GROUP_OPTION.into(), "true".into());
            }
        }
        settings.insert(BUCKET.into(), buckets);
        Ok(settings)
    }

    /// Fails if the pipeline requests a different value for an option that cannot be changed.
    fn check_immutable_options(&self, asked: &Settings, stored: &Settings) -> Result<()> {
        for (key, value) in asked.iter().filter(|(key, _)| Options::scope(key) == Some(OptionScope::Immutable)) {
            let current = stored.get(key).map(String::as_str).or(Options::default_of(key)).unwrap_or_default();
            if !comma_separated(current).join(",").eq_ignore_ascii_case(&comma_separated(value).join(",")) {
                let current = if current.is_empty() { format!("no `{key}`") } else { format!("{key}={current}") };
                return Err(Error::usage(format!("{} has {current}, and changing that is not implemented", self.id))
                    .help("leave the option out, or use another warehouse"));
            }
        }
        Ok(())
    }

    /// Returns the value for the option `bucket`, given the requested value and the table's previous value.
    fn buckets(
        &self,
        schema: &TableSchema,
        settings: &Settings,
        asked: Option<String>,
        previous: Option<String>,
    ) -> Result<String> {
        let options = Options::from_stored(settings).map_err(Error::usage)?;
        let is_outside_key = |name: &String| !schema.key.is_empty() && !schema.key_names().contains(name);
        let partition = comma_separated(settings.get(PARTITION_OPTION).map_or("", String::as_str));
        // If the key lacks a partition column, a row can move between partitions. Paimon requires `bucket=-1` for that.
        let by_size = |bytes: u64| match partition.iter().any(is_outside_key) {
            true => "-1".into(),
            false => bytes.div_ceil(options.bucket_target_size).max(1).to_string(),
        };
        // With a new number of buckets, the changelog of a replacement would delete and insert every row.
        let keeps_count = settings.contains_key(ADOPTED_OPTION)
            || self.layout.is_some_and(|layout| layout.has_changelog() || layout.options.buckets < 0);
        Ok(match (asked, previous, self.facts.copied_bytes) {
            (_, Some(previous), _) if settings.contains_key(RESCALED_OPTION) => previous,
            (Some(asked), Some(previous), None) if asked.parse::<i32>() != previous.parse() && self.facts.is_stored => {
                let id = self.id;
                return Err(Error::usage(format!("{id} has bucket={previous}, which only a rescale changes"))
                    .help(format!("leave the option out, or run `inlet table rescale WAREHOUSE {id} {asked}`")));
            }
            (Some(asked), ..) => asked,
            (None, Some(_), Some(bytes)) if !keeps_count => by_size(bytes),
            (None, Some(previous), _) if !partition.iter().any(is_outside_key) => previous,
            (None, _, bytes) => by_size(bytes.unwrap_or(self.facts.flushed_bytes)),
        })
    }
}

/// Removes the options for columns that the table lacks, and returns the names of those columns. Java Paimon rejects
/// such options, so they are applied only once a message has added their column.
pub fn remove_missing_column_options(settings: &mut Settings, schema: &TableSchema) -> Vec<String> {
    let mut missing = Vec::new();
    let mut present = |list: &str| {
        let (found, lacking): (Vec<_>, Vec<_>) =
            comma_separated(list).into_iter().partition(|name| schema.column(name).is_some());
        missing.extend(lacking);
        found
    };
    settings.retain(|key, value| {
        let lists_columns = key.ends_with("sequence-group") || key == "file-index.bloom-filter.columns";
        if lists_columns {
            *value = present(value).join(",");
        }
        let named = Options::column_in_key(key)
            .is_none_or(|names| schema.column(names).is_some() || present(names).join(",") == names);
        named && !(lists_columns && value.is_empty())
    });
    missing
}

/// The options that a table keeps even if the pipeline no longer asks for them.
fn retained_options(layout: &Layout, schema: &TableSchema) -> Settings {
    let (mut settings, adopted) = (layout.schema.options.clone(), is_adopted(&layout.schema));
    settings.retain(|key, _| adopted || Options::scope(key) != Some(OptionScope::PerRun));
    settings.remove(GROUP_OPTION);
    settings.extend(adopted.then(|| (ADOPTED_OPTION.into(), "true".into())));
    settings.extend(
        (!layout.schema.partition_keys.is_empty())
            .then(|| (PARTITION_OPTION.into(), layout.schema.partition_keys.join(","))),
    );
    settings.insert(BUCKET.into(), layout.options.buckets.to_string());
    // The bucket count and deletion vectors depend on whether the table has a key. They are reset if that changes.
    if layout.has_key() == schema.key.is_empty() {
        settings.retain(|key, _| key != BUCKET && key != DELETION_VECTORS);
    }
    settings
}

/// Fails if the options use a feature that a consumer group (`--group`), whose processes all write the table, does not
/// support. Dynamic buckets have an index that another writer's files would invalidate. `first-row` needs one order of
/// all rows. The changelog of a rewrite would repeat what the other members' lookup compactions log meanwhile.
pub fn check_group_compatible(options: &Options, has_dynamic_buckets: bool) -> Result<()> {
    let feature = match options.changelog_producer {
        _ if has_dynamic_buckets => "`bucket=-1` (dynamic buckets, or a key that lacks a partition column)",
        ChangelogProducer::Lookup => "`changelog-producer=lookup`",
        _ if options.merging.engine == MergeEngine::FirstRow => "`merge-engine=first-row`",
        _ => return Ok(()),
    };
    Err(Error::usage(format!("{feature} needs a single writer")).help("leave it out, or run without --group"))
}
