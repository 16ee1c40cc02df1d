//! Foreign-key actions, such as `ON DELETE CASCADE`, whose effects are missing from a source's log. The sink has to
//! derive these effects from the rows that it has stored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Datum, TableId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReferentialAction {
    Cascade,
    SetNull,
}

/// A foreign key from `child` to `parent`. The columns are indexes into the tables' current schemas. Each child column
/// has the same type as the parent column that it refers to.
#[derive(Clone, Debug)]
pub struct CascadingForeignKey {
    pub child: TableId,
    pub columns: Vec<usize>,
    pub parent: TableId,
    pub parent_columns: Vec<usize>,
    /// The collation of each column. It is `None` for a column that does not hold text.
    pub collations: Vec<Option<Arc<Collation>>>,
    pub on_delete: Option<ReferentialAction>,
    pub on_update: Option<ReferentialAction>,
    /// Whether more copied rows of the child table will arrive. Such rows may have been read before this change.
    pub awaits_copied_rows: bool,
    /// Set if the child table's changes are held back until its copy has finished. The sink must not change the child's
    /// rows yet. Instead it stores, under this number, the parent changes that trigger this foreign key. A later
    /// cascade [resumes](Cascade::resumes) them.
    pub postponed_as: Option<u64>,
}

/// A parent row that was deleted, or whose referenced values changed.
#[derive(Clone, Debug)]
pub struct ParentChange {
    /// An index into [`Cascade::foreign_keys`].
    pub foreign_key_index: usize,
    pub old: Vec<Datum<'static>>,
    pub new: Option<Vec<Datum<'static>>>,
}

/// Changes of parent rows, with the foreign keys that pass them on to child rows.
#[derive(Clone, Debug)]
pub struct Cascade {
    /// All foreign keys through which the parent changes may act, directly or through other tables.
    pub foreign_keys: Arc<[CascadingForeignKey]>,
    pub parent_changes: Vec<ParentChange>,
    /// Set if this cascade acts on the parent changes that the sink has kept under this number. Its foreign keys are
    /// those that were [postponed](CascadingForeignKey::postponed_as) under the number, in the same order.
    pub resumes: Option<u64>,
}

impl Cascade {
    pub fn new(foreign_keys: Arc<[CascadingForeignKey]>, parent_changes: Vec<ParentChange>) -> Self {
        Self { foreign_keys, parent_changes, resumes: None }
    }

    /// Returns a cascade that changes nothing. It is sent before a table's copied rows, to notify the sink that
    /// cascades can reach the table.
    pub fn notice() -> Self {
        Self::new([].into(), Vec::new())
    }

    pub fn is_notice(&self) -> bool {
        self.foreign_keys.is_empty()
    }

    /// Returns a cascade which reports that rows of `child` may have changed. It has no columns by which to find the
    /// rows.
    pub fn untraceable(child: TableId) -> Self {
        let foreign_key = CascadingForeignKey {
            child,
            columns: Vec::new(),
            parent: TableId::new("", ""),
            parent_columns: Vec::new(),
            collations: Vec::new(),
            on_delete: Some(ReferentialAction::Cascade),
            on_update: None,
            awaits_copied_rows: false,
            postponed_as: None,
        };
        Self::new([foreign_key].into(), vec![ParentChange { foreign_key_index: 0, old: Vec::new(), new: None }])
    }

    /// Returns the tables whose rows the parent changes may affect, directly or through other tables.
    pub fn affected_tables(&self) -> BTreeSet<&TableId> {
        let affected_child = |change: &ParentChange| {
            let foreign_key = &self.foreign_keys[change.foreign_key_index];
            (if change.new.is_some() { foreign_key.on_update } else { foreign_key.on_delete })
                .map(|_| &foreign_key.child)
        };
        let (mut reached, mut pending) =
            (BTreeSet::new(), Vec::from_iter(self.parent_changes.iter().filter_map(affected_child)));
        while let Some(table) = pending.pop() {
            if reached.insert(table) {
                pending.extend(
                    self.foreign_keys
                        .iter()
                        .filter(|foreign_key| foreign_key.parent == *table)
                        .map(|foreign_key| &foreign_key.child),
                );
            }
        }
        reached
    }
}

/// The parent changes that a sink keeps for [postponed](CascadingForeignKey::postponed_as) foreign keys.
#[derive(Default)]
pub struct PostponedChanges {
    /// The child table and the changes, by the number under which they were postponed.
    by_number: BTreeMap<u64, (TableId, Vec<ParentChange>)>,
    count: usize,
}

impl PostponedChanges {
    /// Keeps a change whose foreign key is postponed. Returns the change if the sink has to act on it now.
    pub fn keep_if_postponed(&mut self, cascade: &Cascade, change: ParentChange) -> Option<ParentChange> {
        let key = &cascade.foreign_keys[change.foreign_key_index];
        let Some(number) = key.postponed_as else { return Some(change) };
        let earlier_keys = &cascade.foreign_keys[..change.foreign_key_index];
        let foreign_key_index = earlier_keys.iter().filter(|earlier| earlier.postponed_as == Some(number)).count();
        let (_, changes) = self.by_number.entry(number).or_insert_with(|| (key.child.clone(), Vec::new()));
        changes.push(ParentChange { foreign_key_index, ..change });
        self.count += 1;
        None
    }

    /// Moves the kept changes into a cascade that resumes them. Any other cascade stays as it is.
    pub fn restore(&mut self, cascade: &mut Cascade) {
        if let Some((_, changes)) = cascade.resumes.take().and_then(|number| self.by_number.remove(&number)) {
            self.count -= changes.len();
            cascade.parent_changes = changes;
        }
    }

    /// Adds the changes of later cascades.
    pub fn extend(&mut self, later: Self) {
        self.by_number.extend(later.by_number);
        self.count += later.count;
    }

    /// Discards the changes for a child table whose copy starts over.
    pub fn forget(&mut self, table: &TableId) {
        let forgotten = self.by_number.extract_if(.., |_, (child, _)| child == table);
        self.count -= forgotten.map(|(_, (_, changes))| changes.len()).sum::<usize>();
    }

    /// If more than `limit` changes are kept, returns the child table of the newest ones.
    pub fn table_over_limit(&self, limit: usize) -> Option<TableId> {
        self.by_number.last_key_value().filter(|_| self.count > limit).map(|(_, (child, _))| child.clone())
    }
}

/// Defines which strings a server considers equal. Two strings are equal if their characters have the same weights.
#[derive(Debug)]
pub struct Collation {
    /// The weight of each character, indexed by code point.
    pub weights: Vec<Box<[u8]>>,
    /// The weight of all characters past the end of `weights`. If it is `None`, each of them equals only itself.
    pub fallback_weight: Option<Box<[u8]>>,
    pub ignores_trailing_spaces: bool,
}

impl Collation {
    /// Appends the comparison key of `text` to `bytes`. All equal strings have the same key.
    pub fn append_comparison_key(&self, text: &str, bytes: &mut Vec<u8>) {
        let space = self.weights.get(usize::from(b' ')).map_or(&[0, 0, 0, b' '][..], AsRef::as_ref);
        let mut end = bytes.len();
        for character in text.chars() {
            let code_point = u32::from(character).to_be_bytes();
            let weight = self
                .weights
                .get(character as usize)
                .or(self.fallback_weight.as_ref())
                .map_or(&code_point[..], AsRef::as_ref);
            bytes.extend_from_slice(weight);
            if !self.ignores_trailing_spaces || !(weight.is_empty() || weight == space) {
                end = bytes.len();
            }
        }
        bytes.truncate(end);
    }
}
