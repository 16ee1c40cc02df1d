//! The settings of a pipeline as the user wrote them: blocks of flat keys with text values. Each setting records its
//! line in the file, for error messages.

mod block;
mod foreign_keys;
mod keys;
mod listen;
mod loopback;
mod password;
mod reference;
mod yaml;

pub use block::{Block, Setting, choice, comma_separated, one_of};
pub use foreign_keys::{ForeignKeys, Treatment, nearest_key_help, notice_ignored, parse_java_duration};
pub use keys::{BlockKeys, CHECK_KEYS, KeyCatalog, KeySet, PIPELINE_KEYS, TRANSFORM_KEYS};
pub use listen::{Access, Address};
pub use loopback::is_loopback;
pub use password::{PASSWORD_KEYS, Password, refused_password_error};
pub use reference::{json_schema, reference_page};
pub use yaml::{parse_yaml, render_yaml};

use std::fmt;

pub const BLOCKS: [&str; 6] = ["source", "transform", "check", "route", "sink", "pipeline"];
/// What precedes the keys of the `pipeline` block that a file nests under `flink-conf`.
pub const FLINK_PREFIX: &str = "flink-conf.";
/// The blocks that are lists of rules. Each rule is a [`Block`] under the list's name.
const LIST_BLOCKS: [&str; 3] = ["transform", "check", "route"];

/// A password or another secret. Its `Debug` output is `***`, so that it cannot reach a log by accident.
#[derive(Clone)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}
