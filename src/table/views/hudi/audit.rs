//! A test helper that finds the view's files as Hudi's readers do, from the commits and the folders alone.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::storage::ListedFile;
use crate::table::TableFolder;

/// Returns `None` if readers fail because there is no Hudi table.
pub async fn visible_files(table: &TableFolder) -> Option<Vec<ListedFile>> {
    let hoodie = table.root.child(".hoodie");
    hoodie.read("hoodie.properties").await.unwrap()?;
    let (mut instants, mut replaced) = (BTreeSet::new(), BTreeSet::new());
    for name in hoodie.file_names().await.unwrap() {
        let Some((instant, "commit" | "replacecommit")) = name.split_once('.') else { continue };
        instants.insert(instant.to_owned());
        let commit: Value = hoodie.read_json(&name).await.unwrap().unwrap();
        for (folder, ids) in commit["partitionToReplaceFileIds"].as_object().into_iter().flatten() {
            replaced.extend(ids.as_array().unwrap().iter().map(|id| format!("{folder}/{}", id.as_str().unwrap())));
        }
    }
    let mut visible = Vec::new();
    for file in table.root.list_recursively().await.unwrap() {
        let Some(stem) = file.name.strip_suffix(".parquet") else { continue };
        if ["metadata", "_delta_log"].contains(&file.parents[0].as_str()) {
            continue;
        }
        let parts = Vec::from_iter(stem.split('_'));
        let is_committed = instants.contains(parts[2]) || parts[2] < instants.first().unwrap().as_str();
        if is_committed && !replaced.contains(&format!("{}/{}", file.parents.join("/"), parts[0])) {
            assert!(file.folder.contains_file(".hoodie_partition_metadata").await.unwrap(), "{}", file.folder);
            visible.push(file);
        }
    }
    Some(visible)
}
