//! Apache Paimon's primary-key table format, as a library.
//!
//! A table is one LSM tree for each bucket. Its files never change, and a new snapshot file is the only thing that
//! makes them visible. Of two versions of a row, the one with the higher sequence number wins, whatever their levels.

mod commit;
pub mod compact;
mod expire;
mod folder;
pub mod format;
mod layout;
mod options;
pub mod read;
mod tags;
#[cfg(test)]
mod tests;
mod tree;
mod version;
pub mod write;

pub use commit::{Author, Delta};
pub use folder::{TableFolder, list_tables};
pub use layout::Layout;
pub use options::Options;
pub use tree::Tree;
pub use version::Version;
