//! The folder `.hoodie`, which holds Hudi's commits and inlet's own record of each of them, its *state*.
//!
//! Hudi names a commit after a time, so two processes could both commit on top of the same one. States are numbered
//! instead, and each is created only if it is absent, before its commit.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::environment::Millis;
use crate::error::Result;
use crate::storage::{Folder, numbers_in_names};
use crate::table::format::{DataFile, file_name};
use crate::table::views::corrupt_view_error;
use crate::table::views::state::Provenance;
use crate::table::{Layout, TableFolder};

pub const FOLDER: &str = ".hoodie";
pub const PROPERTIES_FILE: &str = "hoodie.properties";
/// Readers take every instant before the first commit for a committed one. This empty commit is never deleted, so there
/// is no such instant.
pub const FIRST_COMMIT_FILE: &str = "19700101000000000.commit";
const COMMIT_SUFFIX: &str = ".replacecommit";
const STATE_PREFIX: &str = "inlet-state-";
const RESERVATION_PREFIX: &str = "inlet-instant-";

/// The names of data files, by the path of their folder below the table's.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FileSet(BTreeMap<String, BTreeSet<String>>);

impl FileSet {
    pub fn insert(&mut self, folder: &str, name: &str) {
        self.0.entry(folder.to_owned()).or_default().insert(name.to_owned());
    }

    pub fn contains(&self, folder: &str, name: &str) -> bool {
        self.0.get(folder).is_some_and(|names| names.contains(name))
    }

    pub fn folders(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    /// Each file's folder and name.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter().flat_map(|(folder, names)| names.iter().map(move |name| (folder, name)))
    }

    pub fn instants(&self) -> BTreeSet<String> {
        self.iter().map(|(_, name)| instant_of(name).to_owned()).collect()
    }
}

/// The instant in the name of one of the view's files.
pub fn instant_of(name: &str) -> &str {
    file_name::id_and_instant(name).map_or("", |(_, instant)| instant)
}

pub fn instant_at(time: Millis) -> String {
    time.date_time().format("%Y%m%d%H%M%S%3f").to_string()
}

pub fn commit_file(instant: &str) -> String {
    format!("{instant}{COMMIT_SUFFIX}")
}

pub fn state_file(number: i64) -> String {
    format!("{STATE_PREFIX}{number}")
}

pub fn reservation_file(time: i64) -> String {
    format!("{RESERVATION_PREFIX}{time}")
}

/// The path of a data file's folder, relative to the table's folder.
pub fn folder_path(layout: &Layout, file: &DataFile) -> Result<String> {
    let mut names = layout.partition_path(file)?;
    names.push(file.bucket.folder_name());
    Ok(names.join("/"))
}

pub fn folder_at(table: &TableFolder, path: &str) -> Folder {
    path.split('/').fold(table.root.clone(), |folder, name| folder.child(name))
}

/// The view after one of its commits.
#[derive(Serialize, Deserialize)]
pub struct HudiState {
    pub number: i64,
    /// When the refresh began. The commit's instant is this time.
    pub time: Millis,
    pub provenance: Provenance,
    pub files: FileSet,
    /// Those of `files` that no snapshot has ever had. They are deleted with this state.
    pub copies: FileSet,
    /// The path of a file on whose name Hudi's readers fail.
    pub unreadable_file: Option<String>,
}

impl HudiState {
    pub fn instant(&self) -> String {
        instant_at(self.time)
    }
}

/// A listing of `.hoodie`.
pub struct Timeline {
    pub folder: Folder,
    pub names: Vec<String>,
}

impl Timeline {
    pub async fn list(table: &TableFolder) -> Result<Self> {
        let folder = table.root.child(FOLDER);
        Ok(Self { names: folder.file_names().await?, folder })
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.iter().any(|listed| listed == name)
    }

    /// The instants of the commits, oldest first, without that of [`FIRST_COMMIT_FILE`].
    pub fn instants(&self) -> BTreeSet<String> {
        self.names.iter().filter_map(|name| name.strip_suffix(COMMIT_SUFFIX)).map(String::from).collect()
    }

    pub fn state_numbers(&self) -> Vec<i64> {
        numbers_in_names(&self.names, STATE_PREFIX)
    }

    /// The times that refreshes have reserved for their instants, in ascending order.
    pub fn reservations(&self) -> Vec<i64> {
        numbers_in_names(&self.names, RESERVATION_PREFIX)
    }

    /// Reserves a time that is later than that of every earlier refresh. If two refreshes had the same instant, the
    /// commit of one would also show the files of the other.
    pub async fn reserve_time(&self, table: &TableFolder) -> Result<Millis> {
        let mut time = table.env.now().0.max(self.reservations().pop().unwrap_or(0) + 1);
        while !self.folder.create(&reservation_file(time), table.env.uuid().to_string()).await? {
            time += 1;
        }
        Ok(Millis(time))
    }

    /// Returns `None` if the state has been deleted since the listing.
    async fn read_state(&self, number: i64) -> Result<Option<HudiState>> {
        let name = state_file(number);
        let state = self.folder.read(&name).await?.map(|bytes| serde_json::from_slice(&bytes));
        state.transpose().map_err(|cause| corrupt_view_error(&self.folder, &name, cause))
    }

    /// All states, oldest first.
    pub async fn states(&self) -> Result<Vec<HudiState>> {
        let mut states = Vec::new();
        for number in self.state_numbers() {
            states.extend(self.read_state(number).await?);
        }
        Ok(states)
    }

    /// The state that readers see, which is the newest one that has its commit.
    pub async fn shown_state(&self) -> Result<Option<HudiState>> {
        for number in self.state_numbers().into_iter().rev() {
            if let Some(state) = self.read_state(number).await?
                && self.is_committed(&state)
            {
                return Ok(Some(state));
            }
        }
        Ok(None)
    }

    pub fn is_committed(&self, state: &HudiState) -> bool {
        self.has(&commit_file(&state.instant()))
    }

    /// Whether the folder has everything that readers need to find the state's files.
    pub fn is_complete(&self, state: &HudiState) -> bool {
        self.has(PROPERTIES_FILE)
            && self.has(FIRST_COMMIT_FILE)
            && self.is_committed(state)
            && state.files.instants().is_subset(&self.instants())
    }
}
