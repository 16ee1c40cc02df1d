//! What a message is applied with, beyond the state of its table.

use super::config::FormatConfig;
use super::removal_order::Reread;
use crate::connector::{ChangeSender, Start};

/// What all tables of a pipeline share.
pub struct Context<'a> {
    pub config: &'a FormatConfig,
    pub start: &'a Start,
    pub output: &'a ChangeSender,
    /// Why the message is read a second time, if it is.
    pub reread: Option<&'a Reread>,
}
