//! Foreign keys whose actions a source's log leaves out, so that they have to be derived from the stored rows.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Datum, TableId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Cascade,
    SetNull,
}

/// Columns are indexes into the current schemas, and each pair has one type.
#[derive(Clone, Debug)]
pub struct Reference {
    pub child: TableId,
    pub columns: Vec<usize>,
    pub parent: TableId,
    pub parent_columns: Vec<usize>,
    /// For each column that holds text.
    pub collations: Vec<Option<Arc<Collation>>>,
    pub on_delete: Option<Action>,
    pub on_update: Option<Action>,
    /// Whether copied rows of the child are still to come, which may be from before this change.
    pub awaits_copied_rows: bool,
}

/// A parent row that was deleted, or whose referenced values changed.
#[derive(Clone, Debug)]
pub struct Cause {
    /// An index into the cascade's references.
    pub reference: usize,
    pub old: Vec<Datum<'static>>,
    pub new: Option<Vec<Datum<'static>>>,
}

#[derive(Clone, Debug)]
pub struct Cascade {
    /// All that the causes may act through, at any depth.
    pub references: Arc<[Reference]>,
    pub causes: Vec<Cause>,
}

impl Cascade {
    /// Changes nothing. It tells a sink, ahead of a table's copied rows, that cascades can reach that table.
    pub fn notice() -> Self {
        Self { references: [].into(), causes: Vec::new() }
    }

    pub fn is_notice(&self) -> bool {
        self.references.is_empty()
    }

    /// Says that rows of a table may have changed, and has no columns by which to find them.
    pub fn untraceable(child: TableId) -> Self {
        let reference = Reference {
            child,
            columns: Vec::new(),
            parent: TableId::new("", ""),
            parent_columns: Vec::new(),
            collations: Vec::new(),
            on_delete: Some(Action::Cascade),
            on_update: None,
            awaits_copied_rows: false,
        };
        Self { references: [reference].into(), causes: vec![Cause { reference: 0, old: Vec::new(), new: None }] }
    }

    /// The tables whose rows the causes may change, at any depth.
    pub fn reached_tables(&self) -> BTreeSet<&TableId> {
        let acts = |cause: &Cause| {
            let reference = &self.references[cause.reference];
            (if cause.new.is_some() { reference.on_update } else { reference.on_delete }).map(|_| &reference.child)
        };
        let (mut reached, mut next) = (BTreeSet::new(), Vec::from_iter(self.causes.iter().filter_map(acts)));
        while let Some(table) = next.pop() {
            if reached.insert(table) {
                next.extend(
                    self.references
                        .iter()
                        .filter(|reference| reference.parent == *table)
                        .map(|reference| &reference.child),
                );
            }
        }
        reached
    }
}

/// Which texts a server takes as equal: those whose characters have the same weights.
#[derive(Debug)]
pub struct Collation {
    /// By code point.
    pub weights: Vec<Box<[u8]>>,
    /// The one weight of all later characters. Without it, each equals only itself.
    pub beyond: Option<Box<[u8]>>,
    pub ignores_trailing_spaces: bool,
}

impl Collation {
    /// Appends bytes that are the same for all equal texts.
    pub fn weigh(&self, text: &str, bytes: &mut Vec<u8>) {
        let space = self.weights.get(usize::from(b' ')).map_or(&[0, 0, 0, b' '][..], AsRef::as_ref);
        let mut end = bytes.len();
        for character in text.chars() {
            let own = u32::from(character).to_be_bytes();
            let weight = self.weights.get(character as usize).or(self.beyond.as_ref()).map_or(&own[..], AsRef::as_ref);
            bytes.extend_from_slice(weight);
            if !self.ignores_trailing_spaces || !(weight.is_empty() || weight == space) {
                end = bytes.len();
            }
        }
        bytes.truncate(end);
    }
}
