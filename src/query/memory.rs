//! Divides a query's memory budget among DataFusion's operators.
//!
//! The operators that can spill to disk get one share of the budget, and all others get a second share of the same
//! size. The rest is for the program, the open data files and the batches in transit, which DataFusion does not count.

use std::fmt;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::disk_manager::DiskManagerBuilder;
use datafusion::execution::memory_pool::{
    FairSpillPool, GreedyMemoryPool, MemoryConsumer, MemoryPool, MemoryReservation, UnboundedMemoryPool,
};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::prelude::SessionConfig;

use super::spill::UnnamedFiles;
use crate::units::MIB;

const PROGRAM_BYTES: usize = 48 * MIB;
const BYTES_PER_THREAD: usize = 128 * MIB;
/// How many batches of the full size a merge of spill files may read at once.
const BATCHES_PER_MERGE: usize = 8;

/// The memory of the whole process, in bytes.
#[derive(Clone, Copy)]
pub struct MemoryBudget(pub usize);

impl MemoryBudget {
    pub(super) fn session_config(self) -> SessionConfig {
        SessionConfig::new().with_target_partitions(self.threads()).with_sort_spill_reservation_bytes(0)
    }

    fn threads(self) -> usize {
        std::thread::available_parallelism().map_or(1, usize::from).min((self.0 / BYTES_PER_THREAD).max(2))
    }

    pub(super) fn runtime(self) -> Result<Arc<RuntimeEnv>> {
        let share = self.0.saturating_sub(PROGRAM_BYTES).max(self.0 / 2) / 16 * 5;
        let pool = SplitPool {
            spilling: FairSpillPool::new(share),
            others: GreedyMemoryPool::new(share),
            merges: UnboundedMemoryPool::default(),
        };
        let disk = DiskManagerBuilder::default().with_temp_file_factory(Arc::new(UnnamedFiles));
        RuntimeEnvBuilder::new().with_memory_pool(Arc::new(pool)).with_disk_manager_builder(disk).build_arc()
    }

    /// The size that a batch should not exceed.
    pub(super) fn batch_bytes(self) -> usize {
        self.0 / 128 / self.threads().max(2)
    }

    /// How many spill files one merge may read at once, if their batches have `batch_bytes` each.
    pub(super) fn files_per_merge(self, batch_bytes: usize) -> usize {
        (BATCHES_PER_MERGE * self.batch_bytes() / batch_bytes.max(1)).clamp(4, 16)
    }

    /// How many bytes of unusually wide rows a scan may have without making the query's batches shorter.
    pub(super) fn outlier_bytes(self) -> usize {
        self.0 / 32
    }
}

/// A pool in which different kinds of operators cannot take each other's memory. In DataFusion's own pools they can, and
/// a query then fails although spilling would have let it finish.
#[derive(Debug)]
struct SplitPool {
    spilling: FairSpillPool,
    others: GreedyMemoryPool,
    /// The merges of sorted batches, which are never refused. A merge either takes over the batches of a sort that
    /// held them before, or reads a [limited number](MemoryBudget::files_per_merge) of files.
    merges: UnboundedMemoryPool,
}

impl SplitPool {
    fn share_of(&self, consumer: &MemoryConsumer) -> &dyn MemoryPool {
        if consumer.can_spill() {
            &self.spilling
        } else if consumer.name().contains("Merge") {
            &self.merges
        } else {
            &self.others
        }
    }
}

impl fmt::Display for SplitPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} and {}", self.spilling, self.others)
    }
}

impl MemoryPool for SplitPool {
    fn name(&self) -> &str {
        "split"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.share_of(consumer).register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.share_of(consumer).unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        self.share_of(reservation.consumer()).grow(reservation, additional);
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.share_of(reservation.consumer()).shrink(reservation, bytes);
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        // An operator that holds nothing has nothing to spill, and its first batch is in memory already.
        if reservation.consumer().can_spill() && reservation.size() == 0 {
            self.grow(reservation, additional);
            return Ok(());
        }
        self.share_of(reservation.consumer()).try_grow(reservation, additional)
    }

    fn reserved(&self) -> usize {
        self.spilling.reserved() + self.merges.reserved() + self.others.reserved()
    }
}
