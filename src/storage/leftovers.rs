//! Finds and removes what the `object_store` crate does not list on a local disk.
//!
//! The crate writes a file as `name#N` and then renames it, so a killed process can leave such unfinished files behind.
//! A folder also stays behind after its last file has been deleted.

use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use object_store::local::LocalFileSystem;

use super::{Folder, ListedFile};
use crate::environment::Millis;
use crate::error::Result;

fn is_unfinished(name: &str) -> bool {
    name.rsplit_once('#').is_some_and(|(_, number)| number.parse::<u64>().is_ok())
}

impl ListedFile {
    pub fn is_unfinished(&self) -> bool {
        is_unfinished(&self.name)
    }
}

impl Folder {
    fn local_path(&self) -> Option<PathBuf> {
        LocalFileSystem::new().path_to_filesystem(&self.path).ok().filter(|_| self.store.is_on_disk)
    }

    /// Lists the unfinished files in this folder, at any depth. The list is empty for an object store.
    pub async fn unfinished_uploads(&self) -> Result<Vec<ListedFile>> {
        let (mut found, mut unvisited) = (Vec::new(), vec![(self.clone(), Vec::new())]);
        while let Some((folder, parents)) = unvisited.pop() {
            let Some(path) = folder.local_path() else { continue };
            let visit = async {
                let mut entries = tokio::fs::read_dir(path).await?;
                while let Some(entry) = entries.next_entry().await? {
                    let name = entry.file_name().to_string_lossy().into_owned();
                    if entry.file_type().await?.is_dir() {
                        unvisited.push((folder.child(&name), [&parents[..], &[name]].concat()));
                    } else if is_unfinished(&name)
                        && let Ok(metadata) = entry.metadata().await
                    {
                        let modified = modified_time(&metadata)?;
                        found.push(ListedFile {
                            folder: folder.clone(),
                            parents: parents.clone(),
                            name,
                            size: metadata.len(),
                            modified,
                        });
                    }
                }
                Ok(())
            };
            ignore_not_found(visit.await).map_err(|error| folder.operation_error("list", "", &error))?;
        }
        Ok(found)
    }

    /// Removes the folders below this one that hold no file at any depth. `may_remove` is called for each folder, with
    /// the segments of its relative path and its modification time. A folder that it rejects is not searched.
    pub async fn remove_empty_folders(&self, may_remove: impl Fn(&[String], Millis) -> bool) -> Result<()> {
        let Some(root) = self.local_path() else { return Ok(()) };
        let (mut found, mut unvisited) = (Vec::new(), vec![(root, Vec::new())]);
        while let Some((path, parents)) = unvisited.pop() {
            let visit = async {
                let mut entries = tokio::fs::read_dir(path).await?;
                while let Some(entry) = entries.next_entry().await? {
                    let names = [&parents[..], &[entry.file_name().to_string_lossy().into_owned()]].concat();
                    if entry.file_type().await?.is_dir() && may_remove(&names, modified_time(&entry.metadata().await?)?)
                    {
                        found.push(entry.path());
                        unvisited.push((entry.path(), names));
                    }
                }
                Ok(())
            };
            ignore_not_found(visit.await).map_err(|error| self.operation_error("list", "", &error))?;
        }
        // A folder was found before those in it, so this order removes it after them.
        for path in found.into_iter().rev() {
            match tokio::fs::remove_dir(path).await {
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {}
                outcome => ignore_not_found(outcome).map_err(|error| self.operation_error("delete", "", &error))?,
            }
        }
        Ok(())
    }

    /// Removes the folders at and below this one that hold no file at any depth.
    pub async fn remove_if_empty(&self) -> Result<()> {
        self.remove_empty_folders(|_, _| true).await?;
        let Some(path) = self.local_path() else { return Ok(()) };
        match tokio::fs::remove_dir(path).await {
            // `NotADirectory` means that the path is a symbolic link to a folder. The link is kept.
            Err(error) if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::NotADirectory) => Ok(()),
            outcome => ignore_not_found(outcome).map_err(|error| self.operation_error("delete", "", &error)),
        }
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

fn modified_time(metadata: &Metadata) -> io::Result<Millis> {
    Ok(Millis(metadata.modified()?.duration_since(UNIX_EPOCH).map_or(0, |age| age.as_millis() as i64)))
}

fn ignore_not_found(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
