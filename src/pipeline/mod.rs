//! The engine. It moves changes from one source to one sink, and takes checkpoints that survive any crash.
//!
//! Start reading at [`run`], which runs one [`session`] after another. The [`journal`] stores the checkpoints, and
//! [`table_states`] decides which tables are copied again, and which are set aside.

mod data_age;
mod dead_letters;
mod definition;
mod flink_conf;
mod forget;
mod heartbeat_task;
pub mod journal;
mod lease;
mod membership;
mod metrics;
pub mod orphans;
mod ownership;
mod preflight;
mod progress;
mod reported_state;
mod rest;
mod retries;
mod run;
mod session;
mod set_aside;
mod table_states;
mod teardown;
mod warehouse_copies;

pub use data_age::DataAge;
pub use definition::Definition;
pub use forget::forget;
pub use lease::{repair_table, with_maintenance_lease};
pub use metrics::{Activity, ProcessMetrics, Sample};
pub use ownership::{check_ownership, find_ownership_problems};
pub use preflight::run_preflight_checks;
pub use progress::{Progress, Report, SetAsideTable};
pub use reported_state::reported_state;
pub use run::run;
pub use teardown::tear_down;
