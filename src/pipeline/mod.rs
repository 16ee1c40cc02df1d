//! The engine: moves changes from one source to one sink, and cuts checkpoints that survive any crash.

mod admission;
mod definition;
mod heartbeat_task;
pub mod journal;
mod lease;
mod membership;
mod metrics;
pub mod orphans;
mod ownership;
mod progress;
mod run;
mod session;
mod teardown;
mod warehouse_copies;

pub use admission::admit;
pub use definition::Definition;
pub use lease::{repair_table, with_maintenance_lease};
pub use metrics::{Activity, ProcessMetrics, Sample};
pub use ownership::{check_ownership, examine_ownership};
pub use progress::{Progress, Report};
pub use run::run;
pub use teardown::tear_down;
