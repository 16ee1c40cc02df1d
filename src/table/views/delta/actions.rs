//! The actions of a Delta commit. Each action is one line of JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::environment::Millis;
use crate::table::format::Settings;
use crate::table::views::state::Provenance;
use crate::table::views::steps::CommitEffect;

pub type PartitionValues = BTreeMap<String, Option<String>>;

/// One line of a commit. One of its fields is set, or none if the action is of a kind that only other writers use.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Action {
    #[serde(skip_serializing_if = "Option::is_none")]
    commit_info: Option<Map<String, Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<Protocol>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub meta_data: Option<Metadata>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub add: Option<Add>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remove: Option<Remove>,
}

impl Action {
    /// Describes a commit. Its `provenance` names the Paimon snapshot and schema that it was made from.
    pub fn commit_info(now: Millis, provenance: &Provenance, effect: CommitEffect) -> Self {
        let operation = if effect == CommitEffect::Compaction { "OPTIMIZE" } else { "STREAMING UPDATE" };
        let mut info = Map::from_iter(provenance.properties().into_iter().map(|(key, value)| (key, value.into())));
        info.insert("timestamp".into(), now.0.into());
        info.insert("operation".into(), operation.into());
        info.insert("operationParameters".into(), Map::new().into());
        info.insert("engineInfo".into(), concat!("inlet/", env!("CARGO_PKG_VERSION")).into());
        Self { commit_info: Some(info), ..Self::default() }
    }

    pub fn from_protocol(protocol: Protocol) -> Self {
        Self { protocol: Some(protocol), ..Self::default() }
    }

    pub fn from_metadata(metadata: Metadata) -> Self {
        Self { meta_data: Some(metadata), ..Self::default() }
    }

    pub fn from_add(add: Add) -> Self {
        Self { add: Some(add), ..Self::default() }
    }

    pub fn from_remove(remove: Remove) -> Self {
        Self { remove: Some(remove), ..Self::default() }
    }

    pub fn provenance(&self) -> Option<Provenance> {
        let info = self.commit_info.as_ref()?;
        Provenance::parse(|key| info.get(key)?.as_str())
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Protocol {
    pub min_reader_version: i32,
    pub min_writer_version: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reader_features: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writer_features: Option<Vec<String>>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    pub id: String,
    pub format: FileFormat,
    pub schema_string: String,
    pub partition_columns: Vec<String>,
    pub created_time: Option<Millis>,
    pub configuration: Settings,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct FileFormat {
    pub provider: String,
    #[serde(default)]
    pub options: Settings,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Add {
    pub path: String,
    pub partition_values: PartitionValues,
    pub size: u64,
    pub modification_time: Millis,
    pub data_change: bool,
    pub stats: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_vector: Option<DeletionVectorDescriptor>,
}

impl Add {
    /// The number of rows that are not deleted, or `None` if another writer has omitted the statistics.
    pub fn live_rows(&self) -> Option<i64> {
        let rows = serde_json::from_str::<Value>(self.stats.as_ref()?).ok()?["numRecords"].as_i64()?;
        Some(rows - self.deletion_vector.as_ref().map_or(0, |vector| vector.cardinality))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Remove {
    pub path: String,
    deletion_timestamp: Option<Millis>,
    data_change: bool,
    extended_file_metadata: Option<bool>,
    partition_values: Option<PartitionValues>,
    size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_vector: Option<DeletionVectorDescriptor>,
}

impl Remove {
    pub fn from_add(add: &Add, now: Millis, data_change: bool) -> Self {
        Self {
            path: add.path.clone(),
            deletion_timestamp: Some(now),
            data_change,
            extended_file_metadata: Some(true),
            partition_values: Some(add.partition_values.clone()),
            size: Some(add.size),
            deletion_vector: add.deletion_vector.clone(),
        }
    }
}

/// Where a deletion vector is.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeletionVectorDescriptor {
    pub storage_type: String,
    pub path_or_inline_dv: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u32>,
    pub size_in_bytes: u32,
    pub cardinality: i64,
}
