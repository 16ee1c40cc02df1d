//! The contents of a `vN.metadata.json` file, and how the next version is derived from the previous one.

use std::collections::{BTreeMap, BTreeSet};

use rand::RngExt;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::manifest::{ManifestWriter, SnapshotIds};
use super::{MetadataFolder, schema};
use crate::environment::{Environment, Millis};
use crate::table::Layout;
use crate::table::format::{self, Field, Settings, SnapshotId};
use crate::table::views::VIEW_PROPERTY;
use crate::table::views::state::Provenance;

/// Each metadata version lists the snapshots of at most this many checkpoints. The files of older snapshots are kept
/// for as long as their Paimon snapshots are.
const MAX_CHECKPOINTS: usize = 100;
/// The limit for all snapshots, including the compactions and partial appends between the checkpoints.
const MAX_SNAPSHOTS: usize = 3 * MAX_CHECKPOINTS;
/// The name of the operation in the snapshot of a compaction.
pub const REPLACE_OPERATION: &str = "replace";
/// A summary key that marks a snapshot with the inserts of a checkpoint, but not yet its updates and deletes.
pub const PARTIAL_SUMMARY_KEY: &str = "inlet.partial";
/// A summary key that marks the snapshot of a [tag](super::tags).
const TAG_SUMMARY_KEY: &str = "inlet.tag";
/// A table property that lists the tagged Paimon snapshots that the view cannot show, by the names of their manifest
/// lists. It saves reading them again.
const OMITTED_TAGS_PROPERTY: &str = "inlet.omitted-tags";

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
    /// The snapshots of tags, followed by the table's history.
    snapshots: Vec<Snapshot>,
    snapshot_log: Vec<Value>,
    metadata_log: Vec<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_row_id: Option<i64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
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

/// The Iceberg snapshot of a tagged Paimon snapshot, with what the metadata needs for it.
pub struct TagSnapshot {
    snapshot: Snapshot,
    schema: Value,
    last_column_id: i32,
}

impl TagSnapshot {
    pub(super) fn new(writer: &ManifestWriter, list: &str, mut summary: Settings, rows: i64, time: Millis) -> Self {
        let marks = [("operation", "overwrite"), (TAG_SUMMARY_KEY, "true")];
        summary.extend(marks.map(|(key, value)| (key.into(), value.into())));
        summary.extend(writer.state.provenance.properties());
        Self {
            snapshot: Snapshot::new(writer, list, summary, rows, time),
            schema: schema::schema(writer.state.layout),
            last_column_id: schema::last_column_id(writer.state.layout),
        }
    }
}

impl Snapshot {
    /// The snapshot that `writer` has written, without a parent.
    fn new(writer: &ManifestWriter, list: &str, summary: Settings, added_rows: i64, time: Millis) -> Self {
        Self {
            snapshot_id: writer.snapshot_ids.snapshot,
            parent_snapshot_id: None,
            sequence_number: writer.snapshot_ids.sequence,
            timestamp_ms: time,
            manifest_list: writer.folder.url(list),
            summary,
            schema_id: writer.state.layout.schema.id.0,
            first_row_id: writer.first_row_id,
            added_rows: writer.first_row_id.map(|_| added_rows),
        }
    }

    fn is_of_tag(&self) -> bool {
        self.summary.contains_key(TAG_SUMMARY_KEY)
    }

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

    /// Whether the current snapshot is inlet's, and was written for this location.
    pub(super) fn is_view_at(&self, folder: &MetadataFolder) -> bool {
        self.provenance().is_some() && self.location == folder.location
    }

    pub(super) fn has_row_ids(&self) -> bool {
        self.format_version > 2
    }

    pub(super) fn covers_field_ids(&self, layout: &Layout) -> bool {
        self.last_column_id >= schema::last_column_id(layout)
    }

    pub(super) fn cover_field_ids(&mut self, layout: &Layout) {
        self.last_column_id = self.last_column_id.max(schema::last_column_id(layout));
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
    /// changed, because they hold absolute paths, and bounds and partition values in the old types. After an upgrade of
    /// the table's files, no schema with the field id 0 may remain.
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
            && self.partition_specs.first() == Some(&schema::table_spec(layout))
            && !(layout.options.upgrades_files && before.has_field_id_zero())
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
        let keeps_tags =
            self.location == writer.folder.location && self.format_version == layout.options.views.iceberg_version;
        self.snapshots.retain(|snapshot| if snapshot.is_of_tag() { keeps_tags } else { parent.is_some() });
        let added = Snapshot::new(writer, list, summary, added_rows, now);
        self.snapshots.push(Snapshot { parent_snapshot_id: parent, ..added });
        self.drop_excess_snapshots();
        self.cover_field_ids(layout);
        self.schemas.retain(|schema| schema["schema-id"] != schema_id);
        self.schemas.push(schema::schema(layout));
        // `gc.enabled=false` makes Iceberg's own procedures refuse to delete files, which the Paimon table also uses.
        let marks = [(VIEW_PROPERTY, "true"), ("gc.enabled", "false")];
        let mut properties = Settings::from(marks.map(|(key, value)| (key.into(), value.into())));
        properties.extend(self.properties.remove_entry(OMITTED_TAGS_PROPERTY));
        let mut next = Self {
            format_version: layout.options.views.iceberg_version,
            location: writer.folder.location.clone(),
            last_sequence_number: sequence,
            last_updated_ms: now,
            current_schema_id: schema_id,
            default_spec_id: schema::TABLE_SPEC_ID,
            partition_specs: vec![schema::table_spec(layout)],
            last_partition_id: schema::FIRST_PARTITION_ID + layout.partitioning.columns.len() as i32 - 1,
            default_sort_order_id: 0,
            sort_orders: vec![json!({"order-id": 0, "fields": []})],
            properties,
            current_snapshot_id: Some(snapshot),
            metadata_log: Vec::new(),
            next_row_id: writer.first_row_id.map(|first| first + added_rows),
            ..self
        };
        next.sync_with_snapshots();
        next
    }

    fn drop_excess_snapshots(&mut self) {
        let tags = self.snapshots.partition_point(Snapshot::is_of_tag);
        let mut ends = self.snapshots.iter().enumerate().rev().filter(|(_, snapshot)| snapshot.ends_a_checkpoint());
        let first_kept = ends.nth(MAX_CHECKPOINTS).map_or(0, |(index, _)| index + 1);
        self.snapshots.drain(tags..first_kept.max(self.snapshots.len().saturating_sub(MAX_SNAPSHOTS)).max(tags));
    }

    /// The id of the Iceberg snapshot for the tags of this Paimon snapshot.
    pub(super) fn tag_snapshot_id(&self, tagged: &format::Snapshot) -> Option<i64> {
        let mut of_tags = self.snapshots.iter().filter(|snapshot| snapshot.is_of_tag());
        let found = of_tags.find(|snapshot| snapshot.provenance().is_some_and(|provenance| provenance.is_of(tagged)));
        found.map(|snapshot| snapshot.snapshot_id)
    }

    pub(super) fn omits_tags_of(&self, manifest_list: &str) -> bool {
        self.properties
            .get(OMITTED_TAGS_PROPERTY)
            .is_some_and(|lists| lists.split(',').any(|name| name == manifest_list))
    }

    /// Adds the snapshot, which [`set_tags`](Self::set_tags) must then name.
    pub(super) fn add_tag_snapshot(&mut self, TagSnapshot { snapshot, schema, last_column_id }: &TagSnapshot) {
        if self.schemas.iter().all(|known| known["schema-id"] != snapshot.schema_id) {
            self.schemas.insert(0, schema.clone());
        }
        self.last_column_id = self.last_column_id.max(*last_column_id);
        self.next_row_id = self.next_row_id.max(snapshot.added_rows);
        self.snapshots.insert(0, snapshot.clone());
    }

    /// Replaces the tags, and drops the snapshots of those that are gone. Returns whether anything has changed.
    pub(super) fn set_tags(&mut self, snapshot_ids: &BTreeMap<&str, i64>, omitted: &BTreeSet<&str>) -> bool {
        let (old_refs, old_omitted) = (self.refs.take(), self.properties.remove(OMITTED_TAGS_PROPERTY));
        let omitted = (!omitted.is_empty()).then(|| Vec::from_iter(omitted.iter().copied()).join(","));
        self.properties.extend(omitted.clone().map(|lists| (OMITTED_TAGS_PROPERTY.into(), lists)));
        self.refs = snapshot_ids.iter().map(|(name, id)| (*name, json!({"snapshot-id": id, "type": "tag"}))).collect();
        let named = BTreeSet::from_iter(snapshot_ids.values().copied());
        self.snapshots.retain(|snapshot| !snapshot.is_of_tag() || named.contains(&snapshot.snapshot_id));
        self.sync_with_snapshots();
        self.refs != old_refs || omitted != old_omitted
    }

    /// Drops the snapshots that were made from Paimon snapshots before `earliest`, except for the current one and
    /// those of tags. Returns whether it has dropped any.
    pub(super) fn drop_snapshots_before(&mut self, earliest: SnapshotId) -> bool {
        let (count, current) = (self.snapshots.len(), self.current_snapshot_id);
        let is_retained = |snapshot: &Snapshot| {
            snapshot.is_of_tag() || snapshot.provenance().is_some_and(|provenance| provenance.snapshot >= earliest)
        };
        self.snapshots.retain(|snapshot| Some(snapshot.snapshot_id) == current || is_retained(snapshot));
        self.sync_with_snapshots();
        self.snapshots.len() < count
    }

    /// Brings the references, the partition specs, the snapshot log and the list of schemas in line with the snapshots.
    fn sync_with_snapshots(&mut self) {
        let of_tags = BTreeSet::from_iter(
            self.snapshots.iter().filter(|snapshot| snapshot.is_of_tag()).map(|snapshot| snapshot.snapshot_id),
        );
        let mut refs: Map<String, Value> = self.refs.as_object().cloned().unwrap_or_default();
        refs.retain(|_, reference| reference["snapshot-id"].as_i64().is_some_and(|id| of_tags.contains(&id)));
        refs.insert("main".into(), json!({"snapshot-id": self.current_snapshot_id, "type": "branch"}));
        self.refs = refs.into();
        self.partition_specs.retain(|spec| spec["spec-id"] == self.default_spec_id);
        self.partition_specs.extend((!of_tags.is_empty()).then(|| schema::partition_spec(schema::TAG_SPEC_ID, &[])));

        let logged =
            |snapshot: &Snapshot| json!({"timestamp-ms": snapshot.timestamp_ms, "snapshot-id": snapshot.snapshot_id});
        // Time travel uses this log, and must never select a state in the middle of a checkpoint.
        let history = self.snapshots.iter().filter(|snapshot| !snapshot.is_partial() && !snapshot.is_of_tag());
        self.snapshot_log = history.map(logged).collect();
        let is_used = |id: &Value| {
            *id == self.current_schema_id || self.snapshots.iter().any(|snapshot| *id == snapshot.schema_id)
        };
        self.schemas.retain(|schema| is_used(&schema["schema-id"]));
    }
}
