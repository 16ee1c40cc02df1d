//! Tunes mimalloc, which the binary allocates with, to the memory budget.

use std::ffi::c_long;

use libmimalloc_sys::{mi_collect, mi_option_get, mi_option_set, mi_option_t};

use crate::units::MIB;

/// The bindings have no name for it.
const PURGE_DELAY: mi_option_t = 15;
const DEFAULT_MILLIS: c_long = 1000;
const AMPLE_BUDGET: usize = 384 * MIB;

/// Freed pages are kept for a second, which at full speed is about 100 MiB. Giving them back at once costs a tenth
/// more CPU time, so only a small budget asks for that. `MIMALLOC_PURGE_DELAY` has the last word.
#[expect(unsafe_code, reason = "the option has no safe setter")]
pub fn fit_to(budget: usize) {
    // SAFETY: the option is one word, which other threads only read, and for which both values are valid.
    unsafe {
        if budget < AMPLE_BUDGET && mi_option_get(PURGE_DELAY) == DEFAULT_MILLIS {
            mi_option_set(PURGE_DELAY, 0);
        }
    }
}

/// A thread keeps its empty pages for itself, which adds up over a pool of a hundred that take turns.
#[expect(unsafe_code, reason = "the call has no safe binding")]
pub fn release_pages_of_this_thread() {
    // SAFETY: it has no preconditions, and touches no block that is in use.
    unsafe { mi_collect(false) }
}
