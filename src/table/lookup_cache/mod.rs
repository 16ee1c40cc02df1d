//! A cache that lets a checkpoint find a few rows in a large data file without reading that file again.
//!
//! Parquet is read a page of thousands of rows at a time, so a few hundred scattered rows cost nearly as much as the
//! whole file. A data file that is searched repeatedly therefore gets a [`LookupFile`] on the local disk. A data file
//! never changes, so its lookup file is never out of date. Deletion vectors do change, and are no part of a lookup file.
//!
//! Nothing depends on the cache. If a lookup file has no room, or cannot be written or read, the caller reads the data
//! file instead.

mod lookup_file;
mod space;
mod vectors;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

pub(super) use lookup_file::{LookupFile, LookupFileWriter, Searcher};
use space::Space;
pub(super) use vectors::VectorCache;

use super::format::DataFile;
use super::{Layout, Tree};
use crate::environment::{Environment, Millis};
use crate::units::MIB;

/// A data file with fewer rows than this and fewer bytes than [`MIN_FILE_BYTES`] is cheap enough to read each time.
const MIN_FILE_ROWS: i64 = 1024;
const MIN_FILE_BYTES: u64 = MIB as u64 / 4;
/// Data files below this size may not fill the cache, because a larger file saves more.
const SMALL_FILE_BYTES: u64 = 4 * MIB as u64;
/// A lookup file is built once searches have read this fraction of its data file's rows: 4 stands for a quarter.
const BUILD_AFTER_FRACTION: u64 = 4;
/// A search that wants one of this many rows, or more, gains too little from a lookup file.
const MIN_ROWS_PER_WANTED_ROW: u64 = 8;
/// After a failure, this much time passes before the same lookup file is built again.
const RETRY_PAUSE: Duration = Duration::from_secs(300);
/// Only a lookup file that has been unused for this long has to make room for another. So if the tables are larger than
/// the cache, they do not keep displacing each other's files.
const MIN_IDLE_TIME: Duration = Duration::from_secs(600);

/// The result of work on the cache. An error here never reaches the user.
pub(super) type CacheResult<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The cache that all tables of a pipeline share.
pub struct LookupCache {
    env: Environment,
    space: Arc<Space>,
    pub(super) vectors: Arc<VectorCache>,
    tables: Mutex<Vec<Weak<TableCache>>>,
    /// Lets tests with few rows use the cache.
    #[cfg(test)]
    pub caches_every_file: std::sync::atomic::AtomicBool,
}

/// One table's part of the cache. Dropping it deletes the table's lookup files.
pub(super) struct TableCache {
    shared: Arc<LookupCache>,
    entries: Mutex<HashMap<LookupId, Entry>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct LookupId {
    data_file: String,
    /// The ids and the types of the columns that the lookup file was built from.
    columns: String,
}

enum Entry {
    /// There is no lookup file yet, and searches have read this many rows of the data file.
    Unbuilt {
        rows_read: u64,
    },
    Built {
        file: Arc<LookupFile>,
        last_used: Millis,
    },
    Failed {
        at: Millis,
    },
}

/// The place in the cache for some columns of one data file.
pub(super) struct CacheSlot {
    table: Arc<TableCache>,
    id: LookupId,
    rows: u64,
    is_small: bool,
}

pub(super) enum SlotState {
    Built(Arc<LookupFile>),
    /// The caller should build the lookup file now, and [store](CacheSlot::store) the outcome.
    Due,
    Empty,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl LookupCache {
    /// `memory` is the budget of the whole process.
    pub fn new(disk_bytes: usize, memory: usize, env: &Environment) -> Arc<Self> {
        Arc::new(Self {
            env: env.clone(),
            space: Arc::new(Space::new(disk_bytes as u64, memory as u64 / 16)),
            vectors: Arc::new(VectorCache::new(memory / 64)),
            tables: Mutex::default(),
            #[cfg(test)]
            caches_every_file: Default::default(),
        })
    }

    pub(super) fn add_table(self: &Arc<Self>) -> Arc<TableCache> {
        let table = Arc::new(TableCache { shared: self.clone(), entries: Mutex::default() });
        let mut tables = lock(&self.tables);
        tables.retain(|table| table.strong_count() > 0);
        tables.push(Arc::downgrade(&table));
        table
    }

    /// Deletes the lookup files that have not been used lately. Returns whether there were any.
    fn delete_idle_files(&self) -> bool {
        let (now, tables) = (self.env.now(), Vec::from_iter(lock(&self.tables).iter().filter_map(Weak::upgrade)));
        let is_idle =
            |entry: &Entry| matches!(entry, Entry::Built { last_used, .. } if now.since(*last_used) >= MIN_IDLE_TIME);
        let deleted = tables.iter().map(|table| lock(&table.entries).extract_if(|_, entry| is_idle(entry)).count());
        deleted.sum::<usize>() > 0
    }

    fn ignores_thresholds(&self) -> bool {
        #[cfg(test)]
        if self.caches_every_file.load(std::sync::atomic::Ordering::Relaxed) {
            return true;
        }
        false
    }

    /// Every lookup file, so that a test can measure or damage them.
    #[cfg(test)]
    pub fn files_on_disk(&self) -> Vec<std::fs::File> {
        let mut files = Vec::new();
        for table in lock(&self.tables).iter().filter_map(Weak::upgrade) {
            for entry in lock(&table.entries).values() {
                if let Entry::Built { file, .. } = entry {
                    files.push(file.handle());
                }
            }
        }
        files
    }
}

impl TableCache {
    /// Deletes the lookup files of all data files that are not in `tree`.
    pub fn keep_only(&self, tree: &Tree) {
        let mut entries = lock(&self.entries);
        if !entries.is_empty() {
            let names: HashSet<&String> = tree.files().map(|file| &file.name).collect();
            entries.retain(|id, _| names.contains(&id.data_file));
        }
    }
}

impl CacheSlot {
    /// The slot for these columns of `file`, or `None` if the table has no cache or the file is too small to need it.
    pub fn of(layout: &Layout, file: &DataFile, columns: &[usize]) -> Option<Self> {
        let table = layout.folder.lookup_cache.as_ref()?;
        if file.rows < MIN_FILE_ROWS && file.size < MIN_FILE_BYTES && !table.shared.ignores_thresholds() {
            return None;
        }
        let fields = columns.iter().map(|column| &layout.schema.fields[*column]);
        let columns = Vec::from_iter(fields.map(|field| format!("{} {}", field.id, field.declared))).join(",");
        Some(Self {
            table: table.clone(),
            id: LookupId { data_file: file.name.clone(), columns },
            rows: file.rows.max(0) as u64,
            is_small: file.size < SMALL_FILE_BYTES,
        })
    }

    pub fn state(&self) -> SlotState {
        let now = self.table.shared.env.now();
        let mut entries = lock(&self.table.entries);
        let Some(entry) = entries.get_mut(&self.id) else { return SlotState::Empty };
        let is_due = match entry {
            Entry::Built { file, last_used } => {
                *last_used = now;
                return SlotState::Built(file.clone());
            }
            Entry::Unbuilt { rows_read } => *rows_read * BUILD_AFTER_FRACTION >= self.rows,
            Entry::Failed { at } => now.since(*at) >= RETRY_PAUSE,
        };
        if !is_due {
            return SlotState::Empty;
        }
        // Until the caller has stored its outcome, no other search builds the same file.
        *entry = Entry::Failed { at: now };
        SlotState::Due
    }

    /// Notes that a search for `wanted_rows` rows has to read `rows_read` rows of the data file.
    pub fn count_search(&self, wanted_rows: usize, rows_read: u64) {
        if wanted_rows as u64 * MIN_ROWS_PER_WANTED_ROW > rows_read && !self.table.shared.ignores_thresholds() {
            return;
        }
        let mut entries = lock(&self.table.entries);
        let entry = entries.entry(self.id.clone()).or_insert(Entry::Unbuilt { rows_read: 0 });
        if let Entry::Unbuilt { rows_read: total } = entry {
            *total += rows_read;
        }
    }

    /// Starts the lookup file. Files with the values of rows, and those of small data files, may not fill the cache. So
    /// some room is left for the keys of large data files, which save the most for their size.
    pub fn start_file(&self, has_values: bool) -> CacheResult<LookupFileWriter> {
        let (file, reservation) = self.table.shared.space.create_file(has_values || self.is_small)?;
        Ok(LookupFileWriter::new(file, reservation))
    }

    /// Stores the outcome of building the lookup file, and returns that file.
    pub fn store(&self, outcome: CacheResult<LookupFile>) -> Option<Arc<LookupFile>> {
        let shared = &self.table.shared;
        match outcome {
            Ok(file) => {
                let file = Arc::new(file);
                let entry = Entry::Built { file: file.clone(), last_used: shared.env.now() };
                lock(&self.table.entries).insert(self.id.clone(), entry);
                Some(file)
            }
            Err(error) => {
                self.discard(&*error);
                if shared.delete_idle_files() {
                    lock(&self.table.entries).remove(&self.id);
                }
                None
            }
        }
    }

    /// Empties the slot after a failure.
    pub fn discard(&self, cause: &dyn std::error::Error) {
        tracing::debug!("reading {} without the lookup cache: {cause}", self.id.data_file);
        lock(&self.table.entries).insert(self.id.clone(), Entry::Failed { at: self.table.shared.env.now() });
    }
}
