//! Divides a query's memory budget among DataFusion's operators.
//!
//! The operators that can spill to disk get one share of the budget, and all others get a second share of the same
//! size. The rest is for the program, the open data files and the batches in transit, which DataFusion does not count.

use std::fmt;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::disk_manager::DiskManagerBuilder;
use datafusion::execution::memory_pool::{
    FairSpillPool, GreedyMemoryPool, MemoryConsumer, MemoryPool, MemoryReservation,
};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::prelude::SessionConfig;

use super::spill::UnnamedFiles;
use crate::units::MIB;

const PROGRAM_BYTES: usize = 48 * MIB;
const BYTES_PER_THREAD: usize = 128 * MIB;
/// Without a limit, the first merge of spill files would take the memory that the query's other merges need.
const MAX_FILES_PER_MERGE: usize = 8;

/// The memory of the whole process, in bytes.
#[derive(Clone, Copy)]
pub struct MemoryBudget(pub usize);

impl MemoryBudget {
    pub(super) fn session_config(self) -> SessionConfig {
        let config = SessionConfig::new();
        let threads = config.target_partitions().min((self.0 / BYTES_PER_THREAD).max(2));
        config.with_target_partitions(threads).with_sort_spill_reservation_bytes(self.0 / 64)
    }

    pub(super) fn runtime(self) -> Result<Arc<RuntimeEnv>> {
        let share = self.0.saturating_sub(PROGRAM_BYTES).max(self.0 / 2) / 16 * 5;
        let pool = SplitPool {
            spilling: FairSpillPool::new(share),
            others: GreedyMemoryPool::new(share),
            guaranteed_bytes: self.0 / 32,
        };
        let disk = DiskManagerBuilder::default()
            .with_temp_file_factory(Arc::new(UnnamedFiles))
            .with_max_spill_merge_fan_in(MAX_FILES_PER_MERGE);
        RuntimeEnvBuilder::new().with_memory_pool(Arc::new(pool)).with_disk_manager_builder(disk).build_arc()
    }

    /// The size that a batch should not exceed.
    pub(super) fn batch_bytes(self) -> usize {
        self.0 / 256
    }

    /// How many bytes of unusually wide rows a scan may have without making the query's batches shorter.
    pub(super) fn outlier_bytes(self) -> usize {
        self.0 / 32
    }
}

/// A pool in which the two kinds of operators cannot take each other's memory. In DataFusion's own pools they can, and
/// a query then fails although spilling would have let it finish.
#[derive(Debug)]
struct SplitPool {
    spilling: FairSpillPool,
    others: GreedyMemoryPool,
    /// What an operator that cannot spill gets even if its share is used up. It is enough to merge a few batches.
    guaranteed_bytes: usize,
}

impl SplitPool {
    fn share_of(&self, consumer: &MemoryConsumer) -> &dyn MemoryPool {
        if consumer.can_spill() { &self.spilling } else { &self.others }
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
        let is_guaranteed = match reservation.consumer().can_spill() {
            // An operator that holds nothing has nothing to spill, and its first batch is in memory already.
            true => reservation.size() == 0,
            false => reservation.size() + additional <= self.guaranteed_bytes,
        };
        if !is_guaranteed {
            return self.share_of(reservation.consumer()).try_grow(reservation, additional);
        }
        self.grow(reservation, additional);
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.spilling.reserved() + self.others.reserved()
    }
}
