use std::ffi::{CStr, c_char};

// Column buffers come in every size, and are often freed by a different thread than the one that allocated them. An
// allocator that keeps pages for each thread and size, such as mimalloc or glibc's, then holds up to four times the
// memory that is in use.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// jemalloc's options, which `MALLOC_CONF` can override. With one arena, every thread can reuse what another has freed.
/// A thread caches only small blocks, because a checkpoint of many tables uses a hundred threads for file I/O, and each
/// would otherwise keep 2 MiB.
const OPTIONS: &CStr = c"narenas:1,oversize_threshold:0,tcache_max:1024,dirty_decay_ms:2000";

#[expect(unsafe_code, reason = "jemalloc reads this symbol before `main`")]
#[cfg_attr(not(target_vendor = "apple"), unsafe(export_name = "malloc_conf"))]
#[cfg_attr(target_vendor = "apple", unsafe(export_name = "_rjem_malloc_conf"))]
// SAFETY: the pointer is to the start of a static C string.
static MALLOC_CONF: &c_char = unsafe { &*OPTIONS.as_ptr() };

fn main() -> std::process::ExitCode {
    inlet::main()
}
