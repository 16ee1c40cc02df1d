//! Merge-on-read: plans which files a scan needs, and merges their sorted runs by key.

mod file;
mod filter;
mod merge;
mod scan;
mod sections;

pub(super) use file::FileReader;
pub use filter::{Condition, Filter};
pub(super) use merge::{Merge, without_deletes};
pub use scan::Scan;
pub(super) use sections::{Section, sections};

use std::sync::Arc;

use arrow::datatypes::SchemaRef;

use super::Layout;

/// What to read from each file.
pub(super) struct Projection {
    layout: Arc<Layout>,
    columns: Vec<usize>,
    filter: Filter,
    run_schema: SchemaRef,
}

impl Projection {
    pub fn new(layout: &Arc<Layout>, columns: Vec<usize>, filter: Filter) -> Arc<Self> {
        Arc::new(Self { layout: layout.clone(), run_schema: layout.run_schema(&columns), columns, filter })
    }

    pub fn everything(layout: &Arc<Layout>) -> Arc<Self> {
        Self::new(layout, layout.all_columns(), Filter::default())
    }
}
