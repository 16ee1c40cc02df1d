//! The `snapshot/snapshot-N` file.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{SchemaId, SnapshotId};
use crate::environment::Millis;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    #[serde(default)]
    pub version: i32,
    pub id: SnapshotId,
    pub schema_id: SchemaId,
    /// The manifests that were there before this commit.
    pub base_manifest_list: String,
    /// The manifests that this commit adds.
    pub delta_manifest_list: String,
    /// Lists the changelog files of this commit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changelog_manifest_list: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changelog_record_count: Option<i64>,
    /// Lists all deletion vectors and hash indexes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub index_manifest: Option<String>,
    pub commit_user: String,
    pub commit_identifier: i64,
    pub commit_kind: CommitKind,
    pub time_millis: Millis,
    pub total_record_count: Option<i64>,
    pub delta_record_count: Option<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub properties: Option<BTreeMap<String, String>>,
    /// The remaining JSON members. These are the ones that other writers add, and a tag's own members.
    #[serde(flatten)]
    pub other: serde_json::Map<String, serde_json::Value>,
}

impl Snapshot {
    pub fn property(&self, name: &str) -> Option<&str> {
        self.properties.as_ref()?.get(name).map(String::as_str)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum CommitKind {
    Append,
    Compact,
    Overwrite,
    Analyze,
}

impl CommitKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Append => "APPEND",
            Self::Compact => "COMPACT",
            Self::Overwrite => "OVERWRITE",
            Self::Analyze => "ANALYZE",
        }
    }
}
