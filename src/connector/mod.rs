//! The contracts through which the pipeline drives sources and sinks, with the types that they name.
//!
//! A connector has a [descriptor](SourceDescriptor), and implements [`Source`] or [`Sink`]. It may also have optional
//! capabilities, each of which is a separate trait. `docs/extending.md` shows how to add a connector.

mod backoff;
mod copy_connections;
mod descriptor;
mod findings;
mod group;
mod inspection;
mod lag;
mod limits;
mod link;
pub mod masks;
mod outside_catalogs;
mod registry;
mod selection;
mod server_resources;
mod set_aside;
mod sink;
mod sink_capabilities;
mod source;
mod source_metrics;
mod table_snapshot;
mod table_waits;
mod warehouse;

pub use backoff::Backoff;
pub use copy_connections::{ConnectionWaiter, CopyConnections};
pub use descriptor::{ConnectorDefaults, SinkDescriptor, SourceDescriptor, UrlForm};
pub use findings::{Finding, Findings, Severity};
pub use group::{Assignment, CommitScope, ConsumerGroups, GroupCommits, MaintenanceShare, Member, MergedState, Role};
pub use inspection::{InspectedTable, Inspection, Inspector, KeyBound, LogEndCheck, RangeScan, RangeStarts, ScanItem};
pub use lag::LagTracker;
pub use limits::Limits;
pub use link::{BarrierRequest, ChangeSender, Control, Link, Message, Requests, SourceContext, TableRequest};
pub use outside_catalogs::{CatalogProblem, CatalogState, OutsideCatalogs};
pub use registry::Registry;
pub use selection::{Globs, Patterns, Selection};
pub use server_resources::{
    CheckpointLocation, ReplicationResources, ResourceOwner, ServerResources, WarehouseLocation,
};
pub use set_aside::SetAside;
pub use sink::{Sink, SinkConfig, SinkContext, WholeRowsRequest};
pub use sink_capabilities::{
    CatchUp, Maintenance, PARTITION_OPTION, RowRetention, RowReuse, STAGING_DATABASE, SinkCatalog, SinkTableInfo,
    Staging, TableOptions,
};
pub use source::{DiscoveredTable, Source, SourceCatalog, SourceProperties, TableNaming};
pub use source_metrics::{CopyStage, SourceMetrics};
pub use table_snapshot::{HudiStatus, SinkPhase, TableSize, TableSnapshot, TableState, ViewsStatus};
pub use table_waits::{TableWait, TableWaits};
pub use warehouse::{DryRun, ReopenedSink, TableMark, TableRules, Warehouse};
