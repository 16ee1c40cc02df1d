//! A pipeline as its user wrote it: blocks of flat keys with text values, each of which knows its line.

mod block;
mod yaml;

pub use block::{Block, choice, comma_separated, one_of};
pub use yaml::{parse_yaml, render_yaml};

use std::fmt;

/// A password. It prints as stars, so that it cannot reach a log by accident.
#[derive(Clone)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}
