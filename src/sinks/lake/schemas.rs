//! Gives a table the schema that the source and the pipeline call for, and rewrites its files where that takes it.

use std::sync::Arc;

use super::lake_table::{LakeTable, Phase};
use super::options::{ADOPTED, is_adopted};
use super::ownership::check_nothing_is_lost;
use crate::changelog::{Alteration, Origin, SizeEstimate, TableSchema};
use crate::connector::PARTITION;
use crate::environment::Job;
use crate::error::{Error, Kind, Result};
use crate::events::InternalEvent;
use crate::settings::comma_separated;
use crate::table::compact::Conversion;
use crate::table::format::Schema;
use crate::table::upkeep::rescale;
use crate::table::write::Input;
use crate::table::{Layout, Options};

impl LakeTable {
    /// A copy replaces all rows, so it may change anything, the key and the number of buckets included.
    pub fn choose_schema_for_copy(&mut self, alteration: &Alteration, size: SizeEstimate) -> Result<()> {
        self.write_as(alteration, Some(size.bytes)).map(drop)
    }

    /// Matches columns by name, and keeps the key. The buffers must have been flushed.
    pub async fn evolve(&mut self, schema: Arc<TableSchema>) -> Result<()> {
        self.keep_foreign_columns(&schema)?;
        let before = self.writing.as_ref().map(|layout| layout.schema.shape());
        let alteration = Alteration {
            origins: Origin::by_name(&schema, |name| before.as_ref().is_some_and(|it| it.column(name).is_some())),
            schema,
        };
        if let Some((before, layout)) = before.zip(self.writing.clone()) {
            let wanted = self.with_asked_types(self.with_own_columns(&alteration)?, &layout.options)?.schema;
            let [old, new] = [&before, &*wanted].map(|schema| {
                let parts = schema.key.iter().map(|&index| &schema.columns[index]);
                Vec::from_iter(parts.map(|column| format!("{} {}", column.name, column.data_type))).join(", ")
            });
            if old != new && !(before.key_names() == wanted.key_names() && key_widens(&before, &wanted)) {
                return Err(Error::data(format!("the key of {} is ({old}), not ({new})", self.folder.id))
                    .help("keep the key as it was, or use another warehouse"));
            }
        }
        self.alter(alteration).await
    }

    /// Messages never take a column away, so one that they lack is another writer's.
    fn keep_foreign_columns(&mut self, source: &TableSchema) -> Result<()> {
        let Some(layout) =
            self.writing.as_ref().filter(|it| !self.lake.source_can_copy_again && !is_adopted(&it.schema))
        else {
            return Ok(());
        };
        if layout.schema.fields.iter().all(|field| source.column(&field.name).is_some()) {
            return Ok(());
        }
        let mut schema = layout.schema.repeated_after(&layout.schema, self.lake.env.now());
        schema.options.insert(ADOPTED.into(), "true".into());
        self.add_schema(schema)
    }

    /// The buffers must have been flushed.
    pub async fn alter(&mut self, alteration: Alteration) -> Result<()> {
        if self.phase != Phase::Copying {
            self.phase = Phase::Live;
        }
        self.source = Some(alteration.schema.clone());
        self.reshape(&alteration).await
    }

    /// Takes up options that have changed since the last run, and a number of buckets that another writer has left
    /// half changed. Nothing may be uncommitted.
    pub async fn apply_options(&mut self) -> Result<()> {
        if self.phase == Phase::Copying && self.lake.config.is_some() {
            return self.apply_options_of_copy();
        }
        let Some(layout) = self.committed.clone().filter(|_| self.phase == Phase::Live && self.lake.config.is_some())
        else {
            return Ok(());
        };
        let schema = Arc::new(self.writing.as_ref().unwrap_or(&layout).schema.shape());
        if self.version.needs_rescaling(&layout) {
            rescale(&layout, &mut self.version, layout.options.buckets, &self.lake.resources).await?;
        }
        self.reshape(&Alteration { origins: Origin::by_name(&schema, |_| true), schema }).await
    }

    fn apply_options_of_copy(&mut self) -> Result<()> {
        let Some(layout) = self.writing.clone() else { return Ok(()) };
        let mut schema = layout.schema.repeated_after(&layout.schema, self.lake.env.now());
        let asked = self.lake.options_of(&self.folder.id);
        schema.options.extend(asked.into_iter().filter(|(key, _)| Options::may_change_during_a_copy(key)));
        if schema.options == layout.schema.options { Ok(()) } else { self.add_schema(schema) }
    }

    async fn reshape(&mut self, alteration: &Alteration) -> Result<()> {
        self.mask_retracted_rows().await?;
        let from = self.rows_layout().ok();
        let origins = self.write_as(alteration, None)?;
        let Some(conversion) = from
            .zip(self.rows_layout().ok())
            .map(|(from, to)| Conversion { from, to, origins })
            .filter(Conversion::is_needed)
        else {
            return Ok(());
        };
        let id = self.folder.id.clone();
        self.rewrite(conversion).await.map_err(|error| match error.kind() {
            Kind::Internal => Error::diverged(&id, format!("the rows of {id} do not fit its new columns: {error}")),
            _ => error,
        })
    }

    pub async fn rewrite(&mut self, conversion: Conversion) -> Result<()> {
        if !self.flushed().is_empty() {
            InternalEvent::RewriteStarted { table: self.folder.id.to_string() }.emit();
        }
        let resources = self.lake.resources.clone();
        if self.phase == Phase::Copying {
            let converted =
                Job::spawn(conversion.run_staged(self.copied.files.clone(), self.logged.files.clone(), resources))
                    .await?;
            self.void_uncommitted_rows();
            [self.copied.files, self.logged.files] = converted;
        } else {
            let converted = Job::spawn(conversion.run(self.flushed(), Input::Stored, resources)).await?;
            self.void_uncommitted_rows();
            self.replaces = true;
            self.logged.files = converted;
        }
        self.number_above_stored_rows();
        Ok(())
    }

    /// Returns where each column of the new schema has its values from.
    fn write_as(&mut self, source: &Alteration, copied_bytes: Option<u64>) -> Result<Vec<Origin>> {
        let wanted = self.with_own_columns(source)?;
        let mut settings = self.settings(&wanted.schema, copied_bytes)?;
        self.leave_out_missing_columns(&mut settings, &wanted.schema);
        let wanted = self.with_asked_types(wanted, &Options::stored(&settings).map_err(Error::usage)?)?;
        let partition = comma_separated(&settings.remove(PARTITION).unwrap_or_default());
        let previous = self.writing.as_ref().map(|layout| layout.schema.as_ref());
        let schema = Schema::after(previous, &wanted.schema, &wanted.origins, partition, settings, self.lake.env.now());
        let schema = schema.map_err(|error| error.within(format!("cannot mirror {}", self.folder.id)))?;
        if let Some(given) = self.committed.as_ref().filter(|_| self.keeps_given_columns) {
            check_nothing_is_lost(&self.folder.id, &given.schema.shape(), &wanted.schema)?;
        }
        if previous.is_none_or(|previous| !previous.describes_same(&schema)) {
            self.add_schema(schema)?;
        }
        Ok(wanted.origins)
    }

    pub fn add_schema(&mut self, schema: Schema) -> Result<()> {
        self.writing = Some(Layout::after(self.writing.as_deref(), &self.folder, schema.clone())?);
        self.new_schemas.push(schema);
        Ok(())
    }
}

/// A rollback can take a key back to a narrower number than its source has.
fn key_widens(before: &TableSchema, wanted: &TableSchema) -> bool {
    before
        .key
        .iter()
        .zip(&wanted.key)
        .all(|(old, new)| before.columns[*old].data_type.widens_to(&wanted.columns[*new].data_type))
}
