//! A test helper that compares the files that each view lists with the Paimon snapshot that the view claims to show.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::state::{Provenance, ViewState};
use super::{FORMATS, ViewOptions, inserted_rows};
use crate::error::{Error, Result};
use crate::table::format::SnapshotId;
use crate::table::{Layout, Version};

/// How many rows of each data file are masked.
pub(super) type MaskedRowCounts = BTreeMap<String, i64>;

/// Fails if a view lists other files or masks than its snapshot has. Returns the snapshot of each view that exists.
pub async fn check(layout: &Arc<Layout>) -> Result<Vec<SnapshotId>> {
    let (folder, mut published) = (&layout.folder, Vec::new());
    for format in FORMATS {
        let (listed, format) = ((format.open)(folder, &ViewOptions::default()).listed_files().await?, format.name);
        let Some((Provenance { snapshot, .. }, mut listed)) = listed else { continue };
        let version = Version::load(folder, folder.snapshots.get_existing(snapshot).await?).await?;
        let mut files = ViewState::for_version(layout, &version).map(|state| state.files).unwrap_or_default();
        // Delta publishes a compaction as an append followed by a rewrite. Between the two, it lists files of any
        // level.
        let appended = version.tree.files().filter(|file| format == "delta" && listed.contains_key(&file.name));
        files.extend(appended.map(|file| (file.name.clone(), file.clone())));
        let masked = files
            .into_iter()
            .map(|(name, file)| (name, file.deletion_vector.as_ref().and_then(|vector| vector.masked_rows)));
        let expected = MaskedRowCounts::from_iter(masked.map(|(name, rows)| (name, rows.unwrap_or(0))));
        // A view can also list files into which inserted rows were copied for streaming readers. No Paimon snapshot has
        // those files, so they are not compared.
        listed.retain(|name, _| inserted_rows::snapshot_of(name).is_none());
        if listed != expected {
            return Err(Error::data(format!("{format} lists {listed:?}, and snapshot {snapshot} has {expected:?}")));
        }
        published.push(snapshot);
    }
    Ok(published)
}
