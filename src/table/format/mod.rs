//! Encodes and decodes Paimon's metadata. Nothing here does I/O.

pub mod avro;
pub mod binary_row;
pub mod bloom;
mod bucket;
mod field;
pub mod file_name;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod ids;
mod index;
mod manifest;
pub mod partition_path;
mod schema;
mod snapshot;
mod vector;

pub use avro::AvroRecord;
pub use bucket::{Bucket, Partition, fixed_bucket, hash};
pub use field::{Field, TypeNode, inner_types};
pub use ids::{Level, SchemaId, Sequence, SnapshotId};
pub use index::IndexFile;
pub use manifest::{DataFile, ManifestEntry, ManifestFile, Stats};
pub use schema::{Schema, Settings};
pub use snapshot::{CommitKind, Snapshot};
pub use vector::{DeletionMasks, DeletionVector, DeletionVectors};
