//! Counts a snapshot's data files, records and bytes, without keeping the list of its files.

use std::collections::HashMap;

use super::TableFolder;
use super::format::{ManifestEntry, ManifestFile, Snapshot};
use crate::environment::Millis;
use crate::error::Result;
use crate::storage::concurrently;

#[derive(Clone, Copy, Default)]
pub struct FileTotals {
    pub files: i64,
    pub records: i64,
    pub bytes: i64,
    pub last_created: Millis,
}

impl FileTotals {
    fn of_entry(entry: &ManifestEntry) -> Self {
        let (sign, file) = match entry {
            ManifestEntry::Add(file) => (1, file),
            ManifestEntry::Delete(file) => (-1, file),
        };
        Self { files: sign, records: sign * file.rows, bytes: sign * file.size as i64, last_created: file.created }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            files: self.files + other.files,
            records: self.records + other.records,
            bytes: self.bytes + other.bytes,
            last_created: self.last_created.max(other.last_created),
        }
    }
}

/// What each of a snapshot's manifests adds to its totals, by the manifest's name.
#[derive(Clone, Default)]
pub struct ManifestTotals(HashMap<String, FileTotals>);

impl ManifestTotals {
    /// Reads only the manifests that `known` lacks. A manifest never changes, so `known` may be of any other snapshot.
    pub async fn load(folder: &TableFolder, snapshot: &Snapshot, known: &Self) -> Result<Self> {
        let (mut totals, mut reads) = (HashMap::new(), Vec::new());
        for list in [&snapshot.base_manifest_list, &snapshot.delta_manifest_list] {
            for manifest in folder.manifests.read::<ManifestFile>(list).await? {
                match known.0.get(&manifest.name) {
                    Some(counted) => totals.extend([(manifest.name, *counted)]),
                    None => reads.push(count_manifest(folder, manifest.name)),
                }
            }
        }
        totals.extend(concurrently(reads).await?);
        Ok(Self(totals))
    }

    pub fn sum(&self) -> FileTotals {
        self.0.values().copied().fold(FileTotals::default(), FileTotals::plus)
    }
}

async fn count_manifest(folder: &TableFolder, name: String) -> Result<(String, FileTotals)> {
    let entries = folder.manifests.read::<ManifestEntry>(&name).await?;
    Ok((name, entries.iter().map(FileTotals::of_entry).fold(FileTotals::default(), FileTotals::plus)))
}
