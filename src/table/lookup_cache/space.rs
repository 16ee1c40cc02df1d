//! Creates the cache's temporary files, and limits their number, their size and the memory of their indexes.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::{CacheResult, lock};

/// Each lookup file stays open, and many systems allow a process only 1,024 open files.
const MAX_FILES: u64 = 256;
/// The cache takes at most this fraction of the space that would be free without it: 4 stands for a quarter.
const FREE_SPACE_FRACTION: u64 = 4;
const NO_ROOM: &str = "the cache has no room";

#[derive(Clone, Copy, Default)]
struct Usage {
    files: u64,
    disk_bytes: u64,
    memory_bytes: u64,
}

pub struct Space {
    limit: Usage,
    used: Mutex<Usage>,
}

/// What one lookup file takes of the [`Space`]. Dropping it frees that much.
pub struct Reservation {
    space: Arc<Space>,
    held: Usage,
    /// This file may grow only while all files together stay within this.
    limit: Usage,
}

impl Space {
    pub fn new(disk_bytes: u64, memory_bytes: u64) -> Self {
        Self { limit: Usage { files: MAX_FILES, disk_bytes, memory_bytes }, used: Mutex::default() }
    }

    /// Creates a file that has no name, so that the system deletes it however the process ends. With `leaves_room`, the
    /// file has to leave a quarter of each limit to others.
    pub fn create_file(self: &Arc<Self>, leaves_room: bool) -> CacheResult<(File, Reservation)> {
        if self.limit.disk_bytes == 0 {
            return Err(NO_ROOM.into());
        }
        let file = create_unnamed_file()?;
        let mut disk_bytes = (free_bytes(&file)? + lock(&self.used).disk_bytes) / FREE_SPACE_FRACTION;
        if is_in_memory(&file) {
            disk_bytes = disk_bytes.min(self.limit.memory_bytes);
        }
        let share = |limit: u64| if leaves_room { limit / 4 * 3 } else { limit };
        let limit = Usage {
            files: share(self.limit.files),
            disk_bytes: share(disk_bytes.min(self.limit.disk_bytes)),
            memory_bytes: share(self.limit.memory_bytes),
        };
        let mut reservation = Reservation { space: self.clone(), held: Usage::default(), limit };
        reservation.add(Usage { files: 1, ..Usage::default() })?;
        Ok((file, reservation))
    }
}

impl Reservation {
    pub fn grow(&mut self, disk_bytes: usize, memory_bytes: usize) -> CacheResult<()> {
        self.add(Usage { files: 0, disk_bytes: disk_bytes as u64, memory_bytes: memory_bytes as u64 })
    }

    /// Fails unless this many more bytes would fit on the disk.
    pub fn check_room_for(&self, disk_bytes: u64) -> CacheResult<()> {
        let used = lock(&self.space.used).disk_bytes;
        if used.saturating_add(disk_bytes) > self.limit.disk_bytes { Err(NO_ROOM.into()) } else { Ok(()) }
    }

    /// Reserves memory that the file can do without, if that leaves half of the memory to others.
    pub fn grow_if_plentiful(&mut self, memory_bytes: usize) -> bool {
        let used = lock(&self.space.used).memory_bytes;
        used + memory_bytes as u64 <= self.limit.memory_bytes / 2 && self.grow(0, memory_bytes).is_ok()
    }

    fn add(&mut self, more: Usage) -> CacheResult<()> {
        let mut used = lock(&self.space.used);
        let (total, limit) = (used.plus(more), self.limit);
        if total.files > limit.files || total.disk_bytes > limit.disk_bytes || total.memory_bytes > limit.memory_bytes {
            return Err(NO_ROOM.into());
        }
        *used = total;
        self.held = self.held.plus(more);
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut used = lock(&self.space.used);
        used.files -= self.held.files;
        used.disk_bytes -= self.held.disk_bytes;
        used.memory_bytes -= self.held.memory_bytes;
    }
}

impl Usage {
    fn plus(self, other: Self) -> Self {
        Self {
            files: self.files + other.files,
            disk_bytes: self.disk_bytes + other.disk_bytes,
            memory_bytes: self.memory_bytes + other.memory_bytes,
        }
    }
}

/// Creates a file in `$TMPDIR`. If that is not set, the file is in `/tmp` or `/var/tmp`, and preferably on a disk.
fn create_unnamed_file() -> io::Result<File> {
    if let Some(folder) = std::env::var_os("TMPDIR").filter(|folder| !folder.is_empty()) {
        return tempfile::tempfile_in(PathBuf::from(folder));
    }
    match tempfile::tempfile_in("/tmp") {
        Ok(file) if !is_in_memory(&file) => Ok(file),
        first_choice => tempfile::tempfile_in("/var/tmp").or(first_choice),
    }
}

#[expect(unsafe_code, reason = "the standard library has no `fstatfs`")]
fn file_system_of(file: &File) -> io::Result<libc::statfs> {
    let mut facts = MaybeUninit::<libc::statfs>::zeroed();
    // SAFETY: the descriptor is open, and the struct has only integers, so it is valid whatever the call has written.
    let (status, facts) = unsafe { (libc::fstatfs(file.as_raw_fd(), facts.as_mut_ptr()), facts.assume_init()) };
    if status == 0 { Ok(facts) } else { Err(io::Error::last_os_error()) }
}

fn free_bytes(file: &File) -> io::Result<u64> {
    let facts = file_system_of(file)?;
    Ok(facts.f_bavail.saturating_mul(facts.f_bsize as u64).min(u64::MAX / 2))
}

/// Whether the file is on Linux's tmpfs, where its contents count against the process's memory limit.
fn is_in_memory(file: &File) -> bool {
    const TMPFS_MAGIC: i128 = 0x0102_1994;
    file_system_of(file).is_ok_and(|facts| i128::from(facts.f_type) == TMPFS_MAGIC)
}
