//! A table's `schema` folder, with one numbered file for each schema that the table has had.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::format::{DataFile, Schema, SchemaId};
use crate::changelog::TableId;
use crate::error::{Error, Result};
use crate::storage::{Folder, concurrently};

const PREFIX: &str = "schema-";

#[derive(Clone)]
pub struct SchemaStore {
    table: TableId,
    folder: Folder,
}

impl SchemaStore {
    pub(super) const FOLDER: &str = "schema";

    pub(super) fn new(table: &TableId, root: &Folder) -> Self {
        Self { table: table.clone(), folder: root.child(Self::FOLDER) }
    }

    pub async fn latest_id(&self) -> Result<Option<SchemaId>> {
        Ok(self.folder.file_numbers(PREFIX).await?.pop().map(SchemaId))
    }

    pub async fn get(&self, id: SchemaId) -> Result<Schema> {
        self.read(id).await
    }

    /// Like `get`, but leaves the columns as JSON, so it also reads a schema with types that inlet does not know.
    pub async fn get_with_raw_fields(&self, id: SchemaId) -> Result<Schema<Value>> {
        self.read(id).await
    }

    async fn read<F: DeserializeOwned>(&self, id: SchemaId) -> Result<Schema<F>> {
        let name = format!("{PREFIX}{id}");
        let schema = self.folder.read_json::<Schema<F>>(&name).await?;
        schema.map(Schema::with_legacy_defaults).ok_or_else(|| self.folder.missing_file_error(&name))
    }

    /// All schemas that came before `id`.
    pub(super) async fn history_before(&self, id: SchemaId) -> Result<SchemaHistory> {
        let earlier = concurrently((0..id.0).map(|id| self.get(SchemaId(id))).collect()).await?;
        Ok(SchemaHistory(earlier.into_iter().map(|schema| (schema.id, Arc::new(schema))).collect()))
    }

    /// Stores a new schema. Fails if a different schema has this id, but succeeds if the same schema is already stored.
    pub async fn create(&self, schema: &Schema) -> Result<()> {
        let name = format!("{PREFIX}{}", schema.id);
        match self.folder.create_json(&name, schema).await? {
            true => Ok(()),
            false => Err(Error::setup(format!("another writer has changed the schema of {}", self.table))
                .help(format!("one pipeline owns a table: remove the other writer's {}/{name}", self.folder))),
        }
    }

    /// Deletes the newest schema first, so that an interruption leaves no gap.
    pub(super) async fn clear(&self) -> Result<()> {
        for id in self.folder.file_numbers(PREFIX).await?.into_iter().rev() {
            self.folder.delete(&format!("{PREFIX}{id}")).await?;
        }
        Ok(())
    }
}

/// The schemas under which a table's data files may have been written.
#[derive(Clone, Default)]
pub struct SchemaHistory(BTreeMap<SchemaId, Arc<Schema>>);

impl SchemaHistory {
    pub(super) fn insert(&mut self, schema: Arc<Schema>) {
        self.0.insert(schema.id, schema);
    }

    pub(super) fn get(&self, id: SchemaId) -> Option<&Schema> {
        self.0.get(&id).map(Arc::as_ref)
    }

    /// Oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = &Arc<Schema>> {
        self.0.values()
    }

    /// Whether the file has a column, or a nested field, that the newest schema lacks.
    pub(super) fn has_dropped_values(&self, file: &DataFile) -> bool {
        let ids = |schema: &Schema| HashSet::<_>::from_iter(schema.field_ids());
        let Some(newest) = self.0.values().next_back().filter(|newest| newest.id != file.schema_id) else {
            return false;
        };
        self.get(file.schema_id).is_some_and(|stored| !ids(stored).is_subset(&ids(newest)))
    }
}
