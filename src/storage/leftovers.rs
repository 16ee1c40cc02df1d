//! Finds and removes what a file system has besides its files. A file system is a local disk or HDFS.
//!
//! A file is written under a name that ends in `#N` and is then renamed, so a killed process can leave such unfinished
//! files behind. A folder also stays behind after its last file has been deleted.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use futures::TryStreamExt;
use hdfs_native::client::FileStatus;
use object_store::local::LocalFileSystem;

use super::hdfs::entry_name;
use super::location::StoreKind;
use super::{Folder, ListedFile};
use crate::environment::Millis;
use crate::error::Result;

pub(super) fn is_unfinished(name: &str) -> bool {
    name.rsplit_once('#').is_some_and(|(_, number)| number.parse::<u64>().is_ok())
}

impl ListedFile {
    pub fn is_unfinished(&self) -> bool {
        is_unfinished(&self.name)
    }

    /// The name that the file has, or would have had if it had been finished.
    pub fn final_name(&self) -> &str {
        match self.name.rsplit_once('#').filter(|_| self.is_unfinished()) {
            // On HDFS, an unfinished file is also hidden by a dot.
            Some((name, _)) => name.strip_prefix('.').unwrap_or(name),
            None => &self.name,
        }
    }
}

/// A subfolder or an unfinished file.
struct Entry {
    name: String,
    is_folder: bool,
    size: u64,
    modified: Millis,
}

impl Folder {
    fn local_path(&self) -> Option<PathBuf> {
        LocalFileSystem::new().path_to_filesystem(&self.path).ok().filter(|_| !self.is_remote())
    }

    async fn subfolders_and_unfinished_files(&self) -> Result<Vec<Entry>> {
        if let StoreKind::Hdfs(hdfs) = &self.store.kind {
            let listed = hdfs.entries(&self.path, false).try_collect::<Vec<_>>().await;
            let listed = listed.map_err(|error| self.operation_error("list", "", &error))?;
            return Ok(listed.iter().filter_map(hdfs_entry).collect());
        }
        let Some(path) = self.local_path() else { return Ok(Vec::new()) };
        ignore_not_found(local_entries(&path).await).map_err(|error| self.operation_error("list", "", &error))
    }

    /// Removes the folder itself, unless it is missing or has any entry.
    async fn remove_folder(&self) -> Result<()> {
        if let StoreKind::Hdfs(hdfs) = &self.store.kind {
            return hdfs
                .remove_empty_folder(&self.path)
                .await
                .map_err(|error| self.operation_error("delete", "", &error));
        }
        let Some(path) = self.local_path() else { return Ok(()) };
        match tokio::fs::remove_dir(path).await {
            // `NotADirectory` means that the path is a symbolic link to a folder. The link is kept.
            Err(error) if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::NotADirectory) => Ok(()),
            outcome => ignore_not_found(outcome).map_err(|error| self.operation_error("delete", "", &error)),
        }
    }

    /// Lists the unfinished files in this folder, at any depth. The list is empty for an object store.
    pub async fn unfinished_uploads(&self) -> Result<Vec<ListedFile>> {
        let (mut found, mut unvisited) = (Vec::new(), vec![(self.clone(), Vec::new())]);
        while let Some((folder, parents)) = unvisited.pop() {
            for Entry { name, is_folder, size, modified } in folder.subfolders_and_unfinished_files().await? {
                if is_folder {
                    unvisited.push((folder.child(&name), [&parents[..], &[name]].concat()));
                } else {
                    found.push(ListedFile { folder: folder.clone(), parents: parents.clone(), name, size, modified });
                }
            }
        }
        Ok(found)
    }

    /// Removes the folders below this one that hold no file at any depth. `may_remove` is called for each folder, with
    /// the segments of its relative path and its modification time. A folder that it rejects is not searched.
    pub async fn remove_empty_folders(&self, may_remove: impl Fn(&[String], Millis) -> bool) -> Result<()> {
        let (mut found, mut unvisited) = (Vec::new(), vec![(self.clone(), Vec::new())]);
        while let Some((folder, parents)) = unvisited.pop() {
            for entry in folder.subfolders_and_unfinished_files().await? {
                let (child, names) = (folder.child(&entry.name), [&parents[..], &[entry.name]].concat());
                if entry.is_folder && may_remove(&names, entry.modified) {
                    found.push(child.clone());
                    unvisited.push((child, names));
                }
            }
        }
        // A folder was found before those in it, so this order removes it after them.
        while let Some(folder) = found.pop() {
            folder.remove_folder().await?;
        }
        Ok(())
    }

    /// Removes the folders at and below this one that hold no file at any depth.
    pub async fn remove_if_empty(&self) -> Result<()> {
        self.remove_empty_folders(|_, _| true).await?;
        self.remove_folder().await
    }

    /// Deletes a file, finished or not.
    pub async fn delete_listed(&self, name: &str) -> Result<()> {
        match self.local_path().filter(|_| is_unfinished(name)) {
            Some(path) => ignore_not_found(tokio::fs::remove_file(path.join(name)).await)
                .map_err(|error| self.operation_error("delete", name, &error)),
            None => self.delete(name).await,
        }
    }
}

fn hdfs_entry(status: &FileStatus) -> Option<Entry> {
    let (name, modified) = (entry_name(status), Millis(status.modification_time as i64));
    let entry = || Entry { name: name.to_owned(), is_folder: status.isdir, size: status.length as u64, modified };
    (status.isdir || is_unfinished(name)).then(entry)
}

async fn local_entries(path: &Path) -> io::Result<Vec<Entry>> {
    let (mut found, mut entries) = (Vec::new(), tokio::fs::read_dir(path).await?);
    while let Some(entry) = entries.next_entry().await? {
        let (name, is_folder) = (entry.file_name().to_string_lossy().into_owned(), entry.file_type().await?.is_dir());
        if (is_folder || is_unfinished(&name))
            && let Some(metadata) = ignore_not_found(entry.metadata().await.map(Some))?
        {
            let modified = metadata.modified()?.duration_since(UNIX_EPOCH).map_or(0, |age| age.as_millis() as i64);
            found.push(Entry { name, is_folder, size: metadata.len(), modified: Millis(modified) });
        }
    }
    Ok(found)
}

fn ignore_not_found<T: Default>(outcome: io::Result<T>) -> io::Result<T> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(T::default()) } else { Err(error) })
}
