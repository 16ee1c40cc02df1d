//! The context that is needed to apply a message, apart from the state of its table.

use super::config::FormatConfig;
use super::removal_order::Reread;
use crate::connector::{ChangeSender, Start};

/// The configuration and the output that all tables of a pipeline share.
pub struct Context<'a> {
    pub config: &'a FormatConfig,
    pub start: &'a Start,
    pub output: &'a ChangeSender,
    /// Set if the message is being read a second time, after a truncate or a drop in another partition.
    pub reread: Option<&'a Reread>,
}
