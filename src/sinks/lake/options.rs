//! A table's options: those that it has, overlaid with those that the pipeline asks for.

use super::LakeContext;
use crate::changelog::{TableId, TableSchema};
use crate::connector::{PARTITION, Role};
use crate::error::{Error, Result};
use crate::settings::comma_separated;
use crate::table::format::{Schema, Settings};
use crate::table::maintenance::RESCALED;
use crate::table::views::VIEWS;
use crate::table::{COUNTS, Layout, MergeEngine, Options, Producer, Scope};
use crate::units::parse_flag;

/// The option that names the one pipeline that may write the table.
pub const OWNER: &str = "inlet.pipeline";
/// Marks a table that another writer has made, or has added a column to.
pub const ADOPTED: &str = "inlet.adopted";
const BUCKET: &str = "bucket";
const VECTORS: &str = "deletion-vectors.enabled";

pub fn is_adopted(schema: &Schema) -> bool {
    schema.options.contains_key(ADOPTED) || !schema.options.contains_key(OWNER)
}

/// What the choice of options depends on, besides the table's schema.
#[derive(Clone, Copy)]
pub struct TableFacts {
    /// Whether the warehouse has the table already. Some options cannot change then.
    pub is_stored: bool,
    /// The size of the copy that is about to replace the table's rows, if one is.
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
    pub fn settings(&self, schema: &TableSchema) -> Result<Settings> {
        let mut asked = self.lake.options_of(self.id);
        let mut settings = self.layout.map(|layout| lasting_options(layout, schema)).unwrap_or_default();
        if self.facts.is_stored {
            self.check_fixed(&asked, &settings)?;
        }
        let (asked_buckets, had_buckets) = (asked.remove(BUCKET), settings.remove(BUCKET));
        // A column that was counted loses that mark when it gets another aggregate function.
        settings.retain(|key, _| {
            key.strip_prefix(COUNTS)
                .is_none_or(|column| !asked.contains_key(&format!("fields.{column}.aggregate-function")))
        });
        if asked.contains_key(VIEWS) && settings.get(VECTORS).is_some_and(|value| parse_flag(value) == Ok(false)) {
            settings.remove(VECTORS);
        }
        settings.extend(asked);
        settings.entry("file.format".into()).or_insert("parquet".into());
        settings.insert(OWNER.into(), self.lake.pipeline.clone());
        Options::reconcile(&mut settings);

        let is_adopted = settings.contains_key(ADOPTED);
        if schema.key.is_empty() {
            // The data files of a table without a key serve as its changelog.
            settings.retain(|key, _| !key.starts_with("changelog-producer") && !key.starts_with("full-compaction."));
            let is_queue = settings.contains_key("bucket-key");
            let is_chosen = is_adopted || (is_queue && settings.contains_key(VECTORS));
            if !is_chosen {
                settings.insert(VECTORS.into(), "true".into());
            }
            if !is_queue {
                settings.insert(BUCKET.into(), "-1".into());
                return Ok(settings);
            }
        }
        // Without vectors, the Python readers would merge the whole rows of each level into one another.
        let options = Options::stored(&settings).map_err(Error::usage)?;
        let is_alone = self.lake.role == Role::Alone;
        let views_want_vectors = options.views_want_vectors() && is_alone;
        if (options.merging.engine.combines() && options.looks_up() && !is_adopted) || views_want_vectors {
            settings.entry(VECTORS.into()).or_insert("true".into());
        }
        // The cache that Flink's lookup join takes by default ignores vectors, and so finds deleted rows.
        if settings.get(VECTORS).is_some_and(|value| parse_flag(value) == Ok(true)) {
            settings.entry("lookup.cache".into()).or_insert("FULL".into());
        }
        let buckets = self.buckets(schema, &settings, asked_buckets, had_buckets)?;
        if !is_alone && !schema.key.is_empty() {
            refuse_single_writer(&options, buckets.starts_with('-')).map_err(|error| error.within(self.id))?;
        }
        settings.insert(BUCKET.into(), buckets);
        Ok(settings)
    }

    /// Fails if the pipeline asks for another value of an option that cannot change.
    fn check_fixed(&self, asked: &Settings, stored: &Settings) -> Result<()> {
        for (key, value) in asked.iter().filter(|(key, _)| Options::scope(key) == Some(Scope::Fixed)) {
            let has = stored.get(key).map(String::as_str).or(Options::default_of(key)).unwrap_or_default();
            if !comma_separated(has).join(",").eq_ignore_ascii_case(&comma_separated(value).join(",")) {
                let has = if has.is_empty() { format!("no `{key}`") } else { format!("{key}={has}") };
                return Err(Error::usage(format!("{} has {has}, and changing that is not implemented", self.id))
                    .help("leave the option out, or use another warehouse"));
            }
        }
        Ok(())
    }

    /// The value of the option `bucket`, given the one that the pipeline asks for and the one that the table had.
    fn buckets(
        &self,
        schema: &TableSchema,
        settings: &Settings,
        asked: Option<String>,
        had: Option<String>,
    ) -> Result<String> {
        let options = Options::stored(settings).map_err(Error::usage)?;
        let crosses = |name: &String| !schema.key.is_empty() && !schema.key_names().contains(name);
        let partition = comma_separated(settings.get(PARTITION).map_or("", String::as_str));
        let by_size = |bytes: u64| match partition.iter().any(crosses) {
            true => "-1".into(),
            false => bytes.div_ceil(options.bucket_target_size).max(1).to_string(),
        };
        // With a new number of buckets, the changelog of a replacement would delete and insert every row.
        let is_chosen = settings.contains_key(ADOPTED)
            || self.layout.is_some_and(|layout| layout.has_changelog() || layout.options.buckets < 0);
        Ok(match (asked, had, self.facts.copied_bytes) {
            (_, Some(had), _) if settings.contains_key(RESCALED) => had,
            (Some(asked), Some(had), None) if asked.parse::<i32>() != had.parse() && self.facts.is_stored => {
                let id = self.id;
                return Err(Error::usage(format!("{id} has bucket={had}, which only a rescale changes"))
                    .help(format!("leave the option out, or run `inlet table rescale WAREHOUSE {id} {asked}`")));
            }
            (Some(asked), ..) => asked,
            (None, Some(_), Some(bytes)) if !is_chosen => by_size(bytes),
            (None, Some(had), _) if !partition.iter().any(crosses) => had,
            (None, _, bytes) => by_size(bytes.unwrap_or(self.facts.flushed_bytes)),
        })
    }
}

/// Removes the options for columns that the table lacks, and returns the names of those columns. Java Paimon refuses
/// such options, so they wait until a message brings their column.
pub fn leave_out_missing_columns(settings: &mut Settings, schema: &TableSchema) -> Vec<String> {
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
        let named = Options::column_in(key)
            .is_none_or(|names| schema.column(names).is_some() || present(names).join(",") == names);
        named && !(lists_columns && value.is_empty())
    });
    missing
}

/// The options that a table keeps even if the pipeline no longer asks for them.
fn lasting_options(layout: &Layout, schema: &TableSchema) -> Settings {
    let (mut settings, adopted) = (layout.schema.options.clone(), is_adopted(&layout.schema));
    settings.retain(|key, _| adopted || Options::scope(key) != Some(Scope::Tuning));
    settings.extend(adopted.then(|| (ADOPTED.into(), "true".into())));
    settings.extend(
        (!layout.schema.partition_keys.is_empty()).then(|| (PARTITION.into(), layout.schema.partition_keys.join(","))),
    );
    settings.insert(BUCKET.into(), layout.options.buckets.to_string());
    // These two follow from whether there is a key.
    if layout.has_key() == schema.key.is_empty() {
        settings.retain(|key, _| key != BUCKET && key != VECTORS);
    }
    settings
}

/// Fails for the features that a consumer group cannot have. Each keeps an index of the rows, which the files of another
/// writer would make wrong.
pub fn refuse_single_writer(options: &Options, has_dynamic_buckets: bool) -> Result<()> {
    let feature = match options.producer {
        _ if has_dynamic_buckets => "`bucket=-1` (dynamic buckets, or a key that lacks a partition column)",
        Producer::Lookup => "`changelog-producer=lookup`",
        _ if options.merging.engine == MergeEngine::FirstRow => "`merge-engine=first-row`",
        _ if options.deletion_vectors => "`deletion-vectors.enabled`",
        _ if options.looks_up() => "`force-lookup`",
        _ => return Ok(()),
    };
    Err(Error::usage(format!("{feature} needs a single writer")).help("leave it out, or run without --group"))
}
