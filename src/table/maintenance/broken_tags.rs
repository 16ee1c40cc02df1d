//! Finds tags whose files are gone.
//!
//! If a snapshot expires just as a process tags it, the process deletes the tag again. If the process is killed before
//! that, an unconfirmed tag without files remains.

use crate::error::{Kind, Result};
use crate::table::{TableFolder, Tag, Version};

/// The names of the unreadable tags that are unconfirmed, that inlet has made for replaced rows, or that `should_delete`
/// accepts. Any other unreadable tag is an error, since the user may still restore its files.
pub(super) async fn broken_tags(folder: &TableFolder, should_delete: impl Fn(&Tag) -> bool) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for tag in folder.tags.list().await? {
        let Err(error) = Version::load(folder, tag.snapshot.clone()).await else { continue };
        if error.kind() != Kind::Data {
            return Err(error);
        }
        // A tag counts as broken only if its snapshot has expired, and if the tag has not been deleted in the meantime.
        if folder.snapshots.has(tag.snapshot.id).await? || folder.tags.get(&tag.name).await?.is_none() {
            continue;
        }
        if !should_delete(&tag) && !tag.holds_replaced_rows() && !folder.tags.is_unconfirmed(&tag).await? {
            let broken = error.with_context(format!("the tag {} of {} is broken", tag.name, folder.id));
            return Err(broken.help("restore that file, or remove the tag with `inlet table tag --delete`"));
        }
        names.push(tag.name);
    }
    Ok(names)
}
