//! The contracts through which the pipeline drives sources and sinks, with the types that they name.

mod backoff;
mod findings;
mod footprint;
mod inspection;
mod limits;
mod link;
pub mod masks;
mod selection;
mod sink;
mod source;
mod table_snapshot;

pub use backoff::Backoff;
pub use findings::{Finding, Findings};
pub use footprint::{Footprint, Holding, Home, Owner, Whereabouts};
pub use inspection::{Bound, Inspected, Inspection, LogEnd, Piece, Reading, Starts};
pub use limits::Limits;
pub use link::{ChangeSender, Control, Gauges, Link, Message, Request, Requests, Start};
pub use selection::{Globs, Patterns, Selection};
pub use sink::{CatchUp, Known, Reach, Role, STAGING, Sink, SinkContext};
pub use source::{Defaults, Naming, Source, Surveyed};
pub use table_snapshot::{TableSize, TableSnapshot, TableState, ViewsStatus};
