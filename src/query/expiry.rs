//! Distinguishes a snapshot that expired during a query from a damaged table. In both cases the query fails on a
//! missing file.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use super::Catalog;
use crate::error::{Error, Kind, Result, shell_quote};
use crate::table::TableFolder;
use crate::table::format::{Snapshot, SnapshotId};

/// The snapshots that have been opened through a catalog or one of its clones.
#[derive(Clone, Default)]
pub struct OpenedSnapshots(Arc<Mutex<Vec<OpenedSnapshot>>>);

#[derive(Clone)]
pub(super) struct OpenedSnapshot {
    pub folder: TableFolder,
    pub id: SnapshotId,
    /// `None` if the snapshot's own file could not be read.
    pub snapshot: Option<Snapshot>,
    /// Whether the user has asked for this specific version, for example with `AS OF` or `--tag`.
    pub is_time_travel: bool,
}

impl OpenedSnapshots {
    pub(super) fn add(&self, opened: OpenedSnapshot) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(opened);
    }

    fn list(&self) -> Vec<OpenedSnapshot> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl OpenedSnapshot {
    async fn is_removed(&self) -> Result<bool> {
        match &self.snapshot {
            Some(snapshot) => self.folder.has_removed(snapshot).await,
            None => Ok(self.folder.snapshots.retained_ids().await?.is_some_and(|ids| *ids.start() > self.id.0)),
        }
    }
}

/// If `error` is about a file of a snapshot that has been removed since it was opened, returns an error that says so.
pub async fn explain_expiry(catalog: &Catalog, error: &Error) -> Option<Error> {
    let (all, message) = (catalog.opened.list(), error.to_string());
    let is_affected = |opened: &&OpenedSnapshot| message.contains(&format!("{}/", opened.folder));
    let affected = Vec::from_iter(all.iter().filter(is_affected));
    for opened in affected {
        if error.kind() != Kind::Data || !opened.is_removed().await.unwrap_or(false) {
            continue;
        }
        let names = BTreeSet::from_iter(all.iter().map(|opened| opened.folder.id.to_string()));
        let help = match opened.is_time_travel {
            true => "that version is gone; keep another from expiring with `inlet table tag`, and read that tag".into(),
            false => tag_advice(catalog, names),
        };
        return Some(opened.folder.removed_snapshot_error(opened.id).help(help));
    }
    None
}

fn tag_advice(catalog: &Catalog, tables: BTreeSet<String>) -> String {
    // `inlet table tag` reads a list of names as globs. If a name contains a special character, the advice names no
    // table, so that all tables are tagged.
    let is_plain = |name: &String| name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c) || c == '.');
    let is_listable = |name: &String| is_plain(name) && name.matches('.').count() == 1;
    let tables = match tables.len() == 1 || tables.iter().all(is_listable) {
        true => format!(" {}", shell_quote(&Vec::from_iter(tables).join(","))),
        false => String::new(),
    };
    let (warehouse, tag) = (shell_quote(&catalog.warehouse.to_string()), format!("query-{}", catalog.env.now().0));
    format!(
        "keep the rows from expiring with `inlet table tag {warehouse}{tables} {tag} --retain 1d`, and try again with `--tag {tag}`"
    )
}
