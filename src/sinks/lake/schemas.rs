//! Tracks a table's current schema, and derives the next schema from the source's columns and the table options.

use std::collections::HashSet;
use std::sync::Arc;

use super::LakeContext;
use super::columns::ColumnMapper;
use super::options::{ADOPTED_OPTION, OptionResolver, TableFacts, is_adopted, remove_missing_column_options};
use super::ownership::check_nothing_is_lost;
use super::stored::StoredTable;
use crate::changelog::{Alteration, ChangeBatch, ColumnOrigin, TableSchema};
use crate::connector::PARTITION_OPTION;
use crate::error::{Error, Result};
use crate::settings::comma_separated;
use crate::table::format::Schema;
use crate::table::{Layout, Options, TableFolder};

pub struct Schemas {
    lake: Arc<LakeContext>,
    folder: TableFolder,
    /// The layout of the schema that new rows have. It is `None` until the table has a schema.
    pub current: Option<Arc<Layout>>,
    /// The schemas that no commit has taken yet, oldest first.
    pub uncommitted: Vec<Schema>,
    /// The columns of the source's batches, if the source has sent them in this run.
    pub source: Option<Arc<TableSchema>>,
    /// The columns and the key of an empty table that someone else has created. The first commit must keep them.
    pub precreated: Option<TableSchema>,
    /// The columns that options refer to but the table lacks, and for which a warning has already been logged.
    reported_missing: HashSet<String>,
}

impl Schemas {
    pub fn new(lake: &Arc<LakeContext>, stored: &StoredTable) -> Self {
        Self {
            lake: lake.clone(),
            folder: stored.folder.clone(),
            current: stored.layout.clone(),
            uncommitted: Vec::new(),
            source: None,
            precreated: None,
            reported_missing: HashSet::new(),
        }
    }

    /// The current layout of a table that must have one by now.
    pub fn layout(&self) -> Result<Arc<Layout>> {
        self.current.clone().ok_or_else(|| Error::internal(format!("{} got rows before its schema", self.folder.id)))
    }

    fn column_mapper(&self) -> ColumnMapper<'_> {
        let source_can_copy_again = self.lake.source_can_copy_again;
        ColumnMapper { id: &self.folder.id, layout: self.current.as_deref(), source_can_copy_again }
    }

    /// Converts a batch from the source to the columns and types of the current schema.
    pub fn conform(&self, batch: ChangeBatch) -> Result<ChangeBatch> {
        self.column_mapper().conform(batch, self.source.as_deref())
    }

    /// Makes `schema` the current one.
    pub fn push(&mut self, schema: Schema) -> Result<()> {
        self.current = Some(Layout::for_new_schema(self.current.as_deref(), &self.folder, schema.clone())?);
        self.uncommitted.push(schema);
        Ok(())
    }

    /// Forgets the uncommitted schemas, and goes back to `layout`.
    pub fn revert_to(&mut self, layout: Option<Arc<Layout>>) {
        self.uncommitted.clear();
        self.current = layout;
    }

    /// Returns the alteration to the source's schema, with columns matched by name. Fails if it would change the key.
    pub fn match_by_name(&mut self, schema: Arc<TableSchema>) -> Result<Alteration> {
        self.adopt_if_extended(&schema)?;
        let before = self.current.as_ref().map(|layout| layout.schema.table_schema());
        let existed = |name: &str| before.as_ref().is_some_and(|before| before.column(name).is_some());
        let alteration = Alteration { origins: ColumnOrigin::by_name(&schema, existed), schema };
        if let Some((before, layout)) = before.zip(self.current.as_ref()) {
            let columns = self.column_mapper();
            let wanted = columns.with_required_types(columns.with_table_columns(&alteration)?, &layout.options)?.schema;
            let [old, new] = [&before, &*wanted].map(|schema| {
                let parts = schema.key.iter().map(|&index| &schema.columns[index]);
                Vec::from_iter(parts.map(|column| format!("{} {}", column.name, column.data_type))).join(", ")
            });
            if old != new && !(before.key_names() == wanted.key_names() && key_widens(&before, &wanted)) {
                return Err(Error::data(format!("the key of {} is ({old}), not ({new})", self.folder.id))
                    .help("keep the key as it was, or use another warehouse"));
            }
        }
        Ok(alteration)
    }

    /// Marks the table as adopted if another writer has added a column, so that the column is kept. A message source
    /// never removes a column, so a column that the source lacks must come from another writer.
    fn adopt_if_extended(&mut self, source: &TableSchema) -> Result<()> {
        let Some(Layout { schema, .. }) = self.current.as_deref() else { return Ok(()) };
        let is_extended = schema.fields.iter().any(|field| source.column(&field.name).is_none());
        if self.lake.source_can_copy_again || is_adopted(schema) || !is_extended {
            return Ok(());
        }
        let mut adopted = schema.copy_as_next(schema, self.lake.env.now());
        adopted.options.insert(ADOPTED_OPTION.into(), "true".into());
        self.push(adopted)
    }

    /// Applies those of the pipeline's options that the files of a running copy do not depend on.
    pub fn apply_options_during_copy(&mut self) -> Result<()> {
        let Some(layout) = self.current.clone() else { return Ok(()) };
        let mut schema = layout.schema.copy_as_next(&layout.schema, self.lake.env.now());
        let asked = self.lake.options_of(&self.folder.id);
        schema.options.extend(asked.into_iter().filter(|(key, _)| Options::may_change_during_a_copy(key)));
        if schema.options == layout.schema.options { Ok(()) } else { self.push(schema) }
    }

    /// Switches to the schema that the source's columns and the pipeline's options require, if it differs from the
    /// current one. Returns the origin of the values of each column in that schema.
    pub fn evolve(&mut self, source: &Alteration, facts: TableFacts) -> Result<Vec<ColumnOrigin>> {
        let id = &self.folder.id;
        let wanted = self.column_mapper().with_table_columns(source)?;
        let resolver = OptionResolver { lake: &self.lake, id, layout: self.current.as_deref(), facts };
        let mut settings = resolver.resolve(&wanted.schema)?;
        for name in remove_missing_column_options(&mut settings, &wanted.schema) {
            if self.reported_missing.insert(name.clone()) {
                tracing::warn!("{id}: it has no column {name}, so the options for that have no effect yet");
            }
        }
        // An option can require a type for a column, as `inlet.type.<column>` does.
        let wanted = self
            .column_mapper()
            .with_required_types(wanted, &Options::from_stored(&settings).map_err(Error::usage)?)?;
        let partition = comma_separated(&settings.remove(PARTITION_OPTION).unwrap_or_default());
        let previous = self.current.as_ref().map(|layout| layout.schema.as_ref());
        let schema =
            Schema::evolve(previous, &wanted.schema, &wanted.origins, partition, settings, self.lake.env.now());
        let schema = schema.map_err(|error| error.with_context(format!("cannot mirror {id}")))?;
        if let Some(precreated) = &self.precreated {
            check_nothing_is_lost(id, precreated, &wanted.schema)?;
        }
        if previous.is_none_or(|previous| !previous.has_same_definition(&schema)) {
            self.push(schema)?;
        }
        Ok(wanted.origins)
    }
}

/// Whether each key column keeps its type or gets a wider one. A key widens after a rollback has restored a narrower
/// numeric type than the source has now.
fn key_widens(before: &TableSchema, wanted: &TableSchema) -> bool {
    let mut pairs = before.key.iter().zip(&wanted.key);
    pairs.all(|(old, new)| before.columns[*old].data_type.widens_to(&wanted.columns[*new].data_type))
}
