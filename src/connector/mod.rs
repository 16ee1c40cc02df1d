//! The contracts through which the pipeline drives sources and sinks, with the types that they name.
//!
//! A connector has a [descriptor](SourceDescriptor), and implements [`Source`] or [`Sink`]. It may also have optional
//! capabilities, each of which is a separate trait. `docs/extending.md` shows how to add a connector.

mod backoff;
mod descriptor;
mod findings;
mod footprint;
mod gauges;
mod group;
mod inspection;
mod limits;
mod link;
pub mod masks;
mod registry;
mod selection;
mod sink;
mod sink_capabilities;
mod source;
mod table_snapshot;
mod warehouse;

pub use backoff::Backoff;
pub use descriptor::{Defaults, SinkDescriptor, SourceDescriptor, UrlForm};
pub use findings::{Finding, Findings};
pub use footprint::{Footprint, Holding, Home, Owner, Whereabouts};
pub use gauges::Gauges;
pub use group::{Assignment, ConsumerGroups, GroupCommits, Member, Merged, Reach, Role};
pub use inspection::{Bound, Inspected, Inspection, Inspector, LogEnd, Piece, Reading, Starts};
pub use limits::Limits;
pub use link::{ChangeSender, Control, Link, Message, Request, Requests, Start, TableRequest};
pub use registry::Registry;
pub use selection::{Globs, Patterns, Selection};
pub use sink::{Sink, SinkConfig, SinkContext};
pub use sink_capabilities::{
    CatchUp, History, Known, Maintenance, PARTITION, STAGING, SinkCatalog, Staging, TableOptions,
};
pub use source::{Naming, Source, SourceCatalog, SourceProperties, Surveyed};
pub use table_snapshot::{SinkPhase, TableSize, TableSnapshot, TableState, ViewsStatus};
pub use warehouse::{DryRun, Mark, ReopenedSink, TableRules, Warehouse};
