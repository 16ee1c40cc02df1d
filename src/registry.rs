//! The sources and sinks that this binary has.

use crate::connector::Registry;
use crate::{sinks, sources};

pub static REGISTRY: Registry = Registry { sources: sources::ALL, sinks: sinks::ALL };
