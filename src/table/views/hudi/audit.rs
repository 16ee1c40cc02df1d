//! A test helper that finds the view's files as Hudi's readers do, from the commits and the folders alone.

use std::collections::BTreeSet;

use serde_json::Value;

use super::timeline::Timeline;
use crate::error::{Error, Result};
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
            visible.push(file);
        }
    }
    Some(visible)
}

/// Fails unless readers either fail, or find exactly the files of one refresh.
pub async fn check(table: &TableFolder) -> Result<()> {
    let Some(visible) = visible_files(table).await else { return Ok(()) };
    let state = Timeline::list(table).await?.shown_state().await?;
    let state = state.ok_or_else(|| Error::data("the Hudi view has no commit"))?;
    let mut found = BTreeSet::new();
    for file in &visible {
        if !file.folder.contains_file(".hoodie_partition_metadata").await? {
            return Err(Error::data(format!("{} is not marked as a Hudi partition", file.folder)));
        }
        found.insert(&file.name);
    }
    let expected = BTreeSet::from_iter(state.files.iter().map(|(_, name)| name));
    match found == expected {
        true => Ok(()),
        false => Err(Error::data(format!("Hudi's readers find {found:?}, and not {expected:?}"))),
    }
}
