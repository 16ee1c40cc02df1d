//! The fuzz targets for inlet's own parsers. Both the libFuzzer programs in `.fuzz` and the seeded tests in `mutants`
//! run them. No input may make a parser panic.

#[cfg(test)]
mod mutants;

pub use crate::catalogs::fuzz::*;
pub use crate::expression::fuzz::*;
pub use crate::sources::fuzz::*;
pub use crate::table::format::fuzz::*;

pub struct Target {
    /// Returns valid inputs, which the fuzzer mutates.
    pub samples: fn() -> Vec<Vec<u8>>,
    /// Runs the parser. Returns `None` if the parser refuses the input.
    pub parse: fn(&[u8]) -> Option<()>,
}

pub fn owned_samples(samples: &[impl AsRef<[u8]>]) -> Vec<Vec<u8>> {
    samples.iter().map(|sample| sample.as_ref().to_vec()).collect()
}

/// Prefixes each sample with `tag`. This is for a target that covers several parsers, and chooses one by the input's
/// first byte.
pub fn tagged_samples(tag: u8, samples: &[&[u8]]) -> Vec<Vec<u8>> {
    samples.iter().map(|sample| [&[tag], *sample].concat()).collect()
}
