//! Tunes jemalloc, which the binary allocates with, to the memory budget.

use crate::units::MIB;

const SMALL_BUDGET_LIMIT: usize = 384 * MIB;
const SHORT_DECAY_MILLIS: isize = 200;

/// `main.rs` tells jemalloc to keep freed pages for two seconds, so that it can reuse them. Returning them sooner costs
/// CPU time, so this function shortens the delay only for a small budget.
#[expect(unsafe_code, reason = "the option has no safe setter")]
pub fn tune_for_budget(budget: usize) {
    if budget >= SMALL_BUDGET_LIMIT || std::env::var_os("MALLOC_CONF").is_some() {
        return;
    }
    // SAFETY: the option is an `ssize_t`.
    if let Err(error) = unsafe { tikv_jemalloc_ctl::raw::write(b"arena.0.dirty_decay_ms\0", SHORT_DECAY_MILLIS) } {
        tracing::warn!("cannot tune the allocator, so memory may exceed the budget: {error}");
    }
}
