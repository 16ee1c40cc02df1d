//! The context that is needed to apply a message, apart from the state of its table.

use super::config::FormatConfig;
use super::removal_order::RereadRequest;
use crate::connector::{ChangeSender, SourceContext};

/// The configuration and the output that all tables of a pipeline share.
pub struct MessageContext<'a> {
    pub config: &'a FormatConfig,
    /// The settings that the pipeline started the source with.
    pub start: &'a SourceContext,
    pub output: &'a ChangeSender,
    /// Set if the message is being read a second time, after a truncate or a drop in another partition.
    pub reread: Option<&'a RereadRequest>,
}
