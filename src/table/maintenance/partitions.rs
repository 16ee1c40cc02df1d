//! Drops the partitions that are older than `partition.expiration-time`.

use std::cmp::Reverse;
use std::sync::Arc;

use chrono::NaiveDateTime;

use super::periodic_tags::parse_time;
use crate::changelog::value_to_text;
use crate::environment::Millis;
use crate::error::Result;
use crate::table::commit::Commit;
use crate::table::format::{CommitKind, DataFile, ManifestEntry};
use crate::table::{Garbage, Layout, Version};

const DEFAULT_TIME_FORMATS: [&str; 3] = ["%Y-%m-%d", "%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f"];

/// Drops the expired partitions, and returns their number. As in Paimon, readers of changes get no deletes for them.
pub async fn expire_partitions(layout: &Layout, version: &mut Version) -> Result<usize> {
    let Some(lifetime) = layout.options.partition_expiry.lifetime else { return Ok(0) };
    let (mut commit, mut unreadable) = (Commit::for_maintenance(CommitKind::Overwrite).with_complete_changes(), None);
    for files in version.tree.partitions() {
        match partition_time(layout, &files)? {
            Ok(time) if layout.folder.env.now().since(time) > lifetime => {
                commit.dropped_partitions.insert(files[0].bucket.partition.clone());
                commit.entries.extend(files.into_iter().cloned().map(ManifestEntry::Delete));
            }
            Ok(_) => {}
            Err(text) => unreadable = Some(text),
        }
    }
    if let Some(text) = unreadable {
        let id = &layout.folder.id;
        tracing::warn!(
            "partitions of {id} such as `{text}` never expire: see partition.timestamp-pattern and -formatter"
        );
    }
    commit.manifest = layout.write_manifest(&commit.entries).await?;
    let Some(manifest) = commit.manifest.clone() else { return Ok(0) };
    let untouched = |version: &Version, _: &_| {
        let present = version.tree.files().filter(|file| commit.dropped_partitions.contains(&file.bucket.partition));
        present.count() == commit.entries.len()
            && commit.entries.iter().all(|entry| version.tree.find(entry.file()).is_some())
    };
    if version.commit_while(layout, &commit, untouched).await? {
        tracing::info!("{} partitions of {} have expired", commit.dropped_partitions.len(), layout.folder.id);
        return Ok(commit.dropped_partitions.len());
    }
    let mut garbage = Garbage::default();
    garbage.add_manifests(&layout.folder, [manifest.name]);
    garbage.delete().await.map(|()| 0)
}

/// The time of the partition that these files make up. The inner error is the text that could not be read as a time.
fn partition_time(layout: &Layout, files: &[&Arc<DataFile>]) -> Result<Result<Millis, String>> {
    let expiry = &layout.options.partition_expiry;
    if expiry.by_update_time {
        return Ok(Ok(files.iter().map(|file| file.created).max().unwrap_or_default()));
    }
    let values = layout.partition_values(&files[0].bucket)?;
    let texts = values.iter().zip(&layout.partitioning.types).map(|(value, data_type)| value_to_text(value, data_type));
    let mut named_values = Vec::from_iter(layout.schema.partition_keys.iter().zip(texts));
    let text = match &expiry.pattern {
        None => named_values.swap_remove(0).1,
        Some(pattern) => {
            // Replace longer names first, so that `$day` does not match the start of `$day_part`.
            named_values.sort_by_key(|(name, _)| Reverse(name.len()));
            named_values.iter().fold(pattern.clone(), |text, (name, value)| text.replace(&format!("${name}"), value))
        }
    };
    let parse = |format: &str| parse_time(text.trim_end_matches('Z'), format);
    let time = expiry.format.as_deref().map_or_else(|| DEFAULT_TIME_FORMATS.into_iter().find_map(parse), parse);
    Ok(time.map(|time: NaiveDateTime| Millis(time.and_utc().timestamp_millis())).ok_or(text))
}
