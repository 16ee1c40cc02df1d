//! A table's options: those that it has, overlaid with those that the pipeline asks for.

use super::group::refuse_single_writer;
use super::lake_table::LakeTable;
use crate::changelog::TableSchema;
use crate::connector::{PARTITION, Role};
use crate::error::{Error, Result};
use crate::settings::comma_separated;
use crate::table::format::{Schema, Settings};
use crate::table::upkeep::RESCALED;
use crate::table::views::VIEWS;
use crate::table::{COUNTS, Layout, Options, Scope};
use crate::units::parse_flag;

pub const OWNER: &str = "inlet.pipeline";
/// Marks a table that another writer has made, or has added a column to.
pub const ADOPTED: &str = "inlet.adopted";
const BUCKET: &str = "bucket";
const VECTORS: &str = "deletion-vectors.enabled";

pub fn is_adopted(schema: &Schema) -> bool {
    schema.options.contains_key(ADOPTED) || !schema.options.contains_key(OWNER)
}

impl LakeTable {
    /// `copied_bytes` is the size of the copy that is about to replace the table's rows, if one is.
    pub fn settings(&self, shape: &TableSchema, copied_bytes: Option<u64>) -> Result<Settings> {
        let mut asked = self.lake.options_of(&self.folder.id);
        let before = self.writing.as_deref();
        let mut settings = before.map(|layout| lasting(layout, shape)).unwrap_or_default();
        if self.committed.is_some() {
            self.check_fixed(&asked, &settings)?;
        }
        let (asked_buckets, had_buckets) = (asked.remove(BUCKET), settings.remove(BUCKET));
        // A `count` that becomes another function must not stay one.
        settings.retain(|key, _| {
            key.strip_prefix(COUNTS).is_none_or(|it| !asked.contains_key(&format!("fields.{it}.aggregate-function")))
        });
        if asked.contains_key(VIEWS) && settings.get(VECTORS).is_some_and(|it| parse_flag(it) == Ok(false)) {
            settings.remove(VECTORS);
        }
        settings.extend(asked);
        settings.entry("file.format".into()).or_insert("parquet".into());
        settings.insert(OWNER.into(), self.lake.pipeline.clone());
        Options::reconcile(&mut settings);

        let is_adopted = settings.contains_key(ADOPTED);
        if shape.key.is_empty() {
            // Its files are its changelog.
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
        if settings.get(VECTORS).is_some_and(|it| parse_flag(it) == Ok(true)) {
            settings.entry("lookup.cache".into()).or_insert("FULL".into());
        }
        let buckets = self.buckets(shape, &settings, asked_buckets, had_buckets, copied_bytes)?;
        if !is_alone && !shape.key.is_empty() {
            refuse_single_writer(&options, buckets.starts_with('-')).map_err(|error| error.within(&self.folder.id))?;
        }
        settings.insert(BUCKET.into(), buckets);
        Ok(settings)
    }

    fn check_fixed(&self, asked: &Settings, stored: &Settings) -> Result<()> {
        for (key, value) in asked.iter().filter(|(key, _)| Options::scope(key) == Some(Scope::Fixed)) {
            let has = stored.get(key).map(String::as_str).or(Options::default_of(key)).unwrap_or_default();
            if !comma_separated(has).join(",").eq_ignore_ascii_case(&comma_separated(value).join(",")) {
                let has = if has.is_empty() { format!("no `{key}`") } else { format!("{key}={has}") };
                return Err(Error::usage(format!(
                    "{} has {has}, and changing that is not implemented",
                    self.folder.id
                ))
                .help("leave the option out, or use another warehouse"));
            }
        }
        Ok(())
    }

    fn buckets(
        &self,
        shape: &TableSchema,
        settings: &Settings,
        asked: Option<String>,
        had: Option<String>,
        copied_bytes: Option<u64>,
    ) -> Result<String> {
        let options = Options::stored(settings).map_err(Error::usage)?;
        let crosses = |name: &String| !shape.key.is_empty() && !shape.key_names().contains(name);
        let partition = comma_separated(settings.get(PARTITION).map_or("", String::as_str));
        let by_size = |bytes: u64| match partition.iter().any(crosses) {
            true => "-1".into(),
            false => bytes.div_ceil(options.bucket_target_size).max(1).to_string(),
        };
        // A new number would have a replacement announce every row.
        let is_chosen = settings.contains_key(ADOPTED)
            || self.writing.as_ref().is_some_and(|it| it.has_changelog() || it.options.buckets < 0);
        Ok(match (asked, had, copied_bytes) {
            (_, Some(had), _) if settings.contains_key(RESCALED) => had,
            (Some(asked), Some(had), None) if asked.parse::<i32>() != had.parse() && self.committed.is_some() => {
                let id = &self.folder.id;
                return Err(Error::usage(format!("{id} has bucket={had}, which only a rescale changes"))
                    .help(format!("leave the option out, or run `inlet table rescale WAREHOUSE {id} {asked}`")));
            }
            (Some(asked), ..) => asked,
            (None, Some(_), Some(bytes)) if !is_chosen => by_size(bytes),
            (None, Some(had), _) if !partition.iter().any(crosses) => had,
            (None, _, bytes) => by_size(bytes.unwrap_or_else(|| self.flushed().files().map(|file| file.size).sum())),
        })
    }

    /// Java Paimon refuses options for columns that a table lacks, so these wait until a message brings theirs.
    pub fn leave_out_missing_columns(&mut self, settings: &mut Settings, shape: &TableSchema) {
        let mut missing = Vec::new();
        let mut present = |list: &str| {
            let (found, lacking): (Vec<_>, Vec<_>) =
                comma_separated(list).into_iter().partition(|name| shape.column(name).is_some());
            missing.extend(lacking);
            found
        };
        settings.retain(|key, value| {
            let lists_columns = key.ends_with("sequence-group") || key == "file-index.bloom-filter.columns";
            if lists_columns {
                *value = present(value).join(",");
            }
            let named = Options::column_in(key)
                .is_none_or(|names| shape.column(names).is_some() || present(names).join(",") == names);
            named && !(lists_columns && value.is_empty())
        });
        for name in missing {
            self.warn_once(format!("it has no column {name}, so the options for that have no effect yet"));
        }
    }
}

/// What a table keeps of its options without being asked again.
fn lasting(layout: &Layout, shape: &TableSchema) -> Settings {
    let (mut settings, adopted) = (layout.schema.options.clone(), is_adopted(&layout.schema));
    settings.retain(|key, _| adopted || Options::scope(key) != Some(Scope::Tuning));
    settings.extend(adopted.then(|| (ADOPTED.into(), "true".into())));
    settings.extend(
        (!layout.schema.partition_keys.is_empty()).then(|| (PARTITION.into(), layout.schema.partition_keys.join(","))),
    );
    settings.insert(BUCKET.into(), layout.options.buckets.to_string());
    // These two follow from whether there is a key.
    if layout.has_key() == shape.key.is_empty() {
        settings.retain(|key, _| key != BUCKET && key != VECTORS);
    }
    settings
}
