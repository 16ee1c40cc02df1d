//! Gives a table the schema and the options that the source and the pipeline call for.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Lake;
use super::lake_table::{LakeTable, Phase};
use crate::changelog::{Alteration, Origin, SizeEstimate, TableSchema};
use crate::error::{Error, Kind, Result};
use crate::host::Job;
use crate::table::compact::{Conversion, Sizes};
use crate::table::format::Schema;
use crate::table::{Layout, Options};

const OWNER_OPTION: &str = "inlet.pipeline";
const BYTES_PER_BUCKET: u64 = 1 << 30;

fn buckets_for(bytes: u64) -> u64 {
    bytes.div_ceil(BYTES_PER_BUCKET).max(1)
}

impl Lake {
    pub(super) fn check_ownership(&self, layout: &Layout) -> Result<()> {
        let (table, folder) = (&layout.folder.id, &layout.folder);
        match layout.schema.options.get(OWNER_OPTION) {
            Some(owner) if *owner == self.pipeline => Ok(()),
            Some(owner) => Err(Error::setup(format!("the table {table} belongs to the pipeline `{owner}`"))
                .help(format!("carry that pipeline on with --name '{owner}', or use another warehouse"))),
            None => Err(Error::setup(format!("the table {table} exists, and inlet did not create it"))
                .help(format!("move {folder} away, leave the table out with --exclude, or use another warehouse"))),
        }
    }
}

impl LakeTable {
    /// A copy replaces all rows, so it may change anything, the key and the number of buckets included.
    pub fn choose_schema_for_copy(&mut self, alteration: &Alteration, size: SizeEstimate) -> Result<()> {
        self.check_for_lost_columns(&alteration.schema)?;
        self.write_as(alteration, self.options(&alteration.schema, buckets_for(size.bytes)))
    }

    /// Matches columns by name, and keeps the key. The buffers must have been flushed.
    pub async fn evolve(&mut self, schema: Arc<TableSchema>) -> Result<()> {
        let Some(before) = self.writing.as_ref().map(|layout| layout.schema.shape()) else {
            return self.alter(Alteration { origins: Origin::by_name(&schema, |_| false), schema }).await;
        };
        let [old, new] = [&before, &*schema].map(|schema| {
            let parts = schema.key.iter().map(|&index| &schema.columns[index]);
            Vec::from_iter(parts.map(|column| format!("{} {}", column.name, column.data_type))).join(", ")
        });
        if old != new {
            return Err(Error::data(format!("the key of {} is ({old}), not ({new})", self.folder.id))
                .help("keep the key as it was, or use another warehouse"));
        }
        let origins = Origin::by_name(&schema, |name| before.columns.iter().any(|column| column.name == name));
        self.alter(Alteration { schema, origins }).await
    }

    /// The buffers must have been flushed.
    pub async fn alter(&mut self, alteration: Alteration) -> Result<()> {
        if self.phase != Phase::Copying {
            self.phase = Phase::Live;
        }
        self.check_for_lost_columns(&alteration.schema)?;
        let Some(from) = self.writing.clone() else {
            return self.write_as(&alteration, self.options(&alteration.schema, 1));
        };
        self.mask_retracted_rows().await?;
        let options = match from.has_key() {
            true => self.options_keeping_buckets(&alteration.schema, &from)?,
            false => self.options(&alteration.schema, buckets_for(self.flushed().files().map(|file| file.size).sum())),
        };
        self.write_as(&alteration, options)?;
        let conversion = Conversion { from, to: self.layout()?, origins: alteration.origins };
        if !conversion.is_needed() {
            return Ok(());
        }
        let id = self.folder.id.clone();
        self.rewrite(conversion).await.map_err(|error| match error.kind() {
            Kind::Internal => Error::diverged(&id, format!("the rows of {id} do not fit its new columns: {error}")),
            _ => error,
        })
    }

    async fn rewrite(&mut self, conversion: Conversion) -> Result<()> {
        if !self.flushed().is_empty() {
            tracing::info!("rewriting the files of {}", self.folder.id);
        }
        let sizes = Sizes { buffer_bytes: self.lake.buffer_bytes() / 3, row_group_bytes: self.lake.row_group_bytes() };
        if self.phase == Phase::Copying {
            let converting = conversion.run_staged(self.copied.files.clone(), self.logged.files.clone(), sizes);
            let converted = Job::spawn(converting).await?;
            self.void_uncommitted_rows();
            [self.copied.files, self.logged.files] = converted;
            self.number_above_stored_rows();
        } else {
            let converted = Job::spawn(conversion.run(self.flushed(), sizes)).await?;
            self.truncate();
            self.logged.files = converted;
        }
        Ok(())
    }

    /// Takes up options that have changed since the last run.
    pub fn apply_options(&mut self) -> Result<()> {
        let Some(layout) = self.writing.clone().filter(|_| self.phase == Phase::Live) else { return Ok(()) };
        let schema = Arc::new(layout.schema.shape());
        let options = self.options_keeping_buckets(&schema, &layout)?;
        self.write_as(&Alteration { origins: Origin::by_name(&schema, |_| true), schema }, options)
    }

    fn check_for_lost_columns(&self, wanted: &TableSchema) -> Result<()> {
        let mut stored = self.committed.iter().flat_map(|layout| &layout.schema.fields);
        match stored.find(|field| wanted.columns.iter().all(|column| column.name != field.name)) {
            Some(lost) if !self.lake.may_drop_columns => Err(Error::setup(format!(
                "{} no longer has the column {}, and keeping it (schema.change.behavior: lenient) is not implemented",
                self.folder.id, lost.name
            ))
            .help("set `schema.change.behavior: evolve` in the pipeline block, to follow the source")),
            _ => Ok(()),
        }
    }

    fn options(&self, schema: &TableSchema, default_buckets: u64) -> BTreeMap<String, String> {
        let mut options = self.lake.config.options_of(&self.folder.id);
        options.entry("bucket".into()).or_insert(default_buckets.to_string());
        options.entry("file.format".into()).or_insert("parquet".into());
        options.insert(OWNER_OPTION.into(), self.lake.pipeline.clone());
        Options::reconcile(&mut options);
        if schema.key.is_empty() {
            options.extend(Options::WITHOUT_KEY.map(|(key, value)| (key.into(), value.into())));
        }
        options
    }

    fn options_keeping_buckets(&self, schema: &TableSchema, layout: &Layout) -> Result<BTreeMap<String, String>> {
        let buckets = layout.options.buckets;
        let options = self.options(schema, buckets as u64);
        if !schema.key.is_empty() && options.get("bucket").and_then(|count| count.parse().ok()) != Some(buckets) {
            return Err(Error::usage(format!(
                "{} has bucket={buckets}, and changing that is not implemented",
                self.folder.id
            ))
            .help("leave the option out, or use another warehouse"));
        }
        Ok(options)
    }

    fn write_as(&mut self, wanted: &Alteration, options: BTreeMap<String, String>) -> Result<()> {
        let previous = self.writing.as_ref().map(|layout| layout.schema.as_ref());
        let schema = Schema::after(previous, &wanted.schema, &wanted.origins, options, self.lake.host.now());
        let schema = schema.map_err(|error| error.within(format!("cannot mirror {}", self.folder.id)))?;
        if previous.is_none_or(|previous| !previous.describes_same(&schema)) {
            self.add_schema(schema)?;
        }
        Ok(())
    }

    pub fn add_schema(&mut self, schema: Schema) -> Result<()> {
        self.writing = Some(Layout::after(self.writing.as_deref(), &self.folder, schema.clone())?);
        self.new_schemas.push(schema);
        Ok(())
    }
}
