//! Works out the updates that make a REST catalog's metadata of a table equal to that of the table's view. In all
//! functions, `stored` is the catalog's metadata.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::catalogs::definition::{current_snapshot, items, paimon_snapshot};

/// Whether updates can lead from `stored` to `view`. They cannot if the view was rebuilt or partitioned anew, or if
/// another writer has committed through the catalog.
pub fn can_follow(stored: &Value, view: &Value) -> bool {
    let is_addable = |snapshot: &Value| has_snapshot(stored, &snapshot["snapshot-id"]) || is_newer(snapshot, stored);
    ["table-uuid", "format-version", "location", "default-spec-id"].iter().all(|key| stored[key] == view[key])
        && partition_fields(stored) == partition_fields(view)
        && paimon_snapshot(stored).is_some()
        && current_snapshot(view).is_some_and(is_addable)
}

/// The updates that add the view's schemas which the catalog lacks. A catalog chooses their ids itself, so these
/// updates are committed before [`remaining_updates`] can refer to them.
pub fn schema_additions(stored: &Value, view: &Value) -> Vec<Value> {
    let mut known = items(&stored["schemas"]).to_vec();
    let mut id = known.iter().filter_map(|schema| schema["schema-id"].as_i64()).max().unwrap_or(0);
    let last_column_id = stored["last-column-id"].as_i64().max(view["last-column-id"].as_i64());
    let mut updates = Vec::new();
    for schema in items(&view["schemas"]).iter().filter(|schema| schema.is_object()) {
        if !known.iter().any(|other| is_same_schema(schema, other)) {
            id += 1;
            let mut schema = schema.clone();
            schema["schema-id"] = id.into();
            updates.push(json!({"action": "add-schema", "schema": schema, "last-column-id": last_column_id}));
            known.push(schema);
        }
    }
    updates
}

/// All other updates, which readers see at once. Returns `None` if the catalog lacks a schema that they need.
pub fn remaining_updates(stored: &Value, view: &Value) -> Option<Vec<Value>> {
    let mut updates = Vec::new();
    let schema_id = stored_schema_id(stored, view, &view["current-schema-id"])?;
    if stored["current-schema-id"] != *schema_id {
        updates.push(json!({"action": "set-current-schema", "schema-id": schema_id}));
    }

    let added = Vec::from_iter(items(&view["snapshots"]).iter().filter_map(|snapshot| to_add(snapshot, stored, view)));
    for mut snapshot in added.iter().cloned() {
        snapshot["schema-id"] = stored_schema_id(stored, view, &snapshot["schema-id"])?.clone();
        updates.push(json!({"action": "add-snapshot", "snapshot": snapshot}));
    }

    for (name, wanted) in members(&view["refs"]) {
        let id = &wanted["snapshot-id"];
        let is_known = has_snapshot(stored, id) || added.iter().any(|snapshot| snapshot["snapshot-id"] == *id);
        if is_known && stored["refs"][name]["snapshot-id"] != *id {
            updates.push(
                json!({"action": "set-snapshot-ref", "ref-name": name, "type": wanted["type"], "snapshot-id": id}),
            );
        }
    }
    for (name, _) in members(&stored["refs"]).filter(|(name, _)| view["refs"].get(name).is_none()) {
        updates.push(json!({"action": "remove-snapshot-ref", "ref-name": name}));
    }
    // Some catalogs take only one id in each update.
    let stored_ids = items(&stored["snapshots"]).iter().map(|snapshot| &snapshot["snapshot-id"]);
    for id in stored_ids.filter(|id| !has_snapshot(view, id)) {
        updates.push(json!({"action": "remove-snapshots", "snapshot-ids": [id]}));
    }

    let changed = members(&view["properties"]).filter(|(key, value)| stored["properties"].get(key) != Some(*value));
    let changed = serde_json::Map::from_iter(changed.map(|(key, value)| (key.clone(), value.clone())));
    if !changed.is_empty() {
        updates.push(json!({"action": "set-properties", "updates": changed}));
    }
    Some(updates)
}

/// The conditions under which a commit applies: that no other commit has come since `stored` was loaded.
pub fn requirements(stored: &Value) -> Value {
    json!([
        {"type": "assert-table-uuid", "uuid": stored["table-uuid"]},
        {"type": "assert-ref-snapshot-id", "ref": "main", "snapshot-id": stored["current-snapshot-id"]},
    ])
}

/// Returns a snapshot of the view as the catalog would take it, or `None` if the catalog has it or would not take it.
///
/// A catalog never goes back in its sequence numbers and row ids. But the snapshot of a tag, which comes before the
/// table's history in the view, is older than the current one. It has no parent, and its manifests state their own
/// numbers, so it can take the catalog's present ones.
fn to_add(snapshot: &Value, stored: &Value, view: &Value) -> Option<Value> {
    let id = &snapshot["snapshot-id"];
    if is_newer(snapshot, stored) {
        return Some(snapshot.clone());
    }
    let is_tagged = members(&view["refs"]).any(|(_, tag)| tag["type"] == "tag" && tag["snapshot-id"] == *id);
    if !is_tagged
        || has_snapshot(stored, id)
        || items(&stored["partition-specs"]).len() < items(&view["partition-specs"]).len()
    {
        return None;
    }
    let mut snapshot = snapshot.clone();
    snapshot["sequence-number"] = stored["last-sequence-number"].clone();
    if snapshot.get("first-row-id").is_some() {
        snapshot["first-row-id"] = stored["next-row-id"].clone();
        snapshot["added-rows"] = 0.into();
    }
    Some(snapshot)
}

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn has_snapshot(metadata: &Value, id: &Value) -> bool {
    items(&metadata["snapshots"]).iter().any(|snapshot| snapshot["snapshot-id"] == *id)
}

fn is_newer(snapshot: &Value, stored: &Value) -> bool {
    snapshot["sequence-number"].as_i64() > stored["last-sequence-number"].as_i64()
}

fn partition_fields(metadata: &Value) -> Option<&Value> {
    let spec = items(&metadata["partition-specs"]).iter().find(|spec| spec["spec-id"] == metadata["default-spec-id"]);
    spec.map(|spec| &spec["fields"])
}

/// The id that the catalog has given to one of the view's schemas.
fn stored_schema_id<'a>(stored: &'a Value, view: &Value, id_in_view: &Value) -> Option<&'a Value> {
    let wanted = items(&view["schemas"]).iter().find(|schema| schema["schema-id"] == *id_in_view)?;
    let equal = items(&stored["schemas"]).iter().filter(|schema| is_same_schema(schema, wanted));
    // Several schemas can be equal, and then the current one is preferred.
    equal.map(|schema| &schema["schema-id"]).max_by_key(|id| **id == stored["current-schema-id"])
}

fn is_same_schema(one: &Value, other: &Value) -> bool {
    let key = |schema: &Value| BTreeSet::from_iter(items(&schema["identifier-field-ids"]).iter().map(Value::as_i64));
    key(one) == key(other) && normalized(&one["fields"]) == normalized(&other["fields"])
}

/// Catalogs differ in whether they write null members, and the space in `decimal(10, 2)`.
fn normalized(value: &Value) -> Value {
    match value {
        Value::Array(all) => all.iter().map(normalized).collect(),
        Value::Object(_) => {
            let present = members(value).filter(|(_, member)| !member.is_null());
            Value::Object(present.map(|(key, member)| (key.clone(), normalized(member))).collect())
        }
        Value::String(text) if text.starts_with("decimal(") => text.replace(' ', "").into(),
        _ => value.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `snapshots` has the sequence number and the schema id of each. A schema has as many columns as its id says.
    fn metadata(snapshots: &[(i64, i64)]) -> Value {
        let (last, schema_id) = snapshots[snapshots.len() - 1];
        let snapshot = |(number, schema): &(i64, i64)| json!({"snapshot-id": 100 + number, "sequence-number": number, "schema-id": schema, "summary": {"inlet.snapshot": "1"}});
        let schema = |(_, id): &(i64, i64)| json!({"schema-id": id, "fields": Vec::from_iter((0..*id).map(|id| json!({"id": id})))});
        json!({
            "table-uuid": "a", "last-sequence-number": last, "current-snapshot-id": 100 + last, "current-schema-id": schema_id,
            "snapshots": Vec::from_iter(snapshots.iter().map(snapshot)), "schemas": Vec::from_iter(snapshots.iter().map(schema)),
            "refs": {"main": {"snapshot-id": 100 + last, "type": "branch"}},
        })
    }

    #[test]
    fn updates_use_the_catalogs_schema_ids_and_drop_expired_snapshots() {
        let (mut stored, view) = (metadata(&[(1, 1), (2, 1)]), metadata(&[(2, 1), (3, 5), (4, 5)]));
        assert!(can_follow(&stored, &view) && remaining_updates(&stored, &view).is_none());
        let additions = schema_additions(&stored, &view);
        assert_eq!(additions.len(), 1);
        stored["schemas"].as_array_mut().unwrap().push(additions[0]["schema"].clone());
        let updates = remaining_updates(&stored, &view).unwrap();
        let actions = Vec::from_iter(updates.iter().map(|update| update["action"].as_str().unwrap()));
        assert_eq!(
            actions,
            ["set-current-schema", "add-snapshot", "add-snapshot", "set-snapshot-ref", "remove-snapshots"]
        );
        let ids = [&updates[0]["schema-id"], &updates[2]["snapshot"]["schema-id"], &updates[4]["snapshot-ids"]];
        assert_eq!(json!(ids), json!([2, 2, [101]]));
        assert_eq!(remaining_updates(&view, &view), Some(Vec::new()));
    }

    #[test]
    fn a_rebuilt_view_or_another_writers_commit_cannot_be_followed() {
        let (stored, view) = (metadata(&[(1, 1)]), metadata(&[(1, 1), (2, 1)]));
        let (mut rebuilt, mut written) = (view.clone(), stored.clone());
        rebuilt["table-uuid"] = "b".into();
        written["snapshots"][0]["summary"] = json!({});
        assert!(can_follow(&stored, &view) && !can_follow(&stored, &rebuilt) && !can_follow(&written, &view));
    }
}
