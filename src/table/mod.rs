//! Apache Paimon's table format, as a library.
//!
//! A table with a key is one LSM tree for each bucket; for the others see [`append`]. Files never change, and a new
//! snapshot file is the only thing that makes them visible. Of two versions of a row, the one with the higher sequence
//! number wins, whatever their levels.

pub mod append;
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
