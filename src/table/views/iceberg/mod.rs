//! The Iceberg view: one Iceberg snapshot for each [step](super::steps), in a table that a file system's catalog finds.

mod avro;
mod deletes;
mod expire;
mod home;
mod manifest;
mod metadata;
mod schema;

use std::cmp::Reverse;
use std::sync::Arc;

pub use expire::expire;
pub use home::{FOLDER, Home, Place};

use self::deletes::DeleteWriter;
use self::manifest::{Entry, Manifest, ManifestWriter, Status};
use self::metadata::Metadata;
use super::shown::{Files, Shown, Standing};
use super::steps::{Effect, Step, Target};
use super::{ATTEMPTS, Format, contended, foreign};
use crate::error::Result;
use crate::storage::concurrently;
use crate::table::format::{DataFile, Settings};

/// A manifest is written anew when one of its files goes, so this bounds what that costs.
const MOST_ENTRIES: usize = 500;
const FEW_ENTRIES: usize = 100;

/// What one Iceberg snapshot holds.
#[derive(Default)]
pub struct Contents {
    snapshot: Option<i64>,
    manifests: Vec<Manifest>,
}

pub async fn publish(home: &Home, target: &Target<'_>, known: &mut Option<Contents>) -> Result<()> {
    let shown = &target.shown;
    for _ in 0..ATTEMPTS {
        let (number, mut metadata) = match home.newest().await? {
            Some((_, metadata)) if !metadata.is_ours() => return Err(foreign(home, "an Iceberg")),
            Some(newest) => newest,
            None if home.is_foreign().await? => return Err(foreign(home, "an Iceberg")),
            None => (0, Metadata::new(&shown.layout.folder.env)),
        };
        let standing = shown.standing(metadata.mark().as_ref()).await?;
        let continues = metadata.can_continue(home, shown.layout);
        let is_astray = number > 0 && matches!(standing, Standing::Astray);
        let (mut contents, mut steps) = match standing {
            // A crash may have come before the hint.
            Standing::Done if continues || metadata.mark().as_ref() != Some(&shown.mark) => {
                return if number > 0 { home.hint(number).await } else { Ok(()) };
            }
            Standing::Behind(snapshot) if continues => {
                let contents = match known.take().filter(|known| known.snapshot == metadata.current_id()) {
                    Some(known) => known,
                    None => Contents::load(home, &metadata).await?,
                };
                let listed = manifest::data_names(&contents.manifests);
                let steps = target.steps_from(*snapshot, Format::Iceberg, |name| listed.contains(name)).await?;
                (contents, steps)
            }
            _ => (Contents::default(), target.in_one_step(Format::Iceberg)),
        };
        // All steps become visible with one version of the metadata, so only the last is ever the table's present state.
        let mut files = steps.listed().clone();
        while let Some(step) = steps.next().await? {
            let shown_before = metadata.mark().map(|mark| mark.snapshot);
            let purged = target.version.last_purge();
            let purges = shown_before < purged && purged <= Some(step.shown.mark.snapshot);
            (metadata, contents) = write_snapshot(home, &step, metadata, contents, &files, purges).await?;
            files = step.shown.files;
        }
        if home.commit(number + 1, &metadata).await? {
            *known = Some(contents);
            return if is_astray { expire(home, None).await } else { Ok(()) };
        }
    }
    Err(contended(home))
}

impl Contents {
    async fn load(home: &Home, metadata: &Metadata) -> Result<Self> {
        let manifests = Manifest::read_all(home, metadata.current_list()).await?;
        Ok(Self { snapshot: metadata.current_id(), manifests })
    }
}

/// `files_before` are those that the manifests of `before` name. A snapshot that `purges` keeps no manifest with an
/// entry for a file that has gone, since that tells the file's partition.
async fn write_snapshot(
    home: &Home,
    step: &Step<'_>,
    metadata: Metadata,
    before: Contents,
    files_before: &Files,
    purges: bool,
) -> Result<(Metadata, Contents)> {
    let (shown, layout) = (&step.shown, step.shown.layout);
    let stamp = metadata.next_stamp(&layout.folder.env);
    let first_row_id = (layout.options.views.iceberg_version > 2).then(|| metadata.next_row_id());
    let writer = ManifestWriter { home, shown, before: files_before, stamp, first_row_id };
    let delete_writer = DeleteWriter { folder: &home.folder, shown, before: files_before, stamp };
    let (deletes, data): (Vec<_>, Vec<_>) = before.manifests.into_iter().partition(Manifest::is_of_deletes);

    let (added, added_rows) = writer.new_files(&data);
    let (new_deletes, replaced) = delete_writer.write(&data, &deletes).await?;
    let is_gone = |entry: &Entry| !shown.files.contains_key(&entry.data) || replaced.contains(&entry.identity());
    let (mut manifests, mut groups) = (Vec::new(), Vec::new());
    for (old, added) in [(data, added), (deletes, new_deletes)] {
        groups.extend(regroup(old, is_gone, purges, added, &mut manifests));
    }
    let chunks = groups.iter().flat_map(|group| group.chunks(MOST_ENTRIES));
    manifests.extend(concurrently(chunks.map(|entries| writer.write_manifest(entries)).collect()).await?);
    let list = writer.write_list(&manifests, before.snapshot).await?;

    let mut summary = describe(step, files_before);
    summary.extend(totals(shown, &manifests).into_iter().chain(shown.mark.properties()));
    let metadata = metadata.followed_by(&writer, before.snapshot, &list, summary, added_rows);
    Ok((metadata, Contents { snapshot: Some(stamp.snapshot), manifests }))
}

/// The part of a snapshot's summary that streaming readers go by.
fn describe(step: &Step, before: &Files) -> Settings {
    let operation = match step.effect {
        Effect::Append | Effect::PartialAppend => "append",
        Effect::Compaction => metadata::REPLACE,
        Effect::Change => "overwrite",
    };
    let mut summary = Settings::from([("operation".into(), operation.into())]);
    summary.extend((step.effect == Effect::PartialAppend).then(|| (metadata::PARTIAL.into(), "true".into())));
    for (verb, these, those) in [("added", &step.shown.files, before), ("deleted", before, &step.shown.files)] {
        let files: Vec<&Arc<DataFile>> = these.values().filter(|file| !those.contains_key(&file.name)).collect();
        summary.insert(format!("{verb}-data-files"), files.len().to_string());
        summary.insert(format!("{verb}-records"), files.iter().map(|file| file.rows).sum::<i64>().to_string());
    }
    summary
}

/// Returns the entries of the manifests to write, and adds those that stay to `kept`. A small manifest is taken in once
/// as much has come after it, so that there are few, and an entry is seldom written again.
fn regroup(
    manifests: Vec<Manifest>,
    is_gone: impl Fn(&Entry) -> bool,
    purges: bool,
    added: Vec<Entry>,
    kept: &mut Vec<Manifest>,
) -> Vec<Vec<Entry>> {
    let carried = |manifest: Manifest| {
        let status = |entry: &Entry| if is_gone(entry) { Status::Deleted } else { Status::Existing };
        Vec::from_iter(manifest.live.into_iter().map(|entry| Entry { status: status(&entry), ..entry }))
    };
    let is_touched = |it: &Manifest| it.live.iter().any(&is_gone) || (purges && it.has_deleted_entries());
    let (touched, mut untouched): (Vec<_>, Vec<_>) =
        manifests.into_iter().filter(|it| !it.live.is_empty()).partition(is_touched);
    let (mut groups, small): (Vec<_>, Vec<_>) =
        touched.into_iter().map(carried).partition(|entries| entries.len() > FEW_ENTRIES);
    let mut joined = [added, small.concat()].concat();
    untouched.sort_by_key(|manifest| Reverse(manifest.live.len()));
    while let Some(manifest) = untouched.pop_if(|it| it.live.len() <= (2 * joined.len()).min(MOST_ENTRIES / 2)) {
        joined.extend(carried(manifest));
    }
    kept.extend(untouched);
    groups.push(joined);
    groups
}

/// Engines plan their joins by these.
fn totals(shown: &Shown, manifests: &[Manifest]) -> Settings {
    let deletes = Vec::from_iter(manifests.iter().flat_map(|it| &it.live).filter_map(|entry| entry.deletes.as_ref()));
    let sizes = shown.files.values().map(|file| file.size).chain(deletes.iter().map(|file| file.own_size()));
    let totals = [
        ("records", shown.files.values().map(|file| file.rows).sum::<i64>()),
        ("files-size", sizes.sum::<u64>() as i64),
        ("data-files", shown.files.len() as i64),
        ("delete-files", deletes.len() as i64),
        ("position-deletes", deletes.iter().map(|file| file.rows).sum()),
        ("equality-deletes", 0),
    ];
    totals.into_iter().map(|(name, total)| (format!("total-{name}"), total.to_string())).collect()
}

#[cfg(test)]
pub(super) async fn listed(home: &Home) -> Result<Option<(super::shown::Mark, super::audit::Masked)>> {
    let Some((_, metadata)) = home.newest().await? else { return Ok(None) };
    let mut masked = super::audit::Masked::new();
    for entry in Manifest::read_all(home, metadata.current_list()).await?.into_iter().flat_map(|it| it.live) {
        if let Some(deletes) = &entry.deletes
            && !home.folder.has(&deletes.name).await?
        {
            return Err(home.folder.missing(&deletes.name));
        }
        *masked.entry(entry.data).or_default() += entry.deletes.map_or(0, |deletes| deletes.rows);
    }
    Ok(metadata.mark().map(|mark| (mark, masked)))
}
