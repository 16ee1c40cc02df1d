//! The contents of a `vN.metadata.json` file, and how the next version is derived from the previous one.

use rand::RngExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::manifest::{ManifestWriter, SnapshotIds};
use super::{MetadataFolder, schema};
use crate::environment::{Environment, Millis};
use crate::table::Layout;
use crate::table::format::{Field, Settings, SnapshotId};
use crate::table::views::state::Provenance;
use crate::table::views::{VIEW_PROPERTY, highest_field_id};

/// Each metadata version lists the snapshots of at most this many checkpoints. The files of older snapshots are kept
/// for as long as their Paimon snapshots are.
const MAX_CHECKPOINTS: usize = 100;
/// The limit for all snapshots, including the compactions and partial appends between the checkpoints.
const MAX_SNAPSHOTS: usize = 3 * MAX_CHECKPOINTS;
/// The name of the operation in the snapshot of a compaction.
pub const REPLACE_OPERATION: &str = "replace";
/// A summary key that marks a snapshot with the inserts of a checkpoint, but not yet its updates and deletes.
pub const PARTIAL_SUMMARY_KEY: &str = "inlet.partial";

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Metadata {
    format_version: u8,
    pub table_uuid: String,
    location: String,
    last_sequence_number: i64,
    last_updated_ms: Millis,
    last_column_id: i32,
    current_schema_id: i64,
    schemas: Vec<Value>,
    default_spec_id: i32,
    partition_specs: Vec<Value>,
    last_partition_id: i32,
    default_sort_order_id: i32,
    sort_orders: Vec<Value>,
    properties: Settings,
    current_snapshot_id: Option<i64>,
    refs: Value,
    snapshots: Vec<Snapshot>,
    snapshot_log: Vec<Value>,
    metadata_log: Vec<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_row_id: Option<i64>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Snapshot {
    snapshot_id: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    parent_snapshot_id: Option<i64>,
    sequence_number: i64,
    timestamp_ms: Millis,
    manifest_list: String,
    summary: Settings,
    schema_id: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    first_row_id: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    added_rows: Option<i64>,
}

impl Snapshot {
    fn provenance(&self) -> Option<Provenance> {
        Provenance::parse(|key| self.summary.get(key).map(String::as_str))
    }

    fn is_partial(&self) -> bool {
        self.summary.contains_key(PARTIAL_SUMMARY_KEY)
    }

    fn ends_a_checkpoint(&self) -> bool {
        !self.is_partial() && self.summary.get("operation").is_none_or(|operation| operation != REPLACE_OPERATION)
    }
}

impl Metadata {
    pub(super) fn new(env: &Environment) -> Self {
        Self { table_uuid: env.uuid().to_string(), ..Self::default() }
    }

    pub(super) fn is_ours(&self) -> bool {
        self.properties.contains_key(VIEW_PROPERTY)
    }

    fn current(&self) -> Option<&Snapshot> {
        self.snapshots.iter().find(|snapshot| Some(snapshot.snapshot_id) == self.current_snapshot_id)
    }

    pub fn provenance(&self) -> Option<Provenance> {
        self.current()?.provenance()
    }

    pub(super) fn current_id(&self) -> Option<i64> {
        self.current_snapshot_id
    }

    pub(super) fn current_manifest_list(&self) -> &str {
        self.current().map_or("", |snapshot| super::manifest::file_name(&snapshot.manifest_list))
    }

    pub(super) fn sequence(&self) -> i64 {
        self.last_sequence_number
    }

    pub(super) fn snapshot_count(&self) -> usize {
        self.snapshots.len()
    }

    pub(super) fn next_row_id(&self) -> i64 {
        self.next_row_id.unwrap_or(0)
    }

    pub(super) fn next_snapshot_ids(&self, env: &Environment) -> SnapshotIds {
        // The id is below 2^53, so that JSON readers that parse numbers as doubles read it exactly.
        SnapshotIds { snapshot: env.random().random_range(1..1 << 53), sequence: self.last_sequence_number + 1 }
    }

    /// Whether the current manifests can be reused under this layout. They cannot if the table has moved or a type has
    /// changed, because they hold absolute paths, and bounds and partition values in the old types.
    pub(super) fn can_reuse_manifests(&self, folder: &MetadataFolder, layout: &Layout) -> bool {
        let Some(before) =
            self.provenance().and_then(|provenance| layout.schemas().find(|schema| schema.id == provenance.schema))
        else {
            return false;
        };
        let is_retyped = |old: &Field| {
            layout.schema.fields.iter().any(|field| field.id == old.id && field.data_type != old.data_type)
        };
        self.location == folder.location
            && self.format_version == layout.options.views.iceberg_version
            && self.partition_specs == [schema::partition_spec(layout)]
            && !before.fields.iter().any(is_retyped)
    }

    /// The next version of the metadata, with the snapshot that `writer` has written. Without a `parent`, the history
    /// starts afresh.
    pub(super) fn with_new_snapshot(
        mut self,
        writer: &ManifestWriter,
        parent: Option<i64>,
        list: &str,
        summary: Settings,
        added_rows: i64,
    ) -> Self {
        let (layout, SnapshotIds { snapshot, sequence }) = (writer.state.layout, writer.snapshot_ids);
        let (now, schema_id) = (layout.folder.env.now().max(Millis(self.last_updated_ms.0 + 1)), layout.schema.id.0);
        if parent.is_none() {
            self.snapshots.clear();
        }
        self.snapshots.push(Snapshot {
            snapshot_id: snapshot,
            parent_snapshot_id: parent,
            sequence_number: sequence,
            timestamp_ms: now,
            manifest_list: writer.folder.url(list),
            summary,
            schema_id,
            first_row_id: writer.first_row_id,
            added_rows: writer.first_row_id.map(|_| added_rows),
        });
        self.drop_excess_snapshots();
        self.schemas.retain(|schema| schema["schema-id"] != schema_id);
        self.schemas.push(schema::schema(layout));
        // `gc.enabled=false` makes Iceberg's own procedures refuse to delete files, which the Paimon table also uses.
        let properties = [(VIEW_PROPERTY, "true"), ("gc.enabled", "false")];
        let mut next = Self {
            format_version: layout.options.views.iceberg_version,
            location: writer.folder.location.clone(),
            last_sequence_number: sequence,
            last_updated_ms: now,
            last_column_id: self.last_column_id.max(highest_field_id(layout)),
            current_schema_id: schema_id,
            default_spec_id: 0,
            partition_specs: vec![schema::partition_spec(layout)],
            last_partition_id: schema::FIRST_PARTITION_ID + layout.partitioning.columns.len() as i32 - 1,
            default_sort_order_id: 0,
            sort_orders: vec![json!({"order-id": 0, "fields": []})],
            properties: properties.map(|(key, value)| (key.into(), value.into())).into(),
            current_snapshot_id: Some(snapshot),
            refs: json!({"main": {"snapshot-id": snapshot, "type": "branch"}}),
            metadata_log: Vec::new(),
            next_row_id: writer.first_row_id.map(|first| first + added_rows),
            ..self
        };
        next.sync_log_and_schemas();
        next
    }

    fn drop_excess_snapshots(&mut self) {
        let mut ends = self.snapshots.iter().enumerate().rev().filter(|(_, snapshot)| snapshot.ends_a_checkpoint());
        let first_kept = ends.nth(MAX_CHECKPOINTS).map_or(0, |(index, _)| index + 1);
        self.snapshots.drain(..first_kept.max(self.snapshots.len().saturating_sub(MAX_SNAPSHOTS)));
    }

    /// Drops the snapshots that were made from Paimon snapshots before `earliest`, except for the current one. Returns
    /// whether it has dropped any.
    pub(super) fn drop_snapshots_before(&mut self, earliest: SnapshotId) -> bool {
        let (count, current) = (self.snapshots.len(), self.current_snapshot_id);
        let is_retained =
            |snapshot: &Snapshot| snapshot.provenance().is_some_and(|provenance| provenance.snapshot >= earliest);
        self.snapshots.retain(|snapshot| Some(snapshot.snapshot_id) == current || is_retained(snapshot));
        self.sync_log_and_schemas();
        self.snapshots.len() < count
    }

    /// Brings the snapshot log and the list of schemas in line with the snapshots.
    fn sync_log_and_schemas(&mut self) {
        let logged =
            |snapshot: &Snapshot| json!({"timestamp-ms": snapshot.timestamp_ms, "snapshot-id": snapshot.snapshot_id});
        // Time travel uses this log, and must never select a state in the middle of a checkpoint.
        self.snapshot_log = self.snapshots.iter().filter(|snapshot| !snapshot.is_partial()).map(logged).collect();
        let is_used = |id: &Value| {
            *id == self.current_schema_id || self.snapshots.iter().any(|snapshot| *id == snapshot.schema_id)
        };
        self.schemas.retain(|schema| is_used(&schema["schema-id"]));
    }
}
