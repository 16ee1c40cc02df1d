//! The engine: moves changes from one source to one sink, and cuts checkpoints that survive any crash.

mod admission;
mod copies;
mod definition;
mod heart;
pub mod journal;
mod loan;
pub mod orphans;
mod ownership;
mod progress;
mod run;
mod seat;
mod session;
mod teardown;
mod vitals;

pub use admission::admit;
pub use definition::Definition;
pub use loan::{borrowing, mending};
pub use ownership::{check_ownership, examine_ownership};
pub use progress::{Progress, Report};
pub use run::run;
pub use teardown::tear_down;
pub use vitals::{Activity, Sample, Vitals};
