//! Paimon's metadata as bytes. Nothing here does I/O.

mod avro;
pub mod binary_row;
mod bucket;
mod ids;
mod manifest;
mod schema;
mod snapshot;
mod vector;

pub use avro::AvroRecord;
pub use bucket::bucket_of;
pub use ids::{Bucket, Level, SchemaId, Sequence, SnapshotId};
pub use manifest::{DataFile, Entry, ManifestFile, Stats};
pub use schema::Schema;
pub use snapshot::{CommitKind, Snapshot};
pub use vector::{IndexFile, Vector, Vectors};
