//! Support for sharded clusters.
//!
//! A sharded cluster's change stream merges the oplogs of the shards, and cannot be applied event by event. Each shard
//! logs its part of a transaction at a different time. A document that moves is deleted on one shard and inserted on
//! another, in either order. And an `_id` is unique only within a shard.
//!
//! So the events only say which ids have changed. The stream is read in [`rounds`], and each round reads the documents
//! of those ids from one snapshot of the whole cluster.

pub mod commits;
pub mod copy;
pub mod groups;
pub mod rounds;
