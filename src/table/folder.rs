//! Where a table's files live, and the reading and writing of its metadata files.

use std::fmt::{self, Display};

use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::format::{
    AvroRecord, Bucket, DataFile, Entry, ManifestFile, Schema, SchemaId, Snapshot, SnapshotId, Vector,
};
use crate::changelog::TableId;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::storage::{Folder, concurrently, escape_name, unescape_name};

#[derive(Clone)]
pub struct TableFolder {
    pub id: TableId,
    pub host: Host,
    pub(super) root: Folder,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Consumer {
    next_snapshot: SnapshotId,
}

/// The folders in a warehouse that are named like tables. One without a schema is not a table yet.
pub async fn list_tables(warehouse: &Folder) -> Result<Vec<TableId>> {
    let mut tables = Vec::new();
    for folder in warehouse.folder_names().await? {
        if let Some(database) = folder.strip_suffix(".db") {
            let names = warehouse.child(&folder).folder_names().await?;
            tables.extend(names.iter().map(|name| TableId::new(unescape_name(database), unescape_name(name))));
        }
    }
    tables.sort();
    Ok(tables)
}

impl TableFolder {
    pub fn new(warehouse: &Folder, id: &TableId, host: &Host) -> Self {
        let root = warehouse.child(&format!("{}.db", escape_name(&id.database))).child(&escape_name(&id.table));
        Self { id: id.clone(), host: host.clone(), root }
    }

    pub(super) fn bucket(&self, bucket: Bucket) -> Folder {
        self.root.child(&format!("bucket-{bucket}"))
    }

    pub(super) fn snapshots(&self) -> Folder {
        self.root.child("snapshot")
    }

    pub async fn latest_schema_id(&self) -> Result<Option<SchemaId>> {
        Ok(self.root.child("schema").numbered("schema-").await?.pop().map(SchemaId))
    }

    pub async fn schema(&self, id: SchemaId) -> Result<Schema> {
        let (folder, name) = (self.root.child("schema"), format!("schema-{id}"));
        folder.read_json(&name).await?.ok_or_else(|| folder.missing(&name))
    }

    /// Writing the same schema again is no fault.
    pub async fn create_schema(&self, schema: &Schema) -> Result<()> {
        match self.root.child("schema").create_json(&format!("schema-{}", schema.id), schema).await? {
            true => Ok(()),
            false => Err(Error::setup(format!("another writer has changed the schema of {}", self.id)).help(format!(
                "one pipeline owns a table: remove the other writer's {self}/schema/schema-{}",
                schema.id
            ))),
        }
    }

    pub async fn snapshot(&self, id: SnapshotId) -> Result<Option<Snapshot>> {
        self.snapshots().read_json(&format!("snapshot-{id}")).await
    }

    pub async fn latest_snapshot(&self) -> Result<Option<Snapshot>> {
        // The hint may be missing, behind, or so far behind that its snapshot has expired.
        let hint = self.snapshots().read("LATEST").await?;
        let hint = hint.and_then(|bytes| str::from_utf8(&bytes).ok()?.trim().parse().ok());
        let mut latest = match hint {
            Some(id) => self.snapshot(SnapshotId(id)).await?,
            None => None,
        };
        if latest.is_none()
            && let Some(id) = self.snapshots().numbered("snapshot-").await?.pop()
        {
            latest = self.snapshot(SnapshotId(id)).await?;
        }
        while let Some(known) = &latest
            && let Some(next) = self.snapshot(SnapshotId(known.id.0 + 1)).await?
        {
            latest = Some(next);
        }
        Ok(latest)
    }

    pub(super) async fn read_avro<T: AvroRecord>(&self, name: &str) -> Result<Vec<T>> {
        let folder = self.root.child("manifest");
        let bytes = folder.read(name).await?.ok_or_else(|| folder.missing(name))?;
        T::decode(&bytes).map_err(|cause| folder.damaged(name, cause))
    }

    /// Returns the new file's name and size.
    pub(super) async fn write_avro<T: AvroRecord>(&self, prefix: &str, records: &[T]) -> Result<(String, usize)> {
        let name = format!("{prefix}-{}-0", self.host.uuid());
        let bytes = T::encode(records).map_err(Error::internal)?;
        let size = bytes.len();
        self.root.child("manifest").write(&name, bytes).await?;
        Ok((name, size))
    }

    /// `None` if there are no entries.
    pub async fn write_manifest(&self, entries: &[Entry], schema_id: SchemaId) -> Result<Option<ManifestFile>> {
        if entries.is_empty() {
            return Ok(None);
        }
        let (name, size) = self.write_avro("manifest", entries).await?;
        let added = entries.iter().filter(|entry| matches!(entry, Entry::Add(_))).count() as i64;
        Ok(Some(ManifestFile { name, size: size as i64, added, deleted: entries.len() as i64 - added, schema_id }))
    }

    pub async fn entries(&self, manifests: &[ManifestFile]) -> Result<Vec<Entry>> {
        let reads = manifests.iter().map(|manifest| self.read_avro(&manifest.name)).collect();
        Ok(concurrently(reads).await?.into_iter().flatten().collect())
    }

    pub async fn delete_manifest(&self, name: &str) -> Result<()> {
        self.root.child("manifest").delete(name).await
    }

    pub async fn delete_data(&self, file: &DataFile) -> Result<()> {
        self.bucket(file.bucket).delete(&file.name).await
    }

    pub(super) async fn write_vector(&self, rows: &RoaringBitmap) -> Result<Vector> {
        let (vector, bytes) = Vector::encode(format!("index-{}-0", self.host.uuid()), rows).map_err(Error::internal)?;
        self.root.child("index").write(&vector.file, bytes).await?;
        Ok(vector)
    }

    pub(super) async fn read_vector(&self, vector: &Vector) -> Result<RoaringBitmap> {
        let folder = self.root.child("index");
        let bytes = folder.read_ranges(&vector.file, &[vector.range()]).await?.pop().unwrap_or_default();
        Vector::decode(&bytes).ok_or_else(|| folder.damaged(&vector.file, "it holds no deletion vector of 32 bits"))
    }

    pub async fn delete_index(&self, name: &str) -> Result<()> {
        self.root.child("index").delete(name).await
    }

    /// Keeps every engine's expiry away from `snapshot` and those after it.
    pub async fn hold(&self, consumer: &str, snapshot: SnapshotId) -> Result<()> {
        let json = serde_json::to_vec(&Consumer { next_snapshot: snapshot }).map_err(Error::internal)?;
        self.root.child("consumer").write(&format!("consumer-{}", escape_name(consumer)), json).await
    }

    pub(super) async fn oldest_held(&self) -> Result<Option<SnapshotId>> {
        let folder = self.root.child("consumer");
        let mut held = Vec::new();
        for name in folder.file_names().await?.iter().filter(|name| name.starts_with("consumer-")) {
            held.extend(folder.read_json::<Consumer>(name).await?.map(|consumer| consumer.next_snapshot));
        }
        Ok(held.into_iter().min())
    }

    /// Deletes the table. Its schemas go first, so that an interrupted removal leaves no table with holes.
    pub async fn remove(&self) -> Result<()> {
        self.root.child("schema").clear().await?;
        self.root.clear().await
    }
}

impl Display for TableFolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.fmt(f)
    }
}
