//! Gives a table the schema and the options that the source and the pipeline call for.

use std::collections::BTreeMap;

use super::Lake;
use super::lake_table::{LakeTable, Phase};
use crate::changelog::{Column, SizeEstimate, TableSchema};
use crate::error::{Error, Result};
use crate::host::Job;
use crate::table::format::Schema;
use crate::table::{Layout, compact};

const OWNER_OPTION: &str = "inlet.pipeline";
const BYTES_PER_BUCKET: u64 = 1 << 30;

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
    pub fn choose_schema_for_copy(&mut self, wanted: &TableSchema, size: SizeEstimate) -> Result<()> {
        let mut stored = self.committed.iter().flat_map(|layout| &layout.schema.fields);
        if !self.lake.may_drop_columns
            && let Some(lost) = stored.find(|field| wanted.columns.iter().all(|column| column.name != field.name))
        {
            return Err(Error::setup(format!(
                "{} no longer has the column {}, and keeping it (schema.change.behavior: lenient) is not implemented",
                self.folder.id, lost.name
            ))
            .help("set `schema.change.behavior: evolve` in the pipeline block, to follow the source"));
        }
        self.write_as(wanted, self.options(size.bytes.div_ceil(BYTES_PER_BUCKET).max(1)))
    }

    /// The buffers must have been flushed.
    pub async fn evolve(&mut self, wanted: &TableSchema) -> Result<()> {
        self.phase = Phase::Live;
        let Some(before) = self.writing.clone() else { return self.write_as(wanted, self.options(1)) };
        self.write_as(wanted, self.options_keeping_buckets(&before)?)?;
        let after = self.layout()?;
        if (&after.schema.primary_keys, &after.key_types) != (&before.schema.primary_keys, &before.key_types) {
            let key = |layout: &Layout| {
                let parts = layout.schema.primary_keys.iter().zip(&layout.key_types);
                Vec::from_iter(parts.map(|(name, data_type)| format!("{name} {data_type}"))).join(", ")
            };
            return Err(Error::data(format!(
                "the key of {} is ({}), not ({})",
                self.folder.id,
                key(&before),
                key(&after)
            ))
            .help("keep the key as it was, or use another warehouse"));
        }
        let retyped =
            |old: &crate::table::format::Field| after.schema.field(&old.name).is_some_and(|new| new.id != old.id);
        if before.schema.fields.iter().any(retyped) {
            let converted =
                Job::spawn(compact::convert(before, after, self.flushed(), self.lake.row_group_bytes())).await?;
            self.truncate();
            self.logged.files = converted;
        }
        Ok(())
    }

    /// Takes up options that have changed since the last run.
    pub fn apply_options(&mut self) -> Result<()> {
        let Some(layout) = self.writing.clone().filter(|_| self.phase == Phase::Live) else { return Ok(()) };
        let columns =
            layout.schema.fields.iter().map(|it| Column { name: it.name.clone(), data_type: it.data_type.clone() });
        let same = TableSchema { columns: columns.collect(), key: layout.key.clone() };
        self.write_as(&same, self.options_keeping_buckets(&layout)?)
    }

    fn options(&self, default_buckets: u64) -> BTreeMap<String, String> {
        let mut options = self.lake.config.options_of(&self.folder.id);
        options.entry("bucket".into()).or_insert(default_buckets.to_string());
        options.entry("file.format".into()).or_insert("parquet".into());
        options.insert(OWNER_OPTION.into(), self.lake.pipeline.clone());
        options
    }

    fn options_keeping_buckets(&self, layout: &Layout) -> Result<BTreeMap<String, String>> {
        let buckets = layout.options.buckets;
        let options = self.options(buckets as u64);
        if options.get("bucket").and_then(|count| count.parse().ok()) != Some(buckets) {
            return Err(Error::usage(format!(
                "{} has bucket={buckets}, and changing that is not implemented",
                self.folder.id
            ))
            .help("leave the option out, or use another warehouse"));
        }
        Ok(options)
    }

    fn write_as(&mut self, wanted: &TableSchema, options: BTreeMap<String, String>) -> Result<()> {
        let previous = self.writing.as_ref().map(|layout| layout.schema.as_ref());
        let schema = Schema::after(previous, wanted, options, self.lake.host.now());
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
